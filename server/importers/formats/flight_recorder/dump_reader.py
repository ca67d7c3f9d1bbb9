"""Reads one dump of PyTorch's Flight Recorder, a pickle or JSON, into compact rows."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import numpy as np

from rankwatch.protocol.blocks import FormatError
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.validation import MAX_NUMBER
from rankwatch.protocol.vocabulary import NO_PEER, Dtype, Flag, Op, State
from rankwatch.server.importers.aliases import (
    USER,
    code_origin,
    dtype_of,
    op_of,
    parse_members,
    site_text,
)
from rankwatch.server.importers.documents import unpickle
from rankwatch.server.importers.formats.flight_recorder.batches import CoalescedBatches
from rankwatch.server.importers.formats.flight_recorder.dump_splits import DumpSplits, outputs_of
from rankwatch.server.importers.parsed_job import ROW, CallTable, checked, checked_rank
from rankwatch.server.importers.sources import FileReport, InputFile

HOOK = "c10d"  # FlightRecorderHook, which records any backend, such as nccl2
_PEERS = re.compile(r"(\d+) ?(?:->|<-) ?(\d+)")
_STATES = {"completed": State.COMPLETED, "started": State.STARTED}
_OUR_HOOK = "/rankwatch/client/"  # its frames are innermost in a job that rankwatch watched
_SCATTERS = ("gloo:scatter", f"{HOOK}:scatter")
_FIELDS = itemgetter("process_group", "profiling_name", "input_sizes", "input_dtypes")


@dataclass
class GroupEntries:
    """A dump's entries of one group."""

    description: str
    pg_id: int
    collectives: Table
    messages: Table  # sends and receives; their peers are still ranks within the group
    entered: int
    timeout_us: int
    too_late: Table  # a last call that came after the other members had given up
    maybe_captured: Column = field(default_factory=lambda: np.zeros(0, bool))  # by message
    is_aligned: bool = True  # false where sends and receives were counted as collectives


@dataclass
class Dump:
    report: FileReport
    rank: int | None = None  # if it says so
    backend: str = ""
    library_version: str = ""
    members: dict[str, tuple[int, ...]] = field(default_factory=dict)
    descriptions: dict[str, str] = field(default_factory=dict)
    status: dict[int, tuple[int, int]] = field(default_factory=dict)  # enqueued and completed
    parts: dict[str, GroupEntries] = field(default_factory=dict)
    is_whole: bool = True  # it has every entry since the process began
    is_filtered: bool = False  # it has only the entries that are not marked as completed
    is_timed: bool = False  # it says which entries the device has started
    last_us: int = 0

    def count_open(self) -> int:
        states = (part.collectives["state"] for part in self.parts.values())
        return sum(int((each != State.COMPLETED).sum()) for each in states)

    def last_group(self) -> str | None:
        """Returns the group of its last collective."""
        times_us = {g: p.collectives["enqueued_us"][-1:].tolist() for g, p in self.parts.items()}
        return max(filter(times_us.get, times_us), key=times_us.__getitem__, default=None)


class DumpParser:
    """Parses the dumps of one job. Each distinct call is worked out only once."""

    def __init__(self) -> None:
        self.calls = CallTable()
        self.splits = DumpSplits(self.calls)
        self._call_of: dict[tuple[Any, ...], int] = {}

    def parse(self, source: InputFile) -> Dump:
        data = source.whole()
        try:
            text = "" if data.startswith(b"\x80") else data.decode(source.encoding, "replace")
            document = json.loads(text, strict=False) if text else unpickle(data)
        except (json.JSONDecodeError, RecursionError) as error:
            raise FormatError(f"its JSON is cut short or damaged ({str(error)[:100]})") from None
        if not document.keys() & {"entries", "pg_config"}:
            raise KeyError("entries")
        dump = Dump(source.report)
        if isinstance(document.get("rank"), int):
            dump.rank = checked_rank(document["rank"])
        version = document.get("comm_lib_version") or document.get("nccl_version")
        dump.library_version = version if isinstance(version, str) else ""
        for name, config in (document.get("pg_config") or {}).items():
            dump.descriptions[str(name)] = str(config.get("desc", ""))
            if members := parse_members(str(config.get("ranks", ""))):
                dump.members[str(name)] = members
        for pg_id, status in (document.get("pg_status") or {}).items():
            enqueued, completed = (
                int(status.get(f"last_{word}_collective", 0)) for word in ("enqueued", "completed")
            )
            enqueued = checked(max(enqueued, 0))
            dump.status[int(pg_id)] = (enqueued, completed if 0 < completed <= enqueued else 0)
            dump.is_timed |= int(status.get("last_started_collective", 0)) > 0
        if entries := document.get("entries"):
            prefix = entries[0]["profiling_name"].partition(":")[0]
            dump.backend = prefix if prefix in ("gloo", HOOK) else "nccl"
            self._add_entries(dump, entries)
        elif "" in dump.descriptions:
            dump.backend = "gloo"
        return dump

    def _add_entries(self, dump: Dump, entries: list[dict[str, Any]]) -> None:
        on_device = dump.backend != "gloo"
        groups: dict[str, int] = {}
        rows = np.zeros(len(entries), ROW)
        rows["call"], group = self._calls_of(entries, groups, on_device)
        seq_name = "collective_seq_id" if "collective_seq_id" in entries[0] else "seq_id"
        rows["seq"] = _column(entries, seq_name)
        rows["enqueued_us"] = np.maximum(_column(entries, "time_created_ns", 1000), 1)
        if dump.backend == HOOK:  # it retires an entry as soon as the call returns
            rows["state"] = State.UNKNOWN
        elif on_device:
            _add_device_states(rows, entries)
            dump.is_timed |= bool((rows["state"] == State.STARTED).any())
        else:  # Gloo's `state` never changes, and `retired` is success and failure alike
            rows["state"] = np.where(_column(entries, "retired"), State.COMPLETED, State.STARTED)
        dump.last_us = int(rows["enqueued_us"].max())
        dump.is_whole = entries[-1].get("record_id") == len(entries) - 1
        dump.is_filtered = not dump.is_whole and not (rows["state"] == State.COMPLETED).any()
        for name, index in groups.items():
            own = np.flatnonzero(group == index)
            dump.parts[str(name)] = self._group_entries(dump, rows.take(own), entries, own)

    def _calls_of(
        self, entries: list[dict[str, Any]], groups: dict[str, int], on_device: bool
    ) -> tuple[list[int], Column]:
        """Returns each entry's call and group. After unpickling, this loop takes most time."""
        calls, indices, known = [], [], self._call_of
        for entry in entries:
            group, name, sizes, dtypes = _FIELDS(entry)
            site = None
            origin = 0
            frames: Sequence[Any] = entry.get("frames") or ()
            while frames and _OUR_HOOK in frames[0]["filename"]:
                frames = frames[1:]
            for frame in frames:
                if (its_origin := code_origin(frame["filename"])) > origin:
                    site, origin = (frame["filename"], frame["line"], frame["name"]), its_origin
                    if origin == USER:
                        break
            # Only a scatter's root has inputs, but NCCL records the output in their place.
            if not sizes or name in _SCATTERS:
                sizes, dtypes = entry["output_sizes"], entry["output_dtypes"]
            dtype = dtypes[0] if dtypes else ""
            # DDP queues its buckets from C++, and waits for them later.
            blocks = bool(frames) and "backward" not in frames[0]["name"]
            outputs = outputs_of(entry) if op_of(name) == Op.ALL_TO_ALL else None
            key = (name, site, dtype, blocks, outputs, *map(tuple, sizes))
            if (call := known.get(key)) is None:
                flags = Flag.DEVICE | Flag.LATE_END if on_device else Flag.WAITING * blocks
                call = self._new_call(name, site, dtype, sizes, flags)
                call = known[key] = self.splits.add(call, sizes, outputs) if outputs else call
            calls.append(call)
            if (index := groups.get(group[0])) is None:
                index = groups[group[0]] = len(groups)
            indices.append(index)
        return calls, np.array(indices)

    def _new_call(self, name: str, site: Any, dtype: str, sizes: list[Any], flags: int) -> int:
        op, peer = op_of(name), NO_PEER
        if op in (Op.SEND, Op.RECV) and (peers := _PEERS.search(name)):
            peer = checked_rank(peers[2])
        shapes = [] if op == Op.BARRIER else [list(map(checked, shape[:64])) for shape in sizes]
        uneven = "sparse" in name or name.endswith("_oop") or not (sizes or op == Op.BARRIER)
        return self.calls.add(
            op,
            sum(map(math.prod, shapes)),
            dtype_of(dtype) if shapes else Dtype.NONE,
            shape=shapes[0] if len(shapes) == 1 else (),
            peer=peer,
            flags=flags | Flag.UNEVEN * uneven,
            site=site_text(*site) if site else "",
        )

    def _group_entries(
        self, dump: Dump, rows: Table, entries: list[dict[str, Any]], own: Column
    ) -> GroupEntries:
        first = entries[own[0]]
        op = self.calls.table["op"][rows["call"]]
        is_message = (op == Op.SEND) | (op == Op.RECV)
        part = GroupEntries(
            description=str(first["process_group"][-1]),
            pg_id=int(first.get("pg_id", -1)),
            collectives=rows,
            messages=rows[:0],
            entered=int(rows["seq"].max()),
            timeout_us=checked(entries[own[-1]].get("timeout_ms") or 0) * 1000,
            too_late=rows[:0],
        )
        if dump.backend != HOOK and (is_message.any() or _has_batches(self.calls, rows)):
            counters = dump.status.get(part.pg_id)
            batches = CoalescedBatches(rows, [entries[index] for index in own], is_message)
            batches.settle(entries[-1], (counters or (0, 0))[1] if dump.is_filtered else None)
            part.collectives, part.messages = batches.collectives(), batches.messages()
            part.maybe_captured = batches.maybe_captured(counters, is_filtered=dump.is_filtered)
            part.is_aligned = batches.are_numbered_apart()
        elif is_message.any():
            part.collectives, part.messages = rows.compress(~is_message), rows.compress(is_message)
        rows = part.collectives
        if (np.diff(rows["seq"]) <= 0).any():
            # A coalesced call is one collective. A group that was made anew counts from 1 again.
            restarts = np.flatnonzero(np.diff(rows["seq"]) < 0)
            rows = rows[restarts[-1] + 1 :] if len(restarts) else rows
            part.collectives = rows.compress(np.diff(rows["seq"], prepend=-1) > 0)
            part.entered = int(rows["seq"][-1]) if len(restarts) else part.entered
        return part


def _has_batches(calls: CallTable, rows: Table) -> bool:
    """Whether there are coalesced collectives: entries with uneven sizes, or with none."""
    flags, op = (calls.table[name][rows["call"]] for name in ("flags", "op"))
    return bool(((flags & Flag.UNEVEN != 0) & (op != Op.ALL_TO_ALL)).any())


def _column(entries: list[dict[str, Any]], name: str, unit: int = 1) -> Column:
    values: Column = np.fromiter(map(itemgetter(name), entries), np.int64, len(entries)) // unit
    if values.min() < 0 or values.max() >= MAX_NUMBER:
        raise ValueError(f"{name} is out of range")
    return values


def _add_device_states(rows: Table, entries: list[dict[str, Any]]) -> None:
    rows["state"] = [_STATES.get(entry["state"], State.ENQUEUED) for entry in entries]
    noticed_ns = np.array(
        [entry.get("time_discovered_completed_ns") or 0 for entry in entries], int
    )
    duration_us = np.array([entry.get("duration_ms") or 0 for entry in entries], float) * 1000
    done = (rows["state"] == State.COMPLETED) & (noticed_ns > 0) & (noticed_ns // 1000 < MAX_NUMBER)
    rows["finished_us"] = np.maximum(noticed_ns // 1000, rows["enqueued_us"]) * done
    timed = done & (duration_us > 0) & (duration_us < rows["finished_us"])
    started_us = rows["finished_us"] - np.where(timed, duration_us, 0).astype(np.int64)
    rows["started_us"] = np.maximum(started_us, rows["enqueued_us"]) * timed

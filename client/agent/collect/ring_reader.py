"""Reads a rank's ring and notes while the rank writes them, without ever making it wait.

Each rank's rows are only copied. The whole host's are converted to tables at once, because a call
of NumPy costs more than the few rows of one rank.
"""

import contextlib
import mmap
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rankwatch.protocol import ring, tables
from rankwatch.protocol.blocks import FormatError
from rankwatch.protocol.parsing import load_json
from rankwatch.protocol.ring import Layout, Word
from rankwatch.protocol.tables import Table
from rankwatch.protocol.validation import MAX_NUMBER
from rankwatch.protocol.vocabulary import FIRST_LIFECYCLE, NO_PEER, DeviceFlag, LaneKind, Op, State

RECORD, LANE, LEAKS = (
    np.dtype([(name, "<" + code) for name, code in fields])
    for fields in (ring.RECORD_FIELDS, ring.LANE_FIELDS, ring.LEAK_FIELDS)
)
_LANE_KINDS: dict[int, int] = {Op.SEND: LaneKind.SEND, Op.RECV: LaneKind.RECV}

_MAX_REREADS = 5
_RECALLED_RECORDS = 256


class RingRows(NamedTuple):
    """What one read of a rank's ring gave."""

    rank: int
    lanes: bytes = b""
    open: bytes = b""
    finished: bytes = b""
    leaks: bytes = b""


def column(rows: bytes, name: str, row: np.dtype[np.void] = RECORD) -> list[int]:
    """One field of each of the rows."""
    values: list[int] = np.frombuffer(rows, row)[name].tolist()
    return values


def _convert(
    parts: Sequence[bytes], ranks: Sequence[int], row: np.dtype[np.void], target: np.dtype[np.void]
) -> Table:
    """Join the ranks' rows into one of a batch's tables, with times in microseconds."""
    source = np.frombuffer(b"".join(parts), row)
    table = np.zeros(len(source), target)
    if len(source):
        table["rank"] = np.repeat(ranks, [len(part) // row.itemsize for part in parts])
        for name in row.names or ():
            if name.endswith("_ns"):
                table[name[:-2] + "us"] = source[name] // 1000
            elif name in (target.names or ()):
                table[name] = source[name]
    return table


def to_tables(rows: Sequence[RingRows]) -> tuple[Table, Table, Table, Table]:
    """The ranks' lanes, open operations, finished ones and leaks, each rank after the last."""
    ranks, raw_lanes, raw_open, raw_finished, raw_leaks = zip(*rows, strict=True)
    lanes = _convert(raw_lanes, ranks, LANE, tables.LANE)
    open_events = _convert(raw_open, ranks, RECORD, tables.EVENT)
    _align_lanes(lanes, open_events)
    finished = _convert(raw_finished, ranks, RECORD, tables.EVENT)
    return lanes, open_events, finished, _convert(raw_leaks, ranks, LEAKS, tables.LEAKS)


def _align_lanes(lanes: Table, open_events: Table) -> None:
    """Count operations that began between the two reads, and find how far each device has got."""
    lanes["started"] = lanes["entered"]
    if not len(open_events):
        return
    rows = {key: row for row, key in enumerate(lanes[["rank", "group", "kind", "peer"]].tolist())}
    entered, started = lanes["entered"], lanes["started"]
    ordered = open_events[["seq", "rank", "group", "op", "peer", "state", "device_flags"]].tolist()
    for seq, rank, group, op, peer, state, device_flags in sorted(ordered, reverse=True):
        lane = (_LANE_KINDS[op], peer) if op in _LANE_KINDS else (0, NO_PEER)
        is_under_way = op < FIRST_LIFECYCLE and state != State.FAILED
        if is_under_way and (row := rows.get((rank, group, *lane))) is not None:
            if seq > entered[row]:
                entered[row] = started[row] = seq
            if state == State.ENQUEUED and not device_flags & DeviceFlag.STALE:
                started[row] = seq - 1


class _ChangingTable:
    """A table whose rows the rank changes in place. A row is free while `occupied` is 0."""

    def __init__(self, table: Table, occupied: str) -> None:
        self._rows = table.view(np.uint8).reshape(len(table), table.itemsize)
        self._occupied = table[occupied]
        self._dtype, self._name = table.dtype, occupied

    def steady_rows(self, slots: int | None = None) -> bytes:
        """The rows in use, read until two copies agree, so that none is half written."""
        # On a copy: `nonzero` raises if its input changes meanwhile.
        used = self._occupied[:slots].astype(bool).nonzero()[0]
        if not len(used):
            return b""
        rows = self._rows.take(used, axis=0).tobytes()
        for _ in range(_MAX_REREADS):
            earlier, rows = rows, self._rows.take(used, axis=0).tobytes()
            if earlier == rows:
                break
        return _keep(rows, column(rows, self._name, self._dtype))


class RingReader:
    def __init__(self, path: str) -> None:
        """Raises OSError or FormatError if the file is not a whole ring of a known version."""
        self.path = path
        self._stem = path.removesuffix(ring.RING_SUFFIX)
        self._notes_path = self._stem + ring.NOTES_SUFFIX
        self._replaced_ns = 0
        self._replaced_lines: set[bytes] = set()
        self._notes_offset = 0
        with open(path, "r+b") as file:
            if os.fstat(file.fileno()).st_size < ring.HEADER_BYTES:
                raise FormatError("the ring is shorter than its header")
            self._memory = mmap.mmap(file.fileno(), 0)
        words = self.words = memoryview(self._memory)[: ring.HEADER_BYTES].cast("Q")
        if (words[Word.MAGIC], words[Word.VERSION]) != (ring.MAGIC, ring.VERSION):
            raise FormatError("the ring's format is unknown to this agent")
        layout = self._layout = Layout(*words[Word.LOG_SLOTS : Word.LEAK_SLOTS + 1])
        if not layout.log_slots or layout.splits_offset > len(self._memory):
            raise FormatError("the ring is shorter than its header says")
        lanes = np.frombuffer(self._memory, LANE, layout.lane_slots, layout.lanes_offset)
        leaks = np.frombuffer(self._memory, LEAKS, layout.leak_slots, layout.leaks_offset)
        opened = np.frombuffer(self._memory, RECORD, layout.open_slots, layout.open_offset)
        self._lanes = _ChangingTable(lanes, "group")
        self._leaks = _ChangingTable(leaks, "count")
        self._open = _ChangingTable(opened, "stamp")
        self._log = memoryview(self._memory)[layout.log_offset : layout.splits_offset]
        is_whole = layout.total_bytes <= len(self._memory)  # a writer may leave the splits out
        splits = memoryview(self._memory)[layout.splits_offset : layout.total_bytes * is_whole]
        self.splits = np.frombuffer(splits, "<i8")
        self.position = 0  # log records read or lost
        self.lost = 0
        self.damaged_notes = 0
        self._unwritten_index = -1
        self._logged_ids: list[int] = []  # finished, and perhaps still in the open table

    def resume(self, position: int, lost: int) -> bytes:
        """Go on where an earlier agent stopped. Returns the last records that it had read."""
        self.position, self.lost = position, lost
        first = max(0, position - min(_RECALLED_RECORDS, self._layout.log_slots))
        records = self._copy_log(first, position)
        stamps = enumerate(column(records, "stamp"), first + 1)
        records = _keep(records, [stamp == expected for expected, stamp in stamps])
        self._logged_ids = column(records, "id")
        return records

    @property
    def is_filling(self) -> bool:
        return (self.words[Word.HEAD] - self.position) * 4 > self._layout.log_slots

    def count(self, word: int) -> int:
        """A word of the header, within what a batch can say."""
        return min(self.words[word], MAX_NUMBER)

    def read_notes(self) -> list[tuple[str, object]]:
        """The whole lines written since the last call. Damaged ones are counted."""
        notes = []
        for line in [*self._appended_lines(), *self._newly_replaced_lines()]:
            try:
                kind, body = load_json(line, "a note")
                notes.append((str(kind), body))
            except (TypeError, ValueError):
                self.damaged_notes += 1
        return notes

    def _appended_lines(self) -> list[bytes]:
        try:
            if os.stat(self._notes_path).st_size == self._notes_offset:
                return []
            with open(self._notes_path, "rb") as file:
                file.seek(self._notes_offset)
                text = file.read()
        except OSError:
            return []
        whole = text[: text.rfind(b"\n") + 1]
        self._notes_offset += len(whole)
        return whole.splitlines()

    def _newly_replaced_lines(self) -> set[bytes]:
        if self.words[Word.REPLACED_NS] == self._replaced_ns:
            return set()
        self._replaced_ns = self.words[Word.REPLACED_NS]
        earlier, self._replaced_lines = self._replaced_lines, set()
        for kind in ring.REPLACED_KINDS:
            with contextlib.suppress(OSError), open(f"{self._stem}.{kind}", "rb") as file:
                self._replaced_lines.add(file.read())
        return self._replaced_lines - earlier

    def read_rows(self, rank: int) -> RingRows:
        """The lanes, the open operations, the newly finished ones and the leaks.

        The order of reading is the reverse of the order of writing, so an operation that a lane
        counts is always found, open or finished.
        """
        lanes = self._lanes.steady_rows(self.words[Word.LANES_USED])
        opened = self._open.steady_rows()
        finished = self._drain_log()
        still_open = self._still_open(opened, finished)
        return RingRows(rank, lanes, still_open, finished, self._leaks.steady_rows())

    def _still_open(self, records: bytes, finished: bytes) -> bytes:
        """Drop the open rows that are half written, or logged and not yet freed."""
        # All are kept for the next read: one may have begun, and been logged, since `records`.
        earlier_ids, self._logged_ids = self._logged_ids, column(finished, "id")
        if not records:
            return records
        rows = np.frombuffer(records, RECORD)[["stamp", "check", "id"]].tolist()
        not_freed = {stamp for stamp, _, _ in rows}.intersection(earlier_ids + self._logged_ids)
        self._logged_ids += not_freed
        kept = [
            check == stamp & ring.CHECK_MASK and id_ == stamp and stamp not in not_freed
            for stamp, check, id_ in rows
        ]
        return _keep(records, kept)

    def _copy_log(self, first: int, end: int) -> bytes:
        """The rows for these indices, of which there are no more than the log holds."""
        start = first % self._layout.log_slots * RECORD.itemsize
        stop = start + (end - first) * RECORD.itemsize
        return b"".join((self._log[start:stop], self._log[: max(0, stop - len(self._log))]))

    def _drain_log(self) -> bytes:
        slots = self._layout.log_slots
        head = self.count(Word.HEAD)
        if head <= self.position:
            return b""
        first = max(self.position, head - slots)
        records = self._copy_log(first, head)
        oldest = self.count(Word.HEAD) - slots + 1  # the writer may be inside any before it
        table = np.frombuffer(records, RECORD)
        expected = np.arange(first + 1, head + 1, dtype=np.uint64)
        if (
            self.position >= oldest
            and table["stamp"].tobytes() == expected.tobytes()
            and table["check"].tobytes() == expected.astype(np.uint32).tobytes()
        ):
            self.position = head
            return records
        return self._salvage(table, head, oldest).tobytes()

    def _salvage(self, records: Table, head: int, oldest: int) -> Table:
        """Keep the intact records up to `head`, and count the others as lost."""
        slots = self._layout.log_slots
        indices = np.arange(head - len(records), head)
        stamps = records["stamp"].astype(np.int64)
        valid = (stamps == indices + 1) & (records["check"] == stamps & ring.CHECK_MASK)
        if head - self.position > slots and not ((stamps > indices) & (stamps < 2 * head)).any():
            return records[:0]  # no record bears the head out; to follow it would skip all others
        unwritten = np.flatnonzero(stamps <= indices)
        if len(unwritten) and indices[unwritten[0]] != self._unwritten_index:
            # Claimed but not yet filled: it gets one more round before it counts as lost.
            head = self._unwritten_index = int(indices[unwritten[0]])
        valid &= (indices < head) & (indices >= oldest)
        self.lost += max(0, head - self.position) - int(valid.sum())
        self.position = max(head, self.position)
        return records.compress(valid)

    def remove(self) -> None:
        for suffix in ring.SUFFIXES:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._stem + suffix)


def _keep(rows: bytes, kept: Sequence[int]) -> bytes:
    """The rows for which `kept` is true."""
    if all(kept):
        return rows
    size = len(rows) // len(kept)
    return b"".join(rows[row * size : (row + 1) * size] for row, keep in enumerate(kept) if keep)

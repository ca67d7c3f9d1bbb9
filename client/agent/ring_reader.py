"""Reads a rank's ring and notes while the rank writes them, without ever making it wait."""

import contextlib
import mmap
import os
from collections.abc import Iterator

import numpy as np

from rankwatch.protocol import ring, tables
from rankwatch.protocol.blocks import FormatError
from rankwatch.protocol.parsing import load_json
from rankwatch.protocol.ring import Layout, Word
from rankwatch.protocol.tables import Table
from rankwatch.protocol.validation import MAX_NUMBER
from rankwatch.protocol.vocabulary import FIRST_LIFECYCLE, NO_PEER, LaneKind, Op, State

_RECORD, _LANE, _BACKLOG = (
    np.dtype([(name, "<" + code) for name, code in fields])
    for fields in (ring.RECORD_FIELDS, ring.LANE_FIELDS, ring.BACKLOG_FIELDS)
)
_LANE_KINDS: dict[int, int] = {Op.SEND: LaneKind.SEND, Op.RECV: LaneKind.RECV}
_MAX_REREADS = 5
_RECALLED_RECORDS = 256


class _Conversion:
    """Turns a ring's rows into a batch's. One move of bytes costs far less than one a field."""

    def __init__(self, source: np.dtype[np.void], target: np.dtype[np.void]) -> None:
        self._source_bytes, self._target = source.itemsize, target
        self._nothing = np.zeros(0, target)
        moves: list[tuple[int, int]] = []
        self._times: list[str] = []
        target_fields = dict(target.fields or {})
        for name, (kind, offset, *_) in (source.fields or {}).items():
            new_name = name[:-2] + "us" if name.endswith("_ns") else name
            if (field := target_fields.get(new_name)) is not None:
                moves += [(offset + byte, field[1] + byte) for byte in range(kind.itemsize)]
                self._times += [new_name] * (new_name != name)
        self._from, self._to = np.array(moves).T

    def __call__(self, records: Table, rank: int) -> Table:
        if not len(records):
            return self._nothing
        rows = np.zeros((len(records), self._target.itemsize), np.uint8)
        source = np.frombuffer(records.tobytes(), np.uint8).reshape(-1, self._source_bytes)
        rows[:, self._to] = source[:, self._from]
        table: Table = np.frombuffer(rows, self._target)
        table["rank"] = rank
        for name in self._times:
            table[name] //= 1000
        return table


_to_events = _Conversion(_RECORD, tables.EVENT)
_to_lanes = _Conversion(_LANE, tables.LANE)
_to_backlog = _Conversion(_BACKLOG, tables.BACKLOG)


class RingReader:
    def __init__(self, path: str) -> None:
        """Raises OSError or FormatError if the file is not a whole ring of a known version."""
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
        layout = self._layout = Layout(*words[Word.LOG_SLOTS : Word.BACKLOG_SLOTS + 1])
        if not layout.log_slots or layout.total_bytes > len(self._memory):
            raise FormatError("the ring is shorter than its header says")
        self._lanes = np.frombuffer(self._memory, _LANE, layout.lane_slots, layout.lanes_offset)
        self._backlog = np.frombuffer(
            self._memory, _BACKLOG, layout.backlog_slots, layout.backlog_offset
        )
        self._open = np.frombuffer(self._memory, _RECORD, layout.open_slots, layout.open_offset)
        self._log = np.frombuffer(self._memory, _RECORD, layout.log_slots, layout.log_offset)
        self.position = 0  # log records read or lost
        self.lost = 0
        self.damaged_notes = 0
        self._unwritten_index = -1
        self._finished_ids: set[int] = set()

    def resume(self, rank: int, position: int, lost: int) -> Table:
        """Go on where an earlier agent stopped. Returns the last events that it had read."""
        self.position, self.lost = position, lost
        indices = np.arange(max(0, position - _RECALLED_RECORDS), position)
        records: Table = self._log.take(indices % self._layout.log_slots)
        records = records[records["stamp"].astype(np.int64) == indices + 1]
        self._finished_ids = set(records["id"].tolist())
        return _to_events(records, rank)

    @property
    def is_filling(self) -> bool:
        return (self.count(Word.HEAD) - self.position) * 4 > self._layout.log_slots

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

    def read(self, rank: int) -> tuple[Table, Table, Table, Table]:
        """The lanes, the open operations, the newly finished ones and the backlog.

        The order of reading is the reverse of the order of writing, so an operation that a lane
        counts is always found, open or finished.
        """
        raw_lanes = _steady_rows(self._lanes[: self.words[Word.LANES_USED]], "group")
        raw_open = _steady_rows(self._open, "stamp")
        finished = self._drain_log()
        lanes = _to_lanes(raw_lanes, rank)
        open_events = _to_events(self._still_open(raw_open, finished), rank)
        _align_lanes(lanes, open_events)
        backlog = _to_backlog(_steady_rows(self._backlog, "count"), rank)
        return lanes, open_events, _to_events(finished, rank), backlog

    def _still_open(self, records: Table, finished: Table) -> Table:
        """Without rows that are half written, or that their writer had logged and not yet freed."""
        logged = self._finished_ids
        if len(finished):
            logged = logged.union(finished["id"].tolist())
            # A fresh look: one may have begun, and been logged, since `records` were read.
            present = self._open["stamp"].copy()
            self._finished_ids = logged.intersection(present[present != 0].tolist())
        if not len(records):
            return records
        stamps, checks, ids = (records[name].tolist() for name in ("stamp", "check", "id"))
        kept = [
            check == stamp & ring.CHECK_MASK and id_ not in logged
            for stamp, check, id_ in zip(stamps, checks, ids, strict=True)
        ]
        return records if all(kept) else records[kept]

    def _drain_log(self) -> Table:
        slots = self._layout.log_slots
        head = self.count(Word.HEAD)
        if head <= self.position:
            return self._log[:0]
        indices = np.arange(max(self.position, head - slots), head)
        records: Table = self._log.take(indices % slots)
        stamps = records["stamp"].astype(np.int64)
        valid = (stamps == indices + 1) & (records["check"] == stamps & ring.CHECK_MASK)
        oldest = self.count(Word.HEAD) - slots + 1  # the writer may be inside any before it
        if self.position >= oldest and valid.all():
            self.position = head
            return records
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


def rows_of(table: Table, *names: str) -> Iterator[tuple[int, ...]]:
    """Faster than a view of those fields, for which NumPy builds a new type each time."""
    return zip(*(table[name].tolist() for name in names), strict=True)


def _steady_rows(table: Table, occupied: str) -> Table:
    """The rows in use, read until two copies agree, so that none is half written."""
    used = table[occupied].copy().nonzero()[0]  # `nonzero` raises if its input changes meanwhile
    if not len(used):
        return table[:0]
    rows: Table = table.take(used)
    for _ in range(_MAX_REREADS):
        earlier, rows = rows, table.take(used)
        if earlier.tobytes() == rows.tobytes():
            break
    return rows if np.count_nonzero(rows[occupied]) == len(rows) else rows[rows[occupied] != 0]


def _align_lanes(lanes: Table, open_events: Table) -> None:
    """Count operations that began between the two reads, and find how far each device has got."""
    lanes["started"] = lanes["entered"]
    if not len(open_events):
        return
    rows = {key: row for row, key in enumerate(rows_of(lanes, "group", "kind", "peer"))}
    entered, started = lanes["entered"], lanes["started"]
    ordered = rows_of(open_events, "seq", "group", "op", "peer", "state")
    for seq, group, op, peer, state in sorted(ordered, reverse=True):
        key = (group, _LANE_KINDS[op], peer) if op in _LANE_KINDS else (group, 0, NO_PEER)
        if op < FIRST_LIFECYCLE and (row := rows.get(key)) is not None:
            if seq > entered[row]:
                entered[row] = started[row] = seq
            if state == State.ENQUEUED:
                started[row] = seq - 1

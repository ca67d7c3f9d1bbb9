"""Reads a rank's ring and notes while the rank writes them, without ever making it wait."""

import contextlib
import mmap
import os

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
_LANE_KINDS = {Op.SEND: LaneKind.SEND, Op.RECV: LaneKind.RECV}
_MAX_REREADS = 5
_RECALLED_RECORDS = 256


class RingReader:
    def __init__(self, path: str) -> None:
        """Raises OSError or FormatError if the file is not a whole ring of a known version."""
        self.path = path
        self._notes_path = path.removesuffix(ring.RING_SUFFIX) + ring.NOTES_SUFFIX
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
        self._finished_ids = np.zeros(0, np.uint64)

    def resume(self, rank: int, position: int, lost: int) -> Table:
        """Go on where an earlier agent stopped. Returns the last events that it had read."""
        self.position, self.lost = position, lost
        indices = np.arange(max(0, position - _RECALLED_RECORDS), position)
        records: Table = self._log.take(indices % self._layout.log_slots)
        records = records[records["stamp"].astype(np.int64) == indices + 1]
        self._finished_ids = records["id"]
        return _convert(records, tables.EVENT, rank)

    @property
    def is_filling(self) -> bool:
        return (self.count(Word.HEAD) - self.position) * 4 > self._layout.log_slots

    def count(self, word: int) -> int:
        """A word of the header, within what a batch can say."""
        return min(self.words[word], MAX_NUMBER)

    def read_notes(self) -> list[tuple[str, object]]:
        """The whole lines written since the last call. Damaged ones are counted."""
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
        notes = []
        for line in whole.splitlines():
            try:
                kind, body = load_json(line, "a note")
                notes.append((str(kind), body))
            except (TypeError, ValueError):
                self.damaged_notes += 1
        return notes

    def read(self, rank: int) -> tuple[Table, Table, Table, Table]:
        """The lanes, the open operations, the newly finished ones and the backlog.

        The order of reading is the reverse of the order of writing, so an operation that a lane
        counts is always found, open or finished.
        """
        raw_lanes = _steady_rows(self._lanes[: self.words[Word.LANES_USED]], "group")
        raw_open = _steady_rows(self._open, "stamp")
        raw_open = raw_open[raw_open["check"] == raw_open["stamp"] & ring.CHECK_MASK]
        finished = self._drain_log()
        if len(raw_open):
            logged = np.isin(raw_open["id"], np.append(finished["id"], self._finished_ids))
            self._finished_ids = raw_open["id"][logged]
            raw_open = raw_open[~logged]
        lanes = _convert(raw_lanes, tables.LANE, rank)
        open_events = _convert(raw_open, tables.EVENT, rank)
        _align_lanes(lanes, open_events)
        backlog = _convert(_steady_rows(self._backlog, "count"), tables.BACKLOG, rank)
        return lanes, open_events, _convert(finished, tables.EVENT, rank), backlog

    def _drain_log(self) -> Table:
        slots = self._layout.log_slots
        head = self.count(Word.HEAD)
        indices = np.arange(max(self.position, head - slots), head)
        records: Table = self._log.take(indices % slots)
        stamps = records["stamp"].astype(np.int64)
        if head - self.position > slots and not ((stamps > indices) & (stamps < 2 * head)).any():
            return records[:0]  # no record bears the head out; to follow it would skip all others
        unwritten = np.flatnonzero(stamps <= indices)
        if len(unwritten) and indices[unwritten[0]] != self._unwritten_index:
            # Claimed but not yet filled: it gets one more round before it counts as lost.
            head = self._unwritten_index = int(indices[unwritten[0]])
        valid = (stamps == indices + 1) & (records["check"] == stamps & ring.CHECK_MASK)
        valid &= (indices < head) & (indices > self.count(Word.HEAD) - slots)
        self.lost += max(0, head - self.position) - int(valid.sum())
        self.position = max(head, self.position)
        return records if valid.all() else records[valid]

    def remove(self) -> None:
        for path in (self.path, self._notes_path):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)


def _steady_rows(table: Table, occupied: str) -> Table:
    """The rows in use, read until two copies agree, so that none is half written."""
    used = np.flatnonzero(table[occupied])
    rows: Table = table.take(used)
    for _ in range(_MAX_REREADS if len(used) else 0):
        earlier, rows = rows, table.take(used)
        if earlier.tobytes() == rows.tobytes():
            break
    return rows if rows[occupied].all() else rows[rows[occupied] != 0]


def _convert(records: Table, dtype: np.dtype[np.void], rank: int) -> Table:
    table = np.zeros(len(records), dtype)
    if len(records):
        table["rank"] = rank
        wanted = dtype.names or ()
        for name in records.dtype.names or ():
            if name.endswith("_ns"):
                table[name[:-2] + "us"] = records[name] // 1000
            elif name in wanted:
                table[name] = records[name]
    return table


def _align_lanes(lanes: Table, open_events: Table) -> None:
    """Count operations that began between the two reads, and find how far each device has got."""
    lanes["started"] = lanes["entered"]
    if not len(open_events):
        return
    rows = {key: row for row, key in enumerate(lanes[["group", "kind", "peer"]].tolist())}
    entered, started = lanes["entered"], lanes["started"]
    ordered = open_events[["seq", "group", "op", "peer", "state"]].tolist()
    for seq, group, op, peer, state in sorted(ordered, reverse=True):
        key = (group, _LANE_KINDS[op], peer) if op in _LANE_KINDS else (group, 0, NO_PEER)
        if op < FIRST_LIFECYCLE and (row := rows.get(key)) is not None:
            if seq > entered[row]:
                entered[row] = started[row] = seq
            if state == State.ENQUEUED:
                started[row] = seq - 1

"""A block's summary: what the server needs of its events, so that it need not decode them.

In a large job, the agent sends one after each block. A summary is never kept for long, since it can
be computed again from its block. It is not compressed: inflating would cost more than its use.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from operator import mul
from typing import NamedTuple

import numpy as np

from rankwatch.protocol.blocks import MAX_EVENTS, FormatError
from rankwatch.protocol.columns import Events
from rankwatch.protocol.tables import CALL, EVENT, EVENT_TIMES, Column, Table, shift_times
from rankwatch.protocol.vocabulary import FIRST_LIFECYCLE

MAGIC = b"S1"  # no block begins so
RUN_BITS = 6  # the sequence numbers of a run differ only in these bits
UNTIMED_US = (1 << 31) - 1
FOLLOWED_RANK = 0
SHORTEST_SPAN_US = 100_000  # of those that a long window shows

# One rank's events of one call, in one block.
SERIES = np.dtype(
    [
        ("first_us", "<i8"),  # when the first began to block
        ("last_us", "<i8"),  # when the last ended
        ("call", "<i4"),  # a row of `calls`
        ("rank", "<i4"),
        ("step", "<u4"),  # the lowest
        ("count", "<i4"),
        ("covered_us", "<f4"),  # at most, they blocked so long; of a pipeline's marks, their length
        ("blocked_us", "<f4"),  # the same, if calls whose end was seen late are left out
        ("transfer_us", "<f4"),  # the part of `blocked_us` that was no waiting
        ("moving_us", "<f4"),  # all of the transfer, also where it blocked nothing
    ]
)
# A rank's gaps of about one length. The last of them came before a call of this series.
GAPS = np.dtype([("series", "<i4"), ("count", "<i4"), ("total_us", "<f4")])
LATE = np.dtype([("series", "<i4"), ("by_gc", "<i4"), ("late_us", "<i8"), ("at_us", "<i8")])
# Calls whose peers are in other blocks: the next `count` timings have consecutive numbers.
RUN = np.dtype([("first_seq", "<i8"), ("series", "<i4"), ("count", "<i4")])
TIMING = np.dtype(
    [
        ("duration_us", "<i4"),  # or UNTIMED_US
        ("series", "<u2"),  # after that of its run
        ("step", "<u2"),  # after that of its series
        ("blocked", "<f2"),  # as a share of the duration
        ("before_ms", "<f2"),  # from its end to the end of its series
        ("queued_ms", "<f2"),  # from its call to its start
        ("own_ms", "<f2"),  # since the rank's previous call in the group
        ("period_ms", "<f2"),  # between the two calls; negative if the host was ahead of its device
        ("gc_ms", "<f2"),  # of a garbage collection between them
    ]
)
_DTYPES = (CALL, SERIES, GAPS, LATE, RUN, TIMING, EVENT, EVENT)
_ROW_BYTES = [dtype.itemsize for dtype in _DTYPES]
_COUNTS = struct.Struct(f"<{1 + len(_DTYPES)}I")  # the events, and each table's rows
_HEADER = struct.Struct("<2sIqqii")  # magic, the block's bytes, and its extent


class Extent(NamedTuple):
    """What the store indexes a block by."""

    first_us: int
    last_us: int
    first_rank: int
    last_rank: int


def extents_of(events: Events, starts: Sequence[int]) -> Iterator[Extent]:
    """The extent of each block of these events, given the row at which each begins."""
    enqueued_us, finished_us, ranks = events["enqueued_us"], events["finished_us"], events["rank"]
    if not finished_us.all():
        finished_us = np.where(finished_us != 0, finished_us, enqueued_us)
    columns = (
        np.minimum.reduceat(enqueued_us, starts),
        np.maximum(*(np.maximum.reduceat(each, starts) for each in (enqueued_us, finished_us))),
        np.minimum.reduceat(ranks, starts),
        np.maximum.reduceat(ranks, starts),
    )
    return map(Extent, *(column.tolist() for column in columns))


@dataclass
class BlockSummary:
    events: int
    calls: Table
    series: Table
    gaps: Table
    late: Table
    runs: Table
    timings: Table
    suspects: Table  # the calls of matches that may differ, as events with approximate times
    followed: Table  # the events of FOLLOWED_RANK, and the long spans of all

    @property
    def tables(self) -> list[Table]:
        return [getattr(self, each.name) for each in fields(self)[1:]]

    @cached_property
    def communication(self) -> Table:
        """The series that are not a pipeline's marks."""
        is_mark = self.calls["op"] >= FIRST_LIFECYCLE
        rows = is_mark.take(self.series["call"])
        return self.series.compress(~rows) if rows.any() else self.series

    @property
    def size_bytes(self) -> int:
        return sum(table.nbytes for table in self.tables)

    def pack(self) -> bytes:
        counts = _COUNTS.pack(self.events, *map(len, self.tables))
        return b"".join([counts, *(table.view(np.uint8).data for table in self.tables)])


def encode_summary(summary: BlockSummary, block: bytes, extent: Extent) -> bytes:
    return _HEADER.pack(MAGIC, len(block), *extent) + summary.pack()


def open_summary(data: bytes, block: bytes, events: int) -> tuple[Extent, memoryview]:
    """Checks that a summary is of this block, and returns its extent and its packed tables."""
    if len(data) < _HEADER.size + _COUNTS.size:
        raise FormatError("a summary is shorter than its header")
    _, block_bytes, *extent = _HEADER.unpack_from(data)
    claimed, *counts = _COUNTS.unpack_from(data, _HEADER.size)
    if (block_bytes, claimed) != (len(block), events):
        raise FormatError("a summary is not that of its block")
    size_bytes = sum(map(mul, counts, _ROW_BYTES))
    if len(data) != _HEADER.size + _COUNTS.size + size_bytes or max(counts) > MAX_EVENTS:
        raise FormatError("a summary's length is not what its header says")
    return Extent(*extent), memoryview(data)[_HEADER.size :]


class Joined(NamedTuple):
    """Several summaries as one, and the rows that each table has of each of them."""

    summary: BlockSummary
    rows: dict[str, Column]

    def shift_times(self, offsets_us: Column) -> BlockSummary:
        """Moves each of them to another clock, in place."""
        summary, rows = self
        shift_times(summary.series, ("first_us", "last_us"), offsets_us.repeat(rows["series"]))
        shift_times(summary.late, ("at_us",), offsets_us.repeat(rows["late"]))
        shift_times(summary.suspects, EVENT_TIMES, offsets_us.repeat(rows["suspects"]))
        shift_times(summary.followed, EVENT_TIMES, offsets_us.repeat(rows["followed"]))
        return summary


def join_packed(packed: Sequence[bytes | memoryview]) -> Joined:
    """One writable summary of many. Each byte is copied once."""
    counts = np.array([_COUNTS.unpack_from(each) for each in packed], np.int64)
    sizes = counts[:, 1:] * _ROW_BYTES
    ends = _COUNTS.size + sizes.cumsum(axis=1)
    views = [memoryview(each) for each in packed]
    tables = [
        np.frombuffer(
            bytearray().join([view[a:b] for view, a, b in zip(views, starts, stops, strict=True)]),
            dtype,
        )
        for dtype, starts, stops in zip(
            _DTYPES, (ends - sizes).T.tolist(), ends.T.tolist(), strict=True
        )
    ]
    return _joined(tables, counts)


def join_summaries(parts: Sequence[BlockSummary]) -> BlockSummary:
    if len(parts) == 1:
        return parts[0]
    by_part = [part.tables for part in parts]
    tables = [
        np.frombuffer(bytearray().join([each.view(np.uint8).data for each in same]), dtype)
        for dtype, same in zip(_DTYPES, zip(*by_part, strict=True), strict=True)
    ]
    counts = [[part.events, *map(len, own)] for part, own in zip(parts, by_part, strict=True)]
    return _joined(tables, np.array(counts, np.int64)).summary


def _joined(tables: list[Table], counts: Column) -> Joined:
    """Makes the tables' references to each other count from the first summary's first row."""
    summary = BlockSummary(int(counts[:, 0].sum()), *tables)
    rows = {each.name: column for each, column in zip(fields(BlockSummary), counts.T, strict=True)}
    first_call, first_series = (rows[name].cumsum() - rows[name] for name in ("calls", "series"))
    summary.series["call"] += first_call.repeat(rows["series"])
    for name in ("gaps", "late", "runs"):
        getattr(summary, name)["series"] += first_series.repeat(rows[name])
    return Joined(summary, rows)

"""Turns events into parts. A chunk of events waits until the matcher has found all their peers."""

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from rankwatch.matching.arrays import NEVER, run_starts
from rankwatch.matching.blocked_time import BlockedTime, is_timed, share_transfers, transfers_us
from rankwatch.matching.buffer import Chunk, Matches, member_counts
from rankwatch.matching.groups import Groups
from rankwatch.matching.lateness import Lateness
from rankwatch.matching.matcher import Matcher
from rankwatch.protocol.columns import Events
from rankwatch.protocol.summary import SHORTEST_SPAN_US, BlockSummary
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import FIRST_POINT_TO_POINT, Op
from rankwatch.server.rollups import levels
from rankwatch.server.rollups.cells import RANK_SHIFT, Cells, cells_of, kinds_of
from rankwatch.server.rollups.markers import (
    SPAN,
    STEP,
    Marks,
    StepTimer,
    spans_of,
)
from rankwatch.server.rollups.parts import FEWEST_MEMBERS, Part, Transfers
from rankwatch.server.rollups.summary_totals import cells_in, totals_in
from rankwatch.server.rollups.totals import (
    CALL_TOTAL,
    RANK_TOTAL,
    Totals,
    call_totals,
    late_totals,
    pipeline_totals,
)
from rankwatch.server.rollups.untimed import UntimedCounter


@dataclass
class _Uncounted:
    """A chunk, with the figures of the matches that it completed. They are counted together, so
    that a server which resumes after the chunk does not count them again."""

    chunk: Chunk
    late: list[Table] = field(default_factory=list)  # RANK_TOTAL rows
    transfers: list[tuple[int, Transfers]] = field(default_factory=list)  # with their tiles


class Aggregator:
    def __init__(self, world_size: int) -> None:
        self.counted = 0  # chunks
        self.until_us = 0  # the latest end that is counted
        self._groups, self._host = Groups([], world_size), np.arange(world_size)
        self._finest = levels.finest_level(world_size)
        self._matcher = Matcher()
        self._lateness = Lateness()
        self._blocked_time = BlockedTime()
        self._untimed = UntimedCounter()
        self._step_timer = StepTimer()
        self._uncounted: deque[_Uncounted] = deque()
        self._parts: dict[tuple[int, int], Part] = defaultdict(Part)

    @property
    def added(self) -> int:
        return self.counted + len(self._uncounted)

    @property
    def matched(self) -> int:
        """The number of chunks up to which no call lacks a peer."""
        numbered = enumerate(self._uncounted, self.counted)
        return next((number for number, each in numbered if len(each.chunk.pending)), self.added)

    @property
    def uncounted_events(self) -> int:
        return sum(len(each.chunk.events) for each in self._uncounted)

    def add(self, events: Events, groups: Groups, host: Column) -> None:
        self._groups, self._host = groups, host
        self._uncounted.append(new := _Uncounted(Chunk(events)))
        self._measure(self._matcher.add(new.chunk, groups), new)

    def add_summary(self, summary: BlockSummary, groups: Groups) -> None:
        """Counts a summary whose calls have all been settled, as one chunk."""
        self.counted += 1
        own = summary.followed
        self._count_marks(Events.of(own[(own["op"] == Op.STEP) | (own["op"] == Op.SPAN)]))
        for tile, totals in totals_in(summary, groups):
            self._parts[0, tile].totals.append(totals)
        self._count_cells(cells_in(summary, self._finest))
        self.until_us = int(summary.communication["last_us"].max(initial=self.until_us))

    def add_transfers(self, transfers: Table) -> None:
        """Takes TRANSFER rows. One that comes twice counts once."""
        large = transfers[transfers["members"] >= FEWEST_MEMBERS]
        for tile, rows in levels.by_tile(large["at_us"], 0):
            own = Transfers(large["key"][rows], large["transfer_us"][rows])
            self._parts[0, tile].transfers.append(own)

    def count_up_to(self, number: int) -> None:
        """Counts the first `number` chunks, with the peers that have been found for them."""
        while self.counted < number:
            oldest = self._uncounted.popleft()
            self.counted += 1
            if len(oldest.chunk.pending):
                self._measure(self._matcher.give_up([oldest.chunk]), oldest)
            self._count_marks(oldest.chunk.events)
            self._count_calls(oldest.chunk)
            for rows in oldest.late:
                self._count_ranks(rows)
            for tile, transfers in oldest.transfers:
                self._parts[0, tile].transfers.append(transfers)

    def drain(self) -> dict[tuple[int, int], Part]:
        """All that has been counted since the last call, by level and tile."""
        parts, self._parts = self._parts, defaultdict(Part)
        return parts

    def _measure(self, matches: Matches, into: _Uncounted) -> None:
        transfer_us, members = share_transfers(matches), member_counts(matches, self._groups)
        large = (members >= FEWEST_MEMBERS) & (matches["found"] >= members) & (transfer_us < NEVER)
        keys, transfer_us = matches["key"][large], transfer_us[large]
        for tile, rows in levels.by_tile(matches["finished_us"][large], 0):
            into.transfers.append((tile, Transfers(keys[rows], transfer_us[rows])))
        late = self._lateness.find(matches, self._groups, self._host)
        into.late.append(late_totals(late.calls["rank"], late.late_us, late.calls["finished_us"]))

    def _count_ranks(self, ranks: Table) -> None:
        for tile, rows in levels.by_tile(ranks["last_us"], 0):
            self._parts[0, tile].totals.append(Totals(ranks[rows], np.zeros(0, CALL_TOTAL)))

    def _count_cells(self, all_cells: Iterable[Cells]) -> None:
        for cells in all_cells:
            for tile, piece in cells.by_tile():
                self._parts[cells.level, tile].cells.append(piece)

    def _count_marks(self, events: Events) -> None:
        marks = events.compress((events.calls["op"] >= Op.SPAN).take(events["call"]))
        op, length_us = marks["op"], marks["finished_us"] - marks["enqueued_us"]
        steps = self._step_timer.time(marks.compress(op == Op.STEP))
        for tile, rows in levels.by_tile(steps["at_us"], 0):
            self._parts[0, tile].marks.append(Marks(steps[rows], np.zeros(0, SPAN)))
        own = np.flatnonzero(((op == Op.MICRO_STEP) | (op == Op.PIPELINE)) & (length_us >= 0))
        times_us = (marks["enqueued_us"][own], marks["finished_us"][own], length_us[own])
        self._count_ranks(pipeline_totals(marks["rank"][own], op[own], 1, *times_us))
        spans, level = (
            spans_of(marks.compress((op == Op.SPAN) & (length_us >= SHORTEST_SPAN_US))),
            0,
        )
        while len(spans):  # each goes where it is shorter than a tile, so that a query finds it
            fits = spans["end_us"] - spans["start_us"] <= levels.tile_us(level)
            fits |= level == levels.LEVELS - 1
            for tile, rows in levels.by_tile(spans["end_us"][fits], level):
                self._parts[level, tile].marks.append(Marks(np.zeros(0, STEP), spans[fits][rows]))
            spans, level = spans[~fits], level + 1

    def _count_calls(self, chunk: Chunk) -> None:
        events, calls = chunk.events, chunk.events.calls
        timed, all_blocked_us, _ = self._blocked_time.measure(events, is_timed(events))
        kinds, members = kinds_of(calls["group"], calls["op"]), member_counts(calls, self._groups)
        for tile, totals in self._untimed.count(events, timed, all_blocked_us):
            self._parts[0, tile].totals.append(totals)
        for tile, own in levels.by_tile(events["finished_us"].take(timed), 0):
            rows, blocked_us = timed[own], all_blocked_us[own]
            call, rank, end_us = (
                events[name].take(rows) for name in ("call", "rank", "finished_us")
            )
            moving_us = transfers_us(chunk, rows)
            transfer_us = np.minimum(blocked_us, moving_us)
            waiting_us = blocked_us - transfer_us
            series = kinds.take(call) | rank << RANK_SHIFT
            self._count_cells(cells_of(self._finest, series, end_us, waiting_us, transfer_us))
            firsts = run_starts(rank)
            ranks = np.zeros(len(firsts), RANK_TOTAL)
            ranks["rank"] = rank.take(firsts)
            ranks["first_us"] = np.minimum.reduceat(end_us - blocked_us, firsts)
            ranks["last_us"] = np.maximum.reduceat(end_us, firsts)
            ranks["operations"] = np.diff(firsts, append=len(rank))
            ranks["waiting_us"] = np.add.reduceat(waiting_us, firsts)
            ranks["transfer_us"] = np.add.reduceat(transfer_us, firsts)
            is_collective = (calls["op"] < FIRST_POINT_TO_POINT).astype(np.int64)
            ranks["collectives"] = np.add.reduceat(is_collective.take(call), firsts)
            times_us = {
                "waiting_us": waiting_us,
                "transfer_us": transfer_us,
                "moving_us": moving_us,
            }
            by_call = call_totals(calls, members, call, None, times_us)
            self._parts[0, tile].totals.append(Totals(ranks, by_call))
            self.until_us = max(self.until_us, int(ranks["last_us"].max()))

"""Turns events into parts. A chunk of events waits until the matcher has found all their peers."""

from collections import defaultdict, deque
from dataclasses import dataclass, field

import numpy as np

from rankwatch.protocol.columns import Events
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import FIRST_POINT_TO_POINT, Op, State
from rankwatch.server.analysis.arrays import NEVER, run_starts
from rankwatch.server.analysis.matching.blocked_time import (
    BlockedTime,
    is_timed,
    share_transfers,
    transfers_us,
)
from rankwatch.server.analysis.matching.buffer import Chunk, Matches, member_counts
from rankwatch.server.analysis.matching.lateness import Lateness, lateness_weights
from rankwatch.server.analysis.matching.matcher import Matcher
from rankwatch.server.analysis.state.groups import Groups
from rankwatch.server.rollups import levels
from rankwatch.server.rollups.cells import RANK_SHIFT, cells_of, kinds_of
from rankwatch.server.rollups.markers import (
    SHORTEST_SPAN_US,
    SPAN,
    STEP,
    Marks,
    StepTimer,
    spans_of,
)
from rankwatch.server.rollups.parts import FEWEST_MEMBERS, Part, Transfers
from rankwatch.server.rollups.totals import CALL_TOTAL, LOG_SCALE, RANK_TOTAL, Totals, add_up_calls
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
        self._blocked_time = BlockedTime(world_size)
        self._untimed = UntimedCounter(world_size)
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
        ranks = np.zeros(len(late.calls), RANK_TOTAL)
        ranks["rank"], ranks["late_us"] = late.calls["rank"], late.late_us
        ranks["late_calls"], ranks["late_weight"] = 1, LOG_SCALE * lateness_weights(late.late_us)
        ranks["log_late"] = ranks["late_weight"] * np.log(late.late_us)
        ranks["first_us"] = ranks["last_us"] = late.calls["finished_us"]
        into.late.append(ranks)

    def _count_ranks(self, ranks: Table) -> None:
        for tile, rows in levels.by_tile(ranks["last_us"], 0):
            self._parts[0, tile].totals.append(Totals(ranks[rows], np.zeros(0, CALL_TOTAL)))

    def _count_marks(self, events: Events) -> None:
        marks = events.compress((events.calls["op"] >= Op.SPAN).take(events["call"]))
        op, length_us = marks["op"], marks["finished_us"] - marks["enqueued_us"]
        steps = self._step_timer.time(marks.compress(op == Op.STEP))
        for tile, rows in levels.by_tile(steps["at_us"], 0):
            self._parts[0, tile].marks.append(Marks(steps[rows], np.zeros(0, SPAN)))
        of_pipeline = ((op == Op.MICRO_STEP) | (op == Op.PIPELINE)) & (length_us >= 0)
        self._count_ranks(_pipeline_totals(marks.compress(of_pipeline)))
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
            for cells in cells_of(self._finest, series, end_us, waiting_us, transfer_us):
                for own_tile, piece in cells.by_tile():
                    self._parts[cells.level, own_tile].cells.append(piece)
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
            by_call = _call_totals(calls, members, call, times_us)
            self._parts[0, tile].totals.append(Totals(ranks, by_call))
            self.until_us = max(self.until_us, int(ranks["last_us"].max()))


def _call_totals(calls: Table, members: Column, call: Column, times_us: dict[str, Column]) -> Table:
    totals = np.zeros(len(calls), CALL_TOTAL)
    moved = calls["bytes"] * (calls["state"] == State.COMPLETED)
    totals["site"], totals["op"], totals["members"] = calls["site"], calls["op"], members
    totals["scale"] = np.log2(np.maximum(moved, 0.5)).round()
    totals["calls"] = np.bincount(call, None, len(calls))
    totals["bytes"] = totals["calls"] * moved
    for name, column in times_us.items():
        totals[name] = np.bincount(call, column, len(calls))
    return add_up_calls(totals.compress(totals["calls"] > 0))


def _pipeline_totals(marks: Events) -> Table:
    rows = np.zeros(len(marks), RANK_TOTAL)
    rows["rank"] = marks["rank"]
    rows["first_us"], rows["last_us"] = marks["enqueued_us"], marks["finished_us"]
    length_us, is_micro_step = rows["last_us"] - rows["first_us"], marks["op"] == Op.MICRO_STEP
    rows["micro_steps"], rows["micro_step_us"] = is_micro_step, length_us * is_micro_step
    rows["pipeline_us"] = length_us * ~is_micro_step
    return rows

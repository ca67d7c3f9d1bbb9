"""Sums up a window of a job's time: exactly from its events, or by whole tiles from its rollups."""

from dataclasses import dataclass

import numpy as np

from rankwatch.matching.arrays import mask_of
from rankwatch.matching.blocked_time import BlockedTime, is_timed, is_untimed
from rankwatch.matching.buffer import Chunk, Matches, member_counts
from rankwatch.matching.groups import Groups
from rankwatch.matching.lateness import Lateness, lateness_weights
from rankwatch.protocol.columns import Events
from rankwatch.protocol.tables import Column, Table, concatenate
from rankwatch.protocol.vocabulary import FIRST_LIFECYCLE, FIRST_POINT_TO_POINT, Activity, Op, State
from rankwatch.server.api.queries.operations import read_open
from rankwatch.server.api.queries.rank_states import read_rank_reports
from rankwatch.server.api.queries.selection import find_blocks, load
from rankwatch.server.api.queries.spans import open_intervals, waiting_so_far_us
from rankwatch.server.api.queries.transfer_times import SKEW_US, TransferTimes
from rankwatch.server.retention import kept_windows
from rankwatch.server.rollups import levels
from rankwatch.server.rollups.markers import Marks
from rankwatch.server.rollups.query import BLOCK_WEIGHT, RollupQuery, read_layout, weight_of
from rankwatch.server.rollups.totals import CALL_TOTAL, RANK_TOTAL, UNTIMED, Totals
from rankwatch.server.store import Job, ObjectStoreError, Reader

MAX_WEIGHT = 500_000  # of the blocks that one request reads for itself, in events
_MAX_STEPS = 500
_MOST_TILES = 16  # a window is widened to whole tiles, so this also sets how closely it is met
_TOTALS_AT_ONCE = 16


@dataclass(frozen=True)
class WindowSums:
    start_us: int
    end_us: int
    length_us: float
    ranks: Table  # RANK_TOTAL, of the ranks whose time is known
    calls: Table  # CALL_TOTAL, with each call whole
    held_us: Column  # by row of `calls`: how long they held ranks up inside the window
    before_us: Column | None = None  # likewise, the ranks' own work before them; needs events


class WindowReader:
    """Reads windows of one attempt."""

    def __init__(self, reader: Reader, job: Job) -> None:
        self._reader = reader
        self._job = job
        self.rollups = RollupQuery(reader, job)

    def level_for(self, start_us: int, end_us: int, most_tiles: int = _MOST_TILES) -> int:
        first_us, last_us = self._lived(start_us, end_us)
        least_bin_us = (last_us - first_us) / (most_tiles * levels.TILE_BINS)
        return self.rollups.level_for(first_us, least_bin_us)

    def steps(self, start_us: int, end_us: int) -> Table:
        """STEP rows of the timed steps that ended in the window."""
        first_us, level = self._lived(start_us, end_us)[0], self.level_for(start_us, end_us)
        parts = self.rollups.parts(level, first_us, end_us, "marks")
        marks = [each.between(start_us, end_us) for part in parts for each in part.marks]
        steps = Marks.merge(marks, _MAX_STEPS, 0).steps
        return steps.compress(steps["count"] > 0)

    def from_rollups(self, start_us: int, end_us: int, level: int | None = None) -> WindowSums:
        """Of the operations that ended in the tiles which the window touches."""
        level = self.level_for(start_us, end_us) if level is None else level
        found: list[Totals] = []
        for part in self.rollups.parts(level, self._lived(start_us, end_us)[0], end_us, "totals"):
            found += part.totals
            if len(found) >= _TOTALS_AT_ONCE:
                found = [Totals.merge(found)]
        totals = Totals.merge(found)
        ranks, calls = totals.ranks, totals.calls
        if len(ranks):
            start_us, end_us = int(ranks["first_us"].min()), int(ranks["last_us"].max())
        # Each rank's own clock measures this, so it is right however far apart the clocks are.
        length_us = float((ranks["last_us"] - ranks["first_us"]).max(initial=1))
        held_us = calls["waiting_us"] + calls["transfer_us"]
        held_us += calls["moving_us"] * (calls["scale"] == UNTIMED)
        return WindowSums(start_us, end_us, length_us, ranks, calls, held_us)

    def from_events(self, start_us: int, end_us: int, margin_us: int = 0) -> WindowSums | None:
        """Of exactly this window. None if its events are too many, not all kept, or unreadable.

        Work at its edges is given to a call site only if both calls around it are in the margin.
        """
        margin_us += SKEW_US
        job, (start_us, end_us) = self._job, self._lived(start_us, end_us)
        if start_us >= end_us:
            return None
        if (blocks := self.affordable_blocks(start_us - margin_us, end_us + margin_us)) is None:
            return None
        try:
            events = load(self._reader, job, blocks)
        except ObjectStoreError:
            return None
        groups, host = read_layout(self._reader, job)
        window = _Window(start_us, end_us, job.world_size)
        transfer_times = TransferTimes(self._reader, job, groups, self.rollups)
        rows, blocked_us, _ = BlockedTime().measure(events, is_timed(events))
        inside = window.touches(events["finished_us"][rows], blocked_us)
        rows, blocked_us = rows[inside], blocked_us[inside]
        moving_us = transfer_times.find(events, rows, blocks)[0]
        window.add_timed(events.take(rows), blocked_us, moving_us, groups)
        window.add_untimed_and_own_work(events)
        window.add_lateness(events, groups, host)
        window.add_marks(events)
        still_open, seen_us = read_open(self._reader, job)
        waited_us = waiting_so_far_us(still_open, seen_us, groups)
        window.add_intervals(*open_intervals(still_open, seen_us, waited_us))
        known = mask_of(np.append(events["rank"], still_open["rank"]), job.world_size)
        if not job.imported:
            reports = read_rank_reports(self._reader, job)
            is_alive = reports.has_reported & (reports.heartbeats["activity"] != Activity.ENDED)
            known |= is_alive & (reports.reported_us >= start_us)
        return window.sums(known)

    def affordable_blocks(
        self, start_us: int, end_us: int, ranks: Column | None = None
    ) -> Table | None:
        """The blocks of a window and a mask of ranks, unless they are too many or have expired."""
        if self._has_expired(start_us, end_us):
            return None
        ranks = np.ones(self._job.world_size, bool) if ranks is None else ranks
        most = MAX_WEIGHT // BLOCK_WEIGHT
        blocks = find_blocks(self._reader, self._job, start_us, end_us, ranks, most)
        return None if blocks is None or weight_of(blocks) > MAX_WEIGHT else blocks

    def _lived(self, start_us: int, end_us: int) -> tuple[int, int]:
        return max(start_us, self._job.first_event_us), min(end_us, self.rollups.last_us)

    def _has_expired(self, start_us: int, end_us: int) -> bool:
        """Whether retention has taken some of the window's events."""
        first_us = max(start_us, self._job.first_event_us)
        last_us = min(end_us, self.rollups.expired_us.get(0, first_us))
        if last_us <= first_us:
            return False
        kept = kept_windows(self._reader, self._job, first_us)
        return not any(since_us <= first_us and last_us <= until_us for since_us, until_us in kept)


class _Window:
    """Adds up the parts of events that lie between two times."""

    def __init__(self, start_us: int, end_us: int, world_size: int) -> None:
        self._start_us, self._end_us = start_us, end_us
        self._ranks = np.zeros(world_size, RANK_TOTAL)
        self._ranks["rank"] = np.arange(world_size)
        self._calls: list[tuple[Table, Column, Column]] = []

    def sums(self, known: Column) -> WindowSums:
        calls, held_us, before_us = zip(*self._calls, strict=True)
        return WindowSums(
            self._start_us,
            self._end_us,
            self._end_us - self._start_us,
            self._ranks.compress(known),
            concatenate(calls, CALL_TOTAL),
            np.concatenate(held_us),
            np.concatenate(before_us),
        )

    def touches(self, end_us: Column, length_us: Column) -> Column:
        touching: Column = (end_us > self._start_us) & (end_us - length_us < self._end_us)
        return touching

    def add_intervals(self, rank: Column, since_us: Column, met_us: Column, end_us: Column) -> None:
        """These ranks waited from `since_us` to `met_us`, and then transferred."""
        self._add("waiting_us", rank, self._inside_us(met_us, met_us - since_us))
        self._add("transfer_us", rank, self._inside_us(end_us, end_us - met_us))

    def add_timed(
        self, events: Events, blocked_us: Column, moving_us: Column, groups: Groups
    ) -> None:
        end_us, transfer_us = events["finished_us"], np.minimum(blocked_us, moving_us)
        self.add_intervals(events["rank"], end_us - blocked_us, end_us - transfer_us, end_us)
        moved = events.calls["bytes"] * (events.calls["state"] == State.COMPLETED)
        calls = self._count(events, self._inside_us(end_us, blocked_us))
        calls["members"], calls["bytes"] = (
            member_counts(events.calls, groups),
            calls["calls"] * moved,
        )
        calls["scale"] = np.log2(np.maximum(moved, 0.5)).round()
        calls["waiting_us"] = _by_call(events, blocked_us - transfer_us)
        calls["transfer_us"] = _by_call(events, transfer_us)
        calls["moving_us"] = _by_call(events, moving_us)

    def add_untimed_and_own_work(self, events: Events) -> None:
        """It follows `add_timed`, whose time it takes off that of all operations."""
        untimed, ranks = is_untimed(events), self._ranks
        rows, blocked_us, gap_us = BlockedTime().measure(events, is_timed(events) | untimed)
        events, untimed = events.take(rows), untimed.take(rows)
        held_us = self._inside_us(events["finished_us"], blocked_us)
        work_us = self._inside_us(events["finished_us"] - blocked_us, gap_us)
        self._calls.append(
            (_blank_totals(events), np.zeros(len(events.calls)), _by_call(events, work_us))
        )
        if (untimed := untimed & self.touches(events["finished_us"], blocked_us)).any():
            self._add("untimed_us", events["rank"], held_us)
            ranks["untimed_us"] -= ranks["waiting_us"] + ranks["transfer_us"]
            events = events.compress(untimed)
            calls = self._count(events, held_us[untimed])
            calls["scale"], calls["bytes"] = UNTIMED, calls["calls"] * events.calls["bytes"]
            calls["moving_us"] = _by_call(events, blocked_us[untimed])

    def add_lateness(self, events: Events, groups: Groups, host: Column) -> None:
        events = events.compress(events["op"] < FIRST_LIFECYCLE)
        late = Lateness().find(Matches.pending_in([Chunk(events)]), groups, host)
        inside = self.touches(late.calls["started_us"], late.late_us)
        calls, late_us = late.calls.compress(inside), late.late_us[inside]
        weights = lateness_weights(late_us)
        self._add("late_calls", calls["rank"], None)
        self._add("late_us", calls["rank"], self._inside_us(calls["started_us"], late_us))
        self._add("late_weight", calls["rank"], weights)
        self._add("log_late", calls["rank"], weights * np.log(late_us))

    def add_marks(self, events: Events) -> None:
        for op, name in ((Op.MICRO_STEP, "micro_step_us"), (Op.PIPELINE, "pipeline_us")):
            marks = events.compress(events["op"] == op)
            end_us = marks["finished_us"]
            inside_us = self._inside_us(end_us, end_us - marks["enqueued_us"])
            self._add(name, marks["rank"], inside_us)
            self._add("micro_steps", marks["rank"], (inside_us > 0) & (op == Op.MICRO_STEP))

    def _count(self, events: Events, held_us: Column) -> Table:
        """Counts operations. Returns their totals by call, for the caller to complete."""
        self._add("operations", events["rank"], None)
        self._add("collectives", events["rank"], events["op"] < FIRST_POINT_TO_POINT)
        calls = _blank_totals(events)
        calls["calls"] = _by_call(events, None)
        self._calls.append((calls, _by_call(events, held_us), np.zeros(len(calls))))
        return calls

    def _add(self, name: str, rank: Column, values: Column | None) -> None:
        self._ranks[name] += np.bincount(rank, values, len(self._ranks))

    def _inside_us(self, end_us: Column, length_us: Column) -> Column:
        since_us = np.maximum(end_us - length_us, self._start_us)
        inside_us: Column = (np.minimum(end_us, self._end_us) - since_us).clip(0)
        return inside_us


def _blank_totals(events: Events) -> Table:
    calls = np.zeros(len(events.calls), CALL_TOTAL)
    calls["site"], calls["op"], calls["scale"] = events.calls["site"], events.calls["op"], -1
    return calls


def _by_call(events: Events, values: Column | None) -> Column:
    return np.bincount(events["call"], values, len(events.calls))

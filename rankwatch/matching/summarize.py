"""Turns finished events into a summary. The agent does so for each block of a large job, and the
server for the blocks that came without one."""

from collections.abc import Callable

import numpy as np

from rankwatch.matching.arrays import NEVER, greatest_by, group_by, least_by, mix, runs
from rankwatch.matching.blocked_time import (
    BlockedTime,
    blocked_since_us,
    durations_us,
    gap_bins,
    is_timed,
    starts_of,
    work_us,
)
from rankwatch.matching.buffer import can_match, link_keys
from rankwatch.matching.lateness import collection_before_us, is_ahead, own_time_us
from rankwatch.matching.settle import GivenUp, settle
from rankwatch.matching.unsettled import Unsettled
from rankwatch.protocol.columns import Events
from rankwatch.protocol.summary import (
    FOLLOWED_RANK,
    GAPS,
    LATE,
    RUN,
    RUN_BITS,
    SERIES,
    SHORTEST_SPAN_US,
    TIMING,
    UNTIMED_US,
    BlockSummary,
)
from rankwatch.protocol.tables import EVENT, Column, Table
from rankwatch.protocol.vocabulary import FIRST_LIFECYCLE, Op

_MAX_OFFSET = (1 << 16) - 1
_LONGEST_MS = 60_000  # fits a float of 16 bits


class Summarizer:
    """Is shown a host's blocks in order, since a call may overlap those of the block before."""

    def __init__(self) -> None:
        self._all_calls = BlockedTime()
        self._timed_calls = BlockedTime()
        self._latest = np.zeros(0, EVENT)  # each rank's last call on each link

    def summarize(self, events: Events, member_counts: Callable[[Table], Column]) -> BlockSummary:
        """`member_counts` says for some calls how many ranks take part, or 0 if that is unknown."""
        op = events.calls["op"]
        is_summed = (op < FIRST_LIFECYCLE) | (op == Op.MICRO_STEP) | (op == Op.PIPELINE)
        own = events.compress(is_summed.take(events["call"]))
        # In order of rank, so that the series of a run lie close together.
        keys, firsts, index = np.unique(
            own["rank"] * len(op) + own["call"], return_index=True, return_inverse=True
        )
        series = np.zeros(len(keys), SERIES)
        series["call"], series["rank"] = own["call"][firsts], own["rank"][firsts]
        series["covered_us"], gaps = self._measure(own, index)
        timed, blocked_us = self._timed_calls.measure(own, is_timed(own)), np.zeros(len(own))
        blocked_us[timed.rows] = timed.blocked_us
        _add_up(series, own, index, blocked_us)
        run_table, timings = self._timings(events, own, series, index, blocked_us)
        is_long = events["finished_us"] - events["enqueued_us"] >= SHORTEST_SPAN_US
        is_followed = is_long & (op == Op.SPAN).take(events["call"])
        summary = BlockSummary(
            events=len(events),
            calls=events.calls,
            series=series,
            gaps=gaps,
            late=np.zeros(0, LATE),
            runs=run_table,
            timings=timings,
            suspects=np.zeros(0, EVENT),
            followed=events.compress(is_followed | (events["rank"] == FOLLOWED_RANK)).table(),
        )
        unsettled = Unsettled(summary, summary.calls, member_counts(summary.calls))
        summary.suspects = settle([unsettled], 0, GivenUp()).suspects.table()
        return unsettled.rest()

    def _measure(self, events: Events, series: Column) -> tuple[Column, Table]:
        """The time that each series covers, and the gaps between the calls."""
        communicates = (events.calls["op"] < FIRST_LIFECYCLE).take(events["call"])
        blocked_us = (events["finished_us"] - events["enqueued_us"]).clip(0) * ~communicates
        blocked = self._all_calls.measure(events, communicates)
        blocked_us[blocked.rows] = blocked.blocked_us
        gap_us = work_us(events, blocked)
        firsts, kind = group_by(mix(events["rank"].take(blocked.rows), gap_bins(gap_us)))
        gaps = np.zeros(len(firsts), GAPS)
        gaps["series"][kind] = series.take(blocked.rows)
        gaps["count"], gaps["total_us"] = np.bincount(kind), np.bincount(kind, gap_us)
        return np.bincount(series, blocked_us), gaps

    def _timings(
        self, everything: Events, events: Events, series: Table, index: Column, blocked_us: Column
    ) -> tuple[Table, Table]:
        """The runs and the timings of the calls that can match others."""
        rows = np.flatnonzero(can_match(events))
        link, rank, seq = link_keys(events)[rows], events["rank"][rows], events["seq"][rows]
        order = np.lexsort((seq, rank, link))
        rows, link, rank, seq = (each[order] for each in (rows, link, rank, seq))
        calls, index = events.take(rows), index[rows]
        starts, run = runs(link, rank, seq >> RUN_BITS, seq - np.arange(len(seq)))
        run_table = np.zeros(len(starts), RUN)
        run_table["first_seq"], run_table["count"] = seq[starts], np.bincount(run)
        run_table["series"] = least_by(run, index, len(starts))

        timings, duration_us = np.zeros(len(rows), TIMING), durations_us(calls)
        timings["duration_us"] = np.where(
            duration_us < NEVER, duration_us.clip(0, UNTIMED_US - 1), UNTIMED_US
        )
        timings["series"] = index - run_table["series"][run]
        timings["step"] = (calls["step"] - series["step"][index]).clip(0, _MAX_OFFSET)
        timings["blocked"] = (blocked_us[rows] / duration_us.clip(1)).clip(0, 1)
        previous = self._previous(calls, mix(link, rank))
        started_us, enqueued_us = starts_of(calls), calls["enqueued_us"]
        own_us = own_time_us(started_us, previous)
        period_us = (enqueued_us - previous["enqueued_us"]) * (previous["seq"] > 0)
        collections = everything.compress(everything["op"] == Op.GC)
        times_us = {
            "before_ms": series["last_us"][index] - calls["finished_us"],
            "queued_ms": started_us - enqueued_us,
            "own_ms": own_us,
            "period_ms": np.where(is_ahead(calls, previous), -period_us.clip(1), period_us.clip(0)),
            "gc_ms": collection_before_us(calls, own_us, collections),
        }
        for name, column in times_us.items():
            timings[name] = (column / 1000).clip(-_LONGEST_MS, _LONGEST_MS)
        return run_table, timings

    def _previous(self, calls: Events, lane: Column) -> dict[str, Column]:
        """For calls in order of lane and number, the call before each one, or zeros."""
        table, firsts = calls.table(), runs(lane)[0]
        kept = np.append(self._latest, np.zeros(1, EVENT))
        kept_lanes = mix(link_keys(self._latest), self._latest["rank"])
        row_of = dict(zip(kept_lanes.tolist(), range(len(kept)), strict=False))
        found = [row_of.pop(each, -1) for each in lane[firsts].tolist()]
        previous = np.roll(table, 1)
        previous[firsts] = kept[found]
        previous[previous["seq"] >= calls["seq"]] = kept[-1]  # the block has been sent before
        lasts = np.append(firsts, len(table))[1:] - 1
        self._latest = np.append(kept[list(row_of.values())], table[lasts])[-_MAX_OFFSET:]
        return {name: previous[name] for name in EVENT.names or ()}


def _add_up(series: Table, events: Events, index: Column, blocked_us: Column) -> None:
    size, finished_us = len(series), np.maximum(events["finished_us"], events["enqueued_us"])
    series["first_us"] = least_by(index, np.minimum(blocked_since_us(events), finished_us), size)
    series["last_us"] = greatest_by(index, finished_us, size)
    series["step"] = least_by(index, events["step"], size)
    series["count"], series["blocked_us"] = np.bincount(index), np.bincount(index, blocked_us)
    # A call that has no number is compared with nothing, so all of it counts as transfer.
    if (alone := events["seq"] == 0).any():
        duration_us = durations_us(events)
        alone &= duration_us < NEVER
        series["transfer_us"] = np.bincount(index, blocked_us * alone)
        series["moving_us"] = np.bincount(index, duration_us * alone)

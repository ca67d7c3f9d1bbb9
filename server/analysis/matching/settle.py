"""Compares and times the calls in summaries, once all the members of a match are there.

The agent settles what lies within a block, and the server the rest. Calls come in runs of
consecutive numbers, so a call's match is found by adding, and only runs are looked up.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rankwatch.protocol.columns import OWN_FIELDS, Events
from rankwatch.protocol.names import LINE_MASK, STACK_MASK
from rankwatch.protocol.summary import LATE, RUN, RUN_BITS, TIMING, UNTIMED_US, Summary
from rankwatch.protocol.tables import Column, Table, concatenate
from rankwatch.protocol.vocabulary import FIRST_POINT_TO_POINT
from rankwatch.server.analysis.arrays import (
    MIXERS,
    NEVER,
    expand,
    greatest_by,
    group_by,
    least_by,
    medians_by,
    mix,
    varies_by,
)
from rankwatch.server.analysis.matching.buffer import link_keys
from rankwatch.server.analysis.matching.compare import signatures
from rankwatch.server.analysis.matching.lateness import IS_SYMMETRIC, NOTICEABLE_US
from rankwatch.server.analysis.matching.splits import have_splits, unbalanced_by

# The transfer time of a collective, by its key, with about when it ended.
TRANSFER = np.dtype([(name, "<i8") for name in ("key", "members", "transfer_us", "at_us")])
_SLICE_CALLS = 1 << 17  # so that the work stays in the processor's cache


class _Runs(NamedTuple):
    """Columns with a row for each run."""

    link: Column  # a hash of its group or its two ends
    seq: Column  # of its first call
    calls: Column  # how many
    start: Column  # its first timing
    series: Column  # which its timings count from
    members: Column  # or 0 if they are unknown

    def take(self, rows: Column) -> "_Runs":
        return _Runs(*(column.take(rows) for column in self))


class Unsettled:
    """A summary, with the runs of it that still lack peers. Its sums grow as they are settled."""

    def __init__(self, summary: Summary, calls: Table, members: Column) -> None:
        """`calls` are the summary's, with global ranks as peers. `members` is by call."""
        self.summary, series, runs = summary, summary.series, summary.runs
        self.call = series["call"].astype(np.intp)  # by series
        count, base = runs["count"].astype(np.intp), runs["series"].astype(np.intp)
        start = count.cumsum() - count
        first = base + summary.timings["series"].take(start)
        call = self.call.take(first)
        link = link_keys(Events(calls, np.array([call, series["rank"].take(first)])))
        self.runs = _Runs(link, runs["first_seq"].copy(), count, start, base, members.take(call))
        self.is_collective = calls["op"] < FIRST_POINT_TO_POINT  # by call
        # By series. Calls from different stacks are suspects too, since they may be swapped.
        stack = (calls["site"] & STACK_MASK) * self.is_collective
        self.fingerprint = mix(signatures(calls), stack).take(self.call)
        self.transfer_us, self.moving_us = np.zeros((2, len(series)))
        self.late = [summary.late]

    @property
    def is_done(self) -> bool:
        return not len(self.runs.seq)

    def calls_of(self, link: Column, seq: Column) -> list[Events]:
        """Its unsettled calls of these matches. They stay unsettled."""
        runs = self.runs.take(np.flatnonzero(np.isin(self.runs.link, link)))
        own_seq = expand(runs.seq, runs.calls)
        keys = runs.link.repeat(runs.calls) + own_seq * MIXERS[3]
        is_wanted = np.isin(keys, link + seq * MIXERS[3])
        slices = _Calls.in_slices(self, runs, runs.calls.cumsum() - runs.calls)
        return [each.where(is_wanted).events(own_seq) for each in slices]

    def rest(self) -> Summary:
        """The summary, with what has been settled in its sums and gone from its runs."""
        summary, left = self.summary, self.runs
        series, runs = summary.series.copy(), np.zeros(len(left.seq), RUN)
        series["transfer_us"] += self.transfer_us
        series["moving_us"] += self.moving_us
        runs["first_seq"], runs["series"], runs["count"] = left.seq, left.series, left.calls
        timings = summary.timings.take(expand(left.start, left.calls))
        late = concatenate(self.late, LATE)
        return replace(summary, series=series, runs=runs, timings=timings, late=late)


class Settled(NamedTuple):
    suspects: Events  # the calls of the matches that differ, or that were given up on
    transfers: Table


def settle(held: Sequence[Unsettled], expired: int) -> Settled:
    """Settles the matches that are complete, and all that have a call in the first `expired`."""
    runs = _Runs(*map(np.concatenate, zip(*(each.runs for each in held), strict=True)))
    source = np.arange(len(held)).repeat([len(each.runs.seq) for each in held])
    matches, first = _lay_out(runs)
    is_due = matches.found >= np.where(matches.members > 0, matches.members, NEVER)
    is_due |= _coverage(first[source < expired], runs.calls[source < expired], len(is_due)) > 0
    run, pieces, first = _cut(runs, first, is_due)
    source, is_taken = source.take(run), is_due.take(first)
    calls = []
    for index, each in enumerate(held):
        own = slice(*np.searchsorted(source, [index, index + 1]))
        each.runs = pieces.take(own.start + np.flatnonzero(~is_taken[own]))
        rows = own.start + np.flatnonzero(is_taken[own])
        calls += _Calls.in_slices(each, pieces.take(rows), first.take(rows))
    return _compare_and_time(calls, matches, is_due)


class _Matches(NamedTuple):
    """Columns with a row for each match that a run may have."""

    link: Column
    seq: Column
    found: Column
    members: Column


def _lay_out(runs: _Runs) -> tuple[_Matches, Column]:
    """Numbers the matches, and returns the first one of each run."""
    samples, page = group_by(runs.link + (runs.seq >> RUN_BITS) * MIXERS[3])
    low = least_by(page, runs.seq, len(samples))
    sizes = greatest_by(page, runs.seq + runs.calls, len(samples)) - low
    first = (sizes.cumsum() - sizes - low).take(page) + runs.seq
    members = greatest_by(page, runs.members, len(samples)).repeat(sizes)
    found = _coverage(first, runs.calls, len(members))
    return _Matches(
        runs.link.take(samples).repeat(sizes), expand(low, sizes), found, members
    ), first


def _coverage(first: Column, count: Column, size: int) -> Column:
    """For each match, in how many of these runs it is."""
    edges = np.bincount(first, None, size + 1) - np.bincount(first + count, None, size + 1)
    return edges[:-1].cumsum()


def _cut(runs: _Runs, first: Column, is_due: Column) -> tuple[Column, _Runs, Column]:
    """Cuts runs where `is_due` changes. Returns each piece's run, itself, and its first match."""
    changes = np.diff(is_due, prepend=~is_due[:1])
    stretch = changes.cumsum() - 1
    edges = np.append(np.flatnonzero(changes), len(is_due))
    first_stretch = stretch.take(first)
    counts = stretch.take(first + runs.calls - 1) - first_stretch + 1
    run, own = np.arange(len(first)).repeat(counts), expand(first_stretch, counts)
    whole, first = runs.take(run), first.take(run)
    skipped = np.maximum(edges.take(own) - first, 0)
    count = np.minimum(edges.take(own + 1) - first, whole.calls) - skipped
    pieces = whole._replace(seq=whole.seq + skipped, calls=count, start=whole.start + skipped)
    return run, pieces, first + skipped


@dataclass(frozen=True)
class _Calls:
    """Some calls of one summary."""

    of: Unsettled
    timings: Table
    match: Column
    series: Column

    @classmethod
    def in_slices(cls, of: Unsettled, runs: _Runs, first: Column) -> list["_Calls"]:
        slices = []
        cuts = np.flatnonzero(np.diff(runs.calls.cumsum() // _SLICE_CALLS)) + 1
        for rows in np.split(np.arange(len(first)), cuts) if len(first) else ():
            count, start = runs.calls.take(rows), runs.start.take(rows)
            index = expand(start, count)
            timings = of.summary.timings.take(index)
            index += (first.take(rows) - start).repeat(count)
            series = runs.series.take(rows).repeat(count)
            series += timings["series"]
            slices.append(cls(of, timings, index, series))
        return slices

    def where(self, of_match: Column) -> "_Calls":
        return self.take(np.flatnonzero(of_match.take(self.match)))

    def take(self, rows: Column) -> "_Calls":
        return _Calls(self.of, self.timings.take(rows), self.match[rows], self.series[rows])

    def field(self, name: str) -> Column:
        return self.of.summary.calls[name].take(self.of.call).take(self.series)

    def time_us(self, name: str) -> Column:
        return (self.timings[name].astype(np.float32) * 1000).astype(np.int64)

    @property
    def finished_us(self) -> Column:
        last_us: Column = self.of.summary.series["last_us"].take(self.series)
        return last_us - self.time_us("before_ms")

    def events(self, seq: Column) -> Events:
        """`seq` is by match."""
        series, duration_us = self.of.summary.series.take(self.series), self.timings["duration_us"]
        finished_us = self.finished_us
        started_us = finished_us - duration_us * (duration_us < UNTIMED_US)
        columns = {
            "call": series["call"],
            "rank": series["rank"],
            "step": series["step"] + self.timings["step"],
            "seq": seq.take(self.match),
            "enqueued_us": started_us - self.time_us("queued_ms"),
            "started_us": started_us,
            "blocked_us": started_us,
            "finished_us": finished_us,
        }
        numbers = np.array([columns[name] for name in OWN_FIELDS], np.int64)
        return Events(self.of.summary.calls, numbers).compacted()


def _compare_and_time(slices: list[_Calls], matches: _Matches, is_due: Column) -> Settled:
    size = len(is_due)
    sample = np.zeros(size, np.int64)
    shortest_us, longest_us = np.full(size, UNTIMED_US, np.int32), np.zeros(size, np.int32)
    for calls in slices:
        sample[calls.match] = calls.of.fingerprint.take(calls.series)
        duration_us = np.ascontiguousarray(calls.timings["duration_us"])
        np.minimum.at(shortest_us, calls.match, duration_us)
        np.maximum.at(longest_us, calls.match, duration_us)
    differs, is_whole = (
        np.zeros(size, bool),
        (matches.found >= matches.members) & (matches.members > 0),
    )
    is_stored, transfers = is_whole & (matches.members > 2) & (shortest_us < UNTIMED_US), []
    for calls in slices:
        is_odd = sample.take(calls.match) != calls.of.fingerprint.take(calls.series)
        differs[calls.match[is_odd]] = True
        transfer_us = shortest_us.take(calls.match)
        came_last = (transfer_us == calls.timings["duration_us"]) & is_stored.take(calls.match)
        transfers.append(_transfers_of(calls.take(np.flatnonzero(came_last)), matches))
        _add_transfers(calls, transfer_us)
    is_suspect = is_due & (differs | ~is_whole | _are_unbalanced(slices, size))
    _find_late(slices, (longest_us - shortest_us >= NOTICEABLE_US) & (longest_us < UNTIMED_US))
    suspects = [each.where(is_suspect).events(matches.seq) for each in slices if is_suspect.any()]
    return Settled(Events.join(suspects), concatenate(transfers, TRANSFER))


def _transfers_of(calls: _Calls, matches: _Matches) -> Table:
    rows = np.zeros(len(calls.match), TRANSFER)
    rows["key"] = matches.link.take(calls.match) + matches.seq.take(calls.match) * MIXERS[3]
    rows["members"], rows["at_us"] = matches.members.take(calls.match), calls.finished_us
    rows["transfer_us"] = calls.timings["duration_us"]
    return rows


def _add_transfers(calls: _Calls, shortest_us: Column) -> None:
    """The member that came last did not wait, so its time is the transfer."""
    duration_us, of = calls.timings["duration_us"], calls.of
    shortest_us *= duration_us < UNTIMED_US
    blocked_us = calls.timings["blocked"].astype(np.float32)
    blocked_us *= duration_us
    low = int(calls.series.min())
    series, own = calls.series - low, slice(low, int(calls.series.max()) + 1)
    of.transfer_us[own] += np.bincount(series, np.minimum(blocked_us, shortest_us))
    of.moving_us[own] += np.bincount(series, shortest_us)


def _are_unbalanced(slices: list[_Calls], size: int) -> Column:
    """The all_to_all calls whose members disagree on their splits."""
    tables, match = [], []
    for calls in slices:
        own = calls.of.summary.calls
        if (chosen := have_splits(own)).any():
            call = calls.of.call.take(calls.series)
            rows = np.flatnonzero(chosen.take(call))
            tables.append(own.take(call[rows]))
            match.append(calls.match[rows])
    if not tables:
        return np.zeros(size, bool)
    return unbalanced_by(np.concatenate(match), concatenate(tables, tables[0].dtype), size)


def _find_late(slices: list[_Calls], is_spread: Column) -> None:
    """Lateness, as lateness.py defines it. Members finish a symmetric collective together, so one
    came as much after the median member as its call was shorter. Others are not compared."""
    chosen = []
    for calls in slices if is_spread.any() else ():
        is_symmetric = IS_SYMMETRIC.take(calls.of.summary.calls["op"]).take(calls.of.call)
        rows = np.flatnonzero(is_spread.take(calls.match) & is_symmetric.take(calls.series))
        chosen.append(calls.take(rows))
    if not sum(len(calls.match) for calls in chosen):
        return
    number, size = is_spread.cumsum() - 1, int(is_spread.sum())
    match = number.take(np.concatenate([calls.match for calls in chosen]))
    timings = concatenate([calls.timings for calls in chosen], TIMING)
    duration_us = timings["duration_us"].astype(np.int64)
    median_us = np.zeros(size, np.int64)
    median_us.put(*medians_by(match, -duration_us))
    late_us = -median_us.take(match) - duration_us
    if not (late_us >= NOTICEABLE_US).any():
        return
    # Members that come from different lines do different work, as under DDP's join().
    lines = np.concatenate([calls.field("site") for calls in chosen]) & LINE_MASK
    blocked_us = timings["blocked"].astype(np.float32) * duration_us
    most_us = greatest_by(match, blocked_us, size) * ~varies_by(match, lines, size)[1]
    ahead = np.flatnonzero(np.signbit(timings["period_ms"]))
    pace_us = least_by(match[ahead], timings["period_ms"][ahead].astype(np.float32) * -1000, size)
    np.minimum(late_us, most_us.take(match), out=late_us)
    ends = np.cumsum([len(calls.match) for calls in chosen])[:-1]
    for calls, own, own_us in zip(
        chosen, np.split(match, ends), np.split(late_us, ends), strict=True
    ):
        rows = np.flatnonzero(own_us >= NOTICEABLE_US)
        _keep_late(calls.take(rows), own_us[rows], pace_us.take(own[rows]))


def _keep_late(calls: _Calls, late_us: Column, pace_us: Column) -> None:
    """`pace_us` is the shortest period of a member whose host is ahead of its device."""
    late_us = np.minimum(late_us, calls.time_us("own_ms"))
    lost_us = np.maximum(calls.time_us("period_ms") - pace_us, calls.time_us("queued_ms"))
    is_behind = (pace_us < NEVER) & ~np.signbit(calls.timings["period_ms"])
    late_us = np.where(is_behind, np.minimum(late_us, lost_us), late_us)
    late = np.zeros(len(late_us), LATE)
    late["series"], late["late_us"] = calls.series, late_us
    late["at_us"] = calls.finished_us - calls.timings["duration_us"]
    late["by_gc"] = 2 * calls.time_us("gc_ms") >= late_us
    calls.of.late.append(late.compress(late_us >= NOTICEABLE_US))

"""Compares and times the calls in summaries, once all the members of a match are there.

The agent settles what lies within a block, and the server the rest.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rankwatch.matching.arrays import MIXERS, NEVER, greatest_by, lookup
from rankwatch.matching.late_timings import find_late
from rankwatch.matching.lateness import NOTICEABLE_US
from rankwatch.matching.runs import Layout, Runs, coverage, cut, lay_out
from rankwatch.matching.splits import have_splits, unbalanced_by
from rankwatch.matching.unsettled import Calls, Unsettled
from rankwatch.protocol.columns import Events
from rankwatch.protocol.summary import UNTIMED_US
from rankwatch.protocol.tables import Column, Table, concatenate

# The transfer time of a collective, by its key, with about when it ended.
TRANSFER = np.dtype([(name, "<i8") for name in ("key", "members", "transfer_us", "at_us")])
_MAX_GIVEN_UP_LINKS = 1 << 20


class Settled(NamedTuple):
    suspects: Events  # the calls of the matches that differ, or that were given up on
    transfers: Table
    has_differences: bool


class GivenUp:
    """For each link, the last match that was settled without all its members.

    A call that comes for that one or an earlier one has no peers to wait for.
    """

    def __init__(self) -> None:
        self._links, self._seq = np.zeros((2, 0), np.int64)

    def add(self, link: Column, seq: Column) -> None:
        kept = slice(None if len(self._links) < _MAX_GIVEN_UP_LINKS else 0)
        self._links, index = np.unique(np.append(self._links[kept], link), return_inverse=True)
        self._seq = greatest_by(index, np.append(self._seq[kept], seq), len(self._links))

    def count_in(self, runs: Runs) -> Column:
        """How many of each run's first calls are that late."""
        last = np.append(self._seq, 0).take(lookup(self._links, runs.link))
        count: Column = (last + 1 - runs.seq).clip(0, runs.calls)
        return count


def settle(held: Sequence[Unsettled], expired: int, given_up: GivenUp) -> Settled:
    """Settles the matches that are complete, and all that have a call in the first `expired`."""
    runs = Runs(*map(np.concatenate, zip(*(each.runs for each in held), strict=True)))
    source = np.arange(len(held)).repeat([len(each.runs.seq) for each in held])
    matches, first = lay_out(runs)
    is_due = matches.found >= np.where(matches.members > 0, matches.members, NEVER)
    overdue = np.where(source < expired, runs.calls, given_up.count_in(runs))
    if len(rows := np.flatnonzero(overdue)):
        is_forced = (coverage(first[rows], overdue[rows], len(is_due)) > 0) & ~is_due
        given_up.add(matches.link[is_forced], matches.seq[is_forced])
        is_due |= is_forced
    run, pieces, first = cut(runs, first, is_due)
    source, is_taken = source.take(run), is_due.take(first)
    calls = []
    for index, each in enumerate(held):
        own = slice(*np.searchsorted(source, [index, index + 1]))
        each.runs = pieces.take(own.start + np.flatnonzero(~is_taken[own]))
        rows = own.start + np.flatnonzero(is_taken[own])
        calls += Calls.in_slices(each, pieces.take(rows), first.take(rows))
    return _compare_and_time(calls, matches, is_due)


def _compare_and_time(slices: list[Calls], matches: Layout, is_due: Column) -> Settled:
    size = len(is_due)
    sample = np.zeros(size, np.int64)
    shortest_us, longest_us = np.full(size, UNTIMED_US, np.int32), np.zeros(size, np.int32)
    for calls in slices:
        sample[calls.match] = calls.of.fingerprint.take(calls.series)
        duration_us = np.ascontiguousarray(calls.timings["duration_us"])
        np.minimum.at(shortest_us, calls.match, duration_us)
        np.maximum.at(longest_us, calls.match, duration_us)
    differs = np.zeros(size, bool)
    is_whole = (matches.found >= matches.members) & (matches.members > 0)
    is_stored, transfers = is_whole & (matches.members > 2) & (shortest_us < UNTIMED_US), []
    for calls in slices:
        is_odd = sample.take(calls.match) != calls.of.fingerprint.take(calls.series)
        differs[calls.match[is_odd]] = True
        transfer_us = shortest_us.take(calls.match)
        came_last = (transfer_us == calls.timings["duration_us"]) & is_stored.take(calls.match)
        if came_last.any():
            transfers.append(_transfers_of(calls.take(np.flatnonzero(came_last)), matches))
        _add_transfers(calls, transfer_us)
    is_suspect = is_due & (differs | ~is_whole | _are_unbalanced(slices, size))
    find_late(
        slices, (longest_us - shortest_us >= NOTICEABLE_US) & (longest_us < UNTIMED_US), differs
    )
    suspects = [each.where(is_suspect) for each in slices] if is_suspect.any() else []
    events = Events.join([each.events(matches.seq) for each in suspects if len(each.match)])
    return Settled(events, concatenate(transfers, TRANSFER), bool(differs.any()))


def _transfers_of(calls: Calls, matches: Layout) -> Table:
    rows = np.zeros(len(calls.match), TRANSFER)
    rows["key"] = matches.link.take(calls.match) + matches.seq.take(calls.match) * MIXERS[3]
    rows["members"], rows["at_us"] = matches.members.take(calls.match), calls.finished_us
    rows["transfer_us"] = calls.timings["duration_us"]
    return rows


def _add_transfers(calls: Calls, shortest_us: Column) -> None:
    """The member that came last did not wait, so its time is the transfer."""
    duration_us, of = calls.timings["duration_us"], calls.of
    shortest_us *= duration_us < UNTIMED_US
    moving_us = shortest_us.astype(np.float64)
    np.add.at(of.moving_us, calls.series, moving_us)
    np.add.at(of.transfer_us, calls.series, np.minimum(calls.blocked_us, moving_us))


def _are_unbalanced(slices: list[Calls], size: int) -> Column:
    """The all_to_all calls whose members disagree on their splits."""
    tables, match = [], []
    for calls in slices:
        if calls.of.has_splits:
            own = calls.of.summary.calls.take(calls.of.call.take(calls.series))
            rows = np.flatnonzero(have_splits(own))
            tables.append(own.take(rows))
            match.append(calls.match[rows])
    if not tables:
        return np.zeros(size, bool)
    return unbalanced_by(np.concatenate(match), concatenate(tables, tables[0].dtype), size)

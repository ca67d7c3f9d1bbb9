"""Measures how long communication blocks each rank, and splits that into waiting and transfer.

The members of a match finish together, so the one whose call was shortest came last and did not
wait. Its time is the transfer, and the rest of another member's time is waiting. No two hosts'
clocks are compared.
"""

from typing import NamedTuple

import numpy as np

from rankwatch.matching.arrays import NEVER, least_by, lookup, run_starts
from rankwatch.matching.buffer import Chunk, Matches
from rankwatch.protocol.columns import Events
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import FIRST_LIFECYCLE, FIRST_POINT_TO_POINT, Flag, State

TIME_BITS = 42  # 50 days of microseconds, beside a rank in one sortable number
_SHORTEST_GAP_BITS, GAP_BINS = 8, 20  # from under 256 us to over a minute
_LONGEST_US = 30 * 86_400_000_000  # an event counts for at most this long


def starts_of(events: Events | Table) -> Column:
    """When each started or, if that is unknown, was enqueued."""
    started_us = events["started_us"]
    if started_us.all():
        return started_us
    return np.where(started_us != 0, started_us, events["enqueued_us"])


def are_timed(calls: Table) -> Column:
    ended = (calls["state"] == State.COMPLETED) | (calls["state"] == State.FAILED)
    measured = calls["flags"] & (Flag.LATE_END | Flag.REFUSED) == 0
    mask: Column = (calls["op"] < FIRST_LIFECYCLE) & ended & measured
    return mask


def are_untimed(calls: Table) -> Column:
    seen_late = calls["flags"] & (Flag.LATE_END | Flag.REFUSED) == Flag.LATE_END
    mask: Column = (calls["op"] < FIRST_LIFECYCLE) & (calls["state"] == State.COMPLETED) & seen_late
    return mask


def is_timed(events: Events) -> Column:
    """Which events are communication whose length is known."""
    timed: Column = are_timed(events.calls).take(events["call"]) & (events["finished_us"] != 0)
    return timed


def is_untimed(events: Events) -> Column:
    """Which events are communication of which only the greatest possible length is known."""
    untimed: Column = are_untimed(events.calls).take(events["call"]) & (events["finished_us"] != 0)
    return untimed


def blocked_since_us(events: Events) -> Column:
    """When each began to block a thread or a device's stream. A handle blocks once it is waited on,
    so for one that nobody waited on, this is its end."""
    blocked_us, finished_us = events["blocked_us"], events["finished_us"]
    since_us: Column = np.maximum(starts_of(events), np.minimum(blocked_us, finished_us))
    if (has_handle := events.calls["flags"] & Flag.HANDLE != 0).any():
        np.copyto(since_us, finished_us, where=has_handle.take(events["call"]) & (blocked_us == 0))
    return since_us


def durations_us(events: Events) -> Column:
    """From start to end. It is NEVER for a call that failed or was not timed."""
    duration_us: Column = (events["finished_us"] - starts_of(events)).clip(0, _LONGEST_US)
    completed = (events.calls["state"] == State.COMPLETED).take(events["call"])
    duration_us[~(completed & is_timed(events))] = NEVER
    return duration_us


def share_transfers(matches: Matches) -> Column:
    """Returns each match's transfer time, and notes it in every chunk that has a call of it."""
    shortest_us = matches.reduced(durations_us, least_by)
    for chunk, own, index in matches.parts:
        chunk.reduced(durations_us, least_by)[own] = shortest_us.take(index)
    return shortest_us


def transfers_us(chunk: Chunk, rows: Column) -> Column:
    """The transfer times of some timed events, as far as `share_transfers` has found them."""
    events = chunk.events
    transfer_us = chunk.reduced(durations_us, least_by).take(chunk.match.take(rows))
    alone = np.flatnonzero(events["seq"].take(rows) == 0)
    transfer_us[alone] = durations_us(events.take(rows[alone]))
    if (failed := events.calls["state"] == State.FAILED).any():  # it only waited
        transfer_us[failed.take(events["call"].take(rows))] = 0
    return transfer_us


class Blocked(NamedTuple):
    """Some events, by rank and then by time."""

    rows: Column
    blocked_us: Column  # for how long each blocked its rank
    gap_us: Column  # for how long nothing had blocked the rank before it


def may_hide_work(calls: Table) -> Column:
    """A collective whose end was seen late may have hidden any amount of work."""
    mask: Column = (calls["flags"] & Flag.LATE_END != 0) & (calls["op"] < FIRST_POINT_TO_POINT)
    return mask


def work_us(events: Events, blocked: Blocked) -> Column:
    """The most that each rank can have worked before each call ended."""
    if not (unsure := may_hide_work(events.calls)).any():
        return blocked.gap_us
    hidden_us: Column = blocked.blocked_us * unsure.take(events["call"].take(blocked.rows))
    return blocked.gap_us + hidden_us


def gap_bins(gap_us: Column) -> Column:
    """Gaps are counted by their length, in powers of two."""
    bins: Column = (np.frexp(gap_us)[1] - _SHORTEST_GAP_BITS).clip(0, GAP_BINS - 1)
    return bins


class BlockedTime:
    """Counts each moment of a rank once. Where calls overlap, as DDP's buckets do, the time goes
    to the one that began first."""

    def __init__(self) -> None:
        # For each rank seen: when its latest counted call began, and until when it is counted.
        self._ranks, self._began_us, self._until_us = np.zeros((3, 0), np.int64)

    def _rows_of(self, ranks: Column) -> Column:
        if len(new := ranks[lookup(self._ranks, ranks) < 0]):
            at = np.searchsorted(self._ranks, new)
            self._ranks = np.insert(self._ranks, at, new)
            self._began_us = np.insert(self._began_us, at, -NEVER)
            self._until_us = np.insert(self._until_us, at, -NEVER)
        return lookup(self._ranks, ranks)

    def measure(self, events: Events, wanted: Column) -> Blocked:
        """Measures the events in a mask."""
        rows = np.flatnonzero(wanted)
        if not len(rows):
            return Blocked(rows, rows, rows)
        since_us = blocked_since_us(events).take(rows)
        origin_us, rank = int(since_us.min()), events["rank"].take(rows)
        order = np.argsort(_by_rank(rank, since_us - origin_us), kind="stable")
        rows, rank, since_us = rows.take(order), rank.take(order), since_us.take(order)
        end_us = events["finished_us"].take(rows)
        firsts = run_starts(rank)
        counts, ranks = np.diff(firsts, append=len(rows)), self._rows_of(rank.take(firsts))
        # With the ranks laid end to end, one running maximum serves them all.
        covered_us = np.maximum.accumulate(_by_rank(rank, end_us - origin_us))
        covered_us &= (1 << TIME_BITS) - 1
        covered_us += origin_us
        before_us = np.roll(covered_us, 1)
        before_us[firsts] = since_us.take(firsts)
        # A call that began before the latest counted one was reported late, and counts whole.
        began_us, until_us = self._began_us[ranks], self._until_us[ranks]
        follows = (began_us > -NEVER) & (since_us.take(firsts) >= began_us)
        before_us[firsts[follows]] = until_us[follows]
        if (until_us > since_us.take(firsts)).any():
            later = since_us >= began_us.repeat(counts)
            np.maximum(before_us, until_us.repeat(counts), out=before_us, where=later)
        self._began_us[ranks] = since_us.take(firsts + counts - 1)
        last_us = covered_us.take(firsts + counts - 1)
        self._until_us[ranks] = np.where(follows, np.maximum(last_us, until_us), last_us)
        end_us -= np.maximum(since_us, before_us)
        since_us -= before_us
        return Blocked(rows, *(each.clip(0, _LONGEST_US, out=each) for each in (end_us, since_us)))


def _by_rank(rank: Column, elapsed_us: Column) -> Column:
    keys: Column = elapsed_us.clip(0, (1 << TIME_BITS) - 1, out=elapsed_us)
    keys += rank << TIME_BITS
    return keys

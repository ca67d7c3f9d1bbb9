"""Finds the calls that came late to their collective, and by how much.

A call's lateness is its arrival after the median member's. It is at most the longest time that a
member was blocked there, and at most the rank's own time since its previous call in the group.
Less than 5 ms is no lateness. Findings and pages all take lateness from here.
"""

from dataclasses import dataclass

import numpy as np

from rankwatch.matching.arrays import (
    NEVER,
    greatest_by,
    least_by,
    lookup,
    mask_of,
    medians_by,
    varies_by,
)
from rankwatch.matching.blocked_time import TIME_BITS, blocked_since_us
from rankwatch.matching.buffer import Matches
from rankwatch.matching.compare import collective_key
from rankwatch.matching.groups import Groups
from rankwatch.protocol.columns import Events
from rankwatch.protocol.names import LINE_MASK
from rankwatch.protocol.tables import Column
from rankwatch.protocol.vocabulary import FIRST_POINT_TO_POINT, Flag, Op, State

# No member can finish one of these before all have arrived, so they all finish together.
SYMMETRIC_OPS = (Op.ALL_REDUCE, Op.ALL_GATHER, Op.REDUCE_SCATTER, Op.ALL_TO_ALL, Op.BARRIER)
NOTICEABLE_US = 5_000
_FULL_WEIGHT_US = 100_000
IS_SYMMETRIC = mask_of(list(SYMMETRIC_OPS), 256)
_KEPT_FIELDS = ("seq", "enqueued_us", "started_us", "finished_us", "op", "flags")


@dataclass(frozen=True)
class LateCalls:
    calls: Events
    late_us: Column
    own_us: Column  # since the rank's previous call in the group


@dataclass(frozen=True)
class _Collectives:
    """Collectives in order of group and number, and their calls in no particular order."""

    group: Column  # by collective
    calls: Events
    match: Column  # by call: its collective
    slot: Column  # by call


class Lateness:
    """Is shown each collective once, and remembers every member's latest call."""

    def __init__(self) -> None:
        self._groups = Groups([], 0)
        self._latest = np.zeros((len(_KEPT_FIELDS), 0), np.int64)  # by slot; 0 without a call

    def find(self, matches: Matches, groups: Groups, host: Column) -> LateCalls:
        """`host` gives each rank's clock: ranks with equal numbers share one."""
        if groups is not self._groups:
            self._regroup(groups)
        found, longest_us = self._select(matches)
        rows, late_us = _after_the_median(found, longest_us >= NOTICEABLE_US, groups, host)
        # It is late only by as much as somebody waited, which a root that runs ahead does not.
        late_us = np.minimum(late_us, longest_us.take(found.match.take(rows)))
        rows, late_us = rows[late_us >= NOTICEABLE_US], late_us[late_us >= NOTICEABLE_US]
        own_us = late_us
        if len(rows):
            own_us = own_time_us(found.calls["started_us"][rows], self._previous(found, rows))
            late_us = np.minimum(late_us, own_us)
            if (found.calls.calls["flags"] & Flag.DEVICE).any():
                late_us = np.minimum(late_us, self._new_delay_us(found, rows))
        self._keep_latest(found)
        kept = late_us >= NOTICEABLE_US
        return LateCalls(found.calls.take(rows[kept]), late_us[kept], own_us[kept])

    def _regroup(self, groups: Groups) -> None:
        """Slots are numbered anew whenever a group is added."""
        old, used = self._groups, np.flatnonzero(self._latest[0])
        slot = groups.slot_of(groups.index_of(old.ids[old.slot_group[used]]), old.slot_rank[used])
        latest = np.zeros((len(_KEPT_FIELDS), len(groups.slot_rank)), np.int64)
        latest[:, slot[slot >= 0]] = self._latest[:, used[slot >= 0]]
        self._groups, self._latest = groups, latest

    def _select(self, matches: Matches) -> tuple[_Collectives, Column]:
        """The timed collectives that are needed, and for how long each blocked a member at most.

        Of a group in which nobody was blocked noticeably, only the last one is needed.
        """
        groups = self._groups
        group, longest_us = (
            groups.index_of(matches["group"]),
            matches.reduced(_blocked_us, greatest_by),
        )
        chosen = np.flatnonzero(
            (matches["op"] < FIRST_POINT_TO_POINT) & (group >= 0) & (longest_us < NEVER)
        )
        chosen = chosen[np.argsort(collective_key(group[chosen], matches["seq"][chosen]))]
        group, longest_us = group[chosen], longest_us[chosen]
        needed = mask_of(group[longest_us >= NOTICEABLE_US], len(groups.sizes))[group]
        needed |= np.diff(group, append=-1) != 0
        group, longest_us = group[needed], longest_us[needed]
        calls, match = matches.take(chosen[needed]).calls()
        slot = groups.slot_of(group.take(match), calls["rank"])
        if (slot < 0).any():
            calls, match, slot = calls.compress(slot >= 0), match[slot >= 0], slot[slot >= 0]
        return _Collectives(group, calls, match, slot), longest_us

    def _keep_latest(self, found: _Collectives) -> None:
        rows = np.flatnonzero((np.diff(found.group, append=-1) != 0).take(found.match))
        rows = rows[found.calls["seq"][rows] >= self._latest[0, found.slot[rows]]]
        calls = found.calls.take(rows)
        self._latest[:, found.slot[rows]] = [calls[name] for name in _KEPT_FIELDS]

    def _previous(self, found: _Collectives, rows: Column) -> dict[str, Column]:
        """For each of these calls, the member's call before it in the group, or zeros."""
        calls, group, groups = found.calls, found.group, self._groups
        # Calls are indexed by (collective, member), so the previous is at index - group_size.
        sizes = groups.sizes[group]
        index = (np.cumsum(sizes) - sizes - groups.starts[group]).take(found.match) + found.slot
        row_at = np.full(sizes.sum(), -1)
        row_at[index] = np.arange(len(index))
        match = found.match[rows]
        follows = (match > 0) & (group[match - 1] == group[match])
        before = np.where(follows, row_at[(index[rows] - sizes[match]) * follows], -1)
        previous, kept = calls.take(before), self._latest.take(found.slot[rows], axis=1)
        is_kept = (kept[0] > previous["seq"] * (before >= 0)) & (kept[0] <= calls["seq"][rows])
        return {
            name: np.where(is_kept, column, previous[name] * (before >= 0))
            for name, column in zip(_KEPT_FIELDS, kept, strict=True)
        }

    def _new_delay_us(self, found: _Collectives, rows: Column) -> Column:
        """The most that each of these calls on a device can have cost.

        Hosts that never wait for their devices keep whatever distance they have. A host that is
        behind then costs only what it has lost since its previous call, against those ahead.
        """
        calls, count = found.calls, len(found.group)
        everyone = np.flatnonzero(mask_of(found.match[rows], count).take(found.match))
        previous = self._previous(found, everyone)
        enqueued_us = calls["enqueued_us"][everyone]
        period_us = enqueued_us - previous["enqueued_us"]
        ahead = is_ahead(calls.take(everyone), previous)
        pace_us = least_by(found.match[everyone[ahead]], period_us[ahead], count)
        pace_us, own = pace_us[found.match[rows]], np.searchsorted(everyone, rows)
        queued_us = calls["started_us"][rows] - enqueued_us[own]  # behind its own kernels
        lost_us = np.maximum(period_us[own] - pace_us, queued_us)
        return np.where((pace_us == NEVER) | ahead[own], NEVER, lost_us)


def lateness_weights(late_us: Column) -> Column:
    """How much each late call counts in the typical lateness: hardly at 5 ms, and fully from 100 ms
    on. So jitter in a step's other collectives does not hide its one long delay."""
    weights: Column = (0.01 + np.log(np.minimum(late_us, _FULL_WEIGHT_US) / NOTICEABLE_US)) ** 2
    return weights


def typical_lateness_us(log_sum: Column, weight: Column) -> Column:
    """How late a rank is where it is late: the geometric mean over its late calls, which one long
    checkpoint hardly moves. `log_sum` adds up the logarithms of their lateness, each weighted."""
    mean_us: Column = np.exp(log_sum / np.where(weight > 0, weight, 1)) * (weight > 0)
    return mean_us


def _blocked_us(events: Events) -> Column:
    """For how long each call blocked, or NEVER if it did not complete or its start is unknown."""
    blocked_us: Column = events["finished_us"] - blocked_since_us(events)
    completed = (events.calls["state"] == State.COMPLETED).take(events["call"])
    blocked_us[~completed | (events["started_us"] == 0)] = NEVER
    return blocked_us


def _after_the_median(
    found: _Collectives, wanted: Column, groups: Groups, host: Column
) -> tuple[Column, Column]:
    """The calls of the wanted collectives that can be compared, and each one's arrival after the
    median member's.

    Members finish a symmetric collective together, so what differs there is their clocks. A group
    that spans hosts cannot be compared without one.
    """
    calls, match, group = found.calls, found.match, found.group
    if not wanted.any():
        return match[:0], match[:0]
    # Members that come from different lines do different work, as under DDP's join().
    wanted = wanted & ~varies_by(match, calls["site"] & LINE_MASK, len(group))[1]
    group_count, host_count = len(groups.sizes), int(host.max()) + 1
    ends_together = IS_SYMMETRIC[calls.calls["op"]] & (calls.calls["flags"] & Flag.LATE_END == 0)
    symmetric = ~mask_of(match[~ends_together.take(calls["call"])], len(group))
    clock = host.take(calls["rank"])
    spread = mask_of(group[varies_by(match, clock, len(group))[1]], group_count)
    wanted &= (~spread | mask_of(group[symmetric], group_count))[group]
    rows = np.flatnonzero(wanted.take(match))
    if not len(rows):
        return rows, rows
    arrived_us = calls["started_us"].take(rows)
    skewed = spread & mask_of(group[wanted], group_count)
    if len(samples := np.flatnonzero((symmetric & skewed[group]).take(match))):
        clock += (group * host_count).take(match)
        finished_us, of_match = calls["finished_us"].take(samples), match.take(samples)
        behind_us = finished_us - least_by(of_match, finished_us, len(group)).take(of_match)
        clocks, skew_us = medians_by(clock.take(samples), behind_us)
        arrived_us -= np.append(skew_us, 0)[lookup(clocks, clock.take(rows))]
    median_us = np.zeros(len(group), np.int64)
    median_us.put(*medians_by(match.take(rows), arrived_us))
    return rows, arrived_us - median_us.take(match.take(rows))


def own_time_us(started_us: Column, previous: dict[str, Column]) -> Column:
    """The time since the member's previous call in the group ended: the most that it can be late
    by. So DDP's buckets count one delay once, and a wait in a broadcast is not passed on."""
    began_us, ended_us = previous["started_us"], previous["finished_us"]
    # DDP overlaps its all-reduces. Its broadcasts only seem to overlap: their end is polled late.
    overlaps = (ended_us > started_us) & IS_SYMMETRIC[previous["op"]]
    own_us: Column = started_us - np.where(overlaps, began_us, np.minimum(ended_us, started_us))
    return own_us


def is_ahead(calls: Events, previous: dict[str, Column]) -> Column:
    """Whether the host made each call while its device was still in the one before."""
    # An end that was seen late may have come before the call.
    ended_us = np.where(
        previous["flags"] & Flag.LATE_END, previous["started_us"], previous["finished_us"]
    )
    mask: Column = (calls["flags"] & Flag.DEVICE != 0) & (calls["enqueued_us"] < ended_us)
    return mask


def collection_before_us(calls: Events, own_us: Column, collections: Events) -> Column:
    """The length of each rank's last garbage collection, if it ran since its previous call."""
    rank, started_us = calls["rank"], calls["started_us"]
    if not len(collections) or not len(calls):
        return np.zeros(len(rank), np.int64)
    origin_us = min(collections["finished_us"].min(), started_us.min())
    ended = (collections["rank"] << TIME_BITS) + collections["finished_us"] - origin_us
    order = np.argsort(ended)
    before = np.searchsorted(ended[order], (rank << TIME_BITS) + started_us - origin_us, "right")
    last = collections.take(order[before - 1])
    recent = (before > 0) & (last["rank"] == rank)
    recent &= last["finished_us"] > started_us - own_us
    length_us: Column = (last["finished_us"] - last["started_us"]) * recent
    return length_us

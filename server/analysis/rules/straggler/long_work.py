"""Finds the stragglers that arrivals do not show, by comparing the ranks' own work.

A pipeline's stages are never due together, and where most of a group is slow, so is its median.
"""

from typing import NamedTuple

import numpy as np

from rankwatch.matching.arrays import mask_of, quantile_rows
from rankwatch.matching.lateness import NOTICEABLE_US
from rankwatch.protocol.names import LINE_MASK
from rankwatch.protocol.tables import LOSS_REASONS, Column
from rankwatch.server.analysis.context import Context
from rankwatch.server.analysis.state.work import Work

_TIMES_AS_LONG = 2.2
_MIN_SHARE = 0.10
_MIN_GAPS = 15
_IGNORED_GAPS = 4  # of the rank that it is compared with
_MIN_SPAN_US = 5_000_000
_MIN_SPAN_AT_END_US = 2_000_000
_MESSAGES_A_STAGE = 4  # with fewer, one stage may have worked while the pipeline was filling
_FAST_FRACTION = 1 / 8  # of a group, to show that the rest is slow
# Ranks that do less than this part of the work have another role, such as a parameter server's.
_MOST_TIMES_THE_MEDIAN = 30
_MOST_TIMES_A_FEW = 12
_MOST_TIMES_ONE = 6


class SlowRanks(NamedTuple):
    """Columns with a row for each slow rank, and the ranks that wait for them."""

    rank: Column
    group: Column  # an index
    times: Column  # its work, over that of the rank that it is compared with
    late_us: Column  # the part of its main gap that the other would not need
    share: Column  # of the time
    site: Column
    waiting: Column  # a mask
    are_stages: bool
    began_us: int  # the start of the work that was compared


class _Comparison:
    """Compares ranks' recurring work."""

    def __init__(self, context: Context) -> None:
        snapshot = context.snapshot
        work = self.work = Work.total(snapshot.work)
        # A suspect's work is rather underrated, and that of the rank it is compared with overrated.
        least_us, most_us = work.recurring_us(_MIN_GAPS), work.recurring_us(_IGNORED_GAPS + 1)
        self.least_us, self._most_us = least_us.sum(axis=1), np.maximum(most_us.sum(axis=1), 1)
        self._progress_us = snapshot.heartbeats["progress_us"]
        self._covered_us = np.maximum(work.covered_us, 1)
        self.share = self._most_us / self._covered_us
        self.gap_us, self.site = work.main_gap(least_us, 1 / 2)
        self.long_gap_us, self.long_site = work.main_gap(least_us, 1 / 4)
        span_us = _MIN_SPAN_AT_END_US if context.all_exited else _MIN_SPAN_US
        # A call that was not recorded would pass for work.
        lossy = np.any(
            [snapshot.heartbeats[name] for name in ("incomplete", *LOSS_REASONS)], axis=0
        )
        self.usable = (work.covered_us >= span_us) & (work.gaps.sum(axis=1) >= _MIN_GAPS) & ~lossy

    def compare(self, rank: Column, other: Column) -> tuple[Column, Column, Column]:
        """Whether each is slow beside the other, how many times as long it works, and the share of
        the time that this costs."""
        share = self.least_us[rank] / self._covered_us[rank]
        # Shares allow for a host whose events are newer, and sums for a pause that only one covers.
        times = np.minimum(share / self.share[other], self.least_us[rank] / self._most_us[other])
        cost = share - self.share[other]
        return (times >= _TIMES_AS_LONG) & (cost >= _MIN_SHARE), times, cost

    def result(
        self, rank: Column, other: Column, group: Column, waiting: Column, *, are_stages: bool
    ) -> SlowRanks | None:
        if not len(rank):
            return None
        rank, first = np.unique(rank, return_index=True)
        other = other[first]
        _, times, cost = self.compare(rank, other)
        late_us, waiting = self.gap_us[rank] * (1 - 1 / times), mask_of(waiting, len(self.share))
        if not are_stages:  # before the same line, the two gaps can be compared directly
            is_same = (self.site[rank] ^ self.site[other]) & LINE_MASK == 0
            longer_us = self.gap_us[rank] - self.gap_us[other]
            late_us = np.where(is_same & (longer_us > 0), longer_us, late_us)
        began_us = int((self._progress_us - self._covered_us)[rank].min())
        return SlowRanks(
            rank, group[first], times, late_us, cost, self.site[rank], waiting, are_stages, began_us
        )


def find_slow_ranks(context: Context) -> SlowRanks | None:
    """Files may hold only a sample of the calls, so only a job that reports is judged."""
    if not context.snapshot.work or not context.snapshot.has_clock:
        return None
    ranks = _Comparison(context)
    shares = ranks.share[ranks.usable]
    if not len(shares) or shares.max() < _TIMES_AS_LONG * shares.min():
        return None
    return _slow_stages(context, ranks) or _slow_majority(context, ranks)


def _slow_stages(context: Context, ranks: _Comparison) -> SlowRanks | None:
    """Compares each rank with the median of those that messages link it to."""
    frontier, messages = context.snapshot.frontier, ranks.work.messages
    is_stage = ranks.usable & (messages >= _MIN_GAPS)
    one, other = frontier.peer_lanes["rank"], frontier.peer_lanes["peer"]
    linked = is_stage[one] & (other >= 0) & is_stage.take(other, mode="clip")
    if not linked.any():
        return None
    group = np.zeros(len(is_stage), np.int64)
    one, other = one[linked], other[linked]
    group[one] = group[other] = context.snapshot.groups.slot_group[frontier.peer_lane_slot[linked]]
    rank = np.union1d(one, other)
    pipeline = _components(one, other, len(is_stage))[rank]
    median = rank[quantile_rows(ranks.share[rank], pipeline, 0.5)]
    slow, times, _ = ranks.compare(rank, median)
    stages = np.bincount(pipeline)[pipeline]
    are_few = 2 * np.bincount(pipeline, slow)[pipeline] < stages
    slow &= times <= np.where(are_few, _MOST_TIMES_THE_MEDIAN, _MOST_TIMES_A_FEW)
    slow &= messages[rank] >= _MESSAGES_A_STAGE * stages
    slow &= ranks.least_us[rank] - ranks.least_us[median] >= messages[rank] * NOTICEABLE_US / 2
    waiting = rank[np.isin(pipeline, pipeline[slow])]
    return ranks.result(rank[slow], median[slow], group[rank[slow]], waiting, are_stages=True)


def _slow_majority(context: Context, ranks: _Comparison) -> SlowRanks | None:
    """Compares the members of each group that has no pipeline stages with its fastest eighth."""
    groups = context.snapshot.groups
    is_alike = ranks.usable & (ranks.work.messages < _MIN_GAPS)
    if not is_alike.any():
        return None
    whole = np.bincount(groups.slot_group, is_alike[groups.slot_rank]) == groups.sizes
    rank, group = (each[whole[groups.slot_group]] for each in (groups.slot_rank, groups.slot_group))
    fast = rank[quantile_rows(ranks.share[rank], group, _FAST_FRACTION)]
    slow, times, _ = ranks.compare(rank, fast)
    # Calls that overlap a rank's work hide some of it, but not the gap before the first of them.
    slow &= ranks.long_gap_us[rank] >= _TIMES_AS_LONG * ranks.long_gap_us[fast]
    slow &= ranks.long_gap_us[rank] >= NOTICEABLE_US + ranks.long_gap_us[fast]
    slow &= (ranks.long_site[rank] ^ ranks.long_site[fast]) & LINE_MASK == 0
    others = np.bincount(group, ~slow)[group]
    slow &= times <= np.where(others > 1, _MOST_TIMES_A_FEW, _MOST_TIMES_ONE)
    slow &= 2 * np.bincount(group, slow)[group] > groups.sizes[group]
    waiting = rank[np.isin(group, group[slow])]
    return ranks.result(rank[slow], fast[slow], group[slow], waiting, are_stages=False)


def _components(one: Column, other: Column, size: int) -> Column:
    """For each rank, the lowest rank that these links connect it with."""
    label = np.arange(size)
    while (label[one] != label[other]).any():
        low, high = np.sort([label[one], label[other]], axis=0)
        np.minimum.at(label, high, low)
        while (label[label] != label).any():
            label = label[label]
    return label

"""Counts each rank's recent gaps: the stretches between calls in which nothing blocked it.

That is its own work. Gaps are counted by their length, in powers of two, so that a rule can leave
out the few long ones of a checkpoint or a compilation.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rankwatch.matching.blocked_time import GAP_BINS, Blocked, gap_bins, may_hide_work, work_us
from rankwatch.protocol.columns import Events
from rankwatch.protocol.summary import BlockSummary
from rankwatch.protocol.tables import Column
from rankwatch.protocol.vocabulary import FIRST_POINT_TO_POINT

_EPOCHS = 3
_SHORTEST_EPOCH_US = 3_000_000
_LONGEST_EPOCH_US = 1_800_000_000
_STEPS_AN_EPOCH = 10
# In a job without steps. A pipeline's stages work at different times, so it needs more calls.
_COLLECTIVES_AN_EPOCH = 16
_MESSAGES_AN_EPOCH = 128


@dataclass(frozen=True)
class Work:
    """Sums by rank. The first three are also by the bin of a gap's length."""

    gaps: Column
    gap_us: Column
    site: Column  # of the call after the latest gap
    messages: Column
    covered_us: Column  # gaps and blocked time

    @classmethod
    def none(cls, world_size: int) -> "Work":
        return cls(
            *np.zeros((3, world_size, GAP_BINS), np.int64), *np.zeros((2, world_size), np.int64)
        )

    @classmethod
    def total(cls, epochs: Sequence["Work"]) -> "Work":
        site = epochs[0].site
        for epoch in epochs[1:]:
            site = np.where(epoch.gaps > 0, epoch.site, site)
        gaps, gap_us, messages, covered_us = (
            np.sum([getattr(epoch, name) for epoch in epochs], axis=0)
            for name in ("gaps", "gap_us", "messages", "covered_us")
        )
        return cls(gaps, gap_us, site, messages, covered_us)

    def add_gaps(self, rank: Column, site: Column, count: Column | int, total_us: Column) -> None:
        cell = rank * GAP_BINS + gap_bins(total_us / count)
        np.add.at(self.gaps.ravel(), cell, count)
        np.add.at(self.gap_us.ravel(), cell, total_us)
        self.site.put(cell, site)

    def recurring_us(self, times: int) -> Column:
        """By rank and bin, the gaps' time if none counts for more than the `times`-th longest.

        A rank with fewer gaps than that has none.
        """
        at_least = self.gaps[:, ::-1].cumsum(axis=1)[:, ::-1]  # gaps of this bin or a longer one
        ranks, top = np.arange(len(self.gaps)), np.maximum((at_least >= times).sum(axis=1) - 1, 0)
        time_us: Column = self.gap_us * (at_least >= times)
        time_us[ranks, top] *= at_least[ranks, top]
        time_us[ranks, top] //= np.maximum(self.gaps[ranks, top], 1)
        return time_us

    def main_gap(self, time_us: Column, fraction: float) -> tuple[Column, Column]:
        """The length and the site of each rank's main gap: its gaps that are at least as long
        make up this fraction of `time_us`."""
        at_least_us = time_us[:, ::-1].cumsum(axis=1)[:, ::-1]
        at = np.arange(len(time_us)), (at_least_us >= fraction * at_least_us[:, :1]).sum(axis=1) - 1
        return self.gap_us[at] / np.maximum(self.gaps[at], 1), self.site[at]


class RecentWork:
    """Keeps the last two or three epochs. An epoch lasts 3 s, and at least 10 steps."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self.epochs: list[Work] = []
        self._first_step = 0

    def add(self, events: Events, blocked: Blocked) -> None:
        if len(blocked.rows):
            work, calls = self._epoch_at(int(events["step"].max())), events.calls
            call, rank = events["call"].take(blocked.rows), events["rank"].take(blocked.rows)
            work.add_gaps(rank, calls["site"].take(call), 1, work_us(events, blocked))
            is_message = (calls["op"] >= FIRST_POINT_TO_POINT).astype(np.int64)
            np.add.at(work.messages, rank, is_message.take(call))
            np.add.at(work.covered_us, rank, blocked.gap_us + blocked.blocked_us)

    def add_summary(self, summary: BlockSummary) -> None:
        series, gaps, calls = summary.communication, summary.gaps, summary.calls
        if len(series):
            work = self._epoch_at(int(series["step"].max()))
            rank, call = (summary.series[name].take(gaps["series"]) for name in ("rank", "call"))
            count, gap_us = gaps["count"].astype(np.int64), gaps["total_us"].astype(np.int64)
            work.add_gaps(rank, calls["site"].take(call), count, gap_us)
            np.add.at(work.covered_us, rank, gap_us)
            rank, call = series["rank"].astype(np.intp), series["call"].astype(np.intp)
            is_message = (calls["op"] >= FIRST_POINT_TO_POINT).astype(np.int64)
            np.add.at(work.messages, rank, series["count"] * is_message.take(call))
            covered_us = series["covered_us"] * ~may_hide_work(calls).take(call)
            np.add.at(work.covered_us, rank, covered_us.astype(np.int64))

    def _epoch_at(self, step: int) -> Work:
        if not self.epochs or self._is_over(self.epochs[-1], step):
            self.epochs = [*self.epochs[1 - _EPOCHS :], Work.none(self._world_size)]
            self._first_step = step
        return self.epochs[-1]

    def _is_over(self, epoch: Work, step: int) -> bool:
        age_us, messages = epoch.covered_us.max(), epoch.messages.max()
        if not _SHORTEST_EPOCH_US <= age_us < _LONGEST_EPOCH_US:
            return bool(age_us >= _LONGEST_EPOCH_US)
        if step:
            return abs(step - self._first_step) >= _STEPS_AN_EPOCH
        collectives = epoch.gaps.sum(axis=1).max() - messages
        is_pipeline = messages >= _COLLECTIVES_AN_EPOCH // 2
        return bool(
            messages >= _MESSAGES_AN_EPOCH if is_pipeline else collectives >= _COLLECTIVES_AN_EPOCH
        )

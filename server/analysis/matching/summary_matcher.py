"""Holds a large job's summaries until the calls in them have met their peers."""

from collections import deque
from typing import NamedTuple

import numpy as np

from rankwatch.matching.buffer import link_keys, member_counts
from rankwatch.matching.groups import Groups
from rankwatch.matching.settle import GivenUp, settle
from rankwatch.matching.unsettled import Unsettled
from rankwatch.protocol.columns import Events
from rankwatch.protocol.summary import BlockSummary, join_summaries
from rankwatch.protocol.tables import Table

_HELD_BYTES_A_RANK = 12_000  # about ten seconds of a hundred events
_LEAST_HELD_BYTES = 64 << 20


class _Held(NamedTuple):
    unsettled: Unsettled
    position: int
    added_us: int


class Progress(NamedTuple):
    suspects: Events  # the calls of the matches that differ, or that were given up on
    has_differences: bool
    transfers: Table
    finished: BlockSummary | None  # the summaries whose sums are now final, as one
    position: int  # of the last of those
    is_waiting: bool  # for the peers of others


class SummaryMatcher:
    def __init__(self, world_size: int) -> None:
        self._max_bytes = max(_LEAST_HELD_BYTES, _HELD_BYTES_A_RANK * world_size)
        self._given_up = GivenUp()
        self._held: deque[_Held] = deque()

    @property
    def is_empty(self) -> bool:
        return not self._held

    def add(
        self, summary: BlockSummary, calls: Table, groups: Groups, position: int, now_us: int
    ) -> None:
        """`calls` are the summary's, with global ranks as peers."""
        members = member_counts(calls, groups) * (groups.index_of(calls["group"]) >= 0)
        self._held.append(_Held(Unsettled(summary, calls, members), position, now_us))

    def peers_of(self, calls: Table) -> Table:
        """The calls that are held for the same matches as these."""
        if not len(calls):
            return calls
        link, seq = link_keys(calls), calls["seq"]
        found = [own for each in self._held for own in each.unsettled.calls_of(link, seq)]
        return Events.join(found).table()

    def settle(self, expired_us: int) -> Progress:
        """Gives up on the peers of what was added before a time, or is more than can be held."""
        held = [each.unsettled for each in self._held]
        sizes = np.array([each.summary.size_bytes for each in reversed(held)])
        expired = sum(each.added_us < expired_us for each in self._held)
        expired = max(expired, int((sizes.cumsum() > self._max_bytes).sum()))
        suspects, transfers, has_differences = settle(held, expired, self._given_up)
        found = [suspects]
        for each in held:
            if len(each.summary.suspects):
                found.append(Events.of(each.summary.suspects))
                each.summary.suspects = each.summary.suspects[:0]
        # They leave in the order of their positions, so that one position says what is counted.
        done, position = [], 0
        while self._held and self._held[0].unsettled.is_done:
            unsettled, position, _ = self._held.popleft()
            done.append(unsettled.rest())
        finished = join_summaries(done) if done else None
        return Progress(
            Events.join(found), has_differences, transfers, finished, position, not self.is_empty
        )

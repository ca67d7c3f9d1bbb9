"""Holds a large job's summaries until the calls in them have met their peers.

The calls are divided into shards by link: a group, or the two ends of a message. Each shard is
settled by itself, so the caller can spread them over threads.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from rankwatch.matching.buffer import link_keys, member_counts
from rankwatch.matching.groups import Groups
from rankwatch.matching.settle import TRANSFER, GivenUp, Settled, settle
from rankwatch.matching.unsettled import Unsettled
from rankwatch.protocol.columns import Events
from rankwatch.protocol.summary import BlockSummary, join_summaries
from rankwatch.protocol.tables import Table, concatenate

_HELD_BYTES_A_RANK = 12_000  # about ten seconds of a hundred events
_LEAST_HELD_BYTES = 64 << 20
_RANKS_A_SHARD = 16_384
_Result = TypeVar("_Result")


class Map(Protocol):
    """The built-in `map`, or an executor's."""

    def __call__(
        self, function: Callable[[Any], _Result], items: Iterable[Any], /
    ) -> Iterable[_Result]: ...


class Arrived(NamedTuple):
    parts: Sequence[BlockSummary]
    position: int  # of the last


class _Held(NamedTuple):
    shards: list[Unsettled]
    position: int
    added_us: int

    @property
    def summary(self) -> BlockSummary:
        return self.shards[0].summary


class Progress(NamedTuple):
    suspects: Events  # the calls of the matches that differ, or that were given up on
    has_differences: bool
    transfers: Table
    finished: list[BlockSummary]  # those whose sums are now final
    position: int  # of the last of those
    is_waiting: bool  # for the peers of others


class SummaryMatcher:
    def __init__(self, world_size: int) -> None:
        self._max_bytes = max(_LEAST_HELD_BYTES, _HELD_BYTES_A_RANK * world_size)
        self._given_up = [GivenUp() for _ in range(max(1, world_size // _RANKS_A_SHARD))]
        self._held: deque[_Held] = deque()

    @property
    def is_empty(self) -> bool:
        return not self._held

    def add(
        self,
        arrived: Sequence[Arrived],
        translate: Callable[[Table], Table],
        groups: Groups,
        now_us: int,
        map_all: Map,
    ) -> None:
        """`translate` makes the peers of calls global ranks."""

        def prepare(each: Arrived) -> _Held:
            summary = join_summaries(each.parts)
            calls = translate(summary.calls)
            unsettled = Unsettled(summary, calls, member_counts(calls, groups, unknown_pair=0))
            return _Held(unsettled.shards(len(self._given_up)), each.position, now_us)

        self._held += map_all(prepare, arrived)

    def peers_of(self, calls: Table) -> Table:
        """The calls that are held for the same matches as these."""
        if not len(calls):
            return calls
        link, seq = link_keys(calls), calls["seq"]
        shards = (shard for each in self._held for shard in each.shards)
        return Events.join([own for each in shards for own in each.calls_of(link, seq)]).table()

    def settle(self, expired_us: int, map_all: Map) -> Progress:
        """Gives up on the peers of what was added before a time, or is more than can be held."""
        held = self._held
        sizes = np.array([each.summary.size_bytes for each in reversed(held)])
        expired = sum(each.added_us < expired_us for each in held)
        expired = max(expired, int((sizes.cumsum() > self._max_bytes).sum()))

        def settle_shard(index: int) -> Settled:
            return settle([each.shards[index] for each in held], expired, self._given_up[index])

        settled = list(map_all(settle_shard, range(len(self._given_up))))
        suspects = [each.suspects for each in settled]
        for each in held:
            if len(each.summary.suspects):
                suspects.append(Events.of(each.summary.suspects))
                each.summary.suspects = each.summary.suspects[:0]
        # They leave in the order of their positions, so that one position says what is counted.
        done, position = [], 0
        while held and all(shard.is_done for shard in held[0].shards):
            shards, position, _ = held.popleft()
            done.append(shards[0])
        return Progress(
            suspects=Events.join(suspects),
            has_differences=any(each.has_differences for each in settled),
            transfers=concatenate([each.transfers for each in settled], TRANSFER),
            finished=list(map_all(Unsettled.rest, done)),
            position=position,
            is_waiting=not self.is_empty,
        )

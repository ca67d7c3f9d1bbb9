"""Finds ranks that make the same calls as their group, with equal arguments, in another order.

Such calls pair up, and mix up their results. Calls from different lines are no fault in themselves,
as in the two branches of an `if`. So a swap must balance within a few collectives of one step. Two
lines that once fail to balance are branches, and are never compared again. So are two lines of one
function between which ranks keep alternating in a job without steps.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from rankwatch.matching.arrays import greatest_by, least_by, mix
from rankwatch.matching.buffer import Matches, are_messages
from rankwatch.matching.compare import signatures
from rankwatch.protocol.columns import Events
from rankwatch.protocol.names import STACK_MASK
from rankwatch.protocol.tables import Column, Table
from rankwatch.server.analysis.state.call_stacks import CallStacks, function_of

REPEATS_IN_DOUBT = 6  # branches can balance by chance
_MAX_DISTANCE = 16  # collectives from the first of a swap to its last
_MAX_REORDERED = 8
_ENOUGH_REPEATS = 16
_MAX_SWAPS = 64
_MAX_BRANCHES = 1 << 14
_MAX_ORDERS = 16
# What one round looks at.
_MAX_COLLECTIVES = 128
_MAX_CALLS = 1 << 16


@dataclass(frozen=True, eq=False)
class _Divergence:
    """A collective whose members came from different stacks."""

    calls: Table  # by rank
    pair: int  # a hash of its least and its greatest site
    seq: int
    step: int


@dataclass(eq=False)
class Swap:
    """The first time that some ranks swapped some calls."""

    collectives: list[Table]  # each by rank
    usual: int  # the row of a member with the commonest order
    swapped: Column  # by row: whether its order is another
    odd: int  # the row of one of those
    pairs: set[int]
    repeats_needed: int
    may_alternate: bool  # these may be branches, taken in two rounds of a loop
    latest_seq: int  # of its latest repeat
    repeats: int = 0


class Swaps:
    def __init__(self, stacks: CallStacks) -> None:
        self._stacks = stacks
        self._unbalanced: defaultdict[int, list[_Divergence]] = defaultdict(list)  # by group
        self._branches: set[int] = set()  # pairs
        self._swaps: dict[tuple[int, bytes, frozenset[int]], Swap] = {}
        self._known: set[int] = set()  # hashes of a group and a pair that need no more proof

    @property
    def found(self) -> list[Swap]:
        return [swap for swap in self._swaps.values() if swap.repeats >= swap.repeats_needed]

    def add(self, complete: Matches) -> None:
        least, greatest = (complete.reduced(_sites, by) for by in (least_by, greatest_by))
        odd = np.flatnonzero((least != greatest) & ~are_messages(complete["op"]))
        if not len(odd) or len(self._branches) >= _MAX_BRANCHES:
            return
        pairs = mix(least, greatest)
        odd = odd[~np.isin(pairs[odd], list(self._branches))]
        odd = odd[~np.isin(mix(complete["group"][odd], pairs[odd]), list(self._known))]
        odd = odd[np.lexsort((complete["seq"][odd], complete["group"][odd]))]
        fitting = np.searchsorted(np.cumsum(complete["found"][odd]), _MAX_CALLS, "right")
        odd, skipped = np.split(odd, [min(max(int(fitting), _MAX_DISTANCE), _MAX_COLLECTIVES)])
        events, match = complete.take(odd).calls()
        calls = events.take(np.lexsort((events["rank"], match))).table()
        each = np.split(calls, np.cumsum(np.bincount(match))[:-1])
        for own, pair in zip(each, pairs[odd].tolist(), strict=False):
            if pair not in self._branches and len(np.unique(signatures(own))) == 1:
                self._follow(_Divergence(own, pair, int(own["seq"][0]), int(own["step"][0])))
        for group in np.unique(complete["group"][skipped]).tolist():
            self._unbalanced.pop(group, None)  # what would balance them may have been skipped

    def _follow(self, new: _Divergence) -> None:
        group, sites = int(new.calls["group"][0]), new.calls["site"]
        recent = self._unbalanced[group]
        while recent and not _are_close(recent[0], new):
            self._note_branches(recent.pop(0).pair)
        recent.append(new)
        windows = [[earlier, new] for earlier in recent[-2::-1]]
        windows += [recent[-count:] for count in range(3, min(len(recent), _MAX_REORDERED) + 1)]
        for window in windows:
            if swap := self._swap_in(window):
                recent[:] = [each for each in recent if each not in window]
                self._count(group, swap)
                return
        is_of_two = len(np.unique(sites & STACK_MASK)) == 2
        if is_of_two and any(each.pair == new.pair for each in recent[:-1]):
            self._note_branches(new.pair)  # they met again, and did not balance

    def _note_branches(self, pair: int) -> None:
        self._branches.add(pair)
        self._swaps = {key: swap for key, swap in self._swaps.items() if pair not in swap.pairs}

    def _count(self, group: int, swap: Swap) -> None:
        key = (group, swap.swapped.tobytes(), frozenset(swap.pairs))
        if swap.pairs & self._branches:
            return
        if key not in self._swaps and len(self._swaps) >= _MAX_SWAPS:
            doubtful = (
                old for old, each in self._swaps.items() if each.repeats < each.repeats_needed
            )
            if (dropped := next(doubtful, None)) is None:
                return
            del self._swaps[dropped]
        first = self._swaps.setdefault(key, swap)
        if swap.may_alternate and swap.collectives[0]["seq"][0] == first.latest_seq + 1:
            for pair in swap.pairs:
                self._note_branches(pair)
            return
        first.latest_seq = swap.latest_seq
        first.repeats += 1
        if first.repeats == _ENOUGH_REPEATS:
            pairs = np.array(list(swap.pairs))
            self._known.update(mix(np.full_like(pairs, group), pairs).tolist())

    def _swap_in(self, window: list[_Divergence]) -> Swap | None:
        """The swap, if all members made the same calls, and some in another order."""
        sites = np.array([each.calls["site"] for each in window]) & STACK_MASK
        hashes = sites[0]
        for row in sites[1:]:
            hashes = mix(hashes, row)
        _, rows, order, counts = np.unique(
            hashes, return_index=True, return_inverse=True, return_counts=True
        )
        by_size = np.lexsort((rows, -counts))[:_MAX_ORDERS]
        usual = int(rows[by_size[0]])
        frames = {}
        for each in by_size[1:].tolist():
            if (swapped := self._swapped_frames(window, usual, int(rows[each]))) is None:
                return None
            if swapped:
                frames[each] = swapped
        if not frames:
            return None
        first, is_swapped = next(iter(frames)), np.isin(order, list(frames))
        has_majority = counts[by_size[0]] > counts[first]
        are_branches = self._are_branches(window, usual, int(rows[first]))
        are_siblings = are_branches or _are_siblings(frames[first])
        is_adjacent = window[-1].seq - window[0].seq < len(window)
        # Without steps, nothing else shows that the calls belong to one round of the loop.
        in_one_round = is_adjacent or window[0].step > 0
        doubts = are_siblings + (not has_majority) + (not in_one_round)
        if doubts > 1:
            return None
        return Swap(
            collectives=[each.calls for each in window],
            usual=usual,
            swapped=is_swapped,
            odd=int(rows[first]),
            pairs={each.pair for each in window},
            repeats_needed=REPEATS_IN_DOUBT if doubts else 1,
            may_alternate=are_branches and not window[0].step,
            latest_seq=window[-1].seq,
        )

    def _are_branches(self, window: list[_Divergence], usual_row: int, odd_row: int) -> bool:
        """Whether two members came by the same stacks, which part within one function."""
        usual = [int(each.calls["site"][usual_row]) for each in window]
        odd = [int(each.calls["site"][odd_row]) for each in window]
        if sorted(map(self._stacks.frames, usual)) != sorted(map(self._stacks.frames, odd)):
            return False
        partings = map(self._stacks.outermost_difference, usual, odd)
        return _are_siblings(frame for parting in partings for frame in parting or ())

    def _swapped_frames(self, window: list[_Divergence], usual: int, row: int) -> set[str] | None:
        """The frames of the calls that this member reordered, or None if it made other calls.

        Outer frames do not count: a rank that calls in another order does so from other lines.
        """
        balance: Counter[tuple[str, int]] = Counter()
        for each in window:
            sites = [int(each.calls["site"][member]) for member in (row, usual)]
            if not all(map(self._is_whole, sites)):
                return None
            frames = self._stacks.first_difference(*sites)
            if frames and each.calls["count"][0]:  # a barrier has no result to mix up
                signature = int(signatures(each.calls[:1])[0])
                balance[frames[0], signature] += 1
                balance[frames[1], signature] -= 1
        return None if any(balance.values()) else {frame for frame, _ in balance}

    def _is_whole(self, site: int) -> bool:
        """False for a site with a thread and no stack, whose line may be another thread's."""
        entry = self._stacks.entries.get(site)
        return entry is not None and bool(entry.stack or not entry.thread)


def _are_siblings(frames: Iterable[str]) -> bool:
    """Whether these are lines of one function, and so most often the branches of an `if`."""
    functions = set(map(function_of, frames))
    return len(functions) == 1 and next(iter(functions))[1] != "<lambda>"


def _are_close(earlier: _Divergence, later: _Divergence) -> bool:
    in_reach = 0 < later.seq - earlier.seq <= _MAX_DISTANCE
    return in_reach and (earlier.step, len(earlier.calls)) == (later.step, len(later.calls))


def _sites(events: Events) -> Column:
    sites: Column = (events.calls["site"] & STACK_MASK).take(events["call"])
    return sites

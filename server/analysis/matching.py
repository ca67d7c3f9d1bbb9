"""Lines up the members' calls of each collective, so that every one is compared across ranks.

A collective on which all members agree is forgotten as soon as the last has reported it.
"""

from dataclasses import dataclass

import numpy as np

from rankwatch.protocol import tables
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import FIRST_POINT_TO_POINT, NO_PEER, Flag, Op, State
from rankwatch.server.analysis.arrays import runs
from rankwatch.server.analysis.groups import Groups

_SEQ_BITS = 40
_MIN_PENDING_CALLS = 100_000
_PENDING_CALLS_A_RANK = 256
_MAX_CONFLICTS = 64
_KEPT_MESSAGES = 16384


def are_collectives(events: Table) -> Column:
    mask: Column = (events["op"] < FIRST_POINT_TO_POINT) & (events["flags"] & Flag.REFUSED == 0)
    return mask


def collective_key(group: Column, seq: Column) -> Column:
    key: Column = group << _SEQ_BITS | seq & (1 << _SEQ_BITS) - 1
    return key


@dataclass(frozen=True)
class Lineup:
    """Calls sorted into one run a collective."""

    order: Column  # of the calls as given
    starts: Column
    run: Column
    differs: Column  # by run

    @classmethod
    def of(cls, calls: Table, group: Column) -> "Lineup":
        key = collective_key(group, calls["seq"])
        order = np.argsort(key, kind="stable")
        starts, run = runs(key[order])
        arguments = _arguments(calls)[order]
        uneven = np.logical_or.reduceat((calls["flags"] & Flag.UNEVEN)[order] != 0, starts)
        count = np.where(uneven[run], 0, calls["count"][order])
        odd = (arguments != arguments[starts][run]) | (count != count[starts][run])
        return cls(order, starts, run, np.logical_or.reduceat(odd, starts))

    @property
    def sizes(self) -> Column:
        return np.diff(self.starts, append=len(self.order))

    def rows(self, run: int) -> Column:
        end = self.starts[run + 1] if run + 1 < len(self.starts) else len(self.order)
        return self.order[self.starts[run] : end]


def _arguments(calls: Table) -> Column:
    """What must be equal on all members, besides the count: operation, dtype, reduction, root."""
    packed: Column = calls["peer"].astype(np.int64)
    for name in ("op", "dtype", "reduction"):
        packed <<= 8
        packed |= calls[name]
    return packed


def sides_of(calls: Table) -> list[Table]:
    """One collective's calls, split by their arguments. The largest side is first."""
    count = calls["count"] * (not (calls["flags"] & Flag.UNEVEN).any())
    arguments = _arguments(calls)
    order = np.lexsort((calls["rank"], count, arguments))
    starts, _ = runs(arguments[order], count[order])
    sides = np.split(calls.take(order), starts[1:])
    return sorted(sides, key=lambda side: (-len(side), side["rank"][0]))


class Matcher:
    def __init__(self, world_size: int) -> None:
        self._max_pending = max(_MIN_PENDING_CALLS, _PENDING_CALLS_A_RANK * world_size)
        self._pending = np.zeros(0, tables.EVENT)
        self.messages = np.zeros(0, tables.EVENT)
        self._diverged: dict[int, Table] = {}
        self._conflicts: dict[tuple[int, bytes, bool], Table] = {}

    @property
    def unmatched(self) -> Table:
        return tables.concatenate([*self._conflicts.values(), self._pending], tables.EVENT)

    @property
    def diverged(self) -> list[Table]:
        return list(self._diverged.values())

    def add(self, events: Table, groups: Groups) -> Table:
        """Returns the collectives that are now whole and agreed, sorted by group and seq."""
        to_peer = np.isin(events["op"], (Op.SEND, Op.RECV)) & (events["state"] != State.FAILED)
        messages = tables.concatenate([self.messages, events.compress(to_peer)], tables.EVENT)
        self.messages = messages[-_KEPT_MESSAGES:]
        calls = tables.concatenate(
            [self._pending, events.compress(are_collectives(events))], tables.EVENT
        )
        group = groups.index_of(calls["group"])
        early = calls.compress(group < 0)  # ahead of their group's fact
        calls, group = calls.compress(group >= 0), group[group >= 0]
        if not len(calls):
            self._pending = early[-self._max_pending :]
            return calls
        lineup = Lineup.of(calls, group)
        whole = lineup.sizes >= groups.sizes[group[lineup.order[lineup.starts]]]
        conflicting = np.flatnonzero(whole & lineup.differs)
        if len(conflicting) > _MAX_CONFLICTS:  # each group's first matters, and its last
            of_group = group[lineup.order[lineup.starts[conflicting]]]
            firsts, _ = runs(of_group)
            conflicting = conflicting[np.union1d(firsts, (firsts - 1) % len(of_group))]
        for run in conflicting[:_MAX_CONFLICTS]:
            self._keep_conflict(calls.take(lineup.rows(run)))
        waiting = calls.take(np.sort(lineup.order[~whole[lineup.run]]))
        self._pending = tables.concatenate([early, waiting], tables.EVENT)[-self._max_pending :]
        agreed = calls.take(lineup.order[(whole & ~lineup.differs)[lineup.run]])
        self._keep_divergence(agreed)
        return agreed

    def _keep_divergence(self, agreed: Table) -> None:
        """Equal calls from different lines are no fault, but may be where a later one began."""
        if len(self._diverged) >= _MAX_CONFLICTS:
            return
        starts, run = runs(agreed["group"], agreed["seq"])
        # A root often has a line of its own.
        odd = (agreed["site"] != agreed["site"][starts][run]) & (agreed["peer"] == NO_PEER)
        groups, first = np.unique(agreed["group"][odd], return_index=True)
        for group, its_run in zip(groups[:_MAX_CONFLICTS].tolist(), run[odd][first], strict=False):
            if group not in self._diverged:
                self._diverged[group] = agreed.compress(run == its_run)

    def _keep_conflict(self, calls: Table) -> None:
        """A mistake that repeats every step is kept once, at its first sequence number."""
        majority = sides_of(calls)[0]["rank"]
        key = (
            int(calls["group"][0]),
            majority.tobytes(),
            bool((calls["state"] == State.FAILED).any()),
        )
        earlier = self._conflicts.get(key)
        if earlier is None and len(self._conflicts) >= _MAX_CONFLICTS:
            return
        if earlier is None or calls["seq"][0] < earlier["seq"][0]:
            self._conflicts[key] = calls

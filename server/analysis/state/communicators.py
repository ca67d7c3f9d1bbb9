"""Joins the members of NCCL's communicators into groups, and makes their peers global ranks.

The NCCL plugin knows only its own rank in a communicator, and names peers by their ranks in it.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from rankwatch.matching.arrays import lookup
from rankwatch.protocol.columns import Events
from rankwatch.protocol.metadata import Group, Member, Process
from rankwatch.protocol.names import format_ranks
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import NO_PEER

_MAX_MEMBERS = 1 << 22
_MAX_HELD_EVENTS = 1 << 18
_INDEX_BITS = 21


class Communicators:
    """A communicator of the whole job is a group at once. Its members report only if their rank in
    it is not their global one."""

    def __init__(self, members: Iterable[Member] = ()) -> None:
        self._ranks: dict[int, dict[int, int]] = {}  # by group and by rank in it
        self._unfinished: set[int] = set()
        self._members = 0
        self._arrays: tuple[Column, Column, Column] | None = None
        self._held: list[Events] = []
        self.groups = [group for member in members if (group := self.add(member))]

    def add(self, member: Member) -> Group | None:
        """Returns the group once this member completes it."""
        if self._members >= _MAX_MEMBERS:
            return None
        ranks = self._ranks.setdefault(member.group, {})
        self._members += member.index not in ranks
        ranks[member.index] = member.rank
        self._arrays = None
        if len(ranks) < member.size:
            if not member.is_world:
                self._unfinished.add(member.group)
            return None
        self._unfinished.discard(member.group)
        members = format_ranks(ranks.values())
        return Group(member.group, member.name, members, "nccl", member.description)

    def global_rank(self, group: int, peer: int) -> int:
        unknown = NO_PEER if group in self._unfinished else peer
        return self._ranks.get(group, {}).get(peer, unknown)

    def index_of(self, group: int, rank: int) -> int:
        """The number by which the group's events name this global rank."""
        ranks = self._ranks.get(group, {})
        return next((index for index, each in ranks.items() if each == rank), rank)

    def translate(self, table: Table) -> Table:
        """The table, or a copy of it in which the peers are global ranks."""
        if not self._ranks or not len(table):
            return table
        ids, keys, ranks = self._arrays = self._arrays or self._make_arrays()
        group, peer = lookup(ids, table["group"]), table["peer"]
        found = lookup(keys, np.where((group >= 0) & (peer >= 0), group << _INDEX_BITS | peer, -1))
        table = table.copy()
        table["peer"] = np.where(found >= 0, ranks[found], peer)
        return table

    def translate_open(self, events: Table, processes: Mapping[int, Process]) -> Table:
        """Leaves out the waits of a hook's rank in a communicator that reaches outside the job.

        They would mark the rank as incomplete, and hide what its hook has seen.
        """
        if self._unfinished and (rows := np.flatnonzero(self._are_unfinished(events))).size:
            hooks = (processes.get(rank) for rank in events["rank"][rows].tolist())
            events = np.delete(events, rows[[not each or each.hook != "nccl" for each in hooks]])
        return self.translate(events)

    def translate_events(self, events: Events) -> Events:
        """Holds back a communicator's events until all its members are known."""
        if not self._ranks:
            return events
        events, self._held = Events.join([*self._held, events]), []
        if self._unfinished and (held := self._are_unfinished(events.calls)[events["call"]]).any():
            self._held = [events.compress(held).latest(_MAX_HELD_EVENTS)]
            events = events.compress(~held)
        return Events(self.translate(events.calls), events.numbers)

    def _are_unfinished(self, table: Table) -> Column:
        return np.isin(table["group"], np.array(list(self._unfinished), np.int64))

    def _make_arrays(self) -> tuple[Column, Column, Column]:
        ids = sorted(self._ranks)
        pairs = [
            (number << _INDEX_BITS | index, rank)
            for number, group in enumerate(ids)
            for index, rank in sorted(self._ranks[group].items())
        ]
        keys, ranks = np.array(pairs, np.int64).T.copy()
        return np.array(ids, np.int64), keys, ranks

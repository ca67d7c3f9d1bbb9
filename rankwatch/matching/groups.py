"""A job's groups, numbered from 0, with all their members laid end to end in "slots"."""

import re
from collections.abc import Iterable

import numpy as np

from rankwatch.matching.arrays import lookup, mask_of
from rankwatch.protocol.metadata import Group
from rankwatch.protocol.names import parse_ranks
from rankwatch.protocol.tables import Column

# PyTorch numbers groups in order of creation, so all ranks must mean the same by a number.
_COUNTED_NAME = re.compile(r"([0-9]{1,9})(@[0-9]+)?")
_WORTH_A_GUESS = 256


class Groups:
    def __init__(self, metadata: Iterable[Group], world_size: int) -> None:
        self.metadata = sorted(metadata, key=lambda entry: entry.id)
        self.ids = np.array([entry.id for entry in self.metadata], np.int64)
        members = [_members(entry, world_size) for entry in self.metadata]
        self.sizes = np.array([len(each) for each in members], np.int64)
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.slot_rank = np.concatenate([np.zeros(0, np.int64), *members])
        self.slot_group = np.repeat(np.arange(len(members)), self.sizes)
        self.timeouts_us = np.array([entry.timeout_s * 1e6 or np.inf for entry in self.metadata])
        self._world_size = world_size
        self._slot_keys = self.slot_group * world_size + self.slot_rank
        known = np.append(self.slot_rank, 0)
        first, last = known[self.starts], known[self.starts + self.sizes - 1]
        self._density = (self.sizes - 1) / np.maximum(last - first, 1)
        self._intercept = self.starts + 0.5 - first * self._density
        matches = [_COUNTED_NAME.fullmatch(entry.name) for entry in self.metadata]
        self.creation_order = np.array([int(match[1]) if match else 0 for match in matches])
        by_name: dict[str, list[int]] = {}
        for index, (entry, match) in enumerate(zip(self.metadata, matches, strict=True)):
            if match and entry.site:  # one that we did not see created may be a split's share
                by_name.setdefault(entry.name, []).append(index)
        self.clashes = [indices for indices in by_name.values() if len(indices) > 1]

    def index_of(self, ids: Column) -> Column:
        return lookup(self.ids, ids)

    def slot_of(self, group: Column, rank: Column) -> Column:
        """The slot of each (group, rank), or -1 if the group is unknown or the rank no member."""
        if len(group) < _WORTH_A_GUESS or not len(self.sizes):
            return self._search(group, rank)
        # Most groups are evenly spaced, so a member's place can be computed, and then checked.
        guess = rank * self._density.take(group, mode="wrap")
        guess += self._intercept.take(group, mode="wrap")
        slot: Column = guess.astype(np.int64)
        missed = self._slot_keys.take(slot, mode="clip") != group * self._world_size + rank
        missed |= (rank < 0) | (slot.view(np.uint64) >= len(self._slot_keys))
        rows = np.flatnonzero(missed)
        slot[rows] = self._search(group[rows], rank[rows])
        return slot

    def _search(self, group: Column, rank: Column) -> Column:
        keys = np.where((group >= 0) & (rank >= 0), group * self._world_size + rank, -1)
        return lookup(self._slot_keys, keys)

    def slots(self, group: int) -> slice:
        return slice(int(self.starts[group]), int(self.starts[group] + self.sizes[group]))

    def members(self, group: int) -> Column:
        return self.slot_rank[self.slots(group)]

    def counterparts(self, group: int) -> Column:
        """The groups that play this one's part for other ranks: same shape, no overlap."""
        reach = self.slot_rank[self.starts + self.sizes - 1] - self.slot_rank[self.starts]
        members = mask_of(self.members(group), self._world_size)
        overlapping = mask_of(self.slot_group[members[self.slot_rank]], len(self.sizes))
        alike: Column = (self.sizes == self.sizes[group]) & (reach == reach[group]) & ~overlapping
        return alike

    def name(self, group: int) -> str:
        return self.metadata[group].name


def _members(entry: Group, world_size: int) -> Column:
    parts = [
        np.arange(run.start, min(run.stop, world_size), run.step)
        for run in parse_ranks(entry.members)
    ]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)

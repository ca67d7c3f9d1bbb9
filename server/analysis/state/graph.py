"""A directed graph in NumPy. Each walk costs in line with the edges that it crosses."""

from functools import cached_property

import numpy as np

from rankwatch.matching.arrays import expand
from rankwatch.protocol.tables import Column


class Digraph:
    def __init__(self, size: int, sources: Column, targets: Column) -> None:
        self._size = size
        self._sources = sources.astype(np.int64)
        self._targets = targets.astype(np.int64)

    @cached_property
    def _incoming(self) -> tuple[Column, Column, Column]:
        counts = np.bincount(self._targets, minlength=self._size)
        sources = np.sort(self._targets << 32 | self._sources) & 0xFFFFFFFF
        return sources, np.cumsum(counts) - counts, counts

    def _predecessors(self, vertices: Column) -> Column:
        sources, starts, counts = self._incoming
        return sources[expand(starts[vertices], counts[vertices])]

    def _distinct(self, vertices: Column, scratch: Column) -> Column:
        positions = np.arange(len(vertices))
        scratch[vertices] = positions
        return vertices.compress(scratch[vertices] == positions)

    def hops_to(self, goals: Column) -> Column:
        """For each vertex, the edges on its shortest path to a goal, or -1."""
        hops = np.full(self._size, -1)
        scratch = np.empty(self._size, np.int64)
        frontier, distance = goals, 0
        while len(frontier):
            hops[frontier] = distance
            found = self._predecessors(frontier)
            frontier, distance = self._distinct(found[hops[found] < 0], scratch), distance + 1
        return hops

    def on_cycles(self) -> Column:
        """The vertices that are left when dead ends are cut away, in both directions."""
        leads_to_cycle = self._without_dead_ends()
        if not leads_to_cycle.any():
            return leads_to_cycle
        inside = leads_to_cycle[self._sources] & leads_to_cycle[self._targets]
        return Digraph(
            self._size, self._targets[inside], self._sources[inside]
        )._without_dead_ends()

    def _without_dead_ends(self) -> Column:
        outgoing = np.bincount(self._sources, minlength=self._size)
        scratch = np.empty(self._size, np.int64)
        frontier = np.flatnonzero(outgoing == 0)
        while len(frontier):
            found = self._predecessors(frontier)
            np.subtract.at(outgoing, found, 1)
            frontier = self._distinct(found[outgoing[found] == 0], scratch)
        return outgoing > 0

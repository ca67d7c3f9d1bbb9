"""Finds the parts that cover a window, at a level that keeps them few."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from rankwatch.matching.groups import Groups
from rankwatch.protocol.metadata import Process
from rankwatch.protocol.tables import Column, Table
from rankwatch.server.rollups import levels
from rankwatch.server.rollups.aggregator import Aggregator
from rankwatch.server.rollups.parts import Part
from rankwatch.server.store import Job, ObjectStoreError, Reader, decode_events
from rankwatch.server.store.rollups import Tiles

Content = Literal["cells", "cells_by_row", "totals", "marks", "transfers"]

BLOCK_WEIGHT = 200  # fetching a block costs about as much as counting this many events
_MAX_TAIL_WEIGHT = 200_000


def weight_of(entries: Table) -> int:
    return int(entries["events"].sum()) + BLOCK_WEIGHT * len(entries)


def read_layout(reader: Reader, job: Job) -> tuple[Groups, Column]:
    """A job's groups, and a number for each rank's host. That is `world_size + rank` if unknown."""
    return reader.groups(job).slots, reader.cached(job, _read_hosts, Process)


def _read_hosts(reader: Reader, job: Job) -> Column:
    host, numbers = np.arange(job.world_size) + job.world_size, dict[str, int]()
    for process in (each.entry for each in reader.metadata_of(job.id, Process)):
        if process.host:
            host[process.rank] = numbers.setdefault(process.host, len(numbers))
    return host


class RollupQuery:
    def __init__(self, reader: Reader, job: Job) -> None:
        self._reader = reader
        self._job = job
        self._progress = reader.rollups.progress(job.id)
        self.expired_us = reader.rollups.expired_us(job.id)
        self.last_us = max(job.updated_us, self._progress.until_us)
        self.until_us = self.last_us  # lowered if the latest blocks are too many to count here

    def level_for(self, start_us: int, least_bin_us: float) -> int:
        """The finest level with bins this wide that is still kept at `start_us`."""
        level = levels.level_for(least_bin_us)
        while self.expired_us.get(level, start_us) > start_us:
            level += 1
        return level

    def parts(self, level: int, start_us: int, end_us: int, *contents: Content) -> Iterator[Part]:
        """The parts, stored or not yet, that hold each event of the window's tiles once."""
        yield from self.stored_parts(level, start_us, end_us, *contents)
        for (own_level, tile), part in self._count_tail(level, start_us, end_us).items():
            tiles = self._tiles(level, own_level, start_us, end_us)
            if tiles.first <= tile <= tiles.last:
                yield part

    def stored_parts(
        self, level: int, start_us: int, end_us: int, *contents: Content
    ) -> Iterator[Part]:
        rollups, by_row = self._reader.rollups, "cells_by_row" in contents
        columns = [name.removesuffix("_by_row") for name in contents]
        for own_level in range(levels.LEVELS):
            tiles = self._tiles(level, own_level, start_us, end_us)
            numbers = rollups.parts_in(self._job.id, tiles)
            for stored in rollups.read(self._job.id, own_level, numbers, columns):
                yield Part.of(stored, by_row=by_row)

    def _tiles(self, level: int, own_level: int, start_us: int, end_us: int) -> Tiles:
        tile_us = levels.tile_us(max(level, own_level))
        first, last = start_us // tile_us, end_us // tile_us
        if own_level >= level:
            return Tiles(own_level, first, last, only_direct=own_level > level)
        ratio = tile_us // levels.tile_us(own_level)
        after_part = self._progress.promoted.get(own_level, 0)
        return Tiles(own_level, first * ratio, (last + 1) * ratio - 1, after_part)

    def _count_tail(self, level: int, start_us: int, end_us: int) -> dict[tuple[int, int], Part]:
        """The parts that the monitor has yet to store."""
        index, job = self._reader.block_index, self._job
        entries = index.after(job.id, self._progress.position, _MAX_TAIL_WEIGHT // BLOCK_WEIGHT)
        if entries is None or weight_of(entries) > _MAX_TAIL_WEIGHT:
            self.until_us = max(self._progress.until_us, job.first_event_us)
            return {}
        slack_us = levels.tile_us(level)
        near = (entries["last_us"] >= start_us - slack_us) & (
            entries["first_us"] <= end_us + slack_us
        )
        if not near.any():
            return {}
        try:
            events = decode_events(index.take(job.id, entries["position"].tolist()))
        except ObjectStoreError:
            self.until_us = max(self._progress.until_us, job.first_event_us)
            return {}
        aggregator = Aggregator(job.world_size)
        aggregator.add(events, *read_layout(self._reader, job))
        aggregator.count_up_to(aggregator.added)
        return aggregator.drain()

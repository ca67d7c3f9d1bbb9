"""The scales of time. Each level has bins four times as wide as the last, in tiles of 32 bins."""

from collections.abc import Iterator

import numpy as np

from rankwatch.protocol.tables import Column

LEVELS = 10  # bins of 250 ms to 18 hours
RATIO = 4
TILE_BINS = 32
_MOST_RANKS = (2048, 16_384)  # of a job that has cells of level 0, and of level 1


def bin_us(level: int) -> int:
    return 250_000 * int(RATIO**level)


def tile_us(level: int) -> int:
    return TILE_BINS * bin_us(level)


def finest_level(world_size: int) -> int:
    """The level of a job's finest cells. In a very large job, finer ones would cost too much."""
    return sum(world_size > most for most in _MOST_RANKS)


def level_for(least_bin_us: float) -> int:
    """The finest level whose bins are at least this wide, or else the coarsest."""
    return next((level for level in range(LEVELS) if bin_us(level) >= least_bin_us), LEVELS - 1)


def by_tile(times_us: Column, level: int) -> Iterator[tuple[int, Column | slice]]:
    """Each tile that holds some of these times, and which they are, in their order."""
    if not len(times_us):
        return
    width_us = tile_us(level)
    first, last = int(times_us.min()) // width_us, int(times_us.max()) // width_us
    if first == last:
        yield first, slice(None)
    elif first + 1 == last:
        later = times_us >= last * width_us
        yield first, np.flatnonzero(~later)
        yield last, np.flatnonzero(later)
    else:
        tiles = times_us // width_us
        order = np.argsort(tiles, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(tiles[order])) + 1):
            yield int(tiles[rows[0]]), rows

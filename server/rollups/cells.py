"""The heatmap's data: for each series and bin of time, the shares spent waiting and in transfer.

A series is one rank's calls of one operation in one group.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rankwatch.matching.arrays import group_by, run_starts
from rankwatch.protocol.tables import Column
from rankwatch.server.rollups import levels
from rankwatch.server.rollups.packing import pack, unpack

RANK_SHIFT, OP_SHIFT, GROUP_MASK = 40, 32, (1 << 32) - 1  # the parts of a series' number
MAX_ROWS = 256  # of a heatmap
_STEPS = 255
_FEWEST_COARSE_BINS = 4


@dataclass(frozen=True)
class Cells:
    level: int
    first_bin: int
    series: Column
    shares: Column  # by bin, by waiting or transfer, and by series

    @classmethod
    def merge(cls, parts: Sequence["Cells"]) -> "Cells":
        """The sum of cells of one level that lie close in time, with its series in order."""
        if len(parts) == 1 and (np.diff(parts[0].series) > 0).all():
            return parts[0]
        first_bin = min(part.first_bin for part in parts)
        bins = max(part.first_bin + len(part.shares) for part in parts) - first_bin
        series = np.sort(np.concatenate([part.series for part in parts]), kind="stable")
        series = series[np.append(True, series[1:] != series[:-1])]
        shares = np.zeros((bins, 2, len(series)), np.float32)
        for part in parts:
            target = shares[part.first_bin - first_bin :][: len(part.shares)]
            if np.array_equal(part.series, series):
                target += part.shares
            else:
                columns = np.searchsorted(series, part.series)
                target[:, :, columns] = target.take(columns, axis=2) + part.shares
        return cls(parts[0].level, first_bin, series, shares)

    def coarser(self) -> "Cells":
        first_bin, skipped = divmod(self.first_bin, levels.RATIO)
        bins = -(-(skipped + len(self.shares)) // levels.RATIO)
        shares = np.zeros((bins, *self.shares.shape[1:]), np.float32)
        for index, row in enumerate(self.shares, skipped):
            shares[index // levels.RATIO] += row
        shares /= levels.RATIO
        return Cells(self.level + 1, first_bin, self.series, shares)

    def by_tile(self) -> Iterator[tuple[int, "Cells"]]:
        start, end = self.first_bin, self.first_bin + len(self.shares)
        while start < end:
            tile = start // levels.TILE_BINS
            stop = min(end, (tile + 1) * levels.TILE_BINS)
            shares = self.shares[start - self.first_bin : stop - self.first_bin]
            yield tile, Cells(self.level, start, self.series, shares)
            start = stop

    def by_row(self, world_size: int) -> "Cells":
        """The sums over each row of the whole job's heatmap. The series must be in order."""
        step = ranks_per_row(world_size)
        first_rank = (self.series >> RANK_SHIFT) // step * step
        firsts = run_starts(first_rank)
        sums = np.add.reduceat(self.shares, firsts, axis=2)
        return Cells(self.level, self.first_bin, first_rank[firsts] << RANK_SHIFT, sums)

    def pack(self, world_size: int) -> bytes:
        """Stores the square root of each share in a byte, so small shares keep their detail.

        A large job's sums by row follow, since they are all that its usual heatmap needs.
        """
        roots = np.sqrt(self.shares.clip(0, 1))
        roots *= _STEPS
        roots += 0.5
        arrays = [np.array([self.level, self.first_bin]), self.series, roots.astype(np.uint8)]
        if levels.finest_level(world_size):
            rows = self.by_row(world_size)
            arrays += [arrays[0], rows.series, rows.shares]
        return pack(*arrays)

    @classmethod
    def unpack(cls, data: bytes, *, by_row: bool = False) -> "Cells":
        """With `by_row`, the sums by row will do."""
        if by_row and (arrays := unpack(data, slice(3, None))):
            return cls(int(arrays[0][0]), int(arrays[0][1]), *arrays[1:])
        heading, series, roots = unpack(data, slice(3))
        shares = roots * np.float32(1 / _STEPS)
        shares *= shares
        return cls(int(heading[0]), int(heading[1]), series, shares)


def ranks_per_row(ranks: int) -> int:
    return -(-ranks // MAX_ROWS)


def kinds_of(group: Column, op: Column) -> Column:
    """The part of a series' number that its calls give."""
    kinds: Column = (op.astype(np.int64) << OP_SHIFT) | (group & GROUP_MASK)
    return kinds


def cover_us(column: Column, columns: int, starts: Column, ends: Column, bin_us: int) -> Column:
    """How much of each bin intervals cover, by bin and column. Times count from the first bin."""
    first = starts // bin_us
    bins = int(ends.max()) // bin_us + 1
    edges = (first + 1) * bin_us
    cell = first * columns
    cell += column
    covered = np.bincount(cell, np.minimum(ends, edges) - starts, bins * columns)
    crossing = np.flatnonzero(ends > edges)
    last, rest = np.divmod(ends.take(crossing), bin_us)
    last_cell = last * columns + column.take(crossing)
    np.add.at(covered, last_cell, rest.astype(np.float64))
    next_cell = cell.take(crossing) + columns
    if (next_cell < last_cell).any():  # whole bins: mark where they begin and end, and add up
        steps = np.bincount(next_cell, None, len(covered))
        steps -= np.bincount(last_cell, None, len(covered))
        covered += steps.reshape(bins, columns).cumsum(axis=0).ravel() * bin_us
    return covered.reshape(bins, columns)


def cells_of(
    level: int, series: Column, end_us: Column, waiting_us: Column, transfer_us: Column
) -> Iterator[Cells]:
    """The cells, of this level or coarser, of events that end in one tile."""
    bin_us = levels.bin_us(level)
    firsts, column = group_by(series)
    cell = end_us // bin_us
    crossing = np.flatnonzero(end_us - cell * bin_us < waiting_us + transfer_us)
    first_bin = int(cell.min())
    bins = int(cell.max()) - first_bin + 1
    cell -= first_bin
    cell *= len(firsts)
    cell += column
    cell[crossing] = size = bins * len(firsts)  # nearly all lie in one bin; the rest come below
    shares = np.empty((bins, 2, len(firsts)), np.float32)
    for phase, length_us in enumerate((waiting_us, transfer_us)):
        shares[:, phase] = np.bincount(cell, length_us, size + 1)[:size].reshape(bins, -1)
    shares /= bin_us
    yield Cells(level, first_bin, series.take(firsts), shares)
    if len(crossing):
        ends_us = end_us.take(crossing)
        met_us = ends_us - transfer_us.take(crossing)
        starts_us = np.append(met_us - waiting_us.take(crossing), met_us)
        phased = np.append(2 * series.take(crossing), 2 * series.take(crossing) + 1)
        yield from _cells_across(level, phased, starts_us, np.append(met_us, ends_us))


def _cells_across(
    finest: int, phased: Column, starts_us: Column, ends_us: Column
) -> Iterator[Cells]:
    """The cells of intervals that span bins. Only their ends go to fine bins, so an hour's hang
    takes a few dozen cells."""
    for level in range(finest, levels.LEVELS):
        coarse_us = levels.bin_us(level + 1)
        inner_starts_us = -(-starts_us // coarse_us) * coarse_us
        inner_ends_us = ends_us // coarse_us * coarse_us
        goes_on = inner_ends_us - inner_starts_us >= _FEWEST_COARSE_BINS * coarse_us
        goes_on &= level < levels.LEVELS - 1
        yield from _cells_of_level(
            level,
            np.append(phased, phased[goes_on]),
            np.append(starts_us, inner_ends_us[goes_on]),
            np.append(np.where(goes_on, inner_starts_us, ends_us), ends_us[goes_on]),
        )
        if not goes_on.any():
            return
        phased, starts_us, ends_us = (e[goes_on] for e in (phased, inner_starts_us, inner_ends_us))


def _cells_of_level(
    level: int, phased: Column, starts_us: Column, ends_us: Column
) -> Iterator[Cells]:
    """The cells of intervals at one level. `phased` is twice the series, plus 1 for transfer."""
    bin_us = levels.bin_us(level)
    phased, starts_us, ends_us = (e[starts_us < ends_us] for e in (phased, starts_us, ends_us))
    for _, rows in levels.by_tile(ends_us, level):
        series = phased[rows] >> 1
        firsts, column = group_by(series)
        column += (phased[rows] & 1) * len(firsts)
        first_bin = int(starts_us[rows].min()) // bin_us
        starts, ends = (each[rows] - first_bin * bin_us for each in (starts_us, ends_us))
        shares = cover_us(column, 2 * len(firsts), starts, ends, bin_us).astype(np.float32) / bin_us
        yield Cells(level, first_bin, series.take(firsts), shares.reshape(-1, 2, len(firsts)))

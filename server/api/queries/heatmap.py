"""The share of time that ranks spend in communication, on a grid of bounded size."""

import numpy as np

from rankwatch.matching.arrays import run_starts
from rankwatch.protocol.names import format_ranks
from rankwatch.protocol.tables import Column
from rankwatch.server.api import schemas
from rankwatch.server.api.queries.selection import Selection
from rankwatch.server.rollups import levels
from rankwatch.server.rollups.cells import RANK_SHIFT, Cells, cover_us, ranks_per_row

_LEAST_SHARE = 0.001


class Grid:
    def __init__(self, selection: Selection, start_us: int, bin_us: int, bins: int) -> None:
        self._selection = selection
        self._start_us = start_us
        self.bin_us = bin_us
        self._ranks = np.flatnonzero(selection.ranks)
        self._ranks_per_row = ranks_per_row(len(self._ranks))
        self._row_of_rank = (selection.ranks.cumsum() - 1) // self._ranks_per_row
        rows = -(-len(self._ranks) // self._ranks_per_row)
        self._shares = np.zeros((bins, 2, rows))  # waiting and transfer, added up over each row

    def add_intervals(
        self, ranks: Column, since_us: Column, met_us: Column, end_us: Column
    ) -> None:
        """Selected ranks waited from `since_us` to `met_us`, and then transferred."""
        if not len(ranks):
            return
        bins, _, rows = self._shares.shape
        row = self._row_of_rank.take(ranks)
        edges = [
            (t - self._start_us).clip(0, bins * self.bin_us) for t in (since_us, met_us, end_us)
        ]
        for phase in (0, 1):
            covered_us = cover_us(row, rows, edges[phase], edges[phase + 1], self.bin_us)[:bins]
            self._shares[: len(covered_us), phase] += covered_us / self.bin_us

    def add_cells(self, cells: Cells) -> None:
        """Of any level, provided that the grid's own bins are those of a level."""
        chosen = self._selection.of_series(cells.series)
        if not chosen.any():
            return
        series, shares = cells.series, cells.shares
        if not chosen.all():
            series, shares = series[chosen], shares.compress(chosen, axis=2)
        row = self._row_of_rank.take(series >> RANK_SHIFT)
        firsts = run_starts(row)
        by_row = np.zeros((len(shares), *self._shares.shape[1:]))
        by_row[:, :, row[firsts]] = np.add.reduceat(shares, firsts, axis=2)
        own_us = levels.bin_us(cells.level)
        if own_us >= self.bin_us:
            times_us = self._start_us + np.arange(len(self._shares)) * self.bin_us
            source = times_us // own_us - cells.first_bin
            inside = (source >= 0) & (source < len(by_row))
            self._shares[inside] += by_row[source[inside]]
        else:
            for own_bin, values in enumerate(by_row, cells.first_bin):
                target = (own_bin * own_us - self._start_us) // self.bin_us
                if 0 <= target < len(self._shares):
                    self._shares[target] += values * (own_us / self.bin_us)

    def build(self, until_us: int) -> schemas.Heatmap:
        step = self._ranks_per_row
        rows = [self._ranks[first : first + step] for first in range(0, len(self._ranks), step)]
        waiting, transfer = (self._shares / [len(row) for row in rows]).transpose(1, 2, 0)
        share = waiting + transfer
        waiting /= share.clip(1)
        return schemas.Heatmap(
            start_us=self._start_us,
            bin_us=self.bin_us,
            until_us=until_us,
            ranks_per_row=step,
            rows=[format_ranks(row.tolist()) for row in rows],
            share=np.where(share > 0, share.clip(_LEAST_SHARE, 1), 0).round(3).tolist(),
            waiting=waiting.round(3).tolist(),
        )

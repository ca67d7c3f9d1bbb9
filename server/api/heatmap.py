"""The share of time that ranks spend in communication, on a grid of bounded size."""

import numpy as np

from rankwatch.protocol.tables import Column
from rankwatch.server.api import schemas

MAX_ROWS = 256
MAX_BINS = 300


def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


class HeatmapBuilder:
    def __init__(self, world_size: int, start_us: int, end_us: int) -> None:
        self._world_size = world_size
        self._start_us = start_us
        self._ranks_per_row = _divide_up(world_size, MAX_ROWS)
        self._bin_us = _divide_up(end_us - start_us, MAX_BINS)
        self._bins = _divide_up(end_us - start_us, self._bin_us)
        # How each bin's share differs from the one before, so a long span costs no more.
        self._steps = np.zeros((_divide_up(world_size, self._ranks_per_row), self._bins + 2))

    def add(self, ranks: Column, starts_us: Column, ends_us: Column) -> None:
        """Count intervals. Those of one rank that overlap, within one call, count once."""
        order = np.lexsort((starts_us, ranks))
        ranks = ranks[order].astype(np.int64)
        starts, ends = (
            np.clip((times_us[order] - self._start_us) / self._bin_us, 0, self._bins)
            for times_us in (starts_us, ends_us)
        )
        # With the ranks laid end to end, one running maximum serves them all.
        shift = ranks * (self._bins + 1)
        covered = np.maximum.accumulate(ends + shift)
        starts[1:] = np.clip(covered[:-1] - shift[1:], starts[1:], ends[1:])
        cells = self._steps.reshape(-1)
        row_starts = ranks // self._ranks_per_row * self._steps.shape[1]
        for edges, sign in ((starts, 1), (ends, -1)):
            bins = edges.astype(np.int64)
            before = edges - bins
            cells += sign * np.bincount(row_starts + bins, 1 - before, len(cells))
            cells += sign * np.bincount(row_starts + bins + 1, before, len(cells))

    def build(self) -> schemas.Heatmap:
        ranks_in_row = np.bincount(np.arange(self._world_size) // self._ranks_per_row)
        share = self._steps.cumsum(axis=1)[:, : self._bins] / ranks_in_row[:, None]
        return schemas.Heatmap(
            ranks_per_row=self._ranks_per_row,
            bin_us=self._bin_us,
            share=share.clip(0, 1).round(3).tolist(),
        )

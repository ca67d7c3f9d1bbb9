import numpy as np
import pytest

from rankwatch.server.api.queries.heatmap import Grid
from rankwatch.server.api.queries.selection import Selection
from rankwatch.server.rollups import levels
from rankwatch.server.rollups.cells import RANK_SHIFT, Cells


@pytest.mark.parametrize(("world_size", "rows_read"), [(1000, 2000), (5000, 250)])
def test_stored_sums_by_row_give_the_heatmap_that_all_cells_give(world_size, rows_read):
    series = (np.arange(world_size) << RANK_SHIFT).repeat(2) + np.tile([1, 2], world_size)
    shares = np.random.default_rng(1).random((3, 2, len(series)), np.float32) / 4
    shares *= np.linspace(0, 1, len(series), dtype=np.float32)
    stored, heatmaps = Cells(1, 40, series, shares).pack(world_size), []
    for by_row in (False, True):
        grid = Grid(Selection(np.ones(world_size, bool)), 40_000_000, levels.bin_us(1), 3)
        grid.add_cells(cells := Cells.unpack(stored, by_row=by_row))
        heatmaps.append(np.array(grid.build(0).share))
    assert len(cells.series) == rows_read
    assert heatmaps[1] == pytest.approx(heatmaps[0], abs=0.003)
    assert heatmaps[0][-1].min() > 0.3

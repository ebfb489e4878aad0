"""Distant points can be drawn and picked, and do not coarsen the cells of the others."""

from dataclasses import replace

import numpy as np
import pytest

from mpg.scans import load_scan
from mpg_annotator.model.pointcloud.lod_grid import LEVEL_COUNT, build_lod_grid


@pytest.mark.parametrize("offset", [(300, 0, 0), (-150_000, 80_000, -40)])
def test_distant_points_get_cells_of_the_core_size(tmp_path, offset):
    xyz = np.random.default_rng(0).random((6000, 3)) * 8
    xyz[:40] += offset
    np.savetxt(tmp_path / "scan.xyz", xyz, header="x y z", comments="")
    scan = load_scan(tmp_path / "scan.xyz", tmp_path / "cache")
    grid = build_lod_grid(scan)
    point_indices = grid.get_point_indices(0, LEVEL_COUNT)
    np.testing.assert_array_equal(np.sort(point_indices), np.arange(6000))
    offsets = scan.xyz[point_indices] - np.repeat(grid.centres, grid.point_counts, axis=0)
    assert np.abs(offsets).max() <= grid.size[0] / 2 + 1e-6
    core = replace(scan, usable=np.arange(6000) >= 40, bounds=scan.core_bounds)
    assert grid.size == build_lod_grid(core).size

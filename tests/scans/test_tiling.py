"""Tile adjacency with the limits for display, which apply to 3D bounds in metres."""

import numpy as np

from mpg.scans.tiling import DISPLAY_LIMITS, find_adjacent_tiles


def create_bounds(corners):
    """Return the (N, 2, 3) bounds of 10 m cubes with the given minimum corners."""
    corners = np.array(corners, float)
    return np.stack([corners, corners + 10], axis=1)


def test_find_adjacent_tiles_limits_gap_on_every_axis():
    bounds = create_bounds([[0, 0, 0], [11.9, 0, 0], [12.1, 0, 0], [10, 0, 11.9], [10, 0, 12.1]])
    assert find_adjacent_tiles(bounds, 0, DISPLAY_LIMITS) == [1, 3]


def test_find_adjacent_tiles_excludes_overlapping_footprints():
    bounds = create_bounds([[0, 0, 0], [7.1, 0, 0], [6.9, 0, 0], [0, 0, 10]])
    assert find_adjacent_tiles(bounds, 0, DISPLAY_LIMITS) == [1]


def test_find_adjacent_tiles_limits_neighbour_count():
    bounds = create_bounds([[0, 0, 0]] + [[10, 0, 0]] * 20)
    assert len(find_adjacent_tiles(bounds, 0, DISPLAY_LIMITS)) == DISPLAY_LIMITS.max_neighbour_count

"""Level-of-detail sampling, which distributes a point budget evenly over the screen."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpg_annotator.model.pointcloud.lod_grid import LEVEL_COUNT, MIN_SPACING, LodGrid
from mpg_annotator.model.pointcloud.oriented_box import OrientedBox
from mpg_annotator.model.pointcloud.point_cloud import PointCloud
from mpg_annotator.model.rendering.picking import find_cells_in_rectangle
from mpg_annotator.model.view.camera import Camera

TIER_COUNT = 6  # Each tier doubles the point count. A moving view draws only the first few.
OFF_SCREEN_FRACTION = 0.1  # of the budget, so that a rotating view has no empty regions
MIN_SURFACE_COVERAGE = 0.25  # of a cell's face; sparse points that cover less are stray points
STRAY_SPACING_RATIO = 0.6  # to the typical spacing: it sets a stray point's size and footprint


@dataclass(frozen=True, eq=False)
class LodSample:
    """The sampled points of one cloud, ordered by tier."""

    cloud: PointCloud
    levels: np.ndarray  # (C,) the number of levels sampled from each cell
    point_indices: np.ndarray  # source indices
    xyz: np.ndarray
    spacing: np.ndarray  # metres from each point to its neighbours in this sample
    tier_ends: np.ndarray


def select_levels(
    clouds: Sequence[PointCloud], camera: Camera, boxes: Sequence[OrientedBox], point_budget: int
) -> list[np.ndarray]:
    """Return, for each cloud, the (C,) number of levels to draw of each cell.

    Cells outside the clip `boxes` get none. The total is at most about `point_budget` points.
    """
    counts = np.concatenate(
        [cloud.lod_grid.point_counts * cloud.find_cells_in(boxes) for cloud in clouds]
    )
    fractions = np.minimum(counts, 1.0)
    if counts.sum() > point_budget:
        screen = (0, 0, camera.width, camera.height)
        in_view = np.concatenate(
            [find_cells_in_rectangle(cloud, camera, screen) for cloud in clouds]
        )
        areas = np.concatenate([_compute_screen_areas(cloud, camera) for cloud in clouds])
        density = _find_point_density(
            counts[in_view], areas[in_view], point_budget * (1 - OFF_SCREEN_FRACTION)
        )
        off_screen_fraction = point_budget * OFF_SCREEN_FRACTION / max(counts[~in_view].sum(), 1)
        fractions *= np.where(in_view, density * areas / np.maximum(counts, 1), off_screen_fraction)
    cloud_fractions = np.split(fractions, np.cumsum([len(cloud.lod_grid) for cloud in clouds])[:-1])
    return [
        cloud.lod_grid.compute_level_count(fraction)
        for cloud, fraction in zip(clouds, cloud_fractions)
    ]


def sample_cloud(cloud: PointCloud, levels: np.ndarray) -> LodSample:
    """Gather the points in the first `levels[c]` levels of each cell c, ordered by tier."""
    grid = cloud.lod_grid
    stop_levels = [
        np.clip(levels - 2 * later_tier_count, 0, LEVEL_COUNT)
        for later_tier_count in reversed(range(TIER_COUNT))
    ]
    point_indices = np.concatenate(
        [grid.get_point_indices(start, stop) for start, stop in zip([0, *stop_levels], stop_levels)]
    )
    tier_bounds = np.array([0 * levels, *stop_levels]).T  # (C, TIER_COUNT + 1) levels
    counts = np.diff(np.take_along_axis(grid.starts, tier_bounds, 1)).T  # (TIER_COUNT, C) points
    cell_spacings = _compute_drawn_spacings(grid, levels)
    spacing = np.repeat(np.tile(cell_spacings, TIER_COUNT), counts.ravel())
    return LodSample(
        cloud,
        levels,
        point_indices,
        cloud.get_local_xyz(point_indices),
        spacing,
        counts.sum(axis=1).cumsum(),
    )


def _compute_drawn_spacings(grid: LodGrid, levels: np.ndarray) -> np.ndarray:
    """Return the (C,) float32 spacing that sizes each cell's points, given its number of `levels`.

    Points grow to close the gaps of a sparse surface. Stray points, such as leaves, form no
    surface, and would then hide what is behind them and catch its clicks.
    """
    coverage = grid.point_counts * (grid.spacings / grid.size) ** 2
    is_stray = (grid.spacings > grid.typical_spacing) & (coverage < MIN_SURFACE_COVERAGE)
    spacings = np.where(is_stray, STRAY_SPACING_RATIO * grid.typical_spacing, grid.spacings)
    spacings *= 2 ** ((LEVEL_COUNT - levels) / 4)
    return np.maximum(spacings, MIN_SPACING).astype(np.float32)


def _compute_screen_areas(cloud: PointCloud, camera: Camera) -> np.ndarray:
    """Return the (C,) projected area of one face of each cell, in pixels."""
    pixel_size_row = camera.compute_projection_matrix(cloud.origin)[3]
    min_pixel_size = (
        cloud.lod_grid.radius * np.linalg.norm(pixel_size_row[:3]) + camera.min_pixel_size
    )
    pixel_sizes = cloud.lod_grid.centres @ pixel_size_row[:3] + pixel_size_row[3]
    return (cloud.lod_grid.size / np.maximum(pixel_sizes, min_pixel_size)) ** 2


def _find_point_density(counts: np.ndarray, areas: np.ndarray, point_budget: float) -> float:
    """Find by bisection the points per pixel that fill `point_budget`.

    A cell contributes that density times its entry in `areas`, up to its entry in `counts`.
    """
    low, high = 1e-6, 1e6
    for _ in range(20):
        middle = (low * high) ** 0.5
        if np.minimum(counts, middle * areas).sum() > point_budget:
            high = middle
        else:
            low = middle
    return low

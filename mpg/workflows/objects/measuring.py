"""Measuring objects: their extents from their points, their outlines and their sill heights."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import ConvexHull, cKDTree

from mpg.geometry.outlines import simplify_ring
from mpg.workflows.objects.grouping import Part

MIN_RECTANGLE_FILL = 0.82  # an object whose hull fills less of its rectangle may have another shape
MIN_CORNER_COVERAGE = 0.6  # of the rest of the rectangle by other classes, to prove that shape
MAX_INNER_COVERAGE = 0.15  # of the hull by other classes; more means a ragged prediction
MIN_SHAPED_SIDE_CELLS = 6
BASE_COLUMN_SIZE, BASE_RADIUS = 1.0, 2.5  # metres
MIN_BASE_COLUMN_CELLS = 5  # so that a stray point below the ground is ignored


class ExtentAccumulator:
    """Finds the left, bottom, right and top of each of the `parts` from chunks of their points."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._origins = np.reshape([part.plane.origin for part in parts], (-1, 2))
        self._directions = np.reshape([part.plane.direction for part in parts], (-1, 2))
        self.lows = np.reshape([part.box[0, :2] for part in parts], (-1, 2)).T.copy()
        self.highs = np.reshape([part.box[1, :2] for part in parts], (-1, 2)).T.copy()

    def add_points(self, xyz: np.ndarray, part_indices: np.ndarray) -> None:
        """Extend the extents of the (N,) `part_indices` to the (N, 3) points."""
        offsets = xyz[:, :2] - self._origins[part_indices]
        along = np.einsum("ij,ij->i", offsets, self._directions[part_indices])
        for lows, highs, values in zip(self.lows, self.highs, (along, xyz[:, 2])):
            np.minimum.at(lows, part_indices, values)
            np.maximum.at(highs, part_indices, values)


def trace_outline(
    part: Part, low: np.ndarray, high: np.ndarray, surroundings: np.ndarray, cell_size: float
) -> np.ndarray:
    """Return the (K, 2) anticlockwise outline of a part that extends from `low` to `high`.

    It is a rectangle, unless the (N, 3) cells of other classes in the part's box fill its upper
    corners, as under a gable. Lower corners, and corners without points, count as occluded.
    """
    rectangle = np.array([low, (high[0], low[1]), high, (low[0], high[1])])
    if part.size[:2].min() < MIN_SHAPED_SIDE_CELLS * cell_size:
        return rectangle
    fractions = (part.coordinates[:, :2] - part.box[0, :2]) / part.size[:2]
    positions = np.vstack([rectangle[:2], low + fractions * (high - low)])
    hull, box_area = ConvexHull(positions), (high - low).prod()
    distances = (surroundings[:, :2] @ hull.equations[:, :2].T + hull.equations[:, 2]).max(axis=1)
    corner_area, inner_area = (
        len(np.unique(surroundings[is_selected, :2] // cell_size, axis=0)) * cell_size**2
        for is_selected in (distances > 0, distances < -cell_size)
    )
    is_shaped = (
        hull.volume < MIN_RECTANGLE_FILL * box_area
        and corner_area > MIN_CORNER_COVERAGE * (box_area - hull.volume)
        and inner_area < MAX_INNER_COVERAGE * hull.volume
    )
    if not is_shaped:
        return rectangle
    outline = simplify_ring(positions[hull.vertices], cell_size)
    if len(outline) < 3:
        return rectangle
    return low + (outline - outline.min(axis=0)) / np.ptp(outline, axis=0) * (high - low)


def find_base_heights(positions: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return the height of the lowest surface among cell `positions` near (N, 2) `centres`."""
    columns = (positions[:, :2] // BASE_COLUMN_SIZE).astype(np.int64)
    keys = columns[:, 0] * 2**32 + columns[:, 1]
    order = np.lexsort((positions[:, 2], keys))
    _, starts, counts = np.unique(keys[order], return_index=True, return_counts=True)
    lowest = positions[order[starts + np.minimum(counts, MIN_BASE_COLUMN_CELLS) - 1]]
    heights = np.where(counts >= MIN_BASE_COLUMN_CELLS, lowest[:, 2], np.inf)
    neighbours = cKDTree(lowest[:, :2]).query_ball_point(centres, BASE_RADIUS)
    return np.array([heights[rows].min(initial=np.inf) for rows in neighbours])

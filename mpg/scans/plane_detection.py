"""Detection of a scan's walls and ceiling, which the window and the report use to set views."""

from dataclasses import dataclass

import numpy as np

WALL_THICKNESS = 0.06  # metres
MAX_WALL_SAMPLE_POINTS = 20_000
CEILING_THICKNESS, MIN_CEILING_HEIGHT, MAX_CEILING_HEIGHT = 0.15, 1.8, 8.0  # metres
MIN_CEILING_FRACTION, MIN_COVERED_FRACTION = 0.08, 0.6  # of the points, and of the footprint
FOOTPRINT_CELL_COUNT = 24  # along the footprint's longer side
MIN_GROUND_OFFSET = 0.6  # metres between the mean depths of the lowest and the upper points


@dataclass(frozen=True, eq=False)
class Wall:
    """Represents a vertical plane by a point on it and its normal."""

    position: np.ndarray
    normal: np.ndarray  # horizontal, of unit length, and pointing out of the wall

    @property
    def axes(self) -> np.ndarray:
        """The (3, 3) matrix whose rows point along the wall, into the wall and up."""
        x, y, _ = self.normal
        return np.array([[-y, x, 0], [-x, -y, 0], [0, 0, 1]])

    def orient_towards(self, direction: np.ndarray) -> "Wall":
        """Return this wall, with its normal flipped if it points away from `direction`."""
        return self if self.normal @ direction >= 0 else Wall(self.position, -self.normal)


def find_wall(positions: np.ndarray) -> Wall:
    """Return the vertical plane that contains the most of (N, 3) `positions`, in metres."""
    positions = positions[:: len(positions) // MAX_WALL_SAMPLE_POINTS + 1]
    centre = positions.mean(axis=0)
    xy = (positions - centre)[:, :2]
    thickness = max(WALL_THICKNESS, float(np.ptp(xy, axis=0).max()) / 200)
    is_inlier = np.zeros(len(xy), bool)
    for angle in np.radians(np.arange(0, 180, 0.5)):
        depths = xy @ (np.cos(angle), np.sin(angle))
        bin_indices = ((depths - depths.min()) / thickness).astype(np.intp)
        votes = np.bincount(bin_indices)
        if votes.max() > np.count_nonzero(is_inlier):
            is_inlier = bin_indices == votes.argmax()
    while True:  # Halve the thickness until the fit excludes sills and recesses
        wall_centre, normal = fit_plane(xy[is_inlier])
        is_inlier = np.abs((xy - wall_centre) @ normal) < thickness / 2
        if thickness <= WALL_THICKNESS or np.count_nonzero(is_inlier) < 3:
            return Wall(centre + np.append(wall_centre, 0), np.append(normal, 0))
        thickness /= 2


def find_main_wall(positions: np.ndarray) -> Wall:
    """Return the largest wall in (N, 3) `positions`, with its normal pointing outwards.

    The outside is the side with the ground points or, without any, the side opposite the recesses.
    """
    wall = find_wall(positions)
    depths = (positions - wall.position) @ wall.normal
    heights = positions[:, 2]
    low_height, median_height = np.percentile(heights, (15, 50))
    ground_offset = depths[heights <= low_height].mean() - depths[heights >= median_height].mean()
    outward_depth = ground_offset if abs(ground_offset) > MIN_GROUND_OFFSET else -depths.mean()
    return wall.orient_towards(wall.normal * outward_depth)


def find_ceiling(positions: np.ndarray) -> float | None:
    """Return the z of a horizontal surface that covers most of (N, 3) `positions`, or None."""
    heights = positions[:, 2]
    floor_height = np.percentile(heights, 2)
    candidate_heights = np.sort(
        heights[
            (heights > floor_height + MIN_CEILING_HEIGHT)
            & (heights < floor_height + MAX_CEILING_HEIGHT)
        ]
    )
    if not len(candidate_heights):
        return None
    counts = candidate_heights.searchsorted(candidate_heights + CEILING_THICKNESS) - np.arange(
        len(candidate_heights)
    )
    ceiling_height = candidate_heights[counts.argmax()]
    if counts.max() < MIN_CEILING_FRACTION * len(positions):
        return None
    xy = positions[:, :2] - positions[:, :2].min(axis=0)
    cell_size = xy.max() / FOOTPRINT_CELL_COUNT or 1
    cell_keys = xy // cell_size @ (FOOTPRINT_CELL_COUNT + 1, 1)
    is_below = heights < ceiling_height - MIN_CEILING_HEIGHT / 2
    covered_cells = np.intersect1d(cell_keys[heights >= ceiling_height], cell_keys[is_below])
    is_covered = len(covered_cells) > MIN_COVERED_FRACTION * len(np.unique(cell_keys))
    return float(ceiling_height) if is_covered else None


def fit_plane(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the centroid and unit normal of the least-squares plane (or line, for 2D input)."""
    centre = positions.mean(axis=0, dtype=np.float64)
    offsets = positions - centre
    _, eigenvectors = np.linalg.eigh(offsets.T @ offsets)
    return centre, eigenvectors[:, 0]

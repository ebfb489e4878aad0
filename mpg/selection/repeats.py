"""The search for an object's repeats, by template matching on the elevations of its wall."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from mpg.errors import LabelError
from mpg.geometry.walls import RELIEF, Wall
from mpg.selection.elevations import WallPoints, compare_depths, match_template, render_elevation
from mpg.selection.regions import Prism, compute_wall_axes, find_nearest_wall

SEARCH_DISTANCE = 50.0  # metres from the example
MAX_EXAMPLE_SIZE = 12.0  # metres
MIN_WALL_ALIGNMENT = 0.85  # the cosine between the normals of walls that continue each other
MAX_WALL_OFFSET = 3.0  # metres from the nearer end of such a wall to the other's plane
EXAMPLE_CELLS = 16  # along the geometric mean of the example's sides
MAX_ELEVATION_CELLS = 600_000
CONTEXT_FRACTION = 0.2  # of that mean: the margin around the example that is compared too
MAX_SILHOUETTE_CELLS = 64
DEPTH_MARGIN = 0.15  # metres in front of a repeat and behind it
LIKELY_SCORE, MIN_SCORE = 0.45, 0.35
LIKELY_FRACTION = 0.65  # of the best score, as partial matches score more on a clean wall


@dataclass(frozen=True, eq=False)
class Repeat:
    """The example's shape at a position where the wall looks the same."""

    region: Prism
    score: float  # 1 for an exact copy, and about 0 for an unrelated part of the wall
    is_likely: bool = True


def find_repeats(example_xyz: np.ndarray, points: WallPoints, walls: list[Wall]) -> list[Repeat]:
    """Return the repeats of the object whose points are (N, 3) `example_xyz`, the best first.

    They are searched for on its wall, and on the walls that continue it. Raises `LabelError` if
    the example is not an object on a wall.
    """
    own_wall = find_nearest_wall(walls, example_xyz)
    if own_wall is None:
        raise LabelError("The scan has no wall along which to find repeats.")
    example = _fit_prism(example_xyz, compute_wall_axes(np.array(own_wall.normal)), points.spacing)
    size = (example.high - example.low)[:2]
    if size.max() > MAX_EXAMPLE_SIZE or size.min() < 2 * points.spacing:
        raise LabelError(
            f"The last stroke is {size[1]:.1f} m wide and {size[0]:.1f} m high. "
            "Label one whole object, such as a window, and then find its repeats."
        )
    other_walls = [wall for wall in walls if wall is not own_wall and _is_along(wall, own_wall)]
    slabs = _find_slab_points([own_wall, *other_walls], example, points.xyz)
    if not slabs:
        return []
    area = sum(np.linalg.norm(np.ptp(points.xyz[rows[::16]], axis=0)) ** 2 / 2 for _, rows in slabs)
    mean_side = math.sqrt(size.prod())
    cell_size = max(mean_side / EXAMPLE_CELLS, math.sqrt(area / MAX_ELEVATION_CELLS))
    elevations = [render_elevation(wall, points, rows, cell_size) for wall, rows in slabs]

    source, margin = elevations[0], CONTEXT_FRACTION * mean_side
    extent = np.array([example.low - margin, example.high + margin]) - source.corner
    start, stop = np.rint(extent[:, :2] / cell_size).astype(int).clip(0, source.depths.shape)
    window, matches = tuple(map(slice, start, stop)), []
    if not source.is_scanned[window].any():
        return []
    for elevation in elevations:
        scores = match_template(elevation, source, window)
        maxima = ndimage.maximum_filter(scores, np.maximum(size // cell_size, 3).astype(int))
        for cell in np.argwhere((scores == maxima) & (scores > MIN_SCORE)):
            shift = *((cell - start) * cell_size), compare_depths(elevation, cell, source, window)
            offset = elevation.corner - source.corner + shift
            region = Prism(
                elevation.axes, example.low + offset, example.high + offset, example.silhouette
            )
            matches.append(Repeat(region, float(scores[tuple(cell)])))
    repeats = _suppress_overlaps(matches, example)
    threshold = max([LIKELY_SCORE, *(LIKELY_FRACTION * repeat.score for repeat in repeats)])
    return [replace(repeat, is_likely=repeat.score >= threshold) for repeat in repeats]


def _fit_prism(xyz: np.ndarray, axes: np.ndarray, spacing: float) -> Prism:
    """Return the outline of (N, 3) `xyz`, with its holes and notches filled, as a prism."""
    local = xyz @ axes.T
    low, high = np.percentile(local, [0.3, 99.7], axis=0)
    margin = np.array([spacing / 2, spacing / 2, DEPTH_MARGIN])
    low, high = low - margin, high + margin
    cell_counts = np.clip((high - low)[:2] // (1.5 * spacing), 1, MAX_SILHOUETTE_CELLS).astype(int)
    is_occupied = np.histogramdd(local[:, :2], cell_counts, list(zip(low, high))[:2])[0] > 0
    is_between = [
        np.logical_or.accumulate(is_occupied, axis)
        & np.flip(np.logical_or.accumulate(np.flip(is_occupied, axis), axis), axis)
        for axis in (0, 1)
    ]
    return Prism(axes, low, high, is_between[0] | is_between[1])


def _is_along(wall: Wall, own_wall: Wall) -> bool:
    """Return whether `wall` faces the same way as `own_wall`, and comes near its plane."""
    offsets = own_wall.project_points(wall.endpoints)[1]
    is_aligned = np.dot(wall.normal, own_wall.normal) > MIN_WALL_ALIGNMENT
    return bool(is_aligned and abs(offsets).min() < MAX_WALL_OFFSET)


def _find_slab_points(
    walls: list[Wall], example: Prism, xyz: np.ndarray
) -> list[tuple[Wall, np.ndarray]]:
    """Return each wall that has any, with the rows of `xyz` on it. The first holds `example`."""
    example_along, example_in_front = walls[0].project_points(example.corners)
    back, front = min(example_in_front.min(), 0) - RELIEF, max(example_in_front.max(), 0) + RELIEF
    is_near = (abs(xyz - np.float32(example.corners[0])) < SEARCH_DISTANCE).all(axis=1)
    slabs = []
    for wall in walls:
        along, in_front = wall.project_points(xyz)
        half_width = max(wall.width / 2, abs(example_along).max() if wall is walls[0] else 0)
        is_in_slab = (in_front > back) & (in_front < front) & is_near
        rows = np.flatnonzero(is_in_slab & (abs(along) < half_width + np.ptp(example_along)))
        if len(rows):
            slabs.append((wall, rows))
    return slabs


def _suppress_overlaps(matches: list[Repeat], example: Prism) -> list[Repeat]:
    """Return `matches`, the best first, without those that overlap a better one or `example`."""
    centres, repeats = [example.corners.mean(axis=0)], []
    size = (example.high - example.low)[:2]
    for match in sorted(matches, key=lambda match: -match.score):
        centre = match.region.corners.mean(axis=0)
        if (abs((centres - centre) @ match.region.axes[:2].T) > 0.9 * size).any(axis=1).all():
            centres.append(centre)
            repeats.append(match)
    return repeats

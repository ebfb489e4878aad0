"""Turning detected planes into walls that can be measured: whole, and without overlaps.

Detection favours flatness, so a slightly bent street front comes as overlapping planes, and a
plane ends where recessed shops or a cornice begin.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from mpg.geometry.surface_sample import SurfaceSample
from mpg.geometry.walls import MAX_GAP, MIN_ALIGNMENT, MIN_WIDTH, RELIEF, Wall, merge_segments

WALL_DEPTH = 1.5  # metres in front of a wall and behind it, within which points belong to it
MIN_COSINE = 0.96  # between the normals of planes that belong together
MAX_JOINT_DEVIATION = RELIEF / 3  # metres from a joined wall to the ends of its parts
MAX_EXTENSION = 4.0  # metres below and above a plane
MIN_LAYER_AREA = 0.1  # square metres, for a layer to extend a wall
LAYER_HEIGHT = 0.25  # metres


def consolidate_walls(planes: Iterable[Wall], samples: Iterable[SurfaceSample]) -> list[Wall]:
    """Return the walls of `planes`, the largest first. `samples` are the scan's blocks."""
    walls: list[Wall] = []
    for plane in sorted(planes, key=lambda plane: -plane.area):
        _add_plane(walls, plane)
    layer_areas = [np.zeros(len(_list_layer_edges(wall)) - 1) for wall in walls]
    for sample in samples:
        own = sample[sample.is_own]
        low, high = sample.centres[:, :2].min(axis=0), sample.centres[:, :2].max(axis=0)
        for wall, areas in zip(walls, layer_areas):
            if np.all(np.abs(np.clip(wall.centre, low, high) - wall.centre) < wall.width):
                areas += _measure_layers(wall, own)
    return sorted(map(_extend_wall, walls, layer_areas), key=lambda wall: -wall.area)


def _add_plane(walls: list[Wall], plane: Wall) -> None:
    """Join `plane` to one of the larger `walls`, or append the part of it that none covers."""
    for index, wall in enumerate(walls):
        along, depth = wall.project_points(plane.endpoints)
        gap = max(along.min(), -along.max()) - wall.width / 2
        if np.dot(wall.normal, plane.normal) < MIN_COSINE or gap > MAX_GAP:
            continue
        joined = merge_segments([wall, plane])
        deviations = joined.project_points(np.vstack([wall.endpoints, plane.endpoints]))[1]
        if np.abs(deviations).max() <= MAX_JOINT_DEVIATION:
            del walls[index]
            _add_plane(walls, joined)
            return
        is_level_with = (
            min(wall.top, plane.top) - max(wall.bottom, plane.bottom)
            > (plane.top - plane.bottom) / 2
        )
        if gap < 0 and is_level_with and np.abs(depth).min() <= WALL_DEPTH:
            plane = _trim_plane(plane, wall)
            if plane.width < MIN_WIDTH:
                return
    walls.append(plane)


def _trim_plane(plane: Wall, wall: Wall) -> Wall:
    """Return the wider part of `plane` that lies beside `wall`. Its width may be negative."""
    (start, stop), _ = plane.project_points(wall.endpoints)
    half = plane.width / 2
    left, right = (-half, start) if start + half > half - stop else (stop, half)
    centre = plane.centre + plane.direction * (left + right) / 2
    width = float(right - left)
    return replace(
        plane, centre=tuple(centre.tolist()), width=width, area=plane.area * width / plane.width
    )


def _list_layer_edges(wall: Wall) -> np.ndarray:
    """Return the heights that divide the wall and its possible extensions into layers."""
    return np.arange(
        wall.bottom - MAX_EXTENSION, wall.top + MAX_EXTENSION + LAYER_HEIGHT, LAYER_HEIGHT
    )


def _measure_layers(wall: Wall, sample: SurfaceSample) -> np.ndarray:
    """Return the square metres of each layer's surface that is near the wall and parallel to it."""
    along, depth = wall.project_points(sample.centres)
    is_part = (np.abs(along) < wall.width / 2) & (np.abs(depth) < RELIEF)
    is_part &= np.abs(sample.normals[:, :2] @ wall.normal) > MIN_ALIGNMENT
    edges = _list_layer_edges(wall)
    return np.histogram(sample.centres[is_part, 2], edges, weights=sample.areas[is_part])[0]


def _extend_wall(wall: Wall, layer_areas: np.ndarray) -> Wall:
    """Return `wall`, extended up and down to the outermost layers that hold part of it."""
    edges = _list_layer_edges(wall)
    is_filled = layer_areas > MIN_LAYER_AREA
    bottom = float(edges[:-1][is_filled].min(initial=wall.bottom))
    top = float(edges[1:][is_filled].max(initial=wall.top))
    return replace(wall, bottom=bottom, top=top)

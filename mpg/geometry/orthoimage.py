"""True-to-scale rasters of a scan's walls, in which each pixel refers to a point."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage

from mpg.geometry.voxels import iter_usable_points
from mpg.geometry.wall_consolidation import WALL_DEPTH
from mpg.geometry.walls import Wall
from mpg.scans import Scan

PIXEL_SIZES = (0.005, 0.01, 0.02, 0.025, 0.04, 0.05, 0.1, 0.2, 0.5, 1.0)  # metres
PIXELS_PER_SPACING = 2.0
MAX_WALL_PIXELS, MAX_SCAN_PIXELS = 8_000_000, 50_000_000
OCCLUSION_DEPTH = 0.25  # metres: a point this far behind its surroundings shows through a gap
MIN_FILL_RADIUS, FILL_SPACINGS = 0.15, 2.0  # metres, and point spacings
STRIP_WIDTH = 2.0  # metres: points are sorted into strips, so that a wall reads only its own
NO_POINT = -1


@dataclass(frozen=True)
class WallRaster:
    """A pixel grid over a wall, as a viewer who faces it sees it. Row 0 is the top."""

    wall: Wall
    pixel_size: float  # metres

    @classmethod
    def from_wall(cls, wall: Wall, min_pixel_size: float) -> Self:
        """Return the raster with the finest round pixel size that the limits allow."""
        limit = max(min_pixel_size, math.sqrt(_get_rectangle_area(wall) / MAX_WALL_PIXELS))
        return cls(wall, next((size for size in PIXEL_SIZES if size >= limit), limit))

    @property
    def shape(self) -> tuple[int, int]:
        lengths = (self.wall.top - self.wall.bottom, self.wall.width)
        row_count, column_count = (math.ceil(length / self.pixel_size) for length in lengths)
        return row_count, column_count

    def to_pixels(self, positions: np.ndarray) -> np.ndarray:
        """Convert (N, 2) metres along the wall from its centre, and z, to columns and rows."""
        return (positions - (-self.wall.width / 2, self.wall.top)) * (1, -1) / self.pixel_size

    def to_positions(self, pixels: np.ndarray) -> np.ndarray:
        """Invert `to_pixels`."""
        return pixels * (1, -1) * self.pixel_size + (-self.wall.width / 2, self.wall.top)


def render_walls(
    scan: Scan, walls: Sequence[Wall], spacing: float
) -> Iterator[tuple[WallRaster, np.ndarray]]:
    """Yield each wall's raster, and the (H, W) index of the point that each pixel shows.

    A pixel shows the frontmost point within `WALL_DEPTH` of the wall, or `NO_POINT`. Gaps between
    points, which lie about `spacing` metres apart, are filled. The scan is read once.
    """
    total_area = sum(map(_get_rectangle_area, walls))
    min_pixel_size = max(spacing / PIXELS_PER_SPACING, math.sqrt(total_area / MAX_SCAN_PIXELS))
    rasters = [WallRaster.from_wall(wall, min_pixel_size) for wall in walls]
    buffers = [np.full(raster.shape, NO_POINT, np.int64) for raster in rasters]
    axis = int(np.ptp(scan.core_bounds, axis=0)[:2].argmax())
    for points in iter_usable_points(scan) if walls else ():
        strips = _find_strips(scan.xyz[points, axis])
        order = np.argsort(strips, kind="stable")
        points, strips = points[order], strips[order]
        for raster, buffer in zip(rasters, buffers):
            ends = np.sort(raster.wall.endpoints[:, axis]) + np.array([-WALL_DEPTH, WALL_DEPTH])
            first, last = _find_strips(ends)
            nearby = points[strips.searchsorted(first) : strips.searchsorted(last, side="right")]
            _draw_points(raster, buffer, scan.xyz.take(nearby, axis=0), nearby)
    fill_radius = max(MIN_FILL_RADIUS, FILL_SPACINGS * spacing)
    for raster, buffer in zip(rasters, buffers):
        yield raster, _fill_gaps(buffer, fill_radius / raster.pixel_size)


def close_mask(mask: np.ndarray, radius: float) -> np.ndarray:
    """Return `mask` with its gaps of up to twice `radius` pixels filled, but not its margins."""
    padding = round(radius) + 1
    closed = ndimage.grey_closing(np.pad(mask, padding), size=2 * padding - 1)
    return closed[padding:-padding, padding:-padding]


def _get_rectangle_area(wall: Wall) -> float:
    """Return the square metres of the wall's bounding rectangle."""
    return wall.width * (wall.top - wall.bottom)


def _find_strips(coordinates: np.ndarray) -> np.ndarray:
    """Return the int16 strip of each coordinate, which numpy sorts in linear time."""
    return np.floor(coordinates / STRIP_WIDTH).clip(-(2**15), 2**15 - 1).astype(np.int16)


def _draw_points(
    raster: WallRaster, buffer: np.ndarray, xyz: np.ndarray, point_indices: np.ndarray
) -> None:
    """Keep each pixel's frontmost point in `buffer`: its depth in millimetres, over its index."""
    along, depth = raster.wall.project_points(xyz)
    near = np.flatnonzero(np.abs(depth) <= WALL_DEPTH)
    pixels = np.floor(raster.to_pixels(np.column_stack([along[near], xyz[near, 2]])))
    is_inside = ((pixels >= 0) & (pixels < raster.shape[::-1])).all(axis=1)
    near, (columns, rows) = near[is_inside], pixels[is_inside].astype(np.intp).T
    millimetres = ((depth[near] + WALL_DEPTH) * 1000).astype(np.int64)
    np.maximum.at(
        buffer.reshape(-1),
        rows * raster.shape[1] + columns,
        millimetres << 32 | point_indices[near],
    )


def _fill_gaps(buffer: np.ndarray, radius: float) -> np.ndarray:
    """Return the point indices in `buffer`, after closing gaps of up to twice `radius` pixels."""
    millimetres = (buffer >> 32).astype(np.int16)
    is_hidden = ndimage.grey_closing(millimetres, size=3) - millimetres > 1000 * OCCLUSION_DEPTH
    is_empty = (buffer == NO_POINT) | is_hidden
    if is_empty.all():
        return np.full(buffer.shape, NO_POINT)
    nearest = ndimage.distance_transform_edt(is_empty, return_distances=False, return_indices=True)
    return np.where(close_mask(~is_empty, radius), buffer[tuple(nearest)] & 0xFFFFFFFF, NO_POINT)

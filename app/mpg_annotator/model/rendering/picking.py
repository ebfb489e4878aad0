"""Picking and depth tests, computed on the CPU from the points that are drawn.

Nothing is read back from OpenGL, so lighting, scale factors and markers cannot affect a tool.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpg.compiled import compiled
from mpg_annotator.model.pointcloud.point_cloud import PointCloud
from mpg_annotator.model.view.camera import Camera, Pixel

OCCLUSION_SPACINGS = 1.5  # a point hides what lies behind it within this many point spacings
MAX_OCCLUSION_PIXELS = 80.0
MAX_SURFACE_SLOPE = 4.0  # the slope up to which a surface seen obliquely does not occlude itself
MIN_DEPTH_TOLERANCE = 0.03  # metres
PICK_RADIUS_PIXELS = 8.0
VISIBLE_SAMPLE_SIZE = 5000  # points per cloud that represent the visible ones


@dataclass(frozen=True, eq=False)
class Layer:
    """The drawn points of one cloud, with their colours and sizes."""

    cloud: PointCloud
    point_indices: np.ndarray  # source indices
    xyz: np.ndarray
    spacing: np.ndarray  # metres from each point to its drawn neighbours
    appearance: np.ndarray  # (N, 4) uint8: red, green, blue, and the spacing on a log scale
    tier_ends: np.ndarray


@dataclass(frozen=True)
class Hit:
    """One point of one scan."""

    cloud: PointCloud
    point_index: int

    @property
    def position(self) -> np.ndarray:
        return self.cloud.get_positions(self.point_index)


def pick_point(layers: Sequence[Layer], camera: Camera, pixel: Pixel) -> Hit | None:
    """Return the point nearest to `pixel` on the front-most surface, or None if none is near.

    Each point covers a footprint, so a pick does not pass through the gaps of a surface.
    """
    candidates, records = [], [np.empty((0, 4))]
    for layer in layers:
        matrix = camera.compute_projection_matrix(layer.cloud.origin)
        rows = _find_points_near_pixel(
            layer.xyz, layer.spacing, matrix, camera.min_pixel_size, *map(float, pixel)
        )
        candidates += [
            (layer.cloud, point_index)
            for point_index in layer.point_indices[rows[:, 0].astype(np.intp)]
        ]
        records.append(rows[:, 1:])
    if not candidates:
        return None
    distance, footprint_radius, depth, depth_tolerance = np.concatenate(records).T
    is_covering = distance <= np.maximum(footprint_radius, distance.min())
    is_in_front = depth <= (depth + depth_tolerance)[is_covering].min()
    cloud, point_index = candidates[np.where(is_in_front, distance, np.inf).argmin()]
    return Hit(cloud, int(point_index))


class DepthBuffer:
    """The depth, for each pixel of one view, beyond which a point is occluded."""

    def __init__(self, layers: Sequence[Layer], camera: Camera) -> None:
        self.camera = camera
        self.depths = np.full((camera.height, camera.width), np.inf, np.float32)
        for layer in layers:
            matrix = camera.compute_projection_matrix(layer.cloud.origin)
            _rasterise_depths(layer.xyz, layer.spacing, matrix, camera.min_pixel_size, self.depths)
        # A sample of the visible points. Their pixels are stored, as coordinates may be paged out.
        self.visible_indices: dict[PointCloud, np.ndarray] = {}
        self.visible_pixels: dict[PointCloud, np.ndarray] = {}
        for layer in layers:
            step = len(layer.point_indices) // VISIBLE_SAMPLE_SIZE + 1
            xyz, origin = layer.xyz[::step].copy(), layer.cloud.origin
            in_view = compute_depth_mask(self.depths, camera, xyz, origin)
            self.visible_indices[layer.cloud] = layer.point_indices[::step][in_view]
            self.visible_pixels[layer.cloud] = camera.project_points(xyz[in_view] + origin)[:, :2]

    def find_occluded(self, xyz: np.ndarray, origin: np.ndarray) -> np.ndarray:
        """Return the (N,) mask of `xyz`, measured from `origin`, that is on screen but occluded."""
        infinite_depths = np.full_like(self.depths, np.inf)
        on_screen = compute_depth_mask(infinite_depths, self.camera, xyz, origin)
        return on_screen & ~compute_depth_mask(self.depths, self.camera, xyz, origin)


def compute_depth_mask(
    depths: np.ndarray, camera: Camera, xyz: np.ndarray, origin: np.ndarray
) -> np.ndarray:
    """Return the (N,) mask of `xyz` that is on screen and no deeper than `depths` at its pixel.

    `xyz` is measured from `origin`, and `depths` is (height, width).
    """
    return _test_depths(
        xyz, camera.compute_projection_matrix(origin), camera.min_pixel_size, depths
    )


def find_cells_in_rectangle(
    cloud: PointCloud, camera: Camera, rectangle: Sequence[float]
) -> np.ndarray:
    """Return the (C,) mask of cells that may project into (left, top, right, bottom) pixels."""
    column, row, _, pixel_size = camera.compute_projection_matrix(cloud.origin)
    left, top, right, bottom = rectangle
    planes = np.array(
        [
            column - left * pixel_size,
            row - top * pixel_size,
            right * pixel_size - column,
            bottom * pixel_size - row,
        ]
    )
    planes /= np.linalg.norm(planes[:, :3], axis=1, keepdims=True)
    distances = cloud.lod_grid.centres @ planes[:, :3].T + planes[:, 3]
    return (distances >= -cloud.lod_grid.radius).all(axis=1)


@compiled(inline="always")
def _project_point(
    xyz: np.ndarray, i: int, matrix: np.ndarray
) -> tuple[float, float, float, float]:
    """Return the column, row, depth and pixel size of `xyz[i]` under the projection `matrix`."""
    x, y, z = xyz[i, 0], xyz[i, 1], xyz[i, 2]
    pixel_size = matrix[3, 0] * x + matrix[3, 1] * y + matrix[3, 2] * z + matrix[3, 3]
    column = (matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2] * z + matrix[0, 3]) / pixel_size
    row = (matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2] * z + matrix[1, 3]) / pixel_size
    return (
        column,
        row,
        matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2] * z + matrix[2, 3],
        pixel_size,
    )


@compiled(inline="always")
def _compute_footprint(pixel_size: float, spacing: float) -> tuple[float, float]:
    """Return a point's footprint radius in pixels, and its depth tolerance in metres.

    The point occludes only what lies more than that tolerance behind it.
    """
    footprint_radius = min(OCCLUSION_SPACINGS * max(spacing / pixel_size, 1), MAX_OCCLUSION_PIXELS)
    return footprint_radius, max(
        MAX_SURFACE_SLOPE * footprint_radius * pixel_size, MIN_DEPTH_TOLERANCE
    )


@compiled
def _find_points_near_pixel(
    xyz: np.ndarray,
    spacing: np.ndarray,
    matrix: np.ndarray,
    min_pixel_size: float,
    x: float,
    y: float,
) -> np.ndarray:
    """Return (M, 5) index, distance, footprint radius, depth and tolerance near pixel (x, y)."""
    records = [(0.0, 0.0, 0.0, 0.0, 0.0)]  # numba makes no array of an empty list
    for i in range(len(xyz)):
        column, row, depth, pixel_size = _project_point(xyz, i, matrix)
        if (
            pixel_size >= min_pixel_size
            and abs(column - x) <= MAX_OCCLUSION_PIXELS
            and abs(row - y) <= MAX_OCCLUSION_PIXELS
        ):
            distance = np.hypot(column - x, row - y)
            footprint_radius, depth_tolerance = _compute_footprint(pixel_size, spacing[i])
            if distance <= max(footprint_radius, PICK_RADIUS_PIXELS):
                records.append((float(i), distance, footprint_radius, depth, depth_tolerance))
    return np.array(records)[1:]


@compiled
def _rasterise_depths(
    xyz: np.ndarray,
    spacing: np.ndarray,
    matrix: np.ndarray,
    min_pixel_size: float,
    depths: np.ndarray,
) -> None:
    """Lower `depths` in place, over each point's footprint, to its depth plus its tolerance."""
    height, width = depths.shape
    for i in range(len(xyz)):
        column, row, depth, pixel_size = _project_point(xyz, i, matrix)
        footprint_radius, depth_tolerance = _compute_footprint(pixel_size, spacing[i])
        if (
            pixel_size >= min_pixel_size
            and -footprint_radius < column < width + footprint_radius
            and -footprint_radius < row < height + footprint_radius
        ):
            limit = np.float32(depth + depth_tolerance)
            for y in range(
                max(int(row - footprint_radius), 0), min(int(row + footprint_radius) + 1, height)
            ):
                depth_row = depths[
                    y, max(int(column - footprint_radius), 0) : int(column + footprint_radius) + 1
                ]
                for x in range(len(depth_row)):
                    depth_row[x] = min(depth_row[x], limit)


@compiled
def _test_depths(
    xyz: np.ndarray, matrix: np.ndarray, min_pixel_size: float, depths: np.ndarray
) -> np.ndarray:
    """Return the (N,) mask of points that are on screen and pass the depth test."""
    height, width = depths.shape
    passes_test = np.zeros(len(xyz), np.bool_)
    for i in range(len(xyz)):
        column, row, depth, pixel_size = _project_point(xyz, i, matrix)
        if pixel_size >= min_pixel_size and 0 <= column < width and 0 <= row < height:
            passes_test[i] = depth <= depths[int(row), int(column)]
    return passes_test

"""Rendering images of a labelled scan on the CPU, without a display."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy.ndimage import maximum_filter, uniform_filter
from scipy.spatial import cKDTree

from mpg.project import ScanEntry, Snapshot
from mpg.scans.plane_detection import find_ceiling, find_main_wall
from mpg.workflows.delivery.elevation import build_palette

MAX_RENDERED_POINTS = 1_500_000
SAMPLE_POINT_COUNT = 30_000  # enough to measure headings and spacing on
MAX_IMAGE_SIZE = (1400, 900)  # width and height in pixels
MAX_POINT_RADIUS = 5  # pixels
CEILING_CLEARANCE = 0.8  # metres: a plan is cut below the beams and lamps


@dataclass(frozen=True)
class ScanImage:
    """Holds one orthographic view of a scan as PNG data."""

    title: str
    width_metres: float
    aspect_ratio: float  # width / height
    png: bytes


def render_scan_images(snapshot: Snapshot, entry: ScanEntry) -> list[ScanImage]:
    """Render a scan's elevation and plan, coloured by class.

    A shallow scan such as a facade gets no plan. An interior gets a section, and a plan that is
    clipped below the ceiling.
    """
    scan, point_count = snapshot.paths.open_scan(entry), min(entry.point_count, MAX_RENDERED_POINTS)
    # A fixed stride would alias with the scan lines.
    jitter = np.random.default_rng(0).random(point_count)
    stride = entry.point_count / point_count
    point_indices = ((np.arange(point_count) + jitter) * stride).astype(np.int64)
    point_indices = point_indices.clip(0, entry.point_count - 1)
    if not len(point_indices := point_indices[scan.usable[point_indices]]):
        return []
    rgb = build_palette(snapshot.scheme)[snapshot.create_labeller(entry)(point_indices).class_id]
    xyz = scan.xyz[point_indices].astype(float)
    sample = xyz[np.random.default_rng(0).permutation(len(xyz))[:SAMPLE_POINT_COUNT]]
    radius = _estimate_point_radius(sample, sample_fraction=len(sample) / len(xyz))
    xyz = xyz @ find_main_wall(sample).axes.T
    horizontal, depth, height = xyz.T
    front_view = np.column_stack([horizontal, height, -depth])
    if np.ptp(depth) < np.ptp(height) / 2:
        return [_render_image("Elevation", front_view, rgb, radius)]
    if (ceiling := find_ceiling(sample)) is None:
        return [
            _render_image("Elevation", front_view, rgb, radius),
            _render_image("Plan", xyz, rgb, radius),
        ]
    is_behind, is_below = depth >= np.median(depth), height <= ceiling - CEILING_CLEARANCE
    return [
        _render_image("Section", front_view[is_behind], rgb[is_behind], radius),
        _render_image("Plan under the ceiling", xyz[is_below], rgb[is_below], radius),
    ]


def _estimate_point_radius(sample: np.ndarray, sample_fraction: float) -> float:
    """Return a splat radius in metres that closes most gaps between the points of a surface.

    `sample` is (N, 3), and holds `sample_fraction` of the points to be rendered.
    """
    distances, _ = cKDTree(sample).query(sample[:2000], [min(5, len(sample))])
    return float(np.quantile(distances, 0.8) * np.sqrt(sample_fraction))


def _render_image(title: str, view: np.ndarray, rgb: np.ndarray, radius: float) -> ScanImage:
    """Render points with (N, 3) colours `rgb` as discs of `radius` metres.

    `view` is (N, 3), with the axes right, up and towards the camera.
    """
    positions = view[:, :2] * (1, -1)
    low, high = np.percentile(positions, [0.05, 99.95], axis=0)
    is_inside = np.all((low <= positions) & (positions <= high), axis=1) | (len(positions) < 2000)
    positions = positions[is_inside] - positions[is_inside].min(axis=0)
    proximity, rgb = view[is_inside, 2], rgb[is_inside]
    extent = positions.max(axis=0) + 1e-3
    pixel_size = max(*(extent / MAX_IMAGE_SIZE), radius / MAX_POINT_RADIUS)
    order = np.argsort(proximity)
    point_numbers = _rasterise_points(positions[order] / pixel_size, radius / pixel_size)
    depth = np.append(-np.inf, proximity[order])[point_numbers]
    image = np.vstack([np.zeros(4), np.insert(rgb[order], 3, 255, axis=1)])[point_numbers]
    image[..., :3] *= _compute_edge_shading(depth, max(pixel_size, radius))[..., None]
    file = io.BytesIO()
    Image.fromarray(image.astype(np.uint8)).quantize(255).save(file, "PNG")
    height, width = point_numbers.shape
    return ScanImage(title, float(extent[0]), width / height, file.getvalue())


def _rasterise_points(positions: np.ndarray, radius: float) -> np.ndarray:
    """Return an (H, W) image of the last point that covers each pixel, from 1, or 0 for none.

    The (N, 2) `positions` and `radius` are in pixels.
    """
    columns, rows = positions.astype(np.intp).T
    point_numbers = np.zeros((rows.max() + 1, columns.max() + 1), np.int32)
    np.maximum.at(point_numbers, (rows, columns), np.arange(1, len(positions) + 1, dtype=np.int32))
    offsets = np.arange(-MAX_POINT_RADIUS, MAX_POINT_RADIUS + 1)
    disc = np.hypot(*np.ix_(offsets, offsets)) <= max(radius, 1)
    return maximum_filter(point_numbers, footprint=disc)


def _compute_edge_shading(depth: np.ndarray, point_size: float) -> np.ndarray:
    """Return (H, W) brightness factors that darken pixels behind a depth discontinuity.

    This makes window reveals and mouldings visible. `depth` and `point_size` are in metres.
    """
    is_drawn = np.isfinite(depth)
    depth_steps = maximum_filter(depth, 3)[is_drawn] - depth[is_drawn]
    edge_strength = np.zeros(depth.shape)
    edge_strength[is_drawn] = np.minimum(depth_steps / (4 * point_size), 1)
    return 1 - 0.45 * uniform_filter(edge_strength, 2)

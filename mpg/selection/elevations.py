"""Orthographic images of walls, and the matching of a part of one against another."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import fft, ndimage

from mpg.geometry.walls import Wall
from mpg.imaging.cameras import TOKEN_PIXELS, Camera
from mpg.imaging.rendering import render_points
from mpg.selection.regions import compute_wall_axes

DEPTH_SCALE = 0.3  # metres: larger departures from the wall count less
FEATURE_STEP = 2  # cells; image features are coarser than that
FEATURE_COMPONENTS, FEATURE_WEIGHT = 12, 2.0
MIN_OVERLAP = 0.5  # the fraction of a template that must lie on scanned surface
MIN_VARIANCE = 1e-6

Window = tuple[slice, ...]  # rows and columns of an elevation
GetFeatures = Callable[[np.ndarray], np.ndarray]  # from rows of `WallPoints` to (N, C) features


@dataclass(frozen=True, eq=False)
class WallPoints:
    """A scan's points around some walls, or an even sample of them."""

    xyz: np.ndarray  # (N, 3) metres
    colours: np.ndarray  # (N, 3) from 0 to 1
    spacing: float  # metres between neighbouring points
    get_features: GetFeatures | None = None  # image features, if the scan has them

    @cached_property
    def feature_basis(self) -> np.ndarray:
        """The (C, FEATURE_COMPONENTS) principal axes of the image features."""
        assert self.get_features is not None
        sample = self.get_features(np.arange(0, len(self.xyz), 1 + len(self.xyz) // 5000))
        return np.linalg.eigh(np.cov(sample.T))[1][:, -FEATURE_COMPONENTS:].astype(np.float32)


@dataclass(frozen=True, eq=False)
class Elevation:
    """An orthographic image of a wall, in H by W square cells."""

    axes: np.ndarray  # (3, 3) from `compute_wall_axes`
    corner: np.ndarray  # (3,) the top left corner on the wall's plane, in metres along `axes`
    is_scanned: np.ndarray  # (H, W) bool
    depths: np.ndarray  # (H, W) metres behind the plane
    images: list[np.ndarray]  # (H, W, C) each: relief, colour, and any image features


def render_elevation(
    wall: Wall, points: WallPoints, rows: np.ndarray, cell_size: float
) -> Elevation:
    """Draw the `rows` of `points` as seen from in front of `wall`, in `cell_size` metre cells."""
    axes, xyz = compute_wall_axes(np.array(wall.normal)), points.xyz.take(rows, axis=0)
    local = axes.astype(np.float32) @ xyz.T
    centre = (local.min(axis=1) + local.max(axis=1)) / 2
    centre[2] = axes[2, :2] @ wall.centre
    row_count, column_count = np.ptp(local[:2], axis=1) // (cell_size * TOKEN_PIXELS) + 1
    token_shape = int(row_count), int(column_count)
    camera = Camera(centre @ axes, axes[2], token_shape, 1 / cell_size, -np.inf, np.inf)
    channels = np.column_stack([local[2] - centre[2], points.colours.take(rows, axis=0)])
    rendering = render_points(camera, xyz, channels.astype(np.float32), points.spacing)
    depths = rendering.colours[..., 0]
    images = [np.arcsinh(depths / DEPTH_SCALE)[..., None], rendering.colours[..., 1:]]
    if points.get_features:
        row_image = rows[_find_front_points(camera, xyz)[::FEATURE_STEP, ::FEATURE_STEP]]
        features = points.get_features(row_image.ravel()).astype(np.float32) @ points.feature_basis
        features = features.reshape(*row_image.shape, -1)
        images.append(features.repeat(FEATURE_STEP, axis=0).repeat(FEATURE_STEP, axis=1))
    corner = centre - np.append(camera.pixel_shape, 0) * cell_size / 2
    return Elevation(axes, corner, np.isfinite(rendering.depths), depths, images)


def _find_front_points(camera: Camera, xyz: np.ndarray) -> np.ndarray:
    """Return the (H, W) index of the front-most point in each pixel, or in the nearest with one."""
    indices, pixels, depths = camera.project_points(xyz)
    order, index_image = np.argsort(-depths), np.full(camera.pixel_shape, -1)
    index_image[tuple(pixels[order].astype(np.intp).T)] = indices[order]
    nearest = ndimage.distance_transform_edt(
        index_image < 0, return_distances=False, return_indices=True
    )
    return index_image[tuple(nearest)]


def match_template(elevation: Elevation, source: Elevation, window: Window) -> np.ndarray:
    """Return the (H, W) similarity to `source[window]` of the window that starts at each cell.

    It is the mean over the images of their normalised cross-correlation, on the cells that are
    scanned in both windows. A difference in contrast lowers it, so that a blank wall scores 0.
    """
    mask, template_mask = elevation.is_scanned[..., None], source.is_scanned[window][..., None]
    height, width = elevation.depths.shape
    shape = [fft.next_fast_len(a + b, True) for a, b in zip(mask.shape, template_mask.shape[:2])]

    def correlate_cells(image: np.ndarray, template: np.ndarray) -> np.ndarray:
        """Return the (H, W, C) sums of the products of the scanned cells, at each offset."""
        image = fft.rfft2((image * mask).astype(np.float32), shape, axes=(0, 1))
        template = fft.rfft2((template * template_mask).astype(np.float32), shape, axes=(0, 1))
        return fft.irfft2(image * template.conj(), shape, axes=(0, 1))[:height, :width]

    counts = correlate_cells(mask, template_mask).clip(1)
    total, weight_sum = np.zeros((height, width)), 0.0
    for image, source_image, weight in zip(elevation.images, source.images, (1, 1, FEATURE_WEIGHT)):
        values = source_image[window][template_mask[..., 0]]
        if values.var(axis=0).sum() < MIN_VARIANCE:  # The scan lacks this channel here.
            continue
        image, template = image - values.mean(axis=0), source_image[window] - values.mean(axis=0)
        sums, template_sums = correlate_cells(image, template_mask), correlate_cells(mask, template)
        squares = correlate_cells(np.square(image).sum(axis=2, keepdims=True), template_mask)
        template_squares = correlate_cells(mask, np.square(template).sum(axis=2, keepdims=True))
        covariance = (correlate_cells(image, template) - sums * template_sums / counts).sum(axis=2)
        variance, template_variance = (
            (second[..., 0] - (np.square(first) / counts).sum(axis=2)).clip(MIN_VARIANCE)
            for first, second in ((sums, squares), (template_sums, template_squares))
        )
        product = np.sqrt(variance * template_variance)
        contrast_agreement = 2 * product / (variance + template_variance)
        total += weight * covariance / product * np.sqrt(contrast_agreement)
        weight_sum += weight
    return total / max(weight_sum, 1) * (counts[..., 0] > MIN_OVERLAP * template_mask.sum())


def compare_depths(
    elevation: Elevation, cell: np.ndarray, source: Elevation, window: Window
) -> float:
    """Return by how many metres the window that starts at `cell` lies deeper than `window`."""
    target = tuple(map(slice, cell, cell + source.depths[window].shape))
    overlap = tuple(map(slice, elevation.depths[target].shape))
    is_shared = elevation.is_scanned[target] & source.is_scanned[window][overlap]
    return float(np.median((elevation.depths[target] - source.depths[window][overlap])[is_shared]))

"""The rendering of a view in which objects are selected: colour, tinted by depth."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from mpg.geometry.walls import RELIEF, Wall
from mpg.imaging.cameras import Camera
from mpg.imaging.point_colours import GAMMA
from mpg.imaging.rendering import render_points
from mpg.scans import Scan
from mpg.selection.regions import find_facing_axes

MAX_VIEW_TOKENS = 36  # along the longer side; the image then has the segmenter's resolution
MAX_SPACING_PIXELS = 1.5  # sparser points are drawn into a smaller image, so that they leave no gap
GREY_RANGE = (0.3, 0.7)  # of intensity; more contrast makes SAM split windows into panes
RELIEF_GRID_CELLS = 64  # along the longer side
RELIEF_WINDOW = 6.0  # metres: the median depth within it is that of the surrounding surface
RELIEF_SCALE = 0.12  # metres in front of that surface, or behind it, for most of the full tint
COARSE_SCALE, COARSE_WEIGHT = 1.5, 0.5  # a second term, which separates objects in the street
MIN_WALL_INCIDENCE = 0.5  # the cosine below which depth is measured along the view instead
RECESS_TINT = np.array([-0.25, -0.1, 0.25], np.float32)


@dataclass(frozen=True, eq=False)
class ViewImage:
    """The surfaces that the H by W pixels of `camera` show, and their image at twice that size."""

    camera: Camera
    colours: np.ndarray  # (2 H, 2 W, 3) float32 from 0 to 1
    positions: np.ndarray  # (H, W, 3) float32 metres; NaN where nothing was drawn
    depths: np.ndarray  # (H, W) float32 metres along the camera's axis; NaN likewise
    recess: np.ndarray  # (H, W) about -1 well in front of the surroundings, and 1 well behind
    spacing: float  # metres between neighbouring points

    def get_positions(self, mask: np.ndarray) -> np.ndarray:
        """Return the (N, 3) positions of the pixels in the (H, W) `mask`."""
        return self.positions.reshape(-1, 3).take(np.flatnonzero(mask), axis=0)


def compute_scan_colours(scan: Scan, point_indices: np.ndarray) -> np.ndarray:
    """Return the points' (N, 3) colours from 0 to 1: their RGB, else their intensity, else grey."""
    if scan.rgb is not None:
        return (scan.rgb.take(point_indices, axis=0) / np.float32(255)) ** np.float32(GAMMA)
    greys = np.full(len(point_indices), 0.5)
    if scan.intensity is not None:
        greys = np.interp(scan.intensity.take(point_indices), scan.intensity_range, GREY_RANGE)
    return greys.astype(np.float32)[:, None].repeat(3, axis=1)


def render_view(
    camera: Camera,
    xyz: np.ndarray,
    colours: np.ndarray,
    spacings: np.ndarray | float,
    walls: list[Wall],
) -> ViewImage:
    """Draw (N, 3) points that lie `spacings` metres apart, in (N, 3) `colours` from 0 to 1.

    The result's camera has the field of view of `camera`, at a resolution that suits the points.
    """
    step = 1 + len(xyz) // 10_000
    indices, _, depths = camera.project_points(xyz[::step])
    spacing, factor = float(np.median(spacings)), MAX_VIEW_TOKENS / max(camera.token_shape)
    distance = np.median(depths) if len(indices) else np.float32(1)
    if len(indices):
        visible_spacings = np.broadcast_to(spacings, len(xyz))[::step][indices]
        spacing = float(np.median(visible_spacings))
        spacing_pixels = np.median(visible_spacings * camera.get_scales(depths))
        factor = float(np.clip(MAX_SPACING_PIXELS / spacing_pixels, factor / 8, factor))
    camera = _scale_camera(camera, factor)
    fine_camera = _scale_camera(camera, 2)
    # The last channel stays 1 wherever the renderer draws a point or fills a gap.
    channels = np.column_stack([colours, xyz, np.ones(len(xyz))]).astype(np.float32)
    image = render_points(fine_camera, xyz, channels, spacings).colours
    is_drawn = image[..., -1] > 0.9
    positions = np.full((*is_drawn.shape, 3), np.nan, np.float32)
    if is_drawn.any():
        positions[is_drawn] = image[is_drawn, 3:6]
    depths = (positions - camera.position.astype(np.float32)) @ camera.axes[2]
    inward = camera.forward
    if len(indices):
        normal = find_facing_axes(walls, xyz[::step][indices], camera.forward)[2]
        inward = normal if normal @ camera.forward > MIN_WALL_INCIDENCE else inward
    pixels_per_metre = float(fine_camera.get_scales(np.array(distance)))
    recess = _compute_recess(positions @ inward.astype(np.float32), pixels_per_metre)
    tinted = (image[..., :3] + recess[..., None] * RECESS_TINT).clip(0, 1) * is_drawn[..., None]
    positions, depths, recess = (array[::2, ::2].copy() for array in (positions, depths, recess))
    return ViewImage(camera, tinted, positions, depths, recess, spacing)


def _scale_camera(camera: Camera, factor: float) -> Camera:
    """Return a camera with `factor` times the resolution, and at least the same field of view."""
    rows, columns = (math.ceil(count * factor - 1e-6) for count in camera.token_shape)
    return replace(camera, token_shape=(rows, columns), scale=camera.scale * factor)


def _compute_recess(depths: np.ndarray, pixels_per_metre: float) -> np.ndarray:
    """Return how far each of (H, W) `depths` lies behind its surroundings, saturating near 1."""
    step = max(max(depths.shape) // RELIEF_GRID_CELLS, 1)
    coarse = depths[step // 2 :: step, step // 2 :: step]
    if np.isnan(coarse).all():
        return np.zeros_like(depths)
    window = int(np.clip(RELIEF_WINDOW * pixels_per_metre / step, 5, RELIEF_GRID_CELLS / 2))

    def filter_depths(is_used: np.ndarray, percentile: float) -> np.ndarray:
        """Return the `percentile` of the used `coarse` depths in the window around each cell."""
        nearest = ndimage.distance_transform_edt(
            ~is_used, return_distances=False, return_indices=True
        )
        return ndimage.percentile_filter(coarse[tuple(nearest)], percentile, window, mode="nearest")

    # Cars and trees would bias the wall's depth, so what is far in front of the back is left out.
    is_drawn = ~np.isnan(coarse)
    is_on_wall = coarse > filter_depths(is_drawn, 75) - RELIEF
    behind_wall, behind_all = (
        depths
        - ndimage.zoom(filter_depths(is_used, 50), np.divide(depths.shape, coarse.shape), order=1)
        for is_used in (is_on_wall, is_drawn)
    )
    recess = np.tanh(behind_wall / RELIEF_SCALE) + COARSE_WEIGHT * np.tanh(
        behind_all / COARSE_SCALE
    )
    return np.nan_to_num(recess)

"""Software rendering of points into an image, with occlusion and hole filling."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from mpg.compiled import compiled
from mpg.imaging.cameras import TOKEN_PIXELS, Camera

MAX_SPLAT_RADIUS = 8.0  # pixels
FILL_RADIUS = 10  # pixels: an empty pixel this close to a drawn one takes its colour
BACKGROUND = 0.5
OCCLUSION_TOLERANCE = 4  # point spacings behind the nearest surface


@dataclass(frozen=True, eq=False)
class Rendering:
    """An image of H by W pixels."""

    colours: np.ndarray  # (H, W, 3) float32 from 0 to 1
    depths: np.ndarray  # (H, W) float32 metres; infinite where nothing was drawn


def render_points(
    camera: Camera, xyz: np.ndarray, colours: np.ndarray | None, spacing: float | np.ndarray
) -> Rendering:
    """Draw (N, 3) points that lie `spacing` metres apart, in (N, 3) `colours` from 0 to 1.

    `spacing` may have a value for each point. Without `colours`, the surface is shaded by its slope
    and its depth.
    """
    indices, pixels, depths = camera.project_points(xyz)
    spacings = np.broadcast_to(np.asarray(spacing, np.float32), len(xyz))[indices]
    radii = (camera.get_scales(depths) * spacings).clip(1, MAX_SPLAT_RADIUS)
    values = depths[:, None] if colours is None else colours.take(indices, axis=0)
    depth_buffer = np.full(camera.pixel_shape, np.inf, np.float32)
    _splat_depths(pixels, depths, radii, depth_buffer)
    sums = np.zeros((*camera.pixel_shape, values.shape[1] + 1), np.float32)
    _splat_values(pixels, depths, radii, values, depth_buffer, OCCLUSION_TOLERANCE * spacings, sums)
    is_empty = sums[..., -1] == 0
    if is_empty.all():
        return Rendering(np.full((*is_empty.shape, 3), BACKGROUND, np.float32), depth_buffer)
    distances, (rows, columns) = ndimage.distance_transform_edt(is_empty, return_indices=True)
    filled = sums[rows, columns]
    image = filled[..., :-1] / filled[..., -1:]
    if colours is None:
        image = _shade_depths(image[..., 0] * camera.get_scales(image[..., 0]).mean())
    image[distances > FILL_RADIUS] = BACKGROUND
    return Rendering(image, depth_buffer)


def _shade_depths(depths: np.ndarray) -> np.ndarray:
    """Light (H, W) `depths` in pixels from the upper left, and darken what is recessed."""
    downward, rightward = np.gradient(ndimage.gaussian_filter(depths, 1))
    light = (1 - 0.6 * downward - 0.4 * rightward) / np.sqrt(1 + downward**2 + rightward**2)
    recess = np.tanh((depths - ndimage.uniform_filter(depths, 6 * TOKEN_PIXELS)) / 8)
    grey = (0.3 + 0.35 * light - 0.25 * recess).clip(0, 1)
    return np.repeat(grey[..., None], 3, axis=2)


@compiled(fastmath={"nsz", "arcp", "contract", "reassoc"})
def _splat_depths(
    pixels: np.ndarray, depths: np.ndarray, radii: np.ndarray, depth_buffer: np.ndarray
) -> None:
    """Keep the least depth in each pixel, of squares that just close the gaps between points."""
    height, width = depth_buffer.shape
    for point in range(len(depths)):
        row, column, half = pixels[point, 0], pixels[point, 1], 0.8 * radii[point]
        for y in range(max(int(row - half + 0.5), 0), min(int(row + half + 0.5), height)):
            for x in range(max(int(column - half + 0.5), 0), min(int(column + half + 0.5), width)):
                depth_buffer[y, x] = min(depth_buffer[y, x], depths[point])


@compiled(fastmath={"nsz", "arcp", "contract", "reassoc"})
def _splat_values(
    pixels: np.ndarray,
    depths: np.ndarray,
    radii: np.ndarray,
    values: np.ndarray,
    depth_buffer: np.ndarray,
    tolerances: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add each point's weighted `values`, then its weight, to the pixels where it is in front."""
    height, width = depth_buffer.shape
    for point in range(len(depths)):
        row, column, radius = pixels[point, 0], pixels[point, 1], radii[point]
        for y in range(max(int(row - radius), 0), min(int(row + radius) + 1, height)):
            for x in range(max(int(column - radius), 0), min(int(column + radius) + 1, width)):
                closeness = 1 - ((y + 0.5 - row) ** 2 + (x + 0.5 - column) ** 2) / radius**2
                if closeness > 0 and depths[point] <= depth_buffer[y, x] + tolerances[point]:
                    weight = closeness**4 + 1e-6
                    for channel in range(values.shape[1]):
                        sums[y, x, channel] += weight * values[point, channel]
                    sums[y, x, -1] += weight

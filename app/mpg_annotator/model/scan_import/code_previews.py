"""Thumbnails that show where a scan's points of each class code are."""

from collections.abc import Mapping

import numpy as np

PREVIEW_HEIGHT, PREVIEW_WIDTH = 44, 132  # pixels
PREVIEW_POINTS_PER_CODE = 20_000
EMPTY_PIXEL, OTHER_PIXEL, CODE_PIXEL = range(3)
MIN_ELEVATION_RATIO = 0.35  # of a scan's height to its depth; a flatter one is shown from above


def render_code_previews(samples: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
    """Return a (height, width) uint8 image of pixel kinds for each code's (N, 3) points, z up."""
    samples = {code: xyz[np.isfinite(xyz).all(axis=1)] for code, xyz in samples.items()}
    all_xyz = np.concatenate([np.empty((0, 3)), *samples.values()])
    if len(all_xyz) < 2:
        return {}
    centre = np.median(all_xyz, axis=0)
    axes = np.eye(3)
    axes[:2, :2] = np.linalg.eigh(np.cov(all_xyz[:, :2].T))[1].T  # depth, then length
    low, high = np.percentile((all_xyz - centre) @ axes.T, [0.2, 99.8], axis=0)
    extent = np.maximum(high - low, 1e-9)
    shown = [2 if extent[2] > MIN_ELEVATION_RATIO * extent[0] else 0, 1]
    shape = np.array([PREVIEW_HEIGHT, PREVIEW_WIDTH])
    scale = ((shape - 1) / extent[shown]).min()

    def draw_points(image: np.ndarray, xyz: np.ndarray, value: int) -> np.ndarray:
        """Return a copy of `image` with `value` at the pixels of `xyz`."""
        offsets = (xyz - centre) @ axes[shown].T - (low + high)[shown] / 2
        rows, columns = (offsets * (-scale, scale) + shape / 2).clip(0, shape - 1).astype(int).T
        image = image.copy()
        image[rows, columns] = value
        return image

    background = draw_points(np.full(shape, EMPTY_PIXEL, np.uint8), all_xyz, OTHER_PIXEL)
    return {code: draw_points(background, xyz, CODE_PIXEL) for code, xyz in samples.items()}

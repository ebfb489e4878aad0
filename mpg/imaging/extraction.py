"""Computing a block's image features: render each view of it, encode, and sample at its patches."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.spatial import cKDTree

from mpg.geometry.surface_sample import SurfaceSample
from mpg.geometry.working_set import WorkingSet
from mpg.imaging.cameras import TOKEN_PIXELS, Camera
from mpg.imaging.feature_store import CHANNEL_COUNT
from mpg.imaging.point_colours import ColouredPoints, DrawnPoints
from mpg.imaging.point_matching import save_matched_index
from mpg.imaging.rendering import Rendering, render_points
from mpg.imaging.scan_views import ScanViews, find_overlaps
from mpg.imaging.view_planning import TILE_OVERLAP
from mpg.threads import map_in_threads

CACHED_BLOCKS, CACHED_VIEWS = 6, 64  # adjacent blocks share views, and adjacent views blocks
RENDER_BATCH_VIEWS = 12  # of about 4 MB each
MIN_WEIGHT = 0.005  # a patch with less takes the features of the nearest patch that was seen
GRAZING_WEIGHT = 0.3  # of a view along a surface, against one more for a view straight at it
SMOOTHING_STEPS = 3  # on the patch graph, which moves the tokens' blurred borders to real edges

Encode = Callable[[Sequence[np.ndarray]], Iterator[np.ndarray]]
LoadBlock = Callable[[int], DrawnPoints]


class EncodedView(NamedTuple):
    """What is kept of a view after encoding."""

    tokens: np.ndarray  # (T, CHANNEL_COUNT) float16, row by row
    depths: np.ndarray  # (H, W) float32


class FeatureExtractor:
    """Computes the blocks of one scan in any order, with the same result."""

    def __init__(self, working_set: WorkingSet, encode: Encode, directory: Path) -> None:
        """Plan the scan's views, and cache its matched index.

        `directory` must be empty, and is used for temporary files.
        """
        self._working_set, self._views = working_set, ScanViews.from_working_set(working_set)
        points = ColouredPoints(working_set, self._views.pixel_size, self._views.spacing, directory)
        save_matched_index(working_set, directory)
        load_block = lru_cache(CACHED_BLOCKS)(points.load_block)
        self._render_view = partial(_render_view, self._views, load_block, threading.Lock())
        self._encode = encode
        self._encoded_views: dict[int, EncodedView] = {}  # the least recently used comes first

    def extract_block(self, block_index: int, report: Callable[[float], None]) -> np.ndarray:
        """Return the (P, CHANNEL_COUNT) features of a block's patches: zeros if no view sees it.

        `report` is called before each view with the fraction that is done.
        """
        files, views = self._working_set.blocks[block_index], self._views
        patches = files.patches
        sample = SurfaceSample.from_block(
            files.block, patches, self._working_set.lattice.voxel_size
        )
        sums = np.zeros((len(sample), CHANNEL_COUNT), np.float32)
        weights = np.zeros(len(sample), np.float32)
        camera_indices = [
            camera_index
            for camera_index in find_overlaps(views.camera_bounds, views.block_bounds[block_index])
            if len(views.cameras[camera_index].project_points(sample.centres)[0])
        ]
        for camera, view in self._iter_views(camera_indices, report):
            rows, pixels, depths = camera.project_points(sample.centres)
            weight = _weigh_samples(camera, view, sample[rows], pixels, depths, views.pixel_size)
            interpolation = _build_interpolation(pixels, camera.token_shape, weight)
            sums[rows] += interpolation @ view.tokens.astype(np.float32)
            weights[rows] += weight

        seen = np.flatnonzero(weights >= MIN_WEIGHT)
        if not len(seen):
            return np.zeros_like(sums)
        nearest = seen[cKDTree(sample.centres[seen]).query(sample.centres)[1]]
        features = sums[nearest] / weights[nearest, None]
        for _ in range(SMOOTHING_STEPS):
            features = patches.averaging_matrix @ features
        return features

    def _iter_views(
        self, camera_indices: list[int], report: Callable[[float], None]
    ) -> Iterator[tuple[Camera, EncodedView]]:
        """Yield each camera with its encoded view.

        Views are rendered in batches: the first while the encoder loads. A GPU encodes a batch at
        once, and a CPU each view on demand.
        """
        cache = self._encoded_views
        renderings: dict[int, Rendering] = {}
        for position, camera_index in enumerate(camera_indices):
            report(position / len(camera_indices))
            if (view := cache.pop(camera_index, None)) is None:
                if camera_index not in renderings:
                    batch = camera_indices[position : position + RENDER_BATCH_VIEWS]
                    batch = [index for index in batch if index not in cache]
                    renderings = dict(zip(batch, map_in_threads(self._render_view, batch)))
                    token_grids = self._encode([image.colours for image in renderings.values()])
                tokens = next(token_grids).reshape(-1, CHANNEL_COUNT)
                view = EncodedView(tokens.astype(np.float16), renderings.pop(camera_index).depths)
            cache[camera_index] = view
            if len(cache) > CACHED_VIEWS:
                del cache[next(iter(cache))]
            yield self._views.cameras[camera_index], view


def _render_view(
    views: ScanViews, load_block: LoadBlock, load_lock: threading.Lock, camera_index: int
) -> Rendering:
    """Render a camera's image from the blocks that it sees."""
    camera = views.cameras[camera_index]
    visible_xyz, visible_colours, visible_spacings = [], [], []
    for block_index in find_overlaps(views.block_bounds, camera.bounds):
        with load_lock:  # or each thread would load the same block
            points = load_block(block_index)
        rows = camera.project_points(points.xyz)[0]
        visible_xyz.append(points.xyz.take(rows, axis=0))
        visible_spacings.append(points.spacings.take(rows))
        if points.colours is not None:
            visible_colours.append(points.colours.take(rows, axis=0))
    colours = np.concatenate(visible_colours) if visible_colours else None
    xyz, spacings = np.concatenate(visible_xyz), np.concatenate(visible_spacings)
    return render_points(camera, xyz, colours, spacings)


def _weigh_samples(
    camera: Camera,
    view: EncodedView,
    sample: SurfaceSample,
    pixels: np.ndarray,
    depths: np.ndarray,
    pixel_size: float,
) -> np.ndarray:
    """Return how much one view counts for each of the M patches that project into it.

    The weight fades towards the image's border, which cross-fades overlapping tiles, and falls
    with occlusion, a grazing angle and a coarse resolution.
    """
    border_tokens = np.minimum(pixels, camera.pixel_shape - pixels) / TOKEN_PIXELS
    fade = (border_tokens / TILE_OVERLAP).clip(0.02, 1).prod(axis=1)
    hidden_depth = (depths - view.depths[tuple(pixels.astype(int).T)]).clip(0)
    visibility = 1 / (1 + (hidden_depth / (pixel_size * TOKEN_PIXELS)) ** 4)
    resolution = np.minimum(camera.get_scales(depths) * pixel_size, 1)
    incidence = GRAZING_WEIGHT + camera.get_incidence(sample)
    return (fade * visibility * resolution * incidence).astype(np.float32)


def _build_interpolation(
    pixels: np.ndarray, token_shape: tuple[int, int], weights: np.ndarray
) -> csr_array:
    """Return the (M, T) matrix that samples tokens bilinearly at `pixels`, times `weights`."""
    positions = (pixels / TOKEN_PIXELS - 0.5).clip(0, np.subtract(token_shape, 1.001))
    corners = positions.astype(int)[:, None] + [[0, 0], [0, 1], [1, 0], [1, 1]]  # (M, 4, 2)
    values = (1 - np.abs(positions[:, None] - corners)).prod(axis=2) * weights[:, None]
    columns, row_starts = corners @ (token_shape[1], 1), np.arange(len(pixels) + 1) * 4
    shape = (len(pixels), token_shape[0] * token_shape[1])
    return csr_array((values.ravel().astype(np.float32), columns.ravel(), row_starts), shape)

"""Computing the image features of a project's scans, the most urgent blocks first."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock

from mpg.atomic import create_scratch_directory
from mpg.errors import WeightsError
from mpg.geometry.working_set import WorkingSet
from mpg.imaging.extraction import Encode, FeatureExtractor
from mpg.imaging.feature_store import (
    load_image_features,
    remove_unused_features,
    save_image_features,
)
from mpg.imaging.lazy_encoder import LazyEncoder
from mpg.imaging.weights import fetch_weights
from mpg.memory import release_freed_memory
from mpg.progress import Listener, Notice, Progress
from mpg.project import Snapshot
from mpg.workflows.events import ImageFeaturesReady
from mpg.workflows.learning.preparation import PreparedScans
from mpg.workflows.requests import TrainingOptions, VisiblePoints
from mpg.workflows.settings import are_image_features_enabled

TASK = "Computing image features"
LOCK_FILE_NAME = "images.lock"

BlockKey = tuple[int, int]  # a scan id, and the index of one of its blocks


def compute_image_features(
    scans: PreparedScans,
    snapshot: Snapshot,
    options: TrainingOptions,
    listener: Listener,
    get_visible_points: Callable[[], VisiblePoints | None] = lambda: None,
) -> None:
    """Cache the image features of every block that lacks them, unless `options` turn them off.

    Labelled blocks go first, then visible ones; the order does not affect the features. `scans`
    then includes them in its feature rows. Without weights, see `find_usable_weights`.
    """
    if not are_image_features_enabled(snapshot, options):
        return
    voxel_counts = dict(_find_missing_blocks(scans))
    if voxel_counts:
        if (weights_directory := find_usable_weights(options, listener)) is None:
            return
        listener(Progress(TASK, 0, 1))
        encoder = LazyEncoder(weights_directory, options.device)
        labels = {scan_id: snapshot.labels[scan_id].point_indices for scan_id in scans.entries}
        keys = _order_blocks(voxel_counts, labels, scans, get_visible_points)
        _extract_blocks(scans, keys, voxel_counts, encoder.encode_images, listener)
    scans.enable_image_features(revision=time.time_ns())


def find_usable_weights(options: TrainingOptions, listener: Listener) -> Path | None:
    """Return the encoder's weights, downloading them on first use, or None if they go unused.

    If they cannot be had, `auto` emits a `Notice` and returns None, and `on` raises `WeightsError`.
    """
    if options.image_features == "off":
        return None
    try:
        return fetch_weights(listener)
    except WeightsError as error:
        if options.image_features == "on":
            raise
        listener(Notice(f"Image features are off, so predictions are less accurate. {error}"))
        return None


def _extract_blocks(
    scans: PreparedScans,
    keys: Iterable[BlockKey],
    voxel_counts: Mapping[BlockKey, int],
    encode: Encode,
    listener: Listener,
) -> None:
    """Compute and cache the blocks `keys`, emitting `ImageFeaturesReady` after each."""
    total_count, done_count = sum(voxel_counts.values()), 0

    def report_progress(block_voxel_count: int, fraction: float) -> None:
        """Emit the overall progress, given the finished fraction of the current block."""
        listener(Progress(TASK, done_count + fraction * block_voxel_count, total_count))

    extractor, extractor_scan_id = None, None
    with ExitStack() as scratch:
        for key in keys:
            scan_id, block_index = key
            report_progress(0, 0)
            working_set = scans[scan_id]
            files = working_set.blocks[block_index]
            # The trainer and the window's feature worker may both be at work on this scan.
            with FileLock(working_set.directory.parent / LOCK_FILE_NAME):
                if load_image_features(files) is None:
                    if extractor is None or scan_id != extractor_scan_id:
                        scratch.close()
                        remove_unused_features(working_set.directory)
                        directory = scratch.enter_context(create_scratch_directory())
                        extractor = FeatureExtractor(working_set, encode, directory)
                        extractor_scan_id = scan_id
                    report = partial(report_progress, voxel_counts[key])
                    save_image_features(files, extractor.extract_block(block_index, report))
            release_freed_memory()
            done_count += voxel_counts[key]
            listener(ImageFeaturesReady(scan_id))
    report_progress(0, 0)


def _find_missing_blocks(scans: PreparedScans) -> Iterator[tuple[BlockKey, int]]:
    """Yield each block that has no cached image features, with its number of voxels."""
    for scan_id in scans.entries:
        for block_index, files in enumerate(scans[scan_id].blocks):
            if load_image_features(files) is None:
                yield (scan_id, block_index), files.voxel_slice.stop - files.voxel_slice.start


def _order_blocks(
    keys: Iterable[BlockKey],
    labelled_points: Mapping[int, np.ndarray],
    scans: PreparedScans,
    get_visible_points: Callable[[], VisiblePoints | None],
) -> Iterator[BlockKey]:
    """Yield each of `keys` once: the blocks with `labelled_points`, the visible, then the rest.

    The view is read again after each block, because it may move.
    """
    remaining = dict.fromkeys(keys)
    visible: VisiblePoints | None = None
    urgent = labelled = _find_blocks(scans, labelled_points)
    while remaining:
        if (latest := get_visible_points()) is not None and latest is not visible:
            visible = latest
            urgent = [*labelled, *_find_blocks(scans, visible.point_indices)]
        urgent = [key for key in urgent if key in remaining]
        key = urgent[0] if urgent else next(iter(remaining))
        del remaining[key]
        yield key


def _find_blocks(scans: PreparedScans, points: Mapping[int, np.ndarray]) -> list[BlockKey]:
    """Return the blocks that own the `points` of each scan id, a scan's fullest block first."""
    return [
        (scan_id, block_index)
        for scan_id, point_indices in points.items()
        if scan_id in scans.entries and len(point_indices)
        for block_index in _rank_blocks(scans[scan_id], point_indices)
    ]


def _rank_blocks(working_set: WorkingSet, point_indices: np.ndarray) -> list[int]:
    """Return the indices of the blocks that own any of the points, by descending count."""
    voxels = working_set.voxel_of_point[point_indices]
    counts = np.bincount(working_set.find_block_indices(voxels[voxels >= 0]))
    return np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist()

"""Class borders inside voxels: each point takes the result of the nearby voxel that it resembles.

The match does not depend on the classes, so it is computed once and costs a click nothing.
"""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from mpg.arrays import load_array, map_array
from mpg.atomic import replace_atomically
from mpg.compiled import compiled
from mpg.geometry.block_points import read_block_points
from mpg.geometry.neighbours import find_nearest_neighbours
from mpg.geometry.voxels import APPEARANCE_CHANNELS, CHUNK_POINTS, compute_channels
from mpg.geometry.working_set import BlockFiles, WorkingSet
from mpg.imaging.feature_store import DIRECTORY_NAME, get_feature_directory

INDEX_FILE_NAME = "matched_voxel_of_point.npy"
MIN_POINTS_PER_VOXEL = 3  # sparser scans gain nothing
CANDIDATE_COUNT = 12  # voxels: a point's own, and those nearest to it
ADJACENT_COUNT = 4  # the typical difference in appearance to these weighs as much as one voxel


def get_matched_index_name(working_set: WorkingSet) -> str:
    """Return the name under which predictions store the matched index, whether or not it exists."""
    return hashlib.sha256(f"{working_set.index_name} {DIRECTORY_NAME}".encode()).hexdigest()[:16]


def find_matched_index(working_set: WorkingSet) -> Path | None:
    """Return the file of the (N,) matched voxel of each point, or None if absent or damaged."""
    path = get_feature_directory(working_set.directory) / INDEX_FILE_NAME
    with suppress(FileNotFoundError, ValueError, EOFError):
        index = map_array(path)
        if index.dtype == np.int32 and index.shape == (len(working_set.scan),):
            return path
    return None


def save_matched_index(working_set: WorkingSet, points_directory: Path) -> None:
    """Cache the matched index, unless it exists or the scan is too sparse to gain from it.

    `points_directory` holds the scan's point indices, as `append_points_by_block` sorts them.
    """
    is_dense = len(working_set.scan) >= MIN_POINTS_PER_VOXEL * working_set.voxel_count
    if not is_dense or find_matched_index(working_set):
        return
    path = get_feature_directory(working_set.directory) / INDEX_FILE_NAME
    with replace_atomically(path, durable=False) as temporary_path:
        np.save(temporary_path, working_set.voxel_of_point)
        index = load_array(temporary_path, mmap_mode="r+")
        for block_index, files in enumerate(working_set.blocks):
            block_points = read_block_points(block_index, points_directory)
            for points, voxels in _match_block(working_set, files, block_points):
                index[points] = files.voxel_slice.start + voxels
        del index  # Windows cannot rename a mapped file


def _match_block(
    working_set: WorkingSet, files: BlockFiles, block_points: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield chunks of point indices, and their matches among the block's own voxels."""
    block, scan = files.block, working_set.scan
    positions = block.positions[block.is_own]
    if len(positions) < CANDIDATE_COUNT:
        return
    candidates = find_nearest_neighbours(block.keys[block.is_own], positions, CANDIDATE_COUNT)
    appearance = block.features[block.is_own, APPEARANCE_CHANNELS].astype(np.float32)
    differences = appearance[candidates[:, 1 : ADJACENT_COUNT + 1]] - appearance[:, None]
    scale = 1 / (np.sqrt(np.square(differences).sum(axis=2).mean()) + np.float32(1e-3))
    voxel_rows = np.hstack([positions, appearance * scale])
    for points in np.array_split(block_points, 1 + len(block_points) // CHUNK_POINTS):
        point_positions = scan.xyz.take(points, axis=0) / np.float32(working_set.lattice.voxel_size)
        point_appearance = compute_channels(scan, points)[:, APPEARANCE_CHANNELS]
        point_rows = np.hstack([point_positions, point_appearance * scale])
        voxels = working_set.voxel_of_point[points] - files.voxel_slice.start
        yield points, _select_nearest(point_rows, voxels, candidates, voxel_rows)
    # Code that reads a voxel's stored result does so through this point of it.
    yield block.point_indices[block.is_own], np.arange(len(positions))


@compiled(fastmath=True)
def _select_nearest(
    point_rows: np.ndarray, voxels: np.ndarray, candidates: np.ndarray, voxel_rows: np.ndarray
) -> np.ndarray:
    """Return the nearest of (V, D) `voxel_rows` among the candidates of each of N points."""
    matches = voxels.copy()
    for point in range(len(voxels)):
        min_distance = np.float32(1e30)
        for voxel in candidates[voxels[point]]:
            distance = np.float32(0)
            for column in range(voxel_rows.shape[1]):
                distance += (point_rows[point, column] - voxel_rows[voxel, column]) ** 2
            if distance < min_distance:
                min_distance, matches[point] = distance, voxel
    return matches

"""The partition of a scan into vertical blocks, each small enough to process in memory."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from mpg.arrays import find_first_indices
from mpg.compiled import compiled
from mpg.geometry.voxels import HASH_MULTIPLIER, Lattice, iter_usable_points
from mpg.scans import Scan

BLOCK_VOXELS = 250_000
HALO_WIDTH = 48  # voxels of context around a block
SPLIT_ALIGNMENT = 16  # splits fall on voxel boundaries at every scale
MIN_BLOCK_WIDTH = 64  # voxels
MAX_BLOCK_WIDTH = 2048  # voxels; limits the size of the height maps of sparse scans
VOXELS_PER_SAMPLE = 64


@dataclass(frozen=True, eq=False)
class BlockLayout:
    """Stores a two-dimensional k-d tree over the scan's x and y, whose leaves are the blocks."""

    nodes: np.ndarray  # rows of (axis, split, lower child, upper child), or (-1, block, 0, 0)
    boxes: np.ndarray  # (B, 2, 2): each block's first and past-last cell along x and y
    height_range: tuple[float, float]  # heights between which nearly all of the scan lies

    @classmethod
    def from_scan(cls, scan: Scan, lattice: Lattice, block_voxels: int = BLOCK_VOXELS) -> Self:
        """Partition `scan` into blocks of at most about `block_voxels` voxels."""
        sampling_ratio = VOXELS_PER_SAMPLE if len(scan) > block_voxels else 1
        xyz = _sample_voxels(scan, lattice, sampling_ratio)
        nodes: list[tuple[int, int, int, int]] = []
        boxes: list[np.ndarray] = []
        first, last = lattice.compute_columns(np.asarray(scan.core_bounds))
        core = np.array([first // SPLIT_ALIGNMENT, last // SPLIT_ALIGNMENT + 1]) * SPLIT_ALIGNMENT

        def build_subtree(box: np.ndarray, columns: np.ndarray, distant: np.ndarray) -> int:
            """Append the nodes and blocks that partition `box`, and return their root's index."""
            split = _choose_split(box, core, columns, distant, block_voxels / sampling_ratio)
            if split is None:
                nodes.append((-1, len(boxes), 0, 0))
                boxes.append(box)
                return len(nodes) - 1
            axis, split_cell = split
            lower, upper = box.copy(), box.copy()
            lower[1, axis] = upper[0, axis] = split_cell
            is_lower, is_distant_lower = (
                columns[:, axis] < split_cell,
                distant[:, axis] < split_cell,
            )
            lower_child = build_subtree(lower, columns[is_lower], distant[is_distant_lower])
            upper_child = build_subtree(upper, columns[~is_lower], distant[~is_distant_lower])
            nodes.append((axis, split_cell, lower_child, upper_child))
            return len(nodes) - 1

        first, last = lattice.compute_columns(np.asarray(scan.bounds))
        distant = _find_distant_columns(scan, lattice, core)
        build_subtree(np.array([first, last + 1]), lattice.compute_columns(xyz), distant)
        low, high = np.asarray(scan.core_bounds, np.float32)
        heights = xyz[((low <= xyz) & (xyz <= high)).all(axis=1), 2]
        min_height, max_height = (
            np.percentile(heights, (0.5, 99.5)) if len(heights) else scan.core_bounds[:, 2]
        )
        return cls(np.array(nodes), np.array(boxes), (float(min_height), float(max_height)))

    def find_blocks(self, columns: np.ndarray) -> np.ndarray:
        """Return the index of the block that contains each of the (N, 2) voxel `columns`."""
        return _find_leaf_blocks(self.nodes, columns)

    def get_halo_bounds(self, block_index: int) -> np.ndarray:
        """Return the block's (2, 2) box, widened on each side by `HALO_WIDTH` voxels."""
        return self.boxes[block_index] + [[-HALO_WIDTH], [HALO_WIDTH]]

    def find_neighbours(self, block_index: int) -> list[int]:
        """Return the indices of the other blocks that overlap this block's halo."""
        low, high = self.get_halo_bounds(block_index)
        overlaps = ((self.boxes[:, 0] < high) & (self.boxes[:, 1] > low)).all(axis=1)
        return [other for other in np.flatnonzero(overlaps).tolist() if other != block_index]


def _choose_split(
    box: np.ndarray, core: np.ndarray, columns: np.ndarray, distant: np.ndarray, capacity: float
) -> tuple[int, int] | None:
    """Return the axis and cell at which to divide `box`, or None if it is a block.

    The `core` box is cut out first, so that `distant` points do not distort its blocks. Outside
    it, only boxes with such points are divided. A block holds up to `capacity` sampled `columns`.
    """
    if ((box[0] < core[1]) & (core[0] < box[1])).all():
        for side, axis in np.argwhere((box[0] < core) & (core < box[1])):
            return int(axis), int(core[side, axis])
    elif not len(distant):
        return None
    axis = int(np.argmax(box[1] - box[0]))
    low, high = box[:, axis]
    is_over_capacity = len(columns) > capacity and high - low >= 2 * MIN_BLOCK_WIDTH
    if not is_over_capacity and high - low <= MAX_BLOCK_WIDTH:
        return None
    middle = np.median(columns[:, axis]) if is_over_capacity else (low + high) / 2
    split_cell = int(np.clip(middle, low + MIN_BLOCK_WIDTH, high - MIN_BLOCK_WIDTH))
    return axis, split_cell // SPLIT_ALIGNMENT * SPLIT_ALIGNMENT


def _find_distant_columns(scan: Scan, lattice: Lattice, core: np.ndarray) -> np.ndarray:
    """Return the (N, 2) columns of the usable points outside the `core` box."""
    chunks = [np.empty((0, 2), np.int64)]
    if not np.array_equal(scan.bounds, scan.core_bounds):
        for points in iter_usable_points(scan):
            columns = lattice.compute_columns(scan.xyz.take(points, axis=0))
            chunks.append(columns[((columns < core[0]) | (columns >= core[1])).any(axis=1)])
    return np.concatenate(chunks)


def _sample_voxels(scan: Scan, lattice: Lattice, sampling_ratio: int) -> np.ndarray:
    """Return the coordinates of one point from one in every `sampling_ratio` voxels.

    Voxels are selected by a hash of their key, so the sample is independent of point density.
    """
    keys, positions = [], []
    for points in iter_usable_points(scan):
        xyz = scan.xyz.take(points, axis=0)
        chunk_keys = lattice.compute_keys(xyz)
        sampled = np.flatnonzero((chunk_keys * HASH_MULTIPLIER >> 40) % sampling_ratio == 0)
        sampled = sampled[find_first_indices(chunk_keys[sampled])]
        keys.append(chunk_keys[sampled])
        positions.append(xyz.take(sampled, axis=0))
    return np.concatenate(positions).take(find_first_indices(np.concatenate(keys)), axis=0)


@compiled
def _find_leaf_blocks(nodes: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the block index of each column, by descending the k-d tree `nodes`."""
    blocks = np.empty(len(columns), np.int32)
    for point in range(len(columns)):
        node = len(nodes) - 1
        while nodes[node, 0] >= 0:
            node = nodes[node, 2 + (columns[point, nodes[node, 0]] >= nodes[node, 1])]
        blocks[point] = nodes[node, 1]
    return blocks

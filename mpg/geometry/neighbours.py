"""Nearest-neighbour search over voxels, several times faster than a general k-d tree.

Voxels in Morton order already form a tree, whose leaves are short ranges of them. A leaf's voxels
share one list of candidates, which is then searched by brute force in vector instructions.
"""

import numpy as np

from mpg.compiled import compiled

MAX_LEAF_SIZE = 48  # voxels
LANE_COUNT = 32  # loops of this length compile to vector instructions with no remainder
PADDING_COORDINATE = np.float32(1e18)
# The columns of a node: its voxel index range, and the node that follows its subtree.
START, STOP, AFTER = range(3)


@compiled(fastmath=True)
def find_nearest_neighbours(keys: np.ndarray, centres: np.ndarray, count: int) -> np.ndarray:
    """Return the (V, count) indices of each voxel's nearest voxels, nearest first.

    `keys` must be distinct, ascending Morton codes, and `count` at most V.
    """
    nodes, boxes = _build_tree(keys, centres)
    nearest = np.full((len(keys), count), -1, np.int32)
    capacity = len(keys) + LANE_COUNT
    voxels, xyz = np.empty(capacity, np.int32), np.empty((3, capacity), np.float32)
    squared_distances, sort_keys = np.empty(capacity, np.float32), np.empty(capacity, np.int64)
    # Both are squared distances. The candidates are complete within `search_radius`, and `limit`
    # is the previous voxel's cut-off.
    search_radius, limit = np.float32(1), np.float32(1)
    for leaf in np.flatnonzero(nodes[:, AFTER] == np.arange(1, len(nodes) + 1)):
        remaining, max_distance = nodes[leaf, STOP] - nodes[leaf, START], np.float32(1e-6)
        while remaining:
            size = _gather_candidates(nodes, boxes, centres, leaf, search_radius, voxels, xyz)
            for voxel in range(nodes[leaf, START], nodes[leaf, STOP]):
                if nearest[voxel, 0] >= 0:
                    continue
                x, y, z = centres[voxel, 0], centres[voxel, 1], centres[voxel, 2]
                for i in range(size):
                    squared_distances[i] = (
                        (xyz[0, i] - x) ** 2 + (xyz[1, i] - y) ** 2 + (xyz[2, i] - z) ** 2
                    )
                new_limit = _find_distance_limit(
                    squared_distances, size, count, min(limit, search_radius), search_radius
                )
                if new_limit > 0:
                    farthest = _rank_candidates(
                        squared_distances, voxels, size, new_limit, sort_keys, nearest, voxel
                    )
                    limit, max_distance = new_limit, max(max_distance, farthest)
                    remaining -= 1
            search_radius *= np.float32(3)
        search_radius = max_distance * np.float32(1.3)
    return nearest


@compiled
def _build_tree(keys: np.ndarray, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the tree's nodes in depth-first order, and their (M, 2, 3) bounding boxes.

    Each node splits at the highest bit in which its `keys` differ.
    """
    nodes, node_count, pending = np.empty((2 * len(keys), 3), np.int32), 0, [(0, len(keys))]
    while pending:
        start, stop = pending.pop()
        nodes[node_count], node_count = (start, stop, node_count + 1), node_count + 1
        if stop - start > MAX_LEAF_SIZE:
            bit = 0
            while (keys[start] ^ keys[stop - 1]) >> (bit + 1):
                bit += 1
            middle = start + np.searchsorted(keys[start:stop], keys[stop - 1] >> bit << bit)
            pending.extend([(middle, stop), (start, middle)])
    boxes = np.empty((node_count, 2, 3), np.float32)
    for node in range(node_count - 1, -1, -1):
        for axis in range(3):
            if nodes[node, STOP] - nodes[node, START] <= MAX_LEAF_SIZE:
                values = centres[nodes[node, START] : nodes[node, STOP], axis]
                boxes[node, 0, axis], boxes[node, 1, axis] = values.min(), values.max()
            else:
                first, second = node + 1, nodes[node + 1, AFTER]
                boxes[node, 0, axis] = min(boxes[first, 0, axis], boxes[second, 0, axis])
                boxes[node, 1, axis] = max(boxes[first, 1, axis], boxes[second, 1, axis])
                nodes[node, AFTER] = nodes[second, AFTER]
    return nodes[:node_count], boxes


@compiled(fastmath=True, forceinline=True)
def _gather_candidates(
    nodes: np.ndarray,
    boxes: np.ndarray,
    centres: np.ndarray,
    leaf: int,
    search_radius: np.float32,
    voxels: np.ndarray,
    xyz: np.ndarray,
) -> int:
    """Fill `voxels` and `xyz` with the voxels within the squared `search_radius` of a leaf's box.

    Returns their count, padded to a multiple of `LANE_COUNT`.
    """
    node = size = 0
    while node < len(nodes):
        box_distance = np.float32(0)
        for axis in range(3):
            below = boxes[leaf, 0, axis] - boxes[node, 1, axis]
            box_distance += (
                max(below, boxes[node, 0, axis] - boxes[leaf, 1, axis], np.float32(0)) ** 2
            )
        if box_distance <= search_radius and nodes[node, AFTER] == node + 1:
            for voxel in range(np.uint32(nodes[node, START]), np.uint32(nodes[node, STOP])):
                voxel_distance = np.float32(0)
                for axis in range(3):
                    coordinate = xyz[axis, size] = centres[voxel, axis]
                    below = boxes[leaf, 0, axis] - coordinate
                    voxel_distance += (
                        max(below, coordinate - boxes[leaf, 1, axis], np.float32(0)) ** 2
                    )
                voxels[size] = voxel
                size += int(voxel_distance <= search_radius)
        node = node + 1 if box_distance <= search_radius else nodes[node, AFTER]
    xyz[:, size : size + -size % LANE_COUNT] = PADDING_COORDINATE
    return size + -size % LANE_COUNT


@compiled(fastmath=True, forceinline=True)
def _find_distance_limit(
    squared_distances: np.ndarray,
    size: int,
    count: int,
    guess: np.float32,
    search_radius: np.float32,
) -> np.float32:
    """Return a squared distance that includes `count` or slightly more candidates, by bisection.

    Returns zero if fewer than `count` candidates are within `search_radius`.
    """
    low, high = np.float32(0), PADDING_COORDINATE
    for _ in range(100):  # ties can make every limit too small or too large
        inside_count = np.int32(0)
        for i in range(size):
            inside_count = np.int32(inside_count + (squared_distances[i] <= guess))
        if count <= inside_count <= count + 10:
            return guess
        if inside_count < count and guess == search_radius:
            return np.float32(0)
        low, high = (guess, high) if inside_count < count else (low, guess)
        guess = min((low + high) * np.float32(0.5), guess * np.float32(1.5), search_radius)
    return high


@compiled(forceinline=True)
def _rank_candidates(
    squared_distances: np.ndarray,
    voxels: np.ndarray,
    size: int,
    limit: np.float32,
    sort_keys: np.ndarray,
    nearest: np.ndarray,
    voxel: int,
) -> np.float32:
    """Write the nearest candidates within `limit` to `nearest[voxel]`, in ascending distance.

    Returns the squared distance of the last one.
    """
    kept_count, farthest = np.uint32(0), limit
    for i in range(np.uint32(size)):
        # Positive floats sort as their bits do, and the low half breaks ties.
        sort_keys[kept_count] = np.int64(np.float32(squared_distances[i]).view(np.int32)) << 32 | i
        kept_count += np.uint32(squared_distances[i] <= limit)
    padded_count = kept_count + -np.int64(kept_count) % LANE_COUNT
    sort_keys[kept_count:padded_count] = 2**63 - 1
    for i in range(kept_count):
        entry, rank = sort_keys[i], 0
        for j in range(np.uint32(padded_count)):
            rank += sort_keys[j] < entry
        if rank < nearest.shape[1]:
            nearest[voxel, rank] = voxels[entry & 0xFFFFFFFF]
            farthest = (
                squared_distances[entry & 0xFFFFFFFF] if rank == nearest.shape[1] - 1 else farthest
            )
    return farthest

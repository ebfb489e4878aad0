"""Graphs over voxels and patches, whose edge weights are low across object boundaries."""

import numpy as np
from scipy.sparse import csr_array, diags_array

from mpg.compiled import compiled

BEND_SCALE = 0.15  # of 1 - |cosine| between two normals
STEP_SCALE = 0.4  # voxels off the neighbour's plane


def list_neighbour_pairs(neighbours: np.ndarray) -> np.ndarray:
    """Return the (E, 2) distinct undirected edges of the (N, k) nearest-neighbour graph."""
    nodes = np.arange(len(neighbours), dtype=np.int32)
    pairs = np.column_stack([np.repeat(nodes, neighbours.shape[1]), neighbours.ravel()])
    return contract_graph(pairs, np.ones(len(pairs), np.float32), nodes)[0]


@compiled
def contract_graph(
    pairs: np.ndarray, weights: np.ndarray, group_of_node: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Merge the nodes of each group. Return the distinct edges and their summed weights."""
    group_count = group_of_node.max() + 1
    head, next_edge = np.full(group_count, -1, np.int32), np.empty(len(pairs), np.int32)
    for edge in range(len(pairs)):
        a, b = group_of_node[pairs[edge, 0]], group_of_node[pairs[edge, 1]]
        if a != b:
            next_edge[edge], head[min(a, b)] = head[min(a, b)], edge
    group_pairs, sums = np.empty_like(pairs), np.zeros_like(weights)
    row_of_group, row_count = np.full(group_count, -1, np.int32), 0
    for low in range(group_count):
        edge, first_row = head[low], row_count
        while edge >= 0:
            high = max(group_of_node[pairs[edge, 0]], group_of_node[pairs[edge, 1]])
            if row_of_group[high] < first_row:
                row_of_group[high], group_pairs[row_count, 0], group_pairs[row_count, 1] = (
                    row_count,
                    low,
                    high,
                )
                row_count += 1
            sums[row_of_group[high]] += weights[edge]
            edge = next_edge[edge]
    return group_pairs[:row_count].copy(), sums[:row_count].copy()


@compiled(fastmath=True)
def compute_appearance_differences(appearance: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return the (E,) Euclidean distance between the `appearance` rows of each pair."""
    squares = np.zeros(len(pairs), np.float32)
    for edge in range(len(pairs)):
        for channel in range(appearance.shape[1]):
            squares[edge] += (
                appearance[pairs[edge, 0], channel] - appearance[pairs[edge, 1], channel]
            ) ** 2
    return np.sqrt(squares)


@compiled(fastmath=True)
def compute_shape_differences(
    positions: np.ndarray, normals: np.ndarray, flatness: np.ndarray, pairs: np.ndarray
) -> np.ndarray:
    """Return the (E,) sum of normal deviation and off-plane distance between each pair.

    Both are scaled by `flatness`, so they are near zero on rough surfaces.
    """
    differences = np.empty(len(pairs), np.float32)
    for edge in range(len(pairs)):
        a, b = pairs[edge, 0], pairs[edge, 1]
        cosine = distance_a = distance_b = 0.0
        for axis in range(3):
            offset = positions[a, axis] - positions[b, axis]
            cosine += normals[a, axis] * normals[b, axis]
            distance_a += offset * normals[a, axis]
            distance_b += offset * normals[b, axis]
        bend = (1 - abs(cosine)) * flatness[a] * flatness[b]
        step = (abs(distance_a) * flatness[a] + abs(distance_b) * flatness[b]) / 2
        differences[edge] = bend / BEND_SCALE + step / STEP_SCALE
    return differences


def build_averaging_matrix(
    pairs: np.ndarray, weights: np.ndarray, self_weights: np.ndarray
) -> csr_array:
    """Return the row-normalised adjacency matrix, with `self_weights` on its diagonal."""
    nodes = np.arange(len(self_weights), dtype=np.int32)
    indices = (np.r_[pairs[:, 0], pairs[:, 1], nodes], np.r_[pairs[:, 1], pairs[:, 0], nodes])
    adjacency = csr_array((np.r_[weights, weights, self_weights], indices), dtype=np.float32)
    return (diags_array(1 / adjacency.sum(axis=1)) @ adjacency).tocsr()


def build_pooling_matrix(group_of_node: np.ndarray) -> csr_array:
    """Return the (G, N) sparse matrix that averages the rows of each group."""
    weights = (1 / np.bincount(group_of_node)).astype(np.float32)
    return csr_array(
        (weights[group_of_node], (group_of_node, np.arange(len(group_of_node), dtype=np.int32)))
    )

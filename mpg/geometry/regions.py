"""Agglomerative clustering of voxels into regions of similar shape and appearance."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from mpg.compiled import compiled
from mpg.geometry.graph import contract_graph

MERGE_ROUNDS = 6  # each round about halves the number of regions that can still merge
SQRT_TWO = 2**0.5


class MergeCriterion(NamedTuple):
    """Holds the weight of each kind of difference in the cost of merging two regions."""

    distance: float = 0.0
    step: float = 2.0  # between their planes
    bend: float = 2.0  # between their normals
    appearance: float = 1.0  # in colour and intensity
    contact_power: float = 0.5  # the merge cost is divided by this power of the boundary length


@dataclass(frozen=True, eq=False)
class Regions:
    """Holds R regions made of N parts, and their adjacency graph. Lengths are in voxels."""

    region_of_part: np.ndarray  # (N,) int32
    voxel_counts: np.ndarray  # (R,) float32 voxels
    mean_features: np.ndarray  # (R, 9 + L): position, the normal's outer product, appearance
    pairs: np.ndarray  # (E, 2) int32
    contact_weights: np.ndarray  # (E,) float32

    @classmethod
    def from_voxels(
        cls, positions: np.ndarray, normals: np.ndarray, appearance: np.ndarray, pairs: np.ndarray
    ) -> Self:
        """Create one region per voxel. `normals` may be shortened where the surface is rough."""
        x, y, z = normals.T
        # Unlike normals, whose sign is arbitrary, their outer products can be averaged.
        outer = (x * x, y * y, z * z, SQRT_TWO * x * y, SQRT_TWO * x * z, SQRT_TWO * y * z)
        means = np.hstack([positions, np.stack(outer).T, appearance], dtype=np.float32)
        offsets = positions.take(pairs[:, 0], axis=0) - positions.take(pairs[:, 1], axis=0)
        contact = 1 / (1 + np.einsum("ij,ij->i", offsets, offsets) / 4)
        voxels = np.arange(len(positions), dtype=np.int32)
        return cls(voxels, np.ones(len(voxels), np.float32), means, pairs, contact)

    def __len__(self) -> int:
        return len(self.voxel_counts)

    def reset_parts(self) -> Self:
        """Return the same regions, with each region as its own single part."""
        parts = np.arange(len(self), dtype=np.int32)
        return type(self)(
            parts, self.voxel_counts, self.mean_features, self.pairs, self.contact_weights
        )

    def merge_neighbours(self, criterion: MergeCriterion, tolerance: float) -> Self:
        """Return the regions after merging neighbours whose Ward's cost is below `tolerance`."""
        regions = replace(
            self, voxel_counts=self.voxel_counts.copy(), mean_features=self.mean_features.copy()
        )
        for _ in range(MERGE_ROUNDS):
            sizes, means, pairs = regions.voxel_counts, regions.mean_features, regions.pairs
            max_costs = np.float32(tolerance) * regions.contact_weights**criterion.contact_power
            new_index, root_rows = _run_merge_round(
                sizes, means, pairs, max_costs, tuple(criterion)
            )
            edges = contract_graph(pairs, regions.contact_weights, new_index)
            regions = type(self)(
                new_index.take(regions.region_of_part),
                sizes.take(root_rows),
                means.take(root_rows, axis=0),
                *edges,
            )
        return regions


@compiled(fastmath=True, forceinline=True)
def _compute_merge_cost(
    sizes: np.ndarray, means: np.ndarray, a: int, b: int, criterion: tuple[float, ...]
) -> float:
    """Return Ward's cost of merging regions `a` and `b`, under the `MergeCriterion` weights."""
    x = np.float64(means[a, 0] - means[b, 0])
    y = np.float64(means[a, 1] - means[b, 1])
    z = np.float64(means[a, 2] - means[b, 2])
    distance, weight_a = x * x + y * y + z * z, sizes[a] / (sizes[a] + sizes[b])
    step = bend = appearance = 0.0
    # The squared step between the two centres along the normal: (d . n)^2 = d' (n n') d.
    products = (x * x, y * y, z * z, SQRT_TWO * x * y, SQRT_TWO * x * z, SQRT_TWO * y * z)
    for i in range(6):
        step += products[i] * (weight_a * means[a, 3 + i] + (1 - weight_a) * means[b, 3 + i])
        bend += (means[a, 3 + i] - means[b, 3 + i]) ** 2
    for i in range(9, means.shape[1]):
        appearance += (means[a, i] - means[b, i]) ** 2
    step /= 1 + step + 0.02 * distance  # saturates, and tolerates a slight tilt over a distance
    distance_weight, step_weight, bend_weight, appearance_weight, _ = criterion
    difference = (
        distance_weight * distance
        + step_weight * step
        + bend_weight * bend
        + appearance_weight * appearance
    )
    return weight_a * sizes[b] * difference


@compiled(fastmath=True)
def _run_merge_round(
    sizes: np.ndarray,
    means: np.ndarray,
    pairs: np.ndarray,
    max_costs: np.ndarray,
    criterion: tuple[float, ...],
) -> tuple[np.ndarray, np.ndarray]:
    """Merge each region with its lowest-cost neighbour, updating `sizes` and `means` in place.

    Merges run in ascending order of cost. Returns the new index of each old region, and the old
    rows that hold the new regions.
    """
    region_count, bucket_count = len(sizes), 1024
    min_cost, best_edge = np.ones(region_count, np.float32), np.full(region_count, -1, np.int32)
    for edge in range(len(pairs)):
        cost = _compute_merge_cost(sizes, means, pairs[edge, 0], pairs[edge, 1], criterion)
        cost = cost / max_costs[edge]
        for side in range(2):
            end = pairs[edge, side]
            if cost < min_cost[end]:
                min_cost[end], best_edge[end] = cost, edge
    # A bucket sort, as a linked list for each range of costs.
    head, next_region = np.full(bucket_count + 1, -1, np.int32), np.empty(region_count, np.int32)
    for region in range(region_count):
        if best_edge[region] >= 0:
            bucket = int(bucket_count * np.sqrt(max(min_cost[region], 0)))
            next_region[region], head[bucket] = head[bucket], region
    parent = np.arange(region_count).astype(np.int32)
    for bucket in range(len(head)):
        region = head[bucket]
        while region >= 0:
            edge, region = best_edge[region], next_region[region]
            a, b = _find_root(parent, pairs[edge, 0]), _find_root(parent, pairs[edge, 1])
            if a != b and _compute_merge_cost(sizes, means, a, b, criterion) < max_costs[edge]:
                a, b = min(a, b), max(a, b)
                parent[b], sizes[a] = a, sizes[a] + sizes[b]
                for i in range(means.shape[1]):
                    means[a, i] += (means[b, i] - means[a, i]) * sizes[b] / sizes[a]
    new_index, root_rows, root_count = (
        np.empty(region_count, np.int32),
        np.empty(region_count, np.int32),
        0,
    )
    for region in range(region_count):
        if parent[region] == region:
            new_index[region], root_rows[root_count] = root_count, region
            root_count += 1
        else:
            new_index[region] = new_index[parent[region]]  # a root precedes its members
    return new_index, root_rows[:root_count]


@compiled(forceinline=True)
def _find_root(parent: np.ndarray, region: int) -> int:
    """Return the root of `region` in the union-find forest `parent`."""
    while parent[region] != region:
        region = parent[region]
    return region

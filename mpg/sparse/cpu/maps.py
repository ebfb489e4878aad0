"""Kernel maps for the numba engine, as lists of (source row, target row) pairs.

They come from the same tables as in `mpg.sparse.maps`, but on a small level, the call overhead of a
tensor operation exceeds the run time of these loops.
"""

from typing import NamedTuple

import numpy as np

from mpg.compiled import compiled
from mpg.sparse.engine import DUPLICATE_VOXEL_MESSAGE, NEIGHBOUR_OFFSETS, Stencil

TILE_ROWS = 512  # Target rows whose sums stay in the cache while every offset is added to them.
_MAX_BRUTE_FORCE_VOXELS = 64  # A level this small finds neighbours by comparing all pairs.
_LAST_LEVEL = 31  # Halving changes no int32 coordinate after this.

# For each of 27 offsets from each of 8 octants: which neighbour of the parent contains the
# resulting voxel, and in which octant.
_NEIGHBOUR_POSITIONS = np.array(NEIGHBOUR_OFFSETS)[:, None, 1:] + (
    np.arange(8)[:, None] >> np.arange(3) & 1
)
_PARENT_OFFSETS = (((_NEIGHBOUR_POSITIONS >> 1) + 1) @ [1, 3, 9]).astype(np.uint32)
_NEIGHBOUR_OCTANTS = ((_NEIGHBOUR_POSITIONS & 1) @ [1, 2, 4]).astype(np.uint32)


class Pairs(NamedTuple):
    """The source and target rows of a stencil, sorted by offset and then by target."""

    sources: np.ndarray
    targets: np.ndarray
    starts: np.ndarray  # (offsets, tiles + 1): where each offset's pairs for each tile begin.
    target_count: int


def compute_morton_order(coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the permutation that sorts (N, 4) `coordinates` in Morton order, and its inverse."""
    order = np.argsort(_compute_morton_keys(coordinates))
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    return order, inverse


class Octree:
    """The voxels of every level and the pairs between them, computed lazily and cached."""

    def __init__(self, coordinates: np.ndarray) -> None:
        self._coordinates = [coordinates]
        self._parents_and_octants: list[tuple[np.ndarray, np.ndarray]] = []
        self._neighbours: dict[int, np.ndarray] = {}
        self._pairs: dict[Stencil, Pairs] = {}
        if len(self.get_pairs(Stencil(0, 1, 2)).sources) != len(coordinates):
            raise ValueError(DUPLICATE_VOXEL_MESSAGE)

    def count_voxels(self, level: int) -> int:
        """Return the number of voxels of `level`, building the levels up to it on first use."""
        while len(self._coordinates) <= level:
            coarse, parents, octants = _coarsen(self._coordinates[-1])
            self._coordinates.append(coarse)
            self._parents_and_octants.append((parents, octants))
        return len(self._coordinates[level])

    def get_pairs(self, stencil: Stencil) -> Pairs:
        """Return the pairs of `stencil`, building them on first use."""
        if stencil not in self._pairs:
            sources, targets, starts = _list_pairs(self._build_table(stencil))
            self._pairs[stencil] = Pairs(
                sources, targets, starts, self.count_voxels(stencil.target)
            )
        return self._pairs[stencil]

    def _build_table(self, stencil: Stencil) -> np.ndarray:
        """Compute the (offsets, target voxels) table of `stencil`."""
        source, target, size = stencil
        self.count_voxels(max(source, target))
        if size == 1:
            return np.arange(self.count_voxels(target), dtype=np.int32)[None]
        if size == 3:
            return self._get_neighbour_table(target)
        parents, octants = self._parents_and_octants[min(source, target)]
        rows = np.arange(len(parents), dtype=np.int32)
        sources, targets = (rows, parents) if source < target else (parents, rows)
        return _build_octant_table(sources, targets, octants, self.count_voxels(target))

    def _get_neighbour_table(self, level: int) -> np.ndarray:
        """Return the (27, N) neighbour table of `level`, building it on first use."""
        if level not in self._neighbours:
            if self.count_voxels(level) <= _MAX_BRUTE_FORCE_VOXELS or level >= _LAST_LEVEL:
                table = _find_neighbours_brute_force(self._coordinates[level])
            else:
                table = _refine_neighbours(
                    self._get_neighbour_table(level + 1), *self._parents_and_octants[level]
                )
            self._neighbours[level] = table
        return self._neighbours[level]


@compiled
def _compute_morton_keys(coordinates: np.ndarray) -> np.ndarray:
    """Return sort keys that interleave the low 16 bits of x, y and z.

    Distant voxels may have equal keys, which affects only memory locality.
    """
    keys = np.empty(len(coordinates), np.int64)
    for row in range(len(coordinates)):
        key = np.int64(coordinates[row, 0]) << 48
        for axis in range(3):
            bits = np.int64(coordinates[row, axis + 1]) & 0xFFFF
            bits = (bits | bits << 16) & 0x0000FF0000FF
            bits = (bits | bits << 8) & 0x00F00F00F00F
            bits = (bits | bits << 4) & 0x0C30C30C30C3
            bits = (bits | bits << 2) & 0x249249249249
            key |= bits << axis
        keys[row] = key
    return keys


@compiled
def _coarsen(fine: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the next level's voxels, and each `fine` voxel's parent index and octant.

    Parents are numbered in order of first appearance, using an open-addressing hash table.
    """
    hash_bits = int(np.log2(len(fine))) + 2
    slots = np.full(1 << hash_bits, -1, np.int32)
    coarse = np.empty_like(fine)
    parents = np.empty(len(fine), np.int32)
    octants = np.empty(len(fine), np.int32)
    coarse_count = 0
    for row in range(len(fine)):
        batch, x, y, z = fine[row, 0], fine[row, 1], fine[row, 2], fine[row, 3]
        octants[row] = (x & 1) + 2 * (y & 1) + 4 * (z & 1)
        voxel = (np.int64(batch), x >> 1, y >> 1, z >> 1)
        hash_value = np.uint64(0)
        for value in voxel:
            hash_value = (hash_value + np.uint64(value)) * np.uint64(0x9E3779B97F4A7C15)
        slot = np.int64(hash_value >> np.uint64(64 - hash_bits))
        while slots[slot] >= 0:
            occupant_index = slots[slot]
            if voxel == (
                coarse[occupant_index, 0],
                coarse[occupant_index, 1],
                coarse[occupant_index, 2],
                coarse[occupant_index, 3],
            ):
                break
            slot = (slot + 1) & (len(slots) - 1)
        if slots[slot] < 0:
            slots[slot] = coarse_count
            (
                coarse[coarse_count, 0],
                coarse[coarse_count, 1],
                coarse[coarse_count, 2],
                coarse[coarse_count, 3],
            ) = voxel
            coarse_count += 1
        parents[row] = slots[slot]
    return coarse[:coarse_count], parents, octants


@compiled
def _build_octant_table(
    sources: np.ndarray, targets: np.ndarray, octants: np.ndarray, target_count: int
) -> np.ndarray:
    """Return the (8, `target_count`) table of a stride-2 stencil, from its pairs' octants."""
    table = np.full((8, target_count), -1, np.int32)
    for pair in range(len(sources)):
        table[octants[pair], targets[pair]] = sources[pair]
    return table


@compiled
def _find_neighbours_brute_force(voxels: np.ndarray) -> np.ndarray:
    """Return the (27, N) neighbour table of (N, 4) `voxels`, by comparing all pairs."""
    table = np.full((27, len(voxels)), -1, np.int32)
    for target in range(len(voxels)):
        for source in range(len(voxels)):
            if voxels[source, 0] == voxels[target, 0]:
                x = voxels[source, 1] - voxels[target, 1]
                y = voxels[source, 2] - voxels[target, 2]
                z = voxels[source, 3] - voxels[target, 3]
                if max(abs(x), abs(y), abs(z)) <= 1:
                    table[13 + x + 3 * y + 9 * z, target] = source
    return table


@compiled
def _refine_neighbours(
    coarse_neighbours: np.ndarray, parents: np.ndarray, octants: np.ndarray
) -> np.ndarray:
    """Return a level's (27, N) neighbour table, from that of the next coarser level.

    Each neighbour of a voxel is a child of a neighbour of its parent, so no search is needed.
    """
    # Eight entries per parent. The first eight represent an absent parent, which avoids a branch.
    children = np.full(8 * (coarse_neighbours.shape[1] + 1), -1, np.int32)
    for row in range(len(parents)):
        children[8 * (parents[row] + 1) + octants[row]] = row
    table = np.empty((27, len(parents)), np.int32)
    for offset in range(27):
        for row in range(len(parents)):
            # Unsigned indices skip numba's test for negative ones.
            octant = np.uint32(octants[row])
            parent_offset = _PARENT_OFFSETS[offset, octant]
            parent_neighbour = coarse_neighbours[parent_offset, np.uint32(parents[row])]
            child_index = 8 * (parent_neighbour + 1) + _NEIGHBOUR_OCTANTS[offset, octant]
            table[offset, row] = children[np.uint32(child_index)]
    return table


@compiled
def _list_pairs(table: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Convert a stencil's `table` to the `sources`, `targets` and `starts` of `Pairs`."""
    offset_count, target_count = table.shape
    entries = table.ravel()
    pair_count = 0
    for entry in range(len(entries)):
        pair_count += entries[entry] >= 0
    sources = np.empty(pair_count + 1, np.int32)
    targets = np.empty(pair_count + 1, np.int32)
    starts = np.empty((offset_count, -(-target_count // TILE_ROWS) + 1), np.int64)
    pair = np.uint64(0)
    for offset in range(offset_count):
        for first_row in range(0, target_count, TILE_ROWS):
            starts[offset, first_row // TILE_ROWS] = pair
            for target in range(
                np.uint64(first_row), np.uint64(min(first_row + TILE_ROWS, target_count))
            ):
                # Always write, and keep it only if present: a branch would be unpredictable.
                source = table[offset, target]
                sources[pair], targets[pair] = source, target
                pair += np.uint64(source >= 0)
        starts[offset, -1] = pair
    return sources[:pair_count], targets[:pair_count], starts

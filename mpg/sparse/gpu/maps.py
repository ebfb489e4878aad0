"""Kernel maps for the Triton engine. Only the constructor of `Octree` waits for the GPU."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpg.errors import EngineError
from mpg.sparse.engine import DUPLICATE_VOXEL_MESSAGE, Stencil
from mpg.sparse.gpu import map_kernels

TILE_ROWS = 128
LAST_LEVEL = 7
_KEY_BITS = 60  # The three bits above these hold the level while all levels are deduplicated.
# Each step of inserting two zero bits between the bits of a 21-bit integer: a shift and a mask.
_SPREAD_STEPS = (
    (32, 0x001F00000000FFFF),
    (16, 0x001F0000FF0000FF),
    (8, 0x100F00F00F00F00F),
    (4, 0x10C30C30C30C30C3),
    (2, 0x1249249249249249),
)


class Tiles(NamedTuple):
    """Targets grouped by similar neighbourhoods, so that a tile can skip its unused offsets."""

    targets: Tensor  # (targets,): the target row at each position in the tiles.
    sources: Tensor  # (tiles, offsets, TILE_ROWS), for each of `used_offsets`; -1 where absent.
    used_offsets: Tensor  # (tiles, offsets), of which the first `used_counts` are valid.
    used_counts: Tensor


class Pairs(NamedTuple):
    """The source and target rows of each offset, of which the first `counts` are valid."""

    sources: Tensor  # (offsets, capacity)
    targets: Tensor
    counts: Tensor


class Octree:
    """The voxels of every level in Morton order, and the maps between them, built on first use."""

    def __init__(self, coordinates: Tensor) -> None:
        keys, self._axis_bits = _compute_morton_keys(coordinates)
        keys, self.order = keys.sort()
        levels = torch.arange(LAST_LEVEL + 1, device=keys.device)
        level_tags = levels << _KEY_BITS
        tagged_keys = (keys >> 3 * levels[:, None] | level_tags[:, None]).unique_consecutive()
        self._starts = torch.searchsorted(tagged_keys, level_tags).tolist()
        self._counts = [end - start for start, end in pairwise([*self._starts, len(tagged_keys)])]
        if self._counts[0] != len(coordinates):
            raise ValueError(DUPLICATE_VOXEL_MESSAGE)
        self._keys = tagged_keys & (1 << _KEY_BITS) - 1
        self._tables: dict[Stencil, tuple[Tensor, Tensor]] = {}
        self._tiles: dict[Stencil, Tiles] = {}
        self._pairs: dict[Stencil, Pairs] = {}

    def count_voxels(self, level: int) -> int:
        """Return the number of voxels of `level`. Raises `EngineError` above `LAST_LEVEL`."""
        if level > LAST_LEVEL:
            raise EngineError(
                f"The triton engine has levels up to {LAST_LEVEL}; got {level}. "
                "Use the engine torch."
            )
        return self._counts[level]

    def get_tiles(self, stencil: Stencil) -> Tiles:
        """Return the targets of `stencil`, sorted by their occupied offsets and cut into tiles."""
        if stencil not in self._tiles:
            table, occupancy = self._get_table(stencil)
            tile_count = -(-len(table) // TILE_ROWS)
            self._tiles[stencil] = tiles = Tiles(
                occupancy.argsort(stable=True),
                table.new_empty((tile_count, stencil.volume, TILE_ROWS)),
                table.new_empty((tile_count, stencil.volume)),
                table.new_empty(tile_count),
            )
            _launch_on_table(map_kernels.fill_tiles, stencil, len(table), table, *tiles, len(table))
        return self._tiles[stencil]

    def get_pairs(self, stencil: Stencil) -> Pairs:
        """Return the pairs of each offset of `stencil`, in no fixed order."""
        if stencil not in self._pairs:
            table, _ = self._get_table(stencil)
            shape = stencil.volume, len(table)
            self._pairs[stencil] = pairs = Pairs(
                table.new_empty(shape), table.new_empty(shape), table.new_zeros(stencil.volume)
            )
            _launch_on_table(
                map_kernels.append_pairs, stencil, len(table), table, *pairs, len(table)
            )
        return self._pairs[stencil]

    def _get_table(self, stencil: Stencil) -> tuple[Tensor, Tensor]:
        """Return the (targets, slots) source rows of `stencil`, and each target's occupancy."""
        if stencil not in self._tables:
            source, target, _ = stencil
            source_count, target_count = self.count_voxels(source), self.count_voxels(target)
            table = self._keys.new_empty((target_count, _count_slots(stencil)), dtype=torch.int32)
            self._tables[stencil] = outputs = table, table.new_empty(target_count)
            _launch_on_table(
                map_kernels.find_sources,
                stencil,
                target_count,
                self._keys,
                *outputs,
                *(self._starts[source], source_count, self._starts[target], target_count),
                *(source_count.bit_length(), self._axis_bits - target, target - source),
            )
        return self._tables[stencil]


def _count_slots(stencil: Stencil) -> int:
    """Return the width of a table of `stencil`, which Triton requires to be a power of two."""
    return 32 if stencil.size == 3 else 8


def _launch_on_table(kernel: Any, stencil: Stencil, row_count: int, *arguments: object) -> None:
    """Launch one of `map_kernels`, with a program for every `TILE_ROWS` of `row_count` rows."""
    kernel[(-(-row_count // TILE_ROWS),)](
        *arguments, stencil.volume, _count_slots(stencil), TILE_ROWS, num_warps=8
    )


def _compute_morton_keys(coordinates: Tensor) -> tuple[Tensor, int]:
    """Return keys of the batch index and the interleaved x, y and z, and the bits of each axis.

    Raises `EngineError` if the keys would exceed `_KEY_BITS`.
    """
    bounds = torch.stack(coordinates.aminmax(dim=0)).long()
    bounds[0, 1:] &= -1 << LAST_LEVEL  # The origin must be a corner of a voxel of every level.
    last_batch, *extents = (bounds[1] - bounds[0]).tolist()
    axis_bits = max(LAST_LEVEL, max(extents).bit_length())
    if last_batch.bit_length() + 3 * axis_bits > _KEY_BITS:
        raise EngineError(
            f"The voxels span {extents} cells, too many for 64-bit keys. Use a larger voxel size."
        )
    shifted = coordinates - bounds[0]
    bits = shifted[:, 1:]
    for shift, mask in _SPREAD_STEPS:
        bits = (bits | bits << shift) & mask
    x, y, z = bits.unbind(dim=1)
    return x.add(y, alpha=2).add_(z, alpha=4).add_(shifted[:, 0], alpha=8**axis_bits), axis_bits

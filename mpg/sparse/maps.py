"""Kernel maps from source voxels to target voxels, computed with torch on any device.

A stencil's *table* has the shape (offsets, target voxels). It contains the source row for each
target and kernel offset, or -1 if there is no such voxel.
"""

import math

import torch
from torch import Tensor

from mpg.errors import EngineError
from mpg.sparse.engine import DUPLICATE_VOXEL_MESSAGE, NEIGHBOUR_OFFSETS, Stencil


class Pyramid:
    """The voxels of every level and the tables between them, computed lazily and cached."""

    def __init__(self, coordinates: Tensor) -> None:
        self._coordinates = [coordinates]
        self._parents: list[Tensor] = []
        self._octants: list[Tensor] = []
        self._tables: dict[Stencil, Tensor] = {}
        if int((self.get_table(Stencil(0, 1, 2)) >= 0).sum()) != len(coordinates):
            raise ValueError(DUPLICATE_VOXEL_MESSAGE)

    def get_coordinates(self, level: int) -> Tensor:
        """Return the (N, 4) voxels of `level`, in units of that level's voxel size."""
        while len(self._coordinates) <= level:
            coarse, parents, octants = self._coarsen(self._coordinates[-1])
            self._coordinates.append(coarse)
            self._parents.append(parents)
            self._octants.append(octants)
        return self._coordinates[level]

    def get_table(self, stencil: Stencil) -> Tensor:
        """Return the table of `stencil`, building it on first use."""
        if stencil not in self._tables:
            self._tables[stencil] = self._build_table(stencil)
        return self._tables[stencil]

    def _build_table(self, stencil: Stencil) -> Tensor:
        """Compute the (offsets, target voxels) table of `stencil`."""
        if stencil.size == 3:
            return self._find_neighbours(stencil.target)
        sources = self.get_coordinates(stencil.source)
        targets = self.get_coordinates(stencil.target)
        level = min(stencil.source, stencil.target)
        rows = torch.arange(
            len(self.get_coordinates(level)), dtype=torch.int32, device=sources.device
        )
        if stencil.size == 1:
            return rows[None]
        parents, octants = self._parents[level], self._octants[level]
        table = rows.new_full((8, len(targets)), -1)
        if stencil.target > stencil.source:
            table[octants, parents] = rows
        else:
            table[octants, rows] = parents
        return table

    def _coarsen(self, fine: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the next level's voxels, and each `fine` voxel's parent index and octant."""
        halved = torch.cat([fine[:, :1], fine[:, 1:] >> 1], dim=1)
        keys, parents = _compute_keys(halved)[0].unique(return_inverse=True)
        coarse = fine.new_empty((len(keys), 4))
        coarse[parents] = halved  # Siblings write equal rows, so their order is irrelevant.
        parity = fine & 1
        return coarse, parents.int(), parity[:, 1] + 2 * parity[:, 2] + 4 * parity[:, 3]

    def _find_neighbours(self, level: int) -> Tensor:
        """Return the (27, N) table of each voxel's neighbours within `level`."""
        keys, strides = _compute_keys(self.get_coordinates(level))
        sorted_keys, rows = keys.sort()
        key_offsets = (keys.new_tensor(NEIGHBOUR_OFFSETS) * strides).sum(dim=1, keepdim=True)
        neighbour_keys = keys + key_offsets
        indices = torch.searchsorted(sorted_keys, neighbour_keys).clamp_(max=len(keys) - 1)
        return torch.where(sorted_keys[indices] == neighbour_keys, rows.int()[indices], -1)


def _compute_keys(coordinates: Tensor) -> tuple[Tensor, Tensor]:
    """Return each voxel's linear index in the bounding box, and the stride of each axis.

    Raises `EngineError` if the indices would overflow int64.
    """
    shifted = coordinates.long() - coordinates.amin(dim=0)
    # One cell of padding on each axis prevents an offset from wrapping round to the opposite edge.
    sizes = (shifted.amax(dim=0) + 2).tolist()
    if math.prod(sizes) >= 2**63:
        raise EngineError(
            f"The voxels span {sizes[1:]} cells, too many for 64-bit keys. Use a larger voxel size."
        )
    strides = shifted.new_tensor([math.prod(sizes[axis + 1 :]) for axis in range(4)])
    return (shifted * strides).sum(dim=1), strides

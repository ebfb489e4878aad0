"""A block's patches as oriented surface elements, from which walls and views are planned."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from mpg.arrays import Columns
from mpg.geometry.patches import Patches
from mpg.geometry.working_set import Block


@dataclass(frozen=True, eq=False)
class SurfaceSample(Columns):
    """One row for each of P patches, in the scan's local metres."""

    centres: np.ndarray  # (P, 3) float32
    normals: np.ndarray  # (P, 3) float32 unit vectors of arbitrary sign
    areas: np.ndarray  # (P,) float32 square metres
    is_own: np.ndarray  # (P,) bool: False in the block's halo

    @classmethod
    def from_block(cls, block: Block, patches: Patches, voxel_size: float) -> Self:
        """Represent each patch by its central voxel."""
        return cls(
            block.positions[patches.central_voxels] * np.float32(voxel_size),
            patches.normals.astype(np.float32),
            patches.voxel_counts * np.float32(voxel_size**2),
            block.is_own[patches.central_voxels],
        )

"""The positions and features of a block, before they are encoded for a network."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mpg.geometry.feature_table import FeatureRows
from mpg.geometry.features import get_feature_mask
from mpg.geometry.patches import Patches
from mpg.geometry.working_set import Block


@dataclass(frozen=True, eq=False)
class BlockInputs:
    """The positions and features of V voxels, and the features of their P patches."""

    positions: np.ndarray  # (V, 3), in units of the voxel size
    features: FeatureRows  # (V, F) float32
    patch_of_voxel: np.ndarray  # (V,) patch indices
    patch_features: FeatureRows  # (P, G) int16
    has_feature: np.ndarray  # (F,) bool: False if the scan lacks the source attribute
    has_patch_feature: np.ndarray  # (G,) bool
    image_features: np.ndarray | None = None  # (P, C) int8

    @classmethod
    def from_block(
        cls,
        block: Block,
        patches: Patches,
        missing_attributes: tuple[str, ...],
        image_features: np.ndarray | None = None,
    ) -> Self:
        """Collect a block's arrays, and mask the features derived from `missing_attributes`."""
        return cls(
            positions=block.positions,
            features=block.features,
            patch_of_voxel=patches.patch_of_voxel,
            patch_features=patches.features,
            has_feature=get_feature_mask(block.feature_names, missing_attributes),
            has_patch_feature=get_feature_mask(patches.feature_names, missing_attributes),
            image_features=image_features,
        )

    def __len__(self) -> int:
        return len(self.positions)

    def select_voxels(self, voxel_indices: np.ndarray) -> tuple[Self, np.ndarray]:
        """Return a copy with only `voxel_indices`, and the original indices of its patches."""
        patch_indices, patch_of_voxel = np.unique(
            self.patch_of_voxel[voxel_indices], return_inverse=True
        )
        images = self.image_features
        subset = replace(
            self,
            positions=self.positions[voxel_indices],
            features=self.features[voxel_indices],
            patch_of_voxel=patch_of_voxel.astype(np.int32),
            patch_features=self.patch_features[patch_indices],
            image_features=None if images is None else images[patch_indices],
        )
        return subset, patch_indices

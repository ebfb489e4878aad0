"""Class borders inside patches: the voxels there choose again among the classes that meet."""

from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array

from mpg.geometry.patches import Patches


def build_adjacency(patches: Patches) -> csr_array:
    """Return the (P, P) matrix with ones for adjacent patches, and on its diagonal."""
    averaging = patches.averaging_matrix
    return csr_array((np.ones_like(averaging.data), averaging.indices, averaging.indptr))


def sharpen_borders(
    patches: Patches,
    probabilities: np.ndarray,
    is_eligible: np.ndarray,
    refine_voxels: Callable[[np.ndarray], np.ndarray],
    blend_weight: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the N eligible voxels of patches that touch another class, and (N, K) probabilities.

    The patches' (P, K) `probabilities` are blended with those that `refine_voxels` gives for the
    voxels themselves. Only the classes of adjacent patches can win, so no isolated voxel appears.
    """
    indicators = np.eye(probabilities.shape[1], dtype=np.float32)[probabilities.argmax(axis=1)]
    is_adjacent_class = build_adjacency(patches) @ indicators > 0  # (P, K)
    is_border = is_adjacent_class.sum(axis=1) > 1
    voxels = np.flatnonzero(is_border[patches.patch_of_voxel] & is_eligible)
    patch_indices = patches.patch_of_voxel[voxels]
    refined = refine_voxels(voxels) * is_adjacent_class[patch_indices]
    blended = (1 - blend_weight) * probabilities[patch_indices] + blend_weight * refined
    return voxels, blended / blended.sum(axis=1, keepdims=True)

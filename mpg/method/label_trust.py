"""How far dense labels replace the preview as the network's source of information.

A trust of 0 leaves the preview's seed targets, class fractions and blend weight in full effect. A
trust of 1 means that the network has enough labels to do without them.
"""

import numpy as np

# Trust rises with the logarithm of the number of densely labelled voxels, between these counts.
MIN_LABELLED_VOXELS, SUFFICIENT_LABELLED_VOXELS = 5000, 100_000
SUFFICIENT_CLASS_VOXELS = 200  # a class with fewer has proportionally less trust


def compute_class_trust(voxel_counts: np.ndarray) -> np.ndarray:
    """Return the (K,) trust, from 0 to 1, given each class's number of densely labelled voxels."""
    overall_trust = np.interp(
        np.log(max(1, voxel_counts.sum())),
        np.log([MIN_LABELLED_VOXELS, SUFFICIENT_LABELLED_VOXELS]),
        [0, 1],
    )
    class_coverage = np.minimum(1, voxel_counts / SUFFICIENT_CLASS_VOXELS)
    return (overall_trust * class_coverage).astype(np.float32)

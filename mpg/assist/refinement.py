"""A second forest that classifies single voxels, for boundaries and thin objects."""

from collections.abc import Sequence

import numpy as np

from mpg.assist.examples import Examples
from mpg.assist.forest import Forest
from mpg.geometry.features import get_feature_mask
from mpg.geometry.patches import Patches
from mpg.geometry.working_set import Block

TREE_COUNT, BORDER_TREE_COUNT = 96, 16
VOXEL_FEATURE_WEIGHT = 5  # how much likelier a split is to try one of the voxel's own features
# The examples per class at which the blend weight is 0.5. With few examples this forest is noisy.
HALF_WEIGHT_EXAMPLE_COUNT = 30
MAX_BLEND_WEIGHT = 2 / 3
CHUNK_VOXELS = 65_536


class Refinement:
    """Classifies voxels instead of patches, which blur boundaries and thin objects.

    It is about 12 times slower than the preview, so after a click it runs only along class
    borders, and with `BORDER_TREE_COUNT` trees.
    """

    def __init__(
        self, examples: Examples, missing_attributes: Sequence[str], tree_count: int = TREE_COUNT
    ) -> None:
        self._tree_count = tree_count
        self._examples, self._missing_attributes = examples, missing_attributes
        median_count = examples.median_count
        weight = median_count / (median_count + HALF_WEIGHT_EXAMPLE_COUNT)
        self.blend_weight = min(MAX_BLEND_WEIGHT, weight)
        self._forest: Forest | None = None

    def predict_votes(self, block: Block, patches: Patches, voxels: np.ndarray) -> np.ndarray:
        """Return the (N, K) class votes on N of the block's `voxels`, fitting on first use."""
        if self._forest is None:
            names = patches.feature_names
            repeats = np.where(np.isin(names, block.feature_names), VOXEL_FEATURE_WEIGHT, 1)
            repeats *= get_feature_mask(names, self._missing_attributes)
            feature_indices = np.repeat(np.arange(len(names)), repeats)
            self._forest = self._examples.fit_forest(feature_indices, self._tree_count)
        chunks = np.array_split(voxels, 1 + len(voxels) // CHUNK_VOXELS)
        return np.concatenate(
            [self._forest.predict_votes(block.get_features(patches, chunk)) for chunk in chunks]
        )

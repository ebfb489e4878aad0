"""The cached image features of a working set: one array of 8-bit rows for each block.

The rows keep the encoder's own channels, so they are comparable between any two scans.
"""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mpg.arrays import map_array
from mpg.atomic import remove_path, replace_atomically

if TYPE_CHECKING:  # The window imports this module, and must not wait for SciPy to load.
    from mpg.geometry.working_set import BlockFiles, WorkingSet

IMAGE_FEATURES_VERSION = 1  # caches and models' image features are void once this changes
DIRECTORY_NAME = f"images-v{IMAGE_FEATURES_VERSION}"  # inside a scan's cache directory
CHANNEL_COUNT = 384
QUANTISATION_STEP = 1 / 10  # 99.9% of the encoder's outputs lie within 127 steps


def get_feature_directory(working_set_directory: Path) -> Path:
    """Return where the features are cached. They outlive a rebuild of their working set."""
    return working_set_directory.parent / DIRECTORY_NAME / working_set_directory.name


def remove_unused_features(working_set_directory: Path) -> None:
    """Delete the features of the scan's other working sets that no longer exist."""
    for directory in get_feature_directory(working_set_directory).parent.glob("[!.]*"):
        if not working_set_directory.with_name(directory.name).exists():
            remove_path(directory)


def load_image_features(files: "BlockFiles") -> np.ndarray | None:
    """Map a block's (P, CHANNEL_COUNT) int8 features. Returns None if they are absent or damaged.

    All rows are zero if no view sees the block.
    """
    with suppress(FileNotFoundError, ValueError, EOFError):
        features = map_array(_get_feature_path(files))
        if features.dtype == np.int8 and features.shape[1:] == (CHANNEL_COUNT,):
            return features
    return None


def load_visible_features(files: "BlockFiles") -> np.ndarray | None:
    """Call `load_image_features`, but also return None for a block that no view sees."""
    features = load_image_features(files)
    return features if features is not None and features[0].any() else None


def save_image_features(files: "BlockFiles", features: np.ndarray) -> None:
    """Quantise and store a block's (P, CHANNEL_COUNT) float features."""
    with replace_atomically(_get_feature_path(files), durable=False) as path:
        np.save(path, np.rint(features / QUANTISATION_STEP).clip(-127, 127).astype(np.int8))


def read_voxel_image_features(working_set: "WorkingSet", voxels: np.ndarray) -> np.ndarray:
    """Return the (N, CHANNEL_COUNT) features of the voxels' patches, or zeros where absent."""
    rows = np.zeros((len(voxels), CHANNEL_COUNT), np.int8)
    for files in working_set.blocks:
        is_inside = files.get_ownership_mask(voxels)
        if is_inside.any() and (features := load_image_features(files)) is not None:
            block_rows = np.flatnonzero(files.block.is_own)[
                voxels[is_inside] - files.voxel_slice.start
            ]
            rows[is_inside] = features[files.patches.patch_of_voxel[block_rows]]
    return rows


def _get_feature_path(files: "BlockFiles") -> Path:
    """Return the file of one block's features."""
    return get_feature_directory(files.directory.parent) / f"{files.directory.name}.npy"

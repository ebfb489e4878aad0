"""Multi-scale neighbourhood features of voxels. None depends on the compass direction.

Lengths are in voxels, and values lie within about -10 to 10. The name of a feature that needs
colour, intensity or returns starts with that word, so that models can skip what a scan lacks.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from mpg.geometry.covariance import GroupStatistics, compute_neighbourhood_statistics
from mpg.geometry.neighbours import find_nearest_neighbours
from mpg.geometry.voxels import CHANNELS, COLOUR_CHANNELS, INTENSITY_CHANNEL, Lattice, Voxels

Features = dict[str, np.ndarray]

NEIGHBOUR_COUNT = 14
SCALE_COUNT = 5  # each scale doubles the voxel size
COLUMN_WIDTH = 2  # voxels
HEIGHT_WINDOWS = (1, 3, 9, 27)  # columns
GROUND_WINDOWS = (9, 27, 63)
MAX_HEIGHT = 256  # in units of 64 voxels; a distant point's would overflow float16


@dataclass(frozen=True, eq=False)
class VoxelDescriptors:
    """Holds the features of V voxels, and their neighbourhoods at the finest scale."""

    positions: np.ndarray  # (V, 3) in voxels
    channels: np.ndarray  # (V, C)
    neighbours: np.ndarray  # (V, up to NEIGHBOUR_COUNT), the voxel itself first
    statistics: GroupStatistics
    features: Features


def compute_descriptors(
    voxels: Voxels, lattice: Lattice, height_range: tuple[float, float]
) -> VoxelDescriptors:
    """Compute each voxel's height features, and its neighbourhood features at every scale.

    `height_range` holds the heights, in metres, between which nearly all of the scan lies.
    """
    size = lattice.voxel_size
    positions, columns = voxels.centres / np.float32(size), lattice.compute_columns(voxels.centres)
    min_height, max_height = (height / size for height in height_range)
    features = dict(zip(CHANNELS, np.ascontiguousarray(voxels.channels.T)))
    features |= _compute_height_features(columns, positions[:, 2].copy())
    features |= {
        "density": np.log(voxels.point_counts),
        "over_floor": ((positions[:, 2] - min_height) / 64).clip(-MAX_HEIGHT, MAX_HEIGHT),
        "under_roof": ((max_height - positions[:, 2]) / 64).clip(-MAX_HEIGHT, MAX_HEIGHT),
    }
    level, ancestor_of_voxel, neighbourhoods = voxels, np.arange(len(voxels)), []
    for scale in range(SCALE_COUNT):
        centres = level.centres / np.float32(size)
        neighbours = find_nearest_neighbours(level.keys, centres, min(NEIGHBOUR_COUNT, len(level)))
        statistics = compute_neighbourhood_statistics(centres, level.channels, neighbours)
        neighbourhoods.append((neighbours, statistics))
        scale_features = _compute_neighbourhood_features(
            positions, voxels.channels, statistics, ancestor_of_voxel, scale
        )
        features |= {f"{name}@{scale}": values for name, values in scale_features.items()}
        level, parent = level.downsample()
        ancestor_of_voxel = parent.astype(np.intp).take(ancestor_of_voxel)
    return VoxelDescriptors(positions, voxels.channels, *neighbourhoods[0], features)


def get_feature_mask(names: np.ndarray, missing_attributes: Sequence[str]) -> np.ndarray:
    """Return which feature `names` are valid for a scan that lacks `missing_attributes`."""
    return np.array([not name.startswith(tuple(missing_attributes)) for name in names.tolist()])


def compute_variation_features(deviation: np.ndarray) -> Features:
    """Return colour and intensity variation, from the channels' (N, C) standard deviations."""
    return {
        "colour_variation": np.sqrt(
            sum(np.square(column) for column in deviation.T[COLOUR_CHANNELS])
        ),
        "intensity_variation": deviation[:, INTENSITY_CHANNEL],
    }


def _compute_neighbourhood_features(
    positions: np.ndarray,
    channels: np.ndarray,
    statistics: GroupStatistics,
    ancestor_of_voxel: np.ndarray,
    scale: int,
) -> Features:
    """Return the shape of each voxel's neighbourhood at one `scale`, and its offset within it."""
    unit = 2**scale
    thickness, width, length = statistics.axis_deviations.T + np.float32(1e-3)
    group_features = {
        "linearity": (length - width) / length,
        "scatter": thickness / length,
        "thickness": np.log(thickness / unit + 0.02),
        "length": np.log(length / unit),
        "levelness": np.abs(statistics.normal[:, 2]),
        "uprightness": np.abs(statistics.direction[:, 2]),
        "tallness": (statistics.max_z - statistics.min_z) / length,
    } | (compute_variation_features(statistics.deviation) if scale % 2 == 0 else {})
    features = {name: values.take(ancestor_of_voxel) for name, values in group_features.items()}
    offset = positions - statistics.centre.take(ancestor_of_voxel, axis=0)
    off_plane = np.einsum("ij,ij->i", offset, statistics.normal.take(ancestor_of_voxel, axis=0))
    length = length.take(ancestor_of_voxel)
    features |= {
        "off_plane": np.log(np.abs(off_plane) / unit + 0.05),
        "off_centre": np.sqrt(np.einsum("ij,ij->i", offset, offset)) / length,
        "over_centre": offset[:, 2] / length,
    }
    if scale in (2, 4):
        for name, channel in (("colour_contrast", 0), ("intensity_contrast", INTENSITY_CHANNEL)):
            features[name] = channels[:, channel] - statistics.mean[:, channel].take(
                ancestor_of_voxel
            )
    return features


def _compute_height_features(columns: np.ndarray, z: np.ndarray) -> Features:
    """Return each voxel's height relative to the extremes of columns of several widths."""
    row, column = (axis.astype(np.int64) // COLUMN_WIDTH for axis in columns.T)
    row, column = row - row.min() + 1, column - column.min() + 1  # leave an empty border
    shape = (row.max() + 2, column.max() + 2)
    cell = row * shape[1] + column
    min_z, max_z = np.full(shape, np.inf, np.float32), np.full(shape, -np.inf, np.float32)
    np.minimum.at(min_z.ravel(), cell, z)
    np.maximum.at(max_z.ravel(), cell, z)
    column_counts = np.bincount(cell).astype(np.float32)[cell]
    features = {
        "stack": np.log(column_counts),
        "stack_fill": np.log(column_counts / (max_z.take(cell) - min_z.take(cell) + 1)),
    }
    edge_distance = ndimage.distance_transform_cdt(np.isfinite(min_z), "taxicab").take(cell)
    features["inland"] = np.log1p(np.minimum(edge_distance, 16), dtype=np.float32)
    for window in HEIGHT_WINDOWS:
        window_min = ndimage.minimum_filter(min_z, window, mode="nearest").take(cell)
        window_max = ndimage.maximum_filter(max_z, window, mode="nearest").take(cell)
        features[f"over_lowest@{window}"] = np.log1p(z - window_min)
        features[f"under_highest@{window}"] = np.log1p(window_max - z)
    for window in GROUND_WINDOWS:
        # A morphological opening: it follows slopes, but nothing narrower than the window.
        eroded = ndimage.minimum_filter(min_z, window, mode="nearest")
        ground = ndimage.maximum_filter(eroded, window, mode="nearest").take(cell)
        features[f"over_ground@{window}"] = np.log1p(4 * (z - ground))
    features["height"] = (z - ground) / 64
    return features

"""Patches (supervoxels) of about 12 similar voxels, which the preview classifies as one."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from mpg.geometry.covariance import GroupMoments
from mpg.geometry.feature_table import (
    FIXED_POINT_SCALE,
    MAX_FIXED_POINT,
    FeatureTable,
    GroupedColumn,
)
from mpg.geometry.features import Features, VoxelDescriptors, compute_variation_features
from mpg.geometry.graph import (
    build_averaging_matrix,
    build_pooling_matrix,
    compute_appearance_differences,
    compute_shape_differences,
    contract_graph,
    list_neighbour_pairs,
)
from mpg.geometry.regions import MergeCriterion, Regions
from mpg.geometry.voxels import APPEARANCE_CHANNELS, CHANNELS

EDGES_PER_VOXEL = 6
PATCH_CRITERION, PATCH_TOLERANCE = MergeCriterion(distance=0.05), 1.2
APPEARANCE_WEIGHT = 0.6  # of a typical difference between neighbours
CONTEXT_STEPS = 12
MISSING_FEATURE = np.int16(-32768)  # no measurement is stored as this

# No single merge criterion finds every object, so a patch has features from several hierarchies.
HIERARCHIES = {
    "surface": (MergeCriterion(), (3, 12, 50, 250)),
    "geometry": (MergeCriterion(appearance=0.0), (10, 100)),
    "look": (MergeCriterion(step=0.3, bend=0.3, appearance=2.25), (15, 100)),
    "even": (MergeCriterion(contact_power=0.0), (30, 300)),
}


@dataclass(frozen=True, eq=False)
class Patches:
    """Holds the P patches of a block's V voxels, with their features and smoothing graph."""

    patch_of_voxel: np.ndarray  # (V,) int32
    voxel_counts: np.ndarray  # (P,) float32 voxels
    central_voxels: np.ndarray  # (P,) int32: the voxel nearest to the patch's centre
    normals: np.ndarray  # (P, 3) float16
    feature_table: FeatureTable  # (P, F)
    averaging_indptr: np.ndarray  # these three are `averaging_matrix` in CSR format
    averaging_indices: np.ndarray
    averaging_weights: np.ndarray

    def __len__(self) -> int:
        return len(self.voxel_counts)

    @property
    def features(self) -> FeatureTable:
        """Return the (P, F) features, which decode to int16 fixed-point values."""
        return self.feature_table.to_fixed_point()

    @property
    def feature_names(self) -> np.ndarray:
        return self.feature_table.names

    @property
    def averaging_matrix(self) -> csr_array:
        """Return the (P, P) matrix of one smoothing step, which preserves object boundaries."""
        return csr_array(
            (self.averaging_weights, self.averaging_indices, self.averaging_indptr),
            (len(self),) * 2,
        )


def to_fixed_point(features: np.ndarray) -> np.ndarray:
    """Return `features` as int16 multiples of 1 / `FIXED_POINT_SCALE`.

    This is half the size of float32 and, unlike float16, is supported by compiled code.
    """
    return (features * FIXED_POINT_SCALE).clip(-MAX_FIXED_POINT, MAX_FIXED_POINT).astype(np.int16)


def build_patches(descriptors: VoxelDescriptors) -> Patches:
    """Cluster a block's voxels into patches, and compute the features of each patch."""
    regions, averaging = _partition_voxels(descriptors)
    patch_of_voxel = regions.region_of_part
    pooling = build_pooling_matrix(patch_of_voxel)
    features = {name: pooling @ values for name, values in descriptors.features.items()}
    centres = regions.mean_features[:, :3]
    features |= _compute_context_features(features, averaging)
    region_features = _compute_region_features(descriptors, regions, features["height"])

    centre_distances = np.square(descriptors.positions - centres.take(patch_of_voxel, axis=0)).sum(
        axis=1
    )
    min_distances = np.full(len(regions), np.inf, np.float32)
    np.minimum.at(min_distances, patch_of_voxel, centre_distances)
    central = np.flatnonzero(centre_distances == min_distances[patch_of_voxel])
    central_voxels = np.empty(len(regions), np.int32)
    central_voxels[patch_of_voxel[central]] = central

    return Patches(
        patch_of_voxel=patch_of_voxel,
        voxel_counts=regions.voxel_counts,
        central_voxels=central_voxels,
        normals=descriptors.statistics.normal[central_voxels].astype(np.float16),
        feature_table=FeatureTable.from_columns(features | region_features),
        averaging_indptr=averaging.indptr,
        averaging_indices=averaging.indices,
        averaging_weights=averaging.data,
    )


def _partition_voxels(descriptors: VoxelDescriptors) -> tuple[Regions, csr_array]:
    """Return the patches as regions, and the sparse matrix that averages over adjacent patches."""
    pairs = list_neighbour_pairs(descriptors.neighbours[:, 1 : EDGES_PER_VOXEL + 1])
    appearance = np.ascontiguousarray(descriptors.channels[:, APPEARANCE_CHANNELS])
    normals = descriptors.statistics.normal
    thickness, width, _ = descriptors.statistics.axis_deviations.T
    flatness = np.sqrt(np.clip(1 - thickness / (width + 1e-6), 0, 1))
    appearance_differences = compute_appearance_differences(appearance, pairs)
    rms_difference = np.float32(
        np.sqrt(appearance_differences @ appearance_differences / max(len(pairs), 1)) + 1e-6
    )
    shape_differences = compute_shape_differences(descriptors.positions, normals, flatness, pairs)
    similarity = np.exp(-appearance_differences / rms_difference - shape_differences)
    scaled_normals = normals * flatness[:, None]
    scaled_appearance = appearance * (APPEARANCE_WEIGHT / rms_difference)
    regions = Regions.from_voxels(descriptors.positions, scaled_normals, scaled_appearance, pairs)
    regions = regions.merge_neighbours(PATCH_CRITERION, PATCH_TOLERANCE)
    patch_pairs, edge_counts = contract_graph(
        pairs, np.ones_like(similarity), regions.region_of_part
    )
    mean_similarity = contract_graph(pairs, similarity, regions.region_of_part)[1] / edge_counts
    weights = edge_counts * mean_similarity**2.5
    return regions, build_averaging_matrix(patch_pairs, weights, 0.1 * regions.voxel_counts)


def _compute_context_features(features: Features, averaging: csr_array) -> Features:
    """Return a subset of `features`, smoothed along the surface around each patch."""
    names = [
        name for name in features if name.endswith(("@0", "@2")) or name in (*CHANNELS, "height")
    ]
    table = np.column_stack([features[name] for name in names])
    for _ in range(CONTEXT_STEPS):
        table = averaging @ table
    return {f"{name}@context": values for name, values in zip(names, table.T)}


def _compute_region_features(
    descriptors: VoxelDescriptors, patches: Regions, height: np.ndarray
) -> dict[str, np.ndarray | GroupedColumn]:
    """Return the size, shape and appearance of each larger region that contains each patch."""
    averaged_names = (*CHANNELS[:-1], "height", "scatter@0", "levelness@0", "density")
    values = np.stack([descriptors.features[name] for name in averaged_names]).T
    moments = GroupMoments.from_points(descriptors.positions, values, patches.region_of_part)
    patch_z = patches.mean_features[:, 2]
    features: dict[str, np.ndarray | GroupedColumn] = {}
    for hierarchy, (criterion, tolerances) in HIERARCHIES.items():
        regions = patches.reset_parts()
        for tolerance in tolerances:
            regions = regions.merge_neighbours(criterion, tolerance)
            region_of_patch = regions.region_of_part
            statistics = moments.merge_groups(region_of_patch).compute_statistics()
            thickness, width, length = np.log(statistics.axis_deviations.T + 0.05)
            region_features = dict(zip(averaged_names, statistics.mean.T))
            region_features |= compute_variation_features(statistics.deviation)
            region_features |= {
                "height": np.log1p(64 * region_features["height"].clip(0)),
                "size": np.log(regions.voxel_counts),
                "thickness": thickness,
                "width": width,
                "length": length,
                "fill": np.log(regions.voxel_counts) - width - length,
                "levelness": np.abs(statistics.normal[:, 2]),
                "uprightness": np.abs(statistics.direction[:, 2]),
                "tallness": np.log1p(statistics.max_z - statistics.min_z),
            }
            patch_features: dict[str, np.ndarray | GroupedColumn] = {
                name: GroupedColumn(column, region_of_patch)
                for name, column in region_features.items()
            }
            patch_features["top"] = height + (statistics.max_z.take(region_of_patch) - patch_z) / 64
            patch_features["bottom"] = (
                height + (statistics.min_z.take(region_of_patch) - patch_z) / 64
            )
            features |= {
                f"{name}@{hierarchy}{tolerance}": column for name, column in patch_features.items()
            }
    return features

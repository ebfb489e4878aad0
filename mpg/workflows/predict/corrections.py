"""How later clicks correct the network's classes, and how locks constrain a relabelling."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from mpg.assist.preview import has_lost_support
from mpg.geometry.patches import Patches
from mpg.project import NO_CLASS, Evidence, Prediction, Result, Snapshot
from mpg.workflows.learning import BlockPreview, ProjectPreview

# Away from a click, the preview overrides the network only with this lead in probability.
MIN_OVERRIDE_MARGIN = 0.5


def find_connected_patches(patches: Patches, groups: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Return the (P,) mask of the patches that a path within one group joins to one of `seeds`.

    `groups` (P,) gives each patch a group, or a negative number to exclude it.
    """
    edges = patches.averaging_matrix.tocoo()
    is_kept = (groups[edges.row] == groups[edges.col]) & (groups[edges.row] >= 0)
    graph = coo_array((is_kept[is_kept], (edges.row[is_kept], edges.col[is_kept])), edges.shape)
    _, components = connected_components(graph, directed=False)
    return np.isin(components, components[seeds])


def apply_evidence(
    values: Prediction, evidence: Evidence, block_preview: BlockPreview, preview: ProjectPreview
) -> None:
    """Overwrite the preview's `values` of one block with the network's, except where corrected.

    The preview prevails around each later click that contradicts the network. Elsewhere it does
    only if it has both withdrawn its support since training and clearly prefers another class.
    """
    probabilities, voxel_slice = block_preview.probabilities, block_preview.voxel_slice
    patch_indices, scheme = block_preview.owned_patch_indices, preview.snapshot.scheme
    network_ids = scheme.resolve_ids(evidence.class_id[voxel_slice])
    column_of_class = np.full(scheme.last_id + 1, -1)
    column_of_class[preview.class_ids] = np.arange(len(preview.class_ids))
    columns = column_of_class.take(network_ids, mode="clip")
    support = probabilities.take(patch_indices * probabilities.shape[1] + columns)
    trained_support = evidence.support[voxel_slice].astype(np.float32)
    is_overridden = has_lost_support(trained_support, support)
    is_overridden &= probabilities.max(axis=1)[patch_indices] - support >= MIN_OVERRIDE_MARGIN
    is_overridden |= _find_corrected_voxels(block_preview, columns, trained_support)
    is_kept = (network_ids != NO_CLASS) & (columns >= 0) & ~is_overridden
    np.copyto(values.class_id, network_ids, where=is_kept)
    np.copyto(values.confidence, evidence.confidence[voxel_slice], where=is_kept)


def _find_corrected_voxels(
    block_preview: BlockPreview, network_columns: np.ndarray, trained_support: np.ndarray
) -> np.ndarray:
    """Return the mask of the block's own voxels in regions that a click since training corrects.

    Such a region is connected, and the preview gives it the clicked class while the network does
    not. A patch that was labelled before training had no support for any other class.
    """
    patches, patch_indices = block_preview.patches, block_preview.owned_patch_indices
    preview_columns = block_preview.probabilities.argmax(axis=1)
    voxels, classes = block_preview.get_label_overrides()
    is_correction = (network_columns[voxels] != classes) & (trained_support[voxels] > 0)
    is_correction &= preview_columns[patch_indices[voxels]] == classes
    if not is_correction.any():
        return np.zeros(len(patch_indices), bool)
    seeds = patch_indices[voxels[is_correction]]
    is_disputed = network_columns != preview_columns[patch_indices]
    disputed_counts = np.bincount(patch_indices, is_disputed, len(patches))
    is_candidate = 2 * disputed_counts > patches.voxel_counts
    is_candidate[seeds] = True
    groups = np.where(is_candidate, preview_columns, -1)
    return find_connected_patches(patches, groups, seeds)[patch_indices] & is_disputed


def keep_locked_classes(
    values: Prediction, stored: Result[Prediction], block_preview: BlockPreview, snapshot: Snapshot
) -> None:
    """Restore the `stored` prediction where one block's `values` leave or join a locked class."""
    if not (locked_ids := snapshot.locked_class_ids):
        return
    points = block_preview.block.point_indices[block_preview.block.is_own]
    stored_ids = snapshot.scheme.resolve_ids(stored.look_up(points, "class_id"))
    is_locked = np.isin(stored_ids, locked_ids) | np.isin(values.class_id, locked_ids)
    is_locked &= stored_ids != NO_CLASS
    values.class_id[is_locked] = stored_ids[is_locked]
    values.confidence[is_locked] = stored.look_up(points[is_locked], "confidence")

"""Local clicks, each of which relabels one connected region of a pinned prediction.

The region spreads from the click through the class that is shown there, over the patches that
resemble the clicked one and that are not much more confident. No model is fitted, which is faster
and, on wrong regions of real scans, no less accurate.
"""

from collections.abc import Callable

import numpy as np

from mpg.assist.embedding import DEVIATION_FLOOR, MAX_DEVIATIONS
from mpg.geometry.patches import Patches
from mpg.geometry.working_set import Block, WorkingSet
from mpg.project import Edit, Labelling, Origin, Project, Snapshot, Stroke
from mpg.workflows.learning.preparation import open_scan_working_set
from mpg.workflows.predict.corrections import find_connected_patches

# A patch may join if its cosine similarity to the clicked patch, less both penalties, exceeds this.
MIN_SIMILARITY = 0.6
CONFIDENCE_PENALTY = 2.0  # for each unit of confidence above that of the clicked patch
DISTANCE_PENALTY = 0.008  # for each voxel of distance from the click
MIN_COMPONENT_FRACTION = 0.6  # a region that covers this much of its component takes all of it
POINTS_PER_CHUNK = 2_000_000


def apply_local_click(project: Project, scan_id: int, point: int, class_id: int) -> Edit:
    """Click the point with index `point` and give its region the class too, as one undo step."""
    title = f"Click {project.scheme[class_id].name}"
    click = Stroke(scan_id, np.array([point]), class_id, Origin.CLICK)
    points = select_region(project.snapshot(), scan_id, point, class_id)
    return project.edit(title, [Stroke(scan_id, points, class_id, Origin.STROKE), click])


def select_region(snapshot: Snapshot, scan_id: int, point: int, class_id: int) -> np.ndarray:
    """Return the ascending indices of the points that a click on `point` gives `class_id`.

    There are none if the point has that class already or a locked one. A region ends with the halo
    of the point's block, and never enters another scan.
    """
    entry, seed_points = snapshot.get_scan(scan_id), np.array([point])
    labeller = snapshot.create_labeller(entry)
    seed = labeller(seed_points)
    if seed.class_id[0] in (class_id, *snapshot.locked_class_ids):
        return np.empty(0, np.intp)
    working_set = open_scan_working_set(snapshot, scan_id)
    for files in working_set.find_owning_blocks(seed_points):
        block, patches = files.block, files.patches
        voxels = np.flatnonzero(block.point_indices < entry.point_count)  # not of other tiles
        members = block.point_indices[voxels]
        is_shown = _match_seed(shown := labeller(members), seed)
        shown_patches = patches.patch_of_voxel[voxels[is_shown]]
        _, seed_voxels = block.find_voxels(working_set.compute_keys(seed_points))
        seed_patch = int(patches.patch_of_voxel[seed_voxels[0]])
        average = _create_patch_averager(shown_patches, len(patches))
        confidence = average(shown.confidence[is_shown])
        confidence -= confidence[seed_patch] if seed_patch in shown_patches else seed.confidence[0]
        is_similar = _score_patches(block, patches, seed_patch, confidence) > MIN_SIMILARITY
        if snapshot.look_up_disputed(scan_id, seed_points)[0][0] == class_id:
            model_ids, _ = snapshot.look_up_disputed(scan_id, members[is_shown])
            is_similar |= average(model_ids == class_id) > 0.5
        is_in_region = _grow_region(patches, shown_patches, seed_patch, is_similar)
        points = _find_voxel_points(
            working_set, members[is_in_region[patches.patch_of_voxel[voxels]]]
        )
        return points[_match_seed(labeller(points), seed)]
    return np.empty(0, np.intp)  # the point is not usable


def _match_seed(labelling: Labelling, seed: Labelling) -> np.ndarray:
    """Return the mask of the points that a click on `seed` may relabel.

    They have its class. What the user labelled by hand stays, unless the click is on such a label.
    """
    origins = [Origin.NONE, Origin.IMPORTED]
    if seed.origin[0] not in origins:
        origins = [Origin.STROKE, Origin.ACCEPTED]
    return (labelling.class_id == seed.class_id[0]) & np.isin(labelling.origin, origins)


def _create_patch_averager(
    patch_indices: np.ndarray, patch_count: int
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from (N,) values to their (P,) means by `patch_indices`, 0 where none."""
    counts = np.maximum(np.bincount(patch_indices, minlength=patch_count), 1)
    return lambda values: np.bincount(patch_indices, values, patch_count) / counts


def _score_patches(
    block: Block, patches: Patches, seed_patch: int, excess_confidence: np.ndarray
) -> np.ndarray:
    """Return the (P,) similarity of each patch's features to the seed's, less both penalties."""
    features = patches.features[:].astype(np.float32)
    features -= features.mean(axis=0)
    features /= features.std(axis=0) + DEVIATION_FLOOR
    features = features.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS, out=features)
    lengths = np.sqrt(np.einsum("ij,ij->i", features, features)) + 1e-9
    similarity = np.einsum("ij,j->i", features, features[seed_patch]) / (
        lengths * lengths[seed_patch]
    )
    positions = block.positions[patches.central_voxels]
    distances = np.linalg.norm(positions - positions[seed_patch], axis=1)
    return similarity - CONFIDENCE_PENALTY * excess_confidence - DISTANCE_PENALTY * distances


def _grow_region(
    patches: Patches, shown_patches: np.ndarray, seed_patch: int, is_similar: np.ndarray
) -> np.ndarray:
    """Return the (P,) mask of the region. `shown_patches` has the patch of each eligible voxel.

    A patch with a minority of such voxels joins the region but does not extend it, or the region
    would follow the border between two classes.
    """
    shown_counts = np.bincount(shown_patches, minlength=len(patches))
    is_shown = 2 * shown_counts > patches.voxel_counts
    is_shown[seed_patch] = is_similar[seed_patch] = True
    is_component, is_core = (
        find_connected_patches(patches, np.where(is_candidate, 0, -1), np.array([seed_patch]))
        for is_candidate in (is_shown, is_shown & is_similar)
    )
    if shown_counts[is_core].sum() >= MIN_COMPONENT_FRACTION * shown_counts[is_component].sum():
        is_core = is_component
    return is_core | (~is_shown & (patches.averaging_matrix @ is_core > 0))


def _find_voxel_points(working_set: WorkingSet, members: np.ndarray) -> np.ndarray:
    """Return the ascending indices of all points in the voxels of the point indices `members`."""
    voxel_of_point = working_set.voxel_of_point
    is_selected = np.zeros(working_set.voxel_count + 1, bool)  # the last is for unusable points
    is_selected[voxel_of_point[members]] = True
    chunks = [
        start + np.flatnonzero(is_selected[voxel_of_point[start : start + POINTS_PER_CHUNK]])
        for start in range(0, len(voxel_of_point), POINTS_PER_CHUNK)
    ]
    return np.concatenate(chunks)

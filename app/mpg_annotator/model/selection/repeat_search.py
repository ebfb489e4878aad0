"""The search for the repeats of a stroke in a loaded scan. It runs off the GUI thread.

Import this module only when it is needed, as it would delay the window's start.
"""

from dataclasses import dataclass

import numpy as np

from mpg.geometry.walls import Wall
from mpg.imaging.feature_store import load_image_features, read_voxel_image_features
from mpg.progress import Listener, Progress
from mpg.project import Origin, Snapshot, Stroke
from mpg.selection.elevations import GetFeatures, WallPoints
from mpg.selection.regions import find_nearest_wall
from mpg.selection.repeats import SEARCH_DISTANCE, find_repeats
from mpg.selection.view_image import compute_scan_colours
from mpg.workflows.learning.preparation import open_scan_working_set
from mpg_annotator.model.pointcloud.oriented_box import OrientedBox
from mpg_annotator.model.pointcloud.point_cloud import PointCloud
from mpg_annotator.model.pointcloud.wall_outlines import WallOutlines
from mpg_annotator.model.selection.object_selection import iter_points_in_region, list_walls

MAX_SAMPLE_POINTS = 1_000_000
MAX_EXAMPLE_POINTS = 100_000
THINNED_GAP_FACTOR = 1.5  # random thinning leaves gaps that are wider than its mean spacing
SLAB_DEPTH = 12.0  # metres to either side of the wall, which allows for a bend in the street
MAX_LABELLED_FRACTION = 0.5  # a repeat with more of the user's labels is not proposed


@dataclass(frozen=True, eq=False)
class ProposedRepeat:
    """The points of one repeat that have no click or stroke."""

    point_indices: np.ndarray
    outline: np.ndarray  # (4, 3) world positions of the corners of its rectangle
    is_likely: bool


def propose_repeats(
    snapshot: Snapshot,
    cloud: PointCloud,
    stroke: Stroke,
    outlines: WallOutlines | None,
    listener: Listener,
    *,
    uses_image_features: bool,
) -> list[ProposedRepeat]:
    """Return the unlabelled repeats of `stroke`. Raises `LabelError` if it is not one object.

    `uses_image_features` requires that the scan is prepared.
    """
    walls = list_walls(cloud, outlines, cloud.origin)
    step = 1 + len(stroke.point_indices) // MAX_EXAMPLE_POINTS
    example_xyz = cloud.get_local_xyz(stroke.point_indices[::step])
    point_indices, spacing = _sample_wall(cloud, example_xyz, walls)
    colours = compute_scan_colours(cloud.scan, point_indices)
    get_features = _open_features(snapshot, cloud, point_indices) if uses_image_features else None
    points = WallPoints(cloud.get_local_xyz(point_indices), colours, spacing, get_features)
    repeats, proposals = find_repeats(example_xyz, points, walls), []
    for done_count, repeat in enumerate(repeats):
        listener(Progress("Finding the repeats", done_count, len(repeats)))
        chunks = iter_points_in_region(cloud, repeat.region, cloud.origin)
        indices = np.sort(np.concatenate([np.empty(0, np.uint32), *chunks]))
        class_ids, origins = snapshot.labels[cloud.id].look_up(indices)
        if np.count_nonzero(class_ids) < MAX_LABELLED_FRACTION * len(indices):
            is_manual = np.isin(origins, (Origin.CLICK, Origin.STROKE))
            outline = repeat.region.outline + cloud.origin
            proposals.append(ProposedRepeat(indices[~is_manual], outline, repeat.is_likely))
    return proposals


def _open_features(
    snapshot: Snapshot, cloud: PointCloud, point_indices: np.ndarray
) -> GetFeatures | None:
    """Return the reader of the image features of `point_indices`, or None if some are missing."""
    working_set = open_scan_working_set(snapshot, cloud.id)
    voxels = working_set.voxel_of_point[point_indices].clip(0)
    block_indices = np.unique(working_set.find_block_indices(voxels))
    if any(load_image_features(working_set.blocks[index]) is None for index in block_indices):
        return None
    return lambda rows: read_voxel_image_features(working_set, voxels[rows])


def _sample_wall(
    cloud: PointCloud, example_xyz: np.ndarray, walls: list[Wall]
) -> tuple[np.ndarray, float]:
    """Return the indices and spacing of evenly spread points along the wall of `example_xyz`."""
    wall = find_nearest_wall(walls, example_xyz)
    assert wall is not None, "a cloud always has its main wall"
    centre, normal = example_xyz.mean(axis=0) + cloud.origin, np.array([*wall.normal, 0])
    slab = OrientedBox.from_plane(centre, normal, (-SLAB_DEPTH, SLAB_DEPTH), SEARCH_DISTANCE)
    grid, cell_mask = cloud.lod_grid, cloud.find_cells_in([slab])
    spacing = cloud.spacing / 4
    while True:  # Dense cells are thinned first.
        fractions = cell_mask * np.minimum((grid.spacings / spacing) ** 2, 1)
        if fractions @ grid.point_counts <= MAX_SAMPLE_POINTS:
            point_indices = grid.get_point_indices(0, grid.compute_level_count(fractions))
            return point_indices, max(cloud.spacing, THINNED_GAP_FACTOR * spacing)
        spacing *= 1.2

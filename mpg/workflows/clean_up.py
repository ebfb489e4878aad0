"""Absorbing the small connected components of a labelling into their surroundings."""

import math
from collections import defaultdict

import numpy as np

from mpg.geometry.components import Components, find_components
from mpg.progress import Listener, Progress, ignore_event
from mpg.project import NO_CLASS, Origin, ScanEntry, Snapshot, Stroke
from mpg.workflows.learning.resolution import measure_scan
from mpg.workflows.requests import DEFAULT_MAX_AREA

CELL_VOXELS = 1.25  # a cell is a little larger than a voxel, so that a surface has no gaps
MAX_SMALL_PART_CELLS = 20  # finer cells would break a sparsely scanned surface into small parts


def get_cell_size(snapshot: Snapshot, entry: ScanEntry) -> float:
    """Return the size in metres of the cells that decide which points of a scan are connected."""
    return CELL_VOXELS * measure_scan(snapshot.paths, entry).natural_size


def plan_absorption(
    snapshot: Snapshot,
    entry: ScanEntry,
    max_area: float = DEFAULT_MAX_AREA,
    class_id: int | None = None,
    listener: Listener = ignore_event,
) -> tuple[list[Stroke], int]:
    """Return the strokes that absorb components under `max_area` square metres, and their number.

    Each takes the class that it touches most. With `class_id`, only that class's are absorbed.
    Components that hold a manual label or a locked class, or touch nothing larger, stay.
    """
    scan, labeller = snapshot.paths.open_scan(entry), snapshot.create_labeller(entry)

    def get_class_ids(points: np.ndarray) -> np.ndarray:
        """Return the final classes of ascending `points`, and report the pass's progress."""
        listener(Progress("Finding small parts", int(points.max(initial=0)), len(scan)))
        return labeller(points).class_id

    cell_size = max(get_cell_size(snapshot, entry), math.sqrt(max_area / MAX_SMALL_PART_CELLS))
    components = find_components(scan, get_class_ids, cell_size)
    is_small = components.areas < max_area
    is_small &= ~np.isin(components.class_ids, snapshot.locked_class_ids)
    if class_id is not None:
        is_small &= components.class_ids == class_id
    labels = snapshot.labels[entry.id]
    labels = labels[labels.origin != Origin.ACCEPTED]
    labelled = components.look_up(scan.xyz[labels.point_indices], labels.class_id)
    is_small[labelled[labelled >= 0]] = False
    new_class_ids = _choose_surrounding_classes(components, is_small)
    is_absorbed = (new_class_ids != NO_CLASS) & (new_class_ids != components.class_ids)
    chunks = defaultdict(list)
    for points, members in components.iter_points(scan, get_class_ids, is_absorbed):
        for new_id in np.unique(new_class_ids[members]).tolist():
            chunks[new_id].append(points[new_class_ids[members] == new_id])
    strokes = [
        Stroke(entry.id, np.concatenate(parts), new_id, Origin.ACCEPTED)
        for new_id, parts in chunks.items()
    ]
    return strokes, int(is_absorbed.sum())


def _choose_surrounding_classes(components: Components, is_small: np.ndarray) -> np.ndarray:
    """Return each component's class after absorption, or `NO_CLASS` if none reaches it.

    Classes spread inwards in rounds, so that a cluster of small components is absorbed too.
    """
    class_ids = np.where(is_small, NO_CLASS, components.class_ids)
    small, other = components.list_contacts(is_small).T
    while (is_voting := (class_ids[small] == NO_CLASS) & (class_ids[other] != NO_CLASS)).any():
        pairs = small[is_voting].astype(np.int64) << 16 | class_ids[other[is_voting]]
        pairs, votes = np.unique(pairs, return_counts=True)
        pairs = pairs[np.lexsort((-votes, pairs >> 16))]
        winners = pairs[np.diff(pairs >> 16, prepend=-1) != 0]
        class_ids[winners >> 16] = winners & 0xFFFF
    return class_ids

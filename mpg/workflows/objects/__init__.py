"""Objects: the instances of chosen classes, such as each window of a street."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from mpg.errors import ScanError
from mpg.progress import Listener, Progress, ignore_event
from mpg.project import ScanEntry, Snapshot
from mpg.scans import Scan
from mpg.scans.frame import Frame
from mpg.scans.tiling import AdjacencyLimits, find_adjacent_tiles
from mpg.workflows.objects.cells import get_core_mask
from mpg.workflows.objects.classes import (
    get_class_choices,
    is_opening,
    set_class_split,
    set_object_classes,
)
from mpg.workflows.objects.detection import Membership, TileGroup
from mpg.workflows.objects.edits import merge_objects, split_object
from mpg.workflows.objects.ids import assign_ids, reset_ids
from mpg.workflows.objects.records import ScanObject

__all__ = [
    "ObjectSet",
    "ScanObject",
    "find_objects",
    "merge_objects",
    "reset_ids",
    "set_class_split",
    "set_object_classes",
    "split_object",
]

TILE_LIMITS = AdjacencyLimits(
    max_gap=1.0, max_gap_fraction=0.0, max_overlap_fraction=0.3, max_neighbour_count=12
)


@dataclass(frozen=True, eq=False)
class ObjectSet:
    """The objects of a snapshot, and the points that belong to them."""

    objects: tuple[ScanObject, ...]  # by ascending id
    class_ids: frozenset[int]  # the classes that were split
    frames: Mapping[int, Frame]  # by scan id
    memberships: Mapping[int, Membership]  # by scan id; their numbers are object ids

    def select_objects(self, scan_ids: Collection[int]) -> list[ScanObject]:
        """Return the objects that have points in any of the scans `scan_ids`."""
        memberships = (self.memberships[key] for key in self.memberships.keys() & scan_ids)
        object_ids = set().union(*(np.unique(item.object_numbers).tolist() for item in memberships))
        return [scan_object for scan_object in self.objects if scan_object.id in object_ids]

    def get_instance_ids(
        self, scan_id: int, scan: Scan, points: np.ndarray, class_ids: np.ndarray
    ) -> np.ndarray:
        """Return the uint32 object id, or 0, of (N,) indices `points` with final `class_ids`."""
        if (membership := self.memberships.get(scan_id)) is None:
            return np.zeros(len(points), np.uint32)
        xyz = scan.xyz.take(points, axis=0)
        rows = membership.index.find_rows(xyz, class_ids)
        is_member = (rows >= 0) & scan.usable[points] & get_core_mask(scan, xyz)
        instance_ids = np.zeros(len(points), np.uint32)
        instance_ids[is_member] = membership.object_numbers[rows[is_member]]
        return instance_ids


def find_objects(
    snapshot: Snapshot,
    scan_ids: Collection[int] | None = None,
    *,
    include_adjacent: bool = False,
    listener: Listener = ignore_event,
) -> ObjectSet:
    """Find the objects in the final labelling of `scan_ids`, or of all scans.

    An object is whole across those scans that are adjacent tiles; `include_adjacent` adds the
    tiles that are connected to them. Unreadable scans are skipped. An object keeps its id from one
    call to the next. This reads every point, so do not call it on the GUI thread.
    """
    requested_ids = set(snapshot.labels if scan_ids is None else scan_ids)
    entries, frames, bounds = [], {}, []
    for entry in snapshot.scans:
        has_classes = (
            entry.prediction_name or snapshot.get_pin(entry.id) or len(snapshot.labels[entry.id])
        )
        if has_classes and (include_adjacent or entry.id in requested_ids):
            with suppress(ScanError):
                scan = snapshot.paths.open_scan(entry, listener)
                entries.append(entry)
                frames[entry.id] = scan.frame
                bounds.append(scan.core_bounds + scan.frame.origin)
    objects: list[ScanObject] = []
    memberships: dict[int, Membership] = {}
    group_of_scan = {}
    for group_index, group in enumerate(_group_adjacent_scans(entries, np.array(bounds))):
        if requested_ids.isdisjoint(entry.id for entry in group):
            continue
        listener(Progress("Finding objects", len(memberships), len(entries)))
        group_objects, group_memberships = TileGroup(snapshot, group, listener).find_objects()
        for scan_id, membership in group_memberships.items():
            membership.object_numbers[:] += len(objects)
            memberships[scan_id], group_of_scan[scan_id] = membership, group_index
        objects += group_objects
    listener(Progress("Finding objects", len(entries), len(entries)))
    origins = {scan_id: frame.origin for scan_id, frame in frames.items()}
    ids = assign_ids(snapshot.paths, objects, origins, group_of_scan)
    for membership in memberships.values():
        membership.object_numbers[:] = ids[membership.object_numbers]
    objects = [replace(objects[index], id=int(ids[index])) for index in np.argsort(ids)]
    choices, found_ids = get_class_choices(snapshot), {item.class_id for item in objects}
    class_ids = frozenset(
        label_class.id
        for label_class in snapshot.scheme
        if choices.get(label_class.id, label_class.id in found_ids or is_opening(label_class.name))
    )
    return ObjectSet(tuple(objects), class_ids, frames, memberships)


def _group_adjacent_scans(
    entries: Sequence[ScanEntry], bounds: np.ndarray
) -> list[list[ScanEntry]]:
    """Group the scans whose (N, 2, 3) absolute `bounds` adjoin, directly or through others."""
    groups = DisjointSet(range(len(entries)))
    for index in range(len(entries)):
        for other_index in find_adjacent_tiles(bounds, index, TILE_LIMITS):
            groups.merge(index, other_index)
    return [[entries[index] for index in group] for group in sorted(map(sorted, groups.subsets()))]

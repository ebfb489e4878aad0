"""The user's splits and merges. They are stored as geometry, so they outlast a new prediction."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import cKDTree

from mpg.errors import LabelError
from mpg.project import Edit, Project
from mpg.workflows.objects.grouping import CellGrouper, Part
from mpg.workflows.objects.records import ScanObject

EDIT_KEY_PREFIX = "object_edit."  # each edit is a setting of its own, numbered from 1
MAX_ANCHOR_DISTANCE = 0.5  # metres; an edit does not apply if no object is that near its anchor


@dataclass(frozen=True, eq=False)
class ObjectEdit:
    """Merges the objects at `anchors` or, if it has a `cut`, splits the object at its anchor."""

    scan_ids: list[int]  # of each anchor
    anchors: np.ndarray  # (A, 3) local metres
    cut: np.ndarray | None  # (2, 3): a point of the cutting plane, and its normal


def merge_objects(project: Project, objects: Sequence[ScanObject]) -> Edit:
    """Make one object of `objects`, as one undo step. It takes the class that has most of it."""
    object_ids = sorted({scan_object.id for scan_object in objects})
    if len(object_ids) < 2:
        raise LabelError(f"A merge needs at least two objects; got the ids {object_ids}.")
    return _store_edit(project, f"Merge objects {', '.join(map(str, object_ids))}", objects, None)


def split_object(project: Project, scan_object: ScanObject, line: ArrayLike) -> Edit:
    """Cut an object along `line`, two (along, z) positions in its plane, as one undo step."""
    start, end = np.asarray(line, float)
    sides = (scan_object.outline - start) @ (start[1] - end[1], end[0] - start[0])
    if not sides.min() < 0 < sides.max():
        raise LabelError(
            f"The line from {start.round(2)} to {end.round(2)} does not cross object "
            f"{scan_object.id}. Draw it across the object."
        )
    first, second = scan_object.to_local(np.array([start, end]))
    normal = np.cross(second - first, [*scan_object.normal, 0])
    cut = [first.tolist(), normal.tolist()]
    return _store_edit(project, f"Split object {scan_object.id}", [scan_object], cut)


def _store_edit(
    project: Project, title: str, objects: Sequence[ScanObject], cut: list[list[float]] | None
) -> Edit:
    """Store an edit of `objects` under the next free key."""
    stored = {
        "scan_ids": [scan_object.scan_id for scan_object in objects],
        "anchors": [scan_object.anchor.tolist() for scan_object in objects],
        "cut": cut,
    }
    number = 1 + sum(name.startswith(EDIT_KEY_PREFIX) for name in project.settings)
    return project.edit(title, settings={f"{EDIT_KEY_PREFIX}{number:06}": stored})


def read_edits(settings: Mapping[str, Any]) -> Iterator[ObjectEdit]:
    """Yield the stored edits in order, without malformed ones."""
    for name in sorted(name for name in settings if name.startswith(EDIT_KEY_PREFIX)):
        with suppress(LookupError, TypeError, ValueError):
            stored = settings[name]
            scan_ids = list(map(int, stored["scan_ids"]))
            anchors = np.asarray_chkfinite(stored["anchors"], float).reshape(len(scan_ids), 3)
            cut = None if stored["cut"] is None else np.array(stored["cut"], float).reshape(2, 3)
            yield ObjectEdit(scan_ids, anchors, cut)


def apply_edits(
    parts: list[Part],
    edits: Sequence[ObjectEdit],
    grouper: CellGrouper,
    offsets: Mapping[int, np.ndarray],
) -> list[Part]:
    """Return `parts` after `edits`. `offsets` has each scan's origin among the cells, by id."""
    edits = [edit for edit in edits if edit.scan_ids and offsets.keys() >= set(edit.scan_ids)]
    if not (edits and parts):
        return parts
    owners, positions = grouper.label_rows(parts), grouper.cells.positions
    owned_rows = np.flatnonzero(owners >= 0)
    tree, part_by_index = cKDTree(positions[owned_rows]), dict(enumerate(parts))
    next_index = len(parts)
    for edit in edits:
        origins = np.array([offsets[scan_id] for scan_id in edit.scan_ids])
        distances, nearest = tree.query(edit.anchors + origins)
        indices = np.unique(owners[owned_rows[nearest[distances < MAX_ANCHOR_DISTANCE]]]).tolist()
        if not indices:
            continue
        rows = np.concatenate([part_by_index.pop(index).rows for index in indices])
        is_beyond = np.zeros(len(rows), bool)
        if edit.cut is not None:
            is_beyond = (positions[rows] - origins[0] - edit.cut[0]) @ edit.cut[1] > 0
        for side_rows in filter(len, (rows[is_beyond], rows[~is_beyond])):
            part_by_index[next_index], owners[side_rows] = (
                grouper.create_part(side_rows),
                next_index,
            )
            next_index += 1
    return list(part_by_index.values())

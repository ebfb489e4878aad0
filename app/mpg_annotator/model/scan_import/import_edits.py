"""The edits that import the classes of scan files as labels, or remove an import."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from mpg.project import Edit, Origin, Project, Scheme, Stroke
from mpg.project.pins import get_locked_ids, get_pin
from mpg.workflows.finishing import check_no_locked_class, create_pin_edit
from mpg.workflows.label_import import (
    build_import_erasures,
    exclude_manual_points,
    has_imported_labels,
)
from mpg_annotator.model.scan_import.source_classes import ClassSummary, SourceClass


def build_label_strokes(
    project: Project,
    summaries: Mapping[int, ClassSummary],
    points_by_scan: Mapping[int, Mapping[int, np.ndarray]],
    class_ids: Mapping[SourceClass, int],
    *,
    is_protected: bool,
) -> list[Stroke]:
    """Build a stroke for the points of each scan and mapped code, except those labelled by hand."""
    return [
        Stroke(
            scan_id,
            exclude_manual_points(project, scan_id, points_by_code[source.code]),
            class_ids[source],
            Origin.PROTECTED if is_protected else Origin.IMPORTED,
        )
        for scan_id, points_by_code in points_by_scan.items()
        for source in filter(class_ids.get, summaries[scan_id].point_counts)
    ]


def check_import_replaceable(project: Project, scan_ids: Iterable[int]) -> None:
    """Raise `LabelError` if a class is locked and one of `scan_ids` has imported classes."""
    if get_locked_ids(project.settings, project.scheme) and any(
        _is_reviewed(project, scan_id) or has_imported_labels(project, scan_id)
        for scan_id in scan_ids
    ):
        check_no_locked_class(project, "replace a file's classes")


def _is_reviewed(project: Project, scan_id: int) -> bool:
    """Return whether the scan shows a field of its file as its prediction."""
    pin = get_pin(project.settings, scan_id)
    return bool(pin and pin.field)


def create_import_edit(
    project: Project,
    title: str,
    scan_ids: Collection[int],
    strokes: Sequence[Stroke] = (),
    scheme: Scheme | None = None,
) -> Edit | None:
    """Return the edit that replaces the scans' imported labels and reviews by `strokes`.

    Returns None if there is nothing to change. Raises `LabelError` if a lock forbids it.
    """
    check_import_replaceable(project, scan_ids)
    reviewed_ids = [scan_id for scan_id in scan_ids if _is_reviewed(project, scan_id)]
    strokes = [*build_import_erasures(project, scan_ids), *strokes]
    if not (strokes or reviewed_ids):
        return None
    return create_pin_edit(project, title, dict.fromkeys(reviewed_ids), strokes, scheme)

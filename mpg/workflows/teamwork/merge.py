"""Merging another project's work into this one, as one undo step."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mpg.errors import LabelError
from mpg.progress import Listener, Notice, ignore_event
from mpg.project import NO_CLASS, Origin, Project, ScanEntry, Stroke
from mpg.project.labels import Labels
from mpg.project.pins import get_pin_key
from mpg.workflows.finishing import check_no_locked_class
from mpg.workflows.teamwork.ancestry import MERGE_RECORD_KEY, MergeRecord
from mpg.workflows.teamwork.plan import Conflict, MergePlan, plan_merge


def merge_project(
    project: Project,
    other: Path | str,
    *,
    prefer_theirs: bool = False,
    listener: Listener = ignore_event,
) -> MergePlan:
    """Merge the project in the directory `other` into `project` as one undo step.

    Conflicts keep this project's labels unless `prefer_theirs`. The returned plan lists them.
    """
    _check_can_merge(project)
    edits, removed_scans = project.history.undo_stack, project.removed_scans.values()
    plan = plan_merge(project.snapshot(), edits, removed_scans, Path(other), listener)
    apply_merge(project, plan, plan.conflicts if prefer_theirs else ())
    for note in plan.notes:
        listener(Notice(note))
    return plan


def _check_can_merge(project: Project) -> None:
    """Raise `LabelError` if an audit or a class lock would reject merged labels."""
    project.check_no_open_audit()
    check_no_locked_class(project, "merge a project")


def apply_merge(project: Project, plan: MergePlan, accepted: Collection[Conflict] = ()) -> None:
    """Apply `plan` as one undo step, with their labels for the `accepted` conflicts.

    Raises `LabelError` if `project` has been edited since `plan` was made, or has a locked class.
    """
    if project.revision != plan.revision:
        raise LabelError(f"The labels changed while {plan.source_name} was read. Merge it again.")
    _check_can_merge(project)
    with project.commit_atomically():
        new_ids = {
            entry: project.add_scan(entry.path, entry.orientation).id for entry in plan.new_scans
        }

        def get_scan_id(entry: ScanEntry) -> int:
            """Return the id that a scan of `plan` has in `project`."""
            return new_ids.get(entry, entry.id)

        changes = [*plan.changes.items(), *((c.entry, c.their_labels) for c in accepted)]
        strokes = [
            stroke
            for entry, labels in changes
            for stroke in _split_into_strokes(get_scan_id(entry), labels)
        ]
        record = MergeRecord(
            {get_scan_id(entry): keys for entry, keys in plan.edit_keys.items()},
            plan.class_ids,
            {get_scan_id(entry): state for entry, state in plan.finished_scans.items()},
        )
        settings: dict[str, Any] = {MERGE_RECORD_KEY: record.to_json()}
        for entry, pin in plan.pins.items():
            settings[get_pin_key(get_scan_id(entry))] = pin.to_json()
            # As in `create_pin_edit`, an empty stroke marks the scan as changed by this edit.
            strokes.append(Stroke(get_scan_id(entry), np.empty(0, int), NO_CLASS, Origin.NONE))
            # No preview predicts a done scan, but audits need it to have a complete prediction.
            current = project.scans[get_scan_id(entry)]
            lacks_prediction = current.has_partial_prediction or not current.prediction_name
            if lacks_prediction and current.id in record.done_states and pin.field is None:
                project.commit_results([(current.id, "prediction", pin.result_name)])
        scheme = None if plan.scheme.classes == project.scheme.classes else plan.scheme
        if strokes or scheme or record.edit_keys or record.done_states:
            project.edit(
                f"Merge {plan.source_name}",
                strokes,
                scheme,
                settings=settings,
                finished_scan_ids=record.done_states,
            )


def _split_into_strokes(scan_id: int, labels: Labels) -> Iterator[Stroke]:
    """Yield one stroke for each combination of class and origin in `labels`."""
    keys = labels.class_id.astype(np.int32) * len(Origin) + labels.origin
    for key in np.flatnonzero(np.bincount(keys)).tolist():
        class_id, origin = divmod(key, len(Origin))
        yield Stroke(scan_id, labels.point_indices[keys == key], class_id, Origin(origin))

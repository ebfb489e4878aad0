"""Finishing a labelling: freezing or reverting predictions, and locking classes.

Each function makes one undo step. `regions` makes clicks local, and `initial_prediction` pins the
classes of a file.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from mpg.errors import LabelError
from mpg.project import NO_CLASS, Edit, Origin, Project, Scheme, Stroke
from mpg.project.edit_validation import create_lock_error
from mpg.project.pins import (
    LOCKED_CLASSES_KEY,
    Pin,
    get_locked_ids,
    get_pin,
    get_pin_key,
    get_previous_name,
)
from mpg.workflows.result_commit import predates_lock


def freeze_predictions(project: Project, scan_ids: Iterable[int]) -> Edit:
    """Start Finish mode: the scans keep their classes and confidences, whatever models predict.

    Raises `LabelError` if a scan has no complete prediction.
    """
    pins = {}
    for entry in map(project.scans.__getitem__, scan_ids):
        if pin := get_pin(project.settings, entry.id):
            pins[entry.id] = pin
        elif entry.prediction_name is None:
            raise LabelError(
                f"{entry.name} has no prediction to freeze. Click points of two classes, and let "
                "the preview finish."
            )
        else:
            entry.check_prediction_complete()
            pins[entry.id] = Pin(entry.prediction_name)
    return project.record_edit(create_pin_edit(project, "Start Finish mode", pins))


def unfreeze_predictions(project: Project, scan_ids: Iterable[int]) -> Edit:
    """End Finish mode or a review, so that the scans are relabelled from all current labels."""
    pinned_ids = [scan_id for scan_id in scan_ids if get_pin(project.settings, scan_id)]
    return project.record_edit(
        create_pin_edit(project, "End Finish mode", dict.fromkeys(pinned_ids))
    )


def revert_relabelling(project: Project, scan_ids: Iterable[int]) -> Edit:
    """Restore the predictions from before the last relabelling, and freeze them. Labels stay.

    Raises `LabelError` if none of the scans can be reverted, or a class has been locked since.
    """
    pins = {}
    for entry in map(project.scans.__getitem__, scan_ids):
        previous_name = get_previous_name(project.settings, entry.id)
        if previous_name and not get_pin(project.settings, entry.id):
            if predates_lock(project, entry.prediction_name):
                check_no_locked_class(project, "revert a relabelling from before the lock")
            pins[entry.id] = Pin(previous_name)
    if not pins:
        raise LabelError("There is no relabelling to revert. Undo reverts your own edits.")
    return project.record_edit(create_pin_edit(project, "Revert the relabelling", pins))


def set_class_locked(project: Project, class_id: int, is_locked: bool) -> Edit:
    """Lock or unlock a class. No relabelling changes a locked class, and no edit takes from it."""
    title = f"{'Lock' if is_locked else 'Unlock'} {project.scheme[class_id].name}"
    other_ids = set(get_locked_ids(project.settings, project.scheme)) - {class_id}
    locked_ids = sorted(other_ids | {class_id} if is_locked else other_ids)
    return project.edit(title, settings={LOCKED_CLASSES_KEY: locked_ids or None})


def check_no_locked_class(project: Project, purpose: str) -> None:
    """Raise `LabelError` if a class is locked. `purpose` completes the remedy's sentence."""
    for class_id in get_locked_ids(project.settings, project.scheme):
        raise create_lock_error(project.scheme[class_id], purpose)


def check_no_new_labels_in_finish_mode(project: Project, revision: int) -> None:
    """Raise `LabelError` if an edit after `revision` has labelled a scan that is pinned.

    A batch run would export that scan with only the labelled points changed.
    """
    new_edits = (edit for edit in project.history.undo_stack if edit.id > revision)
    for stroke in (stroke for edit in new_edits for stroke in edit.strokes):
        if get_pin(project.settings, stroke.scan_id):
            raise LabelError(
                f"{project.scans[stroke.scan_id].name} is in Finish mode, so new clicks and labels "
                "would not relabel it. Open the project in the window, and either click there or "
                "leave Finish mode (Ctrl+F) and run this again."
            )


def create_pin_edit(
    project: Project,
    title: str,
    pins: Mapping[int, Pin | None],
    strokes: Iterable[Stroke] = (),
    scheme: Scheme | None = None,
) -> Edit:
    """Return the edit that sets or removes `pins`, by scan id, with any `strokes` and `scheme`.

    Raises `LabelError` if that ends a review while a class is locked.
    """
    for scan_id, pin in pins.items():
        if (old_pin := get_pin(project.settings, scan_id)) and old_pin.field and old_pin != pin:
            check_no_locked_class(project, "replace a file's classes")
    # With an empty stroke, the project refuses the edit and its undoing on a scan that is done.
    no_points = np.empty(0, np.uint32)
    empty_strokes = (Stroke(scan_id, no_points, NO_CLASS, Origin.NONE) for scan_id in pins)
    settings = {get_pin_key(scan_id): pin and pin.to_json() for scan_id, pin in pins.items()}
    changes = project.plan_setting_changes(settings)
    return Edit(title, (*empty_strokes, *strokes), scheme, settings=changes)

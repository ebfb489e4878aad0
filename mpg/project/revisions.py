"""Which edits make the preview relabel the scans, and which it learns from only later."""

from collections.abc import Mapping, Sequence

from mpg.project.classes import NO_CLASS
from mpg.project.edits import Edit
from mpg.project.labels import Labels, Origin
from mpg.project.pins import is_pin_or_lock_key

STARTING_MODEL_KEY = "starting_model"  # the only undoable setting that models depend on
RELABELLING_ORIGINS = (Origin.CLICK, Origin.IMPORTED, Origin.PROTECTED)


def find_equivalent_revisions(undo_stack: Sequence[Edit]) -> frozenset[int]:
    """Return the revisions whose predictions are still valid after the edits of `undo_stack`.

    They are those from the last relabelling edit on. A stroke is no such edit: it changes only its
    own points, and the models learn from it with the next click or training.
    """
    revisions = []
    for index in reversed(range(len(undo_stack))):
        revisions.append(undo_stack[index].id)
        if _requires_relabelling(undo_stack, index):
            return frozenset(revisions)
    return frozenset([0, *revisions])


def find_last_constraint_revision(undo_stack: Sequence[Edit]) -> int:
    """Return the id of the last edit that changed a pin or a class lock, or 0."""
    edits = (edit for edit in reversed(undo_stack) if any(map(is_pin_or_lock_key, edit.settings)))
    return next((edit.id for edit in edits), 0)


def find_first_label_revisions(
    undo_stack: Sequence[Edit], labels: Mapping[int, Labels]
) -> dict[int, int]:
    """Return the id of the edit that first labelled each scan that has `labels`, by scan id."""
    remaining_ids = {scan_id for scan_id, scan_labels in labels.items() if len(scan_labels)}
    revisions = {}
    for edit in undo_stack:
        if not remaining_ids:
            break
        for stroke in edit.strokes:
            is_labelling = stroke.class_id != NO_CLASS and len(stroke.point_indices)
            if is_labelling and stroke.scan_id in remaining_ids:
                remaining_ids.remove(stroke.scan_id)
                revisions[stroke.scan_id] = edit.id
    return revisions


def _requires_relabelling(edits: Sequence[Edit], index: int) -> bool:
    """Return whether `edits[index]` changes clicks, imports or the model, or removes a class."""
    edit = edits[index]
    if edit.overwrites_clicks or STARTING_MODEL_KEY in edit.settings:
        return True
    if any(stroke.origin in RELABELLING_ORIGINS for stroke in edit.strokes):
        return True
    if edit.scheme is None:
        return False
    earlier_schemes = (edits[earlier].scheme for earlier in reversed(range(index)))
    earlier_classes = next((scheme for scheme in earlier_schemes if scheme is not None), ())
    return not {row.id for row in earlier_classes} <= {row.id for row in edit.scheme}

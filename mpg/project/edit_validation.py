"""The rules for edits: what must exist, and what done scans, audits and class locks forbid."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mpg.errors import LabelError
from mpg.project.audits import Audit
from mpg.project.classes import NO_CLASS, LabelClass, Scheme
from mpg.project.edits import Edit
from mpg.project.history import History
from mpg.project.labels import Labels, Origin, Stroke
from mpg.project.pins import Settings, get_locked_ids, get_pin
from mpg.project.revisions import RELABELLING_ORIGINS
from mpg.project.snapshot import ProjectPaths, ScanEntry


def check_no_open_audit(open_audit: Audit | None) -> None:
    """Raise `LabelError` unless `open_audit` is None."""
    if open_audit:
        raise LabelError(
            f"An audit is open, with {len(open_audit.pending_indices):,} questions left, so the "
            "labelling is frozen. Answer them, or end the audit."
        )


def create_lock_error(locked_class: LabelClass, purpose: str = "change its points") -> LabelError:
    """Return the error for an edit that a lock forbids. `purpose` completes the remedy."""
    return LabelError(f"The class {locked_class.name} is locked. Unlock it to {purpose}.")


class _RestrictedStroke(NamedTuple):
    """A stroke without the points that it may not change."""

    stroke: Stroke
    blocking_id: int = NO_CLASS  # a locked class whose points were excluded
    overwrites_clicks: bool = False


@dataclass(frozen=True)
class EditValidator:
    """Checks edits against a project's current state. Each refusal raises `LabelError`."""

    paths: ProjectPaths
    scans: Mapping[int, ScanEntry]
    history: History
    settings: Settings
    open_audit: Audit | None

    def validate_edit(self, edit: Edit) -> Edit:
        """Return the new `edit` without protected and locked points, with `overwrites_clicks` set.

        The locks must leave some point, and every click: a dropped click would go unnoticed.
        """
        scheme = self.history.scheme if edit.scheme is None else edit.scheme
        locked_ids = get_locked_ids(self.settings, self.history.scheme)
        self._check_scheme(scheme, locked_ids)
        for stroke in edit.strokes:
            self._check_stroke(stroke, scheme)
        rows = [self._restrict_stroke(stroke, locked_ids) for stroke in edit.strokes]
        has_points = any(len(row.stroke.point_indices) for row in rows)
        for row in rows:
            if row.blocking_id and (row.stroke.origin == Origin.CLICK or not has_points):
                raise create_lock_error(scheme[row.blocking_id])
        return replace(
            edit,
            strokes=tuple(row.stroke for row in rows),
            overwrites_clicks=any(row.overwrites_clicks for row in rows),
        )

    def check_not_frozen(self, edit: Edit, next_scheme: Scheme) -> None:
        """Check that applying or reverting `edit` alters no done or audited scan.

        During an audit a class can be added, renamed or recoded, but not merged or deleted.
        """
        scan_ids = {stroke.scan_id for stroke in edit.strokes}
        self._check_scans_editable(scan_ids.difference(edit.finished_scan_ids))
        if edit.settings or edit.finished_scan_ids:
            check_no_open_audit(self.open_audit)
        if self.open_audit:
            scheme = self.history.scheme
            changed_ids = scheme.find_remapped_ids(next_scheme)
            if any(class_id <= scheme.last_id for class_id in changed_ids):
                check_no_open_audit(self.open_audit)

    def _check_scheme(self, next_scheme: Scheme, locked_ids: list[int]) -> None:
        """Check that `next_scheme` derives from the current one, and keeps `locked_ids`."""
        scheme = self.history.scheme
        if next_scheme.last_id < scheme.last_id:  # it would drop classes, or reuse their ids
            raise LabelError("The classes have changed meanwhile. Try again.")
        for class_id in locked_ids:
            if class_id not in next_scheme:
                raise create_lock_error(scheme[class_id], "merge or delete it")

    def _check_scans_editable(self, scan_ids: Iterable[int]) -> None:
        """Check that none of `scan_ids` is marked as done or frozen by an audit."""
        for entry in map(self.scans.get, scan_ids):
            check_no_open_audit(self.open_audit)
            if entry and entry.is_done:
                raise LabelError(f"{entry.name} is marked as done. Reopen it to change its labels.")

    def _check_stroke(self, stroke: Stroke, scheme: Scheme) -> None:
        """Check that the stroke's scan, points and class exist, and that the scan is editable."""
        if (entry := self.scans.get(stroke.scan_id)) is None:
            raise LabelError(f"Scan {stroke.scan_id} is no longer in the project. Add it again.")
        self._check_scans_editable([entry.id])
        if len(stroke.point_indices) and stroke.point_indices[-1] >= entry.point_count:
            raise LabelError(f"{entry.name} has no point {stroke.point_indices[-1]:,}.")
        if stroke.class_id != NO_CLASS and stroke.class_id not in scheme:
            raise LabelError(
                f"Class {stroke.class_id} is no longer in the project. Choose another."
            )

    def _restrict_stroke(self, stroke: Stroke, locked_ids: list[int]) -> _RestrictedStroke:
        """Exclude the points of `locked_ids` and, unless `stroke` is an import, protected ones."""
        is_import = stroke.origin in (Origin.IMPORTED, Origin.PROTECTED)
        if is_import and not locked_ids:
            return _RestrictedStroke(stroke)
        labels = self.history.labels.get(stroke.scan_id, Labels())
        class_ids, origins = labels.look_up(stroke.point_indices)
        is_kept, blocking_id = (origins != Origin.PROTECTED) | is_import, NO_CLASS
        if locked_ids:
            final_ids = self._fill_predicted_ids(stroke, class_ids)
            is_locked = is_kept & np.isin(final_ids, locked_ids) & (final_ids != stroke.class_id)
            blocking_id = int(final_ids[is_locked].max(initial=NO_CLASS))
            is_kept &= ~is_locked
        overwritten_origins = origins[is_kept & (class_ids != stroke.class_id)]
        return _RestrictedStroke(
            replace(stroke, point_indices=stroke.point_indices[is_kept]),
            blocking_id,
            any((overwritten_origins == int(origin)).any() for origin in RELABELLING_ORIGINS),
        )

    def _fill_predicted_ids(self, stroke: Stroke, class_ids: np.ndarray) -> np.ndarray:
        """Return the (N,) labelled `class_ids` of the stroke's points, or else the predicted."""
        scheme, pin = self.history.scheme, get_pin(self.settings, stroke.scan_id)
        prediction = self.paths.load_final_prediction(self.scans[stroke.scan_id], pin, scheme)
        if prediction is None:
            return class_ids
        predicted_ids = scheme.resolve_ids(prediction.look_up(stroke.point_indices, "class_id"))
        return np.where(class_ids == NO_CLASS, predicted_ids, class_ids)

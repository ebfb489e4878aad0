"""The `Project` class: scans, classes, labels and results, and the rules for changing them."""

import json
import os
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from mpg.atomic import remove_path
from mpg.errors import LabelError, ProjectError, ScanError
from mpg.project.audits import UNANSWERED, Audit, AuditTable, find_open_audit
from mpg.project.calibration import CALIBRATION_KEY, Calibration
from mpg.project.changes import ChangeKind, ChangeNotifier, Observer, ProjectChange
from mpg.project.classes import NO_CLASS, Scheme
from mpg.project.cleanup import (
    ResultCleaner,
    find_damaged_references,
    list_retained_results,
    remove_unreferenced_files,
)
from mpg.project.database import (
    DATABASE_FILE_NAME,
    Database,
    create_database,
    is_access_denied,
    is_project,
    translate_database_errors,
)
from mpg.project.edit_validation import EditValidator, check_no_open_audit
from mpg.project.edits import Edit
from mpg.project.history import History, Step, StepAction
from mpg.project.labels import Labels, Origin, Stroke
from mpg.project.locking import lock_project
from mpg.project.pins import get_pin, get_pin_key, list_released_pins
from mpg.project.result_acceptance import ResultUpdate, plan_result_changes
from mpg.project.results import RESULT_KINDS, ResultKind, split_result_name
from mpg.project.revisions import find_equivalent_revisions, find_first_label_revisions
from mpg.project.scan_table import ScanTable, make_absolute_path, merge_orientation
from mpg.project.snapshot import Labelling, ProjectPaths, ScanEntry, Snapshot, final_labelling
from mpg.scans import ReadOptions, compute_fingerprint, read_header
from mpg.scans.formats import is_text_scan

MAX_SCANS = 10_000
LAST_LOCATION_KEY = "home"  # a setting: where the project was when it was last open
_EMPTY_LABELS = Labels()


class Project:
    """An open project directory, which one process at a time may write to.

    Every mutation is on disk, and has been reported to the observers, when its method returns.
    """

    def __init__(self, folder: Path | str, *, read_only: bool = False) -> None:
        """Open the existing project in the directory `folder`, or raise `ProjectError`."""
        self.paths = ProjectPaths(root := Path(folder).resolve())
        if is_access_denied(root):
            raise ProjectError(
                f"{folder} is closed to you: access is denied. Ask its owner for access."
            )
        if not is_project(root):
            raise ProjectError(
                f"{folder} is not a project: it holds no {DATABASE_FILE_NAME}. Name a folder "
                "that the window or 'mpg segment --project' made."
            )
        self._notifier = ChangeNotifier()
        self._is_in_atomic_block = False
        self.lost_results: list[tuple[ScanEntry, ResultKind]] = []  # found damaged on opening
        with translate_database_errors(root), ExitStack() as resources:
            if not read_only:
                resources.enter_context(lock_project(self.paths))
            self.cleaner = resources.enter_context(closing(ResultCleaner(self.paths)))
            self._database = resources.enter_context(closing(Database(root, read_only=read_only)))
            self._load_tables()
            self._relink_after_move()
            if not read_only:
                self._clean_results()
            self._resources = resources.pop_all()

    def _clean_results(self) -> None:
        """Delete unreferenced files, and drop the references to results that are damaged."""
        entries = self._scan_table.entries
        scan_ids = [entry.id for entry in entries]
        retained_names = list_retained_results(scan_ids, self.settings, self.history)
        self.lost_results = remove_unreferenced_files(self.paths, entries, retained_names)
        for entry, kind in self.lost_results:
            self._try_update_scans({entry.id: {kind: None}})
        for key, entry in find_damaged_references(self.paths, entries, self.settings).items():
            self.settings[key] = None
            with suppress(ProjectError):
                self._store_settings({key: None})
            if key == get_pin_key(entry.id):
                self.lost_results.append((entry, "prediction"))

    @classmethod
    def create(cls, folder: Path | str) -> Self:
        """Create an empty project in the directory `folder` and return it, open."""
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            with lock_project(ProjectPaths(Path(folder))):
                if is_project(Path(folder)):
                    raise ProjectError(
                        f"{folder} is a project already. Open it, or choose another."
                    )
                create_database(Path(folder))
        except (OSError, sqlite3.DatabaseError) as error:
            cause = getattr(error, "strerror", error)
            raise ProjectError(
                f"No project can be made in {folder}: {cause}. Choose another folder."
            ) from error
        return cls(folder)

    def close(self) -> None:
        """Close the database, finish pending deletions and release the lock."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def add_observer(self, observer: Observer) -> None:
        """Call `observer(change)` after every committed mutation, on the thread that made it."""
        self._notifier.observers.append(observer)

    def remove_observer(self, observer: Observer) -> None:
        """Stop calling `observer`, if it is registered."""
        with suppress(ValueError):
            self._notifier.observers.remove(observer)

    def batch_notifications(self) -> AbstractContextManager[None]:
        """Return a context whose mutations observers receive as one change, when it exits."""
        return self._notifier.batch_notifications()

    def _notify_observers(self, kinds: ChangeKind, scan_ids: Iterable[int] = ()) -> None:
        """Report a committed mutation to the observers."""
        self._notifier.notify_observers(ProjectChange(kinds, frozenset(scan_ids)))

    @contextmanager
    def commit_atomically(self) -> Iterator[None]:
        """Commit all changes of the block at its end, or none if it raises or is killed.

        Readers see the earlier state meanwhile, and observers are notified after the commit. An
        exception also deletes the block's new models and results, but not a training checkpoint.
        A nested block is part of the outermost one, so its exceptions must reach that.
        """
        if self._is_in_atomic_block:
            yield
            return
        earlier_paths = self._list_outputs()
        with self._notifier.batch_notifications(discard_on_error=True):
            try:
                self._is_in_atomic_block = True
                with self.cleaner.defer_deletions(), self._database.transaction():
                    yield
            except BaseException:
                with translate_database_errors(self.paths.root):
                    self._load_tables()
                for path in self._list_outputs() - earlier_paths:
                    remove_path(path)
                raise
            finally:
                self._is_in_atomic_block = False

    def _list_outputs(self) -> set[Path]:
        """Return the paths of all models, results and checksums.

        Checksums are included because a rolled-back scan id is reused.
        """
        paths = self.paths
        return {
            *paths.runs_directory.glob("[0-9]*"),
            *paths.result_store.directory.glob("[!.]*"),
            *paths.checksums_directory.glob("[!.]*"),
        }

    def _load_tables(self) -> None:
        """Replace the in-memory state with the contents of the database."""
        table_names = ("settings", "scans", "gestures", "audits", "questions")
        settings, scans, edits, audits, questions = self._database.read_tables(*table_names)
        self.settings: dict[str, Any] = {row["name"]: json.loads(row["value"]) for row in settings}
        self._scan_table = ScanTable(self._database, self.paths.root, scans)
        scan_sizes = {entry.id: entry.point_count for entry in self._scan_table.entries}
        self.history = History(self._database, edits, scan_sizes, self.settings)
        self.audit_table = AuditTable(self._database, audits, questions, scan_sizes)

    def _relink_after_move(self) -> None:
        """Update the paths of scans that stayed behind when the project was moved."""
        root, last_root = str(self.paths.root), self.settings.get(LAST_LOCATION_KEY)
        if last_root == root:
            return
        changes = self._scan_table.find_relinked_paths(Path(last_root or root))
        if self._try_update_scans(changes):
            with suppress(ProjectError):
                self.set_setting(LAST_LOCATION_KEY, root)

    def _try_update_scans(self, changes: Mapping[int, Mapping[str, Any]]) -> bool:
        """Apply `changes` to the scan table, and return whether they were saved.

        If saving fails they apply in memory only, because the project must still open.
        """
        try:
            self._scan_table.update(changes)
        except ProjectError:
            self._scan_table.update_in_memory(changes)
            return False
        return True

    def set_setting(self, name: str, value: Any) -> None:
        """Store the JSON-serialisable `value` as the setting `name`."""
        self._store_settings({name: value})
        self._notify_observers(ChangeKind.SETTINGS)

    def _store_settings(self, values: Mapping[str, Any]) -> None:
        """Store the settings `values` in one transaction, without notifying the observers."""
        with self._database.transaction() as sql:
            _write_settings(sql, values)
        self.settings.update(json.loads(json.dumps(values)))  # as they will be on reopening

    def snapshot(self, *, examples_only: bool = False) -> Snapshot:
        """Return an immutable copy of the current state, for other threads and processes.

        With `examples_only`, strokes are subsampled to the points that models learn from.
        """
        source = self.history.examples if examples_only else self.history.labels
        labels = {scan_id: source.get(scan_id, _EMPTY_LABELS) for scan_id in self.scans}
        scans, settings = tuple(self.scans.values()), dict(self.settings)
        lease = self.cleaner.create_lease(scans, settings)
        return Snapshot(
            self.paths,
            self.scheme,
            scans,
            labels,
            settings,
            self.revision,
            self.audit_table.audits,
            lease,
            find_equivalent_revisions(self.history.undo_stack),
            find_first_label_revisions(self.history.undo_stack, labels),
            sum(edit.is_single_click for edit in self.history.undo_stack),
        )

    # Scans

    @property
    def scans(self) -> Mapping[int, ScanEntry]:
        """The scans that have not been removed, by ascending id."""
        return self._scan_table.active

    @property
    def removed_scans(self) -> Mapping[int, ScanEntry]:
        """The scans that have been removed, by id. Their labels are still stored."""
        return self._scan_table.removed

    def add_scan(self, path: Path | str, orientation: ReadOptions | None = None) -> ScanEntry:
        """Add the scan file `path` and return its entry. A removed scan regains its labels.

        A scan that was added before keeps its orientation if `orientation` is None, and its column
        roles if `orientation.columns` is None.
        """
        path = make_absolute_path(path)
        if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises if access is denied)
            read_header(path)  # raises the ScanError that names the cause
        fingerprint = compute_fingerprint(path)
        existing = self._scan_table.find_existing_scan(path, fingerprint)
        if len(self.scans) >= MAX_SCANS and not (existing and existing.id in self.scans):
            raise ProjectError(f"A project holds at most {MAX_SCANS:,} scans. Start another.")
        if existing:
            orientation = merge_orientation(replace(existing, path=path), orientation)
            columns = {"path": path, "removed": False, "orientation": orientation}
            return self._update_scan(existing.id, columns)
        orientation = orientation or ReadOptions()
        if not is_text_scan(path):
            orientation = replace(orientation, columns=None)
        point_count = read_header(path, orientation.columns).point_count
        entry = self._scan_table.insert(path, fingerprint, point_count, orientation)
        self._notify_observers(ChangeKind.SCANS, [entry.id])
        return entry

    def remove_scan(self, scan_id: int) -> None:
        """Remove a scan from `scans`. Its labels stay stored, in case it is added again."""
        self.check_no_open_audit()
        self._update_scan(scan_id, {"removed": True})

    def relink_scan(self, scan_id: int, path: Path | str) -> ScanEntry:
        """Set a moved scan's `path`. Raises `ScanError` if that file has different content."""
        entry = self.scans[scan_id]
        if not entry.matches_file(Path(path)):
            raise ScanError(f"{path} is not the file that was labelled as {entry.name}.")
        return self._update_scan(scan_id, {"path": make_absolute_path(path)})

    def set_orientation(self, scan_id: int, orientation: ReadOptions) -> ScanEntry:
        """Set how a scan is read. It keeps its column roles if `orientation.columns` is None."""
        orientation = merge_orientation(self._scan_table[scan_id], orientation)
        return self._update_scan(scan_id, {"orientation": orientation})

    def mark_done(self, scan_id: int, done: bool = True) -> ScanEntry:
        """Freeze a scan's labels and prediction, or unfreeze them if `done` is false."""
        if done:
            self._scan_table[scan_id].check_prediction_complete()
        return self._update_scan(scan_id, {"done": done})

    def _update_scan(self, scan_id: int, columns: Mapping[str, object]) -> ScanEntry:
        """Store new values for a scan's database `columns`, and return its updated entry."""
        self._scan_table.update({scan_id: columns})
        self._notify_observers(ChangeKind.SCANS, [scan_id])
        return self._scan_table[scan_id]

    # Classes and labels

    @property
    def scheme(self) -> Scheme:
        """The current classes."""
        return self.history.scheme

    @property
    def revision(self) -> int:
        """The id of the last edit, which identifies the current labels and classes."""
        return self.history.undo_stack[-1].id if self.history.undo_stack else 0

    def get_labels(self, scan_id: int) -> Labels:
        """Return a scan's manual labels."""
        return self.history.labels.get(scan_id, _EMPTY_LABELS)

    def edit(
        self,
        title: str,
        strokes: Iterable[Stroke] = (),
        scheme: Scheme | None = None,
        *,
        settings: Mapping[str, Any] | None = None,
        finished_scan_ids: Iterable[int] = (),
    ) -> Edit:
        """Apply `strokes`, a `scheme` derived from `self.scheme`, or both, as one undo step.

        The step also stores `settings`, whose earlier values undo restores; None deletes one.
        It marks `finished_scan_ids` as done.
        Raises `LabelError` if the edit is invalid or changes frozen labels.
        """
        changes, finished_ids = self.plan_setting_changes(settings or {}), tuple(finished_scan_ids)
        return self.record_edit(
            Edit(title, tuple(strokes), scheme, settings=changes, finished_scan_ids=finished_ids)
        )

    def plan_setting_changes(self, values: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        """Return the `Edit.settings` that change the current settings to `values`."""
        values = json.loads(json.dumps(values))  # as they will be on reopening
        return {name: (self.settings.get(name), value) for name, value in values.items()}

    def record_edit(self, edit: Edit) -> Edit:
        """Apply the new `edit` as one undo step, and return it as it was stored."""
        return self.commit_step(self.prepare_edit(edit))

    def click(self, scan_id: int, point: int, class_id: int) -> Edit:
        """Give the point with index `point` the class `class_id`, as one undo step."""
        stroke = Stroke(scan_id, np.array([point]), class_id, Origin.CLICK)
        return self.edit(f"Click {self.scheme[class_id].name}", [stroke])

    def erase_labels(self, scan_id: int, points: Sequence[int] | np.ndarray) -> Edit:
        """Remove the manual labels of the point indices `points`, as one undo step."""
        return self.edit("Erase", [Stroke(scan_id, np.asarray(points), NO_CLASS, Origin.NONE)])

    def undo(self) -> Edit | None:
        """Revert the last edit and return it, or return None if there is none."""
        return self.commit_step(step) if (step := self.prepare_undo()) else None

    def redo(self) -> Edit | None:
        """Reapply the last undone edit and return it, or return None if there is none."""
        return self.commit_step(step) if (step := self.prepare_redo()) else None

    # The three `prepare_` methods do all the work that grows with the number of labels. They change
    # nothing, and any thread may call them.

    def prepare_edit(self, edit: Edit) -> Step:
        """Return the step that records the new `edit`. Raises `LabelError` if it is invalid."""
        state_token = self.history.state_token
        edit = self._create_validator().validate_edit(edit)
        return self.history.prepare_step(StepAction.RECORD, edit, state_token)

    def prepare_undo(self) -> Step | None:
        """Return the step that reverts the last edit, or None if there is none."""
        return self.history.prepare_stack_step(StepAction.UNDO)

    def prepare_redo(self) -> Step | None:
        """Return the step that reapplies the last undone edit, or None if there is none."""
        return self.history.prepare_stack_step(StepAction.REDO)

    def commit_step(self, step: Step) -> Edit:
        """Store `step`, and return its edit. Raises `LabelError` if it is outdated or frozen.

        A scan that leaves Finish mode is relabelled from its pinned prediction, so that the locks
        and the display of changes refer to what was on screen.
        """
        if step.state_token is not self.history.state_token:
            raise LabelError(
                f"Another edit was stored after “{step.edit.title}” was prepared. Prepare it again."
            )
        self._create_validator().check_not_frozen(step.edit, step.scheme)
        edit, is_applied = step.edit, step.action is not StepAction.UNDO
        released_pins = list_released_pins(edit.settings, self.scans) if is_applied else []
        with self.commit_atomically() if edit.finished_scan_ids or released_pins else nullcontext():
            edit = self.history.commit_step(step)
            if released_pins:
                self.commit_results(
                    (scan_id, "prediction", pin.result_name) for scan_id, pin in released_pins
                )
            for scan_id in edit.finished_scan_ids:
                self._update_scan(scan_id, {"done": is_applied})
            self._notify_observers(edit.change_kinds)
        return edit

    def _create_validator(self) -> EditValidator:
        """Return a validator for the project's current state."""
        return EditValidator(self.paths, self.scans, self.history, self.settings, self.open_audit)

    # Audits

    @property
    def open_audit(self) -> Audit | None:
        """The audit in progress, if any. It freezes the labels and predictions."""
        return find_open_audit(self.audit_table.audits)

    def check_no_open_audit(self) -> None:
        """Raise `LabelError` if an audit is in progress."""
        check_no_open_audit(self.open_audit)

    def begin_audit(self, audit: Audit) -> None:
        """Store `audit` as the open audit. Raises `LabelError` if one is open already."""
        self.check_no_open_audit()
        self.audit_table.insert(audit)
        self._notify_observers(ChangeKind.AUDITS)

    def record_answers(self, answers: Mapping[int, int], *, end: bool = False) -> None:
        """Store `answers` to the open audit: class ids by question index.

        The audit ends when no question is left, or with `end`.
        """
        if (audit := self.open_audit) is None:
            raise LabelError("No audit is open. Start one first.")
        if not all(index in range(len(audit.questions)) for index in answers):
            raise LabelError(
                f"The audit has only {len(audit.questions):,} questions. Answer one of those."
            )
        for class_id in set(answers.values()) - {NO_CLASS, UNANSWERED}:
            if class_id not in self.scheme:
                raise LabelError(f"Class {class_id} is no longer in the project. Choose another.")
        self.audit_table.record_answers(answers, self.scheme.last_id, end=end)
        self._notify_observers(ChangeKind.AUDITS)

    def mark_audits_used_for_gate(self, audit_ids: Collection[int]) -> None:
        """Record that the gate used these audits, so they no longer count in accuracy estimates."""
        self.audit_table.mark_used_for_gate(audit_ids)
        self._notify_observers(ChangeKind.AUDITS)

    # Results

    def labelling(self, scan_id: int, points: np.ndarray | None = None) -> Labelling:
        """Return the final labels of a scan's point indices `points`, or of all its points."""
        entry = self.scans[scan_id]
        points = np.arange(entry.point_count) if points is None else points
        pin = get_pin(self.settings, scan_id)
        prediction = self.paths.load_final_prediction(entry, pin, self.scheme)
        calibration = Calibration.from_json(self.settings.get(CALIBRATION_KEY))
        return final_labelling(
            points, self.get_labels(scan_id), prediction, self.scheme, calibration
        )

    def commit_results(self, results: Iterable[ResultUpdate]) -> list[bool]:
        """Make each stored (scan id, kind, name) result current, in one transaction.

        A name of None removes the scan's result. Returns whether each was accepted. Results that
        are replaced or rejected are deleted, except pinned and previous predictions.
        """
        table, store = self._scan_table, self.paths.result_store
        changes = plan_result_changes(results, table, store, is_audit_open=bool(self.open_audit))
        earlier_parts = self._list_referenced_parts(changes.scan_ids)
        try:
            with self._database.transaction() as sql:
                _write_settings(sql, changes.settings)
                table.update(changes.new_columns)
        except ProjectError:
            table.update_in_memory(changes.old_columns)
            raise
        self.settings.update(changes.settings)
        self.cleaner.schedule_result_deletion(
            (changes.part_names | earlier_parts) - self._list_referenced_parts(changes.scan_ids)
        )
        if changes.new_columns:
            self._notify_observers(ChangeKind.RESULTS)
        return changes.accepted_flags

    def _list_referenced_parts(self, scan_ids: Collection[int]) -> set[str]:
        """Return the parts of the current and previous results of `scan_ids`, and of all pins."""
        entries = map(self._scan_table.__getitem__, scan_ids)
        names = (entry.get_result_name(kind) for entry in entries for kind in RESULT_KINDS)
        retained_names = list_retained_results(scan_ids, self.settings, self.history)
        return retained_names.union(*map(split_result_name, names))


def _write_settings(sql: sqlite3.Connection, values: Mapping[str, Any]) -> None:
    """Write the settings `values` in the open transaction `sql`."""
    rows = [(name, json.dumps(value)) for name, value in values.items()]
    sql.executemany("REPLACE INTO settings VALUES (?, ?)", rows)

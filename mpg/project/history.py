"""The stored sequence of edits, and the classes and labels that result from it."""

import json
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum, auto
from sqlite3 import Connection, Row
from typing import Any

from mpg.project.classes import Scheme
from mpg.project.database import Database, encode_text
from mpg.project.edits import Edit
from mpg.project.labels import Labels
from mpg.project.scan_labels import ScanLabels

LAST_CLASS_ID_KEY = "last_class_id"  # a setting


class StepAction(Enum):
    """What a step does with its edit."""

    RECORD = auto()
    UNDO = auto()
    REDO = auto()


@dataclass(frozen=True, eq=False)
class Step:
    """A change of the history whose result is computed, so that a commit only has to store it."""

    action: StepAction
    edit: Edit
    scheme: Scheme  # after the step
    scans: Mapping[int, ScanLabels]  # after the step, by the id of each scan that it may change
    encoded_edit: tuple[str, bytes] | None  # only of an edit to record
    state_token: object  # of the history that it was prepared from


class History:
    """The undo and redo stacks, with the current scheme and labels.

    A step is written to the database first, so that memory never holds what a crash would lose.
    """

    def __init__(
        self,
        database: Database,
        rows: Iterable[Row],
        scan_sizes: Mapping[int, int],
        settings: dict[str, Any],
    ) -> None:
        """Replay the edits in `rows`. Later edits update the project's `settings` in place."""
        self._database, self._settings = database, settings
        last_id = settings.pop(LAST_CLASS_ID_KEY, 0)
        self.undo_stack: list[Edit] = []
        self.redo_stack: list[Edit] = []  # the next to redo comes last
        for row in rows:
            (self.redo_stack if row["undone"] else self.undo_stack).append(
                Edit.decode(row, scan_sizes)
            )
        self.redo_stack.reverse()
        self.state_token = object()  # replaced after each step
        self._scans: dict[int, ScanLabels] = {}
        # By scan id, for the scans that were ever labelled:
        self.labels: dict[int, Labels] = {}
        self.examples: dict[int, Labels] = {}  # the labels to learn from
        schemes = (
            edit.scheme for edit in self.undo_stack + self.redo_stack if edit.scheme is not None
        )
        self.scheme = Scheme(last_id=max([last_id, *(scheme.last_id for scheme in schemes)]))
        self.scheme = self._find_scheme(self.undo_stack)
        strokes_by_scan = defaultdict(list)
        for stroke in (stroke for edit in self.undo_stack for stroke in edit.strokes):
            strokes_by_scan[stroke.scan_id].append(stroke)
        for scan_id, strokes in strokes_by_scan.items():
            self._set_scan_labels(scan_id, ScanLabels.from_strokes(strokes, self.scheme))

    def prepare_step(self, action: StepAction, edit: Edit, state_token: object) -> Step:
        """Compute the result of `action` on `edit`, without changing anything.

        Any thread may call this, with the `state_token` from before it first read this history.
        """
        scheme, scans = self.scheme, {}
        if action is StepAction.UNDO:
            for scan_id, strokes in edit.group_strokes_by_scan().items():
                scans[scan_id] = self._scans[scan_id].without_last_strokes(len(strokes), scheme)
        if edit.scheme is not None:
            edits = self.undo_stack[:-1] if action is StepAction.UNDO else [edit]
            scheme = self._find_scheme(edits)
            if remapped_ids := self.scheme.find_remapped_ids(scheme):
                for scan_id, scan in (self._scans | scans).items():
                    scans[scan_id] = scan.with_scheme(scheme, remapped_ids)
        if action is not StepAction.UNDO:
            for scan_id, strokes in edit.group_strokes_by_scan().items():
                scan = scans.get(scan_id) or self._scans.get(scan_id) or ScanLabels()
                scans[scan_id] = scan.with_strokes(strokes, scheme)
        encoded_edit = edit.encode() if action is StepAction.RECORD else None
        return Step(action, edit, scheme, scans, encoded_edit, state_token)

    def prepare_stack_step(self, action: StepAction) -> Step | None:
        """Return the step that undoes or redoes the top edit of its stack, if there is one."""
        state_token = self.state_token
        for edit in (self.undo_stack if action is StepAction.UNDO else self.redo_stack)[-1:]:
            return self.prepare_step(action, edit, state_token)
        return None

    def commit_step(self, step: Step) -> Edit:
        """Store and apply the current `step`, and return its edit, with its id and time."""
        if step.action is StepAction.RECORD:
            self.undo_stack.append(edit := self._insert_edit(step))
            self.redo_stack.clear()
        else:
            edit, undone = step.edit, step.action is StepAction.UNDO
            with self._write_edit(edit, undone=undone) as sql:
                sql.execute("UPDATE gestures SET undone = ? WHERE id = ?", (undone, edit.id))
            if undone:
                self.redo_stack.append(self.undo_stack.pop())
            else:
                self.undo_stack.append(self.redo_stack.pop())
        self.scheme = step.scheme
        for scan_id, scan in step.scans.items():
            self._set_scan_labels(scan_id, scan)
        self.state_token = object()
        return edit

    def _insert_edit(self, step: Step) -> Edit:
        """Replace the stored redo stack by the new edit of `step`, and return it with its id."""
        edit, now = step.edit, time.time()
        assert step.encoded_edit, "a new edit is encoded when its step is prepared"
        with self._write_edit(edit, undone=False) as sql:
            if any(edit.scheme is not None for edit in self.redo_stack):
                # An undone class may remain in a prediction, so its id is never reused.
                last_id = (LAST_CLASS_ID_KEY, str(self.scheme.last_id))
                sql.execute("REPLACE INTO settings VALUES (?, ?)", last_id)
            sql.execute("DELETE FROM gestures WHERE undone")
            row = sql.execute(
                "INSERT INTO gestures (time, title, change, points) VALUES (?, ?, ?, ?)",
                (now, encode_text(edit.title), *step.encoded_edit),
            )
        return replace(edit, id=row.lastrowid or 0, time=now)

    @contextmanager
    def _write_edit(self, edit: Edit, *, undone: bool) -> Iterator[Connection]:
        """Open a transaction that also applies the settings of `edit`, or reverts them."""
        values = {name: old if undone else new for name, (old, new) in edit.settings.items()}
        with self._database.transaction() as sql:
            yield sql
            for name, value in values.items():
                sql.execute("DELETE FROM settings WHERE name = ?", (name,))
                if value is not None:
                    sql.execute("INSERT INTO settings VALUES (?, ?)", (name, json.dumps(value)))
        for name, value in values.items():
            if value is None:
                self._settings.pop(name, None)
            else:
                self._settings[name] = value

    def list_setting_values(self, name: str) -> list[Any]:
        """Return every value that undo or redo can give the setting `name`."""
        edits = (*self.undo_stack, *self.redo_stack)
        return [value for edit in edits for value in edit.settings.get(name, ())]

    def _find_scheme(self, edits: list[Edit]) -> Scheme:
        """Return the last scheme among `edits`, with a `last_id` that never decreases."""
        schemes = (edit.scheme for edit in reversed(edits))
        scheme = next((scheme for scheme in schemes if scheme is not None), Scheme())
        return replace(scheme, last_id=max(scheme.last_id, self.scheme.last_id))

    def _set_scan_labels(self, scan_id: int, scan: ScanLabels) -> None:
        """Make `scan` the current state of the scan `scan_id`."""
        self._scans[scan_id] = scan
        self.labels[scan_id], self.examples[scan_id] = scan.labels, scan.examples

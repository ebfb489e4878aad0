"""Edit, undo, redo and reopen, against a reference model that copies everything at each step."""

import copy
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from mpg.errors import LabelError
from mpg.project import NO_CLASS, Edit, Origin, Project, Stroke
from mpg.project.labels import PAINTED_CLICK_ORIGIN, PAINTED_ORIGINS

SCAN_IDS = (1, 2)
POINT_RANGE = 60  # few points, so that strokes overlap; yet enough for examples to be subsampled
scan_ids, points, choices = (
    st.sampled_from(SCAN_IDS),
    st.integers(0, POINT_RANGE - 1),
    st.integers(0, 99),
)
selections = st.lists(points, max_size=6) | st.builds(
    lambda *ends: [*range(*sorted(ends))], points, points
)
origins = st.sampled_from([origin for origin in Origin if origin != Origin.NONE])
drawn_strokes = st.lists(st.tuples(scan_ids, selections, choices, origins), min_size=1, max_size=3)
IMPORT_ORIGINS = (Origin.IMPORTED, Origin.PROTECTED)


@dataclass
class State:
    names: dict = field(default_factory=dict)  # by class id
    labels: dict = field(default_factory=dict)  # (scan, point): (class id, origin)
    edited_scan_ids: set = field(default_factory=set)  # the scans of the step that led here

    def paint(self, strokes):
        protected = {key for key, label in self.labels.items() if label[1] == Origin.PROTECTED}
        for scan_id, selection, class_id, origin in strokes:
            self.edited_scan_ids.add(scan_id)
            for key in ((scan_id, point) for point in selection):
                if origin in IMPORT_ORIGINS or key not in protected:
                    self.labels[key] = (class_id, origin)
        self.labels = {key: label for key, label in self.labels.items() if label[0] != NO_CLASS}

    def remove_class(self, class_id, target_id):
        del self.names[class_id]
        self.labels = {
            key: (target_id if label == class_id else label, origin)
            for key, (label, origin) in self.labels.items()
        }
        self.paint([])


class EditStateMachine(RuleBasedStateMachine):
    def __init__(self, directory, scan_paths):
        super().__init__()
        self.project = Project.create(tempfile.mkdtemp(dir=directory))
        for scan in scan_paths:
            self.project.add_scan(scan)
        self.undo_states, self.redo_states = [State()], []
        self.done_ids, self.assigned_ids, self.revisions = set(), set(), {}

    def teardown(self):
        self.project.close()

    def push_state(self):
        self.undo_states.append(copy.deepcopy(self.undo_states[-1]))
        self.undo_states[-1].edited_scan_ids = set()
        self.redo_states.clear()
        return self.undo_states[-1]

    def choose_class(self, choice):
        ids = list(self.undo_states[-1].names)
        return ids[choice % len(ids)]

    def try_action(self, edited_ids, action):
        """Run `action` and return whether it succeeded. It must fail if a scan is done."""
        if self.done_ids.isdisjoint(edited_ids):
            action()
            return True
        with pytest.raises(LabelError, match="marked as done"):
            action()
        return False

    requires_class = precondition(lambda self: self.undo_states[-1].names)

    @initialize()
    def add_initial_classes(self):
        for _ in range(3):
            self.add_class([])

    @rule(selection=selections)
    def add_class(self, selection):
        """Add a class and its first labels in one step, as an import does."""
        scheme = self.project.scheme.adding(name := f"class {len(self.assigned_ids)}")
        assert scheme.last_id not in self.assigned_ids
        self.assigned_ids.add(scheme.last_id)
        strokes = [(1, selection, scheme.last_id, Origin.IMPORTED)] * (1 not in self.done_ids)
        self.project.edit("Add", [Stroke(*fields) for fields in strokes], scheme)
        self.push_state().names[scheme.last_id] = name
        self.undo_states[-1].paint(strokes)

    @requires_class
    @rule(choice=choices)
    def rename(self, choice):
        name = self.undo_states[-1].names[class_id := self.choose_class(choice)] + "é"
        self.project.edit("Rename", scheme=self.project.scheme.changing(class_id, name=name))
        self.push_state().names[class_id] = name

    @requires_class
    @rule(class_choice=choices, target_choice=choices)
    def merge_or_delete(self, class_choice, target_choice):
        source, target, scheme = (
            self.choose_class(class_choice),
            self.choose_class(target_choice),
            self.project.scheme,
        )
        scheme = (
            scheme.removing(source) if source == target else scheme.merging(source, into=target)
        )
        self.project.edit("Drop", scheme=scheme)
        self.push_state().remove_class(source, NO_CLASS if source == target else target)

    @requires_class
    @rule(scan_id=scan_ids, point=points, choice=choices)
    def click(self, scan_id, point, choice):
        class_id = self.choose_class(choice)
        if self.try_action([scan_id], lambda: self.project.click(scan_id, point, class_id)):
            self.push_state().paint([(scan_id, [point], class_id, Origin.CLICK)])

    @requires_class
    @rule(drawn=drawn_strokes)
    def paint(self, drawn):
        drawn = [
            (scan, selection, self.choose_class(label), origin)
            for scan, selection, label, origin in drawn
        ]
        strokes = [Stroke(*fields) for fields in drawn]
        if self.try_action(
            [stroke.scan_id for stroke in strokes], lambda: self.project.edit("Paint", strokes)
        ):
            self.push_state().paint(drawn)

    @rule(scan_id=scan_ids, selection=selections)
    def erase(self, scan_id, selection):
        if self.try_action([scan_id], lambda: self.project.erase_labels(scan_id, selection)):
            self.push_state().paint([(scan_id, selection, NO_CLASS, Origin.NONE)])

    @rule(repeat_count=st.integers(1, 4))
    def undo(self, repeat_count):
        for _ in range(repeat_count):
            if (
                self.try_action(self.undo_states[-1].edited_scan_ids, self.project.undo)
                and len(self.undo_states) > 1
            ):
                self.redo_states.append(self.undo_states.pop())

    @rule(repeat_count=st.integers(1, 3))
    def redo(self, repeat_count):
        for _ in range(repeat_count):
            if not self.redo_states:
                assert self.project.redo() is None
            elif self.try_action(self.redo_states[-1].edited_scan_ids, self.project.redo):
                self.undo_states.append(self.redo_states.pop())

    @rule(choice=choices)
    def set_done_scans(self, choice):
        self.done_ids = {choice % 5} & set(SCAN_IDS)
        for scan_id in SCAN_IDS:
            self.project.mark_done(scan_id, scan_id in self.done_ids)

    @rule()
    def reopen(self):
        examples = self.get_label_map(self.project.snapshot(examples_only=True))
        self.project.close()
        self.project = Project(Path(self.project.paths.root))
        assert self.get_label_map(self.project.snapshot(examples_only=True)) == examples

    @staticmethod
    def get_label_map(snapshot):
        assert all(
            np.all(np.diff(labels.point_indices.astype(int)) > 0)
            for labels in snapshot.labels.values()
        )
        return {
            (scan_id, point): (class_id, origin)
            for scan_id, labels in snapshot.labels.items()
            for point, class_id, origin in zip(
                *(
                    column.tolist()
                    for column in (labels.point_indices, labels.class_id, labels.origin)
                )
            )
        }

    @invariant()
    def check_matches_model(self):
        project, state = self.project, self.undo_states[-1]
        assert [(label_class.id, label_class.name) for label_class in project.scheme] == list(
            state.names.items()
        )
        assert self.get_label_map(project.snapshot()) == state.labels
        assert len(project.history.undo_stack) == len(self.undo_states) - 1
        assert len(project.history.redo_stack) == len(self.redo_states)
        assert self.revisions.setdefault(project.revision, state) is state
        examples_by_point = self.get_label_map(project.snapshot(examples_only=True))
        for key, (class_id, origin) in examples_by_point.items():
            if origin == PAINTED_CLICK_ORIGIN:
                assert state.labels[key][1] in PAINTED_ORIGINS
                examples_by_point[key] = (class_id, state.labels[key][1])
        examples = examples_by_point.items()
        clicks = {(key, label) for key, label in state.labels.items() if label[1] == Origin.CLICK}
        assert clicks <= examples <= state.labels.items()


def test_random_edit_sequences_match_reference_model(tmp_path, scan_paths):
    run_state_machine_as_test(
        lambda: EditStateMachine(tmp_path, scan_paths),
        settings=settings(max_examples=25, stateful_step_count=40),
    )


def test_prepared_step_changes_nothing_and_expires_with_the_next_edit(project):
    step = project.prepare_edit(Edit("Paint", (Stroke(1, [30, 31], 1, Origin.STROKE),)))
    assert project.get_labels(1).point_indices.tolist() == [10, 20]
    project.click(1, 40, 2)
    with pytest.raises(LabelError, match="after “Paint” was prepared"):
        project.commit_step(step)
    assert project.get_labels(1).point_indices.tolist() == [10, 20, 40]


def test_prepared_step_is_refused_once_its_scan_is_done(project):
    step = project.prepare_undo()
    project.mark_done(1)
    with pytest.raises(LabelError, match="marked as done"):
        project.commit_step(step)
    assert len(project.get_labels(1)) == 2

"""The notifications that a project sends to its observers."""

import numpy as np
import pytest

from mpg.errors import LabelError
from mpg.project import UNANSWERED, Audit, ChangeKind, Project, ProjectChange
from mpg.project.audits import QUESTION_DTYPE


@pytest.fixture
def changes(project):
    received = []
    project.add_observer(received.append)
    return received


def test_every_mutation_reports_its_kind(project, changes, scan_paths, store_prediction):
    def check_change(kinds, scan_ids=()):
        assert changes == [ProjectChange(kinds, frozenset(scan_ids))]
        changes.clear()

    project.click(1, 30, 1)
    check_change(ChangeKind.LABELS)
    project.edit("Add", scheme=project.scheme.adding("roof"), settings={"size": 1})
    edit_kinds = ChangeKind.LABELS | ChangeKind.CLASSES | ChangeKind.SETTINGS
    check_change(edit_kinds)
    project.undo()
    check_change(edit_kinds)
    project.redo()
    check_change(edit_kinds)
    project.remove_scan(2)
    check_change(ChangeKind.SCANS, [2])
    scan_paths[1].write_bytes(scan_paths[1].read_bytes()[:-1] + b"\1")
    project.add_scan(scan_paths[1])
    check_change(ChangeKind.SCANS, [3])
    project.set_setting("size", 2)
    check_change(ChangeKind.SETTINGS)
    project.commit_results([(1, "prediction", store_prediction(1))])
    check_change(ChangeKind.RESULTS)
    questions = np.array([(1, 5, 1, 0.5, 10, UNANSWERED, 0)], QUESTION_DTYPE)
    project.begin_audit(Audit(questions, (1,), seed=0))
    check_change(ChangeKind.AUDITS)
    project.record_answers({0: 1})
    check_change(ChangeKind.AUDITS)
    project.mark_audits_used_for_gate([1])
    check_change(ChangeKind.AUDITS)


def test_rejected_mutations_report_nothing(project, changes, store_prediction):
    project.mark_done(1)
    changes.clear()
    with pytest.raises(LabelError):
        project.click(1, 30, 1)
    assert project.commit_results([(1, "prediction", store_prediction(1))]) == [False]
    assert project.redo() is None and not changes


def test_removed_observer_is_not_called(project, changes):
    project.remove_observer(changes.append)
    project.click(1, 30, 1)
    assert not changes


def test_batch_reports_committed_changes_once_even_if_it_raises(project, changes):
    with pytest.raises(LabelError), project.batch_notifications():
        project.click(1, 30, 1)
        project.mark_done(2)
        project.click(2, 30, 1)
    assert changes == [ProjectChange(ChangeKind.LABELS | ChangeKind.SCANS, frozenset([2]))]


def test_transaction_reports_after_commit_and_not_after_rollback(project, changes):
    with pytest.raises(OSError), project.commit_atomically():
        project.mark_done(2)
        raise OSError
    assert not changes

    stored_label_counts = []

    def count_stored_labels(_):
        with Project(project.paths.root, read_only=True) as reader:
            stored_label_counts.append(len(reader.get_labels(1)))

    project.add_observer(count_stored_labels)
    with project.commit_atomically():
        project.click(1, 30, 1)
        project.click(1, 40, 1)
    assert changes == [ProjectChange(ChangeKind.LABELS)] and stored_label_counts == [4]

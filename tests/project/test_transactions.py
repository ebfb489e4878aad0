"""Changes that are committed together, edits with settings, and the freeze of an audit."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest

from mpg.errors import LabelError
from mpg.project import UNANSWERED, Audit, Project
from mpg.project.audits import QUESTION_DTYPE
from mpg.scans import ReadOptions


def describe_project(project):
    labels = {
        scan_id: project.get_labels(scan_id).point_indices.tolist() for scan_id in project.scans
    }
    redo_titles = [edit.title for edit in project.history.redo_stack]
    return dict(project.scans), dict(project.settings), project.scheme, labels, redo_titles


def change_everything(project, prediction_name):
    project.edit("Add roof", scheme=project.scheme.adding("roof"))
    project.click(1, 30, 3)
    project.set_orientation(1, ReadOptions("y"))
    project.remove_scan(2)
    project.set_setting("voxel_size", 0.5)
    project.commit_results([(1, "prediction", prediction_name)])


def begin_audit(project):
    questions = np.array(
        [(1, point, 1, 0.5, 10, UNANSWERED, 0) for point in (1, 2, 3)], QUESTION_DTYPE
    )
    project.begin_audit(Audit(questions, (1,), seed=0))


@pytest.mark.parametrize("error_type", [OSError, KeyboardInterrupt])
def test_exception_reverts_memory_database_and_results(
    project, reopen_project, store_prediction, list_stored_results, error_type
):
    project.commit_results([(1, "prediction", earlier_name := store_prediction(1))])
    project.undo()
    expected = describe_project(project)
    with pytest.raises(error_type), project.commit_atomically():
        change_everything(project, store_prediction(2))
        raise error_type
    assert describe_project(project) == expected
    assert list_stored_results() == {earlier_name}
    reopened = reopen_project()
    assert describe_project(reopened) == expected
    assert reopened.labelling(1, np.array([500])).class_id.tolist() == [1]


def test_readers_see_the_earlier_state_until_the_commit(
    project, reopen_project, store_prediction, list_stored_results
):
    project.commit_results([(1, "prediction", store_prediction(1))])
    earlier_state = describe_project(project)
    with project.commit_atomically():
        change_everything(project, new_name := store_prediction(2))
        project.set_setting("larger_than_the_page_cache", "x" * 5_000_000)
        with Project(project.paths.root, read_only=True) as reader:
            assert describe_project(reader) == earlier_state
            assert reader.labelling(1, np.array([500])).class_id.tolist() == [1]
    assert list_stored_results() == {new_name}
    assert describe_project(project) == describe_project(reopen_project()) != earlier_state


def test_undo_and_redo_restore_the_settings_of_an_edit(project, reopen_project):
    project.set_setting("size", 0.1)
    before = dict(project.settings)
    project.edit("Configure", settings={"size": 0.2, "model": "000001"})
    after = before | {"size": 0.2, "model": "000001"}
    assert project.settings == after
    reopened = reopen_project()
    reopened.undo()
    assert reopened.settings == before
    reopened = reopen_project()
    assert reopened.settings == before
    reopened.redo()
    assert reopened.settings == after == reopen_project().settings


def test_open_audit_refuses_class_edits_that_change_labels(project):
    begin_audit(project)
    for scheme in (project.scheme.removing(2), project.scheme.merging(2, into=1)):
        with pytest.raises(LabelError, match="An audit is open"):
            project.edit("Edit classes", scheme=scheme)
    project.edit("Rename and add", scheme=project.scheme.changing(2, name="gate").adding("roof"))
    assert project.get_labels(1).class_id.tolist() == [1, 2]
    assert [label_class.name for label_class in project.scheme] == ["wall", "gate", "roof"]


@pytest.mark.parametrize("direction", ["undo", "redo"])
def test_open_audit_refuses_undo_and_redo_of_a_merge(project, direction):
    project.edit("Merge", scheme=project.scheme.merging(2, into=1))
    if direction == "redo":
        project.undo()
    expected_class_ids = project.get_labels(1).class_id.tolist()
    begin_audit(project)
    with pytest.raises(LabelError, match="An audit is open"):
        project.undo() if direction == "undo" else project.redo()
    assert project.get_labels(1).class_id.tolist() == expected_class_ids


def test_withdrawn_answer_has_no_time(project, reopen_project):
    begin_audit(project)
    project.record_answers({0: 1, 1: 2})
    project.record_answers({1: UNANSWERED})
    assert (project.open_audit.questions["time"] > 0).tolist() == [True, False, False]
    with closing(sqlite3.connect(project.paths.root / "project.sqlite")) as database, database:
        assert database.execute("SELECT number FROM questions WHERE time").fetchall() == [(0,)]
        database.execute("UPDATE questions SET time = 5 WHERE number = 1")  # as version 1 did
    assert (reopen_project().open_audit.questions["time"] > 0).tolist() == [True, False, False]

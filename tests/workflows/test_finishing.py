"""Stable corrections: deferred strokes, class locks, Finish mode, and reviewing a file's field."""

import shutil
import sqlite3
from contextlib import closing

import laspy
import numpy as np
import pytest

from mpg.demo import Street
from mpg.errors import LabelError, ProjectError
from mpg.progress import Notice, ignore_event
from mpg.project import NO_CLASS, Evidence, Origin, Project, Stroke
from mpg.project.pins import get_pin_key
from mpg.project.results import Provenance
from mpg.scans import read_field
from mpg.workflows import finishing
from mpg.workflows.events import ResultReady
from mpg.workflows.export import export_project
from mpg.workflows.finishing.disagreements import find_disagreements
from mpg.workflows.finishing.initial_prediction import load_initial_prediction
from mpg.workflows.finishing.regions import apply_local_click
from mpg.workflows.learning import ProjectPreview
from mpg.workflows.predict import update_predictions
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.result_commit import commit_results, create_committing_listener
from mpg.workflows.segment import segment
from mpg.workflows.train import prepare_readable_scans, train_project


def create_preview(project):
    scans = prepare_readable_scans(
        project.snapshot(), create_committing_listener(project, ignore_event)
    )
    return ProjectPreview(project.snapshot(examples_only=True), scans)


def run_preview_pass(project):
    """Do what the window's preview worker does after an edit, and return the scan's class ids."""
    listener = create_committing_listener(project, ignore_event)
    update_predictions(create_preview(project), listener, defer_strokes=True)
    return project.labelling(1).class_id


def get_common_ids(project):
    """Return the ids of the scan's two most frequent classes."""
    return np.argsort(-np.bincount(project.labelling(1).class_id))[:2].tolist()


def mislabel_points(project, origin):
    """Give 24 scattered points of the most frequent class the next one, and return them."""
    first_id, second_id = get_common_ids(project)
    candidates = np.flatnonzero(project.labelling(1).class_id == first_id)
    points = np.random.default_rng(0).choice(candidates, 24, replace=False)
    project.edit("Mislabel", [Stroke(1, points, second_id, origin)])
    return points


def assert_equal_labellings(actual, expected):
    assert np.array_equal(actual.class_id, expected.class_id)
    assert np.array_equal(actual.confidence, expected.confidence)


@pytest.mark.parametrize("trigger", ["click", "training"])
def test_stroke_changes_only_its_points_until_a_click_or_training(previewed, tmp_path, trigger):
    before = previewed.labelling(1).class_id
    points = mislabel_points(previewed, Origin.STROKE)
    previewed.edit("Add a class", scheme=previewed.scheme.adding("awning"))
    previewed.close()
    with Project(previewed.paths.root) as project:
        painted = run_preview_pass(project)
        assert np.array_equal(np.flatnonzero(painted != before), np.sort(points))
        assert project.snapshot().describe_stale_prediction(project.scans[1]) is None
        if trigger == "click":
            project.click(1, 0, int(painted[0]))
        else:
            train_project(project, TrainingOptions(effort="preview"))
        assert np.count_nonzero(run_preview_pass(project) != painted) > len(points)


def test_undoing_a_stroke_that_was_learned_restores_the_prediction(previewed):
    before = previewed.labelling(1).class_id
    mislabel_points(previewed, Origin.STROKE)
    previewed.click(1, 0, int(before[0]))
    run_preview_pass(previewed)
    for _ in range(2):
        previewed.undo()
        after = run_preview_pass(previewed)
    assert np.array_equal(after, before)


def test_only_edits_of_clicks_relabel(previewed):
    before = previewed.labelling(1).class_id
    points = mislabel_points(previewed, Origin.STROKE)
    name = previewed.scans[1].prediction_name
    previewed.edit("Split", settings={"object_edit:000001": {}})
    previewed.erase_labels(1, points[:1])
    run_preview_pass(previewed)
    assert previewed.scans[1].prediction_name == name

    previewed.edit("Click", [Stroke(1, points, get_common_ids(previewed)[1], Origin.CLICK)])
    run_preview_pass(previewed)
    previewed.erase_labels(1, points)
    previewed.close()
    with Project(previewed.paths.root) as project:
        assert np.array_equal(run_preview_pass(project), before)
        clicks, (first_id, second_id) = project.get_labels(1), get_common_ids(project)
        clicked_points = clicks.point_indices[clicks.class_id == first_id]
        project.edit("Paint", [Stroke(1, clicked_points, second_id, Origin.STROKE)])
        assert project.snapshot().describe_stale_prediction(project.scans[1])


@pytest.mark.parametrize("is_result_late", [False, True])
def test_undoing_a_click_restores_the_screen(previewed, is_result_late):
    mislabel_points(previewed, Origin.STROKE)
    finishing.set_class_locked(previewed, previewed.scheme.last_id, True)
    painted, events = previewed.labelling(1), []
    previewed.click(1, int(np.argmax(painted.class_id != previewed.scheme.last_id)), 1)
    update_predictions(create_preview(previewed), events.append, defer_strokes=True)
    commit_results(previewed, [] if is_result_late else events)
    previewed.undo()
    commit_results(previewed, events if is_result_late else [])
    assert not np.array_equal(previewed.labelling(1).class_id, painted.class_id)
    run_preview_pass(previewed)
    assert_equal_labellings(previewed.labelling(1), painted)


def test_removing_a_scan_relabels_only_if_it_was_learned_from(previewed, tmp_path):
    entry = previewed.add_scan(Street(2000, seed=1).write(tmp_path / "second.las"))
    run_preview_pass(previewed)
    name = previewed.scans[1].prediction_name
    previewed.edit("Paint", [Stroke(entry.id, np.arange(30), 1, Origin.STROKE)])
    run_preview_pass(previewed)
    assert previewed.scans[1].prediction_name == name

    previewed.click(entry.id, 40, 2)
    run_preview_pass(previewed)
    name = previewed.scans[1].prediction_name
    mislabel_points(previewed, Origin.STROKE)
    previewed.remove_scan(entry.id)
    run_preview_pass(previewed)
    assert previewed.scans[1].prediction_name != name


def test_batch_run_refuses_new_clicks_in_finish_mode_and_reports_the_pin(previewed, demo, tmp_path):
    options, root = TrainingOptions(effort="preview"), previewed.paths.root
    finishing.freeze_predictions(previewed, [1])
    events = []
    train_project(previewed, options, listener=events.append)
    assert any("Finish mode is on" in row.text for row in events if isinstance(row, Notice))
    previewed.erase_labels(1, previewed.get_labels(1).point_indices[:1])
    revision = previewed.revision
    previewed.close()
    with pytest.raises(LabelError, match="is in Finish mode"):
        segment(demo.scan, demo.clicks, tmp_path / "out", options=options, project=root)
    with Project(root) as project:
        assert project.revision == revision


def test_failed_write_leaves_finish_mode_and_the_results_unchanged(previewed):
    finishing.freeze_predictions(previewed, [1])
    pinned_name = previewed.scans[1].prediction_name
    mislabel_points(previewed, Origin.CLICK)
    run_preview_pass(previewed)
    state = previewed.revision, dict(previewed.settings), previewed.scans[1].prediction_name
    with closing(sqlite3.connect(previewed.paths.root / "project.sqlite")) as connection:
        connection.execute(
            "CREATE TRIGGER fail BEFORE UPDATE ON scans BEGIN SELECT RAISE(ABORT, 'failed'); END"
        )
        with pytest.raises(ProjectError, match="could not be saved"):
            previewed.commit_results([(1, "prediction", pinned_name)])
        with pytest.raises(ProjectError, match="could not be saved"):  # it reloads the tables
            finishing.unfreeze_predictions(previewed, [1])
    assert (previewed.revision, previewed.settings, previewed.scans[1].prediction_name) == state


def test_lock_forbids_removing_its_class_and_dropping_clicks(clicked):
    labels, scheme = clicked.get_labels(1), clicked.scheme
    locked_points = labels.point_indices[labels.class_id == 1]
    finishing.set_class_locked(clicked, 1, True)
    for next_scheme in (scheme.removing(1), scheme.merging(1, into=2)):
        with pytest.raises(LabelError, match="Unlock it to merge or delete it"):
            clicked.edit("Remove", scheme=next_scheme)
    with pytest.raises(LabelError, match="is locked"):
        clicked.edit("Import", [Stroke(1, [0, *locked_points], 2, Origin.CLICK)])
    clicked.edit("Erase", [Stroke(1, labels.point_indices, NO_CLASS, Origin.NONE)])
    assert np.array_equal(clicked.get_labels(1).point_indices, locked_points)


def test_locked_class_is_changed_by_no_edit_and_no_relabelling(previewed):
    before, (common_id, locked_id) = previewed.labelling(1), get_common_ids(previewed)
    is_locked = before.class_id == locked_id
    clicked_points = mislabel_points(previewed, Origin.CLICK)
    is_locked[clicked_points] = True
    events = []
    update_predictions(create_preview(previewed), events.append)
    late_results = [event for event in events if isinstance(event, ResultReady)]
    finishing.set_class_locked(previewed, locked_id, True)

    assert late_results and commit_results(previewed, late_results) == []
    assert np.array_equal(run_preview_pass(previewed) == locked_id, is_locked)
    with pytest.raises(LabelError, match="is locked"):
        previewed.click(1, int(is_locked.argmax()), common_id)
    previewed.edit("Paint", [Stroke(1, np.arange(len(is_locked)), common_id, Origin.STROKE)])
    assert np.array_equal(previewed.labelling(1).class_id != common_id, is_locked)

    previewed.undo(), previewed.undo()
    assert not np.array_equal(run_preview_pass(previewed) == locked_id, is_locked)


def test_finish_mode_keeps_classes_and_confidence_through_training_and_reopening(
    previewed, tmp_path
):
    finishing.freeze_predictions(previewed, [1])
    mislabel_points(previewed, Origin.CLICK)
    frozen = previewed.labelling(1)
    train_project(previewed, TrainingOptions(effort="preview"))
    finishing.unfreeze_predictions(previewed, [1])
    assert not np.array_equal(run_preview_pass(previewed), frozen.class_id)
    previewed.click(1, 0, int(frozen.class_id[0]))
    run_preview_pass(previewed)
    previewed.close()
    with Project(previewed.paths.root) as project:
        project.undo(), project.undo()
        assert_equal_labellings(project.labelling(1), frozen)
        (path,) = export_project(project, tmp_path / "out")
        assert np.array_equal(read_field(path, "confidence"), frozen.confidence)
        project.undo()
        project.mark_done(1)
        with pytest.raises(LabelError, match="done"):
            project.undo()


def test_relabelling_is_reverted_after_reopening_and_the_labels_stay(previewed):
    with pytest.raises(LabelError, match="no relabelling"):
        finishing.revert_relabelling(previewed, [1])
    mislabel_points(previewed, Origin.CLICK)
    clicked = previewed.labelling(1)
    train_project(previewed, TrainingOptions(effort="preview"))
    relabelled = previewed.labelling(1)
    assert not np.array_equal(relabelled.class_id, clicked.class_id)
    previewed.close()
    with Project(previewed.paths.root) as project:
        finishing.revert_relabelling(project, [1])
        run_preview_pass(project)
        assert_equal_labellings(project.labelling(1), clicked)
        project.undo()
        assert_equal_labellings(project.labelling(1), relabelled)


def test_damaged_pin_is_reported_and_dropped_on_opening(previewed):
    finishing.freeze_predictions(previewed, [1])
    pinned_name = previewed.scans[1].prediction_name
    mislabel_points(previewed, Origin.CLICK)
    run_preview_pass(previewed)
    previewed.close()
    shutil.rmtree(previewed.paths.result_store.directory / pinned_name)
    with Project(previewed.paths.root) as project:
        assert project.lost_results and not project.settings[get_pin_key(1)]
        assert project.labelling(1).class_id.all()


def test_click_after_training_corrects_its_region_and_keeps_the_network_elsewhere(
    previewed, small_street
):
    """The stand-in network differs from the preview in two distant areas."""
    entry, (common_id, other_id) = previewed.scans[1], get_common_ids(previewed)
    preview, prediction = create_preview(previewed), previewed.paths.load_prediction(entry)
    working_set, before = preview.scans[1], previewed.labelling(1)
    xyz, is_common = working_set.scan.xyz, (before.class_id == common_id) & (before.origin == 0)
    candidates = np.flatnonzero(is_common & (before.confidence > 0.9))
    first, last = candidates[np.argsort(xyz[candidates, 0])[[len(candidates) // 5, -50]]]
    near, far = (is_common & (np.linalg.norm(xyz - xyz[i], axis=1) < 1) for i in (first, last))
    class_ids = prediction.values.class_id.copy()
    class_ids[working_set.voxel_of_point[near | far]] = other_id
    support = np.full(len(class_ids), 0.01, np.float16)
    evidence = Evidence(
        class_ids, support, support, class_ids, support, class_ids, support > 0, support
    )
    provenance = Provenance(working_set.index_name, previewed.revision, "000009")
    name = previewed.paths.result_store.add_result(evidence, provenance, working_set.index_path)
    previewed.commit_results([(1, "evidence", name)])
    trained = run_preview_pass(previewed)
    assert np.mean(trained[near] == other_id) > 0.9

    previewed.click(1, int(first), common_id)
    corrected = run_preview_pass(previewed)
    assert np.mean(corrected[near] == common_id) > 0.7
    assert np.array_equal(corrected[far], trained[far])


@pytest.fixture
def reviewed(demo, small_street, tmp_path):
    """Yield a project that reviews a `pred` field, the true codes, and the field's wrong disc."""
    true_codes, scan = small_street.get_true_codes(), laspy.read(demo.scan)
    common_code, other_code = np.argsort(-np.bincount(true_codes))[:2]
    candidates = np.flatnonzero(true_codes == common_code)
    distances = np.linalg.norm(scan.xyz - scan.xyz[candidates[len(candidates) // 2]], axis=1)
    is_wrong = (true_codes == common_code) & (distances < 1.2)
    codes = np.where(is_wrong, other_code, true_codes)
    codes[::97], codes[1::101] = 0, 200  # which vary within voxels
    scan.add_extra_dim(laspy.ExtraBytesParams("pred", "u1"))
    scan.pred = codes
    scan.write(tmp_path / "predicted.las")
    with Project.create(tmp_path / "review") as project:
        project.add_scan(tmp_path / "predicted.las")
        load_initial_prediction(project, 1, "pred")
        yield project, codes, is_wrong & (codes == other_code), int(common_code)


def test_review_leads_to_a_wrong_region_and_exports_the_other_points_as_they_came(
    reviewed, tmp_path
):
    project, codes, is_wrong, true_code = reviewed
    assert len(project.history.undo_stack) == 1
    run_preview_pass(project)
    confidence = project.labelling(1).confidence
    assert np.median(confidence[is_wrong]) <= 0.5 < np.median(confidence)

    xyz = project.paths.open_scan(project.scans[1]).xyz
    suggestions = find_disagreements(project.snapshot(), 1, xyz, count=5)
    suggestion = next(row for row in suggestions if is_wrong[row.point_index])
    assert project.scheme[suggestion.candidate_class_ids[0]].code == true_code
    edit = apply_local_click(project, 1, suggestion.point_index, suggestion.candidate_class_ids[0])
    run_preview_pass(project)
    (path,) = export_project(project, tmp_path / "out")
    changed_points = np.flatnonzero(read_field(path, "classification") != codes)
    assert np.array_equal(changed_points, edit.strokes[0].point_indices)
    assert is_wrong[changed_points].sum() > 0.7 * max(is_wrong.sum(), len(changed_points))

    project.undo()
    (path,) = export_project(project, tmp_path / "undone")
    assert np.array_equal(read_field(path, "classification"), codes)

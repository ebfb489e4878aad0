"""The preview's response to a click, before and after training."""

import laspy
import numpy as np
import pytest
from scipy.spatial import cKDTree

from mpg.demo import Street
from mpg.project import Origin, Project, Stroke
from mpg.workflows.evaluate.metrics import Score
from mpg.workflows.events import Suggested
from mpg.workflows.label_import import import_labels
from mpg.workflows.learning.preparation import prepare_scans
from mpg.workflows.model_store import ModelCard
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.settings import find_last_model
from mpg.workflows.train import train_project

PREVIEW = TrainingOptions(effort="preview")


def run_preview(project):
    train_project(project, PREVIEW)
    return project.labelling(1)


def get_true_ids(project, street):
    return np.array([project.scheme.find(int(code)).id for code in street.get_true_codes()])


@pytest.mark.parametrize("is_trained", [False, True])
def test_click_changes_neighbourhood_but_not_confident_regions(clicked, small_street, is_trained):
    if is_trained:
        train_project(clicked, TrainingOptions(steps=60))
    before, xyz = run_preview(clicked), clicked.paths.open_scan(clicked.scans[1]).xyz
    wall, window = (clicked.scheme.find(name).id for name in ("wall", "window"))
    point = int(
        np.argmax(before.confidence * (before.class_id == wall) * (before.confidence < 0.99))
    )
    clicked.click(1, point, window)
    after, distance = run_preview(clicked), np.linalg.norm(xyz - xyz[point], axis=1)
    nearby = np.argsort(distance)[:12]
    assert np.mean(after.class_id[nearby] == window) > 0.6
    is_confident = (distance > 3) & (before.confidence > 0.7)
    assert is_confident.sum() > 3000
    assert np.mean(after.class_id[is_confident] != before.class_id[is_confident]) < 0.002


@pytest.mark.parametrize("is_trained", [False, True])
def test_click_that_resembles_label_noise_still_changes_its_neighbourhood(
    clicked, truth, is_trained
):
    rng = np.random.default_rng(0)
    strokes = [
        Stroke(1, rng.choice(np.flatnonzero(truth == i), 20), i, Origin.CLICK)
        for i in np.unique(truth)
    ]
    clicked.edit("Clicks", strokes)  # enough of each class for the test of label noise
    if is_trained:
        train_project(clicked, TrainingOptions(steps=2))
    before, xyz = run_preview(clicked), clicked.paths.open_scan(clicked.scans[1]).xyz
    wall, ground = (clicked.scheme.find(name).id for name in ("wall", "ground"))
    working_set = prepare_scans(clicked.snapshot())[1]
    patch = working_set.blocks[0].patches.patch_of_voxel[working_set.voxel_of_point]
    is_unclicked = cKDTree(xyz[before.origin == Origin.CLICK]).query(xyz)[0] > 1
    scores = before.confidence * (before.class_id == wall) * is_unclicked
    for point in np.argsort(-scores)[:750:250].tolist():
        clicked.click(1, point, ground)
        is_near = (np.linalg.norm(xyz - xyz[point], axis=1) < 1) & (patch != patch[point])
        assert np.sum(run_preview(clicked).class_id[is_near] == ground) >= 5
        clicked.undo()


def test_class_added_after_training_is_predicted_and_can_be_merged(clicked):
    train_project(clicked, TrainingOptions(steps=6))
    ground = clicked.scheme.find("ground").id
    clicked.edit("Add", scheme=clicked.scheme.adding("kerb"))
    kerb = clicked.scheme.last_id
    clicked.click(1, int(np.flatnonzero(clicked.labelling(1).class_id == ground)[500]), kerb)
    assert np.sum(run_preview(clicked).class_id == kerb) > 5
    clicked.edit("Merge", scheme=clicked.scheme.merging(ground, into=kerb))
    assert set(run_preview(clicked).class_id) <= {label_class.id for label_class in clicked.scheme}
    train_project(clicked, TrainingOptions(steps=4))  # resumes from a model with other classes
    assert np.mean(clicked.labelling(1).class_id == kerb) > 0.1


def test_large_stroke_does_not_outweigh_clicks(clicked, small_street):
    truth, wall = get_true_ids(clicked, small_street), clicked.scheme.find("wall").id
    labels = clicked.get_labels(1)
    kept = np.concatenate(
        [labels.point_indices[labels.class_id == i][:2] for i in np.unique(truth)]
    )
    clicked.erase_labels(1, np.setdiff1d(labels.point_indices, kept))
    before = np.mean(run_preview(clicked).class_id[truth != wall] == wall)
    for points in np.array_split(np.flatnonzero(truth == wall), 10):
        clicked.edit("Fill", [Stroke(1, points, wall, Origin.STROKE)])
    assert (
        np.mean(run_preview(clicked).class_id[truth != wall] == wall) < before + 0.15
    )  # +0.3 without the stroke limit


def test_correct_strokes_on_some_classes_preserve_iou_of_the_others(previewed, truth):
    before, xyz = previewed.labelling(1).class_id, previewed.paths.open_scan(previewed.scans[1]).xyz
    click_count = len(previewed.get_labels(1).clicks)
    rng, unpainted_truth = np.random.default_rng(0), truth.copy()
    for name in 4 * ("wall", "window", "ground", "clutter", "column", "eave"):
        points = np.flatnonzero(truth == (class_id := previewed.scheme.find(name).id))
        points = points[np.linalg.norm(xyz[points] - xyz[rng.choice(points)], axis=1) < 1.5]
        previewed.edit("Paint", [Stroke(1, points, class_id, Origin.STROKE)])
        unpainted_truth[points] = 0
    old, new = (
        Score.from_class_ids(unpainted_truth, class_ids, previewed.scheme)
        for class_ids in (before, run_preview(previewed).class_id)
    )
    assert min(new.iou[code] - old.iou[code] for code in old.iou) > -3
    assert new.miou > old.miou
    card = ModelCard.load(find_last_model(previewed))
    assert np.array_equal(card.is_painted, previewed.history.examples[1].origin == Origin.STROKE)
    assert card.is_click.sum() == click_count > len(previewed.get_labels(1).clicks)


def test_new_class_stays_local_on_scan_without_other_labels(small_street, tmp_path):
    las = laspy.read(small_street.write(tmp_path / "dark.las"))
    for name in ("red", "green", "blue"):
        las[name] = np.array(las[name]) // 3
    las.x = las.x + 500
    las.write(tmp_path / "dark.las")
    with Project.create(tmp_path / "project") as project:
        project.add_scan(tmp_path / "dark.las")
        finished_path = Street(20_000, seed=1).write(tmp_path / "finished.las", truth=True)
        import_labels(project, project.add_scan(finished_path).id)
        project.edit("Add", scheme=project.scheme.adding("sign"))
        for point in (0, 1000, 10_000):
            project.click(1, point, project.scheme.last_id)
            is_new_class = run_preview(project).class_id == project.scheme.last_id
            assert 5 < is_new_class.sum() < 0.1 * len(is_new_class)  # 0.57 without pseudo-labels
            project.undo()


def test_label_noise_is_reported_and_suggestions_target_errors(clicked, small_street):
    truth, events = get_true_ids(clicked, small_street), []
    ground, eave = (clicked.scheme.find(name).id for name in ("ground", "eave"))
    strokes = [Stroke(1, np.flatnonzero(truth == i)[::50], i, Origin.CLICK) for i in (ground, eave)]
    noisy_point = int(np.flatnonzero(truth == ground)[1234])
    clicked.edit("Clicks", [*strokes, Stroke(1, np.array([noisy_point]), eave, Origin.CLICK)])
    train_project(clicked, PREVIEW, suggest=30, listener=events.append)
    (suggested,) = (event for event in events if isinstance(event, Suggested))
    suspects = {click.point_index: click.predicted_class_id for click in suggested.suspect_clicks}
    assert suspects[noisy_point] == ground and len(suspects) <= 3
    is_wrong = clicked.labelling(1).class_id != truth
    assert (
        is_wrong[[suggestion.point_index for suggestion in suggested.suggestions]].mean()
        > 2 * is_wrong.mean()
    )


def test_conflicting_clicks_split_their_patch(previewed, truth):
    working_set = prepare_scans(previewed.snapshot())[1]
    patch = working_set.blocks[0].patches.patch_of_voxel[working_set.voxel_of_point]
    points, xyz = np.flatnonzero(patch == np.bincount(patch).argmax()), working_set.scan.xyz
    axis = np.ptp(xyz[points], axis=0).argmax()
    points = points[np.argsort(xyz[points, axis])]
    previewed.click(1, int(points[0]), 1)
    previewed.click(1, int(points[-1]), 2)
    classes = run_preview(previewed).class_id[points]
    assert min(np.mean(classes == 1), np.mean(classes == 2)) > 0.25


def test_clicks_on_colourless_scan_preserve_accuracy_on_coloured_scan(previewed, truth, tmp_path):
    before, street = np.mean(previewed.labelling(1).class_id == truth), Street(20_000, seed=1)
    las = laspy.read(street.write(tmp_path / "plain.las"))
    for name in ("red", "green", "blue", "intensity"):
        las[name][:] = 0
    las.write(tmp_path / "plain.las")
    scan_id = previewed.add_scan(tmp_path / "plain.las").id
    for click in street.clicks(per_class=40):
        previewed.click(scan_id, click.point, previewed.scheme.find(click.code).id)
    assert np.mean(run_preview(previewed).class_id == truth) > before - 0.02

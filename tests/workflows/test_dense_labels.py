"""Training on all labels: strokes, imports and finished scans."""

import json
import pickle
from dataclasses import replace

import laspy
import numpy as np
import pytest
import torch
from scipy.spatial import cKDTree

from mpg.demo import Street
from mpg.errors import LabelError, TrainingError
from mpg.method import recipes
from mpg.method.batches import measure_class_trust
from mpg.method.cpcm import UNLABELLED
from mpg.method.label_trust import compute_class_trust
from mpg.method.objective import merge_dense_targets
from mpg.progress import ignore_event
from mpg.project import Labels, Origin, Project, Stroke
from mpg.scans import read_field
from mpg.workflows import dense_labels
from mpg.workflows.dense_labels import collect_dense_labels
from mpg.workflows.evaluate import evaluate
from mpg.workflows.learning import ProjectPreview
from mpg.workflows.learning.preparation import prepare_scans
from mpg.workflows.model_store import ModelCard
from mpg.workflows.project_setup import open_working_project
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.segment import segment
from mpg.workflows.settings import find_last_model
from mpg.workflows.train import holdout_regions, train_project
from mpg.workflows.train.holdout import HoldoutSet
from mpg.workflows.train.network import build_training_blocks
from mpg.workflows.train.pretrained import label_with_starting_model, start_from_model

PREVIEW = TrainingOptions(effort="preview")


@pytest.fixture(scope="module")
def finished_scan(tmp_path_factory):
    path = tmp_path_factory.mktemp("finished") / "finished.las"
    return Street(points=20_000, seed=1).write(path, truth=True)


def paint_points(project, truth, points, origin=Origin.STROKE):
    strokes = [
        Stroke(1, points[truth[points] == class_id], class_id, origin)
        for class_id in np.unique(truth[points]).tolist()
    ]
    project.edit("Paint", strokes)


def create_preview(project):
    snapshot = project.snapshot(examples_only=True)
    return ProjectPreview(snapshot, prepare_scans(snapshot))


def build_block(project, recipe=recipes.STANDARD):
    """Return the only training block, and the index of a point in each of its voxels."""
    preview = create_preview(project)
    (block,) = build_training_blocks(preview, recipe, ignore_event, collect_dense_labels(project))
    return block, preview.scans[1].blocks[0].block.point_indices


def test_clicks_alone_give_no_dense_labels(clicked):
    block, _ = build_block(clicked)
    assert block.dense_labels is None
    assert not measure_class_trust([block]).any()


def test_every_painted_voxel_is_labelled_within_voxel_limit(clicked, truth):
    paint_points(clicked, truth, np.arange(10_000))
    block, points = build_block(clicked)
    is_painted = clicked.get_labels(1).look_up(points)[1] == Origin.STROKE
    assert np.all(block.dense_labels[is_painted] != UNLABELLED)
    assert np.mean(block.dense_labels[is_painted] + 1 == truth[points[is_painted]]) > 0.95
    assert np.sum(block.labels != UNLABELLED) < 0.1 * is_painted.sum()

    labels = collect_dense_labels(clicked)
    recipe = replace(recipes.STANDARD, max_voxel_count=3000)
    (block,) = build_training_blocks(create_preview(clicked), recipe, ignore_event, labels)
    assert len(block.dense_labels) == len(block.inputs) < 3100


def test_paper_recipe_has_one_kind_of_label(clicked, truth):
    paint_points(clicked, truth, np.arange(len(truth)))
    block, _ = build_block(clicked, recipes.create_paper_recipe(100_000, 1))
    assert block.dense_labels is None and np.all(block.labels != UNLABELLED)


def test_scan_marked_done_is_labelled_with_its_prediction(previewed):
    previewed.mark_done(1)
    block, points = build_block(previewed)
    assert np.mean(block.dense_labels + 1 == previewed.labelling(1, points).class_id) > 0.999


def test_painted_audit_answers_are_not_held_out(previewed, truth, audit_truly):
    audit_truly(previewed)
    paint_points(previewed, truth, np.arange(10_000))
    holdout = HoldoutSet.from_preview(
        create_preview(previewed), afresh=True, dense_labels=collect_dense_labels(previewed)
    )
    assert holdout.gate_points["point"].min() >= 10_000


def test_regions_of_strokes_are_withheld_from_network_and_preview(clicked, truth, monkeypatch):
    monkeypatch.setattr(holdout_regions, "REGION_RADIUS", 6)  # the street is small
    monkeypatch.setattr(holdout_regions, "TEST_RADIUS", 3)
    paint_points(clicked, truth, np.arange(len(truth)))
    preview, labels = create_preview(clicked), collect_dense_labels(clicked)
    holdout = HoldoutSet.from_preview(preview, afresh=True, dense_labels=labels)
    tested = Labels.concatenate(holdout.regions.sample_test_labels(labels))
    assert len(tested) > 50 and np.array_equal(tested.class_id, truth[tested.point_indices])

    working_set = preview.scans[1]
    (block,) = build_training_blocks(
        holdout.training_preview, recipes.STANDARD, ignore_event, labels, holdout.regions
    )
    is_labelled = block.merge_labels() != UNLABELLED
    assert is_labelled.mean() > 0.8
    learned_points = np.append(
        working_set.blocks[0].block.point_indices[block.dense_labels != UNLABELLED],
        holdout.training_preview.labels[1].point_indices,
    )
    xyz = working_set.scan.xyz / working_set.lattice.voxel_size
    assert cKDTree(xyz[learned_points]).query(xyz[tested.point_indices])[0].min() >= 3

    unseen_points = holdout.list_points()[1:]
    resumed = HoldoutSet.from_preview(preview, afresh=True, unseen_points=unseen_points)
    assert resumed.regions.centres == unseen_points

    train_project(clicked, TrainingOptions(steps=2))
    card = ModelCard.load(find_last_model(clicked))
    assert card.holdout_score.point_count == len(tested)
    assert "labelled points" in card.holdout_score.describe_gain()
    assert card.holdout_score.preview_correct_count > 0.7 * len(tested)


@pytest.mark.parametrize(("origin", "count"), [(Origin.ACCEPTED, 20_000), (Origin.STROKE, 30)])
def test_accepted_or_few_labels_are_not_held_out(clicked, truth, monkeypatch, origin, count):
    monkeypatch.setattr(holdout_regions, "REGION_RADIUS", 6)
    paint_points(clicked, truth, np.arange(count), origin)
    preview = create_preview(clicked)
    assert HoldoutSet.from_preview(preview, afresh=True).training_preview is preview


def test_collected_labels_are_bounded_views(clicked, truth, finished_scan, monkeypatch):
    monkeypatch.setattr(dense_labels, "POINTS_PER_CHUNK", 1000)
    paint_points(clicked, truth, np.arange(len(truth)))
    scan_id = clicked.add_scan(finished_scan).id
    clicked.edit("Paint", [Stroke(scan_id, np.arange(500), 1, Origin.STROKE)])
    chunks = collect_dense_labels(clicked, max_count=6000)
    for chunk in chunks[1]:
        assert len(chunk) <= 1000
        assert np.shares_memory(chunk.class_id, clicked.get_labels(1).class_id)
    received = pickle.loads(pickle.dumps(chunks))
    assert len(Labels.concatenate(received[scan_id])) == 500
    expected_indices = np.arange(0, len(truth), 4)
    assert np.array_equal(Labels.concatenate(received[1]).point_indices, expected_indices)


def test_trust_grows_with_labels_of_each_class():
    assert not compute_class_trust(np.array([2000, 2000, 0])).any()
    assert 0 < compute_class_trust(np.array([10_000, 10_000, 0]))[0] < 1
    assert compute_class_trust(np.array([90_000, 90_000, 0])).tolist() == [1, 1, 0]


def test_labels_replace_seeds_except_of_untrusted_classes():
    seed_weights = torch.tensor([[0.25, 0.25, 0.25, 0], [0, 0, 0, 0.25]])
    labels = torch.tensor([1, 1, UNLABELLED, UNLABELLED])
    targets = merge_dense_targets(seed_weights, labels, torch.tensor([1.0, 0.0]))
    assert torch.allclose(targets, torch.tensor([[0, 0, 0, 0], [0.25, 0.25, 0, 0.25]]))


def predict_confidence(model_directory, scan):
    with open_working_project() as project:
        start_from_model(project, model_directory)
        project.add_scan(scan)
        label_with_starting_model(project, TrainingOptions(), ignore_event)
        return project.labelling(1).confidence


def test_model_of_finished_scan_keeps_its_trust_when_applied(demo, finished_scan, tmp_path):
    options = TrainingOptions(steps=6)
    (result,) = segment(demo.scan, None, tmp_path, labels=finished_scan, options=options)
    assert result.name == demo.scan.name
    card = ModelCard.load(model_directory := tmp_path / "model")
    assert card.label_trust > 0.2

    expected = read_field(result, "confidence")
    assert np.allclose(predict_confidence(model_directory, demo.scan), expected, atol=0.01)
    replace(card, label_trust=0).save(model_directory)
    assert not np.allclose(predict_confidence(model_directory, demo.scan), expected, atol=0.01)

    replace(card, label_trust=2).save(model_directory)
    with pytest.raises(TrainingError, match="damaged"):
        ModelCard.load(model_directory)


def test_clicks_override_imported_labels_and_second_run_adds_nothing(finished_scan, tmp_path):
    las = laspy.read(finished_scan)
    las.user_data = np.where(np.arange(len(las)) < 15_000, las.classification, 0)
    las.write(scan := tmp_path / "partial.las")
    clicks = tmp_path / "clicks.csv"
    clicks.write_text(f"x,y,z,class\n{las.x[0]},{las.y[0]},{las.z[0]},sign\n")
    revisions = set()
    for _ in range(2):
        segment(
            scan,
            clicks,
            tmp_path / "out",
            labels=scan,
            label_field="user_data",
            options=PREVIEW,
            project=tmp_path / "project",
            overwrite=True,
        )
        with Project(tmp_path / "project") as project:
            revisions.add(project.revision)
            labels = project.get_labels(1)
            assert len(labels) == 15_000
            assert labels.class_id[0] == project.scheme.find("sign").id
    assert len(revisions) == 1


def test_segment_rejects_missing_labels(demo, tmp_path):
    with pytest.raises(LabelError, match="at least one"):
        segment(demo.scan, None, tmp_path)
    with pytest.raises(LabelError, match=r"No point of .* has a class"):
        segment(demo.scan, None, tmp_path, labels=demo.scan)


def test_evaluation_with_finished_scan_ignores_scored_truth(small_street, finished_scan, tmp_path):
    scored = small_street.write(tmp_path / "scored.las", truth=True)
    result = evaluate(scored, labels=finished_scan, options=PREVIEW)
    assert result.miou > 30 and result.curve == [(0, result.miou)]
    assert json.loads(json.dumps(result.to_json()))["finished_scans"] == 1

    # With two true classes swapped, a model that had seen the answers would score as before.
    las = laspy.read(scored)
    codes = np.array(las.classification, int)
    first, second = sorted(result.iou, key=result.iou.get)[-2:]
    las.classification = np.select([codes == first, codes == second], [second, first], codes)
    las.write(tmp_path / "swapped.las")
    swapped = evaluate(tmp_path / "swapped.las", labels=finished_scan, options=PREVIEW)
    assert max(swapped.iou.pop(first), swapped.iou.pop(second)) < 10
    assert swapped.iou.items() <= result.iou.items()


def test_evaluation_rejects_copy_of_scored_scan_as_labels(finished_scan, tmp_path):
    (copy := tmp_path / "copy.las").write_bytes(finished_scan.read_bytes())
    with pytest.raises(LabelError, match="trained on the answers"):
        evaluate(finished_scan, labels=copy)

"""The blend's weights, their fit to held-out labels, and the review score."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from mpg.assist.examples import SHARPENING_POWER
from mpg.errors import TrainingError
from mpg.method.blend import Blend, HoldoutScore
from mpg.method.click_prototypes import correct_with_prototypes
from mpg.method.fusion import ModelOutputs, blend_probabilities, fit_blend, score_blend
from mpg.method.review_score import compute_review_score
from mpg.progress import ignore_event
from mpg.project import Origin, Stroke
from mpg.workflows.learning import ProjectPreview
from mpg.workflows.learning.preparation import prepare_scans
from mpg.workflows.model_store import ModelCard
from mpg.workflows.predict.suggestions import SuggestionCollector
from mpg.workflows.project_setup import open_working_project
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.settings import CARD_FILE_NAME, find_last_model
from mpg.workflows.train import train_project
from mpg.workflows.train.class_prior import compute_error_ratio, measure_prior_strength
from mpg.workflows.train.pretrained import label_with_starting_model, start_from_model

DEFAULT = Blend(0.5, 0.5, 0.3)


def create_outputs(click_count, informed_model):
    """Return outputs, classes and groups of one. Only `informed_model` depends on the classes."""
    generator = torch.Generator().manual_seed(0)
    classes = torch.arange(click_count) % 4
    logits = {
        name: torch.randn(click_count, 4, generator=generator)
        + 2 * (name == informed_model) * torch.eye(4)[classes]
        for name in ModelOutputs._fields
    }
    outputs = ModelOutputs(*(values.softmax(dim=1) for values in logits.values()))
    return outputs, classes, torch.arange(click_count)


@pytest.mark.parametrize("informed_model", ModelOutputs._fields)
def test_fit_gives_most_weight_to_the_model_that_is_right(informed_model):
    blend = fit_blend(*create_outputs(300, informed_model), DEFAULT)
    weights = {
        "network": blend.network_weight * (1 - blend.refinement_weight),
        "preview": (1 - blend.network_weight) * (1 - blend.refinement_weight),
        "refinement": blend.refinement_weight,
    }
    assert weights[informed_model] > 0.7
    assert blend.prior_power == DEFAULT.prior_power


def test_few_clicks_keep_the_fit_near_its_default():
    few, many = (fit_blend(*create_outputs(count, "network"), DEFAULT) for count in (1, 300))
    assert abs(few.network_weight - 0.5) < 0.15 and many.network_weight > 0.85


def test_points_of_one_region_count_less_than_separate_clicks():
    outputs, classes, groups = create_outputs(60, "network")
    clicks, regions = (fit_blend(outputs, classes, groups // size, DEFAULT) for size in (1, 20))
    assert 0.5 < regions.network_weight < clicks.network_weight - 0.05
    assert "has helped." in score_blend(outputs, classes, groups, Blend(1)).describe_gain()
    assert "chance" in score_blend(outputs, classes, groups // 20, Blend(1)).describe_gain()
    assert "helped near" in score_blend(outputs, classes, groups // 6, Blend(1)).describe_gain()


def test_prior_moves_a_close_decision_to_the_common_class():
    outputs = ModelOutputs(*[torch.tensor([[0.45, 0.55], [0.1, 0.9]])] * 3)
    probabilities = blend_probabilities(outputs, DEFAULT, torch.tensor([1.8, 0.2]))
    assert probabilities.argmax(dim=1).tolist() == [0, 1]
    assert probabilities.sum(dim=1).tolist() == pytest.approx([1, 1])


def test_error_ratio_tells_random_clicks_from_uncertain_ones():
    rng = np.random.default_rng(0)
    votes = rng.dirichlet(np.full(4, 0.3), 4000)
    classes = (np.log(votes) * SHARPENING_POWER + rng.gumbel(size=votes.shape)).argmax(axis=1)
    random_rows, uncertain_rows = np.arange(1000), votes.max(axis=1).argsort()[:1000]
    assert compute_error_ratio(votes[random_rows], classes[random_rows], votes) < 1.15
    assert compute_error_ratio(votes[uncertain_rows], classes[uncertain_rows], votes) > 1.45


@pytest.mark.parametrize(("error_ratio", "expected"), [(1.0, 1.0), (2.0, 0.0)])
def test_prior_fades_with_hard_clicks_and_with_single_clicks(
    clicked, truth, monkeypatch, error_ratio, expected
):
    def measure_strength():
        snapshot = clicked.snapshot(examples_only=True)
        return measure_prior_strength(ProjectPreview(snapshot, prepare_scans(snapshot)), 1)

    monkeypatch.setattr(
        "mpg.workflows.train.class_prior.compute_error_ratio", lambda *_: error_ratio
    )
    assert measure_strength() == expected
    for point in range(0, 40 * len(clicked.get_labels(1)), 40):
        clicked.click(1, point, truth[point])
    assert measure_strength() == pytest.approx(expected / 2, abs=0.02)


def test_click_corrects_similar_voxels_on_its_floor_only():
    # The click; a similar voxel on its floor; a different one there; a similar one far away.
    positions = torch.tensor([[0.0, 0, 0], [40, 0, 0], [40, 0, 0], [300, 0, 300]])
    features = torch.tensor([[1.0, 0], [1, 0], [0, 1], [1, 0]])
    probabilities = torch.tensor([[0.7, 0.3]]).repeat(4, 1)
    arguments = (probabilities, features, positions, torch.tensor([0]), torch.tensor([1]))
    corrected = correct_with_prototypes(*arguments, class_biases=torch.ones(2))
    assert corrected.argmax(dim=1).tolist() == [1, 1, 0, 0]
    assert torch.allclose(corrected[3], probabilities[3], atol=1e-4)
    oversampled = correct_with_prototypes(*arguments, class_biases=torch.tensor([1.0, 100]))
    assert oversampled.argmax(dim=1).tolist() == [0] * 4


def test_gain_is_claimed_only_if_it_exceeds_chance():
    assert "has helped" in score_blend(*create_outputs(100, "network"), Blend(1)).describe_gain()
    assert "not helped" in HoldoutScore(100, 90, 79, 1, 12).describe_gain()
    assert HoldoutScore(100, 90, 92, 3, 1).describe_gain() == (
        "Tested on 100 of your clicks that were held out: the preview got 90 right, and MPG 92. "
        "That difference could be chance."
    )


@pytest.mark.parametrize(
    "change",
    [{"ppf_class": 2}, {"plf_class": 2}, {"plf_agreement": False}, {"plf_entropy": 0.8}],
)
def test_review_score_rises_with_each_doubt_of_ppf_and_plf(change):
    fields = {"ppf_class": 1, "ppf_confidence": 0.9, "plf_class": 1}
    fields |= {"plf_agreement": True, "plf_entropy": 0.1}
    columns = {name: np.array([value, change.get(name, value)]) for name, value in fields.items()}
    before, after = compute_review_score(np.ones(2), np.full(2, 0.9), columns.__getitem__)
    assert 0 < before < after < 1


def predict_confidence(model_directory, scan):
    with open_working_project() as project:
        start_from_model(project, model_directory)
        project.add_scan(scan)
        label_with_starting_model(project, TrainingOptions(), ignore_event)
        return project.labelling(1).confidence


def test_fitted_blend_is_stored_and_applied_and_guides_suggestions(clicked, truth, demo):
    points = np.arange(0, len(truth), 20)
    strokes = (Stroke(1, points[truth[points] == i], i, Origin.CLICK) for i in set(truth.tolist()))
    clicked.edit("Clicks", strokes)
    train_project(clicked, TrainingOptions(steps=2))
    card = ModelCard.load(directory := find_last_model(clicked))
    assert card.holdout_score.point_count == pytest.approx(len(points) / 10, abs=12)
    assert card.blend.network_weight < 0.7  # its default; after two steps the network is useless

    snapshot = clicked.snapshot(examples_only=True)
    preview = ProjectPreview(snapshot, prepare_scans(snapshot))
    (block_preview,) = preview.predict_blocks(1)
    evidence = snapshot.paths.load_evidence(snapshot.get_scan(1)).values
    is_doubted = block_preview.block.positions[:, 0] > np.median(
        block_preview.block.positions[:, 0]
    )
    for mask in (is_doubted, ~is_doubted):
        collector = SuggestionCollector(preview, 10)
        doubted = replace(evidence, confidence=np.where(mask, 0.3, 1))
        collector.add_block(1, block_preview, doubted)
        suggested = [item.point_index for item in collector.create_event().suggestions]
        assert mask[preview.scans[1].voxel_of_point[suggested]].sum() >= 8

    confidence = predict_confidence(directory, demo.scan)
    replace(card, blend=replace(card.blend, network_weight=0.9, refinement_weight=0)).save(
        directory
    )
    assert predict_confidence(directory, demo.scan).mean() < confidence.mean() - 0.05

    card_path = directory / CARD_FILE_NAME
    card_path.write_text(card_path.read_text().replace('"network": 0.9', '"network": 9'))
    with pytest.raises(TrainingError, match="damaged"):
        ModelCard.load(directory)


def test_scan_without_clicks_gives_the_network_no_weight_for_their_corrections():
    blend = Blend.create_default(0.5, 2 / 3, label_trust=0, prior_strength=1)
    assert blend.network_weight == pytest.approx(0.7)
    assert blend.without_click_support(0.5, label_trust=0) == replace(blend, network_weight=0.5)
    assert blend.without_click_support(0.5, label_trust=1) == blend

"""CW-BASS v2's gate, confidence thresholds and boundary mask."""

import numpy as np
import pytest
import torch

from mpg.method.cpcm import UNLABELLED, compute_partial_cross_entropy
from mpg.method.cwbass import PseudoLabelSelector, compute_boundary_mask
from mpg.method.gate import evaluate_gate
from mpg.method.plf import TeacherPrediction


def run_gate(correct_count, error_count, confidence=0.99):
    true_ids = np.repeat([1, 2], [correct_count, error_count])
    return evaluate_gate(
        np.ones_like(true_ids), true_ids, np.full(len(true_ids), confidence), np.ones(len(true_ids))
    )


@pytest.mark.parametrize(("reliability", "verdict"), [(0.995, "strict"), (0.85, "floor")])
def test_gate_classifies_teacher_reliability_from_200_points(reliability, verdict):
    correct_counts = np.random.default_rng(0).binomial(200, reliability, 300)
    assert (
        np.mean(
            [
                run_gate(correct_count, 200 - correct_count).verdict == verdict
                for correct_count in correct_counts
            ]
        )
        >= 0.98
    )


@pytest.mark.parametrize(("min_count", "error_count"), [(59, 0), (93, 1), (124, 2)])
def test_gate_is_undecided_until_lower_bound_reaches_threshold(min_count, error_count):
    assert run_gate(min_count - error_count, error_count).verdict == "strict"
    assert run_gate(min_count - error_count - 1, error_count).verdict == "undecided"


def test_gate_selects_floor_for_unconfident_teacher_given_enough_points():
    assert run_gate(200, 0, confidence=0.9).verdict == "floor"
    assert run_gate(20, 0, confidence=0.9).verdict == run_gate(0, 0).verdict == "undecided"


def test_class_noise_is_weighted_over_confident_points():
    predicted_ids, true_ids = np.array([1, 1, 1, 4]), np.array([1, 4, 4, 4])
    result = evaluate_gate(
        predicted_ids, true_ids, np.array([0.99, 0.95, 0.5, 1]), np.array([3.0, 1, 9, 1])
    )
    assert result.noise == ((1, 2, 0.25), (4, 1, 0))
    assert (result.held_out_count, result.confident_count) == (4, 3)
    assert result.reliability[1] == pytest.approx(0.8)


def compute_kept_mask(selector, confidence, agreement=True):
    label, agreement_mask = (
        torch.arange(len(confidence)) % 2,
        torch.full(confidence.shape, agreement),
    )
    return selector.select_labels(
        TeacherPrediction(label, confidence, agreement_mask, 1 - confidence)
    ).is_kept


def test_selector_applies_rule_threshold_and_requires_agreement():
    confidence = torch.linspace(0.2, 1, 8001)
    dynamic = 0.6 / (1 + np.exp(-0.5 * (0.6 - 0.5)))
    for rule, threshold in (("strict", 0.95), ("dynamic", dynamic), ("floor", 0.95 * 0.6)):
        selector = PseudoLabelSelector(rule, 2, torch.device("cpu"))
        assert confidence[compute_kept_mask(selector, confidence)].min() == pytest.approx(
            threshold, abs=2e-4
        )
        assert not compute_kept_mask(selector, confidence, agreement=False).any()


def test_floor_threshold_tracks_moving_average_of_confidence():
    selector = PseudoLabelSelector("floor", 2, torch.device("cpu"))
    confidence = torch.linspace(0.7, 0.9, 2001)
    compute_kept_mask(selector, torch.full((100,), 0.9))
    floor = 0.95 * (0.99 * 0.9 + 0.01 * 0.8)
    assert confidence[compute_kept_mask(selector, confidence)].min() == pytest.approx(
        floor, abs=2e-4
    )


def test_cross_entropy_scales_each_term_by_confidence():
    scores = torch.tensor([[0.5, 0.5], [0.25, 0.75], [0.9, 0.1]]).log()
    labels, confidence = torch.tensor([0, 0, UNLABELLED]), torch.tensor([1, 0.5, 1])
    loss = compute_partial_cross_entropy(scores, labels, scale=confidence)
    assert loss == pytest.approx((np.log(2) + 0.5 * np.log(4)) / 2)


def test_boundary_mask_matches_26_neighbour_search_within_crop():
    rng = np.random.default_rng(0)
    coordinates = rng.permutation(np.unique(rng.integers(0, (2, 9, 9, 9), (200, 4)), axis=0))
    label = rng.integers(0, 2, len(coordinates))
    distances = np.abs(coordinates[:, None] - coordinates)
    is_neighbour = (distances[..., 0] == 0) & (distances.max(axis=2) <= 1)
    expected = (is_neighbour & (label[:, None] != label)).any(axis=1)
    result = compute_boundary_mask(torch.from_numpy(label), torch.from_numpy(coordinates).int())
    assert result.tolist() == expected.tolist() and 0.2 < expected.mean() < 0.9

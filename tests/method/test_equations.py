"""Each equation, compared with values computed by hand or by a naive loop."""

import math
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import jensenshannon

from mpg.method.cpcm import (
    UNLABELLED,
    compute_js_divergence,
    compute_masked_consistency,
    compute_partial_cross_entropy,
    compute_ramp_weight,
    log_softmax,
)
from mpg.method.filters import compute_plf_mask, compute_ppf_mask
from mpg.method.fusion import fuse_probabilities, match_class_fractions
from mpg.method.plf import compare_views
from mpg.method.ppf import (
    PrototypeBank,
    compute_class_prototypes,
    compute_contrastive_loss,
    compute_prototype_pseudo_labels,
)

tensor = torch.tensor


def test_log_softmax_matches_torch():
    scores = torch.randn(50, 13, generator=torch.Generator().manual_seed(0))
    assert torch.allclose(log_softmax(scores), scores.log_softmax(dim=1), atol=1e-6)


def test_cross_entropy_averages_only_labelled_voxels():
    scores = tensor([[0.5, 0.5], [0.9, 0.1], [0.2, 0.8]]).log()
    loss = compute_partial_cross_entropy(scores, tensor([0, UNLABELLED, 1]))
    assert loss.item() == pytest.approx((math.log(2) + math.log(1.25)) / 2)
    assert compute_partial_cross_entropy(scores, torch.full((3,), UNLABELLED)).item() == 0


def test_balanced_cross_entropy_weights_classes_equally():
    scores = tensor([[0.5, 0.5]] * 90_000 + [[0.9, 0.1]] * 10_000).log()
    loss = compute_partial_cross_entropy(scores, tensor([0] * 90_000 + [1] * 10_000), balance=1)
    assert loss.item() == pytest.approx((math.log(2) + math.log(10)) / 2, rel=2e-3)


def test_divergence_is_twice_jensen_shannon():
    p, q = np.random.default_rng(0).dirichlet(np.ones(4), (2, 30))
    expected = 2 * np.mean(jensenshannon(p, q, axis=1) ** 2)
    assert compute_js_divergence(tensor(p), tensor(q)).item() == pytest.approx(expected, abs=2e-3)


def test_divergence_uses_cpcm_epsilons():
    expected = 2 * math.log(1 / 0.5001 + 0.0001)
    assert compute_js_divergence(tensor([[1.0, 0]]), tensor([[0.0, 1]])).item() == pytest.approx(
        expected
    )


def test_masked_consistency_backpropagates_only_to_masked_view():
    first, second, masked = (tensor([[p, 1 - p]], requires_grad=True) for p in (0.9, 0.7, 0.4))
    loss = compute_masked_consistency(first, second, masked)
    loss.backward()
    expected = sum(2 * jensenshannon([p, 1 - p], [0.4, 0.6]) ** 2 for p in (0.9, 0.7))
    assert loss.item() == pytest.approx(expected, abs=2e-3)
    assert first.grad is None and second.grad is None and masked.grad.abs().sum() > 0


def test_ramp_weight_reaches_one_at_epoch_5():
    expected = [0.0067379, 0.0407622, 0.8187308, 1, 1]
    assert [compute_ramp_weight(epoch) for epoch in (0, 1, 4, 5, 200)] == pytest.approx(
        expected, abs=1e-6
    )


def test_eq_1_prototypes_are_class_means():
    features = tensor([[1.0, 0], [3, 2], [0, 5]])
    prototypes, counts = compute_class_prototypes(features, tensor([0, 0, 2]), 3)
    assert prototypes.tolist() == [[2, 1], [0, 0], [0, 5]]
    assert counts.tolist() == [2, 0, 1]


@given(st.lists(st.integers(0, 3), max_size=9), st.integers(0, 99))
def test_eq_2_contrastive_loss_matches_pairwise_loop(labels, seed):
    features = np.random.default_rng(seed).normal(size=(len(labels), 5))

    def compute_mean_cosine(rows):
        pairs = [a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in combinations(rows, 2)]
        return np.mean(pairs) if pairs else 0

    groups = [features[np.array(labels) == k] for k in sorted(set(labels))]
    within = [compute_mean_cosine(group) for group in groups if len(group) > 1]
    expected = compute_mean_cosine([group.mean(axis=0) for group in groups]) - np.mean(
        within or [0]
    )
    loss = compute_contrastive_loss(tensor(features), tensor(labels, dtype=torch.long), 4)
    assert loss.item() == pytest.approx(expected, abs=1e-6)


def test_eq_3_to_5_ppf_keeps_voxels_near_one_prototype():
    features, prototypes = tensor([[4.0, 0], [3, 4], [1, 1]]), tensor([[2.0, 0], [0, 7]])
    ppf = compute_prototype_pseudo_labels(features, prototypes, threshold=0.9)
    expected = [1 / (1 + math.exp(-10)), 1 / (1 + math.exp(-2)), 0.5]
    assert ppf.confidence.tolist() == pytest.approx(expected, abs=1e-6)
    assert ppf.label[:2].tolist() == [0, 1]
    assert ppf.targets.tolist() == [0, UNLABELLED, UNLABELLED]


@pytest.mark.parametrize("class_count", [2, 13, 255])
def test_ppf_threshold_is_reachable_with_non_negative_features(class_count):
    assert compute_prototype_pseudo_labels(
        torch.eye(class_count), torch.eye(class_count), 0.9
    ).is_kept.all()


def test_bank_update_returns_stored_prototypes_for_absent_classes():
    bank = PrototypeBank(class_count=2, channel_count=1)
    bank.update(tensor([[10.0]]), tensor([0]))
    assert bank.seen.tolist() == [True, False]
    assert bank.update(tensor([[4.0]]), tensor([1])).tolist() == [[10], [4]]
    assert bank.update(tensor([[20.0]]), tensor([0])).tolist() == [[20], [4]]
    assert bank.prototypes[:, 0].tolist() == pytest.approx([11, 4])


def test_eq_8_to_10_plf_requires_agreement_and_low_entropy():
    first = tensor([[0.9, 0.1], [0.9, 0.1], [0.7, 0.3], [0, 1]])
    second = tensor([[0.6, 0.4], [0.4, 0.6], [0.7, 0.3], [0, 1]])
    prediction = compare_views(first, second)
    assert prediction.agreement.tolist() == [True, False, True, True]
    assert prediction.entropy.tolist() == pytest.approx([0.4690, 0.4690, 0.8813, 0], abs=1e-4)
    assert prediction.select_labels(0.73).targets.tolist() == [0, UNLABELLED, UNLABELLED, 1]


def test_entropy_limit_equals_2_7_bits_at_13_classes():
    def create_probabilities(max_probability):
        return tensor([[max_probability] + [(1 - max_probability) / 12] * 12])

    below, above = create_probabilities(0.53), create_probabilities(0.52)  # 2.68 and 2.72 bits
    assert compare_views(below, below).select_labels(0.73).is_kept.item()
    assert not compare_views(above, above).select_labels(0.73).is_kept.item()


@pytest.mark.parametrize("to_array", [np.array, tensor])
def test_filter_masks_include_ppf_threshold_and_exclude_plf_limit(to_array):
    values, agreement = to_array([0.25, 0.5, 0.75, 0.25]), to_array([True, True, True, False])
    assert compute_ppf_mask(values, 0.5).tolist() == [False, True, True, False]
    assert compute_plf_mask(agreement, values, 0.5).tolist() == [True, False, False, False]


def test_fusion_interpolates_between_preview_and_network():
    network = tensor([[0.8, 0.2], [0.2, 0.8]])
    for network_weight, expected in ((0, 0.2), (0.5, 0.5), (1, 0.8)):
        assert fuse_probabilities(network, network.flip(1), network_weight)[
            0, 0
        ].item() == pytest.approx(expected, abs=0.01)


def test_match_class_fractions_preserves_ranking():
    first = torch.linspace(0.01, 0.99, 1000)
    reference = tensor([[0.0, 1]] * 100 + [[1.0, 0]] * 900).flip(0)
    class_indices = match_class_fractions(reference, torch.stack([first, 1 - first], dim=1)).argmax(
        dim=1
    )
    assert class_indices[:95].all() and not class_indices[105:].any()

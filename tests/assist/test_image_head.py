"""Tests of kernel ridge regression and of the fitted blend weight."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpg.assist.embedding import GEOMETRY_WEIGHT
from mpg.assist.image_head import fit_blend_weight
from mpg.assist.kernel_ridge import MAX_CENTRES, KernelRidge


def create_clusters(count, seed=0):
    """Return embeddings around three centres, and their (N, 3) class indicators."""
    rng = np.random.default_rng(seed)
    indicators = np.eye(3)[np.arange(count) % 3]
    rows = np.pad(indicators, ((0, 0), (0, 13))) + rng.normal(0, 0.15, (count, 16))
    rows *= np.hypot(1, GEOMETRY_WEIGHT) / np.linalg.norm(rows, axis=1, keepdims=True)
    return rows.astype(np.float32), indicators


@given(st.integers(0, 1000), st.integers(0, 29))
def test_kernel_ridge_held_out_scores_equal_a_fit_without_the_example(seed, row):
    embeddings, targets = create_clusters(30, seed)
    weights = np.random.default_rng(seed).uniform(0.2, 1, 30)
    held_out_scores = KernelRidge(embeddings, targets, weights).compute_held_out_scores()
    model = KernelRidge(*(np.delete(a, row, 0) for a in (embeddings, targets, weights)))
    assert held_out_scores[row] == pytest.approx(model.predict_scores(embeddings)[row], abs=0.01)


def test_kernel_ridge_limits_its_centres_and_accepts_duplicate_examples():
    embeddings, targets = (np.repeat(rows, 50, axis=0) for rows in create_clusters(30))
    model = KernelRidge(embeddings, targets, np.ones(len(targets)))
    unseen, expected = create_clusters(300, seed=1)
    assert len(model.centres) == MAX_CENTRES
    assert np.mean(model.predict_scores(unseen).argmax(1) == expected.argmax(1)) > 0.98


def test_fit_blend_weight_follows_the_classifier_that_is_right_on_held_out_clicks():
    rng = np.random.default_rng(0)
    classes = rng.integers(3, size=200)
    correct, random = (0.1 + 0.7 * np.eye(3)[rows] for rows in (classes, rng.permutation(classes)))
    assert fit_blend_weight(correct, random, classes, prior_mean=0.75) == 0
    assert fit_blend_weight(random, correct, classes, prior_mean=0.5) > 0.6


def test_fit_blend_weight_follows_the_prior_without_held_out_clicks():
    empty = np.empty((0, 3))
    low, high = (fit_blend_weight(empty, empty, np.empty(0, int), mean) for mean in (0.5, 0.75))
    assert 0 < low < high < 0.8

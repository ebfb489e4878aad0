"""Tests of the preview's correction from painted examples."""

import numpy as np
import pytest

from mpg.assist.examples import Examples
from mpg.assist.stroke_correction import MAX_LOGIT_STEP, StrokeCorrection

# Three clusters, all predicted as class 0. The first is clicked, and the second is painted.
CLUSTER_EMBEDDINGS = np.eye(3, dtype=np.float32)
PROBABILITIES = np.float32([0.5, 0.3, 0.2])


def correct_clusters(painted_class, class_fractions):
    """Return the (3, 3) corrected probabilities of the clusters, or None without a correction."""
    is_painted = np.arange(30) >= 6
    correction = StrokeCorrection.fit(
        CLUSTER_EMBEDDINGS[is_painted.astype(int)],
        np.tile(PROBABILITIES, (30, 1)),
        is_painted * painted_class,
        is_painted,
        np.array(class_fractions),
    )
    return correction and correction.correct_probabilities(
        np.tile(PROBABILITIES, (3, 1)), CLUSTER_EMBEDDINGS
    )


def test_stroke_that_agrees_with_the_prediction_gives_no_correction():
    assert correct_clusters(0, [0.4, 0.4, 0.2]) is None


def test_correction_changes_only_similar_patches_by_a_bounded_step():
    corrected = correct_clusters(1, [0.4, 0.4, 0.2])
    assert corrected.argmax(axis=1).tolist() == [0, 1, 0]
    assert corrected[[0, 2]] == pytest.approx(np.tile(PROBABILITIES, (2, 1)), abs=0.04)
    assert np.ptp(np.log(corrected[1] / PROBABILITIES)) <= 2 * MAX_LOGIT_STEP


def test_correction_towards_a_rare_class_is_smaller():
    frequent, rare = (correct_clusters(1, [0.5, fraction, 0.2]) for fraction in (0.3, 0.003))
    assert PROBABILITIES[1] < rare[1, 1] < frequent[1, 1] / 2


def create_examples(click_count, painted_classes):
    """Return the same `click_count` clicks on each of 3 classes, and 24 samples of each stroke."""
    classes = np.append(np.arange(3 * click_count) % 3, np.repeat(painted_classes, 24)).astype(int)
    features = np.random.default_rng(0).integers(0, 1000, (1000, 8), np.int16)[: len(classes)]
    is_click = np.arange(len(classes)) < 3 * click_count
    return Examples(features, classes, is_click, ~is_click, np.array(list("abcdefgh")))


def test_strokes_on_clicked_classes_leave_the_forest_identical():
    clicked, painted = (
        create_examples(20, classes).fit_forest(np.arange(8), 16) for classes in ([], [0, 0, 1])
    )
    assert np.array_equal(clicked.nodes, painted.nodes)


@pytest.mark.parametrize("click_count", [0, 20])
def test_class_with_only_strokes_is_learned(click_count):
    examples = create_examples(click_count, [0, 1, 2, 3])
    forest = examples.fit_forest(np.arange(8), 128)
    votes = forest.predict_votes(examples.features[examples.classes == 3])
    assert votes.mean(axis=0).argmax() == 3

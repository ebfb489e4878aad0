"""Tests of the diffusion of votes and labels over a patch graph."""

import numpy as np
import pytest

from mpg.assist.smoothing import PatchLabels, propagate_labels
from mpg.geometry.graph import build_averaging_matrix

PATCH_COUNT, CLICKED_PATCH = 21, 10


def create_chain(edge_weights):
    """Return the averaging matrix of a chain of patches, with the given weight for each link."""
    patches = np.arange(PATCH_COUNT, dtype=np.int32)
    pairs = np.column_stack([patches[:-1], patches[1:]])
    return build_averaging_matrix(pairs, edge_weights, np.full(PATCH_COUNT, 0.01))


def click_chain(edge_weights, patch_indices, classes, reliability=1.0, voxel_count=1):
    """Return the classes and corrected mask of a chain whose votes are all for class 0."""
    is_click = np.ones(len(classes), bool)
    labels = PatchLabels(
        np.array(patch_indices),
        np.array(classes),
        reliability * is_click,
        is_click,
        ~is_click,
        voxel_count * is_click,
    )
    votes = np.tile(np.float32([0.99, 0.01]), (PATCH_COUNT, 1))
    probabilities, is_corrected = propagate_labels(create_chain(edge_weights), votes, labels)
    return probabilities.argmax(axis=1), is_corrected


@pytest.mark.parametrize(("link_weight", "reliability"), [(0.01, 1.0), (1.0, 0.02)])
def test_weakly_linked_or_unreliable_click_corrects_its_neighbours(link_weight, reliability):
    edge_weights = np.ones(PATCH_COUNT - 1)
    edge_weights[CLICKED_PATCH - 1 : CLICKED_PATCH + 1] = link_weight
    classes, is_corrected = click_chain(edge_weights, [CLICKED_PATCH], [1], reliability)
    assert 3 <= classes.sum() <= 5
    np.testing.assert_array_equal(is_corrected, classes == 1)


def test_click_on_a_small_object_with_a_sharp_border_leaves_its_surroundings():
    edge_weights = np.ones(PATCH_COUNT - 1)
    edge_weights[CLICKED_PATCH - 1 : CLICKED_PATCH + 1] = 0.001
    classes, is_corrected = click_chain(edge_weights, [CLICKED_PATCH], [1], voxel_count=20)
    assert np.flatnonzero(classes).tolist() == [CLICKED_PATCH] and not is_corrected.any()


def test_correction_keeps_an_adjacent_click_of_another_class():
    patch_indices = [CLICKED_PATCH, CLICKED_PATCH + 2]
    classes, _ = click_chain(np.ones(PATCH_COUNT - 1), patch_indices, [1, 0], reliability=0.02)
    assert classes[CLICKED_PATCH - 2] == 1 and classes[CLICKED_PATCH + 2] == 0


def test_click_that_agrees_with_the_votes_corrects_nothing():
    assert not click_chain(np.ones(PATCH_COUNT - 1), [CLICKED_PATCH], [0])[1].any()

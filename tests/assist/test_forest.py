import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mpg.assist.forest import CHUNK_ROWS, Forest


def fit_forest(rows, classes, feature_indices=None, tree_count=32):
    feature_indices = (
        np.arange(rows.shape[1]) if feature_indices is None else np.array(feature_indices)
    )
    return Forest.fit(rows, classes, feature_indices, np.ones((tree_count, len(rows)), bool))


@given(st.integers(0, 999), st.integers(2, 60))
def test_forest_reproduces_every_training_label(seed, row_count):
    rng = np.random.default_rng(seed)
    rows = rng.integers(-32767, 32768, (row_count, 5), np.int16)
    classes = np.arange(row_count) % 3
    assert np.array_equal(
        fit_forest(rows, classes).predict_votes(rows), np.eye(classes.max() + 1)[classes]
    )


def test_fit_finds_informative_feature_and_ignores_unlisted_ones():
    rows = np.random.default_rng(0).integers(-1000, 1000, (2200, 30), np.int16)
    classes = (rows[:, 7] > 0).astype(int)

    def compute_accuracy(feature_indices):
        votes = fit_forest(rows[:200], classes[:200], feature_indices).predict_votes(rows[200:])
        return np.mean(votes.argmax(axis=1) == classes[200:])

    assert compute_accuracy(range(30)) > 0.95
    assert compute_accuracy(range(8, 30)) < 0.6


def test_fit_terminates_on_identical_rows_of_two_classes():
    rows = np.zeros((3, 4), np.int16)
    assert fit_forest(rows, np.array([0, 1, 1])).predict_votes(rows).sum(axis=1).tolist() == [
        1,
        1,
        1,
    ]


def test_tree_trains_only_on_its_bag():
    rows, bags = np.int16([[0], [100]]), np.array([[True, False], [True, True]])
    forest = Forest.fit(rows, np.array([0, 1]), np.array([0]), bags)
    assert forest.predict_votes(rows)[1].tolist() == [0.5, 0.5]


@given(st.integers(0, 999), st.sampled_from([0, 1, 33, CHUNK_ROWS + 1, 5 * CHUNK_ROWS]))
def test_votes_equal_a_traversal_of_each_tree(seed, row_count):
    rng = np.random.default_rng(seed)
    forest = fit_forest(rng.integers(-32767, 32768, (90, 5), np.int16), np.arange(90) % 3, None, 4)
    rows, expected = rng.integers(-32768, 32768, (row_count, 5), np.int16), 0
    for features, thresholds, children, classes in forest.nodes.transpose(0, 2, 1):
        nodes = np.zeros(row_count, int)
        for _ in range(90):
            is_upper = rows[np.arange(row_count), features[nodes]] > thresholds[nodes]
            nodes = children[nodes] + is_upper
        expected += np.eye(3)[classes[nodes]] / 4
    assert np.array_equal(forest.predict_votes(rows), expected)

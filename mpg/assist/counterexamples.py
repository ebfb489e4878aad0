"""Pseudo-labels that keep a new class from spreading over the only scan that it is clicked on.

If that scan has no examples of the other classes, any feature that tells it from the other scans,
such as its exposure or density, also separates the new class, which then wins the whole scan.
"""

from collections.abc import Sequence

import numpy as np

from mpg.assist.examples import Examples
from mpg.assist.forest import Forest
from mpg.assist.imputation import zero_missing_features
from mpg.geometry.features import get_feature_mask

MIN_COUNT_RATIO = 8  # of the median class's example count to a rare class's
CANDIDATE_COUNT = 512
CANDIDATES_PER_COUNTEREXAMPLE = 8
TREE_COUNT = 32


def find_rare_classes(classes: np.ndarray) -> np.ndarray:
    """Return the (K,) mask of the classes with far fewer examples than the median class."""
    counts = np.bincount(classes)
    return MIN_COUNT_RATIO * counts <= np.median(counts)


def select_counterexamples(
    examples: Examples,
    is_in_scan: np.ndarray,
    candidates: np.ndarray,
    missing_attributes: Sequence[str],
) -> tuple[np.ndarray, np.ndarray]:
    """Return rows of a scan's (M, F) `candidates`, and the classes that the other scans give them.

    They are the most confident rows of each class that has no example in the scan.
    """
    feature_indices = np.flatnonzero(get_feature_mask(examples.feature_names, missing_attributes))
    bags = np.tile(~is_in_scan, (TREE_COUNT, 1))
    forest = Forest.fit(examples.features, examples.classes, feature_indices, bags)
    votes = forest.predict_votes(zero_missing_features(candidates))
    classes, order = votes.argmax(axis=1), np.argsort(-votes.max(axis=1), kind="stable")
    is_selected = np.zeros(len(candidates), bool)
    for class_index in np.setdiff1d(classes, examples.classes[is_in_scan]):
        rows = order[classes[order] == class_index]
        is_selected[rows[: 1 + len(rows) // CANDIDATES_PER_COUNTEREXAMPLE]] = True
    return np.flatnonzero(is_selected), classes[is_selected]

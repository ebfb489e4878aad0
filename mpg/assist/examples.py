"""The preview's training examples, and an estimate of each one's label noise."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mpg.assist.forest import Forest
from mpg.assist.imputation import impute_features

FOLD_COUNT, TREES_PER_FOLD = 8, 12
LABEL_NOISE_RATE = 0.02  # how often a click is expected to have the wrong class
SHARPENING_POWER = 2.0  # a forest's votes are flatter than the true probabilities
MIN_STROKE_EXAMPLES = 2
# The samples of a painted stroke are near duplicates. Together they weigh about as much as a click.
PAINTED_WEIGHT = 1 / 32
# A class with this many other examples, and this ratio to the median class's, needs no strokes.
SUFFICIENT_COUNT, SUFFICIENT_RATIO = 3, 0.25
# In a class with fewer examples, an outlier is more often a new variant than label noise.
MIN_EXAMPLES_FOR_NOISE_TEST = 15


@dataclass(frozen=True, eq=False)
class Examples:
    """Holds N labelled feature rows, whose classes are numbered consecutively from 0."""

    raw_features: np.ndarray  # (N, F) int16 features, `MISSING_FEATURE` where a scan lacks them
    classes: np.ndarray  # (N,)
    is_click: np.ndarray  # (N,) bool; the others are samples of strokes
    is_painted: np.ndarray  # (N,) bool: the samples of local strokes, as opposed to imports
    feature_names: np.ndarray  # (F,) str

    @cached_property
    def features(self) -> np.ndarray:
        """Return the (N, F) features, with missing values imputed."""
        return impute_features(self.raw_features, self.classes, self.feature_names)

    @cached_property
    def is_fitted(self) -> np.ndarray:
        """Return the (N,) mask of the classifiers' examples. Other strokes only correct them."""
        return self._inclusion_probabilities > 0

    @cached_property
    def out_of_fold_votes(self) -> np.ndarray:
        """Return the (N, K) class votes on each example by trees that were not trained on it."""
        folds = (self._feature_hashes * FOLD_COUNT).astype(int)
        bags = folds != np.arange(FOLD_COUNT * TREES_PER_FOLD)[:, None] % FOLD_COUNT
        bags &= self._assign_to_trees(self._inclusion_probabilities, FOLD_COUNT * TREES_PER_FOLD)
        fold_forest = self._fit_bags(np.arange(len(self.feature_names)), bags)
        votes = np.empty((len(folds), fold_forest.class_count), np.float32)
        for fold in range(FOLD_COUNT):
            in_fold = folds == fold
            votes[in_fold] = fold_forest[fold::FOLD_COUNT].predict_votes(self.features[in_fold])
        return votes

    @cached_property
    def label_reliability(self) -> np.ndarray:
        """Return the (N,) posterior probability that each example's class is not label noise."""
        class_counts = np.bincount(self.classes, self._inclusion_probabilities)
        sharpened = (self.out_of_fold_votes + 0.01) ** SHARPENING_POWER
        likelihood = sharpened[np.arange(len(sharpened)), self.classes] / sharpened.sum(axis=1)
        joint_correct = (1 - LABEL_NOISE_RATE) * likelihood
        joint_noisy = LABEL_NOISE_RATE * (1 - likelihood) / (len(class_counts) - 1)
        posterior = joint_correct / (joint_correct + joint_noisy)
        return np.where(class_counts[self.classes] < MIN_EXAMPLES_FOR_NOISE_TEST, 1, posterior)

    @cached_property
    def weights(self) -> np.ndarray:
        """Return the (N,) weights from 0 to 1, which are lower for strokes and label noise."""
        return self.label_reliability * self._inclusion_probabilities

    def fit_forest(self, feature_indices: np.ndarray, tree_count: int) -> Forest:
        """Fit trees that split on `feature_indices`. Reliable examples are in more of them."""
        return self._fit_bags(feature_indices, self._assign_to_trees(self.weights, tree_count))

    def _fit_bags(self, feature_indices: np.ndarray, bags: np.ndarray) -> Forest:
        """Fit a tree to each row of the (T, N) mask `bags`, or to all examples if it is empty."""
        rows, bags = self.is_fitted, bags[:, self.is_fitted]
        bags[~bags.any(axis=1)] = True
        return Forest.fit(self.features[rows], self.classes[rows], feature_indices, bags)

    @cached_property
    def median_count(self) -> float:
        """Return the median class's number of examples, with painted ones at their weight."""
        counts = np.where(self.is_painted, self._inclusion_probabilities, 1)
        return max(1, float(np.median(np.bincount(self.classes, counts))))

    @cached_property
    def _inclusion_probabilities(self) -> np.ndarray:
        """Return the (N,) probability that a tree trains on each example, before label noise.

        A class with far more examples than the others would win every ambiguous region, so each
        tree gets no more imported examples of a class than the median class has examples.
        """
        classes, is_painted = self.classes, self.is_painted
        import_limit = max(MIN_STROKE_EXAMPLES, np.median(np.bincount(classes, ~is_painted)))
        import_counts = np.bincount(classes, ~self.is_click & ~is_painted).clip(import_limit)
        probabilities = np.where(self.is_click, 1, import_limit / import_counts[classes])
        painted_fractions = _compute_painted_fractions(
            np.bincount(classes, is_painted), np.bincount(classes, probabilities * ~is_painted)
        )
        return np.where(is_painted, painted_fractions[classes], probabilities)

    def _assign_to_trees(self, fractions: np.ndarray, tree_count: int) -> np.ndarray:
        """Return a (T, N) mask that puts example i in about `fractions[i]` of the trees."""
        return (self._feature_hashes + np.arange(tree_count)[:, None] / tree_count) % 1 < fractions

    @cached_property
    def _feature_hashes(self) -> np.ndarray:
        """Return an (N,) hash in [0, 1) of each example, independent of the other examples."""
        return self.features.sum(axis=1) * 0.6180339887 % 1


def _compute_painted_fractions(painted_counts: np.ndarray, other_counts: np.ndarray) -> np.ndarray:
    """Return the (K,) fraction of each class's painted examples that a tree trains on.

    It is zero unless the class's strokes outweigh its other examples, or those are insufficient.
    An insufficient class is filled up to the median class, but not above a class with no stroke.
    """
    discounted = PAINTED_WEIGHT * painted_counts
    discounted = discounted.clip(max=max(MIN_STROKE_EXAMPLES, np.median(other_counts + discounted)))
    median_other = np.median(other_counts)
    is_insufficient = other_counts < max(SUFFICIENT_COUNT, SUFFICIENT_RATIO * median_other)
    fill_count = max(SUFFICIENT_COUNT, other_counts[painted_counts == 0].min(initial=median_other))
    missing_counts = np.maximum(discounted, fill_count * is_insufficient) - other_counts
    return missing_counts.clip(0, painted_counts) / painted_counts.clip(1)

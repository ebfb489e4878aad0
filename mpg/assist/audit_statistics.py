"""Stratified sampling for audits: the sample size of each class, and the resulting estimates."""

from dataclasses import dataclass

import numpy as np

from mpg.arrays import Columns
from mpg.proportions import Proportion

# This fraction of the sample is allocated equally to the classes, and the rest by class size.
UNIFORM_FRACTION = 0.3


def allocate_sample_sizes(class_sizes: np.ndarray, total_count: int) -> np.ndarray:
    """Return how many of `total_count` audit points to draw from each class.

    Each non-empty class gets at least one point, and at most its entry in `class_sizes`.
    """
    allocated = np.minimum(class_sizes, 1)
    while (remaining := min(total_count, class_sizes.sum()) - allocated.sum()) > 0:
        open_sizes = np.where(allocated < class_sizes, class_sizes, 0)
        proportional = (1 - UNIFORM_FRACTION) * open_sizes / open_sizes.sum()
        uniform = UNIFORM_FRACTION * (open_sizes > 0) / np.sum(open_sizes > 0)
        fractions = proportional + uniform
        increments = np.diff(np.round(remaining * fractions.cumsum()), prepend=0).astype(int)
        allocated = np.minimum(allocated + increments, class_sizes)
    return allocated


@dataclass(frozen=True, eq=False)
class AuditAnswers(Columns):
    """Holds N audited points, weighted to represent all the points that could be drawn."""

    labelled_class: np.ndarray  # the class in the labelling under audit
    true_class: np.ndarray  # the class that the auditor chose
    confidence: np.ndarray
    weight: np.ndarray

    @property
    def is_correct(self) -> np.ndarray:
        return self.labelled_class == self.true_class

    def estimate_accuracy(self, max_error_weight: float = 0.0) -> Proportion | None:
        """Return the weighted fraction of correct labels, or None if there are no answers.

        `max_error_weight` is the largest weight that an unsampled error could have.
        """
        hits, misses = self.weight[self.is_correct], self.weight[~self.is_correct]
        return Proportion.from_weights(hits, misses, max_miss_weight=max_error_weight)

    def estimate_precision(self, class_id: int) -> Proportion | None:
        """Return the fraction of the points labelled `class_id` that truly have that class."""
        return self[self.labelled_class == class_id].estimate_accuracy()

    def estimate_recall(self, class_id: int) -> Proportion | None:
        """Return the fraction of the points of true class `class_id` that are labelled so.

        The interval allows for missed points in sparsely sampled classes.
        """
        max_other_weight = self.weight[self.labelled_class != class_id].max(initial=0)
        return self[self.true_class == class_id].estimate_accuracy(
            max_error_weight=max_other_weight
        )

    def compute_confusion(self, class_ids: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return two (true, labelled) matrices: answer counts, and estimated point fractions."""
        is_true = np.equal.outer(class_ids, self.true_class)
        is_labelled = np.equal.outer(class_ids, self.labelled_class)
        fractions = (is_true * self.weight / self.weight.sum()) @ is_labelled.T
        return is_true.astype(int) @ is_labelled.T, fractions

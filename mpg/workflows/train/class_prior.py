"""The blend's correction for classes that are clicked more often than they occur.

It is valid only for clicks that are typical of their classes. Suggested and corrective clicks go
where the preview is wrong, which already moves the borders, and a second correction harms.
"""

import numpy as np

from mpg.assist.examples import SHARPENING_POWER, TREES_PER_FOLD
from mpg.workflows.learning import ProjectPreview

# The correction fades out between these ratios of the errors on clicks to the expected errors.
TYPICAL_ERROR_RATIO, TARGETED_ERROR_RATIO = 1.15, 1.45


def compute_prior_ratios(preview: ProjectPreview, scan_id: int) -> np.ndarray:
    """Return each class's predicted fraction of the scans, over its fraction of the examples."""
    class_weights = np.bincount(preview.examples.classes, preview.examples.weights)
    class_fractions = preview.get_classifier(scan_id).class_fractions
    return (class_fractions * class_weights.sum() / class_weights).astype(np.float32)


def measure_prior_strength(preview: ProjectPreview, scan_id: int) -> float:
    """Return 1 if the clicks are as easy to predict as random points, and 0 if far harder.

    That estimate is noisy. A click that was made on its own, in view of a prediction, is known not
    to be random, so the strength also falls with the fraction of those.
    """
    examples = preview.examples
    click_count = int(examples.is_click.sum())
    if click_count <= preview.snapshot.single_click_count:
        return 0.0
    forest = preview.get_classifier(scan_id).forest[:TREES_PER_FOLD]  # as noisy as the held-out one
    sample = np.ascontiguousarray(preview.feature_sample[:, : len(examples.feature_names)])
    error_ratio = compute_error_ratio(
        examples.out_of_fold_votes[examples.is_click],
        examples.classes[examples.is_click],
        forest.predict_votes(sample),
    )
    strength = float(np.interp(error_ratio, [TYPICAL_ERROR_RATIO, TARGETED_ERROR_RATIO], [1, 0]))
    return strength * (1 - preview.snapshot.single_click_count / click_count)


def compute_error_ratio(
    held_out_votes: np.ndarray, classes: np.ndarray, sample_votes: np.ndarray
) -> float:
    """Return the errors of (N, K) `held_out_votes` on N clicks, over those expected at random.

    The expectation is the mean error probability of those (M, K) `sample_votes`, on random voxels,
    that predict the same class as the click's votes.
    """
    predicted, sample_predicted = held_out_votes.argmax(axis=1), sample_votes.argmax(axis=1)
    sharpened, class_count = sample_votes**SHARPENING_POWER, sample_votes.shape[1]
    error_probabilities = 1 - sharpened.max(axis=1) / sharpened.sum(axis=1)
    error_sums = np.bincount(sample_predicted, error_probabilities, class_count)
    class_error_rates = error_sums / np.bincount(sample_predicted, minlength=class_count).clip(1)
    return float((np.sum(predicted != classes) + 1) / (class_error_rates[predicted].sum() + 1))

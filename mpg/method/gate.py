"""CW-BASS v2's gate (Tarubinga, 2026): a test of whether a teacher's confidence is reliable."""

import numpy as np

from mpg.method.events import ClassNoise, GateResult
from mpg.method.thresholds import STRICT_THRESHOLD
from mpg.proportions import Proportion

TAIL_PROBABILITY = 0.05  # each bound is one-sided
MIN_HELD_OUT_COUNT = 59  # with fewer, the lower bound is below 95% even if all are correct


def evaluate_gate(
    predicted_ids: np.ndarray, true_ids: np.ndarray, confidence: np.ndarray, weights: np.ndarray
) -> GateResult:
    """Choose the pseudo-label rule from a teacher's predictions for N held-out points.

    All arrays are (N,); `weights` are sampling weights. The paper compares the precision of the
    confident predictions with the threshold, over millions of pixels. With a few hundred points,
    the confidence interval of that precision is compared instead.
    """
    held_out_count = len(true_ids)
    is_confident, is_correct = confidence >= STRICT_THRESHOLD, predicted_ids == true_ids
    precision = Proportion.from_weights(
        weights[is_confident & is_correct],
        weights[is_confident & ~is_correct],
        tail_probability=TAIL_PROBABILITY,
    )
    if precision is None:
        has_enough_points = held_out_count >= MIN_HELD_OUT_COUNT
        return GateResult("floor" if has_enough_points else "undecided", held_out_count)
    noise = []
    for class_id in np.unique(predicted_ids[is_confident]).tolist():
        is_in_class = is_confident & (predicted_ids == class_id)
        error_rate = np.average(~is_correct[is_in_class], weights=weights[is_in_class])
        noise.append(ClassNoise(class_id, int(is_in_class.sum()), float(error_rate)))
    reliability = (precision.low, precision.value, precision.high)
    statistics = (held_out_count, precision.sample_count, reliability, tuple(noise))
    if precision.low >= STRICT_THRESHOLD:
        return GateResult("strict", *statistics)
    return GateResult("floor" if precision.high < STRICT_THRESHOLD else "undecided", *statistics)

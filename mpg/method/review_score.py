"""The "Needs review" score, from the confidence, PPF and PLF. No torch import."""

from collections.abc import Callable

import numpy as np
from scipy.special import expit

# Of the log-odds of an error. The confidence already reflects the network and the preview.
COEFFICIENTS = {"confidence": 1.0, "ppf": 0.05, "entropy": 0.2, "plf": 0.1}
INTERCEPT = 0.3
PROBABILITY_MARGIN, ENTROPY_MARGIN = 0.002, 0.01  # keep the logarithms finite

# Returns the (N,) values of a field of `mpg.project.Evidence`, given its name.
FieldGetter = Callable[[str], np.ndarray]


def compute_review_score(
    class_ids: np.ndarray, confidence: np.ndarray, get_field: FieldGetter
) -> np.ndarray:
    """Return an (N,) score from 0 to 1 that rises with the odds that `class_ids` are wrong."""
    signals = compute_error_signals(class_ids, confidence, get_field)
    return expit(INTERCEPT + sum(COEFFICIENTS[name] * values for name, values in signals.items()))


def compute_error_signals(
    class_ids: np.ndarray, confidence: np.ndarray, get_field: FieldGetter
) -> dict[str, np.ndarray]:
    """Return named (N,) float32 signals. Taken alone, each is higher where errors are likelier."""
    ppf_support = get_field("ppf_confidence") * (get_field("ppf_class") == class_ids)
    has_plf_support = get_field("plf_agreement") & (get_field("plf_class") == class_ids)
    return {
        "confidence": _compute_error_log_odds(confidence),
        "ppf": 1 - ppf_support.astype(np.float32),
        "entropy": np.log(get_field("plf_entropy").astype(np.float32) + ENTROPY_MARGIN),
        "plf": (~has_plf_support).astype(np.float32),
    }


def _compute_error_log_odds(probabilities: np.ndarray) -> np.ndarray:
    """Return the log-odds of 1 - `probabilities`."""
    probabilities = probabilities.astype(np.float32)
    return np.log((1 + PROBABILITY_MARGIN - probabilities) / (probabilities + PROBABILITY_MARGIN))

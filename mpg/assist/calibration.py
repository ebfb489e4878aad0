"""Calibration of a model's probabilities to the probability that its prediction is correct."""

import numpy as np
from scipy.special import expit

# Votes that are averaged over trees and neighbours are flatter than the true probabilities. A
# power fitted to each project's clicks did worse than this one: they are a small, biased sample.
SHARPENING_POWER = 1.5
IDENTITY_CORRECTION = np.array([1.0, 0.0])
PRIOR_DEVIATIONS = np.array([0.3, 0.6])  # standard deviations of the slope and the offset
MIN_SLOPE = 0.05  # positive, so that calibration preserves the ranking of the points


def normalise_rows(values: np.ndarray) -> np.ndarray:
    """Return (N, K) `values` scaled so that each row sums to 1."""
    return values / np.einsum("nk->n", values)[:, None]  # `sum` is slow on short rows


def estimate_confidence(probabilities: np.ndarray) -> np.ndarray:
    """Return the (N,) uncalibrated confidence in the top class of (N, K) `probabilities`."""
    sharpened = probabilities**SHARPENING_POWER
    return sharpened.max(axis=1) / sharpened.sum(axis=1)


def fit_correction(
    log_odds: np.ndarray, is_correct: np.ndarray, weight: np.ndarray
) -> tuple[float, float]:
    """Return the slope and offset of Platt scaling, fitted to N weighted `log_odds`.

    A Gaussian prior keeps them near the identity when N is small.
    """
    design = np.column_stack([log_odds, np.ones(len(log_odds))])
    weight = weight * weight.sum() / (weight @ weight)  # sums to the effective sample size

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the negative log posterior and its gradient."""
        logits = design @ parameters
        z_scores = (parameters - IDENTITY_CORRECTION) / PRIOR_DEVIATIONS
        loss = weight @ (np.logaddexp(0, logits) - is_correct * logits) + z_scores @ z_scores / 2
        residuals = weight * (expit(logits) - is_correct)
        return loss, residuals @ design + z_scores / PRIOR_DEVIATIONS

    from scipy.optimize import minimize  # slow to import, and needed only after an audit

    bounds = [(MIN_SLOPE, None), (None, None)]
    parameters = minimize(compute_loss, IDENTITY_CORRECTION, jac=True, bounds=bounds, tol=1e-12).x
    return float(parameters[0]), float(parameters[1])


def compute_calibration_error(
    confidence: np.ndarray, is_correct: np.ndarray, bin_count: int = 15
) -> float:
    """Return the expected calibration error: the mean gap between confidence and accuracy."""
    bin_indices = np.minimum((confidence * bin_count).astype(int), bin_count - 1)
    return float(np.abs(np.bincount(bin_indices, confidence - is_correct)).sum() / len(confidence))

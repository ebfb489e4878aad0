"""CPCM's losses, as its reference implementation computes them."""

import math

from torch import Tensor

UNLABELLED = -1
EPSILON = 1e-4
RAMP_EPOCHS = 5
CLASS_COUNT_PRIOR = 20  # added to each class's voxel count, so that outliers get no large weight


def log_softmax(scores: Tensor) -> Tensor:
    """Return the log-softmax of (N, K) `scores` over the K classes.

    The result is column-major: on a CPU, torch is ten times slower along a short last axis.
    """
    return scores.T.contiguous().log_softmax(dim=0).T


def compute_partial_cross_entropy(
    log_probabilities: Tensor, labels: Tensor, balance: float = 0, scale: Tensor | float = 1
) -> Tensor:
    """Return the mean cross-entropy over the labelled voxels, or zero if there are none.

    `log_probabilities` is (N, K) and `labels` is (N,). With `balance` 1, each class present has
    equal weight; with 0, each voxel has. `scale` multiplies each voxel's term, but not the
    denominator of the mean.
    """
    weights, labels = (labels != UNLABELLED).float(), labels.clamp(min=0)
    if balance:
        class_counts = weights.new_zeros(log_probabilities.shape[1]).index_add_(0, labels, weights)
        weights *= (class_counts + CLASS_COUNT_PRIOR).pow(-balance)[labels]
    log_likelihoods = log_probabilities.T.gather(0, labels[None])[0]
    return -(log_likelihoods * weights * scale).sum() / weights.sum().clamp(min=1e-9)


def compute_js_divergence(p: Tensor, q: Tensor) -> Tensor:
    """Return twice the Jensen-Shannon divergence of (N, K) probabilities, averaged over N."""
    mixture = (p + q) / 2 + EPSILON
    terms = p * (p / mixture + EPSILON).log() + q * (q / mixture + EPSILON).log()
    return terms.sum() / max(len(p), 1)


def compute_masked_consistency(first: Tensor, second: Tensor, masked: Tensor) -> Tensor:
    """Return the divergence of the `masked` view's (N, K) probabilities from two unmasked views'.

    Gradients flow to `masked` only.
    """
    first_divergence = compute_js_divergence(first.detach(), masked)
    return first_divergence + compute_js_divergence(second.detach(), masked)


def compute_ramp_weight(epoch: int) -> float:
    """Return the weight of the unsupervised losses, which rises to 1 over `RAMP_EPOCHS`.

    Their targets come from the network, whose first predictions are random.
    """
    return math.exp(-5 * (1 - min(epoch, RAMP_EPOCHS) / RAMP_EPOCHS) ** 2)

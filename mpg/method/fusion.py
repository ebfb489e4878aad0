"""The blend of the class probabilities of network, preview and refinement, and its fitting."""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from mpg.method.blend import Blend, HoldoutScore
from mpg.method.cpcm import log_softmax

PROBABILITY_FLOOR = 0.01  # so that a zero in one model cannot force the product to zero
SAMPLE_SIZE, ITERATION_COUNT, STEP_POWER = 20_000, 24, 0.3  # of `match_class_fractions`

# The posterior of both weights is evaluated on a grid. Its prior is normal around their defaults.
WEIGHT_GRID, PRIOR_DEVIATION = torch.linspace(0, 1, 11).tolist(), 0.1
# Marginalising over these keeps a model from gaining weight just by being more confident.
LOGIT_SCALES = torch.tensor([0.7, 1, 1.4, 2, 2.8, 4])
LIKELIHOOD_FLOOR = 0.005  # a click may have the wrong class


class ModelOutputs(NamedTuple):
    """The (V, K) class probabilities of the three models."""

    network: Tensor
    preview: Tensor
    refinement: Tensor | None  # None if it has no weight


def blend_probabilities(
    outputs: ModelOutputs, blend: Blend, prior_ratios: Tensor | None = None
) -> Tensor:
    """Return the (V, K) probabilities that `blend` makes of `outputs`.

    `prior_ratios` (K,) are each class's fraction of the scans over its fraction of the examples.
    """
    probabilities = fuse_probabilities(outputs.network, outputs.preview, blend.network_weight)
    if outputs.refinement is not None:
        probabilities = probabilities.lerp(outputs.refinement, blend.refinement_weight)
    if prior_ratios is None or not blend.prior_power:
        return probabilities
    probabilities = probabilities * prior_ratios**blend.prior_power
    return probabilities.div_(probabilities.sum(dim=1, keepdim=True))


def fuse_probabilities(network: Tensor, preview: Tensor, network_weight: float) -> Tensor:
    """Return the weighted geometric mean of the (V, K) probabilities `network` and `preview`.

    If `network_weight` is 1, `network` is returned unchanged.
    """
    if network_weight == 1:
        return network
    preview_scores = (preview + PROBABILITY_FLOOR).log()
    network_scores = (network + PROBABILITY_FLOOR).log()
    return log_softmax(torch.lerp(preview_scores, network_scores, network_weight)).exp()


def fit_blend(outputs: ModelOutputs, classes: Tensor, groups: Tensor, default: Blend) -> Blend:
    """Return the posterior mean of both weights, given `outputs` for N held-out `classes`.

    Rows with the same index in `groups` (N,) are correlated, so n of them count as √n. With few
    rows the result stays near `default`. `prior_power` is not fitted, because held-out labels do
    not have the class fractions of the scans.
    """
    refinement_grid = [0.0] if outputs.refinement is None else WEIGHT_GRID
    grid = torch.tensor(list(product(WEIGHT_GRID, refinement_grid)))  # (G, 2)
    probabilities = torch.stack(
        [blend_probabilities(outputs, Blend(*row)) for row in grid.tolist()]
    )
    logits = (probabilities + PROBABILITY_FLOOR).log() * LOGIT_SCALES[:, None, None, None]
    likelihoods = logits.softmax(dim=3)[:, :, torch.arange(len(classes)), classes]  # (S, G, N)
    row_weights = groups.bincount()[groups].rsqrt()
    log_likelihood = ((likelihoods + LIKELIHOOD_FLOOR).log() @ row_weights).logsumexp(dim=0)
    prior_mean = torch.tensor([default.network_weight, default.refinement_weight])
    log_prior = -((grid - prior_mean) / PRIOR_DEVIATION).square().sum(dim=1) / 2
    network, refinement = ((log_likelihood + log_prior).softmax(dim=0) @ grid).tolist()
    return replace(
        default, network_weight=round(network, 3), refinement_weight=round(refinement, 3)
    )


def score_blend(
    outputs: ModelOutputs, classes: Tensor, groups: Tensor, blend: Blend
) -> HoldoutScore:
    """Compare `blend`, before its class prior, with the preview on N held-out `classes`."""
    is_preview_correct = outputs.preview.argmax(dim=1) == classes
    is_correct = blend_probabilities(outputs, blend).argmax(dim=1) == classes
    group_gains = groups.bincount(is_correct.float() - is_preview_correct.float())
    return HoldoutScore(
        point_count=len(classes),
        preview_correct_count=int(is_preview_correct.sum()),
        blend_correct_count=int(is_correct.sum()),
        improved_group_count=int((group_gains > 0).sum()),
        worsened_group_count=int((group_gains < 0).sum()),
        region_count=int((groups.bincount() > 1).sum()),
    )


def match_class_fractions(reference: Tensor, probabilities: Tensor, strength: float = 1) -> Tensor:
    """Rescale (V, K) `probabilities` so each class is the argmax about as often as in `reference`.

    A briefly trained network locates class boundaries well, but misestimates class frequencies.
    The scales are raised to the power `strength`, so 0 changes nothing.
    """
    stride, class_count = 1 + len(reference) // SAMPLE_SIZE, reference.shape[1]

    def count_predictions(scores: Tensor) -> Tensor:
        """Return the smoothed number of rows in which each class has the highest score."""
        return torch.bincount(scores.max(dim=1).indices, minlength=class_count) + 5

    target_counts = count_predictions(reference[::stride])
    sample = probabilities[::stride].contiguous()
    class_scales = torch.ones(class_count)
    for _ in range(ITERATION_COUNT):
        class_scales *= (target_counts / count_predictions(sample * class_scales)) ** STEP_POWER
    rescaled = probabilities * class_scales**strength
    return rescaled.div_(rescaled.sum(dim=1, keepdim=True))

"""MPG's loss on one batch: Eq. 6-7 in stage 1, and Eq. 12-13 in stage 2."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mpg.method.batches import Batch
from mpg.method.cpcm import (
    CLASS_COUNT_PRIOR,
    UNLABELLED,
    compute_js_divergence,
    compute_masked_consistency,
    compute_partial_cross_entropy,
)
from mpg.method.cwbass import PseudoLabelSelector, compute_boundary_mask
from mpg.method.model import Model, PrototypeNetwork
from mpg.method.network_pass import ViewOutput
from mpg.method.plf import compare_views
from mpg.method.ppf import compute_contrastive_loss, compute_prototype_pseudo_labels
from mpg.method.recipes import Recipe

# 0 weights all labelled voxels equally, and 1 all classes. Crops already favour rare classes.
DENSE_CLASS_BALANCE = 0.25


class ObjectiveResult(NamedTuple):
    """The loss of a batch, and the fraction of its voxels that each filter keeps."""

    loss: Tensor
    ppf_kept: Tensor
    plf_kept: Tensor


def compute_objective(
    model: Model,
    batch: Batch,
    recipe: Recipe,
    ramp_weight: float,
    selector: PseudoLabelSelector | None = None,
) -> ObjectiveResult:
    """Return the student's loss on `batch`, and update its prototype bank.

    `ramp_weight` scales the consistency, masked and PPF terms. A `selector` replaces PLF's entropy
    test. Nothing here may wait for the device, or a GPU would idle while the rest is launched.
    """
    student, weights = model.student, recipe.weights
    labels, seeds, has_labels = batch.labels, batch.seeds, batch.has_labels
    is_unlabelled, labelled_classes = labels == UNLABELLED, labels[batch.labelled_rows]
    # A class without labels has no prototype, so PPF skips voxels whose seeds favour such classes.
    is_ppf_candidate = is_unlabelled & (seeds @ (1 - 2 * has_labels.float()) < 0)
    outputs = _run_network(student, batch)
    scores = [output.scores for output in outputs]
    probabilities = [view_scores.exp() for view_scores in scores]

    loss = ramp_weight * weights.consistency * compute_js_divergence(*probabilities)
    seed_weights = seeds.T.contiguous() / seeds.sum()  # (K, N), the memory order of the scores
    if batch.class_trust is not None:
        seed_weights = merge_dense_targets(seed_weights, labels, batch.class_trust)
    for view_scores in scores:
        # Examples have a mean of their own, so that dense labels cannot outnumber the clicks.
        loss += weights.clicks * compute_partial_cross_entropy(view_scores, batch.examples)
        loss += weights.seeds * -(seed_weights * view_scores.T).sum()

    if batch.masked_pass is not None:
        with _freeze_batch_statistics(student):
            (masked,) = batch.masked_pass.run_network(student)
        first, second = (values.detach()[batch.masked_rows] for values in probabilities)
        masked_loss = compute_masked_consistency(first, second, masked.scores.exp())
        loss += ramp_weight * weights.masked * masked_loss

    # In stage 2, prototypes and pseudo-labels supervise only the first view.
    for output in outputs[: 2 if model.teacher is None else 1]:
        labelled_features = output.select_features(batch.labelled_rows)
        loss += weights.contrastive * compute_contrastive_loss(
            labelled_features, labelled_classes, len(model.class_ids)
        )
        prototypes = student.bank.update(labelled_features, labelled_classes)
        has_all_prototypes = (student.bank.seen >= has_labels).all()
        ppf = compute_prototype_pseudo_labels(
            output.select_features(), prototypes, recipe.ppf_threshold
        ).restrict_to(is_ppf_candidate & has_all_prototypes)
        ppf_loss = compute_partial_cross_entropy(output.scores, ppf.targets, recipe.class_balance)
        loss += ramp_weight * weights.ppf * ppf_loss

    is_plf_kept = torch.zeros_like(is_unlabelled)
    if model.teacher is not None:
        prediction = batch.teacher_prediction or compare_views(
            *(output.scores.exp() for output in _run_network(model.teacher, batch))
        )
        if selector:
            plf = selector.select_labels(prediction)
        else:
            plf = prediction.select_labels(recipe.plf_entropy_limit)
        plf = plf.restrict_to(is_unlabelled)
        is_plf_kept = plf.is_kept
        confidence_weights = plf.confidence**recipe.confidence_power
        loss += weights.plf * compute_partial_cross_entropy(
            scores[0], plf.targets, recipe.class_balance, confidence_weights
        )
        if recipe.boundary:
            coordinates = batch.passes[0].coordinates[outputs[0].cell_indices]
            is_boundary = compute_boundary_mask(plf.label, coordinates)
            boundary_targets = plf.restrict_to(is_boundary).targets
            boundary_loss = compute_partial_cross_entropy(scores[0], boundary_targets)
            loss += weights.plf * recipe.boundary * boundary_loss
    return ObjectiveResult(loss, ppf.is_kept.float().mean(), is_plf_kept.float().mean())


def merge_dense_targets(seed_weights: Tensor, labels: Tensor, class_trust: Tensor) -> Tensor:
    """Return (K, N) `seed_weights`, which sum to 1, with one-hot targets where there are `labels`.

    A labelled voxel has a mean weight of 1 / N, and more in a class that is rare in the batch. Any
    other voxel keeps its seed target, weighted down by the (K,) `class_trust` of its classes.
    """
    class_count, voxel_count = seed_weights.shape
    one_hot = (labels == torch.arange(class_count, device=labels.device)[:, None]).float()
    class_counts = one_hot.sum(dim=1)
    class_weights = (class_counts + CLASS_COUNT_PRIOR) ** -DENSE_CLASS_BALANCE
    class_weights *= class_counts.sum() / (class_weights @ class_counts).clamp(min=1e-9)
    seed_trust = class_trust @ seed_weights / seed_weights.sum(dim=0).clamp(min=1e-20)
    seed_scales = (1 - seed_trust) * (labels == UNLABELLED)
    return seed_weights * seed_scales + one_hot * (class_weights / voxel_count)[:, None]


def _run_network(network: PrototypeNetwork, batch: Batch) -> list[ViewOutput]:
    """Return the outputs of `network` for the first and the second view of `batch`."""
    return [output for view_pass in batch.passes for output in view_pass.run_network(network)]


@contextmanager
def _freeze_batch_statistics(network: PrototypeNetwork) -> Iterator[None]:
    """Suspend updates of the batch norms' running statistics, which masked inputs would bias."""
    momenta = {
        module: module.momentum
        for module in network.modules()
        if isinstance(module, nn.BatchNorm1d)
    }
    for norm in momenta:
        norm.momentum = 0.0
    try:
        yield
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum

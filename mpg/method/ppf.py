"""MPG's prototypes: the contrastive loss, and prototype-based pseudo-labels (PPF)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot

from mpg.method.cpcm import UNLABELLED, log_softmax
from mpg.method.filters import compute_ppf_mask

TEMPERATURE = 0.1
BANK_MOMENTUM = 0.9


class PseudoLabels(NamedTuple):
    """The predicted class indices of N voxels, and which of them a filter keeps."""

    label: Tensor  # (N,)
    confidence: Tensor  # (N,)
    is_kept: Tensor  # (N,) bool

    @property
    def targets(self) -> Tensor:
        """The (N,) labels, with `UNLABELLED` for those that are not kept."""
        return self.label.masked_fill(~self.is_kept, UNLABELLED)

    def restrict_to(self, mask: Tensor) -> "PseudoLabels":
        """Return a copy that also rejects the labels where the (N,) `mask` is false."""
        return self._replace(is_kept=self.is_kept & mask)


def compute_class_prototypes(
    features: Tensor, labels: Tensor, class_count: int
) -> tuple[Tensor, Tensor]:
    """Return the (K, C) class means of (L, C) `features`, and the (K,) counts (MPG Eq. 1)."""
    membership = one_hot(labels, class_count).T.to(features.dtype)  # (K, L)
    counts = membership.sum(dim=1)
    return membership @ features / counts.clamp(min=1)[:, None], counts


def compute_contrastive_loss(features: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Return the mean cosine between class prototypes, minus that within classes (MPG Eq. 2).

    `features` is (L, C) and `labels` is (L,). Each mean is over the classes that have a pair,
    because the paper's formula would divide by zero.
    """
    unit_means, counts = compute_class_prototypes(normalize(features), labels, class_count)
    within_class = _compute_mean_pair_cosine(unit_means * counts[:, None], counts)
    prototypes, _ = compute_class_prototypes(features, labels, class_count)
    prototype_sum = normalize(prototypes).sum(dim=0)
    between_classes = _compute_mean_pair_cosine(prototype_sum, (counts > 0).sum())
    return between_classes - within_class.sum() / (counts > 1).sum().clamp(min=1)


def _compute_mean_pair_cosine(unit_sum: Tensor, count: Tensor) -> Tensor:
    """Return the mean pairwise cosine of `count` unit vectors from their sum; 0 if `count` < 2."""
    pair_count = count * (count - 1)
    return (unit_sum.square().sum(dim=-1) - count) / pair_count.clamp(min=1) * (pair_count > 0)


def compute_prototype_pseudo_labels(
    features: Tensor, prototypes: Tensor, threshold: float
) -> PseudoLabels:
    """Label (N, C) `features` by the nearest of (K, C) `prototypes` (MPG Eq. 3-4).

    The paper has no temperature, but a softmax over raw cosines never reaches `threshold`.
    """
    similarity = normalize(features.detach()) @ normalize(prototypes.detach()).T  # (N, K)
    confidence, label = log_softmax(similarity / TEMPERATURE).exp().max(dim=1)
    return PseudoLabels(label, confidence, is_kept=compute_ppf_mask(confidence, threshold))


class PrototypeBank(nn.Module):
    """Moving averages of the class prototypes.

    Without them, the voxels of a class with no label in a batch would be confidently mislabelled.
    """

    prototypes: Tensor  # (K, C)
    seen: Tensor  # (K,) bool: whether the class has had a label in any batch

    def __init__(self, class_count: int, channel_count: int) -> None:
        super().__init__()
        self.register_buffer("prototypes", torch.zeros(class_count, channel_count))
        self.register_buffer("seen", torch.zeros(class_count, dtype=torch.bool))

    @torch.no_grad()
    def update(self, features: Tensor, labels: Tensor) -> Tensor:
        """Update the averages with a batch's (L, C) labelled `features`.

        Returns the batch's (K, C) prototypes, with the stored ones for the classes that it lacks.
        """
        class_means, counts = compute_class_prototypes(features, labels, len(self.seen))
        is_present = counts > 0
        prototypes = torch.where(is_present[:, None], class_means, self.prototypes)
        self.prototypes.copy_(prototypes.lerp(self.prototypes, BANK_MOMENTUM * self.seen[:, None]))
        self.seen |= is_present
        return prototypes

"""MPG's Pseudo-Label Fusion (PLF), which filters the pseudo-labels of the frozen teacher."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mpg.method.filters import compute_plf_mask
from mpg.method.ppf import PseudoLabels


class TeacherPrediction(NamedTuple):
    """A teacher's predictions for N voxels in two views. Each tensor is (N,)."""

    label: Tensor  # the class index in the first view
    confidence: Tensor  # its probability
    agreement: Tensor  # whether the second view has the same label (MPG Eq. 8)
    entropy: Tensor  # of the first view, from 0 to 1 (MPG Eq. 9)

    def select_labels(self, entropy_limit: float) -> PseudoLabels:
        """Keep the labels whose views agree, with entropy below `entropy_limit` (MPG Eq. 10)."""
        is_kept = compute_plf_mask(self.agreement, self.entropy, entropy_limit)
        return PseudoLabels(self.label, self.confidence, is_kept)


def compare_views(first: Tensor, second: Tensor) -> TeacherPrediction:
    """Return the labels and entropy of `first`, and whether `second` agrees (MPG Eq. 8-9).

    Both are the (N, K) probabilities of one view.
    Entropy is divided by log K, because the paper's fixed 2.7 bits rejects nothing below 7 classes.
    """
    confidence, label = first.max(dim=1)
    entropy = torch.special.entr(first).sum(dim=1) / math.log(first.shape[1])
    agreement = label == second.max(dim=1).indices
    return TeacherPrediction(label, confidence, agreement, entropy)

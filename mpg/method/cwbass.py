"""CW-BASS v2's confidence thresholds for a teacher's pseudo-labels, and its boundary mask."""

from itertools import product

import torch
from torch import Tensor

from mpg.method.plf import TeacherPrediction
from mpg.method.ppf import PseudoLabels
from mpg.method.recipes import Selection
from mpg.method.thresholds import STRICT_THRESHOLD

MIN_THRESHOLD = 0.3
CLASS_DECAY, MEAN_DECAY = 0.999, 0.99  # of the moving averages of confidence
MIN_CLASS_VOXELS = 10  # of a class in a batch, for its moving average to be updated


class PseudoLabelSelector:
    """Replaces PLF's entropy test with a confidence threshold. Both views must still agree."""

    def __init__(self, rule: Selection, class_count: int, device: torch.device) -> None:
        self.rule = rule
        self._class_mean_confidence = torch.full((class_count,), 0.5, device=device)
        self._is_class_seen = torch.zeros(class_count, dtype=torch.bool, device=device)
        self._mean_confidence: Tensor | None = None

    def select_labels(self, prediction: TeacherPrediction) -> PseudoLabels:
        """Filter the teacher's labels by `rule`, and update the rule's moving averages."""
        label, confidence = prediction.label, prediction.confidence
        if self.rule == "strict":
            is_confident = confidence >= STRICT_THRESHOLD
        else:
            threshold = self._update_dynamic_threshold(label, confidence)
            if self.rule == "floor":
                threshold = torch.maximum(threshold, self._update_floor_threshold(confidence))
            is_confident = confidence > threshold
        return PseudoLabels(label, confidence, is_confident & prediction.agreement)

    def _update_dynamic_threshold(self, label: Tensor, confidence: Tensor) -> Tensor:
        """Update each class's mean confidence, and return a threshold from 0.3 to 0.337."""
        counts = torch.zeros_like(self._class_mean_confidence)
        counts.index_add_(0, label, torch.ones_like(confidence))
        means = torch.zeros_like(counts).index_add_(0, label, confidence) / counts.clamp(min=1)
        is_present = counts >= MIN_CLASS_VOXELS
        update_rate = is_present * (1 - CLASS_DECAY * self._is_class_seen)
        self._class_mean_confidence.lerp_(means, update_rate)
        self._is_class_seen |= is_present
        threshold = 0.6 * torch.sigmoid(0.5 * (self._class_mean_confidence.mean() - 0.5))
        return threshold.clamp(MIN_THRESHOLD, STRICT_THRESHOLD)

    def _update_floor_threshold(self, confidence: Tensor) -> Tensor:
        """Update the overall mean confidence, and return 0.95 times it as a threshold.

        The paper initialises the mean to 0.6, because its teacher is still training. This teacher
        is frozen, so the first batch initialises it.
        """
        mean = confidence.mean()
        if self._mean_confidence is not None:
            mean = mean.lerp(self._mean_confidence, MEAN_DECAY)
        self._mean_confidence = mean
        return (0.95 * mean).clamp(MIN_THRESHOLD, STRICT_THRESHOLD)


def compute_boundary_mask(label: Tensor, coordinates: Tensor) -> Tensor:
    """Return which of N voxels have a different label among their 26 neighbours.

    This is the 3D equivalent of the paper's Sobel edges. `coordinates` is (N, 4): crop, x, y and z,
    each from 0 to 32,766.
    """
    strides = torch.tensor([2**45, 2**30, 2**15, 1], device=label.device)
    sorted_keys, order = (coordinates * strides).sum(dim=1).sort()
    is_boundary = torch.zeros_like(label, dtype=torch.bool)
    for x, y, z in product((-1, 0, 1), repeat=3):
        neighbour_keys = sorted_keys + (x * 2**30 + y * 2**15 + z)
        indices = torch.searchsorted(sorted_keys, neighbour_keys).clamp(max=len(sorted_keys) - 1)
        has_neighbour = sorted_keys[indices] == neighbour_keys
        is_boundary[order] |= has_neighbour & (label[order[indices]] != label[order])
    return is_boundary

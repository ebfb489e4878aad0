"""The correction of a network by its clicks, each of which is a prototype for its surroundings.

A convolutional network is the same everywhere, so it cannot learn that one shop front or one row
of windows differs from the others, and it gets some of its own clicks wrong. Those errors are
interpolated to the voxels that have similar network features, in a horizontal and a vertical band
through the click: its storey and its column of windows.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from mpg.method.fusion import PROBABILITY_FLOOR

FEATURE_RATE = 1.4  # times the cosine distance, in the kernel's exponent
# In voxels: the kernel falls by 1/e over the first across a band, and the second along it.
SHORT_RANGE, LONG_RANGE = 8, 200
MAX_EXPONENT = 30  # smaller kernel values would be denormal numbers, which are slow
RIDGE = 0.5
LOGIT_GAIN = 6  # turns an interpolated error of probability into a change of the logit
MAX_PROTOTYPE_COUNT = 1024  # the time is proportional to their number
CHUNK_VOXELS = 512  # their kernel values fit in the level 2 cache


class _Voxels(NamedTuple):
    """The unit features and the positions of N voxels."""

    features: Tensor  # (N, C)
    positions: Tensor  # (N, 3), in voxels

    def select_rows(self, rows: Tensor | slice) -> Self:
        """Return the voxels `rows`."""
        return type(self)(self.features[rows], self.positions[rows])


def correct_with_prototypes(
    probabilities: Tensor,
    features: Tensor,
    positions: Tensor,
    example_rows: Tensor,
    classes: Tensor,
    class_biases: Tensor,
) -> Tensor:
    """Return a network's (V, K) `probabilities`, corrected by kernel ridge regression.

    `features` (V, C) are those before its head, and `positions` (V, 3) are in voxels. Voxel
    `example_rows[i]` has the class index `classes[i]`. `class_biases` (K,) say how much likelier
    each class is among the examples than elsewhere, which is no error of the network. Voxels far
    from every example are unchanged.
    """
    if not len(classes):
        return probabilities
    stride = 1 + (len(classes) - 1) // MAX_PROTOTYPE_COUNT
    example_rows, classes = example_rows[::stride], classes[::stride]
    voxels = _Voxels(normalize(features - features.mean(dim=0)), positions - positions.mean(dim=0))
    prototypes = voxels.select_rows(example_rows)
    expected = normalize((probabilities[example_rows] + PROBABILITY_FLOOR) * class_biases, p=1)
    errors = one_hot(classes, len(class_biases)) - expected
    system = _compute_kernel(prototypes, prototypes) + RIDGE * torch.eye(len(classes))
    coefficients = LOGIT_GAIN * torch.linalg.solve(system, errors)  # (N, K)
    logit_changes = torch.cat(
        [
            _compute_kernel(voxels.select_rows(slice(start, start + CHUNK_VOXELS)), prototypes)
            @ coefficients
            for start in range(0, len(features), CHUNK_VOXELS)
        ]
    )
    # The floor lets a click overrule a confident network, and is subtracted again afterwards.
    floored = probabilities + PROBABILITY_FLOOR
    corrected = (floored.log() + logit_changes).softmax(dim=1) * floored.sum(dim=1, keepdim=True)
    return normalize((corrected - PROBABILITY_FLOOR).clamp(min=0), p=1)


def _compute_kernel(voxels: _Voxels, prototypes: _Voxels) -> Tensor:
    """Return the (V, N) mean of both bands' kernels, times that of the features."""
    exponents = (voxels.features @ prototypes.features.T).sub_(1).mul_(FEATURE_RATE)
    horizontal = torch.cdist(voxels.positions[:, :2], prototypes.positions[:, :2])
    vertical = (voxels.positions[:, 2:] - prototypes.positions[:, 2]).abs_()
    horizontal_band, vertical_band = (
        exponents.sub(across, alpha=1 / SHORT_RANGE)
        .sub_(along, alpha=1 / LONG_RANGE)
        .clamp_(min=-MAX_EXPONENT)
        .exp_()
        for across, along in ((vertical, horizontal), (horizontal, vertical))
    )
    return horizontal_band.lerp_(vertical_band, 0.5)

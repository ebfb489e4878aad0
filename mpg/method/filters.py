"""The keep/reject tests of MPG's two pseudo-label filters, PPF and PLF.

This module does not import torch, so that the window can use it. Each test accepts NumPy arrays or
tensors, and returns a boolean mask of the same type and shape.
"""

from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from numpy import ndarray
    from torch import Tensor

Array = TypeVar("Array", "ndarray", "Tensor")


def compute_ppf_mask(confidence: Array, threshold: float) -> Array:
    """Return where PPF keeps a pseudo-label: `confidence` reaches `threshold` (MPG Eq. 4)."""
    return confidence >= threshold


def compute_plf_mask(agreement: Array, entropy: Array, entropy_limit: float) -> Array:
    """Return where PLF keeps a pseudo-label: both views agree and entropy is low (MPG Eq. 10).

    `agreement` is boolean. `entropy` and `entropy_limit` are divided by log K, for K classes.
    """
    return agreement & (entropy < entropy_limit)

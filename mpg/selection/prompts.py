"""Clicks on an image, and the masks that they may mean."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Prompt:
    """A click that adds to the object, or excludes from it."""

    pixel: tuple[float, float]  # row and column
    is_included: bool = True

    @property
    def pixel_index(self) -> tuple[int, int]:
        return int(self.pixel[0]), int(self.pixel[1])


Prompts = Sequence[Prompt]


@dataclass(frozen=True, eq=False)
class ScoredMask:
    """One interpretation of some prompts."""

    mask: np.ndarray  # (H, W) bool
    score: float  # the expected quality, from 0 to 1

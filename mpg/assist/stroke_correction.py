"""A bounded correction of the preview's probabilities, learned from the strokes it mispredicts.

Strokes cover few regions and only some classes. Refitting the classifiers to them would move every
class border, including those of classes that were never painted.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from mpg.assist.kernel_ridge import KernelRidge

KERNEL_RATE = 1.5  # for embeddings of length 1
MAX_CENTRES = 128
MAX_PAINTED_WEIGHT = 0.25  # of a painted example of the most frequent class; a click has weight 1
MAX_LOGIT_STEP = 2


@dataclass(frozen=True, eq=False)
class StrokeCorrection:
    """Regresses the errors on painted examples, and fades with the distance between embeddings."""

    model: KernelRidge

    @classmethod
    def fit(
        cls,
        embeddings: np.ndarray,
        probabilities: np.ndarray,
        classes: np.ndarray,
        is_painted: np.ndarray,
        class_fractions: np.ndarray,
    ) -> Self | None:
        """Fit the errors of the classifiers' (N, K) `probabilities` on N examples.

        Only mispredicted painted examples have a residual, so all others hold the prediction around
        them. Returns None if there is no such example.
        """
        is_error = is_painted & (probabilities.argmax(axis=1) != classes)
        if not is_error.any():
            return None
        residuals = (np.eye(len(class_fractions))[classes] - probabilities) * is_error[:, None]
        # Strokes oversample rare classes. Without these importance weights, a correction towards a
        # rare class would add more false positives than true ones.
        class_weights = MAX_PAINTED_WEIGHT * class_fractions / class_fractions.max()
        squared_length = float(np.square(embeddings).sum(axis=1).max())
        model = KernelRidge(
            embeddings,
            residuals,
            np.where(is_painted, class_weights[classes], 1),
            is_error,
            rate=KERNEL_RATE / squared_length,
            squared_length=squared_length,
            max_centres=MAX_CENTRES,
        )
        return cls(model)

    def correct_probabilities(
        self, probabilities: np.ndarray, embeddings: np.ndarray
    ) -> np.ndarray:
        """Return the corrected (P, K) `probabilities` of patches with (P, D) `embeddings`."""
        residuals = self.model.predict_scores(embeddings).clip(-1, 1)
        corrected = probabilities * np.exp(MAX_LOGIT_STEP * residuals)
        return corrected / corrected.sum(axis=1, keepdims=True)

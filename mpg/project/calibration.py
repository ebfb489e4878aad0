"""Confidence calibration, fitted to audits and applied whenever a stored confidence is read."""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np

CALIBRATION_KEY = "calibration"  # a setting
HIGH_CONFIDENCE = 0.95  # points with less count as uncertain
MAX_CONFIDENCE = 0.999


@dataclass(frozen=True)
class Calibration:
    """An affine map of the confidence's log-odds. It is the identity if `answer_count` is 0."""

    slope: float = 1.0
    offset: float = 0.0
    answer_count: int = 0  # the audit answers that it was fitted to

    @classmethod
    def from_json(cls, data: Any) -> Self:
        """Parse the stored form. Malformed or out-of-range `data` gives the identity."""
        with suppress(LookupError, TypeError, ValueError, OverflowError):
            calibration = cls(float(data["slope"]), float(data["offset"]), int(data["answers"]))
            if (
                0 < calibration.slope < 20
                and abs(calibration.offset) < 20
                and calibration.answer_count > 0
            ):
                return calibration
        return cls()

    def to_json(self) -> dict[str, Any]:
        """Return the stored form."""
        return {"slope": self.slope, "offset": self.offset, "answers": self.answer_count}

    def __call__(self, confidence: np.ndarray) -> np.ndarray:
        """Return the calibrated float32 values of a float16 `confidence` array."""
        if not self.answer_count:
            return confidence.astype(np.float32)
        return _build_lookup_table(self).take(confidence.view(np.uint16), mode="clip")


def compute_log_odds(confidence: np.ndarray) -> np.ndarray:
    """Return the log-odds of `confidence`, clipped by `MAX_CONFIDENCE` so as to be finite."""
    bounded = confidence.astype(float).clip(1 - MAX_CONFIDENCE, MAX_CONFIDENCE)
    return np.log(bounded / (1 - bounded))


@lru_cache(4)
def _build_lookup_table(calibration: Calibration) -> np.ndarray:
    """Return the calibrated value of each float16 from 0 to 1, indexed by its bit pattern."""
    confidence = np.arange(np.float16(1).view(np.uint16) + 1, dtype=np.uint16).view(np.float16)
    log_odds = calibration.slope * compute_log_odds(confidence) + calibration.offset
    return (1 / (1 + np.exp(-log_odds))).astype(np.float32)

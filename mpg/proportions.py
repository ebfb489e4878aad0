"""Proportions and their intervals, from samples whose points have unequal weights."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import betaincinv

TARGET_MARGINS = (0.2, 0.1, 0.05, 0.03, 0.02, 0.01, 0.005)
GROWTH_FACTORS = np.geomspace(1.05, 1000, 200)


@dataclass(frozen=True)
class Proportion:
    """Holds a proportion from 0 to 1 and its interval: Clopper-Pearson, if weights are equal."""

    value: float
    low: float
    high: float
    sample_count: int  # the number of sampled points
    target_margin: float | None  # a round half-width that is well below the current one
    growth_factor: float | None  # the factor by which the sample must grow to reach it

    @classmethod
    def from_weights(
        cls,
        hits: np.ndarray,
        misses: np.ndarray,
        *,
        max_miss_weight: float = 0.0,
        tail_probability: float = 0.025,
    ) -> Self | None:
        """Estimate the proportion of hits from sample weights, or return None for no samples.

        Each bound assumes one more sampled point, of the largest weight, on its unfavourable side.
        `max_miss_weight` allows for unsampled misses with a larger weight than any given.
        """
        if not (sample_count := len(hits) + len(misses)):
            return None
        max_weight = np.concatenate([hits, misses]).max()
        growth_factors = np.append(1, GROWTH_FACTORS)
        lows = _compute_lower_bounds(
            hits, misses, max(max_weight, max_miss_weight), tail_probability, growth_factors
        )
        highs = 1 - _compute_lower_bounds(
            misses, hits, max_weight, tail_probability, growth_factors
        )
        margins = (highs - lows) / 2
        target_margin = next(
            (margin for margin in TARGET_MARGINS if margins[-1] <= margin < 0.8 * margins[0]), None
        )
        growth_factor = (
            float(growth_factors[np.argmax(margins <= target_margin)]) if target_margin else None
        )
        value = hits.sum() / (hits.sum() + misses.sum())
        return cls(
            float(value),
            float(lows[0]),
            float(highs[0]),
            sample_count,
            target_margin,
            growth_factor,
        )

    def to_json(self) -> dict[str, Any]:
        """Return the entry for a report's JSON file."""
        return {
            "value": self.value,
            "low": self.low,
            "high": self.high,
            "count": self.sample_count,
            "next_margin": self.target_margin,
            "growth": self.growth_factor,
        }

    @property
    def margin(self) -> float:
        """Return the half-width of the interval."""
        return (self.high - self.low) / 2

    def __str__(self) -> str:
        """Format as percentages, rounding the bounds outwards to keep the coverage."""
        low, high = np.floor(1000 * self.low) / 10, np.ceil(1000 * self.high) / 10
        return f"{self.value:.1%} ({low:.1f} to {high:.1f})"


def _compute_lower_bounds(
    hits: np.ndarray,
    misses: np.ndarray,
    unseen_weight: float,
    tail_probability: float,
    growth_factors: np.ndarray,
) -> np.ndarray:
    """Return the proportion's lower bound for the sample repeated by each of `growth_factors`.

    Each side's total is modelled as a gamma variable with its mean and variance, so that the hits'
    fraction of the sum is a rescaled beta variable.
    """
    if not len(hits):
        return np.zeros(len(growth_factors))
    hit_sum, miss_sum = growth_factors * hits.sum(), growth_factors * misses.sum() + unseen_weight
    hit_scale = growth_factors * (hits @ hits) / hit_sum
    miss_scale = (growth_factors * (misses @ misses) + unseen_weight**2) / miss_sum
    beta = betaincinv(hit_sum / hit_scale, miss_sum / miss_scale, tail_probability)
    return hit_scale * beta / (hit_scale * beta + miss_scale * (1 - beta))

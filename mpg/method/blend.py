"""The weights of a model's final prediction, and its score on held-out labels. No torch import."""

import operator
from dataclasses import astuple, dataclass, replace
from typing import Any, Self

from scipy.special import bdtr

MAX_NETWORK_WEIGHT_GAIN = 0.4  # relative: from 0.5 to 0.7
FULL_GAIN_REFINEMENT_WEIGHT = 2 / 3
PRIOR_POWER_RATIO = 0.6  # to the refinement's weight: both need many clicks of each class
SIGNIFICANCE_LEVEL = 0.05
# The stored names of the fields of `HoldoutScore`, in order.
HOLDOUT_SCORE_KEYS = ("points", "preview_correct", "correct", "improved", "worsened", "regions")


@dataclass(frozen=True)
class Blend:
    """How the probabilities of network, preview and refinement are combined. All are 0 to 1."""

    network_weight: float  # against the preview, in their geometric mean
    refinement_weight: float = 0.0  # against that mean
    prior_power: float = 0.0  # of each class's fraction of the scans over that of the examples

    def __post_init__(self) -> None:
        if not all(0 <= value <= 1 for value in vars(self).values()):
            raise ValueError(f"The fields of a blend must be from 0 to 1; got {self}.")

    @classmethod
    def create_default(
        cls,
        network_weight: float,
        refinement_weight: float,
        label_trust: float,
        prior_strength: float,
    ) -> Self:
        """Return the blend before any fitting. `prior_strength`, from 0 to 1, scales its prior.

        The network gains weight with `label_trust`, and with the clicks that correct it, of which
        `refinement_weight` is a measure. The refinement loses its own as `label_trust` rises.
        """
        support = min(1, max(label_trust, refinement_weight / FULL_GAIN_REFINEMENT_WEIGHT))
        refinement_weight *= 1 - label_trust
        return cls(
            min(1, network_weight * (1 + MAX_NETWORK_WEIGHT_GAIN * support)),
            refinement_weight,
            PRIOR_POWER_RATIO * refinement_weight * prior_strength,
        )

    def without_click_support(self, network_weight: float, label_trust: float) -> Self:
        """Return the blend for a scan without examples, where no click corrects the network."""
        limit = self.create_default(network_weight, 0, label_trust, 0).network_weight
        return replace(self, network_weight=min(self.network_weight, limit))

    def to_json(self) -> dict[str, float]:
        """Return the object that model cards contain."""
        return {
            "network": self.network_weight,
            "refinement": self.refinement_weight,
            "prior_power": self.prior_power,
        }

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        """Parse `to_json`'s form. Raises LookupError, TypeError or ValueError if malformed."""
        return cls(stored["network"], stored["refinement"], stored["prior_power"])


@dataclass(frozen=True)
class HoldoutScore:
    """A comparison of the blend with the preview, on labels that neither was trained on.

    A group is one click, or the points of one region of dense labels, whose errors are correlated.
    """

    point_count: int
    preview_correct_count: int
    blend_correct_count: int
    improved_group_count: int  # in which the blend has more correct points than the preview
    worsened_group_count: int
    region_count: int = 0

    def describe_gain(self) -> str:
        """Return the comparison as text, with the verdict of a one-sided sign test on groups."""
        noun = "labelled points" if self.region_count else "clicks"
        text = (
            f"Tested on {self.point_count:,} of your {noun} that were held out: the preview got "
            f"{self.preview_correct_count:,} right, and MPG {self.blend_correct_count:,}."
        )
        if not (gain := self.blend_correct_count - self.preview_correct_count):
            return text
        opposing_count = self.worsened_group_count if gain > 0 else self.improved_group_count
        changed_count = self.improved_group_count + self.worsened_group_count
        if bdtr(opposing_count, changed_count, 0.5) > SIGNIFICANCE_LEVEL:
            return f"{text} That difference could be chance."
        if gain < 0:
            return f"{text} Training has not helped: check the suspect clicks, or add more labels."
        if self.region_count:
            return f"{text} Training has helped near your labels; other scans may gain less."
        return f"{text} Training has helped."

    def to_json(self) -> dict[str, int]:
        """Return the object that model cards contain."""
        return dict(zip(HOLDOUT_SCORE_KEYS, astuple(self)))

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        """Parse `to_json`'s form. Raises LookupError or TypeError if it is malformed."""
        return cls(*(operator.index(stored[key]) for key in HOLDOUT_SCORE_KEYS))

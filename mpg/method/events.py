"""The events of training. This module does not import torch, so that the window can use it."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from mpg.progress import Event


@dataclass(frozen=True)
class TrainingStarted(Event):
    """Training has selected its engine and device."""

    device: str  # a description for display
    notice: str | None  # why an installed GPU is not used


@dataclass(frozen=True)
class TrainingStep(Event):
    """The progress of training, with metrics averaged over the steps since the last report."""

    stage: int  # 1 or 2
    step: int  # counted over both stages
    steps: int  # the total of both stages
    seconds_left: float
    loss: float
    ppf_kept: float  # the fraction of the batch's voxels that get a pseudo-label
    plf_kept: float | None  # None in stage 1, which has no PLF


class ClassNoise(NamedTuple):
    """The label noise among the held-out points that a teacher confidently assigned to a class."""

    class_id: int
    point_count: int
    error_rate: float  # the weighted fraction that is wrong


@dataclass(frozen=True)
class GateResult:
    """The pseudo-label rule that the gate chose for stage 2, and the statistics behind it."""

    verdict: Literal["strict", "floor", "undecided"]
    held_out_count: int  # points
    confident_count: int = 0  # of the held-out points
    reliability: tuple[float, float, float] | None = None  # their precision: low, value, high
    noise: tuple[ClassNoise, ...] = ()

    def to_json(self) -> dict[str, Any]:
        """Return the JSON object that reports contain."""
        return {
            "verdict": self.verdict,
            "held_out": self.held_out_count,
            "confident": self.confident_count,
            "reliability": self.reliability,
            "noise": [
                {"class_id": noise.class_id, "points": noise.point_count, "wrong": noise.error_rate}
                for noise in self.noise
            ],
        }

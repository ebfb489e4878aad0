"""The events that workflows pass to their listeners."""

import logging
import operator
from dataclasses import dataclass
from typing import Any, Self

from mpg.jobs import Failed
from mpg.method.events import ClassNoise, GateResult, TrainingStarted, TrainingStep
from mpg.method.thresholds import STRICT_THRESHOLD
from mpg.progress import Event, Notice, Progress
from mpg.project import Calibration, Scheme
from mpg.project.results import ResultKind
from mpg.workflows.voxel_plan import VoxelPlan

__all__ = [
    "Calibrated",
    "Event",
    "Failed",
    "GateDecided",
    "ImageFeaturesReady",
    "Notice",
    "Progress",
    "ResultReady",
    "ScanPrepared",
    "Suggested",
    "Suggestion",
    "SuspectClick",
    "TrainingFinished",
    "TrainingStarted",
    "TrainingStep",
    "VoxelsPlanned",
    "log_failures",
]

VERDICT_DESCRIPTIONS = {
    "strict": "Strict: the first model is right when it is confident, so training uses only its "
    "confident guesses.",
    "floor": "Floor: the first model's confidence is unreliable, so training adapts its threshold. "
    "That accepts no label for you.",
    "undecided": "Undecided: the evidence does not show how far to trust the first model, so "
    "training uses the usual filter.",
}


@dataclass(frozen=True)
class VoxelsPlanned(Event):
    """The voxel sizes have been chosen or revised."""

    plan: VoxelPlan


@dataclass(frozen=True)
class ScanPrepared(Event):
    """A scan's voxels and features are cached, so the preview can label it."""

    scan_id: int
    voxel_size: float


@dataclass(frozen=True)
class ImageFeaturesReady(Event):
    """The image features of one more block of a scan are cached."""

    scan_id: int


@dataclass(frozen=True)
class ResultReady(Event):
    """A scan has a new prediction or new evidence, which is committed before it is reported."""

    scan_id: int
    kind: ResultKind
    name: str | None  # None removes the current result


@dataclass(frozen=True)
class TrainingFinished(Event):
    """A training run has saved its model."""

    run_name: str  # the model's directory, inside the project's `runs`
    revision: int  # of the labels that it was trained on


@dataclass(frozen=True)
class GateDecided(Event):
    """The gate has chosen how stage 2 filters the teacher's labels, and stage 2 begins."""

    run_name: str
    gate: GateResult
    audit_ids: tuple[int, ...]  # whose answers were held out; empty if no audit was used

    @property
    def consumed_audit_ids(self) -> tuple[int, ...]:
        """The audits that influenced training, and so cannot estimate its accuracy."""
        return () if self.gate.verdict == "undecided" else self.audit_ids

    def to_json(self) -> dict[str, Any]:
        """Return the stored form, in which each class's noise is a row."""
        noise_rows = [
            [noise.class_id, noise.point_count, noise.error_rate] for noise in self.gate.noise
        ]
        gate = self.gate.to_json() | {"noise": noise_rows}
        return {"run": self.run_name, "gate": gate, "audit_ids": list(self.audit_ids)}

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        """Parse `to_json`'s form. Raises LookupError, TypeError or ValueError if malformed."""
        fields = stored["gate"]
        if fields["verdict"] not in VERDICT_DESCRIPTIONS:
            raise ValueError(f"unknown gate verdict {fields['verdict']!r}")
        reliability = None
        if fields["reliability"]:
            lower, estimate, upper = map(float, fields["reliability"])
            reliability = (lower, estimate, upper)
        gate = GateResult(
            verdict=fields["verdict"],
            held_out_count=operator.index(fields["held_out"]),
            confident_count=operator.index(fields["confident"]),
            reliability=reliability,
            noise=tuple(
                ClassNoise(operator.index(class_id), operator.index(point_count), float(error_rate))
                for class_id, point_count, error_rate in fields["noise"]
            ),
        )
        return cls(stored["run"], gate, tuple(map(operator.index, stored["audit_ids"])))

    def describe_decision(self, scheme: Scheme | None = None) -> str:
        """Return the verdict and its evidence as text; with `scheme`, also each class's noise."""
        gate, verdict = self.gate, VERDICT_DESCRIPTIONS[self.gate.verdict]
        if not gate.held_out_count:
            return f"{verdict} To decide, audit first and then train by hand."
        sample_name = "audit answers" if self.audit_ids else "held-out clicks"
        text = (
            f"{verdict} The first model's confidence reached {STRICT_THRESHOLD:.0%} on "
            f"{gate.confident_count:,} of {gate.held_out_count:,} {sample_name}"
        )
        if gate.reliability:
            lower, estimate, upper = gate.reliability
            text += f", with a precision of {estimate:.1%} ({100 * lower:.1f} to {100 * upper:.1f})"
        noisy_classes = [
            f"{scheme[noise.class_id].name} {noise.error_rate:.0%} of {noise.point_count:,}"
            for noise in gate.noise
            if noise.error_rate and scheme and noise.class_id in scheme
        ]
        text += f". Label noise: {', '.join(noisy_classes)}." if noisy_classes else "."
        if self.consumed_audit_ids:
            text += " Those answers no longer certify the result."
        return text


@dataclass(frozen=True)
class Calibrated(Event):
    """The confidence calibration has been refitted to the audits, after a prediction pass."""

    calibration: Calibration


@dataclass(frozen=True)
class Suggestion:
    """A point whose label would be informative for the model."""

    scan_id: int
    point_index: int
    normal: tuple[float, float, float]  # of the surface there, in local axes; its sign is arbitrary
    candidate_class_ids: tuple[int, int]  # class ids, the likelier first


@dataclass(frozen=True)
class SuspectClick:
    """A click that the other clicks contradict."""

    scan_id: int
    point_index: int
    class_id: int
    predicted_class_id: int


@dataclass(frozen=True)
class Suggested(Event):
    """A prediction pass has ended, with these suggested and suspect clicks."""

    revision: int
    suggestions: tuple[Suggestion, ...]  # the most useful first
    suspect_clicks: tuple[SuspectClick, ...]
    uncertain_fractions: dict[int, float]  # by scan id: the fraction with low confidence


def log_failures(event: Event) -> None:
    """Log `Failed` events as warnings. As the default listener, it reports skipped scans."""
    if isinstance(event, Failed):
        logging.getLogger("mpg").warning(event.message)

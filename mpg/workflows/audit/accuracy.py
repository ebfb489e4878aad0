"""Estimating the labelling's accuracy from those of a project's audits that are still valid."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mpg.assist.audit_statistics import AuditAnswers
from mpg.project import NO_CLASS, UNANSWERED, Audit, LabelClass, Origin, Snapshot
from mpg.project.calibration import HIGH_CONFIDENCE
from mpg.proportions import Proportion
from mpg.workflows.audit import (
    get_answered_questions,
    get_original_answers,
    get_question_labelling,
    get_usable_audits,
)

# An audit is excluded if more of its points than this have become training clicks.
MAX_CLICKED_FRACTION = 0.05


@dataclass(frozen=True)
class ClassAccuracy:
    """Holds one class's precision and recall, each None if no answer bears on it."""

    label_class: LabelClass
    precision: Proportion | None
    recall: Proportion | None

    def to_json(self) -> dict[str, Any]:
        """Return the entry for a report's JSON file."""
        return {
            "label_class": self.label_class.to_json(),
            "precision": self.precision and self.precision.to_json(),
            "recall": self.recall and self.recall.to_json(),
        }


@dataclass(frozen=True)
class AuditSummary:
    """Holds one audit's answer counts, and whether it counts towards the accuracy estimate."""

    id: int
    time: float
    seed: int
    question_count: int
    answered_count: int
    skipped_count: int  # answered as unknown
    accuracy_when_drawn: Proportion | None
    exclusion_reason: str | None  # why it is invalid for the current labelling, if it is

    def to_json(self) -> dict[str, Any]:
        """Return the entry for a report's JSON file."""
        return {
            "id": self.id,
            "time": self.time,
            "seed": self.seed,
            "questions": self.question_count,
            "answered": self.answered_count,
            "skipped": self.skipped_count,
            "accuracy_when_drawn": self.accuracy_when_drawn and self.accuracy_when_drawn.to_json(),
            "obstacle": self.exclusion_reason,
        }


@dataclass(frozen=True)
class AccuracyEstimate:
    """Holds the accuracy of the predictions and labels together, with 95% intervals."""

    accuracy: Proportion
    classes: list[ClassAccuracy]
    confusion_counts: list[
        list[int]
    ]  # rows are true classes and columns labelled, in the scheme's order
    confusion_fractions: list[list[float]]  # of all points
    high_confidence_accuracy: Proportion | None  # of points at `HIGH_CONFIDENCE` when sampled
    changed_count: int  # answered points whose class has changed since they were sampled
    skipped_fraction: float  # of all points; the accuracy does not cover these

    def to_json(self) -> dict[str, Any]:
        """Return the entry for a report's JSON file."""
        return {
            "accuracy": self.accuracy.to_json(),
            "classes": [class_accuracy.to_json() for class_accuracy in self.classes],
            "confusion_answers": self.confusion_counts,
            "confusion_shares": self.confusion_fractions,
            "confident": self.high_confidence_accuracy and self.high_confidence_accuracy.to_json(),
            "changed": self.changed_count,
            "skipped_share": self.skipped_fraction,
        }

    def count_additional_answers(self, proportion: Proportion) -> int | None:
        """Estimate how many more answers narrow `proportion` to its `target_margin`.

        The count is rounded up to a multiple of 10. It is None if there is no target margin.
        """
        if proportion.growth_factor is None:
            return None
        return 10 * int(np.ceil(self.accuracy.sample_count * (proportion.growth_factor - 1) / 10))


@dataclass(frozen=True)
class Assessment:
    """Holds the summary of every audit, and the accuracy estimate if any audit is valid."""

    audits: list[AuditSummary]
    estimate: AccuracyEstimate | None

    def __str__(self) -> str:
        exclusion_note = ""
        if self.audits and (last_audit := self.audits[-1]).exclusion_reason:
            exclusion_note = (
                f" Audit {last_audit.id} does not count: {last_audit.exclusion_reason}."
            )
        if self.estimate is None:
            return f"No accuracy is claimed.{exclusion_note or ' There has been no audit.'}"
        accuracy = self.estimate.accuracy
        text = f"{accuracy} of the points are correct, by {accuracy.sample_count:,} random answers."
        if accuracy.target_margin:
            additional_count = self.estimate.count_additional_answers(accuracy)
            margin_percent = 100 * accuracy.target_margin
            text += f" About {additional_count:,} more would narrow that to ±{margin_percent:g}."
        return text + exclusion_note


def assess_accuracy(snapshot: Snapshot) -> Assessment:
    """Summarise the project's audits, and estimate the accuracy from the valid ones."""
    summaries = [_summarise_audit(snapshot, audit) for audit in snapshot.audits]
    valid_audits = [
        audit
        for audit, summary in zip(snapshot.audits, summaries)
        if summary.exclusion_reason is None
    ]
    return Assessment(
        summaries, _estimate_accuracy(snapshot, valid_audits) if valid_audits else None
    )


def _summarise_audit(snapshot: Snapshot, audit: Audit) -> AuditSummary:
    """Count an audit's answers, and determine whether it is still valid."""
    questions = get_answered_questions(snapshot, [audit])
    # Showing the accuracy during an audit would invite optional stopping, which biases it.
    accuracy = None if audit.is_open else get_original_answers(questions).estimate_accuracy()
    return AuditSummary(
        id=audit.id,
        time=audit.time,
        seed=audit.seed,
        question_count=len(audit.questions),
        answered_count=int(np.sum(audit.questions["answer"] > NO_CLASS)),
        skipped_count=int(np.sum(audit.questions["answer"] == NO_CLASS)),
        accuracy_when_drawn=accuracy,
        exclusion_reason=_find_exclusion_reason(snapshot, audit, questions),
    )


def _find_exclusion_reason(snapshot: Snapshot, audit: Audit, questions: np.ndarray) -> str | None:
    """Return why `audit` is invalid for the current labelling, or None if it is valid."""
    if audit.is_open:
        return f"it is still open, with {len(audit.pending_indices):,} questions left"
    if not len(questions):
        return "it has no answers"
    if audit.is_used_for_gate:
        return "its answers have since chosen how the model trains"
    if audit not in get_usable_audits(snapshot):
        return "a class has been added since"
    if not set(snapshot.labels) <= set(audit.scan_ids):
        return "a scan has been added since"
    is_clicked = get_question_labelling(snapshot, questions).origin == Origin.CLICK
    if np.mean(is_clicked) > MAX_CLICKED_FRACTION:
        return "its points have since been clicked, so the model has learned them"
    return None


def _estimate_accuracy(snapshot: Snapshot, audits: list[Audit]) -> AccuracyEstimate:
    """Estimate the current labelling's accuracy from the pooled answers of `audits`."""
    questions = get_answered_questions(snapshot, audits)
    original_answers, labelling = (
        get_original_answers(questions),
        get_question_labelling(snapshot, questions),
    )
    # A point clicked after sampling would bias the estimate upwards, so it keeps its old class.
    answers = replace(
        original_answers,
        labelled_class=np.where(
            labelling.origin == Origin.CLICK, original_answers.labelled_class, labelling.class_id
        ),
    )
    counts, fractions = answers.compute_confusion(
        [label_class.id for label_class in snapshot.scheme]
    )
    accuracy = answers.estimate_accuracy()
    assert accuracy is not None
    return AccuracyEstimate(
        accuracy=accuracy,
        classes=[
            ClassAccuracy(
                label_class,
                answers.estimate_precision(label_class.id),
                answers.estimate_recall(label_class.id),
            )
            for label_class in snapshot.scheme
        ],
        confusion_counts=counts.tolist(),
        confusion_fractions=fractions.tolist(),
        high_confidence_accuracy=_estimate_high_confidence_accuracy(original_answers),
        changed_count=int(np.sum(answers.labelled_class != original_answers.labelled_class)),
        skipped_fraction=_compute_skipped_fraction(audits),
    )


def _estimate_high_confidence_accuracy(original_answers: AuditAnswers) -> Proportion | None:
    """Estimate the accuracy of the points that had at least `HIGH_CONFIDENCE` when sampled.

    That confidence was not calibrated on these answers, so they are an independent test of it.
    """
    return original_answers[original_answers.confidence >= HIGH_CONFIDENCE].estimate_accuracy()


def _compute_skipped_fraction(audits: list[Audit]) -> float:
    """Estimate the fraction of all points whose class the auditor cannot determine."""
    questions = np.concatenate([audit.questions for audit in audits])
    answered = questions[questions["answer"] != UNANSWERED]
    return float(np.average(answered["answer"] == NO_CLASS, weights=answered["weight"]))

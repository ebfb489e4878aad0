"""The accuracy and confidence of the labelling, formatted for the Quality panel."""

from dataclasses import dataclass

import numpy as np

from mpg.project import NO_CLASS, LabelClass, Snapshot
from mpg.project.calibration import HIGH_CONFIDENCE
from mpg.proportions import Proportion
from mpg.workflows.audit import get_answered_questions, get_question_labelling
from mpg.workflows.audit.accuracy import ClassAccuracy, assess_accuracy
from mpg.workflows.audit.histograms import CONFIDENCE_BIN_COUNT, LabelHistograms
from mpg_annotator.model.controllers.audit import AuditMistake

MAX_SAMPLED_POINTS, MAX_SAMPLED_SCANS = 200_000, 24


@dataclass(frozen=True, eq=False)
class QualitySummary:
    """The text and the confidence histogram that the Quality panel displays."""

    accuracy_text: str
    class_rows: list[tuple[LabelClass, str]]
    mistakes: list[AuditMistake]
    histogram: np.ndarray  # the fraction of predicted points in each confidence bin
    confidence_text: str


def summarise_quality(snapshot: Snapshot) -> QualitySummary:
    """Assess the audited accuracy, and sample the confidence of the predictions.

    This reads predictions, and the module is slow to import: do both off the GUI thread.
    """
    assessment = assess_accuracy(snapshot)
    class_accuracies = assessment.estimate.classes if assessment.estimate else ()
    class_rows = [(row.label_class, _describe_class_accuracy(row)) for row in class_accuracies]
    scans = snapshot.scans[:: 1 + len(snapshot.scans) // MAX_SAMPLED_SCANS]
    stride = 1 + sum(entry.point_count for entry in scans) // MAX_SAMPLED_POINTS
    counts = np.zeros(CONFIDENCE_BIN_COUNT)
    for entry in scans:
        counts += LabelHistograms.from_scan(snapshot, entry, stride).confidence_counts
    histogram = counts / max(counts.sum(), 1)
    return QualitySummary(
        str(assessment),
        class_rows,
        _find_mistakes(snapshot),
        histogram,
        _describe_confidence(snapshot, histogram),
    )


def _find_mistakes(snapshot: Snapshot) -> list[AuditMistake]:
    """Return the audited points whose class now differs from the answer; none during an audit."""
    if snapshot.open_audit:
        return []
    questions = get_answered_questions(snapshot, snapshot.audits)
    class_ids = get_question_labelling(snapshot, questions).class_id.tolist()
    rows = zip(questions[["scan_id", "point", "answer"]].tolist(), class_ids)
    scheme = snapshot.scheme
    return [
        AuditMistake(scan_id, point_index, scheme[answer], scheme[class_id])
        for (scan_id, point_index, answer), class_id in rows
        if class_id not in (answer, NO_CLASS)
    ]


def _describe_class_accuracy(accuracy: ClassAccuracy) -> str:
    """Describe one class's precision and recall in plain words, on a line each."""
    precision, recall = accuracy.precision, accuracy.recall
    lines = (
        f"{_format_interval(precision)} of its points are right"
        if precision
        else "None of its points was asked",
        f"{_format_interval(recall)} of the class is found"
        if recall
        else "It was never your answer",
    )
    return "\n".join(lines)


def _format_interval(proportion: Proportion) -> str:
    """Format a confidence interval as whole percentages, rounded outwards."""
    return f"{np.floor(100 * proportion.low):.0f}–{np.ceil(100 * proportion.high):.0f}%"


def _describe_confidence(snapshot: Snapshot, histogram: np.ndarray) -> str:
    """Describe the fraction of confident points, and whether the confidence is calibrated."""
    if not histogram.any():
        return "Nothing is predicted yet."
    confident_fraction = histogram[round(HIGH_CONFIDENCE * CONFIDENCE_BIN_COUNT) :].sum()
    answer_count = snapshot.calibration.answer_count
    basis = (
        f"fitted to {answer_count:,} audit answers"
        if answer_count
        else "an estimate until you audit"
    )
    return (
        f"{confident_fraction:.0%} of the predicted points have a confidence of at least "
        f"{HIGH_CONFIDENCE:.0%}. That is {basis}."
    )

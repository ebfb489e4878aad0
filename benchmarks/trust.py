"""Measure audit interval coverage and confidence calibration on the scans in MPG_TEST_DATA.

    python benchmarks/trust.py [ROW...] [--seeds 0] [--log FILE]

Each dataset is clicked at random, and then audited repeatedly with answers from its ground truth.
"""

import json
from dataclasses import replace

import numpy as np
from accuracy import list_scans, parse_arguments

from mpg.assist.calibration import compute_calibration_error
from mpg.method.gate import evaluate_gate
from mpg.progress import ignore_event
from mpg.project import NO_CLASS, Origin, Project, Snapshot
from mpg.project.calibration import HIGH_CONFIDENCE
from mpg.workflows.audit import draw_audit, fit_calibration
from mpg.workflows.audit.accuracy import assess_accuracy
from mpg.workflows.evaluate import (
    _add_scans,
    _build_scheme,
    _map_codes_to_class_ids,
    _SimulatedAnnotator,
)
from mpg.workflows.evaluate.click_simulation import GroundTruth, sample_random_clicks
from mpg.workflows.project_setup import open_working_project
from mpg.workflows.requests import Effort, TrainingOptions
from mpg.workflows.train import train_project

AUDIT_COUNT, QUESTION_COUNT = 500, 200
CALIBRATED_AUDIT_COUNT = 100
# Each row gives the effort, the fraction of points that are clicked, and the label noise rate.
ROWS: dict[str, tuple[Effort, float, float]] = {
    "preview": ("preview", 0.001, 0),
    "standard": ("standard", 0.001, 0),
    "few-clicks": ("preview", 0.0001, 0),
    "wrong-clicks": ("preview", 0.001, 0.2),
}


def click_and_train(project: Project, dataset: str, row: str, seed: int) -> GroundTruth:
    """Add `dataset` to `project`, click and train as `ROWS[row]` says, and return the truth."""
    effort, click_fraction, error_rate = ROWS[row]
    codes = _add_scans(project, list_scans(dataset), "classification", None, ignore_event)
    project.edit("Classes", scheme=_build_scheme(codes, 0, "classification"))
    truth = _map_codes_to_class_ids(codes, project.scheme)
    annotator = _SimulatedAnnotator(project, truth, error_rate, seed)
    click_count = round(click_fraction * sum(map(len, truth.values())))
    annotator._add_clicks(sample_random_clicks(truth, click_count, annotator.rng))
    train_project(project, TrainingOptions(effort, seed))
    return truth


def simulate_audit(snapshot: Snapshot, truth: GroundTruth, seed: int) -> Snapshot:
    """Return `snapshot` with one new audit, answered from `truth`."""
    audit = draw_audit(snapshot, QUESTION_COUNT, seed)
    sampled_points = audit.questions[["scan_id", "point"]].tolist()
    audit.questions["answer"] = [truth[scan_id][point] for scan_id, point in sampled_points]
    return replace(snapshot, audits=(replace(audit, last_class_id=snapshot.scheme.last_id),))


def measure_audits(project: Project, truth: GroundTruth) -> dict[str, float]:
    """Return coverage, gate and calibration statistics, averaged over `AUDIT_COUNT` audits."""
    labellings = [vars(project.labelling(scan_id)).values() for scan_id in truth]
    predicted_ids, confidence, origin = map(np.concatenate, zip(*labellings))
    true_ids, starts = (
        np.concatenate(list(truth.values())),
        np.cumsum([0, *map(len, truth.values())]),
    )
    is_correct, is_scored = (
        predicted_ids == true_ids,
        (true_ids != NO_CLASS) & (origin == Origin.NONE),
    )
    accuracy, is_confident = (
        is_correct[is_scored].mean(),
        is_scored & (confidence >= HIGH_CONFIDENCE),
    )
    true_class_scores = [
        is_correct[is_scored & (classes == label_class.id)].mean()
        for label_class in project.scheme
        for classes in (predicted_ids, true_ids)
    ]
    samples: dict[str, list[float]] = {
        "accuracy": [accuracy],
        "ECE before": [compute_calibration_error(confidence[is_scored], is_correct[is_scored])],
        "share at 95%": [is_confident.sum() / is_scored.sum()],
        "right at 95% before": [is_correct[is_confident].mean()],
    }

    def add_samples(name: str, *values: float) -> None:
        samples.setdefault(name, []).extend(values)

    start_by_scan, rng = dict(zip(truth, starts)), np.random.default_rng(0)
    for audit_seed in range(AUDIT_COUNT):
        snapshot = simulate_audit(project.snapshot(), truth, audit_seed)
        estimate, questions = assess_accuracy(snapshot).estimate, snapshot.audits[0].questions
        assert estimate is not None
        add_samples("coverage", estimate.accuracy.low <= accuracy <= estimate.accuracy.high)
        add_samples("half-width", estimate.accuracy.margin)
        intervals = (
            interval
            for class_accuracy in estimate.classes
            for interval in (class_accuracy.precision, class_accuracy.recall)
        )
        add_samples(
            "class coverage",
            *(
                interval.low <= true_score <= interval.high
                for interval, true_score in zip(intervals, true_class_scores)
                if interval
            ),
        )
        for reliability, verdict in ((0.995, "strict"), (0.85, "floor")):
            is_reliable, ones = (
                rng.random(QUESTION_COUNT) < reliability,
                np.ones(QUESTION_COUNT, int),
            )
            add_samples(
                verdict,
                evaluate_gate(ones, is_reliable, ones, questions["weight"]).verdict == verdict,
            )
        if audit_seed < CALIBRATED_AUDIT_COUNT:
            is_held_out = is_scored.copy()
            is_held_out[
                [
                    start_by_scan[scan_id] + point
                    for scan_id, point in questions[["scan_id", "point"]]
                ]
            ] = False
            fitted = fit_calibration(snapshot)(confidence[is_held_out].astype(np.float16))
            add_samples("ECE after", compute_calibration_error(fitted, is_correct[is_held_out]))
            if np.any(fitted >= HIGH_CONFIDENCE):
                add_samples(
                    "right at 95% after", is_correct[is_held_out][fitted >= HIGH_CONFIDENCE].mean()
                )
    means = {name: float(np.mean(values)) for name, values in samples.items()}
    return means | {"worst ECE after": max(samples["ECE after"])}


def main() -> None:
    """Print one JSON line for each selected row, seed and dataset."""
    arguments = parse_arguments(ROWS, __doc__)
    for row in arguments.rows:
        for seed in arguments.seeds:
            for dataset in arguments.sets:
                with open_working_project() as project:
                    metrics = measure_audits(project, click_and_train(project, dataset, row, seed))
                line = json.dumps(
                    {"key": [row, dataset, seed]}
                    | {name: round(value, 4) for name, value in metrics.items()}
                )
                print(line, flush=True)
                if arguments.log:
                    with arguments.log.open("a") as file:
                        print(line, file=file)


if __name__ == "__main__":
    main()

"""Measure what `standard` gains over the preview, and how well each signal ranks its errors.

    python benchmarks/review.py DIRECTORY [--sets NAME...] [--seeds 0] [--steps N] [--suggested]

The scans are in MPG_TEST_DATA, and get even or suggested clicks at the largest budget of
`image_features.py`, which also shares the projects in DIRECTORY. The AUROC is the probability that
a signal is higher at a random wrong point than at a random correct one.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
from image_features import TASKS, SimulatedAnnotator
from scipy.stats import mannwhitneyu

from mpg.method import recipes
from mpg.method.review_score import compute_error_signals, compute_review_score
from mpg.project import Origin, Project, is_project
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.train import train_project

NO_NETWORK = replace(recipes.STANDARD, steps=(1,), network_weight=0, view_count=2, gated=False)


def measure_aurocs(project: Project, scan_ids: list[int], truth: np.ndarray) -> dict[str, float]:
    """Return each signal's AUROC on the unlabelled points. `truth` runs through all the scans."""
    labellings = [vars(project.labelling(scan_id)).values() for scan_id in scan_ids]
    class_ids, confidence, origin = map(np.concatenate, zip(*labellings))
    results = [project.paths.load_evidence(project.scans[scan_id]) for scan_id in scan_ids]

    def get_field(name: str) -> np.ndarray:
        return np.concatenate([result.look_up(slice(None), name) for result in results])

    signals = compute_error_signals(class_ids, confidence, get_field)
    signals["disagreement"] = 1 - np.where(
        get_field("plf_class") == class_ids, get_field("support"), 0
    )
    signals["needs review"] = compute_review_score(class_ids, confidence, get_field)
    is_scored = (truth > 0) & (origin == Origin.NONE)
    is_wrong, is_correct = is_scored & (class_ids != truth), is_scored & (class_ids == truth)
    pair_count = is_wrong.sum() * is_correct.sum()
    return {
        name: mannwhitneyu(*(np.float64(values[mask]) for mask in (is_wrong, is_correct)))[0]
        / pair_count
        for name, values in signals.items()
    }


def measure_dataset(
    annotator: SimulatedAnnotator, count: int, is_suggested: bool, options: TrainingOptions
) -> str:
    """Return the scores of `count` clicks as text."""
    project = annotator.project
    annotator.run_task(count, is_suggested, replace(options, effort="preview"))
    with patch.object(recipes, "STANDARD", NO_NETWORK):
        preview_miou = annotator.score_project()[0]
        train_project(project, replace(options, steps=None), afresh=True)
    ablated_miou = annotator.score_project()[0]
    train_project(project, options, afresh=True)
    aurocs = measure_aurocs(project, annotator.scan_ids, annotator.truth)
    return (
        f"preview {preview_miou:.1f}, no network {ablated_miou:.1f}, standard "
        f"{annotator.score_project()[0]:.1f}; AUROC "
        + ", ".join(f"{name} {auroc:.3f}" for name, auroc in aurocs.items())
    )


def main() -> None:
    """Print one line for each dataset and seed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--sets", nargs="+", default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--steps", type=int)
    parser.add_argument("--suggested", action="store_true")
    arguments = parser.parse_args()
    for dataset in arguments.sets:
        directory = arguments.directory / dataset
        with Project(directory) if is_project(directory) else Project.create(directory) as project:
            annotator = SimulatedAnnotator(project, dataset)
            count = round(max(TASKS[dataset])[0] * len(annotator.truth))
            for seed in arguments.seeds:
                options = TrainingOptions("standard", seed, steps=arguments.steps)
                project.commit_results([(scan_id, "evidence", None) for scan_id in project.scans])
                scores = measure_dataset(annotator, count, arguments.suggested, options)
                print(f"{dataset}, {count} clicks, seed {seed}: {scores}", flush=True)


if __name__ == "__main__":
    main()

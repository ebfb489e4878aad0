"""Measure how well objects match the true openings of the facades in MPG_TEST_DATA.

    python benchmarks/objects.py DIRECTORY [--seeds 0 1 2] [--effort preview]

Each prediction is kept in DIRECTORY, and made only once.
"""

import argparse
from pathlib import Path

import numpy as np
from image_features import SimulatedAnnotator

from mpg.project import Project, is_project
from mpg.workflows.objects import find_objects
from mpg.workflows.requests import TrainingOptions

CLICK_FRACTION, MIN_IOU = 1e-3, 0.8


def score_facades(directory: Path, options: TrainingOptions) -> None:
    """Print how many true openings an object matches, and the number of objects."""
    if not is_project(directory):
        with Project.create(directory) as project:
            annotator = SimulatedAnnotator(project, "facades")
            annotator.run_task(round(CLICK_FRACTION * len(annotator.truth)), False, options)
    ious = []
    with Project(directory, read_only=True) as project:
        object_set = find_objects(project.snapshot())
        for entry in project.scans.values():
            scan, class_ids = project.paths.open_scan(entry), project.labelling(entry.id).class_id
            ids = object_set.get_instance_ids(entry.id, scan, np.arange(len(scan)), class_ids)
            true_ids = np.load(entry.path.with_suffix(".instances.npy"))
            counts = np.zeros((true_ids.max() + 1, ids.max() + 1))
            np.add.at(counts, (true_ids, ids), 1)
            unions = counts.sum(axis=0) + counts.sum(axis=1, keepdims=True) - counts
            ious += (counts / unions)[1:, 1:].max(axis=1, initial=0).tolist()
    match_count = sum(iou >= MIN_IOU for iou in ious)
    print(f"{directory.name}: {match_count} of {len(ious)} match, {len(object_set.objects)} rows")


def main() -> None:
    """Print one line for each seed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--effort", default="preview")
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        options = TrainingOptions(arguments.effort, seed)
        score_facades(arguments.directory / f"{arguments.effort}-{seed}", options)


if __name__ == "__main__":
    main()

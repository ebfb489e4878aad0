"""Measure what correct strokes on some classes do to the preview's unpainted points.

    python benchmarks/strokes.py DIRECTORY [--scans NAME...] [--seeds 0 1 2] [--modes on]

Each section of facades-colour in MPG_TEST_DATA gets even clicks, and then exactly right strokes on
every class but balcony and roof. DIRECTORY caches the features, as for `image_features.py`.
"""

import argparse
from itertools import cycle, islice, product
from pathlib import Path

import numpy as np
from image_features import SimulatedAnnotator

from mpg.progress import ignore_event
from mpg.project import NO_CLASS, Origin, Project, Stroke, is_project
from mpg.workflows.evaluate.metrics import Score
from mpg.workflows.learning.image_features import compute_image_features
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.train import predict_project, prepare_readable_scans
from mpg.workflows.train.callbacks import RunCallbacks

DATASET = "facades-colour"
CLASS_NAMES = ("window", "wall", "balcony", "door", "roof", "shop")  # of the codes from 1
PAINTED_CODES = (1, 2, 4, 6)
CLICKS_PER_CLASS, STROKE_COUNT, STROKE_DIAMETER = 20, 20, 3.0  # the last in metres


def predict_scan(project: Project, scan_id: int, options: TrainingOptions) -> np.ndarray:
    """Return the preview's (N,) class ids for one scan, as if the project had no other."""
    snapshot = project.snapshot(examples_only=True)
    scans = prepare_readable_scans(snapshot, ignore_event, [scan_id])
    compute_image_features(scans, snapshot, options, ignore_event)
    predict_project(project, scans, RunCallbacks.for_project(project, ignore_event))
    return project.labelling(scan_id).class_id


def measure_changes(
    project: Project, scan_id: int, truth: np.ndarray, options: TrainingOptions
) -> np.ndarray:
    """Click and then paint the scan. Return each class's change of IoU on unpainted points."""
    rng, scheme = np.random.default_rng(options.seed), project.scheme
    points_by_id = {entry.id: np.flatnonzero(truth == entry.id) for entry in scheme}
    clicks = [
        Stroke(scan_id, rng.permutation(points)[:CLICKS_PER_CLASS], class_id, Origin.CLICK)
        for class_id, points in points_by_id.items()
    ]
    project.edit("Clicks", clicks)
    before = predict_scan(project, scan_id, options)

    xyz, strokes = project.paths.open_scan(project.scans[scan_id]).xyz, []
    for code in islice(cycle(PAINTED_CODES), STROKE_COUNT):
        points = points_by_id[class_id := scheme.find(code).id]
        distances = np.linalg.norm(xyz[points] - xyz[rng.choice(points)], axis=1)
        painted = points[distances < STROKE_DIAMETER / 2]
        strokes.append(Stroke(scan_id, painted, class_id, Origin.STROKE))
    project.edit("Strokes", strokes)
    after = predict_scan(project, scan_id, options)
    project.undo()
    project.undo()

    unpainted_truth = truth.copy()
    unpainted_truth[np.concatenate([stroke.point_indices for stroke in strokes])] = NO_CLASS
    iou_before, iou_after = (
        list(Score.from_class_ids(unpainted_truth, predicted, scheme).iou.values())
        for predicted in (before, after)
    )
    return np.subtract(iou_after, iou_before)


def main() -> None:
    """Print the changes of IoU for each section, mode and seed, and their mean over the seeds."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--scans", nargs="+", default=["monge_5621.laz", "monge_5504.laz"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--modes", nargs="+", default=["off", "on"])
    arguments = parser.parse_args()
    directory = arguments.directory / DATASET
    with Project(directory) if is_project(directory) else Project.create(directory) as project:
        annotator = SimulatedAnnotator(project, DATASET)
        truths = dict(zip(annotator.scan_ids, np.split(annotator.truth, annotator.offsets[1:-1])))
        scan_ids = {entry.name: entry.id for entry in project.scans.values()}
        print(" " * 28 + "".join(f"{name:>9}" for name in (*CLASS_NAMES, "mean")))
        for name, mode in product(arguments.scans, arguments.modes):
            scan_id, rows = scan_ids[name], {}
            for seed in arguments.seeds:
                options = TrainingOptions("preview", seed, image_features=mode)
                rows[f"seed {seed}"] = measure_changes(project, scan_id, truths[scan_id], options)
            rows["mean"] = np.mean(list(rows.values()), axis=0)
            for title, changes in rows.items():
                cells = "".join(f"{change:+9.1f}" for change in (*changes, changes.mean()))
                print(f"{name} {mode:4}{title:9}{cells}", flush=True)


if __name__ == "__main__":
    main()

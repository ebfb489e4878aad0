"""Measure the preview with and without image features, on the scans that MPG_TEST_DATA names.

    python benchmarks/image_features.py DIRECTORY [--sets NAME...] [--seeds 0 1 2] [--modes on]

Each dataset gets one project in DIRECTORY, so that its features are computed once. Their time is
printed only if they were not cached there already. The calibration error is that of all seeds'
points together.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from accuracy import list_scans

from mpg.assist.calibration import compute_calibration_error
from mpg.project import Origin, Project, Stroke, is_project
from mpg.scans import read_field
from mpg.workflows.evaluate import MIN_CLASS_POINTS
from mpg.workflows.evaluate.metrics import Score
from mpg.workflows.events import ImageFeaturesReady, Suggested
from mpg.workflows.learning.image_features import compute_image_features
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.train import prepare_readable_scans, train_project

# The fraction of the points that is clicked, and whether the clicks follow the suggestions.
EVEN_TASKS = ((1e-4, False), (1e-3, False))
TASKS = {
    "facades-colour": (*EVEN_TASKS, (1e-4, True)),
    "rooms-dense": ((1e-5, False), (1e-4, False)),
    **dict.fromkeys(("facades", "rooms", "streets", "aerial"), EVEN_TASKS),
}
SUGGESTION_ROUNDS = 8


class SimulatedAnnotator:
    """Clicks a dataset's points, which are numbered through its scans, with their true classes."""

    def __init__(self, project: Project, dataset: str) -> None:
        paths = list_scans(dataset)
        self.project, self.scan_ids = project, [project.add_scan(path).id for path in paths]
        codes = [read_field(path, "classification") for path in paths]
        self.offsets = np.cumsum([0, *map(len, codes)])
        self._undo_edits(remaining_count=0)
        scheme, id_by_code = project.scheme, np.zeros(256, np.uint16)
        for code, count in enumerate(np.bincount(np.concatenate(codes))):
            if code and count >= MIN_CLASS_POINTS:
                scheme = scheme.adding(f"class {code}", code=code)
                id_by_code[code] = scheme.last_id
        project.edit("Classes", scheme=scheme)
        self.truth = id_by_code[np.concatenate(codes)]

    def run_task(self, count: int, is_suggested: bool, options: TrainingOptions) -> None:
        """Replace the clicks by `count` new ones, and predict from them."""
        self._undo_edits(remaining_count=1)
        rng, class_ids = np.random.default_rng(options.seed), np.unique(self.truth[self.truth > 0])
        even_count = len(class_ids) if is_suggested else count
        quotas = map(len, np.array_split(np.arange(even_count), len(class_ids)))
        for class_id, quota in zip(class_ids, quotas):
            self._add_clicks(rng.permutation(np.flatnonzero(self.truth == class_id))[:quota])
        for questions in np.array_split(np.arange(count - even_count), SUGGESTION_ROUNDS):
            if len(questions):
                events = []
                train_project(self.project, options, suggest=len(questions), listener=events.append)
                (event,) = (event for event in events if isinstance(event, Suggested))
                offset_of = dict(zip(self.scan_ids, self.offsets))
                self._add_clicks([offset_of[s.scan_id] + s.point_index for s in event.suggestions])
        train_project(self.project, options)

    def score_project(self) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the mIoU, and the confidence and correctness of each point with a true class."""
        labellings = [self.project.labelling(scan_id) for scan_id in self.scan_ids]
        predicted = np.concatenate([labelling.class_id for labelling in labellings])
        confidence = np.concatenate([labelling.confidence for labelling in labellings])
        miou = Score.from_class_ids(self.truth, predicted, self.project.scheme).miou
        return miou, confidence[self.truth > 0], (predicted == self.truth)[self.truth > 0]

    def _add_clicks(self, points) -> None:
        strokes = []
        for point in filter(self.truth.__getitem__, points):
            row = np.searchsorted(self.offsets, point, side="right") - 1
            indices, class_id = np.array([point - self.offsets[row]]), int(self.truth[point])
            strokes.append(Stroke(self.scan_ids[row], indices, class_id, Origin.CLICK))
        self.project.edit("Clicks", strokes)

    def _undo_edits(self, remaining_count: int) -> None:
        while len(self.project.history.undo_stack) > remaining_count:
            self.project.undo()


def time_features(project: Project, dataset: str, point_count: int) -> None:
    """Compute the missing image features, and print their time per million points."""
    snapshot, events = project.snapshot(), []
    scans = prepare_readable_scans(snapshot, events.append)
    start_time = time.perf_counter()
    compute_image_features(scans, snapshot, TrainingOptions(image_features="on"), events.append)
    if any(isinstance(event, ImageFeaturesReady) for event in events):
        seconds = (time.perf_counter() - start_time) * 1e6 / point_count
        print(f"{dataset}: {seconds:.1f} s a million points", flush=True)


def main() -> None:
    """Print one line for each dataset, task and mode."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--sets", nargs="+", default=list(TASKS))
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    parser.add_argument("--modes", nargs="+", default=["off", "on"])
    arguments = parser.parse_args()
    for dataset in arguments.sets:
        directory = arguments.directory / dataset
        with Project(directory) if is_project(directory) else Project.create(directory) as project:
            annotator = SimulatedAnnotator(project, dataset)
            time_features(project, dataset, len(annotator.truth))
            for fraction, is_suggested in TASKS[dataset] if arguments.seeds else ():
                count = round(fraction * len(annotator.truth))
                for mode in arguments.modes:
                    scores = []
                    for seed in arguments.seeds:
                        options = TrainingOptions("preview", seed, image_features=mode)
                        annotator.run_task(count, is_suggested, options)
                        scores.append(annotator.score_project())
                    mious, confidence, is_correct = zip(*scores)
                    error = compute_calibration_error(
                        *map(np.concatenate, (confidence, is_correct))
                    )
                    print(
                        f"{dataset}, {count} {'suggested' if is_suggested else 'even'} clicks, "
                        f"{mode}: {np.mean(mious):.1f} mIoU, calibration error {error:.3f}",
                        flush=True,
                    )


if __name__ == "__main__":
    main()

"""Measure what a local click corrects: `python benchmarks/finishing.py DIRECTORY`.

A simulated annotator gives the first scan of each dataset corrective clicks in Finish mode, each
inside the largest wrong region. `DIRECTORY` keeps the projects and their caches between runs.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from image_features import SimulatedAnnotator
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import cKDTree

from mpg.project import Project
from mpg.workflows.evaluate.metrics import Score
from mpg.workflows.finishing import freeze_predictions
from mpg.workflows.finishing.regions import apply_local_click
from mpg.workflows.requests import TrainingOptions

FIRST_CLICK_COUNT, NEIGHBOUR_COUNT, EROSION_STEPS = 100, 8, 8


def find_largest_error(
    neighbours: np.ndarray, truth: np.ndarray, shown: np.ndarray, weights: np.ndarray
) -> tuple[int, np.ndarray]:
    """Return an inner point and all points of the largest region of one confusion.

    Each point counts by its (N,) `weights`, and by its depth inside the region.
    """
    confusions = truth.astype(int) << 16 | shown
    wrong = np.flatnonzero((truth != shown) & (truth > 0))
    sources, targets = wrong.repeat(NEIGHBOUR_COUNT), neighbours[wrong].ravel()
    is_edge = confusions[sources] == confusions[targets]
    edges = wrong.searchsorted([sources[is_edge], targets[is_edge]])
    graph = csr_array((np.ones(is_edge.sum()), tuple(edges)), (len(wrong), len(wrong)))
    _, regions = connected_components(graph, directed=False)
    depths = np.ones(len(wrong))
    for _ in range(EROSION_STEPS):
        depths = graph @ depths / NEIGHBOUR_COUNT
    depths *= weights[wrong]
    is_largest = regions == np.bincount(regions, depths).argmax()
    return int(wrong[(depths * is_largest).argmax()]), wrong[is_largest]


def correct_scan(project: Project, truth: np.ndarray, click_count: int) -> str:
    """Make `click_count` local clicks on the first scan, and return a line of results."""
    entry = next(iter(project.scans.values()))
    xyz, truth = project.paths.open_scan(entry).xyz, truth[: entry.point_count]
    neighbours = cKDTree(xyz).query(xyz, NEIGHBOUR_COUNT)[1]
    freeze_predictions(project, [entry.id])
    first_ids = shown = project.labelling(entry.id).class_id
    is_clicked, rows = np.zeros(len(truth), bool), []
    for _ in range(click_count):
        point, region = find_largest_error(neighbours, truth, shown, ~is_clicked)
        is_clicked[point], start_time = True, time.process_time()
        apply_local_click(project, entry.id, point, int(truth[point]))
        seconds = time.process_time() - start_time
        previous, shown = shown, project.labelling(entry.id).class_id
        gain = np.sum(shown == truth) - np.sum(previous == truth)
        if gain < 0:  # as a user would, who sees that the click has made things worse
            project.undo()
            is_clicked[region] = True  # it needs another tool
        rows.append((np.mean(shown[region] == truth[region]), gain < 0, seconds))
        shown = previous if gain < 0 else shown
    fractions, is_undone, durations = np.transpose(rows)
    before, after = (
        Score.from_class_ids(truth, ids, project.scheme).miou for ids in (first_ids, shown)
    )
    return (
        f"mIoU {before:.3g} to {after:.3g}; a click corrects a median {np.median(fractions):.0%} "
        f"of its region in {np.median(durations):.2f} s; {is_undone.sum():.0f} clicks undone"
    )


def main() -> None:
    """Print one line for each dataset."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--sets", nargs="+", default=["facades-colour", "rooms", "streets"])
    parser.add_argument("--clicks", type=int, default=30)
    arguments = parser.parse_args()
    for dataset in arguments.sets:
        path = arguments.directory / dataset
        with Project(path) if path.exists() else Project.create(path) as project:
            annotator = SimulatedAnnotator(project, dataset)
            annotator.run_task(FIRST_CLICK_COUNT, False, TrainingOptions(effort="preview"))
            print(
                f"{dataset}: {correct_scan(project, annotator.truth, arguments.clicks)}", flush=True
            )


if __name__ == "__main__":
    main()

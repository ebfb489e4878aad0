"""Measure the Object and Repeats tools, on the scans that MPG_TEST_DATA names.

    python benchmarks/selection.py DIRECTORY [--sets NAME...] [--tools object repeats]

It runs the window's own selection code, without the window. DIRECTORY holds a project for each
dataset, and may be that of image_features.py. Objects are the numbered instances of `facades`, and
the connected parts of the window class of `facades-colour`.
"""

import argparse
import time
from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
from accuracy import list_scans

from mpg.geometry.components import find_components
from mpg.progress import ignore_event
from mpg.project import Origin, Project, Stroke, is_project
from mpg.scans import read_field
from mpg.selection.segmenter_process import SegmenterProcess
from mpg.workflows.learning.image_features import compute_image_features
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.train import prepare_readable_scans
from mpg_annotator.model.pointcloud.point_cloud import open_cloud
from mpg_annotator.model.pointcloud.wall_outlines import load_wall_outlines
from mpg_annotator.model.rendering.render_data import RenderDataBuilder, RenderRequest
from mpg_annotator.model.selection.object_selection import Click, ObjectSelection, SelectionView
from mpg_annotator.model.selection.point_selection import ANY_POINTS, SelectionContext
from mpg_annotator.model.selection.repeat_search import propose_repeats
from mpg_annotator.model.view.camera import Camera
from mpg_annotator.model.view.display_settings import DisplaySettings

VIEW_SIZE = (980, 800)  # pixels: the viewer in a window of the default size
MAX_VIEW_SPAN = 24.0  # metres
WINDOW_CODE, MIN_WINDOW_POINTS, WINDOW_CELL_SIZE = 1, 150, 0.1  # of facades-colour
MAX_CLICKED_OBJECTS, MAX_EXAMPLES = 12, 4  # in each scan of facades-colour
MATCH_IOUS = (0.25, 0.5)


class LabelledScan:
    """A loaded scan with its walls and true objects, which are numbered from 1."""

    def __init__(self, project: Project, path: Path) -> None:
        entry = project.add_scan(path)
        self.snapshot = project.snapshot()
        self.cloud = open_cloud(project.paths, entry, ignore_event, lambda _: None)
        (self.outlines,) = load_wall_outlines(self.snapshot, [entry.id], ignore_event)
        codes = read_field(path, "classification")
        self.is_numbered = (instance_path := path.with_suffix(".instances.npy")).exists()
        self.objects = np.load(instance_path) if self.is_numbered else self._find_windows(codes)
        self.sizes = np.bincount(self.objects)
        self.codes = codes[np.unique(self.objects, return_index=True)[1]]

    def _find_windows(self, codes: np.ndarray) -> np.ndarray:
        scan, is_window = self.cloud.scan, (codes == WINDOW_CODE).astype(np.uint16)
        components = find_components(scan, is_window.__getitem__, WINDOW_CELL_SIZE)
        parts = components.look_up(scan.xyz, is_window) + 1
        parts[np.bincount(parts)[parts] < MIN_WINDOW_POINTS] = 0
        return np.unique(parts, return_inverse=True)[1]

    def sample_objects(self, numbers, max_count: int) -> np.ndarray:
        """Return all of `numbers` in a numbered scan, and otherwise a seeded sample."""
        return np.random.default_rng(0).permutation(numbers)[
            : None if self.is_numbered else max_count
        ]

    def compute_ious(self, point_indices: np.ndarray) -> np.ndarray:
        """Return the IoU of some points with each object."""
        hits = np.bincount(self.objects[point_indices], minlength=len(self.sizes))
        return hits / (self.sizes + len(point_indices) - hits)


def read_cpu_seconds() -> float:
    """Return the CPU time of this process and its workers."""
    children = psutil.Process().children()
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in children)


def measure_objects(scan: LabelledScan, segmenter: SegmenterProcess, results: dict) -> None:
    """Face the largest wall, and click the point nearest to the centre of each object in view."""
    cloud = scan.cloud
    camera = Camera(orthographic=True, width=VIEW_SIZE[0], height=VIEW_SIZE[1])
    camera = camera.face_normal(scan.outlines.normals[0]).frame_points(cloud.outline_positions)
    if camera.span > MAX_VIEW_SPAN:
        camera = replace(camera, span=MAX_VIEW_SPAN)
        camera = camera.with_target(scan.outlines.centres[0] + cloud.origin)
    request = RenderRequest((cloud,), camera, DisplaySettings(), scan.snapshot, 1_000_000, {})
    layers = RenderDataBuilder().build_render_data(request)[0].layers
    context = SelectionContext(request, layers, False, ANY_POINTS)
    view, clicks = SelectionView(camera, layers, [scan.outlines], segmenter), {}
    for number in range(1, len(scan.sizes)):
        pixels = camera.project_points(cloud.get_positions(scan.objects == number))[:, :2]
        if ((pixels > 0) & (pixels < VIEW_SIZE)).all():
            pixel = pixels[np.square(pixels - pixels.mean(axis=0)).sum(axis=1).argmin()]
            clicks[number] = Click(tuple(pixel))
    colours = view.render_image().colours
    for method in ("connected regions", "SAM"):
        if method == "SAM":
            segmenter.encode_image(colours)
        for number in scan.sample_objects(list(clicks), MAX_CLICKED_OBJECTS):
            start_times = np.array([time.perf_counter(), read_cpu_seconds()])
            selection = ObjectSelection(view, (clicks[number],)).compute_candidates()
            seconds = [time.perf_counter(), read_cpu_seconds()] - start_times
            ious = []
            for step_count in range(3):
                chunks = replace(selection, step_count=step_count).select_points(context)
                points = np.concatenate([np.empty(0, int), *(indices for _, indices in chunks)])
                ious.append(scan.compute_ious(points)[number])
            results[method].append([*np.maximum.accumulate(ious), *seconds])


def measure_repeats(scan: LabelledScan, results: dict) -> None:
    """Take true objects as examples. Any other object of the same class is a true repeat."""
    for number in scan.sample_objects(np.arange(1, len(scan.sizes)), MAX_EXAMPLES):
        stroke = Stroke(scan.cloud.id, np.flatnonzero(scan.objects == number), 1, Origin.STROKE)
        is_repeat = scan.codes == scan.codes[number]
        is_repeat[[0, number]] = False
        for method, is_on in (("without image features", False), ("with image features", True)):
            start_time = time.process_time()
            repeats = propose_repeats(
                scan.snapshot,
                scan.cloud,
                stroke,
                scan.outlines,
                ignore_event,
                uses_image_features=is_on,
            )
            seconds = time.process_time() - start_time
            ious = [scan.compute_ious(row.point_indices) for row in repeats if row.is_likely]
            best = np.reshape(ious, (-1, len(is_repeat)))[:, is_repeat].max(axis=0, initial=0)
            found = [np.count_nonzero(best > threshold) for threshold in MATCH_IOUS]
            results[method].append([len(ious), is_repeat.sum(), *found, seconds])


def print_results(dataset: str, object_results: dict, repeat_results: dict) -> None:
    """Print one line for each tool and method."""
    for method, rows in object_results.items():
        ious, seconds = np.mean(rows, axis=0)[:3], np.median(rows, axis=0)[3:]
        print(
            f"{dataset}, {len(rows)} objects, {method}: mean IoU {ious.round(3)} after at most 0, "
            f"1 and 2 key presses; median {seconds[0]:.2f} s, {seconds[1]:.2f} s of CPU"
        )
    for method, rows in repeat_results.items():
        proposed_count, true_count, *found_counts, seconds = np.sum(rows, axis=0)
        scores = "; ".join(
            f"IoU > {iou}: precision {count / proposed_count:.2f}, recall {count / true_count:.2f}"
            for iou, count in zip(MATCH_IOUS, found_counts)
        )
        print(f"{dataset}, {len(rows)} examples, {method}: {scores}; {seconds / len(rows):.1f} s")


def main() -> None:
    """Measure the chosen tools on each dataset."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--sets", nargs="+", default=["facades", "facades-colour"])
    parser.add_argument("--tools", nargs="+", default=["object", "repeats"])
    arguments = parser.parse_args()
    with closing(SegmenterProcess()) as segmenter:
        for dataset in arguments.sets:
            directory = arguments.directory / dataset
            object_results, repeat_results = defaultdict(list), defaultdict(list)
            with (
                Project(directory)
                if is_project(directory)
                else Project.create(directory) as project
            ):
                while project.history.undo_stack:  # Labelled repeats are not proposed.
                    project.undo()
                scans = [LabelledScan(project, path) for path in list_scans(dataset)]
                if "repeats" in arguments.tools:
                    snapshot, options = project.snapshot(), TrainingOptions(image_features="on")
                    prepared = prepare_readable_scans(snapshot, ignore_event)
                    compute_image_features(prepared, snapshot, options, ignore_event)
                for scan in scans:
                    if "object" in arguments.tools:
                        measure_objects(scan, segmenter, object_results)
                    if "repeats" in arguments.tools:
                        measure_repeats(scan, repeat_results)
            print_results(dataset, object_results, repeat_results)


if __name__ == "__main__":
    main()

"""Measure the CPU time and peak memory of each delivery, on a generated street with true labels.

    python benchmarks/delivery.py DIRECTORY POINTS...

The decoding and the wall detection, which all deliveries share, are not included. DIRECTORY keeps
the streets for later runs.
"""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from mpg.demo import Street
from mpg.demo.classes import CLASSES
from mpg.memory import release_freed_memory
from mpg.project import Origin, Project, Stroke, is_project
from mpg.scans import read_field
from mpg.workflows.clean_up import plan_absorption
from mpg.workflows.delivery.elevation_export import export_elevations
from mpg.workflows.delivery.merged_cloud import export_merged_cloud
from mpg.workflows.delivery.training_set import export_training_set
from mpg.workflows.objects import find_objects
from mpg.workflows.report import report_project
from mpg.workflows.teamwork import merge_project, pack_project
from mpg.workflows.walls import load_walls


def open_street_project(directory: Path, point_count: int) -> Project:
    """Return a project with one finished street, whose walls are detected."""
    if is_project(directory / "project"):
        return Project(directory / "project")
    project = Project.create(directory / "project")
    path = Street(point_count).write(directory / "street.las", truth=True)
    scan_id, codes = project.add_scan(path).id, read_field(path, "classification")
    scheme, strokes = project.scheme, []
    for row in CLASSES:
        scheme = scheme.adding(row.name, code=row.code)
        points = np.flatnonzero(codes == row.code)
        strokes.append(Stroke(scan_id, points, scheme.last_id, Origin.ACCEPTED))
    project.edit("Accept", strokes, scheme, finished_scan_ids=[scan_id])
    load_walls(project.snapshot(), scan_id)
    return project


def time_deliveries(directory: Path, point_count: int) -> None:
    """Print one line for each delivery of a street with `point_count` points."""
    with (
        open_street_project(directory, point_count) as project,
        TemporaryDirectory(dir=directory) as output_directory,
        Project.create(Path(output_directory, "empty")) as empty_project,
    ):
        snapshot, directory = project.snapshot(), Path(output_directory)
        tasks = {
            "small parts": lambda: plan_absorption(snapshot, snapshot.scans[0]),
            "objects": lambda: find_objects(snapshot),
            "elevations": lambda: export_elevations(snapshot, directory / "elevations"),
            "report": lambda: report_project(project, directory / "report.html"),
            "training set": lambda: export_training_set(snapshot, directory / "set"),
            "merged cloud": lambda: export_merged_cloud(snapshot, directory / "merged"),
            "pack": lambda: pack_project(snapshot, directory / "project.zip"),
            "merge": lambda: merge_project(empty_project, project.paths.root),
        }
        for name, run_task in tasks.items():
            seconds, megabytes = measure_task(run_task)
            print(f"{point_count:>12,} points  {name:<14}{seconds:6.1f} s{megabytes:6.0f} MB")


def measure_task(run_task: Callable[[], object]) -> tuple[float, float]:
    """Return the CPU seconds of `run_task`, and the process's peak private memory in MB."""
    release_freed_memory()
    start_time, peak_bytes = time.process_time(), 0
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(run_task)
        while not wait([future], timeout=0.02).done:
            usage = psutil.Process().memory_info()
            peak_bytes = max(peak_bytes, usage.rss - usage.shared)
    future.result()
    return time.process_time() - start_time, peak_bytes / 2**20


def main() -> None:
    """Time the deliveries at each requested size."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("points", nargs="+", type=int)
    arguments = parser.parse_args()
    for point_count in arguments.points:
        time_deliveries(arguments.directory / f"street-{point_count}", point_count)


if __name__ == "__main__":
    main()

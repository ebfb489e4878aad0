"""Time reading and exporting a generated street, compared with plain laspy on the same file.

python benchmarks/files.py --points 10000000
"""

import argparse
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import laspy
import numpy as np

from mpg.demo import CLASSES, Street
from mpg.project import Origin, Prediction, Project, Scheme, Stroke
from mpg.project.results import Provenance
from mpg.scans import load_scan, read_field
from mpg.workflows.export import export_project

POINTS_PER_VOXEL = 2


def create_project(scan_path: Path, point_count: int) -> None:
    """Write a street and its project, predicting the true classes with random confidence."""
    Street(point_count).write(scan_path, truth=True)
    codes = read_field(scan_path, "classification")[::POINTS_PER_VOXEL]
    scheme, class_id_by_code = Scheme(), np.zeros(256, np.uint16)
    for class_row in CLASSES:
        scheme = scheme.adding(class_row.name, code=class_row.code)
        class_id_by_code[class_row.code] = scheme.last_id
    confidence = np.random.default_rng(0).beta(8, 1, len(codes)).astype(np.float16)
    index_path = scan_path.with_name("index.npy")
    np.save(index_path, np.arange(point_count, dtype=np.int32) // POINTS_PER_VOXEL)
    with Project.create(scan_path.with_name("project")) as project:
        entry = project.add_scan(scan_path)
        clicks = Stroke(entry.id, np.linspace(0, point_count - 1, 1000, dtype=int), 1, Origin.CLICK)
        project.edit("Clicks", [clicks], scheme)
        prediction, provenance = (
            Prediction(class_id_by_code[codes], confidence),
            Provenance("0" * 16, 0, None),
        )
        result_name = project.paths.result_store.add_result(prediction, provenance, index_path)
        project.commit_results([(entry.id, "prediction", result_name)])


def read_with_laspy(scan_path: Path, output_directory: Path) -> None:
    """Read the scan's coordinates with laspy."""
    _ = laspy.read(scan_path).xyz


def load_uncached_scan(scan_path: Path, output_directory: Path) -> None:
    """Load the scan into an empty cache directory."""
    load_scan(scan_path, output_directory)


def copy_with_laspy(scan_path: Path, output_directory: Path) -> None:
    """Read and write the scan with laspy."""
    laspy.read(scan_path).write(output_directory / scan_path.name)


def export_scan(scan_path: Path, output_directory: Path) -> None:
    """Export the project beside the scan."""
    with Project(scan_path.with_name("project"), read_only=True) as project:
        export_project(project, output_directory)


STEPS = (read_with_laspy, load_uncached_scan, copy_with_laspy, export_scan)


def measure_step(step: Callable[[Path, Path], None], scan_path: Path) -> tuple[float, float]:
    """Return the seconds of `step`, and the process's peak resident memory in MB (on Linux)."""
    with tempfile.TemporaryDirectory(dir=scan_path.parent) as output_directory:
        start_time = time.perf_counter()
        step(scan_path, Path(output_directory))
        seconds = time.perf_counter() - start_time
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    """Print each step's fastest run for LAS and LAZ, with a new process for every run."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=10_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as executor:
        for suffix in (".las", ".laz"):
            with tempfile.TemporaryDirectory() as directory:
                scan_path = Path(directory, "street" + suffix)
                executor.submit(create_project, scan_path, arguments.points).result()
                # Interleaving spreads other load on the machine over all the steps.
                rounds = [
                    [executor.submit(measure_step, step, scan_path).result() for step in STEPS]
                    for _ in range(arguments.repeats)
                ]
                for step, runs in zip(STEPS, zip(*rounds)):
                    seconds, megabytes = min(runs)
                    print(f"{suffix} {step.__name__:18} {seconds:6.2f} s {megabytes:6.0f} MB")


if __name__ == "__main__":
    main()

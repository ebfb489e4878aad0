"""Measure time and memory on generated streets: by command, in Python and in the window.

    python benchmarks/scale.py DIRECTORY [--jobs 1M 10M 100M tiles] [--ways commands python window]

DIRECTORY stores the streets and the results, so a run can be interrupted or partly repeated. It
needs 30 GB free for 100M. Memory is the peak of all processes together, excluding memory-mapped
files. Set MPG_IMAGE_FEATURES=off to leave out the image features, which take most of the time.
"""

import argparse
import csv
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from memory import measure_peak_megabytes

from mpg.demo import DEFAULT_POINT_COUNT, Street, write_demo
from mpg.project import Origin, Project, Stroke
from mpg.workflows.assistant import Assistant
from mpg.workflows.audit import draw_audit
from mpg.workflows.events import Suggested
from mpg.workflows.export import export_project

JOBS = {"1M": (10**6, 1), "10M": (10**7, 1), "100M": (10**8, 1), "tiles": (DEFAULT_POINT_COUNT, 30)}
MPG_COMMAND = (sys.executable, "-m", "mpg_annotator")
Metrics = Iterator[tuple[str, float]]


def generate_scans(directory: Path, point_count: int, tile_count: int) -> None:
    """Write `tile_count` streets of `point_count` points, unless `directory` already has them."""
    if not (directory / "ready").exists():
        write_demo(directory, Street(point_count))
        for tile in range(1, tile_count):
            Street(point_count, tile=tile).write(directory / f"street_{tile:02}.laz")
        (directory / "ready").touch()


def measure_command(*command: object) -> tuple[float, float]:
    """Run `command`, and return its seconds and its peak memory in MB, excluding mapped files."""
    start_time = time.perf_counter()
    process = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    peak_megabytes = measure_peak_megabytes(process)
    if process.returncode:
        sys.exit(f"{command} exited with status {process.returncode}.")
    return time.perf_counter() - start_time, peak_megabytes


def get_children_cpu_seconds() -> float:
    """Return the CPU time of all the subprocesses that have exited."""
    times = os.times()
    return times.children_user + times.children_system


def time_call(function: Callable[..., object], *arguments: object) -> float:
    """Return the seconds that `function(*arguments)` takes."""
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def answer_at_random(questions_path: Path) -> None:
    """Fill in the audit CSV file with alternating class names."""
    with questions_path.open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    with questions_path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(
            row | {"class": ("wall", "ground")[index % 2]} for index, row in enumerate(rows)
        )


def measure_commands(directory: Path, skipped: Collection[str] = ()) -> Metrics:
    """Yield each command's seconds and MB, leaving a project for `measure_python_api`."""
    scans, project, output_directory = (
        sorted(directory.glob("*.laz")),
        directory / "project",
        directory / "out",
    )
    for stale_directory in (project, output_directory):
        shutil.rmtree(stale_directory, ignore_errors=True)
    inputs = ("--clicks", directory / "clicks.csv", "--classes", directory / "classes.csv")
    segment = ("segment", *scans, *inputs, "--out", output_directory, "--project", project)
    for name, arguments in {
        "--help": ("--help",),
        "info": ("info", *scans),
        "segment --effort preview": (*segment, "--effort", "preview"),
        "apply, with that model": (
            "apply",
            output_directory / "model",
            *scans,
            "--out",
            output_directory / "applied",
        ),
        "train": ("train", project),
        "export": ("export", project, "--out", output_directory / "exported"),
        "audit --out": ("audit", project, "--out", output_directory / "audit.csv"),
        "audit --answers": ("audit", project, "--answers", output_directory / "audit.csv"),
        "report": ("report", project, "--out", output_directory / "report.html"),
    }.items():
        if "--answers" in arguments:
            answer_at_random(output_directory / "audit.csv")
        if arguments[0] not in skipped:
            start_cpu_seconds = get_children_cpu_seconds()
            seconds, megabytes = measure_command(*MPG_COMMAND, *arguments)
            yield f"mpg {name}: s", seconds
            yield f"mpg {name}: CPU s", get_children_cpu_seconds() - start_cpu_seconds
            yield f"mpg {name}: MB", megabytes
    shutil.rmtree(output_directory)


def measure_python_api(directory: Path) -> Metrics:
    """Yield the timings of library calls on the project in `directory`."""
    yield "Project(): s", time_call(lambda: Project(directory / "project").close())
    with (
        Project(directory / "project") as project,
        closing(Assistant(project, auto_train=False)) as assistant,
    ):

        def wait_for_preview() -> None:
            while not any(isinstance(event, Suggested) for event in assistant.poll()):
                time.sleep(0.005)

        while assistant.poll() or not assistant.is_idle:
            time.sleep(0.01)
        latencies = [
            (time_call(project.click, 1, point, 1), time_call(wait_for_preview))
            for point in range(3)
        ]
        yield "project.click: ms", 1000 * median(click for click, _ in latencies)
        yield (
            "a click, until every point is relabelled: s",
            median(latency for _, latency in latencies),
        )
        stroke = Stroke(1, np.arange(min(10**6, project.scans[1].point_count)), 1, Origin.STROKE)
        yield "project.edit, up to a million points: s", time_call(project.edit, "Paint", [stroke])
        yield "project.undo of that: s", time_call(project.undo)
        for _ in latencies:
            project.undo()
        wait_for_preview()
        yield "draw_audit: s", time_call(draw_audit, project.snapshot(), 200, 0)
        yield "export_project: s", time_call(export_project, project, directory / "out")
    shutil.rmtree(directory / "out")


def measure_window(directory: Path) -> Metrics:
    """Yield the metrics of window.py for the scans in `directory`."""
    inputs = ("--clicks", directory / "clicks.csv", "--classes", directory / "classes.csv")
    script, scans = Path(__file__).with_name("window.py"), sorted(directory.glob("*.laz"))
    output = subprocess.check_output([sys.executable, script, *scans, *inputs, "--json"])
    yield from json.loads(output).items()


INTERFACES = {"commands": measure_commands, "python": measure_python_api, "window": measure_window}


def print_table(directory: Path) -> None:
    """Print the stored results as one Markdown table per interface."""
    for interface in INTERFACES:
        files = {job: directory / job / f"{interface}.json" for job in JOBS}
        metrics_by_job = {
            job: json.loads(file.read_text()) for job, file in files.items() if file.exists()
        }
        print(
            f"\n| {interface} | {' | '.join(metrics_by_job)} |\n|---|{'---|' * len(metrics_by_job)}"
        )
        for name in dict.fromkeys(name for metrics in metrics_by_job.values() for name in metrics):
            cells = (
                f"{metrics[name]:.2f}" if name in metrics else ""
                for metrics in metrics_by_job.values()
            )
            print(f"| {name} | {' | '.join(cells)} |")


def main() -> None:
    """Measure the selected jobs through the selected interfaces, and print all stored results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--jobs", nargs="*", choices=JOBS, default=list(JOBS))
    parser.add_argument("--ways", nargs="+", choices=INTERFACES, default=list(INTERFACES))
    parser.add_argument("--skip", nargs="+", choices=("apply", "train"), default=())
    arguments = parser.parse_args()
    INTERFACES["commands"] = partial(measure_commands, skipped=arguments.skip)
    for job in arguments.jobs:
        generate_scans(arguments.directory / job, *JOBS[job])
        for interface in arguments.ways:
            metrics = {}
            for name, value in INTERFACES[interface](arguments.directory / job):
                metrics[name] = value
                (arguments.directory / job / f"{interface}.json").write_text(json.dumps(metrics))
    print_table(arguments.directory)


if __name__ == "__main__":
    main()

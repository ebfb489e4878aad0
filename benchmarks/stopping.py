"""Measure how long Ctrl-C takes to stop a run that has 50,000 clicks.

    python benchmarks/stopping.py [--effort preview] [--delays 1 2 4 8]

Each of the delays is the seconds from the start of a run to its signal. It needs a POSIX system.
"""

import argparse
import os
import signal
import threading
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from mpg.demo import Street
from mpg.project import Origin, Project, Scheme, Stroke
from mpg.workflows.learning.preparation import prepare_scans
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.train import train_project

POINT_COUNT, CLICK_COUNT = 200_000, 50_000


def add_clicked_street(project: Project, directory: Path) -> None:
    """Add a generated street with `CLICK_COUNT` true clicks, and prepare it."""
    street, scheme = Street(POINT_COUNT), Scheme()
    entry, codes = project.add_scan(street.write(directory / "street.las")), street.get_true_codes()
    points, clicks = np.random.default_rng(0).choice(len(codes), CLICK_COUNT, replace=False), []
    for code in np.unique(codes):
        scheme = scheme.adding(f"class {code}")
        clicks.append(Stroke(entry.id, points[codes[points] == code], scheme.last_id, Origin.CLICK))
    project.edit("Clicks", clicks, scheme=scheme)
    prepare_scans(project.snapshot())


def measure_stop(project: Project, options: TrainingOptions, delay: float) -> str:
    """Interrupt a run after `delay` seconds, and describe the time that it took to stop."""
    signal_times = []

    def send_signal() -> None:
        """Record the clock and the CPU time, and send SIGINT to this process."""
        signal_times.extend([time.perf_counter(), time.process_time()])
        os.kill(os.getpid(), signal.SIGINT)

    timer = threading.Timer(delay, send_signal)
    timer.start()
    try:
        train_project(project, options, afresh=True)
    except KeyboardInterrupt:
        seconds = np.subtract([time.perf_counter(), time.process_time()], signal_times)
        return "stopped in {:.2f} s, or {:.2f} s of CPU time".format(*seconds)
    timer.cancel()
    return "the run had finished"


def main() -> None:
    """Print the time to stop after each delay."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--effort", default="preview")
    parser.add_argument("--delays", nargs="+", type=float, default=[1, 2, 4, 8])
    arguments = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    options = TrainingOptions(arguments.effort, image_features="off")
    with TemporaryDirectory() as directory, Project.create(Path(directory, "project")) as project:
        add_clicked_street(project, Path(directory))
        for delay in arguments.delays:
            print(f"After {delay:g} s: {measure_stop(project, options, delay)}", flush=True)


if __name__ == "__main__":
    main()

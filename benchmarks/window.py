"""Measure the latencies of the real window, driven with mouse and key events.

    python benchmarks/window.py SCAN... --clicks CSV [--classes CSV] [--project DIR] [--json]
    python benchmarks/window.py PROJECT [--json]

Scans are opened for the first time, prepared and given the clicks. A project must have clicks; the
benchmark undoes its own edits. Each start is timed from before its process exists, on Xvfb if that
is installed. Memory is the peak private memory of the window and its workers over all scenarios.
It excludes shared pages and memory-mapped files, which the system can reclaim at any time.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from window_finishing import FinishingUser
from window_user import SimulatedUser


def run_scenario(arguments):
    """Start the application as `mpg PATH...` does, run `arguments.scenario`, and print JSON."""
    from PySide6.QtWidgets import QApplication

    from mpg_annotator.cli import run_command_line

    def run_instead_of_event_loop(application):
        user_type = FinishingUser if arguments.scenario == "finishing" else SimulatedUser
        user = user_type(application, arguments)
        getattr(user, f"measure_{arguments.scenario}")()
        user.window.close()
        print(json.dumps(user.metrics))
        return 0

    QApplication.exec = run_instead_of_event_loop
    if arguments.scenario == "first_open":
        from mpg_annotator import project_locations

        project_locations.find_project_directory = lambda _: arguments.project
    paths = {"empty_start": [], "first_open": arguments.paths}
    sys.exit(run_command_line(list(map(str, paths.get(arguments.scenario, [arguments.project])))))


def measure_scenario(scenario, project_directory, metrics):
    """Run `scenario` in a subprocess, and add its timings and peak memory to `metrics`."""
    import psutil
    from memory import measure_peak_megabytes

    command = [sys.executable, *sys.argv, "--scenario", scenario, "--project", project_directory]
    process = psutil.Popen([*command, "--start-time", str(time.time())], stdout=subprocess.PIPE)
    peak_megabytes = measure_peak_megabytes(process)
    metrics["peak_memory_mb"] = max(metrics.get("peak_memory_mb", 0), peak_megabytes)
    if process.returncode:
        sys.exit(f"Scenario {scenario!r} exited with status {process.returncode}.")
    metrics |= json.loads(process.stdout.read())


def measure_all_scenarios(arguments):
    """Run the scenarios that apply to `arguments.paths`, and return their metrics by name."""
    with ExitStack() as stack:
        temporary_directory = Path(stack.enter_context(TemporaryDirectory()))
        os.environ["XDG_DATA_HOME"] = str(temporary_directory)
        if shutil.which("Xvfb"):
            command = ["Xvfb", "-displayfd", "1", "-noreset", "-screen", "0", "1920x1080x24"]
            server = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
            stack.callback(server.terminate)
            os.environ.update(DISPLAY=f":{int(server.stdout.readline())}", QT_QPA_PLATFORM="xcb")
        if arguments.paths[0].is_dir():
            project_directory = arguments.paths[0]
            scenarios = ("empty_start", "reopen", "finishing")
        else:
            project_directory = arguments.project or temporary_directory / "project"
            scenarios = ("empty_start", "first_open", "reopen", "finishing")
        metrics = {}
        for scenario in arguments.only or scenarios:
            measure_scenario(scenario, project_directory, metrics)
    return metrics


def main():
    """Parse the command line, and print the metrics."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", type=Path, nargs="+")
    for option in ("--clicks", "--classes", "--project", "--pictures"):
        parser.add_argument(option, type=Path)
    parser.add_argument("--only", nargs="+", help="the scenarios to run, such as finishing")
    parser.add_argument("--field", default="classification", help="the codes to review")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--scenario", help=argparse.SUPPRESS)
    parser.add_argument("--start-time", type=float, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.scenario:
        run_scenario(arguments)
    if not (arguments.clicks or arguments.paths[0].is_dir()):
        parser.error("--clicks is required when the paths are scans")
    metrics = measure_all_scenarios(arguments)
    lines = (f"{name:44}{value:12.2f}" for name, value in metrics.items())
    print(json.dumps(metrics) if arguments.json else "\n".join(lines))


if __name__ == "__main__":
    main()

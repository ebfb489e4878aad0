"""Measure how long the project store and the assistant block their caller.

python benchmarks/store.py
"""

import sqlite3
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from mpg.demo import Street
from mpg.project import Origin, Project, Scheme, Stroke
from mpg.workflows.assistant import Assistant

MILLION = 1_000_000
SCHEME = Scheme().adding("wall").adding("door").adding("roof")
durations_ms: defaultdict[str, list[np.ndarray]] = defaultdict(list)


@contextmanager
def record_duration(name: str) -> Iterator[None]:
    """Record the block's wall-clock time, and its thread's CPU time, which load affects less."""
    start_times = np.array([time.perf_counter(), time.thread_time()])
    yield
    durations_ms[name].append(1000 * ([time.perf_counter(), time.thread_time()] - start_times))


def create_project(directory: Path, statement: str) -> Path:
    """Create a small scan's project and enlarge it with SQL, since the store reads no points."""
    with Project.create(directory / "project") as project:
        project.add_scan(Street(5000).write(directory / "street.las"))
        project.edit("Classes", scheme=SCHEME)
    with (
        closing(sqlite3.connect(directory / "project" / "project.sqlite")) as connection,
        connection,
    ):
        connection.execute(statement)
    return directory / "project"


def measure_many_labels(directory: Path) -> None:
    """Time edits of a scan with 2,000 clicks and five scattered strokes of a million points."""
    rng, point_count = np.random.default_rng(0), 20 * MILLION
    with Project(create_project(directory, f"UPDATE scans SET points = {point_count}")) as project:
        project.edit(
            "Clicks",
            [Stroke(1, [point], 1, Origin.CLICK) for point in rng.choice(point_count, 2000)],
        )
        for stroke_index in range(5):
            point_indices = np.sort(rng.choice(point_count, MILLION, replace=False))
            with record_duration("labels: stroke"):
                project.edit(
                    "Paint", [Stroke(1, point_indices, 1 + stroke_index % 3, Origin.STROKE)]
                )
        for _ in range(5):
            with record_duration("labels: undo of a stroke"):
                project.undo()
            with record_duration("labels: redo of a stroke"):
                project.redo()
        for point in rng.choice(point_count, 20):
            with record_duration("labels: click"):
                project.click(1, point, 2)
            with record_duration("labels: undo of a click"):
                project.undo()
            with record_duration("labels: snapshot for a worker"):
                project.snapshot(examples_only=True)
        with record_duration("labels: rename a class"):
            project.edit("Rename", scheme=SCHEME.changing(1, name="facade"))
        with record_duration("labels: merge two classes"):
            project.edit("Merge", scheme=SCHEME.merging(1, into=2))
    with record_duration("labels: open"):
        Project(directory / "project").close()


def measure_many_scans(directory: Path, seconds: float = 20) -> None:
    """Poll as the window does, with one click a second, while workers process 10,000 scans."""
    copy_statement = """
        WITH RECURSIVE copy(n) AS (SELECT 2 UNION SELECT n + 1 FROM copy WHERE n < 10000)
        INSERT INTO scans (path, fingerprint, points)
        SELECT path, fingerprint, points FROM scans, copy
    """
    project_directory = create_project(directory, copy_statement)
    with record_duration("scans: open"):
        project = Project(project_directory)
    with project, closing(Assistant(project, auto_train=False)) as assistant:
        assistant.set_visible_scans((1,))
        for poll_index in range(int(seconds / 0.03)):
            if poll_index % 33 == 0:
                with record_duration("scans: click"):
                    project.click(1, poll_index, 1 + poll_index % 2)
            with record_duration("scans: poll"):
                assistant.poll()
            time.sleep(0.03)
        assert project.scans[1].prediction_name, "the preview committed no prediction"
        for _ in range(5):
            with record_duration("scans: start training"):
                assistant.train()
            with record_duration("scans: cancel training"):
                assistant.cancel_training()


def measure_many_gestures(directory: Path) -> None:
    """Time the recording of 500 clicks, and of 5,000."""
    for count in (500, 5000):
        (project_parent := directory / str(count)).mkdir()
        with (
            Project(create_project(project_parent, "SELECT 1")) as project,
            record_duration(f"gestures: {count} clicks"),
        ):
            for point in np.random.default_rng(0).choice(project.scans[1].point_count, count):
                project.click(1, point, 1)


def main() -> None:
    """Run the benchmarks, and print each operation's percentiles."""
    for benchmark in (measure_many_labels, measure_many_gestures, measure_many_scans):
        with tempfile.TemporaryDirectory() as directory:
            benchmark(Path(directory))
    print(f"{'milliseconds':32}{'median':>8}{'99%':>8}{'max':>8}{'max CPU':>10}")
    for name, values in durations_ms.items():
        wall, cpu = np.transpose(values)
        percentiles = "".join(f"{value:8.1f}" for value in np.percentile(wall, [50, 99, 100]))
        print(f"{name:32}{percentiles}{cpu.max():10.1f}")


if __name__ == "__main__":
    main()

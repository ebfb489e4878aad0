"""Write the fixtures in `release_0_1_0`. It runs against release 0.1.0 (commit abae73c) only.

    PYTHONPATH=RELEASE:RELEASE/app python -P make_fixtures.py OUTPUT_DIRECTORY

The names that it imports are that release's. Never regenerate the fixtures with later code.
"""

import csv
import json
import os
import shutil
import sqlite3
import sys
from contextlib import chdir, closing, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path

from PySide6.QtWidgets import QApplication

from mpg.demo import Street, write_demo
from mpg.method import recipes, training
from mpg.method.events import TrainingStep
from mpg.method.unet import Architecture
from mpg.project import Project
from mpg.workflows import mpg_run
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.train import train_project
from mpg_annotator import cli
from mpg_annotator.model.camera import Camera
from mpg_annotator.model.workspace import Workspace

STREET = Street(points=3000)
OPTIONS = TrainingOptions(steps=300, seed=3, device="cpu")
INTERRUPTED_STEP = 245  # of 250: a run that continues a model halves stage 1


def run_command(command_line, output_path=os.devnull):
    """Run an `mpg` command, with its standard output redirected to `output_path`."""
    with Path(output_path).open("w") as output, redirect_stdout(output):
        assert cli.run(command_line.split()) == 0, command_line


def complete_audit(question_count):
    """Draw an audit of the project and answer it with the true classes."""
    run_command(f"audit project --out audit.csv --count {question_count}")
    true_codes, path = STREET.truth(), Path("audit.csv")
    rows = list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))
    answers = [f"{row['question']},{row['point']},{true_codes[int(row['point'])]}" for row in rows]
    path.write_text("\n".join(["question,point,class", *answers]))
    run_command("audit project --answers audit.csv --end")
    path.unlink()


def store_view_state():
    """Close a workspace in which every stored view setting differs from its default."""
    workspace = Workspace(Project("project"), auto_train=False)
    workspace.scene.framed = (1,)
    workspace.stage.with_neighbours = False
    workspace.scene.camera = Camera((609_004.0, 2_705_001.0, 9.0), 0.5, 0.25, 14.0, True, 640, 480)
    workspace.scene.display = replace(
        workspace.scene.display,
        colouring="Height",
        opacity=0.25,
        point_size=1.5,
        eye_dome=False,
        ceiling=12.0,
        ppf_threshold=0.625,
        plf_entropy_limit=0.375,
    )
    workspace.close()


def write_checkpoint():
    """Interrupt a second run in stage 2, on a copy of the project, and keep its checkpoint."""

    def interrupt_training(event):
        if isinstance(event, TrainingStep) and event.step > INTERRUPTED_STEP:
            raise KeyboardInterrupt

    training.REPORT_SECONDS, mpg_run.CHECKPOINT_SECONDS, mpg_run.OVERHEAD = 0, 0, float("inf")
    with Project(shutil.copytree("project", "copy")) as project, suppress(KeyboardInterrupt):
        train_project(project, OPTIONS, listener=interrupt_training)
    shutil.copy("copy/runs/checkpoint.safetensors", "project/runs")
    shutil.rmtree("copy")


def remove_local_state():
    """Delete the cache, the lock files and the project's absolute path."""
    shutil.rmtree("project/cache")
    with closing(sqlite3.connect("project/project.sqlite", isolation_level=None)) as database:
        database.execute("DELETE FROM settings WHERE name = 'home'")
        database.execute("VACUUM")
    for path in Path("project").rglob("*lock"):
        path.unlink()


def write_fixtures():
    """Write every fixture to the working directory."""
    # The standard recipe with a narrower network, whose weights take 0.1 MB and not 6 MB.
    recipes.STANDARD = replace(recipes.STANDARD, architecture=Architecture(8, 1, (8, 8), (1, 1)))
    write_demo(".", STREET)
    Street(points=3000, tile=1).write("tile.laz", truth=True)
    run_command(
        "segment street.laz --clicks clicks.csv --classes classes.csv --effort preview "
        "--project project --out preview"
    )
    complete_audit(300)
    with Project("project") as project:
        train_project(project, OPTIONS)
    complete_audit(100)
    store_view_state()
    write_checkpoint()

    run_command("export project --out exported")
    run_command("report project --out report.html --exported exported")
    run_command("apply project tile.laz --out applied --evidence --device cpu")
    run_command(
        "apply project tile.laz --out applied_with_options --device cpu "
        "--min-confidence 0.5 --up-axis z --unit 1 --per-class"
    )
    run_command("info street.laz --json", "info.json")
    run_command("evaluate tile.laz --clicks 30 --steps 2 --test tile.laz --json", "evaluate.json")
    assert json.loads(Path("report.json").read_text())["settings"]["gate"]["noise"]

    shutil.rmtree("preview")
    shutil.rmtree("project/runs/000001")  # the superseded preview model, which takes 1 MB
    for name in ("clicks.csv", "classes.csv", "report.html"):
        Path(name).unlink()
    remove_local_state()


if __name__ == "__main__":
    application = QApplication(["mpg", "-platform", "offscreen"])
    Path(sys.argv[1]).mkdir()
    with chdir(sys.argv[1]):
        write_fixtures()

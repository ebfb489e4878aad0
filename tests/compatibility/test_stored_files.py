"""Files that release 0.1.0 wrote are read whole. See make_fixtures.py."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import laspy
import numpy as np
import pytest

from mpg.method import recipes
from mpg.method.unet import Architecture
from mpg.project import Project
from mpg.workflows.events import TrainingStep
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.train import train_project
from mpg_annotator import cli

pytestmark = pytest.mark.usefixtures("release_directory")

MINIMUM_AGREEMENT = 0.98  # CPUs differ in precision, which changes the labels of near ties


def run_command(command_line):
    assert cli.run_command_line(command_line.split()) == 0


def read_json(path):
    return json.loads(Path(path).read_bytes())


def flatten_json(value, path=""):
    """Return every scalar of a JSON value by its path, such as `/scans/0/name`."""
    if not isinstance(value, dict | list):
        return {path: value}
    children = value.items() if isinstance(value, dict) else enumerate(value)
    scalars = {}
    for key, child in children:
        scalars |= flatten_json(child, f"{path}/{key}")
    return scalars


def get_file_versions(directory):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in directory.glob("*.laz")}


def test_model_predicts_released_labels_and_codes():
    run_command("apply project tile.laz --out reapplied --evidence --device cpu")

    actual, expected = laspy.read("reapplied/tile.laz"), laspy.read("applied/tile.laz")
    assert set(actual.classification) == set(expected.classification)
    for field in ("classification", "ppf_class", "plf_class"):
        assert np.mean(actual[field] == expected[field]) >= MINIMUM_AGREEMENT, field
    assert np.abs(actual["confidence"] - expected["confidence"]).mean() < 0.01
    assert Path("reapplied/legend.csv").read_bytes() == Path("applied/legend.csv").read_bytes()


@pytest.mark.parametrize(
    ("directory", "options"),
    [
        ("applied", "--evidence"),
        ("applied_with_options", "--min-confidence 0.5 --up-axis z --unit 1 --per-class"),
    ],
)
def test_apply_skips_tiles_with_released_manifests(directory, options):
    versions = get_file_versions(Path(directory))
    run_command(f"apply project tile.laz --out {directory} --device cpu {options}")
    assert versions and get_file_versions(Path(directory)) == versions


def test_project_exports_released_labels_and_calibrated_confidence():
    run_command("export project --out reexported")

    actual, expected = laspy.read("reexported/street.laz"), laspy.read("exported/street.laz")
    np.testing.assert_array_equal(actual.classification, expected.classification)
    np.testing.assert_allclose(actual["confidence"], expected["confidence"], atol=1e-6)


def test_report_has_released_keys_and_values():
    """The report shows the project's run, gate, calibration, audits and orientation."""
    run_command("report project --out current.html --exported exported")

    actual = flatten_json(read_json("current.json"))
    expected = flatten_json(read_json("report.json"))
    assert expected.keys() <= actual.keys()
    prose_keys = {"made", "version", "open_points", "words", "obstacle"}
    stable_paths = [path for path in expected if prose_keys.isdisjoint(path.split("/"))]
    assert {path: actual[path] for path in stable_paths} == pytest.approx(
        {path: expected[path] for path in stable_paths}
    )


def test_workspace_restores_released_view_state():
    script = Path(__file__).with_name("print_view_state.py")
    output = subprocess.check_output([sys.executable, script, "project"])
    assert json.loads(output) == {
        "scan_ids": [1],
        "neighbours": False,
        "camera_pose": [609_004, 2_705_001, 9, 0.5, 0.25, 14, True],
        "points": ["Height", 0.25, 1.5, False],
        "clip_height": 12,
        "thresholds": [0.625, 0.375],
    }


def test_training_resumes_from_released_checkpoint(monkeypatch):
    """The checkpoint is at step 245 of 250. A run that restarts reports stage 1 first."""
    narrow_recipe = replace(recipes.STANDARD, architecture=Architecture(8, 1, (8, 8), (1, 1)))
    monkeypatch.setattr(recipes, "STANDARD", narrow_recipe)
    events = []
    with Project("project") as project:
        options = TrainingOptions(steps=300, seed=3, device="cpu")
        train_project(project, options, listener=events.append)

    steps = [event.step for event in events if isinstance(event, TrainingStep)]
    assert steps[0] > 245 and steps[-1] == 250


def test_info_json_has_released_keys_and_values(capsys):
    run_command("info street.laz --json")
    actual = flatten_json(json.loads(capsys.readouterr().out))
    assert flatten_json(read_json("info.json")).items() <= actual.items()


def test_evaluate_json_has_released_keys(capsys):
    run_command("evaluate tile.laz --clicks 30 --steps 2 --test tile.laz --json")
    actual = flatten_json(json.loads(capsys.readouterr().out))
    assert flatten_json(read_json("evaluate.json")).keys() <= actual.keys()

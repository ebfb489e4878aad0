"""Projects that are locked by another process, damaged or malicious."""

import json
import sqlite3
import subprocess
import sys
import tracemalloc
import zlib
from contextlib import closing, suppress

import numpy as np
import pytest

from mpg.errors import MpgError, ProjectError, ScanError
from mpg.project import Project
from mpg.project.database import FORMAT_VERSION
from mpg.workflows.settings import (
    find_last_model,
    get_last_gate,
    get_trained_revision,
    get_voxel_size,
)


def modify_database(project, statement, *values):
    project.close()
    with closing(sqlite3.connect(project.paths.root / "project.sqlite")) as sql, sql:
        sql.execute(statement, values)


def test_second_process_can_read_but_not_write(project):
    script = """
import sys
from mpg.project import Project
print(len(Project(sys.argv[1], read_only=True).get_labels(1)))
Project(sys.argv[1])
"""
    command = [sys.executable, "-c", script, project.paths.root]
    second_process = subprocess.run(command, capture_output=True, text=True)
    assert (
        second_process.stdout == "2\n"
        and "is open in another window or command" in second_process.stderr
    )
    project.click(1, 30, 1)


def test_second_writer_in_same_process_is_rejected(project):
    with pytest.raises(ProjectError, match="is open in another window"):
        Project(project.paths.root)
    with Project(project.paths.root, read_only=True) as reader:
        with pytest.raises(ProjectError, match="reading only"):
            reader.click(1, 30, 1)
        assert len(reader.get_labels(1)) == 2


def test_newer_format_is_rejected_and_left_unchanged(project, store_prediction):
    store_prediction(1)  # which this release would delete as unreferenced
    modify_database(project, f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    files = [path for path in project.paths.root.rglob("*") if path.is_file()]
    expected = [path.read_bytes() for path in files]
    with pytest.raises(ProjectError, match=r"newer MPG Annotator. Upgrade"):
        Project(project.paths.root)
    assert [path.read_bytes() for path in files] == expected


def encode_stroke(*row):
    return json.dumps({"strokes": [row], "scheme": None})


def encode_scheme(merges=(), last_id=1, **fields):
    wall = {"id": 1, "name": "wall", "colour": "#000000", "code": 1} | fields
    classes = {"classes": [wall], "merges": merges, "last_id": last_id, "facade_codes": False}
    return json.dumps({"strokes": [], "scheme": classes})


@pytest.mark.parametrize(
    ("table", "column", "value"),
    [
        *(("scans", "points", value) for value in (10**12, -1, "many", 15)),
        *(("scans", "orientation", value) for value in ('{"up_axis": "../.."}', "[]", "{")),
        *(("gestures", "points", value) for value in (b"", "text", zlib.compress(bytes(8)))),
        ("gestures", "change", encode_stroke(9, 1, 1, 1)),
        ("gestures", "change", encode_stroke(1, 70_000, 1, 1)),
        ("gestures", "change", encode_stroke(1, 1, 99, 1)),
        ("gestures", "change", encode_stroke(1, 1, 1, -1)),
        pytest.param("gestures", "change", "[" * 100_000, id="nested"),
        ("settings", "value", "{"),
    ],
)
def test_invalid_table_value_is_rejected(project, table, column, value):
    modify_database(project, f"UPDATE {table} SET {column} = ? WHERE rowid IN (1, 3)", value)
    for _ in range(2):  # the lock is released each time
        with pytest.raises(ProjectError, match=r"is damaged.*Restore a copy"):
            Project(project.paths.root)


@pytest.mark.parametrize(
    "fields",
    [
        {"id": 70_000},
        {"id": 1.5},
        {"name": 5},
        {"key": []},
        {"code": 1.0},
        {"merges": [[-1, 1]]},
        {"last_id": 10**9},
    ],
)
def test_invalid_class_field_is_rejected(project, fields):
    modify_database(project, "UPDATE gestures SET change = ? WHERE id = 1", encode_scheme())
    Project(project.paths.root).close()
    modify_database(project, "UPDATE gestures SET change = ? WHERE id = 1", encode_scheme(**fields))
    with pytest.raises(ProjectError, match="is damaged"):
        Project(project.paths.root)


def test_point_decompression_is_bounded_by_scan_size(project):
    oversized_points = zlib.compress(bytes(10**8), 1)
    modify_database(project, "UPDATE gestures SET points = ? WHERE id = 2", oversized_points)
    tracemalloc.start()
    with pytest.raises(ProjectError, match="is damaged"):
        Project(project.paths.root)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10**7


def test_database_with_trigger_is_rejected(project):
    modify_database(
        project, "CREATE TRIGGER t AFTER INSERT ON gestures BEGIN DELETE FROM gestures; END"
    )
    with pytest.raises(ProjectError, match="SQL of its own"):
        Project(project.paths.root)


def test_random_corruption_raises_only_mpg_error(project):
    project.close()
    database, rng = project.paths.root / "project.sqlite", np.random.default_rng(0)
    original = np.fromfile(database, np.uint8)
    for _ in range(150):
        damaged = original.copy()
        damaged[rng.choice(np.flatnonzero(original), 2)] = rng.integers(256, size=2)
        damaged[: None if rng.random() < 0.9 else rng.integers(len(original))].tofile(database)
        with suppress(MpgError), Project(project.paths.root) as opened:
            opened.snapshot()
            opened.undo()


def test_wrong_point_count_is_detected(project, reopen_project):
    modify_database(project, "UPDATE scans SET points = 2000")
    reopened = reopen_project()
    with pytest.raises(ScanError, match="has 1,000 points, but its labels are for 2,000"):
        reopened.paths.open_scan(reopened.scans[1])


def test_result_name_cannot_escape_project(project, reopen_project, scan_paths, store_prediction):
    store_prediction(1)
    modify_database(
        project, "UPDATE scans SET prediction = '../../scans', evidence = ?", str(scan_paths[0])
    )
    reopened = reopen_project()
    reopened.commit_results([(1, "prediction", store_prediction(1))])
    reopened.close()
    assert scan_paths[0].exists() and reopened.scans[2].prediction_name is None


@pytest.mark.parametrize("name", ["runs", "seals", "predictions"])
def test_symlinked_project_directory_is_rejected(project, reopen_project, scan_paths, name):
    (project.paths.root / name).symlink_to(scan_paths[0].parent)
    with pytest.raises(ProjectError, match=f"{name} is a link"):
        reopen_project()


@pytest.mark.parametrize("value", ["..", {"name": "../../model"}, [], -1, float("nan"), None])
def test_malformed_settings_are_treated_as_absent(project, tmp_path, value):
    project.paths.runs_directory.mkdir()
    for directory in (tmp_path / "model", project.paths.root):
        directory.mkdir(exist_ok=True)
        (directory / "model.json").touch()
    for name in ("last_run", "starting_model", "voxel_size", "voxel_basis"):
        project.set_setting(name, value)
    assert (
        find_last_model(project) is get_trained_revision(project) is get_voxel_size(project) is None
    )


@pytest.mark.parametrize(
    "invalid_fields",
    [{"verdict": "maybe"}, {"confident": "9"}, {"reliability": [0.5]}, {"noise": [[1, 9, None]]}],
)
def test_malformed_gate_decision_is_treated_as_absent(project, invalid_fields):
    gate = {"verdict": "strict", "held_out": 20, "confident": 9, "reliability": None, "noise": []}
    project.set_setting("last_gate", {"run": "000001", "gate": gate, "audit_ids": []})
    assert get_last_gate(project.snapshot()).gate.confident_count == 9
    project.set_setting(
        "last_gate", project.settings["last_gate"] | {"gate": gate | invalid_fields}
    )
    assert get_last_gate(project.snapshot()) is None

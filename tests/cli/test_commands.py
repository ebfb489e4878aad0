"""The `mpg` commands: help, error messages, signals and end-to-end runs."""

import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import laspy
import numpy as np
import pytest
from pyproj import CRS

from mpg.demo import Street, write_demo
from mpg.project import Project
from mpg.scans import read_field
from mpg_annotator.cli import run_command_line, system_libraries
from mpg_annotator.cli.commands import COMMAND_NAMES

MPG = [sys.executable, "-m", "mpg_annotator"]
STREET = Street(6000)
unix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs Unix signals and terminals")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="other systems have a desktop")


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return write_demo(tmp_path_factory.mktemp("demo"), STREET)


@pytest.fixture
def run_mpg(capsys):
    def run_command(*arguments):
        status = run_command_line([str(argument) for argument in arguments])
        output, error_output = capsys.readouterr()
        return SimpleNamespace(status=status, output=output, error=error_output)

    return run_command


@pytest.fixture
def run_segment(run_mpg, demo, tmp_path):
    def run_command(*extra_arguments, scans=(demo.scan,), clicks=demo.clicks):
        options = ["--clicks", clicks, "--classes", demo.classes, "--out", tmp_path / "out"]
        return run_mpg("segment", *scans, *options, "--effort", "preview", *extra_arguments)

    return run_command


def read_codes(path):
    return read_field(path, "classification")


def assert_failed_with(result, expected_message):
    assert result.status != 0
    assert expected_message in result.error
    assert 1 <= len(result.error.splitlines()) <= 2


def test_help_imports_no_heavy_modules():
    command = [sys.executable, "-X", "importtime", *MPG[1:], "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"numpy", "torch", "PySide6", "numba", "rich.console"}
    assert all(name in result.stdout for name in COMMAND_NAMES)


@pytest.mark.parametrize("command", COMMAND_NAMES)
def test_every_command_prints_help(run_mpg, command):
    assert run_mpg(command, "--help").output.startswith(f"Usage: mpg {command}")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["segmnet", "a.laz"], "Did you mean 'mpg segment'?"),
        (["help"], "Did you mean 'mpg --help'?"),
        ([".", "--clicks", "a.csv"], "--clicks needs a command first"),
        (["export", "a", "--out", "copy.laz"], "Give a directory"),
        (["audit", "a", "--out", "questions.xlsx"], "does not end in .csv"),
        (["missing.laz"], "missing.laz does not exist"),
        (["segment", "a.laz", "--out", "b"], "--clicks"),
        (["demo", "--effort", "huge"], "'huge' is not one of"),
        (["segment", "a", "--clicks", "b", "--out", "c", "--voxel", "nan"], "not a size above 0"),
        (["export", "nowhere", "--out", "b"], "nowhere is not a project"),
        (["evaluate", "a.laz", "--clicks", "9", "--plot", "a.laz"], "does not end in .png"),
        (["evaluate", "a.laz", "--clicks", "9", "--unlabelled", "x"], "code, or none"),
        (["train", "nowhere"], "nowhere is not a project"),
    ],
)
def test_invalid_arguments_print_short_error(run_mpg, arguments, expected_message):
    assert_failed_with(run_mpg(*arguments), expected_message)


@linux_only
@pytest.mark.parametrize("arguments", [[], ["demo"]])
def test_window_without_display_suggests_segment(run_mpg, monkeypatch, arguments):
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    assert_failed_with(run_mpg(*arguments), "use 'mpg segment'")


@linux_only
def test_missing_library_error_names_package(run_mpg, monkeypatch):
    monkeypatch.setenv("DISPLAY", ":0")
    monkeypatch.setitem(system_libraries.LIBRARIES, "libabsent.so.1", "libabsent1")
    assert_failed_with(run_mpg(), "libabsent1")


@linux_only
def test_doctor_passes_without_display(run_mpg, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    result = run_mpg("doctor")
    assert result.status == 0
    assert "no display" in result.output
    assert "Training:" in result.output


def test_info_skips_damaged_scan_and_reports_crs_conflict(run_mpg, demo, tmp_path):
    (tmp_path / "cut.laz").write_bytes(demo.scan.read_bytes()[:9000])
    other = laspy.read(demo.scan)
    other.header.add_crs(CRS(25832))
    other.write(tmp_path / "[bold]munich.las")
    result = run_mpg(
        "info", tmp_path / "cut.laz", demo.scan, tmp_path / "[bold]munich.las", "--json"
    )
    assert [scan["points"] for scan in json.loads(result.output)] == [6000, 6000]
    assert_failed_with(result, "cut.laz is damaged")
    assert "[bold]munich.las is in ETRS89 / UTM zone 32N" in result.error
    assert run_mpg("info", demo.scan, demo.scan).output.endswith("2 scans, 12,000 points\n")


def test_segment_train_export_and_apply_write_consistent_classes(run_mpg, run_segment, tmp_path):
    output_directory, project = tmp_path / "out", tmp_path / "project"
    result = run_segment("--project", project, "--suggest", 5)
    assert (result.status, result.error) == (0, "")
    assert np.mean(read_codes(output_directory / "street.laz") == STREET.get_true_codes()) > 0.7
    assert len((output_directory / "suggestions.csv").read_text().splitlines()) == 6
    assert_failed_with(run_segment(), "add --overwrite")

    assert "Training" in run_mpg("train", project, "--steps", 4).output
    with Project(project) as open_project:  # An export works while a window has the project open.
        options = ["--format", "PLY", "--evidence"]
        assert run_mpg("export", project, "--out", tmp_path / "ply", *options).status == 0
        displayed = [
            open_project.scheme[class_id].code for class_id in open_project.labelling(1).class_id
        ]
    np.testing.assert_array_equal(read_codes(tmp_path / "ply" / "street.ply"), displayed)
    assert read_field(tmp_path / "ply" / "street.ply", "ppf_confidence").max() > 0

    unseen = Street(6000, tile=1)
    scan = unseen.write(tmp_path / "next.las")
    assert (
        run_mpg("apply", output_directory / "model", scan, "--out", tmp_path / "next").status == 0
    )
    assert np.mean(read_codes(tmp_path / "next" / "next.las") == unseen.get_true_codes()) > 0.5


def test_evaluate_scores_test_scans_without_clicking_them(run_mpg, tmp_path):
    truth, *test = (
        Street(6000 + 1000 * tile, tile=tile).write(tmp_path / f"{tile}.las", truth=True)
        for tile in range(3)
    )
    arguments = ["evaluate", truth, "--test", *test, "--clicks", "1%", "--effort", "preview"]
    scores = json.loads(run_mpg(*arguments, "--json", "--plot", tmp_path / "curve.png").output)
    assert scores["clicks"] == 60
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
    table = " ".join(run_mpg(*arguments).output.split())
    assert f"mIoU {scores['miou']:.1f} {scores['test']['miou']:.1f}" in table
    assert_failed_with(run_mpg(*arguments, "--plot", tmp_path / "curve.png"), "add --overwrite")


def test_segment_reports_damaged_scan_and_exports_others(run_segment, demo, tmp_path):
    (tmp_path / "bad.las").write_text("not a scan")
    assert_failed_with(run_segment(scans=[tmp_path / "bad.las", demo.scan]), "bad.las is not a LAS")
    assert read_codes(tmp_path / "out" / "street.laz").all()


def test_segment_reports_las_version_upgrade(run_segment, demo, tmp_path):
    las_1_2 = laspy.convert(laspy.read(demo.scan), point_format_id=3, file_version="1.2")
    las_1_2.write(tmp_path / "street.laz")
    assert "Its copy is LAS 1.4" in run_segment(scans=[tmp_path / "street.laz"]).output


@pytest.mark.parametrize(
    ("rows", "expected_message"),
    [(slice(0, 3), "at least two classes"), (slice(0, 1), "holds no clicks")],
)
def test_segment_rejects_too_few_clicks(run_segment, demo, tmp_path, rows, expected_message):
    lines = demo.clicks.read_bytes().splitlines(keepends=True)
    (tmp_path / "few.csv").write_bytes(b"".join(lines[rows]))
    assert_failed_with(run_segment(clicks=tmp_path / "few.csv"), expected_message)
    assert not (tmp_path / "out").exists()


def test_demo_with_output_directory_segments_street(run_mpg, tmp_path):
    arguments = ["demo", "--out", tmp_path, "--points", 6000, "--effort", "preview"]
    assert run_mpg(*arguments).status == 0
    assert set(read_codes(tmp_path / "street.laz")) == set(STREET.get_true_codes())
    assert_failed_with(run_mpg(*arguments), "add --overwrite")


@unix_only
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_segment_leaves_no_files(demo, tmp_path, signal_number):
    command = [*MPG, "segment", demo.scan, "--clicks", demo.clicks, "--out", tmp_path / "out"]
    with subprocess.Popen(
        [*command, "--steps", "100000"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        # A shell's background job inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert any(line.startswith("Training") for line in process.stdout)
        process.send_signal(signal_number)
        _, error_output = process.communicate(timeout=60)
    assert (process.returncode, error_output) == (130, "Stopped. No file was left half written.\n")
    assert not [path for path in tmp_path.iterdir() if path.name.startswith(("mpg", "out"))]


@unix_only
def test_progress_bar_does_not_parse_markup_in_names(monkeypatch):
    from mpg.progress import Progress
    from mpg_annotator.cli.progress_reporter import ProgressReporter

    monkeypatch.setenv("TERM", "xterm")
    master_descriptor, slave_descriptor = os.openpty()
    with os.fdopen(slave_descriptor, "w") as stream:
        monkeypatch.setattr(sys, "stdout", stream)
        with ProgressReporter() as reporter:
            reporter(Progress("Reading [/red]a.laz", 1, 4))
        print("the end", flush=True)
        displayed = b""
        while b"the end" not in displayed:
            displayed += os.read(master_descriptor, 10_000)
    os.close(master_descriptor)
    assert b"Reading [/red]a.laz" in displayed
    assert b"25%" in displayed


def test_csv_audit_calibrates_thresholded_export_and_report(run_mpg, run_segment, tmp_path):
    project, csv_path, output_directory = (
        tmp_path / "project",
        tmp_path / "audit.csv",
        tmp_path / "thresholded",
    )
    run_segment("--project", project)
    assert "No accuracy is claimed" in run_mpg("audit", project).output
    assert_failed_with(run_mpg("audit", project, "--end"), "no open audit")
    assert_failed_with(
        run_mpg("audit", project, "--out", csv_path, "--count", 0), "from 1 to 10,000"
    )
    assert run_mpg("audit", project, "--out", csv_path, "--count", 60).status == 0
    assert_failed_with(run_mpg("audit", project, "--out", csv_path), "--overwrite")
    assert_failed_with(run_mpg("train", project), "60 questions left")

    header_line, *lines = csv_path.read_text().splitlines()
    truth = STREET.get_true_codes()
    lines = [f"{line}{truth[int(line.split(',')[2])]}" for line in lines]
    csv_path.write_text("\n".join([header_line, *lines[:50]]))
    assert "10 questions left" in run_mpg("audit", project, "--answers", csv_path).output
    csv_path.write_text("\n".join([header_line, *lines]))
    assert "by 60 random answers" in run_mpg("audit", project, "--answers", csv_path).output

    assert_failed_with(
        run_mpg("export", project, "--out", output_directory, "--min-confidence", 95), "as 0.95"
    )
    assert (
        "estimate"
        not in run_mpg("export", project, "--out", output_directory, "--min-confidence", 0.9).output
    )
    (exported_path,) = output_directory.glob("*.la?")
    assert np.array_equal(
        read_codes(exported_path) == 0, read_field(exported_path, "confidence") < 0.9
    )
    assert (
        run_mpg(
            "report", project, "--out", tmp_path / "qa.html", "--exported", output_directory
        ).status
        == 0
    )
    report_data = json.loads((tmp_path / "qa.json").read_text())
    assert (
        report_data["confidence"]["answers"] == 60
        and report_data["scans"][0]["copy"]["other_class"] == 0
    )


def test_labels_replace_clicks_in_segment_and_evaluate(run_mpg, demo, tmp_path):
    finished = Street(6000, seed=1).write(tmp_path / "finished.las", truth=True)
    scored = STREET.write(tmp_path / "scored.las", truth=True)
    options = ["--labels", finished, "--effort", "preview"]
    assert "0 clicks (even) and 1 finished scan," in run_mpg("evaluate", scored, *options).output

    result = run_mpg("segment", demo.scan, "--out", tmp_path / "out")
    assert result.status == 2 and "--clicks, --labels or both" in result.error
    options += ["--out", tmp_path / "out", "--overwrite"]
    result = run_mpg("segment", demo.scan, *options, "--label-field", "absent")
    assert result.status == 1 and "has no field 'absent'" in result.error
    assert run_mpg("segment", demo.scan, *options).status == 0
    codes = read_field(tmp_path / "out" / demo.scan.name, "classification")
    assert np.mean(codes == STREET.get_true_codes()) > 0.4

    x, y, z = laspy.read(demo.scan).xyz[0]
    (tmp_path / "clicks.csv").write_text(f"x,y,z,class\n{x},{y},{z},200\n")  # it names no scan
    assert run_mpg("segment", demo.scan, *options, "--clicks", tmp_path / "clicks.csv").status == 0
    assert read_field(tmp_path / "out" / demo.scan.name, "classification")[0] == 200

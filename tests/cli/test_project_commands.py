"""Commands that read or change a project, and the column roles of text scans."""

import errno
import hashlib
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import laspy
import numpy as np
import pytest

from mpg.demo import Street, write_demo
from mpg.project import Project
from mpg.scans import read_field
from mpg_annotator.cli import run_command_line

STREET = Street(6000)
SEGMENT_OPTIONS = ("--clicks", "clicks.csv", "--out", "out", "--effort", "preview", "--overwrite")


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return write_demo(tmp_path_factory.mktemp("demo"), STREET)


@pytest.fixture
def run_mpg(capsys, demo, tmp_path, monkeypatch):
    """Run a command in a directory that holds street.laz, clicks.csv and classes.csv."""
    monkeypatch.chdir(tmp_path)
    for path in (demo.scan, demo.clicks, demo.classes):
        shutil.copy(path, tmp_path)

    def run_command(*arguments):
        status = run_command_line(list(arguments))
        output, error = capsys.readouterr()
        return SimpleNamespace(status=status, output=output, error=error)

    return run_command


@pytest.fixture
def run_segment(run_mpg):
    def run_command(*arguments):
        return run_mpg("segment", *arguments, *SEGMENT_OPTIONS, "--project", "survey")

    return run_command


@pytest.fixture
def survey(run_segment):
    """The directory of a project that was trained on street.laz."""
    assert run_segment("street.laz").status == 0
    return Path("survey")


def hash_project_files(directory):
    return {
        path: hashlib.sha256(path.read_bytes()).hexdigest()
        for path in directory.rglob("*")
        if path.is_file() and "cache" not in path.parts and path.name != "project.lock"
    }


def list_scans(directory):
    with Project(directory, read_only=True) as project:
        return [(entry.name, entry.point_count) for entry in project.scans.values()]


def read_codes(path):
    return read_field(Path(path), "classification")


def drop_last_point(path):
    data = laspy.read(path)
    data.points = data.points[:-1].copy()
    data.write(path)


def raise_disk_full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_failure_at_any_step_leaves_project_unchanged(survey, run_segment, run_mpg, monkeypatch):
    expected_hashes = hash_project_files(survey)
    Path("copy").mkdir()
    shutil.copy("street.laz", "copy")
    shutil.copy("street.laz", "other.laz")
    changes = ("street.laz", "other.laz", "--classes", "classes.csv")
    results = [
        run_segment("copy/street.laz"),
        run_segment(*changes, "--up-axis", "y", "--device", "none", "--suggest", "9999"),
        run_segment(*changes, "--voxel", "0.000001"),
    ]
    monkeypatch.setattr("mpg.workflows.segment.run_export", raise_disk_full)
    results.append(run_segment(*changes, "--voxel", "0.5"))
    monkeypatch.setattr("mpg.workflows.train.update_predictions", raise_disk_full)
    results.append(run_mpg("train", "survey", "--effort", "preview"))
    assert [result.status for result in results] == [1] * 5
    assert all("disk is full" in result.error for result in results[-2:])
    assert hash_project_files(survey) == expected_hashes


def test_failed_first_command_leaves_no_project(run_mpg):
    Path("clicks.csv").write_text("x,y,z,class\n0,0,9999,wall\n")
    result = run_mpg("segment", "street.laz", *SEGMENT_OPTIONS, "--project", "new/survey")
    assert "no point of street.laz" in result.error and not Path("new").exists()
    Path("notes/runs").mkdir(parents=True)
    assert run_mpg("segment", "street.laz", *SEGMENT_OPTIONS, "--project", "notes").status == 1
    assert list(Path("notes").iterdir()) == [Path("notes/runs")]


def write_damaged_text_scan(path):
    xyz = laspy.read("street.laz").xyz
    lines = [f"{x:.3f} {y:.3f} {z:.3f}" for x, y, z in xyz]
    lines[5000] = lines[5000].replace(" ", "\x10", 1)
    Path(path).write_text("\n".join(lines))


def test_segment_removes_unreadable_scan_from_project(survey, run_segment):
    write_damaged_text_scan("damaged.xyz")
    assert "damaged.xyz" in run_segment("street.laz", "damaged.xyz").error
    assert list_scans(survey) == [("street.laz", 6000)]


@pytest.mark.parametrize("damage", ["header", "points"])
def test_clicks_on_an_unreadable_scan_report_that_scan(run_segment, damage):
    write_damaged_text_scan("damaged.xyz")
    if damage == "header":
        Path("damaged.xyz").write_text("")
    clicks = Path("clicks.csv")
    clicks.write_bytes(clicks.read_bytes().replace(b"street.laz", b"damaged.xyz"))
    result = run_segment("street.laz", "damaged.xyz")
    assert result.status == 1 and "Nothing is clicked" not in result.error
    assert "damaged.xyz" in result.error.splitlines()[-1]


@pytest.mark.parametrize("label", ["wal", "200"])
def test_segment_rejects_unlisted_class(run_segment, label):
    x, y, z = STREET.clicks()[0].xyz
    Path("clicks.csv").write_text(f"x,y,z,class\n{x},{y},{z},WALL\n{x},{y},{z},{label}\n")
    result = run_segment("street.laz", "--classes", "classes.csv")
    assert f"line 3: the class '{label}' is not listed in classes.csv" in result.error
    assert result.status == 1 and not Path("out").exists()


def test_segment_rejects_changed_scan_without_replace_scans(survey, run_segment):
    expected_hashes = hash_project_files(survey)
    drop_last_point("street.laz")
    assert "--replace-scans" in run_segment("street.laz").error
    assert hash_project_files(survey) == expected_hashes
    assert run_segment("street.laz", "--replace-scans").status == 0
    assert list_scans(survey) == [("street.laz", 5999)]
    point_counts = {path.name: len(read_codes(path)) for path in Path("out").glob("*.laz")}
    assert point_counts == {"street.laz": 5999}


def test_remove_is_atomic_and_keeps_labels(run_mpg):
    Path("day2").mkdir()
    with Project.create("survey") as project:
        project.edit("Classes", scheme=project.scheme.adding("wall"))
        project.click(project.add_scan("street.laz").id, 10, 1)
        project.add_scan(shutil.copy("street.laz", "day2/gone.laz"))
        original = Path("street.laz").read_bytes()
        drop_last_point("street.laz")
        project.add_scan("street.laz")
    Path("day2/gone.laz").unlink()
    assert "typo.laz is not a scan" in run_mpg("remove", "survey", "gone.laz", "typo.laz").error
    assert len(list_scans("survey")) == 3
    assert run_mpg("remove", "survey", "gone.laz", "street.laz").status == 0
    assert list_scans("survey") == [("street.laz", 5999)]
    Path("street.laz").write_bytes(original)
    with Project("survey") as project:
        assert project.get_labels(project.add_scan("street.laz").id).point_indices.tolist() == [10]


def test_apply_uses_the_current_classes_of_a_project(survey, run_mpg):
    apply_arguments = ("apply", "survey", "street.laz", "--out", "applied")
    assert run_mpg(*apply_arguments).status == 0
    earlier_codes = read_codes("applied/street.laz")
    recoded, merged, deleted = np.argsort(-np.bincount(earlier_codes))[:3].tolist()
    with Project(survey) as project:
        ids = {label_class.code: label_class.id for label_class in project.scheme}
        scheme = project.scheme.merging(ids[merged], into=ids[recoded]).removing(ids[deleted])
        project.edit("Edit classes", scheme=scheme.changing(ids[recoded], code=200, name="shell"))
    assert "--overwrite" in run_mpg(*apply_arguments).error
    assert run_mpg(*apply_arguments, "--overwrite").status == 0
    new_code = np.arange(256)
    new_code[[recoded, merged, deleted]] = 200, 200, 0
    assert np.array_equal(read_codes("applied/street.laz"), new_code[earlier_codes])
    assert "200,shell" in Path("applied/legend.csv").read_text("utf-8-sig")


def test_every_command_that_reads_scans_takes_column_roles(run_mpg, run_segment):
    xyz = laspy.read("street.laz").xyz
    extra = np.random.default_rng(0).uniform(200, 230, (len(xyz), 2))
    np.savetxt("street.txt", np.c_[extra, xyz, STREET.get_true_codes()], fmt=["%.3f"] * 5 + ["%d"])
    Path("clicks.csv").write_bytes(Path("clicks.csv").read_bytes().replace(b".laz", b".txt"))
    columns = ("--columns", "skip,skip,x,y,z,class")

    assert "--columns" in run_segment("street.txt").error
    assert "--columns" in run_mpg("info", "street.txt", "--columns", "x,y,height").error
    assert run_mpg("info", "street.txt", *columns).status == 0
    assert run_segment("street.txt", *columns).status == 0
    assert run_segment("street.txt").status == 0, "the project stores the roles"
    assert run_mpg("apply", "survey", "street.txt", *columns, "--out", "applied").status == 0
    for path in ("out/street.laz", "applied/street.laz"):
        assert np.allclose(laspy.read(path).xyz, xyz, rtol=0, atol=1e-3)
    evaluate_options = ("--clicks", "100", "--effort", "preview", "--json")
    result = run_mpg("evaluate", "street.txt", *columns, *evaluate_options)
    assert json.loads(result.output)["miou"] > 0.3

"""Exporting a project: labels, codes, file names and overwrite protection."""

import os
import shutil
from dataclasses import replace

import laspy
import numpy as np
import pytest

from mpg.demo import Street
from mpg.errors import ExportError
from mpg.project import Evidence, Origin, Prediction, Project, Scheme, Stroke
from mpg.project.presets import load_presets
from mpg.project.results import Provenance
from mpg.scans import read_field
from mpg.tables import read_classes
from mpg.workflows.export import (
    ExportOptions,
    check_destination,
    export_project,
    get_export_codes,
    plan_export,
    run_export,
)

POINT_COUNT = 1000
WALL, WINDOW, DOOR = 1, 2, 3
# Points 0 to 9 are unusable; the others alternate between two voxels, a wall and a window.
VOXEL_OF_POINT = np.where(np.arange(POINT_COUNT) < 10, -1, np.arange(POINT_COUNT) % 2).astype(
    np.int32
)


@pytest.fixture
def scan(tmp_path):
    return Street(POINT_COUNT).write(tmp_path / "scans" / "street.laz")


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def project(tmp_path, scan):
    with Project.create(tmp_path / "project") as project:
        project.add_scan(scan)
        scheme = Scheme().adding("wall", code=5).adding("window", code=2).adding("../door", code=9)
        project.edit("Classes", scheme=scheme)
        np.save(tmp_path / "index.npy", VOXEL_OF_POINT)
        ids, fractions = np.array([WALL, WINDOW], "u2"), np.array([0.5, 0.75], "f2")
        evidence = Evidence(
            ids, fractions, fractions, ids[::-1], fractions, ids, ids > 1, fractions
        )
        for kind, values in (("prediction", Prediction(ids, fractions)), ("evidence", evidence)):
            name = project.paths.result_store.add_result(
                values, Provenance("0" * 16, 1, None), tmp_path / "index.npy"
            )
            project.commit_results([(1, kind, name)])
        project.click(1, 20, DOOR)
        project.edit("Paint", [Stroke(1, np.arange(30, 40), DOOR, Origin.STROKE)])
        yield project


def get_expected_codes(wall=5, window=2, door=9, none=0):
    codes = np.array([wall, window, none])[VOXEL_OF_POINT]
    codes[[20, *range(30, 40)]] = door
    return codes


def test_labels_override_prediction(project, output_directory):
    assert export_project(project, output_directory) == [output_directory / "street.laz"]
    las = laspy.read(output_directory / "street.laz")
    np.testing.assert_array_equal(las.classification, get_expected_codes())
    np.testing.assert_array_equal(las.confidence, project.labelling(1).confidence)
    assert [row.code for row in read_classes(output_directory / "legend.csv")] == [5, 2, 9]


def test_plan_ignores_later_edits(project, output_directory):
    plan = plan_export(project.snapshot(), output_directory)
    assert not output_directory.exists()
    project.click(1, 21, DOOR)
    np.testing.assert_array_equal(
        laspy.read(run_export(plan)[0]).classification, get_expected_codes()
    )


def test_class_with_code_zero_moves_unclassified_to_one(project, output_directory):
    project.edit("Recode", scheme=project.scheme.changing(WALL, code=0))
    (file,) = export_project(project, output_directory)
    np.testing.assert_array_equal(
        laspy.read(file).classification, get_expected_codes(wall=0, none=1)
    )


def test_optional_fields_follow_merges(project, output_directory):
    project.edit("Merge", scheme=project.scheme.merging(WINDOW, into=DOOR))
    las = laspy.read(
        export_project(project, output_directory, ExportOptions(evidence=True, label_origin=True))[
            0
        ]
    )
    np.testing.assert_array_equal(las.classification, get_expected_codes(window=9))
    assert las.label_origin[[19, 20, 30]].tolist() == [0, 1, 2]
    assert las.ppf_class[9:12].tolist() == [0, 9, 5]
    assert las.plf_agreement[9:12].tolist() == [0, 0, 1]
    assert las.plf_entropy[9:12].tolist() == [0, 0.5, 0.75]


@pytest.mark.parametrize(
    ("options", "codes"),
    [({}, (69, 66, 73)), ({"native_codes": True}, (5, 2, 9)), ({"format": "ply"}, (5, 2, 9))],
)
def test_facade_codes_start_at_64_in_las(project, output_directory, options, codes):
    project.edit("Preset", scheme=replace(project.scheme, needs_las_offset=True))
    (file,) = export_project(project, output_directory, ExportOptions(**options))
    np.testing.assert_array_equal(read_field(file, "classification"), get_expected_codes(*codes))


def test_shifted_codes_never_merge_classes(project, output_directory):
    project.edit("Preset", scheme=replace(project.scheme, needs_las_offset=True))
    project.edit("Recode", scheme=project.scheme.changing(DOOR, code=69))
    assert [row.code for row in plan_export(project.snapshot(), output_directory).legend] == [
        70,
        66,
        69,
    ]


def test_plan_lists_las_version_upgrades(project, scan, output_directory):
    old_scan = scan.with_name("old.las")
    laspy.convert(laspy.read(scan), point_format_id=3, file_version="1.2").write(old_scan)
    project.add_scan(old_scan)
    assert plan_export(project.snapshot(), output_directory).upgrades == []
    project.edit("Preset", scheme=replace(project.scheme, needs_las_offset=True))
    plan = plan_export(project.snapshot(), output_directory)
    assert [message.split()[0] for message in plan.upgrades] == ["old.las"]
    assert plan.notes[-1] == "old.las has no prediction yet: only its own labels have a class."


def test_per_class_export_deletes_files_of_empty_classes(project, scan, output_directory):
    options = ExportOptions(per_class=True, overwrite=True)
    files = export_project(project, output_directory, options)
    assert {file.name: len(laspy.read(file)) for file in files} == {
        "street_class5_wall.laz": 489,
        "street_class2_window.laz": 490,
        "street_class9_door.laz": 11,
        "street_class0_none.laz": 10,
    }
    with pytest.raises(ExportError, match="already exist"):
        check_destination([scan], output_directory, ExportOptions(per_class=True))
    project.erase_labels(1, np.arange(POINT_COUNT))
    assert (
        set(export_project(project, output_directory, options))
        == set(output_directory.glob("*.laz"))
        != set(files)
    )


def test_per_class_export_deletes_outdated_files_except_sources(project, output_directory):
    export_project(project, output_directory, ExportOptions(per_class=True))
    door, window = (
        output_directory / "street_class9_door.laz",
        output_directory / "street_class2_window.laz",
    )
    project.add_scan(window)
    project.edit(
        "Edit",
        scheme=project.scheme.changing(DOOR, code=8).changing(WINDOW, name="pane"),
    )
    plan = plan_export(
        project.snapshot(), output_directory, ExportOptions(per_class=True, overwrite=True), [1]
    )
    assert door in plan.overwrites
    written = run_export(plan)
    assert set(output_directory.glob("*.laz")) == {*written, window}


def test_existing_output_requires_overwrite(project, scan, output_directory):
    plan = plan_export(project.snapshot(), output_directory)
    output_directory.mkdir()
    (output_directory / "street.laz").write_text("delivered")
    assert plan.overwrites == [output_directory / "street.laz"]
    for operation in (
        lambda: run_export(plan),
        lambda: check_destination([scan], output_directory),
    ):
        with pytest.raises(ExportError, match=r"street.laz already exists"):
            operation()
    assert (output_directory / "street.laz").read_text() == "delivered"
    export_project(project, output_directory, ExportOptions(overwrite=True))
    assert len(laspy.read(output_directory / "street.laz")) == POINT_COUNT


@pytest.mark.parametrize(
    "link_kind", ["same directory", "directory link", "file link", "hard link"]
)
def test_export_never_replaces_source(project, scan, output_directory, link_kind):
    before = scan.read_bytes()
    if link_kind == "same directory":
        output_directory = scan.parent / ".." / "scans"
    elif link_kind == "directory link":
        output_directory.symlink_to(scan.parent)
    else:
        output_directory.mkdir()
        (os.symlink if link_kind == "file link" else os.link)(scan, output_directory / scan.name)
    with pytest.raises(ExportError, match=r"would replace the scan street.laz itself"):
        export_project(project, output_directory, ExportOptions(overwrite=True))
    assert scan.read_bytes() == before


def test_scans_with_equal_names_get_unique_outputs(project, scan, output_directory, tmp_path):
    project.add_scan(Street(50, seed=1).write(tmp_path / "day 2" / "STREET.laz"))
    np.savetxt(scan.with_suffix(".xyz"), np.eye(3))
    project.add_scan(scan.with_suffix(".xyz"))
    assert {
        file.name: len(laspy.read(file)) for file in export_project(project, output_directory)
    } == {
        "scans_street.laz": POINT_COUNT,
        "day-2_STREET.laz": 50,
        "scans_street_xyz.laz": 3,
    }


def test_export_reports_changed_scan_and_writes_others(project, scan, output_directory):
    project.add_scan(shutil.copy(scan, scan.with_name("next.laz")))
    Street(POINT_COUNT, seed=1).write(scan)
    with pytest.raises(ExportError, match=r"street.laz has changed"):
        export_project(project, output_directory)
    assert sorted(path.name for path in output_directory.iterdir()) == ["legend.csv", "next.laz"]


def test_cancelled_export_leaves_no_files(project, output_directory):
    def cancel(event):
        if getattr(event, "done", 0):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export_project(project, output_directory, listener=cancel)
    assert not list(output_directory.iterdir())


def test_export_rejects_file_as_output_directory(project, scan):
    with pytest.raises(ExportError, match="is not a directory"):
        export_project(project, scan / "results")


def test_undoing_a_preset_restores_the_codes_in_las(project):
    facade, other = (
        next(preset for preset in load_presets() if preset.needs_las_offset == needs_offset)
        for needs_offset in (True, False)
    )
    project.edit("Preset", scheme=facade.apply_to(project.scheme))
    before = get_export_codes(project.scheme, ".las", native=False)
    project.edit("Preset", scheme=other.apply_to(project.scheme))
    assert get_export_codes(project.scheme, ".las", native=False).items() - before.items()
    project.undo()
    assert get_export_codes(project.scheme, ".las", native=False) == before
    assert min(before[label_class.id] for label_class in project.scheme) >= 64

"""The class codes and file names of exports, as other software reads them."""

import json

import laspy
import numpy as np
import pytest
from plyfile import PlyData, PlyElement

from mpg.demo import Street
from mpg.project import NO_CLASS, Origin, Project, Scheme, Stroke
from mpg.project.presets import add_class_rows, load_presets
from mpg.scans import ReadOptions, read_field
from mpg.workflows.apply import apply_model
from mpg.workflows.export import ExportOptions, export_project, get_export_codes, plan_export
from mpg.workflows.export.output_paths import get_output_names
from mpg.workflows.report import write_report
from mpg.workflows.report.export_check import check_exported_file
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.segment import segment

SOURCE_CODES = np.array([1, 7, 2, 18, 7, 1], np.uint8)
XYZ = np.arange(18.0).reshape(6, 3)
PRESETS = {preset.name: preset for preset in load_presets()}
WALL_SCHEME = Scheme().adding("wall", code=64)


def write_las(path, version="1.4"):
    data = laspy.create(point_format=6 if version == "1.4" else 0, file_version=version)
    data.xyz, data.classification = XYZ, SOURCE_CODES
    data.write(path)
    return path


def write_ply(path, field_name):
    vertices = np.rec.fromarrays([*XYZ.T, SOURCE_CODES], names=["x", "y", "z", field_name])
    PlyData([PlyElement.describe(vertices, "vertex")]).write(path)
    return path


@pytest.fixture
def project(tmp_path):
    with Project.create(tmp_path / "project") as project:
        yield project


def label_all_points(
    project, scan_path, scheme=WALL_SCHEME, origin=Origin.STROKE, orientation=None
):
    """Add the scan, and give every point the first class of `scheme`."""
    entry = project.add_scan(scan_path, orientation)
    project.edit("Classes", scheme=scheme)
    project.edit("Label", [Stroke(entry.id, np.arange(len(XYZ)), scheme.classes[0].id, origin)])
    return entry


def read_codes(path):
    return read_field(path, "classification").tolist()


@pytest.mark.parametrize("version", ["1.2", "1.4"])
@pytest.mark.parametrize("file_format", ["las", "laz", "ply"])
def test_export_preserves_noise(project, tmp_path, version, file_format):
    entry = label_all_points(project, write_las(tmp_path / "scan.las", version))
    options = ExportOptions(file_format, label_origin=True)
    (path,) = export_project(project, tmp_path / "output", options)
    assert read_codes(path) == [64, 7, 64, 18, 7, 64]
    assert read_field(path, "label_origin").tolist() == [2, 4, 2, 4, 4, 2]
    check = check_exported_file(project.snapshot(), entry, path)
    assert (check.mismatch_count, check.unclassified_count) == (0, 0)


def test_report_counts_noise_towards_no_class(project, tmp_path):
    label_all_points(project, write_las(tmp_path / "scan.las"))
    write_report(project.snapshot(), [], tmp_path / "report.html")
    data = json.loads((tmp_path / "report.json").read_text())
    assert (data["classes"][0]["points"], data["scans"][0]["noise_points"]) == (3, 3)
    assert any(caveat.startswith("3 points are noise") for caveat in data["open_points"])


def test_per_class_export_writes_noise_files(project, tmp_path):
    label_all_points(project, write_las(tmp_path / "scan.las"))
    paths = export_project(project, tmp_path / "output", ExportOptions(per_class=True))
    assert {path.name: read_codes(path) for path in paths} == {
        "scan_class64_wall.las": [64, 64, 64],
        "scan_class7_low-noise.las": [7, 7],
        "scan_class18_high-noise.las": [18],
    }


@pytest.mark.parametrize(
    ("scheme", "origin", "expected"),
    [
        (WALL_SCHEME.adding("column", code=7), Origin.STROKE, [64, 64, 64, 18, 64, 64]),
        (PRESETS["S3DIS"].apply_to(Scheme()), Origin.STROKE, [64, 7, 64, 18, 7, 64]),
        (WALL_SCHEME, Origin.IMPORTED, [64] * 6),
    ],
)
def test_noise_is_overridden_only_by_class_code_or_import(
    project, tmp_path, scheme, origin, expected
):
    label_all_points(project, write_las(tmp_path / "scan.las"), scheme, origin)
    (path,) = export_project(project, tmp_path / "output")
    assert read_codes(path) == expected


@pytest.mark.parametrize(
    ("field_name", "expected"),
    [("scalar_Classification", [64, 7, 64, 18, 7, 64]), ("label", [64] * 6)],
)
def test_only_classification_field_of_ply_holds_noise(project, tmp_path, field_name, expected):
    label_all_points(project, write_ply(tmp_path / "scan.ply", field_name))
    (path,) = export_project(project, tmp_path / "output", ExportOptions("las"))
    assert read_codes(path) == expected


@pytest.mark.parametrize(
    ("titles", "columns", "expected"),
    [
        ("X Y Z Classification", None, [64, 7, 64, 18, 7, 64]),
        ("", ("x", "y", "z", "class"), [64] * 6),
    ],
)
def test_only_titled_classification_column_holds_noise(
    project, tmp_path, titles, columns, expected
):
    np.savetxt(
        tmp_path / "scan.txt", np.c_[XYZ + 0.5, SOURCE_CODES], "%g", header=titles, comments=""
    )
    label_all_points(project, tmp_path / "scan.txt", orientation=ReadOptions(columns=columns))
    (path,) = export_project(project, tmp_path / "output")
    assert read_codes(path) == expected


def test_segment_and_apply_preserve_noise(demo, tmp_path):
    data = laspy.read(Street(3000).write(tmp_path / "tile.laz"))
    source_codes = np.resize(SOURCE_CODES, len(data))
    data.classification = source_codes
    data.write(tmp_path / "tile.laz")
    options = TrainingOptions(effort="preview")
    scan_paths = [demo.scan, tmp_path / "tile.laz"]
    segment(scan_paths, demo.clicks, tmp_path / "segmented", options=options)
    apply_model(tmp_path / "segmented" / "model", scan_paths[1], tmp_path / "applied")
    is_noise = np.isin(source_codes, (7, 18))
    for name in ("segmented", "applied"):
        codes = np.array(read_codes(tmp_path / name / "tile.laz"))
        np.testing.assert_array_equal(codes[is_noise], source_codes[is_noise])
        assert not np.isin(codes[~is_noise], (7, 18)).any()


def test_unclassified_code_is_never_a_noise_code():
    scheme = Scheme()
    for code in set(range(32)) - {7, 18}:
        scheme = scheme.adding(f"class {code}", code=code)
    assert get_export_codes(scheme, ".las", native=False)[NO_CLASS] == 255


def get_las_codes(scheme):
    codes = get_export_codes(scheme, ".las", native=False)
    return {label_class.name: codes[label_class.id] for label_class in scheme}


@pytest.mark.parametrize("name", sorted(PRESETS.keys() - {"ASPRS"}))
def test_preset_exports_user_defined_las_codes(name):
    scheme = PRESETS[name].apply_to(Scheme())
    expected = {row.name: row.code + 64 for row in PRESETS[name].classes}
    assert get_las_codes(scheme) == expected
    asprs_codes = {row.name: row.code for row in PRESETS["ASPRS"].classes}
    assert get_las_codes(PRESETS["ASPRS"].apply_to(scheme)) == expected | asprs_codes


def test_version_1_s3dis_scheme_exports_user_defined_las_codes():
    classes = [
        {"id": row.code + 1, "name": row.name, "colour": "#000000", "code": row.code, "key": ""}
        for row in PRESETS["S3DIS"].classes[:-2]
    ]
    classes[0]["name"] = "soffit"
    stored = {"classes": classes, "merges": [], "last_id": 13, "facade_codes": False}
    assert list(get_las_codes(Scheme.from_json(stored)).values()) == list(range(64, 75))


def test_codes_chosen_by_user_are_exported_unchanged():
    scheme = add_class_rows(Scheme(), PRESETS["S3DIS"].classes)
    assert list(get_las_codes(Scheme.from_json(scheme.to_json())).values()) == list(range(13))


def test_copy_name_drops_copc_suffix_without_an_index(project, tmp_path):
    names = ["a.copc.laz", "b.COPC.LAZ", "c.copc.laz", "c.laz"]
    output_names = get_output_names([tmp_path / name for name in names], None)
    assert output_names == ["a.laz", "b.LAZ", "c.laz", "c_2.laz"]
    label_all_points(project, write_las(tmp_path / "a.copc.laz"))
    plan = plan_export(project.snapshot(), tmp_path / "output")
    assert plan.files == [tmp_path / "output" / "a.laz"]
    assert not any("shares its name" in note for note in plan.notes)

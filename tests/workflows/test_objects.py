"""Objects: their sizes, ids, splits and merges, and their export."""

import csv

import laspy
import numpy as np
import pytest
from plyfile import PlyData
from scipy.spatial import cKDTree

from mpg.demo import Street
from mpg.demo.classes import DemoClass
from mpg.demo.houses import House
from mpg.errors import ExportError, LabelError
from mpg.project import Origin, Project, Stroke
from mpg.workflows.export import ExportOptions, export_project
from mpg.workflows.objects import (
    find_objects,
    merge_objects,
    set_class_split,
    set_object_classes,
    split_object,
)
from mpg.workflows.objects.classes import is_opening, is_window

SPACING, BEARING = 0.05, 0.5
ORIGIN = np.array([691_000.0, 5_336_000.0, 510.0])
WALL, WINDOW = 1, 2
# Left, right, bottom and top. The first has a mullion, and the second a gap in its glass.
WINDOWS = [(1.0, 2.5, 1.0, 3.0), (4.0, 6.0, 0.8, 2.0), (6.6, 7.6, 0.8, 2.0)]


def to_world(along, depth, z):
    cosine, sine = np.cos(BEARING), np.sin(BEARING)
    xy = (along * cosine - depth * sine, along * sine + depth * cosine)
    return np.column_stack([*xy, z]) + ORIGIN


def add_labelled_scans(project, paths, names):
    """Add the scans at `paths`, with their classification as labels. `names` is by code."""
    scheme = project.scheme
    for code, name in names.items():
        scheme = scheme.adding(name, code=code)
    strokes = []
    for path in paths:
        scan_id, codes = project.add_scan(path).id, np.array(laspy.read(path).classification)
        for label_class in scheme:
            points = np.flatnonzero(codes == label_class.code)
            strokes.append(Stroke(scan_id, points, label_class.id, Origin.IMPORTED))
    project.edit("Import", strokes, scheme)


@pytest.fixture
def facade(tmp_path):
    """Yield a project of a wall with `WINDOWS` and strays, in two tiles that cut the second."""
    along, z = np.mgrid[0:9:SPACING, 0:4:SPACING].reshape(2, -1) + SPACING / 2
    is_window = np.zeros(len(z), bool)
    for left, right, bottom, top in WINDOWS:
        is_window |= (left < along) & (along < right) & (bottom < z) & (z < top)
    xyz = to_world(along, 0.15 * is_window, z)
    codes = np.where(is_window & (abs(along - 1.75) > 0.05), WINDOW, WALL)
    codes[np.random.default_rng(0).choice(np.flatnonzero(z > 3.4), 15)] = WINDOW
    is_scanned = ~(is_window & (abs(along - 4.6) < 0.3))
    paths = [tmp_path / "west.las", tmp_path / "east.las"]
    for path, is_in_tile in zip(paths, (along < 5.5, along >= 5.5)):
        header = laspy.LasHeader(point_format=6)
        header.offsets, header.scales = ORIGIN, [0.001] * 3
        scan = laspy.LasData(header)
        scan.x, scan.y, scan.z = xyz[is_in_tile & is_scanned].T
        scan.classification = codes[is_in_tile & is_scanned]
        scan.write(path)
    with Project.create(tmp_path / "project") as project:
        add_labelled_scans(project, paths, {WALL: "class 1", WINDOW: "=class 2"})
        yield project


def get_widths(project):
    return {item.id: round(item.width, 1) for item in find_objects(project.snapshot()).objects}


@pytest.mark.parametrize("file_format", ["las", "ply"])
def test_export_has_whole_measured_objects_of_unnamed_classes(facade, tmp_path, file_format):
    output_directory = tmp_path / "out"
    files = export_project(facade, output_directory, ExportOptions(file_format, instances=True))
    with (output_directory / "objects.csv").open(encoding="utf-8-sig") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: float(row["x"]))
    west_ids, east_ids = (
        np.array(laspy.read(path)["instance_id"])
        if file_format == "las"
        else PlyData.read(path)["vertex"]["scalar_instance_id"]
        for path in files
    )
    ids = [int(row["id"]) for row in rows]
    assert (set(west_ids), set(east_ids)) == ({0, *ids[:2]}, {0, *ids[1:]})
    for row, (left, right, bottom, top) in zip(rows, WINDOWS, strict=True):
        centre = to_world((left + right) / 2, 0.15, (bottom + top) / 2)[0]
        measured = [float(row[key]) for key in ("x", "y", "z", "width", "height", "sill_height")]
        np.testing.assert_allclose(
            measured, [*centre, right - left, top - bottom, bottom], rtol=0, atol=2 * SPACING
        )
        assert float(row["area"]) == pytest.approx(measured[3] * measured[4], abs=0.01)
        assert (row["class"], row["code"], row["wall"]) == ("'=class 2", "2", "1")
        assert int(row["points"]) == np.sum(np.r_[west_ids, east_ids] == int(row["id"]))


def test_accessories_are_not_openings():
    assert all(map(is_window, ["Windows", "shop window", "window_2", "Schaufenster", "glass"]))
    assert all(is_opening(name) and not is_window(name) for name in ["door", "shop front", "Tür"])
    names = ["window sill", "window_frame", "window shutter", "WindowSill", "shop sign", "doorstep"]
    assert not any(map(is_opening, [*names, "workshop", "outdoor", "Fensterbank"]))


def test_choice_for_one_class_leaves_the_others_automatic(facade):
    expected = get_widths(facade)
    set_class_split(facade, WALL, False)
    assert get_widths(facade) == expected
    object_set = find_objects(facade.snapshot(), [2], include_adjacent=True)
    assert sorted(round(item.width) for item in object_set.select_objects([2])) == [1, 2]
    set_class_split(facade, WINDOW, False)
    assert not get_widths(facade)


def test_export_keeps_an_existing_table(facade, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "objects.csv").write_text("earlier")
    with pytest.raises(ExportError, match=r"objects\.csv already exists"):
        export_project(facade, tmp_path / "out", ExportOptions(instances=True))


def test_split_and_merge_are_undone_and_other_ids_stay(facade):
    first, second, third = sorted(find_objects(facade.snapshot()).objects, key=lambda o: o.id)
    original = get_widths(facade)
    left, right, bottom, top = first.extent
    with pytest.raises(LabelError, match="does not cross"):
        split_object(facade, first, [(right + 1, bottom), (right + 1, top)])
    split_object(facade, first, [((left + right) / 2, bottom), ((left + right) / 2, top)])
    halved = get_widths(facade)
    assert halved.keys() == {*original, 4}
    assert halved[first.id] == pytest.approx(original[first.id] / 2, abs=0.15)
    assert (halved[second.id], halved[third.id]) == (original[second.id], original[third.id])
    merge_objects(facade, [second, third])
    with Project(facade.paths.root, read_only=True) as reopened:
        merged = get_widths(reopened)
    assert len(merged) == 3
    assert (merged[first.id], merged[4]) == (halved[first.id], halved[4])
    facade.undo()
    assert get_widths(facade) == halved
    facade.undo()
    assert get_widths(facade) == original


def test_ids_outlast_the_removal_of_another_object_and_a_choice_of_classes(facade):
    original = get_widths(facade)
    scan = facade.paths.open_scan(facade.scans[1])
    is_first = scan.xyz[:, 0] + scan.frame.origin[0] < to_world(3, 0, 0)[0, 0]
    wall_id = facade.scheme.find(WALL).id
    facade.edit("Wall", [Stroke(1, np.flatnonzero(is_first), wall_id, Origin.IMPORTED)])
    remaining = get_widths(facade)
    assert len(remaining) == 2
    assert remaining.items() <= original.items()
    set_object_classes(facade, [])
    assert not get_widths(facade)
    set_object_classes(facade, None)
    assert get_widths(facade) == remaining


def test_street_windows_are_measured_within_two_point_spacings(tmp_path, monkeypatch):
    openings, add_window = [], House._add_wall_with_window

    def record_opening(house, x, y, z, window_x, window_z):
        openings.append((np.ptp(window_x), np.ptp(window_z)))
        add_window(house, x, y, z, window_x, window_z)

    monkeypatch.setattr(House, "_add_wall_with_window", record_opening)
    path = Street(points=100_000).write(tmp_path / "street.las", truth=True)
    scan = laspy.read(path)
    xyz = scan.xyz[np.array(scan.classification) == DemoClass.WINDOW]
    spacing = np.median(cKDTree(xyz).query(xyz, [6])[0]) / np.sqrt(5 / np.pi)
    with Project.create(tmp_path / "project") as project:
        add_labelled_scans(project, [path], {member.value: member.name for member in DemoClass})
        set_object_classes(project, [project.scheme.find("window").id])
        objects = find_objects(project.snapshot()).objects
    assert len(objects) == len(openings)
    errors = cKDTree(openings).query([(item.width, item.height) for item in objects], p=np.inf)[0]
    assert errors.max() <= 2 * spacing, (errors.round(2), spacing)

"""Elevations, the report's walls, training sets and the merged cloud."""

import csv
import json
import shutil
import subprocess
from unittest.mock import patch

import ezdxf
import laspy
import numpy as np
import pyproj
import pytest
from PIL import Image
from plyfile import PlyData, PlyElement

from mpg.errors import ExportError
from mpg.progress import Notice, Progress
from mpg.project import Origin, Project, Stroke
from mpg.scans import ReadOptions
from mpg.workflows.delivery.elevation_export import export_elevations
from mpg.workflows.delivery.merged_cloud import export_merged_cloud
from mpg.workflows.delivery.training_set import TrainingSetOptions, export_training_set
from mpg.workflows.learning import preparation
from mpg.workflows.objects import set_class_split
from mpg.workflows.report import report_project
from mpg.workflows.walls import load_walls
from mpg_annotator.cli import run_command_line

ORIGIN = np.array([691_000.0, 5_336_000.0, 510.0])
DIRECTION, NORMAL = np.array([0.8, 0.6, 0]), np.array([0.6, -0.8, 0])
WIDTH, HEIGHT = 12, 6
WINDOWS = [(1, 2.5, 1, 3), (5, 7, 3, 5)]  # left, right, bottom and top
CLASS_NAMES = ["wall", "=window/<b>", "ground"]


def write_facade(path, spacing=0.05, *, shift=0.0, epsg=32632, point_format=7, scale=0.001):
    """Write a slanted wall with two recessed windows and a pavement, and return the classes."""
    rng = np.random.default_rng(0)
    along, z = np.mgrid[0:WIDTH:spacing, 0:HEIGHT:spacing].reshape(2, -1)
    along, z = (values + rng.uniform(0, spacing, len(z)) for values in (along, z))
    is_window = np.any(
        [(a < along) & (along < b) & (c < z) & (z < d) for a, b, c, d in WINDOWS], axis=0
    )
    ground_along, ground_depth = np.mgrid[0:WIDTH:0.1, 0.1:3:0.1].reshape(2, -1)
    xyz = np.vstack([
        np.outer(along, DIRECTION) - np.outer(0.15 * is_window, NORMAL) + np.outer(z, (0, 0, 1)),
        np.outer(ground_along, DIRECTION) + np.outer(ground_depth, NORMAL),
    ])  # fmt: skip
    class_ids = np.concatenate([1 + is_window, np.full(len(ground_along), 3)])
    header = laspy.LasHeader(point_format=point_format)
    header.offsets, header.scales = ORIGIN + shift / 3, [scale] * 3
    header.add_crs(pyproj.CRS(epsg))
    scan = laspy.LasData(header)
    scan.x, scan.y, scan.z = (xyz + ORIGIN + shift * DIRECTION).T
    scan.intensity = 1000 * class_ids
    if point_format == 7:
        scan.red, scan.green, scan.blue = (
            257 * np.array([[200, 0, 90], [0, 0, 90], [0, 250, 90]])[:, class_ids - 1]
        )
    scan.write(path)
    return class_ids


def create_labelled_project(directory, *scan_options):
    project = Project.create(directory / "project")
    for name in CLASS_NAMES:
        project.edit("Add", scheme=project.scheme.adding(name))
    for index, options in enumerate(scan_options or [{}]):
        class_ids = write_facade(directory / f"facade{index}.las", **options)
        entry = project.add_scan(directory / f"facade{index}.las")
        strokes = [
            Stroke(entry.id, np.flatnonzero(class_ids == class_id), class_id, Origin.STROKE)
            for class_id in (1, 2, 3)
        ]
        project.edit("Brush", strokes)
    return project


def read_table(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def elevations(tmp_path_factory):
    directory = tmp_path_factory.mktemp("elevations")
    create_labelled_project(directory).close()
    arguments = ["elevations", str(directory / "project"), "--out", str(directory / "out")]
    assert run_command_line(arguments) == 0
    assert run_command_line(arguments) == 1, "the files exist"
    return directory / "out"


def test_orthoimage_is_true_to_scale_and_located(elevations):
    (row,) = read_table(elevations / "walls.csv")
    top_left = [float(row[f"top_left_{axis}"]) for axis in "xyz"]
    assert top_left[:2] == pytest.approx(ORIGIN[:2], abs=0.1)
    assert (float(row["width"]), float(row["height"])) == pytest.approx((WIDTH, HEIGHT), abs=0.15)
    top_right = [float(row[f"top_right_{axis}"]) for axis in "xyz"]
    assert np.subtract(top_right, top_left) == pytest.approx(WIDTH * DIRECTION, abs=0.15)
    size, _, _, _, x, z = np.loadtxt(elevations / "facade0_wall1_colour.pgw")
    assert z + size / 2 == pytest.approx(top_left[2], abs=1e-3)
    pixels = np.asarray(Image.open(elevations / "facade0_wall1_colour.png"))
    rows, columns = np.nonzero((pixels == (0, 0, 250, 255)).all(axis=2))
    assert len(rows) * size**2 == pytest.approx(3 + 4, rel=0.08)
    extent = (x + size * columns.min(), x + size * columns.max(), z - size * rows.max())
    assert extent == pytest.approx((1, 7, ORIGIN[2] + 1), abs=0.12)


def test_drawing_has_rectangles_on_the_layer_of_their_class(elevations):
    document = ezdxf.readfile(elevations / "facade0_wall1.dxf")
    assert not document.audit().has_errors and document.units == ezdxf.units.M
    assert {"wall", "_window__b_", "ground"} <= {layer.dxf.name for layer in document.layers}
    outlines = {"_window__b_": [], "Wall outline": []}
    for polyline in document.modelspace().query("LWPOLYLINE"):
        corners = np.array(polyline.get_points("xy")) - (0, ORIGIN[2])
        assert len(corners) == 4 and polyline.closed
        outlines[polyline.dxf.layer].append(np.array([corners.min(0), corners.max(0)]).T.ravel())
    windows = np.array(sorted(map(tuple, outlines["_window__b_"])))
    assert windows == pytest.approx(np.array(WINDOWS), abs=0.12)
    assert outlines["Wall outline"][0] == pytest.approx((0, WIDTH, 0, HEIGHT), abs=0.15)


@pytest.mark.skipif(not shutil.which("ogrinfo"), reason="GDAL is not installed")
def test_gdal_reads_the_drawing(elevations):
    command = ["ogrinfo", "-al", elevations / "facade0_wall1.dxf"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.count("Layer (String) = _window__b_") == 2


@pytest.mark.parametrize("spacing", [0.03, 0.08])
def test_report_measures_walls_at_any_density(tmp_path, spacing):
    with create_labelled_project(tmp_path, {"spacing": spacing}) as project:
        html_path, json_path = report_project(project, tmp_path / "report.html")
    (wall,) = json.loads(json_path.read_text())["walls"]
    assert wall["area"] == pytest.approx(WIDTH * HEIGHT, rel=0.04)
    assert wall["class_areas"][:2] == pytest.approx([WIDTH * HEIGHT - 7, 7], rel=0.08)
    assert wall["openings"] == 2
    assert wall["window_to_wall_ratio"] == pytest.approx(7 / 72, rel=0.08)
    page = html_path.read_text("utf-8")
    assert page.count("data:image/webp") == 2 and "=window/&lt;b&gt;" in page


def test_report_totals_omit_unlabelled_walls_and_mention_overlaps(tmp_path):
    with create_labelled_project(
        tmp_path, {"spacing": 0.1}, {"spacing": 0.1, "shift": 1}
    ) as project:
        project.undo()  # the labels of the second scan
        set_class_split(project, 2, False)
        data = json.loads(report_project(project, tmp_path / "report.html")[1].read_text())
    assert [wall["openings"] for wall in data["walls"]] == [2, None]
    assert data["wall_totals"]["window_to_wall_ratio"] == pytest.approx(7 / 72, rel=0.15)
    omission, overlap = data["open_points"][-2:]
    assert "omit 1 of the 2 walls" in omission and "2 walls overlap" in overlap


def test_elevations_check_the_directory_first_and_skip_a_missing_scan(street, tmp_path):
    events = []
    with pytest.raises(ExportError, match="not a directory"):
        export_elevations(street.snapshot(), tmp_path / "facade0.las", listener=events.append)
    assert not events
    street.remove_scan(3)
    (tmp_path / "facade0.las").unlink()
    with patch.object(preparation, "PreparedScans", wraps=preparation.PreparedScans) as constructor:
        export_elevations(street.snapshot(), tmp_path / "out", listener=events.append)
    assert constructor.call_count == 1, "its cost grows with the number of scans"
    assert [row["scan"] for row in read_table(tmp_path / "out" / "walls.csv")] == ["facade1.las"]
    (notice,) = (event for event in events if isinstance(event, Notice))
    assert "facade0.las is missing" in str(notice) and isinstance(events[0], Progress)


@pytest.mark.parametrize(("count", "is_headlined"), [(15, False), (200, True)])
def test_report_headlines_only_a_large_audit(previewed, audit_truly, tmp_path, count, is_headlined):
    audit_truly(previewed, count=count)
    page = report_project(previewed, tmp_path / "report.html")[0].read_text("utf-8")
    assert ("</strong>of the points are correct" in page) == is_headlined
    assert ("Audit too small" in page) != is_headlined


@pytest.fixture
def street(tmp_path):
    """Yield a project of three scans, of which the second has no colour and another grid."""
    options = [{}, {"shift": 20.0004, "point_format": 1, "scale": 0.01}, {"shift": 40}]
    with create_labelled_project(tmp_path, *({"spacing": 0.2, **o} for o in options)) as project:
        yield project


def test_pointcept_set_has_finished_scans_with_contiguous_ids(street, tmp_path):
    street.edit("Delete", scheme=street.scheme.removing(1))
    with pytest.raises(ExportError, match="marked as done"):
        export_training_set(street.snapshot(), tmp_path / "set")
    street.mark_done(1), street.mark_done(3)
    export_training_set(street.snapshot(), tmp_path / "set")
    manifest = json.loads((tmp_path / "set" / "mpg_dataset.json").read_text())
    assert manifest["label_to_names"] == {"0": CLASS_NAMES[1], "1": "ground"}
    assert sorted(scan["split"] for scan in manifest["scans"]) == ["train", "val"]
    assert read_table(tmp_path / "set" / "classes.csv")[0]["name"] == "'" + CLASS_NAMES[1]
    for scan in manifest["scans"]:
        directory = tmp_path / "set" / scan["split"] / scan["name"]
        arrays = {path.stem: np.load(path) for path in directory.iterdir()}
        source = laspy.read(tmp_path / scan["source"])
        assert arrays["coord"] + scan["origin"] == pytest.approx(source.xyz, abs=1e-4)
        assert np.array_equal(arrays["segment"], source.intensity.astype(int) // 1000 - 2)
        assert np.array_equal(arrays["color"][:, 0], source.red // 257)
        assert arrays["strength"].shape == (len(source), 1)


def test_open3d_set_has_the_features_that_all_scans_share(street, tmp_path):
    street.close()
    arguments = ["dataset", str(street.paths.root), "--out", str(tmp_path / "set"), "--all-scans"]
    assert run_command_line([*arguments, "--layout", "open3d-ml"]) == 0
    tables = [np.load(path) for path in sorted((tmp_path / "set").glob("*/*.npy"))]
    assert [table.shape[1] for table in tables] == [5, 5, 5]
    assert np.unique(tables[0][:, 3]).tolist() == [1, 2, 3]
    assert run_command_line(arguments) == 1
    assert run_command_line([*arguments, "--overwrite"]) == 0
    assert not list((tmp_path / "set").glob("*/*.npy"))
    (tmp_path / "set" / "train" / "notes.txt").write_text("mine")
    assert run_command_line([*arguments, "--overwrite"]) == 1


@pytest.mark.parametrize("options", [{"manual_only": True}, {"min_confidence": 0.8}])
def test_training_set_ignores_the_excluded_labels(previewed, tmp_path, options):
    export_training_set(
        previewed.snapshot(), tmp_path, TrainingSetOptions(all_scans=True, **options)
    )
    (path,) = tmp_path.glob("train/*/segment.npy")
    labelling = previewed.labelling(1)
    is_kept = labelling.origin != 0 if "manual_only" in options else labelling.confidence >= 0.8
    assert 0 < is_kept.sum() < len(is_kept)
    assert np.array_equal(np.load(path), np.where(is_kept, labelling.class_id.astype(int) - 1, -1))


def test_merged_cloud_has_every_point_with_its_coordinates_and_class(street, tmp_path):
    codes = np.array([0, *(label_class.code for label_class in street.scheme)])
    street.close()
    out = tmp_path / "out"
    assert run_command_line(["export", str(street.paths.root), "--out", str(out), "--merged"]) == 0
    merged = laspy.read(out / "merged.laz")
    sources = [laspy.read(entry.path) for entry in street.scans.values()]
    assert np.abs(merged.xyz - np.vstack([source.xyz for source in sources])).max() < 1e-5
    assert np.array_equal(merged.classification, codes[merged.intensity // 1000])
    assert np.array_equal(merged.red[merged["scan_id"] == 3], sources[2].red)
    assert merged.header.parse_crs().to_epsg() == 32632 and (merged["confidence"] == 1).all()
    assert sorted(path.name for path in out.iterdir()) == ["legend.csv", "merged.laz", "scans.csv"]
    assert read_table(out / "scans.csv")[2] == {"scan_id": "3", "scan": "facade2.las"}


def test_merged_cloud_refuses_scans_in_different_systems(tmp_path):
    options = [{"spacing": 0.5}, {"spacing": 0.5, "epsg": 32633}]
    project = create_labelled_project(tmp_path, *options)
    with project, pytest.raises(ExportError, match="differ in their CRS"):
        export_merged_cloud(project.snapshot(), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("frame", ["y-up millimetres", "feet", "geographic"])
def test_deliveries_are_in_metres_and_omit_a_plane_that_is_no_wall(tmp_path, frame):
    x, z = np.mgrid[0:14:0.1, 0:7:0.1].reshape(2, -1)
    is_window = (abs(x - 4) < 1) & (abs(z - 2.5) < 1)
    van_y, van_z = np.mgrid[-8:-3:0.1, 0:4:0.1].reshape(2, -1)
    class_ids = np.r_[1 + is_window, np.full(len(van_y), 3)]
    x, y, z = np.r_[x, np.full(len(van_y), 4)], np.r_[0.15 * is_window, van_y], np.r_[z, van_z]
    if frame == "y-up millimetres":
        path, orientation = tmp_path / "a.ply", ReadOptions("y", 0.001)
        xyz = 1000 * np.array([x, z, -y])
        PlyData([PlyElement.describe(np.rec.fromarrays(xyz, names="x,y,z"), "vertex")]).write(path)
    else:
        path, orientation, is_feet = tmp_path / "a.las", None, frame == "feet"
        origin = [1e6, 2e5, 0] if is_feet else [9, 48, 500]
        xyz = (
            np.column_stack([x, y, z]) / (0.3048 if is_feet else [74_625, 111_200, 1]) + origin
        ).T
        header = laspy.LasHeader(point_format=6)
        header.add_crs(pyproj.CRS(2263 if is_feet else 4326))
        header.offsets, header.scales = origin, [1e-3] * 3 if is_feet else [1e-8, 1e-8, 1e-3]
        scan = laspy.LasData(header)
        scan.x, scan.y, scan.z = xyz
        scan.write(path)
    with Project.create(tmp_path / "project") as project:
        project.add_scan(path, orientation)
        strokes = [Stroke(1, np.flatnonzero(class_ids == i), i, Origin.STROKE) for i in (1, 2, 3)]
        project.edit("Brush", strokes, project.scheme.adding("wall").adding("window").adding("van"))
        snapshot, out = project.snapshot(), tmp_path / "out"
        assert len(load_walls(snapshot, 1)) == 2
        assert all(path.exists() for path in export_elevations(snapshot, out))
        export_training_set(snapshot, tmp_path / "set", TrainingSetOptions(all_scans=True))
        merged = laspy.read(export_merged_cloud(snapshot, out)[0])
        data = json.loads(report_project(project, out / "report.html")[1].read_text())
    (row,) = read_table(out / "walls.csv")
    assert (float(row["width"]), float(row["height"])) == pytest.approx((14, 7), abs=0.5)
    corner = np.array([float(row[f"top_left_{axis}"]) for axis in "xyz"])
    assert (abs(corner - xyz.mean(axis=1)) < np.ptp(xyz, axis=1)).all()
    assert data["wall_totals"]["window_to_wall_ratio"] == pytest.approx(4 / 98, rel=0.25)
    coordinates = np.load(next(tmp_path.glob("set/*/*/coord.npy")))
    assert np.ptp(coordinates, axis=0) == pytest.approx((13.9, 8.15, 6.9), abs=0.05)
    assert (abs(merged.xyz - xyz.T) < 1e-3 * np.ptp(xyz, axis=1)).all()

"""Reading each format in the variants that other programs write."""

import sys
from contextlib import closing
from importlib import import_module

import numpy as np
import pye57
import pytest
from laspy.vlrs.known import WktCoordinateSystemVlr
from laspy.vlrs.vlrlist import VLRList
from pye57 import libe57
from pyproj import CRS, Geod

from mpg.errors import ScanError
from mpg.scans import ReadOptions, read_field, read_header
from mpg.scans.formats import READER_MODULES

LAS_VARIANTS = [("1.1", 0), ("1.1", 1), ("1.2", 2), ("1.2", 3), ("1.3", 4), ("1.3", 5)]
LAS_VARIANTS += [("1.4", point_format) for point_format in (1, 6, 7, 8, 9, 10)]
RANDOM_BYTES = np.random.default_rng(3).integers(0, 256, (3, 500))


def assert_coordinates(scan, xyz):
    np.testing.assert_allclose(scan.frame.to_file(scan.xyz), xyz, rtol=0, atol=1e-5)


def create_colour_fields(values):
    return dict(zip(("red", "green", "blue"), values))


@pytest.mark.parametrize("suffix", [".las", ".laz"])
@pytest.mark.parametrize(("version", "point_format"), LAS_VARIANTS)
def test_las_keeps_survey_precision(make_las, load, cloud, version, point_format, suffix):
    scan = load(make_las("scan" + suffix, point_format, version))
    assert_coordinates(scan, cloud)
    assert scan.xyz.dtype == np.float32
    assert (scan.rgb is not None) == (point_format in (2, 3, 5, 7, 8, 10))
    assert scan.usable.all()


@pytest.mark.parametrize("name", ["FAÇADE 厦门.LAZ", "straße [1].Las"])
def test_load_scan_accepts_unicode_and_mixed_case_names(make_las, load, cloud, name):
    assert_coordinates(load(make_las(name)), cloud)


@pytest.mark.parametrize("factor", [1, 256, 257])
def test_colour_depth_is_inferred_per_file(make_las, load, factor):
    shadowed = RANDOM_BYTES * (np.arange(500) > 100)
    np.testing.assert_array_equal(
        load(make_las(**create_colour_fields(shadowed * factor))).rgb, shadowed.T
    )


def test_constant_channels_load_as_none(make_las, load):
    ones = np.ones(500, np.uint8)
    fields = create_colour_fields([ones * 255, ones * 0, ones * 0])
    scan = load(make_las(**fields, intensity=ones, return_number=ones, number_of_returns=ones))
    assert scan.rgb is scan.intensity is scan.returns is None


def test_intensity_range_ignores_outliers(make_las, load):
    intensity = np.append(np.arange(499) % 100, 65535)
    scan = load(make_las(intensity=intensity))
    np.testing.assert_array_equal(scan.intensity, intensity)
    assert 95 < scan.intensity_range[1] < 100


def test_feet_become_metres(make_las, load, cloud):
    path = make_las(prepare=lambda header: header.add_crs(CRS(2994)))
    scan = load(path)
    assert read_header(path).unit.name == "foot"
    np.testing.assert_allclose(np.ptp(scan.bounds, axis=0), np.ptp(cloud, axis=0) * 0.3048, 1e-5)
    assert_coordinates(scan, cloud)


def test_degrees_become_metres(make_las, load):
    xyz = np.array([[11.5, 48.1, 500], [11.501, 48.1005, 510]])
    add_crs = lambda header: header.add_crs(CRS(4326))  # noqa: E731
    scan = load(make_las(xyz=xyz, scales=[1e-7, 1e-7, 0.01], prepare=add_crs))
    metres = Geod(ellps="WGS84").inv(*xyz[0, :2], *xyz[1, :2])[2]
    step = scan.xyz[1] - scan.xyz[0]
    assert np.hypot(*step[:2]) == pytest.approx(metres, rel=1e-3)
    assert step[2] == 10
    np.testing.assert_allclose(scan.frame.to_file(scan.xyz), xyz, rtol=0, atol=1e-9)


def test_read_header_finds_crs_in_evlr(make_las):
    def prepare(header):
        header.evlrs = VLRList([WktCoordinateSystemVlr(CRS(25832).to_wkt())])

    assert (
        read_header(make_las(point_format=6, prepare=prepare)).crs_name == "ETRS89 / UTM zone 32N"
    )


def test_read_header_ignores_invalid_crs(make_las):
    path = make_las(prepare=lambda header: header.vlrs.append(WktCoordinateSystemVlr("PROJ[")))
    assert (read_header(path).crs_name, read_header(path).point_count) == (None, 500)


def test_read_options_convert_y_up_millimetres(make_ply, load):
    xyz = np.array([[0, 0, 0], [1000, 0, 0], [0, 2000, 0], [0, 0, 3000.0]])
    scan = load(make_ply(xyz=xyz), orientation=ReadOptions("y", 0.001))
    np.testing.assert_allclose(scan.xyz[1:] - scan.xyz[0], [[1, 0, 0], [0, 0, 2], [0, -3, 0]])
    assert_coordinates(scan, xyz)


def test_withheld_points_are_not_usable(make_las, load):
    withheld = np.arange(500) % 7 == 0
    np.testing.assert_array_equal(load(make_las(withheld=withheld)).usable, ~withheld)


@pytest.mark.parametrize(
    ("outlier", "count"),
    [(np.nan, 300), (np.inf, 1), (1e300, 2), (0.0, 1), (0.0, 400), ((1e9, 5336e3, 520), 3)],
)
def test_invalid_points_affect_neither_origin_nor_bounds(make_ply, load, cloud, outlier, count):
    cloud[:count] = outlier
    scan = load(make_ply(xyz=cloud))
    np.testing.assert_array_equal(scan.usable, np.arange(500) >= count)
    assert np.isfinite(scan.xyz).all()
    assert np.abs(scan.bounds).max() < 20
    np.testing.assert_allclose(scan.frame.to_file(scan.xyz[count:]), cloud[count:], 0, 1e-5)


def test_distant_cluster_is_usable(make_ply, load, cloud):
    cloud[:25, 0] += 3000
    assert load(make_ply(xyz=cloud)).usable.all()


def test_load_scan_keeps_duplicate_points(make_ply, load, cloud):
    duplicates = np.repeat(cloud[:1], 50, axis=0)
    assert_coordinates(load(make_ply(xyz=duplicates)), duplicates)


@pytest.mark.parametrize("encoding", ["ascii", "<", ">"])
@pytest.mark.parametrize(
    "fields",
    [
        create_colour_fields(RANDOM_BYTES.astype(np.uint8)),
        create_colour_fields((RANDOM_BYTES / 255).astype(np.float32)),
        dict(zip(("diffuse_red", "diffuse_green", "diffuse_blue"), RANDOM_BYTES.astype(np.uint8))),
        dict(zip("RGB", (RANDOM_BYTES * 257).astype(np.uint16))),
    ],
)
def test_load_scan_reads_ply_colour_and_intensity(make_ply, load, cloud, faces, encoding, fields):
    intensity = np.arange(500, dtype=np.float32)
    scan = load(make_ply(encoding=encoding, after=[faces], scalar_Intensity=intensity, **fields))
    assert_coordinates(scan, cloud)
    np.testing.assert_array_equal(scan.rgb, RANDOM_BYTES.T)
    np.testing.assert_array_equal(scan.intensity, intensity)


def test_load_scan_reads_ply_header_with_crlf_and_latin_1(make_ply, load, cloud):
    path = make_ply()
    preamble, body = path.read_bytes().split(b"end_header\n")
    preamble = preamble.replace(b"survey\n", "relevé\n\n".encode("latin-1")).replace(b"\n", b"\r\n")
    path.write_bytes(preamble + b"end_header\r\n" + body)
    assert_coordinates(load(path), cloud)


def test_ascii_ply_keeps_precision_beyond_declared_type(make_ply, load, cloud):
    path = make_ply(encoding="ascii")
    path.write_bytes(path.read_bytes().replace(b"double", b"float"))
    assert_coordinates(load(path), cloud)


@pytest.mark.parametrize("name", ["label", "scalar_Classification", "class"])
def test_read_field_returns_integer_classes_for_any_alias(make_ply, name):
    classes = read_field(make_ply(**{name: RANDOM_BYTES[0].astype(np.float32)}), "classification")
    assert classes.dtype.kind == "i"
    np.testing.assert_array_equal(classes, RANDOM_BYTES[0])


def test_missing_field_error_lists_available_fields(make_ply):
    with pytest.raises(ScanError, match=r"no field 'truth'. It has: x, y, z"):
        read_field(make_ply(), "truth")


@pytest.mark.parametrize("module_name", sorted(set(READER_MODULES.values())))
def test_reader_module_names_resolve_to_readers(module_name):
    reader = import_module(f"mpg.scans.{module_name}")
    assert callable(reader.read_header) and callable(reader.read_chunks)


def test_missing_reader_package_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pye57", None)
    monkeypatch.delitem(sys.modules, "mpg.scans.e57", raising=False)
    (tmp_path / "scan.e57").write_bytes(b"ASTM-E57")
    with pytest.raises(ScanError, match=r"scan\.e57 needs the package pye57"):
        read_header(tmp_path / "scan.e57")


def test_load_scan_applies_e57_poses(tmp_path, load):
    path, sin_45 = tmp_path / "église.e57", np.sqrt(0.5)
    points = dict(zip(("cartesianX", "cartesianY", "cartesianZ"), np.eye(3)))
    with pye57.E57(str(path), "w") as file:
        file.write_scan_raw(points, translation=np.array([691e3, 5336e3, 0]))
        file.write_scan_raw(
            points | {"cartesianInvalidState": np.array([0, 0, 2], np.int8)},
            rotation=np.array([sin_45, 0, 0, sin_45]),
            translation=np.array([691e3 + 10, 5336e3, 0]),
        )
    scan = load(path)
    rotated = [[10, 1, 0], [9, 0, 0], [10, 0, 1]]
    assert_coordinates(scan, np.vstack([np.eye(3), rotated]) + np.array([691e3, 5336e3, 0]))
    assert scan.usable.tolist() == [True] * 5 + [False]


def test_load_scan_reads_e57_pose_components_in_any_order(tmp_path, load):
    path, sin_45 = tmp_path / "scan.e57", np.sqrt(0.5)
    with pye57.E57(str(path), "w") as file:
        file.write_scan_raw(dict(zip(("cartesianX", "cartesianY", "cartesianZ"), np.eye(3))))
        image, station = file.image_file, libe57.StructureNode(file.image_file)
        station.set("pose", pose := libe57.StructureNode(image))
        rotation, translation = {"x": 0, "y": 0, "z": sin_45, "w": sin_45}, {"z": 3, "y": 2, "x": 1}
        for name, parts in (("translation", translation), ("rotation", rotation)):
            pose.set(name, node := libe57.StructureNode(image))
            for part, value in parts.items():
                node.set(part, libe57.FloatNode(image, value))
        prototype, buffers = libe57.StructureNode(image), libe57.VectorSourceDestBuffer()
        for name, column in zip(("cartesianX", "cartesianY", "cartesianZ"), axes := np.eye(3)):
            prototype.set(name, libe57.FloatNode(image))
            buffers.append(libe57.SourceDestBuffer(image, name, column, len(axes)))
        points = libe57.CompressedVectorNode(image, prototype, libe57.VectorNode(image, True))
        station.set("points", points)
        file.data3d.append(station)
        with closing(points.writer(buffers)) as writer:
            writer.write(3)
    assert_coordinates(load(path), np.vstack([np.eye(3), [[1, 3, 3], [0, 2, 3], [1, 2, 4]]]))


@pytest.mark.parametrize(
    ("name", "preamble", "row"),
    [
        ("a.pts", "500\n", "{x} {y} {z} {i} {r} {g} {b}\n"),
        ("a.xyz", "", "{x}\t{y}\t{z}\t{r}\t{g}\t{b}\r\n"),
        ("a.xyz", "# made by hand\n\n", "{x}, {y}, {z}, {i}, {r}, {g}, {b}\n\n"),
        ("a.txt", "//X Y Z R G B Intensity\n500\n", "{x} {y} {z} {r} {g} {b} {i}\n"),
        ("a.csv", '\ufeff"Blue","Green","Red","X (m)","Y","Z"\n', "{b},{g},{r},{x},{y},{z},\n"),
        ("a.csv", "", 'P{r},{x},{y},{z},{r},{g},{b},"wall, north"\n'),
        ("a.txt", "Point ID\tZ (m)\tY\tX\tR\tG\tB\n", "{r}\t{z}\t{y}\t{x}\t{r}\t{g}\t{b}\n"),
        ("a.txt", "Y [m] X [m] Z [m] R G B\n", "{y} {x} {z} {r} {g} {b}\n"),
        ("a.txt", '"Point ID" Y X Z R G B\n', "{r} {y} {x} {z} {r} {g} {b}\n"),
        ("a.CSV", "Site 4\nx;y;z;red;green;blue\n", "{x};{y};{z};{r};{g};{b}\n"),
    ],
)
def test_load_scan_reads_text_dialects(tmp_path, load, cloud, name, preamble, row):
    values = zip(*cloud.T, range(-250, 250), *RANDOM_BYTES)
    body = "".join(row.format(**dict(zip("xyzirgb", row_values))) for row_values in values)
    (tmp_path / name).write_bytes(
        (preamble + (body.replace(".", ",") if ";" in row else body)).encode()
    )
    scan = load(tmp_path / name)
    assert_coordinates(scan, cloud)
    np.testing.assert_array_equal(scan.rgb, RANDOM_BYTES.T)
    assert (scan.intensity is not None) == ("{i}" in row)


def test_inference_distinguishes_point_index_from_grid_x(tmp_path, load, cloud):
    np.savetxt(tmp_path / "list.csv", np.column_stack([np.arange(500) * 2, cloud]), delimiter=",")
    assert_coordinates(load(tmp_path / "list.csv"), cloud)
    row = np.column_stack([np.arange(50), np.full(50, 7.5), cloud[:50, 2], RANDOM_BYTES[0, :50]])
    np.savetxt(tmp_path / "grid.xyz", row)
    assert_coordinates(load(tmp_path / "grid.xyz"), row[:, :3])


def test_unnamed_class_column_is_not_read_as_intensity(tmp_path, load, cloud):
    np.savetxt(tmp_path / "a.xyz", np.column_stack([cloud, np.arange(500) % 9]))
    assert load(tmp_path / "a.xyz").intensity is None
    assert read_field(tmp_path / "a.xyz", "column_4").max() == 8

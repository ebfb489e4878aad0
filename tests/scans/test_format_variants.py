"""PLY dialects, encoded colours, E57 limits, PCD and PTX."""

import struct
from contextlib import closing

import laspy
import lzf
import numpy as np
import pye57
import pytest
from pye57 import libe57
from pypcd4 import Encoding, PointCloud

from mpg.errors import ScanError
from mpg.scans import read_field, read_header
from mpg.scans.formats import read_chunks

RGB = np.random.default_rng(3).integers(0, 256, (500, 3))
PACKED = (RGB @ [65536, 256, 1]).astype(np.uint32)
OPAQUE = PACKED | np.uint32(0xFF000000)
CHANNELS = ("red", "green", "blue")


def assert_coordinates(scan, expected_xyz):
    np.testing.assert_allclose(scan.frame.to_file(scan.xyz), expected_xyz, rtol=0, atol=1e-5)


def assert_colours_preserved(path, load, export, expected_rgb):
    np.testing.assert_array_equal(load(path).rgb, expected_rgb)
    np.testing.assert_array_equal(load(export(path, "copy.ply")[0]).rgb, expected_rgb)
    las = laspy.read(export(path, "copy.las")[0])
    exported = np.column_stack([las[name] for name in CHANNELS])
    np.testing.assert_array_equal(np.rint(exported / 257), expected_rgb)


def replace_once(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, 1))


@pytest.mark.parametrize("encoding", ["ascii", ">"])
def test_ply_reader_finds_points_without_vertex_element(
    make_ply, load, export, cloud, faces, encoding
):
    path = make_ply(encoding=encoding, before=[faces])
    replace_once(path, b"element vertex", b"element points")
    assert read_header(path).unread_fields == ("face",)
    assert_coordinates(load(path), cloud)
    assert_coordinates(load(export(path)[0]), cloud)


@pytest.mark.parametrize("encoding", ["ascii", "<", ">"])
@pytest.mark.parametrize(
    ("type_name", "dtype", "start"),
    [
        ("int64", "i8", -(2**60)),
        ("uint64_t", "u8", 2**63 + 1),
        ("half", "f2", 0.5),
        ("unsigned short", "u2", 60_000),
        ("FLOAT", "f4", 0.25),
    ],
)
def test_ply_nonstandard_property_types_round_trip(
    tmp_path, export, cloud, encoding, type_name, dtype, start
):
    values = np.array([start + index for index in range(len(cloud))], dtype)
    formats = {"ascii": "ascii", "<": "binary_little_endian", ">": "binary_big_endian"}
    header = (
        f"ply\nformat {formats[encoding]} 1.0\nelement vertex 500\nobj_info late\n"
        + "".join(f"property double {axis}\n" for axis in "xyz")
        + f"property {type_name} shot id\nend_header\n"
    )
    records = np.rec.fromarrays([*cloud.T, values])
    if encoding == "ascii":
        body = "".join(" ".join(map(str, row)) + "\n" for row in records.tolist()).encode()
    else:
        body = records.astype(records.dtype.newbyteorder(encoding)).tobytes()
    (path := tmp_path / "scan.ply").write_bytes(header.encode() + body)
    for scan_path in (path, export(path)[0], export(path, "copy.las")[0]):
        assert read_field(scan_path, "shot_id").tolist() == values.tolist()


@pytest.mark.parametrize(
    "fields",
    [
        {"rgb": PACKED},
        {"rgb": PACKED.view(np.float32)},
        {"rgb": PACKED.astype(np.float32)},
        {"rgba": OPAQUE.view(np.int32)},
        {"rgba": OPAQUE.view(np.float32)},
        {f"f_dc_{i}": ((RGB[:, i] / 255 - 0.5) / 0.2820948).astype("f4") for i in range(3)},
    ],
)
def test_ply_reader_decodes_encoded_colours(make_ply, load, export, fields):
    assert_colours_preserved(make_ply(encoding=">", **fields), load, export, RGB)


@pytest.mark.parametrize(
    ("dtype", "full_scale", "outlier"),
    [("f4", 1, 1.02), ("f4", 1, 255), ("f8", 255, 1e6), ("u2", 255, 65535), ("i4", 65535, 70000)],
)
def test_out_of_range_colours_are_clipped(make_ply, load, export, dtype, full_scale, outlier):
    colours, expected = (RGB * full_scale / 255).astype(dtype), RGB.copy()
    colours[:5], expected[:5] = outlier, 255
    assert_colours_preserved(make_ply(**dict(zip(CHANNELS, colours.T))), load, export, expected)


def write_e57(path, stations):
    """Write a station for each (columns, limits), with a (low, high) for each group."""
    with pye57.E57(str(path), "w") as file:
        image = file.image_file
        for columns, limits in stations:
            station, prototype = libe57.StructureNode(image), libe57.StructureNode(image)
            xyz = np.random.default_rng(0).random((3, 500)) * 10
            columns = dict(zip(("cartesianX", "cartesianY", "cartesianZ"), xyz)) | columns
            arrays = {name: np.array(values, float) for name, values in columns.items()}
            buffers = libe57.VectorSourceDestBuffer()
            for name, values in arrays.items():
                prototype.set(name, libe57.FloatNode(image))
                buffers.append(libe57.SourceDestBuffer(image, name, values, 500))
            for group, (low, high) in limits.items():
                station.set(f"{group}Limits", node := libe57.StructureNode(image))
                for name in (name for name in columns if name.startswith(group)):
                    node.set(f"{name}Minimum", libe57.FloatNode(image, float(low)))
                    node.set(f"{name}Maximum", libe57.FloatNode(image, float(high)))
            points = libe57.CompressedVectorNode(image, prototype, libe57.VectorNode(image, True))
            station.set("points", points)
            file.data3d.append(station)
            with closing(points.writer(buffers)) as writer:
                writer.write(500)
    return path


@pytest.mark.parametrize("scales", [[4095], [255, 65535], [1, 1023, None]])
def test_e57_colours_are_scaled_by_station_limits(tmp_path, load, export, scales):
    stations = [
        (
            dict(zip(("colorRed", "colorGreen", "colorBlue"), RGB.T / 255 * (scale or 255))),
            {"color": (0, scale)} if scale else {},
        )
        for scale in scales
    ]
    path = write_e57(tmp_path / "scan.e57", stations)
    assert_colours_preserved(path, load, export, np.tile(RGB, (len(scales), 1)))


def test_e57_intensity_is_rescaled_to_widest_limits(tmp_path, load):
    ranges = [(0, 1), (-2048, 2047), (0, 255)]
    columns = [np.linspace(*pair, 502)[1:-1] for pair in ranges]
    stations = [
        ({"intensity": column}, {"intensity": pair}) for column, pair in zip(columns, ranges)
    ]
    path = write_e57(tmp_path / "scan.e57", stations)
    np.testing.assert_allclose(load(path).intensity, np.tile(columns[1], 3), atol=1e-3)
    np.testing.assert_array_equal(read_field(path, "raw_intensity"), np.concatenate(columns))


def test_e57_returns_count_from_one(tmp_path, load, export):
    indices = np.arange(500) % 3
    stations = [({"returnIndex": indices, "returnCount": np.full(500, 3)}, {}), ({}, {})]
    path = write_e57(tmp_path / "scan.e57", stations)
    expected = np.vstack([np.column_stack([indices + 1, np.full(500, 3)]), np.ones((500, 2))])
    np.testing.assert_array_equal(load(path).returns, expected)
    las = laspy.read(export(path, "copy.las")[0])
    np.testing.assert_array_equal(np.c_[las.return_number, las.number_of_returns], expected)


@pytest.mark.parametrize("encoding", [Encoding.ASCII, Encoding.BINARY, Encoding.BINARY_COMPRESSED])
def test_pcd_reader_supports_all_encodings(tmp_path, load, export, cloud, encoding):
    labels, path = np.arange(500) % 4, tmp_path / "scan.pcd"
    types = (np.float64, np.float64, np.float64, np.uint32, np.int32)
    columns = [*cloud.T, OPAQUE, labels]
    PointCloud.from_points(columns, (*"xyz", "rgb", "label"), types).save(path, encoding)
    assert read_header(path).variant == encoding.value
    assert_coordinates(load(path), cloud)
    assert_colours_preserved(path, load, export, RGB)
    np.testing.assert_array_equal(read_field(path, "classification"), labels)
    chunks = [chunk["x"] for _, chunk in read_chunks(read_header(path), 77)]
    np.testing.assert_allclose(np.concatenate(chunks), cloud[:, 0], rtol=0, atol=1e-6)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ScanError, match=r"scan\.pcd (ends after|is damaged)"):
        load(path)


def test_pcd_reader_supports_version_5_with_missing_returns(tmp_path, load):
    (path := tmp_path / "scan.pcd").write_text(
        "# .PCD v.5\nVERSION .5\nFIELDS x y z rgb\nSIZE 4 4 4 4\nTYPE F F F F\nWIDTH 3\nHEIGHT 1\n"
        "DATA ascii\n691000.123 5336000.456 1 4294901761 \nnan nan nan 0\n"
        f"691001.5  5336001.25\t2 {np.uint32(0x00102030).view(np.float32):.9g}\n"
    )
    scan = load(path)
    assert scan.usable.tolist() == [True, False, True]
    assert scan.rgb[::2].tolist() == [[255, 0, 1], [16, 32, 48]]
    expected = [[691000.123, 5336000.456, 1], [691001.5, 5336001.25, 2]]
    np.testing.assert_allclose(scan.frame.to_file(scan.xyz[::2]), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("encoding", ["binary", "binary_compressed"])
def test_pcd_reader_skips_padding_and_splits_array_fields(tmp_path, encoding):
    histogram = np.arange(200, dtype="<u2").reshape(100, 2)
    columns = [*np.ones((3, 100, 1), "<f4"), np.zeros((100, 4), "u1"), histogram]
    data = np.hstack([column.view("u1") for column in columns]).tobytes()
    if encoding == "binary_compressed":
        block = lzf.compress(b"".join(column.tobytes() for column in columns))
        data = struct.pack("<II", len(block), len(data)) + block
    header = "FIELDS x y z _ h\nSIZE 4 4 4 1 2\nTYPE F F F U U\nCOUNT 1 1 1 4 2\nWIDTH 100\n"
    (path := tmp_path / "scan.pcd").write_bytes(f"{header}DATA {encoding}\n".encode() + data)
    assert read_header(path).fields == ("x", "y", "z", "h__0000", "h__0001")
    np.testing.assert_array_equal(read_field(path, "h__0001"), histogram[:, 1])


PTX_STATIONS = """2
2
691000 5336000 0
1 0 0
0 1 0
0 0 1
1 0 0 0
0 1 0 0
0 0 1 0
691000 5336000 0 1
0 0 0 0.5
1 0 0 0.25 255 0 0
0 2 0 0.5 0 128 0
0 0 0 0.5 0 0 0

1
2
691010 5336000 5
0 1 0
-1 0 0
0 0 1
0 1 0 0
-1 0 0 0
0 0 1 0
691010 5336000 5 1
1 0 0 0.75
0 2 3 1
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_ptx_reader_applies_station_transforms(tmp_path, load, export, newline):
    (path := tmp_path / "scan.ptx").write_text(PTX_STATIONS, newline=newline)
    scan, is_return = load(path), np.array([0, 1, 1, 0, 1, 1], bool)
    expected = np.array([[1, 0, 0], [0, 2, 0], [10, 1, 5], [8, 0, 8]]) + np.r_[691e3, 5336e3, 0]
    np.testing.assert_array_equal(scan.usable, is_return)
    np.testing.assert_array_equal(scan.intensity[is_return], [0.25, 0.5, 0.75, 1])
    assert scan.rgb[1:3].tolist() == [[255, 0, 0], [0, 128, 0]]
    las = laspy.read(export(path, "copy.laz")[0])
    np.testing.assert_allclose(las.xyz[is_return], expected, rtol=0, atol=1e-4)
    np.testing.assert_array_equal(las.withheld, ~is_return)
    assert las.point_source_id.tolist() == [1, 1, 1, 1, 2, 2]


@pytest.mark.parametrize(
    ("removed", "cause"),
    [("0 2 3 1\n", "ends after 5 of its 6 points"), ("0 2 0 0.5 0 128 0\n", "station 2 has no")],
)
def test_ptx_reader_rejects_missing_line(tmp_path, removed, cause):
    (path := tmp_path / "scan.ptx").write_text(PTX_STATIONS.replace(removed, ""))
    with pytest.raises(ScanError, match=cause):
        read_header(path)

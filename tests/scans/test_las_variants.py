"""LAS files that depart from the specification as other programs' files do."""

import struct
from dataclasses import replace

import laspy
import lazrs
import numpy as np
import pytest
from laspy.vlrs.vlrlist import VLRList
from plyfile import PlyData
from pyproj import CRS

from mpg.errors import ExportError, ScanError
from mpg.scans import read_field, read_header, subsampling
from mpg.scans.conversion_warnings import list_conversion_warnings
from mpg.scans.frame import ReadOptions
from mpg.scans.las.layout import read_layout
from mpg.scans.write import check_field_limit

SUFFIXES = [".las", ".laz", ".ply"]


def read_columns(path):
    """Read every field with laspy or plyfile, under its LAS name."""
    if path.suffix == ".ply":
        vertices = PlyData.read(path, mmap=False)["vertex"].data
        return {name.removeprefix("scalar_"): vertices[name] for name in vertices.dtype.names}
    las = laspy.read(path)
    return {name: np.asarray(las[name]) for name in [*"xyz", *las.point_format.dimension_names]}


def assert_exports_correctly(export, path, cloud, expected_fields=None):
    for suffix in SUFFIXES:
        copy, classes = export(path, f"copy{suffix}")
        columns = read_columns(copy)
        np.testing.assert_allclose(np.transpose([columns[axis] for axis in "xyz"]), cloud, 0, 1e-6)
        np.testing.assert_array_equal(columns["classification"], classes)
        np.testing.assert_array_equal(read_field(copy, "classification"), classes)
        for name, expected in (expected_fields or {}).items():
            np.testing.assert_array_equal(columns[name], expected, name)


def add_fields(**types):
    parameters = [laspy.ExtraBytesParams(name, dtype) for name, dtype in types.items()]
    return lambda header: header.add_extra_dims(parameters)


def patch_header(path, offset, layout, *values):
    data = bytearray(path.read_bytes())
    struct.pack_into(layout, data, offset, *values)
    path.write_bytes(data)


def replace_string(path, old, new):
    data = path.read_bytes()
    assert data.count(old) == 1
    path.write_bytes(data.replace(old, new.ljust(len(old), b"\0")))


def replace_vlrs(path, vlrs):
    layout = read_layout(path)
    points = path.read_bytes()[len(layout.serialise_preamble()) :]
    path.write_bytes(replace(layout, vlrs=vlrs).with_updated_sizes().serialise_preamble() + points)


def test_chunk_size_zero_means_variable_chunks(make_las, export, cloud):
    path = make_las("scan.laz", 6)
    records, preamble = laspy.read(path).points.array, read_layout(path).serialise_preamble()
    with path.open("wb") as file:
        file.write(preamble)
        compressor = lazrs.LasZipCompressor(file, lazrs.LazVlr.new_for_compression(6, 0, True))
        compressor.compress_chunks([part.tobytes() for part in np.split(records, [7, 300])])
        compressor.done()
    patch_header(path, preamble.index(b"laszip encoded") + 64, "<I", 0)
    assert_exports_correctly(export, path, cloud)


@pytest.mark.parametrize("declared_offset", [0, 10**6])
@pytest.mark.parametrize("name", ["scan.las", "scan.laz"])
def test_evlrs_are_found_despite_a_wrong_offset(make_las, export, cloud, name, declared_offset):
    def add_evlrs(header):
        wkt = laspy.VLR("LASF_Projection", 2112, "", CRS(25832).to_wkt().encode())
        header.evlrs = VLRList([laspy.VLR("Vendor", 1, "", b"trajectory"), wkt])

    path = make_las(name, 6, prepare=add_evlrs)
    patch_header(path, 235, "<Q", declared_offset)
    assert read_header(path).crs_name == "ETRS89 / UTM zone 32N"
    assert_exports_correctly(export, path, cloud)
    assert laspy.read(export(path)[0]).evlrs[0].record_data == b"trajectory"
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(ScanError, match="ends inside the records that follow"):
        read_header(path)


@pytest.mark.parametrize("count_offset", [100, 243])
@pytest.mark.parametrize("name", ["scan.las", "scan.laz"])
def test_reader_tolerates_counted_but_absent_record(make_las, export, cloud, name, count_offset):
    path = make_las(name, 6)
    patch_header(path, count_offset, "<I", path.read_bytes()[count_offset] + 1)
    assert_exports_correctly(export, path, cloud)


def test_read_header_rejects_conflicting_point_counts(make_las):
    path = make_las("scan.laz", 1, "1.4")
    patch_header(path, 107, "<I", 500)
    patch_header(path, 247, "<Q", 490)
    with pytest.raises(ScanError, match=r"scan.laz .* 490 and a legacy count of 500"):
        read_header(path)


def test_export_fills_in_zero_point_count(make_las, export, cloud):
    path = make_las(point_format=1, version="1.4")
    patch_header(path, 107, "<I", 500)
    patch_header(path, 247, "<Q", 0)
    assert_exports_correctly(export, path, cloud)


@pytest.mark.parametrize("name", ["scan.las", "scan.laz"])
def test_windows_1252_strings_are_transcoded(make_las, export, cloud, name, monkeypatch):
    def add_strings(header):
        header.system_identifier, header.generating_software = "SystemId", "SoftwareId"
        header.add_extra_dim(laspy.ExtraBytesParams("FieldName", "f4", "FieldText"))
        header.vlrs.append(laspy.VLR("PlainUser", 1, "PlainText", b"plain"))
        header.evlrs = VLRList([laspy.VLR("LaterUser", 2, "LaterText", b"extended")])

    path = make_las(name, 6, prepare=add_strings)
    expected = laspy.read(path)["FieldName"]
    for placeholder in "SystemId SoftwareId FieldName FieldText PlainUser PlainText".split():  # noqa: SIM905
        replace_string(path, placeholder.encode(), "Höhe".encode("cp1252"))
    for placeholder in (b"LaterUser", b"LaterText"):
        replace_string(path, placeholder, "Société".encode("cp1252"))
    np.testing.assert_array_equal(read_field(path, "Höhe"), expected)
    assert_exports_correctly(export, path, cloud)
    copy = laspy.read(export(path)[0])
    np.testing.assert_array_equal(copy["Höhe"], expected)
    assert copy.point_format["Höhe"].description == "Höhe"
    assert (copy.evlrs[0].user_id, copy.evlrs[0].record_data) == ("Société", b"extended")
    monkeypatch.setattr(subsampling, "SUBSAMPLE_LEVELS", [(1, 20)])
    (sample,) = subsampling.read_subsamples(read_header(path), ReadOptions())
    np.testing.assert_allclose(sample.frame.to_file(sample.xyz), cloud[:20], 0, 1e-4)


@pytest.mark.parametrize("records", [[[0], [1]], [[0], [0, 1]], [[0, 1], [0, 1]], [[1], [0, 1]]])
def test_every_extra_bytes_record_describes_its_fields(make_las, export, cloud, records):
    def add_scaled_fields(header):
        header.add_extra_dim(laspy.ExtraBytesParams("deviation", "u2"))
        header.add_extra_dim(laspy.ExtraBytesParams("range", "i4", scales=[0.01], offsets=[5]))

    path = make_las(prepare=add_scaled_fields)
    source, (vlr,) = read_columns(path), read_layout(path).vlrs
    descriptors = [vlr.data[:192], vlr.data[192:]]
    contents = (b"".join(descriptors[index] for index in indices) for indices in records)
    replace_vlrs(path, [replace(vlr, data=data) for data in contents])
    expected = {name: source[name] for name in ("deviation", "range")}
    assert_exports_correctly(export, path, cloud, expected)


@pytest.mark.parametrize(
    ("name", "exported_name"),
    [
        ("classification", "extra_classification"),
        ("Classification", "extra_Classification"),
        ("intensity", "extra_intensity"),
        ("withheld", "extra_withheld"),
        ("x", "extra_x"),
        ("Z", "extra_Z"),
        ("bit_fields", "extra_bit_fields"),
        ("num_returns", "extra_num_returns"),
        ("", "extra_"),
        ("width", "extra_width"),
        ("confidence", "confidence"),
        ("original_classification", "original_classification"),
    ],
)
def test_colliding_field_names_keep_their_values(make_las, export, cloud, name, exported_name):
    path = make_las(prepare=add_fields(width="u2", a_placeholder_for_the_name="u2"))
    source = read_columns(path)
    replace_string(path, b"a_placeholder_for_the_name", name.encode())
    expected = {field: source[field] for field in ("width", "intensity")}
    expected[exported_name] = source["a_placeholder_for_the_name"]
    assert_exports_correctly(export, path, cloud, expected)


def test_names_that_differ_by_case_stay_distinct(make_las, export):
    names = ["Intensity", "Width", "width", "Confidence"]
    path = make_las(prepare=add_fields(**dict.fromkeys(names, "u2")))
    source, las_copy = read_columns(path), read_columns(export(path, "copy.laz")[0])
    ply_copy = read_columns(export(path, "copy.ply")[0])
    for name, ply_name in zip(names, ["mpg_Intensity", "Width", "mpg_width", "Confidence"]):
        np.testing.assert_array_equal(las_copy[name], source[name])
        np.testing.assert_array_equal(ply_copy[ply_name], source[name])


def test_conversion_renames_fields_reserved_by_laspy(make_ply, export, cloud):
    values = np.arange(500, dtype="u2")
    copy = read_columns(export(make_ply(bit_fields=values, pt_src_id=values + 1), "copy.las")[0])
    np.testing.assert_array_equal(copy["original_bit_fields"], values)
    np.testing.assert_array_equal(copy["original_pt_src_id"], values + 1)


# A record of the copy has 39 bytes.
@pytest.mark.parametrize("trailer", [bytes(301), bytes(34), b"vendor", b"v" * 39])
def test_export_preserves_trailing_bytes(make_las, export, cloud, trailer):
    path = make_las()
    path.write_bytes(path.read_bytes() + trailer)
    assert_exports_correctly(export, path, cloud)
    for name in ("copy.las", "copy.laz"):
        assert trailer in export(path, name)[0].read_bytes()[-len(trailer) - 1 :]


@pytest.mark.parametrize("source", ["las", "ply"])
def test_check_field_limit_rejects_too_many_fields(make_las, make_ply, export, source):
    def create_scan(field_count):
        names = [f"f{index}" for index in range(field_count)]
        if source == "las":  # Its copy also gains the original classes.
            return make_las(prepare=add_fields(**dict.fromkeys(names[1:], "u1")))
        return make_ply(**dict.fromkeys(names, np.ones(500, "u1")))

    path = create_scan(340)
    check_field_limit(read_header(path), ".laz")
    assert laspy.read(export(path, "full.las")[0]).confidence[-1] == 1
    path, message = create_scan(341), r"342 extra-bytes fields.* at most 341. Export it as PLY"
    with pytest.raises(ExportError, match=message):
        check_field_limit(read_header(path), ".laz")
    with pytest.raises(ExportError, match=message):
        export(path, "copy.laz")
    check_field_limit(read_header(path), ".ply")
    assert "f340" in read_columns(export(path, "copy.ply")[0])


def test_export_drops_class_lookup_record(make_las, export):
    lookup = laspy.VLR("LASF_Spec", 0, "", struct.pack("B15s", 64, b"Bridge pier") * 256)
    path = make_las(point_format=6, prepare=lambda header: header.vlrs.append(lookup))
    assert b"Bridge pier" not in export(path, codes=(64,))[0].read_bytes()
    assert (
        "previous classes"
        in list_conversion_warnings(read_header(path), ".las", per_class=False)[0]
    )


@pytest.mark.parametrize(("limit", "name"), [(25, "original_scan_angle"), (5000, "scan_angle")])
def test_conversion_keeps_scan_angle_in_degrees_as_extra_field(make_ply, export, limit, name):
    angles = np.linspace(-limit, limit, 500).astype("i2")
    copy = read_columns(export(make_ply(scan_angle=angles), "copy.las")[0])
    np.testing.assert_array_equal(copy[name], angles)
    assert copy["scan_angle"].any() == (name == "scan_angle")


@pytest.mark.parametrize(("start", "time_type"), [(400_000.5, 0), (3.1e8, 1), (-2e7, 1)])
def test_conversion_infers_gps_time_type(make_ply, export, start, time_type):
    times = start + np.arange(500)
    copy = laspy.read(export(make_ply(gps_time=times), "copy.las")[0])
    np.testing.assert_array_equal(copy.gps_time, times)
    assert copy.header.global_encoding.gps_time_type == time_type

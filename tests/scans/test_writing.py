"""Copies are compared with their sources through laspy and plyfile, and as bytes."""

import json
import shutil
import struct
import subprocess
import sys
from dataclasses import replace

import laspy
import numpy as np
import pytest
from laspy.vlrs.vlrlist import VLRList
from plyfile import PlyData
from pyproj import CRS, Transformer

from mpg.errors import ExportError
from mpg.scans import read_field, read_header
from mpg.scans.conversion_warnings import describe_las_upgrade, list_conversion_warnings
from mpg.scans.las.copying import LasCopyEncoder
from mpg.scans.las.layout import read_layout
from mpg.scans.las.writer import LasWriter
from mpg.scans.ply.conversion import PlyConversionEncoder
from mpg.scans.ply.writer import PlyWriter
from mpg.scans.write import Annotation, write_scan

VENDOR_DATA = b"\x00\xffvendor data\x00"


def add_metadata(header):
    header.add_crs(CRS(25832))
    header.file_source_id, header.system_identifier = 77, "Scanner 9"
    header.global_encoding.value |= 1
    header.vlrs.append(laspy.VLR("Vendor", 7, "Calibration", VENDOR_DATA))
    header.add_extra_dim(laspy.ExtraBytesParams("range", "u2", scales=[0.01], offsets=[5]))
    header.add_extra_dim(laspy.ExtraBytesParams("normal", "3f4"))
    header.extra_vlr_bytes = b"\xdd\xcc"
    if header.version.minor == 4:
        header.evlrs = VLRList([laspy.VLR("Vendor", 8, "Trajectory", VENDOR_DATA * 9000)])


def list_records(vlrs):
    return [
        (vlr.user_id, vlr.record_id, vlr.record_data_bytes())
        for vlr in vlrs or ()
        if vlr.record_id != 4
    ]


def assert_same_fields(source, copy, excluded=()):
    for name in set(source.point_format.dimension_names) - {"classification", *excluded}:
        np.testing.assert_array_equal(np.asarray(copy[name]), np.asarray(source[name]), name)


@pytest.mark.parametrize(("source", "copy"), [("a.las", "b.laz"), ("a.laz", "b.las")])
@pytest.mark.parametrize("point_format", range(11))
def test_las_copy_changes_only_classification(make_las, export, point_format, source, copy):
    path = make_las(source, point_format, prepare=add_metadata, withheld=np.arange(500) % 2)
    written, classes = export(path, copy)
    original, exported = laspy.read(path), laspy.read(written)
    assert_same_fields(original, exported)
    np.testing.assert_array_equal(exported.classification, classes)
    np.testing.assert_array_equal(exported.original_classification, original.classification)
    np.testing.assert_array_equal(exported.confidence, np.linspace(0, 1, 500, dtype=np.float32))
    assert (list_records(exported.vlrs), list_records(exported.evlrs)) == (
        list_records(original.vlrs),
        list_records(original.evlrs),
    )
    assert exported.header.extra_vlr_bytes == b"\xdd\xcc"
    for unchanged in (slice(0, 96), slice(107, 227)):  # all but the sizes and offsets
        assert written.read_bytes()[unchanged] == path.read_bytes()[unchanged]


@pytest.mark.parametrize(("old_format", "new_format"), [*enumerate([6, 6, 7, 7, 9, 10])])
def test_code_above_31_upgrades_point_format(make_las, export, old_format, new_format):
    path = make_las(point_format=old_format, prepare=add_metadata)
    assert describe_las_upgrade(read_header(path), ".laz", 31) is None
    assert f"1.4, point format {new_format}" in describe_las_upgrade(read_header(path), ".laz", 32)
    written, classes = export(path, "b.laz", codes=(2, 32, 255))
    original, exported = laspy.read(path), laspy.read(written)
    assert (str(exported.header.version), exported.point_format.id) == ("1.4", new_format)
    assert_same_fields(original, exported, excluded=["scan_angle_rank"])
    np.testing.assert_array_equal(exported.classification, classes)
    np.testing.assert_allclose(exported.scan_angle * 0.006, original.scan_angle_rank, atol=0.004)
    assert exported.header.global_encoding.wkt
    assert CRS(exported.vlrs.get("WktCoordinateSystemVlr")[0].string).to_epsg() == 25832


def add_extra_field(name):
    return lambda header: header.add_extra_dim(laspy.ExtraBytesParams(name, "u2"))


def test_upgrade_renames_colliding_extra_fields(make_las, export):
    path = make_las(prepare=add_extra_field("overlap"))
    written, _ = export(path, codes=(64,))
    np.testing.assert_array_equal(laspy.read(written).original_overlap, laspy.read(path).overlap)


def test_export_moves_extra_bytes_evlr_to_vlr(make_las, export):
    path = make_las(point_format=6, prepare=add_extra_field("amplitude"))
    amplitude, data = laspy.read(path).amplitude, path.read_bytes()
    header, record, point_bytes = bytearray(data[:375]), data[375:621], data[621:]
    struct.pack_into("<II", header, 96, 375, 0)
    struct.pack_into("<QI", header, 235, 375 + len(point_bytes), 1)
    path.write_bytes(header + point_bytes + record[:22] + bytes(6) + record[22:])
    copy = laspy.read(export(path)[0])
    np.testing.assert_array_equal(copy.amplitude, amplitude)
    assert not copy.evlrs  # PDAL would concatenate the two descriptions and reject the file


def add_geo_keys(keys):
    doubles = [value for value in keys.values() if isinstance(value, float)]
    rows = [
        (key, 34736, 1, doubles.index(value)) if isinstance(value, float) else (key, 0, 1, value)
        for key, value in keys.items()
    ]
    table = np.array([(1, 1, 0, len(rows)), *rows], "<u2").tobytes()
    return lambda header: header.vlrs.extend([
        laspy.VLR("LASF_Projection", 34735, "", table),
        laspy.VLR("LASF_Projection", 34736, "", np.array(doubles).tobytes()),
    ])  # fmt: skip


OREGON_FEET = {1024: 1, 2048: 4152, 3072: 32767, 3075: 8, 3076: 9002, 3078: 43.0, 3079: 45.5}
OREGON_FEET |= {3084: -120.5, 3085: 41.75, 3086: 1312335.958, 3087: 0.0}


@pytest.mark.parametrize(
    ("keys", "expected_epsg"),
    [
        (OREGON_FEET, 2994),
        ({1024: 1, 3072: 2993, 3076: 9002}, 2994),
        ({1024: 1, 2050: 6258, 3072: 32767, 3074: 16032}, 25832),
    ],
)
def test_upgrade_translates_custom_geotiff_keys(make_las, export, keys, expected_epsg):
    written, _ = export(make_las(prepare=add_geo_keys(keys)), codes=(64,))
    crs = laspy.read(written).vlrs.get("WktCoordinateSystemVlr")[0].parse_crs()
    transformed = Transformer.from_crs(crs, expected_epsg).transform(636_000, 849_000)
    assert transformed == pytest.approx((636_000, 849_000), abs=0.01)


UTM_15N = {1024: 1, 3072: 26915}
NAVD88, US_FOOT = "North American Vertical Datum 1988", 1200 / 3937


parametrize_vertical_keys = pytest.mark.parametrize(
    ("keys", "datum", "metres_per_unit"),
    [
        (UTM_15N | {4096: 5103}, NAVD88, 1),
        (UTM_15N | {4096: 5103, 4099: 9003}, NAVD88, US_FOOT),
        (UTM_15N | {4096: 5703, 4099: 9002}, NAVD88, 0.3048),
        (UTM_15N | {4096: 32767, 4098: 5181}, "Deutsches Haupthoehennetz 1992", 1),
        (UTM_15N | {4096: 5030, 4099: 9001}, "WGS 84 ellipsoid", 1),
        (UTM_15N | {4099: 9002}, "unknown", 0.3048),
        (UTM_15N | {4099: 1033}, "unknown", 0.01),
        (OREGON_FEET | {4096: 5103}, NAVD88, 0.3048),
        ({3076: 9001, 4096: 5103, 4099: 9002}, NAVD88, 0.3048),
        ({4099: 9002}, "unknown", 0.3048),
    ],
)


@parametrize_vertical_keys
def test_upgrade_preserves_vertical_crs(make_las, export, keys, datum, metres_per_unit):
    path = make_las(prepare=add_geo_keys(keys))
    written, _ = export(path, codes=(64,))
    crs = CRS(laspy.read(written).vlrs.get("WktCoordinateSystemVlr")[0].string)
    vertical = (crs.sub_crs_list or [crs])[-1]
    assert vertical.datum.name == datum
    assert vertical.axis_info[0].unit_conversion_factor == pytest.approx(metres_per_unit, 1e-9)
    assert read_header(written).crs_name == read_header(path).crs_name
    assert "GeoTIFF" not in describe_las_upgrade(read_header(path), ".las", 64)


@pytest.mark.skipif(not shutil.which("pdal"), reason="pdal is not installed")
@parametrize_vertical_keys
def test_pdal_reads_the_upgraded_vertical_crs(make_las, export, keys, datum, metres_per_unit):
    written, _ = export(make_las(prepare=add_geo_keys(keys)), codes=(64,))
    info = json.loads(subprocess.check_output(["pdal", "info", "--metadata", written]))
    crs = CRS(info["metadata"]["srs"]["compoundwkt"])
    vertical = (crs.sub_crs_list or [crs])[-1]
    assert vertical.datum.name == datum
    assert vertical.axis_info[0].unit_conversion_factor == pytest.approx(metres_per_unit, 1e-9)


def test_upgrade_adds_vertical_keys_to_horizontal_wkt(make_las, export):
    def add_records(header):
        add_geo_keys(UTM_15N | {4096: 5103})(header)
        header.vlrs.append(laspy.VLR("LASF_Projection", 2112, "", CRS(26915).to_wkt().encode()))

    written, _ = export(make_las(prepare=add_records), codes=(64,))
    (record,) = laspy.read(written).vlrs.get("WktCoordinateSystemVlr")
    assert [part.to_epsg() for part in CRS(record.string).sub_crs_list] == [26915, 5703]


def test_upgrade_notice_reports_unknown_vertical_code(make_las):
    path = make_las(prepare=add_geo_keys(UTM_15N | {4096: 1234}))
    assert "key 4096 = 1234" in describe_las_upgrade(read_header(path), ".las", 64)


def test_upgrade_notice_reports_untranslatable_crs(make_las):
    path = make_las(prepare=add_geo_keys({1024: 1, 3072: 32767, 3075: 22}))
    assert "stays as GeoTIFF keys" in describe_las_upgrade(read_header(path), ".las", 64)


@pytest.mark.parametrize("name", ["b.las", "b.laz"])
def test_export_updates_waveform_offset(make_las, export, name):
    path = make_las(point_format=4)
    data = bytearray(path.read_bytes())
    struct.pack_into("<Q", data, 227, len(data))
    path.write_bytes(data + VENDOR_DATA * 50)
    copy = export(export(path, name)[0], "again.las")[0].read_bytes()
    assert copy[struct.unpack_from("<Q", copy, 227)[0] :] == VENDOR_DATA * 50


@pytest.mark.parametrize("size", [1, 8, 24])
def test_export_preserves_undescribed_extra_bytes(make_las, export, size):
    names = [f"byte{number}" for number in range(size)]
    extras = [laspy.ExtraBytesParams(name, "u1") for name in names]
    path = make_las(point_format=6, prepare=lambda header: header.add_extra_dims(extras))
    expected = laspy.read(path).points.array.view("u1").reshape(500, -1)[:, 30:]
    path.write_bytes(path.read_bytes().replace(b"LASF_Spec", b"Forgotten"))
    copy = laspy.read(export(path)[0])
    actual = copy.points.array.view("u1").reshape(500, -1)[:, 30 : 30 + size]
    np.testing.assert_array_equal(actual, expected)
    assert copy.confidence[-1] == 1


@pytest.mark.parametrize("second", ["c.laz", "c.ply"])
@pytest.mark.parametrize("first", ["b.laz", "b.ply"])
def test_second_export_replaces_added_fields(make_las, export, first, second):
    path = make_las(point_format=7)
    second_copy, classes = export(export(path, first)[0], second, codes=(70, 71))
    added_fields = [
        name for name in read_header(second_copy).fields if "class" in name or "confid" in name
    ]
    assert len(added_fields) == 3
    np.testing.assert_array_equal(read_field(second_copy, "classification"), classes)
    original = read_field(second_copy, "original_classification")
    np.testing.assert_array_equal(original, laspy.read(path).classification)


def test_export_merges_extra_bytes_records(make_las, export):
    """The specification allows one, but each program that processes a file may add its own."""

    def add_fields(header):
        header.add_extra_dims([laspy.ExtraBytesParams(n, "u2") for n in ("range", "confidence")])

    source = laspy.read(path := make_las(point_format=6, prepare=add_fields))
    layout = read_layout(path)
    (record,), points = layout.vlrs, path.read_bytes()[len(layout.serialise_preamble()) :]
    parts = [replace(record, data=record.data[offset : offset + 192]) for offset in (0, 0, 192)]
    path.write_bytes(replace(layout, vlrs=parts).with_updated_sizes().serialise_preamble() + points)
    written, _ = export(path)
    assert len(read_layout(written).vlrs) == 1
    assert_same_fields(source, laspy.read(written))


def test_ply_copy_preserves_non_ascii_names(make_ply, export):
    path = make_ply(scalar_hoehe=np.ones(500, "f4"))
    path.write_bytes(path.read_bytes().replace(b"hoehe", "höhe".encode()))
    assert "property float scalar_höhe\n".encode() in export(path)[0].read_bytes()


def test_export_preserves_existing_confidence_field(make_las, export):
    extra = laspy.ExtraBytesParams("Confidence", "u1")
    path = make_las(prepare=lambda header: header.add_extra_dim(extra))
    copy = laspy.read(export(export(path)[0], "again.las")[0])
    np.testing.assert_array_equal(copy["Confidence"], laspy.read(path)["Confidence"])
    assert copy["mpg_confidence"][-1] == 1


@pytest.mark.parametrize("with_lists", [False, True])
@pytest.mark.parametrize("encoding", ["ascii", "<", ">"])
def test_ply_copy_preserves_types_comments_and_faces(make_ply, export, faces, encoding, with_lists):
    fields = {"scalar_Classification": np.arange(500, dtype="f4"), "nx": np.ones(500, "f4") / 3}
    if with_lists:
        fields["views"] = np.array([np.arange(1 + n % 3) for n in range(500)], object)
    face_position = "before" if with_lists else "after"
    path = make_ply(encoding=encoding, **{face_position: [faces]}, **fields)
    written, classes = export(export(path, "first.ply", codes=(9,))[0], codes=(0, 200))
    original, exported = PlyData.read(path), PlyData.read(written)
    assert (exported.text, exported.byte_order, exported.comments[0]) == (
        original.text,
        original.byte_order,
        "from a survey",
    )
    for name in {"x", "y", "z", *fields} - {"scalar_Classification"}:
        assert str(exported["vertex"].ply_property(name)) == str(
            original["vertex"].ply_property(name)
        )
        np.testing.assert_equal(list(exported["vertex"][name]), list(original["vertex"][name]))
    assert [list(face[0]) for face in exported["face"]] == [[0, 1, 2], [2, 3, 4, 5]]
    assert exported["vertex"]["scalar_classification"].dtype == np.uint8
    np.testing.assert_array_equal(exported["vertex"]["scalar_classification"], classes)
    original_classes = exported["vertex"]["scalar_original_classification"]
    np.testing.assert_array_equal(original_classes, original["vertex"]["scalar_Classification"])
    assert len(exported["vertex"].properties) == 7 + with_lists


def test_ply_to_las_preserves_all_values(make_ply, export, cloud):
    cloud[:2] = [[np.nan] * 3, [0, 0, 0]]
    grey, intensity = np.arange(500).astype("u1"), np.linspace(-1, 1, 500)
    fields = {"red": grey, "green": grey, "blue": grey, "intensity": intensity, "nx": intensity}
    copy = laspy.read(export(make_ply(xyz=cloud, gps_time=intensity, **fields), "b.laz")[0])
    np.testing.assert_allclose(copy.xyz[2:], cloud[2:], rtol=0, atol=5e-5)
    assert list(copy.withheld[:3]) == [1, 1, 0]
    np.testing.assert_array_equal(copy.original_y, cloud[:, 1])
    np.testing.assert_array_equal(copy.red, grey.astype(int) * 257)
    assert (copy.intensity.min(), copy.intensity.max()) == (0, 65535)
    for name in ("original_intensity", "nx", "gps_time"):
        np.testing.assert_array_equal(copy[name], intensity)
    np.testing.assert_array_equal(copy.header.maxs, copy.xyz.max(axis=0))


@pytest.mark.parametrize("size", [0.01, 100, 4e5])
def test_conversion_fits_grid_to_scan_extent(make_ply, export, size):
    xyz = np.random.default_rng(0).random((500, 3)) * size
    copy = laspy.read(export(make_ply(xyz=xyz), "b.las")[0])
    assert np.abs(copy.xyz - xyz).max() <= min(size * 1e-5, 1e-4)


def test_conversion_warnings_list_omitted_fields(make_ply, faces, tmp_path):
    (tmp_path / "a.csv").write_text("x,y,z,remark\n1,2,3,loose\n")
    for path, omitted_field in ((make_ply(after=[faces]), "face"), (tmp_path / "a.csv", "remark")):
        notices = list_conversion_warnings(read_header(path), ".laz", per_class=False)
        assert notices == [f"The copy of {path.name} leaves out: {omitted_field}."]


def test_las_to_ply_preserves_fields(make_las, export):
    path = make_las(point_format=7, prepare=add_metadata)
    original, exported = laspy.read(path), PlyData.read(export(path, "b.ply")[0])["vertex"]
    np.testing.assert_array_equal(exported["y"], original.y)
    np.testing.assert_array_equal(exported["red"], original.red >> 8)
    np.testing.assert_array_equal(exported["scalar_range"], original["range"])
    np.testing.assert_array_equal(exported["scalar_normal_2"], original.normal[:, 2])
    assert "UTM zone 32N" in list_conversion_warnings(read_header(path), ".ply", per_class=False)[0]


@pytest.mark.parametrize("name", ["b.laz", "b.ply"])
@pytest.mark.parametrize("source", ["las", "ply"])
def test_per_class_export_writes_one_file_per_class(
    make_las, make_ply, faces, export, cloud, source, name
):
    path = make_las(prepare=add_metadata) if source == "las" else make_ply(after=[faces])
    files, classes = export(path, name, per_class=True)
    for file, code in zip(files, (1, 5, 31), strict=True):
        assert set(read_field(file, "classification")) == {code}
        np.testing.assert_allclose(read_field(file, "y"), cloud[classes == code, 1], 0, 1e-6)
        if name == "b.ply":
            assert "face" not in PlyData.read(file)
        else:
            part = laspy.read(file)
            np.testing.assert_array_equal(part.header.mins, part.xyz.min(axis=0))
            assert part.header.number_of_points_by_return[0] == np.sum(part.return_number == 1)


@pytest.mark.parametrize("codes", [[-1] * 500, [300] * 500, [32] * 500, [1] * 501])
def test_write_scan_rejects_invalid_class_codes(make_las, tmp_path, codes):
    annotation = Annotation([1], lambda _: {"classification": np.array(codes)})
    with pytest.raises(ValueError, match=r"annotation.codes declares|one value per point"):
        write_scan(read_header(make_las()), tmp_path / "out" / "b.las", annotation)
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize("byte_offset", [4, 300, -20_000, -3])
@pytest.mark.parametrize("name", ["b.las", "b.laz", "b.ply"])
def test_verification_discards_corrupt_output(make_las, export, monkeypatch, name, byte_offset):
    path = make_las(point_format=7, prepare=add_metadata)
    existing_path = export(path, name)[0]
    before = existing_path.read_bytes()
    writer_class = PlyWriter if name == "b.ply" else LasWriter
    close = writer_class.close

    def close_and_flip_bit(self):
        close(self)
        temporary_path = self._path
        data = bytearray(temporary_path.read_bytes())
        data[byte_offset] ^= 1
        temporary_path.write_bytes(data)

    monkeypatch.setattr(writer_class, "close", close_and_flip_bit)
    with pytest.raises(ExportError, match="did not read back"):
        export(path, name, codes=(2,))
    assert list(existing_path.parent.iterdir()) == [existing_path]
    assert existing_path.read_bytes() == before


@pytest.mark.parametrize(
    ("encoder", "name"), [(LasCopyEncoder, "b.las"), (PlyConversionEncoder, "b.ply")]
)
def test_verification_detects_wrong_class_at_last_point(
    make_las, export, monkeypatch, cloud, encoder, name
):
    encode = encoder.encode_chunk

    def encode_with_wrong_last_class(self, chunk, values):
        classes = np.append(values["classification"][:-1], 9).astype(np.uint8)
        return encode(self, chunk, values | {"classification": classes})

    monkeypatch.setattr(encoder, "encode_chunk", encode_with_wrong_last_class)
    with pytest.raises(ExportError, match="did not read back"):
        export(make_las(xyz=np.tile(cloud, (5, 1))), name)


@pytest.mark.skipif(sys.platform == "win32", reason="RLIMIT_FSIZE exists only on Unix")
@pytest.mark.parametrize("point_format", [7, 10])
def test_write_scan_reports_full_disk_and_leaves_no_file(make_las, tmp_path, point_format):
    script = """
import resource, sys, pathlib, numpy
from mpg.errors import ExportError
from mpg.scans import read_header
from mpg.scans.write import Annotation, write_scan
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
ones = Annotation([1], lambda _: {"classification": numpy.ones(500, int)})
for name in ("b.las", "b.laz", "b.ply"):
    try:
        write_scan(read_header(sys.argv[1]), pathlib.Path(sys.argv[2], name), ones)
    except ExportError as error:
        print(error)
"""
    command = [sys.executable, "-c", script, make_las(point_format=point_format), tmp_path / "out"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert (run.stdout.count("Free some space"), run.stderr) == (3, "")
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("suffix", [".las", ".laz", ".ply"])
@pytest.mark.parametrize("point_count", range(1, 8))
def test_export_preserves_point_count_of_tiny_scans(make_las, export, cloud, suffix, point_count):
    def add_scaled_field(header):
        header.add_extra_dim(laspy.ExtraBytesParams("range", "u2", scales=[0.1], offsets=[0.0]))

    source = make_las(xyz=cloud[:point_count], prepare=add_scaled_field)
    assert read_header(export(source, f"whole{suffix}")[0]).point_count == point_count
    files, _ = export(source, f"part{suffix}", per_class=True)
    assert sum(read_header(file).point_count for file in files) == point_count

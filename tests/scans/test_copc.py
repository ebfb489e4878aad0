"""A whole LAZ copy of a COPC file is COPC, and no other output has ".copc" in its name."""

import io
import json
import shutil
import struct
import subprocess
from functools import partial

import laspy
import lazrs
import numpy as np
import pytest

from mpg.scans import read_header, write
from mpg.scans.conversion_warnings import list_conversion_warnings
from mpg.workflows.export.output_paths import get_output_names

POINT_COUNT = 900
INFO_OFFSET = 375 + 54
ENTRY = struct.Struct("<4iQii")
EVLR_HEADER = struct.Struct("<H16sHQ32s")
QUERY_BOUNDS = [((0, 0, 0), (7, 7, 7)), ((5, 2, 9), (14, 11, 16)), ((0, 0, 0), (16, 16, 16))]


def write_copc(path, point_format=7):
    """Write a 16 m cube as an octree with two pages, an empty node and shuffled chunks."""
    random = np.random.default_rng(0)
    keys = [(1, 1, 0, 1), (0, 0, 0, 0), (2, 0, 1, 0), (1, 1, 1, 1), (2, 1, 1, 1)]
    point_counts = [300, 150, 1, 249, 200]
    header = laspy.LasHeader(point_format=point_format, version="1.4")
    header.scales, header.offsets = np.full(3, 0.001), np.zeros(3)
    header.global_encoding.wkt = True
    las = laspy.LasData(header)
    las.xyz = (
        np.vstack(
            [
                (key[1:] + random.uniform(0.01, 0.99, (count, 3))) * 16 / 2 ** key[0]
                for key, count in zip(keys, point_counts)
            ]
        ).round(2)
        + 0.005
    )
    las.intensity = np.arange(POINT_COUNT)
    las.vlrs.append(laspy.VLR("temp", 1, "", bytes(160)))  # laspy does not write COPC records.
    stream = io.BytesIO()
    las.write(stream, do_compress=True)
    (points_offset,) = struct.unpack_from("<I", stream.getvalue(), 96)
    vlr = lazrs.LazVlr.new_for_compression(point_format, 0, True)
    stream.truncate(points_offset)
    stream.seek(points_offset - len(vlr.record_data()))
    stream.write(vlr.record_data())
    compressor = lazrs.ParLasZipCompressor(stream, vlr)
    chunks = np.split(las.points.array, np.cumsum(point_counts)[:-1])
    compressor.compress_chunks([chunk.tobytes() for chunk in chunks])
    compressor.done()
    stream.seek(points_offset)
    entries, offset = [], points_offset + 8
    for key, (count, size) in zip(keys, lazrs.read_chunk_table(stream, vlr)):
        entries.append(ENTRY.pack(*key, offset, size, count))
        offset += size
    content = bytearray(stream.getvalue().replace(b"temp", b"copc", 1))
    child_offset = len(content) + EVLR_HEADER.size
    child_page = ENTRY.pack(1, 0, 0, 0, 0, 0, 0) + entries[2] + entries[4]
    child_reference = ENTRY.pack(1, 0, 0, 0, child_offset, len(child_page), -1)
    root_page = entries[1] + entries[0] + entries[3] + child_reference
    root_offset = child_offset + len(child_page)
    struct.pack_into("<5d2Q", content, INFO_OFFSET, 8, 8, 8, 8, 1, root_offset, len(root_page))
    struct.pack_into("<QI", content, 235, len(content), 2)
    pages = child_page + root_page
    content += EVLR_HEADER.pack(0, b"copc", 1000, len(pages), b"") + pages
    path.write_bytes(content + EVLR_HEADER.pack(0, b"vendor", 7, 4, b"") + b"data")
    return path


def find_indices_within(path, minimum, maximum):
    """Return the indices of the points of `path` inside the bounds, without using its octree."""
    xyz = laspy.read(path).xyz
    return np.flatnonzero(((xyz >= minimum) & (xyz <= maximum)).all(axis=1))


@pytest.mark.parametrize(("point_format", "batch_size"), [(6, 150), (7, 77), (8, POINT_COUNT)])
def test_copy_answers_spatial_queries(tmp_path, export, monkeypatch, point_format, batch_size):
    monkeypatch.setattr(write, "read_chunks", partial(write.read_chunks, chunk_size=batch_size))
    source = write_copc(tmp_path / "scan.copc.laz", point_format)
    copy, classes = export(source, codes=(2, 6, 200))
    np.testing.assert_array_equal(laspy.read(copy).xyz, laspy.read(source).xyz)
    assert laspy.read(copy).evlrs.get_by_id("vendor")[0].record_data == b"data"
    with laspy.CopcReader.open(copy) as reader:
        assert sorted(reader.query(level=0).intensity) == list(range(300, 450))
        for minimum, maximum in QUERY_BOUNDS:
            points = reader.query(laspy.Bounds(np.array(minimum), np.array(maximum)))
            indices = np.asarray(points.intensity)
            assert sorted(indices) == find_indices_within(source, minimum, maximum).tolist()
            np.testing.assert_array_equal(points.classification, classes[indices])
            np.testing.assert_allclose(points["confidence"], indices / (POINT_COUNT - 1), 1e-6)


def test_second_export_is_byte_identical(tmp_path, export):
    first_copy, _ = export(write_copc(tmp_path / "scan.copc.laz"))
    second_copy, _ = export(first_copy, "second.copc.laz")
    assert second_copy.read_bytes() == first_copy.read_bytes()


@pytest.mark.skipif(not shutil.which("pdal"), reason="pdal is not installed")
def test_pdal_queries_the_copy(tmp_path, export):
    source = write_copc(tmp_path / "scan.copc.laz")
    copy, classes = export(source, codes=(2, 6, 200))
    metadata = json.loads(subprocess.check_output(["pdal", "info", "--metadata", copy]))
    assert metadata["reader"] == "readers.copc"
    for minimum, maximum in QUERY_BOUNDS:
        bounds = ",".join(f"[{low},{high}]" for low, high in zip(minimum, maximum))
        command = ["pdal", "translate", copy, tmp_path / "query.csv"]
        subprocess.run([*command, f"--readers.copc.bounds=({bounds})"], check=True, timeout=60)
        table = np.genfromtxt(tmp_path / "query.csv", delimiter=",", names=True)
        indices = table["Intensity"].astype(int)
        assert sorted(indices) == find_indices_within(source, minimum, maximum).tolist()
        np.testing.assert_array_equal(table["Classification"], classes[indices])
        np.testing.assert_allclose(table["confidence"], indices / (POINT_COUNT - 1), atol=1e-3)


def test_only_a_whole_laz_copy_is_copc(tmp_path, export):
    source = write_copc(tmp_path / "scan.copc.laz")
    header = read_header(source)
    assert (
        get_output_names([source], None) == get_output_names([source], "laz") == ["scan.copc.laz"]
    )
    assert list_conversion_warnings(header, ".laz", per_class=False) == []
    assert get_output_names([source], "las") == ["scan.las"]
    assert get_output_names([source], "ply") == ["scan.ply"]
    assert get_output_names([source], None, per_class=True) == ["scan.laz"]
    assert "no COPC index" in list_conversion_warnings(header, ".laz", per_class=True)[0]
    assert read_header(export(source, "scan.las")[0]).format == "LAS"
    class_files, _ = export(source, "scan.laz", per_class=True)
    assert [read_header(path).format for path in class_files] == ["LAZ"] * 3


def test_name_collisions_keep_the_copc_suffix_last(tmp_path):
    names = ["a.copc.laz", "a.copc.laz", "a.laz"]
    sources = [write_copc(tmp_path / name) for name in names]
    assert get_output_names(sources, None) == ["a.copc.laz", "a_2.copc.laz", "a.laz"]
    assert get_output_names(sources, None, per_class=True) == ["a.laz", "a_2.laz", "a_3.laz"]


@pytest.mark.parametrize("defect", ["page outside the file", "page cycle", "wrong chunk offset"])
def test_invalid_index_gives_plain_laz(tmp_path, export, defect):
    source = write_copc(tmp_path / "scan.copc.laz")
    expected_xyz, content = laspy.read(source).xyz, bytearray(source.read_bytes())
    (root_offset,) = struct.unpack_from("<Q", content, INFO_OFFSET + 40)
    entry_index, offset = {
        "page outside the file": (3, 2**63),
        "page cycle": (3, root_offset),
        "wrong chunk offset": (0, 1),
    }[defect]
    struct.pack_into("<Q", content, root_offset + entry_index * ENTRY.size + 16, offset)
    source.write_bytes(content)
    assert get_output_names([source], None) == ["scan.laz"]
    assert "is invalid" in list_conversion_warnings(read_header(source), ".laz", per_class=False)[0]
    copy, _ = export(source, "scan.laz")
    assert read_header(copy).format == "LAZ"
    np.testing.assert_array_equal(laspy.read(copy).xyz, expected_xyz)

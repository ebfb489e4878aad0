"""Interoperability: reading other programs' files, and reading exports with other programs."""

import json
import os
import shutil
import subprocess

import laspy
import numpy as np
import pytest
from plyfile import PlyData
from pyproj import CRS

from mpg.errors import ScanError
from mpg.scans import read_field, read_header

ERRORS_BY_FILE_NAME = {
    "pond.0.ply": "ends after 70,048 of its 70,051",
    "no-points.las": "holds no points",
}


@pytest.fixture
def valid_files(real_data):
    files = sorted(
        path for path in real_data.glob("formats/*/*") if path.name not in ERRORS_BY_FILE_NAME
    )
    assert len(files) > 30
    return files


def require_executable(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def test_read_header_rejects_invalid_real_files(real_data):
    for name, cause in ERRORS_BY_FILE_NAME.items():
        with pytest.raises(ScanError, match=f"{name} {cause}"):
            read_header(next(real_data.glob(f"formats/*/{name}")))


@pytest.mark.parametrize("suffix", [".las", ".laz", ".ply"])
def test_export_round_trips_real_files(valid_files, load, export, suffix):
    for path in valid_files:
        copy, classes = export(path, path.name + suffix, codes=(1, 64))
        original, exported = load(path), load(copy)
        np.testing.assert_array_equal(read_field(copy, "classification"), classes, path.name)
        np.testing.assert_array_equal(exported.usable, original.usable, path.name)
        for axis in "xyz":
            before, after = (read_field(file, axis)[original.usable] for file in (path, copy))
            np.testing.assert_allclose(after, before, rtol=0, atol=5.1e-5, err_msg=path.name)
        np.testing.assert_array_equal(exported.rgb, original.rgb, path.name)
        if suffix != ".ply":
            assert read_header(copy).crs_name == read_header(path).crs_name


def test_export_preserves_real_las_fields_and_records(valid_files, export):
    def list_records(las):
        all_records = [*las.vlrs, *(las.evlrs or ())]
        kept = [
            vlr for vlr in all_records if vlr.user_id != "copc" and vlr.record_id not in (4, 22204)
        ]
        return [(vlr.user_id, vlr.record_id, vlr.record_data_bytes()) for vlr in kept]

    for path in (path for path in valid_files if path.suffix in (".las", ".laz")):
        copy, _ = export(path)
        original, exported = laspy.read(path, laz_backend=laspy.LazBackend.Laszip), laspy.read(copy)
        assert (exported.header.version, list_records(exported)) == (
            original.header.version,
            list_records(original),
        ), path.name
        for name in set(original.point_format.dimension_names) - {"classification"}:
            np.testing.assert_array_equal(
                np.asarray(exported[name]), np.asarray(original[name]), path.name
            )


@pytest.mark.parametrize("codes", [(2, 31), (2, 200)])
@pytest.mark.parametrize("source", ["las", "ply"])
def test_pdal_reads_exported_laz(make_las, make_ply, export, cloud, tmp_path, source, codes):
    pdal, angles, flags = (
        require_executable("pdal"),
        np.arange(500) % 90 - 45,
        np.arange(500) % 3 == 0,
    )
    fields = {"scan_angle_rank": angles, "key_point": flags}
    path = make_las(prepare=lambda header: header.add_crs(CRS(25832)), **fields)
    copy, classes = export(path if source == "las" else make_ply(), "b.laz", codes=codes)
    options = ["--readers.las.use_eb_vlr=true", "--writers.text.precision=4"]
    subprocess.run([pdal, "translate", copy, tmp_path / "b.csv", *options], check=True)
    table = np.genfromtxt(tmp_path / "b.csv", delimiter=",", names=True)
    np.testing.assert_array_equal(table["Classification"], classes)
    np.testing.assert_allclose(table["Y"], cloud[:, 1], rtol=0, atol=1e-4)
    np.testing.assert_allclose(table["confidence"], np.linspace(0, 1, 500), atol=1e-4)
    if source == "las":
        np.testing.assert_allclose(table["ScanAngleRank"], angles, atol=0.004)
        np.testing.assert_array_equal(table["KeyPoint"], flags)
        info = json.loads(subprocess.check_output([pdal, "info", "--metadata", copy]))
        assert CRS(info["metadata"]["srs"]["horizontal"]).to_epsg() == 25832


@pytest.mark.parametrize("source", ["las", "ascii", ">"])
def test_cloudcompare_reads_exported_ply(make_las, make_ply, export, tmp_path, source):
    command = [
        require_executable("CloudCompare"),
        "-SILENT",
        "-NO_TIMESTAMP",
        "-C_EXPORT_FMT",
        "PLY",
    ]
    path = make_las() if source == "las" else make_ply(encoding=source)
    copy, classes = export(path, "b.ply", codes=(2, 200))
    command += ["-O", "-GLOBAL_SHIFT", "AUTO", copy, "-SAVE_CLOUDS", "FILE", tmp_path / "c.ply"]
    environment = os.environ | {"QT_QPA_PLATFORM": "offscreen", "HOME": str(tmp_path)}
    subprocess.run(command, check=True, capture_output=True, env=environment, timeout=120)
    assert b"CloudCompare" in (tmp_path / "c.ply").read_bytes()[:200]
    np.testing.assert_array_equal(read_field(tmp_path / "c.ply", "classification"), classes)
    assert PlyData.read(tmp_path / "c.ply")["vertex"]["scalar_confidence"][-1] == 1

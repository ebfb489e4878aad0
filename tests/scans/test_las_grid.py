"""A conversion to LAS moves no point by more than 0.1 mm, or raises ExportError."""

import laspy
import numpy as np
import pytest

from mpg.errors import ExportError
from mpg.scans.frame import ReadOptions

METRES_PER_DEGREE = np.array([111_320.0, 111_320.0, 1.0])  # metres per unit, at the equator
UTM_ORIGIN = [691_000.0, 5_336_000.0, 520.0]


def generate_points(origin, extent_metres, metres_per_unit):
    extent = np.array([extent_metres, extent_metres, min(extent_metres, 30)])
    return origin + np.random.default_rng(0).random((500, 3)) * extent / metres_per_unit


def measure_error_metres(copy, xyz, metres_per_unit):
    return np.linalg.norm((copy - xyz) * metres_per_unit, axis=1).max()


@pytest.mark.parametrize(
    ("origin", "extent_metres", "metres_per_unit", "declared_unit"),
    [
        ([11.5, 0.1, 520], 20, METRES_PER_DEGREE, None),
        ([-170.5, -1.2, 0], 300_000, METRES_PER_DEGREE, None),
        ([0, 0, 0], 500, METRES_PER_DEGREE, None),
        (UTM_ORIGIN, 20, 1, None),
        (UTM_ORIGIN, 480_000, 1, None),
        ([691, 5336, 0.5], 20, 1000, None),
        ([691, 5336, 0.5], 300_000, 1000, 1000),
        (UTM_ORIGIN, 400_000, 0.3048, 0.3048),
        ([0, 0, 0], 200_000, 0.001, 0.001),
    ],
)
def test_conversion_preserves_coordinates(
    make_ply, export, origin, extent_metres, metres_per_unit, declared_unit
):
    xyz = generate_points(origin, extent_metres, metres_per_unit)
    orientation = ReadOptions(metres_per_unit=declared_unit)
    copy = laspy.read(export(make_ply(xyz=xyz), "copy.laz", orientation=orientation)[0])
    assert measure_error_metres(copy.xyz, xyz, metres_per_unit) <= 1e-4
    assert not np.any(copy.withheld)


def test_conversion_preserves_named_longitude_and_latitude(export, tmp_path):
    xyz, path = generate_points([11.5, 48.1, 520], 50_000, METRES_PER_DEGREE), tmp_path / "scan.csv"
    np.savetxt(path, xyz, "%.12f", ",", header="longitude,latitude,height", comments="")
    copy = laspy.read(export(path, "copy.laz")[0])
    assert measure_error_metres(copy.xyz, xyz, METRES_PER_DEGREE) <= 1e-4


def test_conversion_uses_default_scale_for_rounded_coordinates(make_ply, export):
    xyz = generate_points([0, 0, 0], 50, 1).round(3)
    assert list(laspy.read(export(make_ply(xyz=xyz), "copy.laz")[0]).header.scales) == [1e-4] * 3


def test_conversion_uses_coarse_scale_when_lossless(make_ply, export):
    xyz = generate_points(UTM_ORIGIN, 3e6, 1).round(2)
    copy = laspy.read(export(make_ply(xyz=xyz), "copy.las")[0])
    assert measure_error_metres(copy.xyz, xyz, 1) < 1e-8


def test_conversion_preserves_distant_points(make_ply, export):
    xyz = generate_points(UTM_ORIGIN, 20, 1)
    xyz[:3, 0] += 400_000
    copy = laspy.read(export(make_ply(xyz=xyz), "copy.las")[0])
    assert measure_error_metres(copy.xyz, xyz, 1) <= 1e-4
    assert not np.any(copy.withheld)


def test_invalid_points_do_not_coarsen_the_grid(make_ply, export):
    xyz = generate_points([11.5, 48.1, 520], 20, METRES_PER_DEGREE)
    xyz[:3] = [[0, 0, 0], [0, 0, 0], [3e38, 3e38, 3e38]]
    copy = laspy.read(export(make_ply(xyz=xyz), "copy.las")[0])
    assert measure_error_metres(copy.xyz[3:], xyz[3:], METRES_PER_DEGREE) <= 1e-4
    assert np.flatnonzero(copy.withheld).tolist() == [0, 1, 2]
    np.testing.assert_array_equal(copy.original_x, xyz[:, 0])


@pytest.mark.parametrize(("metres_per_unit", "declared_unit"), [(1, None), (1000, 1000)])
def test_conversion_rejects_extent_beyond_32_bits(
    make_ply, export, tmp_path, metres_per_unit, declared_unit
):
    xyz = generate_points([0, 0, 0], 20, metres_per_unit)
    xyz[:50, 1] += 600_000 / metres_per_unit
    with pytest.raises(ExportError, match=r"scan.ply spans 600 km along y.* Export it as PLY"):
        export(make_ply(xyz=xyz), "copy.las", orientation=ReadOptions("z", declared_unit))
    assert not list(tmp_path.glob("out/*"))

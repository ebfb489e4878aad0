"""Every coordinate system becomes local metres with z up."""

import numpy as np
import pytest
from pyproj import CRS, Transformer

from mpg.errors import ScanError
from mpg.scans import ReadOptions, read_field, read_header
from mpg.scans.statistics import describe_inferred_frame

SITES = [(11.5, 48.1), (-122.3, 37.8), (151.2, -33.9), (-78.5, -0.3), (15.6, 78.2)]
TO_GEOGRAPHIC = Transformer.from_crs(4978, 4979, always_xy=True)


def create_building(size=(20, 10, 8)):
    """Return east, north and up in metres. The first three points mark the corner's axes."""
    xyz = np.random.default_rng(0).random((600, 3)) * size
    xyz[:3] = [[0, 0, 0], [size[0], 0, 0], [0, 0, size[2]]]
    return xyz


def convert_to_geocentric(xyz, site):
    transformer = Transformer.from_pipeline(
        f"+proj=pipeline +step +inv +proj=topocentric +ellps=WGS84 +lon_0={site[0]} "
        f"+lat_0={site[1]} +h_0=500"
    )
    return np.column_stack(transformer.transform(*xyz.T))


def convert_to_degrees(xyz, site):
    return np.column_stack(TO_GEOGRAPHIC.transform(*convert_to_geocentric(xyz, site).T))


def assert_upright_in_metres(scan, expected_xyz):
    offsets, expected = scan.xyz - scan.xyz[0], expected_xyz - expected_xyz[0]
    np.testing.assert_allclose(offsets[:, 2], expected[:, 2], atol=1e-3)
    np.testing.assert_allclose(np.hypot(*offsets.T[:2]), np.hypot(*expected.T[:2]), 2e-3, 1e-4)
    np.testing.assert_allclose(
        offsets, expected, atol=0.06 * np.abs(expected).max()
    )  # not mirrored


@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize("convert", [convert_to_degrees, convert_to_geocentric])
def test_undeclared_coordinates_become_upright_metres(make_ply, load, site, convert):
    file_xyz = convert(create_building(), site)
    scan = load(make_ply(xyz=file_xyz))
    assert_upright_in_metres(scan, create_building())
    tolerance = [1e-9, 1e-9, 1e-4] if scan.frame.is_geographic else 1e-4
    assert (np.abs(scan.frame.to_file(scan.xyz) - file_xyz) < tolerance).all()


def test_declared_geocentric_scan_on_equator_becomes_upright(make_las, load):
    xyz = convert_to_geocentric(create_building(), (32.5, 0.0))
    path = make_las(
        point_format=6, xyz=xyz, scales=[1e-5] * 3, prepare=lambda las: las.add_crs(CRS(4978))
    )
    assert_upright_in_metres(load(path), create_building())


def test_load_scan_detects_latitude_before_longitude(make_ply, load):
    xyz = convert_to_degrees(create_building(), (-122.3, 37.8))[:, [1, 0, 2]]
    assert_upright_in_metres(load(make_ply(xyz=xyz)), create_building())


@pytest.mark.parametrize("convert", [convert_to_degrees, convert_to_geocentric])
def test_adjacent_tiles_share_a_frame(make_ply, load, convert):
    west = create_building()
    east = west + np.array([20, 0, 0])  # its point 0 is point 1 of `west`
    first, second = (load(make_ply(xyz=convert(xyz, SITES[0]))) for xyz in (west, east))
    np.testing.assert_allclose(
        first.xyz[1] + first.frame.origin, second.xyz[0] + second.frame.origin, rtol=0, atol=1e-4
    )


def test_load_scan_detects_degrees_in_wide_terrain(make_ply, load):
    xyz = np.random.default_rng(0).random((20_000, 3)) * [0.2, 0.2, 0] + [11.4, 48, 500]
    xyz[:, 2] += 8 * np.sin(xyz[:, 0] * 20)
    assert np.ptp(load(make_ply(xyz=xyz)).bounds[:, 1]) == pytest.approx(22_500, rel=0.03)


@pytest.mark.parametrize(
    ("size", "position"),
    [
        ((5, 4, 3), (11, 48, 0)),  # a room
        ((0.05, 0.05, 0.08), (1, 1, 0)),  # an artefact
        ((0.3, 0.3, 12), (11, 48, 0)),  # a pole
        ((0.05, 0.05, 20), (0, 0, 0)),  # a drill core
        ((1.5, 1.5, 0), (40, 20, 0)),  # a floor
        ((20, 10, 8), (500_000, 6_358_500, 50)),  # UTM, one earth radius from its origin
    ],
)
def test_load_scan_leaves_metric_coordinates_unscaled(make_ply, load, size, position):
    xyz = create_building(size)
    scan = load(make_ply(xyz=xyz + position))
    np.testing.assert_allclose(scan.xyz - scan.xyz[0], xyz, atol=1e-5)


def test_load_scan_requires_explicit_unit_when_ambiguous(make_ply, load):
    xyz = create_building((0.1, 0.1, 30))
    path = make_ply(xyz=xyz + np.array([11, 48, 0]))
    with pytest.raises(ScanError, match=r"scan.ply .* degrees or metres.*--unit 1"):
        load(path)
    scan = load(path, orientation=ReadOptions(metres_per_unit=1))
    np.testing.assert_allclose(scan.xyz - scan.xyz[0], xyz, atol=1e-5)


@pytest.mark.parametrize(
    ("convert", "expected"), [(convert_to_degrees, "degree"), (convert_to_geocentric, "centred")]
)
def test_inferred_frame_is_described(make_ply, convert, expected):
    assert describe_inferred_frame(read_header(make_ply())) is None
    header = read_header(make_ply(xyz=convert(create_building(), SITES[0])))
    assert expected in describe_inferred_frame(header)


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:2994", "EPSG:26915+6360"])
def test_ply_export_keeps_coordinates_unit_and_crs(make_las, export, crs):
    xyz = convert_to_degrees(create_building(), SITES[0])
    source = make_las(
        point_format=6, xyz=xyz, scales=[1e-9, 1e-9, 1e-4], prepare=lambda h: h.add_crs(CRS(crs))
    )
    copy, _ = export(source, "copy.ply")
    assert read_header(copy).unit == read_header(source).unit
    assert CRS(read_header(copy).crs_wkt) == CRS(crs)
    for axis in "xyz":
        np.testing.assert_array_equal(read_field(copy, axis), read_field(source, axis))


@pytest.mark.parametrize(("count", "distance"), [(3, 1_000), (150, 150_000), (1, 3_000_000)])
def test_distant_points_are_usable_but_outside_the_core(make_ply, load, cloud, count, distance):
    cloud[:count, 0] += distance
    scan = load(make_ply(xyz=cloud))
    assert scan.usable.all()
    assert np.ptp(scan.core_bounds, axis=0).max() < 20
    assert np.ptp(scan.bounds[:, 0]) == pytest.approx(distance, abs=20)
    np.testing.assert_allclose(scan.frame.to_file(scan.xyz), cloud, rtol=0, atol=distance * 1e-7)


def test_orientation_json_keeps_the_version_1_keys():
    assert ReadOptions("y", 0.5).to_json() == {"up_axis": "y", "metres_per_unit": 0.5}
    assert ReadOptions.from_json({}) == ReadOptions()
    orientation = ReadOptions("x", None, ("y", "x", "z"))
    assert ReadOptions.from_json(orientation.to_json()) == orientation

import laspy
import numpy as np
import pytest

from mpg.demo import CLASSES, DemoClass, Street, write_demo
from mpg.demo.solids import ELLIPSOID, SolidsBuilder
from mpg.demo.street import ORIGIN, ROTATION
from mpg.scans import compute_fingerprint, read_header
from mpg.tables import read_classes, read_clicks


def read_street_coordinates(path):
    return (laspy.read(path).xyz - ORIGIN) @ ROTATION.T


def test_write_demo_writes_unlabelled_scan_and_correct_clicks(tmp_path):
    street = Street(20_000)
    demo = write_demo(tmp_path, street)
    las, truth = laspy.read(demo.scan), street.get_true_codes()
    assert not np.any(las.classification)
    assert read_header(demo.scan).crs_name == "WGS 84 / UTM zone 50N"
    codes = {row.name: row.code for row in read_classes(demo.classes)}
    clicks = read_clicks(demo.clicks)
    assert len(clicks) == 12 * len(CLASSES)
    for click in clicks:
        distances = np.linalg.norm(las.xyz - [click.x, click.y, click.z], axis=1)
        assert distances.min() < 1e-6
        assert truth[distances.argmin()] == codes[click.label]


@pytest.mark.parametrize("seed", range(8))
def test_small_street_has_every_class(seed):
    assert set(Street(3000, seed).get_true_codes()) == set(DemoClass)


@pytest.mark.parametrize("points", [1, 777, 900_001])
def test_write_produces_requested_point_count(tmp_path, points):
    assert read_header(Street(points).write(tmp_path / "a.las")).point_count == points


def test_write_is_deterministic_for_each_seed(tmp_path):
    fingerprints = [
        compute_fingerprint(Street(2000, seed).write(tmp_path / "a.laz")) for seed in (0, 0, 1)
    ]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_consecutive_tiles_adjoin(tmp_path):
    left, right = (
        read_street_coordinates(Street(5000, tile=tile).write(tmp_path / "a.las"))[:, 0]
        for tile in (0, 1)
    )
    assert left.max() == pytest.approx(right.min(), abs=0.1)


def test_windows_are_recessed_and_balconies_protrude(tmp_path):
    street = Street(30_000)
    _, depth, height = read_street_coordinates(street.write(tmp_path / "a.las")).T
    wall, window, balcony = (
        np.median(depth[(street.get_true_codes() == demo_class) & (height > 4.3)])
        for demo_class in (DemoClass.WALL, DemoClass.WINDOW, DemoClass.BALCONY)
    )
    assert balcony + 0.3 < wall < window - 0.15


def test_cast_rays_returns_nearest_solid():
    builder = SolidsBuilder()
    builder.add_solid(DemoClass.WALL, (0, 0, 0), (-5, 5), (10, 11), (-5, 5))
    builder.add_solid(DemoClass.CLUTTER, (0, 0, 0), (-1, 1), (4, 6), (-1, 1), ELLIPSOID)
    origins = np.array([[0.6, 0, 0], [0.9, 0, 0.9], [7, 0, 0]])
    forward = np.tile([1e-9, 1, 1e-9], (3, 1))
    hits, distances, normals = builder.build().cast_rays(origins, forward, np.zeros(3))
    assert hits.tolist() == [1, 0, -1]
    np.testing.assert_allclose(distances[:2], [4.2, 10])
    np.testing.assert_allclose(normals[:2], [[0.6, -0.8, 0], [0, -1, 0]], atol=1e-5)

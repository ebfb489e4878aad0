"""The camera, the level-of-detail grid and wall detection, tested without a window."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpg.progress import ignore_event
from mpg.scans import Frame, Scan
from mpg.scans.plane_detection import find_wall
from mpg_annotator.model.pointcloud.lod_grid import LEVEL_COUNT, load_lod_grid
from mpg_annotator.model.view.camera import Camera

UTM_ORIGIN = np.array([691_000.0, 5_336_000.0, 510.0])
cameras = st.builds(
    Camera,
    target=st.just(tuple(UTM_ORIGIN)),
    yaw=st.floats(-7, 7),
    pitch=st.floats(-1.5, 1.5),
    span=st.floats(5, 500),
    orthographic=st.booleans(),
)
positions = st.tuples(*[st.floats(-2, 2)] * 3).map(UTM_ORIGIN.__add__)
pixels = st.tuples(st.floats(0, 800), st.floats(0, 600))


def approximate_pixel(position, camera):
    return pytest.approx(camera.project_points(position)[0, :2], abs=0.01)


@given(cameras, positions, st.floats(-3, 3), st.floats(-3, 3))
def test_orbit_and_focus_keep_the_pivot_on_its_pixel(camera, position, yaw_change, pitch_change):
    for moved_camera in (
        camera.focus_on_position(position),
        camera.orbit_around(position, yaw_change, pitch_change),
    ):
        assert moved_camera.project_points(position)[0, :2] == approximate_pixel(position, camera)


@given(cameras, pixels, pixels, st.floats(0.2, 5))
def test_zoom_and_pan_follow_the_cursor(camera, start, end, factor):
    position = camera.unproject_pixel(start)
    assert start == approximate_pixel(position, camera.zoom_at(start, factor))
    assert end == approximate_pixel(position, camera.pan_between(start, end))


def create_scan(xyz, usable):
    bounds = np.array([xyz[usable].min(axis=0), xyz[usable].max(axis=0)])
    xyz = xyz.astype(np.float32)
    xyz.flags.writeable = usable.flags.writeable = False
    return Scan(Frame(UTM_ORIGIN), bounds, (0, 1), xyz, usable)


@given(st.integers(1, 3000), st.tuples(*[st.sampled_from([0, 0.01, 5, 900])] * 3))
def test_lod_grid_contains_each_usable_point_once(tmp_path_factory, point_count, extent):
    rng = np.random.default_rng(point_count)
    usable = np.append(True, rng.random(point_count - 1) < 0.9)
    scan = create_scan(rng.random((point_count, 3)) * extent, usable)
    grid = load_lod_grid(scan, tmp_path_factory.mktemp("cache") / "cells", "", ignore_event)
    point_indices = grid.get_point_indices(0, LEVEL_COUNT)
    assert np.array_equal(np.sort(point_indices), np.flatnonzero(usable))
    distances = np.linalg.norm(
        scan.xyz[point_indices] - np.repeat(grid.centres, grid.point_counts, axis=0), axis=1
    )
    assert distances.max() <= grid.radius * 1.001
    assert np.all(grid.spacings > 0)


def test_lod_levels_sample_uniformly_and_spacing_is_estimated(tmp_path):
    xyz = np.random.default_rng(0).random((200_000, 3)) * (20, 0, 10)
    xyz = xyz[np.argsort(xyz[:, 0])]
    grid = load_lod_grid(
        create_scan(xyz, np.ones(len(xyz), bool)), tmp_path / "cells", "", ignore_event
    )
    sample = grid.get_point_indices(0, grid.compute_level_count(1 / 16))
    assert np.histogram(xyz[sample, 0], 5)[0] == pytest.approx([2500] * 5, rel=0.1)
    assert grid.typical_spacing == pytest.approx(math.sqrt(200 / 200_000), rel=0.2)


@given(st.floats(0, math.pi))
def test_find_wall_ignores_ground_recesses_and_clutter(angle):
    rng = np.random.default_rng(0)
    parts = [
        ((20, 0.01, 9), 3000, 0),
        ((20, 0, 9), 900, 0.2),
        ((20, -8, 0), 5000, 0),
        ((20, -6, 3), 2000, 0),
    ]
    local_xyz = np.vstack(
        [rng.random((point_count, 3)) * size + (0, y, 0) for size, point_count, y in parts]
    )
    tangent, normal = (math.cos(angle), math.sin(angle), 0), (-math.sin(angle), math.cos(angle), 0)
    wall = find_wall(UTM_ORIGIN + local_xyz @ np.array([tangent, normal, (0, 0, 1)]))
    assert abs(wall.normal @ normal) > 0.99999
    assert abs((wall.position - UTM_ORIGIN) @ normal) < 0.02

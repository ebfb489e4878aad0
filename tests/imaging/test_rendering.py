"""Tests of cameras and of the software renderer."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpg.imaging.cameras import Camera
from mpg.imaging.rendering import BACKGROUND, render_points

RED, BLUE, SPACING = (1, 0, 0), (0, 0, 1), 0.04
ELEVATION = Camera(np.zeros(3), np.array([0.0, 1, 0]), (10, 10), 50, -3, 3)  # 2.8 m square


def create_square(half_side, y):
    x, z = np.meshgrid(*[np.arange(-half_side, half_side, SPACING)] * 2)
    return np.column_stack([x.ravel(), np.full(x.size, y), z.ravel()]).astype(np.float32)


def render_surfaces(*surfaces):
    xyz = np.concatenate([points for points, _ in surfaces])
    colours = np.concatenate([np.tile(colour, (len(points), 1)) for points, colour in surfaces])
    return render_points(ELEVATION, xyz, colours.astype(np.float32), SPACING)


def test_project_points_is_upright_and_not_mirrored():
    _, pixels, depths = ELEVATION.project_points(np.float32([[1, 2, 0.5]]))
    assert (*pixels[0], depths[0]) == (70 - 25, 70 + 50, 2)


@given(st.floats(0, 2 * np.pi), st.floats(-1.2, 1.2), st.booleans())
def test_camera_bounds_contain_every_visible_point(yaw, pitch, is_perspective):
    forward = np.array([np.cos(yaw) * np.cos(pitch), np.sin(yaw) * np.cos(pitch), np.sin(pitch)])
    camera = Camera(np.array([1.0, 2, 3]), forward, (8, 12), 60, 0.5, 4, is_perspective)
    xyz = np.random.default_rng(0).uniform(-8, 12, (50_000, 3)).astype(np.float32)
    visible = xyz[camera.project_points(xyz)[0]]
    assert len(visible) > 20
    assert (visible >= camera.bounds[0] - 1e-4).all() and (visible <= camera.bounds[1] + 1e-4).all()


@pytest.mark.parametrize("order", [1, -1])
def test_render_points_hides_what_lies_behind_a_surface(order):
    rendering = render_surfaces(
        *[(create_square(0.5, -1), RED), (create_square(1.5, 0), BLUE)][::order]
    )
    assert np.allclose(rendering.colours[50:90, 50:90], RED, atol=1e-4)
    assert np.allclose(rendering.colours[:35], BLUE, atol=1e-4)
    assert (rendering.depths[70, 70], rendering.depths[10, 10]) == (-1, 0)


def test_render_points_fills_small_holes_only():
    wall = create_square(1.5, 0)
    small, large = (np.abs(wall[:, ::2] - (x, 0)).max(axis=1) for x in (-0.8, 0.6))
    image = render_surfaces((wall[(small > 0.12) & (large > 0.5)], RED)).colours
    assert np.allclose(image[70, 30], RED) and np.allclose(image[70, 100], BACKGROUND)


def test_render_points_darkens_recesses_of_a_colourless_scan():
    wall = create_square(1.5, 0)
    wall[np.abs(wall[:, ::2]).max(axis=1) < 0.3, 1] = 0.3
    image = render_points(ELEVATION, wall, None, SPACING).colours
    assert image[70, 70, 0] < image[15, 15, 0] - 0.1


def test_render_points_draws_only_background_without_points():
    image = render_points(ELEVATION, np.empty((0, 3), np.float32), None, SPACING).colours
    assert (image == BACKGROUND).all()

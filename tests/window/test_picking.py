"""Tools select the points drawn under the cursor, at any scale factor and with any lighting."""

import os
import subprocess
import sys

import laspy
import numpy as np
import pytest

from mpg_annotator.model.rendering.picking import Hit


@pytest.mark.parametrize("eye_dome", [True, False])
def test_click_and_lasso_select_the_points_drawn_under_them(user, walls, eye_dome):
    user.open_paths(walls.path, classes=["wall"])
    user.scene.update_display(eye_dome=eye_dome)
    user.wait_until_idle()
    ratio = user.input_overlay.devicePixelRatioF()
    assert ratio == float(os.environ.get("QT_SCALE_FACTOR", ratio))
    frame = user.grab_frame()
    rows, columns = np.nonzero((frame[..., 0] > 150) & (frame[..., 1] < 40))
    red = np.column_stack([columns, rows]) / ratio

    user.click_pixels(red.mean(axis=0))
    (clicked,) = np.flatnonzero(user.get_labels())
    assert np.linalg.norm(walls.xyz[clicked] - (2, 0, 3.5)) < 0.15

    (left, top), (right, bottom) = red.min(axis=0) - 4, red.max(axis=0) + 4
    user.press_keys("L")
    user.drag_mouse([(left, top), (right, top), (right, bottom), (left, bottom)])
    is_labelled = user.get_labels() > 0
    assert is_labelled[walls.red_mask].all()
    assert not is_labelled[~(walls.front_mask & walls.select_rectangle(1.5, 2.5, 3, 4))].any()


@pytest.mark.parametrize("factor", ["1.5", "2"])
def test_selection_is_correct_at_other_scale_factors(factor):
    test_id = f"{__file__}::test_click_and_lasso_select_the_points_drawn_under_them"
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", test_id],
        env=os.environ | {"QT_SCALE_FACTOR": factor},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and "2 passed" in result.stdout, result.stdout + result.stderr


def test_click_between_front_wall_points_does_not_select_the_back_wall(user_at_walls, walls):
    user = user_at_walls
    user.press_keys("O")
    user.scroll_wheel(user.project_position(4, 0, 2.5), 9)
    assert 0.05 / user.scene.camera.metres_per_pixel > 25, "gaps must exceed the pick radius"
    user.click_pixels(*np.random.default_rng(0).uniform(80, 400, (25, 2)))
    clicked = np.flatnonzero(user.get_labels())
    assert len(clicked) > 15
    assert walls.front_mask[clicked].all()


def test_stray_points_do_not_catch_clicks_on_the_wall_behind_them(user, walls):
    scan = laspy.read(walls.path)
    stray_indices = np.flatnonzero(walls.back_mask)[::160]
    scan.Y[stray_indices] -= 3000
    scan.write(walls.path)
    user.open_paths(walls.path, classes=["wall"])
    user.press_keys("O", "Ctrl+1")
    stray_xyz = walls.xyz[stray_indices]
    is_inside = (np.abs(stray_xyz[:, [0, 2]] - (4, 2.5)) < (3.5, 1.5)).all(axis=1)
    for point_index, (x, _, z) in zip(stray_indices[is_inside], stray_xyz[is_inside]):
        assert user.scene.pick_point(user.project_position(x, 0, z)).point_index == point_index
        nearby_hit = user.scene.pick_point(user.project_position(x + 0.1, 0, z))
        assert nearby_hit.point_index != point_index


def test_new_marker_ignores_occlusion_until_the_camera_moves(user_at_walls, walls):
    user = user_at_walls
    point_index = int(np.linalg.norm(walls.xyz - (4, 1, 2), axis=1).argmin())
    user.input_overlay.tool.apply_to_point(Hit(user.scene.clouds[0], point_index))
    user.wait_until_idle()
    assert user.workspace.markers.visible_markers
    user.press_keys("Home")
    assert not user.workspace.markers.visible_markers


def test_hover_shows_survey_coordinates(user_at_walls):
    user = user_at_walls
    user.move_mouse(user.project_position(4, 0, 2))
    user.wait_until(
        lambda: (
            user.input_overlay.hovered_hit
            and abs(user.input_overlay.hovered_hit.position[2] - 512) < 0.1
        )
    )
    coordinates = [float(text) for text in dict(user.input_overlay.hover_details)["XYZ"].split()]
    assert coordinates == pytest.approx([691_004, 5_336_000, 512], abs=0.06)


def test_scale_factor_change_resizes_the_framebuffer(user_at_walls, monkeypatch):
    """Qt calls no `resizeGL` when only the scale changes."""
    user, canvas = user_at_walls, user_at_walls.window.viewer.canvas
    expected = user.grab_frame()
    with monkeypatch.context() as patch:
        patch.setattr(canvas, "devicePixelRatioF", lambda: 0.5)
        canvas.resizeGL(canvas.width(), canvas.height())
    assert np.array_equal(user.grab_frame(), expected)


def test_orthographic_view_draws_points_behind_the_eye_with_a_positive_near_plane(user_at_walls):
    user, camera = user_at_walls, user_at_walls.scene.camera
    user.workspace.camera_controller.set_camera(
        camera.with_target(camera.target + 2 * camera.distance * camera.forward)
    )
    user.wait_until_idle()
    red, green, _ = user.get_colour_at(user.project_position(2, 0, 3.5))
    assert red > 150 and green < 40
    renderer = user.window.viewer.canvas.GetRenderWindow().GetRenderers().GetFirstRenderer()
    assert renderer.GetActiveCamera().GetClippingRange()[0] > 0

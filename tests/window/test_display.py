"""Camera placement, colour modes, clipping, level of detail and screenshots."""

from dataclasses import replace

import numpy as np
import pytest
from PySide6.QtGui import QImage

from mpg_annotator.model.rendering.colour_modes import COLOUR_MODES


def get_drawn_indices(user):
    return np.concatenate([layer.point_indices for layer in user.scene.render_data.layers])


def test_scan_opens_upright_and_from_its_open_side(user, walls):
    user.open_paths(walls.path)
    assert user.scene.camera.forward[1] > 0.8
    red, green, _ = user.get_colour_at(user.project_position(2, 0, 3.5))
    assert red > 150 > green
    pixels = user.scene.camera.project_points(user.scene.clouds[0].outline_positions)[:, :2]
    assert ((pixels > 0) & (pixels < user.input_overlay.size().toTuple())).all()


def test_face_wall_key_aligns_the_camera_and_slab(user, walls):
    user.open_paths(walls.path)
    pixel = user.project_position(3, 0, 2)
    user.move_mouse(pixel)
    user.press_keys("F")
    assert user.scene.camera.orthographic
    assert user.scene.camera.forward == pytest.approx([0, 1, 0], abs=1e-3)
    assert user.project_position(3, 0, 2) == pytest.approx(pixel, abs=4), (
        "the point stays under the cursor"
    )
    assert np.array_equal(np.sort(get_drawn_indices(user)), np.flatnonzero(walls.xyz[:, 1] > -2))
    user.press_keys("F")
    assert len(get_drawn_indices(user)) == len(walls.xyz)
    assert not user.scene.camera.orthographic


def test_scalar_colour_modes_distinguish_different_values(user_at_walls):
    user = user_at_walls
    assert user.scene.colour_modes[: len(COLOUR_MODES)] == list(COLOUR_MODES)
    for name, first_point, second_point in [
        ("Intensity", (6, 3), (4, 3)),
        ("Depth from the wall", (6, 3), (4, 3)),
        ("Height", (4, 1), (4, 4)),
        ("user_data", (4, 1), (4, 4)),
    ]:
        user.scene.set_colour_mode(name)
        user.wait_until_idle()
        first_colour, second_colour = map(
            user.get_colour_at, user.project_wall_points(first_point, second_point)
        )
        assert np.abs(first_colour - second_colour).max() > 40, name
        assert user.scene.render_data.legends[0].title.startswith(name)


def test_normal_colour_mode_distinguishes_the_floor_from_the_wall(user, walls):
    user.open_paths(walls.path)
    user.scene.set_colour_mode("Normal")
    user.wait_until_idle()
    (layer,) = user.scene.render_data.layers
    is_blue = layer.appearance[:, 2] > layer.appearance[:, 0].astype(int) + 100
    assert is_blue[walls.floor_mask[layer.point_indices]].mean() > 0.9
    assert is_blue[walls.front_mask[layer.point_indices]].mean() < 0.05


def test_overlay_key_toggles_the_class_colours(user_at_walls):
    user, pixel = user_at_walls, user_at_walls.project_position(4, 0, 2)
    base_colour = user.get_colour_at(pixel)
    user.press_keys("G")
    user.click_pixels(pixel)
    user.window.panels["View"].sliders["opacity"].slider.setValue(100)
    user.wait_until_idle()
    assert user.get_colour_at(pixel) == pytest.approx(user.project.scheme[1].rgb, abs=6)
    user.press_keys("Q")
    assert user.get_colour_at(pixel) == pytest.approx(base_colour)


def test_noise_that_exports_keep_is_not_drawn_as_a_predicted_class(assisted_user, write_walls):
    user, walls = assisted_user, write_walls(codes=(0, 0, 7, 0))
    user.open_paths(walls.path, classes=("wall", "floor"))
    user.click_pixels(user.project_position(2, -2, 0))
    user.press_keys("1")
    user.click_pixels(user.project_position(4, 0, 2))
    user.wait_for_workers()
    user.wait_until(lambda: not user.scene.noise.is_busy)
    point_indices, drawn_codes = user.get_drawn_classes()
    assert np.array_equal(drawn_codes == -1, walls.pane_mask[point_indices])
    user.move_mouse(user.project_position(6, 0.15, 3))
    user.wait_until(lambda: "noise" in dict(user.input_overlay.hover_details).get("Class", ""))


def test_eye_dome_lighting_darkens_only_depth_edges(user_at_walls):
    user = user_at_walls
    shaded_frame = user.grab_frame()
    user.trigger_action("Eye-dome lighting")
    is_darker = (user.grab_frame() - shaded_frame).max(axis=2) > 15
    (left, top), (right, bottom) = np.array(user.project_wall_points((5, 4.1), (7, 1.9)), int)
    assert is_darker[top:bottom, left:right].sum() > 200
    assert not is_darker[top:bottom, left - 100 : left].any()


def test_clip_box_follows_its_sliders(user_at_walls, walls):
    user = user_at_walls
    user.move_mouse(user.project_position(4, 0, 2.5))
    user.press_keys("X")
    centre = user.scene.display.box.origin[0] - 691_000
    user.window.panels["View"].box_sliders[0].slider.setValue((-1.0, 0.5))
    user.wait_until_idle()
    x = walls.xyz[get_drawn_indices(user), 0]
    assert (x.min(), x.max()) == pytest.approx((centre - 1, centre + 0.5), abs=0.05)
    user.press_keys("Shift+H")
    assert len(get_drawn_indices(user)) == len(walls.xyz)


def test_isolate_key_shows_only_the_active_class(user_at_walls, walls):
    user = user_at_walls
    user.press_keys("G", "2")
    user.click_pixels(user.project_position(6, 0.15, 3))
    user.press_keys("I")
    assert np.array_equal(np.sort(get_drawn_indices(user)), np.flatnonzero(walls.pane_mask))
    user.press_keys("I")
    assert len(get_drawn_indices(user)) == len(walls.xyz)


def test_zoom_refines_a_subsampled_view_and_tools_select_every_point(
    user_at_walls, walls, monkeypatch
):
    user = user_at_walls
    monkeypatch.setattr("mpg_annotator.viewer.canvas.POINT_BUDGET_LIMITS", (3000, 3000))
    user.scene.set_point_budget(3000)
    user.press_keys("Home", "L")
    assert 2000 < len(get_drawn_indices(user)) < 4000
    user.drag_lasso(1, 3, 1, 4)
    assert user.get_labels()[
        walls.front_mask & walls.select_rectangle(1.05, 2.95, 1.05, 3.95)
    ].all()
    user.workspace.camera_controller.set_camera(replace(user.scene.camera, span=0.5))
    user.wait_until_idle()
    positions = user.scene.clouds[0].get_positions(slice(None))
    pixels = user.scene.camera.project_points(positions)[:, :2]
    visible_indices = np.flatnonzero(
        ((pixels > 0) & (pixels < user.input_overlay.size().toTuple())).all(axis=1)
    )
    assert len(visible_indices) > 100
    assert np.isin(visible_indices, get_drawn_indices(user)).all()


def test_hover_does_not_render_the_points_again(user_at_walls):
    user, frames = user_at_walls, []
    user.grab_frame()
    user.window.viewer.canvas.GetRenderWindow().AddObserver("EndEvent", lambda *_: frames.append(1))
    user.move_mouse(user.project_position(1, 0, 1))
    user.wait_until(
        lambda: (
            user.input_overlay.hovered_hit and user.input_overlay.hovered_hit.position[2] < 511.2
        )
    )
    user.wait_until_idle()
    assert not frames


def test_screenshot_contains_points_and_markers(user_at_walls, tmp_path):
    user = user_at_walls
    user.click_pixels(user.project_position(4, 0, 2))
    marker_pixels = user.scene.camera.project_points(
        user.scene.clouds[0].get_positions(user.project.get_labels(1).point_indices)
    )
    user.trigger_file_action("Save a picture…", tmp_path / "view.png")
    screenshot = QImage(str(tmp_path / "view.png"))
    red_pixel = map(int, user.project_position(2, 0, 3.5))
    assert screenshot.pixelColor(*red_pixel).getRgb()[:3] == (255, 0, 0)
    marker_pixel = map(int, marker_pixels[0, :2])
    assert screenshot.pixelColor(*marker_pixel).getRgb()[:3] == user.project.scheme[1].rgb

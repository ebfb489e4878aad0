"""The click, brush, lasso, rectangle and fill tools, with undo and camera navigation."""

import shutil
import threading

import numpy as np
import pytest
from PySide6.QtCore import Qt
from PySide6.QtTest import QTest

from mpg.project import Labels, Origin, Project, Stroke
from mpg.scans import read_field
from mpg.workflows.export import ExportOptions
from mpg_annotator.model.selection.point_selection import PREDICTED_POINTS

EDGE_TOLERANCE = 0.04  # metres: two pixels


def assert_rectangle_selected(selected_mask, walls, surface_mask, left, right, bottom, top):
    margins = np.array([1, -1, 1, -1]) * EDGE_TOLERANCE
    inner_mask = walls.select_rectangle(*np.add((left, right, bottom, top), margins))
    outer_mask = walls.select_rectangle(*np.subtract((left, right, bottom, top), margins))
    assert selected_mask[surface_mask & inner_mask].all()
    assert not selected_mask[~(surface_mask & outer_mask)].any()


def test_click_labels_one_point_and_shows_a_marker_and_count(user_at_walls, walls):
    user = user_at_walls
    user.press_keys("2")
    user.click_pixels(user.project_position(6, 0.15, 3))
    (point,) = np.flatnonzero(user.get_labels())
    assert walls.pane_mask[point] and user.get_labels()[point] == 2
    assert user.workspace.markers.visible_markers[0].point_indices.tolist() == [point]
    panel = user.window.panels["Classes"]
    assert [panel.tree.topLevelItem(row).text(2) for row in (0, 1)] == ["0", "1"]
    assert panel.click_meter.count_text == "1 click"
    assert panel.click_meter.percent_text == "0.0040% of points"
    assert panel.notice_label.text() == "wall cannot be predicted until clicked."
    user.press_keys("Ctrl+2")
    assert not user.workspace.markers.visible_markers, "from behind, the back wall hides it"


def test_drag_orbits_around_the_pressed_point_without_labelling(user_at_walls):
    user = user_at_walls
    start, before = user.project_position(2, 0, 3.5), user.scene.camera
    user.drag_mouse([start, start + 20, start + 60])
    assert user.scene.camera.yaw != before.yaw
    assert user.scene.camera.pitch > before.pitch
    assert user.project_position(2, 0, 3.5) == pytest.approx(start, abs=2)
    assert not user.get_labels().any()


def test_click_on_the_background_shows_a_message(user_at_walls):
    user_at_walls.click_pixels((4, 4))
    assert not user_at_walls.get_labels().any()
    assert user_at_walls.window.toast.text_label.text() == "There is no point there."


def test_eraser_removes_the_nearest_marker(user_at_walls):
    user = user_at_walls
    user.click_pixels(*user.project_wall_points((2, 2), (4, 2)))
    user.press_keys("E")
    user.click_pixels(user.project_position(2, 0, 2) + 6)
    assert len(user.project.get_labels(1)) == 1
    user.press_keys("Ctrl+Z")
    assert len(user.project.get_labels(1)) == 2


def test_lasso_selects_occluded_points_only_in_through_mode(user_at_walls, walls):
    user = user_at_walls
    user.press_keys("L")
    user.drag_lasso(1, 3, 1, 4)
    assert_rectangle_selected(user.get_labels() == 1, walls, walls.front_mask, 1, 3, 1, 4)
    user.press_keys("T", "2")
    user.drag_lasso(1, 3, 1, 4)
    assert_rectangle_selected(
        user.get_labels() == 2, walls, walls.front_mask | walls.back_mask, 1, 3, 1, 4
    )


def test_polygon_survives_camera_moves_between_vertices(user_at_walls, walls):
    user = user_at_walls
    user.press_keys("L")
    user.click_pixels(*user.project_wall_points((1, 1), (3, 1)))
    user.drag_mouse([(200, 200), (230, 190), (260, 180)], Qt.MouseButton.RightButton)
    user.scroll_wheel(user.project_position(2, 0, 2), 1)
    user.click_pixels(*user.project_wall_points((3, 3), (1, 3)))
    assert not user.get_labels().any()
    user.press_keys("Return")
    assert_rectangle_selected(user.get_labels() == 1, walls, walls.front_mask, 1, 3, 1, 3)


def test_rectangle_selects_the_points_between_its_corners(user_at_walls, walls):
    user_at_walls.press_keys("R")
    user_at_walls.drag_mouse(user_at_walls.project_wall_points((3, 1), (2, 2), (1, 4)))
    assert_rectangle_selected(user_at_walls.get_labels() == 1, walls, walls.front_mask, 1, 3, 1, 4)


def test_escape_cancels_a_polygon(user_at_walls):
    user = user_at_walls
    user.press_keys("L")
    user.click_pixels(*user.project_wall_points((1, 1), (3, 1), (3, 3)))
    user.press_keys("Escape", "Return")
    assert not user.get_labels().any()


def test_brush_selects_the_points_within_its_radius(user_at_walls, walls):
    user = user_at_walls
    user.press_keys("B", "]")
    radius = user.workspace.editor.settings.radius * user.scene.camera.metres_per_pixel
    user.drag_mouse(user.project_wall_points((1, 2), (2, 2), (4, 2)))
    x, _, z = walls.xyz.T
    distances = np.hypot(x - x.clip(1, 4), z - 2)
    selected_mask = user.get_labels() == 1
    assert selected_mask[walls.front_mask & (distances < radius - EDGE_TOLERANCE)].all()
    assert not selected_mask[~walls.front_mask | (distances > radius + EDGE_TOLERANCE)].any()


def test_fill_stops_at_the_boundary_of_a_plane(user_at_walls, walls):
    user = user_at_walls
    user.press_keys("G", "2")
    user.click_pixels(user.project_position(6.3, 0.15, 3.2))
    assert np.array_equal(user.get_labels() == 2, walls.pane_mask)
    user.press_keys("1")
    user.click_pixels(user.project_position(3, 0, 1))
    above_the_floor = walls.xyz[:, 2] > 0.3
    assert (user.get_labels()[walls.front_mask & above_the_floor] == 1).all()
    assert not (user.get_labels()[~walls.front_mask] == 1).any()


@pytest.mark.parametrize("key", "CBLRG")
def test_camera_navigation_works_with_every_tool(user_at_walls, key):
    user = user_at_walls
    user.press_keys(key)
    yaw, centre_pixel = user.scene.camera.yaw, user.project_position(4, 0, 2.5)
    user.drag_mouse(
        [centre_pixel, centre_pixel + 15, centre_pixel + 30], Qt.MouseButton.RightButton
    )
    assert user.project_position(4, 0, 2.5) == pytest.approx(centre_pixel + 30, abs=1)
    user.drag_mouse(
        [centre_pixel, centre_pixel + 15, centre_pixel + 30],
        modifier=Qt.KeyboardModifier.ControlModifier,
    )
    assert user.scene.camera.yaw < yaw
    assert not user.get_labels().any()


def test_hidden_and_clipped_points_are_not_selected(user_at_walls, walls):
    user = user_at_walls
    user.press_keys("G", "2")
    user.click_pixels(user.project_position(6, 0.15, 3))
    user.scene.set_class_visible(2, False)
    user.scene.update_display(slab_shown=True, slab=(-0.5, 0.05))
    user.press_keys("L", "T", "1")
    user.drag_lasso(-0.2, 8.2, -0.2, 5.2)
    assert np.array_equal(user.get_labels(), walls.front_mask + 2 * walls.pane_mask)


def test_hidden_class_does_not_occlude(user_at_walls, walls):
    user = user_at_walls
    user.press_keys("G")
    user.click_pixels(user.project_position(3, 0, 1))
    tree = user.window.panels["Classes"].tree
    user.click_pixels(
        tree.visualRect(tree.model().index(0, 4)).center().toTuple(), widget=tree.viewport()
    )
    assert user.get_colour_at(user.project_position(3, 0, 1))[2] > 150, "the blue wall shows"
    user.press_keys("C", "2")
    user.click_pixels(user.project_position(3, 0, 1))
    assert walls.back_mask[user.get_labels() == 2].tolist() == [True]


@pytest.mark.parametrize(("source", "x_range"), [(1, (2, 3)), (PREDICTED_POINTS, (3, 4))])
def test_source_filter_limits_the_selection(user_at_walls, walls, source, x_range):
    user = user_at_walls
    user.press_keys("L")
    user.drag_lasso(1, 3, 1, 4)
    user.workspace.editor.update_settings(source=source, class_id=2)
    user.drag_lasso(2, 4, 1, 4)
    assert_rectangle_selected(user.get_labels() == 2, walls, walls.front_mask, *x_range, 1, 4)


def test_stroke_keeps_clicks_of_the_same_class(user_at_walls):
    user = user_at_walls
    user.click_pixels(user.project_position(2, 0, 2))
    user.press_keys("2")
    user.click_pixels(user.project_position(2, 0, 3))
    user.press_keys("L")
    user.drag_lasso(1, 3, 1, 4)
    assert user.project.get_labels(1).clicks.class_id.tolist() == [2]


def test_undo_waits_for_a_pending_lasso(user_at_walls):
    user = user_at_walls
    user.click_pixels(user.project_position(5, 0, 1))
    user.press_keys("L")
    user.drag_lasso(1, 3, 1, 4, wait=False)
    user.press_keys("Ctrl+Z")
    assert user.project.get_labels(1).origin.tolist() == [Origin.CLICK]


def test_edits_among_many_labels_are_computed_off_the_gui_thread(user_at_walls, monkeypatch):
    user, threads, with_changes = user_at_walls, set(), Labels.with_changes

    def record_thread(*arguments):
        threads.add(threading.current_thread())
        return with_changes(*arguments)

    monkeypatch.setattr(Labels, "with_changes", record_thread)
    monkeypatch.setattr("mpg_annotator.model.controllers.editor.MAX_GUI_THREAD_LABELS", 100)
    user.press_keys("L")
    user.drag_lasso(1, 3, 1, 4)
    user.press_keys("Ctrl+Z")
    assert not user.get_labels().any()
    user.press_keys("Ctrl+Y", "C", "2")
    user.click_pixels(user.project_position(5, 0, 1))
    labels = user.project.get_labels(1)
    assert labels.class_counts[1] > 100 and labels.clicks.class_id.tolist() == [2]
    assert threads and threading.main_thread() not in threads


def test_stroke_and_export_see_the_result_of_a_pending_undo(user_at_walls, tmp_path, monkeypatch):
    user, workspace = user_at_walls, user_at_walls.workspace
    monkeypatch.setattr("mpg_annotator.model.controllers.editor.MAX_GUI_THREAD_LABELS", 0)
    user.press_keys("L")
    user.drag_lasso(1, 3, 1, 4)
    expected, mask = user.get_labels() > 0, np.ones(user.scene.depth_buffer.depths.shape, bool)
    workspace.editor.undo()
    workspace.editor.apply_mask(mask)
    workspace.import_export.export_scans(tmp_path / "output", ExportOptions(), None)
    user.wait_until_idle()
    is_labelled = user.get_labels() > 0
    assert is_labelled[expected].all() and is_labelled.sum() > expected.sum()
    (path,) = (tmp_path / "output").glob("*.las")
    assert np.array_equal(read_field(path, "classification") > 0, is_labelled)


def test_pending_edit_survives_an_edit_that_bypasses_the_queue(user_at_walls):
    user = user_at_walls
    user.workspace.editor.record_strokes("Paint", lambda: [Stroke(1, [5, 6], 1, Origin.STROKE)])
    user.workspace.editor._executor._running[0].result()
    user.project.click(1, 7, 2)
    user.wait_until_idle()
    assert user.project.get_labels(1).class_id.tolist() == [1, 1, 2]


def test_closing_commits_a_pending_lasso(user_at_walls):
    user, directory = user_at_walls, user_at_walls.project.paths.root
    user.press_keys("L")
    user.drag_lasso(1, 3, 1, 4, wait=False)
    user.window.close()
    with Project(directory) as project:
        assert len(project.get_labels(1)) > 2000


def test_each_edit_is_saved_immediately_and_is_one_undo_step(user_at_walls, walls, tmp_path):
    user, classes = user_at_walls, user_at_walls.workspace.classes

    def get_state(project):
        labels = project.get_labels(1)
        return labels.point_indices.tolist(), labels.class_id.tolist(), project.scheme.classes

    states = [get_state(user.project)]
    for index, (keys, gesture) in enumerate(
        [
            ("C1", lambda: user.click_pixels(user.project_position(4, 0, 4))),
            ("B2", lambda: user.drag_mouse(user.project_wall_points((1, 1), (3, 1)))),
            ("L1", lambda: user.drag_lasso(2, 4, 0.5, 2)),
            ("R2", lambda: user.drag_mouse(user.project_wall_points((1, 3), (2, 4)))),
            ("G2", lambda: user.click_pixels(user.project_position(6, 0.15, 3))),
            ("BE", lambda: user.drag_mouse(user.project_wall_points((3, 1), (3, 2)))),
            ("", lambda: classes.add_class("door")),
            ("", lambda: classes.update_class(1, name="brick", colour="#123456")),
            ("", lambda: classes.merge_classes(2, into=3)),
            ("", lambda: classes.delete_class(1)),
        ]
    ):
        user.press_keys(*keys)
        gesture()
        user.wait_until_idle()
        states.append(get_state(user.project))
        assert states[-1] != states[-2]
        crash_copy = tmp_path / f"killed-{index}"
        crash_copy.mkdir()
        for file in user.project.paths.root.glob("project.sqlite*"):
            shutil.copy(file, crash_copy)
        with Project(crash_copy) as recovered:
            assert get_state(recovered) == states[-1]
    for expected in reversed(states[:-1]):
        user.press_keys("Ctrl+Z")
        assert get_state(user.project) == expected
    for expected in states[1:]:
        user.press_keys("Ctrl+Shift+Z")
        assert get_state(user.project) == expected


@pytest.mark.parametrize("key", ["B", "L", "R", "C"])
def test_drag_interrupted_by_a_dialog_is_cancelled(user_at_walls, key):
    user, window = user_at_walls, user_at_walls.window.windowHandle()
    pixels = user.project_wall_points((1, 1), (3, 1), (3, 3), (5, 4))
    user.press_keys(key)
    QTest.mousePress(window, Qt.MouseButton.LeftButton, pos=user._map_to_window(pixels[0]))
    user.move_mouse(pixels[1])
    user.move_mouse(pixels[2])
    user.press_keys("F2")
    QTest.mouseRelease(user.wait_for_dialog().windowHandle(), Qt.MouseButton.LeftButton)
    user.wait_for_dialog().reject()
    user.activate_window()
    camera = user.scene.camera
    user.move_mouse(pixels[3])
    assert user.scene.camera == camera
    user.click_pixels(pixels[3])
    assert np.count_nonzero(user.get_labels()) < 150, "one dab of the brush"


def test_horizontal_scroll_does_not_move_the_camera(user_at_walls):
    camera = user_at_walls.scene.camera
    user_at_walls.scroll_wheel(user_at_walls.project_position(4, 0, 2), 0)
    assert user_at_walls.scene.camera is camera

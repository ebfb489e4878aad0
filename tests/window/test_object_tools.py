"""The Object tool, with the real model and without it, and the Repeats tool."""

import laspy
import numpy as np
from PySide6.QtCore import Qt

from mpg.imaging.weights import SAM2

SHIFT, CONTROL = Qt.KeyboardModifier.ShiftModifier, Qt.KeyboardModifier.ControlModifier


def compute_iou(first, second):
    return (first & second).sum() / (first | second).sum()


def choose_object_tool(user):
    user.press_keys("W")
    user.wait_until(lambda: user.workspace.object_selection.encoding_progress is None)


def test_object_tool_previews_selects_and_refines_in_one_undo_step(
    user_at_walls, walls, monkeypatch
):
    # As in a project with many labels, each undo is pending while the refinement is queued.
    monkeypatch.setattr("mpg_annotator.model.controllers.editor.MAX_GUI_THREAD_LABELS", 0)
    user, controller = user_at_walls, user_at_walls.workspace.object_selection
    undo_stack = user.project.history.undo_stack
    choose_object_tool(user)
    assert not user.warning_text
    edit_count = len(undo_stack)
    red_pixel, pane_pixel = user.project_wall_points((2, 3.5), (6, 3))

    user.move_mouse(pane_pixel)
    user.wait_until(lambda: controller.hovered)
    assert controller.hovered.covers_pixel(pane_pixel + 10) and not user.get_labels().any()
    user.click_pixels(pane_pixel)
    assert compute_iou(first_labels := user.get_labels() > 0, walls.pane_mask) > 0.8
    assert not user.get_labels()[walls.back_mask].any()

    user.press_keys("Tab")
    assert controller.last_selection.candidate_index == 1
    assert (first_labels != (user.get_labels() > 0)).any()
    assert len(undo_stack) == edit_count + 1
    user.press_keys("Ctrl+Z")
    assert not user.get_labels().any()

    user.move_mouse(red_pixel)
    user.click_pixels(red_pixel)  # The square has no relief, so only the model can find it.
    assert compute_iou(user.get_labels() > 0, walls.red_mask) > 0.5
    assert user.get_labels()[walls.red_mask].mean() > 0.9
    user.drag_mouse([user.project_position(4, 0, 1)], modifier=SHIFT)
    assert user.get_labels()[walls.front_mask].mean() > 0.5
    assert user.get_labels()[walls.red_mask].mean() > 0.9
    assert len(undo_stack) == edit_count + 1


def test_object_tool_selects_connected_regions_without_weights(
    user_at_walls, walls, monkeypatch, tmp_path
):
    user = user_at_walls
    monkeypatch.setenv(SAM2.directory_variable, str(tmp_path))
    choose_object_tool(user)
    assert SAM2.directory_variable in user.warning_text
    user.press_keys("Escape")
    red_pixel, pane_pixel = user.project_wall_points((2, 3.5), (6, 3))
    user.click_pixels(red_pixel)
    user.drag_mouse([pane_pixel], modifier=SHIFT)
    assert compute_iou(user.get_labels() > 0, walls.red_mask | walls.pane_mask) > 0.7
    user.drag_mouse([red_pixel], modifier=CONTROL)
    assert compute_iou(user.get_labels() > 0, walls.pane_mask) > 0.7
    user.press_keys("E")
    user.click_pixels(pane_pixel)
    assert user.get_labels().sum() < 0.2 * walls.pane_mask.sum()


def test_repeats_are_toggled_rejected_and_accepted_in_one_undo_step(user, walls):
    scan = laspy.read(walls.path)
    panes = [walls.front_mask & walls.select_rectangle(x, x + 1, 0.5, 1.7) for x in (1, 3.5, 6)]
    scan.y += 0.2 * np.any(panes, axis=0)
    scan.write(walls.path)
    user.open_paths(walls.path, classes=("wall", "window"))
    user.face_front_wall()
    user.press_keys("2", "L", "Ctrl+L")
    assert user.window.toast.text_label.text().startswith("Label one object first")
    clicked_point = int(np.flatnonzero(panes[1])[panes[1].sum() // 2])
    user.project.click(1, clicked_point, 1)
    user.drag_lasso(1, 2, 0.5, 1.7)
    example_labels = user.get_labels()

    user.press_keys("1", "Ctrl+L")
    highlighted = user.scene.display.highlight.point_indices[1]
    assert np.isin(np.flatnonzero(panes[1] | panes[2]), highlighted).mean() > 0.8
    user.press_keys("Escape")
    assert user.scene.display.highlight is None and (user.get_labels() == example_labels).all()

    user.press_keys("Ctrl+L")
    user.click_pixels(user.project_position(6.5, 0.2, 1.1))
    user.press_keys("Return")
    assert (user.get_labels()[panes[1]] == 2).mean() > 0.8
    assert user.get_labels()[clicked_point] == 1
    assert not user.get_labels()[panes[2] | walls.back_mask].any()
    assert user.workspace.editor.settings.tool == "Lasso" and user.scene.display.highlight is None
    user.press_keys("Ctrl+Z")
    assert (user.get_labels() == example_labels).all()

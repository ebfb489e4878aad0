"""Finish mode, class locks and the review of a file's field, with real mouse events and workers."""

import time

import laspy
import numpy as np
import pytest
from PySide6.QtCore import Qt
from PySide6.QtTest import QTest

from mpg.errors import LabelError
from mpg.project import Edit, Origin, Scheme, Stroke
from mpg.workflows import assistant, finishing
from mpg_annotator.model.controllers.clean_up import ABSORPTION_TITLE
from mpg_annotator.model.controllers.repeats import find_example_stroke
from mpg_annotator.model.overlays import CHANGES_OVERLAY, DISAGREEMENTS_OVERLAY
from mpg_annotator.model.scan_import.class_policy import ClassUsage
from mpg_annotator.model.scan_import.import_edits import create_import_edit
from mpg_annotator.panels.classes import LOCK_COLUMN


def get_class_ids(user):
    return user.project.labelling(1).class_id


def click_lock(user, row):
    tree = user.window.panels["Classes"].tree
    centre = tree.visualRect(tree.model().index(row, LOCK_COLUMN)).center()
    user.click_pixels((centre.x(), centre.y()), widget=tree.viewport())


def test_strokes_locks_and_finish_mode_keep_the_other_points(assisted_user, walls, monkeypatch):
    user = assisted_user
    user.open_paths(walls.path, classes=("wall", "window"))
    user.face_front_wall()
    user.press_keys("1")
    user.click_pixels(*user.project_wall_points((1, 1), (4, 4), (7.5, 1), (4, 1)))
    user.press_keys("2")
    user.click_pixels(*user.project_wall_points((6, 3), (5.7, 2.6)))
    user.wait_for_workers()
    predicted = get_class_ids(user)

    user.press_keys("L")
    user.drag_lasso(2.5, 3.5, 0.5, 2)
    user.wait_for_workers()
    painted = get_class_ids(user)
    assert (painted != predicted).any() and user.get_labels()[painted != predicted].all()

    user.press_keys("C")
    user.click_pixels(*user.project_wall_points((2, 3.5)))
    user.wait_for_workers()
    assert np.count_nonzero(get_class_ids(user) != painted) > 1
    user.press_keys("Ctrl+G")
    assert user.scene.render_data.legends[0].title == CHANGES_OVERLAY
    assert user.scene.render_data.legends[0].swatches
    with monkeypatch.context() as patch:  # no automatic run starts while the changes are shown
        patch.setattr(assistant, "AUTO_TRAIN_DELAY", 0)
        user.workspace.session.set_auto_train(True)
        user.wait_for_workers()
        assert not (user.workspace.training.is_running or user.workspace.training.has_model)
        user.workspace.session.set_auto_train(False)
    user.trigger_action("Revert the last relabelling")
    user.wait_for_workers()
    assert user.workspace.finish.is_active
    frozen = get_class_ids(user)
    assert np.count_nonzero(frozen != painted) <= 1
    points, codes = user.get_drawn_classes()
    assert np.array_equal(codes == user.project.scheme[2].code, frozen[points] == 2)

    click_lock(user, 1)
    user.press_keys("1")
    user.click_pixels(*user.project_wall_points((6.3, 3.4)))
    assert "window is locked" in user.warning_text
    editor = user.workspace.editor
    editor.update_settings(tool="Lasso", source=2)
    user.window.toast.text_label.clear()
    user.drag_lasso(5.5, 6.5, 2.5, 3.5)
    assert "window is locked" in user.warning_text
    assert np.array_equal(get_class_ids(user), frozen)
    user.press_keys("Ctrl+Z", "Ctrl+F")
    assert (
        not user.workspace.finish.is_active and not user.workspace.session.snapshot.locked_class_ids
    )

    user.press_keys("C")
    user.wait_for_workers()
    editor.apply_selection(lambda _: time.sleep(1) or iter(()))  # delays the next two edits
    user.workspace.finish.set_active(True)
    user.click_pixels(*user.project_wall_points((6.1, 3.2)))
    assert len(user.project.history.undo_stack[-1].strokes[0].point_indices) > 1


def test_space_and_enter_correct_a_wrong_region_of_a_reviewed_field(
    assisted_user, write_walls, tmp_path
):
    user, walls = assisted_user, write_walls(codes=(6, 6, 6, 2))
    is_wrong = walls.front_mask & walls.select_rectangle(3.15, 3.85, 2.15, 2.85)
    codes = np.where(walls.floor_mask | is_wrong, 11, 10)
    scan = laspy.read(walls.path)
    scan.user_data = codes
    scan.write(walls.path)
    walls.path.with_name("legend.csv").write_text("code,name\n10,facade\n11,pavement\n")
    user.controller.open_paths([walls.path])
    dialog = user.wait_for_dialog()
    QTest.keyClicks(dialog.field_combo, "user_data", Qt.KeyboardModifier.NoModifier)
    user.wait_until(lambda: {source.code for source in dialog.name_combos} == {10, 11})
    assert [combo.currentText() for combo in dialog.name_combos.values()] == ["facade", "pavement"]
    user.click_in_dialog(dialog.usage_buttons[ClassUsage.REVIEW])
    user.submit_dialog(dialog)
    user.window.viewer.setFocus()
    user.wait_for_workers()
    assert np.array_equal(get_class_ids(user) + 9, codes)

    user.press_keys("Ctrl+G")
    assert user.scene.render_data.legends[0].title == DISAGREEMENTS_OVERLAY
    user.press_keys("Space")
    assert is_wrong[user.workspace.review.question.point_index]
    user.press_keys("Return", "Escape")
    user.wait_for_workers()
    assert user.export_scans(tmp_path / "out") == []
    is_changed = laspy.read(tmp_path / "out" / walls.path.name).classification != codes
    assert not is_changed[~is_wrong].any() and is_changed[is_wrong].mean() > 0.8

    user.window.viewer.setFocus()
    user.press_keys("Ctrl+Z")
    assert np.array_equal(get_class_ids(user) + 9, codes)
    user.face_front_wall()
    user.press_keys("1")
    user.click_pixels(*user.project_wall_points((3.5, 2.5)))
    assert np.mean(get_class_ids(user)[is_wrong] == 1) > 0.8

    finishing.set_class_locked(user.project, 1, True)
    policy, prompts = user.workspace.existing_classes.policy, []
    user.workspace.existing_classes.read_prompt([1], "user_data", prompts.append)
    user.wait_until(lambda: prompts)
    with pytest.raises(LabelError, match="is locked"):
        user.workspace.existing_classes.ignore_classes(prompts[0])
    with pytest.raises(LabelError, match="is locked"):
        create_import_edit(user.project, "Remove", [1])
    assert policy.usage is ClassUsage.REVIEW and user.workspace.finish.is_active


def test_repeats_take_the_last_single_object_as_example_with_its_merged_class():
    scheme = Scheme().adding("wall").adding("pane").adding("window").adding("sign")
    edits = [
        Edit(title, (Stroke(1, [index], class_id, origin),))
        for index, (title, class_id, origin) in enumerate(
            [
                ("Lasso pane", 2, Origin.STROKE),
                ("Repeats pane", 2, Origin.STROKE),
                (ABSORPTION_TITLE, 1, Origin.ACCEPTED),
                ("Lasso sign", 4, Origin.STROKE),
            ]
        )
    ]
    example = find_example_stroke(edits, scheme.merging(2, into=3).removing(4), {1})
    assert (example.point_indices.tolist(), example.class_id) == ([0], 3)

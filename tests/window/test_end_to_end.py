"""End-to-end workflows in the window, mostly with real preview and training workers."""

import os
import signal
import sys
import threading
from types import SimpleNamespace

import laspy
import numpy as np
import pytest

from mpg.project import Origin
from mpg.workflows import assistant
from mpg.workflows.events import Suggested, Suggestion, SuspectClick, TrainingStarted
from mpg_annotator.model.overlays import OVERLAYS


def set_training_steps(user, steps):
    user.workspace.session.update_training_options(steps=steps)


@pytest.fixture
def user_with_preview(assisted_user, walls):
    """Return a `User` who has clicked the wall and the floor and waited for the preview."""
    user = assisted_user
    user.open_paths(walls.path, classes=("wall", "floor"))
    user.press_keys("1")
    user.click_pixels(*user.project_wall_points((1, 2), (4, 4), (4, 1)))
    user.press_keys("2")
    user.click_pixels(user.project_position(2, -2, 0), user.project_position(6, -1.5, 0))
    user.wait_for_workers()
    return user


def test_open_click_train_export_and_reopen_keep_the_displayed_classes(
    user_with_preview, walls, write_walls, tmp_path
):
    user = user_with_preview
    preview_ids = user.project.labelling(1).class_id
    assert (preview_ids[walls.front_mask] == 1).mean() > 0.9
    assert (preview_ids[walls.floor_mask] == 2).mean() > 0.9

    set_training_steps(user, 12)
    user.window.docks["Training"].raise_()
    user.press_keys("Ctrl+T")
    assert user.find_action("Train").isChecked()
    user.press_keys("1")
    user.click_pixels(user.project_position(7, 0, 1))  # during training
    user.wait_for_workers()
    panel = user.window.panels["Training"]
    assert not user.warning_text
    assert not user.find_action("Train").isChecked()
    assert panel.device_label.text().startswith("Device: ")
    assert panel.status_label.text() == "There are new labels to learn."
    user.wait_until(lambda: panel.plots is not None)
    assert all(len(curve.getData()[0]) for curve in (panel.plots.loss_curve, panel.plots.plf_curve))

    for name in OVERLAYS:
        user.scene.update_display(overlay=name)
        user.wait_until_idle()
        legend = user.scene.render_data.legends[0]
        assert legend.title == name and "trained" not in legend.note
    sliders = user.window.panels["View"].sliders
    for name, setting, permissive_value in (
        ("PPF", "ppf_threshold", 0),
        ("PLF", "plf_entropy_limit", 100),
    ):
        kept_percentages = []
        for value in (permissive_value, 100 - permissive_value):
            user.scene.update_display(overlay=f"{name} pseudo-labels")
            sliders[setting].slider.setValue(value)
            user.wait_until_idle()
            kept_percentages.append(int(user.scene.render_data.legends[0].note.partition("%")[0]))
        assert kept_percentages[0] > 50 and kept_percentages[1] < kept_percentages[0]
    user.move_mouse(user.project_position(5, 0, 1.5))
    user.wait_until(
        lambda: (
            [line[0] for line in user.input_overlay.hover_details] == ["Class", "PPF", "PLF", "XYZ"]
        )
    )

    user.add_class("pane")
    user.window.viewer.setFocus()
    user.click_pixels(user.project_position(6, 0.15, 3))
    user.wait_for_workers()
    assert (user.project.labelling(1).class_id[walls.pane_mask] == 3).mean() > 0.5

    points, drawn_codes = user.get_drawn_classes()
    assert len(points) == len(walls.xyz)
    assert user.export_scans(tmp_path / "out") == []
    exported = laspy.read(tmp_path / "out" / "walls.las")
    assert np.array_equal(np.asarray(exported.classification)[points], drawn_codes)

    camera = user.scene.camera
    user.press_keys("Ctrl+W")
    user.open_paths(walls.path)
    user.wait_for_workers()
    assert user.scene.camera == camera
    assert user.window.panels["Classes"].click_meter.count_text == "7 clicks"
    assert np.array_equal(user.get_drawn_classes()[1], drawn_codes)

    trained_directory, other_walls = user.project.paths.root, write_walls("next.las", x_offset=40)
    user.open_paths(other_walls.path)
    user.trigger_file_action("Start from a trained model…", trained_directory)
    user.wait_for_workers()
    # The source project supplies its current classes, including one added after training.
    assert [label_class.name for label_class in user.project.scheme] == ["wall", "floor", "pane"]
    assert (user.project.labelling(1).class_id[other_walls.floor_mask] == 2).mean() > 0.9


def test_export_includes_a_prediction_committed_while_its_dialog_is_open(
    user_with_preview, tmp_path
):
    user, before = user_with_preview, user_with_preview.get_drawn_classes()[1]

    def relabel():
        user.workspace.editor.label_point(
            user.scene.pick_point(user.project_position(6, 0.15, 3)), 2
        )
        user.wait_for_workers()

    user.export_scans(tmp_path / "out", before_submit=relabel)
    points, drawn_codes = user.get_drawn_classes()
    assert (drawn_codes != before).sum() > 100
    exported = laspy.read(tmp_path / "out" / "walls.las")
    assert np.array_equal(np.asarray(exported.classification)[points], drawn_codes)


def test_keys_show_answer_and_skip_suggestions(user_with_preview):
    user, review = user_with_preview, user_with_preview.workspace.review
    user.press_keys("Space")
    first_hit = review.hit
    assert user.scene.camera.target == pytest.approx(first_hit.position)
    pixel = user.scene.camera.project_points(first_hit.position)[0, :2]
    assert user.scene.pick_point(pixel).point_index == first_hit.point_index
    answer_buttons = user.window.question_card.answer_buttons
    assert {button.text().split()[0] for button in answer_buttons} == {"wall", "floor"}
    user.press_keys("Space")
    second_hit = review.hit
    assert second_hit != first_hit and not user.get_labels()[first_hit.point_index]
    user.press_keys("2")
    assert user.get_labels()[second_hit.point_index] == 2
    third_hit, candidate_id = (
        user.wait_until(lambda: review.hit),
        review.question.candidate_class_ids[0],
    )
    user.press_keys("Return")
    assert user.get_labels()[third_hit.point_index] == candidate_id
    user.press_keys("Escape", "1")
    assert not user.window.question_card.isVisible()
    assert len(user.project.get_labels(1)) == 7


def test_accept_stores_the_prediction_and_a_done_scan_is_frozen(user_with_preview, walls):
    user = user_with_preview
    user.press_keys("L", "A")
    user.drag_lasso(1.5, 3, 1.5, 3)
    labelling = user.project.labelling(1)
    is_accepted = labelling.origin == Origin.ACCEPTED
    assert is_accepted.sum() > 500 and walls.front_mask[is_accepted].all()
    user.wait_for_workers()
    user.press_keys("H")
    assert not is_accepted[user.scene.render_data.layers[0].point_indices].any()

    user.press_keys("H", "Ctrl+D", "C", "2")
    frozen_ids = user.project.labelling(1).class_id
    user.click_pixels(user.project_position(5, 0, 1))
    assert "marked as done" in user.warning_text
    user.wait_for_workers()
    assert np.array_equal(user.project.labelling(1).class_id, frozen_ids)


def test_automatic_training_starts_when_idle_and_a_killed_worker_is_reported(
    user_with_preview, monkeypatch
):
    user, training = user_with_preview, user_with_preview.workspace.training
    monkeypatch.setattr(assistant, "AUTO_TRAIN_DELAY", 0)
    set_training_steps(user, 100_000)
    user.wait_for_workers()
    assert not training.is_running, "automatic training is disabled"
    before = user.project.labelling(1).class_id
    user.trigger_action("Train whenever I pause")
    user.wait_until(lambda: training.steps)
    os.kill(user.workspace.session.assistant.training_worker.pid, signal.SIGTERM)
    user.wait_until(lambda: "Training stopped unexpectedly" in user.warning_text)
    assert "last good result is kept" in user.window.panels["Training"].status_label.text()
    assert np.array_equal(user.project.labelling(1).class_id, before)

    user.press_keys("Ctrl+T")
    user.workspace.classes.merge_classes(2, into=1)  # class edits do not wait for training
    assert training.is_running
    user.press_keys("Ctrl+T")
    assert not training.is_running


def test_training_with_one_class_warns_and_does_not_start(user_at_walls):
    user_at_walls.click_pixels(user_at_walls.project_position(4, 0, 2))
    user_at_walls.press_keys("Ctrl+T")
    assert "Only wall has clicks" in user_at_walls.warning_text
    assert not user_at_walls.find_action("Train").isChecked()


def test_suspect_click_is_listed_and_can_be_changed_or_kept(user_at_walls):
    user = user_at_walls
    user.click_pixels(*user.project_wall_points((2, 2), (4, 2)))
    points = user.project.get_labels(1).point_indices.tolist()
    suspect_clicks = tuple(SuspectClick(1, point, 1, 2) for point in points)
    user.workspace.session.event_received.emit(
        Suggested(user.project.revision, (), suspect_clicks, {1: 0.25})
    )
    assert "25% uncertain" in user.window.panels["Scans"].describe_scan(1).detail
    user.window.docks["Review"].raise_()
    user.wait_until_idle()
    suspect_list = user.window.panels["Review"].suspect_list
    user.click_pixels((40, 10), widget=suspect_list.viewport())
    assert user.workspace.review.hit.point_index == points[0]
    user.press_keys("2", "Return")
    assert user.get_labels()[points].tolist() == [2, 1]
    assert not suspect_list.items and not user.workspace.review.question


def test_occluded_suggestion_is_shown_through_a_cutaway(user_at_walls, walls):
    user = user_at_walls
    point = int(np.flatnonzero(walls.back_mask & walls.select_rectangle(3, 3.1, 1, 1.1))[0])
    suggested = Suggested(0, (Suggestion(1, point, (0, 1, 0), (1, 2)),), (), {})
    user.workspace.session.event_received.emit(suggested)
    user.press_keys("Space")
    centre_pixel = (user.scene.camera.width / 2, user.scene.camera.height / 2)
    assert user.scene.camera.forward[1] > 0.9, "the camera must be on the open side of the wall"
    assert user.scene.pick_point(centre_pixel).point_index == point
    assert not user.scene.display.overlay_shown
    user.press_keys("Escape")
    assert walls.front_mask[user.scene.pick_point(centre_pixel).point_index]
    assert user.scene.display.overlay_shown


def test_unusable_gpu_notice_is_shown(user_at_walls):
    user_at_walls.workspace.session.event_received.emit(
        TrainingStarted("CPU", "Your NVIDIA card goes unused.")
    )
    assert "NVIDIA" in user_at_walls.warning_text
    assert "NVIDIA" in user_at_walls.window.panels["Training"].notice_label.text()


def test_export_dialog_removes_its_note_when_the_prediction_is_current(
    user_with_preview, tmp_path, monkeypatch
):
    user = user_with_preview
    user.export_scans(tmp_path / "out")
    with monkeypatch.context() as patch:
        patch.setattr(assistant.Assistant, "poll", lambda self: [])
        user.click_pixels(user.project_position(4, -1, 0))
        user.press_keys("Ctrl+E")
        dialog = user.wait_for_dialog()
        user.wait_until(lambda: "before the last edit" in dialog.notes_edit.toPlainText())
        dialog.overwrite_check_box.click()
    user.wait_until(lambda: not dialog.notes_edit.toPlainText())
    assert dialog.overwrite_check_box.isChecked()
    assert dialog.accept_button.isEnabled()
    assert dialog.summary_label.height() >= dialog.summary_label.heightForWidth(
        dialog.summary_label.width()
    )
    dialog.reject()


def test_plots_are_imported_off_the_main_thread(user_with_preview, monkeypatch):
    user, module_name, import_threads = (
        user_with_preview,
        "mpg_annotator.widgets.training_plots",
        {},
    )

    def record_import(name, *_):
        import_threads[name] = threading.current_thread()

    monkeypatch.delitem(sys.modules, module_name, raising=False)
    monkeypatch.setattr(
        sys, "meta_path", [SimpleNamespace(find_spec=record_import), *sys.meta_path]
    )
    user.window.docks["Training"].raise_()
    user.press_keys("Ctrl+T")
    user.wait_until(lambda: user.window.panels["Training"].plots is not None)
    assert import_threads[module_name] is not threading.main_thread()

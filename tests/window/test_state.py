"""Corrections, questions, failures, stored views and system differences in the window."""

import json

import numpy as np
import psutil
import pytest
from PySide6.QtGui import QKeySequence
from PySide6.QtWidgets import QLabel

from mpg.project import Project
from mpg.workflows.assistant import Assistant
from mpg.workflows.events import Failed, Suggested, SuspectClick
from mpg.workflows.settings import CARD_FILE_NAME, STARTING_MODEL_KEY
from mpg_annotator.model.view.camera import Camera
from mpg_annotator.model.workspace import VIEW_KEY


def test_click_relabels_a_marker_only_within_its_radius(user_at_walls):
    user = user_at_walls
    user.click_pixels(user.project_position(4, 0, 2))
    (point,) = user.project.get_labels(1).point_indices.tolist()
    marker_position = user.scene.clouds[0].get_positions(point)
    marker_pixel = user.scene.camera.project_points(marker_position)[0, :2]
    near_pixel = np.add(marker_pixel, (5, 3))
    assert user.scene.pick_point(tuple(near_pixel)).point_index != point
    user.press_keys("2")
    user.click_pixels(near_pixel)
    assert user.project.get_labels(1).point_indices.tolist() == [point]
    assert user.get_labels()[point] == 2
    user.press_keys("1")
    user.click_pixels(np.add(marker_pixel, (11, 0)))
    assert len(user.project.get_labels(1)) == 2 and user.get_labels()[point] == 2


def test_review_distinguishes_equal_point_indices_in_different_scans(user, write_walls):
    paths = [write_walls(f"{x_offset}.las", x_offset=x_offset).path for x_offset in (0, 50)]
    user.open_paths(*paths, classes=("wall", "window"))
    for scan_id in (1, 2):
        user.project.click(scan_id, 100, 1)
    suspect_clicks = tuple(SuspectClick(scan_id, 100, 1, 2) for scan_id in (1, 2))
    user.workspace.session.event_received.emit(
        Suggested(user.project.revision, (), suspect_clicks, {})
    )
    user.workspace.review.show_suspect_click(suspect_clicks[0])
    user.wait_until_idle()
    user.press_keys("Return")
    question = user.workspace.review.question
    assert (question.scan_id, question.point_index) == (2, 100)


@pytest.mark.parametrize(("source", "expected"), [("preview", ""), ("training", "It failed.")])
def test_only_a_trainer_failure_is_a_training_failure(user_at_walls, monkeypatch, source, expected):
    monkeypatch.setattr(Assistant, "is_training", True)
    user_at_walls.workspace.session.polled.emit()
    user_at_walls.workspace.session.event_received.emit(Failed("It failed.", source=source))
    assert user_at_walls.workspace.training.failure_message == expected


def test_class_missing_from_the_starting_model_is_reported(user_at_walls):
    user = user_at_walls
    model_directory = user.project.paths.runs_directory / "000001"
    model_directory.mkdir(parents=True)
    (model_directory / CARD_FILE_NAME).write_text(json.dumps({"class_ids": [1, 2]}))
    user.project.set_setting(STARTING_MODEL_KEY, model_directory.name)
    user.add_class("door")
    notice = user.window.panels["Classes"].notice_label
    assert notice.isVisible()
    assert notice.text() == "door cannot be predicted until clicked."
    user.click_pixels(user.project_position(4, 0, 2))
    assert not notice.isVisible()


def test_stored_view_round_trips_with_the_same_keys(user_at_walls):
    user, directory = user_at_walls, user_at_walls.project.paths.root
    camera = {"target": [691_004.0, 5_336_000.0, 512.0], "yaw": 0.5, "pitch": 0.25, "span": 7.0}
    camera |= {"orthographic": True, "width": 640, "height": 480}
    display = {"colouring": "Height", "opacity": 0.3, "point_size": 1.5, "eye_dome": False}
    display |= {"ceiling": 514.0, "ppf_threshold": 0.7, "plf_entropy_limit": 0.4}
    user.press_keys("Ctrl+W")
    with Project(directory) as project:
        view = {"scans": [1], "neighbours": False, "camera": camera, "display": display}
        project.set_setting(VIEW_KEY, view)
    user.open_paths(directory)
    width, height = user.scene.camera.width, user.scene.camera.height
    assert user.scene.camera == Camera(tuple(camera["target"]), 0.5, 0.25, 7.0, True, width, height)
    assert (user.scene.display.opacity, user.scene.display.ceiling) == (0.3, 514.0)
    user.press_keys("Ctrl+W")
    with Project(directory) as project:
        assert project.settings[VIEW_KEY] == view | {
            "camera": camera | {"width": width, "height": height}
        }


def test_hints_show_the_command_key_on_macos(user_at_walls, monkeypatch):
    user = user_at_walls
    user.press_keys("L")
    user.wait_until(lambda: "Ctrl-drag orbits the view" in user.window.status_bar.hint_label.text())

    class MacKeySequence(QKeySequence):
        def toString(self, _):
            return super().toString().replace("Ctrl+", "⌘").replace("Shift+", "⇧")

    monkeypatch.setattr("mpg_annotator.key_names.QKeySequence", MacKeySequence)
    user.press_keys("B")
    user.wait_until(lambda: "⌘-drag orbits the view" in user.window.status_bar.hint_label.text())
    user.window.show_shortcuts()
    assert "⌘-drag" in {label.text() for label in user.window.findChildren(QLabel)}


@pytest.mark.skipif(not psutil.POSIX, reason="Only POSIX limits the number of file descriptors.")
def test_selected_tiles_hold_a_bounded_number_of_file_descriptors(user, write_walls, monkeypatch):
    monkeypatch.setattr("mpg_annotator.model.controllers.open_scans.MAX_SHOWN_SCANS", 5)
    user.open_paths(*(write_walls(f"{index}.las", x_offset=50 * index).path for index in range(8)))
    descriptor_count = psutil.Process().num_fds()
    user.workspace.open_scans.select_scans(list(user.project.scans))
    user.wait_until_idle()
    assert len(user.workspace.open_scans.clouds) == 5
    assert psutil.Process().num_fds() - descriptor_count <= 4 * 6

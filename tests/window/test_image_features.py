"""Tests of the image features' switch and progress in the real window."""

import numpy as np
from PySide6.QtWidgets import QCheckBox

from mpg.workflows.settings import IMAGE_FEATURES_KEY


def test_image_features_check_box_shows_progress_and_relabels_the_scan(assisted_user, walls):
    user = assisted_user
    user.open_paths(walls.path, classes=("wall", "window"))
    user.face_front_wall()
    for key, wall_points in (("1", [(1, 1), (4, 4)]), ("2", [(6, 3), (5.7, 2.6)])):
        user.press_keys(key)
        user.click_pixels(*user.project_wall_points(*wall_points))
    user.wait_for_workers()
    plain = user.project.labelling(1).confidence

    panel = user.window.panels["Training"]
    user.window.docks["Training"].raise_()
    (check_box,) = (box for box in panel.findChildren(QCheckBox) if "image" in box.text())
    user.wait_until(check_box.isVisible)
    user.click_button(check_box)
    user.wait_until(lambda: "image features" in user.window.statusBar().task_label.text())
    user.wait_for_workers()
    assert check_box.isChecked() and user.project.settings[IMAGE_FEATURES_KEY] is True
    assert not np.array_equal(user.project.labelling(1).confidence, plain)

    user.click_button(check_box)
    user.wait_for_workers()
    assert np.array_equal(user.project.labelling(1).confidence, plain)

"""The part tool, absorbing small parts, filling across densities, and merging a project."""

import laspy
import numpy as np
import pytest
from PySide6.QtCore import Qt
from PySide6.QtTest import QTest

from mpg.project import Origin, Project, Stroke


@pytest.fixture
def strays(user_at_walls, walls):
    """Give the front wall a pane, two stray spots and one clicked spot, and return the spots."""
    spots = [
        walls.front_mask & walls.select_rectangle(left, left + 0.2, 1, 1.2) for left in (1, 3, 5)
    ]
    is_window = walls.pane_mask | np.any(spots, axis=0)
    strokes = [
        Stroke(1, np.flatnonzero(walls.front_mask), 1, Origin.ACCEPTED),
        Stroke(1, np.flatnonzero(is_window), 2, Origin.ACCEPTED),
        Stroke(1, np.flatnonzero(spots[2])[:1], 2, Origin.CLICK),
    ]
    user_at_walls.project.edit("Accept", strokes)
    user_at_walls.wait_until_idle()
    return spots


def test_part_tool_relabels_one_component(user_at_walls, walls, strays):
    user, before = user_at_walls, user_at_walls.get_labels()
    user.press_keys("J", "1")
    user.click_pixels(user.project_position(3.1, 0, 1.1))
    assert np.array_equal(user.get_labels() != before, strays[1])
    user.press_keys("Ctrl+Z", "2")
    user.click_pixels(user.project_position(0.5, 0, 4))
    assert (user.get_labels()[walls.front_mask] == 2).all(), "the wall outgrows the first box"
    assert not user.get_labels()[walls.back_mask].any()


def test_absorbing_previews_small_parts_and_is_one_undo_step(user_at_walls, strays):
    user, before = user_at_walls, user_at_walls.get_labels()
    user.press_keys("Ctrl+J")
    dialog = user.wait_for_dialog()
    user.wait_until(dialog.accept_button.isEnabled)
    expected = np.flatnonzero(strays[0] | strays[1])
    assert dialog.summary_label.text() == f"2 parts with {len(expected)} points"
    assert np.array_equal(user.scene.display.highlight.point_indices[1], expected)
    assert np.array_equal(user.get_labels(), before)
    user.submit_dialog(dialog)
    assert np.array_equal(np.flatnonzero(user.get_labels() != before), expected)
    assert user.scene.display.highlight is None
    user.press_keys("Ctrl+Z")
    assert np.array_equal(user.get_labels(), before)


def test_fill_follows_a_wall_that_gets_sparser(user, tmp_path):
    rng = np.random.default_rng(0)
    parts = [
        rng.uniform((left, 0, 0), (left + 6, 0.01, 6), (round(36 / spacing**2), 3))
        for left, spacing in ((0, 0.02), (6, 0.06), (12, 0.15), (22, 0.05))
    ]
    scan = laspy.create(point_format=6)
    scan.header.scales = [0.001] * 3
    scan.xyz = xyz = np.vstack(parts)
    scan.write(tmp_path / "wall.las")
    user.open_paths(tmp_path / "wall.las", classes=["wall"])
    user.press_keys("G", "T")
    user.click_pixels(user.scene.camera.project_points(np.array([3.0, 0, 3]))[0, :2])
    is_filled = user.get_labels() == 1
    assert is_filled[(xyz[:, 0] > 12) & (xyz[:, 0] < 18)].mean() > 0.95
    assert not is_filled[xyz[:, 0] > 20].any(), "a separate wall lies in the same plane"


def test_merge_dialog_shows_a_conflict_and_takes_the_ticked_side(user_at_walls, walls, tmp_path):
    user = user_at_walls
    with Project.create(tmp_path / "theirs") as theirs:
        theirs.add_scan(walls.path)
        theirs.edit(
            "Brush", [Stroke(1, np.arange(10), 1, Origin.STROKE)], theirs.scheme.adding("window")
        )
    user.project.edit("Brush", [Stroke(1, np.arange(5, 15), 1, Origin.STROKE)])
    user.trigger_file_action("Merge a project…", tmp_path / "theirs")
    conflicts = (dialog := user.wait_for_dialog()).conflict_list
    assert conflicts.item(0).text() == "walls.las: 5 points are wall here, but window in theirs"
    check_box = conflicts.visualItemRect(conflicts.item(0)).adjusted(10, 0, 0, 0)
    check_box.setWidth(1)
    QTest.mouseClick(conflicts.viewport(), Qt.MouseButton.LeftButton, pos=check_box.center())
    assert user.scene.display.highlight.point_indices[1].tolist() == [5, 6, 7, 8, 9]
    user.submit_dialog(dialog)
    assert user.get_labels()[:16].tolist() == [2] * 10 + [1] * 5 + [0]


def test_deliver_menu_writes_files(user_at_walls, strays, tmp_path):
    user = user_at_walls
    user.project.mark_done(1)
    for action, file_name in {
        "Elevations…": "walls.csv",
        "Training set…": "train/walls/segment.npy",
        "Merged cloud…": "merged.laz",
    }.items():
        user.trigger_action(action)
        dialog = user.wait_for_dialog()
        dialog.directory_edit.setText(str(tmp_path / "out"))
        user.submit_dialog(dialog)
        user.wait_until(lambda: not user.workspace.session.tasks.is_busy)
        assert (tmp_path / "out" / file_name).is_file()

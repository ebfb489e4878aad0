"""Opening scans and projects, including missing, damaged and changed files."""

import gc
import shutil
import weakref

import laspy
import numpy as np
import plyfile
import pytest
from PySide6.QtCore import QMimeData, QPointF, Qt, QUrl
from PySide6.QtGui import QDragEnterEvent, QDragMoveEvent, QDropEvent
from PySide6.QtWidgets import QApplication

from mpg.project import Project
from mpg_annotator import preferences, project_locations
from mpg_annotator.welcome_window import WelcomeWindow


def drop_paths(user, *paths):
    """Drop `paths` as a Shift-move, which must become a copy or the file manager deletes them."""
    mime_data, copy_action = QMimeData(), Qt.DropAction.CopyAction
    mime_data.setUrls([QUrl.fromLocalFile(path) for path in paths])
    allowed_actions, shift = (
        copy_action | Qt.DropAction.MoveAction,
        Qt.KeyboardModifier.ShiftModifier,
    )
    position = QPointF(user.window.rect().center())
    for event_type in (QDragEnterEvent, QDragMoveEvent, QDropEvent):
        event = event_type(position, allowed_actions, mime_data, Qt.MouseButton.LeftButton, shift)
        event.setDropAction(Qt.DropAction.MoveAction)
        QApplication.sendEvent(user.window.windowHandle(), event)
        assert event.isAccepted() and event.dropAction() == copy_action, event_type


def list_scan_details(user):
    panel = user.window.panels["Scans"]
    return [panel.describe_scan(scan_id).detail for scan_id in panel.list_view.items]


def test_dropped_scans_create_and_then_join_a_project(user, write_walls):
    first_scan, second_scan = write_walls("a.las"), write_walls("b.laz", x_offset=50)
    user.controller.show_welcome()
    user.activate_window()
    drop_paths(user, first_scan.path)
    user.wait_until(lambda: user.workspace and user.scene.render_data.layers)
    drop_paths(user, second_scan.path)
    user.wait_until(
        lambda: user.workspace.open_scans.selected_ids == (2,) and user.workspace.is_idle
    )
    assert user.project.paths.root == first_scan.path.with_name("a.mpg-project")
    assert list_scan_details(user) == ["25k · 0 clicks"] * 2
    assert user.scene.camera.target[0] == pytest.approx(691_054, abs=1.5)

    user.press_keys("Ctrl+W")
    preferences.open_preferences().remove("recent")
    user.open_paths(second_scan.path)
    assert len(user.project.scans) == 2, "either scan leads back to the same project"


def test_read_only_scan_directory_puts_the_project_in_the_data_directory(
    user, walls, deny_file_creation
):
    deny_file_creation(walls.path.parent)
    user.open_paths(walls.path, classes=["wall"])
    assert user.project.paths.root.is_relative_to(preferences.get_data_directory())
    assert list(walls.path.parent.iterdir()) == [walls.path]
    user.press_keys("Ctrl+W")
    preferences.open_preferences().remove("recent")
    user.open_paths(walls.path)
    assert len(user.project.scheme) == 1


def test_damaged_scans_are_reported_and_the_others_open(user, walls):
    truncated, empty = walls.path.with_name("cut.las"), walls.path.with_name("empty.ply")
    truncated.write_bytes(walls.path.read_bytes()[:5000])
    empty.touch()
    user.open_paths(truncated, empty)
    assert isinstance(user.window, WelcomeWindow)
    assert not list(truncated.parent.glob(f"*{project_locations.PROJECT_SUFFIX}"))
    user.open_paths(walls.path.parent)
    assert "cut.las ends after" in user.warning_text
    assert "empty.ply is empty" in user.warning_text
    assert len(user.scene.render_data.layers[0].point_indices) == len(walls.xyz)


def test_scan_with_another_crs_is_flagged(user, write_walls):
    paths = [
        write_walls(f"{index}.las", epsg=code).path
        for index, code in enumerate((32632, 25833, 32632))
    ]
    user.open_paths(*paths)
    user.wait_until(lambda: "1.las is in ETRS89" in user.warning_text)
    assert ["other CRS" in detail for detail in list_scan_details(user)] == [False, True, False]


def test_relink_keeps_the_labels_of_a_moved_scan(user_at_walls, walls, write_walls, tmp_path):
    user, directory = user_at_walls, user_at_walls.project.paths.root
    user.click_pixels(user.project_position(4, 0, 2))
    user.press_keys("Ctrl+W")
    moved_path = walls.path.rename(tmp_path / "moved.las")
    user.open_paths(directory)
    assert list_scan_details(user) == ["missing"]
    assert "walls.las is missing" in user.warning_text
    user.trigger_file_action("Relink…", write_walls("other.las", x_offset=1).path)
    assert "is not the file that was labelled" in user.warning_text
    user.trigger_file_action("Relink…", moved_path)
    user.wait_until(lambda: user.workspace.markers.visible_markers)
    assert list_scan_details(user) == ["25k · 1 click"]


def test_restored_scan_opens_on_a_click(user_at_walls, walls, tmp_path):
    user, directory = user_at_walls, user_at_walls.project.paths.root
    user.press_keys("Ctrl+W")
    moved_path = walls.path.rename(tmp_path / "away.las")
    user.open_paths(directory)
    moved_path.rename(walls.path)
    user.click_pixels((40, 10), widget=user.window.panels["Scans"].list_view.viewport())
    assert user.scene.render_data.layers


def test_changed_scan_is_reported_and_not_displayed(user_at_walls, write_walls):
    user, directory = user_at_walls, user_at_walls.project.paths.root
    user.press_keys("Ctrl+W")
    write_walls(x_offset=3)
    user.open_paths(directory)
    assert "has changed" in user.warning_text and not user.scene.render_data.layers


def test_locked_project_is_not_opened(user, walls):
    user.open_paths(walls.path)
    user.press_keys("Ctrl+W")
    user.activate_window()
    with Project(preferences.list_recent_projects()[0]):
        user.click_pixels((40, 10), widget=user.window.recent_list.viewport())
        assert isinstance(user.window, WelcomeWindow)
        assert "open in another window" in user.warning_text
    user.click_pixels((40, 10), widget=user.window.recent_list.viewport())
    assert user.scene.render_data.layers


def test_corrupt_or_deleted_cache_is_rebuilt(user_at_walls, walls):
    user, cache = user_at_walls, user_at_walls.project.paths.root / "cache"

    def corrupt_cache():
        for path in cache.rglob("order.npy"):
            path.write_bytes(path.read_bytes()[:200] + b"\xff" * (path.stat().st_size - 200))

    for damage in (corrupt_cache, lambda: shutil.rmtree(cache)):
        user.press_keys("Ctrl+W")
        damage()
        user.open_paths(walls.path)
        assert np.array_equal(
            np.sort(user.scene.render_data.layers[0].point_indices), range(len(walls.xyz))
        )


def test_write_failure_rejects_the_click_and_keeps_earlier_labels(user_at_walls):
    resource = pytest.importorskip("resource")
    user = user_at_walls
    user.click_pixels(user.project_position(2, 0, 2))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        user.click_pixels(user.project_position(4, 0, 2))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "could not be saved" in user.warning_text
    assert len(user.project.get_labels(1)) == 1
    user.click_pixels(user.project_position(4, 0, 2))
    assert len(user.project.get_labels(1)) == 2


def test_orientation_dialog_converts_a_y_up_scan_in_millimetres(user, walls):
    x, y, z = 1000 * walls.xyz.T
    vertices = np.rec.fromarrays([x, z, -y], names="x,y,z")
    path = walls.path.with_suffix(".ply")
    plyfile.PlyData([plyfile.PlyElement.describe(vertices, "vertex")]).write(path)
    user.open_paths(path)
    orientation_button = user.window.panels["Scans"].orientation_button
    user.wait_until(orientation_button.isVisible)
    user.click_button(orientation_button)
    dialog = user.wait_for_dialog()
    dialog.axis_combo.setCurrentText("Y")
    dialog.unit_combo.setCurrentText("millimetres")
    user.submit_dialog(dialog)
    assert orientation_button.text() == "Y is up, 1 unit = 0.001 m"
    assert np.ptp(user.scene.render_data.layers[0].xyz, axis=0) == pytest.approx([8, 4, 5], abs=0.1)
    assert user.scene.camera.span < 15


def test_adjacent_tiles_are_displayed_and_labelled_together(assisted_user, write_walls):
    user = assisted_user
    tiles = [write_walls(f"{x_offset}.las", x_offset=x_offset) for x_offset in (0, 8, 100)]
    user.open_paths(*(tile.path for tile in tiles), classes=["wall"])
    user.wait_until(lambda: len(user.scene.render_data.layers) == 2)
    user.face_front_wall()
    user.scroll_wheel(user.project_position(2, 0, 2), -2)
    assert user.get_colour_at(user.project_position(10, 0, 3.5))[1] < 40, (
        "the second tile's red square"
    )
    user.press_keys("L")
    user.drag_lasso(7, 9, 1, 2)
    assert [len(user.project.get_labels(index)) > 300 for index in (1, 2, 3)] == [True, True, False]
    user.press_keys("Ctrl+D")
    assert user.workspace.open_scans.selected_ids == (2,)
    assert list_scan_details(user)[0].endswith("done")
    user.press_keys("N")
    assert [layer.cloud.id for layer in user.scene.render_data.layers] == [2]
    user.trigger_action("Remove from the project")
    assert [layer.cloud.id for layer in user.scene.render_data.layers] == [1]


def test_large_scan_is_decoded_and_exported_in_subprocesses(user, walls, tmp_path, monkeypatch):
    monkeypatch.setattr("mpg_annotator.tasks.subprocess_call.MIN_SUBPROCESS_POINTS", 0)
    monkeypatch.setattr(laspy.LasReader, "read_points", None)  # this process must not decode
    user.open_paths(walls.path, classes=["wall"])
    user.click_pixels(user.project_position(4, 0, 2))
    user.export_scans(tmp_path / "out")
    assert (tmp_path / "out/walls.las").stat().st_size > walls.path.stat().st_size

    user.press_keys("Ctrl+E")
    dialog = user.wait_for_dialog()
    dialog.directory_edit.setText(str(tmp_path / "other"))
    user.wait_until(lambda: dialog.plan)
    walls.path.unlink()
    user.submit_dialog(dialog)
    assert "walls.las is missing" in user.warning_text


def test_closing_a_project_releases_its_point_clouds(user_at_walls):
    cloud = weakref.ref(user_at_walls.scene.clouds[0])
    user_at_walls.press_keys("Ctrl+W")
    user_at_walls.activate_window()
    gc.collect()
    assert cloud() is None


def test_long_scan_names_are_listed_without_their_common_prefix(user, write_walls):
    tiles = [
        write_walls(f"city_survey_2026_block_{number}_final.las", x_offset=number)
        for number in (120, 180)
    ]
    user.open_paths(*(tile.path for tile in tiles))
    titles = [user.window.panels["Scans"].describe_scan(scan_id).title for scan_id in (1, 2)]
    assert titles == ["…120_final.las", "…180_final.las"]


def test_window_title_escapes_the_qt_placeholder(user, tmp_path):
    user.controller.open_project(tmp_path / "site [*] north", create=True)
    assert user.window.windowHandle().title().startswith("site [*] north")

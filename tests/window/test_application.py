"""Hints, shortcuts, layout, progress, error handling and process isolation of the window."""

import subprocess
import sys
import threading
from collections import Counter

import psutil
from PySide6.QtGui import QAction
from PySide6.QtWidgets import QLabel, QScrollArea, QToolBar, QToolButton

from mpg.demo import Street
from mpg.progress import Progress
from mpg.project import Project
from mpg_annotator.dialogs.shortcuts import ShortcutsDialog


def test_demo_opens_from_the_welcome_window(user, monkeypatch):
    monkeypatch.setattr("mpg.demo.Street", lambda: Street(points=5000))
    user.controller.show_welcome()
    user.activate_window()
    user.click_button(user.window.demo_button)
    user.wait_until(lambda: user.workspace and user.workspace.markers.visible_markers)
    assert user.window.windowTitle().startswith("Demo street")


def test_status_hint_names_the_next_step(user, walls, tmp_path):
    def wait_for_hint(text):
        user.wait_until(lambda: text in user.window.status_bar.hint_label.text())

    user.controller.open_project(tmp_path / "new", create=True)
    wait_for_hint("Drop LAS")
    user.workspace.scan_list.add_scans([walls.path])
    user.activate_window()
    wait_for_hint("Name your classes")
    user.add_class("wall")
    wait_for_hint("Add a second class")
    user.add_class("floor")
    wait_for_hint("Click a point that is floor")
    user.click_pixels(user.project_position(4, -2, 0))
    wait_for_hint("Press 1 for wall")
    user.press_keys("1")
    user.click_pixels(user.project_position(4, 0, 2))
    wait_for_hint("press Space")


def test_shortcuts_are_unique_and_listed_in_the_dialog_and_manual(user_at_walls, pytestconfig):
    window = user_at_walls.window
    actions = [action for action in window.findChildren(QAction) if action.shortcuts()]
    key_counts = Counter(key.toString() for action in actions for key in action.shortcuts())
    assert max(key_counts.values()) == 1
    user_at_walls.press_keys("F1")
    dialog = window.findChild(ShortcutsDialog)
    manual = (pytestconfig.rootpath / "docs" / "window.md").read_text("utf-8")
    for action in actions:
        assert action.text().removesuffix("…") in {
            label.text().strip() for label in dialog.findChildren(QLabel)
        }
        assert f"`{action.shortcut().toString()}`" in manual, action.text()
    dialog.close()


def test_layout_fits_1366_by_700_pixels(user_at_walls):
    user, window = user_at_walls, user_at_walls.window
    window.resize(1366, 700)  # a 1366 x 768 screen without the title bar and task bar
    user.wait_until(lambda: user.input_overlay.width() > 800)
    user.press_keys("G", "S", "H")
    assert window.size().toTuple() == (1366, 700)
    toolbar = window.findChild(QToolBar)
    assert toolbar.sizeHint().width() <= toolbar.width()
    for area in window.findChildren(QScrollArea):
        assert area.visibleRegion().isEmpty() or area.widget().size() == area.viewport().size()


def test_narrow_toolbar_hides_labels_but_no_buttons(user_at_walls):
    user, toolbar = user_at_walls, user_at_walls.window.findChild(QToolBar)
    buttons = [button for button in toolbar.findChildren(QToolButton) if button.defaultAction()]
    brush = next(button for button in buttons if button.text() == "Brush")
    for width, has_labels in ((940, False), (1366, True)):
        user.window.resize(width, 700)
        user.wait_until(lambda width=width: toolbar.width() == width)
        user.press_keys("G", "B")
        assert user.window.width() == width
        assert all(button.isVisible() for button in buttons)
        assert (brush.width() > 2 * brush.height()) == has_labels


def test_theme_and_layout_are_restored(user_at_walls, walls):
    user = user_at_walls
    dark_background = user.grab_frame()[0, 0]
    user.trigger_action("Light theme")
    user.trigger_action("Scans panel")
    user.press_keys("Ctrl+W")
    user.open_paths(walls.path)
    assert user.grab_frame()[0, 0].min() > dark_background.max() + 100
    assert not user.window.docks["Scans"].isVisible()
    assert user.window.docks["Classes"].isVisible()


def test_long_task_shows_progress_and_can_be_cancelled(user_at_walls):
    user, status_bar, results = user_at_walls, user_at_walls.window.status_bar, []

    def report_progress_forever(listener):
        while not threading.Event().wait(0.01):
            listener(Progress("Counting", 1, 2))

    user.workspace.session.tasks.start("Starting", report_progress_forever, results.append)
    user.wait_until(lambda: status_bar.task_label.text() == "Counting")
    user.click_button(status_bar.cancel_button)
    assert not results and not user.warning_text


def test_unhandled_exception_is_shown_and_logged_and_the_project_stays_open(
    user_at_walls, monkeypatch
):
    user = user_at_walls
    with monkeypatch.context() as patch:
        patch.setattr(Project, "click", lambda *_: 1 / 0)
        user.click_pixels(user.project_position(4, 0, 2))
    box = user.controller.error_box
    assert "Your labels are saved" in box.text() and "Traceback" not in box.text()
    assert "ZeroDivisionError" in user.controller.log_file.read_text()
    box.accept()
    user.activate_window()
    user.click_pixels(user.project_position(4, 0, 2))
    assert len(user.project.get_labels(1)) == 1


def test_importing_the_entry_points_does_not_import_qt():
    code = "import sys, mpg_annotator.cli, mpg_annotator.launch; sys.exit('PySide6' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_importing_the_model_does_not_import_widgets_or_vtk():
    code = (
        "import sys, mpg_annotator.model.workspace, mpg_annotator.model.hints;"
        "sys.exit(bool({'PySide6.QtWidgets', 'vtkmodules'} & sys.modules.keys()))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


ANNOTATION_SCRIPT = """
import sys
from pathlib import Path
from PySide6.QtCore import QTimer
from mpg_annotator import application, launch

def annotate(controller):
    workspace = controller.workspace
    is_idle = workspace.is_idle and workspace.session.assistant.is_idle
    if not (is_idle and workspace.scene.render_data.layers):
        return
    if not workspace.project.scheme:
        for name, point in (("wall", 0), ("floor", workspace.project.scans[1].point_count - 1)):
            workspace.classes.add_class(name)
            workspace.project.click(1, point, workspace.project.scheme.last_id)
        workspace.training.start_training()

def open_and_annotate(self, paths, open_paths=application.ApplicationController.open_paths):
    open_paths(self, paths)
    self.timer = QTimer(interval=50, timeout=lambda: annotate(self))
    self.timer.start()
    self.workspace.session.event_received.connect(
        lambda event: print(type(event).__name__, "torch" in sys.modules, flush=True)
    )

application.ApplicationController.open_paths = open_and_annotate
sys.exit(launch.run_application([Path(sys.argv[1])]))
"""


def test_torch_and_qt_load_in_separate_processes_that_exit_with_the_window(
    qapp, walls, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "home"))
    window = psutil.Popen(
        [sys.executable, "-c", ANNOTATION_SCRIPT, walls.path], stdout=subprocess.PIPE
    )
    try:
        expected_events = {b"TrainingStarted", b"Suggested"}
        while expected_events:
            event, has_torch = window.stdout.readline().split()
            assert has_torch == b"False" and event != b"Failed"
            expected_events.discard(event)
        workers = window.children(recursive=True)
        libraries = [
            " ".join(mapping.path for mapping in process.memory_maps())
            for process in (window, *workers)
        ]
        assert ["Qt6" in paths for paths in libraries] == [True] + [False] * len(workers)
        assert ["libtorch" in paths for paths in libraries].count(True) == 1
    finally:
        window.kill()
        window.communicate()  # The workers inherit its stdout, so this waits for them too.
    with Project(walls.path.with_name("walls.mpg-project")) as project:
        assert len(project.get_labels(1)) == 2

"""Fixtures that open the real window on a virtual display and send it mouse and key events."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import laspy
import numpy as np
import platformdirs
import pyproj
import pytest
from PySide6.QtCore import QEvent, QPoint, QPointF, Qt
from PySide6.QtGui import QImage, QKeySequence, QWheelEvent
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication, QFileDialog

from mpg.workflows.assistant import Assistant
from mpg_annotator.application import ApplicationController
from mpg_annotator.preferences import open_preferences

TIMEOUT_SECONDS = 240  # A busy machine may first have to compile the numba kernels.
UTM_ORIGIN = np.array([691_000.0, 5_336_000.0, 510.0])
LEFT_BUTTON = Qt.MouseButton.LeftButton
NO_MODIFIER = Qt.KeyboardModifier.NoModifier


def pytest_collection_modifyitems(items):
    """Disable the exception capture of pytest-qt, to test the handler of the application."""
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.qt_no_exception_capture)


@pytest.fixture(scope="session")
def qapp_args():
    """Start Xvfb, which exits with its last client. Qt's offscreen platform has no OpenGL."""
    # Later tests train in this process, and Triton crashes if it loads after Mesa's LLVM.
    with suppress(ImportError):
        import_module("triton")
    if shutil.which("Xvfb"):
        command = ["Xvfb", "-displayfd", "1", "-terminate", "-screen", "0", "2800x1600x24"]
        server = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        display_number = server.stdout.readline().decode().strip()
        os.environ.update(DISPLAY=f":{display_number}", QT_QPA_PLATFORM="xcb")
    elif sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        pytest.fail("DISPLAY and WAYLAND_DISPLAY are unset. Install Xvfb to run the window tests.")
    return ["mpg"]


@dataclass
class Walls:
    """Two parallel walls at survey coordinates, a metre apart, on a floor that lies in front.

    The front one is grey with a red square, and has a recessed pane. The back one is blue.
    """

    path: Path
    xyz: np.ndarray  # (N, 3) metres, relative to `UTM_ORIGIN`
    front_mask: np.ndarray
    back_mask: np.ndarray
    pane_mask: np.ndarray
    floor_mask: np.ndarray
    red_mask: np.ndarray

    @classmethod
    def write_scan(cls, path, *, x_offset=0.0, epsg=32632, point_format=7, codes=(0, 0, 0, 0)):
        """Write the scan, with `codes` for the front wall, back wall, pane and floor."""

        def sample_rectangle(width, height, step):
            grid = np.mgrid[0:width:step, 0:height:step].reshape(2, -1)
            return grid + np.random.default_rng(0).uniform(0, step / 3, grid.shape)

        x, z = sample_rectangle(8, 5, 0.05)
        back_x, back_z = sample_rectangle(8, 5, 0.08)
        floor_x, y = sample_rectangle(8, 3, 0.1)
        in_pane = (abs(x - 6) < 0.7) & (abs(z - 3) < 0.8)
        xyz = np.hstack(
            [[x, 0.15 * in_pane, z], [back_x, 1 + 0 * back_x, back_z], [floor_x, -y - 0.1, 0 * y]]
        ).T
        xyz[:, 0] += x_offset
        surface_ids = np.concatenate([2 * in_pane, np.full(len(back_x), 1), np.full(len(y), 3)])
        red_mask = (surface_ids == 0) & (np.abs(xyz[:, [0, 2]] - (x_offset + 2, 3.5)) < 0.3).all(
            axis=1
        )
        rgb = np.array([(150, 150, 150), (0, 0, 255), (90, 90, 90), (60, 120, 60)])[surface_ids]
        rgb[red_mask] = (255, 0, 0)
        header = laspy.LasHeader(point_format=point_format)
        header.offsets, header.scales = UTM_ORIGIN, [0.001] * 3
        header.add_crs(pyproj.CRS(epsg))
        scan = laspy.LasData(header)
        scan.x, scan.y, scan.z = (xyz + UTM_ORIGIN).T
        scan.red, scan.green, scan.blue = rgb.T * 257
        scan.intensity, scan.user_data = 1000 + 500 * surface_ids, xyz[:, 2] * 10
        scan.classification = np.array(codes)[surface_ids]
        path.parent.mkdir(exist_ok=True)
        scan.write(path)
        return cls(path, xyz, *(surface_ids == surface_id for surface_id in range(4)), red_mask)

    def select_rectangle(self, left, right, bottom, top):
        """Return the (N,) mask of points with x in (`left`, `right`) and z in (`bottom`, `top`)."""
        x, _, z = self.xyz.T
        return (x > left) & (x < right) & (z > bottom) & (z < top)


@pytest.fixture
def write_walls(tmp_path):
    """Return a function that writes a `Walls` scan with the given file name and options."""
    return lambda name="walls.las", **options: Walls.write_scan(
        tmp_path / "scans" / name, **options
    )


@pytest.fixture
def walls(write_walls):
    return write_walls()


class User:
    """A simulated user.

    Events are sent to the top-level window, where Qt routes and scales real input events.
    """

    def __init__(self, controller, monkeypatch):
        self.controller, self._monkeypatch = controller, monkeypatch

    window = property(lambda self: self.controller.window)
    workspace = property(lambda self: self.controller.workspace)
    project = property(lambda self: self.workspace.project)
    scene = property(lambda self: self.workspace.scene)
    input_overlay = property(lambda self: self.window.viewer.input_overlay)
    warning_text = property(lambda self: " ".join(self.controller.window.warning_banner.messages))

    def wait_until(self, condition):
        """Process events until `condition()` is truthy, and return its value."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            QApplication.processEvents()
            QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
            if result := condition():
                return result
            assert self.controller.error_box is None, self.controller.error_box.detailedText()
            assert time.monotonic() < deadline, f"Timed out. Warnings: {self.warning_text}"
            time.sleep(0.005)

    def wait_until_idle(self):
        self.wait_until(lambda: self.workspace is None or self.workspace.is_idle)

    def wait_for_workers(self):
        """Wait until the workers have processed the current labels and the result is rendered."""
        polls = []
        self.workspace.session.polled.connect(lambda: polls.append(None))
        self.wait_until(
            lambda: polls and self.workspace.session.assistant.is_idle and self.workspace.is_idle
        )

    def open_paths(self, *paths, classes=()):
        """Open `paths`, add the named `classes`, and give the viewer the keyboard focus."""
        self.controller.open_paths(paths)
        self.activate_window()
        for name in classes:
            self.add_class(name)
        if self.workspace:
            self.window.viewer.setFocus()

    def activate_window(self):
        self.window.activateWindow()
        self.wait_until(self.window.isActiveWindow)
        self.wait_until_idle()

    def add_class(self, name):
        name_edit = self.window.panels["Classes"].name_edit
        name_edit.setFocus()
        QTest.keyClicks(name_edit, name)
        self.press_keys("Return")

    def press_keys(self, *keys):
        for key in keys:
            QTest.keySequence(self.window.windowHandle(), QKeySequence(key))
            self.wait_until_idle()

    def find_action(self, name):
        """Return the `QAction` whose menu text is `name`."""
        actions = self.window.action_registry.qt_actions
        return next(action for action in actions if action.text() == name)

    def trigger_action(self, name):
        """Trigger the menu action called `name`, which must be enabled."""
        self.window.action_registry.refresh_actions()
        action = self.find_action(name)
        assert action.isEnabled()
        action.trigger()
        self.wait_until_idle()

    def trigger_file_action(self, name, path):
        """Trigger the menu action called `name`, and select `path` in its file dialog."""
        self._monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_: (str(path), ""))
        self._monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(path))
        self._monkeypatch.setattr(QFileDialog, "open", lambda box: box.fileSelected.emit(str(path)))
        self.trigger_action(name)

    def wait_for_dialog(self):
        return self.wait_until(QApplication.activeModalWidget)

    def assert_no_dialog(self):
        """Wait for background work, and check that it has opened or queued no dialog."""
        self.wait_until_idle()
        self.wait_until(
            lambda: self.window.dialog_queue.is_empty or QApplication.activeModalWidget()
        )
        assert QApplication.activeModalWidget() is None

    def click_in_dialog(self, button):
        position = button.mapTo(button.window(), QPoint(10, button.height() // 2))
        QTest.mouseClick(button.window().windowHandle(), LEFT_BUTTON, NO_MODIFIER, position)

    def submit_dialog(self, dialog):
        self.wait_until(dialog.accept_button.isEnabled)
        QTest.mouseClick(dialog.accept_button, LEFT_BUTTON)
        self.wait_until(lambda: QApplication.activeModalWidget() is None)
        self.activate_window()

    def project_position(self, x, y, z):
        """Return the viewer pixel of a position in metres relative to `UTM_ORIGIN`."""
        return self.scene.camera.project_points(UTM_ORIGIN + np.array([x, y, z]))[0, :2]

    def project_wall_points(self, *wall_points):
        """Return the viewer pixels of (x, z) positions on the front wall."""
        return [self.project_position(x, 0, z) for x, z in wall_points]

    def _map_to_window(self, pixel, widget=None):
        return (widget or self.input_overlay).mapTo(self.window, QPoint(*map(round, pixel)))

    def move_mouse(self, pixel):
        QTest.mouseMove(self.window.windowHandle(), self._map_to_window(pixel))

    def click_pixels(self, *pixels, widget=None):
        for pixel in pixels:
            QTest.mouseClick(
                self.window.windowHandle(),
                LEFT_BUTTON,
                NO_MODIFIER,
                self._map_to_window(pixel, widget),
            )
        self.wait_until_idle()

    def click_button(self, button):
        assert button.isVisible()
        self.click_pixels((10, button.height() / 2), widget=button)

    def drag_mouse(self, pixels, button=LEFT_BUTTON, modifier=NO_MODIFIER, *, wait=True):
        window = self.window.windowHandle()
        QTest.mousePress(window, button, modifier, self._map_to_window(pixels[0]))
        for pixel in pixels[1:]:
            self.move_mouse(pixel)
        QTest.mouseRelease(window, button, modifier, self._map_to_window(pixels[-1]))
        if wait:
            self.wait_until_idle()

    def drag_lasso(self, left, right, bottom, top, **options):
        """Drag along a rectangle on the front wall, whose sides are given in metres."""
        corners = (left, bottom), (right, bottom), (right, top), (left, top)
        self.drag_mouse(self.project_wall_points(*corners), **options)

    def scroll_wheel(self, pixel, notches):
        position, phase = QPointF(*pixel), Qt.ScrollPhase.NoScrollPhase
        angle_delta = QPoint(0, 120 * notches)
        event = QWheelEvent(
            position,
            position,
            QPoint(),
            angle_delta,
            Qt.MouseButton.NoButton,
            NO_MODIFIER,
            phase,
            False,
        )
        QApplication.sendEvent(self.input_overlay, event)
        self.wait_until_idle()

    def face_front_wall(self):
        """View the front wall orthographically along its normal, without clipping."""
        self.move_mouse(self.project_position(4, 0, 2.5))
        self.press_keys("F", "S", "Home")

    def export_scans(self, directory, before_submit=lambda: None):
        """Export to `directory`, tick every consent check box, and return those boxes' texts."""
        self.press_keys("Ctrl+E")
        dialog = self.wait_for_dialog()
        dialog.directory_edit.setText(str(directory))
        self.wait_until(lambda: dialog.plan)
        before_submit()
        consent_boxes = [
            box
            for box in (
                dialog.replace_classes_check_box,
                dialog.upgrade_check_box,
                dialog.overwrite_check_box,
            )
            if box.isVisible()
        ]
        assert dialog.accept_button.isEnabled() == (not consent_boxes)
        consent_texts = [box.text() for box in consent_boxes]
        for box in consent_boxes:
            box.click()
        self.submit_dialog(dialog)
        return consent_texts

    def get_drawn_classes(self):
        """Return the rendered points' indices, and the class code of each one's colour."""
        self.scene.update_display(overlay="Classes", overlay_shown=True, opacity=1.0)
        self.wait_until_idle()
        (layer,) = self.scene.render_data.layers
        codes = np.full(len(layer.point_indices), -1)
        for label_class in self.project.scheme:
            codes[(layer.appearance[:, :3] == label_class.rgb).all(axis=1)] = label_class.code
        return layer.point_indices, codes

    def grab_frame(self):
        """Render the point canvas, and return it as (height, width, 3) RGB in device pixels."""
        image = self.window.viewer.canvas.grabFramebuffer()
        image.convertTo(QImage.Format.Format_RGBA8888)
        pixels = np.frombuffer(image.constBits(), np.uint8)
        return pixels.reshape(image.height(), image.width(), 4)[:, :, :3].astype(int)

    def get_colour_at(self, pixel):
        """Return the median RGB of the 5 x 5 device pixels around `pixel`."""
        x, y = np.round(np.asarray(pixel) * self.input_overlay.devicePixelRatioF()).astype(int)
        return np.median(self.grab_frame()[y - 2 : y + 3, x - 2 : x + 3], axis=(0, 1))

    def get_labels(self, scan_id=1):
        """Return each point's manual class id, or 0 for an unlabelled point."""
        points = np.arange(self.project.scans[scan_id].point_count)
        return self.project.get_labels(scan_id).look_up(points)[0]


@pytest.fixture
def assisted_user(qapp, tmp_path, monkeypatch):
    """Yield a `User` with preview and training workers. An unhandled exception fails the test."""
    monkeypatch.setattr(platformdirs, "user_data_path", lambda *_, **__: tmp_path / "home")
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr("mpg_annotator.workbench.DEFAULT_SIZE", (1100, 600))
    monkeypatch.setattr(
        "mpg_annotator.model.controllers.camera_controller.ANIMATION_MILLISECONDS", 20
    )
    monkeypatch.setattr(
        "mpg_annotator.model.controllers.camera_controller.CAMERA_IDLE_MILLISECONDS", 20
    )
    open_preferences().setValue("auto_train", False)
    user = User(ApplicationController(qapp), monkeypatch)
    yield user
    qapp.removeEventFilter(user.controller.file_open_filter)
    box = user.controller.error_box
    error_text = box.detailedText() if box else None
    if user.controller.window:
        user.controller.window.close()
    user.wait_until(lambda: not any(widget.isVisible() for widget in qapp.topLevelWidgets()))
    assert error_text is None, error_text


@pytest.fixture
def user(assisted_user, monkeypatch):
    """Return a `User` without workers, so that only its input changes the project."""
    monkeypatch.setattr(Assistant, "poll", lambda self: [])
    return assisted_user


@pytest.fixture
def user_at_walls(user, walls):
    """Return a `User` who faces the front wall, with the first of two classes active."""
    user.open_paths(walls.path, classes=("wall", "window"))
    user.face_front_wall()
    user.press_keys("1")
    return user

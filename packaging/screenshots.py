"""Capture the manual's screenshots and the README's animation, by labelling the demo street.

    xvfb-run -a -s "-screen 0 1280x760x24" python packaging/screenshots.py

The generator's true classes supply the clicks and the audit answers.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image, ImageQt
from PySide6.QtCore import QPoint, QPointF, Qt
from PySide6.QtGui import QKeySequence, QPainter, QPen, QPolygonF
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication, QWidget

from mpg.demo import Street
from mpg.demo.classes import DemoClass
from mpg.progress import ignore_event
from mpg.workflows.delivery.elevation_export import export_elevations
from mpg_annotator import project_locations
from mpg_annotator.application import ApplicationController
from mpg_annotator.model.rendering.picking import Hit
from mpg_annotator.opengl_check import start_qt

IMAGE_DIRECTORY = Path(__file__).parents[1] / "docs" / "images"
WINDOW_SIZE, ANIMATION_SIZE, ELEVATION_WIDTH = (1280, 760), (880, 522), 1200
JPEG_QUALITY, WEBP_QUALITY = 70, 45
STREET = Street()
TRAINING_STEPS = 120  # enough to fill the Training panel's plots
CORRECTION_BATCH_SIZES = (1, 1, 1, 6, 6, 12, 12, 12)  # with one click per class, 0.01% of points
UPPER_FLOOR_METRES = 5  # above the centre of the view
MAX_PIXEL_TRIALS = 100_000
CURSOR_OUTLINE = [(0, 0), (0, 26), (7, 20), (12, 30), (16, 28), (12, 18), (20, 18)]


class WindowDriver:
    """Sends input to the open window, waits for its background work, and captures it."""

    def __init__(self, controller: ApplicationController) -> None:
        self.controller, self.window = controller, controller.window
        self.workspace = controller.workspace
        self.scene, self.project = self.workspace.scene, self.workspace.project
        self.true_codes = STREET.get_true_codes()
        self.rng = np.random.default_rng(0)
        self.frames: list[tuple[Image.Image, int]] = []  # each with its milliseconds
        self.cursor_position = QPointF(WINDOW_SIZE[0] / 2, WINDOW_SIZE[1] / 2)
        self.window.resize(*WINDOW_SIZE)
        self.window.activateWindow()
        self.wait_until(lambda: self.scene.render_data.layers and self.window.isActiveWindow())

    def wait_until(self, condition: Callable[[], object]) -> None:
        """Process events until `condition()` is truthy and the workspace is idle."""
        QApplication.processEvents()
        while not (condition() and self.workspace.is_idle):
            if (messages := self.window.warning_banner.messages) or self.controller.error_box:
                raise SystemExit(f"The window reported an error: {messages}")
            time.sleep(0.02)
            QApplication.processEvents()

    def wait_for_refresh(self) -> None:
        """Wait for the next worker poll and status bar update, and for a complete frame."""
        end_time, canvas = time.monotonic() + 0.5, self.window.viewer.canvas
        self.wait_until(lambda: time.monotonic() > end_time and canvas.is_up_to_date)

    def wait_for_workers(self) -> None:
        """Wait until the workers are idle and the window shows their results."""
        self.wait_for_refresh()
        self.wait_until(lambda: self.workspace.session.assistant.is_idle)
        self.wait_for_refresh()

    def press_keys(self, *keys: str) -> None:
        """Send each key sequence, such as "Ctrl+F", and wait for its effect."""
        for key in keys:
            QTest.keySequence(self.window.windowHandle(), QKeySequence(key))
            self.wait_for_refresh()

    def zoom_view(self, factor: float) -> None:
        """Zoom by `factor` about the centre of the view."""
        camera = self.scene.camera
        centre = (camera.width / 2, camera.height / 2)
        self.workspace.camera_controller.set_camera(camera.zoom_at(centre, factor))
        self.wait_for_refresh()

    def get_true_class_id(self, point_index: int) -> int:
        """Return the project's id of the true class of a point."""
        return self.project.scheme.find(int(self.true_codes[point_index])).id

    def is_misclassified(self, hit: Hit) -> bool:
        """Return whether the displayed class of `hit` differs from its true class."""
        class_id = self.scene.get_point_attributes(hit).labelling.class_id[0]
        return class_id != self.get_true_class_id(hit.point_index)

    def find_pixel(self, predicate: Callable[[Hit], bool], margin: int = 2) -> tuple[int, int]:
        """Return a random pixel of the view where `predicate` holds, also `margin` pixels away."""
        size = np.array([self.scene.camera.width, self.scene.camera.height])
        for _ in range(MAX_PIXEL_TRIALS):
            x, y = (size * self.rng.uniform(0.1, 0.9, 2)).astype(int).tolist()
            pixels = ((x, y), (x - margin, y), (x + margin, y), (x, y - margin), (x, y + margin))
            if all(hit and predicate(hit) for hit in map(self.scene.pick_point, pixels)):
                return x, y
        raise SystemExit(f"None of {MAX_PIXEL_TRIALS} pixels matches {predicate}.")

    def find_class_pixel(self, code: int, margin: int = 2) -> tuple[int, int]:
        """Return a random pixel of the view that lies `margin` pixels inside the class `code`."""
        return self.find_pixel(lambda hit: self.true_codes[hit.point_index] == code, margin)

    def move_cursor(self, pixel: tuple[int, int]) -> None:
        """Move the mouse to `pixel` of the view."""
        position = self.window.viewer.input_overlay.mapTo(self.window, QPoint(*pixel))
        QTest.mouseMove(self.window.windowHandle(), position)
        self.cursor_position = QPointF(position)

    def click_true_class(self, pixel: tuple[int, int]) -> None:
        """Select the true class of the point at `pixel`, and click there."""
        point_index = self.scene.pick_point(pixel).point_index
        self.workspace.select_class(self.get_true_class_id(point_index))
        self.move_cursor(pixel)
        position = self.cursor_position.toPoint()
        QTest.mouseClick(self.window.windowHandle(), Qt.MouseButton.LeftButton, pos=position)
        self.hide_hover_details()

    def hide_hover_details(self) -> None:
        """Move the mouse off the view, since the details of a hovered point would cover it."""
        QTest.mouseMove(self.window.windowHandle(), QPoint(1, 1))

    def save_screenshot(self, name: str, widget: QWidget | None = None) -> None:
        """Save `widget`, or the whole window, as `name` in `IMAGE_DIRECTORY`."""
        self.window.toast.hide()
        self.wait_for_refresh()
        quality = JPEG_QUALITY if name.endswith(".jpg") else 0
        (widget or self.window).grab().save(str(IMAGE_DIRECTORY / name), quality=quality)

    def capture_frame(self, milliseconds: int) -> None:
        """Append a frame to the animation, drawing the cursor, which a grab omits."""
        pixmap = self.window.grab()
        corners = [self.cursor_position + QPointF(*corner) for corner in CURSOR_OUTLINE]
        with QPainter(pixmap) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(QPen(Qt.GlobalColor.black, 2))
            painter.setBrush(Qt.GlobalColor.white)
            painter.drawPolygon(QPolygonF(corners))
        frame = ImageQt.fromqpixmap(pixmap).convert("RGB")
        self.frames.append((frame.resize(ANIMATION_SIZE, Image.Resampling.LANCZOS), milliseconds))


def capture_starter_project(driver: WindowDriver) -> None:
    """Capture the preview of the starter clicks, and a suggestion."""
    driver.wait_for_workers()
    driver.wait_until(lambda: driver.workspace.review.suggestions)
    driver.zoom_view(1.9)
    overview_camera = driver.scene.camera
    driver.save_screenshot("window.jpg")
    driver.press_keys("Space")
    driver.save_screenshot("suggestion.jpg")
    driver.press_keys("Escape")
    driver.workspace.camera_controller.set_camera(overview_camera)


def capture_clicks(driver: WindowDriver) -> None:
    """Undo the starter clicks, click each class once, and correct the errors."""
    driver.press_keys("Ctrl+Z")
    driver.wait_for_workers()
    driver.window.toast.hide()
    driver.capture_frame(1200)
    for code in DemoClass:
        driver.click_true_class(driver.find_class_pixel(code))
        driver.wait_for_workers()
        driver.capture_frame(500)
    for batch_size in CORRECTION_BATCH_SIZES:
        for pixel in [driver.find_pixel(driver.is_misclassified) for _ in range(batch_size)]:
            driver.click_true_class(pixel)
        driver.wait_for_workers()
        driver.capture_frame(500)


def capture_training(driver: WindowDriver) -> None:
    """Train, and capture the result and its pseudo-labels."""
    driver.workspace.session.update_training_options(steps=TRAINING_STEPS)
    driver.window.docks["Training"].raise_()
    driver.press_keys("Ctrl+T")
    driver.wait_for_workers()
    driver.capture_frame(1500)
    driver.scene.update_display(overlay="PPF pseudo-labels")
    driver.save_screenshot("training.jpg")
    driver.scene.update_display(overlay="Classes")


def capture_finishing(driver: WindowDriver) -> None:
    """Face a wall in Finish mode, label a window and its repeats, and show the objects."""
    workspace = driver.workspace
    driver.window.docks["View"].raise_()
    driver.scene.update_display(markers_shown=False)
    driver.move_cursor(driver.find_class_pixel(DemoClass.WALL, margin=8))
    driver.press_keys("Ctrl+F", "F")
    driver.hide_hover_details()
    driver.zoom_view(1.3)
    driver.scene.update_display(colour_mode="Depth from the wall", overlay_shown=False)
    driver.save_screenshot("depth.jpg")
    driver.scene.update_display(colour_mode="Colour", overlay_shown=True)

    driver.press_keys("2", "W")
    driver.wait_until(lambda: not workspace.object_selection.encoding_progress)
    min_height = driver.scene.camera.target[2] + UPPER_FLOOR_METRES

    def is_upper_window(hit: Hit) -> bool:
        """Return whether `hit` is on a window above `min_height`, and so not on a shop front."""
        is_window = driver.true_codes[hit.point_index] == DemoClass.WINDOW
        return is_window and hit.position[2] > min_height

    driver.move_cursor(pixel := driver.find_pixel(is_upper_window, margin=10))
    driver.wait_until(lambda: workspace.object_selection.hovered)
    driver.capture_frame(1500)
    driver.click_true_class(pixel)
    driver.wait_for_refresh()
    driver.press_keys("Ctrl+L")
    driver.wait_until(lambda: workspace.repeats.repeats or not workspace.repeats.is_active)
    driver.save_screenshot("repeats.jpg")
    driver.capture_frame(2000)
    driver.press_keys("Return", "P")
    driver.wait_until(lambda: workspace.objects.objects)
    driver.save_screenshot("objects.jpg")
    driver.capture_frame(3500)
    driver.window.docks["View"].raise_()
    driver.press_keys("C", "Shift+H", "O")


def capture_deliveries(driver: WindowDriver) -> None:
    """Capture the export dialog, and the largest wall's elevation in colour and in classes."""
    driver.press_keys("Ctrl+E")
    dialog = QApplication.activeModalWidget()
    dialog.directory_edit.setText("/home/you/Documents/Demo street classified")
    dialog.flag_check_boxes["instances"].setChecked(True)
    driver.wait_until(lambda: dialog.plan)
    driver.save_screenshot("export.png", dialog)
    dialog.reject()

    with tempfile.TemporaryDirectory() as directory:
        export_elevations(driver.project.snapshot(), directory)
        paths = [Path(directory, f"street_wall1_{kind}.png") for kind in ("colour", "classes")]
        walls = Image.fromarray(np.vstack([Image.open(path).convert("RGBA") for path in paths]))
    image = Image.alpha_composite(Image.new("RGBA", walls.size, "white"), walls).convert("RGB")
    image.thumbnail((ELEVATION_WIDTH, ELEVATION_WIDTH))
    image.save(IMAGE_DIRECTORY / "elevation.jpg", quality=JPEG_QUALITY)


def capture_audit(driver: WindowDriver) -> None:
    """Answer one audit, and capture the first question of a second."""
    project = driver.project
    driver.window.start_audit()
    driver.wait_until(lambda: project.open_audit)
    point_indices = project.open_audit.questions["point"].tolist()
    project.record_answers(dict(enumerate(map(driver.get_true_class_id, point_indices))))
    driver.wait_for_workers()
    driver.window.start_audit()
    driver.wait_until(lambda: project.open_audit)
    driver.wait_for_refresh()
    driver.save_screenshot("audit.jpg")


def save_animation(frames: list[tuple[Image.Image, int]]) -> None:
    """Write the `frames`, each an image and its milliseconds, as demo.webp."""
    images, durations = zip(*frames)
    images[0].save(
        IMAGE_DIRECTORY / "demo.webp",
        save_all=True,
        append_images=images[1:],
        duration=durations,
        quality=WEBP_QUALITY,
        minimize_size=True,
    )


def main() -> None:
    """Open the demo project, and write every picture."""
    controller = ApplicationController(start_qt())
    controller.set_auto_train(False)
    controller.open_project(project_locations.ensure_demo_project(STREET, ignore_event))
    driver = WindowDriver(controller)
    capture_starter_project(driver)
    capture_clicks(driver)
    capture_training(driver)
    capture_finishing(driver)
    capture_deliveries(driver)
    capture_audit(driver)
    save_animation(driver.frames)
    controller.window.close()


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as data_directory,
        patch("platformdirs.user_data_path", return_value=Path(data_directory)),
    ):
        main()

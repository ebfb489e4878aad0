"""The input events, waits and stall measurements that the scenarios of window.py share.

Qt, NumPy and the application are imported inside methods, so that the application's own imports
count towards its start-up time.
"""

import sys
import time
from dataclasses import replace

FACADE_SPAN_METRES = 20  # the height of the view while clicking
LASSO_POINT_COUNT = 1_000_000
TIMEOUT_SECONDS = 3600


class WindowDriver:
    """Replaces the application's event loop, sends input events, and collects `metrics`."""

    def __init__(self, application, arguments):
        from PySide6.QtCore import QEvent, QObject, QTimer

        self.application, self.arguments = application, arguments
        self.start_time = arguments.start_time
        self.window = next(
            widget for widget in application.topLevelWidgets() if hasattr(widget, "controller")
        )
        self.workspace = self.window.controller.workspace
        self.metrics, self.frame_times, self.stalls = {}, [], []
        self._draw_seconds, self._last_tick_time = 0.0, time.perf_counter()
        user = self

        class DrawEventFilter(QObject):
            """Times the events that draw, so that stalls can be reported without them."""

            def eventFilter(self, watched, event):
                if event.type() == QEvent.Type.UpdateRequest:
                    return user._time_draw_event(watched.event, event)
                if event.type() == QEvent.Type.Timer and watched is not user.window:
                    return user._time_draw_event(watched.event, event)
                return False

        self._event_filter = DrawEventFilter()
        self.window.installEventFilter(self._event_filter)
        self._tick_timer = QTimer(interval=2, timeout=self._record_tick)
        self._tick_timer.start()
        if self.workspace:
            self.scene, self.viewer = self.workspace.scene, self.window.viewer
            self.workspace.training.set_automatic(False)
            # The canvas draws parts of a frame from its timers.
            for timer in self.viewer.canvas.findChildren(QTimer):
                timer.installEventFilter(self._event_filter)
            self.viewer.canvas.frameSwapped.connect(lambda: self.frame_times.append(time.time()))

    def _time_draw_event(self, handler, event):
        """Deliver `event` to `handler`, count the time as drawing, and report it as handled."""
        start_time = time.perf_counter()
        handler(event)
        self._draw_seconds += time.perf_counter() - start_time
        return True

    def _record_tick(self):
        """Record the seconds since the last timer tick, without and with drawing."""
        now = time.perf_counter()
        elapsed = now - self._last_tick_time
        self.stalls.append((elapsed - self._draw_seconds, elapsed))
        self._last_tick_time, self._draw_seconds = now, 0.0

    def record_stalls(self, phase):
        """Store the longest event-loop stalls of `phase` in milliseconds, and start a new phase."""
        without_drawing, with_drawing = map(max, zip(*self.stalls))
        self.metrics[f"stall_{phase}_ms"] = 1000 * without_drawing
        self.metrics[f"stall_{phase}_with_drawing_ms"] = 1000 * with_drawing
        self.stalls.clear()
        print(f"Finished {phase}", file=sys.stderr, flush=True)

    def wait_until(self, condition):
        """Process events until `condition()` is truthy, and return that `time.time()`.

        Exits on a warning, an unhandled exception or a timeout.
        """
        from PySide6.QtCore import QEventLoop

        controller = self.window.controller
        deadline = time.time() + TIMEOUT_SECONDS
        while not condition():
            self.application.processEvents(QEventLoop.ProcessEventsFlag.WaitForMoreEvents)
            warnings = self.window.warning_banner.messages
            if warnings or controller.error_box or time.time() > deadline:
                sys.exit(f"{warnings}\n{controller.log_file.read_text()}")
        return time.time()

    def process_events(self, seconds):
        """Run the event loop for `seconds`."""
        end_time = time.time() + seconds
        self.wait_until(lambda: time.time() > end_time)

    def is_frame_complete(self):
        """Return whether the canvas shows all of the scene's current render data."""
        return bool(self.scene.render_data.layers) and self.viewer.canvas.is_up_to_date

    def wait_until_idle(self):
        """Wait for the workspace's tasks and the frame, and return the time of completion."""
        return self.wait_until(lambda: self.workspace.is_idle and self.is_frame_complete())

    def wait_for_workers(self):
        """Wait until the worker processes are idle, and return that time."""
        self.process_events(0.1)
        return self.wait_until(lambda: self.workspace.session.assistant.is_idle)

    def send_mouse_event(self, action, pixel):
        """Send a left-button `action` ("Press", "Move" or "Release") at the viewer's `pixel`."""
        from PySide6.QtCore import QPoint, Qt
        from PySide6.QtTest import QTest

        position = self.viewer.input_overlay.mapTo(self.window, QPoint(*map(round, pixel)))
        buttons = () if action == "Move" else (Qt.MouseButton.LeftButton, Qt.KeyboardModifier(0))
        getattr(QTest, f"mouse{action}")(self.window.windowHandle(), *buttons, position)

    def press_key(self, key):
        """Send the key sequence `key`, such as "Ctrl+Z"."""
        from PySide6.QtGui import QKeySequence
        from PySide6.QtTest import QTest

        QTest.keySequence(self.window.windowHandle(), QKeySequence(key))

    def save_screenshot(self, name):
        """Save the window as `name`.png if --pictures is given, without counting a stall."""
        if self.arguments.pictures:
            self.window.grab().save(str(self.arguments.pictures / f"{name}.png"))
            self._last_tick_time = time.perf_counter()

    def has_drawn(self):
        """Return whether the canvas has drawn any points."""
        return bool(self.viewer.canvas.displayed_data.layers)

    def get_visible_pixels(self):
        """Return the (N, 2) pixels of visible points, ordered by distance from the centre."""
        import numpy as np

        camera = self.scene.camera
        pixels = np.vstack(list(self.scene.depth_buffer.visible_pixels.values()))
        distances = np.hypot(*(pixels - (camera.width / 2, camera.height / 2)).T)
        return pixels[distances.argsort()]

    def wait_for_edit(self):
        """Wait until the pending edit is committed and drawn, and return that time."""
        self.wait_until(lambda: not self.workspace.editor.is_busy)
        revision = self.workspace.project.revision
        self.wait_until(lambda: self.scene.rendered_request.snapshot.revision == revision)
        render_data, canvas = self.scene.render_data, self.viewer.canvas
        return self.wait_until(lambda: canvas.displayed_data.revision >= render_data.revision)

    def activate_window(self):
        """Dismiss any question about the scans' existing classes, and give the window the focus."""
        if dialog := self.application.activeModalWidget():
            dialog.reject()
        self.window.activateWindow()
        self.wait_until(self.window.isActiveWindow)

    def zoom_to_facade(self):
        """Move the camera to the most central point."""
        position = self.scene.pick_point(tuple(self.get_visible_pixels()[0])).position
        camera = replace(self.scene.camera.with_target(position), span=FACADE_SPAN_METRES)
        self.workspace.camera_controller.set_camera(camera)

    def begin_lasso(self):
        """Drag around about `LASSO_POINT_COUNT` points, occluded or not; return the last pixel."""
        import numpy as np

        camera, clouds = self.scene.camera, self.scene.clouds
        point_count = sum(len(cloud.scan) for cloud in clouds)
        positions = np.vstack([cloud.get_positions(cloud.subsample_indices) for cloud in clouds])
        pixel_x = camera.project_points(positions)[:, 0]
        fraction = min(1.05 * LASSO_POINT_COUNT / point_count, 1)
        left, right = np.nanquantile(pixel_x, [0.5 - fraction / 2, 0.5 + fraction / 2])
        left, right = np.clip([left, right], 1, camera.width - 2)
        self.press_key("L")
        self.press_key("T")
        self.send_mouse_event("Press", (left, 1))
        for corner in ((left, camera.height - 2), (right, camera.height - 2), (right, 1)):
            self.send_mouse_event("Move", corner)
        self.process_events(0.1)
        return right, 1

    def end_lasso(self, pixel):
        """Release the mouse button at `pixel`, and stop selecting occluded points."""
        self.send_mouse_event("Release", pixel)
        self.press_key("T")

    def undo_until(self, revision):
        """Undo edits until the project is at `revision`."""
        while self.workspace.project.revision != revision:
            self.workspace.editor.undo()
            self.process_events(0.01)
            self.wait_until(lambda: not self.workspace.editor.is_busy)

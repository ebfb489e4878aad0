"""The transparent widget over the canvas, which handles the mouse and draws all annotations.

Repainting it does not redraw the points, and eye-dome lighting does not affect its content.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from PySide6.QtCore import QEvent, QPointF, Qt, QTimer
from PySide6.QtGui import QMouseEvent, QPainter, QPaintEvent, QResizeEvent, QWheelEvent
from PySide6.QtWidgets import QWidget

from mpg_annotator.model.overlays import describe_point
from mpg_annotator.model.rendering.picking import Hit
from mpg_annotator.model.view.camera import Pixel
from mpg_annotator.model.workspace import Workspace
from mpg_annotator.tools import TOOLS, Tool
from mpg_annotator.tools.box_handles import drag_box_handle, draw_box_handles, find_box_handle
from mpg_annotator.tools.navigation import Drag, orbit_camera, pan_camera, zoom_camera
from mpg_annotator.viewer import hud
from mpg_annotator.widgets import marker_painting
from mpg_annotator.widgets.captions import draw_caption

HOVER_MILLISECONDS = 25
CUTAWAY_CAPTION = "What hid the ringed point is cut away."
Button, Modifier = Qt.MouseButton, Qt.KeyboardModifier


@contextmanager
def _report_errors() -> Iterator[None]:
    """Pass an exception to `sys.excepthook`. PySide would delay it and change its message."""
    try:
        yield
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)


class InputOverlay(QWidget):
    """Routes mouse input to the camera or the active tool, and paints markers and legends."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(mouseTracking=True, focusPolicy=Qt.FocusPolicy.StrongFocus)
        self.setCursor(Qt.CursorShape.CrossCursor)
        self.setContextMenuPolicy(Qt.ContextMenuPolicy.PreventContextMenu)
        self._workspace, self._scene = workspace, workspace.scene
        self._tools = {tool.name: tool(workspace) for tool in TOOLS}
        self._drag: tuple[Qt.MouseButton, Drag] | None = None
        self._previous_tool = self.tool
        self.hovered_hit: Hit | None = None
        self.hover_details: list[tuple[str, str]] = []
        self._hover_timer = QTimer(self, singleShot=True, interval=HOVER_MILLISECONDS)
        self._hover_timer.timeout.connect(self._update_hover)
        self._scene.depth_buffer_changed.connect(self._update_hover)
        workspace.camera_controller.camera_moved.connect(self._update_hover)
        workspace.editor.changed.connect(self._on_tool_changed)
        for signal in (
            workspace.markers.changed,
            workspace.review.changed,
            workspace.object_selection.changed,
            workspace.repeats.changed,
            self._scene.display_changed,
        ):
            signal.connect(self.update)

    @property
    def tool(self) -> Tool:
        """Return the instance of the tool that the editor's settings name."""
        return self._tools[self._workspace.editor.settings.tool]

    def cancel_gesture(self) -> None:
        """Discard the current drag and the active tool's gesture."""
        self._drag = None
        self.tool.cancel_gesture()
        self.update()

    @_report_errors()
    def mousePressEvent(self, event: QMouseEvent) -> None:
        """Start a pan, orbit, handle or tool drag, by the button and the modifier keys."""
        pixel, button, modifiers = _get_event_pixel(event), event.button(), event.modifiers()
        self._cancel_drag_if_released(event.buttons() & ~button)
        if self._drag is not None:
            return

        def refine_selection(click_pixel: Pixel) -> None:
            """Pass a left click with a modifier key to the tool."""
            if button == Button.LeftButton:
                is_included = bool(modifiers & Modifier.ShiftModifier)
                self.tool.refine_selection(click_pixel, is_included=is_included)

        if button == Button.RightButton or modifiers & Modifier.ShiftModifier:
            drag = pan_camera(self._scene, pixel, refine_selection)
        elif button == Button.MiddleButton or modifiers & Modifier.ControlModifier:
            drag = orbit_camera(self._scene, pixel, refine_selection)
        elif button == Button.LeftButton:
            handle = find_box_handle(self._scene, pixel)
            drag = drag_box_handle(self._scene, handle, pixel) if handle else self.tool.press(pixel)
        else:
            return
        next(drag)
        self._drag = button, drag
        self.update()

    @_report_errors()
    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        """Send the cursor's pixel to the current drag, or else schedule a hover update."""
        self._scene.set_cursor_pixel(_get_event_pixel(event))
        self._cancel_drag_if_released(event.buttons())
        if self._drag is not None:
            with suppress(StopIteration):
                self._drag[1].send(self._scene.cursor_pixel)
        elif not self._hover_timer.isActive():
            self._hover_timer.start()
        self.update()

    @_report_errors()
    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        """Finish the current drag if its button was released."""
        if self._drag is not None and self._drag[0] == event.button():
            drag, self._drag = self._drag[1], None
            self.update()
            with suppress(StopIteration):
                drag.send(None)

    @_report_errors()
    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        """Offer a left double click to the tool, and otherwise treat it as a press."""
        if not (
            event.button() == Button.LeftButton
            and not find_box_handle(self._scene, _get_event_pixel(event))
            and self.tool.handle_double_click(_get_event_pixel(event))
        ):
            self.mousePressEvent(event)
        self.update()

    def wheelEvent(self, event: QWheelEvent) -> None:
        """Zoom towards the cursor, unless a drag is in progress."""
        if self._drag is None and (notch_count := event.angleDelta().y() / 120):
            zoom_camera(self._scene, _get_event_pixel(event), notch_count)

    def leaveEvent(self, event: QEvent) -> None:
        """Clear the cursor position and the hovered point."""
        self._scene.set_cursor_pixel(None)
        self._update_hover()

    def resizeEvent(self, event: QResizeEvent) -> None:
        """Resize the camera's viewport to match this widget."""
        self._scene.camera_controller.resize_viewport(self.width(), self.height())

    def paintEvent(self, event: QPaintEvent) -> None:
        """Draw the annotations, the hovered point's details, the question target and the tool."""
        with QPainter(self) as painter:
            # The Classes panel already serves as the legend of that overlay.
            self.draw_annotations(painter, omitted_legend="Classes")
            camera = self._scene.camera
            if self.hover_details:
                hud.draw_details(painter, self.hover_details, camera)
            if hit := self._workspace.review.hit:
                marker_painting.draw_target(painter, self._project_hit(hit))
            if self._scene.display.cutaway:
                draw_caption(painter, [CUTAWAY_CAPTION], QPointF(self.width() / 2, self.height()))
            draw_box_handles(painter, self._scene)
            hovered_hit = None if hit else self.hovered_hit  # Draw only one ring.
            self.tool.draw_preview(painter, self._project_hit(hovered_hit) if hovered_hit else None)

    def draw_annotations(self, painter: QPainter, omitted_legend: str = "") -> None:
        """Draw what screenshots include: the markers, clip box, axes, scale bar and legends.

        The legend whose title is `omitted_legend` is skipped.
        """
        scene, camera = self._scene, self._scene.camera
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setFont(self.font())
        for markers in self._workspace.markers.visible_markers:
            marker_painting.draw_markers(painter, markers, self._workspace.project.scheme, camera)
        if scene.display.box:
            marker_painting.draw_box(painter, scene.display.box, camera)
        if scene.render_data.layers:
            hud.draw_axes_and_scale(painter, camera)
            legends = [
                legend for legend in scene.render_data.legends if legend.title != omitted_legend
            ]
            hud.draw_legends(painter, legends, camera)

    def _cancel_drag_if_released(self, pressed_buttons: Qt.MouseButton) -> None:
        """Cancel the current drag if its button is not in `pressed_buttons`.

        A dialog or menu that opens during a drag receives the release event, so the brush would
        otherwise keep painting.
        """
        if self._drag is not None and not pressed_buttons & self._drag[0]:
            self.cancel_gesture()

    def _project_hit(self, hit: Hit) -> QPointF:
        """Return the pixel at which the point `hit` is drawn."""
        return QPointF(*self._scene.camera.project_points(hit.position)[0, :2])

    def _on_tool_changed(self) -> None:
        """Cancel the previous tool's gesture if the active tool changed, and repaint."""
        if self._previous_tool is not self.tool:
            self._previous_tool.cancel_gesture()
            self._previous_tool, self._drag = self.tool, None
        self.update()

    def _update_hover(self) -> None:
        """Pick the point under the cursor, and list its attributes in `hover_details`."""
        scene, cursor_pixel = self._scene, self._scene.cursor_pixel
        handle = find_box_handle(scene, cursor_pixel)
        self.setCursor(Qt.CursorShape.SizeAllCursor if handle else Qt.CursorShape.CrossCursor)
        can_pick = not (handle or scene.camera_controller.is_moving)
        self.hovered_hit = self.tool.pick_point(cursor_pixel) if cursor_pixel and can_pick else None
        self.hover_details = []
        if hit := self.hovered_hit:
            frame = hit.cloud.scan.frame
            decimals = 8 if frame.is_geographic else 3
            x, y, z = frame.to_file(hit.cloud.scan.xyz[hit.point_index])
            self.hover_details = describe_point(scene.get_point_attributes(hit), scene.display)
            if self.hover_details and scene.is_noise(hit):
                self.hover_details = [("Class", "noise in the file, and so in exports")]
            if len(scene.clouds) > 1:
                self.hover_details.append(("Scan", hit.cloud.entry.name))
            self.hover_details.append(("XYZ", f"{x:.{decimals}f}   {y:.{decimals}f}   {z:.3f}"))
        self.update()


def _get_event_pixel(event: QMouseEvent | QWheelEvent) -> Pixel:
    """Return the event's (x, y) position in the widget's logical pixels."""
    return event.position().x(), event.position().y()

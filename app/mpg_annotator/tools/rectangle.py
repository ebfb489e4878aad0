"""The rectangle tool, which selects a window or a door of a faced wall in one drag."""

from PySide6.QtCore import QPointF, QRectF
from PySide6.QtGui import QPainter, QPen

from mpg_annotator.model.view.camera import Pixel
from mpg_annotator.tools.base import Tool, ToolOption
from mpg_annotator.tools.navigation import Drag, wait_for_drag


class RectangleTool(Tool):
    """Selects the points inside a screen-aligned rectangle."""

    name, icon, key = "Rectangle", "selection", "R"
    tip = "Drag a rectangle over points"
    hint = "Drag from corner to corner. Press F first, to face the wall."
    uses_drag = True
    options = (ToolOption.SELECT_OCCLUDED, ToolOption.SOURCE)

    _rectangle: QRectF | None = None

    def press(self, start: Pixel) -> Drag:
        """Track the rectangle from `start` to the cursor, and apply it on release."""
        pixel = yield from wait_for_drag(start)
        while pixel is not None:
            self._rectangle = QRectF(QPointF(*start), QPointF(*pixel)).normalized()
            pixel = yield
        rectangle, self._rectangle = self._rectangle, None
        if rectangle is not None:
            self.apply_shape(lambda painter, colour: painter.fillRect(rectangle, colour))

    def cancel_gesture(self) -> None:
        """Discard the rectangle in progress."""
        self._rectangle = None

    def draw_preview(self, painter: QPainter, hover_position: QPointF | None) -> None:
        """Draw the rectangle in progress."""
        if self._rectangle is not None:
            painter.setPen(QPen(self.get_mode_colour(), 1.5))
            painter.setBrush(self.get_mode_colour(70))
            painter.drawRect(self._rectangle)

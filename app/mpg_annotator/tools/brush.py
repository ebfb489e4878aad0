"""The brush tool."""

from PySide6.QtCore import QPointF, Qt
from PySide6.QtGui import QColor, QPainter, QPen

from mpg_annotator.model.view.camera import Pixel
from mpg_annotator.tools.base import Tool, ToolOption
from mpg_annotator.tools.navigation import Drag
from mpg_annotator.widgets.marker_painting import draw_ring


class BrushTool(Tool):
    """Selects the points under a stroke of a round brush."""

    name, icon, key = "Brush", "brush", "B"
    tip = "Paint over points"
    hint = "Drag to paint; [ and ] change the size. Right-drag pans."
    uses_drag = True
    options = (ToolOption.SELECT_OCCLUDED, ToolOption.SOURCE, ToolOption.RADIUS)

    _stroke_pixels: tuple[Pixel, ...] = ()

    def press(self, start: Pixel) -> Drag:
        """Collect the stroke's pixels, and apply the stroke when the button is released."""
        self._stroke_pixels = (start,)
        while (pixel := (yield)) is not None:
            self._stroke_pixels += (pixel,)
        try:
            self.apply_shape(self._draw_stroke)
        finally:
            self.cancel_gesture()

    def handle_double_click(self, pixel: Pixel) -> bool:
        """Return False, so that the second click starts a new stroke."""
        return False

    def cancel_gesture(self) -> None:
        """Discard the stroke in progress."""
        self._stroke_pixels = ()

    def draw_preview(self, painter: QPainter, hover_position: QPointF | None) -> None:
        """Draw the stroke in progress, and the brush outline at the cursor."""
        if self._stroke_pixels:
            self._draw_stroke(painter, self.get_mode_colour(130))
        if cursor_pixel := self.scene.cursor_pixel:
            draw_ring(
                painter, QPointF(*cursor_pixel), self.editor.settings.radius, self.get_mode_colour()
            )

    def _draw_stroke(self, painter: QPainter, colour: QColor) -> None:
        """Draw the collected pixels as a polyline with the brush's diameter."""
        pen = QPen(colour, 2 * self.editor.settings.radius)
        pen.setCapStyle(Qt.PenCapStyle.RoundCap)
        pen.setJoinStyle(Qt.PenJoinStyle.RoundJoin)
        painter.setPen(pen)
        points = [QPointF(*pixel) for pixel in self._stroke_pixels]
        # The offset point gives a stroke of one pixel a length, without which Qt draws nothing.
        painter.drawPolyline([points[0] + QPointF(0.01, 0), *points])

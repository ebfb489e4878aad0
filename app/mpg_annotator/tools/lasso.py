"""The lasso tool, which draws freehand outlines and polygons."""

import math

import numpy as np
from PySide6.QtCore import QPointF, Qt
from PySide6.QtGui import QColor, QPainter, QPen

from mpg_annotator.model.view.camera import Pixel
from mpg_annotator.tools.base import Tool, ToolOption
from mpg_annotator.tools.navigation import Drag, wait_for_drag
from mpg_annotator.widgets.marker_painting import OUTLINE_COLOUR, draw_ring

CLOSING_DISTANCE_PIXELS = 9


class LassoTool(Tool):
    """Selects the points inside a freehand outline, or a polygon of clicked vertices."""

    name, icon, key = "Lasso", "lasso", "L"
    tip = "Draw around points, freehand or corner by corner"
    hint = "Drag around an area, or click its corners and press Enter."
    uses_drag = True
    options = (ToolOption.SELECT_OCCLUDED, ToolOption.SOURCE)

    _vertices: tuple[np.ndarray, ...] = ()  # 3D positions, so that they follow the camera

    def press(self, start: Pixel) -> Drag:
        """Add a vertex for a click or a run of vertices for a drag, or close the polygon.

        A click near the first vertex closes the polygon. A drag that starts a new outline closes it
        on release.
        """
        outline = self._project_outline()
        if len(outline) > 2 and math.dist(start, outline[0]) < CLOSING_DISTANCE_PIXELS:
            yield from wait_for_drag(start)
            self.finish_gesture()
            return
        hit, camera = self.scene.pick_point(start), self.scene.camera
        camera = camera.focus_on_position(hit.position) if hit else camera
        self._vertices += (camera.unproject_pixel(start),)
        pixel = yield from wait_for_drag(start)
        is_freehand = pixel is not None and not outline
        while pixel is not None:
            self._vertices += (camera.unproject_pixel(pixel),)
            pixel = yield
        if is_freehand:
            self.finish_gesture()

    def handle_double_click(self, pixel: Pixel) -> bool:
        """Close the polygon, and return whether one was in progress."""
        return self.finish_gesture()

    def finish_gesture(self) -> bool:
        """Apply the polygon if it has 3 or more vertices, and return whether it had any."""
        outline = [QPointF(*pixel) for pixel in self._project_outline()]
        self.cancel_gesture()
        if len(outline) > 2:
            self.apply_shape(lambda painter, colour: _fill_polygon(painter, colour, outline))
        return bool(outline)

    def cancel_gesture(self) -> None:
        """Discard the polygon's vertices."""
        self._vertices = ()

    def draw_preview(self, painter: QPainter, hover_position: QPointF | None) -> None:
        """Draw the polygon in progress, extended to the cursor, and mark its first vertex."""
        if not (outline := self._project_outline()):
            return
        points = [QPointF(*pixel) for pixel in (*outline, self.scene.cursor_pixel or outline[-1])]
        _fill_polygon(painter, self.get_mode_colour(70), points)
        for pen in (QPen(OUTLINE_COLOUR, 3.5), QPen(self.get_mode_colour(), 1.5)):
            painter.setPen(pen)
            painter.drawPolyline(points)
        draw_ring(painter, points[0], 5, self.get_mode_colour())

    def _project_outline(self) -> list[Pixel]:
        """Return the vertices' pixels in the current view, omitting those behind the camera."""
        pixels = self.scene.camera.project_points(np.reshape(self._vertices, (-1, 3)))[:, :2]
        return [(x, y) for x, y in pixels.tolist() if math.isfinite(x)]


def _fill_polygon(painter: QPainter, colour: QColor, points: list[QPointF]) -> None:
    """Fill the polygon `points` with `colour`, including any self-overlapping area."""
    painter.setPen(Qt.PenStyle.NoPen)
    painter.setBrush(colour)
    painter.drawPolygon(points, Qt.FillRule.WindingFill)

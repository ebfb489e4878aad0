"""The ruler, which measures between two points of the scans."""

import numpy as np
from PySide6.QtCore import QLineF, QPointF
from PySide6.QtGui import QColor, QPainter, QPen

from mpg_annotator.model.rendering.picking import Hit
from mpg_annotator.model.view.camera import Pixel
from mpg_annotator.tools.click_tools import PointTool
from mpg_annotator.widgets.captions import draw_caption
from mpg_annotator.widgets.marker_painting import OUTLINE_COLOUR, draw_ring

RULER_COLOUR = QColor("white")


class RulerTool(PointTool):
    """Shows the distance between two clicked points, and changes no label."""

    name, icon, key = "Ruler", "ruler", "D"
    edits_labels = False
    tip = "Measure the distance between two points"
    hint = "Click two points to measure between them. Esc clears the ruler, and C labels again."

    _end_positions: tuple[np.ndarray, ...] = ()  # none, one or two, in world metres
    _hovered_hit: Hit | None = None

    def describe_measurement(self) -> list[str]:
        """Return lines with the distance and its components, or none without two points."""
        if len(positions := self._get_positions()) < 2:
            return []
        offset = positions[1] - positions[0]
        return [
            f"{np.linalg.norm(offset):.3f} m",
            f"{np.linalg.norm(offset[:2]):.3f} horizontal, {abs(offset[2]):.3f} vertical",
        ]

    def pick_point(self, pixel: Pixel) -> Hit | None:
        """Return the point at `pixel`, to which an unfinished measurement extends."""
        self._hovered_hit = super().pick_point(pixel)
        return self._hovered_hit

    def apply_to_point(self, hit: Hit) -> None:
        """End the measurement at `hit`, or start a new one there."""
        start = self._end_positions if len(self._end_positions) == 1 else ()
        self._end_positions = (*start, hit.position)

    def cancel_gesture(self) -> None:
        """Discard the measurement."""
        self._end_positions, self._hovered_hit = (), None

    def get_mode_colour(self, alpha: int = 255) -> QColor:
        """Return `RULER_COLOUR`, as neither the edit mode nor the class applies."""
        return RULER_COLOUR

    def draw_preview(self, painter: QPainter, hover_position: QPointF | None) -> None:
        """Draw a ring around the hovered point, and the measured line with its length."""
        super().draw_preview(painter, hover_position)
        pixels = self.scene.camera.project_points(np.reshape(self._get_positions(), (-1, 3)))[:, :2]
        ends = [QPointF(*pixel) for pixel in pixels if np.isfinite(pixel).all()]
        if len(ends) == 2:
            for pen in (QPen(OUTLINE_COLOUR, 4), QPen(RULER_COLOUR, 2)):
                painter.setPen(pen)
                painter.drawLine(QLineF(*ends))
        for end in ends:
            draw_ring(painter, end, 3, RULER_COLOUR)
        if len(ends) == 2:
            anchor = QPointF((ends[0].x() + ends[1].x()) / 2, min(end.y() for end in ends) - 12)
            draw_caption(painter, self.describe_measurement(), anchor)

    def _get_positions(self) -> tuple[np.ndarray, ...]:
        """Return the clicked positions, with the hovered one as the end if there is only one."""
        if len(self._end_positions) == 1 and self._hovered_hit:
            return *self._end_positions, self._hovered_hit.position
        return self._end_positions

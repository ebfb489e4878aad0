"""Paints text that stays legible over the 3D view."""

from collections.abc import Sequence

from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QPainter

from mpg_annotator.theme import get_colour

PADDING = 8


def draw_caption(painter: QPainter, lines: Sequence[str], anchor: QPointF) -> None:
    """Draw `lines` centred above `anchor`, moved if necessary to stay inside the view.

    All lines but the first are muted.
    """
    metrics, device = painter.fontMetrics(), painter.device()
    width, line_height = max(map(metrics.horizontalAdvance, lines)) + 2, metrics.height()
    height, margin = line_height * len(lines), 2 * PADDING
    left = max(min(anchor.x() - width / 2, device.width() - width - margin), margin)
    top = max(min(anchor.y() - PADDING, device.height() - margin) - height, margin)
    draw_background(painter, QRectF(left, top, width, height))
    for index, line in enumerate(lines):
        painter.setPen(get_colour("muted" if index else "text"))
        row_rectangle = QRectF(left, top + index * line_height, width, line_height)
        painter.drawText(row_rectangle, Qt.AlignmentFlag.AlignCenter, line)


def draw_background(painter: QPainter, content: QRectF) -> float:
    """Draw a translucent, padded rectangle behind `content`, and return its top y."""
    background = content.adjusted(-PADDING, -PADDING, PADDING, PADDING)
    painter.setPen(Qt.PenStyle.NoPen)
    painter.setBrush(get_colour("panel", 220))
    painter.drawRoundedRect(background, 6, 6)
    return background.top()

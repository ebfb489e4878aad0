"""Paints the head-up display: legends, the scale bar, the axes and the hovered point's details."""

import math
from collections.abc import Sequence

from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QLinearGradient, QPainter, QPen

from mpg_annotator.model.view.camera import Camera
from mpg_annotator.model.view.colour_maps import Legend
from mpg_annotator.theme import get_colour
from mpg_annotator.widgets.captions import PADDING, draw_background

MARGIN = 10
COLOUR_BAR_WIDTH = 170
MAX_SWATCHES = 16
MAX_TEXT_WIDTH = 190
AXIS_PIXELS = 22
AXIS_COLOURS = ("#F0705F", "#4DB87A", "#5AA2FF")
LEFT = Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter
RIGHT = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
CENTRE = Qt.AlignmentFlag.AlignCenter


def draw_legends(painter: QPainter, legends: Sequence[Legend], camera: Camera) -> None:
    """Draw `legends` stacked in the bottom right corner of the viewport."""
    bottom = float(camera.height - MARGIN)
    for legend in reversed(legends):
        bottom = _draw_legend(painter, legend, camera.width - MARGIN, bottom) - MARGIN / 2


def _draw_legend(painter: QPainter, legend: Legend, right: float, bottom: float) -> float:
    """Draw `legend` with its bottom right corner at (`right`, `bottom`), and return its top y."""
    metrics, swatches = painter.fontMetrics(), legend.swatches[:MAX_SWATCHES]
    line_height, hidden_count = metrics.height() + 2, len(legend.swatches) - len(swatches)
    notes = [
        text for text in (f"and {hidden_count} more" if hidden_count else "", legend.note) if text
    ]
    names = [
        metrics.elidedText(name, Qt.TextElideMode.ElideRight, MAX_TEXT_WIDTH)
        for name, _ in swatches
    ]
    widths = [metrics.horizontalAdvance(text) for text in (legend.title, *notes)]
    widths += [metrics.horizontalAdvance(name) + line_height for name in names]
    width = max(*widths, COLOUR_BAR_WIDTH * bool(legend.colour_map)) + 2
    height = line_height * (1 + len(swatches) + len(notes) + 2 * bool(legend.colour_map))
    row_rectangle = QRectF(right - width - PADDING, bottom - height - PADDING, width, line_height)
    top = draw_background(painter, QRectF(row_rectangle.x(), row_rectangle.y(), width, height))
    _draw_text(painter, row_rectangle, legend.title, "muted")
    for name, (_, colour) in zip(names, swatches):
        row_rectangle.translate(0, line_height)
        painter.setPen(Qt.PenStyle.NoPen)
        painter.setBrush(QColor(colour))
        painter.drawRoundedRect(
            QRectF(row_rectangle.x(), row_rectangle.center().y() - 5, 10, 10), 2, 2
        )
        _draw_text(painter, row_rectangle.adjusted(line_height, 0, 0, 0), name)
    if legend.colour_map:
        row_rectangle.translate(0, line_height)
        gradient = QLinearGradient(row_rectangle.topLeft(), row_rectangle.topRight())
        for step, colour in enumerate(legend.colour_map):
            gradient.setColorAt(step / (len(legend.colour_map) - 1), QColor(colour))
        painter.fillRect(row_rectangle.adjusted(0, 4, 0, -3), gradient)
        row_rectangle.translate(0, line_height)
        alignments = (LEFT, CENTRE, RIGHT) if len(legend.ticks) == 3 else (LEFT, RIGHT)
        for tick, alignment in zip(legend.ticks, alignments):
            _draw_text(painter, row_rectangle, tick, alignment=alignment)
    for note in notes:
        row_rectangle.translate(0, line_height)
        _draw_text(painter, row_rectangle, note)
    return top


def draw_details(painter: QPainter, lines: Sequence[tuple[str, str]], camera: Camera) -> None:
    """Draw (heading, text) `lines` in the bottom left corner, above the axes."""
    metrics = painter.fontMetrics()
    line_height = metrics.height() + 2
    heading_width, text_width = (
        max(map(metrics.horizontalAdvance, column)) + 8 for column in zip(*lines)
    )
    top = camera.height - 2 * (MARGIN + AXIS_PIXELS) - 3 * PADDING - line_height * len(lines)
    row_rectangle = QRectF(MARGIN + PADDING, top, heading_width + text_width, line_height)
    draw_background(painter, row_rectangle.adjusted(0, 0, -6, line_height * (len(lines) - 1)))
    for heading, text in lines:
        _draw_text(painter, row_rectangle, heading, "muted")
        _draw_text(painter, row_rectangle.adjusted(heading_width, 0, 0, 0), text)
        row_rectangle.translate(0, line_height)


def draw_axes_and_scale(painter: QPainter, camera: Camera) -> None:
    """Draw the orientation axes and the scale bar in the bottom left corner.

    In perspective, the scale is exact at the depth of the last orbit or zoom pivot.
    """
    metres = round_length(camera.metres_per_pixel * 120)
    length, radius = metres / camera.metres_per_pixel, AXIS_PIXELS + 6
    centre = QPointF(MARGIN + radius + 2, camera.height - MARGIN - radius - 2)
    left, baseline = centre.x() + radius + 12, centre.y() + 10
    bounds = QRectF(centre.x() - radius, centre.y() - radius, 2 * radius + 20 + length, 2 * radius)
    draw_background(painter, bounds.adjusted(6, 6, -4, -6))
    for axis in sorted(range(3), key=lambda index: -camera.forward[index]):
        direction = QPointF(camera.axes[0, axis], -camera.axes[1, axis])
        painter.setPen(QPen(QColor(AXIS_COLOURS[axis]), 1.6))
        painter.drawLine(centre, centre + direction * (AXIS_PIXELS - 7))
        label_position = centre + direction * AXIS_PIXELS
        if direction.manhattanLength() > 0.3:  # Omit the label of an axis seen end-on.
            painter.drawText(
                QRectF(label_position.x() - 8, label_position.y() - 9, 16, 16), CENTRE, "xyz"[axis]
            )
    painter.setPen(QPen(get_colour("text"), 1.2))
    corners = [
        (left, baseline - 5),
        (left, baseline),
        (left + length, baseline),
        (left + length, baseline - 5),
    ]
    painter.drawPolyline([QPointF(*corner) for corner in corners])
    text = f"{metres:g} m" if metres >= 1 else f"{metres * 100:g} cm"
    _draw_text(painter, QRectF(left, baseline - 22, length, 18), text, alignment=CENTRE)


def round_length(max_length: float) -> float:
    """Return the largest of 1, 2 or 5 times a power of ten that is at most `max_length`."""
    power = 10 ** math.floor(math.log10(max_length))
    return max(step * power for step in (1, 2, 5) if step * power <= max_length * 1.000001)


def _draw_text(
    painter: QPainter,
    row_rectangle: QRectF,
    text: str,
    role: str = "text",
    alignment: Qt.AlignmentFlag = LEFT,
) -> None:
    """Draw `text` in `row_rectangle`, in the theme's colour for `role`."""
    painter.setPen(get_colour(role))
    painter.drawText(row_rectangle, alignment, text)

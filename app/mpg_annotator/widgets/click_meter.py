"""The gauge that compares the click count with the label density that MPG is designed for."""

import math

from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QPainter, QPaintEvent, QPen
from PySide6.QtWidgets import QWidget

from mpg_annotator.theme import get_colour

RECOMMENDED_PERCENT_RANGE = (0.01, 0.1)  # per cent of all points
AXIS_PERCENT_RANGE = (0.0005, 0.5)


class ClickMeter(QWidget):
    """Draws the clicked percentage of all points on a log axis, with the recommended range."""

    def __init__(self) -> None:
        super().__init__()
        self.setFixedHeight(2 * self.fontMetrics().height() + 22)
        self.setMinimumWidth(self.fontMetrics().horizontalAdvance("100 clicks  0.0001% of points"))
        self.set_counts(0, 0)

    def set_counts(self, click_count: int, point_count: int) -> None:
        """Update the texts, the tooltip and the marker for the given totals."""
        self._percent = 100 * click_count / (point_count or 1)
        self.count_text = f"{click_count:,} click{'' if click_count == 1 else 's'}"
        decimals = max(1 - math.floor(math.log10(self._percent)), 0) if self._percent else 0
        self.percent_text = f"{self._percent:.{decimals}f}% of points"
        min_percent, max_percent = RECOMMENDED_PERCENT_RANGE
        min_clicks = math.ceil(point_count * min_percent / 100)
        max_clicks = math.ceil(point_count * max_percent / 100)
        self.setToolTip(
            f"MPG is made for {min_percent}% to {max_percent}% of the points: "
            f"here, {min_clicks:,} to {max_clicks:,} clicks."
            "\nStop sooner if the result is good."
        )
        self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        """Draw the counts, the axis with its recommended range, and the marker."""
        line_height, width = self.fontMetrics().height(), self.width()
        low_x, high_x, current_x = (
            self._compute_x(percent) for percent in (*RECOMMENDED_PERCENT_RANGE, self._percent)
        )
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.drawText(QRectF(0, 2, width, line_height), self.count_text)
            painter.setPen(get_colour("muted"))
            painter.drawText(
                QRectF(0, 2, width, line_height), Qt.AlignmentFlag.AlignRight, self.percent_text
            )
            for x, percent in zip((low_x, high_x), RECOMMENDED_PERCENT_RANGE):
                tick_rectangle = QRectF(x - 40, line_height + 20, 80, line_height)
                painter.drawText(tick_rectangle, Qt.AlignmentFlag.AlignHCenter, f"{percent}%")
            painter.setPen(Qt.PenStyle.NoPen)
            for left, right, role in ((0, width, "raised"), (low_x, high_x, "success")):
                painter.setBrush(get_colour(role))
                painter.drawRoundedRect(QRectF(left, line_height + 9, right - left, 6), 3, 3)
            painter.setPen(QPen(get_colour("panel"), 2))
            painter.setBrush(get_colour("text"))
            painter.drawEllipse(QPointF(current_x, line_height + 12), 6, 6)

    def _compute_x(self, percent: float) -> float:
        """Return the x pixel of `percent` on the logarithmic axis, clamped to its ends."""
        axis_min, axis_max = AXIS_PERCENT_RANGE
        fraction = math.log(max(percent, axis_min) / axis_min) / math.log(axis_max / axis_min)
        return 6 + min(fraction, 1) * (self.width() - 12)

"""The tool that outlines the objects, and splits and merges them."""

from collections.abc import Iterator

import numpy as np
from PySide6.QtCore import QLineF, QPointF, Qt
from PySide6.QtGui import QColor, QPainter, QPen, QPolygonF

from mpg_annotator.model.controllers.objects import SPLIT_MERGE_TOOL_NAME, DisplayedObject
from mpg_annotator.model.view.camera import Pixel
from mpg_annotator.tools.base import Tool
from mpg_annotator.tools.navigation import Drag, wait_for_drag
from mpg_annotator.widgets.captions import draw_caption
from mpg_annotator.widgets.marker_painting import OUTLINE_COLOUR, TARGET_COLOUR

MAX_DRAWN_OBJECTS = 400  # the nearest ones
MIN_NUMBERED_PIXELS = 22  # a narrower outline shows no id
LINE_SAMPLE_COUNT = 21


class SplitMergeTool(Tool):
    """Selects objects by clicks for a merge, and splits one along a dragged line."""

    name, icon, key = SPLIT_MERGE_TOOL_NAME, "vector-square", "P"
    edits_labels = False
    tip = "Outline each window, door and other object, and correct how they are divided"
    hint = "Drag a line across an object to split it. Click several, and Enter merges them."
    uses_drag = True

    _line: tuple[Pixel, Pixel] | None = None

    def press(self, start: Pixel) -> Drag:
        """Toggle the selection of a clicked object, or split the one that a drag crosses most."""
        controller = self.workspace.objects
        pixel = yield from wait_for_drag(start)
        while pixel is not None:
            self._line = start, pixel
            pixel = yield
        line, self._line = self._line, None
        displayed = self._find_object(np.linspace(*line, LINE_SAMPLE_COUNT) if line else [start])
        if displayed is None:
            controller.select_objects(())
            self.workspace.session.show_message("There is no object there.")
        elif line:
            controller.split_object(displayed, *line)
        else:
            controller.select_objects(controller.selected_ids ^ {displayed.record.id})

    def finish_gesture(self) -> bool:
        """Merge the selected objects, if there are any."""
        if has_selection := bool(self.workspace.objects.selected_ids):
            self.workspace.objects.merge_selection()
        return has_selection

    def cancel_gesture(self) -> None:
        """Discard the line in progress and the selection."""
        self._line = None
        self.workspace.objects.select_objects(())

    def draw_preview(self, painter: QPainter, hover_position: QPointF | None) -> None:
        """Draw the numbered outlines, the line in progress and the hovered object's size."""
        selected_ids, cursor = self.workspace.objects.selected_ids, self.scene.cursor_pixel
        for displayed, polygon in reversed(list(self._project_outlines())):
            is_selected = displayed.record.id in selected_ids
            colour = TARGET_COLOUR if is_selected else QColor("white")
            fill_colour = QColor(colour)
            fill_colour.setAlpha(70 if is_selected else 0)
            painter.setBrush(fill_colour)
            for pen in (QPen(OUTLINE_COLOUR, 3.5), QPen(colour, 1.5)):
                painter.setPen(pen)
                painter.drawPolygon(polygon)
            if (rectangle := polygon.boundingRect()).width() >= MIN_NUMBERED_PIXELS:
                _draw_id(painter, str(displayed.record.id), rectangle.center())
        if self._line:
            for pen in (QPen(OUTLINE_COLOUR, 4), QPen(TARGET_COLOUR, 2)):
                painter.setPen(pen)
                painter.drawLine(QLineF(*self._line[0], *self._line[1]))
        elif cursor and (hovered := self._find_object([cursor])):
            draw_caption(painter, [hovered.describe_size()], QPointF(cursor[0], cursor[1] - 16))

    def _project_outlines(self) -> Iterator[tuple[DisplayedObject, QPolygonF]]:
        """Yield the objects in view with their outlines in pixels, the nearest first."""
        camera, objects = self.scene.camera, self.workspace.objects.objects
        if not objects:
            return
        starts = np.cumsum([0, *(len(displayed.corners) for displayed in objects)])
        projected = camera.project_points(np.concatenate([item.corners for item in objects]))
        lows = np.minimum.reduceat(projected, starts[:-1])
        highs = np.maximum.reduceat(projected, starts[:-1])
        is_in_view = (highs[:, :2] >= 0) & (lows[:, :2] < (camera.width, camera.height))
        indices = np.flatnonzero(is_in_view.all(axis=1))
        for index in indices[np.argsort(lows[indices, 2])][:MAX_DRAWN_OBJECTS]:
            pixels = projected[starts[index] : starts[index + 1], :2].tolist()
            yield objects[index], QPolygonF([QPointF(*pixel) for pixel in pixels])

    def _find_object(self, pixels: np.ndarray | list[Pixel]) -> DisplayedObject | None:
        """Return the object whose outline contains most of `pixels`; of equals, the nearest."""
        points, best_object, best_count = [QPointF(*pixel) for pixel in pixels], None, 0
        for displayed, polygon in self._project_outlines():
            count = sum(polygon.containsPoint(point, Qt.FillRule.OddEvenFill) for point in points)
            if count > best_count:
                best_object, best_count = displayed, count
        return best_object


def _draw_id(painter: QPainter, text: str, centre: QPointF) -> None:
    """Draw `text` in white on a dark badge around `centre`."""
    badge = painter.fontMetrics().boundingRect(text).toRectF().adjusted(-4, 0, 4, 0)
    badge.moveCenter(centre)
    painter.setPen(Qt.PenStyle.NoPen)
    painter.setBrush(OUTLINE_COLOUR)
    painter.drawRoundedRect(badge, 4, 4)
    painter.setPen(QColor("white"))
    painter.drawText(badge, Qt.AlignmentFlag.AlignCenter, text)

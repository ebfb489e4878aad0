"""The tools that select a whole object with one click, and propose its repeats."""

import numpy as np
from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QImage, QPainter, QPen, QPolygonF

from mpg_annotator.key_names import format_modifier
from mpg_annotator.model.controllers.object_selection import OBJECT_TOOL_NAME
from mpg_annotator.model.controllers.repeats import REPEATS_TOOL_NAME
from mpg_annotator.model.selection.object_selection import ObjectSelection
from mpg_annotator.model.view.camera import Pixel
from mpg_annotator.model.view.highlight import HIGHLIGHT_COLOUR
from mpg_annotator.tools.base import Tool, ToolOption
from mpg_annotator.tools.navigation import Drag, orbit_camera
from mpg_annotator.widgets.captions import draw_caption
from mpg_annotator.widgets.marker_painting import OUTLINE_COLOUR, draw_ring

PREVIEW_ALPHA = 120


class ObjectTool(Tool):
    """Previews the object under the cursor, and selects it on a click."""

    name, icon, key = OBJECT_TOOL_NAME, "auto-fix", "W"
    tip = "Select a whole window, door, car or tree with one click"
    options = (ToolOption.SELECT_OCCLUDED, ToolOption.SOURCE)

    def format_hint(self) -> str:
        """Return the tool's gestures or, until the model has seen the view, say so."""
        if progress := self.workspace.object_selection.encoding_progress:
            percentage = f" {progress.done / progress.total:.0%}" if progress.total else ""
            return f"{progress.task}…{percentage} Meanwhile, a click selects a connected region."
        add, exclude = (format_modifier(modifier) for modifier in ("Shift", "Ctrl"))
        return f"Click an object. Tab: next outline. {add}-click: add. {exclude}-click: exclude."

    def press(self, start: Pixel) -> Drag:
        """Return a drag that orbits the camera, or selects if the cursor does not move."""
        return orbit_camera(self.scene, start, self.workspace.object_selection.select_object)

    def refine_selection(self, pixel: Pixel, *, is_included: bool) -> None:
        """Add to the last selection, or exclude from it."""
        self.workspace.object_selection.refine_selection(pixel, is_included=is_included)

    def cancel_gesture(self) -> None:
        """Keep the last selection as it is."""
        self.workspace.object_selection.end_selection()

    def draw_preview(self, painter: QPainter, hover_position: QPointF | None) -> None:
        """Outline the last selection with its clicks, and tint the hovered object."""
        controller = self.workspace.object_selection
        if last := controller.last_selection:
            _draw_selection(painter, last, self.get_mode_colour(0))
            for click in last.clicks if len(last.clicks) > 1 else ():
                colour = self.get_mode_colour() if click.is_included else QColor("#FF5A5A")
                draw_ring(painter, QPointF(*click.pixel), 4, colour)
        if controller.hovered:
            _draw_selection(painter, controller.hovered, self.get_mode_colour(PREVIEW_ALPHA))
        selection, lines = controller.hovered or last, []
        if selection and selection.step_count and selection.candidates:
            lines.append(f"Outline {selection.candidate_index + 1} of {len(selection.candidates)}")
        if progress := controller.encoding_progress:
            lines.append(f"{progress.task}…")
        if lines:
            draw_caption(painter, lines, QPointF(self.scene.camera.width / 2, 0))


class RepeatsTool(Tool):
    """Shows the proposed repeats of the last stroke, and toggles them on a click."""

    name, icon, key = REPEATS_TOOL_NAME, "view-grid-plus-outline", "Ctrl+L"
    tip = "Find the look-alikes of the last object or stroke along its wall"
    hint = "Click an outline to include or exclude it. Enter accepts them all, and Esc none."
    options = (ToolOption.SOURCE,)

    def press(self, start: Pixel) -> Drag:
        """Return a drag that orbits the camera, or toggles if the cursor does not move."""
        return orbit_camera(self.scene, start, self._toggle_repeat)

    def handle_double_click(self, pixel: Pixel) -> bool:
        """Treat the second click as another toggle."""
        return False

    def finish_gesture(self) -> bool:
        """Accept the included repeats."""
        self.workspace.repeats.accept_repeats()
        return True

    def cancel_gesture(self) -> None:
        """Reject all the repeats."""
        self.workspace.repeats.end_proposal()

    def draw_preview(self, painter: QPainter, hover_position: QPointF | None) -> None:
        """Outline the included repeats solidly and the others with dashes, and count them."""
        controller = self.workspace.repeats
        painter.setBrush(Qt.BrushStyle.NoBrush)
        for index, polygon in self._project_outlines().items():
            is_included = index in controller.included_indices
            pen = QPen(QColor(HIGHLIGHT_COLOUR if is_included else "white"), 1.5)
            pen.setStyle(Qt.PenStyle.SolidLine if is_included else Qt.PenStyle.DashLine)
            for layer_pen in (QPen(OUTLINE_COLOUR, 3), pen):
                painter.setPen(layer_pen)
                painter.drawPolygon(polygon)
        lines = ["Finding the repeats…"]
        if controller.repeats:
            count_text = f"{len(controller.included_indices)} of {len(controller.repeats)}"
            lines = [f"{count_text} repeats included", "Enter accepts them. Esc rejects them."]
        draw_caption(painter, lines, QPointF(self.scene.camera.width / 2, 0))

    def _project_outlines(self) -> dict[int, QPolygonF]:
        """Return the outline of each repeat that is in front of the camera, by its index."""
        outlines = [repeat.outline for repeat in self.workspace.repeats.repeats]
        pixels = self.scene.camera.project_points(np.reshape(outlines, (-1, 3)))[:, :2]
        return {
            index: QPolygonF([QPointF(*corner) for corner in corners])
            for index, corners in enumerate(pixels.reshape(-1, 4, 2).tolist())
            if np.isfinite(corners).all()
        }

    def _toggle_repeat(self, pixel: Pixel) -> None:
        """Include or exclude the repeat whose outline holds `pixel`, if any."""
        for index, polygon in self._project_outlines().items():
            if polygon.containsPoint(QPointF(*pixel), Qt.FillRule.OddEvenFill):
                self.workspace.repeats.toggle_repeat(index)
                return


def _draw_selection(painter: QPainter, selection: ObjectSelection, fill_colour: QColor) -> None:
    """Fill the mask of the chosen candidate, if any, and give it a white border."""
    if not (candidate := selection.candidate):
        return
    mask = np.pad(candidate.mask, 1)
    is_interior = mask[:-2, 1:-1] & mask[2:, 1:-1] & mask[1:-1, :-2] & mask[1:-1, 2:]
    indices = np.where(is_interior, 1, 2).astype(np.uint8) * candidate.mask
    height, width = indices.shape
    image = QImage(indices.data, width, height, width, QImage.Format.Format_Indexed8)
    image.setColorTable([0, fill_colour.rgba(), QColor("white").rgba()])
    painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform)
    painter.drawImage(QRectF(*selection.view.image_rectangle), image)

"""The tools that act on a single click, and orbit the camera on a drag."""

import math
from abc import abstractmethod

from PySide6.QtCore import QPointF
from PySide6.QtGui import QPainter

from mpg_annotator.model.controllers.editor import LOADING_MESSAGE
from mpg_annotator.model.controllers.markers import (
    MARKER_DIAMETER_PIXELS,
    MARKER_PICK_RADIUS_PIXELS,
)
from mpg_annotator.model.rendering.picking import Hit
from mpg_annotator.model.selection.point_selection import EditMode
from mpg_annotator.model.view.camera import Pixel
from mpg_annotator.tools.base import Tool, ToolOption
from mpg_annotator.tools.navigation import DRAG_THRESHOLD_PIXELS, Drag, orbit_camera
from mpg_annotator.widgets.captions import draw_caption
from mpg_annotator.widgets.marker_painting import draw_ring


class PointTool(Tool):
    """Calls `apply_to_point` for a click on a point, and orbits the camera on a drag."""

    _missed_pixel: Pixel | None = None  # of the last click, if it found no point

    @abstractmethod
    def apply_to_point(self, hit: Hit) -> None:
        """Edit the labels for a click on the point `hit`."""

    def press(self, start: Pixel) -> Drag:
        """Return a drag that orbits the camera, or handles a click if the cursor does not move."""
        return orbit_camera(self.scene, start, on_click=self._handle_click)

    def draw_preview(self, painter: QPainter, hover_position: QPointF | None) -> None:
        """Draw a ring around the hovered point, or say at the cursor that its click missed."""
        cursor_pixel, missed_pixel = self.scene.cursor_pixel, self._missed_pixel
        if hover_position is not None:
            draw_ring(painter, hover_position, 9, self.get_mode_colour())
        elif (
            cursor_pixel
            and missed_pixel
            and math.dist(cursor_pixel, missed_pixel) < DRAG_THRESHOLD_PIXELS
        ):
            draw_caption(painter, ["No point here"], QPointF(*missed_pixel) - QPointF(0, 14))

    def _handle_click(self, pixel: Pixel) -> None:
        """Apply the tool to the point at `pixel`, or tell the user why there is none."""
        hit = self.pick_point(pixel)
        self._missed_pixel = None if hit or not self.scene.clouds else pixel
        if hit:
            self.apply_to_point(hit)
        elif self.scene.is_showing_subsample:
            self.workspace.session.show_message(LOADING_MESSAGE)
        elif self.scene.clouds:
            self.workspace.session.show_message("There is no point there.")


class ClickTool(PointTool):
    """Labels, erases or accepts one point."""

    name, icon, key = "Click", "cursor-default-click-outline", "C"
    tip = "Label one point, and let the model do the rest"

    def pick_point(self, pixel: Pixel) -> Hit | None:
        """Return the point of a marker near `pixel`, or else the point at `pixel`.

        Markers take priority because the same point is hard to hit twice. Erase mode searches a
        larger radius.
        """
        radius = (
            MARKER_PICK_RADIUS_PIXELS
            if self.editor.settings.mode is EditMode.ERASE
            else MARKER_DIAMETER_PIXELS / 2
        )
        marker_hit = self.workspace.markers.find_nearest_marker(pixel, radius)
        return marker_hit or super().pick_point(pixel)

    def apply_to_point(self, hit: Hit) -> None:
        """Apply the edit mode to the single point `hit`."""
        self.workspace.markers.exempt_from_occlusion(hit)
        self.editor.apply_click(hit)


class FillTool(PointTool):
    """Selects the connected planar patch around the clicked point."""

    name, icon, key = "Fill", "format-color-fill", "G"
    tip = "Select a whole flat patch with one click"
    hint = "Click a flat surface, such as a wall, a pane or a pavement, to select all of it."
    options = (ToolOption.SELECT_OCCLUDED, ToolOption.SOURCE, ToolOption.TOLERANCE)

    def apply_to_point(self, hit: Hit) -> None:
        """Apply the edit mode to the planar patch that contains `hit`."""
        self.editor.fill_plane(hit)

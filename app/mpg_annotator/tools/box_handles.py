"""The handles on the faces of the clip box, which resize it in any tool."""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
from PySide6.QtCore import QRectF
from PySide6.QtGui import QColor, QPainter, QPen

from mpg_annotator.model.controllers.scene import Scene
from mpg_annotator.model.view.camera import Pixel
from mpg_annotator.theme import get_colour
from mpg_annotator.tools.navigation import Drag
from mpg_annotator.widgets.marker_painting import OUTLINE_COLOUR

HANDLE_RADIUS_PIXELS, HANDLE_PICK_RADIUS_PIXELS = 6, 10
MAX_AXIS_ALIGNMENT = 0.97  # cosine to the line of sight; a face seen more squarely has no handle
MIN_BOX_SIZE = 0.02  # metres


class BoxHandle(NamedTuple):
    """The handle at the centre of one face of the clip box."""

    axis: int
    is_high: bool  # whether the face is at the box's `high` limit
    position: np.ndarray
    pixel: Pixel


def list_box_handles(scene: Scene) -> list[BoxHandle]:
    """Return the handles that can be dragged from the current camera; none without a clip box."""
    box, camera, handles = scene.display.box, scene.camera, []
    if box is None:
        return []
    for axis, is_high in product(range(3), (False, True)):
        coordinates = (box.low + box.high) / 2
        coordinates[axis] = (box.high if is_high else box.low)[axis]
        position = box.origin + coordinates @ box.axes
        x, y = camera.project_points(position)[0, :2].tolist()
        # For a face behind the eye, the pixel is NaN and the comparison is false.
        if abs(camera.compute_ray_direction((x, y)) @ box.axes[axis]) < MAX_AXIS_ALIGNMENT:
            handles.append(BoxHandle(axis, is_high, position, (x, y)))
    return handles


def find_box_handle(scene: Scene, pixel: Pixel | None) -> BoxHandle | None:
    """Return the handle nearest to `pixel`, if within `HANDLE_PICK_RADIUS_PIXELS`."""
    if pixel is None or not (handles := list_box_handles(scene)):
        return None
    handle = min(handles, key=lambda handle: math.dist(handle.pixel, pixel))
    return handle if math.dist(handle.pixel, pixel) <= HANDLE_PICK_RADIUS_PIXELS else None


def drag_box_handle(scene: Scene, handle: BoxHandle, start: Pixel) -> Drag:
    """Move the face of `handle` along its axis with the cursor, never past the opposite face."""
    box, camera, axis = scene.display.box, scene.camera, handle.axis
    assert box is not None

    def measure_along_axis(pixel: Pixel) -> float:
        """Return the metres from the handle to where its axis passes nearest to `pixel`."""
        directions = np.column_stack([box.axes[axis], camera.compute_ray_direction(pixel)])
        offset = camera.unproject_pixel(pixel) - handle.position
        return float(np.linalg.lstsq(directions, offset)[0][0])

    while (pixel := (yield)) is not None and scene.display.box:
        distance = measure_along_axis(pixel) - measure_along_axis(start)
        low, high = box.low[axis], box.high[axis]
        if handle.is_high:
            high = max(high + distance, low + MIN_BOX_SIZE)
        else:
            low = min(low + distance, high - MIN_BOX_SIZE)
        scene.set_clip_box_limits(axis, (low, high))


def draw_box_handles(painter: QPainter, scene: Scene) -> None:
    """Draw each handle as a square, which is white under the cursor."""
    hovered, radius = find_box_handle(scene, scene.cursor_pixel), HANDLE_RADIUS_PIXELS
    painter.setPen(QPen(OUTLINE_COLOUR, 1.5))
    for handle in list_box_handles(scene):
        is_hovered = hovered and hovered.pixel == handle.pixel
        painter.setBrush(QColor("white") if is_hovered else get_colour("accent"))
        x, y = handle.pixel
        painter.drawRoundedRect(QRectF(x - radius, y - radius, 2 * radius, 2 * radius), 2, 2)

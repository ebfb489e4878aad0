"""Paints the annotations that are anchored to 3D positions: markers, rings and the clip box."""

import numpy as np
from PySide6.QtCore import QLineF, QPointF, Qt
from PySide6.QtGui import QColor, QPainter, QPen, QPixmap

from mpg.project import Scheme
from mpg_annotator.model.controllers.markers import MARKER_DIAMETER_PIXELS, CloudMarkers
from mpg_annotator.model.pointcloud.oriented_box import OrientedBox
from mpg_annotator.model.view.camera import Camera
from mpg_annotator.theme import get_colour

MAX_MARKERS = 1500  # Above this count, one marker is drawn per marker-sized screen cell.
OUTLINE_COLOUR = QColor(0, 0, 0, 190)
TARGET_COLOUR = QColor("#FF3DF2")  # a colour that scans rarely have


def draw_markers(painter: QPainter, markers: CloudMarkers, scheme: Scheme, camera: Camera) -> None:
    """Draw a dot in its class's colour for each click of `markers` that is in the viewport."""
    pixels = camera.project_points(markers.cloud.get_positions(markers.point_indices))[:, :2]
    indices = np.flatnonzero(((pixels >= 0) & (pixels < (camera.width, camera.height))).all(axis=1))
    if len(indices) > MAX_MARKERS:
        cell_keys = pixels[indices] // MARKER_DIAMETER_PIXELS @ (2**16, 1)
        _, first_in_cell = np.unique(cell_keys, return_index=True)
        indices = indices[first_in_cell]
    pixel_ratio = painter.device().devicePixelRatioF()
    for label_class in scheme:
        corners = (
            pixels[indices[markers.class_ids[indices] == label_class.id]]
            - MARKER_DIAMETER_PIXELS / 2
        )
        pixmap = _create_marker_pixmap(label_class.colour, pixel_ratio)
        for corner in corners.tolist():
            painter.drawPixmap(QPointF(*corner), pixmap)


def draw_ring(painter: QPainter, centre: QPointF, radius: float, colour: QColor) -> None:
    """Draw a circle of `radius` pixels, with a dark outline that shows on any background."""
    painter.setBrush(Qt.BrushStyle.NoBrush)
    for pen in (QPen(OUTLINE_COLOUR, 4), QPen(colour, 2)):
        painter.setPen(pen)
        painter.drawEllipse(centre, radius, radius)


def draw_target(painter: QPainter, centre: QPointF) -> None:
    """Draw a crosshair around the point that a question is about, leaving `centre` uncovered."""
    draw_ring(painter, centre, 15, TARGET_COLOUR)
    directions = [QPointF(*direction) for direction in ((1, 0), (-1, 0), (0, 1), (0, -1))]
    for pen in (QPen(OUTLINE_COLOUR, 4), QPen(TARGET_COLOUR, 2)):
        painter.setPen(pen)
        painter.drawLines(
            [QLineF(centre + direction * 8, centre + direction * 30) for direction in directions]
        )


def draw_box(painter: QPainter, box: OrientedBox, camera: Camera) -> None:
    """Draw the edges of `box` whose two ends `camera` can project."""
    segments = camera.project_points(box.compute_edges().reshape(-1, 3))[:, :2].reshape(-1, 4)
    painter.setPen(QPen(get_colour("accent", 170), 1))
    painter.drawLines(
        [QLineF(*line) for line in segments[np.isfinite(segments).all(axis=1)].tolist()]
    )


def _create_marker_pixmap(colour: str, pixel_ratio: float) -> QPixmap:
    """Return the image of one click marker, at `pixel_ratio` device pixels per logical pixel."""
    size = round(MARKER_DIAMETER_PIXELS * pixel_ratio)
    pixmap = QPixmap(size, size)
    pixmap.setDevicePixelRatio(pixel_ratio)
    pixmap.fill(Qt.GlobalColor.transparent)
    with QPainter(pixmap) as painter:
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setPen(Qt.PenStyle.NoPen)
        for radius, fill_colour in (
            (7, OUTLINE_COLOUR),
            (5.8, QColor("white")),
            (4.2, QColor(colour)),
        ):
            painter.setBrush(fill_colour)
            painter.drawEllipse(
                QPointF(MARKER_DIAMETER_PIXELS / 2, MARKER_DIAMETER_PIXELS / 2), radius, radius
            )
    return pixmap

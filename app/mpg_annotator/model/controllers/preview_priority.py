"""The choice of points that the live preview labels first."""

import numpy as np
from PySide6.QtCore import QObject

from mpg.workflows.requests import VisiblePoints
from mpg_annotator.model.controllers.scene import Scene
from mpg_annotator.model.session import Session

CURSOR_FALLOFF_PIXELS = 20  # added to the distance from the cursor, which bounds the weights


class PreviewPrioritiser(QObject):
    """Sends the visible points to the preview after each edit and each change of view."""

    def __init__(self, session: Session, scene: Scene) -> None:
        super().__init__(session)
        self._session, self._scene = session, scene
        session.edited.connect(self._send_visible_points)
        scene.visible_points_changed.connect(self._send_visible_points)

    def _send_visible_points(self) -> None:
        """Send a sample of the visible points, weighted by inverse squared cursor distance."""
        scene = self._scene
        depth_buffer, request = scene.depth_buffer, scene.rendered_request
        if depth_buffer is None or request is None or request.clouds != scene.clouds:
            return
        camera = depth_buffer.camera
        focus_pixel = scene.cursor_pixel or (camera.width / 2, camera.height / 2)
        point_indices, weights = {}, {}
        for cloud, visible_indices in depth_buffer.visible_indices.items():
            distances = np.hypot(*(depth_buffer.visible_pixels[cloud] - focus_pixel).T)
            point_indices[cloud.id] = visible_indices
            weights[cloud.id] = (distances + CURSOR_FALLOFF_PIXELS) ** -2
        self._session.set_visible_points(VisiblePoints(point_indices, weights))

"""The screen markers of the clicks in the displayed scans."""

from dataclasses import dataclass, replace

import numpy as np
from PySide6.QtCore import QObject, Signal

from mpg_annotator.model.controllers.scene import Scene
from mpg_annotator.model.pointcloud.point_cloud import PointCloud
from mpg_annotator.model.rendering.picking import Hit
from mpg_annotator.model.session import Session
from mpg_annotator.model.view.camera import Pixel
from mpg_annotator.model.view.display_settings import PointAttributes

MARKER_DIAMETER_PIXELS = 16
MARKER_PICK_RADIUS_PIXELS = 12


@dataclass(frozen=True, eq=False)
class CloudMarkers:
    """The visible clicks of one cloud."""

    cloud: PointCloud
    point_indices: np.ndarray
    class_ids: np.ndarray


class MarkerController(QObject):
    """Lists the visible clicks. Edits apply immediately; occlusion when the camera stops."""

    changed = Signal()

    def __init__(self, session: Session, scene: Scene) -> None:
        super().__init__(session)
        self._session, self._scene = session, scene
        self.visible_markers: list[CloudMarkers] = []
        self._unoccluded_hits: list[Hit] = []
        scene.camera_controller.camera_moved.connect(self._unoccluded_hits.clear)
        session.edited.connect(self._update_markers)
        scene.depth_buffer_changed.connect(self._update_markers)

    def exempt_from_occlusion(self, hit: Hit) -> None:
        """Show the marker of a click on `hit` until the camera moves.

        A point that is picked through a narrow gap would fail the coarser depth test.
        """
        self._unoccluded_hits.append(hit)

    def find_nearest_marker(
        self, pixel: Pixel, radius: float = MARKER_PICK_RADIUS_PIXELS
    ) -> Hit | None:
        """Return the click whose marker is nearest to `pixel`, if within `radius` pixels."""
        nearest_hit, min_distance = None, radius
        for markers in self.visible_markers:
            positions = markers.cloud.get_positions(markers.point_indices)
            pixels = self._scene.camera.project_points(positions)[:, :2]
            distances = np.nan_to_num(np.linalg.norm(pixels - pixel, axis=1), nan=np.inf)
            if distances.min() < min_distance:
                min_distance = distances.min()
                nearest_hit = Hit(markers.cloud, int(markers.point_indices[distances.argmin()]))
        return nearest_hit

    def _update_markers(self) -> None:
        """Recompute `visible_markers`, and emit `changed`."""
        clouds = self._scene.clouds if self._scene.display.markers_shown else ()
        all_markers = map(self._find_visible_markers, clouds)
        self.visible_markers = [markers for markers in all_markers if len(markers.point_indices)]
        self.changed.emit()

    def _find_visible_markers(self, cloud: PointCloud) -> CloudMarkers:
        """Return the clicks of `cloud` that are not clipped, filtered by class or occluded."""
        scene, snapshot = self._scene, self._session.snapshot
        clicks = snapshot.labels[cloud.id].clicks
        xyz = cloud.get_local_xyz(clicks.point_indices)
        display = replace(scene.display, hide_confident=False)
        attributes = PointAttributes(snapshot, cloud.id, clicks.point_indices)
        is_visible = display.compute_visibility(attributes, xyz, cloud.origin)
        if scene.depth_buffer:
            exempt_indices = [
                hit.point_index for hit in self._unoccluded_hits if hit.cloud is cloud
            ]
            is_occluded = scene.depth_buffer.find_occluded(xyz, cloud.origin)
            is_visible &= ~is_occluded | np.isin(clicks.point_indices, exempt_indices)
        return CloudMarkers(cloud, clicks.point_indices[is_visible], clicks.class_id[is_visible])

"""Camera commands that depend on the scans: framing them, and facing one of their walls."""

from dataclasses import replace
from typing import Any

import numpy as np
from PySide6.QtCore import QObject

from mpg.scans import ReadOptions
from mpg.scans.plane_detection import Wall, find_wall
from mpg_annotator.model.controllers.open_scans import OpenScans
from mpg_annotator.model.controllers.scene import Scene
from mpg_annotator.model.pointcloud.oriented_box import OrientedBox
from mpg_annotator.model.pointcloud.point_cloud import PointCloud
from mpg_annotator.model.rendering.camera_placement import (
    compute_initial_camera,
    get_ceiling_clip_height,
)
from mpg_annotator.model.rendering.picking import Hit
from mpg_annotator.model.session import Session
from mpg_annotator.model.view.camera import Camera
from mpg_annotator.model.view.display_settings import DisplaySettings
from mpg_annotator.model.view.section import Section

WALL_SEARCH_RADIUS = 2.5  # metres around the cursor in which a wall is fitted
MIN_SECTION_THICKNESS, SECTION_SPACINGS = 0.3, 8  # at first: in metres, and in point spacings


class ViewpointController(QObject):
    """Frames newly selected scans, and runs the camera commands of the View menu.

    `framed_scan_ids` is the selection that the initial camera is for, which is not framed again.
    """

    def __init__(
        self,
        session: Session,
        open_scans: OpenScans,
        scene: Scene,
        framed_scan_ids: tuple[int, ...],
    ) -> None:
        super().__init__(session)
        self._session, self._open_scans, self._scene = session, open_scans, scene
        self._camera_controller = scene.camera_controller
        self.framed_scan_ids = framed_scan_ids
        # Computed from a subsample, and computed again unless the user has moved it since.
        self._provisional_camera: Camera | None = None
        self._camera_before_section = scene.camera
        self._orientations: dict[int, ReadOptions] = {}  # by scan id, as last displayed
        scene.clouds_changed.connect(self._frame_new_selection)

    @property
    def is_facing_wall(self) -> bool:
        """Whether the view is orthographic, perpendicular to the wall and clipped to its slab."""
        display, camera = self._scene.display, self._camera_controller.final_camera
        if display.wall is None:
            return False
        is_perpendicular = camera.forward @ display.wall.normal < -0.9999
        return bool(is_perpendicular and camera.orthographic and display.slab_shown)

    def set_orthographic(self, orthographic: bool) -> None:
        """Switch the projection, keeping the scale at the point under the cursor."""
        camera = self._scene.camera
        if hit := self._scene.pick_at_cursor():
            camera = camera.focus_on_position(hit.position)
        self._camera_controller.set_camera(replace(camera, orthographic=orthographic))

    def view_from_direction(self, direction: tuple[float, float, float]) -> None:
        """Frame the scans from `direction`, a unit vector in the axes of the main wall.

        From above, north (+y) is up, as on a map.
        """
        if clouds := self._scene.displayed_clouds:
            normal = np.array(direction) @ clouds[0].main_wall.axes
            north_camera = replace(self._scene.camera, yaw=0.0)
            self._animate_to_frame(north_camera.face_normal(normal))

    def frame_scans(self) -> None:
        """Fit the selected scans into the view, keeping the viewing direction."""
        if self._scene.displayed_clouds:
            self._animate_to_frame(self._scene.camera)

    def face_wall(self, enabled: bool = True) -> None:
        """View the wall under the cursor orthographically, clipped to a slab along it.

        With `enabled` false, return to perspective and remove the slab.
        """
        if not enabled:
            self.set_orthographic(False)
            self._scene.update_display(slab_shown=False)
        elif (hit := self._scene.pick_at_cursor()) is None:
            self._session.show_message("Point at a wall first.")
        else:
            wall = self._find_wall_at(hit)
            camera = self._scene.camera.focus_on_position(hit.position)
            facing_camera = camera.face_normal(wall.normal)
            end_camera = camera.orbit_around(
                hit.position, facing_camera.yaw - camera.yaw, facing_camera.pitch - camera.pitch
            )
            self._camera_controller.animate_camera(replace(end_camera, orthographic=True))
            self._scene.update_display(wall=wall, slab_shown=True, section=None)

    def set_section_enabled(self, enabled: bool) -> None:
        """Cut a vertical section through the wall at the cursor, and view it along that wall.

        With `enabled` false, remove the section and return to the earlier view.
        """
        scene = self._scene
        if not enabled:
            scene.update_display(section=None)
            self._camera_controller.animate_camera(self._camera_before_section)
        elif (hit := scene.pick_at_cursor()) is None:
            self._session.show_message("Point at where the section should pass, and press Y.")
        else:
            wall = scene.walls.find_nearest_wall(hit) or hit.cloud.main_wall
            thickness = max(MIN_SECTION_THICKNESS, round(SECTION_SPACINGS * hit.cloud.spacing, 1))
            section = Section(hit.position, wall.axes[0], thickness)
            positions = hit.cloud.sample_positions_in(section.clip_box, max_count=100_000)
            camera = replace(scene.camera.face_normal(section.normal), orthographic=True)
            self._camera_before_section = self._camera_controller.final_camera
            scene.update_display(section=section)
            self._camera_controller.animate_camera(
                camera.frame_points(np.vstack([hit.position, positions]))
            )

    def update_section(self, **changes: Any) -> None:
        """Change the `offset` or `thickness` of the section, in metres."""
        if section := self._scene.display.section:
            self._scene.update_display(section=replace(section, **changes))

    def _find_wall_at(self, hit: Hit) -> Wall:
        """Fit a wall to the points around `hit`, with its normal towards the camera."""
        radius = max(WALL_SEARCH_RADIUS, 15 * hit.cloud.spacing)
        search_box = OrientedBox.from_centre(hit.position, radius)
        neighbours = hit.cloud.sample_positions_in(search_box, max_count=20_000)
        wall, camera = find_wall(np.vstack([hit.position, neighbours])), self._scene.camera
        return wall.orient_towards(
            -camera.forward if camera.orthographic else camera.eye - hit.position
        )

    def _animate_to_frame(self, camera: Camera) -> None:
        """Animate to a view of the selected scans from the direction of `camera`."""
        end_camera = self._compute_framing_camera(camera, self._scene.display)
        self._camera_controller.animate_camera(end_camera)

    def _compute_framing_camera(self, camera: Camera, display: DisplaySettings) -> Camera:
        """Return `camera` moved to fit the part of the selected scans that `display` keeps."""
        displayed, selected_ids = self._scene.displayed_clouds, self._open_scans.selected_ids
        clouds = [cloud for cloud in displayed if cloud.id in selected_ids] or displayed
        positions = np.vstack([cloud.outline_positions for cloud in clouds])
        for clip_box in display.clip_boxes:
            is_inside = clip_box.contains_points(positions, np.zeros(3))
            if is_inside.any():
                positions = positions[is_inside]
        return camera.frame_points(positions)

    def _frame_new_selection(self) -> None:
        """Reset the view if the selection is new or reoriented, or was framed from a subsample."""
        selected_ids = self._open_scans.selected_ids
        clouds_by_id = {cloud.id: cloud for cloud in self._scene.displayed_clouds}
        if not selected_ids or not all(scan_id in clouds_by_id for scan_id in selected_ids):
            return
        cloud = clouds_by_id[selected_ids[0]]
        orientation = cloud.entry.orientation
        is_reoriented = self._orientations.get(cloud.id, orientation) != orientation
        self._orientations[cloud.id] = orientation
        is_provisional = (
            self._scene.camera is self._provisional_camera and not self._scene.is_showing_subsample
        )
        if selected_ids != self.framed_scan_ids or is_reoriented or is_provisional:
            if cloud.ceiling_height is not None and (is_provisional or not self.framed_scan_ids):
                self._session.show_message("The ceiling is cut away. K brings it back.")
            self.framed_scan_ids = selected_ids
            self._reset_view(cloud)

    def _reset_view(self, cloud: PointCloud) -> None:
        """Set the initial camera for `cloud`, and clip nothing but its ceiling."""
        scene = self._scene
        display = replace(
            scene.display,
            wall=None,
            slab_shown=False,
            section=None,
            box=None,
            ceiling=get_ceiling_clip_height(cloud),
        )
        camera = self._compute_framing_camera(compute_initial_camera(scene.camera, cloud), display)
        self._camera_controller.set_camera(camera)
        self._provisional_camera = camera if scene.is_showing_subsample else None
        scene.set_display(display)

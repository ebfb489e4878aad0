"""The display settings, and the render data that is built from them in the background."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from PySide6.QtCore import QObject, Signal

from mpg.workflows.export.noise_points import load_noise_points
from mpg_annotator.model.controllers.camera_controller import CameraController
from mpg_annotator.model.controllers.cloud_data import CloudDataLoader
from mpg_annotator.model.controllers.open_scans import OpenScans
from mpg_annotator.model.controllers.walls import WallController
from mpg_annotator.model.pointcloud.oriented_box import OrientedBox
from mpg_annotator.model.pointcloud.point_cloud import PointCloud
from mpg_annotator.model.rendering.camera_placement import get_ceiling_clip_height
from mpg_annotator.model.rendering.colour_modes import (
    COLOUR_MODES,
    list_colour_modes,
    list_extra_fields,
)
from mpg_annotator.model.rendering.picking import DepthBuffer, Hit, pick_point
from mpg_annotator.model.rendering.render_data import RenderData, RenderDataBuilder, RenderRequest
from mpg_annotator.model.session import Session
from mpg_annotator.model.view.camera import Camera, Pixel
from mpg_annotator.model.view.display_settings import DisplaySettings, PointAttributes
from mpg_annotator.tasks.executors import SerialExecutor

DEFAULT_POINT_BUDGET = 1_000_000
FIRST_FRAME_POINT_BUDGET = 150_000  # for an empty view; a full frame follows immediately


class Scene(QObject):
    """Holds the display settings, and keeps the render data up to date with all its inputs."""

    clouds_changed = Signal()  # emitted before they are rendered, so that they can be framed
    display_changed = Signal()
    render_data_changed = Signal()
    first_frame_completed = Signal()  # once, at the full point budget
    visible_points_changed = Signal()  # only if the depth buffer was rebuilt
    depth_buffer_changed = Signal()  # after every render, even if the buffer was reused
    cursor_moved = Signal()  # also when it leaves the view

    def __init__(
        self,
        session: Session,
        open_scans: OpenScans,
        camera_controller: CameraController,
        display: DisplaySettings,
    ) -> None:
        super().__init__(session)
        self._session, self._open_scans = session, open_scans
        self.camera_controller, self.display = camera_controller, display
        self.walls = WallController(session, open_scans)
        self.noise = CloudDataLoader(session, open_scans, "Finding noise", load_noise_points)
        self.render_data = RenderData()
        self.depth_buffer: DepthBuffer | None = None
        self.rendered_request: RenderRequest | None = None  # the inputs of `render_data`
        self._point_budget = DEFAULT_POINT_BUDGET
        self._cursor_pixel: Pixel | None = None
        self._has_full_frame = False
        self._builder, self._executor = RenderDataBuilder(), SerialExecutor(self)
        session.snapshot_changed.connect(self._request_render)
        camera_controller.camera_stopped.connect(self._request_render)
        self.noise.loaded.connect(self._request_render)
        self.first_frame_completed.connect(self.walls.start_loading)
        self.first_frame_completed.connect(self.noise.start_loading)
        open_scans.changed.connect(self._on_open_scans_changed)

    @property
    def camera(self) -> Camera:
        return self.camera_controller.camera

    @property
    def point_budget(self) -> int:
        """The approximate number of points in a frame while the camera is not moving."""
        return self._point_budget

    @property
    def cursor_pixel(self) -> Pixel | None:
        """The position of the cursor, or None while it is outside the view."""
        return self._cursor_pixel

    @property
    def clouds(self) -> tuple[PointCloud, ...]:
        """The fully loaded clouds, with the current scan first."""
        clouds = self._open_scans.clouds.values()
        return tuple(sorted(clouds, key=lambda cloud: cloud is not self._open_scans.current_cloud))

    @property
    def displayed_clouds(self) -> tuple[PointCloud, ...]:
        """The loaded clouds or, until there is one, subsamples, which cannot be labelled."""
        return self.clouds or tuple(self._open_scans.subsamples.values())

    @property
    def is_showing_subsample(self) -> bool:
        return bool(self._open_scans.subsamples) and not self._open_scans.clouds

    @property
    def is_idle(self) -> bool:
        """Whether the render data is up to date, and no task or camera move will change it."""
        is_busy = self._executor.is_busy or self._session.tasks.is_busy
        return not (is_busy or self.camera_controller.is_moving)

    def set_point_budget(self, point_budget: int) -> None:
        """Set the number of points in later frames. The canvas fits it to the frame time."""
        self._point_budget = point_budget

    def set_cursor_pixel(self, pixel: Pixel | None) -> None:
        """Record the position of the cursor, or None if it has left the view."""
        self._cursor_pixel = pixel
        self.cursor_moved.emit()

    def pick_point(self, pixel: Pixel) -> Hit | None:
        """Return the front-most drawn point at `pixel`, ignoring subsamples."""
        layers = [layer for layer in self.render_data.layers if layer.cloud in self.clouds]
        return pick_point(layers, self.camera, pixel)

    def pick_at_cursor(self) -> Hit | None:
        """Return the point under the cursor or, if that is elsewhere, at the view's centre."""
        return self.pick_point(self.cursor_pixel or (self.camera.width / 2, self.camera.height / 2))

    def get_point_attributes(self, hit: Hit) -> PointAttributes:
        """Return the label, prediction and evidence of one point in the current snapshot."""
        return PointAttributes(self._session.snapshot, hit.cloud.id, np.array([hit.point_index]))

    def is_noise(self, hit: Hit) -> bool:
        """Return whether exports keep the point `hit` as noise, whatever its class."""
        if (noise := self.noise.get_data(hit.cloud)) is None:
            return False
        attributes, scheme = self.get_point_attributes(hit), self._session.snapshot.scheme
        header, point_indices = hit.cloud.header, attributes.point_indices
        return bool(noise.compute_mask(header, scheme, point_indices, attributes.labelling)[0])

    def close(self) -> None:
        """Stop the background threads, discarding pending renders."""
        self.walls.close()
        self.noise.close()
        self._executor.close()

    # Display settings

    def set_display(self, display: DisplaySettings) -> None:
        """Replace the display settings, and render again."""
        self.display = display
        self.display_changed.emit()
        self._request_render()

    def update_display(self, **changes: Any) -> None:
        """Change the named fields of the display settings, and render again."""
        self.set_display(replace(self.display, **changes))

    @property
    def colour_modes(self) -> list[str]:
        """The available colour modes. An audit omits the file's fields, which may hold classes."""
        fields = [] if self._session.snapshot.open_audit else list_extra_fields(self.clouds)
        return list_colour_modes(self.displayed_clouds) + fields

    @property
    def colour_mode(self) -> str:
        """The selected colour mode if these scans support it, or else the first that they do."""
        selected, available = self.display.colour_mode, self.colour_modes
        return selected if selected in available else available[0]

    def set_colour_mode(self, name: str) -> None:
        """Colour by a built-in mode, or by a field of the file once a task has read it."""
        if name in COLOUR_MODES:
            self.update_display(colour_mode=name)
            return
        clouds = [cloud for cloud in self.clouds if name in cloud.header.fields]
        self._session.tasks.start(
            f"Reading {name}",
            lambda listener: [cloud.read_field(name, listener) for cloud in clouds],
            lambda _: self.update_display(colour_mode=name),
            is_view_task=True,
        )

    def cycle_colour_mode(self) -> None:
        """Switch to the next built-in colour mode."""
        names = list_colour_modes(self.displayed_clouds)
        index = names.index(self.colour_mode) if self.colour_mode in names else -1
        self.set_colour_mode(names[(index + 1) % len(names)])

    def set_class_visible(self, class_id: int, visible: bool) -> None:
        """Show or hide the points of one class."""
        hidden = self.display.hidden_classes
        self.update_display(hidden_classes=hidden - {class_id} if visible else hidden | {class_id})

    def isolate_class(self, class_id: int) -> None:
        """Hide all other classes or, if exactly those are hidden already, show all classes."""
        other_ids = frozenset(range(self._session.project.scheme.last_id + 1)) - {class_id}
        is_isolated = self.display.hidden_classes == other_ids
        self.update_display(hidden_classes=frozenset() if is_isolated else other_ids)

    def show_all_points(self) -> None:
        """Remove all clipping, and all filters by class or confidence."""
        self.update_display(
            hidden_classes=frozenset(),
            hide_confident=False,
            slab_shown=False,
            section=None,
            box=None,
            ceiling=None,
            cutaway=None,
        )

    def set_slab_enabled(self, enabled: bool) -> None:
        """Switch clipping to a slab along the last faced wall, or else along the main wall."""
        if self.clouds:
            wall = self.display.wall or self.clouds[0].main_wall
            self.update_display(wall=wall, slab_shown=enabled, section=None)

    def set_ceiling_clipped(self, clipped: bool) -> None:
        """Switch clipping below the ceiling or, if the scan has none, at its median height."""
        height = None
        if clipped and self.clouds:
            height = get_ceiling_clip_height(self.clouds[0])
            if height is None:
                height = float(np.median(self.clouds[0].outline_positions[:, 2]))
        self.update_display(ceiling=height)

    def set_clip_box_enabled(self, enabled: bool) -> None:
        """Switch the clip box, which starts at the cursor and is aligned with the wall."""
        box = None
        if enabled and self.clouds:
            hit = self.pick_at_cursor()
            centre = hit.position if hit else np.array(self.camera.target)
            half_size = np.full(3, self.camera.focus_on_position(centre).span / 3)
            wall = self.display.wall or self.clouds[0].main_wall
            box = OrientedBox(centre, wall.axes, -half_size, half_size)
        self.update_display(box=box)

    def set_clip_box_limits(self, axis: int, limits: tuple[float, float]) -> None:
        """Set the clip box's (low, high) `limits` along `axis`, in metres from its origin."""
        if box := self.display.box:
            low, high = box.low.copy(), box.high.copy()
            low[axis], high[axis] = limits
            self.update_display(box=replace(box, low=low, high=high))

    # Rendering

    def create_render_request(self) -> RenderRequest:
        """Return the current inputs of a render. The labels are hidden during an audit."""
        display = replace(self.display, colour_mode=self.colour_mode)
        session = self._session
        if session.snapshot.open_audit:
            display = display.hide_labels()
        return RenderRequest(
            self.clouds,
            self.camera,
            display,
            session.snapshot,
            self.point_budget,
            {cloud.id: self.noise.get_data(cloud) for cloud in self.clouds},
        )

    def _on_open_scans_changed(self) -> None:
        """Notify the observers of the clouds and of their colour modes, and render again."""
        self.clouds_changed.emit()
        self.display_changed.emit()
        self._request_render()

    def _request_render(self) -> None:
        """Build the render data in the background, superseding requests that have not started."""
        request = self.create_render_request()
        if self.is_showing_subsample:
            request = replace(
                request, clouds=self.displayed_clouds, display=request.display.hide_labels()
            )
        if not self.render_data.layers:
            point_budget = min(self.point_budget, FIRST_FRAME_POINT_BUDGET)
            request = replace(request, point_budget=point_budget)
        # A cloud that is not in the snapshot is about to be closed, which requests another render.
        if all(cloud.id in request.snapshot.labels for cloud in request.clouds):
            build = partial(self._builder.build_render_data, request)
            self._executor.replace_pending(build, partial(self._on_rendered, request))

    def _on_rendered(
        self, request: RenderRequest, result: tuple[RenderData, DepthBuffer | None]
    ) -> None:
        """Store and signal `result`. A first frame is followed by one at the full point budget."""
        previous_data, previous_depth_buffer = self.render_data, self.depth_buffer
        self.rendered_request = request
        self.render_data, self.depth_buffer = result
        if self.render_data is not previous_data:
            self.render_data_changed.emit()
        if self.depth_buffer is not previous_depth_buffer:
            self.visible_points_changed.emit()
        self.depth_buffer_changed.emit()
        if self.render_data.layers and not previous_data.layers:
            self._request_render()
        elif self.render_data.layers and not self._has_full_frame:
            self._has_full_frame = True
            self.first_frame_completed.emit()

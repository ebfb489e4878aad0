"""Renders a scene's points with VTK, adapting the point count to the measured frame time."""

import math
import time
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from PySide6.QtCore import QEvent, Qt, QTimer
from PySide6.QtGui import QCloseEvent
from vtkmodules.util.numpy_support import numpy_to_vtk
from vtkmodules.vtkCommonCore import vtkPoints
from vtkmodules.vtkCommonDataModel import vtkPolyData
from vtkmodules.vtkRenderingCore import vtkActor, vtkPointGaussianMapper, vtkRenderer

from mpg_annotator.model.controllers.scene import Scene
from mpg_annotator.model.pointcloud.lod_grid import MIN_SPACING
from mpg_annotator.model.rendering.lod_sampling import TIER_COUNT
from mpg_annotator.model.rendering.picking import Layer
from mpg_annotator.model.rendering.render_data import SIZE_STEPS, RenderData
from mpg_annotator.model.view.camera import FIELD_OF_VIEW, NEAR_PLANE_FRACTION
from mpg_annotator.theme import get_colour
from mpg_annotator.viewer.eye_dome import EyeDomeLighting
from mpg_annotator.viewer.vtk_widget import QVTKRenderWindowInteractor

MAX_DEPTH_SPANS = 100  # the draw distance beyond the scans' core bounds, in view heights
MOVING_FRAME_SECONDS = 0.055  # the target frame time while the camera moves
STATIC_FRAME_SECONDS = 0.2  # the target time of a full frame, which sets the point budget
RENDER_STEP_SECONDS = 0.025  # one step of a static frame; input is handled between steps
MAX_FRAME_DELAY_SECONDS = 0.5
IDLE_MILLISECONDS = 1500  # the delay before a change too small for a new revision is drawn
POINT_BUDGET_LIMITS = (400_000, 4_000_000)
MIN_MOVING_POINTS = 20_000  # Fewer points blur the scan and save little time.
BATCH_POINT_COUNT = 100_000
INITIAL_POINTS_PER_SECOND = 3e6
POINT_DIAMETER_SPACINGS = 2.1  # a point's diameter, in units of the local point spacing
POINT_SIZE_LIMITS = (1.6, 15.0)

GL_PROGRAM_POINT_SIZE = 0x8642
# A point's size follows the local point spacing, so a wall looks solid at any distance.
# The spacing is encoded in the alpha byte, because this mapper passes no other attribute.
POINT_SIZE_SHADER = f"""//VTK::PositionVC::Impl
  float spacing = {MIN_SPACING} * exp2(scalarColor.a * 255.0 / {SIZE_STEPS}.0);
  gl_PointSize = clamp(spacing * pixelsPerMetre / gl_Position.w, minPixels, maxPixels);
  vertexColorVSOutput.a = 1.0;"""
ROUND_POINT_SHADER = """//VTK::Light::Impl
  if (length(gl_PointCoord - 0.5) > 0.53) discard;"""


class _Batch(NamedTuple):
    """Holds one VTK actor with up to `BATCH_POINT_COUNT` points of one level-of-detail tier."""

    actor: vtkActor
    tier: int
    point_count: int


class Canvas(QVTKRenderWindowInteractor):
    """Draws the scene's render data, in coordinates relative to the first layer's origin.

    It handles no input. While the camera moves, it draws only the coarsest level-of-detail tiers. A
    static view gets every tier, rendered off screen a few batches at a time, so that a click never
    waits for a whole frame.
    """

    def __init__(self, scene: Scene) -> None:
        super().__init__()
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.displayed_data = RenderData()  # in the last frame
        self._scene = scene
        self._renderer = vtkRenderer()
        self.GetRenderWindow().SetMultiSamples(0)  # it would triple the cost in software
        self.GetRenderWindow().AddRenderer(self._renderer)
        self._actors: list[vtkActor] = []  # reused across render data, to keep their shaders
        self._batches: list[_Batch] = []
        self._drawn_batch_count = 0  # in the static frame in progress
        self._frame_seconds = 0.0  # spent on those batches
        self._points_per_second = INITIAL_POINTS_PER_SECOND
        self._moving_tier_count = TIER_COUNT - 2
        self._is_partial = False
        self._pixel_ratio = 0.0  # when VTK was last resized
        self._timer = QTimer(self, singleShot=True)
        self._timer.timeout.connect(self._draw_next_batches)
        self._deadline = math.inf  # for showing the static frame, even if it restarts
        scene.render_data_changed.connect(self._load_render_data)
        scene.camera_controller.camera_moved.connect(self._request_redraw)
        scene.depth_buffer_changed.connect(self._complete_frame)

    @property
    def is_up_to_date(self) -> bool:
        """Return whether the last frame showed every tier of the scene's current revision."""
        return (
            self.displayed_data.revision == self._scene.render_data.revision
            and not self._is_partial
        )

    @property
    def _min_tier_count(self) -> int:
        """Return the fewest tiers that still contain about `MIN_MOVING_POINTS` points."""
        point_count = sum(batch.point_count for batch in self._batches)
        return TIER_COUNT - int(math.log2(max(point_count / MIN_MOVING_POINTS, 1)))

    def initializeGL(self) -> None:
        """Create the eye-dome lighting shader in the new OpenGL context."""
        super().initializeGL()
        self._eye_dome = EyeDomeLighting(self)

    def resizeGL(self, width: int, height: int) -> None:
        """Resize the render window, and restart the frame in progress."""
        self._pixel_ratio = self.devicePixelRatioF()
        self._restart_frame()
        super().resizeGL(width, height)

    def paintGL(self) -> None:
        """Draw the frame's remaining batches, apply eye-dome lighting and measure the time."""
        if self._pixel_ratio != self.devicePixelRatioF():  # Qt sends no resize for a new screen.
            self.resizeGL(self.width(), self.height())
        scene, start_time = self._scene, time.perf_counter()
        tier_count = TIER_COUNT
        if scene.camera_controller.is_moving:
            tier_count = max(self._moving_tier_count, self._min_tier_count)
        self._prepare_batches(
            [
                batch
                for batch in self._batches[self._drawn_batch_count :]
                if batch.tier < tier_count
            ],
            tier_count,
        )
        super().paintGL()
        if scene.render_data.layers and scene.display.eye_dome:
            self._apply_eye_dome()
        self.context().functions().glFinish()
        self._adapt_to_frame_time(self._frame_seconds + time.perf_counter() - start_time)
        self.displayed_data, self._is_partial = scene.render_data, tier_count < TIER_COUNT
        self._deadline = math.inf
        self._restart_frame()

    def closeEvent(self, event: QCloseEvent) -> None:
        """Stop the incremental rendering before the render window closes."""
        self._timer.stop()
        super().closeEvent(event)

    def changeEvent(self, event: QEvent) -> None:
        """Redraw with the new background colour when the theme changes."""
        if event.type() == QEvent.Type.PaletteChange:
            self._request_redraw()
        super().changeEvent(event)

    def _draw_next_batches(self) -> None:
        """Render about `RENDER_STEP_SECONDS` of batches off screen, or show the finished frame."""
        remaining_batches = self._batches[self._drawn_batch_count :]
        cumulative_counts = np.cumsum([batch.point_count for batch in remaining_batches])
        batch_count = max(
            int(np.sum(cumulative_counts <= self._points_per_second * RENDER_STEP_SECONDS)), 1
        )
        if (
            batch_count >= len(remaining_batches)
            or time.monotonic() > self._deadline
            or not self.isValid()
        ):
            self.update()
            return
        window, start_time = self.GetRenderWindow(), time.perf_counter()
        self.makeCurrent()
        self._prepare_batches(remaining_batches[:batch_count], TIER_COUNT)
        window.SwapBuffersOff()
        window.Render()
        window.SwapBuffersOn()
        self.context().functions().glFinish()
        self._drawn_batch_count += batch_count
        self._frame_seconds += time.perf_counter() - start_time
        self._timer.start(0)

    def _apply_eye_dome(self) -> None:
        """Shade the framebuffer with eye-dome lighting, using VTK's depth texture."""
        window = self.GetRenderWindow()
        depth_texture = (
            window.GetRenderFramebuffer().GetDepthAttachmentAsTextureObject().GetHandle()
        )
        clipping_range = self._renderer.GetActiveCamera().GetClippingRange()
        self.makeCurrent()
        self.context().functions().glViewport(0, 0, *window.GetSize())
        self._eye_dome.apply_shading(
            depth_texture, self._scene.camera, clipping_range, self.devicePixelRatioF()
        )
        window.GetShaderCache().ReleaseCurrentShader()  # VTK assumes its shader is still bound.

    def _restart_frame(self) -> None:
        """Discard the progress of the static frame, and cancel its next step."""
        self._drawn_batch_count, self._frame_seconds = 0, 0.0
        self._timer.stop()

    def _request_redraw(self) -> None:
        """Restart the frame and schedule a repaint."""
        self._restart_frame()
        self.update()

    def _complete_frame(self) -> None:
        """Start a full frame if the camera has stopped and the last frame omitted tiers."""
        if self._is_partial and not self._scene.camera_controller.is_moving:
            self._timer.start(0)

    def _load_render_data(self) -> None:
        """Split the scene's new render data into batches, and schedule a frame."""
        layers, self._batches = self._scene.render_data.layers, []
        for actor in self._actors:
            actor.GetMapper().SetInputDataObject(vtkPolyData())
        for layer in layers:
            for tier, (start, end) in enumerate(pairwise([0, *layer.tier_ends])):
                for batch_start in range(start, end, BATCH_POINT_COUNT):
                    if len(self._batches) == len(self._actors):
                        self._actors.append(_create_actor())
                        self._renderer.AddActor(self._actors[-1])
                    actor = self._actors[len(self._batches)]
                    batch_end = min(batch_start + BATCH_POINT_COUNT, end)
                    poly_data = _create_poly_data(layer, slice(batch_start, batch_end))
                    actor.GetMapper().SetInputDataObject(poly_data)
                    actor.SetPosition(*(layer.cloud.origin - layers[0].cloud.origin))
                    self._batches.append(_Batch(actor, tier, batch_end - batch_start))
        self._restart_frame()
        if self._scene.camera_controller.is_moving:
            self.update()
        elif self.is_up_to_date:
            self._timer.start(IDLE_MILLISECONDS)
        else:
            self._deadline = min(self._deadline, time.monotonic() + MAX_FRAME_DELAY_SECONDS)
            self._timer.start(0)

    def _prepare_batches(self, batches: Sequence[_Batch], tier_count: int) -> None:
        """Make only `batches` visible, set to draw over the batches already in the frame.

        `tier_count` is the number of tiers in the whole frame, which determines the point size.
        """
        for actor in self._actors:
            actor.VisibilityOff()
        self._renderer.SetBackground(get_colour("viewport").getRgbF()[:3])  # type: ignore[index]
        self._renderer.SetErase(not self._drawn_batch_count)
        if self._scene.render_data.layers:
            self._update_vtk_camera()
            uniforms = self._compute_size_uniforms(tier_count)
            for batch in batches:
                batch.actor.VisibilityOn()
                shader_uniforms = batch.actor.GetShaderProperty().GetVertexCustomUniforms()
                for name, value in uniforms.items():
                    shader_uniforms.SetUniformf(name, value)
            self.context().functions().glEnable(GL_PROGRAM_POINT_SIZE)

    def _update_vtk_camera(self) -> None:
        """Copy the scene's camera to VTK, with a clipping range that encloses the scans."""
        camera, layers = self._scene.camera, self._scene.render_data.layers
        origin, vtk_camera = layers[0].cloud.origin, self._renderer.GetActiveCamera()
        vtk_camera.SetParallelProjection(camera.orthographic)
        vtk_camera.SetParallelScale(camera.span / 2)
        vtk_camera.SetViewAngle(math.degrees(FIELD_OF_VIEW))
        bounds = np.array([layer.cloud.scan.bounds + layer.cloud.origin for layer in layers])
        core_bounds = np.array(
            [layer.cloud.scan.core_bounds + layer.cloud.origin for layer in layers]
        )
        # Remote points would use up the depth buffer's precision.
        limit = max(np.abs(core_bounds - camera.target).max(), MAX_DEPTH_SPANS * camera.span)
        bounds = bounds.clip(np.subtract(camera.target, limit), np.add(camera.target, limit))
        depths = (bounds - camera.eye) * camera.forward
        near, far = depths.min(axis=1).sum(axis=1).min() - 1, depths.max(axis=1).sum(axis=1).max()
        min_depth = camera.distance * NEAR_PLANE_FRACTION
        # Without perspective, what is behind the eye shows too. VTK takes no negative depth.
        eye_offset = max(min_depth - near, 0) if camera.orthographic else 0
        near = max(near + eye_offset, min_depth)
        vtk_camera.SetPosition(*(camera.eye - eye_offset * camera.forward - origin))
        vtk_camera.SetFocalPoint(*(camera.target - origin))
        vtk_camera.SetViewUp(*camera.axes[1])
        vtk_camera.SetClippingRange(near, max(far + eye_offset, near) + 1)

    def _compute_size_uniforms(self, tier_count: int) -> dict[str, float]:
        """Return the point-size shader uniforms. Fewer tiers get larger points to fill the gaps."""
        camera, pixel_ratio = self._scene.camera, self.devicePixelRatioF()
        scale = self._scene.display.point_size * pixel_ratio * 2 ** ((TIER_COUNT - tier_count) / 2)
        depth = 1 if camera.orthographic else camera.distance  # OpenGL's w at the target
        return {
            "pixelsPerMetre": POINT_DIAMETER_SPACINGS * scale * depth / camera.metres_per_pixel,
            "minPixels": max(
                POINT_SIZE_LIMITS[0] * pixel_ratio * self._scene.display.point_size, 1
            ),
            "maxPixels": POINT_SIZE_LIMITS[1] * pixel_ratio,
        }

    def _adapt_to_frame_time(self, seconds: float) -> None:
        """Adjust the moving tier count, or the static point budget, to a frame of `seconds`."""
        scene, point_count = self._scene, sum(batch.point_count for batch in self._batches)
        if scene.camera_controller.is_moving:
            if self.displayed_data is scene.render_data:  # Otherwise `seconds` includes an upload.
                step = (seconds < MOVING_FRAME_SECONDS / 2) - (seconds > MOVING_FRAME_SECONDS)
                self._moving_tier_count = int(
                    np.clip(self._moving_tier_count + step, 1, TIER_COUNT)
                )
        elif point_count > scene.point_budget / 2 and self.displayed_data.layers:
            # The first frame is excluded, because its time includes compiling the shaders.
            self._points_per_second = (self._points_per_second * point_count / seconds) ** 0.5
            target_budget = np.clip(
                self._points_per_second * STATIC_FRAME_SECONDS, *POINT_BUDGET_LIMITS
            )
            if not 0.7 < target_budget / scene.point_budget < 1.5:  # A change requires resampling.
                scene.set_point_budget(int(target_budget))


def _create_actor() -> vtkActor:
    """Return an empty actor that draws round points sized by their local spacing.

    At scale 0, `vtkPointGaussianMapper` draws plain points in a third of the memory of
    `vtkPolyDataMapper`.
    """
    mapper = vtkPointGaussianMapper()
    mapper.SetScaleFactor(0)
    mapper.EmissiveOff()
    mapper.SetColorModeToDirectScalars()
    actor = vtkActor()
    actor.SetMapper(mapper)
    actor.ForceOpaqueOn()
    actor.GetShaderProperty().AddVertexShaderReplacement(
        "//VTK::PositionVC::Impl", True, POINT_SIZE_SHADER, False
    )
    actor.GetShaderProperty().AddFragmentShaderReplacement(
        "//VTK::Light::Impl", True, ROUND_POINT_SHADER, False
    )
    return actor


def _create_poly_data(layer: Layer, point_slice: slice) -> vtkPolyData:
    """Wrap `point_slice` of `layer` as VTK data without copying. The mapper needs no cells."""
    points, poly_data = vtkPoints(), vtkPolyData()
    points.SetData(numpy_to_vtk(layer.xyz[point_slice]))
    poly_data.SetPoints(points)
    poly_data.GetPointData().SetScalars(numpy_to_vtk(layer.appearance[point_slice]))
    return poly_data

"""Mouse navigation of the camera.

A `Drag` is a generator that is sent each cursor pixel, and then None when the button is released.
"""

import math
from collections.abc import Callable, Generator

import numpy as np

from mpg_annotator.model.controllers.scene import Scene
from mpg_annotator.model.rendering.picking import pick_point
from mpg_annotator.model.view.camera import Pixel

Drag = Generator[None, Pixel | None, None]

DRAG_THRESHOLD_PIXELS = 5  # A press that moves less than this is a click.
RADIANS_PER_PIXEL = 0.006
ZOOM_PER_NOTCH = 1.3


def wait_for_drag(start: Pixel) -> Generator[None, Pixel | None, Pixel | None]:
    """Return the first pixel beyond the drag threshold from `start`, or None if released first."""
    while (pixel := (yield)) is not None and math.dist(pixel, start) < DRAG_THRESHOLD_PIXELS:
        pass
    return pixel


def orbit_camera(
    scene: Scene, start: Pixel, on_click: Callable[[Pixel], object] | None = None
) -> Drag:
    """Orbit the camera around the point at `start`, or call `on_click` if no drag follows."""
    pixel = yield from wait_for_drag(start)
    if pixel is None:
        if on_click:
            on_click(start)
        return
    pivot = _find_pivot(scene, start)
    camera = scene.camera.focus_on_position(pivot)
    while pixel is not None:
        yaw_angle, pitch_angle = np.subtract(pixel, start) * RADIANS_PER_PIXEL
        scene.camera_controller.set_camera(
            camera.orbit_around(pivot, -float(yaw_angle), float(pitch_angle))
        )
        pixel = yield


def pan_camera(scene: Scene, start: Pixel, on_click: Callable[[Pixel], object]) -> Drag:
    """Pan to keep the point at `start` under the cursor, or call `on_click` if no drag follows."""
    pixel = yield from wait_for_drag(start)
    if pixel is None:
        on_click(start)
        return
    camera = scene.camera.focus_on_position(_find_pivot(scene, start))
    while pixel is not None:
        scene.camera_controller.set_camera(camera.pan_between(start, pixel))
        pixel = yield


def zoom_camera(scene: Scene, pixel: Pixel, notch_count: float) -> None:
    """Zoom towards the point at `pixel` by `notch_count` wheel steps, never passing through it."""
    camera = scene.camera.focus_on_position(_find_pivot(scene, pixel))
    scene.camera_controller.set_camera(camera.zoom_at(pixel, ZOOM_PER_NOTCH**notch_count))


def _find_pivot(scene: Scene, pixel: Pixel) -> np.ndarray:
    """Return the (3,) position of the point drawn at `pixel`, or else the camera's target.

    Unlike `Scene.pick_point`, this also picks from the subsample that is shown during loading.
    """
    hit = pick_point(scene.render_data.layers, scene.camera, pixel)
    return hit.position if hit else np.array(scene.camera.target)

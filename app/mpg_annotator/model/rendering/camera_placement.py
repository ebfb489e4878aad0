"""The choice of a camera that shows a scan, or one point in its context."""

import math
from dataclasses import replace

import numpy as np

from mpg.scans.plane_detection import Wall, fit_plane
from mpg_annotator.model.pointcloud.oriented_box import UNBOUNDED_DISTANCE, OrientedBox
from mpg_annotator.model.pointcloud.point_cloud import PointCloud
from mpg_annotator.model.rendering.picking import Hit
from mpg_annotator.model.view.camera import Camera

SPAN_SPACINGS = 160  # the height of the view, in point spacings
MIN_SPAN = 7.0  # metres
MAX_PITCH = 0.8  # radians: a floor is seen obliquely, for context
ROOM_PITCH = 1.05  # steep enough to see over the near wall
SHALLOW_PITCH = 0.4  # at a room's furniture, or up at its ceiling
CEILING_CLEARANCE, ROOM_SPAN = 0.35, 4.0  # metres
CUTAWAY_FRACTION = 0.07  # of the view's height, to each side of the point
# The yaw and pitch offsets, in radians, that are tried in order until the view is not occluded.
VIEW_ANGLE_OFFSETS = (
    *((0, 0), (0, 0.4), (0.5, 0.15), (-0.5, 0.15)),
    *((0, -0.4), (0.5, 0.6), (-0.5, 0.6), (0.9, 0), (-0.9, 0)),
)
MAX_YAW_TO_NORMAL = 0.7  # radians from facing the wall
MAX_OCCLUSION_SAMPLE_COUNT = 400_000  # for each view that is tried


def compute_initial_camera(camera: Camera, cloud: PointCloud) -> Camera:
    """Return `camera` rotated to face the main wall obliquely, from above for rooms or ground."""
    _, depth, height = np.ptp(cloud.outline_positions @ cloud.main_wall.axes.T, axis=0)
    facing_camera = camera.face_normal(cloud.main_wall.normal)
    if cloud.ceiling_height is not None:
        pitch = ROOM_PITCH
    else:
        pitch = 0.65 if depth > 1.5 * height else 0.2
    return replace(facing_camera, yaw=facing_camera.yaw + 0.3, pitch=pitch)


def get_ceiling_clip_height(cloud: PointCloud) -> float | None:
    """Return the clip height that removes a room's ceiling, or None if there is no ceiling."""
    return None if cloud.ceiling_height is None else cloud.ceiling_height - CEILING_CLEARANCE


def compute_viewpoint(
    hit: Hit, normal: tuple[float, float, float] | None, camera: Camera, wall: Wall | None = None
) -> tuple[Camera, OrientedBox | None]:
    """Return a camera that faces `hit`, and a box to cut away if the point would be occluded.

    `normal` is estimated if it is None or zero. Outdoors, the view is from the side that the
    normal of `wall` points to. In a room, everything in front of the point is cut away, so that
    the view is as from inside.
    """
    cloud, position = hit.cloud, hit.position
    span = (
        max(MIN_SPAN, SPAN_SPACINGS * cloud.spacing) if cloud.ceiling_height is None else ROOM_SPAN
    )
    camera = replace(camera, span=span).with_target(position)
    if normal is None or not any(normal):
        search_box = OrientedBox.from_centre(position, 8 * cloud.spacing)
        neighbours = cloud.sample_positions_in(search_box, 50_000)
        normal = tuple(fit_plane(np.vstack([position, neighbours]))[1])
    unit_normal = np.divide(normal, np.linalg.norm(normal))
    facing_camera = camera.face_normal(_orient_normal(hit, unit_normal, camera))
    pitch = float(np.clip(facing_camera.pitch, -MAX_PITCH, MAX_PITCH))
    if cloud.ceiling_height is not None:
        is_overhead = position[2] > cloud.ceiling_height - CEILING_CLEARANCE
        view = replace(
            facing_camera, pitch=-SHALLOW_PITCH if is_overhead else max(pitch, SHALLOW_PITCH)
        )
        depths = (min(_compute_clear_distance(hit, view), ROOM_SPAN / 2), UNBOUNDED_DISTANCE)
        return view, OrientedBox.from_plane(position, -view.forward, depths)
    if wall:
        views = _list_outward_views(camera, unit_normal, wall)
    else:
        views = _list_offset_views(replace(facing_camera, pitch=pitch))
    for view in views:
        if _compute_clear_distance(hit, view) == UNBOUNDED_DISTANCE:
            return view, None
    depths = (_compute_clear_distance(hit, views[0]), UNBOUNDED_DISTANCE)
    half_size = CUTAWAY_FRACTION * camera.span
    return views[0], OrientedBox.from_plane(position, -views[0].forward, depths, half_size)


def _list_offset_views(camera: Camera) -> list[Camera]:
    """Return `camera` rotated by each of `VIEW_ANGLE_OFFSETS`."""
    return [
        replace(camera, yaw=camera.yaw + yaw_offset, pitch=camera.pitch + pitch_offset)
        for yaw_offset, pitch_offset in VIEW_ANGLE_OFFSETS
    ]


def _list_outward_views(camera: Camera, normal: np.ndarray, wall: Wall) -> list[Camera]:
    """Return views from the outward side of `wall`, turned towards a surface with `normal`.

    The sign of `normal` is ignored. A level surface is seen from above at first.
    """
    wall_camera = camera.face_normal(wall.normal)
    along, outward, up = normal @ wall.axes[0], normal @ wall.normal, normal[2]
    turn = math.atan2(along * np.sign(outward), abs(outward)) * (1 - up**2)
    first_view = replace(
        wall_camera,
        yaw=wall_camera.yaw + float(np.clip(turn, -MAX_YAW_TO_NORMAL, MAX_YAW_TO_NORMAL)),
        pitch=float(MAX_PITCH * up**2),
    )
    return [first_view, *_list_offset_views(replace(first_view, yaw=wall_camera.yaw))]


def _orient_normal(hit: Hit, normal: np.ndarray, camera: Camera) -> np.ndarray:
    """Return `normal` or its negation, whichever points to the scanner's probable side.

    That is the side with more of the nearby points, such as the street or the inside of a room.
    If neither has clearly more, it is the side that faces up and towards `camera`.
    """
    offsets = hit.cloud.outline_positions - hit.position
    depths = offsets[np.linalg.norm(offsets, axis=1) < camera.span] @ normal
    front_count, back_count = (
        np.count_nonzero(side * depths > camera.span / 10) for side in (1, -1)
    )
    if max(front_count, back_count) > 1.5 * min(front_count, back_count):
        return normal if front_count > back_count else -normal
    return normal if normal @ (np.array([0, 0, 1]) - camera.forward) >= 0 else -normal


def _compute_clear_distance(hit: Hit, view: Camera) -> float:
    """Return the free distance from `hit` towards `view` in metres, or `UNBOUNDED_DISTANCE`."""
    half_width = 2.5 * hit.cloud.get_spacing_at(hit.position)
    max_distance = UNBOUNDED_DISTANCE if view.orthographic else view.distance
    ray_box = OrientedBox.from_plane(
        hit.position, -view.forward, (max(0.15, 3 * half_width), max_distance), half_width
    )
    occluders = hit.cloud.sample_positions_in(ray_box, MAX_OCCLUSION_SAMPLE_COUNT)
    distances = ray_box.to_box_coordinates(occluders, np.zeros(3))[2]
    return 0.9 * float(distances.min()) if len(distances) > 2 else UNBOUNDED_DISTANCE

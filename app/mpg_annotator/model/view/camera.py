"""The camera. Positions are float64 metres; pixels are Qt's logical pixels, with y downwards."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

Pixel = tuple[float, float]

FIELD_OF_VIEW = math.radians(35)
NEAR_PLANE_FRACTION = 0.02  # of the target's distance; in perspective, nothing nearer is drawn
SPAN_LIMITS = (0.02, 200_000.0)


@dataclass(frozen=True)
class Camera:
    """An immutable turntable camera. It has no roll, so walls stay upright."""

    target: tuple[float, ...] = (0.0, 0.0, 0.0)
    yaw: float = 0.0  # radians anticlockwise from looking along +y
    pitch: float = 0.0  # radians below the horizon
    span: float = 10.0  # metres from the top of the view to its bottom, at the target
    orthographic: bool = False
    width: int = 800
    height: int = 600

    @cached_property
    def axes(self) -> np.ndarray:
        """The (3, 3) matrix whose rows are the right, up and forward unit vectors."""
        right = np.array([math.cos(self.yaw), math.sin(self.yaw), 0])
        cos_pitch = math.cos(self.pitch)
        forward = np.array([-right[1] * cos_pitch, right[0] * cos_pitch, -math.sin(self.pitch)])
        return np.array([right, np.cross(right, forward), forward])

    @property
    def forward(self) -> np.ndarray:
        return self.axes[2]

    @property
    def distance(self) -> float:
        """The distance from the eye to the target, in metres."""
        return self.span / 2 / math.tan(FIELD_OF_VIEW / 2)

    @property
    def eye(self) -> np.ndarray:
        return self.target - self.forward * self.distance

    @property
    def metres_per_pixel(self) -> float:
        """The size of a pixel at the target's depth, in metres."""
        return self.span / self.height

    @property
    def min_pixel_size(self) -> float:
        """The pixel size at the near plane, in metres. Points with a smaller one are not drawn."""
        return self.metres_per_pixel * NEAR_PLANE_FRACTION

    def compute_projection_matrix(self, origin: np.ndarray) -> np.ndarray:
        """Return the (4, 4) projection of (x, y, z, 1), measured from `origin`.

        It gives (column * s, row * s, depth, s), where s is the pixel size at that depth in metres.
        """
        right, up, depth = np.column_stack([self.axes, self.axes @ (origin - self.eye)])
        scale = np.array([0, 0, 0, 1.0]) if self.orthographic else depth / self.distance
        pixel_size = scale * self.metres_per_pixel
        return np.array(
            [
                pixel_size * self.width / 2 + right,
                pixel_size * self.height / 2 - up,
                depth,
                pixel_size,
            ]
        )

    def project_points(self, positions: np.ndarray) -> np.ndarray:
        """Return (N, 4) column, row, depth and pixel size; NaN for `positions` behind the eye."""
        matrix = self.compute_projection_matrix(np.array(self.target))
        projected = (np.atleast_2d(positions) - self.target) @ matrix[:, :3].T + matrix[:, 3]
        projected[projected[:, 3] < self.min_pixel_size] = np.nan
        projected[:, :2] /= projected[:, 3:]
        return projected

    def unproject_pixel(self, pixel: Pixel) -> np.ndarray:
        """Return the (3,) position that projects to `pixel`, at the target's depth."""
        across, up = pixel[0] - self.width / 2, self.height / 2 - pixel[1]
        return self.target + (self.axes[0] * across + self.axes[1] * up) * self.metres_per_pixel

    def compute_ray_direction(self, pixel: Pixel) -> np.ndarray:
        """Return the (3,) unit vector along the line of sight through `pixel`."""
        if self.orthographic:
            return self.forward
        direction = self.unproject_pixel(pixel) - self.eye
        return direction / np.linalg.norm(direction)

    def with_target(self, position: np.ndarray) -> Self:
        """Return the camera translated so that its target is `position`."""
        return replace(self, target=tuple(np.asarray(position, float).tolist()))

    def focus_on_position(self, position: np.ndarray) -> Self:
        """Return the same view with its target at the depth of `position`, to scale later moves."""
        depth_offset = float((position - self.target) @ self.forward)
        span = self.span if self.orthographic else self.span * (1 + depth_offset / self.distance)
        return replace(self, span=span).with_target(self.target + self.forward * depth_offset)

    def orbit_around(self, pivot: np.ndarray, yaw_delta: float, pitch_delta: float) -> Self:
        """Return the camera rotated by angles in radians about `pivot`, which keeps its pixel."""
        pitch = float(np.clip(self.pitch + pitch_delta, -math.pi / 2, math.pi / 2))
        rotated = replace(self, yaw=self.yaw + yaw_delta, pitch=pitch)
        return rotated.with_target(pivot + self.axes @ (self.target - pivot) @ rotated.axes)

    def pan_between(self, start: Pixel, end: Pixel) -> Self:
        """Return the camera translated so that the position at pixel `start` moves to `end`."""
        return self.with_target(
            self.target + self.unproject_pixel(start) - self.unproject_pixel(end)
        )

    def zoom_at(self, pixel: Pixel, factor: float) -> Self:
        """Return the camera magnified by `factor` about `pixel`, within `SPAN_LIMITS`."""
        zoomed = replace(self, span=float(np.clip(self.span / factor, *SPAN_LIMITS)))
        return zoomed.with_target(
            self.target + self.unproject_pixel(pixel) - zoomed.unproject_pixel(pixel)
        )

    def face_normal(self, normal: np.ndarray) -> Self:
        """Return the camera rotated to look against the unit vector `normal`."""
        is_horizontal = abs(normal[2]) > 0.95  # The normal's azimuth is then noise.
        yaw = self.yaw if is_horizontal else math.atan2(normal[0], -normal[1])
        return replace(self, yaw=yaw, pitch=math.asin(np.clip(normal[2], -1, 1)))

    def frame_points(self, positions: np.ndarray) -> Self:
        """Return the camera that fits nearly all (N, 3) `positions`, from the same direction."""
        camera_xyz = (positions - positions[0]) @ self.axes.T
        centre = np.percentile(camera_xyz, [0.2, 99.8], axis=0).mean(axis=0)
        camera_xyz -= centre
        spans = 2 * np.maximum(
            abs(camera_xyz[:, 0]) * self.height / self.width, abs(camera_xyz[:, 1])
        )
        if not self.orthographic:
            spans -= 2 * math.tan(FIELD_OF_VIEW / 2) * camera_xyz[:, 2]
        span = max(1.12 * float(np.percentile(spans, 99.5)), 0.5)
        return replace(self, span=span).with_target(positions[0] + centre @ self.axes)

    def interpolate_to(self, end_camera: "Camera", fraction: float) -> Self:
        """Return the camera at `fraction` of the way to `end_camera`, by the shorter rotation."""
        return replace(
            self,
            yaw=self.yaw + fraction * math.remainder(end_camera.yaw - self.yaw, math.tau),
            pitch=self.pitch + fraction * (end_camera.pitch - self.pitch),
            span=self.span * (end_camera.span / self.span) ** fraction,
            orthographic=end_camera.orthographic,
        ).with_target(self.target + fraction * np.subtract(end_camera.target, self.target))

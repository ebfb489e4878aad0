"""Orthographic and perspective cameras, whose images are whole numbers of the encoder's tokens."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mpg.geometry.surface_sample import SurfaceSample

TOKEN_PIXELS = 14  # the side of the image patch that DINOv2 turns into one token


@dataclass(frozen=True, eq=False)
class Camera:
    """A view in a scan's local metres. Points are drawn between the depths `near` and `far`."""

    position: np.ndarray  # (3,) projects to the centre of the image
    forward: np.ndarray  # (3,) unit vector; not vertical, as the image is upright
    token_shape: tuple[int, int]  # rows, columns
    scale: float  # pixels a metre; in perspective, at a depth of one metre
    near: float
    far: float
    is_perspective: bool = False

    @property
    def pixel_shape(self) -> tuple[int, int]:
        return self.token_shape[0] * TOKEN_PIXELS, self.token_shape[1] * TOKEN_PIXELS

    @property
    def token_count(self) -> int:
        return self.token_shape[0] * self.token_shape[1]

    @cached_property
    def axes(self) -> np.ndarray:
        """The (3, 3) unit vectors down the image, to its right, and forward."""
        x, y, z = self.forward
        level = np.hypot(x, y)
        down, right = (x * z / level, y * z / level, -level), (y / level, -x / level, 0)
        return np.array([down, right, self.forward], np.float32)

    @cached_property
    def bounds(self) -> np.ndarray:
        """The (2, 3) corners of the axis-aligned box around all that the camera can see."""
        signs = np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]])
        corners = [
            (*(sign * self.pixel_shape / (2 * self.get_scales(np.array(depth)))), depth)
            for depth in (self.near, self.far)
            for sign in signs
        ]
        xyz = np.array(corners) @ self.axes + self.position
        return np.array([xyz.min(axis=0), xyz.max(axis=0)])

    def get_scales(self, depths: np.ndarray) -> np.ndarray:
        """Return the number of pixels that a metre covers at each of `depths`."""
        return self.scale / depths if self.is_perspective else np.full_like(depths, self.scale)

    def project_points(self, xyz: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the indices, (M, 2) row and column in pixels, and depths of the points in view."""
        local = self.axes @ (xyz - self.position.astype(np.float32)).T
        indices = np.flatnonzero((local[2] > self.near) & (local[2] < self.far))
        depths, (height, width) = local[2, indices], self.pixel_shape
        scales = self.get_scales(depths)
        rows = local[0, indices] * scales + np.float32(height / 2)
        columns = local[1, indices] * scales + np.float32(width / 2)
        kept = np.flatnonzero((rows >= 0) & (rows < height) & (columns >= 0) & (columns < width))
        return indices[kept], np.column_stack([rows[kept], columns[kept]]), depths[kept]

    def get_incidence(self, sample: SurfaceSample) -> np.ndarray:
        """Return the absolute cosine between each patch's normal and the ray that sees it."""
        if not self.is_perspective:
            return np.abs(sample.normals @ self.forward)
        rays = sample.centres - self.position
        return np.abs(np.einsum("ij,ij->i", rays, sample.normals)) / np.linalg.norm(rays, axis=1)

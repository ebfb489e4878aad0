"""Oriented boxes, for clipping points and for range queries."""

import itertools
from dataclasses import dataclass
from typing import Self

import numpy as np

UNBOUNDED_DISTANCE = 1e7  # metres: the extent of a box in an unbounded direction


@dataclass(frozen=True, eq=False)
class OrientedBox:
    """The region between `low` and `high`, measured in metres from `origin` along three `axes`."""

    origin: np.ndarray
    axes: np.ndarray  # (3, 3): orthonormal rows
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def from_centre(cls, centre: np.ndarray, half_size: float) -> Self:
        """Create an axis-aligned cube that extends `half_size` from `centre`."""
        return cls(centre, np.eye(3), np.full(3, -half_size), np.full(3, half_size))

    @classmethod
    def from_max_height(cls, height: float) -> Self:
        """Create the half-space below `height`."""
        return cls(np.zeros(3), np.eye(3), np.full(3, -np.inf), np.array([np.inf, np.inf, height]))

    @classmethod
    def from_plane(
        cls,
        position: np.ndarray,
        normal: np.ndarray,
        depths: tuple[float, float],
        half_size: float = UNBOUNDED_DISTANCE,
    ) -> Self:
        """Create a slab along the plane through `position`, between two `depths` along `normal`."""
        plane_axes = np.linalg.svd(normal[None])[2][1:]
        low = np.array([-half_size, -half_size, depths[0]])
        high = np.array([half_size, half_size, depths[1]])
        return cls(position, np.vstack([plane_axes, normal]), low, high)

    def to_box_coordinates(self, xyz: np.ndarray, origin: np.ndarray) -> np.ndarray:
        """Return the (3, N) box coordinates of (N, 3) `xyz`, which is measured from `origin`."""
        offset = self.axes @ (origin - self.origin)
        return self.axes.astype(xyz.dtype) @ xyz.T + offset[:, None].astype(xyz.dtype)

    def contains_points(
        self, xyz: np.ndarray, origin: np.ndarray, margin: float = 0.0
    ) -> np.ndarray:
        """Return the (N,) mask of `xyz`, measured from `origin`, in the box grown by `margin`."""
        is_inside = np.ones(len(xyz), bool)
        for coordinates, low, high in zip(
            self.to_box_coordinates(xyz, origin), self.low, self.high
        ):
            is_inside &= (coordinates >= float(low - margin)) & (
                coordinates <= float(high + margin)
            )
        return is_inside

    def compute_edges(self) -> np.ndarray:
        """Return the (12, 2, 3) end positions of the box's edges."""
        is_high = np.array(list(itertools.product((0, 1), repeat=3)))
        corners = self.origin + np.where(is_high, self.high, self.low) @ self.axes
        return corners[[(i, i | bit) for i in range(8) for bit in (1, 2, 4) if not i & bit]]

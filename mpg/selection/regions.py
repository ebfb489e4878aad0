"""Volumes that hold a selected object. They apply to points at any resolution."""

import itertools
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from mpg.geometry.walls import Wall
from mpg.imaging.cameras import Camera

MIN_SIZE = 1e-6  # metres


class Region(Protocol):
    """A volume in the coordinates of the points from which it was derived."""

    @property
    def bounds(self) -> np.ndarray:
        """The (2, 3) corners of an axis-aligned box around the volume."""

    def contains_points(self, xyz: np.ndarray) -> np.ndarray:
        """Return the (N,) mask of the (N, 3) `xyz` that lie inside."""


@dataclass(frozen=True, eq=False)
class MaskRegion:
    """The points that project into a mask, down to the back of the object that it shows."""

    camera: Camera
    max_depths: np.ndarray  # (H, W) metres; NaN outside the mask
    hull: "Prism"  # around the visible surface
    core: "Prism"  # the part of `hull` in which occluded points belong to the object too

    @property
    def bounds(self) -> np.ndarray:
        """The (2, 3) corners of an axis-aligned box around the volume."""
        return self.hull.bounds

    def contains_points(self, xyz: np.ndarray) -> np.ndarray:
        """Return the (N,) mask of the (N, 3) `xyz` that lie inside."""
        indices, pixels, depths = self.camera.project_points(xyz)
        max_depths = self.max_depths[tuple(pixels.astype(np.intp).T)]
        is_inside = np.zeros(len(xyz), bool)
        is_inside[indices[depths <= max_depths]] = True
        occluded = indices[depths > max_depths]
        is_inside[occluded] = self.core.contains_points(xyz[occluded])
        is_inside[is_inside] = self.hull.contains_points(xyz[is_inside])
        return is_inside


@dataclass(frozen=True, eq=False)
class Prism:
    """An outline on a wall, extruded along its normal. By default the outline is a rectangle."""

    axes: np.ndarray  # (3, 3) from `compute_wall_axes`
    low: np.ndarray  # (3,) metres along `axes`
    high: np.ndarray
    # Rows and columns of equal cells, which span the first two axes from `low` to `high`.
    silhouette: np.ndarray = field(default_factory=lambda: np.ones((1, 1), bool))

    @property
    def corners(self) -> np.ndarray:
        """The (8, 3) corners of the box around the prism."""
        return np.array(list(itertools.product(*zip(self.low, self.high)))) @ self.axes

    @property
    def outline(self) -> np.ndarray:
        """The (4, 3) corners of its rectangle at half its depth, in order around it."""
        return self.corners.reshape(4, 2, 3).mean(axis=1)[[0, 1, 3, 2]]

    @property
    def bounds(self) -> np.ndarray:
        """The (2, 3) corners of an axis-aligned box around the prism."""
        return np.array([self.corners.min(axis=0), self.corners.max(axis=0)])

    def contains_points(self, xyz: np.ndarray) -> np.ndarray:
        """Return the (N,) mask of the (N, 3) `xyz` that lie inside."""
        low, size = np.array([self.low, self.high - self.low], np.float32)[..., None]
        fractions = (self.axes.astype(np.float32) @ xyz.T - low) / size.clip(MIN_SIZE)
        is_inside = ((fractions >= 0) & (fractions < 1)).all(axis=0)
        cells = fractions[:2, is_inside].T * self.silhouette.shape
        is_inside[is_inside] = self.silhouette[tuple(cells.astype(np.intp).T)]
        return is_inside


def compute_wall_axes(normal: np.ndarray) -> np.ndarray:
    """Return the (3, 3) unit vectors down a wall, to the right along it, and into it."""
    x, y = normal[:2] / np.hypot(*normal[:2])
    return np.array([[0, 0, -1], [-y, x, 0], [-x, -y, 0]])


def find_nearest_wall(walls: list[Wall], xyz: np.ndarray) -> Wall | None:
    """Return the wall with the least median distance from (N, 3) `xyz`, if there is any."""
    sample = xyz[:: 1 + len(xyz) // 200]

    def measure_distance(wall: Wall) -> float:
        """Return the median distance from `sample` to the wall's base line, in plan."""
        along, in_front = wall.project_points(sample)
        return float(np.median(np.hypot((abs(along) - wall.width / 2).clip(0), in_front)))

    return min(walls, key=measure_distance, default=None)


def find_facing_axes(walls: list[Wall], xyz: np.ndarray, forward: np.ndarray) -> np.ndarray:
    """Return the axes of the wall nearest to (N, 3) `xyz`, as seen along the (3,) `forward`.

    Without `walls`, they are those of an upright plane that faces the viewer.
    """
    wall = find_nearest_wall(walls, xyz)
    axes = compute_wall_axes(np.array(wall.normal) if wall else -forward)
    return axes if axes[2] @ forward >= 0 else axes * [[1], [-1], [-1]]

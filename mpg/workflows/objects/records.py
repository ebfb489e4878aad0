"""The record of one object."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class ScanObject:
    """One instance of a class, such as a window, in the local metres of the scan `scan_id`.

    It is measured in an upright plane: that of its wall, or else that of its own longest axis. A
    position in the plane is the distance along `direction` from `plane_origin`, and the height z.
    On a wall, the first of these is the one that `Wall.project_points` returns.
    """

    id: int  # from 1, and unique in the project
    class_id: int
    scan_id: int  # the scan that has most of it
    wall_index: int | None  # in `load_walls(snapshot, scan_id)`
    plane_origin: np.ndarray  # (2,) x and y
    direction: np.ndarray  # (2,) unit vector, to the right for a viewer who faces the wall
    offset: float  # of its median point, in front of the plane
    outline: np.ndarray  # (K, 2) anticlockwise positions in the plane; a rectangle has K = 4
    sill_height: float  # of its lower edge, above the ground, the floor or the foot of the wall
    point_count: int
    anchor: np.ndarray  # (3,) a position on its surface, by which splits and merges find it again

    @property
    def extent(self) -> tuple[float, float, float, float]:
        """The left, right, bottom and top of the outline."""
        (left, bottom), (right, top) = self.outline.min(axis=0), self.outline.max(axis=0)
        return float(left), float(right), float(bottom), float(top)

    @property
    def width(self) -> float:
        return float(np.ptp(self.outline[:, 0]))

    @property
    def height(self) -> float:
        return float(np.ptp(self.outline[:, 1]))

    @property
    def area(self) -> float:
        """The square metres inside the outline, whatever the point density."""
        along, height = (self.outline - self.outline[0]).T
        return float(along @ np.roll(height, -1) - height @ np.roll(along, -1)) / 2

    @property
    def normal(self) -> np.ndarray:
        """The (2,) unit vector that points to the front of the plane."""
        return np.array([self.direction[1], -self.direction[0]])

    @property
    def centre(self) -> np.ndarray:
        """The (3,) centre of the extent."""
        return self.to_local(np.reshape(self.extent, (2, 2)).mean(axis=1)[None])[0]

    def to_local(self, positions: np.ndarray) -> np.ndarray:
        """Convert (N, 2) positions in the plane to (N, 3) local metres, at the object's offset."""
        xy = self.plane_origin + self.offset * self.normal + positions[:, :1] * self.direction
        return np.column_stack([xy, positions[:, 1]])

"""The upright plane in which an object is examined and measured."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpg.geometry.walls import Wall

# In metres.
MAX_WALL_DISTANCE = 2.0  # a shop window behind an arcade still belongs to the wall
WALL_MARGIN = 1.0  # an object's centre may lie this far beyond the wall's detected edges
MAX_EXTRA_DEPTH = 0.25  # an object that is this much deeper on a wall's axes is oblique to it


@dataclass(frozen=True, eq=False)
class Plane:
    """An upright plane, with axes along it, up and out of it."""

    origin: np.ndarray  # (2,)
    direction: np.ndarray  # (2,) unit vector
    wall_index: int | None = None

    def project_points(self, xyz: np.ndarray) -> np.ndarray:
        """Return (N, 3): the distance along the plane, the height z and the distance in front."""
        (x, y), (cosine, sine) = (xyz[:, :2] - self.origin).T, self.direction
        return np.column_stack([x * cosine + y * sine, xyz[:, 2], x * sine - y * cosine])

    def to_position(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the (3,) x, y and z of one row of `project_points`."""
        (along, height, depth), (cosine, sine) = coordinates, self.direction
        return np.append(
            self.origin + along * self.direction + depth * np.array([sine, -cosine]), height
        )


class PlaneFinder:
    """Chooses planes among the walls of one scan, whose local origin is at `offset`."""

    def __init__(self, walls: Sequence[Wall], offset: np.ndarray) -> None:
        self._centres = np.reshape([wall.centre for wall in walls], (-1, 2)) + offset[:2]
        self._directions = np.reshape([wall.direction for wall in walls], (-1, 2))
        self._half_widths = np.array([wall.width / 2 for wall in walls])
        self._bottoms = np.array([wall.bottom for wall in walls]) + offset[2]
        self._tops = np.array([wall.top for wall in walls]) + offset[2]

    def find_plane(self, xyz: np.ndarray) -> Plane:
        """Return the nearest wall that is parallel to the (N, 3) points, or else their plane."""
        centre = xyz.mean(axis=0, dtype=float)
        xy = xyz[:, :2] - centre[:2]
        normal, direction = np.linalg.eigh(xy.T @ xy)[1].T
        max_deviation = (xy @ normal).std() + MAX_EXTRA_DEPTH / np.sqrt(12)  # of a uniform spread
        (x, y), (cosines, sines) = (centre[:2] - self._centres).T, self._directions.T
        distances = np.abs(x * sines - y * cosines)
        overhangs = np.maximum.reduce(
            [
                np.abs(x * cosines + y * sines) - self._half_widths,
                self._bottoms - centre[2],
                centre[2] - self._tops,
            ]
        ).clip(0)
        indices = np.flatnonzero((distances < MAX_WALL_DISTANCE) & (overhangs < WALL_MARGIN))
        for index in indices[np.argsort((distances + overhangs)[indices])].tolist():
            if (xy @ (sines[index], -cosines[index])).std() <= max_deviation:
                return Plane(self._centres[index], self._directions[index], index)
        return Plane(centre[:2], direction)

"""A scan's walls as upright rectangles, in which to look up the wall that a point belongs to."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpg.progress import Listener
from mpg.project import Snapshot
from mpg.scans.plane_detection import Wall

MAX_WALL_DISTANCE = 12.0  # metres: about the width of a street
# Of the largest wall within that distance. A smaller plane, such as the side of a stoop or a room
# behind a window, is part of that wall.
MIN_AREA_FRACTION = 0.1


@dataclass(frozen=True, eq=False)
class WallOutlines:
    """The rectangles of W walls, in the scan's local metres."""

    centres: np.ndarray  # (W, 3)
    normals: np.ndarray  # (W, 3): horizontal, towards the scanned side
    sizes: np.ndarray  # (W, 2): width and height
    areas: np.ndarray  # (W,) square metres of scanned surface

    def find_nearest_wall(self, position: np.ndarray, origin: np.ndarray) -> Wall | None:
        """Return the world plane of the wall nearest to `position`, within `MAX_WALL_DISTANCE`.

        `position` is in world coordinates, and `origin` is that of the scan's local ones.
        """
        offsets = position - origin - self.centres
        along = np.cross(self.normals, offsets)[:, 2]
        gaps = np.maximum(np.abs(np.column_stack([along, offsets[:, 2]])) - self.sizes / 2, 0)
        depths = np.sum(offsets * self.normals, axis=1)
        distances = np.hypot(depths, np.linalg.norm(gaps, axis=1))
        rows = np.flatnonzero(distances <= MAX_WALL_DISTANCE)
        if not len(rows):
            return None
        rows = rows[self.areas[rows] >= MIN_AREA_FRACTION * self.areas[rows].max()]
        row = rows[distances[rows].argmin()]
        return Wall(self.centres[row] + origin, self.normals[row])


def load_wall_outlines(
    snapshot: Snapshot, scan_ids: Sequence[int], listener: Listener
) -> list[WallOutlines]:
    """Return the walls of each of `scan_ids`. That is slow: call it off the GUI thread."""
    from mpg.workflows.walls import load_walls  # Deferred: it would delay the window's start.

    outlines = []
    for scan_id in scan_ids:
        walls = load_walls(snapshot, scan_id, listener)
        outlines.append(
            WallOutlines(
                np.reshape(
                    [(*wall.centre, (wall.bottom + wall.top) / 2) for wall in walls], (-1, 3)
                ),
                np.reshape([(*wall.normal, 0) for wall in walls], (-1, 3)),
                np.reshape([(wall.width, wall.top - wall.bottom) for wall in walls], (-1, 2)),
                np.array([wall.area for wall in walls]),
            )
        )
    return outlines

"""Grouping cells into objects.

Cells of one class that nearly touch form a cluster. A flat cluster is cut wherever a strip of wall
crosses it, which also trims the stray predictions at its edges. Neighbouring parts are then joined
unless such a strip lies between them, so that mullions and gaps in the glass divide nothing.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial import cKDTree

from mpg.geometry.components import CellGrid, Components
from mpg.workflows.objects.cells import Cells
from mpg.workflows.objects.planes import Plane, PlaneFinder

# In metres.
LINK_DISTANCE = 0.3  # cells that are closer always share a cluster
MAX_GLASS_GAP = 0.8  # parts with no wall between them are joined across it
MAX_MULLION_WIDTH = 0.2  # a wider strip of another class separates two objects
MAX_RECESS = 0.4  # the wall around a part is searched for this far in front of it and behind it
FLUSH_TOLERANCE = 0.04  # a cell this close to the surrounding wall's plane is not recessed
FRINGE_WIDTH = 0.25  # ungrouped cells of an object's class this close to its box belong to it

MAX_STRIP_COVERAGE = 0.3  # the fraction of a strip of wall that the part's class may cover
MAX_FLAT_DEPTH_RATIO = 0.35  # of a flat part's depth to its longer side
MIN_ENCLOSED_FRACTION = 0.7  # a part with so much of it inside a larger one is joined to it
MIN_CERTAIN_CONFIDENCE = 0.97  # cells this confident are not taken for stray predictions
MIN_PART_CELLS = 4
MAX_RASTER_SIDE = 2000  # cells; a longer part is not cut


@dataclass(frozen=True, eq=False)
class Part:
    """A set of rows of `Cells`: an object, or a candidate for one."""

    rows: np.ndarray  # (N,)
    class_id: int
    plane: Plane
    coordinates: np.ndarray  # (N, 3) from `Plane.project_points`

    @cached_property
    def box(self) -> np.ndarray:
        """The (2, 3) minimum and maximum of `coordinates`."""
        return np.array([self.coordinates.min(axis=0), self.coordinates.max(axis=0)])

    @property
    def size(self) -> np.ndarray:
        """The (3,) width, height and depth."""
        return self.box[1] - self.box[0]

    @property
    def is_flat(self) -> bool:
        """Whether the part is upright and shallow, as an opening is and a table is not."""
        depth = np.sqrt(12) * self.coordinates[:, 2].std()
        return bool(depth <= MAX_FLAT_DEPTH_RATIO * self.size[:2].max())

    def get_enclosed_mask(self, coordinates: np.ndarray) -> np.ndarray:
        """Return which of the (N, 3) `coordinates` lie in the part's rectangle, at any depth."""
        return ((self.box[0] <= coordinates) & (coordinates <= self.box[1]))[:, :2].all(axis=1)

    def get_recess_mask(self, coordinates: np.ndarray, wall_depth: float) -> np.ndarray:
        """Return which `coordinates` are off the wall on the part's side, but not beyond it."""
        own_depths = self.coordinates[:, 2] - wall_depth
        side = np.sign(np.median(own_depths))
        depths = (coordinates[:, 2] - wall_depth) * side
        return (depths > FLUSH_TOLERANCE / 2) & (depths <= (own_depths * side).max())


class CellGrouper:
    """Finds the objects in the cells of adjacent scans."""

    def __init__(
        self,
        cells: Cells,
        cell_size: float,
        stops: np.ndarray,
        plane_finders: Sequence[PlaneFinder],
    ) -> None:
        """For each scan, `stops` has the end of its rows and `plane_finders` has its walls."""
        self.cells, self.cell_size = cells, cell_size
        self._stops, self._plane_finders = stops, plane_finders
        self._tree = cKDTree(cells.positions, 32, balanced_tree=False, compact_nodes=False)

    def create_part(self, rows: np.ndarray) -> Part:
        """Return the part that consists of `rows`, in their most frequent class."""
        xyz, class_id = self.cells.positions[rows], np.bincount(self.cells.class_ids[rows]).argmax()
        plane = self._plane_finders[self.find_main_scan(rows)].find_plane(xyz)
        return Part(rows, int(class_id), plane, plane.project_points(xyz))

    def find_main_scan(self, rows: np.ndarray) -> int:
        """Return the index of the scan that has most of `rows`."""
        return int(np.bincount(self._stops.searchsorted(rows, side="right")).argmax())

    def find_clusters(self, rows: np.ndarray) -> list[np.ndarray]:
        """Divide `rows` into clusters, omitting those with fewer than `MIN_PART_CELLS` rows."""
        if len(rows) < MIN_PART_CELLS:
            return []
        xyz = self.cells.positions[rows]
        bounds = np.array([xyz.min(axis=0), xyz.max(axis=0)])
        grid = CellGrid.from_bounds(bounds, max(LINK_DISTANCE, 1.5 * self.cell_size))
        keys, key_of_row = np.unique(
            grid.compute_keys(xyz, self.cells.class_ids[rows]), return_inverse=True
        )
        clusters = _split_by_label(
            rows, Components.from_keys(grid, keys).component_of_row[key_of_row]
        )
        return [cluster for cluster in clusters if len(cluster) >= MIN_PART_CELLS]

    def cut_clusters(self, clusters: list[np.ndarray]) -> Iterator[Part]:
        """Yield the parts that remain when all strips of wall are removed from `clusters`."""
        pending = list(clusters)
        while pending:
            part = self.create_part(pending.pop())
            if (strip := self._find_strip(part)) is None:
                yield part
                continue
            axis, start, stop = strip
            lines = self._get_raster_indices(part, part.coordinates)[:, axis]
            for is_on_side in lines < start, lines >= stop:
                pending += self.find_clusters(part.rows[is_on_side])

    def join_parts(self, parts: list[Part]) -> list[Part]:
        """Let each part, from the largest, absorb the smaller ones that continue it."""
        parts = sorted(parts, key=lambda part: -len(part.rows))
        owners = self.label_rows(parts)
        is_available = np.ones(len(parts) + 1, bool)
        is_available[-1] = False  # for the rows without an owner
        joined = []
        for index, part in enumerate(parts):
            if not is_available[index]:
                continue
            is_available[index] = False
            while True:
                rows, _ = self.find_rows_near(part, (MAX_GLASS_GAP, MAX_GLASS_GAP, MAX_RECESS))
                neighbours = np.unique(owners[rows][is_available[owners[rows]]])
                unions = ((other, self._try_join(part, parts[other])) for other in neighbours)
                other, union = next((pair for pair in unions if pair[1]), (0, None))
                if union is None:
                    break
                part, is_available[other] = union, False
            joined.append(part)
        return joined

    def label_rows(self, parts: list[Part]) -> np.ndarray:
        """Return the (R,) index in `parts` of the part that has each row, or -1."""
        owners = np.full(len(self.cells), -1, np.int32)
        for index, part in enumerate(parts):
            owners[part.rows] = index
        return owners

    def attach_fringes(self, parts: list[Part]) -> np.ndarray:
        """Return `label_rows(parts)`, with nearby unowned cells added to each part.

        A part gains the cells of its class in its rectangle, and certain ones just outside it, such
        as a sill's. It also gains uncertain cells of any class in its recess, such as mullions.
        """
        owners = self.label_rows(parts)
        for index, part in enumerate(parts):
            rows, coordinates = self.find_rows_near(part, (FRINGE_WIDTH, FRINGE_WIDTH, MAX_RECESS))
            is_certain = self.cells.confidence[rows] >= MIN_CERTAIN_CONFIDENCE
            is_other_class = self.cells.class_ids[rows] != part.class_id
            is_member = ~is_other_class & (is_certain | part.get_enclosed_mask(coordinates))
            if part.is_flat and is_other_class.any():
                wall_depth = np.median(coordinates[is_other_class, 2])
                is_member |= ~is_certain & part.get_recess_mask(coordinates, wall_depth)
            owners[rows[is_member & (owners[rows] < 0)]] = index
        return owners

    def find_rows_near(
        self, part: Part, margins: tuple[float, float, float]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows within `margins` of the part's box, and their (N, 3) coordinates."""
        low, high = part.box[0] - margins, part.box[1] + margins
        centre = part.plane.to_position((low + high) / 2)
        rows = np.array(self._tree.query_ball_point(centre, np.linalg.norm(high - low) / 2), int)
        coordinates = part.plane.project_points(self.cells.positions[rows])
        is_inside = ((low <= coordinates) & (coordinates <= high)).all(axis=1)
        return rows[is_inside], coordinates[is_inside]

    def _try_join(self, part: Part, other: Part) -> Part | None:
        """Return the union of `part` and the smaller `other`, or None if they are two objects."""
        union = self.create_part(np.concatenate([part.rows, other.rows]))
        coordinates = part.plane.project_points(self.cells.positions[other.rows])
        if part.get_enclosed_mask(coordinates).mean() >= MIN_ENCLOSED_FRACTION:
            return union
        return union if union.is_flat and not self._find_strip(union) else None

    def _find_strip(self, part: Part) -> tuple[int, int, int] | None:
        """Return the axis, start and stop line of the clearest strip of wall in `part`, or None."""
        shape = (part.size[:2] // self.cell_size).astype(int) + 1
        if not part.is_flat or shape.max() > MAX_RASTER_SIDE:
            return None
        rows, coordinates = self.find_rows_near(part, (MAX_RECESS,) * 3)
        surroundings = coordinates[self.cells.class_ids[rows] != part.class_id]

        def rasterise_points(coordinates: np.ndarray) -> np.ndarray:
            """Return which cells of the part's rectangle contain one of `coordinates`."""
            indices = self._get_raster_indices(part, coordinates)
            raster = np.zeros(shape, bool)
            raster[tuple(indices[((indices >= 0) & (indices < shape)).all(axis=1)].T)] = True
            return raster

        is_own = rasterise_points(part.coordinates)
        is_occupied = is_own | rasterise_points(surroundings)
        searches = [(is_own, True)]
        # A pier that is predicted as an opening is still flush with the wall.
        if len(surroundings):
            depths = part.coordinates[:, 2] - np.median(surroundings[:, 2])
            is_recessed = np.abs(depths) > FLUSH_TOLERANCE
            if is_recessed.mean() > 0.5:
                searches.append((rasterise_points(part.coordinates[is_recessed]), False))
        min_length = max(2, int(MAX_MULLION_WIDTH / self.cell_size + 0.5))
        for raster, allows_edges in searches:
            strips = []
            for axis in (0, 1):
                counts = raster.sum(axis=1 - axis), is_occupied.sum(axis=1 - axis)
                for score, start, stop in _list_strips(*counts, shape[1 - axis]):
                    is_interior = start > 0 and stop < shape[axis]
                    if stop - start >= min_length if is_interior else allows_edges:
                        strips.append((score, axis, start, stop))
            if strips:
                return max(strips)[1:]
        return None

    def _get_raster_indices(self, part: Part, coordinates: np.ndarray) -> np.ndarray:
        """Return the (N, 2) cells of the part's rectangle in which (N, 3) `coordinates` lie."""
        return ((coordinates[:, :2] - part.box[0, :2]) // self.cell_size).astype(int)


def _list_strips(
    own_counts: np.ndarray, occupied_counts: np.ndarray, line_length: int
) -> Iterator[tuple[int, int, int]]:
    """Yield the number of wall cells, start and stop of each run of raster lines that are wall.

    The counts are per line, of `line_length` cells. A nearly empty line is glass, not wall.
    """
    wall_counts = occupied_counts - own_counts
    coverage = own_counts / np.maximum(occupied_counts, 1)
    is_wall = coverage < MAX_STRIP_COVERAGE * coverage.max()
    is_wall &= wall_counts >= 0.25 * line_length
    for start, stop in np.flatnonzero(np.diff(is_wall, prepend=False, append=False)).reshape(-1, 2):
        yield int(wall_counts[start:stop].sum()), int(start), int(stop)


def _split_by_label(rows: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """Return the `rows` that have each label, from 0 to the highest of the (N,) `labels`."""
    return np.split(rows[np.argsort(labels, kind="stable")], np.bincount(labels).cumsum()[:-1])

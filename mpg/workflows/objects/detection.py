"""Finding the objects in one group of adjacent scans."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpg.progress import Listener
from mpg.project import ScanEntry, Snapshot
from mpg.workflows.objects.cells import CellIndex, Cells, iter_labelled_chunks, pool_cells
from mpg.workflows.objects.classes import get_class_choices, is_background, is_opening
from mpg.workflows.objects.edits import apply_edits, read_edits
from mpg.workflows.objects.grouping import MAX_RECESS, MIN_CERTAIN_CONFIDENCE, CellGrouper, Part
from mpg.workflows.objects.measuring import ExtentAccumulator, find_base_heights, trace_outline
from mpg.workflows.objects.planes import PlaneFinder
from mpg.workflows.objects.records import ScanObject
from mpg.workflows.walls import load_walls

# A class is not split automatically if its typical part is longer than either of these.
MAX_OBJECT_LENGTH = 15.0  # metres
MAX_OBJECT_LENGTH_FRACTION = 0.7  # of the scans' length
# A part is a stray prediction if it is small or thin, unless it is as good as certain.
MIN_AREA_FRACTION = 0.08  # of the typical area in its class
MAX_STRAY_AREA = 0.7  # square metres; long balconies must not make short ones count as small
MIN_SIDE = 0.3  # metres
MIN_AREA = 0.05  # square metres, at any confidence


@dataclass(frozen=True, eq=False)
class Membership:
    """Maps the points of one scan to objects."""

    index: CellIndex  # of only the rows that are in an object
    object_numbers: np.ndarray  # (R,) for each of those rows


class TileGroup:
    """Holds the cells of adjacent scans, in the local metres of the first."""

    def __init__(
        self, snapshot: Snapshot, entries: Sequence[ScanEntry], listener: Listener
    ) -> None:
        self._snapshot, self._entries = snapshot, entries
        self._indices, self._offsets, plane_finders, cells, origins = [], [], [], [], []
        for entry in entries:
            scan = snapshot.paths.open_scan(entry)
            origins.append(scan.frame.origin)
            self._offsets.append(offset := scan.frame.origin - origins[0])
            self._indices.append(index := CellIndex.from_scan(snapshot, entry, scan))
            plane_finders.append(PlaneFinder(load_walls(snapshot, entry.id, listener), offset))
            cells.append(pool_cells(snapshot, entry, scan, index))
            cells[-1].positions[:] += offset
        self._stops = np.cumsum([len(scan_cells) for scan_cells in cells])
        self._cells = Cells.concatenate(cells)
        del cells
        cell_size = max(index.grid.cell_size for index in self._indices)
        self._grouper = CellGrouper(self._cells, cell_size, self._stops, plane_finders)

    def find_objects(self) -> tuple[list[ScanObject], dict[int, Membership]]:
        """Return the objects without ids, and by scan id each point's index in that list."""
        offsets = {entry.id: offset for entry, offset in zip(self._entries, self._offsets)}
        edits = list(read_edits(self._snapshot.settings))
        parts = apply_edits(self._find_parts(), edits, self._grouper, offsets)
        parts.sort(key=self._get_sort_key)
        owners = self._grouper.attach_fringes(parts)
        memberships = {}
        for entry, index, numbers in zip(self._entries, self._indices, self._split_rows(owners)):
            member_index = CellIndex(index.grid, index.keys[numbers >= 0])
            memberships[entry.id] = Membership(member_index, numbers[numbers >= 0])
        return self._measure_parts(parts, owners) if parts else [], memberships

    def _split_rows(self, values: np.ndarray) -> list[np.ndarray]:
        """Divide the (R,) `values` of all cells by scan."""
        return np.split(values, self._stops[:-1])

    def _get_sort_key(self, part: Part) -> tuple[float, ...]:
        """Order by scan, class and wall, then from left to right, and from bottom to top."""
        scan_index, wall_index = self._grouper.find_main_scan(part.rows), part.plane.wall_index
        along, height, _ = part.box.mean(axis=0)
        wall_key = np.inf if wall_index is None else wall_index
        return scan_index, part.class_id, wall_key, along // 1, height

    def _find_parts(self) -> list[Part]:
        """Return the objects of the chosen classes, before the user's edits."""
        grouper, class_ids = self._grouper, self._cells.class_ids
        choices, cell_counts = get_class_choices(self._snapshot), np.bincount(class_ids)
        scan_length = _measure_length(self._cells.positions[class_ids != 0])
        max_length = min(MAX_OBJECT_LENGTH, MAX_OBJECT_LENGTH_FRACTION * scan_length)

        def are_long(row_sets: list[np.ndarray]) -> bool:
            """Return whether most cells of `row_sets` are in sets too long for an object."""
            lengths = [_measure_length(self._cells.positions[rows]) for rows in row_sets]
            return _compute_weighted_median(lengths, list(map(len, row_sets))) > max_length

        parts = []
        for label_class in self._snapshot.scheme:
            is_undecided = label_class.id not in choices and not is_opening(label_class.name)
            if not choices.get(label_class.id, not is_background(label_class.name)):
                continue
            clusters = grouper.find_clusters(np.flatnonzero(class_ids == label_class.id))
            is_largest = label_class.id == 1 + cell_counts[1:].argmax() if clusters else False
            if not clusters or (is_undecided and is_largest and are_long(clusters)):
                continue
            class_parts = grouper.join_parts(list(grouper.cut_clusters(clusters)))
            if class_parts and not (is_undecided and are_long([part.rows for part in class_parts])):
                parts += self._remove_strays(class_parts)
        return parts

    def _remove_strays(self, parts: list[Part]) -> list[Part]:
        """Return the `parts` of one class that are large enough to be objects."""
        sides = np.sort([part.size for part in parts], axis=1)[:, 1:] + self._grouper.cell_size / 2
        areas = sides.prod(axis=1)
        typical_area = _compute_weighted_median(areas, [len(part.rows) for part in parts])
        confidence = np.array([self._cells.confidence[part.rows].mean() for part in parts])
        min_area = min(MIN_AREA_FRACTION * typical_area, MAX_STRAY_AREA)
        is_kept = (areas >= min_area) & (sides[:, 0] >= MIN_SIDE)
        is_kept |= (areas >= MIN_AREA) & (confidence >= MIN_CERTAIN_CONFIDENCE)
        return [part for part, keep in zip(parts, is_kept) if keep]

    def _measure_parts(self, parts: list[Part], owners: np.ndarray) -> list[ScanObject]:
        """Measure `parts` on their points. Fringes, which `owners` includes, are only counted."""
        extents, point_counts = ExtentAccumulator(parts), np.zeros(len(parts) + 1, int)
        for entry, index, offset, scan_owners, scan_cores in zip(
            self._entries,
            self._indices,
            self._offsets,
            self._split_rows(owners),
            self._split_rows(self._grouper.label_rows(parts)),
        ):
            scan = self._snapshot.paths.open_scan(entry)
            for xyz, class_ids, _ in iter_labelled_chunks(self._snapshot, entry, scan):
                rows = index.find_rows(xyz, class_ids)
                np.add.at(point_counts, scan_owners[rows], 1)
                cores = scan_cores[rows]
                extents.add_points(xyz[cores >= 0] + offset, cores[cores >= 0])
        centres = np.array([part.plane.to_position(part.box.mean(axis=0))[:2] for part in parts])
        bases = find_base_heights(self._cells.positions, centres)
        return list(
            map(self._create_object, parts, extents.lows.T, extents.highs.T, bases, point_counts)
        )

    def _create_object(
        self, part: Part, low: np.ndarray, high: np.ndarray, base_height: float, point_count: int
    ) -> ScanObject:
        """Return the record of `part`, in the local metres of the scan that has most of it."""
        scan_index = self._grouper.find_main_scan(part.rows)
        offset = self._offsets[scan_index]
        rows, coordinates = self._grouper.find_rows_near(part, (0, 0, MAX_RECESS))
        surroundings = coordinates[self._cells.class_ids[rows] != part.class_id]
        outline = trace_outline(part, low, high, surroundings, self._grouper.cell_size)
        median = np.median(part.coordinates, axis=0)
        anchor_row = part.rows[np.square(part.coordinates - median).sum(axis=1).argmin()]
        return ScanObject(
            id=0,
            class_id=part.class_id,
            scan_id=self._entries[scan_index].id,
            wall_index=part.plane.wall_index,
            plane_origin=part.plane.origin - offset[:2],
            direction=part.plane.direction,
            offset=float(median[2]),
            outline=outline - (0, offset[2]),
            sill_height=max(float(low[1] - base_height), 0.0),
            point_count=int(point_count),
            anchor=self._cells.positions[anchor_row] - offset,
        )


def _measure_length(xyz: np.ndarray) -> float:
    """Return the horizontal diagonal of the bounding box of (N, 3) points, or 0 for none."""
    return float(np.hypot(np.ptp(xyz[:, 0]), np.ptp(xyz[:, 1]))) if len(xyz) else 0.0


def _compute_weighted_median(values: Sequence[float] | np.ndarray, weights: Sequence[int]) -> float:
    """Return the value below which half of the total of `weights` lies."""
    order = np.argsort(values)
    totals = np.cumsum(np.take(weights, order))
    return float(values[order[totals.searchsorted(totals[-1] / 2)]])

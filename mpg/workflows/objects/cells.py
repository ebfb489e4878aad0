"""A scan's final labelling pooled into grid cells, so that point density no longer matters."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from mpg.arrays import Columns
from mpg.geometry.components import CellGrid
from mpg.geometry.voxels import estimate_point_spacing, iter_usable_points, sort_unique
from mpg.project import NO_CLASS, ScanEntry, Snapshot
from mpg.scans import Scan

MIN_CELL_SIZE = 0.1  # metres
CELL_SIZE_PER_SPACING = 1.3  # so that few cells of a scanned surface are empty


@dataclass(frozen=True, eq=False)
class Cells(Columns):
    """Holds a row for each class in each occupied cell. `NO_CLASS` counts as a class."""

    positions: np.ndarray  # (R, 3) float32: the mean of the row's points, in metres
    class_ids: np.ndarray  # (R,) uint16
    confidence: np.ndarray  # (R,) float32: the mean of the row's points


@dataclass(frozen=True, eq=False)
class CellIndex:
    """Maps the points of a scan to rows."""

    grid: CellGrid
    keys: np.ndarray  # (R,) int64, ascending

    @classmethod
    def from_scan(cls, snapshot: Snapshot, entry: ScanEntry, scan: Scan) -> Self:
        """Index every class in every occupied cell of `scan`."""
        spacing = estimate_point_spacing(scan) or 0
        grid = CellGrid.from_scan(scan, max(MIN_CELL_SIZE, CELL_SIZE_PER_SPACING * spacing))
        chunk_keys = [
            sort_unique(grid.compute_keys(xyz, class_ids))
            for xyz, class_ids, _ in iter_labelled_chunks(snapshot, entry, scan)
        ]
        return cls(grid, sort_unique(np.concatenate(chunk_keys)))

    def find_rows(self, xyz: np.ndarray, class_ids: np.ndarray) -> np.ndarray:
        """Return the (N,) row of each point, or -1 if the index has none for it."""
        keys = self.grid.compute_keys(xyz, class_ids)
        if not len(self.keys):
            return np.full(len(keys), -1)
        rows = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
        return np.where(self.keys[rows] == keys, rows, -1)


def pool_cells(snapshot: Snapshot, entry: ScanEntry, scan: Scan, index: CellIndex) -> Cells:
    """Average the points of `scan` for each row of `index`, in the scan's local metres."""
    sums = np.zeros((5, len(index.keys)))
    for xyz, class_ids, confidence in iter_labelled_chunks(snapshot, entry, scan):
        rows = index.find_rows(xyz, class_ids)
        for totals, values in zip(sums, (np.ones(len(rows)), confidence, *xyz.T)):
            np.add.at(totals, rows, values.astype(float))
    means = (sums[1:] / sums[0]).astype(np.float32)
    return Cells(means[1:].T.copy(), index.keys.astype(np.uint16), means[0].copy())


def iter_labelled_chunks(
    snapshot: Snapshot, entry: ScanEntry, scan: Scan
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield chunks of the coordinates, class ids and confidence of the points in a scan's core."""
    labeller = snapshot.create_labeller(entry)
    for points in iter_usable_points(scan):
        labelling, xyz = labeller(points), scan.xyz.take(points, axis=0)
        class_ids = np.where(get_core_mask(scan, xyz), labelling.class_id, np.uint16(NO_CLASS))
        yield xyz, class_ids, labelling.confidence


def get_core_mask(scan: Scan, xyz: np.ndarray) -> np.ndarray:
    """Return which of the scan's points `xyz` are not remote outliers, which no object includes."""
    if np.array_equal(scan.bounds, scan.core_bounds):
        return np.ones(len(xyz), bool)
    return (xyz == xyz.clip(*scan.core_bounds.astype(np.float32))).all(axis=1)

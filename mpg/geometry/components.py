"""Connected components of a labelled scan: sets of touching grid cells that share a class.

Points are read in chunks, so memory follows the number of occupied cells.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from mpg.compiled import compiled
from mpg.geometry.voxels import iter_usable_points, sort_unique
from mpg.scans import Scan

CLASS_BITS = 16
MAX_CELL_COUNT = 2 ** (62 - CLASS_BITS)
PADDING_CELLS = 2  # one for the points outside the scan's core, and one that stays empty

GetClassIds = Callable[[np.ndarray], np.ndarray]  # from point indices to class ids; 0 is none
Chunks = Iterable[np.ndarray] | None  # of the point indices to read; None for the whole scan


@dataclass(frozen=True, eq=False)
class CellGrid:
    """A grid over a scan's core, in which a key combines a cell's x, y and z with a class id."""

    corner: np.ndarray  # (3,) local metres
    shape: tuple[int, ...]
    cell_size: float  # metres

    @classmethod
    def from_scan(cls, scan: Scan, cell_size: float) -> Self:
        """Return a grid of `cell_size` metres, or a coarser one if its keys would overflow."""
        return cls.from_bounds(scan.core_bounds, cell_size)

    @classmethod
    def from_bounds(cls, bounds: np.ndarray, cell_size: float) -> Self:
        """Return the grid that `from_scan` gives a scan with these (2, 3) `bounds`."""
        low, high = np.asarray(bounds, np.float64)
        shape = (high - low) // cell_size + 1 + 2 * PADDING_CELLS
        if shape.prod() > MAX_CELL_COUNT:
            return cls.from_bounds(bounds, 2 * cell_size)
        return cls(low - PADDING_CELLS * cell_size, tuple(map(int, shape)), cell_size)

    def compute_keys(self, xyz: np.ndarray, class_ids: np.ndarray) -> np.ndarray:
        """Return the (N,) int64 keys of points. Distant points count as lying at the border."""
        cells = ((xyz - self.corner) / self.cell_size).clip(1, np.subtract(self.shape, 2))
        return (
            np.ravel_multi_index(tuple(cells.astype(np.int64).T), self.shape) << CLASS_BITS
            | class_ids
        )

    def compute_centres(self, keys: np.ndarray) -> np.ndarray:
        """Return the (N, 3) centres of the cells `keys`, in local metres."""
        cells = np.column_stack(np.unravel_index(keys >> CLASS_BITS, self.shape))
        return self.corner + (cells + 0.5) * self.cell_size

    @property
    def column_offsets(self) -> np.ndarray:
        """The differences in cell index from a cell to the 3 x 3 columns around it, ascending."""
        steps = np.arange(-1, 2)
        return ((steps[:, None] * self.shape[1] + steps) * self.shape[2]).ravel()


@dataclass(frozen=True, eq=False)
class Components:
    """Holds a row for each class in each occupied cell, and the component of each row."""

    grid: CellGrid
    keys: np.ndarray  # (R,) int64, ascending
    component_of_row: np.ndarray  # (R,) int32

    @classmethod
    def from_keys(cls, grid: CellGrid, keys: np.ndarray) -> Self:
        """Connect the rows with the ascending `keys` that touch and share a class."""
        return cls(grid, keys, _label_components(keys, grid.column_offsets))

    @cached_property
    def class_ids(self) -> np.ndarray:
        """The (C,) class id of each component."""
        class_ids = np.zeros(len(self.areas), np.uint16)
        class_ids[self.component_of_row] = self.keys.astype(np.uint16)  # the low bits
        return class_ids

    @cached_property
    def areas(self) -> np.ndarray:
        """The (C,) approximate surface of each component in square metres, at any density."""
        return np.bincount(self.component_of_row) * self.grid.cell_size**2

    def look_up(self, xyz: np.ndarray, class_ids: np.ndarray) -> np.ndarray:
        """Return the (N,) component of each of the points, or -1 if it belongs to none."""
        if not len(self.keys):
            return np.full(len(xyz), -1, np.int32)
        keys = self.grid.compute_keys(xyz, class_ids)
        rows = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
        return np.where(self.keys[rows] == keys, self.component_of_row[rows], np.int32(-1))

    def iter_points(
        self, scan: Scan, get_class_ids: GetClassIds, is_selected: np.ndarray, chunks: Chunks = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield chunks of the points in the (C,) selected components, with their components."""
        selected_class_ids = np.unique(self.class_ids[is_selected])
        for points, class_ids in _iter_labelled_points(scan, get_class_ids, chunks):
            is_candidate = np.isin(class_ids, selected_class_ids)
            points, class_ids = points[is_candidate], class_ids[is_candidate]
            components = self.look_up(scan.xyz.take(points, axis=0), class_ids)
            is_member = (components >= 0) & is_selected[components]
            yield points[is_member], components[is_member]

    def list_contacts(self, is_selected: np.ndarray) -> np.ndarray:
        """Return (K, 2) pairs of a selected component and another, one for each touching cell."""
        rows = np.flatnonzero(is_selected[self.component_of_row])
        cells, pairs = self.keys[rows] >> CLASS_BITS, []
        for offset in self.grid.column_offsets:
            starts = self.keys.searchsorted((cells + offset - 1) << CLASS_BITS)
            counts = self.keys.searchsorted((cells + offset + 2) << CLASS_BITS) - starts
            neighbours = np.arange(counts.sum()) + (starts + counts - counts.cumsum()).repeat(
                counts
            )
            pair = self.component_of_row[np.column_stack([rows.repeat(counts), neighbours])]
            pairs.append(pair[pair[:, 0] != pair[:, 1]])
        return np.concatenate(pairs)


def find_components(
    scan: Scan, get_class_ids: GetClassIds, cell_size: float, chunks: Chunks = None
) -> Components:
    """Return the components of `scan`, in cells of `cell_size` metres that may touch at a corner.

    Points of class 0 belong to no component.
    """
    grid = CellGrid.from_scan(scan, cell_size)
    chunk_keys = [
        sort_unique(grid.compute_keys(scan.xyz.take(points, axis=0), class_ids))
        for points, class_ids in _iter_labelled_points(scan, get_class_ids, chunks)
    ]
    keys = sort_unique(np.concatenate([np.empty(0, np.int64), *chunk_keys]))
    return Components.from_keys(grid, keys)


def _iter_labelled_points(
    scan: Scan, get_class_ids: GetClassIds, chunks: Chunks
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield chunks of the indices and class ids of the usable points that have a class."""
    for points in iter_usable_points(scan) if chunks is None else chunks:
        class_ids = get_class_ids(points)
        yield points[class_ids != 0], class_ids[class_ids != 0]


@compiled
def _label_components(keys: np.ndarray, column_offsets: np.ndarray) -> np.ndarray:
    """Return the component of each of the ascending `keys`, by union-find in linear time."""
    parents = np.arange(len(keys), dtype=np.int32)
    class_mask = (1 << CLASS_BITS) - 1
    for offset in column_offsets[column_offsets <= 0]:  # adjacency is symmetric
        start = 0
        for row in range(len(keys)):
            cell = (keys[row] >> CLASS_BITS) + offset
            while keys[start] >> CLASS_BITS < cell - 1:
                start += 1
            other = start
            while other < row and keys[other] >> CLASS_BITS <= cell + 1:
                if keys[other] & class_mask == keys[row] & class_mask:
                    first, second = _find_root(parents, row), _find_root(parents, other)
                    parents[max(first, second)] = min(first, second)
                other += 1
    components, component_count = np.empty_like(parents), 0
    for row in range(len(keys)):
        if parents[row] == row:
            components[row] = component_count
            component_count += 1
        else:
            components[row] = components[parents[row]]  # a parent precedes its child
    return components


@compiled
def _find_root(parents: np.ndarray, row: int) -> int:
    """Return the root of `row` in the union-find forest `parents`, halving the path to it."""
    while parents[row] != row:
        parents[row] = parents[parents[row]]
        row = parents[row]
    return row

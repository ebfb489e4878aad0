"""A scan's points sorted into cubic cells, and within each cell into levels of detail.

Levels are random, and each holds as many points as makes the total grow by √2. So the first few
levels of a cell are a uniform sample of it, and all of them are the cell at full resolution.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from mpg.arrays import ArrayRecord
from mpg.atomic import replace_atomically
from mpg.compiled import compiled
from mpg.errors import MpgError
from mpg.progress import Listener, Progress, ignore_event
from mpg.scans import Scan, compute_fingerprint

LEVEL_COUNT = 28
MAX_GRID_CELLS = 30_000
CHUNK_POINTS = 2_000_000
PROBE_COUNT, PROBE_SAMPLE_SIZE, NEIGHBOUR_COUNT = 7, 600, 8  # per cell, to estimate its spacing
MAX_SPACING_RATIO = (
    2.5  # to the typical spacing, so that an outlier does not count as a sparse surface
)
MIN_SPACING = 0.001
UNUSABLE, OUTSIDE_CORE = -1, -2  # sentinel cell indices
# Odd multipliers that hash a cell's three indices, which are too large to pack into 64 bits.
CELL_HASH_FACTORS = np.array([0x1E3779B97F4A7C15, 0x42B2AE3D27D4EB4F, 0x165667B19E3779F9])


@dataclass(frozen=True, eq=False)
class LodGrid(ArrayRecord):
    """A level-of-detail index of a scan's N points, over the C cells that hold usable points."""

    order: np.ndarray  # (N,) uint32 source indices: by cell, then level, then as in the file
    starts: np.ndarray  # (C, LEVEL_COUNT + 1): where each level begins in `order`
    centres: np.ndarray  # (C, 3) local metres
    spacings: np.ndarray  # (C,) metres between neighbouring points
    size: np.ndarray  # (1,) metres

    def __len__(self) -> int:
        return len(self.centres)

    @property
    def radius(self) -> float:
        """The radius of a cell's bounding sphere, in metres."""
        return float(self.size[0]) * 3**0.5 / 2

    @property
    def point_counts(self) -> np.ndarray:
        return self.starts[:, -1] - self.starts[:, 0]

    @cached_property
    def typical_spacing(self) -> float:
        """The distance between neighbouring points in most of the scan, in metres."""
        return _compute_typical_spacing(self.spacings, self.point_counts)

    def get_point_indices(
        self, start_level: np.ndarray | int, stop_level: np.ndarray | int
    ) -> np.ndarray:
        """Return the source indices in levels [`start_level`, `stop_level`) of every cell.

        Each bound is one level for all cells, or a (C,) array.
        """
        cells = np.arange(len(self))
        begins, ends = self.starts[cells, start_level], self.starts[cells, stop_level]
        # Summed here, since numba's `sum` would import SciPy before the window's first frame.
        point_indices = np.empty((ends - begins).sum(), np.uint32)
        _concatenate_ranges(self.order, begins, ends, point_indices)
        return point_indices

    def compute_level_count(self, fraction: np.ndarray | float) -> np.ndarray:
        """Return the number of levels that hold about `fraction` of a cell's points."""
        with np.errstate(divide="ignore"):
            level_count = np.round(LEVEL_COUNT + 2 * np.log2(fraction))
        return np.clip(level_count, 0, LEVEL_COUNT).astype(np.intp)


def load_lod_grid(scan: Scan, directory: Path, task_title: str, listener: Listener) -> LodGrid:
    """Load the grid cached in `directory`, building it first if it is absent or corrupt."""
    with suppress(OSError, ValueError, MpgError):
        if json.loads((directory / "fingerprints.json").read_bytes()) == _compute_fingerprints(
            directory
        ):
            return _read_lod_grid(directory)
    with replace_atomically(directory, durable=False) as temporary_directory:
        build_lod_grid(scan, task_title, listener).save(temporary_directory)
        (temporary_directory / "fingerprints.json").write_text(
            json.dumps(_compute_fingerprints(temporary_directory))
        )
    return _read_lod_grid(directory)


def _read_lod_grid(directory: Path) -> LodGrid:
    """Map `order` alone and copy the small arrays, since each map holds a file descriptor."""
    grid = LodGrid.load(directory)
    return LodGrid(
        grid.order,
        grid.starts.copy(),
        grid.centres.copy(),
        grid.spacings.copy(),
        grid.size.copy(),
    )


def _compute_fingerprints(directory: Path) -> dict[str, str]:
    """Return the fingerprint of each array file in `directory`, by file name."""
    return {path.name: compute_fingerprint(path) for path in directory.glob("[!.]*.npy")}


def build_lod_grid(scan: Scan, task_title: str = "", listener: Listener = ignore_event) -> LodGrid:
    """Build the grid of `scan` by a counting sort on cell and level, in two chunked passes."""
    grid = _fit_grid(scan)

    def compute_keys(start: int, progress_offset: int) -> np.ndarray:
        """Report progress, and return the sort keys of the chunk that begins at `start`."""
        listener(Progress(task_title, progress_offset + start, 2 * len(scan)))
        chunk = slice(start, start + CHUNK_POINTS)
        cells = grid.find_cells(scan.xyz[chunk], scan.usable[chunk])
        return _compute_sort_keys(cells, start, len(grid.indices))

    chunk_starts, unusable_key = range(0, len(scan), CHUNK_POINTS), len(grid.indices) * LEVEL_COUNT
    counts = np.zeros(unusable_key + 1, np.int64)
    for start in chunk_starts:
        counts += np.bincount(compute_keys(start, 0), minlength=unusable_key + 1)
    starts = counts.cumsum() - counts
    order, next_offsets = np.empty(len(scan), np.uint32), starts.copy()
    for start in chunk_starts:
        _scatter_indices(compute_keys(start, len(scan)), start, next_offsets, order)
    occupied = np.flatnonzero(np.diff(starts[::LEVEL_COUNT]))
    centres = grid.low + (grid.indices[occupied] + 0.5) * grid.size
    starts = starts[occupied[:, None] * LEVEL_COUNT + np.arange(LEVEL_COUNT + 1)]
    spacings = np.maximum(estimate_spacings(scan.xyz, order, starts), MIN_SPACING)
    max_spacing = MAX_SPACING_RATIO * _compute_typical_spacing(
        spacings, starts[:, -1] - starts[:, 0]
    )
    return LodGrid(order, starts, centres, spacings.clip(max=max_spacing), np.array([grid.size]))


@dataclass(frozen=True, eq=False)
class _Grid:
    """Every cell in a scan's core, followed by the occupied cells outside it."""

    low: np.ndarray
    size: float
    shape: np.ndarray  # of the core
    outer_indices: np.ndarray  # (C, 3), sorted by hash

    @cached_property
    def indices(self) -> np.ndarray:
        return np.vstack([np.indices(tuple(self.shape)).reshape(3, -1).T, self.outer_indices])

    def find_cells(self, xyz: np.ndarray, usable: np.ndarray) -> np.ndarray:
        """Return each point's row in `indices`, or `UNUSABLE`."""
        cells = _find_core_cells(xyz, usable, self.low, self.size, self.shape)
        outer = np.flatnonzero(cells == OUTSIDE_CORE)
        hashes = self.compute_indices(xyz[outer]) @ CELL_HASH_FACTORS
        rows = (self.outer_indices @ CELL_HASH_FACTORS).searchsorted(hashes)
        cells[outer] = self.shape.prod() + rows
        return cells

    def compute_indices(self, xyz: np.ndarray) -> np.ndarray:
        """Return the (N, 3) integer cell coordinates of (N, 3) `xyz`."""
        return np.floor((xyz - self.low) / self.size).astype(np.int64)


def _fit_grid(scan: Scan) -> _Grid:
    """Fit a grid to the scan's core. Cells grow until at most `MAX_GRID_CELLS` lie outside it."""
    low, high = scan.core_bounds.astype(np.float64)
    extent = np.maximum(high - low, 0.01)
    size = float(extent.max())
    while np.prod(extent // (size / 1.2) + 1) <= min(MAX_GRID_CELLS, len(scan) / 30):
        size /= 1.2
    while True:
        shape = (np.floor(extent / size) + 1).astype(np.int64)
        grid = _Grid(low, size, shape, np.empty((0, 3), np.int64))
        if len(outer_indices := _find_outer_cells(scan, grid)) <= MAX_GRID_CELLS:
            return _Grid(low, size, shape, outer_indices)
        size *= 2


def _find_outer_cells(scan: Scan, grid: _Grid) -> np.ndarray:
    """Return the (C, 3) occupied cells outside the core, stopping above `MAX_GRID_CELLS`."""
    indices = grid.outer_indices
    for start in range(0, len(scan), CHUNK_POINTS):
        chunk = slice(start, start + CHUNK_POINTS)
        xyz = scan.xyz[chunk]
        cells = _find_core_cells(xyz, scan.usable[chunk], grid.low, grid.size, grid.shape)
        indices = np.vstack([indices, grid.compute_indices(xyz[cells == OUTSIDE_CORE])])
        indices = indices[np.unique(indices @ CELL_HASH_FACTORS, return_index=True)[1]]
        if len(indices) > MAX_GRID_CELLS:
            break
    return indices


def _compute_typical_spacing(spacings: np.ndarray, counts: np.ndarray) -> float:
    """Return the 70th percentile of the cells' `spacings`, weighted by their point `counts`."""
    return float(np.percentile(spacings, 70, weights=counts, method="inverted_cdf"))


@compiled
def estimate_spacings(xyz: np.ndarray, order: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Estimate each cell's point spacing in metres, from nearest neighbours in a sample of it."""
    spacings = np.zeros(len(starts))
    for cell in range(len(starts)):
        first, level = starts[cell, 0], 1
        while level < LEVEL_COUNT and starts[cell, level] < first + PROBE_SAMPLE_SIZE:
            level += 1
        count = starts[cell, level] - first
        inverse_total = 1 / (starts[cell, LEVEL_COUNT] - first)
        rank, log_area = min(NEIGHBOUR_COUNT, count - 1), 0.0
        for probe in range(PROBE_COUNT if rank else 0):
            centre, nearest = order[first + probe * count // PROBE_COUNT], np.full(rank + 1, np.inf)
            for i in range(first, first + count):
                squared_distance = 0.0
                for axis in range(3):
                    squared_distance += (xyz[order[i], axis] - xyz[centre, axis]) ** 2
                for slot in range(rank + 1 if squared_distance < nearest[rank] else 0):
                    previous = nearest[slot]  # One step of an insertion sort.
                    nearest[slot], squared_distance = (
                        min(previous, squared_distance),
                        max(previous, squared_distance),
                    )
            log_area += np.log(np.pi * nearest[rank] / rank) / PROBE_COUNT
        spacings[cell] = np.sqrt(np.exp(log_area) * count * inverse_total) if rank else 0
    return spacings


@compiled
def _find_core_cells(
    xyz: np.ndarray, usable: np.ndarray, low: np.ndarray, size: float, shape: np.ndarray
) -> np.ndarray:
    """Return each point's flat cell index in the core grid, or `UNUSABLE` or `OUTSIDE_CORE`."""
    cells = np.full(len(xyz), UNUSABLE)
    for i in range(len(xyz)):
        if usable[i]:
            cell = 0
            for axis in range(3):
                axis_index = int(np.floor((xyz[i, axis] - low[axis]) / size))
                if not 0 <= axis_index < shape[axis]:
                    cell = OUTSIDE_CORE
                    break
                cell = cell * shape[axis] + axis_index
            cells[i] = cell
    return cells


@compiled
def _compute_sort_keys(cells: np.ndarray, first_index: int, cell_count: int) -> np.ndarray:
    """Return each point's key, from its cell and a random level seeded by `first_index`.

    Unusable points get the largest key.
    """
    keys = np.full(len(cells), cell_count * LEVEL_COUNT)
    np.random.seed(first_index)  # numba's own generator, which is per thread
    for i in range(len(cells)):
        if cells[i] != UNUSABLE:
            level = LEVEL_COUNT - 1 - int(-2 * np.log2(1 - np.random.random()))
            keys[i] = cells[i] * LEVEL_COUNT + max(level, 0)
    return keys


@compiled
def _scatter_indices(
    keys: np.ndarray, first_index: int, next_offsets: np.ndarray, order: np.ndarray
) -> None:
    """Write a chunk's point indices into `order` by key, advancing `next_offsets` in place."""
    for i, key in enumerate(keys):
        order[next_offsets[key]] = first_index + i
        next_offsets[key] += 1


@compiled
def _concatenate_ranges(
    order: np.ndarray, begins: np.ndarray, ends: np.ndarray, result: np.ndarray
) -> None:
    """Fill `result` with the slices `order[begin:end]` for all pairs of `begins` and `ends`."""
    offset = 0
    for begin, end in zip(begins, ends):
        for i in range(begin, end):
            result[offset] = order[i]
            offset += 1

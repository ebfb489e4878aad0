"""Points pooled into voxels, in Morton order so that neighbours in space are close in memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from scipy.spatial import cKDTree

from mpg.arrays import Columns, find_first_indices
from mpg.compiled import compiled
from mpg.errors import ScanError
from mpg.scans import Scan

CHUNK_POINTS = 1_000_000
MAX_CELLS_PER_AXIS = 2**21  # three axes share a 63-bit key
LATTICE_PADDING = 1024  # voxels
MIN_AUTO_VOXEL_SIZE = 0.04  # metres; finer voxels are slow, and are used only for thin classes
SPACING_SAMPLE = 300_000
SPACING_NEIGHBOUR = 5
HASH_MULTIPLIER = 0x61C8864680B583EB  # for Fibonacci hashing of keys

# The scanner's measurements, each scaled to about 0..1. A channel that a scan lacks is zero.
CHANNELS = (
    *("colour_lightness", "colour_red_green", "colour_yellow_blue", "intensity"),
    *("returns_not_last", "returns_several"),
)
ATTRIBUTES = ("colour", "intensity", "returns")
COLOUR_CHANNELS, INTENSITY_CHANNEL, APPEARANCE_CHANNELS = slice(0, 3), 3, slice(0, 4)
OPPONENT_FROM_RGB = np.array([[1 / 3, 1, 0.5], [1 / 3, -1, 0.5], [1 / 3, 0, -1]], np.float32)


@dataclass(frozen=True, eq=False)
class Voxels(Columns):
    """Holds V voxels in ascending order of their Morton keys."""

    keys: np.ndarray  # (V,) int64 Morton codes, ascending
    centres: np.ndarray  # (V, 3) float32: the mean of the voxel's points
    channels: np.ndarray  # (V, len(CHANNELS)) float32
    point_counts: np.ndarray  # (V,) float32 points
    point_indices: np.ndarray  # (V,) uint32: the index of one of the voxel's points

    def downsample(self) -> tuple[Self, np.ndarray]:
        """Return voxels of twice the size, and the (V,) index of each voxel's parent among them."""
        keys = self.keys >> 3
        is_first = np.diff(keys, prepend=-1) != 0
        starts, parent = np.flatnonzero(is_first), np.cumsum(is_first, dtype=np.int32) - 1
        centres, channels = (
            _average_runs(values, starts) for values in (self.centres, self.channels)
        )
        counts = np.add.reduceat(self.point_counts, starts)
        coarse = type(self)(keys[starts], centres, channels, counts, self.point_indices[starts])
        return coarse, parent


@dataclass(frozen=True)
class Lattice:
    """Defines one scan's voxel grid, which is padded and aligned with other scans' grids.

    Keys are unique over the scan's core. Those of distant points wrap around, which is harmless
    because a key only has to be unique within one block.
    """

    corner: tuple[float, ...]
    voxel_size: float

    @classmethod
    def from_scan(cls, scan: Scan, size: float) -> Self:
        """Return the scan's grid of `size` metres. Raises `ScanError` if `size` is too small."""
        low, high = np.asarray(scan.core_bounds, np.float64)
        if not size > 0 or (high - low).max() / size >= MAX_CELLS_PER_AXIS - 4 * LATTICE_PADDING:
            raise ScanError(
                f"Voxels of {size:g} m are too small for a scan {(high - low).max():,.0f} m "
                "across. Choose larger ones."
            )
        cells = (np.floor((low + scan.frame.origin) / size / LATTICE_PADDING) - 1) * LATTICE_PADDING
        # Offset by half a cell, since floors and walls often lie at round coordinates.
        return cls(tuple(((cells - 0.5) * size - scan.frame.origin).tolist()), size)

    def compute_columns(self, xyz: np.ndarray) -> np.ndarray:
        """Return the (N, 2) cell indices along x and y of the points `xyz`."""
        cells = [
            (xyz[:, axis] - np.float64(self.corner[axis])) / self.voxel_size for axis in (0, 1)
        ]
        return np.stack([np.floor(values).astype(np.int64) for values in cells], axis=1)

    def compute_keys(self, xyz: np.ndarray) -> np.ndarray:
        """Return the (N,) int64 Morton key of the voxel that contains each point."""
        return _compute_morton_keys(xyz, np.array(self.corner), self.voxel_size)


def estimate_voxel_size(scan: Scan) -> float:
    """Return a size in metres at which a typical voxel has a few points and adjacent voxels."""
    return limit_voxel_size(scan, estimate_point_spacing(scan))


def estimate_point_spacing(scan: Scan) -> float | None:
    """Return the median distance to a point's fifth neighbour, or None for too few points."""
    rng = np.random.default_rng(0)
    sample = np.sort(rng.choice(len(scan), min(len(scan), SPACING_SAMPLE), replace=False))
    xyz = scan.xyz.take(sample[scan.usable[sample]], axis=0)
    xyz = xyz.take(find_first_indices(xyz @ rng.random(3)), axis=0)  # duplicates have no spacing
    if len(xyz) <= SPACING_NEIGHBOUR:
        return None
    tree = cKDTree(xyz, leafsize=64, balanced_tree=False, compact_nodes=False)
    queries, query_of_draw = np.unique(rng.choice(len(xyz), 2000), return_inverse=True)
    distances = tree.query(xyz[queries], [SPACING_NEIGHBOUR + 1])[0][query_of_draw]
    # Points lie on surfaces, so spacing grows with the square root of the subsampling ratio.
    spacing = np.median(distances) * np.sqrt(len(sample) / len(scan))
    extent = np.ptp(scan.core_bounds, axis=0).max()
    return float(max(spacing, 2 * extent / MAX_CELLS_PER_AXIS))  # the limit of a `Lattice`


def limit_voxel_size(scan: Scan, spacing: float | None) -> float:
    """Return `spacing` to two digits, raised to the size below which finer voxels rarely help."""
    if spacing is None:
        return MIN_AUTO_VOXEL_SIZE
    extent = np.ptp(scan.core_bounds, axis=0).max()
    return float(f"{max(spacing, min(MIN_AUTO_VOXEL_SIZE, extent / 100)):.2g}")


def iter_usable_points(scan: Scan) -> Iterator[np.ndarray]:
    """Yield the uint32 indices of the scan's usable points, in chunks."""
    for start in range(0, len(scan), CHUNK_POINTS):
        yield (start + np.flatnonzero(scan.usable[start : start + CHUNK_POINTS])).astype(np.uint32)


def voxelise(
    scan: Scan, points: np.ndarray, lattice: Lattice, voxel_of_point: np.ndarray | None = None
) -> Voxels:
    """Average the scan's `points` by voxel, writing each one's voxel index to `voxel_of_point`."""
    chunks = np.array_split(points, 1 + len(points) // CHUNK_POINTS)
    take_xyz = partial(scan.xyz.take, axis=0)  # several times faster than indexing
    chunk_keys = [sort_unique(lattice.compute_keys(take_xyz(chunk))) for chunk in chunks]
    keys = sort_unique(np.concatenate(chunk_keys))
    del chunk_keys
    sums = np.zeros((len(keys), 3 + len(CHANNELS) + 1))
    point_indices = np.empty(len(keys), np.uint32)
    for chunk in chunks:
        xyz = take_xyz(chunk)
        voxels = _accumulate_points(
            keys, lattice.compute_keys(xyz), xyz, compute_channels(scan, chunk), sums
        )
        point_indices[voxels] = chunk
        if voxel_of_point is not None:
            voxel_of_point[chunk] = voxels
    counts = sums[:, -1]
    means = sums[:, :-1] / counts[:, None]
    centres, channels = means[:, :3].astype(np.float32), means[:, 3:].astype(np.float32)
    return Voxels(keys, centres, channels, counts.astype(np.float32), point_indices)


def get_missing_attributes(scan: Scan) -> tuple[str, ...]:
    """Return the `ATTRIBUTES` that the scan lacks, which are prefixes of feature names."""
    attributes = (scan.rgb, scan.intensity, scan.returns)
    return tuple(name for name, values in zip(ATTRIBUTES, attributes) if values is None)


def sort_unique(keys: np.ndarray) -> np.ndarray:
    """Return the sorted distinct non-negative `keys`, several times faster than `np.unique`."""
    keys = np.sort(keys)
    return keys[np.diff(keys, prepend=-1) != 0]


def compute_channels(scan: Scan, points: np.ndarray) -> np.ndarray:
    """Return the (N, len(CHANNELS)) scaled measurements of `points`."""
    channels = np.zeros((len(points), len(CHANNELS)), np.float32)
    if scan.rgb is not None:
        channels[:, COLOUR_CHANNELS] = scan.rgb.take(points, axis=0) @ (OPPONENT_FROM_RGB / 255)
    if scan.intensity is not None:
        low, high = scan.intensity_range
        normalised = (scan.intensity[points] - low) / ((high - low) or 1)
        channels[:, INTENSITY_CHANNEL] = normalised.clip(-0.5, 1.5)
    if scan.returns is not None:
        return_number, return_count = scan.returns.take(points, axis=0).T
        channels[:, 4], channels[:, 5] = return_number < return_count, return_count > 1
    return channels


@compiled
def _spread_bits(value: int) -> int:
    """Return the 21-bit `value` with two zero bits inserted between adjacent bits."""
    value = (value | value << 32) & 0x001F00000000FFFF
    value = (value | value << 16) & 0x001F0000FF0000FF
    value = (value | value << 8) & 0x100F00F00F00F00F
    value = (value | value << 4) & 0x10C30C30C30C30C3
    return (value | value << 2) & 0x1249249249249249


@compiled
def _compute_morton_keys(xyz: np.ndarray, corner: np.ndarray, size: float) -> np.ndarray:
    """Return the Morton key of each point, in the grid with this `corner` and cell `size`."""
    keys = np.zeros(len(xyz), np.int64)
    for point in range(len(xyz)):
        for axis in range(3):
            cell = int(np.floor((xyz[point, axis] - corner[axis]) / size))
            keys[point] |= _spread_bits(cell & (MAX_CELLS_PER_AXIS - 1)) << axis
    return keys


@compiled
def _average_runs(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the float32 mean of each run of the rows of `values`, given each run's first row."""
    means = np.empty((len(starts), values.shape[1]), np.float32)
    for run in range(len(starts)):
        stop = starts[run + 1] if run + 1 < len(starts) else len(values)
        for column in range(values.shape[1]):
            total = 0.0
            for row in range(starts[run], stop):
                total += values[row, column]
            means[run, column] = total / (stop - starts[run])
    return means


@compiled(forceinline=True)
def _find_slot(table: np.ndarray, keys: np.ndarray, key: int) -> int:
    """Return the slot of the hash `table` for `key`. It holds an index in `keys`, or -1."""
    slot = ((key * HASH_MULTIPLIER >> 32) & 0x7FFFFFFF) * len(table) >> 31
    while table[slot] >= 0 and keys[table[slot]] != key:
        slot = slot + 1 if slot + 1 < len(table) else 0
    return slot


@compiled
def _accumulate_points(
    keys: np.ndarray, point_keys: np.ndarray, xyz: np.ndarray, values: np.ndarray, sums: np.ndarray
) -> np.ndarray:
    """Add each point to its voxel's row of `sums`, and return the rows."""
    table = np.full(3 * len(keys), -1, np.int32)  # several times faster than a binary search
    for voxel in range(len(keys)):
        table[_find_slot(table, keys, keys[voxel])] = voxel
    voxels = np.empty(len(xyz), np.int32)
    for point in range(len(xyz)):
        voxels[point] = table[_find_slot(table, keys, point_keys[point])]
    for point in range(len(xyz)):
        voxel = voxels[point]
        for axis in range(3):
            sums[voxel, axis] += xyz[point, axis]
        for channel in range(values.shape[1]):
            sums[voxel, 3 + channel] += values[point, channel]
        sums[voxel, -1] += 1
    return voxels

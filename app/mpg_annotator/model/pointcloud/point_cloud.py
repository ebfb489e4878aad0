"""A loaded scan with its level-of-detail index, ready for rendering and range queries."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import numpy as np

from mpg.atomic import replace_atomically
from mpg.progress import Event, Listener, Progress, ignore_event
from mpg.project import ProjectPaths, ScanEntry
from mpg.scans import Scan, ScanHeader
from mpg.scans.colours import estimate_gamma
from mpg.scans.formats import read_chunks
from mpg.scans.plane_detection import Wall, find_ceiling, find_main_wall
from mpg_annotator.model.pointcloud.cache_builder import SubsampleReady, build_view_cache
from mpg_annotator.model.pointcloud.lod_grid import (
    CHUNK_POINTS,
    LEVEL_COUNT,
    LodGrid,
    build_lod_grid,
    estimate_spacings,
    load_lod_grid,
)
from mpg_annotator.model.pointcloud.oriented_box import OrientedBox
from mpg_annotator.tasks.subprocess_call import run_in_subprocess

SUBSAMPLE_POINT_COUNT = 20_000
MIN_OUTLINE_CELL_POINTS = 6  # a cell with fewer does not count when framing
SMALL_SCAN_POINT_COUNT = 5000  # a scan with fewer has too few cells to frame it by


@dataclass(frozen=True, eq=False)
class PointCloud:
    """A scan and its LOD grid. It is immutable and memory-mapped, so threads can share it."""

    entry: ScanEntry  # as it was when the scan was opened
    header: ScanHeader
    scan: Scan
    lod_grid: LodGrid
    cache_directory: Path

    @property
    def id(self) -> int:
        return self.entry.id

    @property
    def origin(self) -> np.ndarray:
        return self.scan.frame.origin

    @property
    def spacing(self) -> float:
        """The typical distance between neighbouring points, in metres."""
        return self.lod_grid.typical_spacing

    def get_spacing_at(self, position: np.ndarray) -> float:
        """Return the point spacing, in metres, of the cell nearest to the world `position`."""
        nearest_cell = (
            np.square(self.lod_grid.centres - (position - self.origin)).sum(axis=1).argmin()
        )
        return float(self.lod_grid.spacings[nearest_cell])

    def get_local_xyz(self, point_indices: np.ndarray) -> np.ndarray:
        """Return the (N, 3) coordinates of points, in metres from `origin`."""
        return self.scan.xyz.take(point_indices, axis=0)

    def get_positions(self, point_indices: np.ndarray | int) -> np.ndarray:
        """Return the float64 world positions of points: (N, 3), or (3,) for a single index."""
        return self.scan.xyz[point_indices] + self.origin

    def find_cells_in(self, boxes: Sequence[OrientedBox]) -> np.ndarray:
        """Return the (C,) mask of the cells that may intersect every one of `boxes`."""
        cell_mask = np.ones(len(self.lod_grid), bool)
        for box in boxes:
            cell_mask &= box.contains_points(
                self.lod_grid.centres, self.origin, self.lod_grid.radius
            )
        return cell_mask

    def iter_point_chunks(self, cell_mask: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the indices of all points in the masked cells, about `CHUNK_POINTS` at a time."""
        for batch_mask in self._split_cells(cell_mask):
            yield self.lod_grid.get_point_indices(0, LEVEL_COUNT * batch_mask)

    def iter_points_with_spacings(
        self, cell_mask: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield `iter_point_chunks`, with the point spacing in each point's cell, however large."""
        grid = self.lod_grid
        for batch_mask in self._split_cells(cell_mask):
            spacings = estimate_spacings(self.scan.xyz, grid.order, grid.starts[batch_mask])
            points = grid.get_point_indices(0, LEVEL_COUNT * batch_mask)
            yield points, spacings.astype(np.float32).repeat(grid.point_counts[batch_mask])

    def _split_cells(self, cell_mask: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the masks of groups of the masked cells, with about `CHUNK_POINTS` points each."""
        batches = (self.lod_grid.point_counts * cell_mask).cumsum() // CHUNK_POINTS
        for batch in np.unique(batches[cell_mask]):
            yield cell_mask & (batches == batch)

    def sample_positions_in(self, box: OrientedBox, max_count: int) -> np.ndarray:
        """Return (N, 3) world positions: a uniform sample of up to about `max_count` in `box`."""
        cell_mask = self.find_cells_in([box])
        fraction = max_count / max(self.lod_grid.point_counts[cell_mask].sum(), 1)
        level_count = max(self.lod_grid.compute_level_count(fraction), 1)
        xyz = self.get_local_xyz(self.lod_grid.get_point_indices(0, cell_mask * level_count))
        return xyz[box.contains_points(xyz, self.origin)] + self.origin

    @cached_property
    def core_cell_mask(self) -> np.ndarray:
        """The (C,) mask of the cells that may intersect the scan's `core_bounds`."""
        centres = self.lod_grid.centres
        gaps = np.abs(centres - centres.clip(*self.scan.core_bounds)).max(axis=1)
        return gaps <= self.lod_grid.size[0]

    @cached_property
    def subsample_indices(self) -> np.ndarray:
        """The source indices of a small uniform sample of the scan's core."""
        fraction = SUBSAMPLE_POINT_COUNT / self.lod_grid.point_counts.sum()
        level_count = self.lod_grid.compute_level_count(fraction)
        return self.lod_grid.get_point_indices(0, self.core_cell_mask * max(int(level_count), 1))

    @cached_property
    def outline_positions(self) -> np.ndarray:
        """The (N, 3) world positions of one point per cell: the scan's extent at even density."""
        counts = self.lod_grid.point_counts
        if counts.sum() < SMALL_SCAN_POINT_COUNT:
            return self.get_positions(self.subsample_indices)
        first_offsets = self.lod_grid.starts[
            self.core_cell_mask & (counts >= MIN_OUTLINE_CELL_POINTS), 0
        ]
        return self.get_positions(self.lod_grid.order[first_offsets])

    @cached_property
    def gamma(self) -> float:
        """The exponent, between 0.6 and 1, that brightens the colours of an underexposed scan."""
        if self.scan.rgb is None:
            return 1.0
        return estimate_gamma(self.scan.rgb[self.subsample_indices])

    @cached_property
    def main_wall(self) -> Wall:
        return find_main_wall(self.get_positions(self.subsample_indices))

    @cached_property
    def ceiling_height(self) -> float | None:
        """The world height of the ceiling in metres, or None if the scan is not of a room."""
        return find_ceiling(self.get_positions(self.subsample_indices))

    def precompute_properties(self) -> Self:
        """Compute the slow cached properties now, so the GUI thread need not, and return `self`."""
        _ = self.main_wall, self.outline_positions, self.ceiling_height
        return self

    def read_field(self, name: str, listener: Listener = ignore_event) -> np.ndarray:
        """Return the (N,) float64 values of the file's field `name`, decoded once and cached."""
        path = self.cache_directory / f"field-{hashlib.sha256(name.encode()).hexdigest()[:16]}"
        if not path.is_file() or path.stat().st_size != 8 * len(self.scan):
            self.entry.verify_file()
            job = partial(_cache_field, self.header, name, path)
            run_in_subprocess(job, len(self.scan), f"Reading {name}", listener)
        return np.memmap(path, np.float64, "r")


def open_cloud(
    paths: ProjectPaths,
    entry: ScanEntry,
    listener: Listener,
    on_subsample: Callable[[PointCloud], object],
) -> PointCloud:
    """Load a scan, building its caches if necessary. That is slow: call it off the GUI thread.

    While the caches are built, `on_subsample` receives clouds of subsamples.
    """
    entry.verify_file()
    cache_directory, header = paths.get_cache_directory(entry) / "view", entry.read_header()

    def forward_event(event: Event) -> None:
        """Pass `event` to `listener`, and the cloud of a subsample to `on_subsample`."""
        listener(event)
        if isinstance(event, SubsampleReady):
            subsample = PointCloud(
                entry, header, event.scan, build_lod_grid(event.scan), cache_directory
            )
            on_subsample(subsample.precompute_properties())

    if not (cache_directory / "cells").exists():
        job = partial(build_view_cache, paths, entry, cache_directory / "cells")
        run_in_subprocess(job, entry.point_count, f"Opening {entry.name}", forward_event)
    scan = paths.open_scan(entry, listener)
    lod_grid = load_lod_grid(scan, cache_directory / "cells", f"Sorting {entry.name}", listener)
    return PointCloud(entry, header, scan, lod_grid, cache_directory).precompute_properties()


def _cache_field(header: ScanHeader, name: str, path: Path, listener: Listener) -> None:
    """Write the first component of the field `name` to `path`, as raw float64 values."""
    with (
        replace_atomically(path, durable=False) as temporary_path,
        temporary_path.open("wb") as file,
    ):
        for point_slice, chunk in read_chunks(header):
            values = np.asarray(chunk[name], np.float64)
            file.write(values.reshape(len(values), -1)[:, 0].tobytes())
            listener(Progress(f"Reading {name}", point_slice.stop, header.point_count))

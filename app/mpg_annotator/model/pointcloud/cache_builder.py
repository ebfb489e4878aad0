"""The worker call that builds a scan's view cache. It imports little, so that it starts quickly."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mpg.errors import ScanError
from mpg.progress import Event, Listener
from mpg.project import ProjectPaths, ScanEntry
from mpg.scans import Scan


@dataclass(frozen=True)
class SubsampleReady(Event):
    """An event with a subsample of a scan that is still being read."""

    scan: Scan  # displayed until the whole scan is read


def build_view_cache(
    paths: ProjectPaths, entry: ScanEntry, grid_directory: Path, listener: Listener
) -> None:
    """Cache the scan, and its LOD grid in `grid_directory`. LAS files send subsamples first."""
    if (header := entry.read_header()).is_las:
        from mpg.scans.subsampling import read_subsamples

        with suppress(ScanError):  # The full read below reports any error.
            for subsample in read_subsamples(header, entry.orientation):
                listener(SubsampleReady(subsample))
    from mpg_annotator.model.pointcloud.lod_grid import load_lod_grid

    load_lod_grid(
        paths.open_scan(entry, listener), grid_directory, f"Sorting {entry.name}", listener
    )

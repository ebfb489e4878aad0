"""Fast subsamples of a large LAS or LAZ file, from short runs of points across the file."""

from collections.abc import Iterator
from pathlib import Path

import laspy
import numpy as np

from mpg.scans.colours import to_uint8_colours
from mpg.scans.formats import translate_read_errors
from mpg.scans.frame import ReadOptions
from mpg.scans.header import ScanHeader
from mpg.scans.las.layout import LasLayout, read_chunk_table, read_layout
from mpg.scans.las.reader import PointReader
from mpg.scans.scan import Scan
from mpg.scans.statistics import ScanStatistics, read_channels

# The maximum run count and the point count of each subsample. A run in a LAZ file costs about as
# much as 1,000 points, because it must start at a chunk and read all of that chunk's bytes.
SUBSAMPLE_LEVELS = ((150, 60_000), (600, 400_000), (2000, 2_000_000))
MAX_SUBSAMPLE_FRACTION = 0.04  # of the file's points; a larger subsample saves too little time


def read_subsamples(header: ScanHeader, orientation: ReadOptions) -> Iterator[Scan]:
    """Yield subsamples of increasing size, for display while the full scan is decoded.

    Their point indices differ from the file's, so they cannot be labelled.
    """
    with translate_read_errors(header.path), header.path.open("rb") as file:
        layout = read_layout(header.path)
        seek_indices = _list_seek_indices(header.path, layout)
        reader = PointReader(file, layout, parallel=False)
        for max_run_count, sample_size in SUBSAMPLE_LEVELS:
            if sample_size <= MAX_SUBSAMPLE_FRACTION * header.point_count:
                selected = np.linspace(0, len(seek_indices) - 1, max_run_count).astype(int)
                run_starts = seek_indices[np.unique(selected)].tolist()
                run_length = sample_size // len(run_starts)
                sample = _read_runs(reader, run_starts, run_length, header.point_count)
                yield _build_scan(header, sample, orientation)


def _list_seek_indices(path: Path, layout: LasLayout) -> np.ndarray:
    """Return the point indices at which a run can start cheaply: chunk starts in a LAZ file."""
    if not layout.is_compressed:
        return np.arange(0, layout.point_count, 100)
    chunk_table = read_chunk_table(path, layout)
    return np.cumsum([0, *(point_count for point_count, _ in chunk_table[:-1])])


def _read_runs(
    reader: PointReader, run_starts: list[int], run_length: int, point_count: int
) -> laspy.ScaleAwarePointRecord:
    """Read up to `run_length` points at each of `run_starts` in a file of `point_count` points."""
    records = []
    for start in run_starts:
        reader.seek_point(start)
        run = reader.read_points(min(run_length, point_count - start))
        records.append(run.array)
    return laspy.ScaleAwarePointRecord(
        np.concatenate(records), run.point_format, run.scales, run.offsets
    )


def _build_scan(
    header: ScanHeader, sample: laspy.ScaleAwarePointRecord, orientation: ReadOptions
) -> Scan:
    """Convert the LAS records in `sample` to an in-memory Scan in local coordinates."""
    channels = read_channels(header, sample)
    statistics = ScanStatistics(len(sample))
    statistics.add_chunk(channels)
    frame = statistics.create_frame(header, orientation)
    xyz = np.ascontiguousarray(frame.to_local(channels["xyz"].T), np.float32)
    is_core = (np.abs(xyz) <= statistics.estimate_core_radius(frame)).all(axis=1)
    usable = channels["usable"] & is_core
    bounds = np.array([xyz[usable].min(axis=0), xyz[usable].max(axis=0)], np.float64)
    rgb = intensity = None
    if statistics.has_variation("rgb"):
        rgb = to_uint8_colours(channels["rgb"], statistics.estimate_colour_maximum()).T.copy()
    if statistics.has_variation("intensity"):
        intensity = channels["intensity"][0].astype(np.float32)
    return Scan(frame, bounds, statistics.estimate_intensity_range(), xyz, usable, rgb, intensity)

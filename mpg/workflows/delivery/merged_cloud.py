"""Exporting all of a project's scans as one LAS or LAZ file.

It concatenates the scans' ordinary exports, so it has their classes, fields and coordinates.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import laspy
import numpy as np

from mpg.atomic import create_scratch_directory, write_atomically
from mpg.errors import ExportError, translate_write_errors
from mpg.geometry.voxels import CHUNK_POINTS
from mpg.progress import Listener, Notice, Progress, ignore_event
from mpg.project import ScanEntry, Snapshot
from mpg.tables import write_classes, write_csv
from mpg.workflows.export import (
    DEFAULT_EXPORT_OPTIONS,
    ExportOptions,
    find_conflicting_legend,
    plan_export,
    run_export,
)
from mpg.workflows.export.options import list_table_paths
from mpg.workflows.export.output_paths import (
    LEGEND_FILE_NAME,
    check_output_paths,
    check_overwrites,
)

FILE_STEM, SCAN_FIELD = "merged", "scan_id"
SCANS_FILE_NAME = "scans.csv"
SCAN_ANGLE_DEGREES = 0.006  # the unit of LAS 1.4's scan angle
REFINEMENT_FACTOR = 100  # of the scale, for scans whose coordinate grids do not coincide


def export_merged_cloud(
    snapshot: Snapshot,
    out: Path | str,
    options: ExportOptions = DEFAULT_EXPORT_OPTIONS,
    scan_ids: Collection[int] | None = None,
    listener: Listener = ignore_event,
) -> list[Path]:
    """Write `scan_ids`, or all scans, as one file in the directory `out`, and return its path.

    `SCANS_FILE_NAME` beside it names the scan of each `SCAN_FIELD` value. Raises ExportError if the
    scans differ in their coordinate system.
    """
    if options.format == "ply" or options.per_class:
        raise ExportError("A merged cloud is one LAS or LAZ file. Choose one of those formats.")
    target = Path(out, f"{FILE_STEM}.{options.format or 'laz'}")
    table_paths = list_table_paths(target.parent, options)
    output_paths = [target, target.with_name(SCANS_FILE_NAME), *table_paths]
    check_output_paths(target.parent, output_paths, [entry.path for entry in snapshot.scans])
    with create_scratch_directory() as scratch_directory:
        plan = plan_export(snapshot, scratch_directory, replace(options, format="laz"), scan_ids)
        entries = [scan.entry for scan in plan.scans]
        _check_same_frame(entries)
        legend_conflicts = find_conflicting_legend(target.parent, plan.legend)
        check_overwrites([*output_paths, *legend_conflicts], overwrite=options.overwrite)
        run_export(replace(plan, upgrades=[]), listener)
        copies = [scan.target.path for scan in plan.scans]
        with translate_write_errors(target), write_atomically(target) as temporary_path:
            _concatenate_copies(copies, entries, temporary_path, listener)
        for path in table_paths:
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes((scratch_directory / path.name).read_bytes())
    write_classes(target.with_name(LEGEND_FILE_NAME), plan.legend)
    rows = [(entry.id, entry.name) for entry in entries]
    write_csv(target.with_name(SCANS_FILE_NAME), (SCAN_FIELD, "scan"), rows)
    return [target]


def _check_same_frame(entries: Sequence[ScanEntry]) -> None:
    """Raise ExportError unless all scans have the same CRS, unit and up axis."""
    frames = []
    for entry in entries:
        header, orientation = entry.read_header(), entry.orientation
        unit = orientation.metres_per_unit or (header.unit.metres if header.unit else 1.0)
        frames.append((header.crs_name, unit, orientation.up_axis))
        if frames[-1] != frames[0]:
            raise ExportError(
                f"{entries[0].name} and {entry.name} differ in their CRS, unit or up axis "
                f"({frames[0]} and {frames[-1]}), so they cannot share a file. Export them apart."
            )


def _concatenate_copies(
    copies: Sequence[Path], entries: Sequence[ScanEntry], target: Path, listener: Listener
) -> None:
    """Write the points of the LAZ files `copies` to `target`, each with the id of its scan."""
    header = _create_header([_read_header(path) for path in copies], listener)
    total_count, done_count = sum(entry.point_count for entry in entries), 0
    with laspy.open(target, "w", header=header) as writer:
        for path, entry in zip(copies, entries):
            with laspy.open(path) as reader:
                for chunk in reader.chunk_iterator(CHUNK_POINTS):
                    writer.write_points(_convert_points(chunk, header, entry.id))
                    done_count += len(chunk)
                    listener(Progress("Merging the scans", done_count, total_count))


def _read_header(path: Path) -> laspy.LasHeader:
    """Return the header of a LAS or LAZ file."""
    with laspy.open(path) as reader:
        return reader.header


def _create_header(sources: Sequence[laspy.LasHeader], listener: Listener) -> laspy.LasHeader:
    """Return a LAS 1.4 header for the points of all `sources`, with the extra fields they share."""
    names = {name for source in sources for name in source.point_format.dimension_names}
    point_format = 8 if "nir" in names else 7 if "red" in names else 6
    header = laspy.LasHeader(version="1.4", point_format=point_format)
    extra_fields = [list(source.point_format.extra_dimensions) for source in sources]
    for field in extra_fields[0]:
        if field.name != SCAN_FIELD and all(field in others for others in extra_fields):
            header.add_extra_dim(
                laspy.ExtraBytesParams(
                    field.name, field.type_str(), field.description, field.offsets, field.scales
                )
            )
    header.add_extra_dim(laspy.ExtraBytesParams(SCAN_FIELD, "u4", "The scan of the project"))
    if lost_names := sorted(names - {*header.point_format.dimension_names, "scan_angle_rank"}):
        listener(Notice(f"The merged cloud omits these fields: {', '.join(lost_names)}."))
    if (crs := sources[0].parse_crs()) is not None:
        header.add_crs(crs)
    header.global_encoding.gps_time_type = sources[0].global_encoding.gps_time_type
    header.scales, header.offsets = _choose_grid(sources)
    return header


def _choose_grid(sources: Sequence[laspy.LasHeader]) -> tuple[np.ndarray, np.ndarray]:
    """Return (3,) scales and offsets that hold every source's coordinates.

    They are exact if the sources' grids coincide, and else as fine as 32 bits allow.
    """
    scales, offsets = np.min([source.scales for source in sources], axis=0), sources[0].offsets
    low = np.min([source.mins for source in sources], axis=0)
    high = np.max([source.maxs for source in sources], axis=0)
    steps = np.array([[source.scales, source.offsets - offsets] for source in sources]) / scales
    is_exact = (np.abs(steps - steps.round()) < 1e-3).all(axis=(0, 1))
    offsets = offsets + (((low + high) / 2 - offsets) / scales).round() * scales
    finest_scales = 10 ** np.ceil(np.log10(np.maximum(high - low, scales) / (2**32 - 4)))
    return np.maximum(
        np.where(is_exact, scales, scales / REFINEMENT_FACTOR), finest_scales
    ), offsets


def _convert_points(
    chunk: laspy.ScaleAwarePointRecord, header: laspy.LasHeader, scan_id: int
) -> laspy.ScaleAwarePointRecord:
    """Return the points of `chunk` in the format and grid of `header`."""
    points = laspy.ScaleAwarePointRecord.zeros(len(chunk), header=header)
    points.copy_fields_from(chunk)
    points.x, points.y, points.z = (np.asarray(axis) for axis in (chunk.x, chunk.y, chunk.z))
    if "scan_angle_rank" in chunk.point_format.dimension_names:
        points["scan_angle"] = np.round(chunk["scan_angle_rank"] / SCAN_ANGLE_DEGREES)
    points[SCAN_FIELD][:] = scan_id
    return points

"""The table of objects of an `apply` job, which is assembled from the manifests of its tiles."""

from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from mpg.atomic import replace_atomically
from mpg.scans.formats import compute_sha256
from mpg.scans.frame import Frame
from mpg.workflows.apply.manifests import TileManifest, list_manifests, verify_outputs
from mpg.workflows.export import ExportPlan, ExportTarget
from mpg.workflows.export.output_paths import OBJECTS_FILE_NAME
from mpg.workflows.objects import ObjectSet
from mpg.workflows.objects.table import (
    COLUMN_TITLES,
    convert_centre,
    list_object_rows,
    write_object_rows,
)

NO_SCAN_HASH = ""  # the table has a manifest like a tile's, but no scan

# One tile's part of an object: its values by `COLUMN_TITLES`, and its `ScanObject.direction`.
PartRecord = dict[str, Any]


def describe_tile_objects(object_set: ObjectSet, plan: ExportPlan) -> dict[str, Any]:
    """Return the frame and the `PartRecord`s of the one tile of `plan`, for its manifest.

    The records name its copy, as scan names may repeat.
    """
    (scan,) = plan.scans
    rows = list_object_rows(object_set, plan.snapshot, {scan.entry.id: scan.target.codes})
    parts = [
        dict(zip(COLUMN_TITLES, row), scan=scan.target.path.name, direction=item.direction.tolist())
        for row, item in zip(rows, object_set.objects, strict=True)
    ]
    frame = object_set.frames[scan.entry.id]
    return {"frame": asdict(frame) | {"origin": frame.origin.tolist()}, "parts": parts}


def find_conflicting_table(output_directory: Path, job_hash: str) -> list[Path]:
    """Return the table in a list, if it exists and is not as this job wrote it."""
    return verify_outputs(_get_target(output_directory), job_hash, NO_SCAN_HASH)[1]


def write_object_table(output_directory: Path, job_hash: str) -> None:
    """Write the objects of all the job's copies in `output_directory`, earlier calls' included."""
    objects_by_scan = {  # A scan may have a copy in each format.
        manifest.scan_hash: manifest.objects
        for manifest in list_manifests(output_directory, job_hash)
        if manifest.objects
        and any((output_directory / name).exists() for name in manifest.output_hashes)
    }
    parts_by_id, frame_by_id = defaultdict(list), {}
    for stored in objects_by_scan.values():
        frame = Frame(**stored["frame"])
        for part in stored["parts"]:
            parts_by_id[part["id"]].append(part)
            frame_by_id[part["id"]] = frame
    records = (join_parts(parts_by_id[key], frame_by_id[key]) for key in sorted(parts_by_id))
    target = _get_target(output_directory)
    with replace_atomically(target.path) as temporary_path:
        rows = ([record[title] for title in COLUMN_TITLES] for record in records)
        write_object_rows(temporary_path, rows)
        output_hashes = {OBJECTS_FILE_NAME: compute_sha256(temporary_path)}
        TileManifest(job_hash, NO_SCAN_HASH, output_hashes).save(target)


def join_parts(parts: list[PartRecord], frame: Frame) -> PartRecord:
    """Return the record of the object that consists of `parts`, in the plane of the largest.

    Its area is the fraction of its rectangle that the parts' outlines fill of theirs.
    """
    largest = max(parts, key=lambda part: part["points"])
    if len(parts) == 1:
        return largest
    columns = {title: np.array([part[title] for part in parts]) for title in largest}
    cosine, sine = largest["direction"]
    axes = np.array([(cosine, sine, 0), (0, 0, 1), (sine, -cosine, 0)])  # along, up and out
    centres = frame.to_local(np.column_stack([columns[axis] for axis in "xyz"])) @ axes.T
    projected_widths = columns["width"] * np.abs(columns["direction"] @ (cosine, sine))
    half_sizes = np.column_stack([projected_widths, columns["height"]]) / 2
    low, high = (centres[:, :2] - half_sizes).min(axis=0), (centres[:, :2] + half_sizes).max(axis=0)
    depth = np.average(centres[:, 2], weights=columns["points"])
    centre = convert_centre(np.append((low + high) / 2, depth) @ axes, frame)
    width, height = (high - low).tolist()
    fill_fraction = columns["area"].sum() / max(columns["width"] @ columns["height"], 1e-9)
    return largest | dict(
        zip("xyz", centre),
        width=round(width, 3),
        height=round(height, 3),
        area=round(float(fill_fraction) * width * height, 3),
        sill_height=float(columns["sill_height"].min()),
        points=int(columns["points"].sum()),
    )


def _get_target(output_directory: Path) -> ExportTarget:
    """Return the table's path in the form that manifests take."""
    return ExportTarget(output_directory / OBJECTS_FILE_NAME, {}, {})

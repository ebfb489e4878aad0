"""Checking an exported file against its source scan and the project, for the report."""

import zlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mpg.project import NO_CLASS, ScanEntry, Scheme, Snapshot
from mpg.scans import ScanHeader, read_header
from mpg.scans.formats import compute_sha256, read_chunks
from mpg.scans.header import CLASS_FIELD
from mpg.workflows.export import build_code_table, get_export_codes, read_legend
from mpg.workflows.export.noise import (
    get_preserved_codes,
    get_preserved_mask,
    read_noise_codes,
)
from mpg.workflows.export.output_paths import FORMATS, get_output_names


@dataclass(frozen=True)
class ExportCheck:
    """Holds the differences between an exported file and its source scan and labelling."""

    name: str
    sha256: str
    point_count: int
    unclassified_count: int  # points that have a class in the project, and none in the copy
    mismatch_count: int  # points whose class is not the project's
    unchanged_fields: list[str]  # source fields that are equal at every point
    changed_fields: list[str]  # source fields that are converted, changed or absent

    def to_json(self) -> dict[str, Any]:
        """Return the entry for a report's JSON file."""
        return {
            "name": self.name,
            "sha256": self.sha256,
            "points": self.point_count,
            "left_unclassified": self.unclassified_count,
            "other_class": self.mismatch_count,
            "same_fields": self.unchanged_fields,
            "other_fields": self.changed_fields,
        }


def find_exported_files(snapshot: Snapshot, export_directory: Path) -> dict[int, Path]:
    """Return each scan's exported file by scan id: the newest, if there are several formats."""
    source_paths = [entry.path for entry in snapshot.scans]
    candidates: dict[int, list[Path]] = {}
    for file_format in (None, *FORMATS):
        for entry, name in zip(snapshot.scans, get_output_names(source_paths, file_format)):
            if (path := export_directory / name).is_file() and not path.samefile(entry.path):
                candidates.setdefault(entry.id, []).append(path)
    return {
        scan_id: max(paths, key=lambda path: path.stat().st_mtime)
        for scan_id, paths in candidates.items()
    }


def check_exported_file(snapshot: Snapshot, entry: ScanEntry, path: Path) -> ExportCheck:
    """Compare the file at `path` with the fields of the scan `entry` and its current labelling."""
    source, exported = entry.read_header(), read_header(path)
    field_names = source.kept_fields
    expected = _compute_field_checksums(source, field_names)
    actual = _compute_field_checksums(exported, field_names)
    unchanged_fields = [name for name in field_names if expected[name] == actual.get(name)]
    if exported.point_count == entry.point_count and exported.has_roles(CLASS_FIELD):
        unclassified_count, mismatch_count = _count_class_differences(snapshot, entry, exported)
    else:
        unclassified_count, mismatch_count = 0, entry.point_count
    return ExportCheck(
        name=path.name,
        sha256=compute_sha256(path),
        point_count=exported.point_count,
        unclassified_count=unclassified_count,
        mismatch_count=mismatch_count,
        unchanged_fields=unchanged_fields,
        changed_fields=[name for name in field_names if name not in unchanged_fields],
    )


def _compute_field_checksums(header: ScanHeader, fields: Collection[str]) -> dict[str, int]:
    """Return the CRC-32 of each of `fields` that the file has, under any spelling of its name.

    Values are converted to float64 first, so the checksum is independent of the stored type.
    """
    stored_names = {
        name: name if name in header.fields else header.find_field(name) for name in fields
    }
    checksums = {name: 0 for name in fields if stored_names[name]}
    for _, chunk in read_chunks(header):
        for name in checksums:
            values = np.ascontiguousarray(chunk[str(stored_names[name])], float)
            checksums[name] = zlib.crc32(values.data, checksums[name])
    return checksums


def _get_recorded_codes(scheme: Scheme, exported_path: Path) -> dict[int, int]:
    """Return the code of each class id, in the numbering that the export's legend records.

    The default numbering applies unless more of the legend's codes are native than offset, so a
    class that was edited after the export does not change the numbering.
    """
    legend_codes = {row.code for row in read_legend(exported_path.parent)}
    numberings = [
        get_export_codes(scheme, exported_path.suffix, native=native) for native in (False, True)
    ]
    return max(numberings, key=lambda codes: len(legend_codes.intersection(codes.values())))


def _count_class_differences(
    snapshot: Snapshot, entry: ScanEntry, exported: ScanHeader
) -> tuple[int, int]:
    """Count the exported points that differ from the project: (unclassified, another class)."""
    codes = _get_recorded_codes(snapshot.scheme, exported.path)
    source = entry.read_header()
    noise_codes = np.zeros(entry.point_count, np.uint8)
    if preserved_codes := get_preserved_codes(source, snapshot.scheme, codes.values()):
        for point_slice, chunk in read_chunks(source):
            noise_codes[point_slice] = read_noise_codes(source, chunk, preserved_codes)

    labeller, code_table = snapshot.create_labeller(entry), build_code_table(codes)
    difference_count = unclassified_count = 0
    for point_slice, chunk in read_chunks(exported):
        labelling = labeller(np.arange(point_slice.start, point_slice.stop))
        is_noise = get_preserved_mask(noise_codes[point_slice], labelling.origin)
        expected = np.where(is_noise, noise_codes[point_slice], code_table[labelling.class_id])
        actual = exported.get_column(chunk, CLASS_FIELD)
        differing_codes = actual[actual != expected]
        difference_count += len(differing_codes)
        unclassified_count += int(np.sum(differing_codes == codes[NO_CLASS]))
    return unclassified_count, difference_count - unclassified_count

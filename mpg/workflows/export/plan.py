"""The plan of an export: which files it writes, and what the user should know first."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Self

from mpg.errors import MpgError
from mpg.project import NO_CLASS, ScanEntry, Scheme, Snapshot
from mpg.scans.conversion_warnings import describe_las_upgrade, list_conversion_warnings
from mpg.scans.write import check_field_limit
from mpg.tables import ClassRow
from mpg.workflows.export.codes import (
    find_conflicting_legend,
    get_export_codes,
    read_legend,
)
from mpg.workflows.export.noise import (
    NOISE_CLASS_NAMES,
)
from mpg.workflows.export.options import ExportOptions, list_table_paths
from mpg.workflows.export.output_paths import (
    get_class_file_path,
    get_file_identity,
    get_output_stem,
)


@dataclass(frozen=True)
class ExportTarget:
    """Holds the output paths and class codes for one scan."""

    path: Path
    codes: Mapping[int, int]  # by class id, `NO_CLASS` included
    class_paths: Mapping[int, Path]  # by code, for a per-class export; they replace `path`

    @classmethod
    def from_path(cls, path: Path, snapshot: Snapshot, options: ExportOptions) -> Self:
        """Create the target for an output file at `path`, whose suffix selects the codes."""
        codes = get_export_codes(snapshot.scheme, path.suffix, native=options.native_codes)
        name_by_id = {label_class.id: label_class.name for label_class in snapshot.scheme}
        name_by_id[NO_CLASS] = "none"
        name_by_code = {code: name_by_id[class_id] for class_id, code in codes.items()}
        for code, name in NOISE_CLASS_NAMES.items():
            name_by_code.setdefault(code, name)
        class_paths = {
            code: get_class_file_path(path, code, name) for code, name in name_by_code.items()
        }
        return cls(path, codes, class_paths if options.per_class else {})

    @property
    def files(self) -> list[Path]:
        """Return every path that may be written for the scan."""
        return list(self.class_paths.values()) or [self.path]


@dataclass(frozen=True)
class ScanExport:
    """Pairs a scan with its output target."""

    entry: ScanEntry
    target: ExportTarget


@dataclass(frozen=True)
class ExportPlan:
    """Describes an export, so that the user can review it before anything is written."""

    snapshot: Snapshot
    output_directory: Path
    options: ExportOptions
    scans: list[ScanExport] = field(default_factory=list)
    upgrades: list[str] = field(default_factory=list)  # messages on files that become LAS 1.4
    notes: list[str] = field(default_factory=list)  # all other messages for the user

    @property
    def files(self) -> list[Path]:
        """Return every path that may be written. A class with no points in a scan gets no file."""
        return [path for scan in self.scans for path in scan.target.files]

    @property
    def legend(self) -> list[ClassRow]:
        """Return the rows of the legend file."""
        return build_legend(self.snapshot.scheme, [scan.target for scan in self.scans])

    @property
    def overwrites(self) -> list[Path]:
        """Return the existing files that the export replaces or deletes if `options.overwrite`."""
        existing = [
            *filter(os.path.lexists, self.files),
            *chain(*self.find_outdated_files().values()),
            *filter(os.path.lexists, list_table_paths(self.output_directory, self.options)),
        ]
        return existing + find_conflicting_legend(self.output_directory, self.legend)

    def find_outdated_files(self) -> dict[int, list[Path]]:
        """Return, by scan id, earlier per-class files of classes since deleted or changed."""
        if not (self.options.per_class and (old_legend := read_legend(self.output_directory))):
            return {}
        source_paths = [entry.path for entry in self.snapshot.scans]
        in_use = set(map(get_file_identity, (*self.files, *source_paths)))
        outdated = {}
        for scan in self.scans:
            paths = (
                get_class_file_path(scan.target.path, row.code or 0, row.name) for row in old_legend
            )
            outdated[scan.entry.id] = [
                path for path in paths if path.is_file() and get_file_identity(path) not in in_use
            ]
        return outdated

    def add_scan(self, entry: ScanEntry, path: Path) -> None:
        """Add the export of `entry` to `path`, with any messages about it."""
        options, target = self.options, ExportTarget.from_path(path, self.snapshot, self.options)
        self.scans.append(ScanExport(entry, target))
        if get_output_stem(path) != get_output_stem(entry.path):
            self.notes.append(f"{entry.path} shares its name, so its copy is {path.name}.")
        if options.evidence and entry.evidence_name is None:
            self.notes.append(f"{entry.name} has no PPF or PLF fields until MPG has been trained.")
        try:
            entry.verify_file()
            header = entry.read_header()
            stale_warning = self.snapshot.describe_stale_prediction(entry)
        except MpgError as error:
            self.notes.append(f"{entry.name} will be skipped. {error}")
            return
        check_field_limit(header, path.suffix)
        if stale_warning:
            self.notes.append(stale_warning)
        if upgrade := describe_las_upgrade(header, path.suffix, max(target.codes.values())):
            self.upgrades.append(upgrade)
        self.notes.extend(
            list_conversion_warnings(header, path.suffix, per_class=options.per_class)
        )


def build_legend(scheme: Scheme, targets: Sequence[ExportTarget]) -> list[ClassRow]:
    """Return each class with its exported code. Where LAS and PLY differ, it is the LAS code."""
    codes = max((target.codes for target in targets), key=lambda codes: sum(codes.values()))
    return [
        ClassRow(label_class.name, codes[label_class.id], label_class.colour.upper())
        for label_class in scheme
    ]

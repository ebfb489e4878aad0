"""The classes that scan files already hold: counting them, naming them and reading their points.

Worker processes import this module, so it must not import Qt.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import TypeVar

import numpy as np

from mpg.errors import MpgError, TableError
from mpg.progress import Listener
from mpg.project import ProjectPaths, ScanEntry, Scheme
from mpg.project.classes import VALID_CODES
from mpg.project.presets import load_presets
from mpg.scans import ScanHeader
from mpg.scans.frame import UP_AXIS_ROTATIONS
from mpg.scans.header import CLASS_FIELD, FIELD_ALIASES, ORIGINAL_CLASS_FIELD
from mpg.tables import ClassRow, read_classes
from mpg.workflows.export.codes import UNCLASSIFIED_CODE_CANDIDATES, get_export_codes
from mpg.workflows.export.noise import NOISE_CLASS_NAMES
from mpg.workflows.export.output_paths import LEGEND_FILE_NAME
from mpg.workflows.finishing.initial_prediction import StoredField, store_field
from mpg.workflows.label_import import find_code_field, iter_field_chunks
from mpg_annotator.model.scan_import.code_previews import (
    PREVIEW_POINTS_PER_CODE,
    render_code_previews,
)

LAS_UNCLASSIFIED_CODE = 1
NO_CLASS_NAME = "no class"
T = TypeVar("T")


@dataclass(frozen=True, order=True)
class SourceClass:
    """A code in a file, and its name if that is known. Files may use one code for two classes."""

    code: int
    name: str = ""
    colour: str | None = field(default=None, compare=False)
    is_label: bool = field(default=True, compare=False)  # False for unlabelled points and noise


@dataclass(frozen=True)
class ClassSummary:
    """The content of one scan's class field, or of another `field`."""

    header: ScanHeader
    field: str
    point_counts: Mapping[SourceClass, int]
    previews: Mapping[SourceClass, np.ndarray]  # see `render_code_previews`
    has_legend: bool = False

    @property
    def is_classified(self) -> bool:
        """Whether the field holds any class, besides those for unclassified points and noise."""
        codes = {source.code for source in self.point_counts if source.is_label}
        if _is_exported(self.header, self.field):
            return bool(codes)
        return bool(codes - {LAS_UNCLASSIFIED_CODE if _is_asprs(self.header, self.field) else 0})

    @property
    def other_fields(self) -> list[str]:
        """The scan's fields that have no role, and so may hold classes."""
        role_fields = set(map(self.header.find_field, FIELD_ALIASES))
        return [name for name in self.header.fields if name not in role_fields]

    def suggest_class_names(self, scheme: Scheme) -> dict[SourceClass, str]:
        """Suggest a class name for each code. An empty name leaves the code's points out."""
        rows = {}
        if not (self.has_legend or _is_exported(self.header, self.field)):  # else they have names
            code_counts = {source.code: count for source, count in self.point_counts.items()}
            rows = _match_export_codes(scheme, self.header, code_counts)
        class_names = {}
        for source in self.point_counts:
            if source.code in rows:
                class_names[source] = rows[source.code].name
            elif source.is_label:
                class_names[source] = source.name or f"class {source.code}"
            else:
                class_names[source] = ""
        return class_names


def summarise_classes(
    scheme: Scheme, field: str, previewed: set[SourceClass], entry: ScanEntry, listener: Listener
) -> ClassSummary:
    """Count the points of each code in `field`, or in the class field if the scan lacks that.

    A field of fractions or of over 256 values has no classes. Names come from a legend beside the
    scan, or else from `scheme` for an export and from ASPRS for other LAS files. Only classes that
    are not in `previewed` get a preview, and are added to it.
    """
    entry.verify_file()
    header, code_counts = entry.read_header(), Counter[int]()
    field = field if find_code_field(header, field) else CLASS_FIELD
    rotation = UP_AXIS_ROTATIONS[entry.orientation.up_axis]
    samples: defaultdict[int, list[np.ndarray]] = defaultdict(list)
    for _, values, chunk in iter_field_chunks(header, field, listener):
        codes, counts = np.unique(values[np.isfinite(values)], return_counts=True)
        code_counts.update(dict(zip(map(int, codes), counts.tolist())))
        if len(code_counts) > len(VALID_CODES) or np.any(codes % 1):
            return ClassSummary(header, field, {}, {})
        xyz = header.stack_columns(chunk, "xyz", np.float64).T
        sample_count = PREVIEW_POINTS_PER_CODE * len(values) / header.point_count
        for code, count in zip(codes, counts):
            rows = np.flatnonzero(values == code)[:: math.ceil(count / sample_count)]
            samples[int(code)].append(xyz[rows] @ rotation.T)
    legend = {} if field.endswith(ORIGINAL_CLASS_FIELD) else _read_legend(header)
    names = legend if (has_legend := not legend.keys().isdisjoint(code_counts)) else {}
    if _is_exported(header, field):
        names = names or _match_export_codes(scheme, header, code_counts)
    elif _is_asprs(header, field):
        names = _read_asprs_classes() | names
    sources = {code: _describe_code(code, names, header, field) for code in sorted(code_counts)}
    previews = {}
    if not previewed.issuperset(sources.values()):
        previews = render_code_previews({code: np.concatenate(samples[code]) for code in samples})
        previewed.update(sources.values())
    return ClassSummary(
        header,
        field,
        {source: code_counts[code] for code, source in sources.items()},
        {sources[code]: preview for code, preview in previews.items()},
        has_legend,
    )


def read_class_points(field: str, entry: ScanEntry, listener: Listener) -> dict[int, np.ndarray]:
    """Return the ascending point indices of each code in the scan's `field`."""
    entry.verify_file()
    chunks: defaultdict[int, list[np.ndarray]] = defaultdict(list)
    for start, values, _ in iter_field_chunks(entry.read_header(), field, listener):
        for code in np.unique(values[np.isfinite(values)]):
            chunks[int(code)].append((start + np.flatnonzero(values == code)).astype(np.uint32))
    return {code: np.concatenate(indices) for code, indices in chunks.items()}


def store_class_field(
    paths: ProjectPaths,
    summaries: Mapping[int, ClassSummary],
    class_ids: Mapping[SourceClass, int],
    entry: ScanEntry,
    listener: Listener,
) -> StoredField:
    """Store the summarised field of the scan as a prediction, with the classes `class_ids`."""
    summary = summaries[entry.id]
    ids_by_code = {source.code: class_ids[source] for source in summary.point_counts}
    return store_field(paths, summary.field, ids_by_code, entry, listener)


def read_scans(
    read: Callable[[ScanEntry, Listener], T], entries: Sequence[ScanEntry], listener: Listener
) -> dict[int, T | str]:
    """Return the result of `read` by scan id, or the error message for an unreadable scan."""
    results: dict[int, T | str] = {}
    for entry in entries:
        try:
            results[entry.id] = read(entry, listener)
        except MpgError as error:
            results[entry.id] = str(error)
    return results


def _is_exported(header: ScanHeader, field: str) -> bool:
    """Return whether `field` holds the classes that this program exported."""
    return field == CLASS_FIELD and bool(header.added_fields)


def _is_asprs(header: ScanHeader, field: str) -> bool:
    """Return whether `field` is, or was before an export, the classification of a LAS file."""
    return header.is_las and field in (CLASS_FIELD, header.original_class_field)


def _describe_code(
    code: int, rows: Mapping[int, ClassRow], header: ScanHeader, field: str
) -> SourceClass:
    """Name a code of `field`, given the `rows` of the class list that the scan follows."""
    is_asprs, is_exported = _is_asprs(header, field), _is_exported(header, field)
    is_redefined = code in rows and (is_exported or rows[code] != _read_asprs_classes().get(code))
    if is_asprs and code in NOISE_CLASS_NAMES and not is_redefined:
        noise = _read_asprs_classes()[code]  # An export keeps noise without an import.
        return SourceClass(code, noise.name, noise.colour, is_label=False)
    if code in rows:
        return SourceClass(code, rows[code].name, rows[code].colour)
    unlabelled_code = next(
        candidate for candidate in UNCLASSIFIED_CODE_CANDIDATES if candidate not in rows
    )
    if code < 0 or (code == unlabelled_code and (is_asprs or is_exported)):
        return SourceClass(code, NO_CLASS_NAME, is_label=False)
    return SourceClass(code)


def _match_export_codes(
    scheme: Scheme, header: ScanHeader, code_counts: Mapping[int, int]
) -> dict[int, ClassRow]:
    """List the classes by export code, in the numbering that covers more of the scan's points.

    The LAS files of other programs follow ASPRS, so a preset's native codes never apply to them.
    """
    numberings = []
    for is_native in (False,) if header.is_las and not header.added_fields else (False, True):
        codes = get_export_codes(scheme, ".las", native=is_native)
        numberings.append(
            _index_by_code([ClassRow(row.name, codes[row.id], row.colour) for row in scheme])
        )
    return max(numberings, key=lambda rows: sum(code_counts.get(code, 0) for code in rows))


def _read_legend(header: ScanHeader) -> dict[int, ClassRow]:
    """Read the legend beside the scan, if there is a valid one."""
    with suppress(TableError):
        return _index_by_code(read_classes(header.path.with_name(LEGEND_FILE_NAME)))
    return {}


@cache
def _read_asprs_classes() -> dict[int, ClassRow]:
    """Return the standard ASPRS classes by code."""
    return _index_by_code(
        next(preset for preset in load_presets() if preset.name == "ASPRS").classes
    )


def _index_by_code(rows: Sequence[ClassRow]) -> dict[int, ClassRow]:
    """Return the `rows` that have a code, keyed by it."""
    return {row.code: row for row in rows if row.code is not None}

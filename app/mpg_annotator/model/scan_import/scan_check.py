"""Checks of scan files before they are added to a project."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from mpg.errors import AmbiguousColumnsError, MpgError
from mpg.progress import Listener, Progress
from mpg.project import ScanEntry
from mpg.scans import ReadOptions, compute_fingerprint, preview_columns, read_header
from mpg.scans.columns import ColumnPreview


@dataclass(frozen=True)
class CheckedScans:
    """Files by outcome. Each readable one has its read settings, or None for the defaults."""

    readable: dict[Path, ReadOptions | None] = field(default_factory=dict)
    ambiguous: dict[Path, ColumnPreview] = field(default_factory=dict)  # They need column roles.
    errors: list[str] = field(default_factory=list)

    def resolve_columns(self, orientations: Mapping[Path, ReadOptions]) -> "CheckedScans":
        """Make the ambiguous files in `orientations` readable, and drop the other ones."""
        return CheckedScans({**self.readable, **orientations}, {}, self.errors)


def check_scans(
    paths: Sequence[Path], known_entries: Iterable[ScanEntry], listener: Listener
) -> CheckedScans:
    """Read each file's header. A file among `known_entries` keeps its stored column roles."""
    stored = {
        entry.fingerprint: entry.orientation for entry in known_entries if entry.orientation.columns
    }
    checked = CheckedScans()
    for index, path in enumerate(paths):
        listener(Progress(f"Checking {path.name}", index, len(paths)))
        try:
            orientation = stored.get(compute_fingerprint(path)) if stored else None
            try:
                read_header(path, orientation.columns if orientation else None)
                checked.readable[path] = orientation
            except AmbiguousColumnsError:
                checked.ambiguous[path] = preview_columns(path)
        except MpgError as error:
            checked.errors.append(str(error))
    return checked


def read_column_previews(
    entries: Sequence[ScanEntry], listener: Listener
) -> dict[Path, ColumnPreview]:
    """Preview text scans with their current roles. Only the first has to be readable."""
    previews = {}
    for index, entry in enumerate(entries):
        listener(Progress(f"Reading the columns of {entry.name}", index, len(entries)))
        with suppress(*[MpgError] if index else []):
            previews[entry.path] = preview_columns(entry.path, entry.orientation.columns)
    return previews


def find_same_layout(path: Path, previews: Mapping[Path, ColumnPreview]) -> list[Path]:
    """Return the other files with the same column titles, and the same type in each column."""
    layout = _describe_layout(previews[path])
    return [
        other_path
        for other_path, preview in previews.items()
        if other_path != path and _describe_layout(preview) == layout
    ]


def _describe_layout(preview: ColumnPreview) -> list[tuple[str, bool, bool]]:
    """Return each column's title, whether it is numeric, and whether it holds integers."""
    return [
        (title, limits is not None, all(cell.lstrip("+-").isdecimal() for cell in cells))
        for title, limits, cells in zip(preview.titles, preview.ranges, zip(*preview.rows))
    ]

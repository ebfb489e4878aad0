"""The database table of scans, whose paths are stored relative to the project directory."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from sqlite3 import Row
from typing import Any

from mpg.errors import ScanError
from mpg.project.checksums import FileChecksum
from mpg.project.database import FORMAT_VERSION, Database, encode_text
from mpg.project.migrations import migrate_scan_row
from mpg.project.snapshot import ProjectPaths, ScanEntry
from mpg.scans import ReadOptions, read_header
from mpg.scans.formats import is_text_scan
from mpg.scans.header import MAX_POINTS


class ScanTable:
    """The stored scans. A removed scan keeps its row, and therefore its labels."""

    def __init__(self, database: Database, root: Path, rows: Iterable[Row]) -> None:
        self._database, self._root = database, root
        self._checksums_directory = ProjectPaths(root).checksums_directory
        self.active: dict[int, ScanEntry] = {}  # by ascending id
        self.removed: dict[int, ScanEntry] = {}
        is_current = database.read_version() == FORMAT_VERSION
        for stored_row in rows:
            row = dict(stored_row) if is_current else migrate_scan_row(stored_row)
            (self.removed if row["removed"] else self.active)[row["id"]] = self._decode_entry(row)

    def __getitem__(self, scan_id: int) -> ScanEntry:
        return self.active.get(scan_id) or self.removed[scan_id]

    @property
    def entries(self) -> list[ScanEntry]:
        """All scans, the removed ones last."""
        return [*self.active.values(), *self.removed.values()]

    def find_existing_scan(self, path: Path, fingerprint: str) -> ScanEntry | None:
        """Return the entry of the file `path`, or a removed or missing one with equal content."""
        matches = [
            entry
            for entry in self._find_by_fingerprint(fingerprint)
            if entry.checksum.matches_file(path)
        ]
        same_file = (entry for entry in matches if entry.is_present and entry.path.samefile(path))
        detached = (
            entry for entry in matches if entry.id not in self.active or not entry.is_present
        )
        return next(same_file, None) or next(detached, None)

    def _find_by_fingerprint(self, fingerprint: str) -> list[ScanEntry]:
        """Return the scans with this `fingerprint`, the removed ones last."""
        query = "SELECT id FROM scans WHERE fingerprint = ? ORDER BY removed, id"
        return [self[row["id"]] for row in self._database.fetch_rows(query, fingerprint)]

    def insert(
        self, path: Path, fingerprint: str, point_count: int, orientation: ReadOptions
    ) -> ScanEntry:
        """Store a new scan and return its entry."""
        with self._database.transaction() as sql:
            cursor = sql.execute(
                "INSERT INTO scans (path, fingerprint, points, orientation) VALUES (?, ?, ?, ?)",
                (
                    self._encode_value(path),
                    fingerprint,
                    point_count,
                    self._encode_value(orientation),
                ),
            )
        (row,) = self._database.fetch_rows("SELECT * FROM scans WHERE id = ?", cursor.lastrowid)
        self.active[row["id"]] = self._decode_entry(dict(row))
        return self.active[row["id"]]

    def update(self, changes: Mapping[int, Mapping[str, Any]]) -> None:
        """Store `changes`, which are new column values by scan id, in one transaction."""
        with self._database.transaction() as sql:
            for scan_id, columns in changes.items():
                assignments = ", ".join(f"{column} = ?" for column in columns)
                values = (*map(self._encode_value, columns.values()), scan_id)
                sql.execute(f"UPDATE scans SET {assignments} WHERE id = ?", values)
        self.update_in_memory(changes)

    def update_in_memory(self, changes: Mapping[int, Mapping[str, Any]]) -> None:
        """Apply `changes` as `update` does, but without writing to the database."""
        for scan_id, columns in changes.items():
            entry, was_removed = self[scan_id], scan_id in self.removed
            is_removed = columns.get("removed", was_removed)
            source = self.removed if was_removed else self.active
            destination = self.removed if is_removed else self.active
            destination[scan_id] = replace(
                entry,
                path=columns.get("path", entry.path),
                orientation=columns.get("orientation", entry.orientation),
                is_done=columns.get("done", entry.is_done),
                prediction_name=columns.get("prediction", entry.prediction_name),
                evidence_name=columns.get("evidence", entry.evidence_name),
            )
            if destination is not source:
                del source[scan_id]
                self.active = dict(sorted(self.active.items()))

    def find_relinked_paths(self, old_root: Path) -> dict[int, dict[str, Path]]:
        """Return `update` changes for the scans whose path resolves only from `old_root`."""
        changes = {}
        for row in self._database.fetch_rows("SELECT id, path FROM scans"):
            current_path, previous_path = (
                _resolve_scan_path(row, self._root),
                _resolve_scan_path(row, old_root),
            )
            if not os.path.lexists(current_path) and os.path.lexists(previous_path):
                changes[row["id"]] = {"path": previous_path}
        return changes

    def _encode_value(self, value: object) -> object:
        """Return a column `value` in its stored form: paths relative, read options as JSON."""
        if isinstance(value, Path):
            same_drive = value.drive == self._root.drive
            path = Path(os.path.relpath(value, self._root)) if same_drive else value
            return encode_text(path.as_posix())
        return json.dumps(value.to_json()) if isinstance(value, ReadOptions) else value

    def _decode_entry(self, row: Mapping[str, Any]) -> ScanEntry:
        """Return the entry of a database `row`. Raises `ValueError` if it is malformed."""
        if not (isinstance(row["points"], int) and 0 < row["points"] <= MAX_POINTS):
            raise ValueError(f"a scan cannot have {row['points']} points")
        return ScanEntry(
            id=row["id"],
            path=_resolve_scan_path(row, self._root),
            fingerprint=row["fingerprint"],
            point_count=row["points"],
            orientation=ReadOptions.from_json(json.loads(row["orientation"])),
            is_done=bool(row["done"]),
            prediction_name=row["prediction"] and str(row["prediction"]),
            evidence_name=row["evidence"] and str(row["evidence"]),
            checksum=FileChecksum(
                self._checksums_directory / f"{row['id']:d}.json", row["fingerprint"]
            ),
        )


def _resolve_scan_path(row: Row | Mapping[str, Any], root: Path) -> Path:
    """Return the absolute path of the scan in `row`, for a project at `root`."""
    return Path(os.path.normpath(root / os.fsdecode(row["path"])))


def merge_orientation(entry: ScanEntry, requested: ReadOptions | None) -> ReadOptions:
    """Return `requested`, completed from the entry. New column roles must fit the scan's file."""
    if requested is None:
        return entry.orientation
    if requested.columns in (None, entry.orientation.columns) or not is_text_scan(entry.path):
        return replace(requested, columns=entry.orientation.columns)
    point_count = read_header(entry.path, requested.columns).point_count
    if point_count != entry.point_count:
        raise ScanError(
            f"With these column roles {entry.path} has {point_count:,} points, but its labels "
            f"are for {entry.point_count:,}. Correct the roles, or start another project."
        )
    return requested


def make_absolute_path(path: Path | str) -> Path:
    """Return `path` as an absolute path, with symbolic links among its parents resolved.

    Relative paths are stored, and ".." does not lead back through a link.
    """
    path = Path(path).absolute()
    return path.parent.resolve() / path.name

"""The project's list of scans, with the header, bounds and error of each."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
from PySide6.QtCore import QObject, QTimer, Signal

from mpg.errors import MpgError
from mpg.progress import Event, Listener
from mpg.project import ScanEntry
from mpg.scans import ReadOptions, Scan, ScanHeader, compute_fingerprint, describe_crs_conflict
from mpg.scans.columns import ColumnPreview
from mpg.scans.formats import is_text_scan
from mpg.scans.tiling import DISPLAY_LIMITS, find_adjacent_tiles
from mpg.workflows.events import Failed, ScanPrepared, Suggested
from mpg_annotator.model.scan_import.scan_check import (
    CheckedScans,
    check_scans,
    read_column_previews,
)
from mpg_annotator.model.session import Session
from mpg_annotator.tasks.executors import SerialExecutor

BATCH_MILLISECONDS = 100  # Status changes, of up to thousands of scans, are signalled in batches.


@dataclass
class ScanStatus:
    """The information about one scan that is gathered in the background."""

    header: ScanHeader | None = None
    bounds: np.ndarray | None = (
        None  # (2, 3) lower and upper corner in metres, once the scan is prepared
    )
    error: str = ""
    uncertain_fraction: float | None = None


class ScanListModel(QObject):
    """Adds, removes and relinks scans, and maps each scan id to its `ScanStatus`."""

    changed = Signal()
    scans_added = Signal(int)  # the id of the first of some new scans
    columns_needed = Signal(CheckedScans)  # The receiver asks, then calls `add_readable_scans`.
    columns_changed = Signal(int)  # the id of a text scan whose columns have new roles

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._session, self._project = session, session.project
        self._statuses: defaultdict[int, ScanStatus] = defaultdict(ScanStatus)
        self._checked_paths: dict[int, Path] = {}
        self._executor = SerialExecutor(self)
        self._batch_timer = QTimer(self, singleShot=True, interval=BATCH_MILLISECONDS)
        self._batch_timer.timeout.connect(self.changed)
        session.scans_changed.connect(self._check_new_scans)
        session.event_received.connect(self._handle_event)
        self._check_new_scans()

    def __getitem__(self, scan_id: int) -> ScanStatus:
        return self._statuses[scan_id]

    @property
    def is_busy(self) -> bool:
        return self._executor.is_busy or self._batch_timer.isActive()

    def add_scans(self, paths: Sequence[Path]) -> None:
        """Add the scans that are readable, ask about ambiguous columns, and report the others."""
        known_entries = tuple(self._project.scans.values())

        def check_files(listener: Listener) -> CheckedScans:
            """Check the files, and compare them with the known scans, on the task thread."""
            checked = check_scans(paths, known_entries, listener)
            _precompute_matches(known_entries, list(checked.readable))
            return checked

        def add_checked(checked: CheckedScans) -> None:
            """Report the errors, then request column roles or add the readable scans."""
            for message in checked.errors:
                self._session.show_warning(message)
            if checked.ambiguous:
                self.columns_needed.emit(checked)
            else:
                self.add_readable_scans(checked.readable)

        self._session.tasks.start("Checking the scans", check_files, add_checked)

    def add_readable_scans(self, orientations: Mapping[Path, ReadOptions | None]) -> None:
        """Add checked scans, given as read options by path. None means the defaults."""
        with self._project.batch_notifications():
            entries = [
                self._project.add_scan(path, options) for path, options in orientations.items()
            ]
        if entries:
            self.scans_added.emit(entries[0].id)

    def remove_scan(self, scan_id: int) -> None:
        """Remove a scan from the list. Its labels stay in the project."""
        name = self._project.scans[scan_id].name
        self._project.remove_scan(scan_id)
        self._session.show_message(
            f"{name} was removed from the list. Add it again to get its labels back."
        )

    def relink_scan(self, scan_id: int, path: Path) -> None:
        """Point a scan at `path`, and other missing scans at their files in the same directory."""
        known_entries = tuple(self._project.scans.values())
        paths = [
            path,
            *(path.with_name(entry.name) for entry in known_entries if not entry.is_present),
        ]
        self._session.tasks.start(
            f"Checking {path.name}",
            lambda _: _precompute_matches(known_entries, paths),
            lambda _: self._apply_relink(scan_id, path) if scan_id in self._project.scans else None,
        )

    def retry_scan(self, scan_id: int) -> None:
        """Check a failed scan again, since its drive may be mounted or have free space now."""
        if self[scan_id].error:
            self._checked_paths.pop(scan_id, None)
            self._check_new_scans()

    def set_orientation(
        self,
        scan_ids: Iterable[int],
        up_axis: Literal["x", "y", "z"],
        metres_per_unit: float | None,
    ) -> None:
        """Set the up axis and the unit. Each scan keeps its own column roles."""
        with self._project.batch_notifications():
            for scan_id in scan_ids:
                previous = self._project.scans[scan_id].orientation
                options = replace(previous, up_axis=up_axis, metres_per_unit=metres_per_unit)
                self._project.set_orientation(scan_id, options)
                self[scan_id].bounds = None

    def read_columns(
        self, first_entry: ScanEntry, on_read: Callable[[dict[Path, ColumnPreview]], object]
    ) -> None:
        """Pass `on_read` the column previews of `first_entry` and then the other text scans."""
        scans = self._project.scans.values()
        entries = [
            first_entry,
            *(entry for entry in scans if entry.id != first_entry.id and is_text_scan(entry.path)),
        ]
        read = partial(read_column_previews, entries)
        self._session.tasks.start("Reading the columns", read, on_read)

    def assign_columns(self, paths: Iterable[Path], roles: tuple[str, ...]) -> None:
        """Set the column `roles` of the project's text scans at `paths`."""
        entries = {entry.path: entry for entry in self._project.scans.values()}
        with self._project.batch_notifications():
            for entry in (entries[path] for path in paths):
                if entry.orientation.columns != roles:
                    self._project.set_orientation(
                        entry.id, replace(entry.orientation, columns=roles)
                    )
                    self._statuses.pop(entry.id, None)
                    self._checked_paths.pop(entry.id, None)
                    self.columns_changed.emit(entry.id)

    def set_done(self, scan_id: int, done: bool) -> None:
        """Mark a scan as done, which freezes its labels and prediction, or clear that mark."""
        self._project.mark_done(scan_id, done)

    def report_error(self, scan_id: int, message: str) -> None:
        """Store `message` as the scan's error, and show it as a warning."""
        self[scan_id].error = message
        self.changed.emit()
        self._session.show_warning(message)

    def get_crs_warnings(self) -> dict[int, str]:
        """Return a warning, by scan id, for each CRS that conflicts with the most common one."""
        headers = {
            scan_id: header
            for scan_id in self._project.scans
            if (header := self[scan_id].header) and header.crs_name
        }
        if not headers:
            return {}
        crs_counts = Counter(header.crs_name for header in headers.values())
        reference = max(headers.values(), key=lambda header: crs_counts[header.crs_name])
        return {
            scan_id: warning
            for scan_id, header in headers.items()
            if header.crs_name != reference.crs_name
            and (warning := describe_crs_conflict([header, reference]))
        }

    def find_neighbours(self, scan_id: int) -> list[int]:
        """Return the ids of the readable tiles in the same CRS that are adjacent to a scan."""
        status = self[scan_id]
        if status.bounds is None:
            return []
        bounds_by_id = {scan_id: status.bounds}
        for other_id in self._project.scans:
            other = self[other_id]
            if (
                other.bounds is not None
                and not other.error
                and not _has_different_crs(status, other)
            ):
                bounds_by_id[other_id] = other.bounds
        scan_ids, bounds = list(bounds_by_id), np.array(list(bounds_by_id.values()))
        return [scan_ids[index] for index in find_adjacent_tiles(bounds, 0, DISPLAY_LIMITS)]

    def close(self) -> None:
        """Stop the background checks and the pending notification."""
        self._batch_timer.stop()
        self._executor.close()

    def _schedule_notification(self) -> None:
        """Emit `changed` within `BATCH_MILLISECONDS`, once for all calls until then."""
        if not self._batch_timer.isActive():
            self._batch_timer.start()

    def _apply_relink(self, scan_id: int, path: Path) -> None:
        """Store the new paths for `relink_scan`, and retry the scan."""
        with self._project.batch_notifications():
            self._project.relink_scan(scan_id, path)
            for entry in tuple(self._project.scans.values()):
                sibling_path = path.with_name(entry.name)
                if not entry.path.exists() and sibling_path.exists():
                    try:
                        self._project.relink_scan(entry.id, sibling_path)
                    except MpgError as error:
                        self._session.show_warning(str(error))
        self.retry_scan(scan_id)

    def _check_new_scans(self) -> None:
        """Verify in the background each scan whose current path has not been checked."""
        for entry in self._project.scans.values():
            if self._checked_paths.get(entry.id) != entry.path:
                self._checked_paths[entry.id] = entry.path
                self._executor.submit(
                    partial(_verify_and_read_header, entry), partial(self._on_header_read, entry.id)
                )

    def _on_header_read(self, scan_id: int, result: ScanHeader | str) -> None:
        """Store a header or report an error message. After the last, warn of CRS conflicts."""
        if isinstance(result, str):
            self.report_error(scan_id, result)
        else:
            self[scan_id].header, self[scan_id].error = result, ""
            self._schedule_notification()
        if not self._executor.is_busy and (warnings := self.get_crs_warnings()):
            self._session.show_warning(next(iter(warnings.values())))

    def _handle_event(self, event: Event) -> None:
        """Update the bounds, errors and uncertain fractions from an event of the assistant."""
        match event:
            case ScanPrepared(scan_id) if scan_id in self._project.scans:
                open_scan = partial(self._project.paths.open_scan, self._project.scans[scan_id])
                self._executor.submit(open_scan, partial(self._store_bounds, scan_id))
            case Failed(message, scan_id=int(scan_id)):
                self[scan_id].error = message
                self._schedule_notification()
            case Suggested(uncertain_fractions=fractions):
                for scan_id, fraction in fractions.items():
                    self[scan_id].uncertain_fraction = fraction
                self._schedule_notification()

    def _store_bounds(self, scan_id: int, scan: Scan) -> None:
        """Store the bounds of the core of a prepared scan, in world coordinates."""
        self[scan_id].bounds = scan.core_bounds + scan.frame.origin
        self._schedule_notification()


def _precompute_matches(entries: Sequence[ScanEntry], paths: Sequence[Path]) -> None:
    """Compare `paths` with the known scans that have the same fingerprint.

    This reads whole files. The result is cached, so the project need not read them again on
    the GUI thread.
    """
    by_fingerprint = {entry.fingerprint: entry for entry in entries}
    for path in paths:
        with suppress(MpgError):  # The project raises the same error later.
            if entry := by_fingerprint.get(compute_fingerprint(path)):
                entry.matches_file(path)


def _verify_and_read_header(entry: ScanEntry) -> ScanHeader | str:
    """Return the scan's header, or an error message if its file is missing or has changed."""
    try:
        entry.verify_file()
        return entry.read_header()
    except MpgError as error:
        return str(error)


def _has_different_crs(first: ScanStatus, second: ScanStatus) -> bool:
    """Return whether both headers are known, and name different coordinate systems."""
    return bool(first.header and second.header and first.header.crs_name != second.header.crs_name)

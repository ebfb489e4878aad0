"""The selection of scans, and the loading of their point clouds."""

from collections.abc import Sequence
from functools import partial

from PySide6.QtCore import QObject, Signal

from mpg.errors import MpgError, format_error
from mpg.progress import Listener
from mpg.project import ScanEntry
from mpg_annotator.model.controllers.scan_list import ScanListModel
from mpg_annotator.model.pointcloud.point_cloud import PointCloud, open_cloud
from mpg_annotator.model.session import Session
from mpg_annotator.tasks.executors import Task

MAX_SHOWN_SCANS = 100  # Each holds up to six file descriptors, and its results a few more.


class OpenScans(QObject):
    """Loads the selected scans and, optionally, their neighbours. No other scan stays open."""

    changed = Signal()
    _subsample_ready = Signal(PointCloud)  # from the thread that opens it

    def __init__(
        self,
        session: Session,
        scan_list: ScanListModel,
        selected_ids: Sequence[int],
        *,
        shows_neighbours: bool,
    ) -> None:
        super().__init__(session)
        self._session, self._scan_list = session, scan_list
        self.selected_ids: tuple[int, ...] = ()  # the first is the current scan
        self.shows_neighbours = shows_neighbours
        self.clouds: dict[int, PointCloud] = {}
        self.subsamples: dict[int, PointCloud] = {}  # samples of scans that are still being read
        self._opening_tasks: dict[int, Task] = {}
        self._requested_sources: dict[int, object] = {}  # by scan id: see `_get_source`
        self._subsample_ready.connect(self._on_subsample_ready)
        session.scans_changed.connect(self._update_clouds)
        scan_list.changed.connect(self._update_clouds)
        scan_list.scans_added.connect(lambda scan_id: self.select_scans([scan_id]))
        self.select_scans(selected_ids)

    @property
    def current_entry(self) -> ScanEntry | None:
        return self._session.project.scans.get(self.selected_ids[0]) if self.selected_ids else None

    @property
    def current_cloud(self) -> PointCloud | None:
        return self.clouds.get(self.selected_ids[0]) if self.selected_ids else None

    def select_scans(self, scan_ids: Sequence[int]) -> None:
        """Select `scan_ids` and load them. The first becomes the current scan."""
        self.selected_ids = tuple(scan_ids)
        if (scan_count := len(self.selected_ids)) > MAX_SHOWN_SCANS:
            self._session.show_message(
                f"Showing the first {MAX_SHOWN_SCANS} of the {scan_count:,} selected scans."
            )
        for scan_id, task in self._opening_tasks.items():
            if task.is_cancelled:  # by the user, who now requests the scan again
                self._requested_sources.pop(scan_id, None)
        self._update_clouds()
        self.changed.emit()

    def select_adjacent_scan(self, offset: int, *, skip_done: bool = False) -> None:
        """Select the scan `offset` rows from the current one, wrapping around the list."""
        scans = self._session.project.scans
        scan_ids = [
            scan_id
            for scan_id, scan in scans.items()
            if scan_id in self.selected_ids[:1] or not (skip_done and scan.is_done)
        ]
        if self.selected_ids and len(scan_ids) > 1:
            index = (scan_ids.index(self.selected_ids[0]) + offset) % len(scan_ids)
            self.select_scans([scan_ids[index]])

    def set_neighbours_visible(self, visible: bool) -> None:
        """Set whether the tiles adjacent to the current scan are loaded too."""
        self.shows_neighbours = visible
        self.select_scans(self.selected_ids)

    def _update_clouds(self) -> None:
        """Close the clouds that are no longer needed, and start loading the missing ones."""
        scans = self._session.project.scans
        previous_ids, previous_sources = self.selected_ids, self._requested_sources
        valid_ids = tuple(scan_id for scan_id in self.selected_ids if scan_id in scans)
        self.selected_ids = valid_ids or tuple(scans)[:1]
        shown_ids = list(self.selected_ids[:MAX_SHOWN_SCANS])
        if self.shows_neighbours and self.selected_ids:
            shown_ids += self._scan_list.find_neighbours(self.selected_ids[0])
        self._requested_sources = {
            scan_id: _get_source(scans[scan_id])
            for scan_id in shown_ids
            if not self._scan_list[scan_id].error
        }
        if self.selected_ids == previous_ids and self._requested_sources == previous_sources:
            return
        self._session.set_visible_scans(tuple(self._requested_sources))
        for scan_id in {*self.clouds, *self._opening_tasks}:
            source = self._requested_sources.get(scan_id)
            if source is None or source != previous_sources.get(scan_id):
                self.clouds.pop(scan_id, None)
                self.subsamples.pop(scan_id, None)
                if task := self._opening_tasks.pop(scan_id, None):
                    task.cancel()
        started_ids = {*self.clouds, *self._opening_tasks}
        missing_ids = [scan_id for scan_id in self._requested_sources if scan_id not in started_ids]
        for entry in (scans[scan_id] for scan_id in missing_ids):
            self._opening_tasks[entry.id] = self._session.tasks.start(
                f"Opening {entry.name}",
                partial(self._open_cloud, entry),
                partial(self._on_cloud_opened, entry),
                is_view_task=True,
            )
        self.changed.emit()

    def _open_cloud(self, entry: ScanEntry, listener: Listener) -> PointCloud | str:
        """Return the scan's cloud, or an error message. Runs on a background thread."""
        try:
            return open_cloud(
                self._session.project.paths, entry, listener, self._subsample_ready.emit
            )
        except (MpgError, OSError) as error:
            return format_error(error)

    def _on_subsample_ready(self, cloud: PointCloud) -> None:
        """Display a subsample, if its scan is still being loaded from the same source."""
        entry = cloud.entry
        is_requested = self._requested_sources.get(entry.id) == _get_source(entry)
        if is_requested and entry.id in self._opening_tasks:
            self.subsamples[entry.id] = cloud
            self.changed.emit()

    def _on_cloud_opened(self, entry: ScanEntry, result: PointCloud | str) -> None:
        """Store the loaded cloud or report the error message, unless the request is outdated."""
        if self._requested_sources.get(entry.id) != _get_source(entry):
            return
        self._opening_tasks.pop(entry.id, None)
        self.subsamples.pop(entry.id, None)
        if isinstance(result, str):
            self._scan_list.report_error(entry.id, result)
        else:
            self.clouds[entry.id] = result
        self.changed.emit()


def _get_source(entry: ScanEntry) -> object:
    """Return the path and read options of a scan. Its cloud is reloaded if they change."""
    return entry.path, entry.orientation

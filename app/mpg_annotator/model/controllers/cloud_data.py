"""Data about the displayed scans that is slow to compute, and that the view can do without."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, TypeVar

from PySide6.QtCore import QObject, Signal

from mpg.errors import MpgError
from mpg.progress import Listener
from mpg.project import ScanEntry, Snapshot
from mpg_annotator.model.controllers.open_scans import OpenScans
from mpg_annotator.model.pointcloud.point_cloud import PointCloud
from mpg_annotator.model.session import Session
from mpg_annotator.tasks.executors import SerialExecutor, Task
from mpg_annotator.tasks.subprocess_call import run_in_subprocess

Data = TypeVar("Data")
log = logging.getLogger(__name__)


class CloudDataLoader(QObject, Generic[Data]):
    """Calls `load_data(snapshot, scan_ids, listener)` in the background for the open scans.

    A scan is loaded once it is ready, which by default is when it has a prediction, so the first
    preview is not delayed. `load_data` must be picklable, and return one value for each scan.
    """

    loaded = Signal()

    def __init__(
        self,
        session: Session,
        open_scans: OpenScans,
        title: str,
        load_data: Callable[[Snapshot, Sequence[int], Listener], list[Data]],
    ) -> None:
        super().__init__(session)
        self._session, self._open_scans = session, open_scans
        self._title, self._load_data = title, load_data
        self._data: dict[object, Data | None] = {}  # None while loading, or after a failure
        self._executor, self._task = SerialExecutor(self), Task(title)
        self._is_started = False
        session.snapshot_changed.connect(self._load_missing_data)
        open_scans.changed.connect(self._load_missing_data)

    @property
    def is_busy(self) -> bool:
        return self._executor.is_busy

    def get_data(self, cloud: PointCloud) -> Data | None:
        """Return the data of `cloud`, or None until it is loaded."""
        return self._data.get(_get_cache_key(cloud))

    def start_loading(self) -> None:
        """Load the open scans' data from now on. Before the first frame, it would delay that."""
        self._is_started = True
        self._load_missing_data()

    def close(self) -> None:
        """Cancel the loading, and stop its thread."""
        self._task.cancel()
        self._executor.close()

    def _is_ready(self, entry: ScanEntry) -> bool:
        """Return whether the data of the scan `entry` may be loaded now."""
        return entry.prediction_name is not None

    def _load_missing_data(self) -> None:
        """Start one job for all the open clouds that are ready, unless a job is running."""
        snapshot, scans = self._session.snapshot, self._session.project.scans
        clouds = [
            cloud
            for cloud in self._open_scans.clouds.values()
            if _get_cache_key(cloud) not in self._data
            and cloud.id in scans
            and self._is_ready(scans[cloud.id])
        ]
        if not (clouds and self._is_started) or self.is_busy:
            return
        keys = list(map(_get_cache_key, clouds))
        self._data |= dict.fromkeys(keys)
        job = partial(self._load_data, snapshot, [cloud.id for cloud in clouds])
        point_count = sum(cloud.entry.point_count for cloud in clouds)

        def run_job() -> list[Data]:
            """Return each cloud's data, or log the failure and return none."""
            try:
                return run_in_subprocess(job, point_count, self._title, self._task.handle_event)
            except (MpgError, OSError):
                log.exception("%s failed.", self._title)
                return []

        self._executor.submit(run_job, partial(self._on_loaded, keys))

    def _on_loaded(self, keys: Sequence[object], values: Sequence[Data]) -> None:
        """Store `values` under `keys`, and continue with the clouds that have opened since."""
        self._data.update(zip(keys, values))
        self.loaded.emit()
        self._load_missing_data()


def _get_cache_key(cloud: PointCloud) -> object:
    """Return a key that changes with the scan's read options, and keeps no cloud in memory."""
    return cloud.id, cloud.entry.orientation

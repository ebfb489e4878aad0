"""The points of the loaded scans at which the model contradicts a pinned prediction."""

from collections.abc import Sequence
from functools import partial

from PySide6.QtCore import QObject, Signal

from mpg.project import Snapshot
from mpg.workflows.events import Suggestion
from mpg_annotator.model.controllers.open_scans import OpenScans
from mpg_annotator.model.pointcloud.point_cloud import PointCloud
from mpg_annotator.model.session import Session
from mpg_annotator.tasks.executors import SerialExecutor


class DisagreementFinder(QObject):
    """Searches in the background after each change of the project or of the loaded scans."""

    changed = Signal()

    def __init__(self, session: Session, open_scans: OpenScans) -> None:
        super().__init__(session)
        self._session, self._open_scans = session, open_scans
        self._executor = SerialExecutor(self)
        self.suggestions: list[Suggestion] = []  # scan by scan, by descending total confidence
        session.snapshot_changed.connect(self._start_search)
        open_scans.changed.connect(self._start_search)

    @property
    def is_busy(self) -> bool:
        return self._executor.is_busy

    def close(self) -> None:
        """Stop the background thread."""
        self._executor.close()

    def _start_search(self) -> None:
        """Search the loaded scans that have a pin, superseding searches that have not started."""
        snapshot, scans = self._session.snapshot, self._session.project.scans
        clouds = [
            cloud
            for cloud in self._open_scans.clouds.values()
            if cloud.id in scans and snapshot.get_pin(cloud.id) and not scans[cloud.id].is_done
        ]
        if clouds or self.suggestions or self.is_busy:
            self._executor.replace_pending(
                partial(_find_cloud_disagreements, snapshot, clouds), self._store_result
            )

    def _store_result(self, suggestions: list[Suggestion]) -> None:
        """Replace the suggestions, and emit `changed`."""
        self.suggestions = suggestions
        self.changed.emit()


def _find_cloud_disagreements(snapshot: Snapshot, clouds: Sequence[PointCloud]) -> list[Suggestion]:
    """Return the disagreements of each of `clouds`."""
    from mpg.workflows.finishing.disagreements import find_disagreements  # slow to import

    return [
        suggestion
        for cloud in clouds
        for suggestion in find_disagreements(snapshot, cloud.id, cloud.scan.xyz)
    ]

"""Scheduling of the worker that computes image features, and of the previews that follow it."""

import time
from collections.abc import Sequence

from mpg.imaging.feature_store import DIRECTORY_NAME
from mpg.progress import Event, Progress
from mpg.project import Project
from mpg.project.revisions import find_equivalent_revisions
from mpg.workflows.assistant.preparation_scheduler import PreparationScheduler
from mpg.workflows.assistant.supervisor import WorkerSpec, WorkerSupervisor
from mpg.workflows.events import ImageFeaturesReady
from mpg.workflows.requests import ImageRequest, TrainingOptions, VisiblePoints
from mpg.workflows.settings import are_image_features_enabled

IMAGE_WORKER = WorkerSpec(
    "images",
    "mpg.workflows.assistant.entry_points:run_image_worker",
    "Computing image features",
    niceness=12,
)
# Seconds between two previews for new features. It doubles, since each pass covers every scan.
FIRST_REFRESH_INTERVAL, MAX_REFRESH_INTERVAL = 2.0, 60.0


class ImageScheduler:
    """Runs the image worker whenever all scans are prepared, and tracks what the preview lacks."""

    def __init__(
        self, project: Project, preparation: PreparationScheduler, options: TrainingOptions
    ) -> None:
        self.supervisor = WorkerSupervisor(IMAGE_WORKER)
        self.progress: Progress | None = None
        self.is_enabled = are_image_features_enabled(project, options)
        self._project, self._preparation = project, preparation
        self._revision: int | None = None
        self._has_new_features = False
        self._refresh_time, self._refresh_interval = 0.0, FIRST_REFRESH_INTERVAL
        self._visible_points: VisiblePoints | None = None
        self._cached_scan_ids: set[int] = set()
        self._checked_revision: int | None = None
        has_predictions = any(entry.prediction_name for entry in project.scans.values())
        self._frozen_revision = project.revision if has_predictions else None
        self.supervisor.schedule()

    @property
    def revision(self) -> int | None:
        """The value of `PreviewRequest.image_revision`.

        It is None until a reopened project is relabelled, so that its predictions are kept.
        """
        revisions = find_equivalent_revisions(self._project.history.undo_stack)
        return None if self._frozen_revision in revisions else self._revision

    @property
    def is_idle(self) -> bool:
        """Whether no features are being computed or are due."""
        return not (self.supervisor.is_busy or (self.is_enabled and self.supervisor.needs_request))

    def set_visible_points(self, visible_points: VisiblePoints) -> None:
        """Give the blocks of `visible_points` priority after the labelled ones."""
        self._visible_points = visible_points
        if self.supervisor.is_busy and self.supervisor.worker is not None:
            self.supervisor.worker.send_state(visible_points)

    def poll(self, options: TrainingOptions, visible_scan_ids: Sequence[int]) -> list[Event]:
        """Start or stop the worker, and return its events but `Progress`, which sets `progress`."""
        self._follow_switch(options)
        self._detect_deleted_cache(visible_scan_ids)
        if self._preparation.pending_ids or not self.is_enabled:
            self._has_new_features |= self.supervisor.is_busy  # its unread events are discarded
            self.supervisor.cancel()  # the voxels may be changing; finished blocks stay cached
            self.supervisor.schedule()
        elif self.supervisor.needs_request:
            self._restart_worker(options, visible_scan_ids)
        events = []
        for event in self.supervisor.poll():
            if isinstance(event, Progress):
                self.progress = event
            else:
                events.append(event)
        if not self.supervisor.is_busy:
            self.progress, self._refresh_interval = None, FIRST_REFRESH_INTERVAL
        return events

    def start_revision_if_due(self, events: Sequence[Event]) -> bool:
        """Start a new `revision` if features have arrived, and return whether one was started.

        `events` are those of all workers, since training computes missing features too.
        """
        self._has_new_features |= any(isinstance(event, ImageFeaturesReady) for event in events)
        is_throttled = self.supervisor.is_busy and time.monotonic() < self._refresh_time
        if is_throttled or not self._has_new_features:
            return False
        self._has_new_features, self._revision = False, time.time_ns()
        self._refresh_time = time.monotonic() + self._refresh_interval
        self._refresh_interval = min(2 * self._refresh_interval, MAX_REFRESH_INTERVAL)
        return True

    def _follow_switch(self, options: TrainingOptions) -> None:
        """Make the preview stale if image features have been switched on or off."""
        if (is_enabled := are_image_features_enabled(self._project, options)) != self.is_enabled:
            self.is_enabled, self._has_new_features, self._frozen_revision = is_enabled, True, None

    def _detect_deleted_cache(self, visible_scan_ids: Sequence[int]) -> None:
        """After each edit, compute the features again if a visible scan's have been deleted."""
        project = self._project
        if project.revision == self._checked_revision and not self.supervisor.is_busy:
            return
        self._checked_revision = project.revision
        for entry in filter(None, map(project.scans.get, visible_scan_ids)):
            if (project.paths.get_cache_directory(entry) / DIRECTORY_NAME).exists():
                self._cached_scan_ids.add(entry.id)
            elif entry.id in self._cached_scan_ids:
                self._cached_scan_ids.remove(entry.id)
                self.supervisor.schedule()

    def _restart_worker(self, options: TrainingOptions, visible_scan_ids: Sequence[int]) -> None:
        """Start a new worker on the prepared scans, the visible ones first."""
        self.supervisor.cancel()
        if scan_ids := self._preparation.order_ready_ids(visible_scan_ids):
            self.supervisor.ensure_process().send_state(self._visible_points)
            snapshot = self._project.snapshot(examples_only=True)
            self.supervisor.submit(ImageRequest(snapshot, scan_ids, options))

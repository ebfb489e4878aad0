"""Scheduling of the worker that predicts the live preview."""

from collections.abc import Sequence

from mpg.jobs import Worker
from mpg.progress import Event, Progress
from mpg.project import Project, Snapshot
from mpg.workflows.assistant.image_scheduler import ImageScheduler
from mpg.workflows.assistant.preparation_scheduler import PreparationScheduler
from mpg.workflows.assistant.supervisor import WorkerSpec, WorkerSupervisor
from mpg.workflows.events import ResultReady, Suggested
from mpg.workflows.requests import PreviewRequest, VisiblePoints
from mpg.workflows.settings import can_train, get_voxel_size

PREVIEW_WORKER = WorkerSpec(
    "preview", "mpg.workflows.assistant.entry_points:run_preview_worker", "The preview", niceness=5
)


class PreviewScheduler:
    """Requests a prediction pass over the prepared scans whenever the last one is outdated."""

    def __init__(
        self, project: Project, preparation: PreparationScheduler, images: ImageScheduler
    ) -> None:
        # A damaged cache can crash the preview in any way, so a retry verifies the cache first.
        self.supervisor = WorkerSupervisor(PREVIEW_WORKER, before_retry=preparation.invalidate_all)
        self.progress: Progress | None = None  # of the current pass, if it is a long one
        self._project, self._preparation, self._images = project, preparation, images
        self._visible_points: VisiblePoints | None = None
        self._has_queued_pass = False
        self.supervisor.schedule()

    @property
    def is_idle(self) -> bool:
        """Whether no pass is running or due."""
        is_due = self.supervisor.needs_request or self._has_queued_pass
        return not ((is_due and self._project.scans) or self.supervisor.is_busy)

    def queue_pass(self) -> None:
        """Schedule a pass after the current one, which `supervisor.schedule` would interrupt."""
        self._has_queued_pass = True

    def set_visible_points(self, visible_points: VisiblePoints) -> None:
        """Give the blocks of `visible_points` priority, in the current pass too."""
        self._visible_points = visible_points
        worker = self.supervisor.worker
        if worker is not None and worker.is_running:
            worker.send_state(visible_points)

    def poll(self) -> list[Event]:
        """Return the worker's new events, except `Progress`, which updates `progress`."""
        events = []
        for event in self.supervisor.poll():
            if isinstance(event, Progress):
                self.progress = event
            else:
                events.append(event)
        if not self.supervisor.is_busy:
            self.progress = None
            if self._has_queued_pass:
                self._has_queued_pass = False
                self.supervisor.schedule()
        return events

    def request_pass(
        self, visible_scan_ids: Sequence[int], *, has_uncommitted_events: bool
    ) -> list[Event]:
        """Interrupt an outdated pass, and submit the next one as soon as that is possible.

        A request must name the results of the previous one, so it waits until they are committed.
        Returns the events that remove predictions for which there are no longer enough labels.
        """
        project, pending_ids = self._project, self._preparation.pending_ids
        if not (self.supervisor.needs_request and project.scans):
            return []
        self._ensure_process().interrupt()
        # A prediction from only some of the labels would be recorded as one from all of them.
        has_unprepared_labels = not pending_ids.isdisjoint(project.history.labels)
        if self.supervisor.is_busy or has_uncommitted_events or has_unprepared_labels:
            return []
        snapshot = project.snapshot(examples_only=True)
        scan_ids: tuple[int, ...] = ()
        if get_voxel_size(snapshot) is not None:
            scan_ids = self._preparation.order_ready_ids(visible_scan_ids)
        request = PreviewRequest(snapshot, scan_ids, self._images.is_enabled, self._images.revision)
        self.supervisor.submit(request, is_partial=bool(pending_ids))
        if can_train(snapshot) or snapshot.locked_class_ids:
            return []
        return _create_removal_events(snapshot)

    def _ensure_process(self) -> Worker:
        """Return the worker process, starting it early so that its imports overlap preparation."""
        previous_worker = self.supervisor.worker
        worker = self.supervisor.ensure_process()
        if worker is not previous_worker:
            worker.send_state(self._visible_points)
        return worker


def _create_removal_events(snapshot: Snapshot) -> list[Event]:
    """Return events that remove the suggestions, and the predictions of scans that are not done."""
    source = PREVIEW_WORKER.name
    events: list[Event] = [
        ResultReady(scan.id, "prediction", None, source=source)
        for scan in snapshot.scans
        if scan.prediction_name and not scan.is_done
    ]
    if events:
        events.append(Suggested(snapshot.revision, (), (), {}, source=source))
    return events

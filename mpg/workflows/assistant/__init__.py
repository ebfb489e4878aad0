"""The scheduler of an open project's background work: scans, images, preview and training."""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import replace

from mpg.jobs import Worker
from mpg.progress import Event, Progress
from mpg.project import ChangeKind, Project, ProjectChange
from mpg.project.changes import merge_changes
from mpg.project.cleanup import describe_lost_results
from mpg.project.revisions import find_equivalent_revisions
from mpg.workflows.assistant.commit_queue import CommitQueue
from mpg.workflows.assistant.image_scheduler import ImageScheduler
from mpg.workflows.assistant.preparation_scheduler import PreparationScheduler
from mpg.workflows.assistant.preview_scheduler import PreviewScheduler
from mpg.workflows.assistant.supervisor import WorkerSpec, WorkerSupervisor
from mpg.workflows.dense_labels import collect_dense_labels
from mpg.workflows.events import Notice, ResultReady, ScanPrepared, TrainingFinished
from mpg.workflows.requests import (
    DEFAULT_TRAINING_OPTIONS,
    TrainingOptions,
    TrainingRequest,
    VisiblePoints,
)
from mpg.workflows.settings import can_train, check_trainable, get_trained_revision

AUTO_TRAIN_DELAY = 15.0  # seconds without an edit before training starts automatically
TRAINING_WORKER = WorkerSpec(
    "training",
    "mpg.workflows.assistant.entry_points:run_training_worker",
    "Training",
    niceness=15,
    retries_on_failure=False,
)
_USER_EDIT_KINDS = ChangeKind.LABELS | ChangeKind.CLASSES | ChangeKind.SCANS


class Assistant:
    """Keeps a project's predictions up to date, using worker processes. Only `close` blocks.

    Call `poll` a few dozen times per second, on the thread that edits the project. The assistant
    observes the project, so changes need not be reported to it.
    """

    def __init__(
        self,
        project: Project,
        *,
        auto_train: bool = True,
        options: TrainingOptions = DEFAULT_TRAINING_OPTIONS,
    ) -> None:
        self.project = project
        self._auto_train, self._options = auto_train, options
        self._visible_scan_ids: tuple[int, ...] = ()
        self._preparation = PreparationScheduler(project)
        self._images = ImageScheduler(project, self._preparation, options)
        self._preview = PreviewScheduler(project, self._preparation, self._images)
        self._training = WorkerSupervisor(TRAINING_WORKER)
        self._supervisors = (
            self._preparation.supervisor,
            self._images.supervisor,
            self._preview.supervisor,
            self._training,
        )
        self._commit_queue = CommitQueue(project)
        if project.lost_results:
            self._commit_queue.add_events([Notice(describe_lost_results(project.lost_results))])
        self._attempted_revision: int | None = project.revision  # not to train on automatically
        self._last_edit_time = time.monotonic()
        self._is_auto_train_paused = self._is_automatic_run = False
        self._audit_phase = _get_audit_phase(project)
        self._unhandled_changes: deque[ProjectChange] = deque()
        project.add_observer(self._unhandled_changes.append)

    @property
    def auto_train(self) -> bool:
        """Whether training starts after `AUTO_TRAIN_DELAY` seconds without an edit."""
        return self._auto_train

    @property
    def options(self) -> TrainingOptions:
        """The options of the next training run."""
        return self._options

    @property
    def visible_scan_ids(self) -> tuple[int, ...]:
        """The scans on screen, which every worker processes first."""
        return self._visible_scan_ids

    @property
    def preview_progress(self) -> Progress | None:
        """The progress of the current preview pass, if it is a long one."""
        return self._preview.progress

    @property
    def image_progress(self) -> Progress | None:
        """The progress of the image features, or of the download of their encoder."""
        return self._images.progress

    @property
    def is_training(self) -> bool:
        """Whether a training run is in progress."""
        return self._training.is_busy

    @property
    def is_preparing(self) -> bool:
        """Whether scans are being prepared."""
        return self._preparation.supervisor.is_busy

    @property
    def is_idle(self) -> bool:
        """Whether the last `poll` left no work running, pending or uncommitted."""
        has_work = self._preparation.pending_ids or self.is_training or self._commit_queue
        return self._preview.is_idle and self._images.is_idle and not has_work

    @property
    def preview_worker(self) -> Worker | None:
        """The latest preview process, which may have exited."""
        return self._preview.supervisor.worker

    @property
    def training_worker(self) -> Worker | None:
        """The latest training process, which may have exited."""
        return self._training.worker

    @property
    def workers(self) -> list[Worker]:
        """The latest process of each kind of worker that has been started."""
        return [supervisor.worker for supervisor in self._supervisors if supervisor.worker]

    def set_auto_train(self, auto_train: bool) -> None:
        """Enable or disable automatic training. A run in progress continues."""
        self._auto_train = auto_train

    def set_auto_train_paused(self, is_paused: bool) -> None:
        """Pause or resume automatic training. Pausing stops an automatic run, to restart later."""
        if is_paused != self._is_auto_train_paused:
            self._is_auto_train_paused, self._last_edit_time = is_paused, time.monotonic()
            if is_paused and self._is_automatic_run and self.is_training:
                self._training.cancel()
                self._attempted_revision = None

    def is_scan_prepared(self, scan_id: int) -> bool:
        """Return whether the scan's voxels and features are cached, so that opening is fast."""
        return scan_id in self._preparation.ready_ids

    def set_options(self, options: TrainingOptions) -> None:
        """Set the options of later training runs."""
        self._options = options

    def set_visible_scans(self, scan_ids: Iterable[int]) -> None:
        """Give the scans `scan_ids` priority. A change restarts the current preview pass."""
        previous_ids, self._visible_scan_ids = self._visible_scan_ids, tuple(scan_ids)
        if self._visible_scan_ids != previous_ids and self._preview.supervisor.is_busy:
            self._preview.supervisor.schedule()

    def set_visible_points(self, visible_points: VisiblePoints) -> None:
        """Give the blocks of `visible_points` priority in the preview, in the current pass too."""
        self._preview.set_visible_points(visible_points)
        self._images.set_visible_points(visible_points)

    def train(self, *, afresh: bool = False, preserve_audits: bool = False) -> None:
        """Start training on the current labels, from the last model or checkpoint unless `afresh`.

        With `preserve_audits`, the gate gets no audit that could still estimate the accuracy.
        Raises `LabelError` if an audit is open or fewer than two classes have labels.
        """
        self.project.check_no_open_audit()
        snapshot = self.project.snapshot(examples_only=True)
        check_trainable(snapshot)
        if preserve_audits:
            used_audits = tuple(audit for audit in snapshot.audits if audit.is_used_for_gate)
            snapshot = replace(snapshot, audits=used_audits)
        self._handle_project_changes()
        self._training.cancel()
        self._attempted_revision, self._is_automatic_run = snapshot.revision, False
        dense_labels = collect_dense_labels(self.project)
        request = TrainingRequest(
            snapshot, self._options, afresh, self._visible_scan_ids, dense_labels
        )
        self._training.submit(request)

    def cancel_training(self) -> None:
        """Kill the training run, and start no automatic one until the labels change."""
        if self._training.worker is not None:
            self._training.cancel()
            self._attempted_revision = self.project.revision

    def poll(self) -> list[Event]:
        """Commit the workers' results, submit new requests, and return the workers' events."""
        self._handle_project_changes()
        self._commit_queue.add_events(self._poll_preparation())
        self._commit_queue.add_events(self._images.poll(self._options, self._visible_scan_ids))
        self._commit_queue.add_events(self._training.poll())
        self._commit_queue.add_events(self._preview.poll())

        events = self._commit_queue.commit_batch()
        if self._images.start_revision_if_due(events):
            self._preview.queue_pass()
        if any(map(_invalidates_preview, events)):
            self._preview.supervisor.schedule()
        self._handle_project_changes()  # a committed voxel plan may have invalidated scans

        removal_events = self._preview.request_pass(
            self._visible_scan_ids, has_uncommitted_events=bool(self._commit_queue)
        )
        self._commit_queue.add_events(removal_events)
        self._train_if_due()
        return events

    def close(self) -> None:
        """Stop observing the project, kill the workers and wait until they have exited."""
        self.project.remove_observer(self._unhandled_changes.append)
        for supervisor in self._supervisors:
            supervisor.close()

    def _handle_project_changes(self) -> None:
        """Reschedule the workers for the changes that the project has reported."""
        if not (changes := self._unhandled_changes):
            return
        change = merge_changes([changes.popleft() for _ in range(len(changes))])
        if self._preparation.apply_changes(change.scan_ids):
            self._preview.supervisor.schedule()
            if self.is_training:
                self._training.cancel()
                self._attempted_revision = None
                notice = Notice("Training has stopped, as the voxels have changed.")
                self._commit_queue.add_events([notice])
        previous_phase, self._audit_phase = self._audit_phase, _get_audit_phase(self.project)
        if change.kinds & _USER_EDIT_KINDS or self._audit_phase != previous_phase:
            self._last_edit_time = time.monotonic()
            self._preview.supervisor.schedule()
            for supervisor in self._supervisors:
                supervisor.resume()

    def _poll_preparation(self) -> list[Event]:
        """Return the preparation worker's events, and schedule the preview of new ready scans."""
        pending_count = len(self._preparation.pending_ids)
        events = self._preparation.poll(self._visible_scan_ids)
        if len(self._preparation.pending_ids) != pending_count:
            # Interrupting for each prepared scan would cancel every pass before it stores a result.
            self._preview.queue_pass()
        prepared_ids = {event.scan_id for event in events if isinstance(event, ScanPrepared)}
        if not prepared_ids.isdisjoint(self._visible_scan_ids):
            self._preview.supervisor.schedule()
        return events

    def _train_if_due(self) -> None:
        """Start automatic training if the labels are new and `AUTO_TRAIN_DELAY` has passed."""
        revision = self.project.revision
        has_paused = time.monotonic() - self._last_edit_time > AUTO_TRAIN_DELAY
        is_new = revision not in (self._attempted_revision, get_trained_revision(self.project))
        is_busy = self.is_training or self.is_preparing or not self._images.is_idle
        is_blocked = is_busy or self._is_auto_train_paused or self.project.open_audit
        if self._auto_train and has_paused and is_new and not is_blocked:
            self._attempted_revision = revision
            snapshot = self.project.snapshot(examples_only=True)
            # Strokes alone start no further run, which would change points that they did not touch.
            revisions = find_equivalent_revisions(self.project.history.undo_stack)
            has_only_strokes = get_trained_revision(snapshot) in revisions
            if any(snapshot.labels.values()) and can_train(snapshot) and not has_only_strokes:
                self.train(preserve_audits=True)  # only explicit training may consume audits
                self._is_automatic_run = True


def _get_audit_phase(project: Project) -> tuple[int, bool]:
    """Return a key that changes when an audit begins or ends, but not with each answer."""
    return len(project.audit_table.audits), project.open_audit is None


def _invalidates_preview(event: Event) -> bool:
    """Return whether `event` ends a run, brings evidence or removes a result, and needs a pass."""
    if isinstance(event, TrainingFinished):
        return True
    return isinstance(event, ResultReady) and (event.kind == "evidence" or event.name is None)

"""An open project and its background assistant, with Qt signals for their changes."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from PySide6.QtCore import QObject, QTimer, Signal

from mpg.project import ChangeKind, LabelClass, Project, ProjectChange, Snapshot
from mpg.workflows.assistant import Assistant
from mpg.workflows.events import Failed, GateDecided, Notice, Progress
from mpg.workflows.requests import TrainingOptions, VisiblePoints
from mpg.workflows.settings import (
    IMAGE_FEATURES_KEY,
    are_image_features_enabled,
    read_inherited_class_ids,
)
from mpg_annotator.tasks.executors import TaskManager

POLL_MILLISECONDS = 15
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Message:
    """A notification for the user. A warning stays on screen until it is dismissed."""

    text: str
    is_warning: bool = False


@dataclass(frozen=True)
class LabelCounts:
    """The numbers of clicked and of labelled points, by class id."""

    clicks: Counter[int]
    labels: Counter[int]  # points with a label of any origin, clicks included


class Session(QObject):
    """Observes a project, turns its changes into signals, and is the only caller of `Assistant`.

    A change to only the settings named in `ignored_settings` causes no snapshot and no signal.
    """

    edited = Signal()  # labels or classes
    scheme_changed = Signal()
    scans_changed = Signal()
    snapshot_changed = Signal()  # any of those, or a change to results, audits or settings
    event_received = Signal(object)  # an `Event` from the assistant
    training_started = Signal()  # on request or automatically
    polled = Signal()  # the assistant may have started or stopped a worker
    message_posted = Signal(Message)

    def __init__(
        self, project: Project, *, auto_train: bool, ignored_settings: Collection[str] = ()
    ) -> None:
        super().__init__()
        self.project = project
        self.assistant = Assistant(project, auto_train=auto_train)
        self.tasks = TaskManager(self)
        self.snapshot: Snapshot = project.snapshot()
        self._ignored_settings = ignored_settings
        self._inherited_class_ids: set[int] | None = None  # cached for `snapshot`
        self._was_training = False
        self._timer = QTimer(self, interval=POLL_MILLISECONDS)
        self._timer.timeout.connect(self._poll_assistant)
        self._timer.start()
        project.add_observer(self._on_project_changed)

    def show_message(self, text: str) -> None:
        """Post a notification that disappears by itself."""
        self.message_posted.emit(Message(text))

    def show_warning(self, text: str) -> None:
        """Post a notification that stays until it is dismissed."""
        self.message_posted.emit(Message(text, is_warning=True))

    def close(self) -> None:
        """Stop the workers and tasks, and close the project."""
        self._timer.stop()
        self.project.remove_observer(self._on_project_changed)
        self.assistant.close()
        self.tasks.close()
        self.project.close()

    # Project

    def count_labels(self, scan_id: int | None = None) -> LabelCounts:
        """Count the clicks and labels of each class in one scan or, with None, in all scans."""
        labels_by_scan = self.snapshot.labels
        scan_labels = labels_by_scan.values() if scan_id is None else [labels_by_scan[scan_id]]
        labelled = list(filter(len, scan_labels))
        return LabelCounts(
            sum((labels.clicks.class_counts for labels in labelled), Counter()),
            sum((labels.class_counts for labels in labelled), Counter()),
        )

    def find_unlabelled_classes(self) -> list[LabelClass]:
        """Return the classes that cannot be predicted: no label or starting model has them."""
        if self._inherited_class_ids is None:
            self._inherited_class_ids = read_inherited_class_ids(self.snapshot)
        known_ids = self._inherited_class_ids | set(self.count_labels().labels)
        scheme = self.project.scheme
        return [label_class for label_class in scheme if label_class.id not in known_ids]

    def _on_project_changed(self, change: ProjectChange) -> None:
        """Take a new snapshot, and emit the signals for whatever differs from the previous one."""
        if change.kinds == ChangeKind.SETTINGS and not self._have_settings_changed():
            return
        previous, current = self.snapshot, self.project.snapshot()
        self.snapshot, self._inherited_class_ids = current, None
        if _get_scan_list_key(previous) != _get_scan_list_key(current):
            self.scans_changed.emit()
        if previous.scheme != current.scheme:
            self.scheme_changed.emit()
        if previous.revision != current.revision:
            self.edited.emit()
        self.snapshot_changed.emit()

    def _have_settings_changed(self) -> bool:
        """Return whether any setting that is not ignored differs from the snapshot's."""
        previous, current = self.snapshot.settings, self.project.settings
        names = {*previous, *current}.difference(self._ignored_settings)
        return any(previous.get(name) != current.get(name) for name in names)

    # Assistant

    @property
    def is_training(self) -> bool:
        return self.assistant.is_training

    @property
    def is_preparing(self) -> bool:
        return self.assistant.is_preparing

    @property
    def auto_train(self) -> bool:
        return self.assistant.auto_train

    @property
    def training_options(self) -> TrainingOptions:
        return self.assistant.options

    @property
    def preview_progress(self) -> Progress | None:
        """The progress of the preview's current pass, if that is a long one."""
        return self.assistant.preview_progress

    @property
    def image_progress(self) -> Progress | None:
        """The progress of the image features, while they are being computed."""
        return self.assistant.image_progress

    @property
    def uses_image_features(self) -> bool:
        return are_image_features_enabled(self.project, self.assistant.options)

    def set_image_features(self, enabled: bool) -> None:
        """Switch image features on or off for this project, which relabels its scans."""
        self.project.set_setting(IMAGE_FEATURES_KEY, enabled)
        self.update_training_options(image_features="auto")

    def start_training(self, *, afresh: bool = False) -> None:
        """Start or restart training. With `afresh`, the last model and checkpoint are ignored."""
        self.assistant.train(afresh=afresh)
        self._was_training = False  # A restart is a new run.
        self._emit_worker_state()

    def cancel_training(self) -> None:
        """Stop the training worker, if it is running."""
        self.assistant.cancel_training()
        self._emit_worker_state()

    def set_auto_train(self, enabled: bool) -> None:
        """Set whether training starts automatically when the user stops editing."""
        self.assistant.set_auto_train(enabled)

    def set_auto_train_paused(self, is_paused: bool) -> None:
        """Pause or resume automatic training, without changing `auto_train`."""
        self.assistant.set_auto_train_paused(is_paused)

    def is_scan_prepared(self, scan_id: int) -> bool:
        """Return whether the scan's working set is cached, so that opening it builds nothing."""
        return self.assistant.is_scan_prepared(scan_id)

    def update_training_options(self, **changes: Any) -> None:
        """Change the named fields of `TrainingOptions` for later runs."""
        self.assistant.set_options(replace(self.assistant.options, **changes))

    def set_visible_scans(self, scan_ids: Sequence[int]) -> None:
        """Set the scans that the workers process first."""
        self.assistant.set_visible_scans(scan_ids)

    def set_visible_points(self, visible_points: VisiblePoints) -> None:
        """Set the points that the preview labels first."""
        self.assistant.set_visible_points(visible_points)

    def _poll_assistant(self) -> None:
        """Poll the assistant, post its failures and notices, and forward all its events."""
        for event in self.assistant.poll():
            if isinstance(event, Failed):
                log.error("%s\n%s", event.message, event.details)
                self.show_warning(event.message)
            elif isinstance(event, Notice):
                self.show_message(event.text)
            elif isinstance(event, GateDecided) and event.consumed_audit_ids:
                self.show_message(
                    "Your audit answers chose how MPG trains. Audit again before you deliver."
                )
            self.event_received.emit(event)
        self._emit_worker_state()

    def _emit_worker_state(self) -> None:
        """Emit `training_started` if a run has begun since the last call, and then `polled`."""
        was_training, self._was_training = self._was_training, self.is_training
        if self._was_training and not was_training:
            self.training_started.emit()
        self.polled.emit()


def _get_scan_list_key(snapshot: Snapshot) -> list[object]:
    """Return a value that changes with the list of scans, but not with their results."""
    return [(scan.id, scan.path, scan.orientation, scan.is_done) for scan in snapshot.scans]

"""The controls of MPG training, and its progress and status."""

from PySide6.QtCore import QObject, Signal

from mpg.progress import Event
from mpg.workflows.events import (
    Failed,
    Progress,
    TrainingFinished,
    TrainingStarted,
    TrainingStep,
)
from mpg.workflows.requests import Effort
from mpg.workflows.settings import find_last_model, find_last_network, get_trained_revision
from mpg_annotator.model.controllers.scene import Scene
from mpg_annotator.model.session import Session


class TrainingController(QObject):
    """Starts and stops training, and collects the events that the Training panel shows."""

    changed = Signal()

    def __init__(self, session: Session, scene: Scene) -> None:
        super().__init__(session)
        self._session, self._scene = session, scene
        self.start_event: TrainingStarted | None = None
        self.steps: list[TrainingStep] = []
        self.failure_message = ""  # why the last run ended early, if it did
        self.background_progress: Progress | None = None  # of work other than training steps
        self._was_running = False
        session.event_received.connect(self._handle_event)
        session.training_started.connect(self._on_training_started)
        session.polled.connect(self._on_assistant_polled)
        session.edited.connect(self.changed)
        scene.display_changed.connect(self._update_thresholds)
        self._update_thresholds()

    @property
    def effort(self) -> Effort:
        return self._session.training_options.effort

    @property
    def is_running(self) -> bool:
        return self._session.is_training

    @property
    def is_automatic(self) -> bool:
        return self._session.auto_train

    @property
    def has_model(self) -> bool:
        return find_last_model(self._session.project) is not None

    @property
    def is_up_to_date(self) -> bool:
        """Whether the last model was trained on the current labels and classes."""
        return get_trained_revision(self._session.project) == self._session.project.revision

    @property
    def fraction_done(self) -> float:
        return self.steps[-1].step / self.steps[-1].steps if self.steps else 0.0

    @property
    def status_text(self) -> str:
        """A summary of the training state for the user."""
        step = self.steps[-1] if self.steps else None
        if self.is_running and step and step.step < step.steps:
            return f"Stage {step.stage} of 2, {_format_duration(step.seconds_left)} left"
        if self.is_running and self.background_progress:
            return self.background_progress.task
        if self.is_running:
            return "Finishing" if step else "Starting"
        if self.failure_message:
            return f"{self.failure_message} The last good result is kept; train again to resume."
        if not self.has_model:
            return "Not trained yet: the live preview labels the view."
        return (
            "Trained on all your labels."
            if self.is_up_to_date
            else "There are new labels to learn."
        )

    @property
    def gain_text(self) -> str:
        """What the last network gained on held-out labels; empty if there is none to report."""
        directory = find_last_network(self._session.project)
        if self.is_running or directory is None:
            return ""
        from mpg.workflows.model_store import load_holdout_score  # slow to import

        if score := load_holdout_score(directory):
            return score.describe_gain()
        return (
            "With about 200 clicks or 30 strokes, training tests itself on some and reports here."
        )

    def start_training(self, *, afresh: bool = False) -> None:
        """Start training. With `afresh`, the last model and checkpoint are ignored."""
        self._session.start_training(afresh=afresh)

    def stop_training(self) -> None:
        """Stop the running training, if any."""
        self._session.cancel_training()

    def set_automatic(self, automatic: bool) -> None:
        """Set whether training starts automatically when the user stops editing."""
        self._session.set_auto_train(automatic)
        self.changed.emit()

    def set_image_features(self, enabled: bool) -> None:
        """Set whether the preview and training use image features."""
        self._session.set_image_features(enabled)
        self.changed.emit()

    def set_effort(self, effort: Effort) -> None:
        """Set the effort preset of later runs."""
        self._session.update_training_options(effort=effort)
        self.changed.emit()

    def _on_training_started(self) -> None:
        """Discard the steps and the failure of the previous run."""
        self.steps, self.failure_message = [], ""
        self.changed.emit()

    def _on_assistant_polled(self) -> None:
        """Clear finished background progress, and emit `changed` if `is_running` changed."""
        if self.background_progress and not (self.is_running or self._session.is_preparing):
            self.background_progress = None
        if self.is_running != self._was_running:
            self._was_running = self.is_running
            self.changed.emit()

    def _update_thresholds(self) -> None:
        """Make the next run use the PPF and PLF thresholds that the overlays display."""
        display = self._scene.display
        self._session.update_training_options(
            ppf_threshold=display.ppf_threshold,
            plf_entropy_limit=display.plf_entropy_limit,
        )

    def _handle_event(self, event: Event) -> None:
        """Record the assistant's events about training and progress."""
        match event:
            case TrainingStarted():
                if event.notice and self.start_event is None:
                    self._session.show_warning(event.notice)
                self.start_event = event
            case TrainingStep():
                self.steps.append(event)
                self.background_progress = None
            case Progress(done=done, total=total):
                self.background_progress = event if done < total else None
            case TrainingFinished():
                self._session.show_message("MPG has finished training.")
            case Failed(message, scan_id=None, source="training"):
                self.failure_message = message
            case _:
                return
        self.changed.emit()


def _format_duration(seconds: float) -> str:
    """Format a duration in seconds, minutes or hours, rounded for display."""
    if seconds < 90:
        return f"{max(round(seconds / 5) * 5, 5)} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"

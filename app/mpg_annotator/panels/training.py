"""The panel that shows the state of MPG training."""

from typing import TYPE_CHECKING

from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QProgressBar, QWidget

from mpg_annotator.interfaces import ActionId, PanelHost
from mpg_annotator.tasks.executors import SerialExecutor
from mpg_annotator.widgets import controls

if TYPE_CHECKING:
    from mpg_annotator.widgets.training_plots import TrainingPlots


EFFORTS = (
    ("Standard: minutes on a CPU", "standard"),
    ("Thorough: for a GPU", "thorough"),
    ("As in the paper: GPU-hours", "paper"),
)


def _import_plots() -> type["TrainingPlots"]:
    """Import and return the `TrainingPlots` class.

    Call this on a worker thread, because importing pyqtgraph would block the window for 0.1 s.
    """
    from mpg_annotator.widgets.training_plots import TrainingPlots

    return TrainingPlots


class TrainingPanel(QWidget):
    """Shows the training status, device, effort setting and plots."""

    def __init__(self, host: PanelHost) -> None:
        super().__init__()
        self._training = host.workspace.training
        self.status_label = controls.create_label(wrap=True)
        self.gain_label = controls.create_label(wrap=True)
        self.device_label = controls.create_label(style="muted", wrap=True)
        self.notice_label = controls.create_label(style="warning", wrap=True)
        self._progress_bar = QProgressBar(textVisible=False)
        self._effort_combo = controls.ValueComboBox(self._training.set_effort)
        self.plots: TrainingPlots | None = None
        self._executor = SerialExecutor(self)
        self._layout = controls.create_column(
            self,
            controls.create_label("MPG", "heading"),
            self.status_label,
            self._progress_bar,
            self.gain_label,
            self.device_label,
            self.notice_label,
            self._effort_combo,
            controls.create_check_box(host.action_registry.get_action(ActionId.AUTO_TRAIN)),
            controls.create_check_box(host.action_registry.get_action(ActionId.IMAGE_FEATURES)),
            None,
        )
        self._training.changed.connect(self._update_widgets)
        host.closed.connect(self._executor.close)
        self._update_widgets()

    def showEvent(self, event: QShowEvent) -> None:
        """Update the score and the plots, which are not shown while the panel is hidden."""
        self._update_widgets()

    def _update_widgets(self) -> None:
        """Show the training controller's state, and load the plots when first needed."""
        training, start_event = self._training, self._training.start_event
        self.status_label.setText(training.status_text)
        if self.isVisible():  # Reading the score imports SciPy, which would delay the first frame.
            self.gain_label.setText(training.gain_text)
        self.device_label.setText(f"Device: {start_event.device}" if start_event else "")
        self.notice_label.setText((start_event.notice or "") if start_event else "")
        for label in (self.gain_label, self.device_label, self.notice_label):
            label.setVisible(bool(label.text()))
        self._effort_combo.set_options(EFFORTS, training.effort)
        self._progress_bar.setVisible(training.is_running)
        self._progress_bar.setValue(round(100 * training.fraction_done))
        if not self.isVisible():
            return
        if self.plots is not None:
            self.plots.set_steps(training.steps)
        elif training.steps and not self._executor.is_busy:
            self._executor.submit(_import_plots, lambda plots_class: self._add_plots(plots_class()))

    def _add_plots(self, plots: "TrainingPlots") -> None:
        """Insert `plots` below the settings and draw the steps so far."""
        self.plots = plots
        self._layout.insertWidget(self._layout.count() - 1, plots, 20)
        self._update_widgets()

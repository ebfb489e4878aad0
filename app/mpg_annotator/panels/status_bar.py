"""The status bar below the 3D view."""

from PySide6.QtCore import Qt, QTimer
from PySide6.QtWidgets import QProgressBar, QSizePolicy, QStatusBar

from mpg.progress import Progress
from mpg_annotator.interfaces import PanelHost
from mpg_annotator.model.hints import get_status_hint
from mpg_annotator.theme import get_icon
from mpg_annotator.widgets import controls

STATUS_INTERVAL_MILLISECONDS = 200
MAX_TASK_TEXT_PIXELS = 300


class StatusBar(QStatusBar):
    """Shows a hint for the next step on the left, and background progress on the right."""

    def __init__(self, host: PanelHost) -> None:
        super().__init__(sizeGripEnabled=False)
        self._host, self._workspace = host, host.workspace
        self.hint_label = controls.create_label()
        self.hint_label.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
        self.task_label = controls.create_label(style="muted")
        self._progress_bar = QProgressBar(textVisible=False)
        self._progress_bar.setFixedWidth(130)
        self.cancel_button = controls.create_button(
            "Cancel", self._workspace.session.tasks.cancel_all, "small"
        )
        hint_icon = controls.create_label()
        hint_icon.setPixmap(get_icon("lightbulb-on-outline", "accent").pixmap(18, 18))
        hint_icon.setContentsMargins(8, 3, 0, 3)
        self.addWidget(hint_icon)
        self.addWidget(self.hint_label, 1)
        for widget in (self.task_label, self._progress_bar, self.cancel_button):
            self.addPermanentWidget(widget)
        self.setContentsMargins(0, 0, 8, 0)
        self.timer = QTimer(self, interval=STATUS_INTERVAL_MILLISECONDS)
        self.timer.timeout.connect(self._update_widgets)
        self.timer.start()
        self._update_widgets()

    def _get_progress(self) -> Progress | None:
        """Return the progress to show: the current task's, else that of a background worker."""
        session, training = self._workspace.session, self._workspace.training
        if task := session.tasks.current_task:
            return task.progress
        if training.is_running:
            return Progress(f"Training: {training.status_text}", training.fraction_done, 1)
        return training.background_progress or session.image_progress or session.preview_progress

    def _update_widgets(self) -> None:
        """Update the hint, the progress bar and the Cancel button from the model."""
        tool_hint = self._host.viewer.input_overlay.tool.format_hint()
        self.hint_label.setText(get_status_hint(self._workspace, tool_hint))
        progress = self._get_progress()
        task_text = self.fontMetrics().elidedText(
            progress.task if progress else "", Qt.TextElideMode.ElideMiddle, MAX_TASK_TEXT_PIXELS
        )
        self.task_label.setText(task_text)
        self._progress_bar.setVisible(progress is not None)
        self.cancel_button.setVisible(self._workspace.session.tasks.current_task is not None)
        if progress:
            self._progress_bar.setValue(round(100 * progress.done / (progress.total or 1)))

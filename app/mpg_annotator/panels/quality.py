"""The panel of accuracy, confidence and the pseudo-label gate, and the audit's question card."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import QPainter, QPaintEvent
from PySide6.QtWidgets import QWidget

from mpg.project import NO_CLASS, LabelClass, Snapshot
from mpg.workflows.settings import get_last_gate
from mpg_annotator.interfaces import ActionId, PanelHost
from mpg_annotator.key_names import format_shortcut
from mpg_annotator.model.controllers.audit import AuditMistake
from mpg_annotator.model.workspace import Workspace
from mpg_annotator.tasks.executors import SerialExecutor
from mpg_annotator.theme import get_colour
from mpg_annotator.widgets import controls

if TYPE_CHECKING:
    from mpg_annotator.model.controllers.quality import QualitySummary


QUESTION_COUNTS = (50, 100, 200, 500, 1000)
MAX_VISIBLE_MISTAKES = 3
PSEUDO_LABEL_EXPLANATION = (
    "MPG also learns from its own guesses, if they pass a filter.\n"
    "PPF keeps points that closely resemble the average of a class.\n"
    "PLF keeps points that the first model labels alike from two views, without doubt."
)
NO_GATE_MESSAGE = "Press Train after an audit, and your answers will test how far to trust them."


def _summarise_quality(snapshot: Snapshot) -> "QualitySummary":
    """Return `summarise_quality(snapshot)`, importing its slow module on the calling thread."""
    from mpg_annotator.model.controllers.quality import summarise_quality

    return summarise_quality(snapshot)


class QualityPanel(QWidget):
    """Shows the audited accuracy, precision and recall, the confidence histogram and the gate."""

    def __init__(self, host: PanelHost) -> None:
        super().__init__()
        self._session, audit_controller = host.workspace.session, host.workspace.audit
        self._summarised_snapshot: Snapshot | None = None
        self._is_current_tab = False
        self._executor = SerialExecutor(self)
        self.accuracy_label, self.confidence_label, self.gate_label = (
            controls.create_label(wrap=True) for _ in range(3)
        )
        self.histogram = Histogram()
        self.class_list = controls.ItemListView(_describe_class_row, line_count=3)
        self._mistakes_heading = controls.create_section_heading("")
        self.mistake_list = controls.ItemListView(_describe_mistake)
        self.mistake_list.clicked.connect(
            lambda index: audit_controller.show_mistake(self.mistake_list.items[index.row()])
        )
        for widget in (self.class_list, self._mistakes_heading, self.mistake_list):
            widget.hide()
        self._count_combo = controls.ValueComboBox(audit_controller.set_question_count)
        self._count_combo.set_options(
            [(f"{count:,} points", count) for count in QUESTION_COUNTS],
            audit_controller.question_count,
        )
        self.start_button = controls.create_button("", audit_controller.show_next_question)
        self.end_button = controls.create_button("End audit", audit_controller.end_audit)
        layout = controls.create_column(
            self,
            controls.create_label("Accuracy", "heading"),
            self.accuracy_label,
            controls.create_row(self.start_button, self._count_combo, self.end_button),
            self.class_list,
            self._mistakes_heading,
            self.mistake_list,
            controls.create_section_heading("Confidence"),
            self.histogram,
            self.confidence_label,
            controls.create_section_heading("Pseudo-labels"),
            controls.create_label(PSEUDO_LABEL_EXPLANATION, "muted", wrap=True),
            self.gate_label,
            None,
            controls.create_button(
                "Write a report…", host.action_registry.get_action(ActionId.REPORT).trigger
            ),
        )
        layout.setStretchFactor(self.class_list, 20)
        self._session.snapshot_changed.connect(self._update_widgets)
        host.docks["Quality"].visibilityChanged.connect(self._on_visibility_changed)
        host.closed.connect(self._executor.close)

    def _on_visibility_changed(self, is_current_tab: bool) -> None:
        """Record whether this tab is in front. `isVisible` is true even behind another tab."""
        self._is_current_tab = is_current_tab
        self._update_widgets()

    def _update_widgets(self) -> None:
        """Summarise a new snapshot in the background, if this is the current tab."""
        snapshot = self._session.snapshot
        if not self._is_current_tab or snapshot is self._summarised_snapshot:
            return
        self._summarised_snapshot, is_auditing = snapshot, snapshot.open_audit is not None
        self.start_button.setText("Resume (U)" if is_auditing else "Audit (U)")
        self._count_combo.setVisible(not is_auditing)
        self.end_button.setVisible(is_auditing)
        gate_decision = get_last_gate(snapshot)
        self.gate_label.setText(
            gate_decision.describe_decision(snapshot.scheme) if gate_decision else NO_GATE_MESSAGE
        )
        self._executor.replace_pending(partial(_summarise_quality, snapshot), self._show_summary)

    def _show_summary(self, summary: "QualitySummary") -> None:
        """Show the accuracy, the per-class metrics, the mistakes and the histogram of `summary`."""
        self.accuracy_label.setText(summary.accuracy_text)
        self.confidence_label.setText(summary.confidence_text)
        self.class_list.set_items(summary.class_rows)
        self.class_list.setVisible(bool(summary.class_rows))
        self.class_list.setMinimumHeight(2 * max(self.class_list.sizeHintForRow(0), 0))
        self.histogram.set_fractions(summary.histogram)
        mistake_count = len(summary.mistakes)
        self._mistakes_heading.setText(f"Mistakes that audits found ({mistake_count:,})")
        self.mistake_list.set_items(summary.mistakes)
        row_count = min(mistake_count, MAX_VISIBLE_MISTAKES)
        self.mistake_list.setFixedHeight(row_count * self.mistake_list.sizeHintForRow(0))
        for widget in (self._mistakes_heading, self.mistake_list):
            widget.setVisible(mistake_count > 0)


def _describe_mistake(mistake: AuditMistake) -> controls.ListItem:
    """Return the list item that names the answered class and the labelled one."""
    return controls.ListItem(
        f"You answered {mistake.answered_class.name}",
        f"It is labelled {mistake.labelled_class.name}",
        controls.create_swatch(mistake.answered_class.colour),
        "Click to go there. After correcting mistakes, audit again for an unbiased accuracy.",
    )


def _describe_class_row(item: tuple[LabelClass, str]) -> controls.ListItem:
    """Return the list item that shows one class's precision and recall."""
    label_class, metrics_text = item
    tooltip = (
        f"95% confidence intervals. Precision: the fraction of the points labelled "
        f"{label_class.name} that are correct. Recall: the fraction of the class that is found."
    )
    return controls.ListItem(
        label_class.name, metrics_text, controls.create_swatch(label_class.colour), tooltip
    )


class Histogram(QWidget):
    """Draws a bar chart over an axis from 0% to 100%."""

    def __init__(self) -> None:
        super().__init__()
        self.fractions = np.zeros(1)
        self.setFixedHeight(84)

    def set_fractions(self, fractions: np.ndarray) -> None:
        """Set the (bin_count,) bar heights, which are scaled to the largest, and repaint."""
        self.fractions = fractions
        self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        """Draw the bars, the axis and its tick labels."""
        baseline = self.height() - self.fontMetrics().height()
        bar_width, max_fraction = self.width() / len(self.fractions), self.fractions.max() or 1
        with QPainter(self) as painter:
            for index, height in enumerate(
                np.ceil(baseline * self.fractions / max_fraction).tolist()
            ):
                bar = QRectF(index * bar_width, baseline - height, bar_width - 1, height)
                painter.fillRect(bar, get_colour("accent"))
            painter.setPen(get_colour("muted"))
            painter.drawLine(0, baseline, self.width(), baseline)
            align = Qt.AlignmentFlag
            tick_alignments = {
                "0%": align.AlignLeft,
                "50%": align.AlignHCenter,
                "100%": align.AlignRight,
            }
            for text, alignment in tick_alignments.items():
                painter.drawText(self.rect(), alignment | align.AlignBottom, text)


class AuditCard(controls.Card):
    """Shows the audit's progress over the view, with buttons to skip, go back and pause."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace, audit_controller = workspace, workspace.audit
        self.title_label = controls.create_label(style="heading")
        buttons = (
            controls.create_button(
                "Cannot tell (Space)", partial(audit_controller.answer_question, NO_CLASS)
            ),
            controls.create_button(
                f"Back ({format_shortcut('Ctrl+Z')})", audit_controller.undo_answer
            ),
            controls.create_button("Pause (Esc)", workspace.review.close_question),
        )
        controls.create_column(self, controls.create_row(self.title_label, *buttons), margin=7)
        workspace.review.changed.connect(self._update_widgets)

    def _update_widgets(self) -> None:
        """Show the current question's number, or hide the card if no audit question is open."""
        index, audit = self._workspace.audit.question_index, self._workspace.project.open_audit
        self.setVisible(index is not None)
        if index is not None and audit:
            self.title_label.setText(f" {index + 1:,} of {len(audit.questions):,}: what is this? ")

"""The dialog that asks what to do with the classes that scan files already contain."""

import numpy as np
from PySide6.QtCore import Qt
from PySide6.QtGui import QImage, QPixmap
from PySide6.QtWidgets import (
    QCheckBox,
    QComboBox,
    QGridLayout,
    QLabel,
    QRadioButton,
    QScrollArea,
    QWidget,
)
from shiboken6 import isValid

from mpg.scans.header import CLASS_FIELD
from mpg_annotator.dialogs.base import FormDialog
from mpg_annotator.model.controllers.existing_classes import IMPORTING_USAGES
from mpg_annotator.model.scan_import.class_mapping import ClassImportPrompt
from mpg_annotator.model.scan_import.class_policy import ClassUsage
from mpg_annotator.model.scan_import.source_classes import SourceClass
from mpg_annotator.model.workspace import Workspace
from mpg_annotator.theme import get_colour
from mpg_annotator.widgets import controls

USAGE_TEXTS = {
    ClassUsage.LABELS: (
        "Use them as labels",
        "Exports keep them, and the model learns from them. Your own labels stay.",
    ),
    ClassUsage.REVIEW: (
        "Review them, as the initial prediction",
        "A click corrects its region. Every other point is exported as it came.",
    ),
    ClassUsage.IGNORE: (
        "Ignore them",
        "Exports get your classes instead. The source files never change.",
    ),
}
OPTION_INDENT = 22
MAX_TABLE_HEIGHT = 290
PREVIEW_COLOUR_ROLES = ("input", "border", "warning")  # of no point, other points and the code's


class ExistingClassesDialog(FormDialog):
    """Offers to import the class codes of a field as labels or for review, or to ignore them."""

    def __init__(self, parent: QWidget, workspace: Workspace, prompt: ClassImportPrompt) -> None:
        super().__init__(parent, "Existing classes", "Apply", width=600, cancel_text="Decide later")
        self._existing_classes, self._project = workspace.existing_classes, workspace.project
        self._heading_label = controls.create_label(style="heading", wrap=True)
        self.field_combo = controls.ValueComboBox(self._read_field)
        fields = dict.fromkeys([CLASS_FIELD, *prompt.list_other_fields(), prompt.field])
        self.field_combo.set_options([(name, name) for name in fields], prompt.field)
        self._table_area = QScrollArea(widgetResizable=True)
        self.form_layout.addRow(self._heading_label)
        self.form_layout.addRow("Field", self.field_combo)
        self.form_layout.addRow(self._table_area)
        self.usage_buttons = {
            usage: QRadioButton(title) for usage, (title, _) in USAGE_TEXTS.items()
        }
        self.protect_check_box = QCheckBox("Protect them from the labelling tools")
        self.protect_check_box.setChecked(self._existing_classes.policy.is_protected)
        protect_row = controls.create_row(self.protect_check_box)
        protect_row.setContentsMargins(OPTION_INDENT, 0, 0, 6)
        for usage, (_, explanation) in USAGE_TEXTS.items():
            explanation_label = controls.create_label(explanation, "muted")
            explanation_label.setIndent(OPTION_INDENT)
            self.form_layout.addRow(self.usage_buttons[usage])
            self.form_layout.addRow(explanation_label)
            if usage is ClassUsage.LABELS:
                self.form_layout.addRow(protect_row)
        scope_label = controls.create_label("The answer also applies to scans that you add later.")
        scope_label.setContentsMargins(0, 8, 0, 0)
        self.form_layout.addRow(scope_label)
        self._show_prompt(prompt)
        for button in self.usage_buttons.values():
            button.toggled.connect(self._update_enabled_widgets)
        was_reviewed = self._existing_classes.policy.usage is ClassUsage.REVIEW
        self.usage_buttons[ClassUsage.REVIEW if was_reviewed else ClassUsage.LABELS].setChecked(
            True
        )

    @property
    def _usage(self) -> ClassUsage | None:
        return next(
            (usage for usage, button in self.usage_buttons.items() if button.isChecked()), None
        )

    def apply_changes(self) -> None:
        """Ignore the existing classes, or import them under the entered names."""
        if self._usage in IMPORTING_USAGES:
            class_names = {
                source: combo.currentText().strip() for source, combo in self.name_combos.items()
            }
            is_protected = self.protect_check_box.isChecked()
            self._existing_classes.import_classes(
                self._prompt, class_names, is_protected=is_protected, usage=self._usage
            )
        else:
            self._existing_classes.ignore_classes(self._prompt)

    def _read_field(self, field: str) -> None:
        """Start reading the codes of `field`. They are shown unless the dialog has closed."""
        self._heading_label.setText(f"Reading {field}…")
        self._update_enabled_widgets()
        self._existing_classes.read_prompt(self._prompt.checked, field, self._show_prompt)

    def _show_prompt(self, prompt: ClassImportPrompt) -> None:
        """Show the heading and the table of `prompt`, unless its field is no longer chosen."""
        if not isValid(self) or prompt.field != self.field_combo.value:
            return
        self._prompt = prompt
        self.name_combos: dict[SourceClass, QComboBox] = {}
        self._heading_label.setText(_describe_prompt(prompt))
        table = self._build_table([label_class.name for label_class in self._project.scheme])
        self._table_area.setWidget(table)
        self._table_area.setFixedHeight(min(table.sizeHint().height() + 4, MAX_TABLE_HEIGHT))
        self._update_enabled_widgets()
        self.adjustSize()

    def _update_enabled_widgets(self) -> None:
        """Enable the widgets that apply to the chosen usage, once the chosen field is read."""
        is_read = self._prompt.field == self.field_combo.value
        is_imported = self._usage in IMPORTING_USAGES
        self._table_area.setEnabled(is_read and is_imported)
        self.protect_check_box.setEnabled(self._usage is ClassUsage.LABELS)
        self.accept_button.setEnabled(not is_imported or (is_read and bool(self._prompt.summaries)))

    def _build_table(self, project_class_names: list[str]) -> QWidget:
        """Return a table of the class codes, their point counts, previews and class selectors."""
        table, align_right = QWidget(), Qt.AlignmentFlag.AlignRight
        grid = QGridLayout(table)
        grid.setContentsMargins(0, 0, 4, 0)
        grid.setHorizontalSpacing(18)
        grid.setVerticalSpacing(4)
        grid.setColumnStretch(3, 1)
        grid.addWidget(controls.create_label("Code in the file", "muted"), 0, 0)
        grid.addWidget(controls.create_label("Points", "muted"), 0, 1, align_right)
        grid.addWidget(controls.create_label("Class (choose or type)", "muted"), 0, 3)
        grid.addWidget(controls.create_label("Where", "muted"), 0, 2)
        for row, (source, point_count) in enumerate(self._prompt.point_counts.items(), start=1):
            self.name_combos[source] = combo = QComboBox(editable=True)
            combo.addItems(["", *project_class_names])
            combo.lineEdit().setPlaceholderText("leave out")  # type: ignore[union-attr]
            combo.setCurrentText(self._prompt.class_names[source])
            title = f"{source.code}  {source.name}".strip()
            combo.setAccessibleName(f"Class of code {title}")
            grid.addWidget(controls.create_label(title), row, 0)
            grid.addWidget(controls.create_label(f"{point_count:,}"), row, 1, align_right)
            grid.addWidget(_create_preview_label(self._prompt.get_preview(source)), row, 2)
            grid.addWidget(combo, row, 3)
        return table


def _create_preview_label(preview: np.ndarray | None) -> QLabel:
    """Return a label that shows the (height, width) pixel kinds `preview`, if there are any."""
    label = QLabel()
    if preview is not None:
        height, width = preview.shape
        image = QImage(
            preview.tobytes(), width, height, width, QImage.Format.Format_Indexed8
        ).copy()
        image.setColorTable([get_colour(role).rgb() for role in PREVIEW_COLOUR_ROLES])
        label.setPixmap(QPixmap.fromImage(image))
    return label


def _describe_prompt(prompt: ClassImportPrompt) -> str:
    """Return the dialog's heading, which names the scan or counts the scans."""
    names = [summary.header.path.name for summary in prompt.summaries.values()]
    if not names:
        return f"The field {prompt.field} holds no class codes. Choose another."
    subject = f"{names[0]} already has" if len(names) == 1 else f"{len(names):,} scans already have"
    return f"{subject} classes. What should happen to them?"

"""The dialog that previews and absorbs small parts."""

from PySide6.QtCore import QPoint
from PySide6.QtWidgets import QDoubleSpinBox, QWidget

from mpg.workflows.requests import DEFAULT_MAX_AREA
from mpg_annotator.dialogs.base import FormDialog
from mpg_annotator.model.workspace import Workspace
from mpg_annotator.widgets import controls

DESCRIPTION = "Each highlighted part takes the class around it. Parts with your own labels stay."


class AbsorbDialog(FormDialog):
    """Chooses the size and class of the parts to absorb, while the view highlights them."""

    def __init__(self, parent: QWidget, workspace: Workspace) -> None:
        super().__init__(parent, "Absorb small parts", "Absorb", width=320)
        self._clean_up = workspace.clean_up
        self.area_spin_box = QDoubleSpinBox(
            minimum=0.01, maximum=1000, singleStep=0.25, value=DEFAULT_MAX_AREA, suffix=" m²"
        )
        self.class_combo = controls.ValueComboBox(lambda _: self._request_preview())
        classes = [(label_class.name, label_class.id) for label_class in workspace.project.scheme]
        self.class_combo.set_options([("any class", None), *classes], None)
        self.summary_label = controls.create_label()
        self.form_layout.addRow(controls.create_label(DESCRIPTION, "muted", wrap=True))
        self.form_layout.addRow("Smaller than", self.area_spin_box)
        self.form_layout.addRow("Parts of", self.class_combo)
        self.form_layout.addRow(self.summary_label)
        self.area_spin_box.valueChanged.connect(self._request_preview)
        self._clean_up.changed.connect(self._show_summary)
        self.finished.connect(self._clean_up.end_preview)
        self._request_preview()
        # Beside the view, so that it hides none of the highlight.
        self.move(parent.geometry().bottomLeft() - QPoint(0, self.sizeHint().height() + 80))

    def apply_changes(self) -> None:
        """Absorb the highlighted parts."""
        self._clean_up.apply_absorption()

    def _request_preview(self) -> None:
        """Preview the parts that the fields describe."""
        self._clean_up.preview_absorption(self.area_spin_box.value(), self.class_combo.value)

    def _show_summary(self) -> None:
        """Show how many parts would be absorbed, and enable the button once that is known."""
        absorption = self._clean_up.absorption
        self.summary_label.setText(str(absorption or "Searching…"))
        self.accept_button.setEnabled(bool(absorption and absorption.strokes))

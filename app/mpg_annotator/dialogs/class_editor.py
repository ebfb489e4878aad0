"""The dialogs that edit one class, and that merge it into another."""

from PySide6.QtGui import QColor
from PySide6.QtWidgets import QColorDialog, QLineEdit, QSpinBox, QWidget

from mpg.project import LabelClass
from mpg.project.classes import SHORTCUT_KEYS, VALID_CODES
from mpg_annotator.dialogs.base import FormDialog
from mpg_annotator.model.workspace import Workspace
from mpg_annotator.widgets import controls


class ClassEditorDialog(FormDialog):
    """Edits the name, colour, export code and shortcut key of one class."""

    def __init__(self, parent: QWidget, workspace: Workspace, label_class: LabelClass) -> None:
        super().__init__(parent, "Edit class", "Save")
        self._classes, self._class_id = workspace.classes, label_class.id
        self.name_edit = QLineEdit(label_class.name)
        self.name_edit.selectAll()
        self._colour_button = controls.create_button("", self._prompt_for_colour)
        self.set_colour(QColor(label_class.colour))
        self.code_spin_box = QSpinBox(maximum=VALID_CODES[-1], value=label_class.code)
        self.key_combo = controls.ValueComboBox(lambda key: None)
        self.key_combo.set_options(
            [("none", ""), *((key, key) for key in SHORTCUT_KEYS)], label_class.key
        )
        self.form_layout.addRow("Name", self.name_edit)
        self.form_layout.addRow("Colour", self._colour_button)
        self.form_layout.addRow("Export code", self.code_spin_box)
        self.form_layout.addRow("Key", self.key_combo)
        self.name_edit.setFocus()

    def set_colour(self, colour: QColor) -> None:
        """Show `colour` on the colour button, whose text holds the value until it is saved."""
        self._colour_button.setText(colour.name().upper())
        self._colour_button.setIcon(controls.create_swatch(colour.name()))

    def apply_changes(self) -> None:
        """Save the fields to the class, or raise `MpgError` if one is invalid."""
        self._classes.update_class(
            self._class_id,
            name=self.name_edit.text().strip(),
            colour=self._colour_button.text(),
            code=self.code_spin_box.value(),
            key=self.key_combo.value,
        )

    def _prompt_for_colour(self) -> None:
        """Ask for a colour in the system's colour dialog, and show it on the button."""
        if (colour := QColorDialog.getColor(QColor(self._colour_button.text()), self)).isValid():
            self.set_colour(colour)


class MergeClassesDialog(FormDialog):
    """Asks for the class into which `source_class` is merged."""

    def __init__(self, parent: QWidget, workspace: Workspace, source_class: LabelClass) -> None:
        super().__init__(parent, "Merge classes", "Merge")
        self._classes, self._class_id = workspace.classes, source_class.id
        self.target_combo = controls.ValueComboBox(lambda class_id: None)
        self.target_combo.set_options(
            [(other.name, other.id) for other in workspace.project.scheme if other != source_class],
            None,
        )
        self.form_layout.addRow(
            controls.create_label(f"Relabel all points of {source_class.name} as:", wrap=True)
        )
        self.form_layout.addRow(self.target_combo)

    def apply_changes(self) -> None:
        """Merge the source class into the selected class."""
        self._classes.merge_classes(self._class_id, into=self.target_combo.value)

"""The dialog that sets a scan's up axis and length unit."""

from PySide6.QtWidgets import QCheckBox, QDoubleSpinBox, QWidget

from mpg.project import ScanEntry
from mpg_annotator.dialogs.base import FormDialog
from mpg_annotator.model.workspace import Workspace
from mpg_annotator.widgets import controls

CUSTOM_UNIT = 0.0
UNITS = {"metres": 1.0, "centimetres": 0.01, "millimetres": 0.001, "feet": 0.3048, "inches": 0.0254}


class OrientationDialog(FormDialog):
    """Edits the up axis and the unit of one scan, or of every scan in the project."""

    def __init__(self, parent: QWidget, workspace: Workspace, entry: ScanEntry) -> None:
        super().__init__(parent, "Up axis and scale", "Apply")
        self._workspace, self._entry = workspace, entry
        orientation, header = entry.orientation, workspace.scan_list[entry.id].header
        self.axis_combo = controls.ValueComboBox(lambda axis: None)
        self.axis_combo.set_options([(axis.upper(), axis) for axis in "zyx"], orientation.up_axis)
        file_unit_text = (
            f"as the file says: {header.unit.name}"
            if header and header.unit
            else "not given: metres"
        )
        self.unit_combo = controls.ValueComboBox(self._on_unit_changed)
        is_listed = orientation.metres_per_unit in (None, *UNITS.values())
        options = [(file_unit_text, None), *UNITS.items(), ("another length", CUSTOM_UNIT)]
        self.unit_combo.set_options(
            options, orientation.metres_per_unit if is_listed else CUSTOM_UNIT
        )
        self._length_spin_box = QDoubleSpinBox(decimals=6, minimum=1e-6, maximum=1e6, suffix=" m")
        self._length_spin_box.setValue(orientation.metres_per_unit or 1)
        self._all_scans_check_box = QCheckBox("For every scan in the project")
        description = (
            f"How {entry.name} is shown and learned from. Exports keep its own coordinates."
        )
        self.form_layout.addRow(controls.create_label(description, "muted", wrap=True))
        self.form_layout.addRow("Up is", self.axis_combo)
        self.form_layout.addRow("Unit", self.unit_combo)
        self.form_layout.addRow("One unit is", self._length_spin_box)
        self.form_layout.addRow(self._all_scans_check_box)
        self.form_layout.setRowVisible(self._all_scans_check_box, len(workspace.project.scans) > 1)
        self._on_unit_changed(self.unit_combo.value)

    def _on_unit_changed(self, unit: float | None) -> None:
        """Show the length field only while the custom unit is selected."""
        self.form_layout.setRowVisible(self._length_spin_box, unit == CUSTOM_UNIT)

    def apply_changes(self) -> None:
        """Store the selected up axis and metres per unit for the scan, or for all scans."""
        unit = (
            self._length_spin_box.value()
            if self.unit_combo.value == CUSTOM_UNIT
            else self.unit_combo.value
        )
        scan_ids = (
            list(self._workspace.project.scans)
            if self._all_scans_check_box.isChecked()
            else [self._entry.id]
        )
        self._workspace.scan_list.set_orientation(scan_ids, self.axis_combo.value, unit)

"""The dialogs that export elevations, a training set or a merged cloud to a directory."""

from pathlib import Path
from typing import ClassVar

from PySide6.QtWidgets import QCheckBox, QLineEdit, QSpinBox, QWidget

from mpg.errors import ExportError
from mpg.workflows.delivery.training_set import TrainingSetOptions, select_scans
from mpg.workflows.export import ExportOptions
from mpg_annotator.dialogs.base import FormDialog
from mpg_annotator.dialogs.file_dialogs import prompt_for_directory
from mpg_annotator.model.workspace import Workspace
from mpg_annotator.project_locations import get_project_name
from mpg_annotator.widgets import controls

LAYOUTS = [("Pointcept", "pointcept"), ("Open3D-ML", "open3d-ml")]
LABEL_SOURCES = [("mine and the prediction", False), ("only mine", True)]


class DirectoryDialog(FormDialog):
    """Asks for an output directory, and for consent if that holds files already."""

    title: ClassVar[str]
    description: ClassVar[str]

    def __init__(self, parent: QWidget, workspace: Workspace) -> None:
        super().__init__(parent, self.title, "Export", width=520)
        self._workspace, root = workspace, workspace.project.paths.root
        name = f"{get_project_name(root)} {self.title.lower()}"
        self.directory_edit = QLineEdit(str(root.with_name(name)))
        browse_button = controls.create_button("Choose…", self._choose_directory)
        self.overwrite_check_box = QCheckBox("Replace earlier results in that folder")
        self.form_layout.addRow(controls.create_label(self.description, "muted", wrap=True))
        self.form_layout.addRow("Folder", controls.create_row(self.directory_edit, browse_button))
        self.add_option_rows()
        self.form_layout.addRow(self.overwrite_check_box)

    def add_option_rows(self) -> None:
        """Add the fields that this kind of export needs, if any."""

    def start_export(self, output_directory: Path, *, overwrite: bool) -> None:
        """Start the export as a background task."""
        raise NotImplementedError

    def apply_changes(self) -> None:
        """Start the export. Raises `ExportError` unless the directory is an absolute path."""
        output_directory = Path(self.directory_edit.text().strip()).expanduser()
        if not output_directory.is_absolute():
            raise ExportError("Choose a folder, or type its full path.")
        self.start_export(output_directory, overwrite=self.overwrite_check_box.isChecked())

    def _choose_directory(self) -> None:
        """Let the user browse for the output directory."""
        prompt_for_directory(self, self.title, lambda path: self.directory_edit.setText(str(path)))


class ElevationsDialog(DirectoryDialog):
    """Exports the elevations of all walls."""

    title = "Elevations"
    description = (
        "For each wall: true-to-scale images in colour and in classes, and a DXF drawing of the "
        "outlines of the wall and its objects."
    )

    def start_export(self, output_directory: Path, *, overwrite: bool) -> None:
        """Start writing the elevations."""
        self._workspace.delivery.export_elevations(output_directory, overwrite=overwrite)


class MergedCloudDialog(DirectoryDialog):
    """Exports all scans as one file."""

    title = "Merged cloud"
    description = "All scans with their classes, as one LAZ file."

    def start_export(self, output_directory: Path, *, overwrite: bool) -> None:
        """Start writing the merged cloud."""
        options = ExportOptions(overwrite=overwrite)
        self._workspace.delivery.export_merged_cloud(output_directory, options)


class TrainingSetDialog(DirectoryDialog):
    """Exports the finished scans for training other networks."""

    title = "Training set"
    description = "The scans that are marked as done, split into training and validation scans."

    def add_option_rows(self) -> None:
        """Add the layout, the choice of labels and scans, and the size of the split."""
        self.layout_combo = controls.ValueComboBox(lambda _: None)
        self.layout_combo.set_options(LAYOUTS, "pointcept")
        self.confidence_spin_box = QSpinBox(maximum=100, singleStep=5, suffix="%")
        self.labels_combo = controls.ValueComboBox(self.confidence_spin_box.setDisabled)
        self.labels_combo.set_options(LABEL_SOURCES, False)
        self.validation_spin_box = QSpinBox(maximum=90, value=20, suffix="% of the scans")
        self.all_scans_check_box = QCheckBox("Include the scans that are not marked as done")
        self.form_layout.addRow("Layout", self.layout_combo)
        self.form_layout.addRow("Labels", self.labels_combo)
        self.form_layout.addRow("Least confidence", self.confidence_spin_box)
        self.form_layout.addRow("Validation", self.validation_spin_box)
        self.form_layout.addRow(self.all_scans_check_box)

    def start_export(self, output_directory: Path, *, overwrite: bool) -> None:
        """Start writing the training set. Raises `ExportError` if it would have no scan."""
        options = TrainingSetOptions(
            layout=self.layout_combo.value,
            manual_only=self.labels_combo.value,
            min_confidence=self.confidence_spin_box.value() / 100,
            all_scans=self.all_scans_check_box.isChecked(),
            validation_fraction=self.validation_spin_box.value() / 100,
            overwrite=overwrite,
        )
        select_scans(self._workspace.session.snapshot, options)
        self._workspace.delivery.export_training_set(output_directory, options)

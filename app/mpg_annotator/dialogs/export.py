"""The dialog that exports classified copies of the scans."""

import os
import textwrap
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import platformdirs
from PySide6.QtWidgets import QCheckBox, QFileDialog, QLineEdit, QPlainTextEdit, QWidget

from mpg.errors import MpgError, format_error
from mpg.workflows.export import ExportOptions, ExportPlan, plan_export
from mpg_annotator.dialogs.base import FormDialog
from mpg_annotator.model.controllers.import_export import EXPORT_DIRECTORY_KEY
from mpg_annotator.model.workspace import Workspace
from mpg_annotator.preferences import get_data_directory
from mpg_annotator.project_locations import get_project_name
from mpg_annotator.tasks.executors import SerialExecutor
from mpg_annotator.widgets import controls

FORMATS = (("The same as each scan", None), ("LAZ", "laz"), ("LAS", "las"), ("PLY", "ply"))
MIN_CONFIDENCE_OPTIONS = (
    ("Use the predicted class", 0.0),
    *(
        (f"Leave unclassified below {threshold:.0%} confidence", threshold)
        for threshold in (0.5, 0.8, 0.9, 0.95, 0.99)
    ),
)
FLAG_LABELS = {  # by the name of their field in `ExportOptions`
    "label_origin": "Add a field for how each point got its class",
    "evidence": "Add PPF's and PLF's fields",
    "instances": "Number the objects (windows, doors…), and list them in objects.csv",
    "per_class": "One file for each class",
    "native_codes": "Keep the preset's own codes in LAS, not 64 and up",
}
NOTE_LINE_COUNT = 5


class ExportDialog(FormDialog):
    """Previews the export plan, and requires confirmation to upgrade or overwrite anything."""

    def __init__(self, parent: QWidget, workspace: Workspace) -> None:
        super().__init__(parent, "Export classified scans", "Export", width=560)
        self._workspace, project = workspace, workspace.project
        self.plan: ExportPlan | None = None
        self._confirmation_subjects: object = None  # the (upgrades, overwrites) to confirm
        self._executor = SerialExecutor(self)
        self.finished.connect(self._stop_planning)
        # A background import may change the scheme while this dialog is open.
        workspace.session.scheme_changed.connect(self._invalidate_plan)
        workspace.session.snapshot_changed.connect(self._refresh_notes)
        workspace.existing_classes.changed.connect(self._on_existing_classes_changed)
        workspace.session.edited.connect(self._on_existing_classes_changed)
        root = project.paths.root
        last_directory = root / project.settings.get(
            EXPORT_DIRECTORY_KEY, _get_default_directory(workspace)
        )
        self.directory_edit = QLineEdit(os.path.normpath(last_directory))
        self.directory_edit.textChanged.connect(self._invalidate_plan)
        self.scope_combo = controls.ValueComboBox(self._invalidate_plan)
        self.format_combo = controls.ValueComboBox(self._invalidate_plan)
        self.scope_combo.set_options(_list_scopes(workspace), None)
        self.format_combo.set_options(FORMATS, None)
        self.confidence_combo = controls.ValueComboBox(self._invalidate_plan)
        self.confidence_combo.set_options(MIN_CONFIDENCE_OPTIONS, 0.0)
        self.flag_check_boxes = {name: QCheckBox(text) for name, text in FLAG_LABELS.items()}
        self.summary_label = controls.create_label(style="muted", wrap=True)
        self.notes_edit = QPlainTextEdit(readOnly=True)
        self.notes_edit.setFixedHeight(NOTE_LINE_COUNT * self.fontMetrics().height() + 14)
        self.upgrade_check_box = QCheckBox()
        self.overwrite_check_box = QCheckBox()
        self.replace_classes_check_box = QCheckBox()
        self._confirmation_check_boxes = (
            self.upgrade_check_box,
            self.overwrite_check_box,
            self.replace_classes_check_box,
        )
        self._unconfirmed_scan_ids: list[int] = []
        self._checking_label = controls.create_label(
            "Checking the scans for existing classes…", "muted"
        )
        self.form_layout.addRow(
            "Folder",
            controls.create_row(
                self.directory_edit, controls.create_button("Browse…", self._browse_for_directory)
            ),
        )
        self.form_layout.addRow("Scans", self.scope_combo)
        self.form_layout.addRow("Format", self.format_combo)
        self.form_layout.addRow("Low confidence", self.confidence_combo)
        for check_box in self.flag_check_boxes.values():
            self.form_layout.addRow("", check_box)
            check_box.toggled.connect(self._invalidate_plan)
        self.form_layout.setRowVisible(self.scope_combo, len(project.scans) > 1)
        self.form_layout.setRowVisible(
            self.flag_check_boxes["native_codes"], project.scheme.needs_las_offset
        )
        self.form_layout.addRow(self.summary_label)
        for check_box in self._confirmation_check_boxes:
            check_box.setObjectName("warning")
            check_box.toggled.connect(self._update_accept_button)
            self.form_layout.addRow(check_box)
            self.form_layout.setRowVisible(check_box, False)
        # Background work shows and hides these rows, so they are last: no check box moves.
        self.form_layout.addRow(self._checking_label)
        self.form_layout.addRow(self.notes_edit)
        self.form_layout.setRowVisible(self.notes_edit, False)
        self._layout.insertStretch(1)
        self._invalidate_plan()

    def apply_changes(self) -> None:
        """Start the planned export in the background, and store its directory as the default."""
        assert self.plan is not None
        options = replace(self.plan.options, overwrite=self.overwrite_check_box.isChecked())
        project = self._workspace.project
        self._workspace.import_export.export_scans(
            self.plan.output_directory, options, self.scope_combo.value
        )
        with suppress(MpgError, ValueError):  # The stored directory is only a default.
            project.set_setting(
                EXPORT_DIRECTORY_KEY,
                os.path.relpath(self.plan.output_directory, project.paths.root),
            )

    def _stop_planning(self) -> None:
        """Disconnect from the model and stop the planning thread when the dialog closes."""
        self._workspace.session.scheme_changed.disconnect(self._invalidate_plan)
        self._workspace.session.snapshot_changed.disconnect(self._refresh_notes)
        self._workspace.existing_classes.changed.disconnect(self._on_existing_classes_changed)
        self._workspace.session.edited.disconnect(self._on_existing_classes_changed)
        self._executor.close()

    def _browse_for_directory(self) -> None:
        """Ask for the output directory in a file dialog, and put it in the text field."""
        if directory := QFileDialog.getExistingDirectory(
            self, "Export to", self.directory_edit.text()
        ):
            self.directory_edit.setText(directory)

    def _invalidate_plan(self, *_: object) -> None:
        """Discard the plan, which disables the Export button, and compute a new one."""
        self.plan = None
        self._on_existing_classes_changed()
        self._compute_plan()

    def _refresh_notes(self) -> None:
        """Recompute a plan that has notes, because a stale-prediction note may no longer apply."""
        if self.plan is None or self.plan.notes:
            self._compute_plan()

    def _compute_plan(self) -> None:
        """Plan the export on a worker thread, because reading many scan headers is slow."""
        flags = {name: check_box.isChecked() for name, check_box in self.flag_check_boxes.items()}
        options = ExportOptions(
            self.format_combo.value, min_confidence=self.confidence_combo.value, **flags
        )
        snapshot = self._workspace.session.snapshot
        directory_text, scan_ids = self.directory_edit.text(), self.scope_combo.value

        def create_plan() -> tuple[ExportPlan, list[Path]] | str:
            """Return the plan and the files that it would overwrite, or an error message."""
            try:
                output_directory = Path(os.path.expanduser(directory_text.strip()))  # noqa: PTH111
                if not output_directory.is_absolute():
                    return "Enter the folder's absolute path, or browse for it."
                plan = plan_export(snapshot, output_directory, options, scan_ids)
                return plan, plan.overwrites
            except (MpgError, OSError) as error:
                return format_error(error)

        self._executor.replace_pending(create_plan, self._show_plan)

    def _show_plan(self, result: tuple[ExportPlan, list[Path]] | str) -> None:
        """Show the plan's summary, notes and confirmations, or the error message in `result`.

        A result is ignored if a newer request is pending. Confirmations stay checked only if they
        concern the same files as before.
        """
        if self._executor.is_busy:
            return
        had_plan = self.plan is not None
        self.plan, overwrites = (None, []) if isinstance(result, str) else result
        upgrades = self.plan.upgrades if self.plan else []
        has_same_subjects = had_plan and self._confirmation_subjects == (upgrades, overwrites)
        self._confirmation_subjects = upgrades, overwrites
        self.summary_label.setText(_format_summary(self.plan) if self.plan else "")
        notes = [*upgrades, *self.plan.notes] if self.plan else []
        self.notes_edit.setPlainText("\n".join(notes))
        self.form_layout.setRowVisible(self.notes_edit, bool(notes))
        subject = "it" if len(upgrades) == 1 else f"these {len(upgrades)} scans"
        self.upgrade_check_box.setText(f"Yes, write {subject} as LAS 1.4")
        self.overwrite_check_box.setText(
            controls.escape_mnemonics(f"Yes, replace the earlier {_describe_files(overwrites)}")
        )
        for check_box, subjects in (
            (self.upgrade_check_box, upgrades),
            (self.overwrite_check_box, overwrites),
        ):
            check_box.setChecked(check_box.isChecked() and has_same_subjects)
            self.form_layout.setRowVisible(check_box, bool(subjects))
        self.show_error(result if isinstance(result, str) else "")
        self._update_accept_button()

    def _on_existing_classes_changed(self) -> None:
        """Ask before replacing classes that the user has neither imported nor chosen to ignore."""
        existing_classes, scans = self._workspace.existing_classes, self._workspace.project.scans
        scan_ids = existing_classes.find_unconfirmed_scans(self.scope_combo.value or scans)
        if scan_ids != self._unconfirmed_scan_ids:
            self._unconfirmed_scan_ids = scan_ids
            subject = controls.escape_mnemonics(
                _describe_files([scans[scan_id].path for scan_id in scan_ids])
            )
            self.replace_classes_check_box.setText(
                f"Yes, replace the existing classes of {subject}"
            )
            self.replace_classes_check_box.setChecked(False)
        self.form_layout.setRowVisible(self.replace_classes_check_box, bool(scan_ids))
        self.form_layout.setRowVisible(self._checking_label, existing_classes.is_checking)
        self._update_accept_button()

    def _update_accept_button(self) -> None:
        """Enable Export only if there is a plan and every visible confirmation is checked."""
        is_confirmed = all(
            check_box.isHidden() or check_box.isChecked()
            for check_box in self._confirmation_check_boxes
        )
        is_checking = self._workspace.existing_classes.is_checking
        self.accept_button.setEnabled(self.plan is not None and is_confirmed and not is_checking)


def _get_default_directory(workspace: Workspace) -> str:
    """Return the default output directory, which is next to the project.

    For a project in the application's data directory, it is in the user's documents instead.
    """
    root = workspace.project.paths.root
    is_in_data_directory = root.is_relative_to(get_data_directory().resolve())
    parent = platformdirs.user_documents_path() if is_in_data_directory else root.parent
    return str(parent / f"{get_project_name(root)} classified")


def _list_scopes(workspace: Workspace) -> list[tuple[str, tuple[int, ...] | None]]:
    """Return the (text, scan ids) options for which scans to export. None means all scans."""
    scans, selected_ids = workspace.project.scans, workspace.open_scans.selected_ids
    done_ids = tuple(scan.id for scan in scans.values() if scan.is_done)
    scopes: list[tuple[str, tuple[int, ...] | None]] = [(f"All {len(scans)}", None)]
    scopes.append(
        (f"Only {_describe_files([scans[scan_id].path for scan_id in selected_ids])}", selected_ids)
    )
    return [*scopes, (f"The {len(done_ids)} marked as done", done_ids)] if done_ids else scopes


def _describe_files(paths: list[Path]) -> str:
    """Return the file's name for one path, and otherwise the number of files."""
    return paths[0].name if len(paths) == 1 else f"{len(paths)} files"


def _format_summary(plan: ExportPlan) -> str:
    """Return a sentence that names the plan's output files and class codes."""
    codes = ", ".join(f"{row.code} {row.name}" for row in plan.legend)
    tables = ", a legend and a table of objects" if plan.options.instances else " and a legend"
    return f"Writes {_describe_files(plan.files)}{tables}. Codes: {textwrap.shorten(codes, 240)}"

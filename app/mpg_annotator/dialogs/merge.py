"""The dialog that reviews the merge of a colleague's project."""

from typing import TYPE_CHECKING

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QListWidget, QListWidgetItem, QWidget

from mpg_annotator.dialogs.base import FormDialog
from mpg_annotator.model.workspace import Workspace
from mpg_annotator.widgets import controls

if TYPE_CHECKING:
    from mpg.workflows.teamwork import MergePlan

MAX_NOTES = 6
CONFLICT_HINT = (
    "You disagree here. Select a row to see its points, and tick it to take their class."
)


class MergeDialog(FormDialog):
    """Lists a merge's changes and conflicts, and lets the user choose a side for each conflict."""

    def __init__(self, parent: QWidget, workspace: Workspace, plan: "MergePlan") -> None:
        super().__init__(parent, "Merge a project", "Merge", width=480)
        self._delivery, self._plan = workspace.delivery, plan
        self.form_layout.addRow(controls.create_label(plan.describe_changes(), wrap=True))
        for note in plan.notes[:MAX_NOTES]:
            self.form_layout.addRow(controls.create_label(note, "warning", wrap=True))
        if len(plan.notes) > MAX_NOTES:
            text = f"There are {len(plan.notes) - MAX_NOTES:,} more such notes."
            self.form_layout.addRow(controls.create_label(text, "warning"))
        self.conflict_list = QListWidget(self)
        self.conflict_list.setWordWrap(True)
        self.conflict_list.setVisible(bool(plan.conflicts))
        for conflict in plan.conflicts:
            item = QListWidgetItem(plan.describe_conflict(conflict), self.conflict_list)
            item.setCheckState(Qt.CheckState.Unchecked)
        if plan.conflicts:
            self.form_layout.addRow(controls.create_label(CONFLICT_HINT, "muted", wrap=True))
            self.form_layout.addRow(self.conflict_list)
        self.conflict_list.currentRowChanged.connect(
            lambda row: self._delivery.show_conflict(plan.conflicts[row])
        )
        self.conflict_list.itemChanged.connect(self.conflict_list.setCurrentItem)
        self.finished.connect(lambda: self._delivery.show_conflict(None))

    def apply_changes(self) -> None:
        """Merge, taking their labels for the ticked conflicts."""
        accepted = [
            conflict
            for row, conflict in enumerate(self._plan.conflicts)
            if self.conflict_list.item(row).checkState() == Qt.CheckState.Checked
        ]
        self._delivery.apply_merge(self._plan, accepted)

"""The dialog that asks for the role of each column of a text scan."""

from collections.abc import Callable, Mapping
from pathlib import Path

from PySide6.QtCore import Qt, QTimer
from PySide6.QtWidgets import QCheckBox, QComboBox, QFrame, QGridLayout, QScrollArea, QWidget

from mpg.errors import ScanError
from mpg.scans import ReadOptions
from mpg.scans.columns import KEEP, ROLE_DESCRIPTIONS, SKIP, ColumnPreview, validate_columns
from mpg_annotator.dialogs.base import FormDialog
from mpg_annotator.dialogs.queue import DialogQueue
from mpg_annotator.model.scan_import.scan_check import find_same_layout
from mpg_annotator.widgets import controls

MAX_LISTED_FILES = 20
MAX_CELL_WIDTH = 160
MAX_SCREEN_FRACTION = 0.85


class ColumnsDialog(FormDialog):
    """Asks about the first file of `previews`. The answer can serve others of the same layout."""

    def __init__(
        self,
        parent: QWidget,
        previews: Mapping[Path, ColumnPreview],
        assign_roles: Callable[[list[Path], tuple[str, ...]], object],
        *,
        is_opening: bool = False,
    ) -> None:
        accept_text, cancel_text = ("Open", "Don't open") if is_opening else ("Apply", "Cancel")
        super().__init__(parent, "Columns", accept_text, width=560, cancel_text=cancel_text)
        self._path, preview = next(iter(previews.items()))
        self._similar_paths = find_same_layout(self._path, previews)
        self._assign_roles = assign_roles
        self.role_combos = [
            _build_role_combo(role, is_numeric=limits is not None)
            for role, limits in zip(preview.roles, preview.ranges)
        ]
        other_count = len(self._similar_paths)
        self.same_layout_check_box = QCheckBox(
            f"Also for the {other_count:,} other files with the same layout"
            if other_count != 1
            else controls.escape_mnemonics(
                f"Also for {self._similar_paths[0].name}, which has the same layout"
            )
        )
        self.same_layout_check_box.setChecked(is_opening)
        listed_names = [path.name for path in self._similar_paths[:MAX_LISTED_FILES]]
        self.same_layout_check_box.setToolTip(controls.format_tooltip("\n".join(listed_names)))
        question = f"What does each column of {self._path.name} hold?"
        advice = (
            "The file does not say, so the roles below are a guess. Check them against the values. "
            "You can change them later with Scans > Columns."
            if is_opening
            else "Your labels stay on their rows. The file itself never changes."
        )
        advice += " “Keep” only copies a column to exports, and “Skip” leaves it out."
        self.form_layout.addRow(controls.create_label(question, "heading", wrap=True))
        self.form_layout.addRow(controls.create_label(advice, "muted", wrap=True))
        self.form_layout.addRow(table := self._build_table(preview))
        margins = self._layout.contentsMargins()
        table_width = table.minimumWidth() + margins.left() + margins.right()
        self.setMinimumWidth(max(self.minimumWidth(), table_width))
        self.form_layout.addRow(self.same_layout_check_box)
        self.form_layout.setRowVisible(self.same_layout_check_box, other_count > 0)
        for combo in self.role_combos:
            combo.currentIndexChanged.connect(self._validate_roles)
        self._validate_roles()

    def get_paths(self) -> list[Path]:
        """Return the files that the answer is for."""
        return [
            self._path,
            *(self._similar_paths if self.same_layout_check_box.isChecked() else ()),
        ]

    def get_roles(self) -> tuple[str, ...]:
        """Return the selected role of each column, in file order."""
        return tuple(combo.currentData() for combo in self.role_combos)

    def apply_changes(self) -> None:
        """Pass the selected files and roles to `assign_roles`."""
        self._assign_roles(self.get_paths(), self.get_roles())

    def _validate_roles(self) -> None:
        """Show why the selected roles are invalid, and enable the accept button only if valid."""
        try:
            validate_columns(self.get_roles())
            error_text = ""
        except ScanError as error:
            error_text = str(error)
        self.show_error(error_text)
        self.accept_button.setEnabled(not error_text)

    def _build_table(self, preview: ColumnPreview) -> QScrollArea:
        """Return a scrolling table of each column's role selector, value range and first rows."""
        table = QWidget()
        grid = QGridLayout(table)
        grid.setContentsMargins(0, 4, 0, 4)
        grid.setVerticalSpacing(3)

        def add_cell(text: str, row: int, column: int, style: str = "") -> None:
            """Add a label with elided `text` to the grid."""
            elided = self.fontMetrics().elidedText(
                text, Qt.TextElideMode.ElideRight, MAX_CELL_WIDTH
            )
            cell = controls.create_label(elided, style)
            cell.setIndent(8 if column else 0)
            grid.addWidget(cell, row, column)

        for row, title in ((1, "Role"), (2, "Minimum"), (3, "Maximum"), (5, "First rows")):
            add_cell(title, row, 0, "muted")
        separator = QFrame()
        separator.setObjectName("separator")
        grid.addWidget(separator, 4, 0, 1, len(self.role_combos) + 1)
        for index, (title, limits) in enumerate(zip(preview.titles, preview.ranges)):
            title = title or f"Column {index + 1}"
            add_cell(title, 0, index + 1, "heading")
            self.role_combos[index].setAccessibleName(f"Role of {title}")
            grid.addWidget(self.role_combos[index], 1, index + 1)
            for row, text in enumerate(
                [f"{limit:.10g}" for limit in limits] if limits else ["text"], 2
            ):
                add_cell(text, row, index + 1)
        for row, cells in enumerate(preview.rows, start=5):
            for column, text in enumerate(cells, start=1):
                add_cell(text, row, column, "muted")
        scroll_area = QScrollArea(self, widgetResizable=True)
        scroll_area.setWidget(table)
        size = table.sizeHint()
        max_width = round(MAX_SCREEN_FRACTION * self.screen().availableSize().width())
        scroll_bar = scroll_area.horizontalScrollBar()
        scroll_bar_height = scroll_bar.sizeHint().height() if size.width() > max_width else 0
        scroll_area.setMinimumSize(min(size.width(), max_width), size.height() + scroll_bar_height)
        return scroll_area


def prompt_for_columns(
    window: QWidget,
    dialog_queue: DialogQueue,
    previews: Mapping[Path, ColumnPreview],
    on_finished: Callable[[dict[Path, ReadOptions]], object],
) -> None:
    """Show one dialog for each layout, then pass on the files that were given roles."""
    remaining, read_options = dict(previews), dict[Path, ReadOptions]()

    def assign_roles(paths: list[Path], roles: tuple[str, ...]) -> None:
        """Record `roles` as the read options of every file in `paths`."""
        read_options.update(dict.fromkeys(paths, ReadOptions(columns=roles)))

    def create_dialog() -> ColumnsDialog:
        """Return the dialog for the first remaining file."""
        dialog = ColumnsDialog(window, remaining, assign_roles, is_opening=True)
        dialog.finished.connect(lambda: prompt_for_next_layout(dialog.get_paths()))
        return dialog

    def prompt_for_next_layout(answered_paths: list[Path]) -> None:
        """Drop `answered_paths`, then queue the next dialog or call `on_finished`."""
        for path in answered_paths:
            del remaining[path]
        if remaining:
            dialog_queue.enqueue(create_dialog)
        else:  # `on_finished` may close `window`, so the dialog has to finish closing first.
            QTimer.singleShot(0, window, lambda: on_finished(read_options))

    prompt_for_next_layout([])


def _build_role_combo(role: str, *, is_numeric: bool) -> QComboBox:
    """Build a list of short role names, each with its full description as a tooltip."""
    combo = QComboBox(maxVisibleItems=len(ROLE_DESCRIPTIONS))
    for index, option in enumerate(ROLE_DESCRIPTIONS if is_numeric else (KEEP, SKIP)):
        combo.addItem(ROLE_DESCRIPTIONS[option].partition(" (")[0], option)
        combo.setItemData(index, ROLE_DESCRIPTIONS[option], Qt.ItemDataRole.ToolTipRole)
    combo.setCurrentIndex(max(combo.findData(role), 0))
    return combo

"""The dialog that lists every keyboard shortcut and mouse gesture."""

from collections.abc import Mapping, Sequence

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QDialog, QGridLayout, QWidget

from mpg_annotator.key_names import format_drag
from mpg_annotator.widgets import controls

COLUMN_COUNT = 3


def list_mouse_gestures() -> list[tuple[str, str]]:
    """Return (input, description) rows for the mouse gestures and the class keys."""
    return [
        ("Click", "Use the tool"),
        ("Drag", "Orbit, or draw with the tool"),
        (format_drag("Ctrl"), "Orbit, in any tool"),
        ("Right-drag", f"Pan (also {format_drag('Shift')})"),
        ("Wheel", "Zoom to the cursor"),
        ("1 to 0", "Select a class, or answer"),
        ("Shift+1 to 0", "The next ten classes"),
    ]


class ShortcutsDialog(QDialog):
    """Lists the shortcuts by menu, in columns of similar height."""

    def __init__(self, parent: QWidget, shortcuts: Mapping[str, Sequence[tuple[str, str]]]) -> None:
        """Build the list from `shortcuts`, which maps a menu's name to its (key, title) rows."""
        super().__init__(parent)
        self.setWindowTitle("Keys")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        grid = QGridLayout(self)
        grid.setContentsMargins(20, 6, 4, 20)
        grid.setVerticalSpacing(4)
        column_heights = [0] * COLUMN_COUNT
        for title, rows in {"Mouse and classes": list_mouse_gestures(), **shortcuts}.items():
            column = column_heights.index(min(column_heights))
            heading = controls.create_label(title, "heading")
            heading.setAlignment(Qt.AlignmentFlag.AlignBottom)
            grid.addWidget(heading, column_heights[column] + 1, 2 * column, 1, 2)
            for row, (key, description) in enumerate(rows, start=column_heights[column] + 2):
                grid.addWidget(
                    controls.create_label(key, "key"), row, 2 * column, Qt.AlignmentFlag.AlignLeft
                )
                grid.addWidget(controls.create_label(f"{description}      "), row, 2 * column + 1)
            column_heights[column] += len(rows) + 2
        grid.setRowMinimumHeight(0, 8)

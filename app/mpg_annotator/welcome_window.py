"""The window that is shown while no project is open."""

from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtGui import QKeySequence
from PySide6.QtWidgets import QApplication, QWidget

from mpg.progress import Listener
from mpg_annotator.base_window import APPLICATION_NAME, BaseWindow
from mpg_annotator.dialogs import file_dialogs
from mpg_annotator.interfaces import ApplicationCommands
from mpg_annotator.preferences import list_recent_projects
from mpg_annotator.project_locations import ensure_demo_project, get_project_name
from mpg_annotator.tasks.preloading import wait_for_preloading
from mpg_annotator.theme import get_icon
from mpg_annotator.widgets import controls

INSTRUCTIONS = (
    "1   Open LAS, LAZ, PLY, E57, PCD, PTX or text scans, or drop them here.",
    "2   Click a few points of each class.",
    "3   Correct what the model gets wrong, and export.",
)


class WelcomeWindow(BaseWindow):
    """Offers to open scans, the demo, a recent project or a new project."""

    def __init__(self, controller: ApplicationCommands) -> None:
        super().__init__(controller)
        logo = controls.create_label()
        logo.setPixmap(QApplication.windowIcon().pixmap(56, 56))
        logo.setContentsMargins(0, 0, 8, 0)
        open_scans_button = controls.create_button(
            "Open scans…",
            lambda: file_dialogs.prompt_for_scans(self, controller.open_paths),
            "primary",
        )
        open_scans_button.setShortcut(QKeySequence.StandardKey.Open)
        self.demo_button = controls.create_button("Try the demo", self._open_demo)
        open_project_button = controls.create_button(
            "Open a project…",
            lambda: file_dialogs.prompt_for_directory(
                self, "Open a project", controller.open_project
            ),
        )
        new_project_button = controls.create_button(
            "New project…", lambda: controller.prompt_for_new_project(self)
        )
        self.recent_list = controls.ItemListView(_describe_project)
        self.recent_list.set_items(list_recent_projects())
        self.recent_list.setCursor(Qt.CursorShape.PointingHandCursor)
        self.recent_list.clicked.connect(
            lambda index: controller.open_project(self.recent_list.items[index.row()])
        )
        instructions = QWidget()
        controls.create_column(
            instructions, *(controls.create_label(text, "muted") for text in INSTRUCTIONS), margin=0
        )
        self.setCentralWidget(central_widget := QWidget())
        layout = controls.create_column(
            central_widget,
            controls.create_row(logo, controls.create_label(APPLICATION_NAME, "title"), None),
            instructions,
            controls.create_row(
                open_scans_button, self.demo_button, open_project_button, new_project_button
            ),
            self.warning_banner,
            margin=40,
        )
        layout.setSpacing(22)
        if self.recent_list.items:
            self.recent_list.setMinimumHeight(
                self.recent_list.sizeHintForRow(0) * len(self.recent_list.items)
            )
            recent_section = QWidget()
            controls.create_column(
                recent_section,
                controls.create_label("Recent projects", "heading"),
                self.recent_list,
                margin=0,
            )
            layout.addWidget(recent_section, 1)
        self.resize(640, 0)
        self.setFocus()

    def _open_demo(self) -> None:
        """Generate the demo project in the background if it is missing, then open it."""
        if not self.tasks.is_busy:
            self.demo_button.setText("Building a street…")
            self.tasks.start(
                "Building a street", _ensure_default_demo, self.controller.open_project
            )


def _ensure_default_demo(listener: Listener) -> Path:
    """Return the project of the default street. That is slow: call it off the GUI thread."""
    wait_for_preloading()
    from mpg.demo import Street

    return ensure_demo_project(Street(), listener)


def _describe_project(directory: Path) -> controls.ListItem:
    """Return the list item that shows a project's name and parent directory."""
    return controls.ListItem(
        get_project_name(directory), str(directory.parent), get_icon("folder-outline", "muted")
    )

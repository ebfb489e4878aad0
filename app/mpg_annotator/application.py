"""Switches between the application's windows, and reports uncaught exceptions."""

import gc
import logging
import sys
import traceback
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from importlib.resources import files
from logging.handlers import RotatingFileHandler
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING

from PySide6.QtCore import Qt, QTimer, QUrl
from PySide6.QtGui import QDesktopServices, QIcon
from PySide6.QtWidgets import QApplication, QMessageBox, QWidget

from mpg.errors import MpgError, format_error
from mpg.progress import ignore_event
from mpg.project import Project, is_project
from mpg.project.database import DATABASE_FILE_NAME
from mpg.scans import ReadOptions
from mpg.scans.formats import is_text_scan
from mpg_annotator import preferences, project_locations
from mpg_annotator.base_window import APPLICATION_NAME, BaseWindow
from mpg_annotator.dialogs.columns import prompt_for_columns
from mpg_annotator.dialogs.file_dialogs import prompt_for_save_path
from mpg_annotator.file_open import FileOpenFilter
from mpg_annotator.model.scan_import.scan_check import CheckedScans, check_scans
from mpg_annotator.tasks.preloading import preload_module, wait_for_preloading
from mpg_annotator.theme import THEMES, apply_theme
from mpg_annotator.welcome_window import WelcomeWindow

if TYPE_CHECKING:
    from mpg_annotator.model.workspace import Workspace

MAX_LOG_BYTES = 1_000_000
PRELOAD_DELAY_MILLISECONDS = 300  # so that imports do not compete with the frame in progress
logger = logging.getLogger("mpg_annotator")


class ApplicationController:
    """Owns the single open window and its workspace, the log file and the exception hook."""

    def __init__(self, application: QApplication) -> None:
        self.application = application
        self.window: BaseWindow | None = None
        self.workspace: Workspace | None = None
        self.log_file = preferences.get_data_directory() / "window.log"
        self.error_box: QMessageBox | None = None
        with suppress(OSError):
            self.log_file.parent.mkdir(parents=True, exist_ok=True)
            handler = RotatingFileHandler(self.log_file, "a", MAX_LOG_BYTES, 1, "utf-8", delay=True)
            handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
            for target_logger in (logger, logging.getLogger("mpg")):
                target_logger.handlers = [handler]
        application.setApplicationName(APPLICATION_NAME)
        application.setStyle("Fusion")
        application.setWindowIcon(QIcon(str(files("mpg_resources") / "icon.svg")))
        apply_theme(self.theme)
        application.setQuitOnLastWindowClosed(False)  # A window closes before the next opens.
        sys.excepthook = self._handle_exception
        self.file_open_filter = FileOpenFilter()
        self.file_open_filter.files_requested.connect(self.open_paths)
        # Only macOS sends these events, and the filter passes every other one through Python.
        if sys.platform == "darwin":
            application.installEventFilter(self.file_open_filter)

    @property
    def theme(self) -> str:
        """Return the theme name in the preferences, or "dark" if it is missing or unknown."""
        name = str(preferences.open_preferences().value("theme"))
        return name if name in THEMES else "dark"

    def set_theme(self, name: str) -> None:
        """Apply the theme called `name` and store it in the preferences."""
        preferences.open_preferences().setValue("theme", name)
        apply_theme(name)

    def set_auto_train(self, is_automatic: bool) -> None:
        """Enable or disable automatic training, and store the choice in the preferences."""
        preferences.open_preferences().setValue("auto_train", is_automatic)
        if self.workspace:
            self.workspace.training.set_automatic(is_automatic)

    def show_log(self) -> None:
        """Open the log file in the system's default application."""
        self.log_file.touch()
        QDesktopServices.openUrl(QUrl.fromLocalFile(self.log_file))

    def show_welcome(self) -> None:
        """Replace the current window with the welcome window, unless it refuses to close."""
        if self._close_window():
            self._show_window(WelcomeWindow(self))
            self._schedule_preload("mpg_annotator.workbench")

    def open_paths(self, paths: Sequence[Path]) -> None:
        """Open the first project in `paths`, or else the scans in `paths`.

        Scans open in the project that already contains them, or else in a new project.
        """
        directories = (path.parent if path.name == DATABASE_FILE_NAME else path for path in paths)
        if directory := next(filter(is_project, directories), None):
            self.open_project(directory)
            return
        scan_paths = project_locations.expand_scan_paths(paths)
        if not any(map(is_text_scan, scan_paths)):
            self._open_checked_scans(check_scans(scan_paths, (), ignore_event))
            return
        window = self._ensure_window()  # Reading a text scan's header reads the whole file.
        window.setCursor(Qt.CursorShape.BusyCursor)

        def on_scans_checked(checked: CheckedScans) -> None:
            """Restore the mouse cursor and open the checked scans."""
            window.unsetCursor()
            self._open_checked_scans(checked)

        window.tasks.start(
            "Checking the scans", partial(check_scans, scan_paths, ()), on_scans_checked
        )

    def open_project(
        self,
        directory: Path,
        *,
        create: bool = False,
        first_scans: Mapping[Path, ReadOptions | None] | None = None,
    ) -> bool:
        """Open the project in `directory`, and return whether it is open afterwards.

        `create` allows a new project, and `first_scans` are added before the window opens. The
        current window stays open if the project raises on opening or the user cancels closing.
        """
        if self.workspace and self.workspace.project.paths.root == directory.resolve():
            return True
        project = (
            Project.create(directory)
            if create and not is_project(directory)
            else Project(directory)
        )
        if not self._close_window():
            project.close()
            return False
        is_automatic = bool(preferences.open_preferences().value("auto_train", True, bool))
        with ExitStack() as rollback:
            rollback.callback(project.close)
            wait_for_preloading()
            from mpg_annotator.model.workspace import Workspace  # slow to import

            workspace = Workspace(project, auto_train=is_automatic)
            rollback.callback(workspace.close)
            workspace.scan_list.add_readable_scans(first_scans or {})
            from mpg_annotator.workbench import Workbench  # VTK loads while the scans are read

            self._show_window(Workbench(self, workspace))
            rollback.pop_all()
        self.workspace = workspace
        # The Training panel would import this, and with it SciPy, on the GUI thread.
        workspace.scene.first_frame_completed.connect(
            partial(self._schedule_preload, "mpg.workflows.model_store")
        )
        preferences.add_recent_project(project.paths.root)
        return True

    def prompt_for_new_project(self, parent: QWidget) -> None:
        """Ask for a path in a dialog over `parent`, and create a project there."""
        name = f"Untitled{project_locations.PROJECT_SUFFIX}"
        prompt_for_save_path(parent, "New project", name, partial(self.open_project, create=True))

    def show_warning(self, text: str) -> None:
        """Show `text` in the current window's warning banner, opening a window if necessary."""
        self._ensure_window().warning_banner.show_warning(text)

    def _schedule_preload(self, module_name: str) -> None:
        """Import `module_name` in the background, after the window has been drawn."""
        QTimer.singleShot(PRELOAD_DELAY_MILLISECONDS, partial(preload_module, module_name))

    def _ensure_window(self) -> BaseWindow:
        """Return the current window, opening the welcome window if there is none."""
        if self.window is None:
            self.show_welcome()
        assert self.window is not None
        return self.window

    def _open_checked_scans(self, checked: CheckedScans) -> None:
        """Open the project that contains the scans, or else ask for column roles and create one."""
        paths = [*checked.readable, *checked.ambiguous]
        if paths and is_project(directory := project_locations.find_project_directory(paths)):
            if self.open_project(directory) and self.workspace:
                self.workspace.scan_list.add_scans(paths)
        elif checked.ambiguous:

            def open_resolved_scans(read_options: Mapping[Path, ReadOptions]) -> None:
                """Open the scans with the column roles that the user assigned."""
                self._open_checked_scans(checked.resolve_columns(read_options))

            window = self._ensure_window()
            prompt_for_columns(window, window.dialog_queue, checked.ambiguous, open_resolved_scans)
            return
        elif paths:
            self.open_project(directory, create=True, first_scans=checked.readable)
        for error_text in checked.errors:
            self.show_warning(error_text)

    def _close_window(self) -> bool:
        """Close the current window, and return False if it refused."""
        return self.window is None or self.window.close()

    def _show_window(self, window: BaseWindow) -> None:
        """Show `window` and make it the current window."""
        self.window = window
        window.closed.connect(self._on_window_closed)
        window.show()

    def _on_window_closed(self) -> None:
        """Release the closed window's workspace, and quit unless another window opens."""
        if self.workspace:  # Free its point arrays now: `launch.GC_THRESHOLDS` delays collection.
            QTimer.singleShot(0, lambda: self.window and gc.collect())
        self.window = self.workspace = self.error_box = None
        QTimer.singleShot(0, self._quit_if_no_window)

    def _quit_if_no_window(self) -> None:
        """End the event loop if no window is open."""
        if self.window is None:
            self.application.quit()

    def _handle_exception(
        self,
        error_type: type[BaseException],
        error: BaseException,
        error_traceback: TracebackType | None,
    ) -> None:
        """Log an uncaught exception, and show it as a warning or, if unexpected, in a dialog.

        As `sys.excepthook`, this receives what any Qt handler raises. The event loop continues.
        """
        details = "".join(traceback.format_exception(error_type, error, error_traceback))
        logger.error(details)
        if isinstance(error, MpgError | OSError | MemoryError):
            self.show_warning(format_error(error))
        elif self.error_box is None:  # A repeating error must not open one dialog each time.
            self.error_box = message_box = QMessageBox(
                QMessageBox.Icon.Warning, APPLICATION_NAME, "", parent=self.window
            )
            message_box.setTextFormat(Qt.TextFormat.PlainText)
            message_box.setText(
                f"{format_error(error)}\n\nYour labels are saved, and you can continue. "
                f"The details are in {self.log_file}."
            )
            message_box.setDetailedText(details)
            message_box.finished.connect(lambda: setattr(self, "error_box", None))
            message_box.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
            message_box.open()

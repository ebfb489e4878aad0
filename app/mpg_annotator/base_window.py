"""The base class of the welcome window and the workbench."""

from pathlib import Path

from PySide6.QtCore import Qt, QTimer, Signal
from PySide6.QtGui import QCloseEvent, QDragEnterEvent, QDragMoveEvent, QDropEvent
from PySide6.QtWidgets import QMainWindow

from mpg_annotator.dialogs.queue import DialogQueue
from mpg_annotator.interfaces import ApplicationCommands
from mpg_annotator.tasks.executors import TaskManager
from mpg_annotator.widgets.notifications import WarningBanner

APPLICATION_NAME = "MPG Annotator"


class BaseWindow(QMainWindow):
    """Accepts dropped files, and owns a warning banner, a dialog queue and a task manager."""

    closed = Signal()

    def __init__(self, controller: ApplicationCommands, project_name: str = "") -> None:
        super().__init__()
        project_name = project_name.replace(
            "[*]", "[*][*]"
        )  # Qt reserves [*] as its modified marker.
        self.setWindowTitle(
            f"{project_name} – {APPLICATION_NAME}" if project_name else APPLICATION_NAME
        )
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.setContextMenuPolicy(Qt.ContextMenuPolicy.NoContextMenu)
        self.setAcceptDrops(True)
        self.controller, self.warning_banner = controller, WarningBanner()
        self.dialog_queue, self.tasks = DialogQueue(self), TaskManager(self)

    def open_dropped_paths(self, paths: list[Path]) -> None:
        """Open the project or scans that were dropped on the window."""
        self.controller.open_paths(paths)

    def closeEvent(self, event: QCloseEvent) -> None:
        """Discard the queued dialogs, stop the background tasks and emit `closed`."""
        self.dialog_queue.clear()
        self.tasks.close()
        self.closed.emit()

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        """Accept a drag that carries local files."""
        _accept_files(event)

    def dragMoveEvent(self, event: QDragMoveEvent) -> None:
        """Keep accepting a drag that carries local files."""
        _accept_files(event)

    def dropEvent(self, event: QDropEvent) -> None:
        """Open the dropped paths after returning, because the file manager blocks until then."""
        paths = _accept_files(event)
        QTimer.singleShot(0, self, lambda: self.open_dropped_paths(paths))


def _accept_files(event: QDropEvent) -> list[Path]:
    """Accept `event` as a copy if it carries local files, and return their paths.

    A move is never accepted, because the file manager may then delete the source file.
    """
    paths = [Path(url.toLocalFile()) for url in event.mimeData().urls() if url.isLocalFile()]
    event.setDropAction(Qt.DropAction.CopyAction)
    event.setAccepted(bool(paths) and event.dropAction() == Qt.DropAction.CopyAction)
    return paths

"""Files that the system asks the application to open, as macOS does for Finder and the Dock."""

from pathlib import Path

from PySide6.QtCore import QEvent, QObject, QTimer, Signal
from PySide6.QtGui import QFileOpenEvent

BATCH_INTERVAL_MILLISECONDS = 100


class FileOpenFilter(QObject):
    """Collects the system's events, one for each file, so that a selection opens as one project."""

    files_requested = Signal(list)

    def __init__(self) -> None:
        super().__init__()
        self._paths: list[Path] = []
        self._timer = QTimer(self, singleShot=True, interval=BATCH_INTERVAL_MILLISECONDS)
        self._timer.timeout.connect(self._emit_paths)

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        """Consume a file-open event and queue its path; pass every other event on."""
        if not (isinstance(event, QFileOpenEvent) and event.file()):
            return False
        self._paths.append(Path(event.file()))
        self._timer.start()
        return True

    def _emit_paths(self) -> None:
        """Emit `files_requested` with the queued paths, and clear the queue."""
        paths, self._paths = self._paths, []
        self.files_requested.emit(paths)

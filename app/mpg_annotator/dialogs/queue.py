"""Dialogs that background work asks for, shown one at a time."""

from collections import deque
from collections.abc import Callable

from PySide6.QtCore import QObject, Qt, QTimer
from PySide6.QtWidgets import QApplication, QDialog

POLL_INTERVAL_MILLISECONDS = 50


class DialogQueue(QObject):
    """Opens each dialog when no other dialog or menu is open and no drag is in progress."""

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self._factories: deque[Callable[[], QDialog]] = deque()
        self._timer = QTimer(self, interval=POLL_INTERVAL_MILLISECONDS)
        self._timer.timeout.connect(self._open_next)

    @property
    def is_empty(self) -> bool:
        return not self._factories

    def enqueue(self, create_dialog: Callable[[], QDialog]) -> None:
        """Queue a dialog. `create_dialog` is called only when that dialog is about to open."""
        self._factories.append(create_dialog)
        self._timer.start()

    def clear(self) -> None:
        """Discard the dialogs that have not opened yet."""
        self._factories.clear()

    def _open_next(self) -> None:
        """Open the next queued dialog if the user is not busy, or stop polling if there is none."""
        if self.is_empty:
            self._timer.stop()
        elif not (
            QApplication.activeModalWidget()
            or QApplication.activePopupWidget()
            or QApplication.mouseButtons() != Qt.MouseButton.NoButton
        ):
            self._factories.popleft()().open()

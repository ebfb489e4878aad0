"""The widget that contains the whole 3D view."""

from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtGui import QPainter
from PySide6.QtWidgets import QGridLayout, QVBoxLayout, QWidget

from mpg.atomic import write_atomically
from mpg.errors import ExportError
from mpg_annotator.model.workspace import Workspace
from mpg_annotator.viewer.canvas import Canvas
from mpg_annotator.viewer.input_overlay import InputOverlay


class Viewer(QWidget):
    """Stacks the canvas, the input overlay and the message cards."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self.setMinimumSize(360, 280)
        self.canvas, self.input_overlay = Canvas(workspace.scene), InputOverlay(workspace)
        self._card_layout = QVBoxLayout()
        self._card_layout.setContentsMargins(10, 10, 10, 10)
        self._card_layout.addStretch()
        layout = QGridLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self.canvas, 0, 0)
        layout.addWidget(self.input_overlay, 0, 0)
        layout.addLayout(self._card_layout, 0, 0)
        self.setFocusProxy(self.input_overlay)

    def add_card(self, card: QWidget) -> None:
        """Place `card` at the top of the view, below the cards that were added earlier."""
        self._card_layout.insertWidget(
            self._card_layout.count() - 1, card, 0, Qt.AlignmentFlag.AlignHCenter
        )

    def save_screenshot(self, path: Path) -> None:
        """Write the view and its annotations to the image file `path`, or raise `ExportError`."""
        image = self.canvas.grabFramebuffer()
        with QPainter(image) as painter:
            self.input_overlay.draw_annotations(painter)
        with write_atomically(path) as temporary_path:
            if not image.save(str(temporary_path)):
                raise ExportError(
                    f"{path} cannot be written. Choose another folder or a .png name."
                )

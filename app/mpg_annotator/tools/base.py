"""The base class of the labelling tools."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import Enum, auto
from typing import ClassVar

import numpy as np
from PySide6.QtCore import QPointF
from PySide6.QtGui import QColor, QImage, QPainter

from mpg_annotator.key_names import format_drag
from mpg_annotator.model.rendering.picking import Hit
from mpg_annotator.model.selection.point_selection import EditMode
from mpg_annotator.model.view.camera import Pixel
from mpg_annotator.model.workspace import Workspace
from mpg_annotator.tools.navigation import Drag

EDIT_MODE_COLOURS = {EditMode.ERASE: "#FF5A5A", EditMode.ACCEPT: "#FFFFFF"}


class ToolOption(Enum):
    """Identifies a field of `ToolSettings` that the tool options bar can show."""

    SELECT_OCCLUDED = auto()
    SOURCE = auto()
    RADIUS = auto()
    TOLERANCE = auto()


class Tool(ABC):
    """Converts a mouse gesture into one call on the editor, and draws the gesture's preview."""

    name: ClassVar[str]
    icon: ClassVar[str]
    key: ClassVar[str]
    tip: ClassVar[str]
    hint: ClassVar[str] = ""  # replaces the next-step hint in the status bar
    uses_drag: ClassVar[bool] = False  # if so, orbiting the view needs a modifier key
    edits_labels: ClassVar[bool] = True  # if so, the edit mode applies to it
    options: ClassVar[tuple[ToolOption, ...]] = ()  # the settings that the tool uses

    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.scene, self.editor = workspace, workspace.scene, workspace.editor

    @abstractmethod
    def press(self, start: Pixel) -> Drag:
        """Return the generator that handles a left-button drag from `start` until its release."""

    @abstractmethod
    def draw_preview(self, painter: QPainter, hover_position: QPointF | None) -> None:
        """Draw the gesture in progress. `hover_position` is the hovered point's pixel, if any."""

    def format_hint(self) -> str:
        """Return `hint`, plus the platform's modifier key for orbiting if the tool uses drags."""
        return (
            f"{self.hint} {format_drag('Ctrl')} orbits the view." if self.uses_drag else self.hint
        )

    def pick_point(self, pixel: Pixel) -> Hit | None:
        """Return the scan point that a click at `pixel` would select, if any."""
        return self.scene.pick_point(pixel)

    def handle_double_click(self, pixel: Pixel) -> bool:
        """Handle a double click; return False to have its second click treated as a new press."""
        return True

    def refine_selection(self, pixel: Pixel, *, is_included: bool) -> None:  # noqa: B027
        """Handle a Shift+click, for which `is_included` is true, or a Ctrl+click."""

    def finish_gesture(self) -> bool:
        """Apply a multi-click gesture, and return whether one was in progress."""
        return False

    def cancel_gesture(self) -> None:  # noqa: B027
        """Discard the gesture in progress without applying it."""

    def get_mode_colour(self, alpha: int = 255) -> QColor:
        """Return the preview colour: the active class's, or a fixed one to erase or accept."""
        active_class = self.editor.active_class
        class_colour = active_class.colour if active_class else "#FFFFFF"
        colour = QColor(EDIT_MODE_COLOURS.get(self.editor.settings.mode, class_colour))
        colour.setAlpha(alpha)
        return colour

    def apply_shape(self, draw_shape: Callable[[QPainter, QColor], None]) -> None:
        """Rasterise `draw_shape` into a viewport mask, and apply the edit mode to its points."""
        camera = self.scene.camera
        image = QImage(camera.width, camera.height, QImage.Format.Format_Grayscale8)
        image.fill(0)
        with QPainter(image) as painter:
            draw_shape(painter, QColor("white"))
        rows = np.frombuffer(image.constBits(), np.uint8).reshape(camera.height, -1)
        self.editor.apply_mask(rows[:, : camera.width] > 0)

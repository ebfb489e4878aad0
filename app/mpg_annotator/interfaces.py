"""The protocols through which windows, actions and panels use the objects that own them.

An owner imports its parts, so a part imports these protocols instead of the owner's class.
"""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeAlias

from PySide6.QtCore import SignalInstance
from PySide6.QtGui import QAction
from PySide6.QtWidgets import QApplication, QDockWidget, QMenu, QWidget

if TYPE_CHECKING:  # The welcome window imports this module, and must not wait for VTK to load.
    from mpg_annotator.dialogs.queue import DialogQueue
    from mpg_annotator.model.workspace import Workspace
    from mpg_annotator.tools import Tool
    from mpg_annotator.viewer.viewer import Viewer


class ActionId(Enum):
    """Identifies an action that a panel or toolbar shows, independently of its menu text."""

    EXPORT = auto()
    REPORT = auto()
    UNDO = auto()
    REDO = auto()
    LABEL_MODE = auto()
    ERASE_MODE = auto()
    ACCEPT_MODE = auto()
    SELECT_OCCLUDED = auto()
    OVERLAY = auto()
    EYE_DOME = auto()
    MARKERS = auto()
    FACE_WALL = auto()
    FRAME_SCANS = auto()
    ORTHOGRAPHIC = auto()
    SLAB = auto()
    SECTION = auto()
    CLIP_BOX = auto()
    CLIP_CEILING = auto()
    HIDE_CONFIDENT = auto()
    SHOW_ALL = auto()
    ADD_SCANS = auto()
    SCAN_DONE = auto()
    ORIENTATION = auto()
    RELINK = auto()
    SUGGEST = auto()
    FINISH_MODE = auto()
    TRAIN = auto()
    AUTO_TRAIN = auto()
    IMAGE_FEATURES = auto()


class MenuId(Enum):
    """Identifies a menu that a panel or toolbar shows, independently of its title."""

    VIEW_DIRECTIONS = auto()
    CLASSES = auto()
    PRESETS = auto()
    SCANS = auto()


# The id of the action that activates a tool is the tool's class.
ActionKey: TypeAlias = "ActionId | type[Tool]"


class ActionLookup(Protocol):
    """Finds a window's Qt actions and menus by id."""

    def get_action(self, action_id: ActionKey) -> QAction:
        """Return the Qt action registered under `action_id`, or raise `KeyError`."""

    def get_menu(self, menu_id: MenuId) -> QMenu:
        """Return the Qt menu registered under `menu_id`, or raise `KeyError`."""


class ApplicationCommands(Protocol):
    """Declares the application-wide operations that a window can request."""

    @property
    def application(self) -> QApplication: ...

    @property
    def theme(self) -> str: ...

    def set_theme(self, name: str) -> None:
        """Apply the theme called `name` and store it in the preferences."""

    def set_auto_train(self, is_automatic: bool) -> None:
        """Enable or disable automatic training, and store the choice in the preferences."""

    def show_log(self) -> None:
        """Open the log file in the system's default application."""

    def show_welcome(self) -> None:
        """Replace the current window with the welcome window."""

    def open_paths(self, paths: Sequence[Path]) -> None:
        """Open the first project in `paths`, or else the scans in `paths`."""

    def open_project(self, directory: Path) -> bool:
        """Open the project in `directory`, and return whether it is open afterwards."""

    def prompt_for_new_project(self, parent: QWidget) -> None:
        """Ask for a path in a dialog over `parent`, and create a project there."""


class ProjectWindow(Protocol):
    """Declares the parts of `Workbench` that both actions and panels use."""

    @property
    def workspace(self) -> "Workspace": ...

    @property
    def viewer(self) -> "Viewer": ...

    @property
    def docks(self) -> Mapping[str, QDockWidget]: ...

    def window(self) -> QWidget:
        """Return the top-level widget, which is the parent of every dialog."""


class PanelHost(ProjectWindow, Protocol):
    """Declares the parts of `Workbench` that panels and toolbars use."""

    @property
    def action_registry(self) -> ActionLookup: ...

    @property
    def closed(self) -> SignalInstance: ...


class ActionHost(ProjectWindow, Protocol):
    """Declares the parts of `Workbench` that the action table uses."""

    @property
    def controller(self) -> ApplicationCommands: ...

    @property
    def dialog_queue(self) -> "DialogQueue": ...

    @property
    def is_typing(self) -> bool: ...

    def confirm_input(self) -> None:
        """Close the lasso's polygon, or else answer the open question with its first candidate."""

    def cancel_input(self) -> None:
        """Cancel the current gesture, close the open question and dismiss the visible warnings."""

    def start_audit(self) -> None:
        """Show the Quality panel and the next audit question."""

    def show_shortcuts(self) -> None:
        """Open the dialog that lists the keyboard shortcuts and mouse gestures."""

"""The main window of an open project."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path

from PySide6.QtCore import QByteArray, QSize, Qt
from PySide6.QtGui import QCloseEvent, QKeySequence, QShortcut
from PySide6.QtWidgets import (
    QAbstractSpinBox,
    QApplication,
    QDockWidget,
    QLineEdit,
    QMessageBox,
    QScrollArea,
    QTabWidget,
    QWidget,
)

from mpg.project import is_project
from mpg.project.classes import SHORTCUT_KEYS
from mpg.scans import ReadOptions
from mpg_annotator.action_registry import ActionRegistry
from mpg_annotator.actions import menus
from mpg_annotator.base_window import BaseWindow
from mpg_annotator.dialogs.class_import import ExistingClassesDialog
from mpg_annotator.dialogs.columns import prompt_for_columns
from mpg_annotator.dialogs.merge import MergeDialog
from mpg_annotator.dialogs.shortcuts import ShortcutsDialog
from mpg_annotator.interfaces import ApplicationCommands
from mpg_annotator.model.scan_import.class_mapping import ClassImportPrompt
from mpg_annotator.model.scan_import.scan_check import CheckedScans
from mpg_annotator.model.workspace import Workspace
from mpg_annotator.panels.classes import ClassesPanel
from mpg_annotator.panels.objects import ObjectsPanel
from mpg_annotator.panels.quality import AuditCard, QualityPanel
from mpg_annotator.panels.review import QuestionCard, ReviewPanel
from mpg_annotator.panels.scans import ScansPanel
from mpg_annotator.panels.status_bar import StatusBar
from mpg_annotator.panels.toolbars import MainToolbar, ToolOptionsBar
from mpg_annotator.panels.training import TrainingPanel
from mpg_annotator.panels.view import ViewPanel
from mpg_annotator.preferences import open_preferences
from mpg_annotator.project_locations import expand_scan_paths, get_project_name
from mpg_annotator.viewer.viewer import Viewer
from mpg_annotator.widgets import controls
from mpg_annotator.widgets.notifications import Toast

LEFT, RIGHT = Qt.DockWidgetArea.LeftDockWidgetArea, Qt.DockWidgetArea.RightDockWidgetArea
# Panels on the left are stacked, and those on the right are tabs.
PANELS: dict[str, tuple[Callable[["Workbench"], QWidget], Qt.DockWidgetArea]] = {
    "Classes": (ClassesPanel, LEFT),
    "Scans": (ScansPanel, LEFT),
    "View": (ViewPanel, RIGHT),
    "Training": (TrainingPanel, RIGHT),
    "Review": (ReviewPanel, RIGHT),
    "Quality": (QualityPanel, RIGHT),
    "Objects": (ObjectsPanel, RIGHT),
}
DEFAULT_SIZE = (1500, 920)
FRAME_SIZE = (16, 48)  # the title bar and borders, which Qt's sizes exclude
PANEL_WIDTH = 280


class Workbench(BaseWindow):
    """Arranges the viewer, panels, toolbars and menus around one `Workspace`.

    The parts that other parts use (`viewer`, `docks` and `action_registry`) are created on first
    access, so the order of construction does not matter.
    """

    def __init__(self, controller: ApplicationCommands, workspace: Workspace) -> None:
        super().__init__(controller, get_project_name(workspace.project.paths.root))
        self.workspace = workspace
        workspace.session.setParent(self)  # so that Qt deletes the model too, on this thread
        self.toast = Toast()
        self.question_card = QuestionCard(workspace)
        self.audit_card = AuditCard(workspace)
        for card in (self.question_card, self.audit_card, self.warning_banner, self.toast):
            self.viewer.add_card(card)
        self.panels = {name: create_panel(self) for name, (create_panel, _) in PANELS.items()}
        self.tool_options = ToolOptionsBar(self)
        self.status_bar = StatusBar(self)
        self._build_layout()
        self._connect_signals()
        focus_widget = self.viewer if workspace.project.scheme else self.panels["Classes"]
        focus_widget.setFocus()

    @cached_property
    def viewer(self) -> Viewer:
        """Return the 3D view of the workspace's scene."""
        return Viewer(self.workspace)

    @cached_property
    def docks(self) -> dict[str, QDockWidget]:
        """Return the dock widget of each panel, by its name in `PANELS`."""
        return {name: QDockWidget(name, self) for name in PANELS}

    @cached_property
    def action_registry(self) -> ActionRegistry:
        """Return the registry of this window's menus and actions."""
        return ActionRegistry(self, menus(self))

    @property
    def is_typing(self) -> bool:
        """Return whether a text field or spin box has the keyboard focus."""
        return isinstance(QApplication.focusWidget(), QLineEdit | QAbstractSpinBox)

    def confirm_input(self) -> None:
        """Close the lasso's polygon, or else answer the open question with its first candidate."""
        question = self.workspace.review.question
        had_gesture = self.viewer.input_overlay.tool.finish_gesture()
        if not had_gesture and question and question.candidate_class_ids:
            self.workspace.review.answer_question(question.candidate_class_ids[0])
        self.viewer.input_overlay.update()

    def cancel_input(self) -> None:
        """Cancel the current gesture, close the open question and dismiss the visible warnings."""
        self.viewer.input_overlay.cancel_gesture()
        self.workspace.review.close_question()
        self.warning_banner.dismiss_messages()
        self.viewer.setFocus()

    def start_audit(self) -> None:
        """Show the Quality panel and the next audit question."""
        self.docks["Quality"].show()
        self.docks["Quality"].raise_()
        self.workspace.audit.show_next_question()

    def show_shortcuts(self) -> None:
        """Open the dialog that lists the keyboard shortcuts and mouse gestures."""
        ShortcutsDialog(self, self.action_registry.shortcuts).show()

    def open_dropped_paths(self, paths: list[Path]) -> None:
        """Open a dropped project, or else add the dropped scans to this project."""
        if any(map(is_project, paths)):
            super().open_dropped_paths(paths)
        else:
            self.workspace.scan_list.add_scans(expand_scan_paths(paths))

    def closeEvent(self, event: QCloseEvent) -> None:
        """Save the layout and close the workspace, unless the user keeps a running task."""
        tasks = self.workspace.session.tasks
        if tasks.current_task and tasks.has_user_tasks and not self._confirm_task_cancellation():
            event.ignore()
            return
        open_preferences().setValue("geometry", self.saveGeometry())
        open_preferences().setValue("layout", self.saveState())
        self.status_bar.timer.stop()
        self.controller.application.focusChanged.disconnect(self.action_registry.refresh_actions)
        try:
            self.workspace.close()
        finally:
            self.viewer.canvas.close()
            super().closeEvent(event)

    def _prompt_for_columns(self, checked: CheckedScans) -> None:
        """Ask for the column roles of the ambiguous text scans, then add the readable scans."""

        def add_resolved_scans(read_options: Mapping[Path, ReadOptions]) -> None:
            """Add the scans that are readable with `read_options`."""
            resolved = checked.resolve_columns(read_options)
            self.workspace.scan_list.add_readable_scans(resolved.readable)

        prompt_for_columns(self, self.dialog_queue, checked.ambiguous, add_resolved_scans)

    def _prompt_for_classes(self, prompt: ClassImportPrompt) -> None:
        """Queue the dialog that asks whether to import the scan files' existing classes."""
        self.dialog_queue.enqueue(partial(ExistingClassesDialog, self, self.workspace, prompt))

    def _confirm_task_cancellation(self) -> bool:
        """Ask in a blocking dialog whether to cancel the running task, and return the answer."""
        question = "An export or import is still running. Stop it and close? Your labels are saved."
        return QMessageBox.question(self, "Close", question) == QMessageBox.StandardButton.Yes

    def _build_layout(self) -> None:
        """Place the viewer, toolbars and docks, then restore the saved geometry and layout."""
        central_widget = QWidget()
        column = controls.create_column(central_widget, self.tool_options, self.viewer, margin=0)
        column.setSpacing(0)
        self.setCentralWidget(central_widget)
        self.addToolBar(MainToolbar(self))
        self.setStatusBar(self.status_bar)
        self.setTabPosition(RIGHT, QTabWidget.TabPosition.North)
        self.setDocumentMode(True)
        left_docks, right_docks = self._add_docks(LEFT), self._add_docks(RIGHT)
        for first, second in pairwise(right_docks):
            self.tabifyDockWidget(first, second)
        right_docks[0].raise_()
        available_size = QApplication.primaryScreen().availableSize() - QSize(*FRAME_SIZE)
        self.resize(QSize(*DEFAULT_SIZE).boundedTo(available_size))
        widths, heights = [PANEL_WIDTH] * 2, [self.height() // 2, self.height() // 4]
        self.resizeDocks([left_docks[0], right_docks[0]], widths, Qt.Orientation.Horizontal)
        self.resizeDocks(left_docks[:2], heights, Qt.Orientation.Vertical)
        for key, restore in (("geometry", self.restoreGeometry), ("layout", self.restoreState)):
            if isinstance(saved_state := open_preferences().value(key), QByteArray):
                restore(saved_state)

    def _add_docks(self, area: Qt.DockWidgetArea) -> list[QDockWidget]:
        """Dock the panels that `PANELS` assigns to `area`, and return their dock widgets."""
        names = [name for name, (_, panel_area) in PANELS.items() if panel_area == area]
        for name in names:
            dock, panel = self.docks[name], self.panels[name]
            dock.setWidget(panel if area == LEFT else _wrap_in_scroll_area(panel))
            dock.setObjectName(name)
            dock.setTitleBarWidget(QWidget(dock))
            dock.setFeatures(QDockWidget.DockWidgetFeature.DockWidgetClosable)
            self.addDockWidget(area, dock)
        return [self.docks[name] for name in names]

    def _connect_signals(self) -> None:
        """Bind the class keys, and connect the model's signals to dialogs, messages and actions."""
        workspace = self.workspace
        for key in SHORTCUT_KEYS:
            handle_key = partial(workspace.handle_class_key, key)
            QShortcut(QKeySequence(key), self, handle_key, autoRepeat=False)
        workspace.existing_classes.prompt_requested.connect(self._prompt_for_classes)
        workspace.delivery.merge_planned.connect(
            lambda plan: self.dialog_queue.enqueue(partial(MergeDialog, self, workspace, plan))
        )
        workspace.scan_list.columns_needed.connect(self._prompt_for_columns)
        workspace.objects.changed.connect(self.viewer.input_overlay.update)
        workspace.session.message_posted.connect(self.toast.show_message)
        workspace.session.message_posted.connect(self.warning_banner.show_message)
        for signal in (
            workspace.session.snapshot_changed,
            workspace.open_scans.changed,
            workspace.editor.changed,
            workspace.scene.display_changed,
            workspace.camera_controller.camera_stopped,
            workspace.training.changed,
            self.controller.application.focusChanged,
        ):
            signal.connect(self.action_registry.refresh_actions)


def _wrap_in_scroll_area(panel: QWidget) -> QScrollArea:
    """Return a vertically scrolling area that contains `panel`."""
    scroll_area = controls.disable_click_focus(QScrollArea(widgetResizable=True))
    scroll_area.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
    scroll_area.setMinimumWidth(PANEL_WIDTH)
    scroll_area.setWidget(panel)
    return scroll_area

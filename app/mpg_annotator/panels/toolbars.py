"""The main toolbar, and the bar of tool options above the 3D view."""

from collections.abc import Sequence

from PySide6.QtCore import QSignalBlocker, QSize, Qt
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QDoubleSpinBox, QSizePolicy, QSpinBox, QToolBar, QToolButton, QWidget

from mpg_annotator.interfaces import ActionId, ActionKey, MenuId, PanelHost
from mpg_annotator.model.controllers.editor import BRUSH_RADIUS_LIMITS
from mpg_annotator.model.selection.point_selection import ANY_POINTS, PREDICTED_POINTS, EditMode
from mpg_annotator.theme import get_icon
from mpg_annotator.tools import TOOLS
from mpg_annotator.tools.base import ToolOption
from mpg_annotator.widgets import controls

MAX_CLASS_NAME_PIXELS = 110


def _create_spacer() -> QWidget:
    """Return an empty widget that expands horizontally."""
    spacer = QWidget()
    spacer.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Preferred)
    return spacer


def _fit_button_labels(toolbar: QWidget, buttons: Sequence[QToolButton]) -> None:
    """Show the text of as many of the first `buttons` as fit `toolbar`, and the others' icons.

    Qt would instead hide other buttons or widen the window.
    """
    for button in buttons:
        button.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonTextBesideIcon)
    for button in reversed(buttons):
        if toolbar.sizeHint().width() > toolbar.width():
            button.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonIconOnly)


class MainToolbar(QToolBar):
    """Shows buttons for undo, the tools, the camera, training and export."""

    def __init__(self, host: PanelHost) -> None:
        super().__init__(movable=False, iconSize=QSize(18, 18))
        self.setObjectName("tools")
        self._registry = host.action_registry
        self._add_buttons(ActionId.UNDO, ActionId.REDO, show_text=False)
        self.addSeparator()
        tool_buttons = self._add_buttons(*TOOLS)
        self.addSeparator()
        view_buttons = self._add_buttons(ActionId.OVERLAY, ActionId.FACE_WALL)
        self._add_buttons(ActionId.FRAME_SCANS, ActionId.ORTHOGRAPHIC, show_text=False)
        directions_menu = self._registry.get_menu(MenuId.VIEW_DIRECTIONS)
        self.addWidget(controls.create_menu_button(directions_menu, "cube-scan", "Standard views"))
        self.addWidget(_create_spacer())
        step_buttons = self._add_buttons(ActionId.SUGGEST, ActionId.TRAIN, ActionId.FINISH_MODE)
        self.addSeparator()
        export_buttons = self._add_buttons(ActionId.EXPORT)
        self._labelled_buttons = export_buttons + step_buttons + tool_buttons + view_buttons
        self._registry.get_action(ActionId.TRAIN).toggled.connect(self._update_train_button)

    def resizeEvent(self, event: QResizeEvent) -> None:
        """Show or hide the buttons' text to fit the new width."""
        _fit_button_labels(self, self._labelled_buttons)

    def _add_buttons(self, *action_ids: ActionKey, show_text: bool = True) -> list[QToolButton]:
        """Append one button for each action, and return the buttons."""
        buttons = [
            controls.create_tool_button(self._registry.get_action(action_id), show_text=show_text)
            for action_id in action_ids
        ]
        for button in buttons:
            self.addWidget(button)
        return buttons

    def _update_train_button(self, is_training: bool) -> None:
        """Switch the Train button's text and icon between starting and stopping."""
        action = self._registry.get_action(ActionId.TRAIN)
        action.setIconText("Stop training" if is_training else "Train")
        action.setIcon(get_icon("stop" if is_training else "play"))
        _fit_button_labels(self, self._labelled_buttons)


class ToolOptionsBar(QWidget):
    """Shows the edit mode, and the settings that the active tool uses."""

    def __init__(self, host: PanelHost) -> None:
        super().__init__()
        editor, get_action = host.workspace.editor, host.action_registry.get_action
        self._host, self._editor = host, editor
        self._label_button = controls.create_button(
            "", get_action(ActionId.LABEL_MODE).trigger, "label_mode"
        )
        self._label_button.setCheckable(True)
        self._label_button.setToolTip("The class that the tools assign. The number keys change it.")
        self.source_combo = controls.ValueComboBox(
            lambda source: editor.update_settings(source=source)
        )
        self.source_combo.setToolTip("Limit the tool to points of one kind")
        self.source_combo.setMinimumContentsLength(15)
        min_radius, max_radius = BRUSH_RADIUS_LIMITS
        self._radius_spin_box = QSpinBox(
            minimum=min_radius, maximum=max_radius, prefix="Size ", suffix=" px"
        )
        self._radius_spin_box.valueChanged.connect(
            lambda pixels: editor.update_settings(radius=pixels)
        )
        self._tolerance_spin_box = QDoubleSpinBox(
            minimum=0.2, maximum=100, decimals=1, prefix="Within ", suffix=" cm"
        )
        self._tolerance_spin_box.setToolTip("The maximum distance of a point from the fitted plane")
        self._tolerance_spin_box.valueChanged.connect(
            lambda centimetres: editor.update_settings(tolerance=centimetres / 100)
        )
        for spin_box in (self._radius_spin_box, self._tolerance_spin_box):
            spin_box.setKeyboardTracking(False)
            spin_box.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
        self._labelled_buttons = [
            controls.create_tool_button(get_action(action_id), show_text=True)
            for action_id in (ActionId.ERASE_MODE, ActionId.ACCEPT_MODE, ActionId.SHOW_ALL)
        ]
        erase_button, accept_button, self._show_all_button = self._labelled_buttons
        occluded_check_box = controls.create_check_box(get_action(ActionId.SELECT_OCCLUDED))
        occluded_check_box.setObjectName("select_occluded")
        self._option_widgets: dict[ToolOption, QWidget] = {
            ToolOption.SELECT_OCCLUDED: occluded_check_box,
            ToolOption.SOURCE: self.source_combo,
            ToolOption.RADIUS: self._radius_spin_box,
            ToolOption.TOLERANCE: self._tolerance_spin_box,
        }
        self._mode_buttons = mode_buttons = (self._label_button, erase_button, accept_button)
        row = controls.create_row(
            *mode_buttons, *self._option_widgets.values(), None, self._show_all_button
        )
        row.insertSpacing(len(mode_buttons), 14)
        controls.create_column(self, row, margin=4)
        self.setFixedHeight(self.sizeHint().height())  # A change of tool must not resize the view.
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        editor.changed.connect(self._update_widgets)
        host.workspace.scene.display_changed.connect(self._update_widgets)
        self._update_widgets()

    def resizeEvent(self, event: QResizeEvent) -> None:
        """Show or hide the buttons' text to fit the new width."""
        _fit_button_labels(self, self._labelled_buttons)

    def _update_widgets(self) -> None:
        """Show the editor's settings, and hide the options that the active tool does not use."""
        workspace, settings = self._host.workspace, self._editor.settings
        self._update_label_button()
        sources = [("On any points", ANY_POINTS), ("Except my labels", PREDICTED_POINTS)]
        for label_class in workspace.project.scheme:
            sources.append((f"Only on {label_class.name}", label_class.id))
        self.source_combo.set_options(sources, settings.source)
        with QSignalBlocker(self._radius_spin_box):
            self._radius_spin_box.setValue(settings.radius)
        with QSignalBlocker(self._tolerance_spin_box):
            self._tolerance_spin_box.setValue(settings.tolerance * 100)
        tool = self._host.viewer.input_overlay.tool
        for button in self._mode_buttons:
            button.setVisible(tool.edits_labels)
        for option, widget in self._option_widgets.items():
            widget.setVisible(option in tool.options)
        self._show_all_button.setVisible(workspace.scene.display.hides_points)
        _fit_button_labels(self, self._labelled_buttons)

    def _update_label_button(self) -> None:
        """Show the active class on the Label button, and check the button in label mode."""
        if active_class := self._editor.active_class:
            name = self.fontMetrics().elidedText(
                active_class.name, Qt.TextElideMode.ElideRight, MAX_CLASS_NAME_PIXELS
            )
            text, icon = f"Label as {name}", controls.create_swatch(active_class.colour)
        else:
            text, icon = "Label", get_icon("label-outline")
        self._label_button.setText(controls.escape_mnemonics(text))
        self._label_button.setIcon(icon)
        self._label_button.setChecked(self._editor.settings.mode is EditMode.LABEL)

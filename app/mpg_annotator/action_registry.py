"""Builds Qt's menus and shortcuts from the action table."""

from collections import defaultdict
from collections.abc import Sequence

from PySide6.QtCore import QObject
from PySide6.QtGui import QAction, QKeySequence
from PySide6.QtWidgets import QMainWindow, QMenu

from mpg_annotator.actions import Action, Menu
from mpg_annotator.interfaces import ActionKey, MenuId
from mpg_annotator.theme import get_icon


class ActionRegistry(QObject):
    """Fills a window's menu bar from `table`, and finds the Qt actions and menus by id.

    It caches no state: `refresh_actions` reads every checked and enabled state from the model.
    """

    def __init__(self, window: QMainWindow, table: Sequence[Menu]) -> None:
        super().__init__(window)
        self._window = window
        self.qt_actions: dict[QAction, Action] = {}  # each with its row of the table
        self.qt_menus: dict[QMenu, Menu] = {}
        self.shortcuts: dict[str, list[tuple[str, str]]] = defaultdict(list)  # (key, title) by menu
        for menu in table:
            window.menuBar().addMenu(self._create_menu(menu))
        self._actions_by_id = {
            action.id: qt_action for qt_action, action in self.qt_actions.items()
        }
        self._menus_by_id = {menu.id: qt_menu for qt_menu, menu in self.qt_menus.items()}
        self.refresh_actions()

    def get_action(self, action_id: ActionKey) -> QAction:
        """Return the Qt action registered under `action_id`, or raise `KeyError`."""
        return self._actions_by_id[action_id]

    def get_menu(self, menu_id: MenuId) -> QMenu:
        """Return the Qt menu registered under `menu_id`, or raise `KeyError`."""
        return self._menus_by_id[menu_id]

    def refresh_actions(self) -> None:
        """Set every Qt action's enabled and checked state from its predicates."""
        for qt_action, action in self.qt_actions.items():
            qt_action.setEnabled(bool(action.enabled()))
            if action.checked:
                qt_action.setChecked(bool(action.checked()))

    def _create_menu(self, menu: Menu) -> QMenu:
        """Create and register the Qt menu for `menu`, with its actions and submenus."""
        qt_menu = QMenu(menu.name, self._window)
        self.qt_menus[qt_menu] = menu
        qt_menu.aboutToShow.connect(self.refresh_actions)
        for item in menu.items:
            if item is None:
                qt_menu.addSeparator()
            elif isinstance(item, Menu):
                qt_menu.addMenu(self._create_menu(item))
            else:
                qt_menu.addAction(self._create_action(item, menu.name))
        return qt_menu

    def _create_action(self, action: Action, menu_name: str) -> QAction:
        """Create and register the Qt action for `action`, and list its key under `menu_name`."""
        qt_action = QAction(action.name, self._window, checkable=action.checked is not None)
        qt_action.setShortcuts([QKeySequence(key) for key in action.keys.split()])
        if action.icon:
            qt_action.setIcon(get_icon(action.icon))
        key = qt_action.shortcut().toString(QKeySequence.SequenceFormat.NativeText)
        title = action.name.removesuffix("…")
        if key:
            self.shortcuts[menu_name].append((key, title))
        heading = f"{title} ({key})" if key else title
        qt_action.setToolTip(f"{heading}\n{action.tip}" if action.tip else heading)
        qt_action.triggered.connect(lambda: self._run_action(action, qt_action))
        self.qt_actions[qt_action] = action
        return qt_action

    def _run_action(self, action: Action, qt_action: QAction) -> None:
        """Call `action.run`, then refresh every action's state even if it raised."""
        try:
            if action.checked:
                action.run(qt_action.isChecked())
            else:
                action.run()
        finally:
            self.refresh_actions()

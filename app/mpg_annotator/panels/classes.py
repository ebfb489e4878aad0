"""The panel that lists the project's classes."""

from PySide6.QtCore import QPoint, Qt
from PySide6.QtWidgets import QHeaderView, QLineEdit, QTreeWidget, QTreeWidgetItem, QWidget

from mpg.project import LabelClass
from mpg_annotator.dialogs.class_editor import ClassEditorDialog
from mpg_annotator.interfaces import MenuId, PanelHost
from mpg_annotator.theme import get_colour, get_icon
from mpg_annotator.widgets import controls
from mpg_annotator.widgets.click_meter import ClickMeter
from mpg_annotator.widgets.wrapping_delegate import WrappingDelegate

KEY_COLUMN, NAME_COLUMN, COUNT_COLUMN, LOCK_COLUMN, VISIBILITY_COLUMN = range(5)
STATE_ROLE = Qt.ItemDataRole.UserRole


class ClassesPanel(QWidget):
    """Lists the classes with their keys, label counts, locks and visibility."""

    def __init__(self, host: PanelHost) -> None:
        super().__init__()
        workspace = host.workspace
        self._host, self._workspace = host, workspace
        self.tree = controls.disable_click_focus(QTreeWidget(columnCount=5))
        self.tree.setHeaderHidden(True)
        self.tree.setRootIsDecorated(False)
        self.tree.header().setStretchLastSection(False)
        self.tree.header().setMinimumSectionSize(10)
        self.tree.header().setSectionResizeMode(QHeaderView.ResizeMode.ResizeToContents)
        self.tree.header().setSectionResizeMode(NAME_COLUMN, QHeaderView.ResizeMode.Stretch)
        self.tree.setItemDelegateForColumn(NAME_COLUMN, WrappingDelegate(self.tree))
        self.tree.setContextMenuPolicy(Qt.ContextMenuPolicy.CustomContextMenu)
        self.tree.customContextMenuRequested.connect(self._show_menu)
        self.tree.itemClicked.connect(self._on_item_clicked)
        self.tree.itemDoubleClicked.connect(self._on_item_double_clicked)
        self.name_edit = QLineEdit(placeholderText="Type a new class, then Enter")
        self.name_edit.returnPressed.connect(self._add_class)
        self.name_edit.editingFinished.connect(self._forward_class_key)
        self.setFocusProxy(self.name_edit)
        self._has_added_class = False
        self._presets_button = controls.create_button("Start from a preset", lambda: None)
        self._presets_button.setMenu(host.action_registry.get_menu(MenuId.PRESETS))
        self.notice_label = controls.create_label(style="warning", wrap=True)
        self.click_meter = ClickMeter()
        menu_button = controls.create_menu_button(
            host.action_registry.get_menu(MenuId.CLASSES), "dots-horizontal", "More"
        )
        heading = controls.create_row(
            controls.create_label("Classes", "heading"), None, menu_button
        )
        controls.create_column(
            self,
            heading,
            self.name_edit,
            self._presets_button,
            self.tree,
            self.notice_label,
            self.click_meter,
        )
        session = workspace.session
        for signal in (session.edited, session.scans_changed, workspace.scene.display_changed):
            signal.connect(self._update_widgets)
        session.scheme_changed.connect(self._release_focus)
        workspace.editor.changed.connect(self._select_active_class)
        self._update_widgets()

    def _get_item_class(self, item: QTreeWidgetItem) -> LabelClass:
        """Return the class that the tree row `item` shows."""
        return self._workspace.project.scheme.classes[self.tree.indexOfTopLevelItem(item)]

    def _add_class(self) -> None:
        """Add a class with the typed name, or focus the viewer if the field is empty."""
        if self.name_edit.text().strip():
            self._has_added_class = True
            self._workspace.classes.add_class(self.name_edit.text())
            self.name_edit.clear()
        else:
            self._host.viewer.setFocus()

    def _release_focus(self) -> None:
        """Move the focus from the name field to the viewer when a preset or import adds classes.

        A new project starts with the focus in that field, which would swallow the class keys.
        """
        if self._host.window().focusWidget() is self.name_edit and not self._has_added_class:
            self._host.viewer.setFocus()

    def _forward_class_key(self) -> None:
        """Treat text that consists only of class keys as a shortcut when editing finishes.

        The user pressed those keys to select a class before clicking in the view.
        """
        text = self.name_edit.text()
        if text and set(text) <= {
            label_class.key for label_class in self._workspace.project.scheme
        }:
            self.name_edit.clear()
            self._workspace.handle_class_key(text[-1])

    def _on_item_clicked(self, item: QTreeWidgetItem, column: int) -> None:
        """Toggle the class's visibility or lock in their columns, or else select the class."""
        class_id, scene = self._get_item_class(item).id, self._workspace.scene
        if column == VISIBILITY_COLUMN:
            scene.set_class_visible(class_id, class_id in scene.display.hidden_classes)
        elif column == LOCK_COLUMN:
            self._workspace.finish.toggle_class_lock(class_id)
        else:
            self._workspace.select_class(class_id)
        self._host.viewer.setFocus()

    def _on_item_double_clicked(self, item: QTreeWidgetItem, column: int) -> None:
        """Toggle the class's visibility or lock in their columns, or else open its editor."""
        if column in (LOCK_COLUMN, VISIBILITY_COLUMN):
            self._on_item_clicked(item, column)
        else:
            ClassEditorDialog(
                self._host.window(), self._workspace, self._get_item_class(item)
            ).open()

    def _show_menu(self, position: QPoint) -> None:
        """Select the class at `position` and open the Classes menu there."""
        if item := self.tree.itemAt(position):
            self._workspace.editor.select_class(self._get_item_class(item).id)
        self._host.action_registry.get_menu(MenuId.CLASSES).popup(
            self.tree.viewport().mapToGlobal(position)
        )

    def _update_widgets(self) -> None:
        """Update the rows, the warning about unlabelled classes and the click meter."""
        project, counts = self._workspace.project, self._workspace.session.count_labels()
        while self.tree.topLevelItemCount() > len(project.scheme):
            self.tree.takeTopLevelItem(0)
        for index, label_class in enumerate(project.scheme):
            item = self.tree.topLevelItem(index) or QTreeWidgetItem(self.tree)
            self._update_item(
                item, label_class, counts.clicks[label_class.id], counts.labels[label_class.id]
            )
        unlabelled_names = [
            label_class.name for label_class in self._workspace.session.find_unlabelled_classes()
        ]
        subject = (
            ", ".join(unlabelled_names)
            if len(unlabelled_names) <= 2
            else f"{len(unlabelled_names)} classes"
        )
        self.notice_label.setText(f"{subject} cannot be predicted until clicked.")
        self.notice_label.setVisible(0 < len(unlabelled_names) < len(project.scheme))
        self._presets_button.setVisible(not project.scheme)
        point_count = sum(entry.point_count for entry in project.scans.values())
        self.click_meter.set_counts(counts.clicks.total(), point_count)
        self._select_active_class()

    def _update_item(
        self, item: QTreeWidgetItem, label_class: LabelClass, click_count: int, label_count: int
    ) -> None:
        """Fill the tree row `item` for `label_class`. `label_count` includes `click_count`."""
        is_hidden = label_class.id in self._workspace.scene.display.hidden_classes
        is_locked = label_class.id in self._workspace.session.snapshot.locked_class_ids
        # Setting an icon measures the row again even if nothing has changed, which is slow.
        state = repr(
            (label_class, click_count, label_count, is_hidden, is_locked, get_colour("muted"))
        )
        if state == item.data(KEY_COLUMN, STATE_ROLE):
            return
        item.setData(KEY_COLUMN, STATE_ROLE, state)
        other_labels_text = (
            f" + {controls.format_count(label_count - click_count)}"
            if label_count > click_count
            else ""
        )
        item.setText(KEY_COLUMN, label_class.key.replace("Shift+", "⇧"))
        item.setText(NAME_COLUMN, label_class.name)
        item.setText(COUNT_COLUMN, f"{click_count:,}{other_labels_text}")
        item.setTextAlignment(KEY_COLUMN, Qt.AlignmentFlag.AlignCenter)
        item.setTextAlignment(
            COUNT_COLUMN, Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
        )
        item.setForeground(KEY_COLUMN, get_colour("muted"))
        item.setForeground(COUNT_COLUMN, get_colour("muted"))
        item.setIcon(NAME_COLUMN, controls.create_swatch(label_class.colour))
        item.setIcon(
            VISIBILITY_COLUMN,
            get_icon("eye-off", "warning") if is_hidden else get_icon("eye-outline", "disabled"),
        )
        item.setToolTip(
            NAME_COLUMN,
            controls.format_tooltip(
                f"{label_class.name}, code {label_class.code}. Double-click to edit."
            ),
        )
        item.setToolTip(
            COUNT_COLUMN,
            f"{click_count:,} clicks, and {label_count - click_count:,} other labelled points",
        )
        item.setIcon(
            LOCK_COLUMN,
            get_icon("lock", "warning")
            if is_locked
            else get_icon("lock-open-variant-outline", "disabled"),
        )
        item.setToolTip(
            LOCK_COLUMN,
            "Unlock this class" if is_locked else "Lock this class, so that nothing changes it",
        )
        item.setToolTip(VISIBILITY_COLUMN, "Show this class" if is_hidden else "Hide this class")

    def _select_active_class(self) -> None:
        """Highlight the row of the editor's active class."""
        classes, active_class = (
            self._workspace.project.scheme.classes,
            self._workspace.editor.active_class,
        )
        if active_class and (item := self.tree.topLevelItem(classes.index(active_class))):
            self.tree.setCurrentItem(item)

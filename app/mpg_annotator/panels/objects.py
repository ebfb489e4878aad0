"""The panel that lists the objects, and chooses the classes that are split into them."""

from collections import Counter
from functools import partial

from PySide6.QtWidgets import QMenu, QWidget

from mpg_annotator.interfaces import PanelHost
from mpg_annotator.model.controllers.objects import DisplayedObject
from mpg_annotator.tools.split_merge import SplitMergeTool
from mpg_annotator.widgets import controls

NO_OBJECTS_MESSAGE = "None yet. Label some windows or doors, or choose other classes."


class ObjectsPanel(QWidget):
    """Lists the objects of the displayed scans with their sizes."""

    def __init__(self, host: PanelHost) -> None:
        super().__init__()
        self._project, self._controller = host.workspace.project, host.workspace.objects
        controller, dock = self._controller, host.docks["Objects"]
        self.summary_label = controls.create_label(style="muted", wrap=True)
        self.class_menu = QMenu(self)
        self.class_menu.aboutToShow.connect(self._fill_class_menu)
        self.object_list = controls.ItemListView(self._describe_object)
        self.object_list.clicked.connect(
            lambda index: controller.show_object(self.object_list.items[index.row()])
        )
        class_button = controls.create_button("Classes", lambda: None)
        class_button.setMenu(self.class_menu)
        self.merge_button = controls.create_button("Merge (Enter)", controller.merge_selection)
        tool_action = host.action_registry.get_action(SplitMergeTool)
        controls.create_column(
            self,
            controls.create_row(controls.create_label("Objects", "heading"), None, class_button),
            self.summary_label,
            self.object_list,
            controls.create_row(
                controls.create_button("Outline (P)", tool_action.trigger), self.merge_button
            ),
        )
        tool_action.toggled.connect(lambda is_checked: dock.raise_() if is_checked else None)
        dock.visibilityChanged.connect(controller.set_panel_visible)
        controller.changed.connect(self._update_widgets)
        host.workspace.session.scheme_changed.connect(self._update_widgets)
        self._update_widgets()

    def _describe_object(self, displayed: DisplayedObject) -> controls.ListItem:
        """Return the list item with an object's class, id and size."""
        record = displayed.record
        label_class = self._project.scheme[record.class_id]
        return controls.ListItem(
            f"{label_class.name} {record.id}",
            displayed.describe_size(),
            controls.create_swatch(label_class.colour),
            f"Its sill is {record.sill_height:.2f} m high.",
        )

    def _fill_class_menu(self) -> None:
        """List the classes, with a tick for those that are split."""
        controller = self._controller
        self.class_menu.clear()
        for label_class in self._project.scheme:
            action = self.class_menu.addAction(controls.escape_mnemonics(label_class.name))
            action.setCheckable(True)
            action.setChecked(label_class.id in controller.class_ids)
            action.toggled.connect(partial(controller.set_class_split, label_class.id))
        self.class_menu.addSeparator()
        self.class_menu.addAction("Choose automatically", controller.reset_classes)

    def _update_widgets(self) -> None:
        """Show the current objects, and their number in each class."""
        controller, scheme = self._controller, self._project.scheme
        class_ids = {label_class.id for label_class in scheme}
        objects = [item for item in controller.objects if item.record.class_id in class_ids]
        self.object_list.set_items(objects)
        counts = Counter(item.record.class_id for item in objects)
        summary = ", ".join(f"{scheme[key].name}: {count:,}" for key, count in counts.most_common())
        self.summary_label.setText(
            summary or ("Finding objects…" if controller.is_busy else NO_OBJECTS_MESSAGE)
        )
        self.merge_button.setEnabled(len(controller.selected_ids) > 1)

"""The panel that lists the project's scans."""

from pathlib import Path

from PySide6.QtCore import QItemSelection, QItemSelectionModel, QModelIndex, QPoint, Qt
from PySide6.QtWidgets import QWidget

from mpg_annotator.interfaces import ActionId, MenuId, PanelHost
from mpg_annotator.model.view.scan_names import shorten_scan_names
from mpg_annotator.theme import get_icon
from mpg_annotator.widgets import controls


class ScansPanel(QWidget):
    """Lists the scans with their counts and state, and selects the scans to show."""

    def __init__(self, host: PanelHost) -> None:
        super().__init__()
        workspace = host.workspace
        self._host, self._workspace = host, workspace
        self._crs_warnings: dict[int, str] = {}
        self._short_names: dict[Path, str] = {}
        self.list_view = controls.ItemListView(self.describe_scan)
        self.list_view.setSelectionMode(controls.ItemListView.SelectionMode.ExtendedSelection)
        self.list_view.setContextMenuPolicy(Qt.ContextMenuPolicy.CustomContextMenu)
        self.list_view.customContextMenuRequested.connect(self._show_menu)
        self.list_view.clicked.connect(self._select_scans)
        self._heading_label = controls.create_label(style="heading")
        self.orientation_button = controls.create_button(
            "", host.action_registry.get_action(ActionId.ORIENTATION).trigger
        )
        self.orientation_button.setToolTip(
            "The file does not say which way is up, or what its unit is"
        )
        self._relink_button = controls.create_button(
            "Relink…", host.action_registry.get_action(ActionId.RELINK).trigger, "primary"
        )
        buttons = [
            controls.create_tool_button(host.action_registry.get_action(action_id))
            for action_id in (ActionId.ADD_SCANS, ActionId.SCAN_DONE)
        ]
        menu_button = controls.create_menu_button(
            host.action_registry.get_menu(MenuId.SCANS), "dots-horizontal", "More"
        )
        heading = controls.create_row(self._heading_label, None, *buttons, menu_button)
        controls.create_column(
            self, heading, self.list_view, self.orientation_button, self._relink_button
        )
        for signal in (workspace.session.scans_changed, workspace.scan_list.changed):
            signal.connect(self._update_widgets)
        workspace.open_scans.changed.connect(self._update_widgets)
        workspace.open_scans.changed.connect(self._scroll_to_current)
        workspace.session.edited.connect(self.list_view.viewport().update)
        self._update_widgets()

    def describe_scan(self, scan_id: int) -> controls.ListItem:
        """Return the list item for one scan: its name, counts or error, icon and tooltip."""
        entry, listing = self._workspace.project.scans[scan_id], self._workspace.scan_list[scan_id]
        name = self._short_names.get(entry.path, entry.name)
        if listing.error:
            detail = "cannot be opened" if entry.path.exists() else "missing"
            return controls.ListItem(name, detail, get_icon("alert", "warning"), listing.error)
        click_count = self._workspace.session.count_labels(scan_id).clicks.total()
        details = [
            controls.format_count(entry.point_count) + " pts" * (entry.point_count < 10_000),
            f"{click_count:,} click{'s' * (click_count != 1)}",
        ]
        tooltip_lines = [str(entry.path), f"{entry.point_count:,} points"]
        icon = get_icon(
            "cube-outline", "text" if scan_id in self._workspace.open_scans.clouds else "disabled"
        )
        if header := listing.header:
            tooltip_lines += [
                f"{header.format} {header.variant}",
                header.crs_name or "No coordinate system",
            ]
        if entry.is_done:
            details.append("done")
            icon = get_icon("check-circle", "success")
        elif listing.uncertain_fraction is not None:
            details.append(f"{listing.uncertain_fraction:.0%} uncertain")
        if warning := self._crs_warnings.get(scan_id):
            details.insert(0, "other CRS")
            tooltip_lines.append(warning)
            icon = get_icon("map-marker-alert", "warning")
        return controls.ListItem(name, " · ".join(details), icon, "\n".join(tooltip_lines))

    def _select_scans(self, clicked_index: QModelIndex) -> None:
        """Open the selected scans with the clicked one first, retrying it if it failed to load."""
        rows = [index.row() for index in self.list_view.selectedIndexes()]
        rows.sort(key=lambda row: row != clicked_index.row())
        self._workspace.scan_list.retry_scan(self.list_view.items[clicked_index.row()])
        self._workspace.open_scans.select_scans(
            [self.list_view.items[row] for row in rows or [clicked_index.row()]]
        )

    def _show_menu(self, position: QPoint) -> None:
        """Select the scan at `position` and open the Scans menu there."""
        if (index := self.list_view.indexAt(position)).isValid():
            self._select_scans(index)
        self._host.action_registry.get_menu(MenuId.SCANS).popup(
            self.list_view.viewport().mapToGlobal(position)
        )

    def _scroll_to_current(self) -> None:
        """Scroll the list until the current scan is visible."""
        if entry := self._workspace.open_scans.current_entry:
            self.list_view.scrollTo(
                self.list_view.item_model.index(self.list_view.items.index(entry.id))
            )

    def _update_widgets(self) -> None:
        """Update the list, its selection and heading, and the buttons for the current scan."""
        scans, open_scans = self._workspace.project.scans, self._workspace.open_scans
        self._crs_warnings = self._workspace.scan_list.get_crs_warnings()
        self.list_view.set_items(list(scans))
        if (paths := {scan.path for scan in scans.values()}) != self._short_names.keys():
            self._short_names = shorten_scan_names(paths)
        done_count = sum(scan.is_done for scan in scans.values())
        self._heading_label.setText(
            f"Scans, {done_count} of {len(scans)} done" if done_count else "Scans"
        )
        selection = QItemSelection()
        for scan_id in filter(scans.__contains__, open_scans.selected_ids):
            index = self.list_view.item_model.index(self.list_view.items.index(scan_id))
            selection.select(index, index)
        self.list_view.selectionModel().select(
            selection, QItemSelectionModel.SelectionFlag.ClearAndSelect
        )
        entry = open_scans.current_entry
        listing = self._workspace.scan_list[entry.id] if entry else None
        self._relink_button.setVisible(bool(listing and listing.error))
        header = listing.header if listing else None
        self.orientation_button.setVisible(
            bool(header and not header.unit and not header.is_las and header.format != "E57")
        )
        if entry:
            orientation = entry.orientation
            up_axis, metres_per_unit = orientation.up_axis.upper(), orientation.metres_per_unit or 1
            self.orientation_button.setText(f"{up_axis} is up, 1 unit = {metres_per_unit:g} m")

"""The action table, from which the menus, shortcuts, buttons and shortcut list are all built."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from mpg.project import LabelClass, ScanEntry
from mpg.project.presets import load_presets
from mpg.scans.formats import is_text_scan
from mpg_annotator.dialogs import file_dialogs
from mpg_annotator.dialogs.absorb import AbsorbDialog
from mpg_annotator.dialogs.class_editor import ClassEditorDialog, MergeClassesDialog
from mpg_annotator.dialogs.columns import ColumnsDialog
from mpg_annotator.dialogs.delivery import (
    DirectoryDialog,
    ElevationsDialog,
    MergedCloudDialog,
    TrainingSetDialog,
)
from mpg_annotator.dialogs.export import ExportDialog
from mpg_annotator.dialogs.file_dialogs import (
    prompt_for_directory,
    prompt_for_save_path,
    prompt_for_scans,
    prompt_for_table,
)
from mpg_annotator.dialogs.help import ManualDialog, show_about
from mpg_annotator.dialogs.orientation import OrientationDialog
from mpg_annotator.interfaces import ActionHost, ActionId, ActionKey, MenuId
from mpg_annotator.model.selection.point_selection import EditMode
from mpg_annotator.project_locations import get_project_name
from mpg_annotator.tools import TOOLS, Tool
from mpg_annotator.tools.split_merge import SplitMergeTool

Predicate = Callable[[], object]

# Directions from the scan to the camera, on the axes (along its main wall, into that wall, up).
VIEW_DIRECTIONS = {
    "Front": (0, -1, 0),
    "Back": (0, 1, 0),
    "Left": (-1, 0, 0),
    "Right": (1, 0, 0),
    "Above": (0, 0, 1),
}


@dataclass(frozen=True)
class Action:
    """Describes one command: its menu text, callback, shortcuts and state predicates.

    `run` takes no arguments, or the requested check state if `checked` is given. `id` is needed
    only if a panel or toolbar shows the action.
    """

    name: str
    run: Callable[..., object]
    keys: str = ""  # space-separated shortcuts
    icon: str = ""
    tip: str = ""
    checked: Predicate | None = None
    enabled: Predicate = lambda: True
    id: "ActionKey | None" = None


@dataclass(frozen=True)
class Menu:
    """Describes a menu of actions and submenus, in which None is a separator."""

    name: str
    items: "list[Action | Menu | None]"
    id: MenuId | None = None


def menus(host: ActionHost) -> list[Menu]:
    """Return the menus of the menu bar, with their actions bound to `host`."""
    return [
        _create_file_menu(host),
        _create_edit_menu(host),
        _create_view_menu(host),
        _create_classes_menu(host),
        _create_scans_menu(host),
        _create_model_menu(host),
        _create_finish_menu(host),
        _create_audit_menu(host),
        _create_deliver_menu(host),
        _create_help_menu(host),
    ]


# fmt: off
def _create_file_menu(host: ActionHost) -> Menu:
    """Return the menu that opens, imports, exports and closes."""
    controller, workspace, parent = host.controller, host.workspace, host.window()
    project, import_export = workspace.project, workspace.import_export
    return Menu("File", [
        Action("Open scans…", lambda: prompt_for_scans(parent, controller.open_paths),
               "Ctrl+O", "folder-outline"),
        Action("Open a project…",
               lambda: prompt_for_directory(parent, "Open a project", controller.open_project),
               "Ctrl+Shift+O"),
        Action("New project…", lambda: controller.prompt_for_new_project(parent), "Ctrl+N"),
        None,
        Action("Export…", lambda: ExportDialog(parent, workspace).open(), "Ctrl+E", "export",
               "Write classified copies of the scans",
               enabled=lambda: project.scans, id=ActionId.EXPORT),
        Action("Report…",
               lambda: prompt_for_save_path(parent, "Write a report",
                                            import_export.default_report_path,
                                            import_export.write_report),
               "Ctrl+R", enabled=lambda: project.scans, id=ActionId.REPORT),
        Action("Import clicks…",
               lambda: prompt_for_table(parent, "Import clicks", import_export.import_clicks),
               enabled=lambda: project.scans),
        Action("Export clicks…",
               lambda: prompt_for_save_path(parent, "Export clicks", "clicks.csv",
                                            import_export.export_clicks)),
        Action("Save a picture…",
               lambda: prompt_for_save_path(parent, "Save a picture", "view.png",
                                            host.viewer.save_screenshot),
               "Ctrl+P", "camera-outline"),
        None,
        Action("Pack the project…",
               lambda: prompt_for_save_path(parent, "Pack the project with its scans",
                                            f"{get_project_name(project.paths.root)}.zip",
                                            workspace.delivery.pack_project)),
        Action("Merge a project…",
               lambda: prompt_for_directory(parent, "Choose a colleague's project",
                                            workspace.delivery.plan_merge)),
        None,
        Action("Close the project", controller.show_welcome, "Ctrl+W"),
        Action("Quit", parent.close, "Ctrl+Q"),
    ])


def _create_edit_menu(host: ActionHost) -> Menu:
    """Return the menu of undo, redo, the tools and their settings."""
    workspace = host.workspace
    project, editor = workspace.project, workspace.editor

    def create_tool_action(tool: type[Tool]) -> Action:
        """Return the checkable action that activates `tool`."""
        return Action(tool.name, lambda _: editor.update_settings(tool=tool.name),
                      tool.key, tool.icon, tool.tip,
                      checked=lambda: editor.settings.tool == tool.name, id=tool)

    def create_mode_action(
        action_id: ActionId, mode: EditMode, keys: str, icon: str, tip: str
    ) -> Action:
        """Return the checkable action that toggles the edit mode `mode`."""
        return Action(mode.value, lambda _: editor.toggle_mode(mode), keys, icon, tip,
                      checked=lambda: editor.settings.mode is mode, id=action_id)

    return Menu("Edit", [
        Action("Undo", workspace.undo, "Ctrl+Z", "undo",
               enabled=lambda: project.history.undo_stack, id=ActionId.UNDO),
        Action("Redo", editor.redo, "Ctrl+Shift+Z Ctrl+Y", "redo",
               enabled=lambda: project.history.redo_stack, id=ActionId.REDO),
        None,
        *map(create_tool_action, TOOLS),
        None,
        create_mode_action(ActionId.LABEL_MODE, EditMode.LABEL, "", "label-outline",
                           "The tools assign the active class"),
        create_mode_action(ActionId.ERASE_MODE, EditMode.ERASE, "E", "eraser",
                           "The tools remove your labels"),
        create_mode_action(ActionId.ACCEPT_MODE, EditMode.ACCEPT, "A", "check-all",
                           "The tools keep the prediction as your own label"),
        Action("Through", lambda is_checked: editor.update_settings(select_occluded=is_checked),
               "T", "layers-triple-outline", "Also select the points that lie behind others",
               checked=lambda: editor.settings.select_occluded, id=ActionId.SELECT_OCCLUDED),
        Action("Larger brush", partial(editor.scale_brush, 1.25), "]"),
        Action("Smaller brush", partial(editor.scale_brush, 0.8), "["),
        Action("Next outline", workspace.object_selection.show_next_candidate, "Tab",
               enabled=lambda: workspace.object_selection.is_active and not host.is_typing),
        None,
        Action("Confirm", host.confirm_input, "Enter Return", enabled=lambda: not host.is_typing),
        Action("Cancel", host.cancel_input, "Escape"),
    ])


def _create_view_menu(host: ActionHost) -> Menu:
    """Return the menu of display settings, camera moves, clipping, panels and the theme."""
    controller, scene, viewpoints = host.controller, host.workspace.scene, host.workspace.viewpoints
    return Menu("View", [
        Action("Overlay", lambda is_checked: scene.update_display(overlay_shown=is_checked),
               "Q", "palette-outline", "Show or hide the overlay",
               checked=lambda: scene.display.overlay_shown, id=ActionId.OVERLAY),
        Action("Next colouring", scene.cycle_colour_mode, "V"),
        Action("Eye-dome lighting", lambda is_checked: scene.update_display(eye_dome=is_checked),
               tip="Shade edges, to show depth",
               checked=lambda: scene.display.eye_dome, id=ActionId.EYE_DOME),
        Action("Click markers", lambda is_checked: scene.update_display(markers_shown=is_checked),
               "M", checked=lambda: scene.display.markers_shown, id=ActionId.MARKERS),
        None,
        Action("Face the wall", viewpoints.face_wall, "F", "wall",
               "View the wall under the cursor head-on, with a slab along it",
               checked=lambda: viewpoints.is_facing_wall, id=ActionId.FACE_WALL),
        Action("Frame the scan", viewpoints.frame_scans, "Home Z", "fit-to-screen-outline",
               id=ActionId.FRAME_SCANS),
        Menu("Look from", [
            Action(name, partial(viewpoints.view_from_direction, direction), f"Ctrl+{number}")
            for number, (name, direction) in enumerate(VIEW_DIRECTIONS.items(), start=1)
        ], id=MenuId.VIEW_DIRECTIONS),
        Action("Orthographic", viewpoints.set_orthographic, "O", "grid", "No perspective",
               checked=lambda: scene.camera.orthographic, id=ActionId.ORTHOGRAPHIC),
        None,
        Action("Slab along the wall", scene.set_slab_enabled, "S",
               checked=lambda: scene.display.slab_shown, id=ActionId.SLAB),
        Action("Vertical section", viewpoints.set_section_enabled, "Y",
               tip="The wall's profile at the point under the cursor",
               checked=lambda: scene.display.section, id=ActionId.SECTION),
        Action("Clip box", scene.set_clip_box_enabled, "X",
               tip="Starts around the point under the cursor",
               checked=lambda: scene.display.box, id=ActionId.CLIP_BOX),
        Action("Cut off the ceiling", scene.set_ceiling_clipped, "K", tip="Show only what is below",
               checked=lambda: scene.display.ceiling is not None, id=ActionId.CLIP_CEILING),
        Action("Hide confident points",
               lambda is_checked: scene.update_display(hide_confident=is_checked), "H",
               checked=lambda: scene.display.hide_confident, id=ActionId.HIDE_CONFIDENT),
        Action("Show all", scene.show_all_points, "Shift+H", "eye-off-outline",
               "Some points are hidden or clipped, and the tools do not change them",
               enabled=lambda: scene.display.hides_points, id=ActionId.SHOW_ALL),
        None,
        Menu("Panels", [
            Action(f"{name} panel", dock.setVisible, checked=dock.toggleViewAction().isChecked)
            for name, dock in host.docks.items()
        ]),
        Action("Light theme",
               lambda is_checked: controller.set_theme("light" if is_checked else "dark"),
               checked=lambda: controller.theme == "light"),
    ])


def _create_classes_menu(host: ActionHost) -> Menu:
    """Return the menu that edits the active class and the class list."""
    workspace, parent = host.workspace, host.window()
    project, classes = workspace.project, workspace.classes

    def create_class_action(
        name: str, run: Callable[[LabelClass], object], keys: str = "", min_class_count: int = 1
    ) -> Action:
        """Return an action that passes the active class to `run`."""
        return Action(name, lambda: (active := workspace.editor.active_class) and run(active), keys,
                      enabled=lambda: len(project.scheme) >= min_class_count)

    return Menu("Classes", [
        create_class_action("Edit this class…",
                            lambda active: ClassEditorDialog(parent, workspace, active).open(),
                            "F2"),
        create_class_action("Show it alone",
                            lambda active: workspace.scene.isolate_class(active.id), "I"),
        create_class_action("Merge it into…",
                            lambda active: MergeClassesDialog(parent, workspace, active).open(),
                            min_class_count=2),
        create_class_action("Delete it", lambda active: classes.delete_class(active.id)),
        None,
        Menu("Presets", [
            Action(f"{preset.name}: {preset.description}", partial(classes.apply_preset, preset))
            for preset in load_presets()
        ], id=MenuId.PRESETS),
        Action("Use colour-blind-safe colours", classes.apply_palette,
               enabled=lambda: len(project.scheme) > 0),
        Action("Import a class list…",
               lambda: prompt_for_table(parent, "Import a class list", classes.import_class_list)),
        Action("Export the class list…",
               lambda: prompt_for_save_path(parent, "Export", "classes.csv",
                                            workspace.import_export.export_classes),
               enabled=lambda: len(project.scheme) > 0),
    ], id=MenuId.CLASSES)


def _create_scans_menu(host: ActionHost) -> Menu:
    """Return the menu that adds, selects, configures and removes scans."""
    workspace, parent = host.workspace, host.window()
    scan_list, open_scans = workspace.scan_list, workspace.open_scans

    def create_scan_action(
        name: str, run: Callable[[ScanEntry], object], action_id: ActionId | None = None
    ) -> Action:
        """Return an action that passes the current scan to `run`."""
        return Action(name, lambda: (entry := open_scans.current_entry) and run(entry),
                      enabled=lambda: open_scans.current_entry, id=action_id)

    def edit_columns() -> None:
        """Read the current text scan's columns in the background, then queue their dialog."""
        if entry := open_scans.current_entry:
            scan_list.read_columns(entry, lambda previews: host.dialog_queue.enqueue(
                partial(ColumnsDialog, parent, previews, scan_list.assign_columns)))

    def prompt_for_relink(entry: ScanEntry) -> None:
        """Ask for the new path of the scan `entry`, and relink it."""
        file_dialogs.prompt_for_file(parent, f"Where is {entry.name}?", file_dialogs.SCAN_FILTER,
                                     partial(scan_list.relink_scan, entry.id))

    return Menu("Scans", [
        Action("Add scans…", lambda: prompt_for_scans(parent, scan_list.add_scans), icon="plus",
               id=ActionId.ADD_SCANS),
        Action("Next scan", partial(open_scans.select_adjacent_scan, 1), "PgDown"),
        Action("Previous scan", partial(open_scans.select_adjacent_scan, -1), "PgUp"),
        Action("Show neighbouring tiles", open_scans.set_neighbours_visible, "N",
               checked=lambda: open_scans.shows_neighbours),
        None,
        Action("Done", workspace.set_scan_done, "Ctrl+D", "check-circle-outline",
               "Freeze this scan's labels and prediction, and go to the next",
               checked=lambda: (entry := open_scans.current_entry) and entry.is_done,
               enabled=lambda: open_scans.current_entry, id=ActionId.SCAN_DONE),
        Action("Import the file's classes…", workspace.existing_classes.prompt_for_all_scans,
               enabled=lambda: workspace.project.scans),
        create_scan_action("Up axis and scale…",
                           lambda entry: OrientationDialog(parent, workspace, entry).open(),
                           ActionId.ORIENTATION),
        Action("Columns…", edit_columns,
               enabled=lambda: (entry := open_scans.current_entry) and is_text_scan(entry.path)),
        create_scan_action("Relink…", prompt_for_relink, ActionId.RELINK),
        create_scan_action("Remove from the project",
                           lambda entry: scan_list.remove_scan(entry.id)),
    ], id=MenuId.SCANS)


def _create_model_menu(host: ActionHost) -> Menu:
    """Return the menu of click suggestions and training."""
    workspace, training = host.workspace, host.workspace.training
    return Menu("Model", [
        Action("Suggest a click", workspace.skip_question, "Space", "target",
               "Go to the most informative point, or skip this one", id=ActionId.SUGGEST),
        None,
        Action("Train",
               lambda is_checked: (
                   training.start_training() if is_checked else training.stop_training()
               ),
               "Ctrl+T", "play", "Train MPG in the background. Press again to stop.",
               checked=lambda: training.is_running, id=ActionId.TRAIN),
        Action("Train from scratch", partial(training.start_training, afresh=True)),
        Action("Train whenever I pause", host.controller.set_auto_train,
               checked=lambda: training.is_automatic, id=ActionId.AUTO_TRAIN),
        Action("Use image features", training.set_image_features,
               tip="Look at rendered views with a pretrained model, so that fewer clicks do.",
               checked=lambda: workspace.session.uses_image_features, id=ActionId.IMAGE_FEATURES),
        None,
        Action("Start from a trained model…",
               lambda: prompt_for_directory(host.window(),
                                            "Choose a model's folder, or a trained project",
                                            workspace.import_export.import_model)),
    ])


def _create_finish_menu(host: ActionHost) -> Menu:
    """Return the menu that keeps a labelling stable while it is corrected."""
    workspace = host.workspace
    finish, editor, session = workspace.finish, workspace.editor, workspace.session
    return Menu("Finish", [
        Action("Finish mode", finish.set_active, "Ctrl+F", "flag-checkered",
               "Freeze the prediction, so that a click relabels only its own region",
               checked=lambda: finish.is_active, enabled=lambda: workspace.open_scans.current_entry,
               id=ActionId.FINISH_MODE),
        Action("Lock this class", lambda _: finish.toggle_class_lock(editor.settings.class_id),
               "Ctrl+K", tip="No relabelling and no tool changes its points",
               checked=lambda: editor.settings.class_id in session.snapshot.locked_class_ids,
               enabled=lambda: editor.active_class),
        None,
        Action("Show the model's changes", finish.set_changes_shown, "Ctrl+G",
               tip="What the last relabelling changed or, in Finish mode, what it would change",
               checked=lambda: finish.shows_changes),
        Action("Revert the last relabelling", finish.revert_relabelling,
               enabled=lambda: workspace.open_scans.current_entry and not finish.is_active),
        None,
        Action("Absorb small parts…", lambda: AbsorbDialog(host.window(), workspace).open(),
               "Ctrl+J", tip="Give stray points the class around them",
               enabled=lambda: workspace.open_scans.current_entry),
    ])


def _create_audit_menu(host: ActionHost) -> Menu:
    """Return the menu that starts, ends, exports and imports an accuracy audit."""
    project, audit, parent = host.workspace.project, host.workspace.audit, host.window()
    return Menu("Audit", [
        Action("Audit random points", host.start_audit, "U", "clipboard-check-outline",
               "Measure the accuracy, with the labels hidden", enabled=lambda: project.scans),
        Action("End the audit", audit.end_audit, enabled=lambda: project.open_audit),
        None,
        Action("Export its questions…",
               lambda: prompt_for_save_path(parent, "Export questions", "audit.csv",
                                            audit.export_questions),
               enabled=lambda: project.open_audit),
        Action("Import its answers…",
               lambda: prompt_for_table(parent, "Import answers", audit.import_answers),
               enabled=lambda: project.open_audit),
    ])


def _create_deliver_menu(host: ActionHost) -> Menu:
    """Return the menu of deliverables other than the classified scans."""
    workspace, parent = host.workspace, host.window()

    def create_dialog_action(dialog: type[DirectoryDialog]) -> Action:
        """Return the action that opens `dialog`."""
        return Action(f"{dialog.title}…", lambda: dialog(parent, workspace).open(),
                      tip=dialog.description, enabled=lambda: workspace.project.scans)

    return Menu("Deliver", [
        Action("Objects", partial(workspace.editor.update_settings, tool=SplitMergeTool.name),
               tip=SplitMergeTool.tip, enabled=lambda: workspace.project.scans),
        Action("Renumber the objects", workspace.objects.renumber_objects,
               enabled=lambda: workspace.project.scans),
        None,
        *map(create_dialog_action, (ElevationsDialog, TrainingSetDialog, MergedCloudDialog)),
    ])


def _create_help_menu(host: ActionHost) -> Menu:
    """Return the menu that shows the manual, the shortcut list, the log and the version."""
    return Menu("Help", [
        Action("Manual", lambda: ManualDialog(host.window()).show(), icon="book-open-outline"),
        Action("Keys", host.show_shortcuts, "F1", "keyboard-outline"),
        Action("Show the log", host.controller.show_log),
        None,
        Action("About", lambda: show_about(host.window())),
    ])
# fmt: on

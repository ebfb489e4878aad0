"""The status bar's hint about the next step."""

from mpg.project import LabelClass
from mpg_annotator.model.selection.point_selection import EditMode
from mpg_annotator.model.workspace import Workspace

# With more clicks for each labelled class, the user has moved on to corrections.
INITIAL_CLICKS_PER_CLASS = 3


def get_status_hint(workspace: Workspace, tool_hint: str) -> str:
    """Return the instruction for the user's next step, given the state of `workspace`.

    `tool_hint` describes the use of the active tool, and is empty for the click tool.
    """
    project, entry = workspace.project, workspace.open_scans.current_entry
    if entry is None:
        return "Drop LAS, LAZ, PLY, E57, PCD, PTX or text scans here to begin."
    if workspace.scan_list[entry.id].error:
        return f"{entry.name} cannot be opened. Click it in the list to try again, or relink it."
    if not (workspace.scene.render_data.layers and workspace.scene.clouds):
        if workspace.scene.is_idle:
            return f"Click {entry.name} in the list to open it."
        if workspace.scene.render_data.layers:
            return f"A sample of {entry.name}, which is still being read. You can look around."
        return f"Opening {entry.name}…"
    if not project.scheme:
        return "Name your classes on the left, or choose a preset."
    if workspace.audit.question_index is not None:
        return "Press the key of the ringed point's class, or click that class in the list."
    if project.open_audit:
        return "An audit is open, so the labels are hidden and frozen. Press U to go on, or end it."
    if workspace.review.question:
        return "Press the key of the ringed point's class. Enter takes the first answer shown."
    if entry.is_done:
        is_all_done = all(scan.is_done for scan in project.scans.values())
        return (
            "Every scan is done. Export them."
            if is_all_done
            else f"{entry.name} is done and frozen."
        )
    if tool_hint:
        return tool_hint
    if workspace.editor.settings.mode is EditMode.ERASE:
        return "Click a marker to erase it. Press E to label again."
    if workspace.editor.settings.mode is EditMode.ACCEPT:
        return "Click a point to confirm its prediction, or take the lasso to accept an area."
    if workspace.finish.is_active:
        return "Finish mode: a click relabels only its region. Space finds likely errors."
    if len(project.scheme) < 2:
        return "Add a second class: the model learns by telling classes apart."
    active_class = workspace.editor.active_class
    unlabelled_classes = workspace.session.find_unlabelled_classes()
    if active_class and active_class in unlabelled_classes:
        return (
            f"Click a point that is {active_class.name}. "
            "Drag to orbit, right-drag to pan, scroll to zoom."
        )
    if next_class := _find_next_class(workspace, unlabelled_classes):
        instruction = f"Press {next_class.key} for" if next_class.key else "Choose"
        return f"{instruction} {next_class.name}, and click an example if the scan has one."
    if entry.prediction_name is None and workspace.session.is_preparing:
        return "Keep clicking. The live preview starts as soon as the scan is prepared."
    if workspace.training.is_up_to_date:
        return "MPG has learned your labels. Correct what is still wrong, then press U to audit."
    if workspace.review.suspect_clicks:
        return "Some clicks are suspect: see the Review tab. Or press Space for a suggestion."
    return "Click where the colours are wrong, or press Space for the most useful click."


def _find_next_class(
    workspace: Workspace, unlabelled_classes: list[LabelClass]
) -> LabelClass | None:
    """Return the class to ask for next, if any.

    A preset lists classes that the scan lacks. So once two classes have labels, those that the
    user has passed over are not asked for, and none is after corrections have begun.
    """
    counts = workspace.session.count_labels()
    if len(counts.labels) < 2:
        return next(iter(unlabelled_classes), None)
    if counts.clicks.total() > INITIAL_CLICKS_PER_CLASS * len(counts.labels):
        return None
    last_labelled_id = max(counts.labels)
    return next((other for other in unlabelled_classes if other.id > last_labelled_id), None)

"""The commit step: storing in a project the results that workflow events describe.

Training and prediction read a `Snapshot`, write result files and emit events. They never modify
the project. Its one writing process passes their events to `commit_results`.
"""

from collections.abc import Sequence
from contextlib import suppress

from mpg.progress import Event, Listener
from mpg.project import Project
from mpg.project.calibration import CALIBRATION_KEY
from mpg.project.pins import get_locked_ids, get_previous_name
from mpg.project.results import DamagedResultError, split_result_name
from mpg.project.revisions import find_last_constraint_revision
from mpg.workflows.events import (
    Calibrated,
    GateDecided,
    ResultReady,
    ScanPrepared,
    TrainingFinished,
    VoxelsPlanned,
)
from mpg.workflows.settings import (
    LAST_GATE_KEY,
    LAST_RUN_KEY,
    NETWORK_FILE_NAME,
    STARTING_MODEL_KEY,
    LastRun,
    find_last_model,
    find_last_network,
    find_model_directory,
    find_starting_model,
    store_voxel_plan,
)

RETAINED_RUN_COUNT = 3  # training starts at every pause, so older models are deleted
# Events that must not reach a listener until they, and the events before them, are committed.
STORED_EVENTS = (
    VoxelsPlanned,
    ScanPrepared,
    ResultReady,
    TrainingFinished,
    GateDecided,
    Calibrated,
)


def commit_results(project: Project, events: Sequence[Event]) -> list[Event]:
    """Store what `events` describe, and return them without each rejected `ResultReady`.

    Observers are notified once. Raises `ProjectError` if the project cannot be written; the call
    can then be repeated with the same events.
    """
    events = [event for event in events if not _discard_if_predating_lock(project, event)]
    results = [
        (event.scan_id, event.kind, event.name)
        for event in events
        if isinstance(event, ResultReady)
    ]
    with project.batch_notifications():
        accepted_flags = iter(project.commit_results(results) if results else [])
        for event in events:
            _commit_settings(project, event)
    return [event for event in events if not isinstance(event, ResultReady) or next(accepted_flags)]


def predates_lock(project: Project, name: str | None) -> bool:
    """Return whether a class is locked, and the prediction `name` was computed without that."""
    if name and get_locked_ids(project.settings, project.scheme):
        with suppress(DamagedResultError):
            *_, newest = project.paths.result_store.verify_result(name).values()
            return newest.revision < find_last_constraint_revision(project.history.undo_stack)
    return False


def _discard_if_predating_lock(project: Project, event: Event) -> bool:
    """Delete the prediction of `event` if it could change a locked class, and return whether so.

    A worker may have stored it just before the lock was set. The previous prediction is exempt,
    because an undo restores it only together with the locks that applied to it.
    """
    if not (isinstance(event, ResultReady) and event.kind == "prediction"):
        return False
    if event.name == get_previous_name(project.settings, event.scan_id):
        return False
    entry, new_parts = project.scans.get(event.scan_id), split_result_name(event.name)[-1:]
    if entry and entry.prediction_name and predates_lock(project, "".join(new_parts)):
        project.cleaner.schedule_result_deletion(new_parts)
        return True
    return False


def create_committing_listener(project: Project, listener: Listener) -> Listener:
    """Return a listener that commits each event to `project`, then forwards it to `listener`.

    It serves work that runs in the writing process. A rejected result is not forwarded.
    """

    def commit_and_forward(event: Event) -> None:
        """Commit `event`, and forward it unless it was rejected."""
        if commit_results(project, [event]):
            listener(event)

    return commit_and_forward


def _commit_settings(project: Project, event: Event) -> None:
    """Store the settings that `event` determines, if there are any."""
    match event:
        case VoxelsPlanned(plan):
            store_voxel_plan(project, plan)
        case TrainingFinished(run_name, revision):
            _store_last_run(project, run_name, revision)
            _delete_old_runs(project)
        case GateDecided():
            project.mark_audits_used_for_gate(event.consumed_audit_ids)
            project.set_setting(LAST_GATE_KEY, event.to_json())
        case Calibrated(calibration):
            if project.settings.get(CALIBRATION_KEY) != calibration.to_json():
                project.set_setting(CALIBRATION_KEY, calibration.to_json())


def _store_last_run(project: Project, run_name: str, revision: int) -> None:
    """Record `run_name` as the last run.

    A run without a network refers to the last network, so that it is kept and trained further.
    """
    network = find_last_network(project)
    has_network = (project.paths.runs_directory / run_name / NETWORK_FILE_NAME).is_file()
    network_run_name = None
    if network and network != find_starting_model(project) and not has_network:
        network_run_name = network.name
    project.set_setting(LAST_RUN_KEY, LastRun(run_name, revision, network_run_name).to_json())


def _delete_old_runs(project: Project) -> None:
    """Delete all but the newest `RETAINED_RUN_COUNT` models and those that may still be used."""
    run_names = (path.name for path in project.paths.runs_directory.glob("*"))
    models = sorted(filter(None, (find_model_directory(project, name) for name in run_names)))
    networks = [model for model in models if (model / NETWORK_FILE_NAME).is_file()]
    restorable_by_undo = (
        find_model_directory(project, name)
        for name in project.history.list_setting_values(STARTING_MODEL_KEY)
    )
    in_use = {find_last_model(project), find_starting_model(project), find_last_network(project)}
    old_models = set(models[:-RETAINED_RUN_COUNT])
    for model in old_models.difference(in_use, restorable_by_undo, networks[-1:]):
        project.cleaner.schedule_path_deletion(model)

"""Classifying scans from clicks or labelled scans in one call: train, predict and export."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from mpg.atomic import replace_atomically
from mpg.errors import ExportError, LabelError, ScanError
from mpg.progress import Event, Listener
from mpg.scans import ReadOptions
from mpg.scans.header import CLASS_FIELD
from mpg.workflows.events import Failed, Suggested, log_failures
from mpg.workflows.export import (
    DEFAULT_EXPORT_OPTIONS,
    ExportOptions,
    check_destination,
    plan_export,
    run_export,
)
from mpg.workflows.export.output_paths import check_overwrites
from mpg.workflows.finishing import check_no_new_labels_in_finish_mode
from mpg.workflows.model_store import EXAMPLES_FILE_NAME, MODEL_DIRECTORY_NAME
from mpg.workflows.predict.suggestions import write_suggestions
from mpg.workflows.project_setup import (
    ScanPaths,
    open_working_project,
    populate_project,
    to_path_list,
)
from mpg.workflows.requests import DEFAULT_TRAINING_OPTIONS, TrainingOptions
from mpg.workflows.settings import (
    CARD_FILE_NAME,
    NETWORK_FILE_NAME,
    find_last_model,
    set_voxel_size,
)
from mpg.workflows.train import train_project

SUGGESTIONS_FILE_NAME = "suggestions.csv"


def segment(
    scans: ScanPaths,
    clicks: Path | str | None,
    out: Path | str,
    *,
    labels: ScanPaths = (),
    label_field: str = CLASS_FIELD,
    options: TrainingOptions = DEFAULT_TRAINING_OPTIONS,
    export: ExportOptions = DEFAULT_EXPORT_OPTIONS,
    classes: Path | None = None,
    orientation: ReadOptions | None = None,
    voxel_size: float | None = None,
    suggest: int = 0,
    project: Path | None = None,
    overwrite: bool = False,
    replace_scans: bool = False,
    listener: Listener = log_failures,
) -> list[Path]:
    """Train on `clicks`, export the classified `scans` to `out`, and return the exported files.

    `labels` are scans whose non-zero classes in `label_field` are trained on too; `clicks` may
    then be None. They are exported only if they are among `scans`.

    `out` also receives the model, and `suggest` suggested clicks. `overwrite=True` has the same
    effect as `export.overwrite`. With `project`, the work is kept in that directory for the window
    to open; an exception leaves that project unchanged. New clicks or labels on one of its scans
    that is in Finish mode raise LabelError.

    An unreadable scan is reported to `listener` as `Failed` and is not added; the other scans are
    still processed. A labelled scan of the project whose file has been replaced raises ScanError,
    unless `replace_scans` permits removing it together with its labels.
    """
    paths, labelled_paths, out = to_path_list(scans), to_path_list(labels), Path(out)
    if clicks is None and not labelled_paths:
        raise LabelError("clicks is None and labels is empty. Give at least one of them.")
    export = export.merge_overwrite(overwrite)
    check_destination(paths, out, export)
    inputs = [*paths, *labelled_paths]
    inputs += [Path(path) for path in (clicks, classes, project) if path is not None]
    _check_auxiliary_outputs(out, inputs, suggest=bool(suggest), overwrite=export.overwrite)
    events: list[Event] = []

    def forward_event(event: Event) -> None:
        """Pass `event` to the listener, and record failures and suggestions."""
        if isinstance(event, Failed | Suggested):
            events.append(event)
        listener(event)

    with open_working_project(project) as working_project, working_project.commit_atomically():
        earlier_scan_ids, earlier_revision = set(working_project.scans), working_project.revision
        scan_ids = populate_project(
            working_project,
            paths,
            None if clicks is None else Path(clicks),
            classes,
            orientation,
            listener,
            replace_scans=replace_scans,
            labels=labelled_paths,
            label_field=label_field,
        )
        check_no_new_labels_in_finish_mode(working_project, earlier_revision)
        if len(working_project.scheme):  # only now is the legend known
            plan = plan_export(working_project.snapshot(), out, export, scan_ids)
            check_overwrites(plan.overwrites, overwrite=export.overwrite)
        if voxel_size is not None:
            set_voxel_size(working_project, voxel_size)
        train_project(working_project, options, suggest=suggest, listener=forward_event)
        failures = {event.scan_id: event.message for event in events if isinstance(event, Failed)}
        if failures.keys() >= set(scan_ids):
            raise ScanError("\n".join(failures[scan_id] for scan_id in scan_ids))
        snapshot = working_project.snapshot()
        with replace_atomically(out / MODEL_DIRECTORY_NAME) as temporary_path:
            shutil.copytree(str(find_last_model(working_project)), temporary_path)
        for event in events:
            if isinstance(event, Suggested):
                write_suggestions(out / SUGGESTIONS_FILE_NAME, event.suggestions, snapshot)
        for scan_id in set(scan_ids).intersection(failures) - earlier_scan_ids:
            working_project.remove_scan(scan_id)  # or every later command would fail on it too
        readable_scan_ids = set(scan_ids).difference(failures)
        return run_export(plan_export(snapshot, out, export, readable_scan_ids), listener)


def _check_auxiliary_outputs(
    output_directory: Path, inputs: Sequence[Path], *, suggest: bool, overwrite: bool
) -> None:
    """Raise ExportError if the model or the suggestions would replace files that must stay.

    `overwrite` covers only an earlier model or suggestions file, never `inputs` or other files.
    """
    model_directory = output_directory / MODEL_DIRECTORY_NAME
    model_files = {
        model_directory / name for name in (CARD_FILE_NAME, EXAMPLES_FILE_NAME, NETWORK_FILE_NAME)
    }
    if model_directory.is_file() or set(model_directory.glob("[!.]*")) - model_files:
        raise ExportError(
            f"{model_directory} exists and is not a model. "
            "Move it, or choose another output directory."
        )
    output_paths = [model_directory]
    if suggest:
        output_paths.append(output_directory / SUGGESTIONS_FILE_NAME)
    for output_path in output_paths:
        for input_path in inputs:
            if input_path.resolve().is_relative_to(output_path.resolve()):
                raise ExportError(f"The results would replace {input_path}. Move or rename it.")
        check_overwrites([output_path], overwrite=overwrite)

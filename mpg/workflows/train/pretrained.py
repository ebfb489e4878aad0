"""Initialisation of a project from a model that was trained in another project."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from mpg.atomic import remove_path
from mpg.errors import ProjectError
from mpg.progress import Listener
from mpg.project import NO_CLASS, Project, Scheme, is_project
from mpg.workflows.learning import ProjectPreview
from mpg.workflows.learning.image_features import compute_image_features
from mpg.workflows.model_store import (
    ModelCard,
    get_next_run_directory,
    resolve_model_directory,
    save_run,
)
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.settings import (
    NETWORK_FILE_NAME,
    STARTING_MODEL_KEY,
    VOXEL_BASIS_KEY,
    VOXEL_SIZE_KEY,
    find_starting_model,
)
from mpg.workflows.train import predict_project, prepare_readable_scans
from mpg.workflows.train.callbacks import RunCallbacks


def find_model(path: Path) -> tuple[Path, Scheme | None]:
    """Return the model directory that `path` refers to and, for a project, its current classes."""
    model_directory = resolve_model_directory(path)
    if not is_project(path):
        return model_directory, None
    with Project(path, read_only=True) as project:
        return model_directory, project.scheme


def start_from_model(
    project: Project, model_directory: Path, source_scheme: Scheme | None = None
) -> None:
    """Copy a model and its classes into `project`, so that it needs few clicks or none.

    Classes are matched by name. The preview is then fitted to the model's examples as well as the
    project's, and training resumes from the model's network. `source_scheme`, from `find_model`,
    replaces the classes that the model was trained with. One undo step reverts all of it.
    """
    card = ModelCard.load(model_directory)
    source_scheme = card.scheme if source_scheme is None else source_scheme
    scheme, class_ids = _merge_schemes(project.scheme, source_scheme, card.class_ids)
    network_path = model_directory / NETWORK_FILE_NAME
    has_network = card.effort != "preview" and network_path.exists()
    copy_network = partial(shutil.copyfile, network_path) if has_network else None
    run_directory = get_next_run_directory(project.paths.runs_directory)
    card = replace(card, scheme=scheme, class_ids=class_ids, holdout_score=None)
    save_run(run_directory, card, copy_network)
    settings = {
        VOXEL_SIZE_KEY: card.voxel_size,
        VOXEL_BASIS_KEY: None,
        STARTING_MODEL_KEY: run_directory.name,
    }
    try:
        project.edit(f"Start from {model_directory.name}", scheme=scheme, settings=settings)
    except BaseException:
        remove_path(run_directory)
        raise


def _merge_schemes(
    scheme: Scheme, source_scheme: Scheme, class_ids: Sequence[int]
) -> tuple[Scheme, list[int]]:
    """Return `scheme` with the classes of `source_scheme` added, and `class_ids` mapped to it.

    If `scheme` never had a class, the ids are unchanged. A class that was merged or deleted after
    training gets a new id, which is merged or deleted in the same way.
    """
    if scheme.last_id == NO_CLASS:
        last_id = max(source_scheme.last_id, *class_ids)
        return replace(source_scheme, last_id=last_id), list(class_ids)
    local_ids = {}
    for label_class in source_scheme:
        if (existing_class := scheme.find(label_class.name)) is None:
            code = None if scheme.find(label_class.code) else label_class.code
            scheme = scheme.adding(label_class.name, colour=label_class.colour, code=code)
        local_ids[label_class.id] = existing_class.id if existing_class else scheme.last_id
    current_ids = source_scheme.resolve_ids(np.array(class_ids)).tolist()
    for class_id, current_id in zip(class_ids, current_ids):
        if class_id != current_id:
            local_ids[class_id] = new_id = scheme.last_id + 1
            merges = () if current_id == NO_CLASS else ((new_id, local_ids[current_id]),)
            scheme = replace(scheme, last_id=new_id, merges=(*scheme.merges, *merges))
    needs_las_offset = scheme.needs_las_offset or source_scheme.needs_las_offset
    scheme = replace(scheme, needs_las_offset=needs_las_offset)
    return scheme, [local_ids[class_id] for class_id in class_ids]


def label_with_starting_model(
    project: Project,
    options: TrainingOptions,
    listener: Listener,
    scan_ids: list[int] | None = None,
) -> list[int]:
    """Commit the starting model's predictions for `scan_ids` (default: all), without training.

    Returns the ids of the scans that could be read. Raises `ProjectError` if the project has no
    starting model.
    """
    snapshot = project.snapshot(examples_only=True)
    model_directory = find_starting_model(snapshot)
    if model_directory is None:
        raise ProjectError(
            f"{project.paths.root} did not start from a model. Call start_from_model first."
        )
    callbacks = RunCallbacks.for_project(project, listener)
    scans = prepare_readable_scans(snapshot, callbacks.dispatch_event, scan_ids)
    card = ModelCard.load(model_directory)
    if card.has_image_features:
        compute_image_features(scans, snapshot, options, callbacks.report_progress)
    if card.effort != "preview":
        from mpg.workflows.train.network import apply_network  # torch takes seconds to import

        preview = ProjectPreview(snapshot, scans, use_project_sample=False)
        apply_network(model_directory, preview, options, callbacks)
    predict_project(project, scans, callbacks, use_project_sample=False)
    return list(scans.entries)

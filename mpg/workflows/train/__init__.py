"""Training of a project in the current process, for scripts and the command line."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mpg.errors import ScanError, TrainingError
from mpg.progress import Listener, Notice
from mpg.project import Project, Snapshot
from mpg.workflows.dense_labels import collect_dense_labels
from mpg.workflows.events import TrainingFinished, log_failures
from mpg.workflows.learning import ProjectPreview
from mpg.workflows.learning.image_features import compute_image_features
from mpg.workflows.learning.preparation import PreparedScans, prepare_scans
from mpg.workflows.model_store import ModelCard, get_next_run_directory, save_run
from mpg.workflows.predict import update_predictions
from mpg.workflows.predict.suggestions import SuggestionCollector, check_suggestion_count
from mpg.workflows.requests import DEFAULT_TRAINING_OPTIONS, TrainingOptions, TrainingRequest
from mpg.workflows.settings import (
    NETWORK_FILE_NAME,
    check_trainable,
    find_last_model,
    find_last_network,
    get_trained_revision,
)
from mpg.workflows.train.callbacks import RunCallbacks
from mpg.workflows.voxel_plan import VoxelPlan

if TYPE_CHECKING:
    from mpg.method.distributed import RankGroup


def train_saved_project(
    folder: Path | str,
    options: TrainingOptions = DEFAULT_TRAINING_OPTIONS,
    *,
    afresh: bool = False,
    listener: Listener = log_failures,
) -> Path | None:
    """Open the project in `folder` and train it, on all ranks if `torchrun` started this process.

    Rank 0 returns the model directory. The other ranks never open the project, and return None.
    """

    def run_primary_rank(options: TrainingOptions, ranks: "RankGroup | None") -> Path | None:
        """Train the project in one transaction, and return the model directory."""
        with Project(folder) as project, project.commit_atomically():
            train_project(project, options, afresh=afresh, ranks=ranks, listener=listener)
            return find_last_model(project)

    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return run_primary_rank(options, None)

    from mpg.method.distributed import join_rank_group  # torch takes seconds to import
    from mpg.workflows.train.rank_sync import release_secondary_ranks, run_secondary_rank

    with join_rank_group(options.device) as ranks:
        options = replace(options, device=ranks.device)
        if ranks.rank:
            run_secondary_rank(options, ranks)
            return None
        listener(Notice(f"Ranks in this training: {ranks.world_size}"))
        model_directory = run_primary_rank(options, ranks)
        release_secondary_ranks(ranks)
        return model_directory


def train_project(
    project: Project,
    options: TrainingOptions = DEFAULT_TRAINING_OPTIONS,
    *,
    afresh: bool = False,
    suggest: int = 0,
    ranks: "RankGroup | None" = None,
    listener: Listener = log_failures,
) -> None:
    """Train on the project's labels, and commit a model and a prediction for every scan.

    Training resumes from the last model or checkpoint, unless `afresh` is true. If `suggest` is
    positive, `listener` receives a `Suggested` event with that many points. To cancel, raise an
    exception in `listener`: it propagates, and the checkpoint is kept.
    """
    project.check_no_open_audit()
    check_suggestion_count(suggest)
    snapshot = project.snapshot(examples_only=True)
    check_trainable(snapshot)
    callbacks = RunCallbacks.for_project(project, listener)
    request = TrainingRequest(snapshot, options, afresh, (), collect_dense_labels(project))
    scans = train_model(request, callbacks, ranks)
    predict_project(project, scans, callbacks, suggestion_count=suggest)


def train_model(
    request: TrainingRequest, callbacks: RunCallbacks, ranks: "RankGroup | None" = None
) -> PreparedScans:
    """Train and save a model, write every scan's evidence, and return the prepared scans.

    This reads only the request. Every change to the project's database is left to
    `callbacks.commit_result`, so it can run in a worker process.
    """
    snapshot, options = request.snapshot, request.options
    if options.effort != "preview":
        from mpg.sparse import select_engine  # torch takes seconds to import

        select_engine(options.engine, options.device)  # validates both before the slow steps
    scans = prepare_readable_scans(snapshot, callbacks.dispatch_event, refine=True)
    compute_image_features(scans, snapshot, options, callbacks.report_progress)
    preview = ProjectPreview(snapshot, scans)
    if options.effort == "preview":
        callbacks.commit_result(_save_preview_model(preview, options))
    else:
        from mpg.workflows.train.network import train_network

        train_network(request, preview, callbacks, ranks)
    return scans


def predict_project(
    project: Project,
    scans: PreparedScans,
    callbacks: RunCallbacks,
    *,
    suggestion_count: int = 0,
    use_project_sample: bool = True,
) -> None:
    """Commit a prediction for each of `scans`, from the project's current labels and evidence.

    If `suggestion_count` is positive, a `Suggested` event with that many points follows.
    `use_project_sample` is passed to `ProjectPreview`.
    """
    snapshot = project.snapshot(examples_only=True)
    preview = ProjectPreview(snapshot, scans, use_project_sample=use_project_sample)
    collector = SuggestionCollector(preview, suggestion_count) if suggestion_count else None
    update_predictions(preview, callbacks.dispatch_event, collector)
    if collector is not None:
        callbacks.report_progress(collector.create_event())


def prepare_readable_scans(
    snapshot: Snapshot,
    listener: Listener,
    scan_ids: Sequence[int] | None = None,
    *,
    refine: bool = False,
) -> PreparedScans:
    """Call `prepare_scans`, and raise `ScanError` if no scan could be read."""
    scans = prepare_scans(snapshot, scan_ids, listener, refine=refine)
    if not scans.entries:
        raise ScanError("None of the scans can be read.")
    return scans


def _save_preview_model(preview: ProjectPreview, options: TrainingOptions) -> TrainingFinished:
    """Save the current examples as a run, together with the last network if it is compatible.

    The project's predictions continue to use that network, so its model must include it too.
    """
    snapshot = preview.snapshot
    card = preview.create_model_card(options.effort, options.seed)
    revision, copy_network = snapshot.revision, None
    network_directory = find_last_network(snapshot)
    if network_directory and (
        combined_card := _match_card_to_network(card, network_directory, preview.scans.plan)
    ):
        card = combined_card
        copy_network = partial(shutil.copyfile, network_directory / NETWORK_FILE_NAME)
        revision = get_trained_revision(snapshot) or 0  # the network predates later labels
    run_directory = get_next_run_directory(snapshot.paths.runs_directory)
    save_run(run_directory, card, copy_network)
    return TrainingFinished(run_directory.name, revision)


def _match_card_to_network(
    card: ModelCard, network_directory: Path, plan: VoxelPlan
) -> ModelCard | None:
    """Return `card` in the network's class order, or None if the classes or voxel sizes differ."""
    with suppress(TrainingError):  # a damaged network must not prevent saving a preview model
        network_card = ModelCard.load(network_directory)
        class_ids = card.scheme.resolve_ids(np.array(network_card.class_ids)).tolist()
        if sorted(class_ids) == card.class_ids and plan.has_size(network_card.voxel_size):
            return replace(
                card,
                class_ids=class_ids,
                classes=np.argsort(class_ids)[card.classes],
                effort=network_card.effort,
                seed=network_card.seed,
                label_trust=network_card.label_trust,
                blend=network_card.blend,
            )
    return None

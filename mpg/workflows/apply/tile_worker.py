"""Labelling one tile in a child process, locally or on a cluster worker."""

import copy
import gc
import os
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from mpg.atomic import create_scratch_directory
from mpg.errors import EngineError, MpgError, ScanError, TrainingError, WeightsError
from mpg.imaging.weights import DIRECTORY_VARIABLE
from mpg.jobs import Failed, Inbox, Worker
from mpg.memory import release_freed_memory
from mpg.progress import Event, Listener, Progress, ignore_event
from mpg.project import Project, Scheme
from mpg.scans import ReadOptions, read_header
from mpg.scans.formats import compute_sha256, translate_read_errors
from mpg.workflows.apply.manifests import TileManifest, compute_job_hash, verify_outputs
from mpg.workflows.apply.object_registry import register_objects
from mpg.workflows.apply.object_table import describe_tile_objects
from mpg.workflows.apply.scale_check import check_scan_fits_model
from mpg.workflows.export import ExportOptions, ExportPlan, ExportTarget, export_scan
from mpg.workflows.export.output_paths import check_overwrites
from mpg.workflows.objects import find_objects
from mpg.workflows.objects.classes import OBJECT_CLASSES_KEY
from mpg.workflows.project_setup import populate_project
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.train.pretrained import label_with_starting_model, start_from_model

JOB_ERRORS = (EngineError, TrainingError, WeightsError)  # these would fail every tile


@dataclass(frozen=True)
class ApplyJob:
    """Holds the model and the settings that all tiles share."""

    job_hash: str  # from `compute_job_hash`
    model_directory: Path
    options: TrainingOptions
    export_options: ExportOptions
    orientation: ReadOptions | None
    scheme: Scheme | None = None  # the current classes of the project that trained the model
    weights_directory: Path | None = None  # of the image encoder, if image features are used
    class_choices: dict[int, bool] = field(default_factory=dict)  # from `get_class_choices`


@dataclass(frozen=True)
class Tile:
    """Describes one scan to label. Paths are absolute, as a worker's working directory differs."""

    job: ApplyJob
    scan_path: Path
    target: ExportTarget
    neighbour_paths: tuple[Path, ...]  # adjacent tiles, which supply its halo


@dataclass(frozen=True)
class TileLabelled(Event):
    """Reports the output files of a finished tile."""

    files: list[Path]
    notices: tuple[str, ...] = ()
    is_new: bool = True  # false if an earlier run finished it


@dataclass(frozen=True)
class TileRejected(Event):
    """Reports the `MpgError` that labelling a tile raised."""

    error: MpgError


# `TileProcess` returns `Failed` for an error of one tile, and `TileRejected` for an error of the
# model or the engine, which would recur for every tile.
TileOutcome = TileLabelled | Failed | TileRejected


def label_tile(tile: Tile, scratch_directory: Path, listener: Listener) -> TileLabelled:
    """Label and export `tile`, unless its outputs are already finished.

    Only its object ids depend on other tiles' results. All working files go to `scratch_directory`.
    """
    job, target = tile.job, tile.target
    columns = job.orientation.columns if job.orientation else None
    read_header(tile.scan_path, columns)  # rejects most invalid files quickly
    with translate_read_errors(tile.scan_path):
        scan_hash = compute_sha256(tile.scan_path)

    def check_outputs() -> list[Path]:
        """Return the finished outputs, if any. Raises ExportError if other files conflict."""
        finished, conflicting = verify_outputs(target, job.job_hash, scan_hash)
        check_overwrites(
            conflicting,
            overwrite=job.export_options.overwrite,
            detail=f"It is not this model's output for the current {tile.scan_path}.",
        )
        return finished

    def save_manifest(temporary_paths: dict[Path, Path]) -> None:
        """Record the hashes of the outputs, given their temporary paths by final path."""
        check_outputs()  # A conflicting file may have appeared during the labelling.
        output_hashes = {
            path.name: compute_sha256(temporary_path)
            for path, temporary_path in temporary_paths.items()
        }
        TileManifest(job.job_hash, scan_hash, output_hashes, stored_objects).save(target)

    def forward_event(event: Event) -> None:
        """Raise ScanError for a failure, and pass progress within the tile to the listener."""
        if isinstance(event, Failed):
            raise ScanError(event.message)
        if isinstance(event, Progress) and event.total > 1:  # omits progress counted in scans
            listener(event)

    if finished_files := check_outputs():
        return TileLabelled(finished_files, is_new=False)
    with Project.create(scratch_directory) as project:
        start_from_model(project, job.model_directory)
        current_hash = compute_job_hash(
            job.model_directory,
            job.export_options,
            job.orientation,
            job.scheme,
            uses_images=job.options.image_features == "on",
            class_choices=job.class_choices,
        )
        if current_hash != job.job_hash:
            raise TrainingError(
                f"{job.model_directory} changed while it was applied. Run the command again."
            )
        (scan_id,) = populate_project(project, [tile.scan_path], orientation=job.orientation)
        check_scan_fits_model(project.snapshot(), scan_id, forward_event)
        with suppress(ScanError):  # An unreadable neighbour is reported as its own tile.
            populate_project(project, tile.neighbour_paths, orientation=job.orientation)
        label_with_starting_model(project, job.options, forward_event, [scan_id])
        if job.scheme is not None:  # only now, because the network needs all of its classes
            last_id = max(job.scheme.last_id, project.scheme.last_id)
            project.edit("Use the current classes", scheme=replace(job.scheme, last_id=last_id))
        if job.class_choices:
            project.set_setting(OBJECT_CLASSES_KEY, job.class_choices)
        plan = ExportPlan(project.snapshot(), target.path.parent, job.export_options)
        plan.add_scan(project.scans[scan_id], target.path)
        objects, stored_objects = None, {}
        if plan.options.instances:
            scan = project.paths.open_scan(project.scans[scan_id])
            objects = find_objects(plan.snapshot, [scan_id])
            objects = register_objects(objects, scan, scan_hash, target.path.parent, job.job_hash)
            stored_objects = describe_tile_objects(objects, plan)
        files = export_scan(plan, plan.scans[0], forward_event, save_manifest, object_set=objects)
    return TileLabelled(files, (*plan.upgrades, *plan.notes))


class TileProcess:
    """Runs `label_tile` in a child process, which isolates crashes and memory exhaustion."""

    def __init__(self) -> None:
        self._worker: Worker | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close_worker()

    def label_tile(self, tile: Tile, listener: Listener = ignore_event) -> TileOutcome:
        """Label `tile`, retrying without its neighbours if the process fails."""
        outcome = self._request_tile(tile, listener)
        if isinstance(outcome, Failed) and tile.neighbour_paths:  # A neighbour may be the cause.
            outcome = self._request_tile(replace(tile, neighbour_paths=()), listener)
            if isinstance(outcome, TileLabelled):
                notice = f"{tile.scan_path} failed with its neighbours, so it has no halo."
                return replace(outcome, notices=(*outcome.notices, notice))
        match outcome:
            case Failed(message, details):
                return create_tile_failure(tile, message, details)
            case TileRejected(error) if not isinstance(error, JOB_ERRORS):
                return create_tile_failure(tile, str(error))
        return outcome

    def _request_tile(self, tile: Tile, listener: Listener) -> TileOutcome:
        """Send `tile` to the child process, starting one if necessary, and await the outcome."""
        worker = self._worker = self._worker or Worker(f"{__name__}:run_tile_worker", "Its process")
        with create_scratch_directory() as scratch_directory, ExitStack() as on_failure:
            on_failure.callback(self._close_worker)  # before the scratch directory is deleted
            worker.send((tile, scratch_directory))
            outcome = _wait_for_outcome(worker, listener)
            if not isinstance(outcome, Failed):
                on_failure.pop_all()
        return outcome

    def _close_worker(self) -> None:
        """Stop the child process, if one is running."""
        if self._worker is not None:
            self._worker.close()
            self._worker = None


def label_tile_in_subprocess(tile: Tile) -> TileOutcome:
    """Label `tile` as a cluster task, leaving no process or scratch file on the worker."""
    with TileProcess() as process:
        return process.label_tile(tile)


def create_tile_failure(tile: Tile, cause: str, details: str = "") -> Failed:
    """Create the event for a skipped tile. It gives the full path, as file names may repeat."""
    return Failed(f"{tile.scan_path} was skipped. {cause}", details)


def run_tile_worker(inbox: Inbox, listener: Listener) -> None:
    """Label each tile from `inbox` and report its outcome, in the child of a `TileProcess`."""
    while True:
        tile, scratch_directory = inbox.receive_request()
        if tile.job.weights_directory is not None:
            os.environ[DIRECTORY_VARIABLE] = str(tile.job.weights_directory)
        outcome: TileOutcome
        try:
            outcome = label_tile(tile, scratch_directory, listener)
        except MpgError as error:
            # The copy has no traceback, which would keep arrays alive.
            outcome = TileRejected(copy.copy(error))
        gc.collect()  # The parent deletes `scratch` next, and Windows cannot delete mapped files.
        listener(outcome)
        release_freed_memory()


def _wait_for_outcome(worker: Worker, listener: Listener) -> TileOutcome:
    """Pass the worker's events to `listener` until one is an outcome, and return that."""
    events = worker.iter_events()
    while not isinstance(event := next(events), TileOutcome):
        if type(event) is not Event:  # A plain `Event` marks an empty poll.
            listener(event)
    return event

"""Applying a trained model to new scans, one tile at a time."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from mpg.errors import ScanError
from mpg.progress import Listener, Notice, Progress
from mpg.project import Project, is_project
from mpg.project.scan_table import make_absolute_path
from mpg.scans import ReadOptions
from mpg.scans.tiling import find_adjacent_tiles, read_footprint
from mpg.tables import write_classes
from mpg.workflows.apply.dask_backend import label_on_cluster
from mpg.workflows.apply.manifests import compute_job_hash, find_conflicting_files
from mpg.workflows.apply.object_table import find_conflicting_table, write_object_table
from mpg.workflows.apply.tile_worker import (
    ApplyJob,
    Tile,
    TileLabelled,
    TileOutcome,
    TileProcess,
    TileRejected,
)
from mpg.workflows.events import Failed, log_failures
from mpg.workflows.export import (
    DEFAULT_EXPORT_OPTIONS,
    UNCALIBRATED_THRESHOLD_NOTICE,
    ExportOptions,
    ExportTarget,
    build_legend,
    find_conflicting_legend,
)
from mpg.workflows.export.options import list_table_paths
from mpg.workflows.export.output_paths import (
    LEGEND_FILE_NAME,
    check_output_paths,
    check_overwrites,
    get_output_names,
)
from mpg.workflows.learning.image_features import find_usable_weights
from mpg.workflows.model_store import ModelCard
from mpg.workflows.objects.classes import get_class_choices
from mpg.workflows.project_setup import (
    NO_SCANS_MESSAGE,
    ScanPaths,
    open_working_project,
    to_path_list,
)
from mpg.workflows.requests import DEFAULT_TRAINING_OPTIONS, TrainingOptions
from mpg.workflows.train.pretrained import find_model, start_from_model

PROGRESS_TASK = "Labelling the tiles"


def apply_model(
    model: Path | str,
    scans: ScanPaths,
    out: Path | str,
    *,
    options: TrainingOptions = DEFAULT_TRAINING_OPTIONS,
    export: ExportOptions = DEFAULT_EXPORT_OPTIONS,
    orientation: ReadOptions | None = None,
    scheduler: str | None = None,
    overwrite: bool = False,
    listener: Listener = log_failures,
) -> list[Path]:
    """Classify `scans` with `model`, export them to `out`, and return the files in scan order.

    Tiles are labelled locally, or on the Dask cluster at the address `scheduler`. Tiles that an
    earlier call finished are skipped, and their files are returned too. A tile that fails is
    reported to `listener` as `Failed`; ScanError is raised if all fail. If `model` is a project,
    the files have its current classes, and objects of its chosen classes, as its export does.

    Only `device`, `engine` and `image_features` of `options` are used, since nothing is trained.
    `overwrite=True` has the same effect as `export.overwrite`.
    """
    class_choices = _read_class_choices(Path(model)) if export.instances else {}
    model, scheme = find_model(Path(model))
    out = Path(out)
    paths = list(dict.fromkeys(map(make_absolute_path, to_path_list(scans))))
    if not paths:
        raise ScanError(NO_SCANS_MESSAGE)
    export = export.merge_overwrite(overwrite)
    with open_working_project() as project:
        start_from_model(project, model, scheme)
        snapshot = project.snapshot()
    # Decided here, so that all tiles are labelled alike, whatever weights their workers have.
    has_images = ModelCard.load(model).has_image_features
    weights_directory = find_usable_weights(options, listener) if has_images else None
    uses_images = weights_directory is not None
    options = replace(options, image_features="on" if uses_images else "off")
    job_hash = compute_job_hash(
        model, export, orientation, scheme, uses_images=uses_images, class_choices=class_choices
    )
    job = ApplyJob(
        job_hash,
        model.absolute(),
        options,
        export,
        orientation,
        scheme,
        weights_directory,
        class_choices,
    )
    names = get_output_names(paths, export.format, per_class=export.per_class)
    targets = [ExportTarget.from_path(out.absolute() / name, snapshot, export) for name in names]
    legend = build_legend(snapshot.scheme, targets)
    copy_paths = [file for target in targets for file in target.files]
    check_output_paths(out, copy_paths + list_table_paths(out, export), paths)
    conflicts = [
        file for target in targets for file in find_conflicting_files(target, job.job_hash)
    ]
    if export.instances:
        conflicts += find_conflicting_table(out, job_hash)
    check_overwrites(conflicts + find_conflicting_legend(out, legend), overwrite=export.overwrite)
    if export.min_confidence:
        listener(Notice(UNCALIBRATED_THRESHOLD_NOTICE))

    footprints = np.array([read_footprint(path) for path in paths])
    tiles = []
    for index, (path, target) in enumerate(zip(paths, targets)):
        neighbour_paths = tuple(paths[other] for other in find_adjacent_tiles(footprints, index))
        tiles.append(Tile(job, path, target, neighbour_paths))
    outcomes = (
        _label_locally(tiles, listener)
        if scheduler is None
        else label_on_cluster(job, tiles, out.absolute(), scheduler, listener)
    )
    output_files: set[Path] = set()
    skipped_count = 0
    with closing(outcomes):
        listener(Progress(PROGRESS_TASK, 0, len(tiles)))
        for done_count, outcome in enumerate(outcomes, 1):
            match outcome:
                case TileRejected(error):
                    raise error
                case Failed():
                    listener(outcome)
                case TileLabelled(files, notices, is_new):
                    if not output_files:
                        write_classes(out / LEGEND_FILE_NAME, legend)
                    output_files.update(files)
                    skipped_count += not is_new
                    for message in notices:
                        listener(Notice(message))
            listener(Progress(PROGRESS_TASK, done_count, len(tiles)))
    if not output_files:
        raise ScanError("None of the scans could be labelled.")
    if export.instances:
        write_object_table(out, job_hash)
    if skipped_count:
        listener(Notice(f"Already finished: {skipped_count:,} of {len(tiles):,} tiles."))
    return [out / file.name for target in targets for file in target.files if file in output_files]


def _read_class_choices(path: Path) -> dict[int, bool]:
    """Return by class id whether the project `path` has it split into objects, if it is one."""
    if not is_project(path):
        return {}
    with Project(path, read_only=True) as project:
        return get_class_choices(project)


def _label_locally(tiles: Sequence[Tile], listener: Listener) -> Generator[TileOutcome]:
    """Label `tiles` in order in one child process, and yield the outcome of each."""
    with TileProcess() as process:
        for tile in tiles:
            yield process.label_tile(tile, listener)

"""Opening and populating the project in which a batch workflow runs."""

import gc
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from mpg.atomic import create_scratch_directory, remove_path
from mpg.errors import ScanError
from mpg.progress import Listener, ignore_event
from mpg.project import Project, ProjectPaths, is_project
from mpg.project.database import DATABASE_FILE_NAME
from mpg.project.locking import LOCK_FILE_NAME
from mpg.scans import ReadOptions
from mpg.scans.header import CLASS_FIELD
from mpg.workflows.click_io import check_clicked_classes, import_classes, import_clicks
from mpg.workflows.events import Failed
from mpg.workflows.label_import import import_labels
from mpg.workflows.scan_removal import remove_replaced_scans

ScanPaths = Path | str | Iterable[Path | str]
NO_SCANS_MESSAGE = "The list of scans is empty. Name at least one scan."


def to_path_list(scans: ScanPaths) -> list[Path]:
    """Convert one path, or an iterable of paths, to a list of `Path` objects."""
    return [Path(scans)] if isinstance(scans, Path | str) else list(map(Path, scans))


def populate_project(
    project: Project,
    scans: Sequence[Path],
    clicks: Path | None = None,
    classes: Path | None = None,
    orientation: ReadOptions | None = None,
    listener: Listener = ignore_event,
    *,
    replace_scans: bool = False,
    labels: Sequence[Path] = (),
    label_field: str = CLASS_FIELD,
) -> list[int]:
    """Add scans, a classes file and a clicks file to `project`, and return the ids of `scans`.

    An unreadable scan is reported as `Failed` and skipped. Raises ScanError if all are unreadable.
    The scans `labels` are added too, with their classes in `label_field` as labels, and must be
    readable. Clicks override those labels.
    """
    scan_ids, read_errors = [], {}
    for path in scans:
        try:
            scan_ids.append(project.add_scan(path, orientation).id)
        except ScanError as error:
            read_errors[path] = str(error)
    if not scan_ids:
        raise ScanError("\n".join(read_errors.values()) or NO_SCANS_MESSAGE)
    for message in read_errors.values():
        listener(Failed(message))
    labelled_ids = [project.add_scan(path, orientation).id for path in labels]
    remove_replaced_scans(
        project, scan_ids + labelled_ids, listener, include_labelled=replace_scans
    )
    if classes is not None:
        import_classes(project, Path(classes))
        if clicks is not None:
            check_clicked_classes(project.scheme, clicks, Path(classes))
    for scan_id in labelled_ids:
        import_labels(project, scan_id, label_field)
    if clicks is not None:
        default_scan_id = scan_ids[0] if labels and len(scans) == 1 else None
        import_clicks(
            project,
            clicks,
            skipped_paths=read_errors,
            default_scan_id=default_scan_id,
            listener=listener,
        )
    return scan_ids


@contextmanager
def open_working_project(directory: Path | None = None) -> Iterator[Project]:
    """Open or create the project in `directory`, or a temporary project if it is None.

    A newly created project is deleted if the block raises, unless it holds a checkpoint.
    """
    with ExitStack() as stack:
        if directory is None:
            directory = stack.enter_context(create_scratch_directory())
            stack.callback(gc.collect)  # Windows cannot delete files that are still mapped.
            yield stack.enter_context(Project.create(directory))
        elif is_project(Path(directory)):
            yield stack.enter_context(Project(directory))
        else:
            yield stack.enter_context(_create_provisional_project(Path(directory)))


@contextmanager
def _create_provisional_project(directory: Path) -> Iterator[Project]:
    """Create a project. If the block raises, delete the files and directories that it added."""
    directory = directory.resolve()
    paths = ProjectPaths(directory)
    project_contents = (
        paths.cache_root,
        paths.result_store.directory,
        paths.runs_directory,
        paths.checksums_directory,
        directory / DATABASE_FILE_NAME,
        directory / LOCK_FILE_NAME,
    )
    new_paths = [path for path in project_contents if not os.path.lexists(path)]
    new_directories = [
        path for path in (directory, *directory.parents) if not os.path.lexists(path)
    ]
    project = Project.create(directory)
    try:
        with project:
            yield project
    except BaseException:
        has_checkpoint = any(paths.runs_directory.glob("*.safetensors"))
        if not has_checkpoint:  # The same command resumes from a checkpoint.
            for path in new_paths:
                remove_path(path)
            with suppress(OSError):  # It is not empty if it also holds the output.
                for path in new_directories:
                    path.rmdir()
        raise

"""Chooses the directory of a project for which the user has given no path."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from mpg.atomic import is_writable_directory, replace_atomically
from mpg.errors import MpgError
from mpg.locations import PROJECT_PATH_LENGTH, exceeds_path_limit
from mpg.progress import Listener
from mpg.project import Project, is_project
from mpg.scans import compute_fingerprint
from mpg_annotator.preferences import get_data_directory, list_recent_projects

if TYPE_CHECKING:
    from mpg.demo import Street

PROJECT_SUFFIX = ".mpg-project"
# In a directory, a text file with any other suffix is rarely a scan.
DIRECTORY_SCAN_SUFFIXES = (".las", ".laz", ".ply", ".e57", ".pcd", ".ptx", ".pts", ".xyz")


def get_project_name(directory: Path) -> str:
    """Return the name of the project directory without `PROJECT_SUFFIX`."""
    return directory.name.removesuffix(PROJECT_SUFFIX)


def find_project_directory(scan_paths: Sequence[Path]) -> Path:
    """Return the project that already contains one of the scans, or a path for a new project.

    A new project goes next to the first scan, unless that directory is read-only or the path would
    be too long.
    """
    scan_paths = [scan_path.absolute() for scan_path in scan_paths]
    fingerprints = {compute_fingerprint(scan_path) for scan_path in scan_paths}
    for directory in _iter_candidate_projects(scan_paths):
        with suppress(MpgError), Project(directory, read_only=True) as project:
            for entry in project.scans.values():
                if not entry.path.exists():
                    if entry.fingerprint in fingerprints:
                        return directory
                elif any(map(entry.path.samefile, scan_paths)):
                    return directory
    parent = scan_paths[0].parent
    name = (scan_paths[0].stem if len(scan_paths) == 1 else parent.name or "scans") + PROJECT_SUFFIX
    is_too_long = exceeds_path_limit(parent / name, PROJECT_PATH_LENGTH)
    if is_project(parent / name) or (not is_too_long and is_writable_directory(parent)):
        return parent / name
    return _get_fallback_directory(parent) / name


def _get_fallback_directory(scan_directory: Path) -> Path:
    """Return the per-user directory for projects that cannot be stored in `scan_directory`."""
    path_hash = hashlib.sha256(os.fsencode(scan_directory.resolve())).hexdigest()[:8]
    return get_data_directory() / "projects" / path_hash


def _iter_candidate_projects(scan_paths: Sequence[Path]) -> Iterator[Path]:
    """Yield the recent projects, then those in the scans' directories and fallback directories."""
    yield from list_recent_projects()
    for parent in dict.fromkeys(scan_path.parent for scan_path in scan_paths):
        for search_directory in (parent, _get_fallback_directory(parent)):
            yield from sorted(search_directory.glob(f"*{PROJECT_SUFFIX}"))


def expand_scan_paths(paths: Sequence[Path]) -> list[Path]:
    """Replace each directory in `paths` with the scan files directly inside it.

    Hidden files, such as the `._*` metadata files of macOS, are skipped.
    """
    scan_paths = []
    for path in paths:
        children = sorted(path.glob("[!.]*"))
        child_scans = [
            child for child in children if child.suffix.lower() in DIRECTORY_SCAN_SUFFIXES
        ]
        scan_paths += child_scans or [path]
    return scan_paths


def ensure_demo_project(street: "Street", listener: Listener) -> Path:
    """Return the demo project for `street`, generating its scan and clicks on the first call.

    An existing demo project is left unchanged, so it keeps the user's labels.
    """
    from mpg.demo import write_demo  # slow to import
    from mpg.workflows.project_setup import populate_project

    directory = (
        get_data_directory()
        / "demos"
        / f"{street.points}-{street.seed}"
        / f"Demo street{PROJECT_SUFFIX}"
    )
    if not is_project(directory):
        with (
            replace_atomically(directory) as temporary_directory,
            Project.create(temporary_directory) as project,
        ):
            demo = write_demo(temporary_directory / "input", street, listener)
            populate_project(project, [demo.scan], demo.clicks, demo.classes, listener=listener)
    return directory

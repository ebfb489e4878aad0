"""Removing scans from a project, by name or because their files were replaced."""

from collections.abc import Collection, Iterable
from pathlib import Path

from mpg.errors import ScanError
from mpg.progress import Listener, Notice
from mpg.project import Project, ScanEntry
from mpg.project.scan_table import make_absolute_path
from mpg.workflows.export.output_paths import get_file_identity


def remove_scans(project: Project, paths: Iterable[Path | str]) -> list[ScanEntry]:
    """Remove the scans with these paths or file names, all or none, and return them."""
    entries = {entry.id: entry for path in paths for entry in _find_scans(project, Path(path))}
    with project.commit_atomically():
        for scan_id in entries:
            project.remove_scan(scan_id)
    return list(entries.values())


def remove_replaced_scans(
    project: Project, scan_ids: Collection[int], listener: Listener, *, include_labelled: bool
) -> None:
    """Remove the project's earlier versions of the files that were just added as `scan_ids`.

    Raises ScanError if one has labels, unless `include_labelled` is true.
    """
    added_files = {get_file_identity(project.scans[scan_id].path) for scan_id in scan_ids}
    other_scan_ids = sorted(project.scans.keys() - scan_ids)
    for entry in [project.scans[scan_id] for scan_id in other_scan_ids]:
        if not (
            entry.is_present
            and get_file_identity(entry.path) in added_files
            and _is_outdated(entry)
        ):
            continue
        if (label_count := len(project.get_labels(entry.id))) and not include_labelled:
            raise ScanError(
                f"{entry.path} has changed since it was added to the project, so its "
                f"{label_count:,} labelled points do not apply to it. Put the original file back, "
                "or add --replace-scans to use the new file without those labels."
            )
        project.remove_scan(entry.id)
        listener(Notice(f"{entry.path} replaces its earlier version in the project."))


def _find_scans(project: Project, path: Path) -> list[ScanEntry]:
    """Return the scans that `path` names, preferring outdated versions if a file has several.

    Raises ScanError if `path` matches no scan, or scans at different paths.
    """
    full_path = make_absolute_path(path)
    entries = [entry for entry in project.scans.values() if entry.path == full_path] or [
        entry
        for entry in project.scans.values()
        if entry.path.parts[-len(path.parts) :] == path.parts
    ]
    if not entries:
        raise ScanError(
            f"{path} is not a scan of {project.paths.root}. Give the path or the file name "
            "that it was added with."
        )
    if len(matching_paths := sorted({str(entry.path) for entry in entries})) > 1:
        raise ScanError(f"{path} matches {' and '.join(matching_paths)}. Give the full path.")
    return (list(filter(_is_outdated, entries)) or entries) if len(entries) > 1 else entries


def _is_outdated(entry: ScanEntry) -> bool:
    """Return whether the scan's file exists but has changed since it was added."""
    return entry.is_present and not entry.matches_file(entry.path)

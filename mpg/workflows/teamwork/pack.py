"""Packing a project into one ZIP file, without its cache and logs."""

import json
import re
import sqlite3
from contextlib import closing, suppress
from pathlib import Path, PurePosixPath
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

from mpg.atomic import create_scratch_directory, write_atomically
from mpg.errors import ExportError, translate_write_errors
from mpg.progress import Listener, Progress, ignore_event
from mpg.project import ScanEntry, Snapshot
from mpg.project.database import DATABASE_FILE_NAME
from mpg.project.project import LAST_LOCATION_KEY
from mpg.workflows.export.output_paths import check_overwrites
from mpg.workflows.objects.ids import IDS_FILE_NAME
from mpg.workflows.teamwork.ancestry import get_done_state, get_packing_key

COMPRESSED_SUFFIXES = (".laz", ".e57", ".safetensors")


def pack_project(
    snapshot: Snapshot,
    out: Path | str,
    *,
    include_scans: bool = True,
    overwrite: bool = False,
    listener: Listener = ignore_event,
) -> Path:
    """Write the project of `snapshot` to the ZIP file `out`, and return its path.

    The extracted directory opens as a project. Without `include_scans`, the recipient relinks
    the scans that are not at the same relative paths.
    """
    out, paths = Path(out), snapshot.paths
    if out.suffix.lower() != ".zip" or out.is_dir():
        raise ExportError(f"{out} is not a valid archive name. Choose a file that ends in .zip.")
    check_overwrites([out], overwrite=overwrite)
    sources = {
        PurePosixPath(path.relative_to(paths.root).as_posix()): path
        for stored_path in (
            paths.result_store.directory,
            paths.runs_directory,
            paths.checksums_directory,
            paths.root / IDS_FILE_NAME,
        )
        for path in _list_stored_files(stored_path)
    }
    for entry in snapshot.scans if include_scans else ():
        entry.verify_file()
        sources[_get_packed_path(entry)] = entry.path
    with (
        translate_write_errors(out),
        create_scratch_directory() as scratch_directory,
        write_atomically(out) as temporary_path,
        ZipFile(temporary_path, "w", compresslevel=1, strict_timestamps=False) as archive,
    ):
        database_path = scratch_directory / DATABASE_FILE_NAME
        _copy_database(snapshot, database_path, include_scans=include_scans)
        sources[PurePosixPath(DATABASE_FILE_NAME)] = database_path
        for done_count, (name, path) in enumerate(sources.items(), 1):
            compression = ZIP_STORED if path.suffix.lower() in COMPRESSED_SUFFIXES else ZIP_DEFLATED
            # A running window deletes old results, but never those of `snapshot`.
            with suppress(FileNotFoundError):
                archive.write(
                    path, _replace_invalid_bytes(f"{paths.root.name}/{name}"), compression
                )
            listener(Progress("Packing the project", done_count, len(sources)))
    return out


def _list_stored_files(path: Path) -> list[Path]:
    """Return the file `path` or those below it, except temporary ones and those behind a link."""
    if path.is_symlink():  # A project from elsewhere could point at private files.
        return []
    if path.is_file():
        return [path]
    return [file for child in sorted(path.glob("[!.]*")) for file in _list_stored_files(child)]


def _get_packed_path(entry: ScanEntry) -> PurePosixPath:
    """Return where a scan goes inside the packed project. Its id keeps equal names apart."""
    return PurePosixPath("scans", str(entry.id), _replace_invalid_bytes(entry.name))


def _replace_invalid_bytes(name: str) -> str:
    """Return a file name with "_" for each byte that is not UTF-8, which ZIP names must be."""
    return re.sub(r"[\ud800-\udfff]", "_", name)


def _copy_database(snapshot: Snapshot, target: Path, *, include_scans: bool) -> None:
    """Copy the project's database to `target`, referring to the packed scans and results."""
    with closing(sqlite3.connect(snapshot.paths.root / DATABASE_FILE_NAME)) as source:
        source.execute("VACUUM INTO ?", (str(target),))
    with closing(sqlite3.connect(target)) as copy, copy:
        copy.execute("PRAGMA secure_delete = ON")
        copy.execute("DELETE FROM settings WHERE name = ?", (LAST_LOCATION_KEY,))
        done_states = {
            entry.id: get_done_state(snapshot, entry) for entry in snapshot.scans if entry.is_done
        }
        setting = (get_packing_key(snapshot.paths), json.dumps(done_states))
        copy.execute("REPLACE INTO settings VALUES (?, ?)", setting)
        for entry in snapshot.scans:
            path = str(_get_packed_path(entry)) if include_scans else None
            copy.execute(
                "UPDATE scans SET path = coalesce(?, path), prediction = ?, evidence = ? "
                "WHERE id = ?",
                (path, entry.prediction_name, entry.evidence_name, entry.id),
            )

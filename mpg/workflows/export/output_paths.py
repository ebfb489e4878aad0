"""Naming output files, and checking what writing them would replace."""

import os
import re
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Literal

from mpg.atomic import is_writable_directory
from mpg.errors import ExportError
from mpg.scans.las.copc import has_copc_index

LEGEND_FILE_NAME = "legend.csv"
OBJECTS_FILE_NAME = "objects.csv"
Format = Literal["las", "laz", "ply"]
FORMATS: tuple[Format, ...] = ("las", "laz", "ply")


def get_output_names(
    scans: Sequence[Path], file_format: Format | None, *, per_class: bool = False
) -> list[str]:
    """Return a unique output file name for each of `scans`.

    Names that collide, ignoring case, get their parent directories as a prefix. If they still
    collide, they get their source's suffix, and then a number.
    """
    paths = [Path(scan).absolute() for scan in scans]
    suffixes = [_get_output_suffix(path, file_format) for path in paths]
    if not per_class:
        suffixes = list(map(_add_copc_suffix, paths, suffixes))
    stems = [get_output_stem(path) for path in paths]

    def find_collisions() -> list[list[int]]:
        """Return the groups of indices whose current names are equal."""
        groups: dict[str, list[int]] = {}
        for index, (stem, suffix) in enumerate(zip(stems, suffixes)):
            groups.setdefault((stem + suffix).casefold(), []).append(index)
        return [group for group in groups.values() if len(group) > 1]

    for group in find_collisions():
        levels = zip(*(paths[index].parent.parts for index in group))
        common_depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
        for index in group:
            directory_names = paths[index].parent.parts[common_depth:]
            stems[index] = "_".join([*map(_sanitise_name, directory_names), stems[index]])
    for group in find_collisions():
        for index in group:
            if not suffixes[index].endswith(paths[index].suffix):
                stems[index] += f"_{paths[index].suffix[1:]}"
    while groups := find_collisions():
        for group in groups:
            for number, index in enumerate(group[1:], start=2):
                stems[index] += f"_{number}"
    return [stem + suffix for stem, suffix in zip(stems, suffixes)]


def get_output_stem(scan_path: Path) -> str:
    """Return the stem of `scan_path` without ".copc"."""
    return re.sub(r"(?<=.)(\.copc)+$", "", scan_path.stem, flags=re.IGNORECASE)


def _add_copc_suffix(scan_path: Path, suffix: str) -> str:
    """Prefix `suffix` with the ".copc" of `scan_path`, if it has one and a whole copy is COPC.

    PDAL selects its COPC reader by the ending ".copc.laz", and refuses such a file with no index.
    """
    copc_suffix = scan_path.stem.removeprefix(get_output_stem(scan_path))
    is_copc = copc_suffix and suffix.lower() == ".laz" and has_copc_index(scan_path)
    return copc_suffix + suffix if is_copc else suffix


def _get_output_suffix(scan_path: Path, file_format: Format | None) -> str:
    """Return the suffix for `file_format`. By default it is the scan's own, or else ".laz"."""
    default_suffix = scan_path.suffix if scan_path.suffix[1:].lower() in FORMATS else ".laz"
    return (
        default_suffix if file_format in (None, default_suffix[1:].lower()) else f".{file_format}"
    )


def get_class_file_path(target: Path, code: int, name: str) -> Path:
    """Return the path that holds the points of one class in a per-class export to `target`."""
    return target.with_stem(f"{target.stem}_class{code}_{_sanitise_name(name)[:40]}")


def _sanitise_name(name: str) -> str:
    """Replace each run of characters that are unsafe in a file name with a hyphen."""
    return re.sub(r"[^\w-]+", "-", name).strip("-")


def check_output_paths(
    output_directory: Path, targets: Sequence[Path], sources: Sequence[Path]
) -> None:
    """Raise ExportError if `targets` cannot be written, or would replace one of `sources`."""
    ancestors = (output_directory, *output_directory.absolute().parents)
    nearest = next(filter(os.path.lexists, ancestors))
    if not nearest.is_dir():
        raise ExportError(f"{nearest} is not a directory. Choose another output directory.")
    if not is_writable_directory(nearest):
        raise ExportError(f"{nearest} is read-only. Choose another output directory.")
    source_by_identity = {get_file_identity(Path(source)): Path(source) for source in sources}
    for target in (*targets, output_directory / LEGEND_FILE_NAME):
        if target.is_dir():
            raise ExportError(
                f"{target} is a directory. Move it, or choose another output directory."
            )
        if source := source_by_identity.get(get_file_identity(target)):
            raise ExportError(
                f"Writing {target} would replace the scan {source.name} itself. "
                "Choose another output directory."
            )


def get_file_identity(path: Path) -> tuple[int, int] | Path:
    """Return a key that is equal for all links to one file.

    It is the device and inode, or the resolved path if the file is missing or has inode 0, as all
    files do on some network drives.
    """
    status = path.stat() if path.exists() else None
    return (status.st_dev, status.st_ino) if status and status.st_ino else path.resolve()


def check_overwrites(paths: Iterable[Path], *, overwrite: bool, detail: str = "") -> None:
    """Raise ExportError if any of `paths` exists and `overwrite` is false.

    `detail` is an optional sentence for the message, about why the file cannot be reused.
    """
    if overwrite or not (existing := list(filter(os.path.lexists, paths))):
        return
    if len(existing) == 1:
        problem = f"{existing[0]} already exists."
    else:
        problem = f"{existing[0]} and {len(existing) - 1} more already exist."
    remedy = "Choose another output path, or add --overwrite."
    raise ExportError(" ".join(filter(None, (problem, detail, remedy))))

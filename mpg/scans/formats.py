"""Format-independent access to a scan file: its header, its points and its checksums."""

import hashlib
import time
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from types import ModuleType

import numpy as np

from mpg.errors import MpgError, ScanError
from mpg.scans.columns import ColumnPreview
from mpg.scans.header import (
    CHUNK_POINTS,
    Chunk,
    ScanHeader,
    check_point_count,
    create_corruption_error,
    create_truncation_error,
)

# Submodules of `mpg.scans`, imported on first use. Each defines `read_header(path)` and
# `read_chunks(path, chunk_size)`; those of the text reader also take the column roles.
READER_MODULES = {
    ".las": "las",
    ".laz": "las",
    ".ply": "ply",
    ".e57": "e57",
    ".pcd": "pcd",
    ".ptx": "ptx",
    ".pts": "text",
    ".xyz": "text",
    ".txt": "text",
    ".csv": "text",
    ".asc": "text",
}
SUFFIXES = tuple(READER_MODULES)
BLOCK_BYTES = 16_000_000
TIMESTAMP_RESOLUTION = 3  # seconds; FAT has 2
FINGERPRINT_BLOCKS = 256
FINGERPRINT_BLOCK_BYTES = 32 * 1024
FINGERPRINT_BYTES = FINGERPRINT_BLOCKS * FINGERPRINT_BLOCK_BYTES


def is_text_scan(path: Path) -> bool:
    """Return whether `path` has the suffix of a format whose columns take roles."""
    return READER_MODULES.get(Path(path).suffix.lower()) == "text"


def preview_columns(path: Path, columns: tuple[str, ...] | None = None) -> ColumnPreview:
    """Return the first rows, ranges and roles of a text scan, even if the roles are ambiguous."""
    path = Path(path)
    with translate_read_errors(path):
        preview: ColumnPreview = _import_reader(path).preview_columns(path, columns)
    return preview


def read_header(path: Path, columns: tuple[str, ...] | None = None) -> ScanHeader:
    """Return a scan's metadata without decoding it. Raise ScanError if it cannot be opened.

    `columns` holds the role of each column of a text scan, and is ignored for other formats.
    """
    path = Path(path)
    with translate_read_errors(path):
        if path.is_dir():
            raise ScanError(f"{path.name} is a folder. Choose the scans inside it.")
        if path.stat().st_size == 0:
            raise ScanError(f"{path.name} is empty. Copy or export it again.")
        text_arguments = (columns,) if is_text_scan(path) else ()
        header: ScanHeader = _import_reader(path).read_header(path, *text_arguments)
    check_point_count(path, header.point_count)
    if not header.has_roles(*"xyz"):
        raise ScanError(f"{path.name} has no x, y and z fields. Export it again with coordinates.")
    return header


def read_chunks(
    header: ScanHeader, chunk_size: int = CHUNK_POINTS
) -> Generator[tuple[slice, Chunk]]:
    """Yield (point index slice, chunk) in file order, with at most `chunk_size` points each.

    Raises ScanError if the file is corrupt or its point count differs from that of `header`.
    """
    text_arguments = (header.column_roles,) if header.column_roles else ()
    chunks = _import_reader(header.path).read_chunks(header.path, chunk_size, *text_arguments)
    start = 0
    while True:
        with translate_read_errors(header.path):
            chunk = next(chunks, None)
        if chunk is None:
            break
        point_slice = slice(start, start + len(chunk[header.fields[0]]))
        yield point_slice, chunk
        start = point_slice.stop
    if start != header.point_count:
        raise create_truncation_error(header.path, start, header.point_count)


def read_bytes(path: Path, start: int, stop: int) -> Iterator[bytes]:
    """Yield the bytes of `path` from offset `start` to `stop`, in blocks of `BLOCK_BYTES`."""
    with path.open("rb") as file:
        file.seek(start)
        for offset in range(start, stop, BLOCK_BYTES):
            yield file.read(min(BLOCK_BYTES, stop - offset))


def compute_crc32(path: Path, start: int = 0) -> int:
    """Return the CRC-32 of the file from byte offset `start` to its end."""
    checksum = 0
    for block in read_bytes(path, start, path.stat().st_size):
        checksum = zlib.crc32(block, checksum)
    return checksum


def get_file_version(path: Path) -> tuple[int, int, int]:
    """Return the inode, size and modification time, as a cache key for the file's content."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def read_field(path: Path, name: str, columns: tuple[str, ...] | None = None) -> np.ndarray:
    """Return one field's values for all points. Raise ScanError if there is no such field.

    `name` is a field name or a role, so "classification" also finds a field named "label".
    """
    header = read_header(path, columns)
    field = name if name in header.fields else header.find_field(name)
    if field is None:
        raise ScanError(
            f"{header.path.name} has no field '{name}'. It has: {', '.join(header.fields)}."
        )
    values = np.concatenate([np.array(chunk[field]) for _, chunk in read_chunks(header)])
    # CloudCompare stores every field as floats, classes included.
    if field == header.find_field("classification") and values.dtype.kind == "f":
        values = np.nan_to_num(values, nan=0, posinf=0, neginf=0)
        if np.array_equal(values, values.round()):
            return values.astype(np.int32)
    return values


def compute_fingerprint(path: Path) -> str:
    """Return a hash of the file's size and content, independent of its path.

    Above 8 MB only evenly spaced blocks are hashed, so that reopening a project stays fast.
    """
    path = Path(path)
    with translate_read_errors(path):
        status = path.stat()
        version = (status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
        # Timestamps are coarse, so a file that has only just changed may change again unnoticed.
        is_settled = time.time() - max(status.st_mtime, status.st_ctime) > TIMESTAMP_RESOLUTION
        hash_blocks = _hash_blocks if is_settled else _hash_blocks.__wrapped__
        return hash_blocks(path.absolute(), status.st_size, version)


@lru_cache(maxsize=1024)
def _hash_blocks(path: Path, file_size: int, version: tuple[int, ...]) -> str:
    """Hash the file's size and sampled blocks. `version` only serves as part of the cache key."""
    with path.open("rb") as file:
        digest = hashlib.sha256(str(file_size).encode())
        block_count = min(FINGERPRINT_BLOCKS, file_size // FINGERPRINT_BLOCK_BYTES + 1)
        for start in np.linspace(0, max(file_size - FINGERPRINT_BLOCK_BYTES, 0), block_count):
            file.seek(int(start))
            digest.update(file.read(FINGERPRINT_BLOCK_BYTES))
    return digest.hexdigest()[:32]


def compute_sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of the entire file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert the exceptions that a format library raises while reading `path` to ScanError."""
    try:
        yield
    except (MpgError, KeyboardInterrupt, SystemExit, MemoryError, ImportError):
        raise
    except FileNotFoundError:
        raise ScanError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise ScanError(f"{path} cannot be read: {error.strerror or error}.") from error
    except BaseException as error:  # A panic in lazrs is not an Exception.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise create_corruption_error(path, cause or type(error).__name__) from error


def _import_reader(path: Path) -> ModuleType:
    """Import the reader module for the suffix of `path`, or raise ScanError."""
    if path.suffix.lower() not in READER_MODULES:
        raise ScanError(
            f"{path.name} is not in a supported scan format (suffix {path.suffix!r}). "
            "Convert it to LAS, LAZ, PLY, E57, PCD, PTX, PTS or XYZ."
        )
    try:
        return import_module(f"mpg.scans.{READER_MODULES[path.suffix.lower()]}")
    except ModuleNotFoundError as error:
        raise ScanError(
            f"{path.name} needs the package {error.name}, which is not installed. "
            f"Run 'pip install {error.name}', or convert the scan to LAZ."
        ) from error

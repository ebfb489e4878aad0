"""Checksums of cached files. Compiled code has no bounds checks, so damage must be detected."""

import zlib
from pathlib import Path

_checksum_cache: dict[tuple[int, ...], int] = {}  # a process reads each version of a file once


def compute_checksum(path: Path) -> int:
    """Return the CRC-32 of a file or of a directory's .npy files, or 0 if they are unreadable."""
    # On exFAT, macOS stores extended attributes in `._*` files, which are not part of the data.
    files = sorted(path.rglob("[!.]*.npy")) if path.is_dir() else [path]
    try:
        return zlib.crc32(b"".join(_compute_file_checksum(file).to_bytes(4) for file in files))
    except OSError:
        return 0


def _compute_file_checksum(path: Path) -> int:
    """Return the file's CRC-32, cached by inode, modification time and size."""
    status = path.stat()
    version = (status.st_dev, status.st_ino, status.st_mtime_ns, status.st_size)
    if version not in _checksum_cache:
        checksum = 0
        with path.open("rb") as file:
            while data := file.read(2**20):
                checksum = zlib.crc32(data, checksum)
        _checksum_cache[version] = checksum
    return _checksum_cache[version]

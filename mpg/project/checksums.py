"""A checksum of every byte of a large scan, whose fingerprint only samples it.

It is computed when the scan is first read in full, and again only if its modification time
changes.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from mpg.atomic import is_writable_directory, replace_atomically
from mpg.scans.formats import FINGERPRINT_BYTES, compute_sha256, translate_read_errors


@dataclass(frozen=True)
class FileChecksum:
    """The stored SHA-256 of one scan. Any process may write it; read-only projects omit it."""

    path: Path
    fingerprint: str  # so that one left by a deleted project counts as absent

    def store_if_missing(self, scan_path: Path) -> None:
        """Compute and store the checksum, unless it exists or the fingerprint covers the file."""
        with suppress(OSError):
            status = scan_path.stat()
            if (
                status.st_size > FINGERPRINT_BYTES
                and not self._read_record()
                and self._is_writable()
            ):
                modified_ns = status.st_mtime_ns
                self._write_record(
                    _compute_checksum(scan_path, self.fingerprint, modified_ns), modified_ns
                )

    def matches_file(self, scan_path: Path) -> bool:
        """Return whether `scan_path`, whose fingerprint matches, has the stored checksum.

        It is true if none is stored, or if the modification time is unchanged.
        """
        if not (stored := self._read_record()):
            return True
        checksum, stored_modified_ns = stored
        with translate_read_errors(scan_path):
            if (modified_ns := scan_path.stat().st_mtime_ns) == stored_modified_ns:
                return True
            if _compute_checksum(scan_path, self.fingerprint, modified_ns) != checksum:
                return False
        if self._is_writable():
            with suppress(OSError):
                self._write_record(checksum, modified_ns)
        return True

    def _read_record(self) -> tuple[str, int] | None:
        """Return the stored checksum and modification time, or None if absent or malformed."""
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            # Only a regular file is read, because opening a pipe would block.
            metadata = json.loads(self.path.read_bytes()) if self.path.is_file() else {}
            if metadata["fingerprint"] == self.fingerprint:
                return metadata["sha256"], metadata["modified"]
        return None

    def _write_record(self, checksum: str, modified_ns: int) -> None:
        """Store `checksum` for the file version that was modified at `modified_ns`."""
        metadata = {"fingerprint": self.fingerprint, "sha256": checksum, "modified": modified_ns}
        with replace_atomically(self.path, durable=False) as temporary_path:
            temporary_path.write_text(json.dumps(metadata))

    def _is_writable(self) -> bool:
        """Return whether the checksum may be written: never through an untrusted symbolic link."""
        directory = self.path.parent
        return not directory.is_symlink() and is_writable_directory(directory.parent)


@lru_cache(1024)
def _compute_checksum(scan_path: Path, fingerprint: str, modified_ns: int) -> str:
    """Return the SHA-256 of `scan_path`. The other arguments only key the cache."""
    return compute_sha256(scan_path)

"""Atomic creation, replacement and removal of files and directories."""

import atexit
import ctypes
import errno
import os
import platform
import re
import secrets
import shutil
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

from mpg.errors import FileAccessError, describe_long_path

Result = TypeVar("Result")

OTHER_HOST_EXPIRY_SECONDS = 24 * 3600  # another host's processes cannot be queried
FILE_IN_USE_TIMEOUT = 5.0  # seconds
RETRY_INTERVAL = 0.05  # seconds

_HOST_HASH = f"{zlib.crc32(os.fsencode(platform.node())):08x}"
_TEMPORARY_NAME_PATTERN = re.compile(
    r"\.(partial|replaced)-([0-9a-f]{8})-(\d{1,9})-[0-9a-f]{8}-(.+)", re.DOTALL
)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
os.umask(_UMASK := os.umask(0o022))  # the umask can only be read by setting it
_undeleted_scratch_directories: set[Path] = set()


def is_writable_directory(directory: Path) -> bool:
    """Return whether a file can be created in `directory`, by creating and deleting one.

    On Windows, `os.access` is true for every directory, and `tempfile` retries a denied
    creation for as long as `os.access` is true.
    """
    probe_path = _make_temporary_path(directory / "probe")
    try:
        probe_path.touch(exist_ok=False)
    except OSError as error:
        return error.errno in (errno.ENOSPC, errno.EDQUOT)  # the write reports a full disk itself
    _delete_path(probe_path)
    return True


@contextmanager
def replace_atomically(target: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and move it to `target` on success.

    The path keeps the target's suffix, since writers choose their format by it. Caches pass
    `durable=False` to skip `fsync`.
    """
    _prepare_directory(target.parent)
    # The name is short because of Windows' path limit.
    temporary_path = _make_temporary_path(target.with_name(f"new{target.suffix}"))
    try:
        yield temporary_path
        for path in [*temporary_path.rglob("*"), temporary_path] if durable else ():
            _apply_default_permissions(path)
            _retry_while_in_use(partial(_fsync_path, path), target)
        if temporary_path.is_dir() and os.path.lexists(target):
            _replace_directory(temporary_path, target)
        else:
            _retry_while_in_use(partial(temporary_path.replace, target), target)
        if durable:
            _fsync_path(target.parent)
    except OSError as error:
        if message := describe_long_path(error):
            raise FileAccessError(message) from error
        raise
    finally:
        _delete_path(temporary_path)


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a path for writing the file `target`, leaving no temporary file even after a kill.

    Use this instead of `replace_atomically` in the user's own directories. On Linux the file has no
    name until it is complete, and the yielded path is a symbolic link to it.
    """
    _prepare_directory(target.parent)
    with ExitStack() as stack:
        try:
            link = stack.enter_context(_create_unnamed_file(target))
        except (AttributeError, OSError):  # the system or file system lacks O_TMPFILE
            link = stack.enter_context(replace_atomically(target))
        yield link


@contextmanager
def create_scratch_directory(parent: Path | None = None) -> Iterator[Path]:
    """Yield a private directory in `parent`, by default the system's temporary directory.

    After a kill, the next process deletes it.
    """
    directory = _make_temporary_path(Path(parent or tempfile.gettempdir(), "mpg"))
    _remove_abandoned_files_once(directory.parent, os.getpid())
    _delete_scratch_directories()
    directory.mkdir(mode=0o700)
    try:
        yield directory
    finally:
        _undeleted_scratch_directories.add(directory)
        _delete_scratch_directories()


@atexit.register
def _delete_scratch_directories() -> None:
    """Delete finished scratch directories. Windows refuses while any of their files is mapped."""
    for directory in list(_undeleted_scratch_directories):
        _delete_path(directory)
        if not os.path.lexists(directory):
            _undeleted_scratch_directories.discard(directory)


def remove_path(path: Path) -> None:
    """Delete a file or directory if it exists, without exposing a partly deleted directory."""
    if path.is_dir():
        with suppress(OSError):
            path = path.rename(_make_temporary_path(path))
    _delete_path(path)


def remove_abandoned_files(directory: Path) -> None:
    """Delete the temporary files of dead processes in `directory`, and restore their backups."""
    for path in directory.glob(".*-*"):
        if match := _TEMPORARY_NAME_PATTERN.fullmatch(path.name):
            state, host, pid, name = match.groups()
            with suppress(OSError):
                if not _is_abandoned(path, host, int(pid)):
                    continue
                if state == "replaced" and not os.path.lexists(directory / name):
                    path.rename(directory / name)
                _delete_path(path)


def _prepare_directory(directory: Path) -> None:
    """Create `directory` if necessary, and remove the abandoned files in it."""
    directory.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_files_once(directory, os.getpid())


@cache
def _remove_abandoned_files_once(directory: Path, pid: int) -> None:
    """Call `remove_abandoned_files` once per process, because a large directory is slow to list."""
    remove_abandoned_files(directory)


def _is_abandoned(path: Path, host: str, pid: int) -> bool:
    """Return whether the process that created `path` has exited or, on another host, expired."""
    import psutil  # rarely needed, and would slow down `mpg --help`

    if host != _HOST_HASH:
        return time.time() - path.lstat().st_mtime > OTHER_HOST_EXPIRY_SECONDS
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


def _make_temporary_path(target: Path, state: str = "partial") -> Path:
    """Return a hidden sibling path of bounded length, whose name records the host and process."""
    name = os.fsencode(target.name)[-200:].decode(errors="ignore")
    return target.with_name(f".{state}-{_HOST_HASH}-{os.getpid()}-{secrets.token_hex(4)}-{name}")


@contextmanager
def _create_unnamed_file(target: Path) -> Iterator[Path]:
    """Yield a link to an `O_TMPFILE` file, and give that file the name `target` on success."""
    with ExitStack() as stack:
        descriptor = os.open(target.parent, os.O_TMPFILE | os.O_RDWR, 0o666)
        stack.callback(os.close, descriptor)
        link = _make_temporary_path(Path(tempfile.gettempdir(), target.name))
        descriptor_path = f"/proc/self/fd/{descriptor}"
        _prepare_directory(link.parent)
        link.symlink_to(descriptor_path)
        stack.callback(_delete_path, link)
        link.open("rb").close()  # some sandboxes have no /proc
        yield link
        os.fsync(descriptor)
        # Python follows /proc's link only if `src_dir_fd` is given. Its value is ignored.
        create_hard_link = partial(os.link, descriptor_path, src_dir_fd=descriptor)
        try:
            create_hard_link(target)
        except FileExistsError:  # only a rename can replace, so it needs a temporary name
            stack.callback(_delete_path, temporary_path := _make_temporary_path(target))
            create_hard_link(temporary_path)
            _retry_while_in_use(partial(temporary_path.replace, target), target)
        _fsync_path(target.parent)


def _replace_directory(temporary_path: Path, target: Path) -> None:
    """Replace the directory `target`, which a rename cannot do unless it is empty."""
    if not _exchange_paths(temporary_path, target):
        # If the process is killed, `remove_abandoned_files` restores this backup.
        backup_path = _make_temporary_path(target, "replaced")
        _retry_while_in_use(partial(target.rename, backup_path), target)
        try:
            _retry_while_in_use(partial(temporary_path.rename, target), target)
        finally:
            if target.exists():
                remove_path(backup_path)
            else:
                _retry_while_in_use(partial(backup_path.rename, target), target)


def _retry_while_in_use(operation: Callable[[], Result], target: Path) -> Result:
    """Call `operation` until it is permitted, or raise after `FILE_IN_USE_TIMEOUT` seconds.

    Windows and SMB shares refuse to rename a file that any process has open, or its directory.
    Virus scanners, indexers and sync clients briefly open every new file.
    """
    deadline = time.monotonic() + FILE_IN_USE_TIMEOUT
    while True:
        try:
            return operation()
        except OSError as error:
            if not (isinstance(error, PermissionError) or error.errno == errno.EBUSY):
                raise
            if time.monotonic() >= deadline:
                raise FileAccessError(
                    f"{target} cannot be written: another program has it open, or it is "
                    f"read-only ({error.strerror}). Close that program, and try again."
                ) from error
        time.sleep(RETRY_INTERVAL)


def _exchange_paths(first: Path, second: Path) -> bool:
    """Swap two paths atomically with `renameat2`, and return whether that succeeded."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    arguments = (_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)
    return rename is not None and rename(*arguments) == 0


def _apply_default_permissions(path: Path) -> None:
    """Reset an owner-only file to the umask's permissions, so that shared projects stay readable.

    safetensors creates its files with mode 0600.
    """
    with suppress(OSError):
        if path.stat().st_mode & 0o777 == 0o600:
            path.chmod(0o666 & ~_UMASK)


def _fsync_path(path: Path) -> None:
    """Flush a file or directory to the disk."""
    if path.is_file():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    else:
        with suppress(OSError), ExitStack() as stack:  # unsupported on Windows and some drives
            descriptor = os.open(path, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            os.fsync(descriptor)


def _delete_path(path: Path) -> None:
    """Delete `path` without following links. Files in use on Windows are left for later."""
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()

"""The lock that lets one process at a time write to a project."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from filelock import FileLock, Timeout

from mpg.atomic import is_writable_directory
from mpg.errors import ProjectError
from mpg.project.snapshot import ProjectPaths

LOCK_FILE_NAME = "project.lock"


@contextmanager
def lock_project(paths: ProjectPaths) -> Iterator[None]:
    """Hold the project's write lock during the block.

    The operating system releases it however the process ends, so it is never stale. Raises
    `ProjectError` if another process holds it or the project is not writable.
    """
    root = paths.root
    with ExitStack() as stack:
        try:
            _check_no_symlinks(paths)
            if not is_writable_directory(root):
                raise PermissionError(0, "the folder is read-only")
            stack.enter_context(FileLock(root / LOCK_FILE_NAME, 0, thread_local=False))
        except Timeout as error:
            raise ProjectError(
                f"{root} is open in another window or command. Close that one first."
            ) from error
        except OSError as error:
            raise ProjectError(
                f"{root} cannot be written to: {error.strerror}. Copy it to a writable folder."
            ) from error
        yield


def _check_no_symlinks(paths: ProjectPaths) -> None:
    """Raise `ProjectError` if a symbolic link could redirect writes and deletions elsewhere."""
    for path in (
        paths.root / LOCK_FILE_NAME,
        paths.runs_directory,
        paths.checksums_directory,
        paths.result_store.directory,
    ):
        if path.is_symlink():
            raise ProjectError(f"{path} is a link. Replace it with a copy of its target.")

"""Where a project's cache is stored, depending on the file system that holds the project."""

import hashlib
import os
import re
import sys
from functools import cache
from pathlib import Path

import platformdirs

from mpg.errors import WINDOWS_MAX_PATH_LENGTH

# Upper bounds on the length of a path relative to the project, with and without its cache.
CACHE_PATH_LENGTH = 110
PROJECT_PATH_LENGTH = 70
ONEDRIVE_VARIABLES = ("OneDrive", "OneDriveCommercial", "OneDriveConsumer")
SYNC_ROOT_PATTERN = re.compile(
    r"OneDrive( ?- ?.+)?|(.+ )?Dropbox( \(.+\))?|Google Drive|My Drive|Shared drives|iCloudDrive"
    r"|CloudStorage|Mobile Documents|Nextcloud|ownCloud"
)


def get_user_cache_directory() -> Path:
    """Return the application's directory in the user's cache directory."""
    return platformdirs.user_cache_path("mpg-annotator", appauthor=False)


@cache
def get_project_cache_directory(project_directory: Path) -> Path:
    """Return `cache/` inside the project, or a local directory where that is unsuitable.

    A sync client would upload gigabytes of cache and hold its files open, and on Windows the
    cache's paths may exceed the length limit. A network share keeps its cache, because the
    processes of one training run may share it between hosts.
    """
    is_too_long = exceeds_path_limit(project_directory, CACHE_PATH_LENGTH)
    if is_too_long or is_synced_directory(project_directory):
        path_hash = hashlib.sha256(os.fsencode(project_directory)).hexdigest()[:16]
        return get_user_cache_directory() / "projects" / path_hash
    return project_directory / "cache"


def exceeds_path_limit(directory: Path, relative_path_length: int) -> bool:
    """Return whether a path of that length inside `directory` is too long for this system."""
    path_length = len(str(directory.absolute())) + relative_path_length
    return sys.platform == "win32" and path_length > WINDOWS_MAX_PATH_LENGTH


def is_synced_directory(directory: Path) -> bool:
    """Return whether `directory` is inside the root directory of a known file sync client."""
    directory = directory.absolute()
    roots = filter(None, map(os.environ.get, ONEDRIVE_VARIABLES))
    return any(map(directory.is_relative_to, roots)) or any(
        map(SYNC_ROOT_PATTERN.fullmatch, directory.parts)
    )

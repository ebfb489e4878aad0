"""The per-user settings that persist between projects, including the recent-project list."""

from pathlib import Path

import platformdirs
from PySide6.QtCore import QSettings

from mpg.project import is_project

MAX_RECENT_PROJECTS = 8


def get_data_directory() -> Path:
    """Return the application's per-user data directory, which may not exist yet."""
    return platformdirs.user_data_path("mpg-annotator", appauthor=False)


def open_preferences() -> QSettings:
    """Open `preferences.ini` in the data directory for reading and writing."""
    return QSettings(str(get_data_directory() / "preferences.ini"), QSettings.Format.IniFormat)


def list_recent_projects() -> list[Path]:
    """Return the directories of the recently opened projects that still exist, newest first."""
    stored_paths = open_preferences().value("recent", [], list)
    directories = [Path(path) for path in stored_paths]  # type: ignore[attr-defined]
    return [directory for directory in directories if is_project(directory)]


def add_recent_project(directory: Path) -> None:
    """Move `directory` to the front of the recent-project list, and truncate the list."""
    directories = dict.fromkeys([directory, *list_recent_projects()])
    open_preferences().setValue("recent", [str(path) for path in directories][:MAX_RECENT_PROJECTS])

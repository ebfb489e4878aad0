"""File and directory dialogs. None of them calls `on_selected` if the user cancels."""

from collections.abc import Callable
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFileDialog, QWidget

from mpg.scans import SUFFIXES
from mpg_annotator.preferences import open_preferences

SCAN_FILTER = "Scans ({})".format(" ".join(f"*{suffix} *{suffix.upper()}" for suffix in SUFFIXES))
TABLE_FILTER = "Tables (*.csv *.txt *.json)"
ALL_FILES_FILTER = ";;All files (*)"


def prompt_for_scans(parent: QWidget, on_selected: Callable[[list[Path]], object]) -> None:
    """Ask for one or more scan files, and pass their paths to `on_selected`."""
    if path_texts := QFileDialog.getOpenFileNames(
        parent, "Choose scans", _get_last_directory(), SCAN_FILTER + ALL_FILES_FILTER
    )[0]:
        on_selected([_store_last_directory(path_text) for path_text in path_texts])


def prompt_for_file(
    parent: QWidget, title: str, name_filter: str, on_selected: Callable[[Path], object]
) -> None:
    """Ask for an existing file that matches `name_filter`, and pass its path to `on_selected`."""
    if path_text := QFileDialog.getOpenFileName(
        parent, title, _get_last_directory(), name_filter + ALL_FILES_FILTER
    )[0]:
        on_selected(_store_last_directory(path_text))


def prompt_for_table(parent: QWidget, title: str, on_selected: Callable[[Path], object]) -> None:
    """Ask for an existing CSV, text or JSON file, and pass its path to `on_selected`."""
    prompt_for_file(parent, title, TABLE_FILTER, on_selected)


def prompt_for_directory(
    parent: QWidget, title: str, on_selected: Callable[[Path], object]
) -> None:
    """Ask for an existing directory, and pass its path to `on_selected`."""
    if path_text := QFileDialog.getExistingDirectory(parent, title, _get_last_directory()):
        on_selected(_store_last_directory(path_text))


def prompt_for_save_path(
    parent: QWidget, title: str, default_name: str, on_selected: Callable[[Path], object]
) -> None:
    """Ask for an output path, proposing `default_name`, and pass it to `on_selected`.

    The dialog appends a missing suffix itself, so that its overwrite check tests the final path.
    """
    suffix = Path(default_name).suffix
    dialog = QFileDialog(
        parent, title, str(Path(_get_last_directory(), default_name)), f"*{suffix}"
    )
    dialog.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
    dialog.setAcceptMode(QFileDialog.AcceptMode.AcceptSave)
    dialog.setDefaultSuffix(suffix)
    dialog.fileSelected.connect(lambda path_text: on_selected(_store_last_directory(path_text)))
    dialog.open()


def _get_last_directory() -> str:
    """Return the directory of the last selected path, or else the home directory."""
    return str(open_preferences().value("folder", str(Path.home())))


def _store_last_directory(path_text: str) -> Path:
    """Store the parent of `path_text` as the next dialog's directory, and return the path."""
    open_preferences().setValue("folder", str(Path(path_text).parent))
    return Path(path_text)

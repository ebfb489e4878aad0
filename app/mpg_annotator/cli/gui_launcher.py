"""Opening the window, after the checks without which Qt would abort."""

import signal
from collections.abc import Collection, Sequence
from difflib import get_close_matches
from pathlib import Path

from mpg.errors import MpgError
from mpg_annotator.cli.system_libraries import describe_missing_libraries, has_display


def open_window(arguments: Sequence[str | Path], commands: Collection[str] = ()) -> int:
    """Open the window on the paths in `arguments`, and return its exit status.

    Raises MpgError for a missing path, suggesting the closest of `commands`.
    """
    paths = [Path(argument) for argument in arguments]
    for path in paths:
        if not path.exists():
            raise MpgError(_describe_invalid_argument(str(path), commands))
    check_desktop()

    from mpg_annotator.launch import run_application

    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A Python handler would wait on Qt's loop.
    return run_application(paths)


def _describe_invalid_argument(argument: str, commands: Collection[str]) -> str:
    """Return the error message for an argument that is neither a path nor a command."""
    if argument.startswith("-"):
        return f"{argument} needs a command first, as in 'mpg segment SCAN ...'. See 'mpg --help'."
    close_matches = get_close_matches(argument, [*commands, "--help", "--version"], 1)
    advice = f"Did you mean 'mpg {close_matches[0]}'?" if close_matches else "Check the path."
    return f"{argument} does not exist. {advice}"


def check_desktop() -> None:
    """Raise MpgError if there is no display, or a system library that Qt needs is missing."""
    if not has_display():
        raise MpgError(
            "There is no display to open a window on. Without one, use 'mpg segment', "
            "or try 'mpg demo --out DIR'."
        )
    if problem := describe_missing_libraries():
        raise MpgError(problem)

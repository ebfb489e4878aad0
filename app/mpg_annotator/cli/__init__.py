"""The `mpg` command. Each command imports its dependencies lazily, so that help is fast."""

import io
import os
import signal
import sys
from glob import glob
from typing import NoReturn

from mpg.errors import format_error

EXIT_INTERRUPTED = 130


def main() -> NoReturn:
    """Run the process's command line, and exit with its status."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as after Ctrl-C.
    # OpenBLAS's idle threads spin for 2**28 cycles by default, on cores that other threads need.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
    arguments = sys.argv[1:]
    if os.name == "nt":  # Windows shells do not expand wildcards such as *.laz.
        arguments = [
            expanded
            for argument in arguments
            for expanded in _expand_wildcards(argument) or [argument]
        ]
    sys.exit(run_command_line(arguments))


def _expand_wildcards(pattern: str) -> list[str]:
    """Expand `pattern` as Windows does: `*` and `?` are wildcards, and brackets are literal."""
    if not {"*", "?"} & set(pattern):
        return []
    return sorted(glob(pattern.replace("[", "[[]")))  # noqa: PTH207 (it may be absolute)


def run_command_line(arguments: list[str]) -> int:
    """Run a command line and return its exit status. MPG_DEBUG=1 shows an error's traceback."""
    import typer

    from mpg_annotator.cli.commands import COMMAND_NAMES, app
    from mpg_annotator.cli.gui_launcher import open_window
    from mpg_annotator.cli.options import expand_multivalue_option

    try:
        if not arguments or not (arguments[0] in COMMAND_NAMES or arguments[0].startswith("-")):
            return open_window(arguments, COMMAND_NAMES)
        expanded_arguments = expand_multivalue_option(arguments, "--test")
        status = app(expanded_arguments, prog_name="mpg", standalone_mode=False) or 0
    except (KeyboardInterrupt, typer.Abort):
        status = EXIT_INTERRUPTED
    except typer.TyperException as error:
        command = f"mpg {arguments[0]}" if arguments[0] in COMMAND_NAMES else "mpg"
        print(f"{error.format_message()}\nSee '{command} --help'.", file=sys.stderr)
        return error.exit_code
    except Exception as error:
        if os.environ.get("MPG_DEBUG"):
            raise
        print(format_error(error), file=sys.stderr)
        return 1
    if status == EXIT_INTERRUPTED:
        print("Stopped. No file was left half written.", file=sys.stderr)
    return int(status)

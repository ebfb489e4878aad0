"""The entry point of the window."""

import gc
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from mpg.errors import MpgError

# With Python's default thresholds, garbage collection adds 0.5 s to startup, and every collection
# of an older generation stalls the window. Those generations are collected when a project closes.
GC_THRESHOLDS = (50_000, 1000)
# Many Qt calls release the GIL, and each then waits this long for a busy background thread. With
# Python's default of 5 ms, updating a panel can stall the window for 0.2 s.
GIL_SWITCH_SECONDS = 0.0005


def run_application(paths: Sequence[Path]) -> int:
    """Open `paths`, or the welcome window if it is empty, and return the event loop's exit code."""
    gc.set_threshold(*GC_THRESHOLDS)
    sys.setswitchinterval(GIL_SWITCH_SECONDS)
    from PySide6.QtWidgets import QMessageBox  # Deferred: workers may import this module.

    from mpg_annotator.application import ApplicationController
    from mpg_annotator.base_window import APPLICATION_NAME
    from mpg_annotator.opengl_check import check_opengl, start_qt

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C exits at once; all edits are on disk.
    application = start_qt()
    controller = ApplicationController(application)
    try:
        check_opengl()
    except MpgError as error:
        # A launch from a desktop icon has no terminal to print to.
        QMessageBox.critical(None, APPLICATION_NAME, str(error))
        raise
    try:
        controller.open_paths(paths)
    except Exception:
        sys.excepthook(*sys.exc_info())
    if controller.window is None:
        controller.show_welcome()
    exit_code = application.exec()
    if controller.window:  # Its threads would otherwise signal objects that Qt has deleted.
        controller.window.close()
    return exit_code

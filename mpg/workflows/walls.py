"""The detected walls of a project's scans."""

from mpg.errors import ScanError
from mpg.geometry.wall_cache import load_consolidated_walls
from mpg.geometry.walls import Wall
from mpg.progress import Listener, Notice, Progress, ignore_event
from mpg.project import Snapshot
from mpg.workflows.learning.preparation import open_scan_working_set


def load_walls(snapshot: Snapshot, scan_id: int, listener: Listener = ignore_event) -> list[Wall]:
    """Return the walls of a scan in its local metres, the largest first.

    The first call may prepare the scan, so do not make it on the GUI thread.
    """
    return load_consolidated_walls(open_scan_working_set(snapshot, scan_id, listener), listener)


def load_project_walls(snapshot: Snapshot, listener: Listener) -> dict[int, list[Wall]]:
    """Return the walls of every scan by its id. An unreadable scan is omitted, with a notice."""
    walls = {}
    for done_count, entry in enumerate(snapshot.scans):
        listener(Progress("Preparing the scans", done_count, len(snapshot.scans)))
        try:
            entry.verify_file()
            walls[entry.id] = load_walls(snapshot, entry.id, listener)
        except ScanError as error:
            listener(Notice(f"The walls of {entry.name} are left out. {error}"))
    listener(Progress("Preparing the scans", 1, 1))
    return walls

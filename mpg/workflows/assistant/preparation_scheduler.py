"""Scheduling of the worker that caches each scan's voxels and features."""

from collections.abc import Collection, Sequence, Set
from pathlib import Path

from mpg.jobs import Failed
from mpg.progress import Event
from mpg.project import Project
from mpg.scans import ReadOptions
from mpg.workflows.assistant.supervisor import WorkerSpec, WorkerState, WorkerSupervisor
from mpg.workflows.events import ScanPrepared, VoxelsPlanned
from mpg.workflows.requests import PreviewRequest
from mpg.workflows.settings import get_voxel_plan

PREPARATION_WORKER = WorkerSpec(
    "preparation",
    "mpg.workflows.assistant.entry_points:run_preparation_worker",
    "Preparing the scans",
    niceness=10,
)


class PreparationScheduler:
    """Tracks which scans are prepared, and runs the worker that prepares the others.

    A scan is ready, unprepared, or in neither set because it cannot be read.
    """

    def __init__(self, project: Project) -> None:
        self.supervisor = WorkerSupervisor(PREPARATION_WORKER)
        self.ready_ids: set[int] = set()
        self._project = project
        self._unprepared_ids: set[int] = set(project.scans)
        self._scan_sources: dict[int, tuple[Path, ReadOptions]] = {
            entry.id: (entry.path, entry.orientation) for entry in project.scans.values()
        }
        # The plan that the project stores, and the plan of the cached voxels.
        self._stored_plan = self._built_plan = get_voxel_plan(project)
        self.supervisor.schedule()

    @property
    def pending_ids(self) -> Set[int]:
        """The scans that are waiting to be prepared. It is empty while the worker is suspended."""
        is_suspended = self.supervisor.state is WorkerState.SUSPENDED
        return frozenset() if is_suspended else self._unprepared_ids

    def order_ready_ids(self, visible_scan_ids: Sequence[int]) -> tuple[int, ...]:
        """Return the ids of the prepared scans, the visible ones first."""
        by_priority = dict.fromkeys((*visible_scan_ids, *self._project.scans))
        return tuple(filter(self.ready_ids.__contains__, by_priority))

    def apply_changes(self, changed_scan_ids: Collection[int]) -> bool:
        """Reschedule after a project change, and return whether existing voxels became invalid."""
        reoriented_ids = [scan_id for scan_id in changed_scan_ids if self._update_scan(scan_id)]
        plan, previous_plan = get_voxel_plan(self._project), self._stored_plan
        self._stored_plan = plan
        if plan not in (previous_plan, self._built_plan):
            self._built_plan = plan
            self.invalidate_all()
        return previous_plan not in (None, plan) or bool(reoriented_ids)

    def invalidate_all(self) -> None:
        """Prepare every scan again, which detects damaged caches and moved or changed files."""
        self.ready_ids.clear()
        self._unprepared_ids = set(self._project.scans)
        self.supervisor.resume()
        self.supervisor.schedule()

    def poll(self, visible_scan_ids: Sequence[int]) -> list[Event]:
        """Restart the worker if its request is outdated, and return its new events."""
        if self.supervisor.needs_request:
            self._restart_worker(visible_scan_ids)
        events = self.supervisor.poll()
        for event in events:
            self._handle_event(event)
        return events

    def _update_scan(self, scan_id: int) -> bool:
        """Reschedule after a change to one scan, and return whether its orientation changed."""
        entry = self._project.scans.get(scan_id)
        previous_source = self._scan_sources.pop(scan_id, None)
        if entry is not None:
            self._scan_sources[scan_id] = (entry.path, entry.orientation)
            is_tracked = scan_id in self.ready_ids or scan_id in self._unprepared_ids
            if is_tracked and self._scan_sources[scan_id] == previous_source:
                return False
        self._unprepared_ids |= self.ready_ids  # the halo of any of them may include this scan
        self.ready_ids.clear()
        self.supervisor.schedule()
        if entry is None:
            self._unprepared_ids.discard(scan_id)
            return False
        self._unprepared_ids.add(scan_id)
        return previous_source is not None and previous_source[1] != entry.orientation

    def _restart_worker(self, visible_scan_ids: Sequence[int]) -> None:
        """Start a new worker on the unprepared scans: visible ones first, then labelled ones."""
        self.supervisor.cancel()
        if self._unprepared_ids:
            project = self._project
            by_priority = dict.fromkeys(
                (*visible_scan_ids, *project.history.labels, *project.scans)
            )
            scan_ids = tuple(filter(self._unprepared_ids.__contains__, by_priority))
            self.supervisor.submit(PreviewRequest(project.snapshot(examples_only=True), scan_ids))

    def _handle_event(self, event: Event) -> None:
        """Update the sets of scans from one of the worker's events."""
        match event:
            # Ready scans were built for another plan, so `apply_changes` must invalidate them.
            case VoxelsPlanned(plan) if not self.ready_ids:
                self._built_plan = plan
            case ScanPrepared(scan_id) if scan_id in self._unprepared_ids:
                self._unprepared_ids.remove(scan_id)
                self.ready_ids.add(scan_id)
            case Failed(scan_id=int(scan_id)):
                self._unprepared_ids.discard(scan_id)

"""The queue in which workers' events wait until their results are committed."""

import time
from collections.abc import Iterable

from mpg.errors import ProjectError
from mpg.jobs import Failed
from mpg.progress import Event
from mpg.project import Project
from mpg.workflows.result_commit import STORED_EVENTS, commit_results

COMMIT_RETRY_INTERVAL = 1.0  # seconds between attempts while the project cannot be written
MAX_EVENTS_PER_BATCH = 200


class CommitQueue:
    """Commits events in order, retrying after a write error so that no training result is lost."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._events: list[Event] = []
        self._retry_time: float | None = None  # set while commits fail

    def __len__(self) -> int:
        return len(self._events)

    def add_events(self, events: Iterable[Event]) -> None:
        """Append `events` to the queue."""
        self._events.extend(events)

    def commit_batch(self) -> list[Event]:
        """Commit the oldest `MAX_EVENTS_PER_BATCH` events, and return those to report.

        While the project cannot be written, `STORED_EVENTS` stay queued and the others are
        returned. The write error is reported once, as a `Failed` event.
        """
        batch = self._events[:MAX_EVENTS_PER_BATCH]
        del self._events[:MAX_EVENTS_PER_BATCH]
        if self._retry_time is None or time.monotonic() > self._retry_time:
            try:
                committed_events = commit_results(self._project, batch)
            except ProjectError as error:
                if self._retry_time is None:
                    batch.append(Failed.from_exception(error))
                self._retry_time = time.monotonic() + COMMIT_RETRY_INTERVAL
            else:
                self._retry_time = None
                return committed_events
        self._events[:0] = [event for event in batch if isinstance(event, STORED_EVENTS)]
        return [event for event in batch if not isinstance(event, STORED_EVENTS)]

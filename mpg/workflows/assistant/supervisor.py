"""Supervision of one worker process: its state machine and the retry policy."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto

from mpg.jobs import Failed, Worker
from mpg.progress import Event

MAX_ATTEMPTS = 2  # consecutive failures before one is reported and the worker is suspended
log = logging.getLogger(__name__)


class WorkerState(Enum):
    """The scheduling state of a worker, whether or not its process is running."""

    IDLE = auto()  # it has nothing to do
    PENDING = auto()  # it has work, for which no request has been submitted yet
    BUSY = auto()  # it is handling a request
    SUPERSEDED = auto()  # it is handling an outdated request, and will be PENDING afterwards
    SUSPENDED = auto()  # it failed `MAX_ATTEMPTS` times, and waits for `resume`


@dataclass(frozen=True)
class WorkerSpec:
    """The definition of one kind of worker."""

    name: str  # becomes the `source` of its events
    target: str  # "module:function", as `Worker` takes it
    title: str  # names it in messages for the user
    niceness: int
    retries_on_failure: bool = True


class WorkerSupervisor:
    """Owns one worker process, tracks its `state` and applies the retry policy.

    The owner calls `schedule` when there is new work, `submit` when `needs_request` is true, and
    `poll` regularly. A first failure is only logged, and the worker becomes PENDING again. A
    second consecutive one is reported and suspends it. Each `resume` allows one more attempt.
    """

    def __init__(self, spec: WorkerSpec, before_retry: Callable[[], None] | None = None) -> None:
        """Create an idle supervisor. It calls `before_retry` before repeating failed work."""
        self.spec = spec
        self.state = WorkerState.IDLE
        self.worker: Worker | None = None  # the latest process, which may have exited
        self.failure_count = 0
        self._before_retry = before_retry
        self._success_resets_failures = True

    @property
    def is_busy(self) -> bool:
        """Whether the worker is handling a request, current or outdated."""
        return self.state in (WorkerState.BUSY, WorkerState.SUPERSEDED)

    @property
    def needs_request(self) -> bool:
        """Whether there is work that no submitted request covers."""
        return self.state in (WorkerState.PENDING, WorkerState.SUPERSEDED)

    def schedule(self) -> None:
        """Record that there is new work. This has no effect on a suspended worker."""
        if self.state is WorkerState.IDLE:
            self.state = WorkerState.PENDING
        elif self.state is WorkerState.BUSY:
            self.state = WorkerState.SUPERSEDED

    def resume(self) -> None:
        """Allow a suspended worker one more attempt."""
        if self.state is WorkerState.SUSPENDED:
            self._schedule_retry()

    def ensure_process(self) -> Worker:
        """Return the running worker process, starting one if necessary."""
        if self.worker is None or not self.worker.is_running:
            self.worker = Worker(self.spec.target, self.spec.title, niceness=self.spec.niceness)
        return self.worker

    def submit(self, request: object, *, is_partial: bool = False) -> None:
        """Send `request` to the worker, which must not be busy.

        Completing it resets `failure_count`, unless it `is_partial`: a request that omits some of
        the work may succeed only because it omits the part that fails.
        """
        self.ensure_process().send(request)
        self.state, self._success_resets_failures = WorkerState.BUSY, not is_partial

    def cancel(self) -> None:
        """Kill the process and discard its work and its unread events."""
        if self.worker is not None:
            self.worker.stop()
        self.state = WorkerState.IDLE

    def close(self) -> None:
        """Kill the process and wait until it has exited."""
        self.cancel()
        if self.worker is not None:
            self.worker.close()

    def poll(self) -> list[Event]:
        """Update `state`, and return the worker's new events with their `source` set.

        A failure that will be retried is omitted. A failure of one scan is an ordinary event.
        """
        if self.worker is None:
            return []
        events: list[Event] = []
        for event in self.worker.poll():
            if isinstance(event, Failed) and event.scan_id is None:
                if self._handle_failure(event):
                    events.append(event)
                break
            events.append(event)
        if self.is_busy and not self.worker.is_busy:
            self._finish_request()
        return [replace(event, source=self.spec.name) for event in events]

    def _finish_request(self) -> None:
        """Update the state after the worker has completed or abandoned its request."""
        self.state = WorkerState.PENDING if self.needs_request else WorkerState.IDLE
        if self._success_resets_failures:
            self.failure_count = 0

    def _handle_failure(self, failure: Failed) -> bool:
        """Apply the retry policy, and return whether `failure` must be reported."""
        was_busy = self.is_busy
        self.cancel()
        if not self.spec.retries_on_failure:
            return True
        if was_busy:  # a process that is killed between requests has not failed at its work
            self.failure_count += 1
            if self.failure_count >= MAX_ATTEMPTS:
                self.state = WorkerState.SUSPENDED
                return True
            self._schedule_retry()
        else:
            self.schedule()
        log.warning("Retrying after: %s\n%s", failure.message, failure.details)
        return False

    def _schedule_retry(self) -> None:
        """Make the failed work pending again."""
        self.state = WorkerState.PENDING
        if self._before_retry is not None:
            self._before_retry()

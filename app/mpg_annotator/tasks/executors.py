"""Executors that run work on background threads, and deliver its results on the GUI thread."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any

from PySide6.QtCore import QObject, Qt, Signal

from mpg.progress import Event, Listener, Progress


class SerialExecutor(QObject):
    """Runs one job at a time, in order, and calls its `on_result` on the GUI thread.

    A job's exception is raised on the GUI thread too, so it is reported like any other error.
    """

    _finished = Signal()

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self._thread_pool = ThreadPoolExecutor(1)
        self._pending: deque[tuple[Callable[[], Any], Callable[[Any], object]]] = deque()
        self._running: tuple[Future[Any], Callable[[Any], object]] | None = None
        self._finished.connect(self._deliver_if_done, Qt.ConnectionType.QueuedConnection)

    @property
    def is_busy(self) -> bool:
        return self._running is not None or bool(self._pending)

    def submit(self, job: Callable[[], Any], on_result: Callable[[Any], object]) -> None:
        """Queue `job`, whose return value is passed to `on_result`."""
        self._pending.append((job, on_result))
        self._start_next_job()

    def replace_pending(self, job: Callable[[], Any], on_result: Callable[[Any], object]) -> None:
        """Submit `job`, discarding all jobs that have not started."""
        self._pending.clear()
        self.submit(job, on_result)

    def run_after_pending(self, action: Callable[[], object]) -> None:
        """Call `action` on the GUI thread after all earlier jobs: immediately, if there is none."""
        if self.is_busy:
            self.submit(lambda: None, lambda _: action())
        else:
            action()

    def wait_until_idle(self) -> None:
        """Block until every job has finished, delivering each result."""
        while self._running:
            self._deliver_result()

    def close(self) -> None:
        """Discard the pending jobs, and wait for the running one without delivering its result."""
        self._pending.clear()
        self._running = None
        self._thread_pool.shutdown()

    def _start_next_job(self) -> None:
        """Start the oldest pending job, unless one is running."""
        if self._running is None and self._pending:
            job, on_result = self._pending.popleft()
            self._running = self._thread_pool.submit(job), on_result
            self._running[0].add_done_callback(lambda _: self._finished.emit())

    def _deliver_if_done(self) -> None:
        """Deliver the result of the running job, if it has finished."""
        if self._running and self._running[0].done():
            self._deliver_result()

    def _deliver_result(self) -> None:
        """Wait for the running job, deliver its result unless cancelled, and start the next."""
        assert self._running is not None
        (future, on_result), self._running = self._running, None
        try:
            on_result(future.result())
        except CancelledError:
            pass
        finally:
            self._start_next_job()


class Task:
    """The latest progress and the cancellation flag of one long job."""

    def __init__(self, title: str) -> None:
        self.progress = Progress(title, 0, 0)
        self.is_cancelled = False

    def cancel(self) -> None:
        """Make the work stop at its next progress event."""
        self.is_cancelled = True

    def handle_event(self, event: Event) -> None:
        """Record a progress event. Raises `CancelledError` if the task has been cancelled."""
        if self.is_cancelled:
            raise CancelledError
        if isinstance(event, Progress):
            self.progress = event


class TaskManager(QObject):
    """Runs a window's long jobs. View tasks have their own thread, so exports do not delay them."""

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self._tasks: list[Task] = []
        self._view_executor, self._user_executor = SerialExecutor(self), SerialExecutor(self)

    @property
    def current_task(self) -> Task | None:
        """The oldest unfinished task, if any."""
        return next(iter(self._tasks), None)

    @property
    def is_busy(self) -> bool:
        return self._view_executor.is_busy or self._user_executor.is_busy

    @property
    def has_user_tasks(self) -> bool:
        """Whether closing now would interrupt a task that the user requested."""
        return self._user_executor.is_busy

    def start(
        self,
        title: str,
        job: Callable[[Listener], Any],
        on_result: Callable[[Any], object],
        *,
        is_view_task: bool = False,
    ) -> Task:
        """Queue `job(listener)`, and pass its result to `on_result` on the GUI thread.

        `title` labels the progress bar. `is_view_task` marks work that only loads data for display.
        """
        task = Task(title)
        self._tasks.append(task)

        def run_job() -> Any:
            """Run the job unless it has been cancelled, and then unregister its task."""
            try:
                task.handle_event(task.progress)
                return job(task.handle_event)
            finally:
                self._tasks.remove(task)

        (self._view_executor if is_view_task else self._user_executor).submit(run_job, on_result)
        return task

    def cancel_all(self) -> None:
        """Cancel all running and queued tasks."""
        for task in tuple(self._tasks):
            task.cancel()

    def close(self) -> None:
        """Cancel all tasks, and wait for the running ones to stop."""
        self.cancel_all()
        self._view_executor.close()
        self._user_executor.close()

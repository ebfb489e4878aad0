"""The parent process's handle on one worker process."""

import os
import queue
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from mpg.jobs.messages import (
    Failed,
    Finished,
    Idle,
    Interruption,
    StateUpdate,
    read_messages,
    write_message,
)
from mpg.progress import Event

MAX_EVENTS_PER_POLL = 100  # the others wait, so that a burst cannot block the window
POLL_INTERVAL = 0.05  # seconds
EXIT_TIMEOUT = 5  # seconds


class Worker:
    """Runs `target(inbox, listener)` in a new process, without blocking the caller.

    `target` is "module:function", so that only the worker imports it. Unlike multiprocessing, it
    does not run the program's main module again. `niceness` lowers the worker's priority, and
    `title` names it in error messages.
    """

    def __init__(self, target: str, title: str, *, niceness: int = 0) -> None:
        self.is_running = True  # until `stop`, or until `poll` has returned its last event
        self._title, self._is_interrupted = title, False
        self._process: subprocess.Popen[bytes] | None = None
        self._pending_requests: deque[object] = deque()
        self._outgoing: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._incoming: queue.SimpleQueue[Event] = queue.SimpleQueue()
        arguments = [target, str(os.getpid()), str(niceness)]
        self._thread = threading.Thread(target=self._supervise_process, args=arguments, daemon=True)
        self._thread.start()

    @property
    def pid(self) -> int | None:
        """The process id, or None until the process has started."""
        return self._process.pid if self._process else None

    @property
    def is_busy(self) -> bool:
        """Whether `poll` has yet to return all events of the requests that were sent."""
        return bool(self._pending_requests)

    def send(self, request: object) -> None:
        """Queue `request` for the worker.

        A reference is kept until it is finished, so that a snapshot's results stay on disk.
        """
        if self.is_running:
            self._is_interrupted = False
            self._pending_requests.append(request)
            self._outgoing.put(request)

    def send_state(self, state: object) -> None:
        """Set the worker's `Inbox.latest_state` to `state`."""
        self._outgoing.put(StateUpdate(state))

    def interrupt(self) -> None:
        """Ask the worker to cancel its current request at its next check."""
        if self.is_busy and not self._is_interrupted:
            self._is_interrupted = True
            self._outgoing.put(Interruption())

    def poll(self) -> list[Event]:
        """Return the events since the last call. An unexpected exit yields a `Failed` event."""
        events: list[Event] = []
        while self.is_running and len(events) < MAX_EVENTS_PER_POLL and not self._incoming.empty():
            match event := self._incoming.get():
                case Finished():
                    self.stop()
                case Idle():
                    self._pending_requests.popleft()
                case _:
                    events.append(event)
        return events

    def iter_events(self) -> Iterator[Event]:
        """Yield the worker's events without end, sleeping `POLL_INTERVAL` between polls.

        An empty poll yields a plain `Event`, so that the caller's listener can cancel.
        """
        while True:
            yield from self.poll() or [Event()]
            time.sleep(POLL_INTERVAL)

    def stop(self) -> None:
        """Kill the process now, which is always safe because workers write atomically."""
        self.is_running = False
        self._pending_requests.clear()
        if self._process is not None:
            self._process.kill()

    def close(self) -> None:
        """Kill the process, and wait up to `EXIT_TIMEOUT` seconds for it to exit."""
        self.stop()
        self._thread.join(EXIT_TIMEOUT)

    def _supervise_process(self, *arguments: str) -> None:
        """Start the process, relay its messages and report its exit.

        Linux kills a worker when the thread that started it ends, so this thread must outlive it.
        """
        try:
            self._process = process = _start_process(*arguments)
        except OSError as error:
            message = f"{self._title} could not start: {error.strerror}. Close other programs."
            self._incoming.put(Failed(message, repr(error)))
        else:
            with suppress(OSError), process:
                self._exchange_messages(process)
            cause = "It was killed, or the computer ran out of memory. The labels are safe."
            details = f"exit code {process.wait()}"
            self._incoming.put(Failed(f"{self._title} stopped unexpectedly. {cause}", details))
        finally:
            self._incoming.put(Finished())

    def _exchange_messages(self, process: subprocess.Popen[bytes]) -> None:
        """Send requests to `process` and queue its events, until it exits."""
        assert process.stdout is not None
        sender = threading.Thread(target=self._write_requests, args=(process.stdin,), daemon=True)
        sender.start()
        try:
            if self.is_running:  # else it was stopped before there was a process to kill
                for event in read_messages(process.stdout):
                    self._incoming.put(event)
        finally:
            process.kill()
            self._outgoing.put(None)
            sender.join()

    def _write_requests(self, pipe: IO[bytes]) -> None:
        """Write queued messages to `pipe` until the worker stops."""
        try:
            while (message := self._outgoing.get()) is not None and self.is_running:
                write_message(pipe, message)
                del message  # or its snapshot's lease would outlast the request
        except OSError:
            pass  # the process has exited, which the other thread reports
        except Exception as error:
            self._incoming.put(Failed.from_exception(error))
            self._incoming.put(Finished())


def _start_process(*arguments: str) -> subprocess.Popen[bytes]:
    """Start `python -m mpg.jobs` with `arguments` and this process's import path.

    -P keeps the working directory, which may be an untrusted project, off that path. OpenBLAS
    gets one thread, because its idle threads busy-wait, which slows the window and the worker.
    """
    environment = {"OPENBLAS_NUM_THREADS": "1", **os.environ}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "mpg.jobs", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    )

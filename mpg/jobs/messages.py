"""The messages between a parent process and its worker. No other source is ever unpickled."""

import pickle
import queue
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any, Self

from mpg.errors import format_error
from mpg.progress import Event, Listener


@dataclass(frozen=True)
class Failed(Event):
    """An operation failed. `message` is for the user, and `details` for the log."""

    message: str
    details: str = ""
    scan_id: int | None = None  # set when one scan is at fault and the others continue

    @classmethod
    def from_exception(cls, error: BaseException) -> Self:
        """Return the failure that reports `error`, with its traceback as `details`."""
        return cls(format_error(error), "".join(traceback.format_exception(error)))


class Idle(Event):
    """The worker has finished a request."""


class Finished(Event):
    """The worker's function has returned, so the exit of its process is expected."""


class Interruption:
    """The parent no longer needs the result of the current request."""


@dataclass(frozen=True)
class StateUpdate:
    """A value that a worker may read during a request. Each replaces the previous one."""

    value: Any


class Inbox:
    """The queue of requests inside a worker process."""

    def __init__(self, listener: Listener) -> None:
        self._listener, self._has_request = listener, False
        self.latest_state: Any = None
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def put(self, message: Any) -> None:
        """Queue a `message` from the parent, or store it in `latest_state` if it is a state."""
        if isinstance(message, StateUpdate):
            self.latest_state = message.value
        else:
            self._messages.put(message)

    def receive_request(self) -> Any:
        """Report the previous request as finished, then block until the next and return it."""
        if self._has_request:
            self._listener(Idle())
        self._has_request = True
        while isinstance(message := self._messages.get(), Interruption):
            pass  # the request that it interrupts has already finished
        return message

    @property
    def is_interrupted(self) -> bool:
        """Whether an interruption or a newer request is waiting."""
        return not self._messages.empty()


def write_message(pipe: IO[bytes], message: object) -> None:
    """Pickle `message` to `pipe` and flush it."""
    pipe.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    pipe.flush()


def read_messages(pipe: IO[bytes]) -> Iterator[Any]:
    """Yield messages from `pipe` until the other process exits, even in mid-message."""
    with suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            yield pickle.load(pipe)

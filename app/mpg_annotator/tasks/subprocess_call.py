"""A function call in a subprocess, for decoders that would hold the GIL and block the GUI thread.

The worker imports this module and that of the call, so neither may import Qt.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from mpg.errors import MpgError
from mpg.jobs import Failed, Inbox, Worker
from mpg.progress import Event, Listener

MIN_SUBPROCESS_POINTS = 1_000_000  # Fewer are processed before a subprocess could start.
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CallResult(Event):
    """The event that carries the return value of the called function."""

    value: Any


def run_in_subprocess(
    function: Callable[[Listener], Any], point_count: int, title: str, listener: Listener
) -> Any:
    """Return `function(listener)`, run in a subprocess if `point_count` is large enough.

    `function` must be picklable, and `title` names it in errors. If `listener` raises, the
    subprocess is stopped. A failure in the subprocess raises `MpgError`.
    """
    if point_count < MIN_SUBPROCESS_POINTS:
        return function(listener)
    with closing(Worker(f"{__name__}:serve_call", title)) as worker:
        worker.send(function)
        events = worker.iter_events()
        while not isinstance(event := next(events), CallResult):
            if isinstance(event, Failed):
                log.error(event.details)
                raise MpgError(event.message)
            listener(event)
        return event.value


def call_by_name(
    name: str, arguments: Sequence[Any], options: Mapping[str, Any], listener: Listener
) -> Any:
    """Import and call the workflow "module:function", so that the GUI thread need not import it."""
    return resolve_name(name)(*arguments, **options, listener=listener)


def serve_call(inbox: Inbox, listener: Listener) -> None:
    """Run one received function in the worker process, and send back its result."""
    listener(CallResult(inbox.receive_request()(listener)))

"""Events through which long operations report to the window and the command line."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Event:
    """The base class of everything that a long operation passes to its listener."""

    # The name of the assistant's worker that emitted it, or None.
    source: str | None = field(default=None, kw_only=True, compare=False, repr=False)


@dataclass(frozen=True)
class Progress(Event):
    """Reports that `done` of `total` units of work are complete. `task` is shown to the user."""

    task: str
    done: float
    total: float


@dataclass(frozen=True)
class Notice(Event):
    """Carries an informational message for the user, which is not an error."""

    text: str


# A listener may raise to cancel the operation, which then leaves no partial output.
Listener = Callable[[Event], None]


def ignore_event(event: Event) -> None:
    """Discard `event`. This is the default listener."""

"""Change notification: what a project tells its observers after each committed mutation."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Flag, auto


class ChangeKind(Flag):
    """The parts of a project that a mutation changed. Test with `change.kinds & ChangeKind.X`."""

    LABELS = auto()
    CLASSES = auto()
    SCANS = auto()  # one was added, removed, relinked, reoriented, marked done or reopened
    AUDITS = auto()
    SETTINGS = auto()
    RESULTS = auto()  # a scan's prediction or evidence


@dataclass(frozen=True)
class ProjectChange:
    """A description of one or more committed mutations."""

    kinds: ChangeKind
    scan_ids: frozenset[int] = frozenset()  # the scans that `ChangeKind.SCANS` refers to


def merge_changes(changes: Iterable[ProjectChange]) -> ProjectChange:
    """Return one change with the kinds and scan ids of all `changes`."""
    kinds, scan_ids = ChangeKind(0), set[int]()
    for change in changes:
        kinds |= change.kinds
        scan_ids |= change.scan_ids
    return ProjectChange(kinds, frozenset(scan_ids))


Observer = Callable[[ProjectChange], None]


class ChangeNotifier:
    """Calls observers synchronously, in the order in which they were added."""

    def __init__(self) -> None:
        self.observers: list[Observer] = []
        self._pending_changes: list[ProjectChange] = []
        self._batch_depth = 0

    def notify_observers(self, change: ProjectChange) -> None:
        """Pass `change` to every observer, now or at the end of the enclosing batch."""
        self._pending_changes.append(change)
        self._flush_changes()

    @contextmanager
    def batch_notifications(self, *, discard_on_error: bool = False) -> Iterator[None]:
        """Merge the block's changes into one notification at its end. Blocks can be nested.

        With `discard_on_error`, a block that raises reports nothing, as after a rollback.
        """
        earlier_count = len(self._pending_changes)
        self._batch_depth += 1
        try:
            yield
        except BaseException:
            if discard_on_error:
                del self._pending_changes[earlier_count:]
            raise
        finally:
            self._batch_depth -= 1
            self._flush_changes()

    def _flush_changes(self) -> None:
        """Pass the pending changes to every observer, unless a batch is open."""
        if self._batch_depth or not self._pending_changes:
            return
        change, self._pending_changes = merge_changes(self._pending_changes), []
        for observer in tuple(self.observers):
            observer(change)

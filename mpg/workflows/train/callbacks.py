"""The two outputs of a training run: progress to display, and results to commit."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from mpg.progress import Event, Listener
from mpg.project import Project
from mpg.workflows.result_commit import STORED_EVENTS, commit_results


@dataclass(frozen=True)
class RunCallbacks:
    """Where a run sends its progress and its results. If either callback raises, the run stops.

    Each result is committed as soon as it exists. An interrupted run then resumes with the same
    voxel sizes, and its checkpoint is deleted only after its model has been committed.
    """

    report_progress: Listener
    commit_result: Callable[[Event], None]

    @classmethod
    def for_project(cls, project: Project, listener: Listener) -> Self:
        """Return callbacks that commit to `project`, and notify `listener` of accepted results."""

        def commit_result(result: Event) -> None:
            for accepted_result in commit_results(project, [result]):
                listener(accepted_result)

        return cls(listener, commit_result)

    def dispatch_event(self, event: Event) -> None:
        """Pass `event` to the matching callback, for steps that emit both kinds of event."""
        if isinstance(event, STORED_EVENTS):
            self.commit_result(event)
        else:
            self.report_progress(event)

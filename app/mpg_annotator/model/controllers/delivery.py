"""Elevations, training sets, the merged cloud, and the handing over and merging of projects."""

from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PySide6.QtCore import QObject, Signal

from mpg.progress import Listener
from mpg.workflows.delivery.training_set import TrainingSetOptions
from mpg.workflows.export import ExportOptions
from mpg.workflows.finishing import check_no_locked_class
from mpg_annotator.model.controllers.editor import Editor, defer_until_edits_are_stored
from mpg_annotator.model.controllers.review import Question, ReviewController
from mpg_annotator.model.controllers.scene import Scene
from mpg_annotator.model.session import Session
from mpg_annotator.model.view.highlight import Highlight
from mpg_annotator.tasks.subprocess_call import call_by_name, run_in_subprocess

if TYPE_CHECKING:
    from mpg.workflows.teamwork import Conflict, MergePlan


class DeliveryController(QObject):
    """Runs deliveries as tasks. It imports their slow-loading workflows in the background."""

    merge_planned = Signal(object)  # a `MergePlan` to review

    def __init__(
        self, session: Session, scene: Scene, editor: Editor, review: ReviewController
    ) -> None:
        super().__init__(session)
        self._session, self._editor = session, editor
        self._scene, self._review = scene, review

    def export_elevations(self, output_directory: Path, *, overwrite: bool) -> None:
        """Write the images and the drawing of every wall to `output_directory`."""
        function = "mpg.workflows.delivery.elevation_export:export_elevations"
        self._start_export("elevations", function, output_directory, overwrite=overwrite)

    def export_training_set(self, output_directory: Path, options: TrainingSetOptions) -> None:
        """Write the finished scans to `output_directory` as a training set."""
        function = "mpg.workflows.delivery.training_set:export_training_set"
        self._start_export("training set", function, output_directory, options=options)

    def export_merged_cloud(self, output_directory: Path, options: ExportOptions) -> None:
        """Write all scans to `output_directory` as one file."""
        function = "mpg.workflows.delivery.merged_cloud:export_merged_cloud"
        self._start_export("merged cloud", function, output_directory, options=options)

    def pack_project(self, path: Path) -> None:
        """Write the project and its scans to the ZIP file `path`, replacing any that exists."""
        function = "mpg.workflows.teamwork:pack_project"
        self._start_export("packed project", function, path, overwrite=True)

    @defer_until_edits_are_stored
    def plan_merge(self, other: Path) -> None:
        """Compare the project in the directory `other` with this one, and emit the plan."""
        project, snapshot = self._session.project, self._session.snapshot
        check_no_locked_class(project, "merge a project")  # before any conflict is reviewed
        edits, removed_scans = [*project.history.undo_stack], [*project.removed_scans.values()]

        def compare_projects(listener: Listener) -> "MergePlan":
            """Return the plan of the merge."""
            from mpg.workflows.teamwork import plan_merge

            return plan_merge(snapshot, edits, removed_scans, other, listener)

        self._session.tasks.start(
            f"Reading {other.name}", compare_projects, self.merge_planned.emit
        )

    def show_conflict(self, conflict: "Conflict | None") -> None:
        """Go to the points of `conflict` and highlight them or, with None, stop showing any."""
        if conflict is None:
            self._review.close_question()
            self._scene.update_display(highlight=None)
            return
        scan_id, points = conflict.entry.id, conflict.their_labels.point_indices
        self._review.show_question(Question(scan_id, int(points[len(points) // 2]), ()))
        self._scene.update_display(highlight=Highlight({scan_id: points}))

    def apply_merge(self, plan: "MergePlan", accepted: Collection["Conflict"]) -> None:
        """Apply `plan` as one undo step, with the other project's labels for `accepted`."""
        from mpg.workflows.teamwork import apply_merge

        def record_merge() -> None:
            """Store the merge, and report it."""
            apply_merge(self._session.project, plan, accepted)
            self._session.show_message(f"Merged {plan.source_name}")

        self._editor.queue_edit(record_merge)

    @defer_until_edits_are_stored
    def _start_export(self, title: str, function: str, output_path: Path, **options: Any) -> None:
        """Start a task that calls the named `function` with a snapshot and the other arguments."""
        snapshot = self._session.snapshot
        job = partial(call_by_name, function, (snapshot, output_path), options)
        point_count = sum(entry.point_count for entry in snapshot.scans)
        self._session.tasks.start(
            f"Writing the {title}",
            partial(run_in_subprocess, job, point_count, f"Writing the {title}"),
            lambda _: self._session.show_message(f"Wrote the {title} to {output_path}"),
        )

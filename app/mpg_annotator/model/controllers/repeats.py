"""The proposal of the last stroke's repeats, which the user accepts or rejects together."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from PySide6.QtCore import QObject, Signal

from mpg.errors import LabelError
from mpg.progress import Listener
from mpg.project import Edit, Origin, Scheme, Stroke
from mpg_annotator.model.controllers.clean_up import ABSORPTION_TITLE
from mpg_annotator.model.controllers.editor import Editor
from mpg_annotator.model.controllers.scene import Scene
from mpg_annotator.model.pointcloud.point_cloud import PointCloud
from mpg_annotator.model.session import Session
from mpg_annotator.model.view.highlight import Highlight
from mpg_annotator.tasks.executors import Task

if TYPE_CHECKING:
    from mpg_annotator.model.selection.repeat_search import ProposedRepeat

REPEATS_TOOL_NAME = "Repeats"
# The titles of the edits whose strokes cover many objects start with one of these.
_MULTI_OBJECT_TITLES = (f"{REPEATS_TOOL_NAME} ", ABSORPTION_TITLE, "Merge ")


def find_example_stroke(
    undo_stack: Sequence[Edit], scheme: Scheme, scan_ids: Collection[int]
) -> Stroke | None:
    """Return the largest stroke of the last edit that labelled one object of `scan_ids`.

    Its class id is the current one, if its class has been merged since.
    """
    for edit in reversed(undo_stack):
        strokes = [
            replace(stroke, class_id=class_id)
            for stroke in edit.strokes
            if not edit.title.startswith(_MULTI_OBJECT_TITLES)
            and stroke.scan_id in scan_ids
            and stroke.origin in (Origin.STROKE, Origin.ACCEPTED)
            and (class_id := int(scheme.resolve_ids(np.array(stroke.class_id))))
        ]
        if strokes:
            return max(strokes, key=lambda stroke: len(stroke.point_indices))
    return None


class RepeatController(QObject):
    """Searches when its tool is chosen, and returns to the previous tool once it is done."""

    changed = Signal()

    def __init__(self, session: Session, scene: Scene, editor: Editor) -> None:
        super().__init__(session)
        self._session, self._scene, self._editor = session, scene, editor
        self.repeats: list[ProposedRepeat] = []
        self.included_indices: set[int] = set()  # of `repeats`
        self._cloud: PointCloud | None = None
        self._task: Task | None = None
        self._tool = self._previous_tool = editor.settings.tool
        editor.changed.connect(self._on_settings_changed)
        session.scheme_changed.connect(self.end_proposal)  # the example's class may be gone
        scene.clouds_changed.connect(self._on_clouds_changed)

    @property
    def is_active(self) -> bool:
        return self._editor.settings.tool == REPEATS_TOOL_NAME

    def toggle_repeat(self, index: int) -> None:
        """Include `repeats[index]` if it is excluded, and otherwise exclude it."""
        self.included_indices ^= {index}
        self._show_proposal()

    def accept_repeats(self) -> None:
        """Apply the edit mode to the included repeats as one undo step, and end the proposal."""
        if cloud := self._cloud:
            chunks = [(cloud, indices) for indices in self._list_included_points()]
            self._editor.apply_selection(lambda _: iter(chunks))
            self.end_proposal()

    def end_proposal(self) -> None:
        """Stop searching, remove the highlight, and return to the previous tool."""
        if self._task:
            self._task.cancel()
        had_proposal = bool(self.repeats)
        self.repeats, self.included_indices, self._cloud, self._task = [], set(), None, None
        if had_proposal:
            self._show_proposal()
        if self.is_active:
            self._editor.update_settings(tool=self._previous_tool)

    def _on_settings_changed(self) -> None:
        """Start a search after the pending edits if the tool was chosen, or else end it."""
        previous_tool, self._tool = self._tool, self._editor.settings.tool
        if previous_tool != self._tool and self.is_active:
            self._previous_tool = previous_tool
            self._editor.queue_edit(self._start_search)
        elif previous_tool != self._tool:
            self.end_proposal()

    def _on_clouds_changed(self) -> None:
        """End a proposal whose scan is no longer shown."""
        if self._cloud and self._cloud not in self._scene.clouds:
            self.end_proposal()

    def _start_search(self) -> None:
        """Search for the example's repeats in the background, with its class as the active one."""
        if not self.is_active:
            return
        project, clouds = self._session.project, {cloud.id: cloud for cloud in self._scene.clouds}
        stroke = find_example_stroke(project.history.undo_stack, project.scheme, clouds)
        if stroke is None:
            self._abort_proposal("Label one object first, with the Object tool or a stroke.")
            return
        cloud = clouds[stroke.scan_id]
        snapshot, outlines = self._session.snapshot, self._scene.walls.get_outlines(cloud)
        uses_images = self._session.uses_image_features and self._session.is_scan_prepared(cloud.id)
        self._editor.select_class(stroke.class_id)

        def search_repeats(listener: Listener) -> "list[ProposedRepeat] | LabelError":
            """Return the repeats, or the reason why the stroke has none."""
            from mpg_annotator.model.selection.repeat_search import propose_repeats

            try:
                return propose_repeats(
                    snapshot, cloud, stroke, outlines, listener, uses_image_features=uses_images
                )
            except LabelError as error:
                return error

        def show_result(result: "list[ProposedRepeat] | LabelError") -> None:
            """Propose the repeats, with the likely ones included."""
            if task.is_cancelled:
                return
            if isinstance(result, LabelError) or not result:
                self._abort_proposal(str(result or "Nothing else on that wall looks like it."))
                return
            self.repeats, self._cloud = result, cloud
            self.included_indices = {index for index, row in enumerate(result) if row.is_likely}
            self._show_proposal()

        tasks = self._session.tasks
        task = self._task = tasks.start(
            "Finding the repeats", search_repeats, show_result, is_view_task=True
        )

    def _abort_proposal(self, message: str) -> None:
        """End the proposal, and show why."""
        self.end_proposal()
        self._session.show_message(message)

    def _list_included_points(self) -> list[np.ndarray]:
        """Return the point indices of each included repeat."""
        return [self.repeats[index].point_indices for index in self.included_indices]

    def _show_proposal(self) -> None:
        """Highlight the included repeats."""
        highlight = None
        if self._cloud and self.included_indices:
            highlight = Highlight({self._cloud.id: np.concatenate(self._list_included_points())})
        self._scene.update_display(highlight=highlight)
        self.changed.emit()

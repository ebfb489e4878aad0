"""The preview and the edit of absorbing small parts into their surroundings."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from PySide6.QtCore import QObject, Signal

from mpg.errors import LabelError
from mpg.progress import Listener
from mpg.project import Snapshot, Stroke
from mpg_annotator.model.controllers.editor import Editor
from mpg_annotator.model.controllers.scene import Scene
from mpg_annotator.model.session import Session
from mpg_annotator.model.view.highlight import Highlight
from mpg_annotator.tasks.executors import Task

ABSORPTION_TITLE = "Absorb small parts"


@dataclass(frozen=True, eq=False)
class Absorption:
    """Holds the strokes that would absorb `part_count` small parts."""

    strokes: list[Stroke]
    part_count: int
    highlight: Highlight

    def __str__(self) -> str:
        point_count = sum(len(stroke.point_indices) for stroke in self.strokes)
        parts = "1 part" if self.part_count == 1 else f"{self.part_count:,} parts"
        return f"{parts} with {point_count:,} points"


class CleanUpController(QObject):
    """Highlights the small parts of the shown scans, and absorbs them as one undo step."""

    changed = Signal()

    def __init__(self, session: Session, scene: Scene, editor: Editor) -> None:
        super().__init__(session)
        self._session, self._scene, self._editor = session, scene, editor
        self.absorption: Absorption | None = None  # None while it is computed
        self._request: tuple[float, int | None] | None = None
        self._task: Task | None = None
        session.snapshot_changed.connect(self._update_preview)

    def preview_absorption(self, max_area: float, class_id: int | None = None) -> None:
        """Highlight the parts under `max_area` square metres, of `class_id` or of any class."""
        self._request = max_area, class_id
        self._update_preview()

    def apply_absorption(self) -> None:
        """Store the previewed strokes. Raises `LabelError` if there are none."""
        if not (absorption := self.absorption) or not absorption.strokes:
            raise LabelError("There are no small parts to absorb. Choose a larger size.")
        self.end_preview()
        self._editor.record_strokes(
            ABSORPTION_TITLE,
            lambda: absorption.strokes,
            lambda _: self._session.show_message(f"Absorbed {absorption}"),
        )

    def end_preview(self) -> None:
        """Stop computing the preview, and remove its highlight."""
        if self._request:
            self._request = None
            self._set_absorption(None)

    def _update_preview(self) -> None:
        """Compute the requested preview, if any, for the current labelling."""
        if self._request:
            self._set_absorption(None)
            scan_ids = {cloud.id for cloud in self._scene.clouds}
            job = partial(_plan_absorption, self._session.snapshot, scan_ids, *self._request)
            task = self._task = self._session.tasks.start(
                "Finding small parts",
                job,
                lambda result: None if task.is_cancelled else self._set_absorption(result),
                is_view_task=True,
            )

    def _set_absorption(self, absorption: Absorption | None) -> None:
        """Cancel any computation, and show `absorption`."""
        if self._task:
            self._task.cancel()
        self.absorption, self._task = absorption, None
        self._scene.update_display(highlight=absorption and absorption.highlight)
        self.changed.emit()


def _plan_absorption(
    snapshot: Snapshot,
    scan_ids: set[int],
    max_area: float,
    class_id: int | None,
    listener: Listener,
) -> Absorption:
    """Return the absorption for those of `scan_ids` that are not done."""
    from mpg.workflows.clean_up import plan_absorption  # slow to import

    strokes, part_count, highlighted = [], 0, {}
    for entry in snapshot.scans:
        if entry.id in scan_ids and not entry.is_done:
            scan_strokes, count = plan_absorption(snapshot, entry, max_area, class_id, listener)
            strokes += scan_strokes
            part_count += count
            if scan_strokes:
                highlighted[entry.id] = np.concatenate([s.point_indices for s in scan_strokes])
    return Absorption(strokes, part_count, Highlight(highlighted))

"""The settings of the labelling tools, and the edits that the tools make."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec

import numpy as np
from PySide6.QtCore import QObject, Signal

from mpg.errors import LabelError
from mpg.project import NO_CLASS, Edit, LabelClass, Origin, Step, Stroke
from mpg_annotator.model.controllers.local_clicks import build_click_strokes
from mpg_annotator.model.controllers.scene import Scene
from mpg_annotator.model.rendering.picking import Hit
from mpg_annotator.model.selection.point_selection import (
    ANY_POINTS,
    EditMode,
    SelectedPoints,
    SelectionContext,
)
from mpg_annotator.model.session import Session
from mpg_annotator.tasks.executors import SerialExecutor

BRUSH_RADIUS_LIMITS = (3, 150)
MAX_GUI_THREAD_LABELS = 100_000
LOADING_MESSAGE = "Labelling can start once the scan has been read."
UNPREPARED_MESSAGE = "Until the scan is prepared, a click relabels only its own point."

Parameters = ParamSpec("Parameters")


@dataclass(frozen=True)
class ToolSettings:
    """The active tool, class and edit mode, and the options of the tools."""

    tool: str = "Click"
    mode: EditMode = EditMode.LABEL
    class_id: int = NO_CLASS
    select_occluded: bool = False  # also select points that are behind others
    source: int = ANY_POINTS  # the class id to change, `ANY_POINTS` or `PREDICTED_POINTS`
    radius: int = 18  # pixels, of the brush
    tolerance: float = 0.03  # maximum distance of a filled point from the plane, in metres


def defer_until_edits_are_stored(
    method: Callable[Concatenate[Any, Parameters], None],
) -> Callable[Concatenate[Any, Parameters], None]:
    """Make a method of a controller that has an `_editor` run after that editor's pending edits."""

    @wraps(method)
    def queue_call(self: Any, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> None:
        """Queue the call of `method`."""
        self._editor.queue_edit(partial(method, self, *args, **kwargs))

    return queue_call


class Editor(QObject):
    """Applies edits in the order of their input, however long a selection takes to compute."""

    changed = Signal()

    def __init__(self, session: Session, scene: Scene) -> None:
        super().__init__(session)
        self._session, self._project, self._scene = session, session.project, scene
        self._executor = SerialExecutor(self)
        self.settings = ToolSettings()
        session.scheme_changed.connect(self._on_scheme_changed)
        self._on_scheme_changed()

    @property
    def is_busy(self) -> bool:
        return self._executor.is_busy

    @property
    def active_class(self) -> LabelClass | None:
        scheme = self._project.scheme
        return next(
            (label_class for label_class in scheme if label_class.id == self.settings.class_id),
            None,
        )

    def update_settings(self, **changes: Any) -> None:
        """Change the named fields of `ToolSettings`, and emit `changed`."""
        self.settings = replace(self.settings, **changes)
        self.changed.emit()

    def select_class(self, class_id: int) -> None:
        """Make a class the active one, and switch to labelling."""
        self.update_settings(class_id=class_id, mode=EditMode.LABEL)

    def toggle_mode(self, mode: EditMode) -> None:
        """Switch to `mode` or, if it is active already, back to labelling."""
        self.update_settings(mode=EditMode.LABEL if self.settings.mode is mode else mode)

    def scale_brush(self, factor: float) -> None:
        """Multiply the brush radius by `factor`, within `BRUSH_RADIUS_LIMITS`."""
        radius = np.clip(round(self.settings.radius * factor), *BRUSH_RADIUS_LIMITS)
        self.update_settings(radius=int(radius))

    def apply_click(self, hit: Hit) -> None:
        """Label one point, erase its label or accept its prediction, by the edit mode."""
        labelling, mode = self._scene.get_point_attributes(hit).labelling, self.settings.mode
        if labelling.origin[0] == Origin.PROTECTED:
            self._session.show_message("That point has a protected class from the file.")
        elif mode is EditMode.LABEL:
            self.label_point(hit, self._require_active_class().id)
        elif mode is EditMode.ACCEPT and labelling.class_id[0]:
            self.label_point(hit, int(labelling.class_id[0]))
        elif mode is EditMode.ERASE and (labelling.origin[0] or self.is_busy):
            self.record_strokes("Erase", partial(self._build_point_erasure, hit))
        else:
            self._session.show_message(f"There is nothing to {mode.value.lower()} there.")

    def label_point(self, hit: Hit, class_id: int) -> None:
        """Queue a click that gives `class_id` to the point `hit`, and in Finish mode its region."""
        if self.is_busy or self._has_many_labels() or self._session.snapshot.get_pin(hit.cloud.id):
            # A pending edit may start or end Finish mode, so the job reads the pin itself.
            build = partial(build_click_strokes, self._session, self._scene.display, hit, class_id)
            title = f"Click {self._project.scheme[class_id].name}"
            self.record_strokes(title, build, self._report_click)
        else:
            self._project.click(hit.cloud.id, hit.point_index, class_id)

    def apply_mask(self, mask: np.ndarray) -> None:
        """Apply the edit mode to the points that project into a (height, width) pixel `mask`."""
        self.apply_selection(lambda context: context.select_by_mask(mask))

    def fill_plane(self, seed: Hit) -> None:
        """Apply the edit mode to the connected planar patch around the point `seed`."""
        self.apply_selection(
            partial(SelectionContext.select_plane, seed=seed, tolerance=self.settings.tolerance)
        )

    def undo(self, *, is_silent: bool = False) -> None:
        """Queue the undoing of the last edit, with a message unless `is_silent`."""
        self._queue_stack_step(self._project.prepare_undo, "" if is_silent else "Undid")

    def redo(self) -> None:
        """Queue the redoing of the last undone edit."""
        self._queue_stack_step(self._project.prepare_redo, "Redid")

    def record_strokes(
        self,
        title: str,
        build_strokes: Callable[[], list[Stroke]],
        on_recorded: Callable[[Edit], object] = lambda _: None,
    ) -> None:
        """Build strokes in the background, and store those on editable scans as one undo step."""

        def build_edit() -> Edit | None:
            """Return the edit of the strokes, or None if there are none."""
            strokes, scans = build_strokes(), dict(self._project.scans)
            done_ids = {entry.id for entry in scans.values() if entry.is_done}
            editable_strokes = [stroke for stroke in strokes if stroke.scan_id not in done_ids]
            # If all the scans are done, the project raises the error that explains it.
            return Edit(title, tuple(editable_strokes or strokes)) if strokes else None

        def report_edit(edit: Edit | None) -> None:
            """Pass the recorded `edit` to `on_recorded`, or say that there is none."""
            if edit:
                on_recorded(edit)
            else:
                self._session.show_message("That changed no points.")

        self.record_edit(build_edit, report_edit)

    def record_edit(
        self, build_edit: Callable[[], Edit | None], on_recorded: Callable[[Edit | None], object]
    ) -> None:
        """Build an edit in the background, store it if there is one, and call `on_recorded`."""
        prepare_edit = self._project.prepare_edit
        self._queue_step(
            lambda: prepare_edit(edit) if (edit := build_edit()) else None, on_recorded
        )

    def queue_edit(self, edit: Callable[[], object]) -> None:
        """Call `edit` on the GUI thread after all pending edits: immediately, if there is none."""
        self._executor.run_after_pending(edit)

    def close(self) -> None:
        """Finish the pending edits, and stop the background thread."""
        try:
            self._executor.wait_until_idle()
        finally:
            self._executor.close()

    def _require_active_class(self) -> LabelClass:
        """Return the active class. Raises `LabelError` if there are no classes."""
        if self.active_class is None:
            raise LabelError("There are no classes yet. Add one on the left, or choose a preset.")
        return self.active_class

    def apply_selection(self, select: Callable[[SelectionContext], SelectedPoints]) -> None:
        """Run `select` in the background, and store the resulting strokes as one edit."""
        settings, scene = self.settings, self._scene
        if scene.is_showing_subsample:
            self._session.show_message(LOADING_MESSAGE)
            return
        if settings.mode is EditMode.LABEL:
            action_name = self._require_active_class().name
        else:
            action_name = settings.mode.value.lower()
        context = SelectionContext(
            scene.create_render_request(),
            scene.render_data.layers,
            settings.select_occluded,
            settings.source,
        )

        def build_strokes() -> list[Stroke]:
            """Select from the view of the gesture, with the labels that earlier edits have left."""
            current = context.with_labels(self._session.snapshot.labels)
            return current.build_strokes(select(current), settings.mode, settings.class_id)

        self.record_strokes(f"{settings.tool} {action_name}", build_strokes, self._report_strokes)

    def _build_point_erasure(self, hit: Hit) -> list[Stroke]:
        """Return the stroke that erases the label of `hit`, or none if it has no label."""
        points = np.array([hit.point_index])
        _, origins = self._project.get_labels(hit.cloud.id).look_up(points)
        return [Stroke(hit.cloud.id, points, NO_CLASS, Origin.NONE)] if origins[0] else []

    def _has_many_labels(self) -> bool:
        """Return whether a click, an undo or a redo might be too slow for the GUI thread."""
        history = self._project.history
        edits = (*history.undo_stack[-1:], *history.redo_stack[-1:])
        point_count = sum(edit.point_count for edit in edits)
        return point_count + sum(map(len, history.labels.values())) > MAX_GUI_THREAD_LABELS

    def _queue_stack_step(self, prepare: Callable[[], Step | None], verb: str) -> None:
        """Undo or redo through `prepare`, and then show any `verb` with the edit's title."""

        def report_edit(edit: Edit | None) -> None:
            """Name the edit, if there was one."""
            if edit and verb:
                self._session.show_message(f"{verb} “{edit.title}”")

        if self.is_busy or self._has_many_labels():
            self._queue_step(prepare, report_edit)
        else:
            report_edit(self._project.commit_step(step) if (step := prepare()) else None)

    def _queue_step(
        self, prepare: Callable[[], Step | None], on_committed: Callable[[Edit | None], object]
    ) -> None:
        """Run `prepare` in the background, commit its step, and pass `on_committed` the edit."""

        def prepare_step() -> tuple[object, Step | None]:
            """Return the history's state and the step, with the caches that the panels read."""
            state_token, step = self._project.history.state_token, prepare()
            for scan in step.scans.values() if step else ():
                _ = scan.labels.class_counts, scan.labels.clicks
            return state_token, step

        def commit_step(prepared: tuple[object, Step | None]) -> None:
            """Commit the step, preparing it again if an edit has bypassed the queue meanwhile."""
            state_token, step = prepared
            if state_token is not self._project.history.state_token:
                step = prepare()
            on_committed(self._project.commit_step(step) if step else None)

        self._executor.submit(prepare_step, commit_step)

    def _report_click(self, edit: Edit) -> None:
        """Report the region of a click in Finish mode, or why it has none."""
        if len(edit.strokes) > 1:
            self._report_strokes(edit)
        elif self._session.snapshot.get_pin(edit.strokes[0].scan_id):
            self._session.show_warning(UNPREPARED_MESSAGE)

    def _report_strokes(self, edit: Edit) -> None:
        """Show the title of `edit` and its number of points."""
        self._session.show_message(f"{edit.title}: {edit.point_count:,} points")

    def _on_scheme_changed(self) -> None:
        """Reset the active class and the source filter if their classes no longer exist."""
        scheme, settings = self._project.scheme, self.settings
        first_id = next((label_class.id for label_class in scheme), NO_CLASS)
        self.update_settings(
            class_id=settings.class_id if settings.class_id in scheme else first_id,
            source=settings.source
            if settings.source < 0 or settings.source in scheme
            else ANY_POINTS,
        )

"""The object tool's state: the encoded view, the hovered object and the last selected one."""

import math
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from functools import partial

from PySide6.QtCore import QObject, Signal

from mpg.errors import MpgError
from mpg.progress import Event, Progress
from mpg.project import Edit
from mpg.selection.segmenter_process import SegmenterProcess
from mpg_annotator.model.controllers.editor import LOADING_MESSAGE, Editor
from mpg_annotator.model.controllers.scene import Scene
from mpg_annotator.model.rendering.render_data import RenderRequest
from mpg_annotator.model.selection.object_selection import Click, ObjectSelection, SelectionView
from mpg_annotator.model.selection.point_selection import SelectedPoints, SelectionContext
from mpg_annotator.model.session import Session
from mpg_annotator.model.view.camera import Pixel
from mpg_annotator.tasks.executors import SerialExecutor

OBJECT_TOOL_NAME = "Object"
ENCODING_PROGRESS = Progress("Analysing the view", 0, 0)
CURSOR_TOLERANCE_PIXELS = 6  # a cursor that has moved less still points at the same object


@dataclass(eq=False)
class _StoredSelection:
    """The last selection, whose edit is replaced if the user refines it."""

    requested: ObjectSelection
    stored: ObjectSelection | None = None  # what `requested` was when it was last stored
    shown: ObjectSelection | None = None  # `stored`, with its candidates
    edit_before: Edit | None = None  # the tops of the undo stack
    edit_after: Edit | None = None


class ObjectSelectionController(QObject):
    """Encodes the view whenever the camera rests, previews objects, and applies them as edits."""

    changed = Signal()

    def __init__(self, session: Session, scene: Scene, editor: Editor) -> None:
        super().__init__(session)
        self._session, self._scene, self._editor = session, scene, editor
        self.hovered: ObjectSelection | None = None
        self.encoding_progress: Progress | None = None  # None unless the view is being encoded
        self._last: _StoredSelection | None = None
        self._view: SelectionView | None = None
        self._view_key: object = None
        self._segmenter: SegmenterProcess | None = None
        self._has_model_failed = False
        self._encoding_executor, self._hover_executor = SerialExecutor(self), SerialExecutor(self)
        editor.changed.connect(self._on_settings_changed)
        scene.camera_controller.camera_moved.connect(self._update_view)
        scene.depth_buffer_changed.connect(self._update_view)
        scene.cursor_moved.connect(self._update_hover)
        session.polled.connect(self._update_last_edit)

    @property
    def is_active(self) -> bool:
        return self._editor.settings.tool == OBJECT_TOOL_NAME

    @property
    def is_busy(self) -> bool:
        """Whether a preview or a refinement is pending. The view may still be being encoded."""
        last = self._last
        return self._hover_executor.is_busy or bool(last and last.requested is not last.stored)

    @property
    def last_selection(self) -> ObjectSelection | None:
        """The selection that was applied last, for as long as it can be refined."""
        return self._last.shown if self._last else None

    def select_object(self, pixel: Pixel) -> None:
        """Apply the edit mode to the object at `pixel`: the previewed one, if there is any."""
        if self._scene.is_showing_subsample:
            self._session.show_message(LOADING_MESSAGE)
        elif view := self._view or self._create_view():
            selection, clicks = self.hovered, (Click(pixel),)
            if not (selection and self._is_targeted_by_pixel(selection, pixel)):
                selection = ObjectSelection(view, clicks)
            self._store_selection(_StoredSelection(replace(selection, clicks=clicks)))

    def refine_selection(self, pixel: Pixel, *, is_included: bool) -> None:
        """Add to the last selection or exclude from it, within the same undo step."""
        if last := self._last:
            clicks = (*last.requested.clicks, Click(pixel, is_included))
            last.requested = ObjectSelection(last.requested.view, clicks)
            self._show_hovered(None)
        elif is_included:
            self.select_object(pixel)

    def show_next_candidate(self) -> None:
        """Switch the preview or, if there is none, the last selection to its next candidate."""
        if self.hovered:
            self._show_hovered(replace(self.hovered, step_count=self.hovered.step_count + 1))
        elif last := self._last:
            is_current = last.requested is last.stored
            selection = last.shown if is_current and last.shown else last.requested
            last.requested = replace(selection, step_count=selection.step_count + 1)

    def end_selection(self) -> None:
        """Keep the last selection as it is, so that it can no longer be refined."""
        self._last = None
        self._show_hovered(None)

    def close(self) -> None:
        """Stop the worker process and the threads."""
        self._view = None
        if self._segmenter:
            self._segmenter.close()
        self._encoding_executor.close()
        self._hover_executor.close()

    # The view

    def _on_settings_changed(self) -> None:
        """End the last selection, which had other settings, and follow a change of tool."""
        self._last = None
        self._update_view()
        self.changed.emit()

    def _update_view(self) -> None:
        """Drop an outdated view and, once the scene has rendered the current one, encode that."""
        if not (self._view or self.is_active):
            return
        scene, request = self._scene, self._scene.rendered_request
        key = _get_view_key(scene.create_render_request())
        if self._view and self._view_key != key:
            self._view, self.encoding_progress = None, None
            self.end_selection()
            if self._segmenter:
                self._segmenter.interrupt()
        if self.is_active and not self._view and request and _get_view_key(request) == key:
            self._create_view()

    def _create_view(self) -> SelectionView | None:
        """Make the drawn points the current view, and start encoding it in the background."""
        scene = self._scene
        layers = [layer for layer in scene.render_data.layers if layer.cloud in scene.clouds]
        if not any(len(layer.xyz) for layer in layers):
            return None
        if not (self._segmenter or self._has_model_failed):
            self._segmenter = SegmenterProcess(self._session.training_options.device)
        outlines = [self._scene.walls.get_outlines(layer.cloud) for layer in layers]
        view = self._view = SelectionView(scene.camera, layers, outlines, self._segmenter)
        self._view_key = _get_view_key(scene.create_render_request())
        if view.segmenter:
            self.encoding_progress = ENCODING_PROGRESS
            encode = partial(self._encode_view, view, view.segmenter)
            self._encoding_executor.replace_pending(encode, partial(self._on_encoded, view))
        self._update_hover()
        return view

    def _encode_view(self, view: SelectionView, segmenter: SegmenterProcess) -> MpgError | None:
        """Render and encode `view` on the encoding thread. Return the model's failure, if any."""

        def record_progress(event: Event) -> None:
            """Show the download of the weights."""
            if isinstance(event, Progress) and view is self._view:
                self.encoding_progress = event if event.done < event.total else ENCODING_PROGRESS

        colours = view.render_image().colours
        if view is not self._view:
            raise CancelledError
        try:
            segmenter.encode_image(colours, record_progress)
        except MpgError as error:
            return error
        return None

    def _on_encoded(self, view: SelectionView, error: MpgError | None) -> None:
        """Renew the preview with the model's answer, or go on without the model after `error`."""
        if error and self._segmenter:
            self._segmenter.close()
            self._segmenter, self._has_model_failed = None, True
            self._session.show_warning(f"The Object tool now selects connected regions. {error}")
        if view is self._view:
            self.encoding_progress = None
            if not (self.hovered and self.hovered.step_count):
                self._show_hovered(None)
                self._update_hover()

    # The preview

    def _is_targeted_by_pixel(self, selection: ObjectSelection, pixel: Pixel) -> bool:
        """Return whether `pixel` means `selection`. A candidate that the user chose persists."""
        is_near = math.dist(pixel, selection.clicks[-1].pixel) < CURSOR_TOLERANCE_PIXELS
        return is_near or (selection.step_count > 0 and selection.covers_pixel(pixel))

    def _needs_preview(self) -> bool:
        """Return whether the cursor is on the view, and has left the spot of the last click."""
        pixel = self._scene.cursor_pixel
        if not (self.is_active and self._view and pixel):
            return False
        last_pixel = self._last and self._last.requested.clicks[-1].pixel
        return not last_pixel or math.dist(pixel, last_pixel) >= CURSOR_TOLERANCE_PIXELS

    def _update_hover(self) -> None:
        """Start computing the object under the cursor, unless it is the one that is shown."""
        pixel = self._scene.cursor_pixel
        if not (self._view and pixel and self._needs_preview()):
            self._show_hovered(None)
        elif not (self.hovered and self._is_targeted_by_pixel(self.hovered, pixel)):
            selection = ObjectSelection(self._view, (Click(pixel),))
            self._hover_executor.replace_pending(selection.compute_candidates, self._on_hovered)

    def _on_hovered(self, selection: ObjectSelection) -> None:
        """Show `selection`, unless the view has changed or the user has chosen a candidate."""
        pixel, hovered = self._scene.cursor_pixel, self.hovered
        is_chosen = (
            hovered and hovered.step_count and pixel and self._is_targeted_by_pixel(hovered, pixel)
        )
        if selection.view is self._view and self._needs_preview() and not is_chosen:
            self._show_hovered(selection)

    def _show_hovered(self, selection: ObjectSelection | None) -> None:
        """Make `selection` the preview."""
        self.hovered = selection
        self.changed.emit()

    # The edit

    def _get_top_edit(self) -> Edit | None:
        """Return the edit that would be undone next."""
        undo_stack = self._session.project.history.undo_stack
        return undo_stack[-1] if undo_stack else None

    def _store_selection(self, last: _StoredSelection) -> None:
        """Queue the edit of `last.requested`, and record which undo step it becomes."""
        selection = last.requested

        def select_points(context: SelectionContext) -> SelectedPoints:
            """Compute the candidates if the preview has not, and return the chosen one's points."""
            last.shown = selection.compute_candidates()
            return last.shown.select_points(context)

        def record_edit_before() -> None:
            """Note the top of the undo stack before the edit."""
            last.edit_before = self._get_top_edit()

        def record_edit_after() -> None:
            """Note the top of the undo stack after the edit."""
            last.edit_after = self._get_top_edit()
            self.changed.emit()

        self._editor.queue_edit(record_edit_before)
        self._editor.apply_selection(select_points)
        self._editor.queue_edit(record_edit_after)
        self._last, last.stored = last, selection
        self._show_hovered(None)

    def _update_last_edit(self) -> None:
        """Replace the last selection's edit if it was refined, or end it after any other edit."""
        if not (last := self._last) or self._editor.is_busy:
            return
        if last.edit_after is not self._get_top_edit():
            self.end_selection()
        elif last.requested is not last.stored:
            self._last = None  # An error must not be repeated at every poll.
            if last.edit_after is not last.edit_before:
                self._editor.undo(is_silent=True)
            self._store_selection(last)


def _get_view_key(request: RenderRequest) -> object:
    """Return what determines a view's image. Labels do not, so an edit needs no new encoding."""
    display = request.display
    boxes = [[*box.origin, *box.axes.flat, *box.low, *box.high] for box in display.clip_boxes]
    filters = display.hidden_classes, display.hide_confident, display.cutaway
    return request.clouds, request.camera, boxes, filters

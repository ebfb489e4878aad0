"""Finish mode, class locks, and showing or reverting what a relabelling changed."""

from collections.abc import Callable
from functools import partial

from PySide6.QtCore import QObject

from mpg.project import Project
from mpg.workflows import finishing
from mpg_annotator.model.controllers.editor import Editor
from mpg_annotator.model.controllers.open_scans import OpenScans
from mpg_annotator.model.controllers.scene import Scene
from mpg_annotator.model.overlays import CHANGES_OVERLAY, DISAGREEMENTS_OVERLAY
from mpg_annotator.model.session import Session


class FinishController(QObject):
    """Applies the edits of `mpg.workflows.finishing` to the selected scans that are not done."""

    def __init__(
        self, session: Session, open_scans: OpenScans, scene: Scene, editor: Editor
    ) -> None:
        super().__init__(session)
        self._session, self._project = session, session.project
        self._open_scans, self._scene, self._editor = open_scans, scene, editor
        scene.display_changed.connect(self._on_display_changed)

    @property
    def is_active(self) -> bool:
        """Whether the current scan is in Finish mode, which a review of a file's classes is too."""
        entry = self._open_scans.current_entry
        return bool(entry and self._session.snapshot.get_pin(entry.id))

    @property
    def shows_changes(self) -> bool:
        """Whether the overlay is one of those that `set_changes_shown` selects."""
        display = self._scene.display
        return display.overlay_shown and display.overlay in (CHANGES_OVERLAY, DISAGREEMENTS_OVERLAY)

    def set_active(self, is_active: bool) -> None:
        """Freeze the predictions and make clicks local, or let the model relabel the scans."""
        if is_active:
            message = "Finish mode: the prediction is frozen, and a click relabels only its region."
            self._queue_edit(finishing.freeze_predictions, message)
        else:
            message = "The model relabels again. Undo restores what was frozen."
            self._queue_edit(finishing.unfreeze_predictions, message)

    def revert_relabelling(self) -> None:
        """Restore and freeze the predictions from before the last relabelling."""
        message = "Reverted the relabelling. Finish mode is on, so that it stays reverted."
        self._queue_edit(finishing.revert_relabelling, message)

    def set_changes_shown(self, is_shown: bool) -> None:
        """Show what the model has changed or, in Finish mode, would change; or else the classes."""
        overlay = DISAGREEMENTS_OVERLAY if self.is_active else CHANGES_OVERLAY
        self._scene.update_display(overlay=overlay if is_shown else "Classes", overlay_shown=True)

    def toggle_class_lock(self, class_id: int) -> None:
        """Lock the class `class_id`, or unlock it if it is locked."""

        def toggle_lock() -> None:
            """Invert the lock as it is once the earlier edits are stored."""
            is_locked = class_id in self._session.snapshot.locked_class_ids
            finishing.set_class_locked(self._project, class_id, not is_locked)

        self._editor.queue_edit(toggle_lock)

    def _on_display_changed(self) -> None:
        """Keep automatic training from replacing the relabelling that the user is inspecting."""
        display = self._scene.display
        is_inspecting = display.overlay_shown and display.overlay == CHANGES_OVERLAY
        self._session.set_auto_train_paused(is_inspecting)

    def _queue_edit(self, edit: Callable[[Project, list[int]], object], message: str) -> None:
        """Queue `edit` of the selected scans, and then show `message` and the classes."""

        def apply_edit(scan_ids: list[int]) -> None:
            """Edit those of `scan_ids` that are not done, or all, so that the project explains."""
            scans = self._project.scans
            scan_ids = [scan_id for scan_id in scan_ids if scan_id in scans]
            editable_ids = [scan_id for scan_id in scan_ids if not scans[scan_id].is_done]
            edit(self._project, editable_ids or scan_ids)
            self._session.show_message(message)
            if self.shows_changes:
                self.set_changes_shown(False)

        self._editor.queue_edit(partial(apply_edit, list(self._open_scans.selected_ids)))

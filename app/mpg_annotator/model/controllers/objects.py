"""The objects of the displayed scans: finding, selecting, splitting and merging them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from PySide6.QtCore import QObject, Signal

from mpg.errors import MpgError
from mpg.progress import Listener
from mpg_annotator.model.controllers.editor import Editor
from mpg_annotator.model.controllers.scene import Scene
from mpg_annotator.model.session import Session
from mpg_annotator.model.view.camera import Pixel
from mpg_annotator.tasks.executors import SerialExecutor, Task
from mpg_annotator.tasks.subprocess_call import call_by_name, run_in_subprocess

if TYPE_CHECKING:  # The package is slow to import, so the first search does it in the background.
    from mpg.workflows.objects import ObjectSet, ScanObject

SPLIT_MERGE_TOOL_NAME = "Split and merge"
SNAP_SLOPE = 0.2  # a cut that is closer to an axis than this becomes vertical or horizontal
FRAMING_MARGIN = 4.0  # metres around an object that the camera goes to


@dataclass(frozen=True, eq=False)
class DisplayedObject:
    """An object with its position in the scene."""

    record: "ScanObject"
    origin: np.ndarray  # (3,) of its scan
    corners: np.ndarray  # (K, 3) world positions of its outline

    def describe_size(self) -> str:
        """Return the width, height and area."""
        record = self.record
        return f"{record.width:.2f} × {record.height:.2f} m, {record.area:.2f} m²"


class ObjectController(QObject):
    """Keeps the objects up to date while their tool or their panel is in use."""

    changed = Signal()

    def __init__(self, session: Session, scene: Scene, editor: Editor) -> None:
        super().__init__(session)
        self._session, self._scene, self._editor = session, scene, editor
        self.objects: list[DisplayedObject] = []
        self.class_ids: frozenset[int] = frozenset()  # the classes that are split
        self.selected_ids: frozenset[int] = frozenset()
        self.is_busy = self._is_panel_visible = False
        self._searched_state: object = None
        self._executor, self._task = SerialExecutor(self), Task("Finding objects")
        for signal in (session.snapshot_changed, scene.clouds_changed, editor.changed):
            signal.connect(self._refresh_objects)

    @property
    def is_tool_active(self) -> bool:
        return self._editor.settings.tool == SPLIT_MERGE_TOOL_NAME

    def set_panel_visible(self, is_visible: bool) -> None:
        """Record whether the list of objects is on screen."""
        self._is_panel_visible = is_visible
        self._refresh_objects()

    def set_class_split(self, class_id: int, is_split: bool) -> None:
        """Choose whether one class is split into objects."""
        from mpg.workflows.objects import set_class_split

        self.class_ids = self.class_ids | {class_id} if is_split else self.class_ids - {class_id}
        set_class_split(self._session.project, class_id, is_split)

    def reset_classes(self) -> None:
        """Restore the automatic choice of the classes to split."""
        from mpg.workflows.objects import set_object_classes

        set_object_classes(self._session.project, None)

    def renumber_objects(self) -> None:
        """Forget the ids, so that the objects are numbered from 1 without gaps."""
        from mpg.workflows.objects import reset_ids

        reset_ids(self._session.project.paths)
        self._searched_state, self.selected_ids = None, frozenset()
        self._refresh_objects()
        self._session.show_message("The objects are numbered afresh.")

    def select_objects(self, object_ids: Collection[int]) -> None:
        """Replace the selection."""
        self.selected_ids = frozenset(object_ids)
        self.changed.emit()

    def show_object(self, displayed: DisplayedObject) -> None:
        """Select one object, activate the tool that outlines it, and move the camera to it."""
        self._editor.update_settings(tool=SPLIT_MERGE_TOOL_NAME)
        self.select_objects([displayed.record.id])
        margins = np.array([[0, 0, -FRAMING_MARGIN / 2], [0, 0, FRAMING_MARGIN / 2]])
        camera = self._scene.camera
        if displayed.record.wall_index is not None:
            camera = camera.face_normal(np.append(displayed.record.normal, 0))
        positions = (displayed.corners[:, None] + margins).reshape(-1, 3)
        self._scene.camera_controller.animate_camera(camera.frame_points(positions))

    def merge_selection(self) -> None:
        """Merge the selected objects, as one undo step."""
        from mpg.workflows.objects import merge_objects

        records = [item.record for item in self.objects if item.record.id in self.selected_ids]
        self.select_objects(())
        self._editor.queue_edit(partial(merge_objects, self._session.project, records))

    def split_object(self, displayed: DisplayedObject, start: Pixel, end: Pixel) -> None:
        """Cut an object along the line between two pixels, as one undo step."""
        from mpg.workflows.objects import split_object

        line = np.array([self._unproject_pixel(displayed, pixel) for pixel in (start, end)])
        lengths = np.abs(line[1] - line[0])
        if lengths.min() < SNAP_SLOPE * lengths.max():
            line[:, lengths.argmin()] = line[:, lengths.argmin()].mean()
        self.select_objects(())
        project = self._session.project
        self._editor.queue_edit(partial(split_object, project, displayed.record, line))

    def _unproject_pixel(self, displayed: DisplayedObject, pixel: Pixel) -> np.ndarray:
        """Return the position in the object's plane that is drawn at `pixel`."""
        camera, record = self._scene.camera, displayed.record
        position = camera.unproject_pixel(pixel)
        ray = camera.forward if camera.orthographic else position - camera.eye
        plane_origin = record.to_local(np.zeros((1, 2)))[0] + displayed.origin
        axes = np.column_stack([np.append(record.direction, 0), (0, 0, 1), ray])
        return np.linalg.lstsq(axes, position - plane_origin, rcond=None)[0][:2]

    def _refresh_objects(self) -> None:
        """Start a search if the objects are in use and outdated, unless one is running."""
        snapshot, clouds = self._session.snapshot, self._scene.clouds
        scan_ids = [cloud.id for cloud in clouds if cloud.id in snapshot.labels]
        is_in_use = self.is_tool_active or self._is_panel_visible
        if snapshot.open_audit:  # Outlines would give the answers away.
            scan_ids = []
        if self.is_busy or not is_in_use or (snapshot, scan_ids) == self._searched_state:
            return
        self._searched_state, self.is_busy = (snapshot, scan_ids), True
        # With the adjacent tiles, objects are whole and have the ids that an export gives them.
        options = {"include_adjacent": bool(scan_ids)}
        search = partial(
            call_by_name, "mpg.workflows.objects:find_objects", (snapshot, scan_ids), options
        )
        point_count = sum(entry.point_count for entry in snapshot.scans)
        self._executor.submit(
            partial(self._run_search, search, point_count),
            partial(self._on_objects_found, scan_ids),
        )
        self.changed.emit()

    def _run_search(
        self, search: Callable[[Listener], Any], point_count: int
    ) -> "ObjectSet | MpgError":
        """Return the result of `search`, or its error. Closing the controller cancels it."""
        try:
            return run_in_subprocess(
                search, point_count, "Finding objects", self._task.handle_event
            )
        except MpgError as error:
            return error

    def _on_objects_found(self, scan_ids: list[int], result: "ObjectSet | MpgError") -> None:
        """Show the objects in `scan_ids`, and search again if the project has changed meanwhile."""
        self.is_busy, self.objects = False, []
        if isinstance(result, MpgError):
            self._session.show_warning(str(result))
        else:
            for record in result.select_objects(scan_ids):
                origin = result.frames[record.scan_id].origin
                corners = record.to_local(record.outline) + origin
                self.objects.append(DisplayedObject(record, origin, corners))
        self.selected_ids &= {item.record.id for item in self.objects}
        self._refresh_objects()
        if not (self.is_busy or isinstance(result, MpgError)):  # or a newer choice would be lost
            self.class_ids = result.class_ids
        self.changed.emit()

    def close(self) -> None:
        """Cancel the running search, and stop the background thread."""
        self._task.cancel()
        self.is_busy = True  # so that no later signal starts another search
        self._executor.close()

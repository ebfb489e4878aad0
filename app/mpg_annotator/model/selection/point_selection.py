"""The conversion of screen selections to full-resolution strokes. It runs off the GUI thread."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Self

import numpy as np

from mpg.project import NO_CLASS, Labelling, Labels, Origin, Stroke
from mpg.project.edit_validation import create_lock_error
from mpg_annotator.model.pointcloud.oriented_box import OrientedBox
from mpg_annotator.model.pointcloud.point_cloud import PointCloud
from mpg_annotator.model.rendering.picking import (
    DepthBuffer,
    Hit,
    Layer,
    compute_depth_mask,
    find_cells_in_rectangle,
)
from mpg_annotator.model.rendering.render_data import RenderRequest
from mpg_annotator.model.selection.plane_fill import (
    MAX_PATCH_RADIUS,
    find_connected_patch,
    fit_patch_plane,
)
from mpg_annotator.model.view.display_settings import PointAttributes

ANY_POINTS, PREDICTED_POINTS = -1, -2  # values of `source` other than a class id

SelectedPoints = Iterator[tuple[PointCloud, np.ndarray]]


class EditMode(Enum):
    """The operation that a tool applies to the selected points."""

    LABEL = "Label"
    ERASE = "Erase"
    ACCEPT = "Accept"  # store the prediction as a label


@dataclass(frozen=True)
class SelectionContext:
    """The state of the view and the tool's options at the time of a selection."""

    request: RenderRequest
    layers: Sequence[Layer]
    select_occluded: bool
    source: int

    def with_labels(self, labels: Mapping[int, Labels]) -> Self:
        """Return a copy that has `labels`, by scan id, but the same view and predictions."""
        snapshot = replace(self.request.snapshot, labels={**self.request.snapshot.labels, **labels})
        return replace(self, request=replace(self.request, snapshot=snapshot))

    @cached_property
    def _depths(self) -> np.ndarray:
        """The (height, width) maximum depth of a selectable point at each pixel."""
        return DepthBuffer(() if self.select_occluded else self.layers, self.request.camera).depths

    def select_by_mask(self, mask: np.ndarray) -> SelectedPoints:
        """Yield each cloud with chunks of the points that project into a (height, width) `mask`."""
        if not mask.any():
            return
        camera, clip_boxes = self.request.camera, self.request.display.clip_boxes
        (left, right), (top, bottom) = (np.flatnonzero(mask.any(axis))[[0, -1]] for axis in (0, 1))
        depths = np.where(mask, self._depths, np.float32(-np.inf))
        for cloud in self.request.clouds:
            cell_mask = find_cells_in_rectangle(cloud, camera, (left, top, right + 1, bottom + 1))
            cell_mask &= cloud.find_cells_in(clip_boxes)
            for point_indices in cloud.iter_point_chunks(cell_mask):
                xyz = cloud.get_local_xyz(point_indices)
                yield cloud, point_indices[compute_depth_mask(depths, camera, xyz, cloud.origin)]

    def select_plane(self, seed: Hit, tolerance: float) -> SelectedPoints:
        """Yield the cloud and points of the planar patch at `seed`, within `tolerance` metres."""
        cloud, camera = seed.cloud, self.request.camera
        position, normal = fit_patch_plane(seed, tolerance)
        slab = OrientedBox.from_plane(position, normal, (-tolerance, tolerance), MAX_PATCH_RADIUS)
        chunks, spacings = [np.array([seed.point_index], np.uint32)], [np.zeros(1, np.float32)]
        cell_mask = cloud.find_cells_in([slab, *self.request.display.clip_boxes])
        for point_indices, chunk_spacings in cloud.iter_points_with_spacings(cell_mask):
            is_kept = slab.contains_points(cloud.get_local_xyz(point_indices), cloud.origin)
            is_kept[is_kept] = self.compute_visibility(cloud, point_indices[is_kept])[0]
            chunks.append(point_indices[is_kept])
            spacings.append(chunk_spacings[is_kept])
        point_indices = np.concatenate(chunks)
        plane_xy = slab.to_box_coordinates(cloud.get_local_xyz(point_indices), cloud.origin)[:2]
        is_connected = find_connected_patch(plane_xy, cloud.spacing, np.concatenate(spacings))
        point_indices = point_indices[is_connected]
        if not self.select_occluded:
            xyz = cloud.get_local_xyz(point_indices)
            is_in_front = compute_depth_mask(self._depths, camera, xyz, cloud.origin)
            point_indices = point_indices[is_in_front]
        yield cloud, point_indices

    def build_strokes(
        self, selected: SelectedPoints, mode: EditMode, class_id: int
    ) -> list[Stroke]:
        """Return one stroke per scan and class, for the `selected` points that `mode` changes.

        Points that are hidden, protected, locked or excluded by `source` are omitted. Raises
        `LabelError` if a lock leaves none.
        """
        snapshot, chunks_by_class, blocking_id = self.request.snapshot, defaultdict(list), NO_CLASS
        new_id = class_id if mode is EditMode.LABEL else NO_CLASS
        locked_ids = [] if mode is EditMode.ACCEPT else [*{*snapshot.locked_class_ids} - {new_id}]
        for cloud, point_indices in selected:
            point_indices = np.sort(point_indices)
            is_visible, labelling = self.compute_visibility(cloud, point_indices)
            is_changed = (
                is_visible
                & self._matches_source(labelling)
                & _find_changed_points(labelling, mode, class_id)
            )
            if (is_locked := is_changed & np.isin(labelling.class_id, locked_ids)).any():
                blocking_id = int(labelling.class_id[is_locked.argmax()])
                is_changed &= ~is_locked
            if mode is EditMode.ACCEPT:
                for predicted_id in np.unique(labelling.class_id[is_changed]).tolist():
                    is_accepted = is_changed & (labelling.class_id == predicted_id)
                    chunks_by_class[cloud.id, predicted_id].append(point_indices[is_accepted])
            elif is_changed.any():
                chunks_by_class[cloud.id, new_id].append(point_indices[is_changed])
        if blocking_id and not chunks_by_class:
            raise create_lock_error(snapshot.scheme[blocking_id])
        origin = {
            EditMode.LABEL: Origin.STROKE,
            EditMode.ERASE: Origin.NONE,
            EditMode.ACCEPT: Origin.ACCEPTED,
        }[mode]
        return [
            Stroke(scan_id, np.sort(np.concatenate(chunks)), stroke_class_id, origin)
            for (scan_id, stroke_class_id), chunks in chunks_by_class.items()
        ]

    def compute_visibility(
        self, cloud: PointCloud, point_indices: np.ndarray
    ) -> tuple[np.ndarray, Labelling]:
        """Return the (N,) mask of points that are not clipped or filtered, and the labelling."""
        attributes = PointAttributes(self.request.snapshot, cloud.id, point_indices)
        xyz = cloud.get_local_xyz(point_indices)
        is_visible = self.request.display.compute_visibility(attributes, xyz, cloud.origin)
        return is_visible, attributes.labelling

    def _matches_source(self, labelling: Labelling) -> np.ndarray | bool:
        """Return the mask of the points that pass the `source` filter, or True for all points."""
        if self.source == PREDICTED_POINTS:
            return labelling.origin == Origin.NONE
        return self.source == ANY_POINTS or labelling.class_id == self.source


def _find_changed_points(labelling: Labelling, mode: EditMode, class_id: int) -> np.ndarray:
    """Return the (N,) mask of the unprotected points whose label `mode` would change.

    Labels that already have `class_id` are excluded, so that a stroke does not overwrite clicks.
    """
    is_manual = labelling.origin != Origin.NONE
    if mode is EditMode.ACCEPT:
        return ~is_manual & (labelling.class_id != NO_CLASS)
    differs = is_manual if mode is EditMode.ERASE else ~is_manual | (labelling.class_id != class_id)
    return differs & (labelling.origin != Origin.PROTECTED)

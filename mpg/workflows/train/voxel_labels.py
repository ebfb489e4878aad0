"""Dense labels on voxels: strokes, imports, accepted regions and the results of finished scans."""

from contextlib import suppress

import numpy as np

from mpg.geometry.halo import NEIGHBOUR_TILE_POINT
from mpg.geometry.working_set import Block, BlockFiles
from mpg.method.cpcm import UNLABELLED
from mpg.project import NO_CLASS, Origin
from mpg.project.results import DamagedResultError
from mpg.workflows.dense_labels import DenseLabels
from mpg.workflows.learning import ProjectPreview
from mpg.workflows.train.holdout_regions import HoldoutRegions

CLASS_ID_BITS = 16


class VoxelLabeller:
    """Gives voxels the majority class of their labelled points, ignoring clicks.

    In a scan that is marked as done, the other voxels get the prediction that the user approved.
    Voxels in `holdout_regions` get no label.
    """

    def __init__(
        self,
        preview: ProjectPreview,
        dense_labels: DenseLabels,
        holdout_regions: HoldoutRegions | None = None,
    ) -> None:
        self._preview, self._dense_labels = preview, dense_labels
        self._holdout_regions = holdout_regions
        # Only the last scan's voxel indices and class ids are kept.
        self._cached_votes: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def list_scan_ids(self) -> list[int]:
        """Return the ids of the prepared scans that have dense labels."""
        return [
            scan_id
            for scan_id in self._preview.scans.sorted_ids
            if scan_id in self._dense_labels or self._is_finished(scan_id)
        ]

    def find_blocks(self, scan_id: int) -> list[BlockFiles]:
        """Return the scan's blocks that have dense labels."""
        working_set = self._preview.scans[scan_id]
        if self._is_finished(scan_id):
            return working_set.blocks
        voxels, _ = self._get_majority_classes(scan_id)
        block_indices = np.unique(working_set.find_block_indices(voxels))
        return [working_set.blocks[index] for index in block_indices]

    def label_block(self, scan_id: int, block: Block) -> np.ndarray | None:
        """Return each voxel's int16 index into the preview's `class_ids`, or `UNLABELLED`.

        Returns None if no voxel of the block has a dense label.
        """
        is_in_scan = block.point_indices != NEIGHBOUR_TILE_POINT
        class_ids = np.full(len(block), NO_CLASS, np.uint16)
        class_ids[is_in_scan] = self._look_up_class_ids(scan_id, block.point_indices[is_in_scan])
        known_ids = self._preview.class_ids
        if not (is_known := np.isin(class_ids, known_ids)).any():
            return None
        return np.where(is_known, known_ids.searchsorted(class_ids), UNLABELLED).astype(np.int16)

    def _is_finished(self, scan_id: int) -> bool:
        """Return whether the scan is marked as done, and has a prediction."""
        entry = self._preview.scans.entries[scan_id]
        return entry.is_done and bool(
            entry.prediction_name or self._preview.snapshot.get_pin(scan_id)
        )

    def _look_up_class_ids(self, scan_id: int, points: np.ndarray) -> np.ndarray:
        """Return the class id of the voxel of each of the point indices `points`, or `NO_CLASS`."""
        snapshot, scans = self._preview.snapshot, self._preview.scans
        class_ids = np.full(len(points), NO_CLASS, np.uint16)
        if self._is_finished(scan_id):
            with suppress(DamagedResultError):  # the other labels are still usable
                if prediction := snapshot.load_final_prediction(scans.entries[scan_id]):
                    class_ids[:] = snapshot.scheme.resolve_ids(
                        prediction.look_up(points, "class_id")
                    )
        labelled_voxels, majority_ids = self._get_majority_classes(scan_id)
        if len(labelled_voxels):
            voxels = scans[scan_id].voxel_of_point[points]
            rows = labelled_voxels.searchsorted(voxels).clip(max=len(labelled_voxels) - 1)
            np.copyto(class_ids, majority_ids[rows], where=labelled_voxels[rows] == voxels)
        if self._holdout_regions is not None:
            class_ids[self._holdout_regions.find_members(scan_id, points)] = NO_CLASS
        return class_ids

    def _get_majority_classes(self, scan_id: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the scan's ascending labelled voxel indices, and each one's majority class id."""
        if scan_id not in self._cached_votes:
            self._cached_votes = {scan_id: self._compute_majority_classes(scan_id)}
        return self._cached_votes[scan_id]

    def _compute_majority_classes(self, scan_id: int) -> tuple[np.ndarray, np.ndarray]:
        """Do the work of `_get_majority_classes`, without its cache."""
        voxel_of_point = self._preview.scans[scan_id].voxel_of_point
        key_chunks = [np.empty(0, np.int64)]
        for labels in self._dense_labels.get(scan_id, ()):
            voxels = voxel_of_point[labels.point_indices].astype(np.int64)
            is_used = (voxels >= 0) & (labels.origin != Origin.CLICK)  # clicks may be held out
            key_chunks.append(voxels[is_used] << CLASS_ID_BITS | labels.class_id[is_used])
        keys, vote_counts = np.unique(np.concatenate(key_chunks), return_counts=True)
        keys = keys[np.lexsort((vote_counts, keys >> CLASS_ID_BITS))]
        keys = keys[np.diff(keys >> CLASS_ID_BITS, append=-1) != 0]  # each voxel's last has most
        return (keys >> CLASS_ID_BITS).astype(np.int32), keys.astype(np.uint16)

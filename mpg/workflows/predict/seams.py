"""Cross-fading of the preview along the cuts between blocks and between tiles.

Each block predicts its halo too, from other patches and views than the halo's owner. Near a cut,
a voxel therefore takes the weighted mean of all the blocks that hold it, whichever of them owns it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Self

import numpy as np

from mpg.assist.borders import build_adjacency
from mpg.assist.calibration import estimate_confidence
from mpg.geometry.working_set import WorkingSet
from mpg.project import Prediction, ScanEntry
from mpg.workflows.learning import BlockPreview, ProjectPreview

FADE_STEPS = 8  # on the patch graph; the fade then reaches about 15 voxels to each side of a cut
MIN_WEIGHT = 0.03


@dataclass(frozen=True, eq=False)
class SeamStrip:
    """One block's prediction for its N voxels near a cut, on both sides, which form S patches."""

    positions: np.ndarray  # (N, 3) float32, in voxels
    patch_rows: np.ndarray  # (N,) int32 rows of `weighted_probabilities`
    weighted_probabilities: np.ndarray  # (S, K) float16; a row sums to the block's weight there
    free_rows: np.ndarray  # (M,) the rows of the block's own voxels that no label determines
    free_voxels: np.ndarray  # (M,) their voxel indices in the scan

    @cached_property
    def bounds(self) -> np.ndarray:
        """Return the (2, 3) least and greatest of the `positions`."""
        return np.array([self.positions.min(axis=0), self.positions.max(axis=0)])

    @classmethod
    def from_block(cls, preview: BlockPreview) -> Self:
        """Weight each patch by the fraction of its surroundings that the block owns."""
        patches, block = preview.patches, preview.block
        weights = np.bincount(preview.owned_patch_indices, minlength=len(patches))
        weights = weights / patches.voxel_counts
        adjacency = build_adjacency(patches)
        for _ in range(FADE_STEPS):
            weights = adjacency @ weights / np.diff(adjacency.indptr)
        is_near = (weights > MIN_WEIGHT) & (weights < 1 - MIN_WEIGHT)
        voxels = np.flatnonzero(is_near[patches.patch_of_voxel])
        own_rows = np.flatnonzero(block.is_own[voxels])
        own_indices = np.searchsorted(np.flatnonzero(block.is_own), voxels[own_rows])
        is_free = ~np.isin(own_indices, preview.get_label_overrides()[0])
        return cls(
            block.positions[voxels],
            (np.cumsum(is_near, dtype=np.int32) - 1)[patches.patch_of_voxel[voxels]],
            (preview.probabilities[is_near] * weights[is_near, None]).astype(np.float16),
            own_rows[is_free].astype(np.int32),
            (own_indices[is_free] + preview.voxel_slice.start).astype(np.int32),
        )


class SeamBlender:
    """Collects the strips of one prediction pass, and then blends each scan's."""

    def __init__(self, preview: ProjectPreview) -> None:
        self._preview = preview
        # By scan id and first voxel, so that the order of prediction cannot affect the sums.
        self._strips: defaultdict[int, dict[int, SeamStrip]] = defaultdict(dict)

    def add_block(self, scan_id: int, block_preview: BlockPreview) -> None:
        """Keep what the block predicts near its cuts, if it has any."""
        if block_preview.block.is_own.all():
            return
        if len((strip := SeamStrip.from_block(block_preview)).positions):
            self._strips[scan_id][block_preview.voxel_slice.start] = strip

    def store_blended_prediction(
        self, entry: ScanEntry, report_progress: Callable[[], None]
    ) -> str | None:
        """Store the complete prediction of `entry` again with its cuts cross-faded.

        Returns the new result's name, or None if no class changes. `report_progress` is called
        before each block, and may raise to cancel.
        """
        paths = self._preview.snapshot.paths
        if entry.id not in self._strips or (stored := paths.load_prediction(entry)) is None:
            return None
        changes, has_network = [], stored.provenance.run_name is not None
        for strip in self._strips[entry.id].values():
            report_progress()
            changes.append(self._blend_strip(entry.id, strip, stored.values, has_network))
        old_ids = stored.values.class_id
        if all(np.array_equal(old_ids[voxels], new.class_id) for voxels, new in changes):
            return None
        values = Prediction(np.array(old_ids), np.array(stored.values.confidence))
        for voxels, new in changes:
            values.class_id[voxels], values.confidence[voxels] = new.class_id, new.confidence
        index_path = self._preview.scans[entry.id].index_path
        return paths.result_store.add_result(values, stored.provenance, index_path)

    def _blend_strip(
        self, scan_id: int, strip: SeamStrip, stored: Prediction, has_network: bool
    ) -> tuple[np.ndarray, Prediction]:
        """Return the indices of the voxels of `strip` that the fade decides, and their values.

        The network predicts no halo. So with one, the fade only replaces a class that the block's
        preview gives too, and the voxels where the network overrules the preview stay.
        """
        rows, probabilities = self._compute_probabilities(scan_id, strip)
        voxels, class_ids = strip.free_voxels[rows], self._preview.class_ids
        old_ids, new_ids = stored.class_id[voxels], class_ids[probabilities.argmax(axis=1)]
        locked_ids = self._preview.snapshot.locked_class_ids
        is_free = ~(np.isin(old_ids, locked_ids) | np.isin(new_ids, locked_ids))
        if has_network:
            own_ids = class_ids[strip.weighted_probabilities.argmax(axis=1)]
            is_free &= old_ids == own_ids[strip.patch_rows[strip.free_rows[rows]]]
            is_free &= old_ids != new_ids
        confidence = estimate_confidence(probabilities[is_free]).astype(np.float16)
        return voxels[is_free], Prediction(new_ids[is_free], confidence)

    def _compute_probabilities(
        self, scan_id: int, strip: SeamStrip
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the M `free_voxels` rows that several blocks predict, and their (M, K) mean."""
        working_set = self._preview.scans[scan_id]
        keys = _convert_to_keys(strip.positions[strip.free_rows], working_set, working_set)
        order = np.argsort(keys)
        keys = np.append(keys[order], np.iinfo(np.int64).max)
        sums = np.zeros((len(order), len(self._preview.class_ids)), np.float32)
        block_counts = np.zeros(len(order), np.uint8)
        for other, other_keys in self._iter_overlapping_strips(scan_id, strip):
            rows = np.searchsorted(keys, other_keys)
            found = np.flatnonzero(keys[rows] == other_keys)
            sums[rows[found]] += other.weighted_probabilities[other.patch_rows[found]]
            block_counts[rows[found]] += 1
        sums = sums[block_counts > 1]
        return order[block_counts > 1], sums / sums.sum(axis=1, keepdims=True)

    def _iter_overlapping_strips(
        self, scan_id: int, strip: SeamStrip
    ) -> Iterator[tuple[SeamStrip, np.ndarray]]:
        """Yield the strips of any tile whose bounds meet those of `strip`, with the scan's keys."""
        scans = self._preview.scans
        working_set = scans[scan_id]
        low, high = _convert_to_metres(
            strip.bounds + np.array([[-1], [1]]), working_set, working_set
        )
        for tile_id in (scan_id, *(entry.id for entry in scans.get_neighbours(scan_id))):
            if others := [other for _, other in sorted(self._strips.get(tile_id, {}).items())]:
                tile = scans[tile_id]
                bounds = _convert_to_metres(np.array([o.bounds for o in others]), tile, working_set)
                is_near = ((bounds[:, 0] <= high) & (low <= bounds[:, 1])).all(axis=1)
                for other in compress(others, is_near):
                    yield other, _convert_to_keys(other.positions, tile, working_set)


def _convert_to_metres(positions: np.ndarray, source: WorkingSet, target: WorkingSet) -> np.ndarray:
    """Return the local coordinates in `target` of (..., 3) voxel `positions` in `source`."""
    shift = source.scan.frame.origin - target.scan.frame.origin
    return (positions * np.float32(source.lattice.voxel_size) + shift).astype(np.float32)


def _convert_to_keys(positions: np.ndarray, source: WorkingSet, target: WorkingSet) -> np.ndarray:
    """Return the voxel keys in `target` of (N, 3) voxel `positions` in `source`."""
    return target.lattice.compute_keys(_convert_to_metres(positions, source, target))

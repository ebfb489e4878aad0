"""Spherical regions of dense labels that are held out from training.

Adjacent labelled points predict each other, so a random sample of them would overstate accuracy. A
region's labels are all withheld, and only those near its centre are tested.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from scipy.spatial import cKDTree

from mpg.project import Labels, Origin
from mpg.workflows.dense_labels import DenseLabels
from mpg.workflows.learning import ProjectPreview
from mpg.workflows.learning.preparation import PreparedScans

REGION_RADIUS, TEST_RADIUS = 20, 8  # in voxels
MIN_REGION_COUNT, MAX_REGION_COUNT = 5, 60  # fewer than 5 can never pass the sign test
MAX_CANDIDATE_COUNT, TEST_POINTS_PER_REGION = 2000, 12
# The regions contain at most these fractions of the examples that are not clicks.
MAX_TOTAL_FRACTION, MAX_CLASS_FRACTION = 0.15, 1 / 3
# Accepted and approved predictions are no test, since they favour the model that made them.
TESTED_ORIGINS = (Origin.STROKE, Origin.IMPORTED, Origin.PROTECTED)
INVERSE_GOLDEN_RATIO = 0.6180339887


@dataclass(frozen=True, eq=False)
class HoldoutRegions:
    """The spheres of `REGION_RADIUS` voxels around some labelled points."""

    scans: PreparedScans
    centres: list[tuple[int, int]]  # (scan id, point index)
    examples: Mapping[int, Labels] = field(default_factory=dict)  # by scan id; no clicks

    @classmethod
    def from_preview(
        cls,
        preview: ProjectPreview,
        unseen_points: Collection[tuple[int, int]] | None = None,
        seen_points: Collection[tuple[int, int]] = frozenset(),
    ) -> Self:
        """Centre regions on examples that are not `seen_points`, but among any `unseen_points`.

        Candidates are taken in the order of a hash, so most regions stay the same as labels are
        added. There are no regions if fewer than `MIN_REGION_COUNT` fit the limits.
        """
        labels_by_scan = {
            scan_id: labels[labels.origin != Origin.CLICK]
            for scan_id, labels in preview.labels.items()
        }
        examples = Labels.concatenate([Labels(), *labels_by_scan.values()])
        if not len(examples):
            return cls(preview.scans, [])
        scan_ids = np.repeat(list(labels_by_scan), list(map(len, labels_by_scan.values())))
        points = list(zip(scan_ids.tolist(), examples.point_indices.tolist()))
        is_candidate = np.isin(examples.origin, TESTED_ORIGINS)
        is_candidate &= [point not in seen_points for point in points]
        if unseen_points is not None:
            is_candidate &= list(map(set(unseen_points).__contains__, points))
        order = np.argsort((examples.point_indices + scan_ids) * INVERSE_GOLDEN_RATIO % 1)
        positions = np.concatenate(
            [
                _get_positions(preview.scans, scan_id, labels.point_indices)
                for scan_id, labels in labels_by_scan.items()
            ]
        )
        rows = _select_centres(
            np.column_stack([positions, 2 * REGION_RADIUS * scan_ids]),  # no region spans two scans
            preview.class_ids.searchsorted(examples.class_id),
            order[is_candidate[order]][:MAX_CANDIDATE_COUNT],
        )
        centres = [points[row] for row in rows if len(rows) >= MIN_REGION_COUNT]
        return cls(preview.scans, centres, labels_by_scan)

    def find_members(self, scan_id: int, points: np.ndarray) -> np.ndarray:
        """Return the (N,) mask of the scan's usable point indices `points` that are in a region."""
        centres = [point for centre_scan_id, point in self.centres if centre_scan_id == scan_id]
        if not centres:
            return np.zeros(len(points), bool)
        distances, _ = cKDTree(_get_positions(self.scans, scan_id, np.array(centres))).query(
            _get_positions(self.scans, scan_id, points), distance_upper_bound=REGION_RADIUS
        )
        return np.isfinite(distances)

    def sample_test_labels(self, dense_labels: DenseLabels) -> list[Labels]:
        """Return up to `TEST_POINTS_PER_REGION` labels within `TEST_RADIUS` of each centre."""
        samples = []
        for scan_id, centre in self.centres:
            (files,) = self.scans[scan_id].find_owning_blocks(centre_point := np.array([centre]))
            examples = self.examples[scan_id]  # sparse labels may be on no voxel's own point
            points = np.union1d(
                files.block.point_indices[files.block.is_own], examples.point_indices
            )
            offsets = _get_positions(self.scans, scan_id, points)
            offsets -= _get_positions(self.scans, scan_id, centre_point)
            points = points[np.linalg.norm(offsets, axis=1) <= TEST_RADIUS]
            chunks = dense_labels.get(scan_id, [examples])
            labels = Labels.concatenate(
                [Labels(points, *chunk.look_up(points)) for chunk in chunks]
            )
            rows = np.flatnonzero(np.isin(labels.origin, TESTED_ORIGINS))
            samples.append(
                labels[np.random.default_rng(0).permutation(rows)[:TEST_POINTS_PER_REGION]]
            )
        return samples


def _get_positions(scans: PreparedScans, scan_id: int, points: np.ndarray) -> np.ndarray:
    """Return the (N, 3) positions of the scan's point indices `points`, in voxels."""
    working_set = scans[scan_id]
    return working_set.scan.xyz[points] / working_set.lattice.voxel_size


def _select_centres(
    positions: np.ndarray, classes: np.ndarray, candidates: np.ndarray
) -> list[int]:
    """Return those rows `candidates`, in order, whose regions stay within the limits.

    `positions` (N, D) and `classes` (N,) describe the examples.
    """
    tree, class_limits = cKDTree(positions), MAX_CLASS_FRACTION * np.bincount(classes)
    is_withheld, withheld_counts = np.zeros(len(classes), bool), np.zeros(len(class_limits))
    centres: list[int] = []
    for row in candidates.tolist():
        if is_withheld[row] or len(centres) == MAX_REGION_COUNT:
            continue
        members = np.array(tree.query_ball_point(positions[row], REGION_RADIUS))
        members = members[~is_withheld[members]]
        counts = withheld_counts + np.bincount(classes[members], minlength=len(class_limits))
        if counts.sum() <= MAX_TOTAL_FRACTION * len(classes) and np.all(counts <= class_limits):
            is_withheld[members], withheld_counts = True, counts
            centres.append(row)
    return centres

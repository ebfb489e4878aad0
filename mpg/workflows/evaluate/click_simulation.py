"""Simulating clicks from the ground truth. The models receive only the clicked labels."""

import math
from collections.abc import Mapping
from typing import Literal

import numpy as np
from scipy.spatial import cKDTree

from mpg.project import NO_CLASS, Project

Strategy = Literal["even", "proportional", "suggested", "corrective"]
GroundTruth = Mapping[int, np.ndarray]  # by scan id: each point's class id, or `NO_CLASS`
Click = tuple[int, int]  # (scan id, point index)

MAX_SAMPLE_POINTS = 200_000  # per scan, in which corrective clicks search for errors
MIN_CLASS_CANDIDATES = 3  # the regions of each class that compete for the corrective clicks


def sample_random_clicks(
    truth: GroundTruth, count: int, rng: np.random.Generator, *, proportional: bool = False
) -> list[Click]:
    """Sample `count` random points, with at least one of each class.

    Classes get equal quotas, or with `proportional`, quotas in proportion to their point counts.
    """
    scan_ids, true_ids = list(truth), np.concatenate(list(truth.values()))
    scan_offsets = np.cumsum([0, *map(len, truth.values())])
    class_sizes = np.bincount(true_ids)
    class_sizes[NO_CLASS] = 0
    class_ids = np.flatnonzero(class_sizes)
    weights = class_sizes[class_ids] if proportional else np.ones(len(class_ids))

    # Round the quotas by the largest remainder method.
    exact_quotas = 1 + max(count - len(class_ids), 0) * weights / weights.sum()
    quotas = exact_quotas.astype(int)
    by_remainder = np.argsort(quotas - exact_quotas, kind="stable")
    quotas[by_remainder[: count - quotas.sum()]] += 1
    samples = [
        rng.permutation(np.flatnonzero(true_ids == class_id))[:quota]
        for class_id, quota in zip(class_ids, quotas)
    ]

    # Interleave the classes, so that every prefix of the list is stratified too.
    ranks = np.concatenate([np.arange(len(sample)) / len(sample) for sample in samples])
    global_indices = np.concatenate(samples)[np.argsort(ranks, kind="stable")]
    scan_indices = np.searchsorted(scan_offsets, global_indices, side="right") - 1
    return [
        (scan_ids[scan_index], int(global_index - scan_offsets[scan_index]))
        for scan_index, global_index in zip(scan_indices, global_indices)
    ]


def find_corrective_clicks(
    project: Project, truth: GroundTruth, count: int, rng: np.random.Generator
) -> list[Click]:
    """Return up to `count` clicks at the centres of the largest misclassified regions."""
    candidates = []
    for scan_id, true_ids in truth.items():
        point_indices = np.sort(
            rng.permutation(np.flatnonzero(true_ids != NO_CLASS))[:MAX_SAMPLE_POINTS]
        )
        is_wrong = project.labelling(scan_id, point_indices).class_id != true_ids[point_indices]
        xyz = project.paths.open_scan(project.scans[scan_id]).xyz[point_indices]
        wrong_class_ids = np.unique(true_ids[point_indices[is_wrong]])
        for class_id in wrong_class_ids:
            is_error = is_wrong & (true_ids[point_indices] == class_id)
            boundary_distances = cKDTree(xyz[~is_error]).query(xyz[is_error])[0]
            for _ in range(max(MIN_CLASS_CANDIDATES, math.ceil(count / len(wrong_class_ids)))):
                if boundary_distances[centre := boundary_distances.argmax()] > 0:
                    candidates.append(
                        (-boundary_distances[centre], scan_id, int(point_indices[is_error][centre]))
                    )
                    centre_distances = np.linalg.norm(xyz[is_error] - xyz[is_error][centre], axis=1)
                    boundary_distances[centre_distances <= 4 * boundary_distances[centre]] = 0
    return [(scan_id, point_index) for _, scan_id, point_index in sorted(candidates)[:count]]

"""The regions in which the latest model contradicts a pinned prediction."""

import math

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import cKDTree

from mpg.project import Snapshot
from mpg.workflows.events import Suggestion

MAX_SAMPLE_POINTS = 300_000
NEIGHBOUR_COUNT = 8
SMOOTHING_STEPS = 4  # enough to move the maximum of a region away from its border


def find_disagreements(
    snapshot: Snapshot, scan_id: int, xyz: np.ndarray, count: int = 50
) -> list[Suggestion]:
    """Return an inner point of each of the `count` disputed regions of highest total confidence.

    `xyz` (N, 3) holds all points of the scan. The candidate classes of each suggestion are the
    model's and then the pinned one.
    """
    points = np.arange(0, len(xyz), math.ceil(len(xyz) / MAX_SAMPLE_POINTS))
    positions = xyz[points]
    is_finite = np.isfinite(positions).all(axis=1)
    points, positions = points[is_finite], positions[is_finite]
    model_ids, confidence = snapshot.look_up_disputed(scan_id, points)
    shown_ids = snapshot.create_labeller(snapshot.get_scan(scan_id))(points).class_id
    rows = np.flatnonzero(model_ids)
    if not len(rows) or len(points) <= NEIGHBOUR_COUNT:
        return []
    tree = cKDTree(positions, balanced_tree=False, compact_nodes=False)
    _, neighbours = tree.query(positions[rows], NEIGHBOUR_COUNT)
    sources, targets = rows.repeat(NEIGHBOUR_COUNT), neighbours.ravel()
    is_edge = (model_ids[sources] == model_ids[targets]) & (
        shown_ids[sources] == shown_ids[targets]
    )
    edges = (rows.searchsorted(sources[is_edge]), rows.searchsorted(targets[is_edge]))
    weights = np.full(is_edge.sum(), 1 / NEIGHBOUR_COUNT)
    graph = csr_array((weights, edges), (len(rows), len(rows)))
    _, regions = connected_components(graph, directed=False)
    scores = confidence[rows]
    for _ in range(SMOOTHING_STEPS):  # thin strips along class borders lose most of their score
        scores = graph @ scores
    ranked_regions = np.argsort(-np.bincount(regions, scores))[:count]
    best_rows = (
        rows[np.where(regions == region, scores, -1).argmax()] for region in ranked_regions
    )
    return [
        Suggestion(scan_id, int(points[row]), (0, 0, 0), (int(model_ids[row]), int(shown_ids[row])))
        for row in best_rows
    ]

"""A test of whether labelled classes are thinner than the voxels, such as joints in masonry.

A forest learns the classes from features of single points. Where voxels resolve a class, the
forest recognises it as often at a label's voxel neighbours as at the labelled point itself. Where
it succeeds at the labelled points and fails at their neighbours, the voxels mix several classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import cKDTree

from mpg.assist.forest import Forest
from mpg.geometry.patches import to_fixed_point
from mpg.geometry.voxels import APPEARANCE_CHANNELS, Lattice, compute_channels, iter_usable_points
from mpg.progress import Listener, Progress
from mpg.scans import Scan

PROBES_PER_VOXEL = 16
FINE_NEIGHBOUR_COUNT, CONTEXT_NEIGHBOUR_COUNT = 8, 20
FOLD_COUNT, TREES_PER_FOLD = 5, 16
MIN_RECALL = 0.75  # at the labelled points of a thin class
MIN_RECALL_GAP, MIN_Z_SCORE = 0.3, 3.0  # between those points and their voxel neighbours
RESOLVED_RECALL_GAP = 0.15  # halving stops at this gap


@dataclass(frozen=True, eq=False)
class LabelProbes:
    """Features of one scan's N labelled points, and of points in their voxels at S sizes."""

    class_ids: np.ndarray  # (N,)
    label_features: np.ndarray  # (N, F) int16
    probe_features: np.ndarray  # (N, S, PROBES_PER_VOXEL, F) int16


def probe_labels(
    scan: Scan,
    points: np.ndarray,
    class_ids: np.ndarray,
    voxel_sizes: Sequence[float],
    listener: Listener,
) -> LabelProbes:
    """Sample the voxels of the usable `points` at each of the descending `voxel_sizes`."""
    nearby = _find_nearby_points(scan, points, 2 * voxel_sizes[0], listener)
    xyz, rng = scan.xyz.take(nearby, axis=0), np.random.default_rng(0)
    rows = [label_rows := np.searchsorted(nearby, points)]
    for size in voxel_sizes:
        keys = Lattice.from_scan(scan, size).compute_keys(xyz)
        order = np.argsort(keys, kind="stable")
        start, stop = (keys[order].searchsorted(keys[label_rows], end) for end in ("left", "right"))
        rows.extend(order[rng.integers(start, stop, (PROBES_PER_VOXEL, len(points)))])
    probe_rows, inverse = np.unique(np.column_stack(rows).ravel(), return_inverse=True)
    _, context_rows = np.unique(
        Lattice.from_scan(scan, voxel_sizes[0] / 2).compute_keys(xyz), return_index=True
    )
    appearance = compute_channels(scan, nearby[probe_rows])[:, APPEARANCE_CHANNELS]
    shapes = [
        _compute_shape_features(surface, xyz[probe_rows], count, voxel_sizes[0])
        for surface, count in (
            (xyz, FINE_NEIGHBOUR_COUNT),
            (xyz[context_rows], CONTEXT_NEIGHBOUR_COUNT),
        )
    ]
    features = to_fixed_point(np.hstack([appearance, *shapes]))[inverse]
    features = features.reshape(len(points), len(rows), -1)
    probe_shape = (len(points), len(voxel_sizes), PROBES_PER_VOXEL, -1)
    return LabelProbes(class_ids, features[:, 0], features[:, 1:].reshape(probe_shape))


def choose_halving_count(scans: Sequence[LabelProbes]) -> int:
    """Return how often the voxel size must be halved to resolve every thin class."""
    class_ids = np.concatenate([np.empty(0, int), *(scan.class_ids for scan in scans)])
    distinct_ids, classes = np.unique(class_ids, return_inverse=True)
    if len(distinct_ids) < 2:
        return 0
    features = np.concatenate([scan.label_features for scan in scans])
    folds = np.argsort(np.argsort(classes, kind="stable")) % FOLD_COUNT
    bags = folds != np.arange(FOLD_COUNT * TREES_PER_FOLD)[:, None] % FOLD_COUNT
    forest = Forest.fit(features, classes, np.arange(features.shape[1]), bags)

    # Probes past a scan's last size stay NaN: its points are too sparse to halve again.
    size_count = max(scan.probe_features.shape[1] for scan in scans)
    label_recall, probe_recall = np.empty(len(classes)), np.full((len(classes), size_count), np.nan)
    held_out_forests = [forest[fold::FOLD_COUNT] for fold in range(FOLD_COUNT)]
    for row, probes in enumerate(probes for scan in scans for probes in scan.probe_features):
        votes = held_out_forests[folds[row]].predict_votes(np.vstack([features[row], *probes]))
        is_correct = votes.argmax(axis=1) == classes[row]
        label_recall[row] = is_correct[0]
        probe_recall[row, : len(probes)] = is_correct[1:].reshape(len(probes), -1).mean(axis=1)
    return max(
        _count_class_halvings(label_recall[classes == index], probe_recall[classes == index])
        for index in range(len(distinct_ids))
    )


def _count_class_halvings(label_recall: np.ndarray, probe_recall: np.ndarray) -> int:
    """Return the halvings that one class needs, from its (N,) and (N, S) recalls."""
    gaps = label_recall[:, None] - probe_recall
    # If voxels are pure, a labelled point is one more draw from its voxel's probes.
    variance = np.sum(probe_recall[:, 0] * (1 - probe_recall[:, 0])) + 1
    is_significant = gaps[:, 0].sum() >= MIN_Z_SCORE * np.sqrt(variance)
    is_thin = label_recall.mean() >= MIN_RECALL and gaps[:, 0].mean() >= MIN_RECALL_GAP
    if not (is_significant and is_thin):
        return 0
    is_unresolved = np.nan_to_num(gaps).mean(axis=0) > RESOLVED_RECALL_GAP
    return int(np.cumprod(is_unresolved).sum())


def _find_nearby_points(
    scan: Scan, points: np.ndarray, radius: float, listener: Listener
) -> np.ndarray:
    """Return the ascending indices of the usable points within `radius` of any of `points`."""
    lattice, centres = Lattice.from_scan(scan, 2 * radius), scan.xyz[points]
    corners = (np.indices((2, 2, 2)).reshape(3, -1).T * 2 - 1) * radius
    cells = np.unique(
        lattice.compute_keys((centres[:, None] + corners).reshape(-1, 3).astype(np.float32))
    )
    tree, nearby = cKDTree(centres), [points]
    for chunk in filter(len, iter_usable_points(scan)):
        listener(Progress("Checking the resolution", int(chunk[0]), len(scan)))
        keys = lattice.compute_keys(scan.xyz.take(chunk, axis=0))
        candidates = chunk[cells.take(cells.searchsorted(keys), mode="clip") == keys]
        distances, _ = tree.query(scan.xyz[candidates], distance_upper_bound=radius)
        nearby.append(candidates[np.isfinite(distances)])
    listener(Progress("Checking the resolution", len(scan), len(scan)))
    return np.unique(np.concatenate(nearby))


def _compute_shape_features(
    surface: np.ndarray, probes: np.ndarray, neighbour_count: int, voxel_size: float
) -> np.ndarray:
    """Return (M, 4) features of the nearest `surface` points around each of M `probes`."""
    tree = cKDTree(surface, balanced_tree=False, compact_nodes=False)
    _, neighbours = tree.query(probes, range(1, min(neighbour_count, len(surface)) + 1))
    offsets = (surface[neighbours] - probes[:, None]) / voxel_size
    centred = offsets - offsets.mean(axis=1, keepdims=True)
    variances, axes = np.linalg.eigh(centred.transpose(0, 2, 1) @ centred)
    thickness, width, length = np.sqrt(variances.clip(1e-9)).T
    off_plane = np.abs(np.median(offsets @ axes[:, :, :1], axis=1)[:, 0])
    return np.column_stack([thickness / length, width / length, np.abs(axes[:, 2, 0]), off_plane])

"""Measuring scans, and choosing a project's voxel plan from them and from its labels."""

import hashlib
import json
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import median, median_low
from typing import NamedTuple

import numpy as np

from mpg.assist.resolution_check import LabelProbes, choose_halving_count, probe_labels
from mpg.atomic import replace_atomically
from mpg.errors import ScanError
from mpg.geometry.voxels import estimate_point_spacing, limit_voxel_size
from mpg.progress import Listener, ignore_event
from mpg.project import ScanEntry, Snapshot
from mpg.project.snapshot import ProjectPaths
from mpg.threads import map_in_threads
from mpg.workflows.settings import get_voxel_plan
from mpg.workflows.voxel_plan import (
    MAX_HALVING_COUNT,
    SIMILAR_SIZE_RATIO,
    VoxelPlan,
    compute_ratio,
    is_dense,
)

# The first preview waits until the reference scans are decoded, so their number is limited.
MAX_REFERENCE_SCANS, MAX_REFERENCE_POINTS = 8, 5_000_000
MAX_PROBED_LABELS_PER_CLASS = 40
HEIGHT_SAMPLE_COUNT = 10_000


class ScanScale(NamedTuple):
    """Lengths that characterise a scan, in metres."""

    spacing: float  # equal to `natural_size` if there are too few points to measure it
    natural_size: float  # the voxel size that the scan would get alone, without labels
    height: float  # between the 1st and 99th percentiles


def sort_scans(entries: Iterable[ScanEntry]) -> list[ScanEntry]:
    """Return the scans in an order that does not depend on when they were added."""
    return sorted(entries, key=lambda entry: (entry.name, entry.fingerprint, entry.id))


def measure_scan(
    paths: ProjectPaths, entry: ScanEntry, listener: Listener = ignore_event
) -> ScanScale:
    """Return the scan's scale, which is cached beside its decoded points."""
    path = paths.get_cache_directory(entry) / f"spacing-{_compute_digest([entry])}.json"
    with suppress(OSError, ValueError, TypeError):
        scale = ScanScale(*json.loads(path.read_bytes()))
        if all(0 < length < math.inf for length in scale):
            return scale
    scan = paths.open_scan(entry, listener)
    spacing = estimate_point_spacing(scan)
    natural_size = limit_voxel_size(scan, spacing)
    stride = 1 + len(scan) // HEIGHT_SAMPLE_COUNT
    heights = scan.xyz[::stride, 2][scan.usable[::stride]]
    height = float(np.ptp(np.percentile(heights, (1, 99)))) if len(heights) else 0.0
    scale = ScanScale(spacing or natural_size, natural_size, max(height, natural_size))
    with replace_atomically(path, durable=False) as temporary_path:
        temporary_path.write_text(json.dumps(scale))
    return scale


def plan_voxels(snapshot: Snapshot, listener: Listener = ignore_event) -> VoxelPlan:
    """Return the stored plan, or a new one if the reference scans have changed.

    A new plan depends only on the set of scans, except that it keeps the sizes that a network's
    evidence and pinned scans were computed at. It has no sizes if no scan can be read.
    """
    plan, remaining = get_voxel_plan(snapshot) or VoxelPlan(()), sort_scans(snapshot.scans)
    digest = _compute_digest(_select_reference_scans(remaining))
    if plan.is_fixed or plan.reference_digest == digest:
        return plan

    def measure_natural_size(entry: ScanEntry) -> float | None:
        """Return the scan's natural voxel size, or None if it cannot be read."""
        with suppress(ScanError):  # reported when the scan is prepared
            return measure_scan(snapshot.paths, entry, listener).natural_size
        return None

    sizes: list[float] = []
    while remaining and not sizes:
        references = _select_reference_scans(remaining)
        sizes = list(filter(None, map_in_threads(measure_natural_size, references)))
        del remaining[: len(references)]
    if not sizes:
        return plan
    if not any(entry.evidence_name or plan.is_pinned(entry.id) for entry in snapshot.scans):
        plan = replace(plan, shared_sizes=(), pinned_scan_ids=frozenset())
    new_sizes = _group_sizes([size for size in sizes if plan.find_shared_size(size) is None])
    return replace(plan, shared_sizes=plan.shared_sizes + new_sizes, reference_digest=digest)


def refine_plan(
    plan: VoxelPlan, snapshot: Snapshot, listener: Listener = ignore_event
) -> VoxelPlan:
    """Halve the voxels of dense scans if the labels show a class that is thinner than them.

    The count never falls again, so that one more label cannot switch the size back and forth.
    """
    scales: dict[ScanEntry, ScanScale] = {}
    for entry in sort_scans(snapshot.scans):
        if len(snapshot.labels[entry.id]) and not plan.is_pinned(entry.id):
            with suppress(ScanError):  # reported when the scan is prepared
                scales[entry] = measure_scan(snapshot.paths, entry, listener)
    limits = {entry: _count_possible_halvings(plan, scale) for entry, scale in scales.items()}
    if max(limits.values(), default=0) <= plan.halving_count:
        return plan
    dense_scans = [entry for entry, limit in limits.items() if limit]
    all_class_ids = np.concatenate([snapshot.labels[entry.id].class_id for entry in dense_scans])
    strides = -(-np.bincount(all_class_ids) // MAX_PROBED_LABELS_PER_CLASS)
    is_probed = np.zeros(len(all_class_ids), bool)
    for class_id in np.flatnonzero(strides):
        is_probed[np.flatnonzero(all_class_ids == class_id)[:: strides[class_id]]] = True

    probes: list[LabelProbes] = []
    base_sizes = list(plan.shared_sizes)
    for entry in dense_scans:
        labels = snapshot.labels[entry.id]
        labels, is_probed = labels[is_probed[: len(labels)]], is_probed[len(labels) :]
        base_sizes.append(size := plan.get_base_size(scales[entry].natural_size))
        with suppress(ScanError):
            scan = snapshot.paths.open_scan(entry, listener)
            if len(labels := labels[scan.usable[labels.point_indices]]):
                sizes = [size / 2**count for count in range(limits[entry])]
                probes.append(
                    probe_labels(scan, labels.point_indices, labels.class_id, sizes, listener)
                )
    if (halving_count := choose_halving_count(probes)) <= plan.halving_count:
        return plan
    return replace(plan, shared_sizes=tuple(dict.fromkeys(base_sizes)), halving_count=halving_count)


def _count_possible_halvings(plan: VoxelPlan, scale: ScanScale) -> int:
    """Return how many halvings bring the scan's voxel size nearest to its point spacing."""
    if not is_dense(scale.natural_size, scale.spacing):
        return 0
    count = round(math.log2(plan.get_base_size(scale.natural_size) / scale.spacing))
    return min(max(count, 0), MAX_HALVING_COUNT)


def _select_reference_scans(entries: Sequence[ScanEntry]) -> Sequence[ScanEntry]:
    """Return the first of `entries`, up to the limits on scans and points."""
    offsets = np.cumsum([0, *(entry.point_count for entry in entries[: MAX_REFERENCE_SCANS - 1])])
    return entries[: int(np.sum(offsets < MAX_REFERENCE_POINTS))]


def _group_sizes(sizes: Sequence[float]) -> tuple[float, ...]:
    """Return the median of each group of similar sizes."""
    if not sizes:
        return ()
    centre = median_low(sizes)
    group = [size for size in sizes if compute_ratio(size, centre) <= SIMILAR_SIZE_RATIO]
    others = [size for size in sizes if size not in group]
    return float(f"{median(group):.2g}"), *_group_sizes(others)


def _compute_digest(entries: Sequence[ScanEntry]) -> str:
    """Return a hash that changes with the scans' contents and read settings."""
    settings = ((entry.fingerprint, entry.orientation) for entry in entries)
    keys = [
        (fingerprint, orientation.up_axis, orientation.metres_per_unit, orientation.columns)
        for fingerprint, orientation in settings
    ]
    return hashlib.sha256(json.dumps(keys).encode()).hexdigest()[:16]

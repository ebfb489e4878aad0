"""Building and opening the working sets of a project's scans."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np

from mpg.errors import ScanError
from mpg.geometry.building import open_working_set
from mpg.geometry.working_set import BlockFiles, WorkingSet
from mpg.imaging.feature_store import load_visible_features, read_voxel_image_features
from mpg.progress import Listener, Progress, ignore_event
from mpg.project import ScanEntry, Snapshot
from mpg.scans.tiling import find_adjacent_tiles, read_footprint
from mpg.threads import map_in_threads
from mpg.workflows.events import Failed, ScanPrepared, VoxelsPlanned
from mpg.workflows.learning.embedding_cache import EmbeddingCache
from mpg.workflows.learning.resolution import measure_scan, plan_voxels, refine_plan, sort_scans
from mpg.workflows.model_store import ModelCard, TrainingScan
from mpg.workflows.settings import find_starting_model, get_voxel_plan
from mpg.workflows.voxel_plan import VoxelPlan, compute_ratio

MAX_OPEN_SCANS = 16
FEATURE_SAMPLE_ROWS, FEATURE_SAMPLE_SCANS = 4096, 12
# Indexing the scans of a large project takes far longer than opening one working set.
_scans_by_snapshot: WeakKeyDictionary[Snapshot, "PreparedScans"] = WeakKeyDictionary()


def prepare_scans(
    snapshot: Snapshot,
    scan_ids: Sequence[int] | None = None,
    listener: Listener = ignore_event,
    *,
    refine: bool = False,
) -> "PreparedScans":
    """Build or verify the working sets of `scan_ids`, or of all scans if it is None.

    An unreadable scan is reported as `Failed` and omitted. With `refine`, dense scans get finer
    voxels if the labels show that they need them.
    """
    entries = {entry.id: entry for entry in snapshot.scans}
    requested_ids = list(entries) if scan_ids is None else scan_ids
    plan = plan_voxels(snapshot, listener)
    if plan.shared_sizes and not plan.is_fixed:
        plan = refine_plan(plan, snapshot, listener) if refine else plan
        listener(VoxelsPlanned(plan))
    scans = PreparedScans(snapshot, plan, [])

    def prepare_scan(scan_id: int) -> ScanPrepared | Failed:
        """Build one working set, and return the event that reports the outcome."""
        try:
            working_set = scans.open_working_set(scan_id, listener)
            return ScanPrepared(scan_id, working_set.lattice.voxel_size)
        except ScanError as error:
            return Failed(str(error), scan_id=scan_id)

    prepared = []
    for done_count, event in enumerate(map_in_threads(prepare_scan, requested_ids), 1):
        if isinstance(event, ScanPrepared):
            prepared.append(entries[event.scan_id])
        listener(event)
        listener(Progress("Preparing the scans", done_count, len(requested_ids)))
    return PreparedScans(snapshot, plan, prepared)


def open_scan_working_set(
    snapshot: Snapshot, scan_id: int, listener: Listener = ignore_event
) -> WorkingSet:
    """Return the working set of one scan, building it if necessary."""
    if (scans := _scans_by_snapshot.get(snapshot)) is None:
        scans = PreparedScans(snapshot, plan_voxels(snapshot, listener), [])
        if scans.plan.shared_sizes:  # or no scan could be read, which may be transient
            _scans_by_snapshot[snapshot] = scans
    return scans.open_working_set(scan_id, listener)


def get_prepared_entries(
    snapshot: Snapshot, scan_ids: Sequence[int]
) -> tuple[VoxelPlan, list[ScanEntry]]:
    """Return the stored voxel plan and the entries of `scan_ids`, which must be prepared."""
    plan, entries = get_voxel_plan(snapshot), {entry.id: entry for entry in snapshot.scans}
    assert plan is not None, "scans are requested only once they are prepared"
    return plan, [entries[scan_id] for scan_id in scan_ids]


class PreparedScans:
    """Maps scan ids to built working sets, keeping at most `MAX_OPEN_SCANS` open.

    Each memory map holds a file descriptor until it is freed, so nothing that refers to a working
    set may be part of a reference cycle.
    """

    def __init__(self, snapshot: Snapshot, plan: VoxelPlan, entries: Sequence[ScanEntry]) -> None:
        self.paths, self.plan, self.voxel_size = snapshot.paths, plan, plan.finest_size
        self._starting_model = find_starting_model(snapshot)
        self._sorted_entries = sort_scans(snapshot.scans)
        self._row_of_scan = {entry.id: row for row, entry in enumerate(self._sorted_entries)}
        self.entries = {entry.id: entry for entry in entries}
        self.embedding_cache = EmbeddingCache()
        self.uses_images = False
        # Predictions that were stored at another image revision are stale. None accepts any.
        self.image_revision: int | None = 0
        # The least recently used working set comes first.
        self._open_working_sets: OrderedDict[int, WorkingSet] = OrderedDict()

    def __getitem__(self, scan_id: int) -> WorkingSet:
        working_set = self._open_working_sets.pop(scan_id, None)
        if working_set is None or not working_set.index_path.exists():  # caches may be deleted
            working_set = self.open_working_set(scan_id)
        self._open_working_sets[scan_id] = working_set
        if len(self._open_working_sets) > MAX_OPEN_SCANS:
            self._open_working_sets.popitem(last=False)
        return working_set

    def enable_image_features(self, revision: int | None) -> None:
        """Append the cached image features to every feature row from now on."""
        self.uses_images, self.image_revision = True, revision

    def get_image_features(self, files: BlockFiles) -> np.ndarray | None:
        """Return a block's (P, C) image features, or None if they are off, absent or all zero."""
        return load_visible_features(files) if self.uses_images else None

    @cached_property
    def sorted_ids(self) -> list[int]:
        """Return the prepared scans' ids, in an order that is independent of insertion order."""
        return [entry.id for entry in self._sorted_entries if entry.id in self.entries]

    def get_voxel_size(self, entry: ScanEntry, listener: Listener = ignore_event) -> float:
        """Return the scan's voxel size, measuring the scan if the size depends on that."""
        model_scans = self._model_scans
        if len({scan.voxel_size for scan in model_scans}) > 1:
            spacing = measure_scan(self.paths, entry, listener).spacing
            return min(model_scans, key=lambda s: compute_ratio(s.spacing, spacing)).voxel_size
        if model_scans:
            return model_scans[0].voxel_size
        if self.plan.is_pinned(entry.id):
            return self.plan.shared_sizes[0]
        scale = measure_scan(self.paths, entry, listener)
        return self.plan.get_voxel_size(scale.natural_size, scale.spacing)

    def measure_training_scan(self, scan_id: int) -> TrainingScan:
        """Return what a model card records of a prepared scan."""
        scale = measure_scan(self.paths, entry := self.entries[scan_id])
        return TrainingScan(scale.spacing, scale.height, self.get_voxel_size(entry))

    def get_features(self, scan_id: int, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (N,) usability mask and (N, F) features of `points`.

        The feature rows of unusable points are undefined.
        """
        working_set = self[scan_id]
        voxels = working_set.voxel_of_point[points]
        return voxels >= 0, self._read_features(working_set, voxels)

    def sample_features(self) -> np.ndarray:
        """Return about `FEATURE_SAMPLE_ROWS` feature rows, sampled uniformly from some scans."""
        scan_ids = self.sorted_ids
        scan_stride = math.ceil(len(scan_ids) / FEATURE_SAMPLE_SCANS)
        working_sets = [self[scan_id] for scan_id in scan_ids[::scan_stride]]
        voxel_count = sum(working_set.voxel_count for working_set in working_sets)
        voxel_stride = math.ceil(voxel_count / FEATURE_SAMPLE_ROWS)
        samples = [
            self._read_features(working_set, np.arange(0, working_set.voxel_count, voxel_stride))
            for working_set in working_sets
        ]
        return np.concatenate(samples)

    def _read_features(self, working_set: WorkingSet, voxels: np.ndarray) -> np.ndarray:
        """Return the voxels' int16 geometric features, then their image features if enabled."""
        features = working_set.get_features(voxels)
        if not self.uses_images:
            return features
        return np.hstack([features, read_voxel_image_features(working_set, voxels)])

    def get_neighbours(self, scan_id: int) -> list[ScanEntry]:
        """Return the project's tiles that may adjoin the scan, whether or not they are prepared."""
        return [
            self._sorted_entries[row]
            for row in find_adjacent_tiles(self._footprints, self._row_of_scan[scan_id])
        ]

    def open_working_set(self, scan_id: int, listener: Listener = ignore_event) -> WorkingSet:
        """Open the working set of any scan of the project, building it if necessary."""
        entry = self._sorted_entries[self._row_of_scan[scan_id]]
        return open_working_set(
            self.paths.open_scan(entry, listener),
            self.paths.get_cache_directory(entry),
            self.get_voxel_size(entry, listener),
            neighbours={
                f"{tile.fingerprint} {tile.orientation}": partial(
                    self.paths.open_scan, tile, listener
                )
                for tile in self.get_neighbours(scan_id)
            },
            listener=listener,
            task=f"Describing {entry.name}",
        )

    @cached_property
    def _model_scans(self) -> tuple[TrainingScan, ...]:
        """Return the starting model's scans, or none if the user has set another voxel size."""
        card = ModelCard.load(self._starting_model) if self._starting_model else None
        return card.scans if card and card.voxel_size == self.voxel_size else ()

    @cached_property
    def _footprints(self) -> np.ndarray:
        """Return the plan-view bounds of all scans, in the order of `_sorted_entries`."""
        return np.array(
            [
                _read_cached_footprint(entry.path, entry.fingerprint)
                for entry in self._sorted_entries
            ]
        )


@cache
def _read_cached_footprint(path: Path, fingerprint: str) -> np.ndarray:
    """Return a file's plan-view bounds. `fingerprint` invalidates the cache if the file changes."""
    return read_footprint(path)

"""A cache of example features, which keeps the live preview fast from click to click."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mpg.workflows.learning.embedding_cache import EmbeddingCache
from mpg.workflows.learning.preparation import PreparedScans, get_prepared_entries
from mpg.workflows.requests import PreviewRequest
from mpg.workflows.voxel_plan import VoxelPlan

# The plan and starting model, which set the voxel size, then the cache directories of a scan and
# its neighbours.
CacheKey = tuple[VoxelPlan, Path | None, *tuple[Path, ...]]


@dataclass
class FeatureCache:
    """Keeps features between preview requests, so that a click does not read every block."""

    # Each value holds point indices, their usability mask and their feature rows.
    point_features: dict[CacheKey, tuple[np.ndarray, ...]] = field(default_factory=dict)
    feature_samples: dict[tuple[CacheKey, ...], np.ndarray] = field(default_factory=dict)
    embeddings: EmbeddingCache = field(default_factory=EmbeddingCache)
    image_state: tuple[bool, int | None] = (False, None)  # that the rows above were read in
    checked_label_count: int = 0  # when the resolution was last checked


class CachedScans(PreparedScans):
    """Gives access to a request's prepared scans, reading features through a `FeatureCache`."""

    def __init__(self, request: PreviewRequest, cache: FeatureCache) -> None:
        super().__init__(
            request.snapshot, *get_prepared_entries(request.snapshot, request.scan_ids)
        )
        self._cache, self.embedding_cache = cache, cache.embeddings
        self.uses_images, self.image_revision = request.uses_images, request.image_revision
        if cache.image_state != (image_state := (self.uses_images, self.image_revision)):
            cache.point_features, cache.feature_samples, cache.image_state = {}, {}, image_state

    def warm_up(self) -> None:
        """Store the first scan's voxel index and sample the features, ahead of the first click."""
        working_set = self[next(iter(self.entries))]
        self.paths.result_store.store_index(working_set.index_name, working_set.index_path)
        self.sample_features()

    def get_features(self, scan_id: int, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the usability mask and features of ascending `points`, reading only new ones."""
        key, point_features = self._get_cache_key(scan_id), self._cache.point_features
        cached = point_features.get(key) or (points, *super().get_features(scan_id, points))
        if len(new_points := np.setdiff1d(points, cached[0])):
            added = (new_points, *super().get_features(scan_id, new_points))
            cached = tuple(map(np.concatenate, zip(cached, added)))
        order = cached[0].argsort()
        rows = order[cached[0].searchsorted(points, sorter=order)]
        _, is_usable, features = point_features[key] = tuple(column[rows] for column in cached)
        return is_usable, features

    def sample_features(self) -> np.ndarray:
        """Return the feature sample, recomputing it only if the scans have changed."""
        key = tuple(map(self._get_cache_key, self.sorted_ids))
        if key not in self._cache.feature_samples:
            self._cache.feature_samples = {key: super().sample_features()}
        return self._cache.feature_samples[key]

    def _get_cache_key(self, scan_id: int) -> CacheKey:
        """Return a key that changes whenever the scan's features can change."""
        entries = (self.entries[scan_id], *self.get_neighbours(scan_id))
        return self.plan, self._starting_model, *map(self.paths.get_cache_directory, entries)

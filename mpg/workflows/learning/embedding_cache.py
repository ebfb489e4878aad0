"""Patch embeddings for the image head and the stroke correction, kept from click to click."""

import zlib
from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from mpg.assist.embedding import IMAGE_COMPONENTS, GeometryEmbedding, PatchEmbedding
from mpg.assist.examples import Examples
from mpg.assist.image_head import Embeddings
from mpg.assist.imputation import zero_missing_features
from mpg.geometry.features import get_feature_mask
from mpg.geometry.patches import MISSING_FEATURE
from mpg.geometry.working_set import BlockFiles
from mpg.imaging.feature_store import load_visible_features

MAX_CACHED_BLOCKS, MAX_CACHED_BASES = 16, 4  # a block's embeddings take about 10 MB

Basis = PatchEmbedding | GeometryEmbedding


class SampleBases:
    """Fits, on first use, the bases of one feature sample for the scans of one kind."""

    def __init__(
        self, sample: np.ndarray, feature_names: np.ndarray, missing_attributes: Sequence[str]
    ) -> None:
        """`sample` has a column for each of `feature_names`, and then any image channels."""
        self.features = np.ascontiguousarray(sample[:, : len(feature_names)])
        self._images = sample[:, len(feature_names) :]
        self._names, self._missing_attributes = feature_names, missing_attributes
        self._is_measured = get_feature_mask(feature_names, missing_attributes)
        self._rows = _find_rows(self.features, self._images, feature_names, missing_attributes)

    @cached_property
    def geometry_basis(self) -> GeometryEmbedding:
        """Return the basis of the geometric features alone."""
        return GeometryEmbedding.fit(zero_missing_features(self.features) * self._is_measured)

    @cached_property
    def patch_basis(self) -> PatchEmbedding:
        """Return the basis of both kinds of features. `embed_examples` must have succeeded."""
        return PatchEmbedding.fit(*self._select_rendered_rows())

    def embed_examples(self, examples: Examples, images: np.ndarray) -> Embeddings | None:
        """Return the embeddings of the `examples`, whose image features are (N, C) `images`.

        Only rows whose scans were rendered in the same way count. Returns None until those rows
        cover every class and enough of the feature sample.
        """
        rows = _find_rows(examples.raw_features, images, self._names, self._missing_attributes)
        has_all_classes = len(np.unique(examples.classes[rows])) > examples.classes.max()
        if not has_all_classes or len(self._rows) < IMAGE_COMPONENTS:
            return None
        features = examples.features[rows] * self._is_measured
        embeddings = self.patch_basis.embed_patches(images[rows], features)
        return Embeddings(rows, embeddings, self._rows, self._sample_embeddings)

    @cached_property
    def _sample_embeddings(self) -> np.ndarray:
        """Return the (M, D) embeddings of the sample's rendered rows."""
        return self.patch_basis.embed_patches(*self._select_rendered_rows())

    def _select_rendered_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the image features and the measured geometric features of the rendered rows."""
        features = zero_missing_features(self.features[self._rows]) * self._is_measured
        return self._images[self._rows], features


class EmbeddingCache:
    """Keeps the bases of each feature sample, and the embeddings of a pass's first blocks.

    Those blocks are the visible ones. A pass over a large scan must not evict them.
    """

    def __init__(self) -> None:
        self._bases: OrderedDict[tuple[object, ...], SampleBases] = OrderedDict()
        self._blocks: OrderedDict[tuple[Basis, Path], np.ndarray] = OrderedDict()
        self._used_count = 0  # of blocks, in this pass

    def start_pass(self) -> None:
        """Let the next `MAX_CACHED_BLOCKS` blocks replace those of earlier passes."""
        self._used_count = 0

    def get_bases(
        self, sample: np.ndarray, feature_names: np.ndarray, missing_attributes: Sequence[str]
    ) -> SampleBases:
        """Return the bases of the feature `sample`, for scans that lack `missing_attributes`."""
        key = zlib.crc32(sample.ravel("K").data), *missing_attributes
        bases = self._bases.get(key) or SampleBases(sample, feature_names, missing_attributes)
        _store_last(self._bases, key, bases, MAX_CACHED_BASES)
        return bases

    def embed_block(self, basis: Basis, files: BlockFiles) -> np.ndarray | None:
        """Return the (P, D) embeddings of a block's patches, or None if it lacks their images."""
        key = basis, files.directory
        if (embeddings := self._blocks.get(key)) is None:
            if isinstance(basis, GeometryEmbedding):
                embeddings = basis.embed_patches(files.patches.features)
            elif (images := load_visible_features(files)) is not None:
                embeddings = basis.embed_patches(images, files.patches.features)
            else:
                return None
        self._used_count += 1
        if self._used_count <= MAX_CACHED_BLOCKS:
            _store_last(self._blocks, key, embeddings, MAX_CACHED_BLOCKS)
        return embeddings


def _find_rows(
    features: np.ndarray,
    images: np.ndarray,
    feature_names: np.ndarray,
    missing_attributes: Sequence[str],
) -> np.ndarray:
    """Return the rows with image features from scans that are drawn like the given kind of scan.

    A scan is drawn in its colour, or else in its intensity, or else in shaded depth.
    """
    is_match = np.asarray(images.any(axis=1))
    for attribute in ("colour", "intensity"):
        column = np.argmin(get_feature_mask(feature_names, [attribute]))
        is_match &= (features[:, column] == MISSING_FEATURE) == (attribute in missing_attributes)
        if attribute not in missing_attributes:
            break
    return np.flatnonzero(is_match)


def _store_last(cache: OrderedDict, key: object, value: object, max_count: int) -> None:
    """Store an entry as the most recently used, and drop the oldest past `max_count`."""
    cache[key] = value
    cache.move_to_end(key)
    if len(cache) > max_count:
        cache.popitem(last=False)

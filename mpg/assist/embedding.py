"""The embedding of patches for kernel methods: principal components of their features."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from mpg.geometry.feature_table import FeatureRows

IMAGE_COMPONENTS, GEOMETRY_COMPONENTS = 64, 32
DIMENSION_COUNT = IMAGE_COMPONENTS + GEOMETRY_COMPONENTS
# A component is divided by this power of its standard deviation: 0 keeps it, and 1 whitens it.
IMAGE_WHITENING, GEOMETRY_WHITENING = 0.2, 0.5
GEOMETRY_WEIGHT = 0.5  # the length of the geometric part, where the image part has length 1
DEVIATION_FLOOR = 20  # in fixed-point steps; keeps a nearly constant feature from being amplified
MAX_DEVIATIONS = 4  # a standardised geometric feature is clipped to this
CHUNK_ROWS = 2048  # fits in the processor's cache


@dataclass(frozen=True, eq=False)
class GeometryEmbedding:
    """Maps F geometric features to `GEOMETRY_COMPONENTS` dimensions."""

    centre: np.ndarray  # (F,)
    scale: np.ndarray  # (F,)
    axes: np.ndarray  # (F, GEOMETRY_COMPONENTS)

    @classmethod
    def fit(cls, features: np.ndarray) -> Self:
        """Find the principal axes of M sampled patches' (M, F) int16 features."""
        geometry = features.astype(np.float32)
        centre, scale = geometry.mean(axis=0), 1 / (geometry.std(axis=0) + DEVIATION_FLOOR)
        standardised = ((geometry - centre) * scale).clip(-MAX_DEVIATIONS, MAX_DEVIATIONS)
        axes = _compute_axes(standardised, GEOMETRY_COMPONENTS, GEOMETRY_WHITENING)
        return cls(centre, scale, axes)

    def embed_patches(self, features: FeatureRows, length: float = 1) -> np.ndarray:
        """Return the float32 embeddings of N patches, each with the Euclidean `length`."""
        embeddings = np.empty((len(features), GEOMETRY_COMPONENTS), np.float32)
        for start in range(0, len(features), CHUNK_ROWS):
            rows = slice(start, start + CHUNK_ROWS)
            geometry = features[rows] - self.centre
            geometry *= self.scale
            geometry = geometry.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS, out=geometry)
            embeddings[rows] = _set_length(geometry @ self.axes, length)
        return embeddings


@dataclass(frozen=True, eq=False)
class PatchEmbedding:
    """Maps C image channels and F geometric features to D = `DIMENSION_COUNT` dimensions."""

    image_centre: np.ndarray  # (C,)
    image_axes: np.ndarray  # (C, IMAGE_COMPONENTS)
    geometry: GeometryEmbedding

    @classmethod
    def fit(cls, image_features: np.ndarray, features: np.ndarray) -> Self:
        """Find the principal axes of M sampled patches' (M, C) int8 and (M, F) int16 features."""
        images = image_features.astype(np.float32)
        image_centre = images.mean(axis=0)
        image_axes = _compute_axes(images - image_centre, IMAGE_COMPONENTS, IMAGE_WHITENING)
        return cls(image_centre, image_axes, GeometryEmbedding.fit(features))

    def embed_patches(self, image_features: np.ndarray, features: FeatureRows) -> np.ndarray:
        """Return the (N, D) float32 embeddings of N patches. All have the same length."""
        embeddings = np.empty((len(features), DIMENSION_COUNT), np.float32)
        for start in range(0, len(features), CHUNK_ROWS):
            rows = slice(start, start + CHUNK_ROWS)
            images = (image_features[rows] - self.image_centre) @ self.image_axes
            embeddings[rows, :IMAGE_COMPONENTS] = _set_length(images, 1)
        embeddings[:, IMAGE_COMPONENTS:] = self.geometry.embed_patches(features, GEOMETRY_WEIGHT)
        return embeddings


def _compute_axes(centred_rows: np.ndarray, count: int, whitening: float) -> np.ndarray:
    """Return the `count` leading principal axes as columns, partly whitened."""
    variances, axes = np.linalg.eigh(centred_rows.T @ centred_rows / len(centred_rows))
    return axes[:, -count:] / variances[-count:].clip(1e-4) ** np.float32(whitening / 2)


def _set_length(rows: np.ndarray, length: float) -> np.ndarray:
    """Scale each row to the Euclidean `length`. Rows of zeros stay so."""
    return rows * (length / (np.sqrt(np.einsum("ij,ij->i", rows, rows)) + 1e-9))[:, None]

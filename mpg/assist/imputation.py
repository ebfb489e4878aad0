"""Nearest-neighbour imputation of the features whose attribute a scan did not record."""

import numpy as np

from mpg.geometry.features import get_feature_mask
from mpg.geometry.patches import MISSING_FEATURE
from mpg.geometry.voxels import ATTRIBUTES

MAX_DONORS = 1000


def impute_features(
    features: np.ndarray, classes: np.ndarray, feature_names: np.ndarray
) -> np.ndarray:
    """Return (N, F) `features`, with missing values copied from the nearest row of the same class.

    Distances use the geometric features. With zeros instead, clicks on a scan without colour would
    teach the forest that every class is black. If no row of the class has the attribute, any row
    may be the donor, so that the attribute does not discriminate that class.
    """
    rows, is_geometric = (
        zero_missing_features(features),
        get_feature_mask(feature_names, ATTRIBUTES),
    )
    for attribute in ATTRIBUTES:
        columns = ~get_feature_mask(feature_names, [attribute])
        is_missing = features[:, columns.argmax()] == MISSING_FEATURE
        if is_missing.all():
            continue
        for class_index in np.unique(classes[is_missing]):
            recipients = np.flatnonzero(is_missing & (classes == class_index))
            is_class_donor = ~is_missing & (classes == class_index)
            donors = np.flatnonzero(is_class_donor if is_class_donor.any() else ~is_missing)
            donors = donors[:: 1 + len(donors) // MAX_DONORS]
            distances = compute_squared_distances(
                rows[np.ix_(recipients, is_geometric)].astype(np.float32),
                rows[np.ix_(donors, is_geometric)].astype(np.float32),
            )
            nearest = donors[distances.argmin(axis=1)]
            rows[np.ix_(recipients, columns)] = rows[np.ix_(nearest, columns)]
    return rows


def zero_missing_features(features: np.ndarray) -> np.ndarray:
    """Return `features` with zero for `MISSING_FEATURE`, as `Patches.features` stores it."""
    return features * (features != MISSING_FEATURE)


def compute_squared_distances(rows: np.ndarray, other_rows: np.ndarray) -> np.ndarray:
    """Return the (N, M) squared Euclidean distances from (N, F) `rows` to (M, F) `other_rows`."""
    distances = rows @ (-2 * other_rows.T)
    distances += np.square(rows).sum(axis=1)[:, None]
    distances += np.square(other_rows).sum(axis=1)
    return distances.clip(0, out=distances)

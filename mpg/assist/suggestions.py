"""Active learning: selection of the patches whose labels would improve the preview most."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from mpg.arrays import Columns
from mpg.assist.embedding import DIMENSION_COUNT
from mpg.assist.imputation import compute_squared_distances, zero_missing_features
from mpg.geometry.patches import Patches
from mpg.progress import Listener, Progress, ignore_event

CANDIDATE_POOL_SIZE = 3000  # candidates, over the whole project
CHUNK_ROWS = 256  # candidates that are compared with all others between two progress events
RARITY_POWER = 0.5
SMOOTHING_STEPS = 2
EMBEDDING_SCALE = 3  # of a unit embedding, against the length of the standardised features
MIN_UNCERTAINTY = 0.05  # a confident model may still be wrong about an unseen kind of object


@dataclass(frozen=True, eq=False)
class Candidates(Columns):
    """Holds an importance sample of N uncertain patches from some scans."""

    scan_id: np.ndarray
    point: np.ndarray
    normal: np.ndarray  # (N, 3)
    features: np.ndarray  # (N, F)
    embeddings: np.ndarray  # (N, D), scaled by the image head's weight; zeros without one
    top_classes: np.ndarray  # (N, 2) classes, the more probable first
    uncertainty: np.ndarray
    importance_weight: np.ndarray  # the part of the mean IoU that the candidate represents

    @classmethod
    def from_block(
        cls,
        scan_id: int,
        patches: Patches,
        points: np.ndarray,
        is_eligible: np.ndarray,
        probabilities: np.ndarray,
        class_fractions: np.ndarray,
        embeddings: np.ndarray | None,
        image_weight: float,
        count: float,
        review_scores: np.ndarray | None = None,
    ) -> Self:
        """Draw about `count` eligible patches, weighted by size, uncertainty and class rarity.

        `points` (P,) holds one point index per patch. `probabilities` is (P, K). `embeddings`, if
        any, is the (P, D) input of an image head with the blend weight `image_weight`. After
        training, each patch also has one of the (P,) `review_scores`.
        """
        top_classes = np.argsort(-probabilities, axis=1)[:, :2]
        first, second = np.take_along_axis(probabilities, top_classes, axis=1).T
        uncertainty = 1 - (first - second)
        if review_scores is not None:
            # The scores date from the training. The margin falls as soon as a region is answered.
            uncertainty = np.sqrt(uncertainty * review_scores)
        # Smoothing favours the interior of an uncertain region over a sharp class boundary.
        for _ in range(SMOOTHING_STEPS):
            uncertainty = patches.averaging_matrix @ uncertainty
        rarity = class_fractions**-RARITY_POWER
        importance = is_eligible * patches.voxel_counts * (uncertainty + MIN_UNCERTAINTY)
        importance = importance * (probabilities @ rarity)
        inclusion = np.minimum(1, count * importance / (importance.sum() + 1e-9))
        draws = np.random.default_rng([scan_id, len(patches)]).random(len(inclusion))
        drawn = np.flatnonzero(draws < inclusion)
        weighted_embeddings = np.zeros((len(drawn), DIMENSION_COUNT), np.float32)
        if embeddings is not None:
            weighted_embeddings[:] = embeddings[drawn] * image_weight
        return cls(
            np.full(len(drawn), scan_id),
            points[drawn],
            patches.normals[drawn],
            patches.features[drawn],
            weighted_embeddings,
            top_classes[drawn],
            uncertainty[drawn],
            importance[drawn] / inclusion[drawn],
        )


def select_candidates(
    candidates: Candidates,
    labelled_features: np.ndarray,
    labelled_embeddings: np.ndarray,
    count: int,
    listener: Listener = ignore_event,
) -> Candidates:
    """Greedily select `count` candidates that cover the most uncertainty in feature space.

    Similar candidates cover each other, so the selection spreads over scans, regions and classes. A
    structure that is unlike all `labelled_features` is uncovered, and is selected early.
    """
    if len(candidates.uncertainty) < 2:
        return candidates
    features = candidates.features.astype(np.float32)
    centre, scale = features.mean(axis=0), features.std(axis=0) + 1
    features = (features - centre) / scale
    labelled = (zero_missing_features(labelled_features) - centre) / scale
    if candidates.embeddings.any():
        embedding_scale = np.float32(EMBEDDING_SCALE * np.sqrt(features.shape[1]))
        features = np.hstack([features, candidates.embeddings * embedding_scale])
        labelled = np.hstack([labelled, labelled_embeddings * embedding_scale])
    label_distances = compute_squared_distances(features, labelled.astype(np.float32)).min(axis=1)
    bandwidth = np.median(label_distances) + 1e-6  # of the Gaussian kernel in feature space
    # Row i holds the coverage that candidate i would add to that of the existing clicks.
    uncovered = np.empty((len(features), len(features)), np.float32)
    label_coverage = np.exp(label_distances / -bandwidth)
    for start in range(0, len(features), CHUNK_ROWS):
        listener(Progress("Choosing suggestions", start, len(features)))
        rows = slice(start, start + CHUNK_ROWS)
        similarity = np.exp(compute_squared_distances(features, features[rows]).T / -bandwidth)
        uncovered[rows] = np.maximum(similarity - label_coverage, 0)
    importance = np.float32(candidates.importance_weight)
    uncertainty = candidates.uncertainty + 0.01
    gains = uncovered @ importance * uncertainty
    covered = np.zeros(len(gains), np.float32)
    selected: list[int] = []
    while len(selected) < min(count, len(gains)):
        # Lazy greedy search: gains only shrink, so only the largest needs to be recomputed.
        best = int(gains.argmax())
        gains[best] = np.maximum(uncovered[best] - covered, 0) @ importance * uncertainty[best]
        if gains.argmax() == best:
            selected.append(best)
            covered, gains[best] = np.maximum(covered, uncovered[best]), -1
    return candidates[np.array(selected, int)]

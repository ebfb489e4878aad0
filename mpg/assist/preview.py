"""The preview classifier: a forest and an image head over patches, smoothed along surfaces."""

from collections.abc import Callable, Sequence

import numpy as np

from mpg.assist.calibration import normalise_rows
from mpg.assist.embedding import GeometryEmbedding
from mpg.assist.examples import Examples
from mpg.assist.image_head import Embeddings, ImageHead, estimate_class_fractions
from mpg.assist.refinement import BORDER_TREE_COUNT, Refinement
from mpg.assist.smoothing import PatchLabels, propagate_labels
from mpg.assist.stroke_correction import StrokeCorrection
from mpg.geometry.features import get_feature_mask
from mpg.geometry.patches import MISSING_FEATURE, Patches
from mpg.geometry.working_set import Block

TREE_COUNT = 128
PRIOR_POWER = 0.35  # without an image head; with one, it grows in proportion to the blend weight
SEED_SHARPENING_POWER = 1.5
SEED_RARITY_POWER = 0.5
MIN_SUPPORT_RATIO = 0.65
MIN_BORDER_WEIGHT = 0.15


class Preview:
    """Classifies the patches of scans that have the same `missing_attributes`."""

    def __init__(
        self,
        examples: Examples,
        feature_sample: np.ndarray,
        missing_attributes: Sequence[str],
        embeddings: Embeddings | None,
        get_geometry_basis: Callable[[], GeometryEmbedding],
    ) -> None:
        """Fit the classifiers, and estimate the class prior from `feature_sample`.

        `feature_sample` holds the features of voxels drawn uniformly from the scans. Without
        `embeddings` there is no image head, and strokes are learned in the geometric basis.
        """
        self.examples = examples
        is_measured = get_feature_mask(examples.feature_names, missing_attributes)
        feature_indices = np.flatnonzero(is_measured)
        self.forest = examples.fit_forest(feature_indices, TREE_COUNT)
        is_complete = (feature_sample[:, feature_indices] != MISSING_FEATURE).all(axis=1)
        sample_votes = self.forest.predict_votes(feature_sample)
        self.class_fractions = estimate_class_fractions(
            sample_votes[is_complete] if is_complete.any() else sample_votes
        )
        # Users click rare classes far more often than they occur, so classifiers overpredict them.
        # The full Bayesian correction would eliminate them; a partial one gives the best mean IoU.
        self._forest_prior = self._blended_prior = np.float32(self.class_fractions**PRIOR_POWER)
        self.image_head: ImageHead | None = None
        if embeddings is not None:
            has_colour = "colour" not in missing_attributes
            self._fit_image_head(embeddings, sample_votes[embeddings.sample_rows], has_colour)
        self._stroke_correction: StrokeCorrection | None = None
        self.geometry_basis: GeometryEmbedding | None = None  # set if the correction uses it
        if examples.is_painted.any():
            self._fit_stroke_correction(embeddings, get_geometry_basis)
        self.refinement = Refinement(examples, missing_attributes)
        self.border_refinement = Refinement(examples, missing_attributes, BORDER_TREE_COUNT)

    def _fit_image_head(
        self, embeddings: Embeddings, sample_votes: np.ndarray, has_colour: bool
    ) -> None:
        """Set `image_head` and the prior of the blend, unless held-out clicks give it no weight."""
        head = ImageHead(self.examples, embeddings, sample_votes, has_colour=has_colour)
        if head.blend_weight > 0:
            blended = head.blend_votes(sample_votes, head.predict_scores(embeddings.sample))
            self.image_head, self.class_fractions = head, estimate_class_fractions(blended)
            power = PRIOR_POWER * (1 + head.blend_weight)
            self._blended_prior = np.float32(self.class_fractions**power)
        if head.blend_weight > 0.5:  # the forest has a minor part, so it need not be so precise
            self.forest = self.forest[::2]

    def _fit_stroke_correction(
        self, embeddings: Embeddings | None, get_geometry_basis: Callable[[], GeometryEmbedding]
    ) -> None:
        """Fit the correction on the image head's `embeddings`, or else on geometric ones."""
        examples, scores, basis = self.examples, None, None
        if self.image_head is not None and embeddings is not None:
            rows, inputs = embeddings.example_rows, embeddings.examples
            scores = self.image_head.predict_scores(inputs)
        else:
            basis, rows = get_geometry_basis(), np.arange(len(examples.classes))
            inputs = basis.embed_patches(examples.features)
        votes = self.forest.predict_votes(examples.features[rows])
        self._stroke_correction = StrokeCorrection.fit(
            inputs,
            self._compute_posterior(votes, scores),
            examples.classes[rows],
            examples.is_painted[rows],
            self.class_fractions,
        )
        if self._stroke_correction is not None:
            self.geometry_basis = basis

    @property
    def can_sharpen_borders(self) -> bool:
        """Whether `border_refinement` has enough weight to be worth its time."""
        image_weight = self.image_head.blend_weight if self.image_head else 0
        return self.border_refinement.blend_weight * (1 - image_weight) >= MIN_BORDER_WEIGHT

    def _compute_posterior(self, votes: np.ndarray, image_scores: np.ndarray | None) -> np.ndarray:
        """Return (N, K) probabilities from a forest's `votes`, the head's scores and the prior."""
        if self.image_head is None or image_scores is None:
            posterior = votes * self._forest_prior
        else:
            posterior = self.image_head.blend_votes(votes, image_scores) * self._blended_prior
        return normalise_rows(posterior)

    def refine_voxels(
        self,
        refinement: Refinement,
        block: Block,
        patches: Patches,
        image_scores: np.ndarray | None,
        voxels: np.ndarray,
    ) -> np.ndarray:
        """Return (N, K) probabilities for N of a block's `voxels`, from their own features."""
        votes = refinement.predict_votes(block, patches, voxels)
        scores = None if image_scores is None else image_scores[patches.patch_of_voxel[voxels]]
        return self._compute_posterior(votes, scores)

    def predict_probabilities(
        self,
        patches: Patches,
        labelled_patches: np.ndarray,
        example_rows: np.ndarray,
        image_scores: np.ndarray | None = None,
        embeddings: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a block's smoothed (P, K) probabilities, and its (P,) mask of corrected patches.

        Patch `labelled_patches[i]` contains example `example_rows[i]`, and keeps its label.
        `embeddings` (P, D) are in `geometry_basis` if that is set. Otherwise they are the image
        head's, with its (P, K) `image_scores`, if the block has those.
        """
        votes = self._compute_posterior(self.forest.predict_votes(patches.features), image_scores)
        if self._stroke_correction is not None and embeddings is not None:
            votes = self._stroke_correction.correct_probabilities(votes, embeddings)
        examples = self.examples
        smoothed, is_corrected = propagate_labels(
            patches.averaging_matrix,
            votes,
            PatchLabels(
                labelled_patches,
                examples.classes[example_rows],
                examples.label_reliability[example_rows],
                examples.is_click[example_rows],
                examples.is_painted[example_rows],
                patches.voxel_counts[labelled_patches],
            ),
        )
        if self.image_head is not None and image_scores is not None:
            smoothed **= self.image_head.tempering_power
        return normalise_rows(smoothed), is_corrected

    def compute_seed_targets(self, probabilities: np.ndarray) -> np.ndarray:
        """Return (P, K) soft targets for a network. A row sums to its loss weight.

        The weight favours rare classes. Hard targets would let the boundaries between common and
        rare classes drift.
        """
        targets = probabilities**SEED_SHARPENING_POWER
        targets /= targets.sum(axis=1, keepdims=True)
        weights = targets @ np.float32(self.class_fractions**-SEED_RARITY_POWER)
        return targets * weights[:, None]


def has_lost_support(trained_support: np.ndarray, current_support: np.ndarray) -> np.ndarray:
    """Return where the preview's probability of the network's class has fallen since training.

    The added constant keeps random changes in small probabilities from counting.
    """
    return current_support + 0.1 < MIN_SUPPORT_RATIO * (trained_support + 0.1)

"""The preview's second classifier, which reads image features, and its blend with the forest."""

from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax, softmax

from mpg.assist.calibration import normalise_rows
from mpg.assist.examples import LABEL_NOISE_RATE, PAINTED_WEIGHT, Examples
from mpg.assist.kernel_ridge import KernelRidge

SCORE_SCALE = 5  # turns kernel scores into logits
VOTE_FLOOR = 0.01  # so that the forest cannot veto a class
MAX_FITTED_EXAMPLES = 4096

# One round of self-training, on the confident part of each class in the feature sample.
# Pseudo-labels fill the examples up to SELF_TRAINING_COUNT; with more clicks they add nothing.
SELF_TRAINING_COUNT, PSEUDO_LABEL_WEIGHT, PSEUDO_LABEL_QUANTILE = 560, 0.3, 0.6
PSEUDO_LABEL_PRIOR_POWER = 0.65
PSEUDO_LABELS_PER_CENTRE = 8  # a centre for each is no more accurate, and far slower
TEMPERING = 0.6

# The posterior of the blend weight is evaluated on this grid, over these logit scales.
WEIGHT_GRID, LOGIT_SCALES = np.linspace(0, 0.9, 10), np.array([0.7, 1, 1.4, 2, 2.8, 4])
PRIOR_MEAN_WITH_COLOUR, PRIOR_MEAN_WITHOUT_COLOUR, PRIOR_DEVIATION = 0.8, 0.45, 0.17
# Held-out votes are taken before smoothing, which helps the forest far more than the image head.
# The fitted weight is therefore too high, and is mapped linearly between these two pairs.
FITTED_WEIGHTS, BLEND_WEIGHTS = (0.38, 0.82), (0.0, 0.8)


@dataclass(frozen=True, eq=False)
class Embeddings:
    """Holds the embeddings of those examples and sampled patches that have image features."""

    example_rows: np.ndarray  # (N,) indices into the examples; every class occurs
    examples: np.ndarray  # (N, D)
    sample_rows: np.ndarray  # (M,) indices into the feature sample
    sample: np.ndarray  # (M, D)


class ImageHead:
    """Classifies embeddings by kernel ridge regression, and blends that with the forest's votes."""

    def __init__(
        self,
        examples: Examples,
        embeddings: Embeddings,
        sample_votes: np.ndarray,
        *,
        has_colour: bool,
    ) -> None:
        """Fit the head and `blend_weight`. `sample_votes` (M, K) are the forest's on the sample."""
        is_fitted = _select_examples(examples, embeddings.example_rows)
        rows, inputs = embeddings.example_rows[is_fitted], embeddings.examples[is_fitted]
        classes, class_count = examples.classes[rows], sample_votes.shape[1]
        indicators = np.eye(class_count) - 1 / class_count
        weights = np.where(examples.is_fitted[rows], examples.weights[rows], PAINTED_WEIGHT)
        is_centre = _select_centres(classes, np.where(examples.is_painted[rows], weights, 1))
        # Like the forest, it weighs all classes equally: the class prior is applied afterwards.
        class_weights = np.bincount(classes, weights)
        weights = weights * (np.median(class_weights) / class_weights)[classes]
        self._model = KernelRidge(inputs, indicators[classes], weights, is_centre)

        # A stroke's samples predict each other, and a class's only example cannot be predicted.
        is_test = examples.is_click[rows] & (np.bincount(classes)[classes] > 1)
        self.blend_weight = fit_blend_weight(
            examples.out_of_fold_votes[rows[is_test]],
            self._model.compute_held_out_scores()[is_test],
            classes[is_test],
            PRIOR_MEAN_WITH_COLOUR if has_colour else PRIOR_MEAN_WITHOUT_COLOUR,
        )

        # Self-training is overconfident when it starts from very few examples of each class.
        typical_count = float(np.median(np.bincount(classes[is_centre])))
        self.tempering_power = 1 - TEMPERING * self.blend_weight / typical_count

        if (pseudo_label_count := SELF_TRAINING_COUNT - int(is_centre.sum())) <= 0:
            return
        probabilities = self.blend_votes(sample_votes, self.predict_scores(embeddings.sample))
        sample_rows, pseudo_labels = _select_pseudo_labels(probabilities, pseudo_label_count)
        self._model = KernelRidge(
            np.concatenate([inputs, embeddings.sample[sample_rows]]),
            indicators[np.append(classes, pseudo_labels)],
            np.append(weights, np.full(len(sample_rows), PSEUDO_LABEL_WEIGHT)),
            np.append(is_centre, np.arange(len(sample_rows)) % PSEUDO_LABELS_PER_CENTRE == 0),
        )

    def predict_scores(self, embeddings: np.ndarray) -> np.ndarray:
        """Return the (N, K) class scores of (N, D) `embeddings`."""
        return self._model.predict_scores(embeddings)

    def blend_votes(self, votes: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return the (N, K) weighted geometric mean of a forest's `votes` and this head's."""
        return normalise_rows(np.exp(_blend_logits(votes, scores, self.blend_weight)))


def fit_blend_weight(
    votes: np.ndarray, scores: np.ndarray, classes: np.ndarray, prior_mean: float
) -> float:
    """Return the image head's weight, from both classifiers' (N, K) answers on held-out clicks."""
    noise = LABEL_NOISE_RATE / votes.shape[1]
    log_posterior = np.empty((len(WEIGHT_GRID), len(LOGIT_SCALES)))
    for row, weight in enumerate(WEIGHT_GRID):
        logits = _blend_logits(votes, scores, weight) * LOGIT_SCALES[:, None, None]
        likelihoods = np.exp(log_softmax(logits, axis=2)[:, np.arange(len(classes)), classes])
        log_prior = -(((weight - prior_mean) / PRIOR_DEVIATION) ** 2) / 2
        log_posterior[row] = np.log(likelihoods + noise).sum(axis=1) + log_prior
    posterior_mean = softmax(log_posterior).sum(axis=1) @ WEIGHT_GRID
    return float(np.interp(posterior_mean, FITTED_WEIGHTS, BLEND_WEIGHTS))


def estimate_class_fractions(probabilities: np.ndarray) -> np.ndarray:
    """Return the (K,) fraction of a sample's rows that each class wins. None is quite zero."""
    row_count, class_count = probabilities.shape
    return np.bincount(probabilities.argmax(axis=1), minlength=class_count) / row_count + 1e-3


def _blend_logits(votes: np.ndarray, scores: np.ndarray, weight: float) -> np.ndarray:
    """Return the logits in which the head's `scores` have `weight` and the `votes` the rest."""
    return weight * SCORE_SCALE * scores + (1 - weight) * np.log(votes + VOTE_FLOOR)


def _select_examples(examples: Examples, rows: np.ndarray) -> np.ndarray:
    """Return the mask of the `rows` to fit: the forest's, or all of a class that has none there."""
    classes, is_painted = examples.classes[rows], examples.is_painted[rows]
    is_selected = examples.is_fitted[rows]
    is_selected |= ~np.isin(classes, classes[is_selected])
    for is_member in (is_selected & is_painted, ~is_painted):  # so strokes never displace clicks
        is_selected[is_member] = _thin_large_classes(classes[is_member])
    return is_selected


def _thin_large_classes(classes: np.ndarray) -> np.ndarray:
    """Return a mask that limits each class to an equal part of `MAX_FITTED_EXAMPLES` rows."""
    counts = np.bincount(classes)
    class_strides = np.ceil(counts * len(counts) / MAX_FITTED_EXAMPLES).astype(int)
    ranks = np.argsort(np.argsort(classes, kind="stable"))
    return ranks % class_strides[classes] == 0


def _select_centres(classes: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Return a mask of each class's rows, evenly spaced and as many as its `fractions` sum to."""
    is_centre = fractions >= 1
    for class_index in np.unique(classes[~is_centre]):
        rows = np.flatnonzero((fractions < 1) & (classes == class_index))
        is_centre[rows] = np.diff(np.ceil(fractions[rows].cumsum()), prepend=0) > 0
    return is_centre


def _select_pseudo_labels(
    probabilities: np.ndarray, total_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return rows and classes of about `total_count` confident patches, evenly over the classes."""
    class_count = probabilities.shape[1]
    prior = estimate_class_fractions(probabilities) ** PSEUDO_LABEL_PRIOR_POWER
    probabilities = probabilities * prior
    classes = probabilities.argmax(axis=1)
    confidence = probabilities.max(axis=1) / probabilities.sum(axis=1)
    selected = []
    for class_index in np.unique(classes):
        rows = np.flatnonzero(classes == class_index)
        rows = rows[confidence[rows] >= np.quantile(confidence[rows], PSEUDO_LABEL_QUANTILE)]
        count = min(len(rows), 1 + total_count // class_count)
        selected.append(rows[np.arange(count) * len(rows) // count])
    sample_rows = np.concatenate(selected)
    return sample_rows, classes[sample_rows]

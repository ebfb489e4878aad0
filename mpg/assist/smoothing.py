"""Diffusion of class probabilities and labels over a block's patch graph."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from mpg.arrays import Columns
from mpg.assist.calibration import normalise_rows

STEP_COUNT = 15
NEIGHBOUR_WEIGHT = 0.9  # in each step; the patch's own votes get the rest
CORRECTION_GAIN = 8
MIN_CHANGED_FRACTION = 0.5  # of a click's neighbourhood, by weight; with less, it is corrected
MIN_REGION_WEIGHT = 0.2  # of a patch in a corrected region, relative to the click's best neighbour
# A clicked patch is a whole small object if it has this many voxels, and its border is so sharp
# that it gives itself this weight in a smoothing step. Its surroundings are then not corrected.
MIN_OBJECT_VOXELS, MIN_OBJECT_SELF_WEIGHT = 4, 0.5


@dataclass(frozen=True, eq=False)
class PatchLabels(Columns):
    """Holds the N examples that lie in one block."""

    patch_indices: np.ndarray
    classes: np.ndarray
    reliability: np.ndarray  # the probability that the class is not label noise
    is_click: np.ndarray
    is_painted: np.ndarray
    patch_voxel_counts: np.ndarray


def propagate_labels(
    averaging: csr_array, votes: np.ndarray, labels: PatchLabels
) -> tuple[np.ndarray, np.ndarray]:
    """Smooth (P, K) `votes` by the (P, P) matrix `averaging`, with the `labels` as sources.

    Returns unnormalised (P, K) probabilities, and the (P,) mask of the corrected patches: the
    surroundings of the clicks that the votes contradict, which take the clicked class.
    """
    patch_indices, counts = labels.patch_indices, np.zeros_like(votes)
    np.add.at(counts, (patch_indices, labels.classes), 1)
    targets = normalise_rows(counts[patch_indices])

    # A click is amplified as far as its neighbourhood disagrees, unless it is probably label noise.
    neighbourhoods = averaging[patch_indices] @ averaging  # (N, P); each row sums to 1
    agreement = np.einsum("nk,nk->n", neighbourhoods @ votes, targets)[:, None]
    reliability, gain = labels.reliability[:, None], 1 + CORRECTION_GAIN * (1 - agreement) ** 2
    sources = reliability * targets * gain + (1 - reliability) * votes[patch_indices]
    # A stroke does not diffuse, since it ends where the user saw its class end.
    is_source = ~labels.is_painted
    source_patches, sources = patch_indices[is_source], sources[is_source]
    step_matrix, smoothed = averaging * np.float32(NEIGHBOUR_WEIGHT), votes.copy()
    unary_term = (1 - NEIGHBOUR_WEIGHT) * votes
    for _ in range(STEP_COUNT):
        smoothed[source_patches] = sources
        smoothed = step_matrix @ smoothed
        smoothed += unary_term
    smoothed[patch_indices] = targets

    is_object = averaging.diagonal()[patch_indices] >= MIN_OBJECT_SELF_WEIGHT
    is_object &= labels.patch_voxel_counts >= MIN_OBJECT_VOXELS
    clicks = np.flatnonzero(labels.is_click & is_source & ~is_object)
    patches, classes = _find_corrections(neighbourhoods[clicks], labels[clicks], smoothed, counts)
    is_corrected = np.zeros(len(votes), bool)
    smoothed[patches], is_corrected[patches] = np.eye(votes.shape[1])[classes], True
    return smoothed, is_corrected


def _find_corrections(
    neighbourhoods: csr_array, clicks: PatchLabels, smoothed: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the patches around the `clicks` that diffusion leaves isolated, and their classes.

    That happens where the clicked patch is too small to outweigh confident neighbours, or where
    the click is taken for label noise. The user expects a visible change all the same. A patch is
    left alone if it has another class in the (P, K) example `counts`, or nearer clicks do.
    """
    entries = neighbourhoods.tocoo()
    rows, patches, classes = entries.row, entries.col, clicks.classes[entries.row]
    is_clicked = patches == clicks.patch_indices[rows]
    weights = entries.data * ~is_clicked
    is_changed = smoothed[patches].argmax(axis=1) == classes
    is_isolated = np.bincount(rows, weights * (is_changed - MIN_CHANGED_FRACTION)) < 0
    max_weights = np.zeros(len(clicks), weights.dtype)
    np.maximum.at(max_weights, rows, weights)
    is_near = is_clicked | (weights >= MIN_REGION_WEIGHT * max_weights[rows])
    class_weights = np.zeros_like(smoothed)
    np.add.at(class_weights, (patches, classes), entries.data)
    is_free = is_clicked | (class_weights[patches].argmax(axis=1) == classes)
    is_free &= counts[patches].sum(axis=1) == counts[patches, classes]
    is_selected = is_isolated[rows] & is_near & is_free
    return patches[is_selected], classes[is_selected]

"""Training batches: random crops of the blocks, each augmented into two views."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial import cKDTree
from torch import Tensor

from mpg.method.block_inputs import BlockInputs
from mpg.method.cpcm import UNLABELLED
from mpg.method.crops import CropIndex
from mpg.method.gpu_batches import measure_free_bytes
from mpg.method.inputs import Encoding, encode_inputs
from mpg.method.label_trust import compute_class_trust
from mpg.method.network_pass import NetworkPass
from mpg.method.plf import TeacherPrediction
from mpg.method.recipes import Recipe
from mpg.method.views import NO_CELL, create_masked_view, create_training_view
from mpg.sparse import Engine

STORAGE_FRACTION = 0.25  # of a GPU's free memory; larger training data stays on the host
VOXELS_PER_ANCHOR = 12_000
DENSE_SAMPLING_BONUS = 2  # what a dense label adds to the weight of 1 with which a voxel is sampled


@dataclass(frozen=True, eq=False)
class TrainingBlock:
    """The inputs and targets of V voxels in P patches, for K classes indexed from 0."""

    inputs: BlockInputs
    labels: np.ndarray  # (V,) int16: the index of the user's class, or UNLABELLED
    seeds: np.ndarray  # (P, K) float32: the preview's soft targets, each row times its weight
    # (V,) int16, like `labels`, which holds only clicks and a sample of each stroke. None if empty.
    dense_labels: np.ndarray | None = None

    def count_dense_labels(self) -> np.ndarray:
        """Return the (K,) number of voxels with a dense label of each class."""
        labels = self.labels[:0] if self.dense_labels is None else self.dense_labels
        return np.bincount(labels[labels != UNLABELLED], minlength=self.seeds.shape[1])

    def merge_labels(self) -> np.ndarray:
        """Return the (V,) `labels`, with the dense label of each voxel that has no other."""
        if self.dense_labels is None:
            return self.labels
        return np.where(self.labels == UNLABELLED, self.dense_labels, self.labels)

    def limit_voxels(self, voxel_count: int) -> "TrainingBlock":
        """Return a copy with about `voxel_count` voxels, nearest to labels and random anchors."""
        positions, voxel_indices = self.inputs.positions, np.arange(len(self.inputs))
        if voxel_count < len(voxel_indices):
            random_count = 1 + voxel_count // VOXELS_PER_ANCHOR
            random_anchors = np.random.default_rng(0).choice(voxel_indices, random_count)
            anchors = np.append(np.flatnonzero(self.labels != UNLABELLED), random_anchors)
            distances, _ = cKDTree(positions[anchors]).query(positions)
            max_distance = np.partition(distances, voxel_count)[voxel_count]
            voxel_indices = np.flatnonzero(distances <= max_distance)
        inputs, patch_indices = self.inputs.select_voxels(voxel_indices)
        dense_labels = None if self.dense_labels is None else self.dense_labels[voxel_indices]
        return TrainingBlock(
            inputs, self.labels[voxel_indices], self.seeds[patch_indices], dense_labels
        )


def measure_class_trust(blocks: Sequence[TrainingBlock]) -> np.ndarray:
    """Return the (K,) trust that the dense labels of `blocks` give each class."""
    return compute_class_trust(np.sum([block.count_dense_labels() for block in blocks], axis=0))


@dataclass(frozen=True, eq=False)
class Batch:
    """The views of several crops, and the targets of the N voxels in both, for K classes.

    All tensors are on the engine's device. They include every index that depends on the data, so
    the loss is computed without waiting for that device.
    """

    passes: list[NetworkPass]  # one for each of the two views, or one for both
    masked_pass: NetworkPass | None
    masked_rows: Tensor  # the voxels that the masked view has not dropped
    examples: Tensor  # (N,) the labels of clicks and of a sample of each stroke
    labels: Tensor  # (N,) the examples and the dense labels
    labelled_rows: Tensor  # where `labels` is not UNLABELLED
    seeds: Tensor  # (N, K)
    has_labels: Tensor  # (K,) bool, over all blocks: a class may have only seed targets
    class_trust: Tensor | None  # (K,) over all blocks, or None if none has dense labels
    teacher_prediction: TeacherPrediction | None  # if it is cached


class BatchSampler:
    """Samples random batches from training blocks, which it keeps on the device if they fit.

    Every other crop contains a label of a uniformly drawn class, so rare classes occur often.
    """

    def __init__(
        self,
        blocks: Sequence[TrainingBlock],
        encoding: Encoding,
        recipe: Recipe,
        seed: Sequence[int],
        engine: Engine,
    ) -> None:
        self.recipe = recipe  # replaced when the batch is sized to a GPU
        self._engine, self._rng = engine, np.random.default_rng(seed)
        self._storage = storage = _select_storage_device(blocks, encoding, engine.device)
        self._crop_index = CropIndex([block.inputs.positions for block in blocks], storage)
        self._inputs = encode_inputs(encoding, [block.inputs for block in blocks], storage)
        examples = np.concatenate([block.labels for block in blocks])
        labels = np.concatenate([block.merge_labels() for block in blocks])
        seeds = np.concatenate([block.seeds for block in blocks])
        self._examples, self._labels, self._seeds = (
            torch.from_numpy(values).to(storage) for values in (examples, labels, seeds)
        )
        self._teacher_prediction: TeacherPrediction | None = None

        labelled_voxels = np.flatnonzero(examples != UNLABELLED)
        self._anchors = labelled_voxels[examples[labelled_voxels].argsort(kind="stable")]
        class_counts = np.bincount(examples[labelled_voxels], minlength=seeds.shape[1])
        self._anchor_starts = np.unique(np.cumsum([0, *class_counts]))
        block_sizes = np.array([len(block.inputs) for block in blocks])
        self._block_starts = np.cumsum([0, *block_sizes])
        dense_counts = np.array([block.count_dense_labels().sum() for block in blocks])
        block_weights = block_sizes + DENSE_SAMPLING_BONUS * dense_counts
        self._block_probabilities = block_weights / block_weights.sum()

        self._has_labels, self._appearance_channels, class_trust = (
            torch.from_numpy(values).to(engine.device)
            for values in (
                class_counts > 0,
                encoding.appearance_channels,
                measure_class_trust(blocks),
            )
        )
        self._class_trust = class_trust if dense_counts.any() else None

    def cache_teacher(self, block_predictions: Iterable[TeacherPrediction]) -> None:
        """Give later batches these predictions, one for all the voxels of each block."""
        rows = [[column.cpu() for column in prediction] for prediction in block_predictions]
        self._teacher_prediction = TeacherPrediction._make(
            torch.cat(parts).to(self._storage) for parts in zip(*rows)
        )

    def sample_batch(self, *, masked: bool) -> Batch:
        """Return a batch of `recipe.crop_count` crops, with a masked view if `masked` is true."""
        rng, recipe, engine = self._rng, self.recipe, self._engine
        crops = self._crop_index.sample_crops(self._sample_anchors(), recipe.voxels_per_crop, rng)
        positions = self._select_rows(self._crop_index.positions, crops.voxel_indices)
        inputs = self._inputs.select_voxels(crops.voxel_indices.flatten()).to(engine.device)
        is_example = self._select_rows(self._examples, crops.voxel_indices) != UNLABELLED
        views = first_view, second_view = [
            create_training_view(
                positions, inputs, is_example, self._appearance_channels, recipe, rng
            )
            for _ in range(2)
        ]
        is_paired = (first_view.cell_of_voxel != NO_CELL) & (second_view.cell_of_voxel != NO_CELL)
        paired_rows = _list_rows(is_paired & ~crops.is_padding.to(engine.device))
        view_groups = [views] if recipe.allows_shortcuts else [[first_view], [second_view]]
        passes = [NetworkPass(group, paired_rows, engine) for group in view_groups]
        masked_pass, masked_rows = None, paired_rows[:0]
        if masked:
            masked_view = create_masked_view(second_view, recipe.mask_divisions, rng)
            masked_rows = _list_rows(masked_view.cell_of_voxel.flatten()[paired_rows] != NO_CELL)
            masked_pass = NetworkPass([masked_view], paired_rows[masked_rows], engine)

        voxels = crops.voxel_indices.flatten()[paired_rows.to(self._storage)]
        labels = self._select_rows(self._labels, voxels).long()
        teacher_prediction = self._teacher_prediction and TeacherPrediction._make(
            self._select_rows(column, voxels) for column in self._teacher_prediction
        )
        return Batch(
            passes=passes,
            masked_pass=masked_pass,
            masked_rows=masked_rows,
            examples=self._select_rows(self._examples, voxels).long(),
            labels=labels,
            labelled_rows=_list_rows(labels != UNLABELLED),
            seeds=self._select_rows(self._seeds, self._inputs.patch_of_voxel[voxels]),
            has_labels=self._has_labels,
            class_trust=self._class_trust,
            teacher_prediction=teacher_prediction,
        )

    def _sample_anchors(self) -> np.ndarray:
        """Return a random voxel index for each crop. Those of even crops are labelled."""
        rng, crop_count = self._rng, self.recipe.crop_count
        blocks = rng.choice(len(self._block_probabilities), crop_count, p=self._block_probabilities)
        anchors = rng.integers(self._block_starts[blocks], self._block_starts[blocks + 1])
        if len(self._anchors):
            starts = self._anchor_starts
            classes = rng.integers(len(starts) - 1, size=len(anchors[::2]))
            anchors[::2] = self._anchors[rng.integers(starts[classes], starts[classes + 1])]
        return anchors

    def _select_rows(self, stored: Tensor, indices: Tensor) -> Tensor:
        """Return the rows `indices` of a `stored` tensor, on the engine's device."""
        rows = stored.index_select(0, indices.flatten()).unflatten(0, indices.shape)
        return rows.to(self._engine.device)


def _list_rows(mask: Tensor) -> Tensor:
    """Return the indices at which the flattened `mask` is true. This waits for the device."""
    return mask.flatten().nonzero()[:, 0]


def _select_storage_device(
    blocks: Sequence[TrainingBlock], encoding: Encoding, device: torch.device
) -> torch.device:
    """Return `device`, or the CPU if `blocks` would exceed `STORAGE_FRACTION` of its memory."""
    # An upper bound: float16 inputs for every voxel, and its position, indices and labels.
    byte_count = sum(len(block.inputs) for block in blocks) * (2 * encoding.channel_count + 64)
    if device.type == "cuda" and byte_count > STORAGE_FRACTION * measure_free_bytes(device):
        return torch.device("cpu")
    return device

"""The encoding of voxel and patch features as network inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from mpg.geometry.voxels import (
    APPEARANCE_CHANNELS,
    COLOUR_CHANNELS,
    INTENSITY_CHANNEL,
    OPPONENT_FROM_RGB,
)
from mpg.method.block_inputs import BlockInputs

RGB_FROM_OPPONENT = np.linalg.inv(OPPONENT_FROM_RGB)
PATCH_COMPONENTS, IMAGE_COMPONENTS = 48, 32
FIT_SAMPLE_SIZE = 8000  # voxels
MAX_Z_SCORE = 4  # standard deviations
FALLBACK_INPUT_VALUE = 0.25


@dataclass(frozen=True, eq=False)
class Encoding:
    """Affine maps from a voxel's F features to C inputs, and from its patch's to D + I more.

    A patch has G geometric features and E image features. Zero is the neutral input: masked
    voxels and missing attributes are encoded as zero.
    """

    voxel_centre: np.ndarray  # (F,)
    voxel_matrix: np.ndarray  # (F, C)
    patch_centre: np.ndarray  # (G,)
    patch_scale: np.ndarray  # (G,)
    patch_matrix: np.ndarray  # (G, D)
    # Both are empty for a network that reads no image features.
    image_centre: np.ndarray = field(default_factory=lambda: np.zeros(0))  # (E,)
    image_matrix: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))  # (E, I)

    def __post_init__(self) -> None:
        for name, values in vars(self).items():
            object.__setattr__(self, name, np.ascontiguousarray(values, np.float32))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays under their names in model files."""
        arrays = {
            "voxel_centre": self.voxel_centre,
            "voxel_matrix": self.voxel_matrix,
            "patch_centre": self.patch_centre,
            "patch_scale": self.patch_scale,
            "patch_matrix": self.patch_matrix,
        }
        if self.uses_images:
            arrays |= {"image_centre": self.image_centre, "image_matrix": self.image_matrix}
        return arrays

    @classmethod
    def from_arrays(cls, stored: dict[str, np.ndarray]) -> Self:
        """Construct an encoding from the arrays that `to_arrays` returns."""
        return cls(
            voxel_centre=stored["voxel_centre"],
            voxel_matrix=stored["voxel_matrix"],
            patch_centre=stored["patch_centre"],
            patch_scale=stored["patch_scale"],
            patch_matrix=stored["patch_matrix"],
            image_centre=stored.get("image_centre", np.zeros(0)),
            image_matrix=stored.get("image_matrix", np.zeros((0, 0))),
        )

    @classmethod
    def from_colour(cls, blocks: Sequence[BlockInputs]) -> Self:
        """Return the papers' encoding, RGB / 255 - 0.5, with no patch inputs.

        If no block has colour, intensity is encoded as grey.
        """
        feature_count = len(blocks[0].has_feature)
        patch_feature_count = len(blocks[0].has_patch_feature)
        centre, matrix = np.zeros(feature_count), np.zeros((feature_count, 3))
        if any(block.has_feature[COLOUR_CHANNELS].any() for block in blocks):
            centre[COLOUR_CHANNELS] = np.full(3, 0.5) @ OPPONENT_FROM_RGB
            matrix[COLOUR_CHANNELS] = RGB_FROM_OPPONENT
        else:
            centre[INTENSITY_CHANNEL], matrix[INTENSITY_CHANNEL] = 0.5, 1
        return cls(
            voxel_centre=centre,
            voxel_matrix=matrix,
            patch_centre=np.zeros(patch_feature_count),
            patch_scale=np.ones(patch_feature_count),
            patch_matrix=np.zeros((patch_feature_count, 0)),
        )

    @classmethod
    def from_features(cls, blocks: Sequence[BlockInputs]) -> Self:
        """Fit an encoding that standardises voxel features and reduces patch features by PCA."""
        stride = 1 + sum(map(len, blocks)) // FIT_SAMPLE_SIZE
        voxel_sample = np.concatenate(
            [block.features[::stride] for block in blocks], dtype=np.float32
        )
        patch_sample = np.concatenate(
            [block.patch_features[block.patch_of_voxel[::stride]] for block in blocks],
            dtype=np.float32,
        )
        voxel_std = voxel_sample.std(axis=0)
        patch_centre, patch_scale = patch_sample.mean(axis=0), patch_sample.std(axis=0) + 20
        z_scores = ((patch_sample - patch_centre) / patch_scale).clip(-MAX_Z_SCORE, MAX_Z_SCORE)
        image_centre, image_matrix = _fit_image_encoding(blocks, stride)
        return cls(
            voxel_centre=voxel_sample.mean(axis=0),
            voxel_matrix=np.diag((voxel_std > 1e-3) / voxel_std.clip(0.02)),
            patch_centre=patch_centre,
            patch_scale=patch_scale,
            patch_matrix=_compute_whitening(z_scores, PATCH_COMPONENTS),
            image_centre=image_centre,
            image_matrix=image_matrix,
        )

    @property
    def uses_images(self) -> bool:
        """Whether any input comes from image features."""
        return bool(self.image_matrix.size)

    @property
    def channel_count(self) -> int:
        """The number of network inputs, C + D + I."""
        matrices = (self.voxel_matrix, self.patch_matrix, self.image_matrix)
        return sum(matrix.shape[1] for matrix in matrices)

    @property
    def used_appearance_features(self) -> set[int]:
        """The indices, within `APPEARANCE_CHANNELS`, of the features that affect any input."""
        return set(np.flatnonzero(self.voxel_matrix[APPEARANCE_CHANNELS].any(axis=1)).tolist())

    @property
    def appearance_channels(self) -> np.ndarray:
        """The indices of the inputs that depend on the voxel's own colour or intensity."""
        return np.flatnonzero(self.voxel_matrix[APPEARANCE_CHANNELS].any(axis=0))


def _compute_whitening(centred_rows: np.ndarray, count: int) -> np.ndarray:
    """Return the matrix that maps rows to `count` principal components of about unit variance."""
    variances, axes = np.linalg.eigh(centred_rows.T @ centred_rows / len(centred_rows))
    return (axes / np.sqrt(variances.clip(0) + 0.1))[:, -count:]


def _fit_image_encoding(
    blocks: Sequence[BlockInputs], stride: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre and whitening of the image features of every `stride`-th voxel."""
    samples = [
        block.image_features[block.patch_of_voxel[::stride]]
        for block in blocks
        if block.image_features is not None
    ]
    if not samples:
        return np.zeros(0), np.zeros((0, 0))
    sample = np.concatenate(samples, dtype=np.float32)
    return sample.mean(axis=0), _compute_whitening(sample - sample.mean(axis=0), IMAGE_COMPONENTS)


class EncodedInputs(NamedTuple):
    """The network inputs of V voxels, in float16. Those of a patch are stored once."""

    voxel_inputs: Tensor  # (V, C)
    patch_inputs: Tensor  # (P, D + I)
    patch_of_voxel: Tensor  # (V,)

    def select_voxels(self, voxel_indices: Tensor) -> Tensor:
        """Return the (N, C + D + I) inputs of N voxels."""
        patch_inputs = self.patch_inputs.index_select(0, self.patch_of_voxel[voxel_indices])
        return torch.cat([self.voxel_inputs.index_select(0, voxel_indices), patch_inputs], dim=1)


def encode_inputs(
    encoding: Encoding, blocks: Sequence[BlockInputs], device: torch.device
) -> EncodedInputs:
    """Return the inputs of the concatenated `blocks`, computed and stored on `device`."""
    patch_starts = np.cumsum([0, *(len(block.patch_features) for block in blocks)]).tolist()
    patch_of_voxel = np.concatenate(
        [block.patch_of_voxel + start for block, start in zip(blocks, patch_starts)]
    )
    return EncodedInputs(
        torch.cat([_encode_voxels(encoding, block, device) for block in blocks]),
        torch.cat([_encode_patches(encoding, block, device) for block in blocks]),
        torch.from_numpy(patch_of_voxel).to(device),
    )


def _encode_voxels(encoding: Encoding, block: BlockInputs, device: torch.device) -> Tensor:
    """Return the (V, C) float16 inputs that come from each voxel's own features."""
    masked_matrix = encoding.voxel_matrix * block.has_feature[:, None]
    features, centre, matrix = _copy_to_device(
        device, block.features[:], encoding.voxel_centre, masked_matrix
    )
    # Convolutions of all-zero inputs are zero, so they would not even encode occupancy.
    offset = 0 if masked_matrix.any() else FALLBACK_INPUT_VALUE
    limit = torch.finfo(torch.float16).max
    return (features.sub_(centre) @ matrix).add_(offset).clamp_(-limit, limit).half()


def _encode_patches(encoding: Encoding, block: BlockInputs, device: torch.device) -> Tensor:
    """Return the (P, D + I) float16 inputs that come from each patch's features."""
    masked_matrix = encoding.patch_matrix * block.has_patch_feature[:, None]
    features, centre, scale, matrix = _copy_to_device(
        device, block.patch_features[:], encoding.patch_centre, encoding.patch_scale, masked_matrix
    )
    inputs = features.sub_(centre).div_(scale).clamp_(-MAX_Z_SCORE, MAX_Z_SCORE) @ matrix
    image_inputs = inputs.new_zeros((len(inputs), encoding.image_matrix.shape[1]))
    if encoding.uses_images and block.image_features is not None:
        features, centre, matrix = _copy_to_device(
            device, block.image_features, encoding.image_centre, encoding.image_matrix
        )
        image_inputs = (features.sub_(centre) @ matrix).clamp_(-MAX_Z_SCORE, MAX_Z_SCORE)
    return torch.cat([inputs, image_inputs], dim=1).half()


def _copy_to_device(device: torch.device, *arrays: np.ndarray) -> list[Tensor]:
    """Return float32 copies of `arrays`, which may be read-only, on `device`."""
    return [torch.tensor(array).to(device).float() for array in arrays]

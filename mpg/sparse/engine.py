"""The interface between a network and an engine, with MinkowskiEngine's conventions."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

# The 27 (batch, x, y, z) offsets from a voxel to its neighbours, in a kernel's order.
NEIGHBOUR_OFFSETS = [(0, x, y, z) for z, y, x in itertools.product((-1, 0, 1), repeat=3)]
DUPLICATE_VOXEL_MESSAGE = "Two rows of coordinates are equal. Remove the duplicate voxels."


class Stencil(NamedTuple):
    """The input level, output level and kernel size of a convolution.

    Level 0 is the finest, and each further level halves the resolution. `size` is 1 or 3 within a
    level, and 2 between adjacent levels. A kernel has the shape (size³, in channels, out channels),
    with x varying fastest among its offsets.
    """

    source: int
    target: int
    size: int

    @property
    def volume(self) -> int:
        """The number of kernel offsets."""
        return self.size**3

    @property
    def reversed(self) -> "Stencil":
        """The stencil of the backward pass, with source and target exchanged."""
        return Stencil(self.target, self.source, self.size)

    @property
    def is_mirrored(self) -> bool:
        """Whether `reversed` uses the kernel's offsets in the opposite order."""
        return self.source == self.target


class Grid(ABC):
    """A batch of voxels at every level, with kernel maps that all passes over it reuse.

    Between `to_engine_layout` and `from_engine_layout`, features are in the engine's own row order
    and precision.
    """

    def __init__(self, coordinates: Tensor, dtype: torch.dtype) -> None:
        self.voxel_count = len(coordinates)
        self.dtype = dtype

    def to_engine_layout(self, features: Tensor) -> Tensor:
        """Convert (N, C) `features` from the coordinates' row order to the engine's layout."""
        return features.to(self.dtype)

    def from_engine_layout(self, features: Tensor) -> Tensor:
        """Convert level-0 `features` to float32, in the coordinates' row order."""
        return features.float()

    @abstractmethod
    def convolve(self, features: Tensor, kernel: Tensor, stencil: Stencil) -> Tensor:
        """Return out[u] = Σ features[u + offset k] @ kernel[k], where absent voxels are zero."""

    def apply_layer(
        self,
        features: Tensor,
        kernel: Tensor,
        stencil: Stencil,
        norm: nn.BatchNorm1d,
        residual: Tensor | None,
        relu: bool,
    ) -> Tensor:
        """Apply convolution, batch norm, `residual` addition and ReLU, which an engine may fuse."""
        features = self.convolve(features, kernel, stencil)
        features = functional.batch_norm(
            features,
            norm.running_mean,
            norm.running_var,
            norm.weight,
            norm.bias,
            uses_batch_statistics(norm, len(features)),
            norm.momentum or 0.0,
            norm.eps,
        )
        if residual is not None:
            features += residual
        return features.relu_() if relu else features


def check_operands(features: Tensor, kernel: Tensor, stencil: Stencil, source_count: int) -> None:
    """Raise `ValueError` unless the shapes match `stencil` and its `source_count` voxels.

    Compiled kernels do not check array bounds.
    """
    offset_count, in_channels, _ = kernel.shape
    if features.shape != (source_count, in_channels) or offset_count != stencil.volume:
        raise ValueError(
            f"Expected features of shape {source_count, in_channels} and {stencil.volume} kernel "
            f"offsets; got {tuple(features.shape)} and {offset_count}."
        )


def uses_batch_statistics(norm: nn.BatchNorm1d, voxel_count: int) -> bool:
    """Return whether `norm` uses the batch's statistics, and not its running ones.

    A single voxel has no variance, so it uses the running statistics even in training.
    """
    return norm.training and voxel_count > 1


@dataclass(frozen=True)
class Engine:
    """An implementation of sparse convolution, on one device and at one precision."""

    name: str
    device: torch.device
    dtype: torch.dtype
    grid_type: Callable[[Tensor, torch.dtype], Grid]
    notice: str | None = None  # why an installed GPU is not used

    @property
    def description(self) -> str:
        """A summary for display, such as "CPU, 2 threads (numba, bf16)"."""
        if self.device.type == "cuda":
            hardware = torch.cuda.get_device_name(self.device)
        elif self.device.type == "mps":
            hardware = "Apple GPU"
        else:
            thread_count = torch.get_num_threads()
            hardware = f"CPU, {thread_count} thread{'s' * (thread_count > 1)}"
        return f"{hardware} ({self.name}, {'bf16' if self.dtype == torch.bfloat16 else 'fp32'})"

    def grid(self, coordinates: Tensor) -> Grid:
        """Return the `Grid` of (N, 4) distinct integer `coordinates`: batch, x, y and z.

        Rows may be in any order, and values of any sign. Raises `ValueError` if they are invalid.
        """
        if coordinates.shape[1:] != (4,) or not len(coordinates) or coordinates.is_floating_point():
            raise ValueError(
                "coordinates must be one or more integer rows of batch, x, y, z; got "
                f"{coordinates.dtype} of shape {tuple(coordinates.shape)}."
            )
        return self.grid_type(coordinates.to(self.device, torch.int32).contiguous(), self.dtype)

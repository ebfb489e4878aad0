"""The block sizes and launches of the convolution and normalisation kernels.

All tensors must be contiguous, and on the current GPU.
"""

from functools import cache

import torch
from torch import Tensor, nn

from mpg.sparse.engine import uses_batch_statistics
from mpg.sparse.fused_grid import Normaliser, NormGradients
from mpg.sparse.gpu import kernels, norm_kernels
from mpg.sparse.gpu.maps import TILE_ROWS, Pairs, Tiles

_PROGRAMS = 1024  # A reduction is split into about this many programs,
_PAIRS_PER_PART = 1024  # if each then has enough work.
_NORM_BLOCK_VALUES = 4096


def convolve(
    features: Tensor,
    kernel: Tensor,
    tiles: Tiles,
    moments: Tensor | None = None,
    *,
    is_backward: bool = False,
    is_mirrored: bool = False,
) -> Tensor:
    """Return the (targets, channels) output of `kernels.convolve`, which documents the rest."""
    row_count, channel_count = tiles.targets.shape[0], kernel.shape[1 if is_backward else 2]
    output = features.new_empty((row_count, channel_count))
    constants = get_convolve_constants(features.shape[1], channel_count, features.dtype)
    launch_grid = -(-row_count // TILE_ROWS), -(-channel_count // constants["WIDTH"])
    operands = features, kernel, output, moments, *tiles, row_count
    kernels.convolve[launch_grid](*operands, is_backward, is_mirrored, kernel.shape[0], **constants)
    return output


def compute_kernel_gradient(features: Tensor, gradient: Tensor, pairs: Pairs) -> Tensor:
    """Return the (offsets, in channels, out channels) float32 gradient of a kernel."""
    offset_count, capacity = pairs.sources.shape
    in_channels, out_channels = features.shape[1], gradient.shape[1]
    constants = get_outer_product_constants(in_channels, out_channels, features.dtype)
    block_count = -(-in_channels // constants["HEIGHT"]) * -(-out_channels // constants["WIDTH"])
    part_count = min(-(-_PROGRAMS // (block_count * offset_count)), -(-capacity // _PAIRS_PER_PART))
    sums = features.new_empty(
        (part_count, offset_count, in_channels, out_channels), dtype=torch.float32
    )
    launch_grid = block_count, offset_count, part_count
    kernels.sum_outer_products[launch_grid](features, gradient, sums, *pairs, capacity, **constants)
    return sums.sum(dim=0)


class TritonNormaliser(Normaliser):
    """Launches `norm_kernels`, on the `statistics` that the convolution began."""

    def __init__(
        self, norm: nn.BatchNorm1d, statistics: Tensor, row_count: int, relu: bool
    ) -> None:
        self._norm, self._statistics, self._relu = norm, statistics, relu
        self._uses_batch = uses_batch_statistics(norm, row_count)
        self._constants = get_norm_constants(norm.num_features)
        self._row_count, self._block_count = row_count, -(-row_count // self._constants["ROWS"])

    def forward(self, features: Tensor, residual: Tensor | None, output: Tensor) -> None:
        """Write the normalised `features` to `output`, and complete the statistics."""
        norm = self._norm
        norm_kernels.normalise_rows[(self._block_count,)](
            *(features, residual, output, self._statistics),
            *(norm.weight, norm.bias, norm.running_mean, norm.running_var),
            *(float(norm.momentum or 0), norm.eps, self._row_count, self._uses_batch, self._relu),
            **self._constants,
        )

    def backward(
        self, gradient: Tensor, features: Tensor, relu_output: Tensor | None, has_residual: bool
    ) -> NormGradients:
        """Sum the parameters' gradients with one kernel, and write the rows' with another."""
        row_count, block_count, constants = self._row_count, self._block_count, self._constants
        sums = self._statistics.new_zeros((2, features.shape[1]))
        operands = gradient, features, relu_output, self._statistics, sums
        program_count = min(block_count, _PROGRAMS)
        norm_kernels.sum_gradients[(program_count,)](*operands, row_count, **constants)
        outputs = torch.empty_like(features), torch.empty_like(features) if has_residual else None
        row_weight = self._uses_batch / row_count
        norm_kernels.propagate_gradients[(block_count,)](
            *operands, self._norm.weight, *outputs, row_weight, row_count, **constants
        )
        weight_gradient, bias_gradient = sums.unbind()
        return outputs[0], weight_gradient, bias_gradient, outputs[1]


@cache
def get_convolve_constants(in_channels: int, out_channels: int, dtype: torch.dtype) -> dict:
    """Return the channel counts, block sizes and launch options of `kernels.convolve`."""
    return {
        "INPUTS": in_channels,
        "OUTPUTS": out_channels,
        "ROWS": TILE_ROWS,
        # This limit keeps three pipeline stages within the 64 kB of shared memory that any GPU has.
        "DEPTH": _choose_block_size(in_channels, 64 // dtype.itemsize),
        "WIDTH": _choose_block_size(out_channels, 256 // dtype.itemsize),
    }


@cache
def get_outer_product_constants(in_channels: int, out_channels: int, dtype: torch.dtype) -> dict:
    """Return the channel counts, block sizes and launch options of `kernels.sum_outer_products`."""
    return {
        "INPUTS": in_channels,
        "OUTPUTS": out_channels,
        "HEIGHT": _choose_block_size(in_channels, 256 // dtype.itemsize),
        "DEPTH": 32,
        "WIDTH": _choose_block_size(out_channels, 256 // dtype.itemsize),
    }


@cache
def get_norm_constants(channel_count: int) -> dict:
    """Return the channel count and block sizes of the normalisation kernels."""
    width = _choose_block_size(channel_count)
    return {"CHANNELS": channel_count, "ROWS": max(1, _NORM_BLOCK_VALUES // width), "WIDTH": width}


def _choose_block_size(channel_count: int, limit: int = 2**20) -> int:
    """Return the smallest power of two that covers `channel_count`, from 16 to `limit`."""
    return min(max(1 << (channel_count - 1).bit_length(), 16), limit)  # tl.dot needs at least 16.

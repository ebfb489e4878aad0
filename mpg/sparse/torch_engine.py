"""The engine that runs on any torch device: gather, multiply and scatter for each offset."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mpg.sparse.engine import Grid, Stencil
from mpg.sparse.maps import Pyramid

Pairs = list[tuple[Tensor, Tensor]]  # For each offset, the source rows and their target rows.


class TorchGrid(Grid):
    """A `Grid` that uses only standard torch operations."""

    def __init__(self, coordinates: Tensor, dtype: torch.dtype) -> None:
        super().__init__(coordinates, dtype)
        self._pyramid = Pyramid(coordinates)
        self._pairs: dict[Stencil, Pairs] = {}

    def convolve(self, features: Tensor, kernel: Tensor, stencil: Stencil) -> Tensor:
        """Convolve `features`, with the pairs of `stencil` computed on first use."""
        kernel = kernel.to(features.dtype)
        if stencil.size == 1:
            return features @ kernel[0]
        table = self._pyramid.get_table(stencil)
        if stencil not in self._pairs:
            self._pairs[stencil] = _list_pairs(table)
        return _Convolution.apply(features, kernel, self._pairs[stencil], table.shape[1])


def _list_pairs(table: Tensor) -> Pairs:
    """Convert a stencil's `table` to the source rows and target rows of each offset."""
    is_present = table >= 0
    offsets, targets = is_present.nonzero(as_tuple=True)
    counts = is_present.sum(dim=1).tolist()
    sources = table[offsets, targets].long()
    return list(zip(sources.split(counts), targets.contiguous().split(counts)))


class _Convolution(torch.autograd.Function):
    """A sparse convolution whose backward pass gathers the inputs again.

    Autograd would otherwise keep a copy of the input for each offset.
    """

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, kernel: Tensor, pairs: Pairs, target_count: int
    ) -> Tensor:
        """Return the (`target_count`, out channels) output, accumulated in float32."""
        ctx.save_for_backward(features, kernel)
        ctx.pairs = pairs
        output = features.new_zeros((target_count, kernel.shape[2]), dtype=torch.float32)
        for (sources, targets), matrix in zip(pairs, kernel):
            output.index_add_(0, targets, (features.index_select(0, sources) @ matrix).float())
        return output.to(features.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the features and the kernel."""
        features, kernel = ctx.saved_tensors
        feature_gradient = None
        if ctx.needs_input_grad[0]:
            feature_gradient = torch.zeros_like(features, dtype=torch.float32)
        kernel_gradient = torch.empty_like(kernel)
        for offset, (sources, targets) in enumerate(ctx.pairs):
            target_gradient = gradient.index_select(0, targets)
            torch.mm(
                features.index_select(0, sources).T, target_gradient, out=kernel_gradient[offset]
            )
            if feature_gradient is not None:
                feature_gradient.index_add_(
                    0, sources, (target_gradient @ kernel[offset].T).float()
                )
        return feature_gradient, kernel_gradient, None, None

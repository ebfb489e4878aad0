"""What the engines with kernels of their own share: operand checks, and the autograd nodes."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from mpg.sparse.engine import Stencil, check_operands
from mpg.sparse.permuted_grid import PermutedGrid

NormGradients = tuple[Tensor, Tensor, Tensor, Tensor | None]


class Normaliser(ABC):
    """One application of a batch norm, followed by a residual addition and an optional ReLU."""

    @abstractmethod
    def __init__(self, norm: nn.BatchNorm1d, moments: Any, row_count: int, relu: bool) -> None:
        """Prepare for `row_count` rows, whose `moments` come from the engine's convolution."""

    @abstractmethod
    def forward(self, features: Tensor, residual: Tensor | None, output: Tensor) -> None:
        """Write the result to `output`, which may be `features` itself."""

    @abstractmethod
    def backward(
        self, gradient: Tensor, features: Tensor, relu_output: Tensor | None, has_residual: bool
    ) -> NormGradients:
        """Return the gradients of the features, the weight, the bias and the residual."""


class FusedGrid(PermutedGrid):
    """A `Grid` whose convolution also sums the batch statistics, so that a layer takes two passes.

    Its abstract methods get contiguous tensors of valid shapes, and run outside autograd.
    """

    channel_multiple = 1  # Channels are zero-padded to a multiple of this.
    kernel_dtype: torch.dtype
    normaliser_type: type[Normaliser]

    @abstractmethod
    def count_voxels(self, level: int) -> int:
        """Return the number of voxels of `level`."""

    @abstractmethod
    def run_convolution(self, features: Tensor, kernel: Tensor, stencil: Stencil) -> tuple:
        """Return the convolved `features`, and their moments for `normaliser_type`."""

    @abstractmethod
    def compute_input_gradient(self, gradient: Tensor, kernel: Tensor, stencil: Stencil) -> Tensor:
        """Return the gradient of a convolution's features, from its output's `gradient`."""

    @abstractmethod
    def compute_kernel_gradient(self, inputs: Tensor, gradient: Tensor, stencil: Stencil) -> Tensor:
        """Return the float32 gradient of a convolution's kernel, from its output's `gradient`."""

    def convolve(self, features: Tensor, kernel: Tensor, stencil: Stencil) -> Tensor:
        """Convolve `features`, with the maps of `stencil` computed on first use."""
        with torch.cuda.device_of(features):  # Triton launches on the current GPU.
            operands = self._prepare_operands(features, kernel, stencil)
            return _Convolution.apply(*operands, self, stencil)[:, : kernel.shape[2]]

    def apply_layer(
        self,
        features: Tensor,
        kernel: Tensor,
        stencil: Stencil,
        norm: nn.BatchNorm1d,
        residual: Tensor | None,
        relu: bool,
    ) -> Tensor:
        """Apply a layer as one fused operation, unless its output channels need padding."""
        out_channels = kernel.shape[2]
        if out_channels % self.channel_multiple or out_channels != norm.num_features:
            return super().apply_layer(features, kernel, stencil, norm, residual, relu)
        with torch.cuda.device_of(features):
            features, kernel = self._prepare_operands(features, kernel, stencil)
            if residual is not None:
                row_count = self.count_voxels(stencil.target)
                residual = residual.expand(row_count, out_channels).to(self.dtype).contiguous()
            if torch.is_grad_enabled():
                operands = features, kernel, norm.weight, norm.bias, residual
                return _Layer.apply(*operands, self, stencil, norm, relu)
            output, moments = self.run_convolution(features, kernel.to(self.kernel_dtype), stencil)
            normaliser = self.normaliser_type(norm, moments, len(output), relu)
            normaliser.forward(output, residual, output)
            return output

    def _prepare_operands(
        self, features: Tensor, kernel: Tensor, stencil: Stencil
    ) -> tuple[Tensor, Tensor]:
        """Check the operands, and return them contiguous and with padded channels."""
        check_operands(features, kernel, stencil, self.count_voxels(stencil.source))
        in_padding, out_padding = (-count % self.channel_multiple for count in kernel.shape[1:])
        if in_padding or out_padding:
            features = pad(features, (0, in_padding))
            kernel = pad(kernel, (0, out_padding, 0, in_padding))
        return features.to(self.dtype).contiguous(), kernel.contiguous()


def _compute_convolution_gradients(
    ctx: Any, gradient: Tensor, features: Tensor, kernel: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradients of an autograd function's first two inputs: features and kernel."""
    grid, stencil, (needs_features, needs_kernel, *_) = ctx.grid, ctx.stencil, ctx.needs_input_grad
    return (
        grid.compute_input_gradient(gradient, kernel, stencil) if needs_features else None,
        grid.compute_kernel_gradient(features, gradient, stencil) if needs_kernel else None,
    )


class _Layer(torch.autograd.Function):
    """One autograd node for a whole layer: on small crops, nodes cost as much as the arithmetic."""

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        kernel: Tensor,
        weight: Tensor,  # The norm's parameters are passed so that autograd tracks them.
        bias: Tensor,
        residual: Tensor | None,
        grid: FusedGrid,
        stencil: Stencil,
        norm: nn.BatchNorm1d,
        relu: bool,
    ) -> Tensor:
        """Return the layer's output, and save its intermediate values."""
        ctx.grid, ctx.stencil, kernel = grid, stencil, kernel.to(grid.kernel_dtype)
        convolved, moments = grid.run_convolution(features, kernel, stencil)
        ctx.normaliser = grid.normaliser_type(norm, moments, len(convolved), relu)
        output = torch.empty_like(convolved)
        ctx.normaliser.forward(convolved, residual, output)
        ctx.save_for_backward(features, kernel, convolved, output if relu else None)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the features, kernel, norm weight, norm bias and residual."""
        features, kernel, convolved, relu_output = ctx.saved_tensors
        convolved_gradient, *norm_gradients = ctx.normaliser.backward(
            gradient.contiguous(), convolved, relu_output, has_residual=ctx.needs_input_grad[4]
        )
        gradients = _compute_convolution_gradients(ctx, convolved_gradient, features, kernel)
        return *gradients, *norm_gradients, *[None] * 4


class _Convolution(torch.autograd.Function):
    """An autograd node for a convolution without normalisation."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, kernel: Tensor, grid: FusedGrid, stencil: Stencil
    ) -> Tensor:
        """Return the convolved `features`."""
        ctx.grid, ctx.stencil, kernel = grid, stencil, kernel.to(grid.kernel_dtype)
        ctx.save_for_backward(features, kernel)
        return grid.run_convolution(features, kernel, stencil)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the features and the kernel."""
        gradients = _compute_convolution_gradients(ctx, gradient.contiguous(), *ctx.saved_tensors)
        return *gradients, None, None

"""The numba engine's `Grid`: fused layers on rows in Morton order."""

import torch
from torch import Tensor

from mpg.sparse.cpu import convolution
from mpg.sparse.cpu.maps import Octree, compute_morton_order
from mpg.sparse.cpu.memory import as_array, as_tensor
from mpg.sparse.cpu.normalisation import NumbaNormaliser
from mpg.sparse.cpu.vectors import LANES
from mpg.sparse.engine import Stencil
from mpg.sparse.fused_grid import FusedGrid


class NumbaGrid(FusedGrid):
    """A `Grid` that runs compiled SIMD kernels on the CPU."""

    channel_multiple, kernel_dtype, normaliser_type = LANES, torch.float32, NumbaNormaliser

    def __init__(self, coordinates: Tensor, dtype: torch.dtype) -> None:
        order, inverse = map(torch.from_numpy, compute_morton_order(coordinates.numpy()))
        super().__init__(coordinates, dtype, order, inverse)
        self._octree = Octree(coordinates.index_select(0, order).numpy())

    def count_voxels(self, level: int) -> int:
        """Return the number of voxels of `level`."""
        return self._octree.count_voxels(level)

    def run_convolution(self, features: Tensor, kernel: Tensor, stencil: Stencil) -> tuple:
        """Return the convolved `features`, and each tile's moments."""
        pairs = self._octree.get_pairs(stencil)
        output, moments = convolution.convolve(as_array(features), as_array(kernel), pairs)
        return as_tensor(output), moments

    def compute_input_gradient(self, gradient: Tensor, kernel: Tensor, stencil: Stencil) -> Tensor:
        """Convolve `gradient` over the pairs of the reversed stencil."""
        operands = as_array(gradient), as_array(kernel), self._octree.get_pairs(stencil.reversed)
        return as_tensor(convolution.compute_feature_gradient(*operands, stencil.is_mirrored))

    def compute_kernel_gradient(self, inputs: Tensor, gradient: Tensor, stencil: Stencil) -> Tensor:
        """Sum the outer products of `inputs` and `gradient` over each offset's pairs."""
        operands = as_array(inputs), as_array(gradient), self._octree.get_pairs(stencil)
        return as_tensor(convolution.compute_kernel_gradient(*operands))

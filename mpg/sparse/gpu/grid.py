"""The Triton engine's `Grid`: fused layers on rows in Morton order."""

import torch
from torch import Tensor

from mpg.sparse.engine import Stencil
from mpg.sparse.fused_grid import FusedGrid
from mpg.sparse.gpu import launches
from mpg.sparse.gpu.maps import Octree


class TritonGrid(FusedGrid):
    """A `Grid` that runs Triton kernels on an NVIDIA GPU."""

    normaliser_type = launches.TritonNormaliser

    def __init__(self, coordinates: Tensor, dtype: torch.dtype) -> None:
        self._octree = Octree(coordinates)
        order = self._octree.order
        rows = torch.arange(len(order), device=order.device)
        inverse = torch.empty_like(order).scatter_(0, order, rows)
        super().__init__(coordinates, dtype, order, inverse)
        self.kernel_dtype = dtype

    def count_voxels(self, level: int) -> int:
        """Return the number of voxels of `level`."""
        return self._octree.count_voxels(level)

    def run_convolution(self, features: Tensor, kernel: Tensor, stencil: Stencil) -> tuple:
        """Return the convolved `features`, and the `statistics` that `norm_kernels` describes."""
        statistics = kernel.new_zeros((4, kernel.shape[2]), dtype=torch.float32)
        tiles = self._octree.get_tiles(stencil)
        return launches.convolve(features, kernel, tiles, statistics), statistics

    def compute_input_gradient(self, gradient: Tensor, kernel: Tensor, stencil: Stencil) -> Tensor:
        """Convolve `gradient` over the tiles of the reversed stencil."""
        operands = gradient, kernel, self._octree.get_tiles(stencil.reversed)
        return launches.convolve(*operands, is_backward=True, is_mirrored=stencil.is_mirrored)

    def compute_kernel_gradient(self, inputs: Tensor, gradient: Tensor, stencil: Stencil) -> Tensor:
        """Sum the outer products of `inputs` and `gradient` over each offset's pairs."""
        return launches.compute_kernel_gradient(inputs, gradient, self._octree.get_pairs(stencil))

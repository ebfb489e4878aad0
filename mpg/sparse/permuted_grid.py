"""The base of the grids that keep their rows in an order of their own."""

from typing import Any

import torch
from torch import Tensor

from mpg.sparse.engine import Grid


class PermutedGrid(Grid):
    """A `Grid` whose row `i` is the coordinates' row `order[i]`, for memory locality."""

    def __init__(
        self, coordinates: Tensor, dtype: torch.dtype, order: Tensor, inverse: Tensor
    ) -> None:
        super().__init__(coordinates, dtype)
        self._order, self._inverse = order, inverse

    def to_engine_layout(self, features: Tensor) -> Tensor:
        """Convert `features` to the engine's dtype, and permute their rows."""
        return _Permutation.apply(super().to_engine_layout(features), self._order, self._inverse)

    def from_engine_layout(self, features: Tensor) -> Tensor:
        """Restore the coordinates' row order, and convert `features` to float32."""
        return super().from_engine_layout(_Permutation.apply(features, self._inverse, self._order))


class _Permutation(torch.autograd.Function):
    """A row permutation whose gradient is also a gather; that of indexing is a slow scatter."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        """Return the rows of `features` in `order`."""
        ctx.inverse = inverse
        return features.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        """Return the rows of `gradient` in the inverse order."""
        return gradient.index_select(0, ctx.inverse), None, None

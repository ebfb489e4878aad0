"""One pass of a network over one or more views of the same voxels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mpg.method.cpcm import log_softmax
from mpg.method.model import PrototypeNetwork
from mpg.method.views import View
from mpg.sparse import Engine


class ViewOutput(NamedTuple):
    """A network's output for N source voxels in one view."""

    scores: Tensor  # (N, K) log-probabilities
    cell_features: Tensor  # (M, C), before the head
    cell_indices: Tensor  # (N,)

    def select_features(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """Return the features of the source voxels `rows`."""
        return self.cell_features.index_select(0, self.cell_indices[rows])


class NetworkPass:
    """Views joined into one batch, with the grid that every network's pass over them reuses."""

    def __init__(self, views: Sequence[View], voxel_indices: Tensor, engine: Engine) -> None:
        """Join `views`, for the outputs of `voxel_indices` among their flattened source voxels."""
        self.coordinates = torch.cat([view.coordinates for view in views]).int()
        self._inputs = torch.cat([view.inputs for view in views]).float()
        self.cell_indices, first_cell = [], 0
        for view in views:
            self.cell_indices.append(view.cell_of_voxel.flatten()[voxel_indices] + first_cell)
            first_cell += len(view.inputs)
            self.coordinates[first_cell:, 0] += len(view.cell_of_voxel)  # the later views' crops
        self._grid = engine.grid(self.coordinates)

    def run_network(self, network: PrototypeNetwork) -> list[ViewOutput]:
        """Return the output of `network` for each view."""
        logits, features = network.network(self._inputs, self._grid)
        return [
            ViewOutput(log_softmax(logits.index_select(0, cells)), features, cells)
            for cells in self.cell_indices
        ]

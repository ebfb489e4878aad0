"""Spherical crops of the training blocks, found for a whole batch at once on any device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import cKDTree
from torch import Tensor
from torch.linalg import vector_norm

GROUP_SIZE = 32  # adjacent voxels that share a bounding box
CANDIDATE_FACTOR = 2  # how many times its own size a crop is selected from


class Crops(NamedTuple):
    """B crops of N voxels each. A crop of a smaller block is padded with repeated voxels."""

    voxel_indices: Tensor  # (B, N), into the concatenated blocks
    is_padding: Tensor  # (B, N)


class CropIndex:
    """Finds the nearest voxels within a block: first among bounding boxes, then in the nearest."""

    def __init__(self, block_positions: Sequence[np.ndarray], device: torch.device) -> None:
        self._voxel_starts = np.cumsum([0, *map(len, block_positions)])
        groups = [
            _group_voxels(positions, start)
            for positions, start in zip(block_positions, self._voxel_starts)
        ]
        self._group_starts = np.cumsum([0, *map(len, groups)])
        # The index -1 pads a group or a block's groups, and refers to a last entry at infinity.
        self.positions = torch.from_numpy(
            np.concatenate([*block_positions, np.full((1, 3), np.inf)], dtype=np.float32)
        ).to(device)
        self._groups = torch.from_numpy(np.concatenate([*groups, [[-1] * GROUP_SIZE]])).to(device)
        members = torch.where(self._groups < 0, self._groups[:, :1], self._groups)
        self._boxes = torch.stack(self.positions[members].aminmax(dim=1), dim=1)  # (groups, 2, 3)

    def sample_crops(self, anchors: np.ndarray, size: int, rng: np.random.Generator) -> Crops:
        """Return a crop of up to `size` voxels for each of the (B,) voxel indices `anchors`.

        A crop contains its anchor, but is centred on a random one of its `size` / 4 nearest voxels.
        """
        blocks = np.searchsorted(self._voxel_starts, anchors, side="right") - 1
        size = min(size, int(np.diff(self._voxel_starts)[blocks].max()))
        starts, ends = self._group_starts[blocks], self._group_starts[blocks + 1]
        nearby_count = 1 + size // 4
        rows = np.stack([anchors, starts, ends, rng.integers(nearby_count, size=len(anchors))])
        device = self.positions.device
        anchor_voxels, first_groups, end_groups, columns = torch.tensor(rows[..., None]).to(device)
        groups = first_groups + torch.arange((ends - starts).max(), device=device)
        groups.masked_fill_(groups >= end_groups, -1)

        boxes = self._boxes[groups]
        centres = self._find_nearest(anchor_voxels, groups, boxes, nearby_count).gather(1, columns)
        centres = torch.where(centres < 0, anchor_voxels, centres)
        voxels = self._find_nearest(centres, groups, boxes, size)
        is_padding = voxels < 0
        voxels = torch.where(is_padding, anchor_voxels, voxels)
        has_anchor = (voxels == anchor_voxels).any(dim=1, keepdim=True)
        voxels[:, :1] = torch.where(has_anchor, voxels[:, :1], anchor_voxels)
        return Crops(voxels, is_padding)

    def _find_nearest(self, centres: Tensor, groups: Tensor, boxes: Tensor, count: int) -> Tensor:
        """Return the (B, `count`) voxels of (B, G) `groups` nearest (B, 1) `centres`, or -1."""
        points = self.positions[centres]
        box_distances = vector_norm(points.clamp(*boxes.unbind(dim=2)) - points, dim=2)
        group_count = min(CANDIDATE_FACTOR * (count // GROUP_SIZE + 2), groups.shape[1])
        candidates = self._groups[_select_nearest(groups, box_distances, group_count)].flatten(1)
        distances = vector_norm(self.positions[candidates] - points, dim=2)
        return _select_nearest(candidates, distances, count)


def _select_nearest(indices: Tensor, distances: Tensor, count: int) -> Tensor:
    """Return the `count` entries of each row of `indices` with the smallest `distances`."""
    return indices.gather(1, distances.topk(count, largest=False, sorted=False).indices)


def _group_voxels(positions: np.ndarray, first_index: int) -> np.ndarray:
    """Return rows of `GROUP_SIZE` adjacent voxels, numbered from `first_index`, padded with -1."""
    order = cKDTree(positions, balanced_tree=False, compact_nodes=False).indices + first_index
    return np.pad(order, (0, -len(order) % GROUP_SIZE), constant_values=-1).reshape(-1, GROUP_SIZE)

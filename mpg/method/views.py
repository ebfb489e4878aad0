"""CPCM's augmented views: voxels that are rotated, scaled, revoxelised, jittered and masked.

Each function handles B crops of N voxels at once, on the device of its tensors. Random numbers are
drawn on the host, so every device gets the same views.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn.functional import pad

from mpg.method.recipes import Recipe

MASKED_FRACTION = 0.75
DROPOUT_FRACTION = 0.2
NO_CELL = -1
# Cell coordinates wrap round at this many bits, which only the most distant noise exceeds.
AXIS_BITS = 16


@dataclass(frozen=True, eq=False)
class View:
    """A network input of M cells, revoxelised from B crops of N source voxels.

    CPCM pairs two views only where the same point represents a cell in both, which is rare and
    loses most clicks. Here every source voxel maps to its cell, and losses use that mapping.
    """

    coordinates: Tensor  # (M, 4) int64: crop, x, y, z; sorted by crop
    inputs: Tensor  # (M, C)
    cell_of_voxel: Tensor  # (B, N) cell indices; NO_CELL where the cell was dropped

    @property
    def crop_of_cell(self) -> Tensor:
        """The (M,) crop index of each cell."""
        return self.coordinates[:, 0]

    def select_cells(self, is_kept: Tensor) -> Self:
        """Return a view with only the cells where the (M,) mask `is_kept` is true."""
        new_indices = torch.where(is_kept, is_kept.cumsum(dim=0) - 1, NO_CELL)
        cell_of_voxel = pad(new_indices, (0, 1), value=NO_CELL)[self.cell_of_voxel]  # NO_CELL too
        cells = is_kept.nonzero()[:, 0]
        return type(self)(self.coordinates[cells], self.inputs[cells], cell_of_voxel)


def create_rotated_view(
    positions: Tensor,
    inputs: Tensor,
    rng: np.random.Generator,
    is_labelled: Tensor | None = None,
    max_tilt: float = 0.0,
) -> View:
    """Randomly rotate, mirror, scale and translate (B, N, 3) `positions`, and revoxelise them.

    Rotation about x and y is limited to `max_tilt` radians. A cell takes the row of (B × N, C)
    `inputs` of its first voxel, or of its first one where (B, N) `is_labelled` is true.
    """
    (crop_count, voxel_count, _), device = positions.shape, positions.device
    transforms = _upload_array(_sample_transforms(crop_count, max_tilt, rng), device)
    transformed = transforms[:, :, :3] @ (positions - positions[:, :1]).mT  # (B, 3, N)
    transformed += transforms[:, :, 3:] - transformed.amin(dim=2, keepdim=True)
    shifts = torch.arange(3 * AXIS_BITS, -1, -AXIS_BITS, device=device)
    axis_mask = (1 << AXIS_BITS) - 1
    keys = ((transformed.long() & axis_mask) << shifts[1:, None]).sum(dim=1)
    keys += torch.arange(crop_count, device=device)[:, None] << 3 * AXIS_BITS
    cell_keys, cell_of_voxel = keys.unique(return_inverse=True)

    ranks = torch.arange(crop_count * voxel_count, device=device)
    if is_labelled is not None:
        ranks -= len(ranks) * is_labelled.flatten()
    sources = torch.empty_like(cell_keys).scatter_reduce_(
        0, cell_of_voxel.flatten(), ranks, "amin", include_self=False
    )
    cell_inputs = inputs.index_select(0, sources % len(ranks))
    return View(cell_keys[:, None] >> shifts & axis_mask, cell_inputs, cell_of_voxel)


def _sample_transforms(count: int, max_tilt: float, rng: np.random.Generator) -> np.ndarray:
    """Return `count` random (3, 4) matrices: a linear map, and the result's lowest corner."""
    angles = rng.uniform(-1, 1, (count, 3)) * (max_tilt, max_tilt, np.pi)
    axes = np.eye(3)[rng.permuted(np.tile(np.arange(3), (count, 1)), axis=1)]
    rotations = Rotation.from_rotvec((axes * angles[:, None]).reshape(-1, 3)).as_matrix()
    first, second, third = rotations.reshape(count, 3, 3, 3).swapaxes(0, 1)
    scales = rng.uniform(0.9, 1.1, (count, 1, 1)).repeat(3, axis=1)
    scales[:, :2] *= rng.choice([-1, 1], (count, 2, 1))
    corners = rng.uniform(0, 100, (count, 3, 1))
    return np.concatenate([scales * (third @ second @ first), corners], axis=2)


def create_training_view(
    positions: Tensor,
    inputs: Tensor,
    is_labelled: Tensor,
    appearance_channels: Tensor,
    recipe: Recipe,
    rng: np.random.Generator,
) -> View:
    """Return a rotated view with noise in its `appearance_channels`, and random cell dropout.

    The cells of the voxels where (B, N) `is_labelled` is true are never dropped.
    """
    view = create_rotated_view(positions, inputs, rng, is_labelled, recipe.max_tilt)
    crop_count, device = len(positions), positions.device
    if recipe.inputs == "features":
        offsets = _upload_array(rng.normal(0, 0.1, (crop_count, len(appearance_channels))), device)
        view.inputs[:, appearance_channels] += offsets[view.crop_of_cell]
    else:
        view.inputs[:] = _jitter_colours(view, rng)
    has_dropout = rng.random(crop_count) < recipe.dropout_probability
    if not has_dropout.any():
        return view
    fractions = _upload_array(DROPOUT_FRACTION * has_dropout, device)[view.crop_of_cell]
    is_kept = _upload_array(rng.random(len(fractions), np.float32), device) >= fractions
    is_kept[view.cell_of_voxel[is_labelled]] = True
    is_kept[view.cell_of_voxel[:, 0]] = True
    return view.select_cells(is_kept)


def _jitter_colours(view: View, rng: np.random.Generator) -> Tensor:
    """Return the (M, 3) inputs, from -0.5 to 0.5, with CPCM's contrast stretch and colour shift."""
    colours, crops, shape = view.inputs.float(), view.crop_of_cell, (len(view.cell_of_voxel), 1)
    blends = _upload_array((rng.random(shape) < 0.2) * rng.random(shape), colours.device)
    shifts = (rng.random(shape) < 0.95) * rng.uniform(-0.1, 0.1, (shape[0], 3))
    minimum, maximum = colours[view.cell_of_voxel].aminmax(dim=1)
    span = (maximum - minimum)[crops]
    stretched = torch.where(span > 0, (colours - minimum[crops]) / span - 0.5, colours)
    colours = colours.lerp(stretched, blends[crops]) + _upload_array(shifts, colours.device)[crops]
    return colours.clamp(-0.5, 0.5)


def sample_region_mask(
    coordinates: Tensor, crop_count: int, divisions: int, rng: np.random.Generator
) -> Tensor:
    """Return which (M, 4) cells lie in a random `MASKED_FRACTION` of their crop's boxes.

    As in CPCM's code, the `divisions`³ boxes are (low, high] between evenly spaced distinct
    coordinates, so the lowest plane and any remainder are never masked.
    """
    device, box_count = coordinates.device, divisions**3
    box_ranks = rng.permuted(np.tile(np.arange(box_count), (crop_count, 1)), axis=1)
    is_selected = torch.as_tensor(box_ranks < int(MASKED_FRACTION * box_count), device=device)
    is_box_masked = pad(is_selected.view(-1, *[divisions] * 3), (1, 1) * 3)

    axes = 3 * coordinates[:, :1] + torch.arange(3, device=device)  # (M, 3), distinct for each crop
    planes, plane_indices = (axes << AXIS_BITS | coordinates[:, 1:]).unique(return_inverse=True)
    axis_keys = torch.arange(3 * crop_count + 1, device=device) << AXIS_BITS
    first_planes = torch.searchsorted(planes, axis_keys)
    widths = (first_planes.diff() // divisions)[axes]  # of a box, in planes
    boxes = (plane_indices - first_planes[axes] + widths - 1) // widths.clamp(min=1) * (widths > 0)
    return is_box_masked[coordinates[:, 0], *boxes.clamp(max=divisions + 1).T]


def create_masked_view(view: View, divisions: int, rng: np.random.Generator) -> View:
    """Zero the inputs in random regions of `view`; in a crop of equal inputs, drop their cells."""
    crops, crop_count = view.crop_of_cell, len(view.cell_of_voxel)
    is_masked = sample_region_mask(view.coordinates, crop_count, divisions, rng)
    masked_view = replace(view, inputs=view.inputs.masked_fill(is_masked[:, None], 0))
    first_inputs = view.inputs[view.cell_of_voxel[:, 0]].index_select(0, crops)
    deviations = first_inputs.sub_(view.inputs).abs_().amax(dim=1)
    is_uniform = pad(deviations, (0, 1))[view.cell_of_voxel].amax(dim=1) == 0
    if is_uniform.any():
        return masked_view.select_cells(~(is_masked & is_uniform[crops]))
    return masked_view


def _upload_array(values: np.ndarray, device: torch.device) -> Tensor:
    """Return `values` as a float32 tensor on `device`."""
    return torch.from_numpy(values).float().to(device)

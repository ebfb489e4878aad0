"""Crops, and their augmented and masked views."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mpg.method.crops import CropIndex
from mpg.method.recipes import create_paper_recipe
from mpg.method.views import (
    NO_CELL,
    create_masked_view,
    create_rotated_view,
    create_training_view,
    sample_region_mask,
)

CUBE = torch.cartesian_prod(*[torch.arange(17)] * 3)
TWO_CUBES = CUBE.float().expand(2, -1, -1)
NO_CHANNELS = torch.empty(0, dtype=torch.long)
PAPER = create_paper_recipe(1, 0.001)


def add_crop_index(cells, crop_index):
    return torch.nn.functional.pad(cells, (1, 0), value=crop_index)


@given(st.integers(0, 999), st.lists(st.integers(1, 3000), min_size=1, max_size=3))
def test_crop_is_ball_in_block_of_its_anchor(seed, block_sizes):
    rng, size = np.random.default_rng(seed), 400
    blocks = [np.float32(rng.uniform(0, (80, 40, 1), (count, 3))) for count in block_sizes]
    positions, starts = np.concatenate(blocks), np.cumsum([0, *block_sizes])
    anchors = rng.integers(starts[:-1], starts[1:])
    crops = CropIndex(blocks, torch.device("cpu")).sample_crops(anchors, size, rng)
    for block, start, anchor, voxels, is_padding in zip(blocks, starts, anchors, *crops):
        members = voxels[~is_padding].numpy()
        assert len(set(members)) == len(members) == min(size, len(block)) and anchor in members
        assert start <= voxels.min() and voxels.max() < start + len(block)
        distances = np.linalg.norm(positions[members, None] - block, axis=2)
        balls = distances.argsort(axis=1)[:, :size] + start
        assert np.isin(balls, members).mean(axis=1).max() > 0.97


def test_crop_contains_isolated_anchor():
    positions = np.float32([*CUBE.tolist(), [500, 0, 0]])
    index, anchors = CropIndex([positions], torch.device("cpu")), np.full(8, len(CUBE))
    crops = index.sample_crops(anchors, 400, np.random.default_rng(0))
    assert (crops.voxel_indices == len(CUBE)).sum(dim=1).tolist() == [1] * 8


@given(st.integers(0, 999), st.integers(1, 400))
def test_rotated_view_preserves_distances_and_crops_in_unique_cells(seed, count):
    rng = np.random.default_rng(seed)
    positions = torch.from_numpy(rng.uniform(-30, 30, (2, count, 3))).float() + 50_000
    crop_of_voxel = torch.arange(2).repeat_interleave(count)
    view = create_rotated_view(positions, crop_of_voxel[:, None], rng, max_tilt=0.1)
    assert len(view.coordinates.unique(dim=0)) == len(view.coordinates)
    assert torch.equal(view.crop_of_cell, view.inputs[:, 0])
    assert torch.equal(view.crop_of_cell[view.cell_of_voxel].flatten(), crop_of_voxel)
    cells = view.coordinates[view.cell_of_voxel, 1:].float()
    before, after = ((points - points[:, :1]).norm(dim=2) for points in (positions, cells))
    assert ((after - before).abs() <= 0.1 * before + 3**0.5).all()


def test_labelled_voxel_represents_its_cell_and_is_never_dropped():
    rng = np.random.default_rng(0)
    recipe = replace(PAPER, dropout_probability=1, inputs="features")
    inputs = torch.arange(2.0 * len(CUBE))[:, None]
    labelled_voxels = torch.tensor([300, 2500, 4700, 7000])
    is_labelled = torch.isin(inputs, labelled_voxels).view(2, -1)
    for _ in range(20):  # 27 voxels fall in each cell
        view = create_training_view(TWO_CUBES / 3, inputs, is_labelled, NO_CHANNELS, recipe, rng)
        assert view.inputs[view.cell_of_voxel[is_labelled], 0].tolist() == labelled_voxels.tolist()
        assert 0.1 < (view.cell_of_voxel == NO_CELL).float().mean() < 0.3


def test_colour_jitter_stretches_and_shifts_each_crop_separately():
    crop_count, rng = 400, np.random.default_rng(0)
    positions = torch.tensor([[0.0, 0, 0], [9, 0, 0]]).expand(crop_count, -1, -1)
    colours = torch.tensor([[-0.1] * 3, [0.1] * 3]).repeat(crop_count, 1)
    is_labelled = torch.ones(crop_count, 2, dtype=torch.bool)
    view = create_training_view(positions, colours, is_labelled, NO_CHANNELS, PAPER, rng)
    dark, light = view.inputs[view.cell_of_voxel].unbind(dim=1)
    assert 0.14 < ((light - dark)[:, 0] > 0.201).float().mean() < 0.26
    assert 0.9 < ((light + dark).abs() > 1e-6).float().mean() < 0.99
    assert view.inputs.abs().max() <= 0.5


def test_region_mask_covers_48_of_64_boxes_of_each_crop_except_lowest_plane():
    cells = torch.cat([add_crop_index(CUBE + 5, 0), add_crop_index(3 * CUBE, 1)])
    masks = sample_region_mask(cells, 2, 4, np.random.default_rng(0)).view(2, 17, 17, 17)
    assert not torch.equal(*masks)
    for is_masked in masks:
        assert not (is_masked[0].any() or is_masked[:, 0].any() or is_masked[:, :, 0].any())
        per_box = is_masked[1:, 1:, 1:].reshape(4, 4, 4, 4, 4, 4).sum(dim=(1, 3, 5))
        assert sorted(per_box.flatten().tolist()) == [0] * 16 + [64] * 48


def test_region_mask_is_empty_with_fewer_planes_than_divisions():
    cells = add_crop_index(CUBE[CUBE[:, 0] < 3], 0)
    assert not sample_region_mask(cells, 1, 4, np.random.default_rng(0)).any()


@pytest.mark.parametrize("uniform_crop", [0, 1])
def test_masked_view_zeroes_inputs_or_drops_cells_of_uniform_crop(uniform_crop):
    rng = np.random.default_rng(0)
    inputs = torch.from_numpy(rng.uniform(0.25, 0.5, (2, len(CUBE), 3)))
    inputs[uniform_crop] = 0.25
    masked = create_masked_view(create_rotated_view(TWO_CUBES, inputs.flatten(0, 1), rng), 4, rng)
    uniform_cells, varied_cells = masked.cell_of_voxel[[uniform_crop, 1 - uniform_crop]]
    assert 0.4 < (uniform_cells == NO_CELL).float().mean() < 0.9
    assert masked.inputs[uniform_cells[uniform_cells != NO_CELL]].all()
    assert (varied_cells != NO_CELL).all()
    assert 0.4 < (masked.inputs[varied_cells] == 0).float().mean() < 0.9

"""The U-Net on each CPU engine."""

import json
from dataclasses import asdict, replace

import pytest
import torch
from torch.nn.functional import cross_entropy

from mpg.errors import EngineError
from mpg.method.unet import RES16UNET34C, SMALL, Architecture, UNet
from mpg.sparse import select_engine

NARROW = Architecture(stem_width=16, stem_kernel=3, planes=(16, 7, 32, 16), blocks=(1, 1, 1, 2))


@pytest.fixture(params=["torch-fp32", "numba-fp32", "numba-auto", "minkowski-fp32"])
def engine(request):
    name, precision = request.param.split("-")
    try:
        return select_engine(name, "cpu", precision)
    except EngineError as error:
        pytest.skip(str(error).splitlines()[0])


@pytest.fixture
def corner():
    """Return the voxels of a floor and a wall, and their labels: 0 for floor and 1 for wall."""
    torch.manual_seed(0)
    voxels = torch.cartesian_prod(*(torch.arange(n) for n in (1, 20, 12, 12)))
    voxels = voxels[(voxels[:, 2] == 0) | (voxels[:, 3] == 0)]
    return voxels - torch.tensor([0, 7, 3, 5]), (voxels[:, 3] > 0).long()


def test_res16unet34c_has_published_parameter_count():
    with torch.device("meta"):
        network = UNet(RES16UNET34C, in_channels=3, class_count=13)
    assert sum(parameter.numel() for parameter in network.parameters()) == 37_845_965


def test_architecture_round_trips_through_json():
    assert Architecture(**json.loads(json.dumps(asdict(SMALL)))) == SMALL


@pytest.mark.parametrize(
    "invalid_fields",
    [{"stem_kernel": 5}, {"blocks": (1, 1)}, {"blocks": (1, 0, 1, 1)}, {"stem_width": 0}],
)
def test_architecture_rejects_invalid_fields(invalid_fields):
    with pytest.raises(ValueError):
        replace(NARROW, **invalid_fields)


def test_forward_rejects_wrong_input_shape(engine, corner):
    with pytest.raises(ValueError, match="shape"):
        UNet(NARROW, 3, 2)(torch.ones(5, 3), engine.grid(corner[0]))


def test_forward_preserves_row_order(engine, corner):
    voxels, _ = corner
    network, inputs = UNet(NARROW, 3, 2).eval(), torch.randn(len(voxels), 3)
    order = torch.randperm(len(voxels))
    logits, features = network(inputs, engine.grid(voxels))
    shuffled = network(inputs[order], engine.grid(voxels[order]))
    assert logits.dtype == features.dtype == torch.float32
    torch.testing.assert_close(shuffled, (logits[order], features[order]))


@pytest.mark.parametrize("training", [True, False])
def test_forward_is_identical_in_inference_mode(engine, corner, training):
    network, grid = UNet(NARROW, 3, 2).train(training), engine.grid(corner[0])
    inputs = torch.randn(grid.voxel_count, 3)
    expected = network(inputs, grid)
    with torch.inference_mode():
        torch.testing.assert_close(network(inputs, grid), expected)


def test_reused_grid_gives_same_gradients(engine, corner):
    voxels, labels = corner
    network, views = UNet(NARROW, 3, 2), torch.randn(2, len(voxels), 3)

    def compute_gradients(grids):
        loss = sum(
            cross_entropy(network(view, grid)[0], labels) for view, grid in zip(views, grids)
        )
        return torch.autograd.grad(loss, list(network.parameters()))

    shared_grid_gradients = compute_gradients([engine.grid(voxels)] * 2)
    torch.testing.assert_close(
        shared_grid_gradients, compute_gradients([engine.grid(voxels), engine.grid(voxels)])
    )


@pytest.mark.parametrize("level_count", [0, 1, 6])
@pytest.mark.parametrize("voxel_count", [1, 2])
def test_training_is_finite_with_single_voxel_levels(engine, level_count, voxel_count):
    network = UNet(Architecture(16, 1, (16,) * 2 * level_count, (1,) * 2 * level_count), 3, 2)
    grid = engine.grid(torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]][:voxel_count]))
    network(torch.randn(voxel_count, 3), grid)[0].sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())
    assert all(buffer.isfinite().all() for buffer in network.buffers())


def test_network_fits_geometry_and_matches_torch_engine(engine, corner):
    voxels, labels = corner
    network = UNet(replace(NARROW, momentum=0.8, block_momentum=0.8), 1, 2)
    inputs, grid = torch.ones(len(voxels), 1), engine.grid(voxels)
    optimiser = torch.optim.SGD(network.parameters(), lr=0.2, momentum=0.5)
    for _ in range(15):
        optimiser.zero_grad()
        cross_entropy(network(inputs, grid)[0], labels).backward()
        optimiser.step()
    logits, _ = network.eval()(inputs, grid)
    assert torch.equal(logits.argmax(dim=1), labels)
    torch_logits, _ = network(inputs, select_engine("torch", "cpu").grid(voxels))
    assert (logits - torch_logits).norm() < 0.02 * torch_logits.norm()

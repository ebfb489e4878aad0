"""Every engine against the definition of a sparse convolution, in values and in gradients."""

import copy
import itertools

import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from mpg.sparse import Stencil

NEIGHBOURHOOD, POINTWISE = Stencil(0, 0, 3), Stencil(0, 0, 1)
DOWN, UP = Stencil(0, 1, 2), Stencil(1, 0, 2)
MAX_COORDINATE = 250_000  # Five kilometres of 2 cm voxels.


def create_unet_stencils(depth):
    """Return stencils that downsample `depth` levels, convolve there, and upsample again."""
    down = [Stencil(level, level + 1, 2) for level in range(depth)]
    return [*down, Stencil(depth, depth, 3), *(stencil.reversed for stencil in reversed(down))]


def convolve_by_definition(coordinates, features, kernels, stencils):
    """Convolve by looking up every offset of every voxel in a dictionary."""

    def index_voxels(level):
        voxels = [(b, x >> level, y >> level, z >> level) for b, x, y, z in coordinates.tolist()]
        return {voxel: row for row, voxel in enumerate(dict.fromkeys(voxels))}

    for kernel, (source, target, size) in zip(kernels, stencils):
        sources, targets = index_voxels(source), index_voxels(target)
        padded, output = functional.pad(features, (0, 0, 0, 1)), 0
        for matrix, (k, j, i) in zip(kernel, itertools.product(range(size), repeat=3)):
            if source == target:
                radius = size // 2
                source_voxels = [
                    (b, x + i - radius, y + j - radius, z + k - radius) for b, x, y, z in targets
                ]
            elif source < target:
                source_voxels = [(b, 2 * x + i, 2 * y + j, 2 * z + k) for b, x, y, z in targets]
            else:
                source_voxels = [
                    (b, (x - i) / 2, (y - j) / 2, (z - k) / 2) for b, x, y, z in targets
                ]
            output = output + padded[[sources.get(voxel, -1) for voxel in source_voxels]] @ matrix
        features = output
    return features


def convolve_densely(coordinates, features, kernels, stencils):
    """Convolve a dense cube from -8 to 7, zeroing absent voxels after each layer."""
    batch, positions = coordinates[:, 0].long(), coordinates[:, 1:].long() + 8
    dense = features.new_zeros(2, 16, 16, 16, features.shape[1])
    dense = dense.index_put((batch, *positions.T), features)
    for kernel, (source, target, size) in zip(kernels, stencils):
        weight = kernel.unflatten(0, (size, size, size)).permute(4, 3, 2, 1, 0)
        dense = dense.movedim(4, 1)
        if source > target:
            dense = functional.conv_transpose3d(dense, weight.transpose(0, 1), stride=2)
        else:
            dense = functional.conv3d(dense, weight, stride=1 + target - source, padding=size // 3)
        occupied = torch.zeros_like(dense[:, 0])
        occupied[(batch, *(positions >> target).T)] = 1
        dense = dense.movedim(1, 4) * occupied[..., None]
    return dense[(batch, *positions.T)]


def sample_voxels(count, radius):
    """Return up to `count` distinct voxels of two batch items near the origin, shuffled."""
    generator = torch.Generator().manual_seed(count)
    voxels = torch.randint(-radius, radius, (count, 4), generator=generator, dtype=torch.int32)
    voxels[:, 0] &= 1
    voxels = voxels.unique(dim=0)
    return voxels[torch.randperm(len(voxels), generator=generator)]


def assert_close(engine, actual, expected):
    tolerance = 2e-5 if engine.dtype == torch.float32 else 2e-2
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert actual_tensor.shape == expected_tensor.shape
        assert (actual_tensor.cpu() - expected_tensor).norm() <= tolerance * expected_tensor.norm()


def assert_matches_reference(engine, reference, coordinates, stencils, widths):
    """Assert that the engine's output and gradients equal those of the function `reference`."""
    torch.manual_seed(0)
    shapes = [(s.volume, *pair) for s, pair in zip(stencils, itertools.pairwise(widths))]
    # Positive operands cannot cancel, which would leave nothing but rounding to compare.
    operands = [torch.rand(shape) ** 4 for shape in [(len(coordinates), widths[0]), *shapes]]
    output_gradient = torch.rand(len(coordinates), widths[-1])

    inputs, *kernels = reference_leaves = [
        operand.double().requires_grad_() for operand in operands
    ]
    expected = reference(coordinates, inputs, kernels, stencils)

    inputs, *kernels = leaves = [operand.to(engine.device).requires_grad_() for operand in operands]
    grid = engine.grid(coordinates)
    features = grid.to_engine_layout(inputs)
    for kernel, stencil in zip(kernels, stencils):
        features = grid.convolve(features, kernel, stencil)
    output = grid.from_engine_layout(features)

    assert_close(
        engine,
        [output, *torch.autograd.grad(output, leaves, output_gradient.to(engine.device))],
        [expected, *torch.autograd.grad(expected, reference_leaves, output_gradient.double())],
    )


@pytest.mark.parametrize(
    "stencils", [[NEIGHBOURHOOD], [POINTWISE], [DOWN, UP], create_unet_stencils(1)]
)
def test_convolve_matches_dense_conv3d(engine, stencils):
    assert_matches_reference(
        engine,
        convolve_densely,
        sample_voxels(150, 3),
        stencils,
        [3, 17, 5, 2][: len(stencils) + 1],
    )


@st.composite
def draw_voxel_clusters(draw):
    """Draw voxel clusters: single, adjacent, in other batch items or kilometres apart."""
    coordinate = st.integers(-MAX_COORDINATE, MAX_COORDINATE) | st.integers(-3, 3)
    offsets = st.tuples(st.just(0), *[st.integers(-2, 2)] * 3)
    centres = draw(
        st.lists(st.tuples(st.integers(0, 2), *[coordinate] * 3), min_size=1, max_size=4)
    )
    voxels = [
        tuple(a + b for a, b in zip(centre, offset))
        for centre in centres
        for offset in draw(st.lists(offsets, min_size=1, max_size=25))
    ]
    return list(dict.fromkeys(voxels))


def test_convolve_matches_definition_on_random_voxels(engine):
    is_interpreted = engine.name == "triton" and engine.device.type == "cpu"

    # Shrinking a failure in Triton's interpreter would take minutes.
    interpreter_settings = settings(max_examples=4, phases=[Phase.explicit, Phase.generate])

    @(interpreter_settings if is_interpreted else settings(max_examples=20))
    @given(
        draw_voxel_clusters(),
        st.integers(0, 5),
        st.lists(st.integers(1, 35), min_size=12, max_size=12),
    )
    @example([(0, -1, -1, -1)], 1, [1] * 12)
    @example(
        [
            (0, -MAX_COORDINATE, 0, MAX_COORDINATE),
            (0, MAX_COORDINATE, -MAX_COORDINATE, 0),
            (0, 0, MAX_COORDINATE, -MAX_COORDINATE),
            (1, 0, MAX_COORDINATE, -MAX_COORDINATE),
        ],
        1,
        [3] * 12,
    )
    @example([(0, 0, 0, 0), (0, 65_536, 0, 0), (0, 1, 0, 0), (0, 65_537, 0, 0)], 0, [16] * 12)
    def check_example(voxels, depth, widths):
        stencils = create_unet_stencils(depth)
        assert_matches_reference(
            engine,
            convolve_by_definition,
            torch.tensor(voxels),
            stencils,
            widths[: len(stencils) + 1],
        )

    check_example()


@pytest.mark.parametrize("widths", [(48, 96), (208, 32), (16, 256), (48, 128)])
def test_convolve_matches_definition_for_wide_layers(engine, widths):
    assert_matches_reference(
        engine, convolve_by_definition, sample_voxels(200, 2), [DOWN, UP], (*widths, widths[0])
    )


def test_convolve_matches_definition_across_multiple_tiles(engine):
    assert_matches_reference(
        engine, convolve_by_definition, sample_voxels(2500, 10), [DOWN, UP], (16, 16, 16)
    )


@pytest.mark.parametrize("outputs", [5, 48])
@pytest.mark.parametrize("count", [1, 700])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("relu", [True, False])
def test_apply_layer_matches_convolution_batch_norm_residual_and_relu(
    engine, outputs, count, training, relu
):
    torch.manual_seed(0)
    coordinates = sample_voxels(count, 8)
    shapes = (len(coordinates), 4), (1, 4, outputs), (len(coordinates), outputs)
    operands = [torch.randint(-3, 4, shape).float() for shape in shapes]
    output_gradient = torch.randn(shapes[2])
    norm = nn.BatchNorm1d(outputs, momentum=0.3).train(training)
    for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(values, 0.5, 1.5)

    def collect_results(output, leaves, norm):
        gradients = torch.autograd.grad(
            output, [*leaves, *norm.parameters()], output_gradient.to(output)
        )
        return [output, *gradients, norm.running_mean, norm.running_var]

    inputs, kernel, residual = leaves = [x.to(engine.device).requires_grad_() for x in operands]
    grid, engine_norm = engine.grid(coordinates), copy.deepcopy(norm).to(engine.device)
    engine_residual = grid.to_engine_layout(residual)
    output = grid.from_engine_layout(
        grid.apply_layer(
            grid.to_engine_layout(inputs), kernel, POINTWISE, engine_norm, engine_residual, relu
        )
    )

    inputs, kernel, residual = reference_leaves = [
        x.detach().double().requires_grad_() for x in operands
    ]
    norm.double().train(training and count > 1)
    expected = norm(inputs @ kernel[0]) + residual
    if relu:
        assert_close(engine, [output], [expected.relu()])
        expected = expected * (output.cpu() > 0)
    assert_close(
        engine,
        collect_results(output, leaves, engine_norm),
        collect_results(expected, reference_leaves, norm),
    )


def test_apply_layer_gives_the_same_output_without_autograd(engine):
    grid, norm = engine.grid(sample_voxels(100, 4)), nn.BatchNorm1d(16).to(engine.device)
    inputs = grid.to_engine_layout(torch.randn(grid.voxel_count, 16, device=engine.device))
    arguments = inputs, torch.randn(1, 16, 16, device=engine.device), POINTWISE, norm, inputs, True
    with torch.no_grad():
        actual = grid.apply_layer(*arguments)
    assert_close(engine, [actual.float()], [grid.apply_layer(*arguments).float().cpu()])


@pytest.mark.parametrize(
    "coordinates",
    [
        torch.zeros(0, 4, dtype=torch.int32),
        torch.zeros(5, 3, dtype=torch.int32),
        torch.zeros(1, 4),
        torch.tensor([[0, 1, 2, 3], [0, 9, 9, 9], [0, 1, 2, 3]]),
    ],
    ids=["empty", "no batch", "floats", "repeated"],
)
def test_grid_rejects_invalid_coordinates(engine, coordinates):
    with pytest.raises(ValueError, match=r"(?i)coordinates"):
        engine.grid(coordinates)


def test_second_derivative_raises_error(engine):
    if engine.name == "minkowski":
        pytest.skip("MinkowskiEngine implements its own backward pass.")
    grid = engine.grid(sample_voxels(20, 2))
    inputs = torch.ones(grid.voxel_count, 16, device=engine.device, requires_grad=True)
    kernel = torch.ones(27, 16, 16, device=engine.device)
    output = grid.from_engine_layout(
        grid.convolve(grid.to_engine_layout(inputs), kernel, NEIGHBOURHOOD)
    )
    (gradient,) = torch.autograd.grad(output.square().sum(), inputs, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()

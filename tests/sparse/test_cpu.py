"""Determinism, kernel maps and numerical limits of the numba engine."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

from mpg.errors import EngineError
from mpg.sparse import Stencil, select_engine
from mpg.sparse.cpu.vectors import HAS_AVX512

NEIGHBOURHOOD = Stencil(0, 0, 3)
PLANE_VOXELS = torch.cartesian_prod(*map(torch.arange, (1, 100, 100, 2)))


def run_layer(engine, inputs, kernel, stencil=NEIGHBOURHOOD):
    grid, norm = engine.grid(PLANE_VOXELS), nn.BatchNorm1d(kernel.shape[2])
    return grid.from_engine_layout(
        grid.apply_layer(grid.to_engine_layout(inputs), kernel, stencil, norm, None, relu=True)
    )


@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_layer_results_are_independent_of_thread_count(precision):
    engine = select_engine("numba", precision=precision)
    leaves = [
        torch.randn(shape, requires_grad=True) for shape in [(len(PLANE_VOXELS), 32), (27, 32, 96)]
    ]
    original_thread_count, results = torch.get_num_threads(), []
    try:
        for thread_count in (1, 4):
            torch.set_num_threads(thread_count)
            output = run_layer(engine, *leaves)
            results.append([output, *torch.autograd.grad(output.square().sum(), leaves)])
    finally:
        torch.set_num_threads(original_thread_count)
    assert all(map(torch.equal, *results))


@given(st.integers(1, 4000), st.sampled_from([4, 20, 250_000]), st.integers(1, 3))
@example(
    3000, 3, 100
)  # More batch items than `_MAX_BRUTE_FORCE_VOXELS`, so that no level is small.
def test_neighbour_search_matches_torch_engine(count, radius, batch_size):
    torch.manual_seed(count)
    voxels = torch.randint(-radius, radius, (count, 4))
    voxels[:, 0] = torch.randint(batch_size, (count,))
    voxels = torch.cat([voxels, voxels + torch.tensor([0, 1, -1, 0])]).unique(dim=0)
    # Integers sum exactly in any order, so a single wrong neighbour is detected.
    inputs, kernel = (torch.randint(9, shape).float() for shape in [(len(voxels), 2), (27, 2, 2)])
    grids = [select_engine(name, "cpu", "fp32").grid(voxels) for name in ("numba", "torch")]
    actual, expected = (
        grid.from_engine_layout(grid.convolve(grid.to_engine_layout(inputs), kernel, NEIGHBOURHOOD))
        for grid in grids
    )
    assert torch.equal(actual, expected)


def test_batch_norm_is_accurate_with_large_mean():
    engine = select_engine("numba", precision="fp32")
    inputs = torch.randn(len(PLANE_VOXELS), 16, generator=torch.Generator().manual_seed(0))
    outputs = [
        run_layer(engine, inputs + mean, torch.eye(16)[None], Stencil(0, 0, 1))
        for mean in (0, 3000)
    ]
    torch.testing.assert_close(*outputs, atol=2e-3, rtol=0)


def test_relu_propagates_nan():
    inputs = torch.full((len(PLANE_VOXELS), 16), torch.nan)
    assert run_layer(select_engine("numba"), inputs, torch.ones(27, 16, 16)).isnan().all()


@pytest.mark.parametrize(
    ("row_count", "channel_count", "offset_count"),
    [(5, 16, 27), (len(PLANE_VOXELS), 32, 27), (len(PLANE_VOXELS), 16, 8)],
)
def test_convolve_rejects_wrong_shapes(row_count, channel_count, offset_count):
    grid = select_engine("numba").grid(PLANE_VOXELS)
    with pytest.raises(ValueError, match="Expected features"):
        grid.convolve(
            torch.ones(row_count, channel_count), torch.ones(offset_count, 16, 16), NEIGHBOURHOOD
        )


def test_grid_rejects_coordinates_that_overflow_keys():
    corners = torch.tensor([[0, -(2**30), -(2**30), -(2**30)], [0, 2**30, 2**30, 2**30]])
    with pytest.raises(EngineError, match="larger voxel size"):
        select_engine("torch").grid(corners)


@pytest.mark.skipif(not HAS_AVX512, reason="the other tests already run without AVX-512")
def test_kernels_pass_convolution_tests_with_narrower_vectors():
    """`generic` has 128-bit vectors, and gets the same LLVM code as AVX2 and ARM."""
    selected_tests = "numba and fp32 and (wide_layers or multiple_tiles or apply_layer)"
    options = ["-q", "-pno:cacheprovider", "-k", selected_tests]
    subprocess.run(
        [sys.executable, "-m", "pytest", *options, Path(__file__).with_name("test_convolution.py")],
        env=os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""},
        check=True,
    )

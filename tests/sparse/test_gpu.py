"""Tests of the Triton engine that need no GPU. test_convolution.py checks its numerical results."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn

pytest.importorskip("triton")

import triton

from mpg.errors import EngineError
from mpg.sparse import Stencil
from mpg.sparse.gpu.grid import TritonGrid
from mpg.sparse.gpu.maps import LAST_LEVEL, TILE_ROWS, Octree

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def test_tiles_omit_unused_offsets():
    """Each voxel has one neighbour, on its left or its right, so that two tiles use two offsets."""
    x = torch.arange(3 * TILE_ROWS, dtype=torch.int32, device=DEVICE)
    coordinates = nn.functional.pad(x[x % 3 < 2, None], (1, 2))
    tiles = Octree(coordinates).get_tiles(Stencil(0, 0, 3))
    assert tiles.used_counts.tolist() == [2, 2]
    assert tiles.used_offsets[:, :2].tolist() == [[12, 13], [13, 14]]


def test_octree_rejects_extent_and_level_beyond_its_keys():
    coordinates = torch.tensor([[0, 0, 0, 0], [0, 2**20, 0, 0]], dtype=torch.int32, device=DEVICE)
    with pytest.raises(EngineError, match="too many for 64-bit keys"):
        Octree(coordinates)
    with pytest.raises(EngineError, match=f"levels up to {LAST_LEVEL}"):
        Octree(coordinates[:1]).count_voxels(LAST_LEVEL + 1)


@pytest.mark.skipif(DEVICE == "cuda", reason="the other tests compile the kernels for this GPU")
def test_kernels_compile_for_ampere_and_hopper():
    """This needs a subprocess, because Triton either interprets or compiles in one process."""
    subprocess.run(
        [sys.executable, __file__], env=os.environ | {"TRITON_INTERPRET": "0"}, check=True
    )


def check_compilation(capability, kernel, arguments):
    """Compile one launch of `kernel`, and check its shared memory and its use of tensor cores."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import mangle_type

    options = {name: arguments.pop(name) for name in set(arguments) - set(kernel.arg_names)}
    constants, signature, aligned = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        value = arguments[parameter.name]
        if parameter.is_constexpr or value is None:
            constants[parameter.name], signature[parameter.name] = value, "constexpr"
        else:
            signature[parameter.name] = mangle_type(value)
        if torch.is_tensor(value):
            aligned[index,] = [["tt.divisibility", 16]]
    source = ASTSource(kernel, signature, constants, aligned)
    binary = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    assert f".target sm_{capability}" in binary.asm["ptx"] and binary.asm["cubin"]
    is_bfloat16 = "*bf16" in signature.values()
    # Turing has 64 kB and computes in fp32. Every later GPU has at least 99 kB.
    assert binary.metadata.shared <= (99 if is_bfloat16 else 64) * 1024
    if "INPUTS" in constants:
        assert ("mma" in binary.asm["ptx"]) == is_bfloat16, "bf16 is for tensor cores"


def compile_layer(capability, dtype, stencil, in_channels, out_channels):
    """Run a layer forward and backward, compiling its kernels instead of launching them."""

    def compile_launch(kernel, *arguments, grid, warmup, **keywords):
        check_compilation(capability, kernel, dict(zip(kernel.arg_names, arguments)) | keywords)

    triton.JITFunction.run = compile_launch
    features = torch.ones(2, in_channels, dtype=dtype, requires_grad=True)
    kernel = torch.ones(stencil.volume, in_channels, out_channels, requires_grad=True)
    grid = TritonGrid(torch.tensor([[0, 0, 0, 0], [0, 2, 0, 0]]), dtype)
    norm, residual = nn.BatchNorm1d(out_channels), features[:, :1]
    grid.apply_layer(features, kernel, stencil, norm, residual, relu=True).sum().backward()


if __name__ == "__main__":
    compile_layer(90, torch.bfloat16, Stencil(0, 0, 3), 384, 256)
    compile_layer(80, torch.float32, Stencil(0, 1, 2), 3, 16)

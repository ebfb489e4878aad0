"""A short benchmark that an engine must pass on this machine to be selected by default."""

import logging
import time

import torch
from torch import Tensor, nn

from mpg.sparse.engine import Engine, Stencil

_STENCILS = Stencil(0, 0, 3), Stencil(0, 1, 2), Stencil(1, 1, 3), Stencil(1, 0, 2)
_CHANNELS = 96
_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 3e-2}
_ROUNDS = 3

_log = logging.getLogger(__name__)


def passes_benchmark(candidate: Engine, reference: Engine, side_length: int = 192) -> bool:
    """Return whether `candidate` gives the values and gradients of `reference` in less time.

    Both apply four layers to a sinusoidal surface of `side_length` by `side_length` voxels.
    """
    axis = torch.arange(side_length) - side_length // 2
    x, y = torch.cartesian_prod(axis, axis).T
    z = (6 * torch.sin(x / 9 + y / 14)).long()
    coordinates = torch.stack([torch.zeros_like(x), x, y, z], dim=1)
    generator = torch.Generator().manual_seed(0)  # Preserves the global random state.
    shapes: list[tuple[int, ...]] = [(len(coordinates), _CHANNELS)]
    shapes += [(stencil.volume, _CHANNELS, _CHANNELS) for stencil in _STENCILS]
    operands = [torch.randn(shape, generator=generator) for shape in shapes]

    expected_results, reference_seconds = _time_engine(reference, coordinates, operands)
    try:
        results, seconds = _time_engine(candidate, coordinates, operands)
    except Exception as error:  # A compiler or a driver can raise any type of exception.
        _log.warning("The %s engine cannot run here: %s", candidate.name, error)
        return False
    tolerance = max(_TOLERANCE[candidate.dtype], _TOLERANCE[reference.dtype])
    if not all(
        (result - expected).norm() <= tolerance * expected.norm()
        for result, expected in zip(results, expected_results)
    ):
        _log.warning("The %s engine gives wrong results here, so it is not used.", candidate.name)
        return False
    return seconds < reference_seconds


@torch.enable_grad()
def _time_engine(
    engine: Engine, coordinates: Tensor, operands: list[Tensor]
) -> tuple[list[Tensor], float]:
    """Return the output with every gradient, and the seconds of the fastest of `_ROUNDS` passes.

    The first pass may include compilation.
    """
    inputs, *kernels = leaves = [
        operand.to(engine.device).detach().requires_grad_() for operand in operands
    ]
    norm, durations = nn.BatchNorm1d(_CHANNELS).to(engine.device), []
    for _ in range(_ROUNDS):
        start_time = time.perf_counter()
        grid = engine.grid(coordinates)
        features = grid.to_engine_layout(inputs)
        for kernel, stencil in zip(kernels, _STENCILS):
            residual = features if stencil.is_mirrored else None
            # Without a ReLU, whose gradient would magnify the rounding of values near zero.
            features = grid.apply_layer(features, kernel, stencil, norm, residual, relu=False)
        output = grid.from_engine_layout(features)
        gradients = torch.autograd.grad(output, leaves, inputs.detach())
        gradients[0].sum().item()  # Waits for the device.
        durations.append(time.perf_counter() - start_time)
    return [result.detach().cpu() for result in (output, *gradients)], min(durations)

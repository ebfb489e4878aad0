"""Fused batch normalisation, residual addition and ReLU: one pass forward and two backward."""

import numpy as np
from torch import Tensor, nn

from mpg.compiled import compiled
from mpg.sparse.cpu.maps import TILE_ROWS
from mpg.sparse.cpu.memory import allocate_aligned, as_array, as_tensor
from mpg.sparse.cpu.threads import run_tasks
from mpg.sparse.cpu.vectors import LANES, claim_task, load, select_greater, splat, store, vectorised
from mpg.sparse.engine import uses_batch_statistics
from mpg.sparse.fused_grid import Normaliser, NormGradients

# The rows of a layer's per-channel terms: normalised = (features - MEAN) * SCALE + BIAS.
_MEAN, _SCALE, _BIAS, _INVERSE_DEVIATION = range(4)
_FLOORS = {True: np.float32(0), False: np.float32(-np.inf)}  # With a ReLU, and without.
_CYCLES_PER_VALUE = 0.25


class NumbaNormaliser(Normaliser):
    """Computes output = max(norm(features) + residual, floor), from per-tile moments."""

    def __init__(
        self, norm: nn.BatchNorm1d, moments: np.ndarray, row_count: int, relu: bool
    ) -> None:
        """Compute the per-channel terms. In training, also update the running statistics."""
        mean, variance = norm.running_mean, norm.running_var
        assert mean is not None and variance is not None
        statistics = mean.numpy(), variance.numpy()
        if uses_batch := uses_batch_statistics(norm, row_count):
            statistics = _pool_moments(moments, row_count, TILE_ROWS, *statistics, norm.momentum)
        parameters = as_array(norm.weight), as_array(norm.bias)
        self._terms = _compute_terms(*statistics, *parameters, norm.eps)
        self._floor, self._row_weight = _FLOORS[relu], uses_batch / row_count

    def forward(self, features: Tensor, residual: Tensor | None, output: Tensor) -> None:
        """Write the normalised `features` to `output`, in one pass."""
        values = as_array(features)
        residual_rows = values[:0] if residual is None else as_array(residual)
        arrays = values, residual_rows, self._terms, self._floor, as_array(output)
        run_tasks(_normalise_rows, *arrays, cycles=values.size * _CYCLES_PER_VALUE)

    def backward(
        self, gradient: Tensor, features: Tensor, relu_output: Tensor | None, has_residual: bool
    ) -> NormGradients:
        """Sum the parameters' gradients in one pass, and write those of the rows in another."""
        values = as_array(features)
        output = values if relu_output is None else as_array(relu_output)  # all above -inf
        (row_count, channel_count), cycles = values.shape, values.size * _CYCLES_PER_VALUE
        operands = as_array(gradient), values, output, self._terms, self._floor
        tile_sums = np.empty((-(-row_count // TILE_ROWS), 2, channel_count), np.float32)
        run_tasks(_sum_gradients, *operands, tile_sums, cycles=cycles)
        weight_gradient, bias_gradient, correction = _reduce_tile_sums(
            tile_sums, self._terms, self._row_weight
        )
        feature_gradient = allocate_aligned(values.shape, values.dtype)
        residual_rows = allocate_aligned(values.shape, values.dtype) if has_residual else values[:0]
        outputs = feature_gradient, residual_rows
        run_tasks(_propagate_gradients, *operands, correction, *outputs, cycles=cycles)
        return (
            as_tensor(feature_gradient),
            as_tensor(weight_gradient),
            as_tensor(bias_gradient),
            as_tensor(residual_rows) if has_residual else None,
        )


@compiled
def _pool_moments(
    moments: np.ndarray,
    row_count: int,
    tile_size: int,
    running_mean: np.ndarray,
    running_variance: np.ndarray,
    momentum: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each channel's mean and variance over all tiles, and update the running values."""
    _, tile_count, channel_count = moments.shape
    means, variances = np.empty(channel_count, np.float32), np.empty(channel_count, np.float32)
    for channel in range(channel_count):
        mean = squares = 0.0
        for tile in range(tile_count):
            mean += min(tile_size, row_count - tile * tile_size) * moments[0, tile, channel]
        mean /= row_count
        for tile in range(tile_count):
            between_tiles = (moments[0, tile, channel] - mean) ** 2
            squares += (
                moments[1, tile, channel]
                + min(tile_size, row_count - tile * tile_size) * between_tiles
            )
        means[channel], variances[channel] = mean, squares / row_count
        running_mean[channel] += momentum * (mean - running_mean[channel])
        running_variance[channel] += momentum * (
            squares / (row_count - 1) - running_variance[channel]
        )
    return means, variances


@compiled
def _compute_terms(
    mean: np.ndarray, variance: np.ndarray, weight: np.ndarray, bias: np.ndarray, epsilon: float
) -> np.ndarray:
    """Return the (4, C) rows `_MEAN`, `_SCALE`, `_BIAS` and `_INVERSE_DEVIATION`."""
    terms = np.empty((4, len(mean)), np.float32)
    for channel in range(len(mean)):
        inverse_deviation = 1 / np.sqrt(variance[channel] + epsilon)
        terms[_MEAN, channel] = mean[channel]
        terms[_SCALE, channel] = weight[channel] * inverse_deviation
        terms[_BIAS, channel] = bias[channel]
        terms[_INVERSE_DEVIATION, channel] = inverse_deviation
    return terms


@vectorised
def _normalise_rows(
    counter: np.ndarray,
    _: np.ndarray,
    features: np.ndarray,
    residual: np.ndarray,
    terms: np.ndarray,
    floor: np.float32,
    output: np.ndarray,
) -> None:
    """Set output = max(normalised `features` + `residual`, `floor`). `residual` may be empty."""
    floor_vector = splat(floor)
    for tile in range(-(-len(features) // TILE_ROWS)):
        if not claim_task(counter, tile):
            continue
        for row in range(tile * TILE_ROWS, min((tile + 1) * TILE_ROWS, len(features))):
            for column in range(0, features.shape[1], LANES):
                centred = load(features, row, column) - load(terms, _MEAN, column)
                value = centred * load(terms, _SCALE, column) + load(terms, _BIAS, column)
                if len(residual):
                    value = value + load(residual, row, column)
                store(output, row, column, select_greater(floor_vector, value, floor_vector, value))


@vectorised
def _sum_gradients(
    counter: np.ndarray,
    _: np.ndarray,
    gradient: np.ndarray,
    features: np.ndarray,
    output: np.ndarray,
    terms: np.ndarray,
    floor: np.float32,
    tile_sums: np.ndarray,
) -> None:
    """Write each tile's sums of the ReLU-masked gradient, alone and times the centred feature."""
    floor_vector, zero = splat(floor), splat(np.float32(0))
    for tile in range(len(tile_sums)):
        if not claim_task(counter, tile):
            continue
        for column in range(0, features.shape[1], LANES):
            mean = load(terms, _MEAN, column)
            total = product = zero
            for row in range(tile * TILE_ROWS, min((tile + 1) * TILE_ROWS, len(features))):
                output_gradient = load(gradient, row, column)
                masked_gradient = select_greater(
                    load(output, row, column), floor_vector, output_gradient, zero
                )
                total = total + masked_gradient
                product = product + masked_gradient * (load(features, row, column) - mean)
            store(tile_sums[tile], 0, column, total)
            store(tile_sums[tile], 1, column, product)


@compiled
def _reduce_tile_sums(
    tile_sums: np.ndarray, terms: np.ndarray, row_weight: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the gradients of the weight and the bias, and the (2, C) gradient correction.

    The correction accounts for each row's effect on the batch statistics. Its rows are a constant
    and a slope in the centred feature. `row_weight` is 1 / rows, or 0 if the running statistics
    were used.
    """
    tile_count, _, channel_count = tile_sums.shape
    weight_gradient, bias_gradient = (
        np.empty(channel_count, np.float32),
        np.empty(channel_count, np.float32),
    )
    correction = np.empty((2, channel_count), np.float32)
    for channel in range(channel_count):
        total = product = 0.0
        for tile in range(tile_count):
            total += tile_sums[tile, 0, channel]
            product += tile_sums[tile, 1, channel]
        inverse_deviation = terms[_INVERSE_DEVIATION, channel]
        weight_gradient[channel], bias_gradient[channel] = product * inverse_deviation, total
        correction[0, channel] = row_weight * total
        correction[1, channel] = row_weight * product * inverse_deviation**2
    return weight_gradient, bias_gradient, correction


@vectorised
def _propagate_gradients(
    counter: np.ndarray,
    _: np.ndarray,
    gradient: np.ndarray,
    features: np.ndarray,
    output: np.ndarray,
    terms: np.ndarray,
    floor: np.float32,
    correction: np.ndarray,
    feature_gradient: np.ndarray,
    residual_gradient: np.ndarray,
) -> None:
    """Write `feature_gradient`, and `residual_gradient` unless it has no rows."""
    floor_vector, zero = splat(floor), splat(np.float32(0))
    for tile in range(-(-len(features) // TILE_ROWS)):
        if not claim_task(counter, tile):
            continue
        for row in range(tile * TILE_ROWS, min((tile + 1) * TILE_ROWS, len(features))):
            for column in range(0, features.shape[1], LANES):
                output_gradient = load(gradient, row, column)
                masked_gradient = select_greater(
                    load(output, row, column), floor_vector, output_gradient, zero
                )
                if len(residual_gradient):
                    store(residual_gradient, row, column, masked_gradient)
                centred = load(features, row, column) - load(terms, _MEAN, column)
                row_correction = load(correction, 0, column) + load(correction, 1, column) * centred
                store(
                    feature_gradient,
                    row,
                    column,
                    (masked_gradient - row_correction) * load(terms, _SCALE, column),
                )

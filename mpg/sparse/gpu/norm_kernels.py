"""Fused batch normalisation, residual addition and ReLU: one kernel forward and two backward.

`statistics` is (4, CHANNELS): the sum and the sum of squares from the convolution, then the mean
and the inverse standard deviation that the forward pass used. `WIDTH` covers all the channels.
"""

# Triton reads annotations as types of its own, so only its constants can have one.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from mpg.sparse.gpu.kernels import add_column_sums, load_rows, store_rows


@triton.jit(do_not_specialize=["count"])
def normalise_rows(
    features,  # (count, CHANNELS), like the next two
    residual,  # or None
    output,
    statistics,
    weight,
    bias,
    running_mean,
    running_variance,
    momentum,
    epsilon,
    count,
    USES_BATCH: tl.constexpr,
    HAS_RELU: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Write `ROWS` rows of `output` per program. The first program also stores the statistics."""
    rows, columns = _list_rows(tl.program_id(0), count, ROWS), tl.arange(0, WIDTH)
    is_stored = columns < tl.where(tl.program_id(0) == 0, CHANNELS, 0)
    if USES_BATCH:
        mean = _load_vector(statistics, 0, columns, CHANNELS) / count
        variance = _load_vector(statistics, 1, columns, CHANNELS) / count - mean * mean
        variance = tl.maximum(variance, 0.0, propagate_nan=tl.PropagateNan.ALL)
        _update_average(running_mean + columns, mean, momentum, is_stored)
        unbiased_variance = variance * count / (count - 1)
        _update_average(running_variance + columns, unbiased_variance, momentum, is_stored)
    else:
        mean = _load_vector(running_mean, 0, columns, CHANNELS)
        variance = _load_vector(running_variance, 0, columns, CHANNELS)
    inverse_deviation = 1 / tl.sqrt(variance + epsilon)
    tl.store(statistics + 2 * CHANNELS + columns, mean, mask=is_stored)
    tl.store(statistics + 3 * CHANNELS + columns, inverse_deviation, mask=is_stored)

    scale = inverse_deviation * _load_vector(weight, 0, columns, CHANNELS)
    centred = load_rows(features, rows, columns, CHANNELS).to(tl.float32) - mean[None, :]
    values = centred * scale[None, :] + _load_vector(bias, 0, columns, CHANNELS)[None, :]
    if residual is not None:
        values += load_rows(residual, rows, columns, CHANNELS).to(tl.float32)
    if HAS_RELU:
        values = tl.where(values < 0, 0.0, values)  # This keeps a NaN, so divergence is detected.
    store_rows(output, rows, columns, CHANNELS, values)


@triton.jit(do_not_specialize=["count"])
def sum_gradients(
    gradient,  # (count, CHANNELS), like the next two
    features,
    output,  # or None without a ReLU
    statistics,
    sums,  # (2, CHANNELS), to which the gradients of the weight and of the bias are added
    count,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Add up the gradients of the norm's parameters, over an equal part of the rows per program."""
    columns = tl.arange(0, WIDTH)
    weight_terms = tl.zeros((ROWS, WIDTH), tl.float32)
    bias_terms = tl.zeros((ROWS, WIDTH), tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(count, ROWS), tl.num_programs(0)):
        rows = _list_rows(block, count, ROWS)
        masked, normalised = _load_backward_operands(
            gradient, features, output, statistics, rows, columns, CHANNELS
        )
        weight_terms += masked * normalised
        bias_terms += masked
    add_column_sums(sums, columns, CHANNELS, weight_terms)
    add_column_sums(sums + CHANNELS, columns, CHANNELS, bias_terms)


@triton.jit(do_not_specialize=["count"])
def propagate_gradients(
    gradient,  # The first five are as in `sum_gradients`, which has run.
    features,
    output,
    statistics,
    sums,
    weight,
    feature_gradient,
    residual_gradient,  # or None
    row_weight,  # 1 / count, or 0 if the running statistics were used
    count,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Write `ROWS` rows of the gradients of the features and of the residual per program."""
    rows, columns = _list_rows(tl.program_id(0), count, ROWS), tl.arange(0, WIDTH)
    masked, normalised = _load_backward_operands(
        gradient, features, output, statistics, rows, columns, CHANNELS
    )
    if residual_gradient is not None:
        store_rows(residual_gradient, rows, columns, CHANNELS, masked)
    # Each row also has an effect on the batch statistics.
    slope = _load_vector(sums, 0, columns, CHANNELS) * row_weight
    intercept = _load_vector(sums, 1, columns, CHANNELS) * row_weight
    scale = _load_vector(statistics, 3, columns, CHANNELS)
    scale *= _load_vector(weight, 0, columns, CHANNELS)
    values = (masked - normalised * slope[None, :] - intercept[None, :]) * scale[None, :]
    store_rows(feature_gradient, rows, columns, CHANNELS, values)


@triton.jit
def _load_backward_operands(
    gradient, features, output, statistics, rows, columns, CHANNELS: tl.constexpr
):
    """Return the gradient before the ReLU, and the features with zero mean and unit variance."""
    masked = load_rows(gradient, rows, columns, CHANNELS).to(tl.float32)
    if output is not None:
        is_active = load_rows(output, rows, columns, CHANNELS).to(tl.float32) > 0
        masked = tl.where(is_active, masked, 0.0)
    mean = _load_vector(statistics, 2, columns, CHANNELS)
    centred = load_rows(features, rows, columns, CHANNELS).to(tl.float32) - mean[None, :]
    return masked, centred * _load_vector(statistics, 3, columns, CHANNELS)[None, :]


@triton.jit
def _list_rows(block, count, ROWS: tl.constexpr):
    """Return the row indices of `block`, with -1 from `count` on."""
    rows = block * ROWS + tl.arange(0, ROWS)
    return tl.where(rows < count, rows, -1)


@triton.jit
def _load_vector(matrix, ROW: tl.constexpr, columns, CHANNELS: tl.constexpr):
    """Return matrix[ROW, columns], with zeros beyond the last channel."""
    return tl.load(matrix + ROW * CHANNELS + columns, mask=columns < CHANNELS, other=0.0)


@triton.jit
def _update_average(pointers, values, momentum, mask):
    """Move the running averages at `pointers` towards `values`, where `mask` is true."""
    average = tl.load(pointers, mask=mask, other=0.0)
    tl.store(pointers, average + momentum * (values - average), mask=mask)

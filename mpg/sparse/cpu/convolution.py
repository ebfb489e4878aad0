"""Sparse convolution and its two gradients, for channel counts that are multiples of 16."""

import numpy as np

from mpg.compiled import compiled
from mpg.sparse.cpu.maps import TILE_ROWS, Pairs
from mpg.sparse.cpu.memory import FLOAT32, allocate_aligned, as_words
from mpg.sparse.cpu.products import add_indexed_products, add_transposed_product, choose_block_width
from mpg.sparse.cpu.threads import run_tasks
from mpg.sparse.cpu.vectors import (
    HAS_AVX512,
    LANES,
    claim_task,
    get_values_per_word,
    load,
    load_column,
    splat,
    store,
    store_words,
    vectorised,
)

# The kernel's gradient copies rows into two panels of at most this depth and width, in words.
_PANEL_DEPTH, _PANEL_WIDTH = 64, 192
# For a float32 matrix of up to this many values, copying costs more than it saves. With narrower
# vectors, each row is read more often, and copying always pays.
_MAX_UNCOPIED_MATRIX_SIZE = 96 * 48 if HAS_AVX512 else 0


def convolve(
    features: np.ndarray, kernel: np.ndarray, pairs: Pairs
) -> tuple[np.ndarray, np.ndarray]:
    """Return the convolved `features`, and each tile's moments for batch normalisation.

    The moments are (2, tiles, out channels); see `_store_tile`.
    """
    return _apply_kernel(features, kernel, pairs, transposed=False, mirrored=False)


def compute_feature_gradient(
    gradient: np.ndarray, kernel: np.ndarray, reversed_pairs: Pairs, mirrored: bool
) -> np.ndarray:
    """Return the gradient of the input features, from the output's `gradient`.

    `reversed_pairs` and `mirrored` come from the stencil's `reversed` and `is_mirrored`.
    """
    return _apply_kernel(gradient, kernel, reversed_pairs, transposed=True, mirrored=mirrored)[0]


def compute_kernel_gradient(features: np.ndarray, gradient: np.ndarray, pairs: Pairs) -> np.ndarray:
    """Return the (offsets, in channels, out channels) gradient of the kernel."""
    in_channels, out_channels = features.shape[1], gradient.shape[1]
    offset_count, tile_count = len(pairs.starts), pairs.starts.shape[1] - 1
    # A chunk's rows stay in the cache for all the offsets. Each chunk has its own sums, so wide
    # layers, which do more work per row they read, take longer chunks.
    tiles_per_chunk = min(in_channels, out_channels) // 8
    bounds = pairs.starts.take([*range(0, tile_count, tiles_per_chunk), tile_count], axis=1)
    sums = allocate_aligned((bounds.shape[1] - 1, offset_count, in_channels, out_channels), FLOAT32)
    arrays = features, gradient, pairs.sources, pairs.targets, bounds
    layout = as_words(features).dtype, choose_block_width(out_channels)
    run_tasks(
        _sum_outer_products,
        *arrays,
        *layout,
        sums,
        cycles=_estimate_cycles(pairs, in_channels, out_channels),
    )
    return sums.sum(axis=0) if len(sums) > 1 else sums[0]


def _apply_kernel(
    features: np.ndarray, kernel: np.ndarray, pairs: Pairs, *, transposed: bool, mirrored: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the output and tile moments of convolving `features` with `kernel`.

    `transposed` transposes each offset's matrix, and `mirrored` reverses the order of the offsets.
    """
    in_channels, out_channels = features.shape[1], kernel.shape[1 if transposed else 2]
    words, width = as_words(features), choose_block_width(out_channels)
    packed = allocate_aligned(
        (out_channels // width, len(kernel), words.shape[1], width), words.dtype
    )
    run_tasks(_pack_kernel, kernel, transposed, mirrored, packed, cycles=kernel.size)
    output = allocate_aligned((pairs.target_count, out_channels), features.dtype)
    moments = np.empty((2, pairs.starts.shape[1] - 1, out_channels), np.float32)
    arrays = words, packed, pairs.sources, pairs.targets, pairs.starts, output, moments
    run_tasks(_convolve_tiles, *arrays, cycles=_estimate_cycles(pairs, in_channels, out_channels))
    return output, moments


def _estimate_cycles(pairs: Pairs, in_channels: int, out_channels: int) -> float:
    """Return the approximate number of CPU cycles that a convolution over `pairs` takes."""
    return len(pairs.sources) * in_channels * out_channels / (2 * LANES)


@vectorised
def _pack_kernel(
    counter: np.ndarray,
    _: np.ndarray,
    kernel: np.ndarray,
    transposed: bool,
    mirrored: bool,
    packed: np.ndarray,
) -> None:
    """Copy `kernel` into `packed`, in the order it is read: (blocks, offsets, depth, width)."""
    block_count, offset_count, depth, width = packed.shape
    values_per_word = get_values_per_word(packed)
    for offset in range(offset_count):
        if not claim_task(counter, offset):
            continue
        matrix = kernel[offset_count - 1 - offset if mirrored else offset]
        for block in range(block_count):
            panel = packed[block, offset]
            for word in range(depth):
                first, last = word * values_per_word, word * values_per_word + values_per_word - 1
                for lane in range(0, width, LANES):
                    output = block * width + lane
                    if transposed:
                        even = load_column(matrix, output, first)
                        odd = load_column(matrix, output, last)
                    else:
                        even, odd = load(matrix, first, output), load(matrix, last, output)
                    store_words(panel, word, lane, even, odd)


@vectorised
def _convolve_tiles(
    counter: np.ndarray,
    scratch: np.ndarray,
    features: np.ndarray,
    packed: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
    starts: np.ndarray,
    output: np.ndarray,
    moments: np.ndarray,
) -> None:
    """Fill `output` and `moments`. Each task computes one tile of rows and one block of columns."""
    block_count, offset_count, _, width = packed.shape
    for task in range(moments.shape[1] * block_count):
        if not claim_task(counter, task):
            continue
        tile, block = divmod(task, block_count)
        first_row = tile * TILE_ROWS
        sums = _view_as_matrix(scratch, min(TILE_ROWS, len(output) - first_row), width)
        _zero_matrix(sums)
        for offset in range(offset_count):
            span = slice(starts[offset, tile], starts[offset, tile + 1])
            add_indexed_products(
                sums, targets[span], first_row, features, sources[span], packed[block, offset]
            )
        _store_tile(sums, output[first_row:], block * width, moments[:, tile])


@vectorised
def _store_tile(sums: np.ndarray, output: np.ndarray, column: int, moments: np.ndarray) -> None:
    """Store `sums` in `output` from `column` on, and write their `moments`.

    The two moments of each column are its mean and its sum of squared deviations.
    """
    inverse_count = splat(np.float32(1 / len(sums)))
    for lane in range(0, sums.shape[1], LANES):
        pivot = load(sums, 0, lane)  # Shifting avoids cancellation if the mean is large.
        total = squares = splat(np.float32(0))
        for row in range(len(sums)):
            value = load(sums, row, lane)
            store(output, row, column + lane, value)
            total = total + (value - pivot)
            squares = squares + (value - pivot) * (value - pivot)
        store(moments, 0, column + lane, pivot + total * inverse_count)
        store(moments, 1, column + lane, squares - total * total * inverse_count)


@vectorised
def _sum_outer_products(
    counter: np.ndarray,
    scratch: np.ndarray,
    features: np.ndarray,
    gradient: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
    bounds: np.ndarray,
    word_type: np.dtype,
    width: int,
    sums: np.ndarray,
) -> None:
    """Set sums[chunk, offset] = features[sources].T @ gradient[targets], over its pairs."""
    chunk_count, offset_count, _, out_channels = sums.shape
    words = scratch.view(word_type)
    pairs_per_panel = _PANEL_DEPTH * get_values_per_word(words)
    for task in range(chunk_count * offset_count):
        if not claim_task(counter, task):
            continue
        # The centre offset goes first: it reads every row in order, which fills the cache fastest.
        chunk, offset = task // offset_count, (task + offset_count // 2) % offset_count
        matrix, stop = sums[chunk, offset], bounds[offset, chunk + 1]
        _zero_matrix(matrix)
        for start in range(bounds[offset, chunk], stop, pairs_per_panel):
            span = slice(start, min(start + pairs_per_panel, stop))
            if get_values_per_word(words) == 1 and matrix.size <= _MAX_UNCOPIED_MATRIX_SIZE:
                for column in range(0, out_channels, width):
                    block = gradient[:, column : column + width]
                    add_transposed_product(
                        matrix[:, column:], features, sources[span], block, targets[span]
                    )
            else:
                _add_panel_products(
                    matrix, features, sources[span], gradient, targets[span], width, words
                )


@compiled(inline="always")
def _add_panel_products(
    sums: np.ndarray,
    features: np.ndarray,
    sources: np.ndarray,
    gradient: np.ndarray,
    targets: np.ndarray,
    width: int,
    buffer: np.ndarray,
) -> None:
    """Add features[sources].T @ gradient[targets] to `sums`, through two panels in `buffer`."""
    for first_input in range(0, features.shape[1], _PANEL_WIDTH):
        left = _gather_panel(features, sources, first_input, buffer)
        for first_output in range(0, gradient.shape[1], _PANEL_WIDTH):
            right = _gather_panel(gradient, targets, first_output, buffer[len(buffer) // 2 :])
            for column in range(0, right.shape[1], width):
                block = right[:, column : column + width]
                add_transposed_product(
                    sums[first_input:, first_output + column :], left, None, block, None
                )


@compiled(inline="always")  # A vectorised function cannot return a view.
def _gather_panel(
    values: np.ndarray, rows: np.ndarray, column: int, buffer: np.ndarray
) -> np.ndarray:
    """Copy values[rows, column:] into a panel in `buffer`, packing consecutive rows into words."""
    values_per_word = get_values_per_word(buffer)
    width = min(_PANEL_WIDTH, values.shape[1] - column)
    # Rows an odd number of cache lines apart do not evict each other from the cache.
    panel = _view_as_matrix(buffer, -(-len(rows) // values_per_word), width | LANES)[:, :width]
    full_word_count = len(rows) // values_per_word
    for lane in range(0, width, LANES):
        for word in range(full_word_count):
            even = load(values, rows[np.uint64(word * values_per_word)], column + lane)
            odd = load(
                values, rows[np.uint64(word * values_per_word + values_per_word - 1)], column + lane
            )
            store_words(panel, word, lane, even, odd)
        if full_word_count < len(panel):
            last = load(values, rows[-1], column + lane)
            store_words(panel, full_word_count, lane, last, splat(np.float32(0)))
    return panel


@compiled(inline="always")
def _view_as_matrix(buffer: np.ndarray, row_count: int, column_count: int) -> np.ndarray:
    """Return the start of `buffer` as a (`row_count`, `column_count`) view."""
    return buffer[: row_count * column_count].reshape(row_count, column_count)


@vectorised
def _zero_matrix(matrix: np.ndarray) -> None:
    """Set `matrix` to zero, in place."""
    for row in range(len(matrix)):
        for column in range(0, matrix.shape[1], LANES):
            store(matrix, row, column, splat(np.float32(0)))

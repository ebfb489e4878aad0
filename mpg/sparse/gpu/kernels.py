"""Convolution and its kernel gradient, as matrix products that gather their rows implicitly."""

# Triton reads annotations as types of its own, so only its constants can have one.
# mypy: allow-untyped-defs

import triton
import triton.language as tl


# Triton would otherwise recompile whenever the divisibility of the voxel count changed.
@triton.jit(do_not_specialize=["count"])
def convolve(
    features,  # (sources, INPUTS)
    kernel,  # (OFFSETS, INPUTS, OUTPUTS), or (OFFSETS, OUTPUTS, INPUTS) if IS_BACKWARD
    output,  # (count, OUTPUTS)
    moments,  # (2, OUTPUTS), to which each column's sum and sum of squares are added; or None
    targets,  # These four are the fields of `Tiles`.
    tile_sources,
    used_offsets,
    used_counts,
    count,
    IS_BACKWARD: tl.constexpr,
    IS_MIRRORED: tl.constexpr,  # Whether to read the kernel's offsets in the opposite order.
    OFFSETS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Compute one tile of rows and `WIDTH` columns per program, skipping the unused offsets."""
    tile = tl.program_id(0)
    tile_rows = tile * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    slice_count: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH
    sums = tl.zeros((ROWS, WIDTH), tl.float32)
    # One flat loop over offsets and channels, which Triton can pipeline.
    for step in range(tl.load(used_counts + tile) * slice_count):
        slot = tile * OFFSETS + step // slice_count
        offset = tl.load(used_offsets + slot)
        if IS_MIRRORED:
            offset = OFFSETS - 1 - offset
        matrix = kernel + offset * (INPUTS * OUTPUTS)
        channels = step % slice_count * DEPTH + tl.arange(0, DEPTH)
        sources = tl.load(tile_sources + slot * ROWS + tl.arange(0, ROWS))
        left = load_rows(features, sources, channels, INPUTS)
        if IS_BACKWARD:
            matrix_rows = tl.where(columns < OUTPUTS, columns, -1)
            right = tl.trans(load_rows(matrix, matrix_rows, channels, INPUTS))
        else:
            right = load_rows(matrix, tl.where(channels < INPUTS, channels, -1), columns, OUTPUTS)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    rows = tl.load(targets + tile_rows, mask=tile_rows < count, other=-1)
    store_rows(output, rows, columns, OUTPUTS, sums)
    if moments is not None:
        add_column_sums(moments, columns, OUTPUTS, sums)
        add_column_sums(moments + OUTPUTS, columns, OUTPUTS, sums * sums)


@triton.jit(do_not_specialize=["capacity"])
def sum_outer_products(
    features,  # (sources, INPUTS)
    gradient,  # (targets, OUTPUTS)
    output,  # (parts, offsets, INPUTS, OUTPUTS)
    sources,  # These three are the fields of `Pairs`.
    targets,
    counts,
    capacity,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Compute one block of features.T @ gradient per program, over a part of an offset's pairs."""
    block, offset, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    column_blocks: tl.constexpr = (OUTPUTS + WIDTH - 1) // WIDTH
    channels = block // column_blocks * HEIGHT + tl.arange(0, HEIGHT)
    columns = block % column_blocks * WIDTH + tl.arange(0, WIDTH)
    count = tl.load(counts + offset)
    sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for start in range(part * DEPTH, count, tl.num_programs(2) * DEPTH):
        pairs = start + tl.arange(0, DEPTH)
        source_rows = tl.load(sources + offset * capacity + pairs, mask=pairs < count, other=-1)
        target_rows = tl.load(targets + offset * capacity + pairs, mask=pairs < count, other=-1)
        left = load_rows(features, source_rows, channels, INPUTS)
        right = load_rows(gradient, target_rows, columns, OUTPUTS)
        sums = tl.dot(tl.trans(left), right, sums, input_precision="ieee")
    first_row = (part * tl.num_programs(1) + offset) * INPUTS
    store_rows(
        output, tl.where(channels < INPUTS, first_row + channels, -1), columns, OUTPUTS, sums
    )


@triton.jit
def load_rows(matrix, rows, columns, COLUMNS: tl.constexpr):
    """Return matrix[rows, columns], with zeros for row -1 and beyond the last column."""
    is_valid = (rows >= 0)[:, None] & (columns < COLUMNS)[None, :]
    element_indices = rows.to(tl.int64)[:, None] * COLUMNS + columns[None, :]
    return tl.load(matrix + element_indices, mask=is_valid, other=0.0)


@triton.jit
def store_rows(matrix, rows, columns, COLUMNS: tl.constexpr, values):
    """Set matrix[rows, columns] to `values`, except for row -1 and beyond the last column."""
    is_valid = (rows >= 0)[:, None] & (columns < COLUMNS)[None, :]
    element_indices = rows.to(tl.int64)[:, None] * COLUMNS + columns[None, :]
    tl.store(matrix + element_indices, values.to(matrix.dtype.element_ty), mask=is_valid)


@triton.jit
def add_column_sums(totals, columns, COLUMNS: tl.constexpr, values):
    """Add the sum of each column of `values` to totals[columns], atomically."""
    tl.atomic_add(totals + columns, tl.sum(values, axis=0), mask=columns < COLUMNS, sem="relaxed")

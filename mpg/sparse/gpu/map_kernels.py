"""Kernels that build a stencil's table from Morton keys, and rearrange it for the convolutions.

Here a table has the shape (targets, SLOTS): a row for each target, padded to a power of two.
"""

# Triton reads annotations as types of its own, so only its constants can have one.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

_X_BITS = tl.constexpr(0x1249249249249249)  # Every third bit of a Morton key.


# Triton would otherwise recompile whenever the divisibility of one of these integers changed.
@triton.jit(
    do_not_specialize=[
        "source_start",
        "source_count",
        "target_start",
        "target_count",
        "search_steps",
        "axis_bits",
    ]
)
def find_sources(
    keys,  # The sorted keys of each level, concatenated.
    table,
    occupancy,  # (targets,): a bit for each offset that has a source.
    source_start,
    source_count,
    target_start,
    target_count,
    search_steps,  # The bit length of `source_count`.
    axis_bits,  # Of each coordinate in a key of the target level.
    LEVEL_STEP: tl.constexpr,  # The target level minus the source level.
    OFFSETS: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Fill `ROWS` rows of `table` per program, by a binary search for each source's key."""
    rows, offsets = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, SLOTS)[None, :]
    is_row = rows < target_count
    queries = tl.load(keys + target_start + rows, mask=is_row, other=0)[:, None]
    is_valid = is_row[:, None] & (offsets < OFFSETS)
    if LEVEL_STEP > 0:
        queries = queries * 8 + offsets
    elif LEVEL_STEP < 0:
        is_valid &= (queries & 7) == offsets
        queries = queries >> 3
    elif OFFSETS > 1:
        x_bits = _X_BITS & ((tl.full((1, 1), 1, tl.int64) << 3 * axis_bits) - 1)
        queries, is_valid = _step_along_axis(queries, is_valid, x_bits, offsets % 3)
        queries, is_valid = _step_along_axis(queries, is_valid, x_bits << 1, offsets // 3 % 3)
        queries, is_valid = _step_along_axis(queries, is_valid, x_bits << 2, offsets // 9)

    sources = tl.zeros((ROWS, SLOTS), tl.int32)
    for step in range(search_steps):
        probes = sources + (1 << (search_steps - 1 - step))
        is_probed = is_valid & (probes < source_count)
        probed_keys = tl.load(keys + source_start + probes, mask=is_probed, other=0)
        sources = tl.where(is_probed & (probed_keys <= queries), probes, sources)
    is_valid &= tl.load(keys + source_start + sources) == queries
    entries = table + rows.to(tl.int64)[:, None] * SLOTS + offsets
    tl.store(entries, tl.where(is_valid, sources, -1), mask=is_row[:, None])
    tl.store(occupancy + rows, tl.sum(is_valid.to(tl.int32) << offsets, axis=1), mask=is_row)


@triton.jit
def _step_along_axis(keys, is_valid, axis_mask, direction):
    """Add `direction` - 1 to the coordinate in the `axis_mask` bits, and invalidate overflows."""
    coordinate = keys & axis_mask
    is_valid &= (direction != 0) | (coordinate != 0)
    is_valid &= (direction != 2) | (coordinate != axis_mask)
    # The carry of an increment passes through the other axes' bits, because they are all set.
    moved = tl.where(direction == 2, coordinate - axis_mask, coordinate + (direction - 1))
    return (keys - coordinate) | (moved & axis_mask), is_valid


@triton.jit(do_not_specialize=["count"])
def fill_tiles(
    table,
    targets,  # These four are the fields of `Tiles`, of which the first is an input.
    tile_sources,
    used_offsets,
    used_counts,
    count,
    OFFSETS: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Copy the used offsets of one tile of `targets` per program."""
    tile, tile_rows, offsets = tl.program_id(0), tl.arange(0, ROWS), tl.arange(0, SLOTS)
    is_row = tile * ROWS + tile_rows < count
    rows = tl.load(targets + tile * ROWS + tile_rows, mask=is_row, other=0)
    entries = table + rows[:, None] * SLOTS + offsets[None, :]
    sources = tl.load(entries, mask=is_row[:, None], other=-1)
    is_used = tl.max(sources, axis=0) >= 0
    slots = tile * OFFSETS + tl.cumsum(is_used.to(tl.int32), axis=0) - 1
    tile_entries = tile_sources + slots[None, :] * ROWS + tile_rows[:, None]
    tl.store(tile_entries, sources, mask=is_used[None, :])
    tl.store(used_offsets + slots, offsets, mask=is_used)
    tl.store(used_counts + tile, tl.sum(is_used.to(tl.int32), axis=0))


@triton.jit(do_not_specialize=["count"])
def append_pairs(
    table,
    pair_sources,  # These three are the fields of `Pairs`. `pair_counts` must start at zero.
    pair_targets,
    pair_counts,
    count,
    OFFSETS: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Append the pairs of `ROWS` rows of `table` per program to the list of each offset."""
    rows, offsets = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, SLOTS)
    entries = table + rows.to(tl.int64) * SLOTS + offsets[None, :]
    sources = tl.load(entries, mask=rows < count, other=-1)
    presence = (sources >= 0).to(tl.int32)
    starts = tl.atomic_add(
        pair_counts + offsets, tl.sum(presence, axis=0), mask=offsets < OFFSETS, sem="relaxed"
    )
    indices = (offsets * count + starts)[None, :] + tl.cumsum(presence, axis=0) - 1
    tl.store(pair_sources + indices, sources, mask=sources >= 0)
    tl.store(pair_targets + indices, rows, mask=sources >= 0)

"""The two matrix products of a sparse convolution, as loops over blocks held in registers.

Narrow layers do so little arithmetic per block that address computation matters. These code
generators therefore emit one loop for each width, in which nearly every address is a constant
offset.
"""

from collections.abc import Iterator
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from mpg.sparse.cpu.vectors import (
    BFLOATS,
    FLOATS,
    HAS_AVX512,
    INT32,
    INT64,
    LANES,
    IrArray,
    broadcast_scalar,
    define_instruction,
)

# For each block width, the number of accumulator rows that fit in registers with the operands.
_INDEXED_ROWS = {64: 6, 48: 8, 32: 8, 16: 8} if HAS_AVX512 else {16: 6}
# The same for the transposed product, as the heights of the blocks that cover `LANES` rows.
_PANEL_ROWS = {64: (6, 5, 5), 48: (8, 8), 32: (8, 8), 16: (16,)} if HAS_AVX512 else {16: (6, 5, 5)}
_UNROLL_FACTOR = 4  # A row of 16 channels is 8 or 16 words.
_ZERO = INT64(0)


@cache
def choose_block_width(channel_count: int) -> int:
    """Return the largest supported block width that divides `channel_count`."""
    return max(width for width in _INDEXED_ROWS if channel_count % width == 0)


@define_instruction(types.void)
def add_indexed_products(
    builder: Any,
    sums: IrArray,
    targets: IrArray,
    first_target: Any,
    left: IrArray,
    sources: IrArray,
    right: IrArray,
) -> None:
    """Emit sums[targets - first_target] += left[sources] @ right, for distinct `targets`.

    `left` and `right` contain words. `sums` and `right` are contiguous, and one block wide.
    """

    def emit_row_block(pair_indices: list[Any], width: int) -> None:
        """Emit the product for the pairs at `pair_indices`, which form one register block."""

        origin = _offset_address(
            builder, sums.get_address(_ZERO, _ZERO), builder.neg(first_target), width
        )
        sum_addresses = [
            _offset_address(builder, origin, _load_index(builder, targets, pair_index), width)
            for pair_index in pair_indices
        ]
        block = _RegisterBlock(builder, sum_addresses, width, right.dtype)
        rows = [
            left.get_address(_load_index(builder, sources, pair_index), _ZERO)
            for pair_index in pair_indices
        ]
        for depth in _emit_loop(builder, right.shape[0], _UNROLL_FACTOR):
            words = [_offset_address(builder, row, depth) for row in rows]
            factors = _offset_address(builder, right.get_address(_ZERO, _ZERO), depth, width)
            for step in map(INT64, range(_UNROLL_FACTOR)):
                column = [_offset_address(builder, word, step) for word in words]
                block.add_outer_product(column, _offset_address(builder, factors, step, width))
        block.store()

    pair_count = sources.shape[0]
    for width, height in _emit_width_branches(builder, right.shape[1], _INDEXED_ROWS):
        full_block_end = builder.sub(pair_count, builder.urem(pair_count, INT64(height)))
        for start in _emit_loop(builder, full_block_end, height):
            emit_row_block([builder.add(start, INT64(row)) for row in range(height)], width)
        with builder.if_then(builder.icmp_signed("<", full_block_end, pair_count)):
            # The last, short block repeats its last row, which stores the same sum twice.
            last = builder.sub(pair_count, INT64(1))
            pair_indices = [builder.add(full_block_end, INT64(row)) for row in range(height)]
            pair_indices = [
                builder.select(builder.icmp_signed("<", i, last), i, last) for i in pair_indices
            ]
            emit_row_block(pair_indices, width)


@define_instruction(types.void)
def add_transposed_product(
    builder: Any,
    sums: IrArray,
    left: IrArray,
    sources: IrArray | None,
    right: IrArray,
    targets: IrArray | None,
) -> None:
    """Emit sums += left[sources].T @ right[targets], from the top left corner.

    `sources` and `targets` may both be None, for all the rows. `right` is one block wide.
    """
    pair_count = (sources if isinstance(sources, IrArray) else right).shape[0]
    for width, heights in _emit_width_branches(builder, right.shape[1], _PANEL_ROWS):
        for first_row in _emit_loop(builder, left.shape[1], LANES):
            for bounds in pairwise(accumulate(heights, initial=0)):
                rows = list(map(INT64, range(*bounds)))
                addresses = [sums.get_address(builder.add(first_row, row), _ZERO) for row in rows]
                block = _RegisterBlock(builder, addresses, width, right.dtype)
                for pair_index in _emit_loop(builder, pair_count, 1):
                    words = left.get_address(_load_index(builder, sources, pair_index), first_row)
                    block.add_outer_product(
                        [_offset_address(builder, words, row) for row in rows],
                        right.get_address(_load_index(builder, targets, pair_index), _ZERO),
                    )
                block.store()


class _RegisterBlock:
    """A block of accumulators, emitted as stack slots that LLVM promotes to registers."""

    def __init__(self, builder: Any, rows: list[Any], width: int, word_type: Any) -> None:
        """Emit loads of the accumulators, from `rows`: the address of each row's first value."""
        self._builder, self._width, self._word_type = builder, width, word_type
        self._sum_addresses = [self._get_vector_addresses(row) for row in rows]
        self._sums = [
            [
                cgutils.alloca_once_value(builder, builder.load(sum_address, align=4))
                for sum_address in row
            ]
            for row in self._sum_addresses
        ]

    def add_outer_product(self, column: list[Any], row: Any) -> None:
        """Emit sums += column ⊗ row, from the addresses of each `column` word and of `row`."""
        builder = self._builder
        vectors = [builder.load(address, align=4) for address in self._get_vector_addresses(row)]
        for address, sums in zip(column, self._sums):
            word = builder.load(builder.bitcast(address, FLOATS.element.as_pointer()))
            word = broadcast_scalar(builder, word)
            for vector, total in zip(vectors, sums):
                builder.store(self._multiply_add(word, vector, builder.load(total)), total)

    def store(self) -> None:
        """Emit stores of the accumulators to the addresses that they were loaded from."""
        for sum_addresses, sums in zip(self._sum_addresses, self._sums):
            for sum_address, total in zip(sum_addresses, sums):
                self._builder.store(self._builder.load(total), sum_address, align=4)

    def _get_vector_addresses(self, row: Any) -> list[Any]:
        """Return the address of each vector in the block row that starts at `row`."""
        first = self._builder.bitcast(row, FLOATS.as_pointer())
        return [self._builder.gep(first, [INT64(index)]) for index in range(self._width // LANES)]

    def _multiply_add(self, word: Any, vector: Any, total: Any) -> Any:
        """Emit total + word * vector, as a dot product of pairs if words contain bfloat16."""
        builder = self._builder
        name, operands = f"llvm.fmuladd.v{LANES}f32", [word, vector, total]
        if self._word_type == types.uint32:
            pairs = ir.VectorType(BFLOATS.element, 2 * LANES)
            name = "llvm.x86.avx512bf16.dpbf16ps.512"
            operands = [total, builder.bitcast(vector, pairs), builder.bitcast(word, pairs)]
        signature = ir.FunctionType(FLOATS, [operand.type for operand in operands])
        function = cgutils.get_or_insert_function(builder.module, signature, name)
        return builder.call(function, operands)


def _load_index(builder: Any, indices: IrArray | None, position: Any) -> Any:
    """Emit a load of indices[position] as 64 bits, or return `position` if `indices` is None."""
    if isinstance(indices, IrArray):
        return builder.zext(indices.read(INT32, position), INT64)
    return position


def _offset_address(builder: Any, address: Any, steps: Any, words_per_step: int = 1) -> Any:
    """Emit the address that is `steps` times `words_per_step` words after `address`."""
    return builder.gep(address, [builder.mul(steps, INT64(words_per_step))])


def _emit_loop(builder: Any, stop: Any, step: int) -> Iterator[Any]:
    """Emit the caller's `for` body once, as a run-time loop over range(0, stop, step)."""
    with cgutils.for_range_slice(builder, _ZERO, stop, INT64(step)) as (index, _):
        yield index


def _emit_width_branches(
    builder: Any, width: Any, heights: dict[int, Any]
) -> Iterator[tuple[int, Any]]:
    """Yield each (width, height) of `heights`, inside a branch taken if it matches `width`."""
    for shape in heights.items():
        with builder.if_then(builder.icmp_signed("==", width, INT64(shape[0]))):
            yield shape

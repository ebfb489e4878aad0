"""Vector instructions for numba, whose own vectoriser cannot hold a matrix block in registers.

A vector is 16 float32 lanes. LLVM maps it to one AVX-512 register, two of AVX2 or four of NEON.

numpy has no bfloat16, so arrays hold it as uint16. Matrix products work on *words* of 32 bits:
one float32, or (as uint32) two bfloat16 that are neighbours along the axis being summed over.

Nothing here checks bounds, and the last axis of a row that is loaded or stored must be contiguous.
"""

import hashlib
import inspect
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_model

from mpg.compiled import compiled

_CPU_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
HAS_AVX512 = "+avx512f" in _CPU_FEATURES
HAS_BFLOAT16 = "+avx512bf16" in _CPU_FEATURES

LANES = 16

_SOURCES = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
_SOURCE_HASH = hashlib.sha256(b"".join(_SOURCES)).hexdigest()[:8]


def vectorised(function: Callable[..., Any]) -> Any:
    """Compile a function that uses these instructions. It may slice arrays, but not allocate."""
    # Numba's cache does not detect changes to other files, whose instructions and constants are
    # inlined, but its key includes the function's name.
    function.__qualname__ += f"_{_SOURCE_HASH}"
    return compiled(function, _nrt=False)  # Threads would contend for each slice's reference count.


class _BFloat(ir.Type):
    """LLVM's bfloat type, which llvmlite does not define."""

    def _to_string(self) -> str:
        """Return the type's name in LLVM IR."""
        return "bfloat"


INT32, INT64 = ir.IntType(32), ir.IntType(64)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
BFLOATS = ir.VectorType(_BFloat(), LANES)


class _VectorType(types.Type):
    """The numba type of a vector of `LANES` float32 values."""


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    """The data model that maps `_VectorType` to an LLVM vector."""

    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


_VECTOR = _VectorType("vector")


class IrArray:
    """A numba array during code generation, with methods that emit IR to access it."""

    def __init__(self, context: Any, builder: Any, numba_type: Any, value: Any) -> None:
        self._context, self._builder, self._type = context, builder, numba_type
        self._fields = context.make_array(numba_type)(context, builder, value)
        self.dtype = numba_type.dtype
        self.shape = cgutils.unpack_tuple(builder, self._fields.shape)

    def get_address(self, *indices: Any) -> Any:
        """Emit the address of the element at `indices`."""
        return cgutils.get_item_pointer(
            self._context, self._builder, self._type, self._fields, indices
        )

    def read(self, ir_type: ir.Type, *indices: Any) -> Any:
        """Emit an unaligned load of a value of `ir_type`, starting at `indices`."""
        address = self._builder.bitcast(self.get_address(*indices), ir_type.as_pointer())
        return self._builder.load(address, align=1)

    def write(self, value: Any, *indices: Any) -> None:
        """Emit an unaligned store of `value`, starting at `indices`."""
        address = self._builder.bitcast(self.get_address(*indices), value.type.as_pointer())
        self._builder.store(value, address, align=1)


def define_instruction(result_type: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that turns `emit(builder, *arguments)` into a numba intrinsic.

    `emit` writes LLVM IR, and receives arrays as `IrArray`. `result_type` is the numba type that
    the intrinsic returns.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        """Return the intrinsic whose code `emit` generates."""

        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            """Wrap the array arguments, and call `emit`."""
            arguments = [
                IrArray(context, builder, numba_type, value)
                if isinstance(numba_type, types.Array)
                else value
                for numba_type, value in zip(signature.args, values)
            ]
            return emit(builder, *arguments) or context.get_dummy_value()

        def resolve_signature(_: Any, *numba_types: Any) -> Any:
            """Return the signature, with every integer as int64, and the code generator."""
            numba_types = tuple(
                types.int64 if isinstance(numba_type, types.Integer) else numba_type
                for numba_type in numba_types
            )
            return result_type(*numba_types), generate_code

        resolve_signature.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
        resolve_signature.__name__ = emit.__name__
        return intrinsic(resolve_signature)

    return decorate


def broadcast_scalar(builder: Any, scalar: Any) -> Any:
    """Emit a vector with the float32 `scalar` in every lane."""
    first = builder.insert_element(FLOATS(ir.Undefined), scalar, INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT32, LANES)(None))


@define_instruction(_VECTOR)
def splat(builder: Any, value: Any) -> Any:
    """Return a vector with the float32 `value` in every lane."""
    return broadcast_scalar(builder, value)


@define_instruction(_VECTOR)
def load(builder: Any, array: IrArray, row: Any, column: Any) -> Any:
    """Return array[row, column : column + 16] as a vector, from float32 or bfloat16."""
    if array.dtype == types.uint16:
        return builder.fpext(array.read(BFLOATS, row, column), FLOATS)
    return array.read(FLOATS, row, column)


@define_instruction(_VECTOR)
def load_column(builder: Any, array: IrArray, row: Any, column: Any) -> Any:
    """Return array[row : row + 16, column] as a vector, from float32."""
    vector = FLOATS(ir.Undefined)
    for lane in range(LANES):
        value = array.read(FLOATS.element, builder.add(row, INT64(lane)), column)
        vector = builder.insert_element(vector, value, INT32(lane))
    return vector


@define_instruction(types.void)
def store(builder: Any, array: IrArray, row: Any, column: Any, vector: Any) -> None:
    """Set array[row, column : column + 16] to `vector`, in float32 or bfloat16."""
    if array.dtype == types.uint16:
        vector = builder.fptrunc(vector, BFLOATS)
    array.write(vector, row, column)


@define_instruction(types.void)
def store_words(builder: Any, words: IrArray, row: Any, column: Any, even: Any, odd: Any) -> None:
    """Set 16 words to the lanes of `even`, interleaved with `odd` if words hold two values."""
    if words.dtype == types.uint32:
        interleaved_lanes = [lane + half for lane in range(LANES) for half in (0, LANES)]
        halves = builder.fptrunc(even, BFLOATS), builder.fptrunc(odd, BFLOATS)
        even = builder.shuffle_vector(*halves, ir.VectorType(INT32, 2 * LANES)(interleaved_lanes))
    words.write(even, row, column)


@define_instruction(types.int64)
def get_values_per_word(builder: Any, words: IrArray) -> Any:
    """Return 2 for bfloat16 words and 1 for float32 words, as a compile-time constant."""
    return INT64(2 if words.dtype == types.uint32 else 1)


@define_instruction(_VECTOR)
def select_greater(builder: Any, left: Any, right: Any, if_true: Any, if_false: Any) -> Any:
    """Return np.where(left > right, if_true, if_false) for vectors."""
    return builder.select(builder.fcmp_ordered(">", left, right), if_true, if_false)


def _define_operator(python_operator: Callable[..., Any], opcode: str) -> None:
    """Overload `python_operator` for vectors, as the LLVM instruction `opcode`."""

    @define_instruction(_VECTOR)
    def apply_operator(builder: Any, left: Any, right: Any) -> Any:
        """Emit the instruction, allowing LLVM to fuse multiplications and additions."""
        return getattr(builder, opcode)(left, right, flags=["contract"])

    @overload(python_operator)
    def select_implementation(left, right):  # type: ignore[no-untyped-def]
        """Return the implementation if both operands are vectors, or else None."""
        return (
            (lambda left, right: apply_operator(left, right)) if left == right == _VECTOR else None
        )


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")


@define_instruction(types.boolean)
def claim_task(builder: Any, counter: IrArray, task: Any) -> Any:
    """Atomically claim `task`, and return whether this thread is the first to do so.

    Every thread must try all tasks, in ascending order.
    """
    next_task = builder.add(task, INT64(1))
    swap = builder.cmpxchg(counter.get_address(INT64(0)), task, next_task, "monotonic")
    return builder.extract_value(swap, 1)

"""Fixtures that run a test on every sparse-convolution engine."""

from importlib.util import find_spec

import pytest
import torch

from mpg.errors import EngineError
from mpg.sparse import Engine, select_engine

ENGINES = ["torch-fp32", "torch-bf16", "numba-fp32", "numba-bf16", "triton-fp32", "triton-bf16"]


@pytest.fixture(scope="session")
def patched_interpreter():
    """Patch Triton's interpreter, which truncates to bf16 and multiplies its bit patterns.

    It also sets up the language again at each nested call, which takes most of its time.
    """
    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

    multiply, truncate = InterpreterBuilder.create_dot, InterpreterBuilder.create_fp_trunc

    set_up_and_call, called_modules = InterpretedFunction.__call__, set()

    def call_nested(function, *arguments, **keywords):
        if function.fn.__module__ in called_modules:
            return function.rewrite()(*arguments, **keywords)
        called_modules.add(function.fn.__module__)
        return set_up_and_call(function, *arguments, **keywords)

    def widen_and_multiply(builder, left, right, *other_arguments):
        if left.dtype == tl.bfloat16:
            left, right = (builder.cast_impl(operand, tl.float32) for operand in (left, right))
        return multiply(builder, left, right, *other_arguments)

    def round_to_nearest(builder, source, dtype):
        if dtype.scalar != tl.bfloat16:
            return truncate(builder, source, dtype)
        bits = torch.tensor(source.data).bfloat16().view(torch.uint16)
        return TensorHandle(bits.numpy(), tl.bfloat16)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InterpreterBuilder, "create_dot", widen_and_multiply)
        patch.setattr(InterpreterBuilder, "create_fp_trunc", round_to_nearest)
        patch.setattr(InterpretedFunction, "__call__", call_nested)
        yield


@pytest.fixture(scope="session", params=[*ENGINES, "minkowski-fp32"])
def engine(request):
    """Return each engine that can run here. Without a GPU, Triton runs in its interpreter."""
    name, precision = request.param.split("-")
    if name == "triton" and find_spec("triton") and not torch.cuda.is_available():
        from mpg.sparse.gpu.grid import TritonGrid

        request.getfixturevalue("patched_interpreter")
        dtype = torch.float32 if precision == "fp32" else torch.bfloat16
        return Engine(name, torch.device("cpu"), dtype, TritonGrid)
    try:
        return select_engine(name, precision=precision)
    except EngineError as error:
        pytest.skip(str(error).splitlines()[0])

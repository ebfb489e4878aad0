"""Selection of the fastest working engine. Each engine's module is imported on demand."""

import sys
from contextlib import suppress
from dataclasses import replace
from functools import cache

import torch

from mpg.errors import EngineError
from mpg.sparse.devices import describe_unused_gpu, select_device
from mpg.sparse.engine import Engine
from mpg.sparse.engine_benchmark import passes_benchmark
from mpg.sparse.torch_engine import TorchGrid

_cached_passes_benchmark = cache(passes_benchmark)
_PRECISIONS = {"auto": None, "fp32": torch.float32, "bf16": torch.bfloat16}
NO_TRITON_NOTICE = (
    "The GPU is not used: without Triton, it is slower than the CPU at this effort. "
    "Choose the device cuda to use it anyway."
)
SLOW_GPU_NOTICE = (
    "The GPU is not used: in a short trial, it was slower than the CPU. "
    "Choose the device cuda to use it anyway."
)


def select_engine(
    name: str = "auto",
    device: str = "auto",
    precision: str = "auto",
    *,
    has_small_batches: bool = False,
) -> Engine:
    """Return the engine `name` on `device`. Each `auto` selects the fastest option that works.

    Raises `EngineError` for an unknown or unavailable option.

    name: auto, torch, numba, triton or minkowski
    device: auto, cpu, cuda, cuda:N or mps
    precision: auto, fp32 or bf16 (of activations; the weights stay in float32)
    has_small_batches: whether `auto` should prefer the CPU to the torch engine on a GPU, whose
        kernel launches take longer than the numba engine's whole step with `--effort standard`
    """
    if name not in _ENGINE_FACTORIES:
        raise EngineError(
            f"There is no engine {name!r}. Choose from {', '.join(_ENGINE_FACTORIES)}."
        )
    if precision not in _PRECISIONS:
        choices = ", ".join(_PRECISIONS)
        raise EngineError(f"There is no precision {precision!r}. Choose from {choices}.")
    engine = _ENGINE_FACTORIES[name](device, _PRECISIONS[precision])
    if name == device == "auto" and engine.device.type == "cuda":
        with suppress(EngineError):  # this CPU may lack the requested precision
            cpu_engine = _create_numba_engine("cpu", _PRECISIONS[precision])
            if has_small_batches and engine.name == "torch":
                return replace(cpu_engine, notice=NO_TRITON_NOTICE)
            if not _cached_passes_benchmark(engine, cpu_engine):
                return replace(cpu_engine, notice=SLOW_GPU_NOTICE)
    return replace(engine, notice=describe_unused_gpu()) if device == "auto" else engine


def select_dense_backend(device: str = "auto") -> tuple[torch.device, torch.dtype]:
    """Return the device and the precision for a dense network, without any engine's trial.

    Raises `EngineError` if `device` is invalid or unusable.
    """
    selected_device = select_device(device)
    return selected_device, torch.bfloat16 if _has_bfloat16(selected_device) else torch.float32


def _has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has instructions for bfloat16 matrix products."""
    if device.type == "cpu":
        from mpg.sparse.cpu.vectors import HAS_BFLOAT16

        return HAS_BFLOAT16
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def _create_fastest_engine(device: str, dtype: torch.dtype | None) -> Engine:
    """Return numba for a CPU; for a GPU, Triton if it passes its benchmark, or else torch."""
    device_type = select_device(device).type
    if device_type == "cpu":
        return _create_numba_engine(device, dtype)
    fallback = _create_torch_engine(device, dtype)
    if device_type == "cuda":
        with suppress(EngineError):
            candidate = _create_triton_engine(device, dtype)
            if _cached_passes_benchmark(candidate, replace(fallback, dtype=torch.float32)):
                return candidate
    return fallback


def _create_torch_engine(device: str, dtype: torch.dtype | None) -> Engine:
    """Return the torch engine, which runs on any device. `dtype` defaults to float32."""
    return Engine("torch", select_device(device), dtype or torch.float32, TorchGrid)


def _create_numba_engine(device: str, dtype: torch.dtype | None) -> Engine:
    """Return the numba engine. Raises `EngineError` unless `device` is auto or cpu."""
    from mpg.sparse.cpu.grid import NumbaGrid
    from mpg.sparse.cpu.memory import keep_freed_memory

    if device not in ("auto", "cpu"):
        raise EngineError(f"The numba engine runs on the CPU, not {device}. Use the engine auto.")
    cpu = torch.device("cpu")
    dtype = _select_activation_dtype(dtype, _has_bfloat16(cpu), "This CPU")
    keep_freed_memory()
    return Engine("numba", cpu, dtype, NumbaGrid)


def _create_triton_engine(device: str, dtype: torch.dtype | None) -> Engine:
    """Return the Triton engine. Raises `EngineError` without Triton or an NVIDIA GPU."""
    gpu = select_device(device)
    if gpu.type != "cuda":
        raise EngineError("The triton engine needs an NVIDIA GPU. Use the engine auto.")
    try:
        from mpg.sparse.gpu.grid import TritonGrid
    except ImportError as error:
        remedy = "Run pip install triton, or" if sys.platform == "linux" else "It needs Linux, so"
        raise EngineError(
            f"Triton cannot be loaded ({error}). {remedy} use the engine auto."
        ) from error
    dtype = _select_activation_dtype(dtype, _has_bfloat16(gpu), "This GPU")
    return Engine("triton", gpu, dtype, TritonGrid)


def _create_minkowski_engine(device: str, dtype: torch.dtype | None) -> Engine:
    """Return the Minkowski engine. Raises `EngineError` if it is not built for `device`."""
    from mpg.sparse.minkowski_engine import MinkowskiGrid, import_minkowski

    has_cuda = import_minkowski().is_cuda_available()
    selected_device = select_device("cpu" if device == "auto" and not has_cuda else device)
    if selected_device.type != "cpu" and not (selected_device.type == "cuda" and has_cuda):
        raise EngineError(f"This MinkowskiEngine was not built for {device}. Use the device cpu.")
    dtype = _select_activation_dtype(dtype, False, "MinkowskiEngine")
    return Engine("minkowski", selected_device, dtype, MinkowskiGrid)


def _select_activation_dtype(
    requested_dtype: torch.dtype | None, has_bfloat16: bool, backend_name: str
) -> torch.dtype:
    """Return `requested_dtype`, or if it is None, bfloat16 where supported and else float32.

    Raises `EngineError`, which names `backend_name`, if bfloat16 is requested but unsupported.
    """
    if requested_dtype == torch.bfloat16 and not has_bfloat16:
        raise EngineError(f"{backend_name} cannot compute in bf16. Use the precision auto.")
    return requested_dtype or (torch.bfloat16 if has_bfloat16 else torch.float32)


_ENGINE_FACTORIES = {
    "auto": _create_fastest_engine,
    "torch": _create_torch_engine,
    "numba": _create_numba_engine,
    "triton": _create_triton_engine,
    "minkowski": _create_minkowski_engine,
}

"""Selection of an engine, a device and a precision."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from mpg.errors import EngineError
from mpg.sparse import devices, select_dense_backend, select_engine, selection
from mpg.sparse.engine_benchmark import passes_benchmark
from mpg.sparse.minkowski_engine import import_minkowski
from mpg.sparse.torch_engine import TorchGrid

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")


def test_select_engine_returns_numba_for_cpu():
    engine = select_engine(device="cpu", precision="fp32")
    assert (engine.name, engine.device, engine.notice) == ("numba", torch.device("cpu"), None)
    assert engine.description.startswith(f"CPU, {torch.get_num_threads()} thread")
    assert engine.description.endswith("(numba, fp32)")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "spconv"}, "no engine 'spconv'. Choose from auto, torch"),
        ({"device": "gpu"}, "no device 'gpu'. Choose auto, cpu"),
        ({"device": "cuda:x"}, "no device 'cuda:x'"),
        ({"device": "cuda:99"}, "cuda:99 cannot be used"),
        ({"precision": "fp8"}, "no precision 'fp8'"),
        ({"name": "numba", "device": "cuda"}, "runs on the CPU"),
        ({"name": "triton", "device": "cpu"}, "needs an NVIDIA GPU"),
    ],
)
def test_select_engine_rejects_invalid_arguments(arguments, message):
    with pytest.raises(EngineError, match=message):
        select_engine(**arguments)


def test_missing_minkowski_error_names_install_script(monkeypatch):
    import_minkowski.cache_clear()
    monkeypatch.setitem(sys.modules, "MinkowskiEngine", None)
    with pytest.raises(EngineError, match=r"install_minkowski\.sh"):
        select_engine("minkowski")


@without_gpu
def test_select_engine_reports_unusable_nvidia_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert select_engine().notice is None
    (tmp_path / ("nvidia-smi.exe" if sys.platform == "win32" else "nvidia-smi")).touch(mode=0o755)
    assert "NVIDIA GPU" in select_engine().notice
    assert "pytorch.org" in select_engine().notice
    assert select_engine(device="cpu").notice is None


class SlowGrid(TorchGrid):
    elapsed_seconds = 0

    def from_engine_layout(self, features):
        SlowGrid.elapsed_seconds += 1
        return super().from_engine_layout(features)


@pytest.fixture
def simulated_clock(monkeypatch):
    """Give the benchmark a clock that only `SlowGrid` advances, so that load cannot affect it."""
    clock = SimpleNamespace(perf_counter=lambda: SlowGrid.elapsed_seconds)
    monkeypatch.setattr("mpg.sparse.engine_benchmark.time", clock)


class WrongGradientGrid(TorchGrid):
    def convolve(self, features, kernel, stencil):
        return super().convolve(features, 2 * kernel - kernel.detach(), stencil)


class NanGrid(TorchGrid):
    def from_engine_layout(self, features):
        return features * torch.nan


class FailingGrid(TorchGrid):
    def convolve(self, features, kernel, stencil):
        raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("candidate", "reference", "expected"),
    [
        (TorchGrid, SlowGrid, True),
        (SlowGrid, TorchGrid, False),
        (WrongGradientGrid, SlowGrid, False),
        (NanGrid, SlowGrid, False),
        (FailingGrid, TorchGrid, False),
    ],
)
def test_benchmark_accepts_only_correct_and_faster_engine(
    simulated_clock, candidate, reference, expected
):
    engine = select_engine("torch", "cpu")
    engines = [replace(engine, grid_type=grid_type) for grid_type in (candidate, reference)]
    assert passes_benchmark(*engines, side_length=6) == expected


def test_benchmark_tolerates_bf16_rounding(simulated_clock):
    reference = replace(select_engine("torch", "cpu"), grid_type=SlowGrid)
    assert passes_benchmark(select_engine("torch", "cpu", "bf16"), reference, side_length=6)


@pytest.fixture
def gpu_without_triton(monkeypatch):
    """Imitate Windows with an NVIDIA GPU: CUDA works, but Triton cannot be imported."""
    monkeypatch.setattr(devices, "_describe_cuda_error", lambda index: None)
    monkeypatch.setitem(sys.modules, "mpg.sparse.gpu.grid", None)
    monkeypatch.setattr(selection, "_cached_passes_benchmark", lambda *engines: True)
    monkeypatch.setattr(selection, "sys", SimpleNamespace(platform="win32"))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"has_small_batches": True}, ("numba", "cpu", selection.NO_TRITON_NOTICE)),
        ({"has_small_batches": False}, ("torch", "cuda", None)),
        ({"has_small_batches": True, "device": "cuda"}, ("torch", "cuda", None)),
        ({"has_small_batches": True, "name": "torch"}, ("torch", "cuda", None)),
    ],
)
def test_auto_prefers_cpu_for_small_batches_without_triton(gpu_without_triton, arguments, expected):
    engine = select_engine(**arguments)
    assert (engine.name, engine.device.type, engine.notice) == expected


@pytest.mark.parametrize(
    ("device", "expected"), [("auto", ("cpu", selection.SLOW_GPU_NOTICE)), ("cuda", ("cuda", None))]
)
def test_auto_prefers_cpu_to_gpu_that_loses_trial(
    gpu_without_triton, monkeypatch, device, expected
):
    def prefer_numba(candidate, reference):
        return reference.name != "numba"

    monkeypatch.setattr(selection, "_cached_passes_benchmark", prefer_numba)
    engine = select_engine(device=device)
    assert (engine.device.type, engine.notice) == expected


def test_dense_backend_matches_cpu_engine():
    engine = select_engine(device="cpu")
    assert select_dense_backend("cpu") == (engine.device, engine.dtype)


def test_triton_error_does_not_suggest_pip_on_windows(gpu_without_triton):
    with pytest.raises(EngineError, match="It needs Linux, so use the engine auto"):
        select_engine("triton")

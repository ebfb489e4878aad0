"""Device selection, and diagnosis of a GPU that torch cannot use."""

import re
import shutil

import torch

from mpg.errors import EngineError

_CUDA_REMEDY = (
    "Update the NVIDIA driver, and install a CUDA build of PyTorch for this GPU from pytorch.org."
)


def select_device(name: str) -> torch.device:
    """Return the device for `name`: auto, cpu, cuda, cuda:N or mps.

    Raises `EngineError` if the name is invalid or the device is unusable.
    """
    if name == "auto":
        # Apple's GPU has only the torch engine, which has not been shown to outperform its CPU.
        name = "cpu" if _describe_cuda_error(0) else "cuda"
    if name == "mps" and not torch.backends.mps.is_available():
        raise EngineError("This machine has no Apple GPU that PyTorch can use. Use the device cpu.")
    if name in ("cpu", "mps"):
        return torch.device(name)
    match = re.fullmatch(r"cuda(?::([0-9]+))?", name)
    if not match:
        raise EngineError(f"There is no device {name!r}. Choose auto, cpu, cuda, cuda:N or mps.")
    index = int(match[1] or 0)
    if reason := _describe_cuda_error(index):
        raise EngineError(f"The device {name} cannot be used: {reason}")
    return torch.device("cuda", index)


def describe_unused_gpu() -> str | None:
    """Return a notice if this machine has an NVIDIA GPU that torch cannot use, or else None."""
    has_nvidia_driver = shutil.which("nvidia-smi") is not None
    if has_nvidia_driver and (reason := _describe_cuda_error(0)):
        return f"This machine has an NVIDIA GPU, but training runs on the CPU: {reason}"
    return None


def _describe_cuda_error(index: int) -> str | None:
    """Return why the GPU `index` is unusable and the remedy, or None if it is usable."""
    if not torch.backends.cuda.is_built():
        return "this PyTorch was built without CUDA. Install a CUDA build from pytorch.org."
    if not torch.cuda.is_available():
        return f"PyTorch finds no GPU. {_CUDA_REMEDY}"
    if index >= (gpu_count := torch.cuda.device_count()):
        return f"the last GPU on this machine is cuda:{gpu_count - 1}. Choose another."
    try:
        # A GPU that is too old or too new for this build is listed, and fails at its first kernel.
        torch.ones(1, device=f"cuda:{index}").add(1).item()
    except RuntimeError as error:
        return f"{str(error).splitlines()[0].rstrip('.')}. {_CUDA_REMEDY}"
    return None

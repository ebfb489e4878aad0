"""Zero-copy conversion between tensors and arrays, aligned allocation and allocator tuning."""

import ctypes
import math
import platform

import numpy as np
import torch
from torch import Tensor

from mpg.compiled import compiled

FLOAT32 = np.dtype(np.float32)
_CACHE_LINE = 64
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


def as_array(tensor: Tensor) -> np.ndarray:
    """Return a NumPy view of `tensor`, in which bfloat16 is represented as uint16."""
    tensor = tensor.detach()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def as_tensor(values: np.ndarray) -> Tensor:
    """Return a tensor view of `values`, in which 16-bit values are interpreted as bfloat16."""
    tensor = torch.from_numpy(values)
    return tensor.view(torch.bfloat16) if values.itemsize == 2 else tensor


def as_words(values: np.ndarray) -> np.ndarray:
    """Return a view of `values` as 32-bit words: float32, or pairs of bfloat16 as uint32."""
    return values.view(np.uint32) if values.itemsize == 2 else values


def allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an uninitialised array that starts on a cache line, so that no vector spans two."""
    buffer = np.empty(math.prod(shape) * dtype.itemsize + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, buffer, offset=_compute_alignment_offset(buffer))


@compiled
def _compute_alignment_offset(buffer: np.ndarray) -> int:
    """Return the number of bytes from the start of `buffer` to a cache line boundary."""
    return -buffer.ctypes.data & (_CACHE_LINE - 1)


def keep_freed_memory() -> None:
    """Configure glibc to reuse up to 2 GiB of freed blocks of up to 32 MiB each.

    By default it returns each step's activations to the system, and page-faults them in again.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)

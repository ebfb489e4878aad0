"""Parallel execution of a kernel's tasks, on as many threads as torch is configured to use.

Threads claim tasks through an atomic counter, so a busy core does not delay the others. The
division into tasks is independent of the thread count, and therefore so are the results.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from mpg.sparse.cpu.memory import FLOAT32, allocate_aligned

# Waking a thread takes tens of microseconds, so each must have about this many cycles of work.
_CYCLES_PER_THREAD = 400_000
_SCRATCH_WORDS = 32 * 1024  # Enough for a tile of sums, or for two panels.

_pool = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="convolution")


class _Scratch(threading.local):
    """A thread-local buffer for a kernel's intermediate values."""

    def __init__(self) -> None:
        self.words = allocate_aligned((_SCRATCH_WORDS,), FLOAT32)


_scratch = _Scratch()


def run_tasks(kernel: Callable[..., None], *arguments: Any, cycles: float) -> None:
    """Call `kernel(counter, scratch, *arguments)` on each thread, and wait for all of them.

    `cycles` is the estimated total cost in CPU cycles, which limits the number of threads.
    """
    counter = np.zeros(1, np.int64)
    thread_count = min(torch.get_num_threads(), int(cycles / _CYCLES_PER_THREAD))
    futures = [
        _pool.submit(_run_kernel, kernel, counter, arguments) for _ in range(thread_count - 1)
    ]
    _run_kernel(kernel, counter, arguments)
    for future in futures:
        if not future.cancel():
            future.result()


def _run_kernel(
    kernel: Callable[..., None], counter: np.ndarray, arguments: tuple[Any, ...]
) -> None:
    """Call `kernel` with the current thread's scratch buffer."""
    kernel(counter, _scratch.words, *arguments)

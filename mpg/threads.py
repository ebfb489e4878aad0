"""Threads for work that releases the GIL: numpy, scipy and compiled functions."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

THREAD_COUNT = (
    len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
)


def map_in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield `function(item)` in order from a thread pool. Closing early cancels pending items."""
    pool = ThreadPoolExecutor(THREAD_COUNT)
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)

"""Returning freed memory to the operating system."""

import ctypes
import sys

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_freed_memory() -> None:
    """Call glibc's `malloc_trim` where it exists.

    glibc keeps each thread's freed arrays for reuse, which adds up to gigabytes over many blocks.
    """
    if _malloc_trim is not None:
        _malloc_trim(0)

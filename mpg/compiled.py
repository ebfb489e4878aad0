"""The decorator with which this project compiles functions with numba."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys


class _CompilerFreeCache(FunctionCache):
    """Loads cached machine code without first loading numba's compiler.

    The base class imports all of numba's implementations, and with them SciPy, which costs each
    process about a second. Cached code needs only the runtime, and a compilation imports the rest.
    """

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Return the cached code for `signature`, or None if there is none."""
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, target_context)


def compiled(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Apply `numba.njit` with disk caching and without the GIL. Accepts further njit `options`.

    Numba caches in NUMBA_CACHE_DIR, else beside the source, else (in a read-only install) in the
    user's cache directory. It notices edits to the function's own file only, so keep compiled
    functions that call each other in one file.
    """
    if function is None:
        return partial(compiled, **options)
    dispatcher = numba.njit(function, **{"nogil": True, "error_model": "numpy", **options})
    with suppress(RuntimeError):  # No directory is writable, so compile in every process.
        dispatcher._cache = _CompilerFreeCache(function)  # type: ignore[attr-defined]
    return dispatcher

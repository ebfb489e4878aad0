"""Imports on a background thread, of modules that are slow to load and not needed yet."""

from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

_thread_pool = ThreadPoolExecutor(1)


def preload_module(name: str) -> None:
    """Start importing the module `name`. A failure is raised by its next import instead."""
    _thread_pool.submit(import_module, name)


def wait_for_preloading() -> None:
    """Block until the started imports end, so that the caller sees no half-imported package."""
    _thread_pool.submit(lambda: None).result()

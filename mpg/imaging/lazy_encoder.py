"""The image encoder, whose libraries are imported while the first views are being rendered."""

import gc
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from importlib import import_module
from pathlib import Path

import numpy as np

from mpg.imaging.extraction import Encode

MODEL_MODULE = "mpg.imaging.encoder"  # with torch, it takes seconds


class LazyEncoder:
    """Starts the import in a thread, and creates the `ImageEncoder` for the first image."""

    def __init__(self, weights_directory: Path, device: str) -> None:
        self._weights_directory, self._device = weights_directory, device
        pool = ThreadPoolExecutor(1)
        self._import = pool.submit(_import_model_module)
        pool.shutdown(wait=False)

    def encode_images(self, images: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        """Call `ImageEncoder.encode_images`. Raises `WeightsError` if the weights are damaged."""
        return self._encode(images)

    @cached_property
    def _encode(self) -> Encode:
        self._import.result()
        from mpg.imaging.encoder import ImageEncoder

        return ImageEncoder(self._weights_directory, self._device).encode_images


def _import_model_module() -> None:
    """Import `MODEL_MODULE` without garbage collection, which would take a quarter of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        import_module(MODEL_MODULE)
    finally:
        if was_enabled:
            gc.enable()

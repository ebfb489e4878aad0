"""The engine that uses MinkowskiEngine 0.5.4, the papers' optional reference implementation."""

import collections
import collections.abc
import warnings
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mpg.errors import EngineError
from mpg.sparse.engine import DUPLICATE_VOXEL_MESSAGE, Grid, Stencil


@cache
def import_minkowski() -> ModuleType:
    """Import and return MinkowskiEngine. Raises `EngineError` if that fails."""
    # MinkowskiEngine imports this from its location before Python 3.10.
    collections.Sequence = collections.abc.Sequence  # type: ignore[attr-defined]
    try:
        with warnings.catch_warnings(action="ignore"):  # A CPU build warns that it lacks CUDA.
            import MinkowskiEngine
    except ImportError as error:
        raise EngineError(
            f"MinkowskiEngine cannot be loaded ({error}).\n"
            "Build it with packaging/install_minkowski.sh, or use the engine auto."
        ) from error
    return MinkowskiEngine


class MinkowskiGrid(Grid):
    """A `Grid` that uses MinkowskiEngine's coordinate manager and convolutions."""

    def __init__(self, coordinates: Tensor, dtype: torch.dtype) -> None:
        super().__init__(coordinates, dtype)
        self._library = library = import_minkowski()
        map_type = (
            library.CoordinateMapType.CUDA if coordinates.is_cuda else library.CoordinateMapType.CPU
        )
        # By default, the manager makes OpenMP use every core, which affects torch too.
        thread_count = torch.get_num_threads()
        self._manager = library.CoordinateManager(3, thread_count, map_type)
        key, _ = self._manager.insert_and_map(coordinates)
        if self._manager.size(key) != len(coordinates):
            raise ValueError(DUPLICATE_VOXEL_MESSAGE)
        self._keys = [key]

    def convolve(self, features: Tensor, kernel: Tensor, stencil: Stencil) -> Tensor:
        """Convolve `features` with MinkowskiEngine's autograd functions."""
        if stencil.size == 1:
            return features @ kernel[0]
        from MinkowskiEngineBackend._C import ConvolutionMode

        library = self._library
        function = library.MinkowskiConvolutionFunction
        if stencil.target < stencil.source:
            function = library.MinkowskiConvolutionTransposeFunction
        stride = 1 if stencil.source == stencil.target else 2
        kernel_generator = library.KernelGenerator(stencil.size, stride, dimension=3)
        keys = self._get_coordinate_key(stencil.source), self._get_coordinate_key(stencil.target)
        mode = ConvolutionMode.DEFAULT
        return function.apply(features, kernel, kernel_generator, mode, *keys, self._manager)

    def _get_coordinate_key(self, level: int) -> Any:
        """Return the key of the coordinate map of `level`, creating the map on first use."""
        while len(self._keys) <= level:
            self._keys.append(self._manager.stride(self._keys[-1], 2))
        return self._keys[level]

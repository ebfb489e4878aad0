"""Array helpers, and dataclasses that are stored as one memory-mapped .npy file per field."""

import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, ClassVar, Literal, Self

import numpy as np

MapMode = Literal["r", "c", "r+"]

# numpy reads a header with `ast`, which threads cannot share before Python 3.11.8 and 3.12.2.
_LOAD_LOCK = threading.Lock()


class ArrayRecord:
    """The base class of dataclasses whose fields are all arrays."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def save(self, directory: Path) -> None:
        """Write each field to `directory` as a .npy file."""
        directory.mkdir(parents=True, exist_ok=True)
        for name, array in self._get_arrays().items():
            np.save(directory / f"{name}.npy", array)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Memory-map the fields that `save` wrote to `directory`."""
        return cls(
            **{name: map_array(directory / f"{name}.npy") for name in cls.__dataclass_fields__}
        )

    def _get_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays by field name."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}


class Columns(ArrayRecord):
    """Extends `ArrayRecord` with row indexing, for arrays that all have one row per item."""

    def __len__(self) -> int:
        return len(getattr(self, next(iter(self.__dataclass_fields__))))

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return type(self)(*(array[rows] for array in self._get_arrays().values()))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Return one record with the rows of all `parts`."""
        return cls(*map(np.concatenate, zip(*(part._get_arrays().values() for part in parts))))


def find_first_indices(keys: np.ndarray) -> np.ndarray:
    """Return the index of the first occurrence of each distinct key, in ascending order of keys.

    `np.unique` returns the same, but from a stable sort, which is several times slower.
    """
    order = np.argsort(keys)
    sorted_keys, is_first = keys[order], np.ones(len(keys), bool)
    is_first[1:] = sorted_keys[1:] != sorted_keys[:-1]
    return np.minimum.reduceat(order, np.flatnonzero(is_first))


def map_array(path: Path) -> np.ndarray:
    """Memory-map a .npy file. The caller must not write to the result."""
    # Given a `Path`, numpy resolves every component of it, which doubles the time.
    return np.asarray(load_array(str(path), mmap_mode=get_map_mode()))


def get_map_mode() -> MapMode:
    """Return the `np.memmap` mode for a file that is only read.

    Copy-on-write avoids a second numba compilation for read-only arrays. But Windows charges
    the full size of each copy-on-write view against RAM plus the page file.
    """
    return "r" if sys.platform == "win32" else "c"


def load_array(file: Path | str | IO[bytes], mmap_mode: MapMode | None = None) -> np.ndarray:
    """Call `np.load` under a lock, which makes it safe to use from several threads."""
    with _LOAD_LOCK:
        return np.load(file, mmap_mode)  # noqa: TID251

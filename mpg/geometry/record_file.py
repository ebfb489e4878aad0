"""Dataclasses of arrays stored as one .npy file, so that reading one takes a single memory map."""

from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from mpg.arrays import map_array

Record = TypeVar("Record")


def save_record(record: Any, path: Path) -> None:
    """Write the arrays of the dataclass `record`, and of those nested in it, to `path`."""
    packed = np.zeros(1, _build_dtype(record))  # zeros make the padding deterministic
    _pack_arrays(record, packed)
    np.save(path, packed)


def map_record(record_type: type[Record], path: Path) -> Record:
    """Memory-map the `record_type` that `save_record` wrote to `path`."""
    return _unpack_arrays(record_type, map_array(path))


def _build_dtype(record: Any) -> np.dtype:
    """Return the structured type that has a field for each array or dataclass in `record`."""
    layout: list[tuple[Any, ...]] = []
    for name, value in vars(record).items():
        if is_dataclass(value):
            layout.append((name, _build_dtype(value)))
        elif isinstance(value, np.ndarray):
            layout.append((name, value.dtype, value.shape))
    return np.dtype(layout, align=True)


def _pack_arrays(record: Any, packed: np.ndarray) -> None:
    """Copy the arrays of `record` to the fields of the (1,) structured array `packed`."""
    for name in packed.dtype.names or ():
        if is_dataclass(value := getattr(record, name)):
            _pack_arrays(value, packed[name])
        else:
            packed[name][0] = value


def _unpack_arrays(record_type: Any, packed: np.ndarray) -> Any:
    """Return a `record_type` of views into the (1,) structured array `packed`."""
    types = {field.name: field.type for field in fields(record_type)}
    return record_type(
        **{
            name: _unpack_arrays(types[name], packed[name])
            if is_dataclass(types[name])
            else packed[name][0]
            for name in packed.dtype.names or ()
        }
    )

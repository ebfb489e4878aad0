"""The PLY writer and its property names.

Fields are named `scalar_...`, since CloudCompare's command line drops any others.
"""

import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from mpg.scans.formats import compute_crc32, read_chunks, read_header
from mpg.scans.header import Chunk, FieldArrays, make_unique_name
from mpg.scans.ply import ADDED_COMMENT
from mpg.scans.ply.elements import Property, create_record_dtype

BlockReader = Callable[[], Iterable[bytes]]


class PlyWriter:
    """Writes `preamble`, the serialised rows and then a trailer, keeping a CRC-32 of all bytes."""

    def __init__(
        self,
        path: Path,
        preamble: Iterable[bytes],
        serialise: Callable[[np.ndarray], bytes] = np.ndarray.tobytes,
        read_trailer: BlockReader = tuple,
    ) -> None:
        self._path, self._serialise, self._read_trailer = path, serialise, read_trailer
        self._file, self._checksum = path.open("wb"), 0
        self._write_blocks(preamble)

    def write(self, rows: np.ndarray) -> None:
        """Serialise and append `rows`."""
        self._write_blocks([self._serialise(rows)])

    def finish(self) -> None:
        """Append the elements that follow the vertices."""
        self._write_blocks(self._read_trailer())

    def close(self) -> None:
        """Close the file."""
        self._file.close()

    def verify_output(self, on_chunk: Callable[[slice, Chunk], None]) -> bool:
        """Reread the file, call `on_chunk` per chunk, and return whether its CRC-32 matches."""
        for point_slice, chunk in read_chunks(read_header(self._path)):
            on_chunk(point_slice, chunk)
        return compute_crc32(self._path) == self._checksum

    def _write_blocks(self, blocks: Iterable[bytes]) -> None:
        """Write `blocks`, and update the checksum."""
        for block in blocks:
            self._file.write(block)
            self._checksum = zlib.crc32(block, self._checksum)


def name_added_fields(values: FieldArrays, used_names: Iterable[str]) -> dict[str, str]:
    """Map each key of `values` to a "scalar_" property name that is not in `used_names`."""
    return {name: make_unique_scalar_name(f"scalar_{name}", used_names) for name in values}


def make_unique_scalar_name(name: str, used_names: Iterable[str]) -> str:
    """Return `name` with the prefix "scalar_", and also "mpg_" if it is in `used_names`."""
    scalars = [
        used_name[len("scalar_") :]
        for used_name in used_names
        if used_name.lower().startswith("scalar_")
    ]
    return "scalar_" + make_unique_name(name.removeprefix("scalar_"), scalars, "mpg_")


def format_added_comment(names: dict[str, str]) -> bytes:
    """Return the header comment that marks the values of `names` as added by an export."""
    return b" ".join([ADDED_COMMENT, *(name.encode() for name in names.values())])


def create_property(name: str, dtype: np.dtype) -> Property:
    """Create a PLY property of `dtype`. 64-bit integers, which PLY lacks, become doubles."""
    return Property(name, "f8" if dtype.itemsize == 8 else dtype.str[1:])


def to_records(
    properties: list[Property], columns: list[np.ndarray], byte_order: str
) -> np.ndarray:
    """Combine `columns` into a structured array with the types of `properties` in `byte_order`."""
    records = np.empty(len(columns[0]), create_record_dtype(properties, byte_order))
    for prop, column in zip(properties, columns):
        records[prop.name] = column
    return records

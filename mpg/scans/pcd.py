"""The reader for PCD, the Point Cloud Library's format: ascii, binary and binary_compressed.

pypcd4 reads whole files only and rounds ASCII coordinates to float32, so it parses just the header.
"""

import struct
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import lzf
import numpy as np
from pypcd4 import Encoding, MetaData

from mpg.scans.colours import decode_colours, find_encoded_colour_fields
from mpg.scans.header import (
    MAX_HEADER_BYTES,
    FieldArrays,
    ScanHeader,
    check_point_count,
    create_corruption_error,
    create_format_error,
    create_truncation_error,
)
from mpg.scans.records import TEXT_CHUNK_POINTS, parse_records

MAX_VALUES_PER_POINT = 10_000
MAX_LZF_RATIO = 88  # a back reference of 3 bytes expands to at most 264
PADDING_PREFIX = "#"  # pypcd4 renames the padding fields, which the file calls "_"


def read_header(path: Path) -> ScanHeader:
    """Return the metadata of a PCD file. Raise ScanError if binary data is truncated."""
    with path.open("rb") as file:
        metadata = _read_metadata(path, file)
        data_bytes = path.stat().st_size - file.tell()
    dtype = metadata.build_dtype()
    if metadata.data == Encoding.BINARY and data_bytes < metadata.points * dtype.itemsize:
        raise create_truncation_error(path, data_bytes // dtype.itemsize, metadata.points)
    fields = tuple(_decode_records(np.empty(0, dtype)))
    return ScanHeader(path, "PCD", metadata.data.value, metadata.points, fields)


def read_chunks(path: Path, chunk_size: int) -> Iterator[FieldArrays]:
    """Yield the points in chunks of at most `chunk_size`, with packed colours decoded."""
    readers = {Encoding.ASCII: _read_ascii, Encoding.BINARY: _read_binary}
    with path.open("rb") as file:
        metadata = _read_metadata(path, file)
        read_records = readers.get(metadata.data, _read_compressed)
        yield from map(_decode_records, read_records(file, metadata, chunk_size))


def _read_metadata(path: Path, file: BinaryIO) -> MetaData:
    """Parse the header, and leave `file` at the first point."""
    entries: dict[str, list[str]] = {}
    while "DATA" not in entries:
        line = file.readline(MAX_HEADER_BYTES)
        if not line or file.tell() > MAX_HEADER_BYTES:
            if "FIELDS" not in entries:
                raise create_format_error(path, "a PCD")
            raise create_corruption_error(path, "its header has no DATA line")
        if tokens := line.decode(errors="replace").split():
            entries[tokens[0].upper()] = tokens[1:]
    if missing := [key for key in ("FIELDS", "SIZE", "TYPE", "WIDTH") if not entries.get(key)]:
        raise create_corruption_error(path, f"its header has no {missing[0]} line")
    fields = entries["FIELDS"]
    entries.setdefault("COUNT", ["1"] * len(fields))
    if any(len(entries[key]) != len(fields) for key in ("SIZE", "TYPE", "COUNT")):
        raise create_corruption_error(
            path, f"SIZE, TYPE and COUNT do not match its {len(fields)} FIELDS"
        )
    if (value_count := sum(map(int, entries["COUNT"]))) > MAX_VALUES_PER_POINT:
        raise create_corruption_error(
            path, f"its COUNT line declares {value_count:,} values for each point"
        )
    grid_points = int(entries["WIDTH"][0]) * int(entries.get("HEIGHT", ["1"])[0])
    entries.setdefault("POINTS", [str(grid_points)])
    check_point_count(path, int(entries["POINTS"][0]))
    # Versions before 0.7 differ only in lacking VIEWPOINT, which does not move the points.
    keys = ("FIELDS", "SIZE", "TYPE", "COUNT", "WIDTH", "POINTS", "DATA")
    return MetaData.parse_header([" ".join([key, *entries[key]]) for key in keys])


def _decode_records(records: np.ndarray) -> FieldArrays:
    """Return the columns without padding, and with the channels of a packed colour."""
    encoded_fields = find_encoded_colour_fields(records.dtype)
    names = [name for name in records.dtype.names or () if not name.startswith(PADDING_PREFIX)]
    columns = {name: records[name] for name in names}
    return columns | decode_colours(columns, encoded_fields) if encoded_fields else columns


def _read_ascii(file: BinaryIO, metadata: MetaData, chunk_size: int) -> Iterator[np.ndarray]:
    """Yield structured arrays of at most `chunk_size` records from ASCII data."""
    lines, dtype = filter(bytes.strip, file), metadata.build_dtype()
    batch_size = min(chunk_size, TEXT_CHUNK_POINTS)
    for start in range(0, metadata.points, batch_size):
        if not (batch := list(islice(lines, min(batch_size, metadata.points - start)))):
            return
        yield parse_records(batch, dtype)
    if next(lines, None):
        raise ValueError(f"it has more than the {metadata.points:,} points that it declares")


def _read_binary(file: BinaryIO, metadata: MetaData, chunk_size: int) -> Iterator[np.ndarray]:
    """Yield structured arrays of at most `chunk_size` records from uncompressed binary data."""
    dtype = metadata.build_dtype()
    for start in range(0, metadata.points, chunk_size):
        yield np.frombuffer(
            file.read(min(chunk_size, metadata.points - start) * dtype.itemsize), dtype
        )


def _read_compressed(file: BinaryIO, metadata: MetaData, chunk_size: int) -> Iterator[np.ndarray]:
    """Yield arrays of at most `chunk_size` records from one LZF block, stored field by field."""
    dtype, point_count = metadata.build_dtype(), metadata.points
    compressed_bytes, data_bytes = struct.unpack("<II", file.read(8))
    block = file.read(min(compressed_bytes, Path(file.name).stat().st_size))
    if data_bytes != point_count * dtype.itemsize or data_bytes > MAX_LZF_RATIO * len(block):
        raise ValueError(f"its compressed data does not hold {point_count:,} points")
    data = lzf.decompress(block, data_bytes)
    if data is None or len(data) != data_bytes:
        raise ValueError("its compressed data cannot be decoded")
    columns: list[np.ndarray] = []
    offset = 0
    for type_code, item_bytes, count in zip(metadata.type, metadata.size, metadata.count):
        values = np.frombuffer(
            data, f"<{type_code.lower()}{item_bytes}", point_count * count, offset
        )
        columns.extend(values.reshape(point_count, count).T)
        offset += values.nbytes
    for start in range(0, point_count, chunk_size):
        yield np.rec.fromarrays([column[start : start + chunk_size] for column in columns], dtype)

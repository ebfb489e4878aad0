"""The PLY reader, for ASCII and both byte orders.

PLY libraries read whole files only, so this one maps the header to numpy types and reads chunks.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np

from mpg.errors import ScanError
from mpg.scans.colours import decode_colours, find_encoded_colour_fields
from mpg.scans.header import (
    CHUNK_POINTS,
    COLOUR_ROLES,
    EXPORT_SIGNATURE,
    MAX_HEADER_BYTES,
    FieldArrays,
    ScanHeader,
    check_point_count,
    create_corruption_error,
    create_format_error,
    create_truncation_error,
    find_field,
)
from mpg.scans.ply.crs import parse_crs_comments
from mpg.scans.ply.elements import (
    ASCII,
    Element,
    create_record_dtype,
    parse_header,
    parse_list_records,
    read_list_records,
)
from mpg.scans.records import TEXT_CHUNK_POINTS, parse_records

ADDED_COMMENT = f"comment {EXPORT_SIGNATURE} added".encode()


@dataclass(frozen=True)
class PlyChunk:
    """Holds consecutive records of a PLY element, and decodes packed colours on demand."""

    records: np.ndarray
    lines: list[bytes]  # of an ASCII file
    end_offset: int  # in the file

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in (self.records.dtype.names or ()):
            return self._decoded_colours[name]
        column = self.records[name]
        return (
            column.astype(np.float32) if column.dtype.char == "e" else column
        )  # LAS lacks float16

    @cached_property
    def _decoded_colours(self) -> FieldArrays:
        """The red, green and blue channels of a packed or spherical-harmonic colour."""
        return decode_colours(self, find_encoded_colour_fields(self.records.dtype))


@dataclass(frozen=True)
class PlyLayout:
    """Holds the parsed header of a PLY file and the byte offset of its data."""

    lines: list[bytes]  # of the header, without their line ends
    data_start: int
    byte_order: str
    elements: list[Element]
    vertices: Element

    @property
    def is_ascii(self) -> bool:
        return self.byte_order == ASCII

    @property
    def dtype(self) -> np.dtype:
        return create_record_dtype(self.vertices.properties, self.byte_order)

    def encode_header_line(self, line: object) -> bytes:
        """Encode `str(line)`, restoring the original bytes of escaped names."""
        originals = {_escape_non_ascii(token): token for token in b" ".join(self.lines).split()}
        return b" ".join(originals.get(token, token.encode()) for token in str(line).split())


def read_header(path: Path) -> ScanHeader:
    """Return the metadata of a PLY file."""
    layout = read_layout(path)
    variant = {"=": "ASCII", "<": "binary", ">": "binary, big-endian"}[layout.byte_order]
    properties = layout.vertices.properties
    fields = tuple(prop.name for prop in properties if not prop.count_code)
    comment_tokens = b" ".join(
        line for line in layout.lines if line.startswith(ADDED_COMMENT)
    ).split()
    added_fields = tuple(name for name in fields if name.encode() in comment_tokens)
    unread_fields = (
        *(prop.name for prop in properties if prop.name not in fields),
        *(
            element.name
            for element in layout.elements
            if element is not layout.vertices and element.count
        ),
    )
    point_count = layout.vertices.count
    fields += COLOUR_ROLES if find_encoded_colour_fields(layout.dtype) else ()
    crs, unit = parse_crs_comments(layout.lines)
    crs_name, wkt = (crs.name, crs.to_wkt()) if crs else (None, None)
    return ScanHeader(
        path, "PLY", variant, point_count, fields, crs_name, wkt, unit, added_fields, unread_fields
    )


def read_chunks(path: Path, chunk_size: int) -> Iterator[PlyChunk]:
    """Yield the vertices in chunks of at most `chunk_size`."""
    layout = read_layout(path)
    with path.open("rb") as file:
        skip_to_vertices(file, layout)
        yield from _read_element(file, layout, layout.vertices, chunk_size)


def read_layout(path: Path) -> PlyLayout:
    """Parse the header. Raise ScanError if it is invalid or the file is truncated."""
    with path.open("rb") as file:
        if file.readline(8).strip().lower() != b"ply":
            raise create_format_error(path, "a PLY")
        lines = [b"ply"]
        while lines[-1] != b"end_header":
            line = file.readline(MAX_HEADER_BYTES)
            if not line or file.tell() > MAX_HEADER_BYTES:
                raise create_corruption_error(path, "its header has no end_header line")
            if line.strip():
                lines.append(line.strip())
        byte_order, elements = parse_header(list(map(_escape_non_ascii, lines[1:-1])))
        vertices = _find_vertex_element(path, elements)
        layout = PlyLayout(lines, file.tell(), byte_order, elements, vertices)
    point_count = layout.vertices.count
    check_point_count(path, point_count)
    data_bytes = path.stat().st_size - layout.data_start
    if layout.is_ascii or layout.dtype.hasobject:
        value_count = point_count * len(layout.vertices.properties)
        if data_bytes < value_count:  # at least one byte per value
            raise create_corruption_error(
                path, f"it is too short for the {point_count:,} points that it declares"
            )
    elif (found_count := data_bytes // layout.dtype.itemsize) < point_count:
        raise create_truncation_error(path, found_count, point_count)
    return layout


def skip_to_vertices(file: BinaryIO, layout: PlyLayout) -> None:
    """Position `file` at the first vertex, reading past any preceding elements."""
    file.seek(layout.data_start)
    for element in layout.elements[: layout.elements.index(layout.vertices)]:
        for _ in _read_element(file, layout, element, CHUNK_POINTS):
            pass


def _find_vertex_element(path: Path, elements: list[Element]) -> Element:
    """Return the element named "vertex" or, without one, the largest that has x, y and z."""
    candidates = [element for element in elements if element.name == "vertex"] or [
        element
        for element in elements
        if all(find_field([prop.name for prop in element.properties], axis) for axis in "xyz")
    ]
    if not candidates:
        raise ScanError(f"{path.name} has no vertices. Export it again as a point cloud.")
    return max(candidates, key=lambda element: element.count)


def _escape_non_ascii(text: bytes) -> str:
    """Decode `text` with backslash escapes for non-ASCII bytes."""
    return text.decode("ascii", "backslashreplace")


def _read_element(
    file: BinaryIO, layout: PlyLayout, element: Element, chunk_size: int
) -> Iterator[PlyChunk]:
    """Yield the records of `element` at the position of `file`, in chunks of `chunk_size`."""
    dtype = create_record_dtype(element.properties, layout.byte_order)
    batch_size = (
        min(chunk_size, TEXT_CHUNK_POINTS) if layout.is_ascii or dtype.hasobject else chunk_size
    )
    for start in range(0, element.count, batch_size):
        count = min(batch_size, element.count - start)
        lines = list(islice(filter(bytes.strip, file), count)) if layout.is_ascii else []
        if layout.is_ascii and len(lines) < count:
            raise create_truncation_error(Path(file.name), start + len(lines), element.count)
        if layout.is_ascii:
            records = (
                parse_list_records(lines, element)
                if dtype.hasobject
                else parse_records(lines, dtype)
            )
        elif dtype.hasobject:
            records = read_list_records(file, element, layout.byte_order, count)
        else:
            records = np.frombuffer(file.read(count * dtype.itemsize), dtype, count)
        yield PlyChunk(records, lines, file.tell())

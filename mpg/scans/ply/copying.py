"""The encoder from PLY to PLY, which preserves faces and other elements."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mpg.scans.formats import read_bytes
from mpg.scans.header import FieldArrays, ScanHeader
from mpg.scans.ply import ADDED_COMMENT, PlyChunk, read_layout, skip_to_vertices
from mpg.scans.ply.elements import Property
from mpg.scans.ply.writer import (
    PlyWriter,
    create_property,
    format_added_comment,
    name_added_fields,
    to_records,
)


class PlyCopyEncoder:
    """Preserves the source's encoding, comments, types, other elements and ASCII digits."""

    def __init__(self, header: ScanHeader, values: FieldArrays) -> None:
        self._header, self._layout = header, read_layout(header.path)
        self.unchanged_fields = header.kept_fields
        replaced_fields = set(header.fields) - set(header.kept_fields)
        properties = self._layout.vertices.properties
        self._kept_properties = [prop for prop in properties if prop.name not in replaced_fields]
        self._kept_columns = [properties.index(prop) for prop in self._kept_properties]
        self.output_names = name_added_fields(values, header.kept_fields)
        self._added_properties = [
            create_property(self.output_names[name], column.dtype)
            for name, column in values.items()
        ]
        self._copies_ascii_lines = self._layout.is_ascii and not self._layout.dtype.hasobject
        self._vertices_end = 0

    def encode_chunk(self, chunk: PlyChunk, values: FieldArrays) -> np.ndarray:
        """Return one record or ASCII line per vertex: the kept properties, then `values`."""
        self._vertices_end = chunk.end_offset
        if self._copies_ascii_lines:
            return self._encode_ascii_lines(chunk.lines, values)
        columns = [*(chunk[prop.name] for prop in self._kept_properties), *values.values()]
        return to_records(
            self._kept_properties + self._added_properties, columns, self._layout.byte_order
        )

    def open_writer(self, path: Path, point_count: int) -> PlyWriter:
        """Open `path` for writing. A vertex subset omits faces, whose indices would be wrong."""
        is_complete = point_count == self._header.point_count
        read_trailer = self._read_trailing_elements if is_complete else tuple
        return PlyWriter(
            path,
            self._generate_preamble(point_count, is_complete),
            self._serialise_rows,
            read_trailer,
        )

    def _generate_preamble(self, point_count: int, is_complete: bool) -> Iterator[bytes]:
        """Yield the output header and, if `is_complete`, the elements that precede the vertices."""
        lines = [line for line in self._layout.lines[:-1] if not line.startswith(ADDED_COMMENT)]
        lines = [line for line in lines if line.split()[0] not in (b"element", b"property")]
        lines.append(format_added_comment(self.output_names))
        for element in self._layout.elements:
            if element is self._layout.vertices:
                lines.append(b"element vertex %d" % point_count)
                lines += map(
                    self._layout.encode_header_line, self._kept_properties + self._added_properties
                )
            elif is_complete:
                lines.append(
                    self._layout.encode_header_line(f"element {element.name} {element.count}")
                )
                lines += map(self._layout.encode_header_line, element.properties)
        yield b"\n".join([*lines, b"end_header", b""])
        if is_complete:
            with self._header.path.open("rb") as file:
                skip_to_vertices(file, self._layout)
                yield from read_bytes(self._header.path, self._layout.data_start, file.tell())

    def _read_trailing_elements(self) -> Iterator[bytes]:
        """Yield the source's bytes after the last vertex."""
        return read_bytes(self._header.path, self._vertices_end, self._header.path.stat().st_size)

    def _encode_ascii_lines(self, lines: list[bytes], values: FieldArrays) -> np.ndarray:
        """Return `lines` without the replaced properties and with `values` appended."""
        if len(self._kept_properties) < len(self._layout.vertices.properties):
            rows = map(bytes.split, lines)
            lines = [b" ".join([tokens[index] for index in self._kept_columns]) for tokens in rows]
        formats = {"f4": b"%.9g", "f8": b"%r"}
        added_formats = [formats.get(prop.type_code, b"%d") for prop in self._added_properties]
        pattern = b" ".join([b"%s", *added_formats]) + b"\n"
        cells = zip(map(bytes.strip, lines), *(column.tolist() for column in values.values()))
        return np.array([pattern % row for row in cells], object)

    def _serialise_rows(self, rows: np.ndarray) -> bytes:
        """Serialise the result of `encode_chunk` in the source's encoding."""
        if self._copies_ascii_lines:
            return b"".join(rows)
        if not rows.dtype.hasobject:
            return rows.tobytes()
        cells = [
            self._serialise_property(prop, rows[prop.name])
            for prop in self._kept_properties + self._added_properties
        ]
        separator, terminator = (b" ", b"\n") if self._layout.is_ascii else (b"", b"")
        return b"".join(separator.join(row) + terminator for row in zip(*cells))

    def _serialise_property(self, prop: Property, column: np.ndarray) -> list[bytes]:
        """Serialise each value of `column`, for vertices that have list properties."""
        if self._layout.is_ascii:
            rows = ((len(value), *value) if prop.count_code else (value,) for value in column)
            return [" ".join(map(str, row)).encode() for row in rows]
        if not prop.count_code:
            return column.copy().view(f"V{column.itemsize}").tolist()
        count_dtype, item_dtype = (
            self._layout.byte_order + code for code in (prop.count_code, prop.type_code)
        )
        return [
            np.array(len(items), count_dtype).tobytes() + items.astype(item_dtype).tobytes()
            for items in column
        ]

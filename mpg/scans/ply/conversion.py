"""The encoder from any other format to PLY."""

import re
from pathlib import Path

import numpy as np

from mpg.scans.colours import to_uint8_colours
from mpg.scans.field_ranges import measure_field_ranges
from mpg.scans.header import COLOUR_ROLES, Chunk, FieldArrays, ScanHeader
from mpg.scans.ply.crs import format_crs_comments
from mpg.scans.ply.elements import Property
from mpg.scans.ply.writer import (
    PlyWriter,
    create_property,
    format_added_comment,
    make_unique_scalar_name,
    name_added_fields,
    to_records,
)


class PlyConversionEncoder:
    """Encodes binary PLY with float64 coordinates and uint8 colours, omitting all-zero fields."""

    unchanged_fields = ()

    def __init__(self, header: ScanHeader, values: FieldArrays) -> None:
        self._header = header
        ranges, statistics = measure_field_ranges(header)
        self._colour_maximum = statistics.estimate_colour_maximum()
        self._colour_roles = COLOUR_ROLES if self._colour_maximum else ()
        self._properties = [Property(axis, "f8") for axis in "xyz"]
        self._properties += [Property(role, "u1") for role in self._colour_roles]
        standard_fields = [header.find_field(role) for role in (*"xyz", *self._colour_roles)]
        self._scalar_fields = [
            name
            for name in header.kept_fields
            if name not in standard_fields and not ranges[name].fits_integer_range(0, 0)
        ]
        for name in self._scalar_fields:
            stem = "scalar_" + re.sub(r"\W", "_", name.removeprefix("scalar_"), flags=re.ASCII)
            for index in np.ndindex(ranges[name].shape):
                requested_name = "_".join([stem, *map(str, index)])
                unique_name = make_unique_scalar_name(requested_name, self._used_names)
                self._properties.append(create_property(unique_name, ranges[name].dtype))
        self.output_names = name_added_fields(values, self._used_names)
        self._properties += [
            create_property(self.output_names[name], values[name].dtype) for name in values
        ]

    @property
    def _used_names(self) -> list[str]:
        return [prop.name for prop in self._properties]

    def encode_chunk(self, chunk: Chunk, values: FieldArrays) -> np.ndarray:
        """Return one little-endian record per point of `chunk`, including `values`."""
        columns = [self._header.get_column(chunk, axis) for axis in "xyz"]
        for role in self._colour_roles:
            columns.append(
                to_uint8_colours(self._header.get_column(chunk, role), self._colour_maximum)
            )
        for name in self._scalar_fields:
            columns.extend(np.asarray(chunk[name]).reshape(len(columns[0]), -1).T)
        return to_records(self._properties, [*columns, *values.values()], "<")

    def open_writer(self, path: Path, point_count: int) -> PlyWriter:
        """Create `path` with the header for `point_count` vertices, and return its writer."""
        crs_comments = format_crs_comments(self._header)
        lines = [
            "ply",
            "format binary_little_endian 1.0",
            *crs_comments,
            format_added_comment(self.output_names).decode(),
            f"element vertex {point_count}",
            *map(str, self._properties),
            "end_header",
            "",
        ]
        return PlyWriter(path, ["\n".join(lines).encode()])

"""The encoder from any other format to LAS 1.4."""

from datetime import date
from pathlib import Path

import laspy
import numpy as np

from mpg.scans.colours import infer_colour_scale
from mpg.scans.field_ranges import FieldRange, measure_field_ranges
from mpg.scans.frame import ReadOptions
from mpg.scans.header import (
    CLASS_FIELD,
    COLOUR_ROLES,
    EXPORT_SIGNATURE,
    Chunk,
    FieldArrays,
    ScanHeader,
    make_unique_name,
)
from mpg.scans.las.crs import WKT_ENCODING_BIT, create_wkt_record
from mpg.scans.las.extra_bytes import (
    MAX_NAME_BYTES,
    ExtraField,
    check_field_count,
    create_added_fields,
    encode_added_fields,
    join_byte_columns,
    list_reserved_names,
    replace_extra_fields,
    to_byte_rows,
)
from mpg.scans.las.layout import HEADER_DTYPE, LasLayout
from mpg.scans.las.quantisation import fit_grid
from mpg.scans.las.writer import LasWriter, view_standard_fields

MAX_UINT16 = 65535  # colour or intensity
MAX_EXACT_INTEGER = 2**53  # in a double
MAX_DEGREES = 360
SECONDS_PER_WEEK = 604_800
ADJUSTED_GPS_TIME = 0x01  # in the global encoding; without it, times are seconds of the week


class LasConversionEncoder:
    """Stores a field in the matching LAS dimension if that is lossless, else in extra bytes."""

    unchanged_fields = ()

    def __init__(self, header: ScanHeader, values: FieldArrays, orientation: ReadOptions) -> None:
        self._header = header
        self._ranges, statistics = measure_field_ranges(header)
        self._colour_maximum = statistics.estimate_colour_maximum()
        self._colour_roles = COLOUR_ROLES if header.has_roles(*COLOUR_ROLES) else ()
        self._format = laspy.PointFormat(7 if self._colour_roles else 6)
        axes = [self._ranges[header.get_field_name(axis)] for axis in "xyz"]
        self._grid = fit_grid(header, orientation, axes, statistics)
        self._field_by_dimension = {
            dimension.name: name
            for dimension in self._format.dimensions
            if dimension.name not in ("X", "Y", "Z", *COLOUR_ROLES, CLASS_FIELD)
            and (name := header.find_field(dimension.name))
            and _can_store_exactly(dimension, self._ranges[name])
        }
        roles = (*self._colour_roles, *("xyz" if self._grid.covers_all_points else ""))
        mapped_fields = [*self._field_by_dimension.values(), *map(header.get_field_name, roles)]
        used_names = list_reserved_names(self._format)
        self._extra_field_names = [name for name in header.kept_fields if name not in mapped_fields]
        extra_fields = []
        for name in self._extra_field_names:
            used_names.append(make_unique_name(name, used_names, "original_", MAX_NAME_BYTES))
            extra_fields.append(
                ExtraField.create(used_names[-1], self._ranges[name].dtype, is_added=False)
            )
        self.output_names, added_fields = create_added_fields(values, used_names)
        check_field_count(header.path, len(extra_fields + added_fields))
        self._layout = replace_extra_fields(self._create_layout(), extra_fields + added_fields)

    def encode_chunk(self, chunk: Chunk, values: FieldArrays) -> np.ndarray:
        """Return the (points, record bytes) output records of `chunk`, including `values`."""
        standard_bytes = np.zeros((len(values[CLASS_FIELD]), self._format.size), np.uint8)
        rows = join_byte_columns(
            [
                standard_bytes,
                *(to_byte_rows(chunk[name]) for name in self._extra_field_names),
                *encode_added_fields(values),
            ]
        )
        records = view_standard_fields(rows, self._format)
        records["return_number"] = records["number_of_returns"] = np.ones(len(rows), np.uint8)
        for dimension, name in self._field_by_dimension.items():
            records[dimension] = chunk[name].astype(np.asarray(records[dimension]).dtype)
        if "intensity" not in self._field_by_dimension and self._header.has_roles("intensity"):
            records["intensity"] = self._rescale_intensity(chunk)
        for role in self._colour_roles:
            colours = self._header.get_column(chunk, role)
            scale = infer_colour_scale(colours.dtype, self._colour_maximum)
            records[role] = np.rint(np.nan_to_num(colours / scale).clip(0, 1) * MAX_UINT16)
        xyz = self._header.stack_columns(chunk, "xyz", np.float64)
        (records["X"], records["Y"], records["Z"]), is_off_grid = self._grid.quantise_coordinates(
            xyz
        )
        records["withheld"] = np.asarray(records["withheld"]) | is_off_grid
        records[CLASS_FIELD] = values[CLASS_FIELD]
        return rows

    def open_writer(self, path: Path, point_count: int) -> LasWriter:
        """Create `path` for `point_count` points, and return its writer."""
        return LasWriter(path, self._layout, self._header.path, point_count)

    def _rescale_intensity(self, chunk: Chunk) -> np.ndarray:
        """Map the intensity of `chunk` linearly from the scan's range to that of uint16."""
        name = self._header.get_field_name("intensity")
        source_range = [self._ranges[name].low, self._ranges[name].high]
        return np.nan_to_num(np.interp(chunk[name], source_range, [0, MAX_UINT16])).round()

    def _create_layout(self) -> LasLayout:
        """Create a LAS 1.4 header with the quantisation grid, the GPS time type and the CRS."""
        header = np.zeros((), HEADER_DTYPE)
        header["signature"], header["major"], header["minor"] = b"LASF", 1, 4
        header["system"], header["software"] = b"OTHER", EXPORT_SIGNATURE.encode()
        header["date"] = date.today().timetuple().tm_yday, date.today().year
        header["encoding"], header["point_format"] = WKT_ENCODING_BIT, self._format.id
        header["scales"], header["offsets"] = self._grid.scales, self._grid.offsets
        if time_name := self._field_by_dimension.get("gps_time"):
            times = self._ranges[time_name]
            if times.low < 0 or times.high > SECONDS_PER_WEEK:
                header["encoding"] |= ADJUSTED_GPS_TIME
        wkt = self._header.crs_wkt
        return LasLayout(header, b"", [create_wkt_record(wkt)] if wkt else [], b"", [])


def _can_store_exactly(dimension: laspy.DimensionInfo, field: FieldRange) -> bool:
    """Return whether the LAS `dimension` can represent every value of `field` without loss."""
    if dimension.kind == laspy.DimensionKind.FloatingPoint:
        return field.dtype.kind == "f" or field.fits_integer_range(
            1 - MAX_EXACT_INTEGER, MAX_EXACT_INTEGER - 1
        )
    # LAS counts steps of 0.006 degrees. Values that may be degrees keep their own field.
    if dimension.name == "scan_angle" and field.fits_integer_range(-MAX_DEGREES, MAX_DEGREES):
        return field.fits_integer_range(0, 0)
    return field.fits_integer_range(dimension.min, dimension.max)


def count_required_extras(header: ScanHeader) -> int:
    """Return the number of kept fields whose name matches no standard LAS dimension."""
    roles = ("x", "y", "z", *laspy.PointFormat(7).dimension_names)
    return len(set(header.kept_fields) - set(map(header.find_field, roles)))

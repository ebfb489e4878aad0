"""LAS extra bytes: the fields of a point record beyond those of its point format."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from laspy import ExtraBytesParams, PointFormat
from laspy.point.dims import OLD_LASPY_NAMES

from mpg.errors import ExportError
from mpg.scans.header import (
    CLASS_FIELD,
    EXPORT_SIGNATURE,
    FieldArrays,
    make_unique_name,
    normalise_field_name,
)
from mpg.scans.las.layout import EXTRA_BYTES, MAX_VLR_BYTES, LasLayout, Vlr, matches_key
from mpg.scans.las.strings import decode_string, transcode_to_utf8

DESCRIPTOR = struct.Struct("<2xBB32s124x32s")  # type, options, name, description
NAME, DESCRIPTION = slice(4, 36), slice(160, 192)  # in a descriptor
SCALES_START, OFFSETS_START = 112, 136  # in a descriptor: three doubles each
HAS_SCALE, HAS_OFFSET = 0x08, 0x10  # in the options
MAX_FIELDS = MAX_VLR_BYTES // DESCRIPTOR.size
TYPES = [np.dtype(f"<{code}") for code in "u1 i1 u2 i2 u4 i4 u8 i8 f4 f8".split()]  # noqa: SIM905
UNDOCUMENTED = 0  # a type whose options hold its size
MAX_TYPE = 3 * len(TYPES)  # arrays of two and three elements follow the scalar types
MAX_UNDOCUMENTED_BYTES = 255
MAX_NAME_BYTES = 31


@dataclass(frozen=True)
class ExtraField:
    """Wraps the 192-byte descriptor of one extra-bytes field."""

    descriptor: bytes

    @classmethod
    def create(cls, name: str, dtype: np.dtype, *, is_added: bool) -> "ExtraField":
        """Create a scalar field of `dtype`. `is_added` marks it as added by an export."""
        type_code = TYPES.index(dtype.newbyteorder("<")) + 1
        return cls(
            DESCRIPTOR.pack(
                type_code, 0, name.encode(), EXPORT_SIGNATURE.encode() if is_added else b""
            )
        )

    @property
    def name(self) -> str:
        return decode_string(self.descriptor[NAME])

    def with_name(self, name: str) -> "ExtraField":
        """Return a copy of the field that is named `name`."""
        descriptor = bytearray(self.descriptor)
        descriptor[NAME] = name.encode().ljust(MAX_NAME_BYTES + 1, b"\0")
        return ExtraField(bytes(descriptor))

    @property
    def is_added(self) -> bool:
        """Whether an export added the field."""
        return bool(DESCRIPTOR.unpack(self.descriptor)[3].startswith(EXPORT_SIGNATURE.encode()))

    @property
    def size(self) -> int:
        """The field's size in bytes."""
        return self.dtype.itemsize

    @property
    def dtype(self) -> np.dtype:
        """The field's stored type, which is a subarray type if it has several elements."""
        type_code, options, _, _ = DESCRIPTOR.unpack(self.descriptor)
        extra_elements, base = divmod(type_code - 1, len(TYPES))
        dtype, count = (
            (TYPES[0], options) if type_code == UNDOCUMENTED else (TYPES[base], extra_elements + 1)
        )
        return dtype if count == 1 else np.dtype((dtype, count))

    def build_parameters(self) -> ExtraBytesParams:
        """Return the field as laspy describes one, with its scales and offsets."""
        type_code, options, _, _ = DESCRIPTOR.unpack(self.descriptor)
        if type_code == UNDOCUMENTED or not options & (HAS_SCALE | HAS_OFFSET):
            return ExtraBytesParams(self.name, self.dtype)
        count = self.size // self.dtype.base.itemsize
        scales, offsets = (
            np.frombuffer(self.descriptor, "<f8", count, start)
            for start in (SCALES_START, OFFSETS_START)
        )
        return ExtraBytesParams(
            self.name,
            self.dtype,
            scales=scales if options & HAS_SCALE else np.ones(count),
            offsets=offsets if options & HAS_OFFSET else np.zeros(count),
        )

    def split_for_laspy(self) -> list["ExtraField"]:
        """Return fields of the same bytes whose sizes laspy does not mistake for option flags."""
        type_code, size, _, _ = DESCRIPTOR.unpack(self.descriptor)
        if type_code != UNDOCUMENTED or not size & (HAS_SCALE | HAS_OFFSET):
            return [self]
        return _describe_undocumented(self.name, size, HAS_SCALE - 1)


def read_extra_fields(layout: LasLayout) -> list[ExtraField]:
    """Return uniquely named fields that cover all of a point's extra bytes."""
    point_format = PointFormat(layout.point_format)
    byte_count = layout.extra_byte_count
    fields = _merge_records([*map(_parse_record, layout.get_record_data(EXTRA_BYTES))], byte_count)
    undescribed_count = byte_count - _sum_sizes(fields)
    fields += _describe_undocumented("ExtraBytes", undescribed_count, MAX_UNDOCUMENTED_BYTES)
    return resolve_name_collisions(fields, point_format, "extra_")


def build_point_format(layout: LasLayout) -> PointFormat:
    """Return the file's point format, including the fields of `read_extra_fields`."""
    point_format = PointFormat(layout.point_format)
    for field in read_extra_fields(layout):
        point_format.add_extra_dimension(field.build_parameters())
    return point_format


def list_reserved_names(point_format: PointFormat) -> list[str]:
    """Return every name under which laspy finds a standard field of `point_format`."""
    packed_names = point_format.dtype().names or ()
    return [*"xyz", *point_format.dimension_names, *packed_names, *OLD_LASPY_NAMES]


def resolve_name_collisions(
    fields: list[ExtraField], point_format: PointFormat, prefix: str
) -> list[ExtraField]:
    """Prepend `prefix` to each name that is empty, repeated or that of a standard field.

    Every spelling of "classification" collides, as readers would take it for the exported class.
    """
    used_names = {"", *list_reserved_names(point_format)}
    all_names = {*used_names, *(field.name for field in fields)}
    resolved = []
    for field in fields:
        name = field.name
        if name in used_names or normalise_field_name(name) == CLASS_FIELD:
            name = make_unique_name(name, [*all_names, name], prefix, MAX_NAME_BYTES)
        used_names.add(name)
        all_names.add(name)
        resolved.append(field if name == field.name else field.with_name(name))
    return resolved


def check_field_count(path: Path, field_count: int) -> None:
    """Raise ExportError if one record cannot describe `field_count` extra-bytes fields."""
    if field_count > MAX_FIELDS:
        raise ExportError(
            f"{path.name} needs at least {field_count:,} extra-bytes fields, but LAS and LAZ hold "
            f"at most {MAX_FIELDS}. Export it as PLY, or remove fields from it."
        )


def _parse_record(data: bytes) -> list[ExtraField]:
    """Return the fields of one record, with UTF-8 strings, up to the first of an unknown type."""
    fields = []
    for start in range(0, len(data) - DESCRIPTOR.size + 1, DESCRIPTOR.size):
        descriptor = bytearray(data[start : start + DESCRIPTOR.size])
        if DESCRIPTOR.unpack(descriptor)[0] > MAX_TYPE:
            break
        for string_slice in (NAME, DESCRIPTION):
            original = bytes(descriptor[string_slice])
            descriptor[string_slice] = transcode_to_utf8(original).ljust(len(original), b"\0")
        fields.append(ExtraField(bytes(descriptor)))
    return [field for field in fields if field.size]


def _merge_records(records: list[list[ExtraField]], byte_count: int) -> list[ExtraField]:
    """Return the fields of `records` that describe the first of `byte_count` extra bytes.

    LAS allows one record, but a later program may add its own, repeat an earlier one or extend it.
    """
    for fields in ([field for record in records for field in record], *records):
        if _sum_sizes(fields) == byte_count:
            return fields
    merged: list[ExtraField] = []
    for record in records:
        known = {(field.name, field.dtype) for field in merged}
        added = [field for field in record if (field.name, field.dtype) not in known]
        if _sum_sizes(merged + added) <= byte_count:
            merged += added
    return merged


def _describe_undocumented(name: str, byte_count: int, max_size: int) -> list[ExtraField]:
    """Return fields of at most `max_size` bytes each that cover `byte_count` bytes."""
    stem = name.encode()[: MAX_NAME_BYTES - 5].decode(errors="ignore")
    return [
        ExtraField(
            DESCRIPTOR.pack(
                UNDOCUMENTED,
                min(max_size, byte_count - start),
                f"{stem}{start or ''}".encode(),
                b"",
            )
        )
        for start in range(0, byte_count, max_size)
    ]


def _sum_sizes(fields: list[ExtraField]) -> int:
    """Return the total size of `fields` in bytes."""
    return sum(field.size for field in fields)


def create_added_fields(
    values: FieldArrays, used_names: Iterable[str]
) -> tuple[dict[str, str], list[ExtraField]]:
    """Return the output name of each key of `values`, and a field for each but the class."""
    names = {
        name: make_unique_name(name, used_names, "mpg_") for name in values if name != CLASS_FIELD
    }
    fields = [ExtraField.create(names[name], values[name].dtype, is_added=True) for name in names]
    return names | {CLASS_FIELD: CLASS_FIELD}, fields


def replace_extra_fields(layout: LasLayout, fields: list[ExtraField]) -> LasLayout:
    """Return `layout` with one extra-bytes VLR that describes `fields`, and their record size."""
    data = b"".join(field.descriptor for field in fields)
    existing_vlr = layout.find_vlr(EXTRA_BYTES)
    vlrs = [
        replace(vlr, data=data) if vlr is existing_vlr else vlr
        for vlr in layout.vlrs
        if vlr is existing_vlr or not matches_key(vlr.key, EXTRA_BYTES)
    ]
    if existing_vlr is None and fields:
        vlrs.append(Vlr(EXTRA_BYTES, data, b"Extra bytes"))
    header = layout.header.copy()
    header["record_size"] = PointFormat(layout.point_format).size + _sum_sizes(fields)
    tail = [span for span in layout.tail if not matches_key(span.key, EXTRA_BYTES)]
    return replace(layout, header=header, vlrs=vlrs, tail=tail)


def encode_added_fields(values: FieldArrays) -> list[np.ndarray]:
    """Return a (points, bytes) array for each of `values` except the class."""
    return [to_byte_rows(column) for name, column in values.items() if name != CLASS_FIELD]


def to_byte_rows(column: np.ndarray) -> np.ndarray:
    """Return the little-endian bytes of `column` as a (points, bytes) uint8 array."""
    little_endian = np.ascontiguousarray(column, column.dtype.newbyteorder("<"))
    return little_endian.view(np.uint8).reshape(len(column), -1)


def join_byte_columns(blocks: list[np.ndarray]) -> np.ndarray:
    """Concatenate (points, bytes) arrays like `np.hstack`, but with one copy per row and block."""
    row_dtypes = [f"V{block.shape[1]}" for block in blocks]
    records = np.empty(len(blocks[0]), [("", row_dtype) for row_dtype in row_dtypes])
    for name, row_dtype, block in zip(records.dtype.names or (), row_dtypes, blocks):
        records[name] = block.view(row_dtype)[:, 0]
    return records.view(np.uint8).reshape(len(records), -1)

"""The encoder from LAS to LAS, which copies point records byte for byte."""

from dataclasses import replace
from pathlib import Path

import laspy
import numpy as np

from mpg.scans.header import CLASS_FIELD, FieldArrays, ScanHeader
from mpg.scans.las.copc import read_copc_index
from mpg.scans.las.crs import WKT, WKT_ENCODING_BIT, build_upgraded_wkt, create_wkt_record
from mpg.scans.las.extra_bytes import (
    check_field_count,
    create_added_fields,
    encode_added_fields,
    join_byte_columns,
    read_extra_fields,
    replace_extra_fields,
    resolve_name_collisions,
)
from mpg.scans.las.layout import LASZIP, LasLayout, matches_key, read_layout
from mpg.scans.las.writer import LasWriter, view_standard_fields

MAX_LEGACY_CODE = 31  # Formats 0 to 5 store three flags in the classification byte.
POINT_FORMAT_UPGRADES = {0: 6, 1: 6, 2: 7, 3: 7, 4: 9, 5: 10}
DEGREES_PER_ANGLE_STEP = 0.006
CLASS_LOOKUP = ("LASF_Spec", 0)  # the names of the source's class codes


def needs_upgrade(layout: LasLayout, highest_code: int) -> bool:
    """Return whether the point format of `layout` cannot store class code `highest_code`."""
    return layout.point_format in POINT_FORMAT_UPGRADES and highest_code > MAX_LEGACY_CODE


class LasCopyEncoder:
    """Preserves every source byte except the class and the fields that an earlier export added."""

    def __init__(self, header: ScanHeader, values: FieldArrays, highest_code: int) -> None:
        self._source_path, layout = header.path, read_layout(header.path)
        self._copc_index = read_copc_index(header.path, layout)
        self._source_format = laspy.PointFormat(layout.point_format)
        extra_fields = read_extra_fields(layout)
        ends = self._source_format.size + np.cumsum(
            [field.size for field in extra_fields], dtype=int
        )
        self._kept_byte_slices = [
            slice(end - field.size, end)
            for field, end in zip(extra_fields, ends)
            if not field.is_added
        ]
        vlrs = [vlr for vlr in layout.vlrs if not _is_obsolete(vlr.key)]
        tail = [span for span in layout.tail if not _is_obsolete(span.key)]
        layout = replace(layout, header=layout.header.copy(), vlrs=vlrs, tail=tail)
        layout.header["point_format"] = layout.point_format
        if not layout.header["points"]:  # Some LAS 1.4 has only the legacy count.
            layout.header["points"] = layout.point_count
            layout.header["by_return"][:5] = layout.header["legacy_by_return"]
        if needs_upgrade(layout, highest_code):
            layout = _upgrade_layout(layout)
        self._output_format = laspy.PointFormat(layout.point_format)
        source_fields = [field for field in extra_fields if not field.is_added]
        kept_fields = [part for field in source_fields for part in field.split_for_laspy()]
        kept_fields = resolve_name_collisions(kept_fields, self._output_format, "original_")
        used_names = [
            *header.kept_fields,
            *(field.name for field in kept_fields),
            *self._output_format.dimension_names,
        ]
        self.output_names, added_fields = create_added_fields(values, used_names)
        check_field_count(header.path, len(kept_fields + added_fields))
        self._layout = replace_extra_fields(layout, kept_fields + added_fields)
        rewritten_names = {field.name for field in set(source_fields) - set(kept_fields)}
        self.unchanged_fields = set(header.kept_fields) - rewritten_names
        if self._output_format != self._source_format:
            self.unchanged_fields.remove("scan_angle_rank")

    def encode_chunk(self, chunk: laspy.ScaleAwarePointRecord, values: FieldArrays) -> np.ndarray:
        """Return the (points, record bytes) output records of `chunk`, including `values`."""
        source = chunk.array.view(np.uint8).reshape(len(chunk), -1)
        extra_fields = [
            *(source[:, byte_slice] for byte_slice in self._kept_byte_slices),
            *encode_added_fields(values),
        ]
        if self._output_format == self._source_format:
            rows = join_byte_columns([source[:, : self._source_format.size], *extra_fields])
        else:
            rows = join_byte_columns(
                [np.zeros((len(chunk), self._output_format.size), np.uint8), *extra_fields]
            )
            self._upgrade_records(chunk, view_standard_fields(rows, self._output_format))
        view_standard_fields(rows, self._output_format)[CLASS_FIELD] = values[CLASS_FIELD]
        return rows

    def open_writer(self, path: Path, point_count: int) -> LasWriter:
        """Create `path` for `point_count` points, and return its writer."""
        return LasWriter(path, self._layout, self._source_path, point_count, self._copc_index)

    def _upgrade_records(
        self, source_records: laspy.PackedPointRecord, output_records: laspy.PackedPointRecord
    ) -> None:
        """Copy the standard fields from a legacy point format to its LAS 1.4 equivalent."""
        for name in set(self._source_format.dimension_names) & set(
            self._output_format.dimension_names
        ):
            output_records[name] = np.asarray(source_records[name])
        output_records["scan_angle"] = np.rint(
            source_records["scan_angle_rank"] / DEGREES_PER_ANGLE_STEP
        )


def _is_obsolete(key: tuple[str, int] | None) -> bool:
    """Return whether the record with `key` describes source bytes or classes that change."""
    is_copc = key is not None and key[0].partition("\0")[0] == "copc"
    return is_copc or matches_key(key, LASZIP) or matches_key(key, CLASS_LOOKUP)


def _upgrade_layout(layout: LasLayout) -> LasLayout:
    """Return `layout` converted to LAS 1.4, with a modern point format and its CRS as WKT."""
    header = layout.header.copy()
    header["legacy_points"] = header["legacy_by_return"] = 0
    header["minor"], header["point_format"] = 4, POINT_FORMAT_UPGRADES[layout.point_format]
    header["encoding"] |= WKT_ENCODING_BIT
    vlrs, tail = layout.vlrs, layout.tail
    if wkt := build_upgraded_wkt(layout):
        vlrs = [*(vlr for vlr in vlrs if not matches_key(vlr.key, WKT)), create_wkt_record(wkt)]
        tail = [span for span in tail if not matches_key(span.key, WKT)]
    return replace(layout, header=header, vlrs=vlrs, tail=tail)

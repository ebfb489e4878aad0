"""The byte layout of a LAS file: its header, its records and the data after its points.

laspy decodes the points, but it rewrites or drops some of the other data, and trusts counts that
may be wrong in a corrupt file. That data is therefore validated here and copied as raw bytes.
"""

import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import lazrs
import numpy as np
from laspy import PointFormat

from mpg.scans.header import (
    MAX_COORDINATE,
    check_point_count,
    create_corruption_error,
    create_format_error,
    create_truncation_error,
)
from mpg.scans.las.strings import transcode_to_utf8

# The header of LAS 1.4 (specification R15, table 3). Older ones are its first 227 or 235 bytes.
HEADER_DTYPE = np.dtype([
    ("signature", "S4"), ("source_id", "<u2"), ("encoding", "<u2"), ("guid", "V16"),
    ("major", "u1"), ("minor", "u1"), ("system", "S32"), ("software", "S32"), ("date", "<u2", 2),
    ("header_size", "<u2"), ("points_start", "<u4"), ("vlr_count", "<u4"),
    ("point_format", "u1"), ("record_size", "<u2"),
    ("legacy_points", "<u4"), ("legacy_by_return", "<u4", 5),
    ("scales", "<f8", 3), ("offsets", "<f8", 3), ("highs_and_lows", "<f8", (3, 2)),
    ("waveform_start", "<u8"), ("evlr_start", "<u8"), ("evlr_count", "<u4"),
    ("points", "<u8"), ("by_return", "<u8", 15),
])  # fmt: skip
HEADER_SIZES = (227, 227, 227, 235, 375)  # by minor version
MINOR_VERSION_OFFSET = 25
VLR = struct.Struct("<2s16sHH32s")
EVLR = struct.Struct("<2s16sHQ32s")
MAX_VLR_BYTES = 0xFFFF
COMPRESSED = 0x80  # in the point format
FIRST_MODERN_FORMAT = 6
LASZIP = ("laszip encoded", 22204)
EXTRA_BYTES = ("LASF_Spec", 4)
POINTWISE = 1  # LASzip's first compressor, which has no chunks
VARIABLE_CHUNKS = 0xFFFFFFFF
CHUNK_SIZE = slice(12, 16)  # in LASzip's record
MAX_CHUNK_ENTRY_BYTES = 16  # of one compressed entry of the chunk table
START_SIGNATURE_BYTES = 2  # between the records and the points of LAS 1.0
USER_ID = slice(2, 18)  # in the header of a plain or extended record


@dataclass(frozen=True)
class Vlr:
    """Holds the raw bytes of a variable-length record, keyed by user id and record id."""

    key: tuple[str, int]
    data: bytes
    description: bytes = b""
    reserved: bytes = b"\0\0"

    def to_bytes(self) -> bytes:
        """Serialise the record with its 54-byte header."""
        user_id, record_id = self.key[0].encode("latin-1"), self.key[1]
        header = VLR.pack(self.reserved, user_id, record_id, len(self.data), self.description)
        return header + self.data


@dataclass(frozen=True)
class TailSpan:
    """Locates bytes after the points: an extended record, or waveforms of up to gigabytes."""

    key: tuple[str, int] | None  # None unless the header counts it as an extended record
    start: int
    size: int
    data: bytes = b""  # of an extended record, if a plain one could hold it too


@dataclass(frozen=True)
class LasLayout:
    """Holds everything in a LAS file except the point records."""

    header: np.ndarray  # one HEADER_DTYPE record; fields that the file's version lacks are 0
    after_header: bytes
    vlrs: list[Vlr]
    after_vlrs: bytes
    tail: list[TailSpan]

    @property
    def point_count(self) -> int:
        return int(self.header["points"] or self.header["legacy_points"])

    @property
    def point_format(self) -> int:
        return int(self.header["point_format"]) & 0x3F

    @property
    def extra_byte_count(self) -> int:
        """The number of bytes in each point record beyond the standard fields."""
        return int(self.header["record_size"]) - PointFormat(self.point_format).size

    @property
    def is_compressed(self) -> bool:
        return bool(self.header["point_format"] & COMPRESSED)

    def serialise_preamble(self) -> bytes:
        """Return all bytes that precede the points: header, VLRs and padding."""
        header = self.header.tobytes()[: HEADER_SIZES[min(int(self.header["minor"]), 4)]]
        return b"".join([header, self.after_header, *map(Vlr.to_bytes, self.vlrs), self.after_vlrs])

    def with_updated_sizes(self) -> "LasLayout":
        """Return a copy whose header size, VLR count and point offset match its content."""
        header = self.header.copy()
        header["vlr_count"], header["points_start"] = len(self.vlrs), len(self.serialise_preamble())
        header["header_size"] = len(replace(self, vlrs=[], after_vlrs=b"").serialise_preamble())
        return replace(self, header=header)

    def find_vlr(self, key: tuple[str, int]) -> Vlr | None:
        """Return the first VLR with `key`, a (user id, record id) pair, or None."""
        return next((vlr for vlr in self.vlrs if matches_key(vlr.key, key)), None)

    def get_record_data(self, key: tuple[str, int]) -> list[bytes]:
        """Return the payload of each VLR and EVLR with `key`. LAS 1.4 allows either kind."""
        records: list[Vlr | TailSpan] = [*self.vlrs, *self.tail]
        return [record.data for record in records if matches_key(record.key, key)]

    def get_compression(self) -> tuple[int, int]:
        """Return the LASzip compressor id and points per chunk, or (0, 0) without the record."""
        laszip = self.find_vlr(LASZIP)
        return struct.unpack_from("<H10xI", laszip.data) if laszip else (0, 0)


def matches_key(key: tuple[str, int] | None, expected_key: tuple[str, int]) -> bool:
    """Return whether the keys are equal, ignoring any bytes after the user id's first NUL."""
    return key is not None and (key[0].partition("\0")[0], key[1]) == expected_key


def read_layout(path: Path) -> LasLayout:
    """Parse the layout. Raise ScanError unless the file contains all that its header declares."""
    file_size = path.stat().st_size
    with path.open("rb") as file:
        header_bytes = file.read(HEADER_DTYPE.itemsize)
        if not header_bytes.startswith(b"LASF"):
            raise create_format_error(path, "a LAS or LAZ")
        standard_size = HEADER_DTYPE.itemsize
        if len(header_bytes) > MINOR_VERSION_OFFSET:
            standard_size = HEADER_SIZES[min(header_bytes[MINOR_VERSION_OFFSET], 4)]
        header = np.frombuffer(
            header_bytes[:standard_size].ljust(HEADER_DTYPE.itemsize, b"\0"), HEADER_DTYPE
        ).reshape(())
        if not standard_size <= header["header_size"] <= header["points_start"] <= file_size:
            raise create_corruption_error(
                path, "it ends inside its header, or the header's sizes are invalid"
            )
        file.seek(standard_size)
        after_header = file.read(int(header["header_size"]) - standard_size)
        vlrs: list[Vlr] = []
        # Some programs count a record that they do not write.
        vlrs_end = int(header["points_start"]) - START_SIGNATURE_BYTES
        while len(vlrs) < header["vlr_count"] and file.tell() < vlrs_end:
            vlrs.append(_read_vlr(path, file, header))
        after_vlrs = file.read(int(header["points_start"]) - file.tell())
        layout = LasLayout(header, after_header, vlrs, after_vlrs, [])
        check_point_count(path, layout.point_count)
        if (legacy_count := int(header["legacy_points"])) not in (0, layout.point_count):
            raise create_corruption_error(
                path,
                f"its header has two different point counts, {layout.point_count:,} "
                f"and a legacy count of {legacy_count:,}",
            )
        if layout.extra_byte_count < 0:
            raise create_corruption_error(
                path,
                f"its records of {header['record_size']} bytes are too short for "
                f"point format {layout.point_format}",
            )
        scales_and_offsets = np.abs([header["scales"], header["offsets"]])
        if not ((scales_and_offsets < MAX_COORDINATE).all() and scales_and_offsets[0].all()):
            raise create_corruption_error(
                path, "its scales or offsets are not finite, or a scale is 0"
            )
        layout.tail.extend(_read_tail(path, file, layout, file_size))
    return layout


def read_chunk_table(path: Path, layout: LasLayout) -> list[tuple[int, int]]:
    """Return the point count and byte count of each chunk of a LAZ file, or raise LazrsError."""
    laszip = layout.find_vlr(LASZIP)
    with path.open("rb") as file:
        file.seek(int(layout.header["points_start"]))
        return list(lazrs.read_chunk_table(file, lazrs.LazVlr(laszip.data if laszip else b"")))


def _read_vlr(path: Path, file: BinaryIO, header: np.ndarray) -> Vlr:
    """Read one VLR at the position of `file`. Raise ScanError if it overlaps the points."""
    if file.tell() + VLR.size <= header["points_start"]:
        reserved, user_id, record_id, length, description = VLR.unpack(file.read(VLR.size))
        if file.tell() + length <= header["points_start"]:
            key, data = _decode_key(user_id, record_id), bytearray(file.read(length))
            if matches_key(key, LASZIP) and data[CHUNK_SIZE] == bytes(4):
                # LAStools' COPC has 0 for variable chunks, which lazrs 0.8.0 takes literally.
                data[CHUNK_SIZE] = VARIABLE_CHUNKS.to_bytes(4, "little")
            return Vlr(key, bytes(data), description, reserved)
    raise create_corruption_error(path, "its variable-length records overlap its points")


def _read_tail(path: Path, file: BinaryIO, layout: LasLayout, file_size: int) -> list[TailSpan]:
    """Return the spans after the points. Raise ScanError if the point count is inconsistent."""
    header = layout.header
    start, record_size = int(header["points_start"]), int(header["record_size"])
    if layout.is_compressed:
        points_end = _check_chunks(path, file, layout, file_size)
    else:
        end = start + layout.point_count * record_size
        if end > file_size:
            raise create_truncation_error(
                path, (file_size - start) // record_size, layout.point_count
            )
        points_end = range(end, end + 1)
    evlrs = _find_evlrs(path, file, layout, points_end, file_size)
    evlr_start = evlrs[0].start if evlrs else file_size
    if layout.is_compressed:
        waveform_start = int(header["waveform_start"])
        gap_start = waveform_start if start < waveform_start < evlr_start else evlr_start
    else:
        gap_start = points_end.start
        file.seek(gap_start)
        if resembles_points(header, evlr_start - gap_start) and any(file.read(record_size)):
            raise create_corruption_error(
                path, f"it holds more than the {layout.point_count:,} points that it declares"
            )
    if gap_start >= evlr_start:
        return evlrs
    return [TailSpan(None, gap_start, evlr_start - gap_start), *evlrs]


def resembles_points(header: np.ndarray, byte_count: int) -> bool:
    """Return whether `byte_count` bytes after the points could be uncounted point records."""
    is_record_multiple = byte_count > 0 and byte_count % int(header["record_size"]) == 0
    return is_record_multiple and not header["waveform_start"]


def _find_evlrs(
    path: Path, file: BinaryIO, layout: LasLayout, points_end: range, file_size: int
) -> list[TailSpan]:
    """Return the extended records. `points_end` holds each offset at which the points may end.

    PDAL before 2.1 leaves their offset at 0, and some writers compute it for uncompressed points.
    The records then follow the points directly, and end where the file does.
    """
    declared_start, count = int(layout.header["evlr_start"]), int(layout.header["evlr_count"])
    if count == 0:
        return []
    if declared_start >= points_end.start and (
        spans := _read_evlrs(file, declared_start, count, file_size)
    ):
        return spans
    for start in points_end:
        spans = _read_evlrs(file, start, count, file_size)
        if spans and spans[-1].start + spans[-1].size == file_size:
            return spans
    if declared_start == 0 and file_size in points_end:
        return []
    points_start, record_size = (int(layout.header[key]) for key in ("points_start", "record_size"))
    if not layout.is_compressed and points_start <= declared_start < points_end.start:
        raise create_truncation_error(
            path, (declared_start - points_start) // record_size, layout.point_count
        )
    raise create_corruption_error(path, "it ends inside the records that follow its points")


def _read_evlrs(file: BinaryIO, start: int, count: int, file_size: int) -> list[TailSpan]:
    """Return `count` extended records from offset `start`, or none if they exceed `file_size`."""
    spans = []
    for _ in range(count):
        if start + EVLR.size > file_size:
            return []
        file.seek(start)
        _, user_id, record_id, length, _ = EVLR.unpack(file.read(EVLR.size))
        if start + EVLR.size + length > file_size:
            return []
        key = _decode_key(user_id, record_id)
        data = (
            file.read(length) if length <= MAX_VLR_BYTES or matches_key(key, EXTRA_BYTES) else b""
        )
        spans.append(TailSpan(key, start, EVLR.size + length, data))
        start += EVLR.size + length
    return spans


def _check_chunks(path: Path, file: BinaryIO, layout: LasLayout, file_size: int) -> range:
    """Check the chunk table, and return each offset at which it may end.

    lazrs allocates whatever the chunk table asks for, and a failed allocation aborts.
    """
    compressor, chunk_points = layout.get_compression()
    if not compressor:
        raise create_corruption_error(path, "it is compressed but declares no LASzip compressor")
    start = int(layout.header["points_start"])
    if compressor == POINTWISE:
        return range(start, start)
    file.seek(start)
    table_offset = int.from_bytes(file.read(8), "little", signed=True)
    if table_offset == -1:  # Written to a stream: the table's offset is in the last 8 bytes.
        file.seek(file_size - 8)
        table_offset = int.from_bytes(file.read(8), "little", signed=True)
    if not start < table_offset <= file_size - 8:
        raise create_corruption_error(
            path, f"it ends before the last of its {layout.point_count:,} points"
        )
    file.seek(table_offset + 4)
    chunk_count = int.from_bytes(file.read(4), "little")
    if chunk_count > (table_offset - start) // 8:
        raise create_corruption_error(path, "its table of compressed chunks is invalid")
    if chunk_count * chunk_points < layout.point_count:
        raise create_corruption_error(
            path, f"it holds fewer than the {layout.point_count:,} points that it declares"
        )
    entries_start = table_offset + 8
    max_table_end = entries_start + (chunk_count + 1) * MAX_CHUNK_ENTRY_BYTES
    return range(entries_start, min(max_table_end, file_size + 1))


def _decode_key(user_id: bytes, record_id: int) -> tuple[str, int]:
    """Return a record's key, with its user id transcoded to UTF-8 and stored as Latin-1 text."""
    return transcode_to_utf8(user_id).rstrip(b"\0").decode("latin-1"), record_id

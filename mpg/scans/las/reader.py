"""Decoding the point records that a `LasLayout` describes.

laspy's own reader parses the header a second time, and rejects strings, names and repeated records
that `read_layout` and `read_extra_fields` accept.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import laspy
import laszip
import lazrs
import numpy as np

from mpg.scans.header import create_corruption_error
from mpg.scans.las.extra_bytes import build_point_format
from mpg.scans.las.layout import (
    FIRST_MODERN_FORMAT,
    LASZIP,
    POINTWISE,
    VARIABLE_CHUNKS,
    LasLayout,
    read_chunk_table,
)

ITEMS = slice(17, None)  # of LASzip's record, in 16-bit words: the type, size and version of each
CHUNK_BYTES = 64_000_000


class PointReader:
    """Reads the points of `file`, which the caller opens and closes."""

    def __init__(self, file: BinaryIO, layout: LasLayout, *, parallel: bool = True) -> None:
        self._file, self._layout, self._path = file, layout, Path(file.name)
        self._point_format = build_point_format(layout)
        self._dtype = self._point_format.dtype()
        self.max_batch_points = CHUNK_BYTES // self._dtype.itemsize
        self._decoder: Any = None
        if layout.is_compressed:
            self._open_decoder(parallel=parallel)
        else:
            self.seek_point(0)

    def seek_point(self, point_index: int) -> None:
        """Continue reading at `point_index`."""
        if self._decoder is None:
            start = int(self._layout.header["points_start"])
            self._file.seek(start + point_index * self._dtype.itemsize)
        else:
            self._decoder.seek(point_index)

    def read_points(self, point_count: int) -> laspy.ScaleAwarePointRecord:
        """Read the next `point_count` points, which the file must hold."""
        buffer = bytearray(point_count * self._dtype.itemsize)
        try:
            if self._decoder is not None:
                self._decompress(buffer)
            elif self._file.readinto(buffer) < len(buffer):  # type: ignore[attr-defined]
                raise create_corruption_error(
                    self._path, "it was truncated while it was being read"
                )
        except lazrs.LazrsError as error:
            raise create_corruption_error(
                self._path, "its compressed points cannot be decoded"
            ) from error
        header, records = self._layout.header, np.frombuffer(buffer, self._dtype)
        return laspy.ScaleAwarePointRecord(
            records, self._point_format, header["scales"], header["offsets"]
        )

    def _open_decoder(self, *, parallel: bool) -> None:
        """Validate the compression settings, and create the matching decompressor."""
        check_compression(self._path, self._layout)
        compressor, chunk_points = self._layout.get_compression()
        if compressor == POINTWISE:
            self._file.seek(0)
            self._decoder = laszip.LasUnZipper(self._file)
            self._decompress = self._decoder.decompress_into
            return
        _check_chunk_sizes(self._path, self._layout)
        # The parallel decoder holds whole chunks in memory.
        if parallel and not self.max_batch_points < chunk_points < VARIABLE_CHUNKS:
            decoder_type = lazrs.ParLasZipDecompressor
        else:
            decoder_type = lazrs.LasZipDecompressor
        self._file.seek(int(self._layout.header["points_start"]))
        self._decoder = decoder_type(self._file, self._layout.get_record_data(LASZIP)[0])
        self._decompress = self._decoder.decompress_many


def check_compression(path: Path, layout: LasLayout) -> None:
    """Raise ScanError unless the LASzip record of a compressed file fits its point format."""
    if layout.is_compressed and not _is_compression_valid(layout):
        raise create_corruption_error(path, "its compression settings do not fit its point format")


def _is_compression_valid(layout: LasLayout) -> bool:
    """Return whether the LASzip record fits the point format. Both decoders crash otherwise."""
    if (record := layout.find_vlr(LASZIP)) is None:
        return False
    default_vlr = lazrs.LazVlr.new_for_compression(layout.point_format, layout.extra_byte_count)
    actual, expected = (
        np.frombuffer(data, "<u2") for data in (record.data, default_vlr.record_data())
    )
    items, expected_items = actual[ITEMS].reshape(-1, 3), expected[ITEMS].reshape(-1, 3)
    is_modern = layout.point_format >= FIRST_MODERN_FORMAT
    compressors, versions = ({3}, {3, 4}) if is_modern else ({1, 2}, {1, 2})
    return (
        actual[0] in compressors
        and actual[ITEMS.start - 1] == len(items)
        and np.array_equal(items[:, :2], expected_items[:, :2])
        and set(items[:, 2]) <= versions
    )


def _check_chunk_sizes(path: Path, layout: LasLayout) -> None:
    """Raise ScanError if the chunk table is unreadable or inconsistent with the file."""
    table = []
    with suppress(lazrs.LazrsError):
        table = read_chunk_table(path, layout)
    _, chunk_points = layout.get_compression()
    total_points = sum(point_count for point_count, _ in table)
    total_bytes = sum(byte_count for _, byte_count in table)
    has_wrong_count = chunk_points == VARIABLE_CHUNKS and total_points != layout.point_count
    if not table or total_bytes > path.stat().st_size or has_wrong_count:
        raise create_corruption_error(path, "its table of compressed chunks is invalid")

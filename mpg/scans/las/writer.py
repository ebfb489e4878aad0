"""The LAS and LAZ writer, which copies metadata as raw bytes and compresses points with lazrs."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import laspy
import laszip
import lazrs
import numpy as np

from mpg.scans.formats import compute_crc32, read_bytes, read_chunks, read_header
from mpg.scans.header import Chunk
from mpg.scans.las.copc import CopcIndex, VariableChunkCompressor
from mpg.scans.las.layout import (
    COMPRESSED,
    FIRST_MODERN_FORMAT,
    LASZIP,
    USER_ID,
    LasLayout,
    Vlr,
    read_layout,
    resembles_points,
)

WAVEFORM_FORMATS = (9, 10)


class LasWriter:
    """Writes points with the header and records of `layout`, which describes an uncompressed file.

    The tail is copied from `source_path`. The header's counts and bounds are recomputed if
    `point_count` differs from the layout's. A LAZ file with all the source's points is COPC if
    `copc_index`, the source's index, is given.
    """

    def __init__(
        self,
        path: Path,
        layout: LasLayout,
        source_path: Path,
        point_count: int,
        copc_index: CopcIndex | None = None,
    ) -> None:
        self._path, self._source_path, self._point_count = path, source_path, point_count
        self._format = laspy.PointFormat(layout.point_format)
        self._needs_recount = point_count != layout.point_count
        self._counts_by_return = np.zeros(16, np.int64)
        self._extremes: list[list[int]] = []
        self._checksum = self._tail_checksum = self._tail_start = 0
        header, vlrs, laszip_vlr = layout.header.copy(), list(layout.vlrs), None
        is_compressed = path.suffix.lower() == ".laz"
        self._copc_index = copc_index if is_compressed and not self._needs_recount else None
        if self._copc_index:
            vlrs.insert(0, self._copc_index.info)  # `_append_hierarchy` updates it.
        if is_compressed:
            laszip_vlr = lazrs.LazVlr.new_for_compression(
                layout.point_format, layout.extra_byte_count, self._copc_index is not None
            )
            vlrs.append(Vlr(LASZIP, bytes(laszip_vlr.record_data())))
            header["point_format"] |= COMPRESSED
        self._layout = replace(layout, header=header, vlrs=vlrs).with_updated_sizes()
        self._file = path.open("wb")
        self._write_records: Callable[[Any], object] = self._file.write
        self._flush: Callable[[], object] = self._file.flush
        if laszip_vlr and layout.point_format in WAVEFORM_FORMATS:
            # lazrs 0.8 corrupts the waveform fields of a scanner with several channels.
            zipper = laszip.LasZipper(self._file, layout.with_updated_sizes().serialise_preamble())
            self._write_records, self._flush = zipper.compress, zipper.done
            return
        self._file.write(self._layout.serialise_preamble())
        if laszip_vlr and self._copc_index:
            point_counts = self._copc_index.list_chunk_point_counts()
            chunker = VariableChunkCompressor(self._file, laszip_vlr, point_counts)
            self._write_records, self._flush = chunker.compress_many, chunker.done
        elif laszip_vlr:
            compressor = lazrs.ParLasZipCompressor(self._file, laszip_vlr)
            self._write_records, self._flush = compressor.compress_many, compressor.done

    def write(self, rows: np.ndarray) -> None:
        """Append `rows`, a (points, record bytes) uint8 array."""
        if not len(rows):
            return
        self._checksum = zlib.crc32(rows.data, self._checksum)
        if self._needs_recount:
            records = view_standard_fields(rows, self._format)
            self._counts_by_return += np.bincount(records.return_number, minlength=16)
            self._extremes.append([np.min(records[axis]) for axis in "XYZ"])
            self._extremes.append([np.max(records[axis]) for axis in "XYZ"])
        with _translate_compressor_errors():
            self._write_records(rows.ravel())

    def finish(self) -> None:
        """Flush the points, append the tail, and rewrite the header with the final values."""
        with _translate_compressor_errors():
            self._flush()
        self._tail_start = self._file.seek(0, 2)
        self._copy_tail()
        if self._copc_index:
            self._append_hierarchy(self._copc_index)
        if self._needs_recount:
            self._update_header_statistics()
        self._file.seek(0)
        self._file.write(self._layout.serialise_preamble())

    def close(self) -> None:
        """Close the file."""
        self._file.close()

    def verify_output(self, on_chunk: Callable[[slice, Chunk], None]) -> bool:
        """Reread the file, call `on_chunk` per chunk, and return whether all its bytes match."""
        checksum = 0
        written_layout = read_layout(self._path)
        for point_slice, chunk in read_chunks(read_header(self._path)):
            records = cast(laspy.PackedPointRecord, chunk).array
            checksum = zlib.crc32(records.view(np.uint8).data, checksum)
            on_chunk(point_slice, chunk)
        tail_checksum = compute_crc32(self._path, self._tail_start)
        expected = (self._layout.serialise_preamble(), self._checksum, self._tail_checksum)
        return (written_layout.serialise_preamble(), checksum, tail_checksum) == expected

    def _copy_tail(self) -> None:
        """Append the source's EVLRs and waveforms, and update their offsets in the header."""
        header = self._layout.header
        waveform_start, evlr_starts = int(header["waveform_start"]), []
        for span in self._layout.tail:
            if span.start <= waveform_start < span.start + span.size:
                header["waveform_start"] = self._file.tell() + waveform_start - span.start
            start, stop = span.start, span.start + span.size
            if span.key:
                evlr_starts.append(self._file.tell())
                self._write_tail(read_bytes(self._source_path, start, start + USER_ID.start))
                user_id = span.key[0].encode("latin-1")  # `read_layout` has made it valid UTF-8.
                self._write_tail([user_id.ljust(USER_ID.stop - USER_ID.start, b"\0")])
                start += USER_ID.stop
            self._write_tail(read_bytes(self._source_path, start, stop))
            if span.key is None and resembles_points(header, span.size):
                self._write_tail([b"\0"])  # so that no reader takes the span for uncounted points
        header["evlr_start"], header["evlr_count"] = min(evlr_starts, default=0), len(evlr_starts)

    def _append_hierarchy(self, copc_index: CopcIndex) -> None:
        """Write the hierarchy as the last EVLR, and store its offset in the info record."""
        header, offset = self._layout.header, self._file.tell()
        self._file.flush()  # The chunk table is read back from the file.
        self._write_tail([copc_index.build_hierarchy(self._path, self._layout)])
        self._layout.vlrs[0] = copc_index.build_info(offset)
        header["evlr_start"] = int(header["evlr_start"]) or offset
        header["evlr_count"] += 1

    def _write_tail(self, blocks: Iterable[bytes]) -> None:
        """Write `blocks` after the points, and update the tail checksum."""
        for block in blocks:
            self._file.write(block)
            self._tail_checksum = zlib.crc32(block, self._tail_checksum)

    def _update_header_statistics(self) -> None:
        """Set the header's point counts and bounds to those of the written points."""
        header = self._layout.header
        header["points"], header["by_return"] = self._point_count, self._counts_by_return[1:]
        if self._layout.point_format < FIRST_MODERN_FORMAT:
            header["legacy_points"], header["legacy_by_return"] = (
                self._point_count,
                self._counts_by_return[1:6],
            )
        else:
            header["legacy_points"] = header["legacy_by_return"] = 0
        extremes = np.array(self._extremes) * header["scales"] + header["offsets"]
        header["highs_and_lows"] = np.stack([extremes.max(axis=0), extremes.min(axis=0)], axis=1)


@contextmanager
def _translate_compressor_errors() -> Iterator[None]:
    """Convert compressor errors to OSError, since they mask the OSError of a full disk."""
    try:
        yield
    except (lazrs.LazrsError, laszip.LaszipError) as error:
        raise OSError("the compressor failed to write the points") from error


def view_standard_fields(
    rows: np.ndarray, point_format: laspy.PointFormat
) -> laspy.PackedPointRecord:
    """Return a writable view of the fields of `rows` that precede the extra bytes."""
    records = rows[:, : point_format.size].view(point_format.dtype())[:, 0]
    return laspy.PackedPointRecord(records, point_format)

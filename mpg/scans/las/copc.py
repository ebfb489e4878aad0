"""The octree index of a COPC file (specification 1.0), and its transfer to a copy.

A copy keeps the order and coordinates of the points, so each node keeps its points. Only the byte
offset and size of the node's compressed chunk change.
"""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import lazrs
import numpy as np

from mpg.errors import ScanError
from mpg.scans.las.layout import EVLR, LasLayout, Vlr, read_chunk_table, read_layout

COPC_INFO = ("copc", 1)
COPC_HIERARCHY = ("copc", 1000)
COPC_POINT_FORMATS = (6, 7, 8)
INFO_BYTES = 160
ROOT_PAGE = struct.Struct("<QQ")  # The offset and size of the root hierarchy page.
ROOT_PAGE_OFFSET = 40  # The offset of ROOT_PAGE in the info record.
ENTRY = np.dtype([("key", "<i4", 4), ("offset", "<u8"), ("size", "<i4"), ("point_count", "<i4")])
CHILD_PAGE = -1  # The point count of an entry that refers to another hierarchy page.
TABLE_POINTER_BYTES = 8  # The offset of the chunk table precedes the first chunk.


@dataclass(frozen=True)
class CopcIndex:
    """The info record and the octree nodes of a COPC file."""

    info: Vlr
    nodes: np.ndarray  # One ENTRY per node, sorted by offset.

    def list_chunk_point_counts(self) -> list[int]:
        """Return the number of points in each compressed chunk, in file order."""
        return [count for count in self.nodes["point_count"].tolist() if count]

    def build_info(self, evlr_offset: int) -> Vlr:
        """Return the info record for a hierarchy EVLR that starts at `evlr_offset`."""
        data = bytearray(self.info.data)
        ROOT_PAGE.pack_into(data, ROOT_PAGE_OFFSET, evlr_offset + EVLR.size, self.nodes.nbytes)
        return Vlr(COPC_INFO, bytes(data), self.info.description)

    def build_hierarchy(self, path: Path, layout: LasLayout) -> bytes:
        """Return a single-page hierarchy EVLR for the chunks of the copy at `path`."""
        nodes = self.nodes.copy()
        has_points = nodes["point_count"] > 0
        nodes["offset"] = nodes["size"] = 0
        nodes["offset"][has_points], nodes["size"][has_points], _ = _locate_chunks(path, layout)
        page = nodes[np.lexsort(nodes["key"].T[::-1])].tobytes()
        user_id, record_id = COPC_HIERARCHY
        return EVLR.pack(b"", user_id.encode(), record_id, len(page), b"EPT hierarchy") + page


class VariableChunkCompressor:
    """Compresses a stream of records into chunks with the given `point_counts`."""

    def __init__(self, file: BinaryIO, vlr: lazrs.LazVlr, point_counts: list[int]) -> None:
        self._compressor = lazrs.LasZipCompressor(file, vlr)
        self._chunk_sizes = (count * vlr.item_size() for count in point_counts)
        self._remaining_bytes = next(self._chunk_sizes)

    def compress_many(self, data: np.ndarray) -> None:
        """Compress `data`, a flat byte array of whole records that may span several chunks."""
        while len(data):
            if not self._remaining_bytes:
                self._compressor.finish_current_chunk()
                self._remaining_bytes = next(self._chunk_sizes)
            batch, data = data[: self._remaining_bytes], data[self._remaining_bytes :]
            self._compressor.compress_many(batch)
            self._remaining_bytes -= len(batch)

    def done(self) -> None:
        """Finish the last chunk and write the chunk table, as lazrs's method of this name does."""
        self._compressor.done()


def has_copc_index(path: Path) -> bool:
    """Return whether `path` is a readable COPC file, so that a whole LAZ copy is COPC too."""
    try:
        return read_copc_index(path, read_layout(path)) is not None
    except (OSError, ScanError):
        return False


def read_copc_index(path: Path, layout: LasLayout) -> CopcIndex | None:
    """Return the index of `path`, or None if it has none that matches its chunk table."""
    info = layout.find_vlr(COPC_INFO)
    if info is None or len(info.data) != INFO_BYTES or layout.after_header:
        return None
    if not layout.is_compressed or layout.point_format not in COPC_POINT_FORMATS:
        return None
    nodes = _read_nodes(path, *ROOT_PAGE.unpack_from(info.data, ROOT_PAGE_OFFSET))
    if nodes is None or nodes["point_count"].sum() != layout.point_count:
        return None
    try:
        chunks = _locate_chunks(path, layout)
    except lazrs.LazrsError:
        return None
    occupied = nodes[nodes["point_count"] != 0]
    indexed_chunks = [occupied[name].astype(np.int64) for name in ("offset", "size", "point_count")]
    return CopcIndex(info, nodes) if np.array_equal(indexed_chunks, chunks) else None


def _read_nodes(path: Path, root_offset: int, root_size: int) -> np.ndarray | None:
    """Return the nodes of all pages sorted by offset, or None if a page reference is invalid."""
    file_size = unread_bytes = path.stat().st_size
    pending_pages, visited_offsets, pages = [(root_offset, root_size)], set(), []
    with path.open("rb") as file:
        while pending_pages:
            offset, size = pending_pages.pop()
            is_in_file = 0 <= size <= min(file_size - offset, unread_bytes)
            if not is_in_file or size % ENTRY.itemsize or offset in visited_offsets:
                return None
            visited_offsets.add(offset)
            unread_bytes -= size
            file.seek(offset)
            entries = np.frombuffer(file.read(size), ENTRY)
            is_page = entries["point_count"] == CHILD_PAGE
            pending_pages += entries[is_page][["offset", "size"]].tolist()
            pages.append(entries[~is_page])
    nodes = np.concatenate(pages)
    return nodes[np.argsort(nodes["offset"])]


def _locate_chunks(path: Path, layout: LasLayout) -> np.ndarray:
    """Return three rows: the offsets, sizes and point counts of the chunks that hold points."""
    points_start = int(layout.header["points_start"])
    table = read_chunk_table(path, layout)
    point_counts, sizes = np.array(table, np.uint64).astype(np.int64).reshape(-1, 2).T
    offsets = points_start + TABLE_POINTER_BYTES + np.cumsum(sizes) - sizes
    return np.stack([offsets, sizes, point_counts])[:, point_counts != 0]

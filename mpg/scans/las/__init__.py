"""The reader for LAS, LAZ and COPC."""

from collections.abc import Iterator
from pathlib import Path

import laspy

from mpg.scans.header import ScanHeader
from mpg.scans.las.copc import COPC_INFO
from mpg.scans.las.crs import read_crs
from mpg.scans.las.extra_bytes import build_point_format, read_extra_fields
from mpg.scans.las.layout import read_layout
from mpg.scans.las.reader import PointReader, check_compression


def read_header(path: Path) -> ScanHeader:
    """Return the metadata of a LAS or LAZ file. Raise ScanError if its layout is invalid."""
    layout = read_layout(path)
    check_compression(path, layout)
    names = list(build_point_format(layout).dimension_names)
    crs, unit = read_crs(layout)
    return ScanHeader(
        path,
        "COPC" if layout.find_vlr(COPC_INFO) else "LAZ" if layout.is_compressed else "LAS",
        f"1.{layout.header['minor']}, point format {layout.point_format}",
        layout.point_count,
        ("x", "y", "z", *names[3:]),
        crs.name if crs else None,
        crs.to_wkt() if crs else None,
        unit,
        tuple(field.name for field in read_extra_fields(layout) if field.is_added),
    )


def read_chunks(path: Path, chunk_size: int) -> Iterator[laspy.ScaleAwarePointRecord]:
    """Yield the point records in chunks of at most `chunk_size`."""
    layout = read_layout(path)
    with path.open("rb") as file:
        reader = PointReader(file, layout)
        batch_points = min(chunk_size, reader.max_batch_points)
        for start in range(0, layout.point_count, batch_points):
            yield reader.read_points(min(batch_points, layout.point_count - start))

"""The PTX reader: one grid of returns per station, transformed by that station's matrix.

A station has ten header lines (column count, row count, scanner position, three scanner axes and a
4 x 4 transform), then `x y z intensity [red green blue]` per cell. A missing return is 0 0 0.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress, islice
from pathlib import Path

import numpy as np

from mpg.scans.formats import get_file_version
from mpg.scans.header import (
    COLOUR_ROLES,
    FieldArrays,
    ScanHeader,
    check_point_count,
    create_corruption_error,
    create_format_error,
    create_truncation_error,
    format_station_count,
)
from mpg.scans.records import TEXT_CHUNK_POINTS

HEADER_VALUE_COUNTS = [1, 1, 3, 3, 3, 3, 4, 4, 4, 4]  # of each line
ATTRIBUTES_BY_VALUE_COUNT = {
    3: (),
    4: ("intensity",),
    6: COLOUR_ROLES,
    7: ("intensity", *COLOUR_ROLES),
    10: ("intensity", *COLOUR_ROLES, "nx", "ny", "nz"),
}


@dataclass(frozen=True, eq=False)
class Station:
    """Locates the points of one scanner position in a PTX file."""

    data_offset: int  # in bytes
    point_count: int
    transform: np.ndarray  # (4, 4), for row vectors
    attributes: tuple[str, ...]  # the columns after x, y and z


def read_header(path: Path) -> ScanHeader:
    """Return the metadata of a PTX file, with the attributes of all its stations."""
    stations = _read_stations(path)
    return ScanHeader(
        path,
        "PTX",
        format_station_count(len(stations)),
        sum(station.point_count for station in stations),
        ("x", "y", "z", *_list_attributes(stations), "withheld", "point_source_id"),
    )


def read_chunks(path: Path, chunk_size: int) -> Iterator[FieldArrays]:
    """Yield chunks of at most `chunk_size` transformed points, station by station."""
    stations, batch_size = _read_stations(path), min(chunk_size, TEXT_CHUNK_POINTS)
    attributes = _list_attributes(stations)
    with path.open("rb") as file:
        for station_number, station in enumerate(stations, start=1):
            file.seek(station.data_offset)
            lines = islice(filter(bytes.strip, file), station.point_count)
            while batch := list(islice(lines, batch_size)):
                columns = _parse_points(batch, station)
                yield {
                    **{name: np.zeros(len(batch), np.float32) for name in attributes},
                    **columns,
                    "point_source_id": np.full(len(batch), station_number, np.uint16),
                }


def _list_attributes(stations: list[Station]) -> list[str]:
    """Return the union of the stations' attribute names, in order of first occurrence."""
    return list(dict.fromkeys(name for station in stations for name in station.attributes))


def _parse_points(lines: list[bytes], station: Station) -> FieldArrays:
    """Parse `lines` into transformed coordinates, attributes and the withheld flag.

    A missing return may have fewer values than the others, so its attributes are not read.
    """
    xyz = np.loadtxt(lines, ndmin=2, comments=None, usecols=(0, 1, 2))
    is_return = np.asarray(xyz.any(axis=1))
    attributes = np.zeros((len(lines), len(station.attributes)), np.float32)
    if is_return.any():
        table = np.loadtxt(compress(lines, is_return), ndmin=2, comments=None)
        expected_count = 3 + len(station.attributes)
        if table.shape[1] != expected_count:
            raise ValueError(f"some points have {table.shape[1]} values, not {expected_count}")
        attributes[is_return] = table[:, 3:]
    xyz = xyz @ station.transform[:3, :3] + station.transform[3, :3]
    return {
        **dict(zip("xyz", xyz.T)),
        **dict(zip(station.attributes, attributes.T)),
        "withheld": (~is_return).astype(np.uint8),
    }


def _read_stations(path: Path) -> list[Station]:
    """Return the stations of `path`, from the cache unless the file has changed."""
    return _index_stations(path, get_file_version(path))


@lru_cache(maxsize=256)
def _index_stations(path: Path, file_version: tuple[int, ...]) -> list[Station]:
    """Find the stations in one pass over the file. `file_version` invalidates the cached result."""
    stations: list[Station] = []
    with path.open("rb") as file:
        lines = filter(bytes.strip, file)
        while rows := [line.split() for line in islice(lines, len(HEADER_VALUE_COUNTS))]:
            if [len(row) for row in rows] != HEADER_VALUE_COUNTS:
                if not stations:
                    raise create_format_error(path, "a PTX")
                raise create_corruption_error(
                    path, f"station {len(stations) + 1} has no valid header"
                )
            point_count, data_offset = int(rows[0][0]) * int(rows[1][0]), file.tell()
            if not point_count:
                continue
            check_point_count(path, point_count)
            found_count, value_count = _count_values(islice(lines, point_count))
            if found_count < point_count:
                preceding_count = sum(station.point_count for station in stations)
                raise create_truncation_error(
                    path, preceding_count + found_count, preceding_count + point_count
                )
            if value_count not in ATTRIBUTES_BY_VALUE_COUNT:
                raise create_corruption_error(
                    path, f"its points have {value_count} values, not 4 or 7"
                )
            transform, attributes = _parse_transform(rows), ATTRIBUTES_BY_VALUE_COUNT[value_count]
            stations.append(Station(data_offset, point_count, transform, attributes))
    return stations


def _count_values(lines: Iterator[bytes]) -> tuple[int, int]:
    """Return the number of lines, and the number of values in the first return among them."""
    line_count = 0
    for line_count, line in enumerate(lines, start=1):
        values = line.split()
        if any(map(float, values[:3])):
            return line_count + sum(1 for _ in lines), len(values)
    return line_count, 3


def _parse_transform(header_rows: list[list[bytes]]) -> np.ndarray:
    """Return the matrix for row vectors. Some programs write it for column vectors."""
    transform = np.array(header_rows[-4:], np.float64)
    return transform.T if transform[:3, 3].any() and not transform[3, :3].any() else transform

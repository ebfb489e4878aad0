"""Tile adjacency: which scans of one survey adjoin each other, judged by their bounding boxes."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mpg.errors import ScanError
from mpg.scans.formats import READER_MODULES, translate_read_errors


@dataclass(frozen=True)
class AdjacencyLimits:
    """The thresholds of `find_adjacent_tiles`. The two gap allowances are added together."""

    max_gap: float  # in the unit of the bounds
    max_gap_fraction: float  # of the longest horizontal side of the two tiles
    max_overlap_fraction: float  # of the smaller area; above it, scans only share a local origin
    max_neighbour_count: int


# Header footprints have the file's unit, which may be feet or degrees, so this gap is relative.
HALO_LIMITS = AdjacencyLimits(
    max_gap=0.0, max_gap_fraction=0.02, max_overlap_fraction=0.5, max_neighbour_count=12
)
# Decoded bounds are in metres. This gap also spans the wall between two rooms.
DISPLAY_LIMITS = AdjacencyLimits(
    max_gap=2.0, max_gap_fraction=0.0, max_overlap_fraction=0.3, max_neighbour_count=8
)


def read_footprint(path: Path) -> np.ndarray:
    """Return the (2, 2) minimum and maximum x and y in a LAS header, or NaN for any other file."""
    from mpg.scans.las.layout import read_layout  # laspy is slow to import

    if READER_MODULES.get(path.suffix.lower()) == "las":
        with suppress(ScanError), translate_read_errors(path):
            return read_layout(path).header["highs_and_lows"][:2, ::-1].T.copy()
    return np.full((2, 2), np.nan)


@np.errstate(all="ignore")  # A header may contain any value.
def find_adjacent_tiles(
    bounds: np.ndarray, tile_index: int, limits: AdjacencyLimits = HALO_LIMITS
) -> list[int]:
    """Return the indices of the tiles that adjoin tile `tile_index`, in ascending order.

    `bounds` is (N, 2, 2) or (N, 2, 3): the minimum and maximum corner of each tile. The gap is
    tested on every axis, and the overlap in x and y. A tile with NaN bounds adjoins no other.
    """
    low, high = bounds[:, 0], bounds[:, 1]
    # (N, axes); a negative length is a gap.
    overlap_lengths = np.minimum(high, high[tile_index]) - np.maximum(low, low[tile_index])
    side_lengths = (high - low)[:, :2]

    longest_sides = side_lengths.max(axis=1)
    relative_gaps = limits.max_gap_fraction * np.maximum(longest_sides, longest_sides[tile_index])
    is_near = overlap_lengths.min(axis=1) > -(limits.max_gap + relative_gaps)

    areas = side_lengths.prod(axis=1)
    overlap_areas = overlap_lengths[:, :2].clip(0).prod(axis=1)
    is_distinct = overlap_areas < limits.max_overlap_fraction * np.minimum(areas, areas[tile_index])
    return np.flatnonzero(is_near & is_distinct)[: limits.max_neighbour_count].tolist()

"""The synthetic street as a LAS file, with initial clicks and a class list."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import laspy
import numpy as np
from pyproj import CRS

from mpg.atomic import replace_atomically
from mpg.demo.block import HOUSE_WIDTH, build_block
from mpg.demo.classes import CLASSES
from mpg.demo.scanner import SimulatedPoints, scan_block
from mpg.progress import Listener, Progress, ignore_event
from mpg.tables import write_classes, write_csv

DEFAULT_POINT_COUNT = 600_000  # one block
BLOCK_METRES = 48.0
BLOCKS_PER_STREET, METRES_BETWEEN_STREETS = 8, 40.0
UTM_50_NORTH = 32650
ORIGIN = np.array([609_000.0, 2_705_000.0, 6.0])
BEARING = np.radians(12)  # so that walls are not axis-aligned, as in real scans
ROTATION = np.array(
    [[np.cos(BEARING), np.sin(BEARING), 0], [-np.sin(BEARING), np.cos(BEARING), 0], [0, 0, 1]]
)


@dataclass(frozen=True)
class StarterClick:
    """Holds one correctly labelled point of the street."""

    point: int  # its index in the file
    xyz: tuple[float, float, float]
    code: int
    name: str


@dataclass(frozen=True)
class Street:
    """Generates a synthetic street scan deterministically, one block at a time.

    More `points` make a longer street, and then more streets. Tiles 0, 1, 2... adjoin each other.
    """

    points: int = DEFAULT_POINT_COUNT
    seed: int = 0
    tile: int = 0

    def write(
        self, path: Path | str, *, truth: bool = False, listener: Listener = ignore_event
    ) -> Path:
        """Write a LAS or LAZ file and return its path. Classes are 0 unless `truth` is set."""
        path, header = Path(path), laspy.LasHeader(version="1.4", point_format=7)
        header.scales, header.offsets = np.full(3, 0.001), ORIGIN
        header.creation_date = date(2025, 1, 1)  # so that the same street has the same fingerprint
        header.add_crs(CRS.from_epsg(UTM_50_NORTH))
        with (
            replace_atomically(path, durable=False) as temporary_path,
            laspy.open(temporary_path, "w", header=header) as file,
        ):
            for block_points in self._scan_blocks():
                records = laspy.ScaleAwarePointRecord.zeros(len(block_points.xyz), header=header)
                records.x, records.y, records.z = block_points.xyz.T
                records.red, records.green, records.blue = (
                    block_points.rgb.T.astype(np.uint16) * 257
                )
                records.intensity = block_points.intensity
                records.return_number[:] = records.number_of_returns[:] = 1
                if truth:
                    records.classification = block_points.class_codes
                file.write_points(records)
                listener(Progress("Generating a street", file.header.point_count, self.points))
        return path

    def get_true_codes(self) -> np.ndarray:
        """Return the (N,) true class code of each point."""
        return np.concatenate([block_points.class_codes for block_points in self._scan_blocks()])

    def clicks(self, per_class: int = 12) -> list[StarterClick]:
        """Return `per_class` random points of each class, all in the first block."""
        rng, block_points = np.random.default_rng(self.seed), self._first_block_points
        clicks = []
        for row in CLASSES:
            assert row.code is not None
            shuffled = rng.permutation(np.flatnonzero(block_points.class_codes == row.code))
            for point in shuffled[:per_class].tolist():
                xyz = tuple(block_points.xyz[point].round(3).tolist())
                clicks.append(StarterClick(point, xyz, row.code, row.name))
        return clicks

    @cached_property
    def _block_point_counts(self) -> list[int]:
        """Return the number of points in each block."""
        block_count = max(1, round(self.points / DEFAULT_POINT_COUNT))
        offsets = (self.points * index // block_count for index in range(block_count + 1))
        return [stop - start for start, stop in pairwise(offsets)]

    @cached_property
    def _first_block_points(self) -> SimulatedPoints:
        return self._scan_block(0)

    def _scan_blocks(self) -> Iterator[SimulatedPoints]:
        """Yield the points of each block in order."""
        yield self._first_block_points
        yield from map(self._scan_block, range(1, len(self._block_point_counts)))

    def _scan_block(self, index: int) -> SimulatedPoints:
        """Generate and scan block `index` of this tile, in map coordinates."""
        global_index = self.tile * len(self._block_point_counts) + index
        rng = np.random.default_rng([self.seed, global_index])
        length = float(np.clip(self.points / DEFAULT_POINT_COUNT, HOUSE_WIDTH / BLOCK_METRES, 1))
        block = build_block(length * BLOCK_METRES, rng)
        block_points = scan_block(block, self._block_point_counts[index], rng)
        street_index, index_in_street = divmod(global_index, BLOCKS_PER_STREET)
        corner = np.array(
            [index_in_street * block.length, street_index * METRES_BETWEEN_STREETS, 0]
        )
        return replace(block_points, xyz=(block_points.xyz + corner) @ ROTATION + ORIGIN)


@dataclass(frozen=True)
class DemoFiles:
    """Holds the paths of the files that `write_demo` wrote."""

    scan: Path
    clicks: Path
    classes: Path


def write_demo(
    directory: Path | str, street: Street, listener: Listener = ignore_event
) -> DemoFiles:
    """Write the street's scan, clicks and classes files to `directory`, and return their paths."""
    demo = DemoFiles(
        *(Path(directory, name) for name in ("street.laz", "clicks.csv", "classes.csv"))
    )
    street.write(demo.scan, listener=listener)
    rows = [(demo.scan.name, *click.xyz, click.name) for click in street.clicks()]
    write_csv(demo.clicks, ("scan", "x", "y", "z", "class"), rows)
    write_classes(demo.classes, CLASSES)
    return demo

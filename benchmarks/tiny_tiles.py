"""Measure what each further tile costs `segment`, when the tiles are too small to matter.

    python benchmarks/tiny_tiles.py --tiles 40

The cost is the difference between a run on 2 tiles and a run on that many more. Disk space counts
the project's allocated blocks, directories included.
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import laspy
import numpy as np

from mpg.workflows.requests import TrainingOptions
from mpg.workflows.segment import segment

TILE_POINTS, TILE_WIDTH = 200, 2.0  # metres
BASE_TILE_COUNT = 2


def write_tiles(directory: Path, tile_count: int) -> list[Path]:
    """Write a row of adjacent tiles of floor and wall, and one click on each in clicks.csv."""
    rng, paths = np.random.default_rng(0), []
    for index in range(tile_count):
        xyz = rng.random((TILE_POINTS, 3)) * TILE_WIDTH
        xyz[::2, 2] = xyz[1::2, 1] = 0
        cloud = laspy.create(point_format=6, file_version="1.4")
        cloud.x, cloud.y, cloud.z = xyz[:, 0] + index * TILE_WIDTH, xyz[:, 1], xyz[:, 2]
        paths.append(directory / f"tile_{index:04}.las")
        cloud.write(paths[-1])
    rows = [
        f"{paths[0].name},{x},{y},{z},{name}"
        for (x, y, z), name in zip(laspy.read(paths[0]).xyz, ("floor", "wall"))
    ]
    (directory / "clicks.csv").write_text("\n".join(["scan,x,y,z,class", *rows]))
    return paths


def measure_segment(tile_count: int) -> np.ndarray:
    """Return the wall seconds, CPU seconds and project bytes of a preview of `tile_count` tiles."""
    with TemporaryDirectory() as name:
        directory = Path(name)
        paths, project = write_tiles(directory, tile_count), directory / "project"
        options = TrainingOptions(effort="preview", image_features="off")
        start_times = np.array([time.perf_counter(), time.process_time()])
        segment(
            paths, directory / "clicks.csv", directory / "out", options=options, project=project
        )
        seconds = [time.perf_counter(), time.process_time()] - start_times
        return np.append(seconds, sum(512 * path.stat().st_blocks for path in project.rglob("*")))


def main() -> None:
    """Print the time and disk space of one tile."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiles", type=int, default=40)
    tile_count = parser.parse_args().tiles
    measure_segment(BASE_TILE_COUNT)  # loads the compiled code
    costs = measure_segment(BASE_TILE_COUNT + tile_count) - measure_segment(BASE_TILE_COUNT)
    wall_seconds, cpu_seconds, byte_count = costs / tile_count
    print(f"A tile: {wall_seconds:.3f} s, {cpu_seconds:.3f} CPU s, {byte_count / 1000:.0f} kB")


if __name__ == "__main__":
    main()

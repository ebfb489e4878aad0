"""The walls of a working set, which are detected once and cached beside its blocks."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path

from mpg.atomic import replace_atomically
from mpg.geometry.surface_sample import SurfaceSample
from mpg.geometry.wall_consolidation import consolidate_walls
from mpg.geometry.walls import Wall, detect_walls
from mpg.geometry.working_set import WorkingSet
from mpg.progress import Listener, Progress, ignore_event


def load_or_detect_walls(working_set: WorkingSet, listener: Listener = ignore_event) -> list[Wall]:
    """Return the upright planes of `working_set`, the largest first. They may overlap."""
    voxel_size = working_set.lattice.voxel_size
    return _load_or_compute(
        working_set.directory / "walls-v1.json",
        lambda: detect_walls(_iter_samples(working_set, listener), voxel_size),
    )


def load_consolidated_walls(
    working_set: WorkingSet, listener: Listener = ignore_event
) -> list[Wall]:
    """Return the walls of `working_set` for measuring, in which no surface counts twice."""
    return _load_or_compute(
        working_set.directory / "measured-walls-v1.json",
        lambda: consolidate_walls(
            load_or_detect_walls(working_set, listener), _iter_samples(working_set, listener)
        ),
    )


def _load_or_compute(path: Path, compute_walls: Callable[[], list[Wall]]) -> list[Wall]:
    """Return the walls cached in `path`, computing and storing them if it is absent or corrupt."""
    with suppress(OSError, ValueError, TypeError):
        rows = json.loads(path.read_bytes())
        return [Wall(tuple(centre), tuple(normal), *rest) for centre, normal, *rest in rows]
    walls = compute_walls()
    with replace_atomically(path, durable=False) as temporary_path:
        temporary_path.write_text(json.dumps(list(map(astuple, walls)), default=float))
    return walls


def _iter_samples(working_set: WorkingSet, listener: Listener) -> Iterator[SurfaceSample]:
    """Yield each block's surface, reporting progress so that `listener` can cancel."""
    for index, files in enumerate(working_set.blocks):
        listener(Progress("Finding the walls", index, len(working_set.blocks)))
        yield SurfaceSample.from_block(files.block, files.patches, working_set.lattice.voxel_size)

"""All the cameras of one scan, within a token budget that follows its number of points."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from mpg.geometry.surface_sample import SurfaceSample
from mpg.geometry.wall_cache import load_or_detect_walls
from mpg.geometry.walls import Wall
from mpg.geometry.working_set import BlockFiles, WorkingSet
from mpg.imaging.cameras import Camera
from mpg.imaging.view_planning import BACK_DEPTH, plan_elevations, plan_extra_views

TOKENS_PER_POINT = 0.02  # the encoder's time is proportional to its tokens
MIN_ELEVATION_TOKENS, MIN_EXTRA_TOKENS = 1200, 512  # for a whole scan, however small
MIN_EXTRA_FRACTION = 0.25  # of the budget, for what the elevations miss
# Seeing a surface twice is worth the time only if the elevations leave most of the budget.
TIGHT_REPEAT_VALUE, SPARE_REPEAT_VALUE = 0.2, 0.6
PIXELS_PER_SPACING, MAX_PIXELS_PER_VOXEL = 2.2, 3.3


@dataclass(frozen=True, eq=False)
class ScanViews:
    """Cameras belong to the scan and not to a block, so features are continuous across blocks."""

    cameras: list[Camera]
    camera_bounds: np.ndarray  # (C, 2, 3)
    block_bounds: np.ndarray  # (B, 2, 3), with their halos
    spacing: float  # metres between neighbouring points, on a typical surface
    pixel_size: float  # metres

    @classmethod
    def from_working_set(cls, working_set: WorkingSet) -> Self:
        """Detect the walls, and plan their elevations and each block's extra views."""
        voxel_size, blocks = working_set.lattice.voxel_size, working_set.blocks

        def load_sample(files: BlockFiles) -> SurfaceSample:
            """Read one block's patches. They are not kept, so memory follows the block."""
            return SurfaceSample.from_block(files.block, files.patches, voxel_size)

        def plan_all_elevations(pixel_size: float) -> list[Camera]:
            """Return the tiles of every wall's elevation."""
            elevations: list[Camera] = []
            for wall, bounds in zip(walls, wall_bounds):
                rows = find_overlaps(block_bounds, bounds)
                centres = np.concatenate([load_sample(blocks[row]).centres for row in rows])
                nearby_walls = [walls[row] for row in find_overlaps(wall_bounds, bounds)]
                elevations += plan_elevations(wall, nearby_walls, centres, pixel_size)
            return elevations

        walls = load_or_detect_walls(working_set)
        wall_bounds = np.reshape([_get_wall_bounds(wall) for wall in walls], (-1, 2, 3))
        block_bounds = np.array([_get_block_bounds(files, voxel_size) for files in blocks])
        spacing = _estimate_spacing(working_set)
        pixel_size = max(spacing / PIXELS_PER_SPACING, voxel_size / MAX_PIXELS_PER_VOXEL)
        budget = TOKENS_PER_POINT * len(working_set.scan)

        cameras = plan_all_elevations(pixel_size)
        excess = _count_tokens(cameras) / max(budget, MIN_ELEVATION_TOKENS)
        if excess > 1:
            pixel_size *= math.sqrt(excess)
            cameras = plan_all_elevations(pixel_size)

        remainder = budget - _count_tokens(cameras)
        extra_budget = max(remainder, MIN_EXTRA_FRACTION * budget, MIN_EXTRA_TOKENS)
        repeat_value = SPARE_REPEAT_VALUE if remainder > budget / 2 else TIGHT_REPEAT_VALUE
        for files, bounds in zip(blocks, block_bounds):
            voxel_count = files.voxel_slice.stop - files.voxel_slice.start
            cameras += plan_extra_views(
                load_sample(files),
                [cameras[row] for row in find_overlaps(_stack_bounds(cameras), bounds)],
                [walls[row] for row in find_overlaps(wall_bounds, bounds)],
                pixel_size,
                extra_budget * voxel_count / working_set.voxel_count,
                repeat_value,
            )
        return cls(cameras, _stack_bounds(cameras), block_bounds, spacing, pixel_size)


def find_overlaps(boxes: np.ndarray, box: np.ndarray) -> list[int]:
    """Return the rows of (N, 2, 3) `boxes` that intersect the (2, 3) `box`."""
    is_overlapping = ((boxes[:, 0] <= box[1]) & (boxes[:, 1] >= box[0])).all(axis=1)
    return np.flatnonzero(is_overlapping).tolist()


def _stack_bounds(cameras: list[Camera]) -> np.ndarray:
    """Return the (C, 2, 3) bounds of the cameras."""
    return np.reshape([camera.bounds for camera in cameras], (-1, 2, 3))


def _count_tokens(cameras: list[Camera]) -> int:
    """Return the total number of tokens in the cameras' images."""
    return sum(camera.token_count for camera in cameras)


def _get_wall_bounds(wall: Wall) -> np.ndarray:
    """Return the box around a wall and all that its elevation may show."""
    low, high = wall.endpoints.min(axis=0) - BACK_DEPTH, wall.endpoints.max(axis=0) + BACK_DEPTH
    return np.array([(*low, wall.bottom), (*high, wall.top)])


def _get_block_bounds(files: BlockFiles, voxel_size: float) -> np.ndarray:
    """Return the box around a block's voxels in metres."""
    positions = files.block.positions
    return np.array([positions.min(axis=0) - 1, positions.max(axis=0) + 1]) * voxel_size


def _estimate_spacing(working_set: WorkingSet) -> float:
    """Return the distance to a point's fifth neighbour, from the typical count in a voxel.

    Averaging over voxels, and not over points, keeps the densest spots from dominating.
    """
    log_count_sum = 0.0
    for files in working_set.blocks:
        block = files.block
        log_counts = block.features[:, block.feature_names.tolist().index("density")]
        log_count_sum += log_counts[block.is_own].sum(dtype=float)
    typical_count = math.exp(log_count_sum / working_set.voxel_count)
    return working_set.lattice.voxel_size * math.sqrt(5 / math.pi / typical_count)

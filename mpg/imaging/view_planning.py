"""The choice of cameras: an elevation of each wall, then perspective views of what those miss."""

import heapq
import math
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.spatial import cKDTree

from mpg.geometry.surface_sample import SurfaceSample
from mpg.geometry.walls import Wall
from mpg.imaging.cameras import TOKEN_PIXELS, Camera

# In tokens.
MAX_TILE_TOKENS, TILE_OVERLAP = 36, 3
VIEW_SIDE_RANGE = (16, 28)  # of a perspective view; a small budget gets small views
MIN_WALL_TOKENS = 6  # a wall that is narrower or lower gets no elevation
OCCLUSION_TOKENS = 1.5  # how far behind the nearest surface a patch still counts as seen
# In metres, about a wall.
MAX_FRONT_DEPTH, BACK_DEPTH, ROOF_HEIGHT = 2.5, 5.0, 10.0
MAX_ROOM_WIDTH = 10.0

MINOR_WALL_RATIO = 10  # of areas: an awning or a bay is part of the wall behind it

FIELD_OF_VIEW = math.radians(75)
PITCH_RANGE = (-1.1, 0.45)  # radians above the horizon
CANDIDATE_COUNT = 160  # perspective cameras tried for each block
SAMPLE_PATCHES = 12_000  # on which the candidates are compared
MIN_GAIN = 0.1  # the fraction of a view's tokens that must show something new


def plan_elevations(
    wall: Wall, walls: Sequence[Wall], centres: np.ndarray, pixel_size: float
) -> Iterator[Camera]:
    """Yield overlapping orthographic tiles of a wall, its roof and what stands before it.

    `centres` (P, 3) samples the surface around the wall. Tiles that would be empty are left out.
    """
    token_size = pixel_size * TOKEN_PIXELS
    if min(wall.width, wall.top - wall.bottom) < MIN_WALL_TOKENS * token_size:
        return
    if any(_is_shown_by(wall, other) for other in walls):
        return
    front_depth = min(MAX_FRONT_DEPTH, _measure_clearance(wall, walls) / 2)
    along, depth = wall.project_points(centres)
    is_inside = (np.abs(along) < wall.width / 2) & (depth > -BACK_DEPTH) & (depth < front_depth)
    is_inside &= (centres[:, 2] > wall.bottom - 1) & (centres[:, 2] < wall.top + ROOF_HEIGHT)
    along, heights = along[is_inside], centres[is_inside, 2]
    forward = np.array([-wall.normal[0], -wall.normal[1], 0.0])
    for middle, columns in _divide_range(-wall.width / 2, wall.width / 2, token_size):
        strip = heights[np.abs(along - middle) < columns * token_size / 2]
        if len(strip) < columns:
            continue
        low, high = np.percentile(strip, (0.1, 99.9))
        for height, rows in _divide_range(low, high, token_size):
            if np.sum(np.abs(strip - height) < rows * token_size / 2) >= columns:
                position = np.append(wall.centre + middle * wall.direction, height)
                scale = 1 / pixel_size
                yield Camera(position, forward, (rows, columns), scale, -front_depth, BACK_DEPTH)


def _is_shown_by(wall: Wall, other: Wall) -> bool:
    """Return whether the elevation of a far larger, parallel wall shows all of `wall`."""
    along, depth = other.project_points(wall.endpoints)
    is_inside = (np.abs(along) < other.width / 2 + 1) & (depth > 0) & (depth < MAX_FRONT_DEPTH)
    is_parallel = abs(np.dot(wall.normal, other.normal)) > 0.95
    return bool(other.area > MINOR_WALL_RATIO * wall.area and is_parallel and is_inside.all())


def _measure_clearance(wall: Wall, walls: Sequence[Wall]) -> float:
    """Return the distance to the nearest wall that faces this one, or infinity."""
    clearance = math.inf
    for other in walls:
        if np.dot(wall.normal, other.normal) < -0.7 and wall.area <= MINOR_WALL_RATIO * other.area:
            along, depth = wall.project_points(np.array([other.centre]))
            if depth[0] > 0 and abs(along[0]) < (wall.width + other.width) / 2:
                clearance = min(clearance, float(depth[0]))
    return clearance


def _divide_range(low: float, high: float, token_size: float) -> list[tuple[float, int]]:
    """Return the middles and token counts of equal tiles that cover a range and one token more."""
    total = (high - low) / token_size + 2
    tile_count = max(1, math.ceil((total - TILE_OVERLAP) / (MAX_TILE_TOKENS - TILE_OVERLAP)))
    stride = (total - TILE_OVERLAP) / tile_count
    offsets = (np.arange(tile_count) - (tile_count - 1) / 2) * stride * token_size
    return [((low + high) / 2 + offset, math.ceil(stride + TILE_OVERLAP)) for offset in offsets]


def plan_extra_views(
    sample: SurfaceSample,
    cameras: Sequence[Camera],
    walls: Sequence[Wall],
    pixel_size: float,
    token_budget: float,
    repeat_value: float,
) -> list[Camera]:
    """Greedily choose perspective views of a block's patches that `cameras` do not see well.

    `repeat_value`, from 0 to 1, is how much a patch is still worth once it has been seen.
    """
    token_size = pixel_size * TOKEN_PIXELS
    stride = 1 + len(sample) // SAMPLE_PATCHES
    sample, coverage = sample[::stride], np.zeros(len(sample[::stride]))
    patch_size = math.sqrt(stride * float(np.median(sample.areas)))
    for camera in cameras:
        rows, quality = _rate_view(camera, sample, token_size, patch_size)
        coverage[rows] += quality
    side = int(np.clip(math.sqrt(token_budget / 3), *VIEW_SIDE_RANGE))
    token_counts = sample.areas * sample.is_own * stride / token_size**2

    def compute_gain(rows: np.ndarray, quality: np.ndarray) -> float:
        """Return the tokens' worth of surface that a rated view would add to the coverage."""
        return float((token_counts[rows] * repeat_value ** (2 * coverage[rows])) @ quality)

    demand = token_counts * repeat_value ** (2 * coverage)
    if demand.sum() < MIN_GAIN * side**2:
        return []
    candidates = _propose_cameras(sample, demand / demand.sum(), walls, pixel_size, side)
    ratings = [_rate_view(camera, sample, token_size, patch_size) for camera in candidates]
    queue = [(-compute_gain(*rating), index) for index, rating in enumerate(ratings)]
    heapq.heapify(queue)
    chosen: list[Camera] = []
    while queue and len(chosen) < round(token_budget / side**2):
        _, index = heapq.heappop(queue)
        gain = compute_gain(*ratings[index])
        if queue and gain < -queue[0][0]:  # gains only shrink, so a stale one is an upper bound
            heapq.heappush(queue, (-gain, index))
        elif gain < MIN_GAIN * side**2:
            break
        else:
            chosen.append(candidates[index])
            coverage[ratings[index][0]] += ratings[index][1]
    return chosen


def _propose_cameras(
    sample: SurfaceSample,
    probabilities: np.ndarray,
    walls: Sequence[Wall],
    pixel_size: float,
    side: int,
) -> list[Camera]:
    """Aim cameras of `side` tokens at random patches, from where a scanner could have been."""
    rng, draw_count = np.random.default_rng(0), 8 * CANDIDATE_COUNT
    focal_length = side * TOKEN_PIXELS / 2 / math.tan(FIELD_OF_VIEW / 2)
    focus_distance = focal_length * pixel_size
    yaws, pitches = rng.uniform(0, 2 * np.pi, draw_count), rng.uniform(*PITCH_RANGE, draw_count)
    forwards = np.column_stack(
        [np.cos(yaws) * np.cos(pitches), np.sin(yaws) * np.cos(pitches), np.sin(pitches)]
    )
    targets = sample.centres[rng.choice(len(sample), draw_count, p=probabilities)]
    positions = targets - forwards * focus_distance * rng.uniform(0.4, 1.2, (draw_count, 1))
    is_valid = cKDTree(sample.centres).query(positions)[0] > 0.12 * focus_distance
    is_valid &= positions[:, 2] > sample.centres[:, 2].min()
    for wall in walls:  # never through a wall from behind, or through the ceiling of its room
        (_, target_depth), (along, depth) = map(wall.project_points, (targets, positions))
        is_behind = (depth < 0) & (np.abs(along) < wall.width / 2 + np.abs(depth))
        if _measure_clearance(wall, walls) < MAX_ROOM_WIDTH:
            is_behind |= (positions[:, 2] > wall.top) & (targets[:, 2] < wall.top + 1)
        is_valid &= ~(is_behind & (target_depth > -BACK_DEPTH / 5))
    shape, near, far = (side, side), 0.1 * focus_distance, 3 * focus_distance
    return [
        Camera(positions[row], forwards[row], shape, focal_length, near, far, is_perspective=True)
        for row in np.flatnonzero(is_valid)[:CANDIDATE_COUNT]
    ]


def _rate_view(
    camera: Camera, sample: SurfaceSample, token_size: float, patch_size: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the patches that a camera sees, and for each a quality from 0 to 1.

    The quality falls where a patch is seen at a grazing angle or with fewer pixels than planned.
    """
    rows, pixels, depths = camera.project_points(sample.centres)
    cell_pixels = TOKEN_PIXELS * max(1, 2 * patch_size / token_size)
    cells = (pixels // cell_pixels).astype(np.int64) @ (camera.pixel_shape[1], 1)
    nearest = np.full(cells.max(initial=0) + 1, np.inf, np.float32)
    np.minimum.at(nearest, cells, depths)
    tolerance = OCCLUSION_TOKENS * max(token_size, 2 * patch_size)
    is_seen = depths < nearest[cells] + tolerance
    rows, depths = rows[is_seen], depths[is_seen]
    resolution = np.minimum(camera.get_scales(depths) * token_size / TOKEN_PIXELS, 1)
    return rows, camera.get_incidence(sample[rows]) * resolution

"""A simulated laser scanner. Ray casting gives the occlusion and uneven density of a real scan."""

from dataclasses import dataclass

import numpy as np

from mpg.demo.block import ROAD_EDGE_Y, StreetBlock

VAN_POSITION, DRONE_POSITION = (-9.0, 2.4), (-13.0, 19.0)  # the y and z of their paths
DRONE_RAY_FRACTION = 0.3
GROUND_RAY_FRACTION = 0.22
INITIAL_RAY_COUNT = 1000
PROFILE_METRES = 21  # from the far side of the road to the eaves
RANGE_NOISE = 0.006  # metres
SUN_DIRECTION = np.array([-0.5, -0.62, 0.6])


@dataclass(frozen=True, eq=False)
class SimulatedPoints:
    """Holds simulated points in the order in which they were measured."""

    xyz: np.ndarray
    class_codes: np.ndarray
    rgb: np.ndarray  # uint8
    intensity: np.ndarray  # uint16


def scan_block(block: StreetBlock, point_count: int, rng: np.random.Generator) -> SimulatedPoints:
    """Return exactly `point_count` points, by casting rays at `block` from a van and a drone."""
    table, ray_count, returned = block.solids.table, INITIAL_RAY_COUNT, np.empty(0, int)
    # Some rays miss or do not return from glass, so a first pass measures the return rate.
    while len(returned) < point_count:
        if len(returned):
            ray_count = int(ray_count * point_count / len(returned) * 1.02) + 10
        origins, directions = _generate_rays(block, ray_count, rng)
        hits, distances, normals = block.solids.cast_rays(
            origins, directions, rng.exponential(1, ray_count)
        )
        returned = np.flatnonzero(
            (hits >= 0) & (rng.random(ray_count) < table["return_rate"][hits])
        )
    kept = returned[np.arange(point_count) * len(returned) // point_count]
    directions, normals, distances, hits = (
        array.take(kept, axis=0) for array in (directions, normals, distances, hits)
    )
    xyz = origins.take(kept, axis=0) + directions * distances[:, None]
    albedo = table["colour"].take(hits, axis=0) * _compute_weathering(xyz, rng)[:, None]
    rgb = albedo * _compute_illumination(block, xyz, normals, rng)[:, None]
    incidence_cosine = np.abs(np.einsum("ij,ij->i", directions, normals))
    intensity = (
        (albedo @ [70, 40, 20] + 4000) * (0.55 + 0.45 * incidence_cosine) / (0.7 + distances / 35)
    )
    xyz += directions * rng.normal(0, RANGE_NOISE, (point_count, 1))
    return SimulatedPoints(
        xyz,
        table["class_code"][hits],
        rgb.clip(0, 255).astype(np.uint8),
        (intensity * table["return_rate"][hits] * rng.uniform(0.9, 1.1, point_count)).astype(
            np.uint16
        ),
    )


def _generate_rays(
    block: StreetBlock, ray_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, 3) origins and directions of rays, in vertical profiles along the street.

    Each profile runs from the road up the facades, and is sparser towards the roofs.
    """
    ray_indices = np.arange(ray_count)
    progress = ray_indices / ray_count
    x = (progress + 0.015 * np.sin(4 * np.pi * progress)) * block.length  # The van's speed varies.
    rays_per_profile = int(np.sqrt(ray_count * PROFILE_METRES / block.length)) + 0.5
    profile_phase = (ray_indices + rng.uniform(0, 0.4, ray_count)) / rays_per_profile % 1
    y = ROAD_EDGE_Y * (1 - profile_phase / GROUND_RAY_FRACTION).clip(0)
    rise = ((profile_phase - GROUND_RAY_FRACTION) / (1 - GROUND_RAY_FRACTION)).clip(0)
    max_z = block.house_heights[np.searchsorted(block.party_wall_positions, x)] + 1.2
    z = max_z * rise * (0.8 + 0.2 * rise)
    from_drone, yaw = rng.random(ray_count) < DRONE_RAY_FRACTION, rng.random(ray_count)
    path = [np.where(from_drone, DRONE_POSITION[axis], VAN_POSITION[axis]) for axis in range(2)]
    offsets = [(yaw - 0.5) * 1.5 * (y - path[0]), y - path[0], z - path[1]]
    lengths = np.sqrt(offsets[0] ** 2 + offsets[1] ** 2 + offsets[2] ** 2)
    origins = np.stack([x - offsets[0], *path], axis=1)
    directions = np.stack([offset / lengths for offset in offsets], axis=1)
    return origins, directions


def _compute_weathering(xyz: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return an (N,) albedo factor near 1 that simulates stains and grain."""
    x, y, z = xyz.T.astype(np.float32)
    stains = np.sin(1.3 * x + 2 * np.sin(0.7 * z + y)) * np.sin(0.9 * z + 1.1 * y + np.sin(2.3 * x))
    return 1 + 0.05 * stains + 0.03 * rng.standard_normal(len(x), np.float32)


def _compute_illumination(
    block: StreetBlock, xyz: np.ndarray, normals: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return an (N,) brightness factor from ambient light, sunlight and cast shadows."""
    sun_directions = np.tile(SUN_DIRECTION, (len(xyz), 1))
    occluders, _, _ = block.solids.cast_rays(
        xyz + 0.01 * normals, sun_directions, rng.exponential(2, len(xyz))
    )
    return 0.68 + 0.08 * normals[:, 2] + 0.48 * (normals @ SUN_DIRECTION).clip(0) * (occluders < 0)

"""The points that views are rendered from, block by block, with their drawing colours."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from mpg.geometry.block_points import append_points_by_block, read_block_points
from mpg.geometry.halo import NEIGHBOUR_TILE_POINT
from mpg.geometry.voxels import (
    COLOUR_CHANNELS,
    INTENSITY_CHANNEL,
    OPPONENT_FROM_RGB,
    compute_channels,
    iter_usable_points,
)
from mpg.geometry.working_set import WorkingSet

MAX_POINTS_PER_PIXEL = 2  # denser voxels are thinned at random
GAMMA = 0.7  # brightens shadows; one fitted to each scan would differ between adjacent tiles


class DrawnPoints(NamedTuple):
    """N points, as `render_points` takes them."""

    xyz: np.ndarray  # (N, 3)
    colours: np.ndarray | None  # (N, 3); None for a scan with neither colour nor intensity
    spacings: np.ndarray  # (N,) metres


class ColouredPoints:
    """Draws a scan in its colour, or else in its intensity."""

    def __init__(
        self, working_set: WorkingSet, pixel_size: float, spacing: float, directory: Path
    ) -> None:
        """Sort the scan's point indices by block, into files in the temporary `directory`."""
        self._working_set, self._directory = working_set, directory
        self._spacing = max(spacing, pixel_size)
        self._max_voxel_points = (
            MAX_POINTS_PER_PIXEL * (working_set.lattice.voxel_size / pixel_size) ** 2
        )
        scan, voxel_of_point = working_set.scan, working_set.voxel_of_point
        for points in iter_usable_points(scan):
            blocks = working_set.find_block_indices(voxel_of_point[points])
            append_points_by_block(points, blocks, directory)

    def load_block(self, block_index: int) -> DrawnPoints:
        """Return a block's points, and as larger points the voxels that it borrows from tiles."""
        working_set = self._working_set
        files = working_set.blocks[block_index]
        points = read_block_points(block_index, self._directory)
        voxels = working_set.voxel_of_point[points] - files.voxel_slice.start
        draws = np.random.default_rng(0).random(len(points))
        points = points[draws * np.bincount(voxels)[voxels] < self._max_voxel_points]

        block, channels = files.block, compute_channels(working_set.scan, points)
        borrowed = np.flatnonzero(block.point_indices == NEIGHBOUR_TILE_POINT)
        borrowed_xyz = block.positions[borrowed] * np.float32(working_set.lattice.voxel_size)
        xyz = np.concatenate([working_set.scan.xyz.take(points, axis=0), borrowed_xyz])
        channels = np.concatenate([channels, block.features[borrowed, : channels.shape[1]]])
        spacings = np.full(len(xyz), self._spacing, np.float32)
        spacings[len(points) :] = max(self._spacing, working_set.lattice.voxel_size)
        colours = self._to_colours(channels)
        return DrawnPoints(xyz, None if colours is None else colours**GAMMA, spacings)

    def _to_colours(self, channels: np.ndarray) -> np.ndarray | None:
        """Convert (N, C) voxel channels to (N, 3) RGB from 0 to 1."""
        scan = self._working_set.scan
        if scan.rgb is not None:
            return (channels[:, COLOUR_CHANNELS] @ np.linalg.inv(OPPONENT_FROM_RGB)).clip(0, 1)
        if scan.intensity is not None:
            return channels[:, [INTENSITY_CHANNEL] * 3].clip(0, 1)
        return None

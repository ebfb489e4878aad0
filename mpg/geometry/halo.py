"""Halo voxels from adjacent tiles, so that a tile boundary behaves like a block boundary."""

from dataclasses import replace

import numpy as np

from mpg.geometry.layout import HALO_WIDTH
from mpg.geometry.voxels import (
    Lattice,
    Voxels,
    get_missing_attributes,
    iter_usable_points,
    sort_unique,
    voxelise,
)
from mpg.scans import Scan

NEIGHBOUR_TILE_POINT = np.uint32(2**32 - 1)  # the point index of a voxel from another tile
MAX_OVERLAP_FRACTION = 0.1  # of the halo's voxel columns
CELL_KEY_STRIDE = 2**24  # a cell's key is x * CELL_KEY_STRIDE + y
ADJACENT_CELL_OFFSETS = (
    np.array([-CELL_KEY_STRIDE, 0, CELL_KEY_STRIDE])[:, None] + np.array([-1, 0, 1])
).ravel()


def compute_cell_keys(lattice: Lattice, xyz: np.ndarray, width: int = 1) -> np.ndarray:
    """Return the key of the horizontal grid cell, `width` voxels wide, that contains each point."""
    x, y = lattice.compute_columns(xyz).T // width
    return x.astype(np.int64) * CELL_KEY_STRIDE + y


def extract_halo(
    scan: Scan, lattice: Lattice, footprint_cells: np.ndarray, tile: Scan
) -> Voxels | None:
    """Return the voxels of `tile` near `scan`, in the frame of `scan`.

    `footprint_cells` holds the scan's `compute_cell_keys`. Returns None if there are no such
    voxels, if the attributes differ, or if the footprints overlap: tiles never overlap, but
    unrelated scans in local coordinates may.
    """
    if get_missing_attributes(tile) != get_missing_attributes(scan):
        return None
    shift = tile.frame.origin - scan.frame.origin
    tile_lattice = replace(lattice, corner=tuple((lattice.corner - shift).tolist()))
    points = _find_halo_points(tile, tile_lattice, scan.core_bounds - shift, footprint_cells)
    if not len(points):
        return None
    span, tile_span = np.ptp(scan.intensity_range), np.ptp(tile.intensity_range)
    # Similar ranges imply one intensity scale, and normalising it twice would create a false edge.
    if span / 2 <= tile_span <= 2 * span:
        tile = replace(tile, intensity_range=scan.intensity_range)
    voxels = voxelise(tile, points, tile_lattice)
    halo_cells = sort_unique(compute_cell_keys(tile_lattice, voxels.centres))
    if np.isin(halo_cells, footprint_cells).mean() > MAX_OVERLAP_FRACTION:
        return None
    centres = (voxels.centres + shift).astype(np.float32)
    return replace(
        voxels,
        centres=centres,
        point_indices=np.full_like(voxels.point_indices, NEIGHBOUR_TILE_POINT),
    )


def _find_halo_points(
    scan: Scan, lattice: Lattice, bounds: np.ndarray, footprint_cells: np.ndarray
) -> np.ndarray:
    """Return the indices of the points near `bounds`, in coarse cells next to `footprint_cells`."""
    margin = HALO_WIDTH * lattice.voxel_size * np.array([1, 1, 16])
    low, high = (bounds + np.array([-margin, margin])).astype(np.float32)
    x, y = np.divmod(footprint_cells, CELL_KEY_STRIDE)
    coarse_cells = sort_unique(x // HALO_WIDTH * CELL_KEY_STRIDE + y // HALO_WIDTH)
    nearby_cells = sort_unique((coarse_cells[:, None] + ADJACENT_CELL_OFFSETS).ravel())
    chunks = []
    for points in iter_usable_points(scan):
        xyz = scan.xyz.take(points, axis=0)
        inside = np.flatnonzero(((low < xyz) & (xyz < high)).all(axis=1))
        is_nearby = np.isin(compute_cell_keys(lattice, xyz[inside], HALO_WIDTH), nearby_cells)
        chunks.append(points[inside[is_nearby]])
    return np.concatenate(chunks)

"""The connected planar patch around a point, for the fill tool."""

import numpy as np

from mpg.scans.plane_detection import fit_plane
from mpg_annotator.model.pointcloud.oriented_box import OrientedBox
from mpg_annotator.model.rendering.picking import Hit

MAX_PATCH_RADIUS = 40.0  # metres from the point
INITIAL_RADIUS_SPACINGS = 4  # the radius of the first neighbourhood that a plane is fitted to
RANSAC_ITERATIONS = 60
CELL_SPACINGS = 2  # the raster cell size, in point spacings, at which a surface has few empty cells
MIN_CELL_SIZE = 0.03
MAX_LEVEL = 5  # a sparse region doubles the cell size at most this often
LEVEL_MARGIN = 0.25  # in levels, so that noise in a spacing does not double it


def _get_patch_spacing(seed: Hit) -> float:
    """Return the larger of the local and the typical point spacing, in metres.

    Density falls with distance from the scanner, so the spacing at `seed` alone may be too small.
    """
    return max(seed.cloud.get_spacing_at(seed.position), seed.cloud.spacing)


def fit_patch_plane(seed: Hit, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """Return a position and the unit normal of the plane of the patch around `seed`.

    The plane is refitted at growing radii to the connected points within `tolerance` metres of it.
    """
    position, spacing = seed.position, _get_patch_spacing(seed)
    radius = max(INITIAL_RADIUS_SPACINGS * spacing, 2 * tolerance)
    centre = position
    normal = _estimate_normal(_sample_neighbourhood(seed, radius) - position, tolerance / 2)
    while radius < MAX_PATCH_RADIUS:
        positions = _sample_neighbourhood(seed, radius)
        slab = OrientedBox.from_plane(centre, normal, (-tolerance, tolerance))
        positions = np.vstack([position, positions[slab.contains_points(positions, np.zeros(3))]])
        plane_xy = slab.to_box_coordinates(positions, np.zeros(3))[:2]
        positions = positions[find_connected_patch(plane_xy, max(spacing, radius / 40))]
        if len(positions) < 6:
            break
        centre, normal = fit_plane(positions)
        if np.abs(positions - position).max() < radius / 2:  # the patch ends well inside the sample
            break
        radius *= 2.5
    return position - normal * ((position - centre) @ normal), normal


def find_connected_patch(
    plane_xy: np.ndarray, spacing: float, local_spacings: np.ndarray | float = 0.0
) -> np.ndarray:
    """Return the (N,) mask of the (2, N) `plane_xy` points that are connected to the first.

    Points are `spacing` metres apart, or their (N,) `local_spacings` if those are larger: sparse
    regions use coarser cells. A morphological opening removes thin connections. They arise where
    the plane intersects another surface, along which the fill would otherwise spread.
    """
    from scipy import ndimage  # slow to import

    cell_size = max(CELL_SPACINGS * spacing, MIN_CELL_SIZE)
    ratios = np.broadcast_to(CELL_SPACINGS * local_spacings / cell_size, plane_xy.shape[1])
    levels = np.ceil(np.log2(ratios.clip(1, 2**MAX_LEVEL)) - LEVEL_MARGIN).astype(np.int8)
    padding, kernel = 2 << int(levels.max()), np.ones((3, 3), bool)
    offsets = plane_xy - plane_xy.min(axis=1, keepdims=True)
    cells = (offsets / cell_size).astype(np.int32) + padding
    shape = (cells.max(axis=1) // padding + 2) * padding
    occupied, opened = np.zeros(shape, bool), np.zeros(shape, bool)
    occupied[tuple(cells)] = True
    for level in np.unique(levels[levels > 0]).tolist():
        coarse, has_level = np.zeros((2, *shape >> level), bool)
        coarse[tuple(cells >> level)] = True
        has_level[tuple(cells[:, levels == level] >> level)] = True
        coarse = ndimage.binary_opening(coarse, kernel) & ndimage.binary_dilation(has_level)
        opened |= coarse.repeat(1 << level, axis=0).repeat(1 << level, axis=1)
    opened |= ndimage.binary_opening(occupied, kernel)
    seed_cell = tuple(cells[:, 0])
    is_seed_in_opened = ndimage.binary_dilation(opened, kernel)[seed_cell]
    components, _ = ndimage.label(opened if is_seed_in_opened else occupied, kernel)
    seed_component = (
        components[seed_cell] or ndimage.grey_dilation(components, footprint=kernel)[seed_cell]
    )
    return ndimage.binary_dilation(components == seed_component, kernel)[tuple(cells)]


def _sample_neighbourhood(seed: Hit, radius: float) -> np.ndarray:
    """Return (N, 3) positions: `seed`, then a sample of the cube within `radius` metres of it."""
    box = OrientedBox.from_centre(seed.position, radius)
    return np.vstack([seed.position, seed.cloud.sample_positions_in(box, 100_000)])


def _estimate_normal(offsets: np.ndarray, tolerance: float) -> np.ndarray:
    """Return the unit normal of the RANSAC plane through the origin of the (N, 3) `offsets`."""
    pairs = np.random.default_rng(0).choice(offsets, (2, RANSAC_ITERATIONS))
    normals = np.vstack([np.cross(*pairs), [0, 0, 1]])
    normals = normals[np.linalg.norm(normals, axis=1) > 0]
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    return normals[np.minimum(np.abs(offsets @ normals.T), tolerance).sum(axis=0).argmin()]

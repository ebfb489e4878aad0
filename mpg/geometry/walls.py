"""Detection of a scan's walls: upright planes, each with the side from which it was scanned.

Each block is searched separately, so memory follows the block. Collinear segments are then merged.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import cKDTree

from mpg.compiled import compiled
from mpg.geometry.surface_sample import SurfaceSample

MAX_NORMAL_Z = 0.4  # of an upright patch
MIN_ALIGNMENT = 0.85  # cosine between the normals of a patch and its wall
AZIMUTH_BINS = 180
PLANE_TOLERANCE = 2.5  # voxels
MIN_FILL = 0.08  # the fraction of a wall's rectangle that its plane must cover
MIN_PATCHES = 40
MIN_ALIGNED_FRACTION = 0.6  # of the patches in a wall's plane; foliage has far fewer
MAX_CANDIDATES = 60  # planes tried in one block
# In metres.
MIN_WIDTH, MIN_HEIGHT = 1.5, 2.0
RELIEF = 1.0  # windows and balconies this close to a wall are part of it
MAX_GAP = 2.5  # a wider gap along the plane separates two walls
SIDE_DEPTH = 4.0  # how far from a wall the ground and the roof are searched for


@dataclass(frozen=True)
class Wall:
    """An upright rectangle in the scan's local metres."""

    centre: tuple[float, float]  # of its base line
    normal: tuple[float, float]  # unit vector towards the scanned side: the street, or the room
    width: float
    bottom: float
    top: float
    area: float  # square metres of scanned surface in its plane
    side_score: float = 0.0  # the evidence for `normal` over its opposite, weighted by area

    @property
    def direction(self) -> np.ndarray:
        """The (2,) unit vector along the wall, to the right for a viewer who faces it."""
        return np.array([-self.normal[1], self.normal[0]])

    @property
    def endpoints(self) -> np.ndarray:
        """The (2, 2) left and right ends of the base line."""
        return self.centre + np.outer([-0.5, 0.5], self.direction) * self.width

    def project_points(self, xyz: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the points' distances along the wall from its centre, and in front of it."""
        offsets = xyz[:, :2] - self.centre
        return offsets @ self.direction, offsets @ self.normal


def detect_walls(samples: Iterable[SurfaceSample], voxel_size: float) -> list[Wall]:
    """Return the walls in the blocks of one scan, the largest first."""
    tolerance = PLANE_TOLERANCE * voxel_size
    segments = [segment for sample in samples for segment in _detect_segments(sample, tolerance)]
    walls = [merge_segments(group) for group in _group_collinear(segments, tolerance)]
    return sorted(walls, key=lambda wall: -wall.area)


def _detect_segments(sample: SurfaceSample, tolerance: float) -> list[Wall]:
    """Repeatedly take the best supported plane of a block, and remove the patches near it."""
    remaining = sample[np.abs(sample.normals[:, 2]) < MAX_NORMAL_Z]
    segments = []
    for _ in range(MAX_CANDIDATES):
        if len(remaining) < MIN_PATCHES:
            break
        inliers = _find_plane_inliers(remaining, tolerance)
        if len(inliers) < MIN_PATCHES / 2:
            break
        wall = _fit_wall(remaining[inliers], tolerance)
        is_removed = np.isin(np.arange(len(remaining)), inliers, kind="table")
        if len(inliers) >= MIN_PATCHES and _is_plausible(wall, sample, tolerance):
            segments.append(_orient_wall(wall, sample, tolerance))
            along, depth = wall.project_points(remaining.centres)
            is_parallel = np.abs(remaining.normals[:, :2] @ wall.normal) > 0.5
            is_near = (np.abs(along) < wall.width / 2) & (np.abs(depth) < max(RELIEF, tolerance))
            is_removed |= is_near & is_parallel
        remaining = remaining[~is_removed]
    return segments


def _find_plane_inliers(sample: SurfaceSample, tolerance: float) -> np.ndarray:
    """Return the rows of the largest gapless run of patches in the best supported plane."""
    xy = sample.centres[:, :2] - sample.centres[:, :2].mean(axis=0)
    votes = _accumulate_hough_votes(xy, sample.normals, sample.areas, tolerance)
    pair_votes = votes[:, :-1] + votes[:, 1:]  # a plane may lie on the border of two bins
    azimuth_bin, offset_bin = np.unravel_index(pair_votes.argmax(), pair_votes.shape)
    azimuth = np.pi * azimuth_bin / AZIMUTH_BINS
    normal = np.array([np.cos(azimuth), np.sin(azimuth)])
    offset = (offset_bin + 1 - votes.shape[1] // 2) * tolerance
    is_aligned = np.abs(sample.normals[:, :2] @ normal) > MIN_ALIGNMENT
    inliers = np.flatnonzero(is_aligned & (np.abs(xy @ normal - offset) <= 1.01 * tolerance))
    along = xy[inliers] @ (-normal[1], normal[0])
    order = np.argsort(along)
    gaps = np.flatnonzero(np.diff(along[order]) > max(MAX_GAP, 3 * tolerance))
    return max(np.split(inliers[order], gaps + 1), key=lambda run: sample.areas[run].sum())


@compiled(fastmath=True)
def _accumulate_hough_votes(
    xy: np.ndarray, normals: np.ndarray, areas: np.ndarray, bin_width: float
) -> np.ndarray:
    """Sum the area of the aligned patches on each line, by azimuth and offset from the origin."""
    half_count = int(np.abs(xy).max() * 1.42 / bin_width) + 2
    votes = np.zeros((AZIMUTH_BINS, 2 * half_count), np.float32)
    for azimuth_bin in range(AZIMUTH_BINS):
        azimuth = np.pi * azimuth_bin / AZIMUTH_BINS
        cosine, sine = np.cos(azimuth), np.sin(azimuth)
        for row in range(len(xy)):
            if abs(normals[row, 0] * cosine + normals[row, 1] * sine) > MIN_ALIGNMENT:
                offset = xy[row, 0] * cosine + xy[row, 1] * sine
                votes[azimuth_bin, int(offset / bin_width + half_count)] += areas[row]
    return votes


def _fit_line(xy: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the centre, unit normal and length of the total least-squares segment."""
    mean = np.average(xy, axis=0, weights=weights)
    offsets = xy - mean
    normal, direction = np.linalg.eigh((offsets.T * weights) @ offsets)[1].T
    along = offsets @ direction
    return mean + direction * (along.min() + along.max()) / 2, normal, float(np.ptp(along))


def _fit_wall(inliers: SurfaceSample, tolerance: float) -> Wall:
    """Fit an upright rectangle to coplanar patches. The sign of its normal is arbitrary."""
    xy, weights = inliers.centres[:, :2].astype(float), inliers.areas
    for _ in range(12):  # Cauchy weights, so that a nearby parallel surface does not tilt the wall
        centre, normal, width = _fit_line(xy, weights)
        weights = inliers.areas / (1 + ((xy - centre) @ normal / (tolerance / 12)) ** 2)
    bottom, top = np.percentile(inliers.centres[:, 2], (0.5, 99.5)).tolist()
    area = float(inliers.areas.sum())
    return Wall(tuple(centre.tolist()), tuple(normal.tolist()), width, bottom, top, area)


def _is_plausible(wall: Wall, sample: SurfaceSample, tolerance: float) -> bool:
    """Return whether a fitted plane is large, filled and smooth enough to be a wall."""
    height = wall.top - wall.bottom
    if wall.width < MIN_WIDTH or height < MIN_HEIGHT or wall.area < MIN_FILL * wall.width * height:
        return False
    along, depth = wall.project_points(sample.centres)
    is_in_plane = (np.abs(along) < wall.width / 2) & (np.abs(depth) < tolerance)
    is_in_plane &= np.abs(sample.centres[:, 2] - (wall.top + wall.bottom) / 2) < 0.45 * height
    is_aligned = np.abs(sample.normals[is_in_plane, :2] @ wall.normal) > MIN_ALIGNMENT
    areas = sample.areas[is_in_plane]
    return bool(areas @ is_aligned > MIN_ALIGNED_FRACTION * areas.sum())


def _orient_wall(wall: Wall, sample: SurfaceSample, tolerance: float) -> Wall:
    """Turn the normal towards the scanned side.

    A scanner stands on the ground or floor, which is the strongest cue. Without one, the roof lies
    behind the wall, and so do the recessed windows.
    """
    along, depth = wall.project_points(sample.centres)
    height, distance = sample.centres[:, 2], np.abs(depth)
    is_nearby = (np.abs(along) < wall.width / 2) & (distance < max(SIDE_DEPTH, 8 * tolerance))
    is_level = np.abs(sample.normals[:, 2]) > MIN_ALIGNMENT
    is_parallel = np.abs(sample.normals[:, :2] @ wall.normal) > MIN_ALIGNMENT
    upper_part = wall.top - 0.15 * (wall.top - wall.bottom)

    def compute_balance(is_cue: np.ndarray) -> float:
        """Return a value from -1 (all of the cue is behind the wall) to 1 (all is in front)."""
        rows = is_cue & is_nearby
        prior_area = wall.width * 0.5
        return sample.areas[rows] @ np.sign(depth[rows]) / (sample.areas[rows].sum() + prior_area)

    ground = compute_balance(is_level & (height < wall.bottom + 1) & (distance > 2 * tolerance))
    roof = compute_balance((height > upper_part) & (distance > RELIEF / 2))
    recesses = compute_balance(is_parallel & (distance > tolerance / 2) & (distance < RELIEF / 2))
    score = float(3 * ground - roof - recesses / 2) * wall.area
    normal = wall.normal if score >= 0 else (-wall.normal[0], -wall.normal[1])
    own_fraction = float(sample.is_own[is_nearby & (distance < tolerance)].mean())
    return replace(wall, normal=normal, side_score=abs(score), area=wall.area * own_fraction)


def _group_collinear(segments: list[Wall], tolerance: float) -> list[list[Wall]]:
    """Group the segments that continue each other, as the parts of a wall in two blocks do."""
    if not segments:
        return []
    centres = np.array([segment.centre for segment in segments])
    radii = np.array([segment.width for segment in segments]) + MAX_GAP
    pairs = [
        (row, other_row)
        for row, other_rows in enumerate(cKDTree(centres).query_ball_point(centres, radii))
        for other_row in other_rows
        if _is_continuation(segments[row], segments[other_row], max(RELIEF / 2, tolerance))
    ]
    graph = coo_array((np.ones(len(pairs)), np.transpose(pairs)), (len(segments),) * 2)
    group_count, group_indices = connected_components(graph, directed=False)
    groups: list[list[Wall]] = [[] for _ in range(group_count)]
    for segment, group_index in zip(segments, group_indices):
        groups[group_index].append(segment)
    return groups


def _is_continuation(wall: Wall, other: Wall, tolerance: float) -> bool:
    """Return whether `other` is no wider than `wall`, lies in its plane and reaches it."""
    along, depth = wall.project_points(other.endpoints)
    gap = max(along.min(), -along.max()) - wall.width / 2
    return other.width <= wall.width and np.abs(depth).max() <= tolerance and gap <= MAX_GAP


def merge_segments(segments: list[Wall]) -> Wall:
    """Join collinear segments into one wall, which faces the side that has more evidence."""
    endpoints = np.concatenate([segment.endpoints for segment in segments])
    weights = np.repeat([segment.width for segment in segments], 2)
    centre, normal, width = _fit_line(endpoints, weights)
    score = sum(segment.side_score * (normal @ segment.normal) for segment in segments)
    return Wall(
        tuple(centre.tolist()),
        tuple((normal if score >= 0 else -normal).tolist()),
        width,
        min(segment.bottom for segment in segments),
        max(segment.top for segment in segments),
        sum(segment.area for segment in segments),
        abs(float(score)),
    )

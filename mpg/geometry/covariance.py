"""Principal component analysis of groups of points."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from mpg.compiled import compiled


@dataclass(frozen=True, eq=False)
class GroupStatistics:
    """Holds the covariance ellipsoid of each of G groups, and the moments of its C channels."""

    centre: np.ndarray  # (G, 3)
    axis_deviations: np.ndarray  # (G, 3) standard deviations: thickness, width and length
    normal: np.ndarray  # (G, 3) unit vector along the thickness
    direction: np.ndarray  # (G, 3) unit vector along the length
    min_z: np.ndarray  # (G,)
    max_z: np.ndarray  # (G,)
    mean: np.ndarray  # (G, C)
    deviation: np.ndarray  # (G, C)


def compute_neighbourhood_statistics(
    xyz: np.ndarray, values: np.ndarray, neighbours: np.ndarray
) -> GroupStatistics:
    """Return the statistics of each row of (G, k) `neighbours`, which holds point indices."""
    starts = np.arange(0, neighbours.size + 1, neighbours.shape[1])
    return GroupStatistics(*_compute_group_statistics(xyz, values, neighbours.ravel(), starts))


class GroupMoments(NamedTuple):
    """Holds the moments of G groups of points, from which those of their unions follow."""

    counts: np.ndarray  # (G,) points
    means: np.ndarray  # (G, 3 + C) float32: the position, then the channels
    covariances: np.ndarray  # (G, 6 + C): xx, yy, zz, xy, xz, yz, then the channels' variances
    min_z: np.ndarray  # (G,)
    max_z: np.ndarray  # (G,)

    @classmethod
    def from_points(cls, xyz: np.ndarray, values: np.ndarray, group_of_point: np.ndarray) -> Self:
        """Return the moments of (N, 3) `xyz` and (N, C) `values` within each group."""
        means, z = np.hstack([xyz, values], dtype=np.float32), xyz[:, 2].copy()
        points = cls(np.ones(len(xyz)), np.ascontiguousarray(means), np.empty((0, 0)), z, z)
        return points.merge_groups(group_of_point)

    def merge_groups(self, union_of_group: np.ndarray) -> Self:
        """Return the moments of the unions, which (G,) `union_of_group` numbers from 0."""
        return type(self)(*_merge_moments(*self, union_of_group, int(union_of_group.max()) + 1))

    def compute_statistics(self) -> GroupStatistics:
        """Return each group's covariance ellipsoid, and the moments of its channels."""
        axes, deviation = _compute_axes(self.covariances), np.sqrt(self.covariances[:, 6:])
        centre, mean = self.means[:, :3], self.means[:, 3:]
        columns = (centre, *axes, self.min_z, self.max_z, mean, deviation)
        return GroupStatistics(*columns)


@compiled(fastmath=True)
def _merge_moments(
    counts: np.ndarray,
    means: np.ndarray,
    covariances: np.ndarray,
    min_z: np.ndarray,
    max_z: np.ndarray,
    union_of_group: np.ndarray,
    union_count: int,
) -> tuple[np.ndarray, ...]:
    """Return the fields of the unions' `GroupMoments`. `covariances` is empty for single points."""
    width = means.shape[1]
    totals, centres = np.zeros(union_count), np.zeros((union_count, width))
    low, high = np.empty(union_count, np.float32), np.empty(union_count, np.float32)
    for group, union in enumerate(union_of_group):
        low[union] = min(low[union], min_z[group]) if totals[union] else min_z[group]
        high[union] = max(high[union], max_z[group]) if totals[union] else max_z[group]
        totals[union] += counts[group]
        for column in range(width):
            centres[union, column] += counts[group] * means[group, column]
    centres /= totals.reshape(-1, 1)
    merged, offset = np.zeros((union_count, 3 + width)), np.empty(width)
    for group, union in enumerate(union_of_group):
        weight = counts[group] / totals[union]
        for column in range(width):
            offset[column] = means[group, column] - centres[union, column]
        x, y, z = offset[0], offset[1], offset[2]
        products = (x * x, y * y, z * z, x * y, x * z, y * z)
        for column in range(6):
            merged[union, column] += weight * products[column]
        for column in range(3, width):
            merged[union, 3 + column] += weight * offset[column] ** 2
        for column in range(covariances.shape[1]):
            merged[union, column] += weight * covariances[group, column]
    return totals, centres.astype(np.float32), merged, low, high


@compiled(fastmath=True)
def _compute_axes(covariances: np.ndarray) -> np.ndarray:
    """Return the (3, G, 3) axis deviations, normals and directions of G `covariances`."""
    axes = np.empty((3, len(covariances), 3), np.float32)
    for group, row in enumerate(covariances):
        covariance = (row[0], row[1], row[2], row[3], row[4], row[5])
        variances = _compute_eigenvalues(covariance)
        minor_axis = _compute_eigenvector(covariance, variances[0])
        major_axis = _compute_eigenvector(covariance, variances[2])
        for axis in range(3):
            axes[0, group, axis] = math.sqrt(max(variances[axis], 0))
            axes[1, group, axis], axes[2, group, axis] = minor_axis[axis], major_axis[axis]
    return axes


@compiled(fastmath=True)
def _compute_group_statistics(
    xyz: np.ndarray, values: np.ndarray, members: np.ndarray, starts: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the fields of `GroupStatistics`. Group g is `members[starts[g] : starts[g + 1]]`."""
    group_count, channel_count = len(starts) - 1, values.shape[1]
    centre, axis_deviations = (
        np.empty((group_count, 3), np.float32),
        np.empty((group_count, 3), np.float32),
    )
    normal, direction = np.empty_like(centre), np.empty_like(centre)
    min_z, max_z = np.empty(group_count, np.float32), np.empty(group_count, np.float32)
    mean = np.zeros((group_count, channel_count), np.float32)
    deviation = np.zeros_like(mean)
    for group in range(group_count):
        first, weight = members[starts[group]], 1 / (starts[group + 1] - starts[group])
        x = y = z = xx = yy = zz = xy = xz = yz = low = high = 0.0
        for slot in range(starts[group], starts[group + 1]):
            point = members[slot]
            # Measured from one member, so that the squares stay small and precise.
            dx = float(xyz[point, 0] - xyz[first, 0])
            dy = float(xyz[point, 1] - xyz[first, 1])
            dz = float(xyz[point, 2] - xyz[first, 2])
            x, y, z = x + dx * weight, y + dy * weight, z + dz * weight
            xx, yy, zz = xx + dx * dx, yy + dy * dy, zz + dz * dz
            xy, xz, yz = xy + dx * dy, xz + dx * dz, yz + dy * dz
            low, high = min(low, dz), max(high, dz)
            for channel in range(channel_count):
                delta = values[point, channel] - values[first, channel]
                mean[group, channel] += delta
                deviation[group, channel] += delta * delta
        for channel in range(channel_count):
            delta = mean[group, channel] * weight
            variance = deviation[group, channel] * weight - delta * delta
            mean[group, channel] = values[first, channel] + delta
            deviation[group, channel] = math.sqrt(max(variance, 0))
        xx, yy, zz = xx * weight - x * x, yy * weight - y * y, zz * weight - z * z
        xy, xz, yz = xy * weight - x * y, xz * weight - x * z, yz * weight - y * z
        covariance = (xx, yy, zz, xy, xz, yz)
        variances = _compute_eigenvalues(covariance)
        minor_axis = _compute_eigenvector(covariance, variances[0])
        major_axis = _compute_eigenvector(covariance, variances[2])
        for axis in range(3):
            centre[group, axis] = xyz[first, axis] + (x, y, z)[axis]
            axis_deviations[group, axis] = math.sqrt(max(variances[axis], 0))
            normal[group, axis], direction[group, axis] = minor_axis[axis], major_axis[axis]
        min_z[group], max_z[group] = xyz[first, 2] + low, xyz[first, 2] + high
    return centre, axis_deviations, normal, direction, min_z, max_z, mean, deviation


@compiled(fastmath=True)
def _compute_eigenvalues(covariance: tuple[float, ...]) -> tuple[float, float, float]:
    """Return the ascending eigenvalues of the symmetric matrix (xx, yy, zz, xy, xz, yz).

    They are the trigonometric solution of the characteristic cubic.
    """
    xx, yy, zz, xy, xz, yz = covariance
    mean = (xx + yy + zz) / 3
    xx, yy, zz = xx - mean, yy - mean, zz - mean
    scale = math.sqrt((xx * xx + yy * yy + zz * zz + 2 * (xy * xy + xz * xz + yz * yz)) / 6)
    if scale < 1e-20:
        return mean, mean, mean
    determinant = xx * (yy * zz - yz * yz) - xy * (xy * zz - yz * xz) + xz * (xy * yz - yy * xz)
    angle = math.acos(min(max(determinant / (2 * scale**3), -1), 1)) / 3
    high = mean + 2 * scale * math.cos(angle)
    low = mean + 2 * scale * math.cos(angle + 2 * math.pi / 3)
    return low, 3 * mean - low - high, high


@compiled(fastmath=True)
def _compute_eigenvector(
    covariance: tuple[float, ...], eigenvalue: float
) -> tuple[float, float, float]:
    """Return the unit eigenvector for `eigenvalue`, or (0, 0, 1) if it is not unique.

    It is the longest cross product of two rows of `covariance - eigenvalue * I`.
    """
    xx, yy, zz, xy, xz, yz = covariance
    xx, yy, zz = xx - eigenvalue, yy - eigenvalue, zz - eigenvalue
    products = (
        (xy * yz - xz * yy, xz * xy - xx * yz, xx * yy - xy * xy),
        (xy * zz - xz * yz, xz * xz - xx * zz, xx * yz - xy * xz),
        (yy * zz - yz * yz, yz * xz - xy * zz, xy * yz - yy * xz),
    )
    eigenvector, max_length = (0.0, 0.0, 1.0), 1e-30
    for row in range(3):
        x, y, z = products[row]
        length = math.sqrt(x * x + y * y + z * z)
        if length > max_length:
            eigenvector, max_length = (x / length, y / length, z / length), length
    return eigenvector

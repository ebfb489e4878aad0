"""The scales and offsets with which 32-bit integers hold a converted scan's coordinates."""

from dataclasses import dataclass

import numpy as np

from mpg.errors import ExportError
from mpg.scans.field_ranges import FieldRange
from mpg.scans.formats import read_chunks
from mpg.scans.frame import Frame, ReadOptions
from mpg.scans.header import MAX_DISTANCE_METRES, ScanHeader
from mpg.scans.statistics import MAX_OUTLIER_FRACTION, ScanStatistics

MAX_STEPS = 2**31 - 1
MAX_ERROR_METRES = 1e-4
MAX_STEP_METRES = MAX_ERROR_METRES * 2 / np.sqrt(3)  # Each of three axes is off by half a step.
METRES_PER_DEGREE = 111_700.0  # the most, at the poles
DEFAULT_DECIMALS, KILOMETRE_DECIMALS, DEGREE_DECIMALS = 4, 7, 9
SIGNIFICANT_DIGITS = 6  # across the scan, which matters for a small object
MAX_KILOMETRES = 100_000  # of a map coordinate, with a zone prefix
MAX_OUTLIER_POSITIONS = 10
OFFSET_MULTIPLE = 1e6  # in steps


@dataclass(frozen=True, eq=False)
class QuantisationGrid:
    """Holds the per-axis scales and offsets that map coordinates to LAS integers."""

    scales: np.ndarray  # (3,)
    offsets: np.ndarray  # (3,)
    covers_all_points: bool

    def quantise_coordinates(self, xyz: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (3, N) `xyz` in grid steps, and the mask of out-of-range points, which get 0."""
        with np.errstate(over="ignore"):
            steps = np.rint((xyz - self.offsets[:, None]) / self.scales[:, None])
        is_off_grid = ~(np.abs(steps) <= MAX_STEPS).all(axis=0)
        steps[:, is_off_grid] = 0
        return steps, is_off_grid


def fit_grid(
    header: ScanHeader, orientation: ReadOptions, axes: list[FieldRange], statistics: ScanStatistics
) -> QuantisationGrid:
    """Return a grid that moves no point by more than `MAX_ERROR_METRES`, or raise ExportError.

    `axes` are the ranges of x, y and z. Only invalid points and outliers may be outside the grid.
    """
    if statistics.is_empty():
        return QuantisationGrid(
            np.full(3, 10.0**-DEFAULT_DECIMALS), np.zeros(3), covers_all_points=False
        )
    centre, unit = statistics.estimate_centre(), statistics.infer_unit(header.unit)
    frame = Frame.from_centre(centre, unit, orientation)
    metres_per_unit = np.array(frame.metres_per_unit)
    if frame.is_geographic:
        metres_per_unit[:2] = METRES_PER_DEGREE
    max_steps = MAX_STEP_METRES / metres_per_unit
    is_unit_known = bool(unit or orientation.metres_per_unit)
    if grid := _fit_axes(axes, max_steps, is_unit_known=is_unit_known):
        return grid
    core_axes = _measure_inlier_ranges(header, centre, metres_per_unit)
    if core_axes and (grid := _fit_axes(core_axes, max_steps, is_unit_known=is_unit_known)):
        return QuantisationGrid(grid.scales, grid.offsets, covers_all_points=False)
    extents = np.array([axis.high - axis.low for axis in axes]) * metres_per_unit
    remedy = "" if is_unit_known else " If its unit is not metres, set its unit."
    raise ExportError(
        f"{header.path.name} spans {extents.max() / 1000:,.0f} km along {'xyz'[extents.argmax()]}, "
        f"but the 32-bit coordinates of LAS hold only {2 * MAX_STEPS * MAX_STEP_METRES / 1000:.0f} "
        f"km to 0.1 mm. Export it as PLY, or split it into tiles.{remedy}"
    )


def _fit_axes(
    axes: list[FieldRange], max_steps: np.ndarray, *, is_unit_known: bool
) -> QuantisationGrid | None:
    """Return the grid that covers `axes`, or None if it needs a step above `max_steps`."""
    extent = np.clip(max(axis.high - axis.low for axis in axes), 1e-3, 1e6)
    default_decimals = max(
        DEFAULT_DECIMALS, SIGNIFICANT_DIGITS - 1 - int(np.floor(np.log10(extent)))
    )
    fits = []
    for axis, max_step, guard_decimals in zip(axes, max_steps, _count_guard_decimals(axes)):
        needed_decimals = int(np.ceil(-np.log10(max_step))) if is_unit_known else guard_decimals
        decimals = max(default_decimals, min(needed_decimals, axis.decimals))
        # A step that divides every value is lossless, however large it is.
        steps = [float(f"1e{-count}") for count in range(decimals, -1, -1)]
        steps = [step for step in steps if step <= max(max_step, float(f"1e{-axis.decimals}"))]
        fit = next(filter(None, (_fit_axis(axis, step) for step in [*steps, max_step])), None)
        if fit is None:
            return None
        fits.append(fit)
    scales, offsets = np.transpose(fits)
    return QuantisationGrid(scales, offsets, all(axis.is_finite for axis in axes))


def _count_guard_decimals(axes: list[FieldRange]) -> tuple[int, int, int]:
    """Return the decimals that keep 0.1 mm in the largest unit that `axes` could be in."""
    magnitude = max(max(-axis.low, axis.high) for axis in axes[:2])
    if magnitude > MAX_KILOMETRES:
        return DEFAULT_DECIMALS, DEFAULT_DECIMALS, DEFAULT_DECIMALS
    fits_as_degrees = magnitude <= 360 and all(
        _fit_axis(axis, 10.0**-DEGREE_DECIMALS) for axis in axes[:2]
    )
    horizontal_decimals = DEGREE_DECIMALS if fits_as_degrees else KILOMETRE_DECIMALS
    return horizontal_decimals, horizontal_decimals, KILOMETRE_DECIMALS


def _fit_axis(axis: FieldRange, step: float) -> tuple[float, float] | None:
    """Return `step` and a round offset if 32-bit integers then cover `axis`, else None."""
    multiple = step * OFFSET_MULTIPLE
    offset = float(f"{np.rint((axis.low / 2 + axis.high / 2) / multiple) * multiple:.15g}")
    return (step, offset) if max(offset - axis.low, axis.high - offset) < MAX_STEPS * step else None


def _measure_inlier_ranges(
    header: ScanHeader, centre: np.ndarray, metres_per_unit: np.ndarray
) -> list[FieldRange] | None:
    """Return the ranges of the points near `centre`, or None if too many others are valid.

    Outliers are counted by position, since all failed returns of a scan share one.
    """
    axes = [FieldRange(np.dtype(float), ()) for _ in "xyz"]
    max_outlier_count = np.clip(header.point_count * MAX_OUTLIER_FRACTION, 1, MAX_OUTLIER_POSITIONS)
    outliers = np.empty((3, 0))
    for _, chunk in read_chunks(header):
        xyz = header.stack_columns(chunk, "xyz", np.float64)
        with np.errstate(over="ignore"):
            distances = (np.abs(xyz.T - centre) * metres_per_unit).max(axis=1)
        is_near = distances < MAX_STEPS * MAX_ERROR_METRES
        is_outlier = ~is_near & (distances < MAX_DISTANCE_METRES)
        outliers = np.unique(np.hstack([outliers, xyz[:, is_outlier]]), axis=1)
        if outliers.shape[1] > max_outlier_count:
            return None
        for axis, values in zip(axes, xyz[:, is_near]):
            axis.add_coordinates(values)
    return axes

"""Column roles of a text scan without a header, inferred only where no other reading is plausible.

A column that may hold classes or indices is kept for export and never reaches a model.
"""

from dataclasses import dataclass

import numpy as np

from mpg.scans.columns import KEEP

MAX_CLASS_COUNT = 64  # Also the ring count of common rotating scanners.
MIN_COLOUR_LEVELS = 16
MIN_PALETTE_PEAK = 100
MAX_16_BIT = 65535
# Of points whose nearest neighbour has the same value, above which a column holds segments.
MAX_NEIGHBOUR_AGREEMENT = 0.3
MIN_COLOUR_CORRELATION = 0.7
# Horizontal extent over vertical extent, below which the horizontal unit may be degrees.
MIN_ASPECT_RATIO = 0.005


@dataclass(frozen=True)
class RoleInference:
    """Holds the inferred column roles, and the reason if they are ambiguous."""

    roles: list[str]  # one per column; only a suggestion if `ambiguity` is set
    ambiguity: str | None = None


@dataclass(frozen=True)
class ColumnProfile:
    """Statistics of one numeric column."""

    values: np.ndarray  # of rows sampled over the whole file, in file order
    is_counter: bool  # whether consecutive rows advance as an index does

    @property
    def is_integer(self) -> bool:
        return bool((self.values % 1 == 0).all())

    @property
    def level_count(self) -> int:
        return len(np.unique(self.values))

    @property
    def is_ascending(self) -> bool:
        return self.level_count > 1 and bool((np.diff(self.values) >= 0).all())

    @property
    def is_categorical(self) -> bool:
        """Whether the values could be class codes, return numbers or flags."""
        has_few_levels = self.level_count <= min(MAX_CLASS_COUNT, len(self.values) / 2)
        return self.is_integer and (has_few_levels or self.is_within(-1, MAX_CLASS_COUNT))

    def is_within(self, low: float, high: float) -> bool:
        """Return whether all values are from `low` to `high` inclusive."""
        return bool(low <= self.values.min() and self.values.max() <= high)


def infer_roles(sample: np.ndarray, first_rows: np.ndarray, *, is_pts: bool) -> RoleInference:
    """Infer roles from (N, C) `sample`, spread over the file, and its consecutive `first_rows`."""
    finite_rows = sample[np.isfinite(sample[:, :3]).all(axis=1)]
    sample = np.nan_to_num(finite_rows if len(finite_rows) else sample, posinf=0, neginf=0)
    columns = [
        ColumnProfile(values, _is_counter(first_values))
        for values, first_values in zip(sample.T, first_rows.T)
    ]
    start, ambiguity = _locate_coordinates(columns, is_pts=is_pts)
    xyz = sample[:, start : start + 3]
    attributes = _infer_attributes(columns[start + 3 :], xyz, is_pts=is_pts)
    axes = ["x", "y", "z"]
    if _resembles_degrees(xyz):
        axes = ["lon", "lat", "z"] if np.abs(xyz[:, 1]).max() <= 90 else ["lat", "lon", "z"]
        ambiguity = "the coordinates appear to be degrees, with longitude or latitude first"
    return RoleInference(
        [KEEP] * start + axes + attributes.roles, ambiguity or attributes.ambiguity
    )


def _is_counter(values: np.ndarray) -> bool:
    """Detect a point, row or column index, which mostly changes by one constant step."""
    steps = np.diff(values[np.isfinite(values)])
    steps = steps[steps != 0]
    if len(steps) < 3:
        return False
    _, step_counts = np.unique(steps, return_counts=True)
    return bool(step_counts.max() > len(steps) * 0.7)


def _locate_coordinates(columns: list[ColumnProfile], *, is_pts: bool) -> tuple[int, str | None]:
    """Return the index of the x column, and the reason if that index is uncertain."""
    if len(columns) == 3:
        first, second, _ = columns
        is_numbered = _is_point_number(first) and second.level_count > 3 and not second.is_integer
        return 0, "the first column may be a point index" if is_numbered else None
    is_fractional = [not column.is_integer for column in columns]
    if is_fractional[0]:
        is_standard_pts = is_pts and len(columns) in (4, 7) and not any(is_fractional[4:])
        if is_standard_pts or not is_fractional[3] or _is_fractional_triple(columns[3:6]):
            return 0, None
        if columns[3].is_within(0, 1) and not (
            columns[0].is_ascending or columns[0].is_within(0, 1)
        ):
            return 0, None
        return int(columns[0].is_ascending), "more than three leading columns could be coordinates"
    if _is_point_number(columns[0]) and all(is_fractional[1:4]):
        remaining_start, ambiguity = _locate_coordinates(columns[1:], is_pts=False)
        return 1 + remaining_start, ambiguity
    # A regular grid has integer x and y, and a scan in millimetres has integer z too.
    is_numbered = _is_point_number(columns[0]) and columns[1].level_count > 1
    if not is_numbered and not any(is_fractional[3:]):
        is_grid = is_fractional[2] and (columns[1].is_integer or columns[1].level_count == 1)
        if is_grid or (len(columns) == 6 and _is_colour(columns[3:], None)):
            return 0, None
    starts = (index for index in range(len(columns) - 2) if all(is_fractional[index : index + 3]))
    return next(starts, 0), "the leading integers may be indices, classes or coordinates"


def _is_point_number(column: ColumnProfile) -> bool:
    """Return whether `column` holds strictly increasing integers."""
    return column.is_integer and column.is_ascending and column.level_count == len(column.values)


def _resembles_degrees(xyz: np.ndarray) -> bool:
    """Return whether the range and aspect ratio of (N, 3) `xyz` suggest x and y in degrees."""
    low, high = np.percentile(xyz, [5, 95], axis=0)
    magnitudes = np.sort(np.maximum(np.abs(low), np.abs(high))[:2])
    extent = (high - low)[:2].max()
    if magnitudes[0] > 90 or magnitudes[1] > 180 or extent == 0:
        return False
    return bool(extent < MIN_ASPECT_RATIO * max(high[2] - low[2], min(magnitudes[1] / 5, 2)))


def _infer_attributes(
    columns: list[ColumnProfile], xyz: np.ndarray, *, is_pts: bool
) -> RoleInference:
    """Find colour and intensity among the `columns` that follow the coordinates."""
    roles = [KEEP] * len(columns)
    indices = list(range(len(columns)))
    for start in range(len(columns) - 2):
        if _is_normal(columns[start : start + 3]):
            del indices[start : start + 3]
            break
    columns = [columns[index] for index in indices]
    starts = [start for start in (0, 1) if _is_colour(columns[start : start + 3], xyz)]
    if len(starts) == 2 and is_pts and len(columns) == 4:
        starts = [1]
    elif len(starts) == 2 and all(column.level_count == 1 for column in columns[:4]):
        starts = [0]
    starts.sort(key=lambda start: -_compute_min_correlation(columns[start : start + 3]))
    ambiguity = None
    if starts:
        for index, role in zip(indices[starts[0] :], "rgb"):
            roles[index] = role
        if len(starts) == 2:
            ambiguity = "two sets of three columns could be the colour"
    elif len(columns) > 2 or (len(columns) == 2 and not columns[1].is_categorical):
        ambiguity = "the columns after the coordinates match no known layout"
    if columns and starts[:1] != [0] and _is_measurement(columns[0], xyz):
        if is_pts or not _may_be_index(columns[0]):
            roles[indices[0]] = "intensity"
        else:
            ambiguity = ambiguity or "the column after the coordinates may be intensity or an index"
    return RoleInference(roles, ambiguity)


def _is_normal(columns: list[ColumnProfile]) -> bool:
    """Return whether the non-zero rows of three `columns` are unit vectors."""
    lengths = np.linalg.norm([column.values for column in columns], axis=0)
    lengths = lengths[lengths > 0]
    return len(lengths) > 0 and bool((np.abs(lengths - 1) < 0.02).all())


def _is_fractional_triple(columns: list[ColumnProfile]) -> bool:
    """Return whether `columns` is a normal, or a colour from 0 to 1."""
    is_unit_range = all(column.is_within(0, 1) for column in columns)
    return len(columns) == 3 and (is_unit_range or _is_normal(columns))


def _is_colour(columns: list[ColumnProfile], xyz: np.ndarray | None) -> bool:
    """Return whether `columns` is three channels of one depth, none of them an index or a class."""
    if len(columns) < 3:
        return False
    if not any(column.is_integer for column in columns):
        return all(column.is_within(0, 1) for column in columns)
    if not all(column.is_integer and column.is_within(0, MAX_16_BIT) for column in columns):
        return False
    peaks = [column.values.max() for column in columns]
    if len({peak > 255 for peak in peaks if peak}) > 1:
        return False
    min_level_count = min(MIN_COLOUR_LEVELS, len(columns[0].values) / 2)
    if all(column.level_count <= min_level_count for column in columns):
        # A palette, or the constant that some programs write for a scan without colour.
        is_bright = all(peak == 0 or peak >= MIN_PALETTE_PEAK for peak in peaks)
        return is_bright and not any(column.is_counter for column in columns)
    if any(
        column.level_count <= min_level_count or column.is_counter or column.is_ascending
        for column in columns
    ):
        return False
    if _compute_min_correlation(columns) >= MIN_COLOUR_CORRELATION:
        return True
    return min(peaks) > MAX_CLASS_COUNT and not any(
        xyz is not None and _is_segmented(column, xyz) for column in columns
    )


def _compute_min_correlation(columns: list[ColumnProfile]) -> float:
    """Return the lowest pairwise correlation of `columns`, or 0 if one is constant."""
    if any(column.level_count == 1 for column in columns):
        return 0.0
    return float(np.corrcoef([column.values for column in columns]).min())


def _is_measurement(column: ColumnProfile, xyz: np.ndarray) -> bool:
    """Return whether `column` varies as intensity does, unlike a class, a counter or a time."""
    if column.is_categorical or column.level_count == 1:
        return False
    if column.is_integer and column.values.min() < -1:
        return True
    if column.is_ascending or not column.is_within(-MAX_16_BIT, MAX_16_BIT):
        return False
    return not (column.is_integer and (column.is_counter or _is_segmented(column, xyz)))


def _may_be_index(column: ColumnProfile) -> bool:
    """Return whether `column` has unique non-negative integers, as a shuffled point index does.

    Integer intensities repeat even in a small sample.
    """
    is_unique = column.level_count == len(column.values)
    return is_unique and column.is_integer and column.is_within(0, np.inf)


def _is_segmented(column: ColumnProfile, xyz: np.ndarray) -> bool:
    """Return whether neighbouring points share values, as class and instance labels do."""
    from scipy.spatial import KDTree

    points, indices = np.unique(xyz, axis=0, return_index=True)
    if len(points) < 2:
        return False
    values = column.values[indices]
    neighbours = KDTree(points).query(points, k=[2])[1][:, 0]
    return bool((values == values[neighbours]).mean() > MAX_NEIGHBOUR_AGREEMENT)

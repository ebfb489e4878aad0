"""Feature matrices that are stored in 8 bits a value, and decoded a few rows at a time."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from mpg.compiled import compiled

FIXED_POINT_SCALE = 1024  # the classifiers' features are 16-bit multiples of its inverse
MAX_FIXED_POINT = 32767
MAX_CODE = 255
# A column's range reaches at most this far from its mean, or this many mean absolute deviations if
# that is farther. Values beyond it saturate, so that a few distant points cost no precision.
MAX_DISTANCE, MAX_DEVIATIONS = 8.0, 4.0

Index = np.ndarray | slice


class GroupedColumn(NamedTuple):
    """Holds a feature that is equal within each of R groups of the N rows."""

    values: np.ndarray  # (R,)
    group_of_row: np.ndarray  # (N,); columns that have the same groups must share this array


@dataclass(frozen=True, eq=False)
class FeatureTable:
    """Stores an (N, F) matrix column by column. Indexing it returns a decoded array.

    A column holds one code for each row, or for each group of rows, or none if it is constant.
    A value is `offset + step * code`, which is within half a step of the original.
    """

    codes: np.ndarray  # (M,) uint8: all columns, concatenated
    starts: np.ndarray  # (F,) uint32: each column's first index in `codes`
    offsets: np.ndarray  # (F,) float32
    steps: np.ndarray  # (F,) float32: 0 for a constant column
    groupings: np.ndarray  # (F,) uint8: 1 + the column's row of `group_of_row`, or 0 if ungrouped
    group_of_row: np.ndarray  # (G, N) unsigned integers
    name_text: np.ndarray  # uint8: the F names in ASCII, separated by spaces
    is_fixed_point: bool = False  # whether it decodes to int16 fixed point, or to float32

    @classmethod
    def from_columns(cls, columns: Mapping[str, np.ndarray | GroupedColumn]) -> Self:
        """Quantise the named, finite `columns`. The first must be an (N,) array."""
        row_count = len(next(iter(columns.values())))
        arrays = [c.values if isinstance(c, GroupedColumn) else c for c in columns.values()]
        codes = np.empty(sum(map(len, arrays)), np.uint8)
        starts, groupings = np.empty(len(columns), np.uint32), np.zeros(len(columns), np.uint8)
        offsets, steps = np.empty((2, len(columns)), np.float32)
        groups: dict[int, np.ndarray] = {}
        code_count = 0
        for index, column in enumerate(columns.values()):
            if isinstance(column, GroupedColumn):
                groups[id(column.group_of_row)] = column.group_of_row
                groupings[index] = 1 + list(groups).index(id(column.group_of_row))
            values, starts[index] = np.ascontiguousarray(arrays[index], np.float32), code_count
            offsets[index], steps[index] = _quantise_column(values, codes[code_count:])
            code_count += len(values) if steps[index] else 0
        group_of_row = np.array(list(groups.values()), np.min_scalar_type(max(map(len, arrays))))
        return cls(
            codes[:code_count],
            starts,
            offsets,
            steps,
            groupings,
            group_of_row.reshape(-1, row_count),
            np.frombuffer(" ".join(columns).encode("ascii"), np.uint8),
        )

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def shape(self) -> tuple[int, int]:
        return self.group_of_row.shape[1], len(self.starts)

    @property
    def names(self) -> np.ndarray:
        """Return the (F,) names of the columns."""
        return _split_names(self.name_text.tobytes())

    def to_fixed_point(self) -> Self:
        """Return a view of this table that decodes to int16 fixed-point values."""
        return replace(self, is_fixed_point=True)

    def __getitem__(self, index: Index | tuple[Index, Index | int]) -> np.ndarray:
        """Decode `[rows]` or `[rows, columns]`, in Fortran order. Arrays select whole rows."""
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        if isinstance(columns, int):
            return self[rows, np.array([columns])][:, 0]
        if isinstance(rows, slice):
            rows = np.arange(*rows.indices(len(self)))
        elif rows.dtype == bool:
            rows = np.arange(len(self))[rows]
        code_indices = np.empty((1 + len(self.group_of_row), len(rows)), np.uint32)
        if len(rows) and not 0 <= rows.min() <= rows.max() < len(self):
            raise IndexError(f"Rows {rows.min()} to {rows.max()} exceed the table's {len(self)}.")
        code_indices[0], code_indices[1:] = rows, self.group_of_row.take(rows, axis=1)
        starts, groupings = self.starts[columns].copy(), self.groupings[columns].copy()
        dtype, scale, limit = (
            (np.int16, FIXED_POINT_SCALE, MAX_FIXED_POINT)
            if self.is_fixed_point
            else (np.float32, 1, np.finfo(np.float32).max)
        )
        offsets, steps = self.offsets[columns] * scale, self.steps[columns] * scale
        values = np.empty((len(starts), len(rows)), dtype)
        _decode_columns(
            self.codes, starts, offsets, steps, groupings, code_indices, np.float32(limit), values
        )
        return values.T

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


FeatureRows = np.ndarray | FeatureTable  # an (N, F) matrix that is read by indexing its rows


@lru_cache(maxsize=8)
def _split_names(text: bytes) -> np.ndarray:
    """Return the space-separated names in `text` as a shared, read-only array."""
    names = np.array(text.decode("ascii").split())
    names.flags.writeable = False
    return names


@compiled(fastmath=True)
def _quantise_column(values: np.ndarray, codes: np.ndarray) -> tuple[np.float32, np.float32]:
    """Write the codes of float32 `values` to the start of `codes`. Return the offset and step."""
    low, high, total, deviation = values[0], values[0], 0.0, 0.0
    for row in range(len(values)):
        low, high, total = min(low, values[row]), max(high, values[row]), total + values[row]
    mean = total / len(values)
    if high - low > MAX_DISTANCE:
        for row in range(len(values)):
            deviation += abs(values[row] - mean)
        distance = max(MAX_DISTANCE, MAX_DEVIATIONS * deviation / len(values))
        low, high = max(low, np.float32(mean - distance)), min(high, np.float32(mean + distance))
    if high - low < 1e-9:
        return low, np.float32(0)
    step = (high - low) / np.float32(MAX_CODE)
    for row in range(len(values)):
        codes[row] = np.int32((min(max(values[row], low), high) - low) / step + np.float32(0.5))
    return low, step


@compiled
def _decode_columns(
    codes: np.ndarray,
    starts: np.ndarray,
    offsets: np.ndarray,
    steps: np.ndarray,
    groupings: np.ndarray,
    code_indices: np.ndarray,
    limit: np.float32,
    values: np.ndarray,
) -> None:
    """Fill (F, N) `values`, clipped to `limit`, from the (1 + G, N) indices within each column."""
    row_count = values.shape[1]
    is_range = row_count > 0 and (np.diff(code_indices[0]) == 1).all()
    gathered = np.zeros(row_count, np.uint8)
    for column in range(len(starts)):
        start, grouping = np.uint64(starts[column]), groupings[column]
        offset, step = offsets[column], steps[column]
        if step and is_range and not grouping:
            _decode_codes(codes[start + code_indices[0, 0] :], offset, step, limit, values[column])
            continue
        for row in range(row_count if step else 0):
            gathered[row] = codes[start + code_indices[grouping, row]]
        _decode_codes(gathered, offset, step, limit, values[column])


@compiled(fastmath=True)
def _decode_codes(
    codes: np.ndarray, offset: np.float32, step: np.float32, limit: np.float32, values: np.ndarray
) -> None:
    """Fill `values` from the first of `codes`, in a loop that compiles to SIMD instructions."""
    for row in range(len(values)):
        values[row] = min(max(offset + step * np.float32(codes[row]), -limit), limit)

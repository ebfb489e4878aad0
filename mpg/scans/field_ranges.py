"""The value range of each field, which a format conversion needs before it writes any point."""

from dataclasses import dataclass

import numpy as np

from mpg.scans.formats import read_chunks
from mpg.scans.header import MAX_COORDINATE, ScanHeader
from mpg.scans.statistics import ScanStatistics, read_channels

MAX_DECIMALS = 15  # about all that a double resolves


@dataclass
class FieldRange:
    """Accumulates the minimum, maximum and numeric properties of one field's values."""

    dtype: np.dtype
    shape: tuple[int, ...]  # of one point's value
    low: float = np.inf
    high: float = -np.inf
    is_finite: bool = True
    is_integer: bool = True
    decimals: int = 0  # that express every value exactly; only `add_coordinates` counts them

    def add_values(self, values: np.ndarray) -> None:
        """Update the range and the `is_finite` and `is_integer` flags with `values`."""
        if values.dtype.kind == "f":
            finite = np.isfinite(values)
            self.is_finite &= bool(finite.all())
            self.is_integer &= self.is_finite and bool((values == values.round()).all())
            values = values[finite]
        if values.size:
            self.low = min(self.low, float(values.min()))
            self.high = max(self.high, float(values.max()))

    def add_coordinates(self, values: np.ndarray) -> None:
        """Call `add_values`, and increase `decimals` until that many represent all `values`."""
        self.add_values(values)
        values = values[np.abs(values) < np.float64(MAX_COORDINATE)].astype(np.float64)
        tolerance = 2 * np.spacing(np.abs(values))
        while (
            self.decimals < MAX_DECIMALS
            and (np.abs(values - values.round(self.decimals)) > tolerance).any()
        ):
            self.decimals += 1

    def fits_integer_range(self, low: float, high: float) -> bool:
        """Return whether all values are integers from `low` to `high` inclusive."""
        return self.is_integer and low <= self.low and self.high <= high


def measure_field_ranges(header: ScanHeader) -> tuple[dict[str, FieldRange], ScanStatistics]:
    """Read the whole scan, and return the range of each field and the scan's statistics."""
    ranges: dict[str, FieldRange] = {}
    statistics = ScanStatistics(header.point_count)
    coordinate_names = [header.get_field_name(axis) for axis in "xyz"]
    for _, chunk in read_chunks(header):
        for name in header.fields:
            values = np.asarray(chunk[name])
            field = ranges.setdefault(name, FieldRange(values.dtype, values.shape[1:]))
            if name in coordinate_names:
                field.add_coordinates(values)
            else:
                field.add_values(values)
        statistics.add_chunk(read_channels(header, chunk))
    return ranges, statistics

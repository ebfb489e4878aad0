"""Parsing of text lines into typed records, for formats that declare a type for each field."""

import numpy as np

from mpg.scans.colours import PACKED_COLOUR_ROLES

TEXT_CHUNK_POINTS = 100_000
# Text often has more digits than the declared type holds, as for map coordinates in a `float`.
DOUBLE_PRECISION_FIELDS = ("x", "y", "z", *PACKED_COLOUR_ROLES)


@np.errstate(invalid="ignore", over="ignore")
def parse_records(lines: list[bytes], dtype: np.dtype) -> np.ndarray:
    """Parse one record per line. Raise ValueError for a value that its field cannot represent."""
    table = np.loadtxt(lines, ndmin=2, comments=None)
    names = dtype.names or ()
    if table.shape[1] != len(names):
        raise ValueError(f"its points have {table.shape[1]} values, not {len(names)}")
    types = ["f8" if name.lower() in DOUBLE_PRECISION_FIELDS else dtype[name] for name in names]
    records = np.empty(len(table), list(zip(names, types)))
    for index, (name, column) in enumerate(zip(names, table.T)):
        field_type = records.dtype[name]
        if field_type.kind != "f" and field_type.itemsize == 8 and np.abs(column).max() >= 2**53:
            records[name] = np.loadtxt(lines, field_type, comments=None, usecols=index)
        else:
            records[name] = column
        if field_type.kind != "f" and (invalid_values := column[records[name] != column]).size:
            raise ValueError(
                f"its {name} is declared as {field_type}, but holds {invalid_values[0]:g}"
            )
    return records

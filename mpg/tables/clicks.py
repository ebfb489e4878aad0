"""A list of clicks: `scan,x,y,z,class`, or CloudCompare's list of picked points."""

import re
from dataclasses import dataclass
from pathlib import Path

from mpg.errors import TableError
from mpg.tables.csv_dialects import DELIMITERS, Row, TextTable, parse_number

CLICK_COLUMN_ALIASES = {
    "scan": ("scan", "scanname", "scanfile", "file", "filename", "cloud", "tile"),
    "x": ("x", "easting", "east", "longitude"),
    "y": ("y", "northing", "north", "latitude"),
    "z": ("z", "elevation", "height"),
    "class": (
        *("class", "classification", "classcode", "classid", "classname"),
        *("scalarclassification", "label", "code", "name"),
    ),
}
# The columns of a file without a header, keyed by which cells are numbers (n) or text (t).
HEADERLESS_LAYOUTS = {
    "tnnn": ("class", "x", "y", "z"),  # CloudCompare's "label name,x,y,z"
    "nnnt": ("x", "y", "z", "class"),
    "tnnnt": ("scan", "x", "y", "z", "class"),
    "tnnnn": ("scan", "x", "y", "z", "class"),
}
UNNAMED_POINT_PATTERN = re.compile(r"Point #\d+")  # CloudCompare's label until the user renames it


@dataclass(frozen=True)
class ClickRow:
    """Holds one click as a clicks file lists it."""

    scan_name: str | None  # a file name or relative path, with forward slashes
    x: float  # in the scan's own coordinates
    y: float
    z: float
    label: int | str  # a class's code, or its name
    line_number: int


def read_clicks(path: Path) -> list[ClickRow]:
    """Read a clicks file. Raises `TableError`, naming the line, for missing or ambiguous values."""
    table = TextTable.read(path)
    rows = table.read_rows_below_header(CLICK_COLUMN_ALIASES, {"x", "y", "z"})
    rows = _read_headerless_rows(table) if rows is None else rows
    if not rows:
        raise TableError(f"{table.path.name} holds no clicks. Add rows of scan,x,y,z,class.")
    if not any("class" in row.cells for row in rows):
        raise TableError(f"{table.path.name} has no column called class. Add one, or rename it.")
    mark = _detect_decimal_mark(rows)
    return [_parse_click(row, mark) for row in rows]


def format_class_cell(name: str, code: int) -> str | int:
    """Return the class's `name`, or its `code` if `read_clicks` would misread the name.

    For example, the name "2" would be read as a code.
    """
    return code if _is_number(name) or UNNAMED_POINT_PATTERN.fullmatch(name) else name


def _read_headerless_rows(table: TextTable) -> list[Row]:
    """Return the rows of a file without a header, inferring the columns from its first line."""
    for delimiter in DELIMITERS:
        if not (lines := table.split_lines(delimiter)):
            return []
        cells = lines[0][1]
        cell_types = "".join("n" if _is_number(cell) else "t" for cell in cells)
        if columns := HEADERLESS_LAYOUTS.get(cell_types):
            column_indices = {name: index for index, name in enumerate(columns)}
            return table.build_rows(lines, column_indices, len(columns))
    raise TableError(
        f"{table.path.name} has no row that names its columns. Start it with scan,x,y,z,class "
        "or, in CloudCompare, name each point after its class and export 'label name,x,y,z'."
    )


def _is_number(cell: str) -> bool:
    """Return whether `cell` is a number with either decimal mark."""
    return parse_number(cell, ".") is not None or parse_number(cell, ",") is not None


def _detect_decimal_mark(rows: list[Row]) -> str:
    """Return "." or ",", whichever the coordinates use. Raises `TableError` if ambiguous."""
    cells = [(row, row[axis]) for row in rows for axis in "xyz"]
    parsed_cells = [
        (row, cell, parse_number(cell, "."), parse_number(cell, ",")) for row, cell in cells
    ]
    for _, _, with_point, with_comma in parsed_cells:
        if (with_point is None) != (with_comma is None):
            return "," if with_point is None else "."
    # If still ambiguous, 1,234 has three decimals, because coordinates are rarely all integers.
    marks = {mark for _, cell in cells for mark in ".," if mark in cell}
    if len(marks) == 2:
        row, cell = next((row, cell) for row, cell in cells if "," in cell)
        raise row.create_error(
            f"the comma in {cell} may mark decimals or thousands. Use points only."
        )
    return marks.pop() if marks else "."


def _parse_click(row: Row, decimal_mark: str) -> ClickRow:
    """Return the click in `row`. Raises `TableError` for an invalid coordinate or class."""
    xyz = []
    for axis in "xyz":
        if not row[axis]:
            raise row.create_error(f"{axis} is missing. Fill it in, or delete the row.")
        if (value := parse_number(row[axis], decimal_mark)) is None:
            raise row.create_error(
                f"{axis} is '{row[axis]}'. Write it as a number like the others: 12{decimal_mark}5."
            )
        xyz.append(value)
    if not row["class"] or UNNAMED_POINT_PATTERN.fullmatch(row["class"]):
        raise row.create_error("the click has no class. Give it a class's name or code.")
    code = row.parse_code("class")
    label = row["class"] if code is None else code
    scan_name = row["scan"].replace("\\", "/") or None
    return ClickRow(scan_name, xyz[0], xyz[1], xyz[2], label, row.line_number)

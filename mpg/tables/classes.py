"""A list of classes: `code,name,colour` as CSV, or JSON that maps codes to names."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from mpg.errors import TableError
from mpg.tables.csv_dialects import DELIMITERS, Row, TextTable, write_csv

CLASS_COLUMN_ALIASES = {
    "name": ("name", "classname", "class", "label", "description"),
    "code": (
        "code",
        "classcode",
        "exportcode",
        "classification",
        "id",
        "classid",
        "value",
        "class",
    ),
    "colour": ("colour", "color", "hex", "rgb"),
    "red": ("red", "r"),
    "green": ("green", "g"),
    "blue": ("blue", "b"),
}


@dataclass(frozen=True)
class ClassRow:
    """Holds one class as a classes file lists it."""

    name: str
    code: int | None = None
    colour: str | None = None  # "#RRGGBB"


class ClassLike(Protocol):
    """Describes any object that `write_classes` can write."""

    @property
    def name(self) -> str: ...
    @property
    def code(self) -> int | None: ...
    @property
    def colour(self) -> str | None: ...


def read_classes(path: Path) -> list[ClassRow]:
    """Read a CSV or JSON class list, in which only names are required.

    Raises `TableError`, naming the line, for an invalid or duplicate entry.
    """
    table = TextTable.read(path)
    rows = _read_json_rows(table) if table.path.suffix.lower() == ".json" else _read_csv_rows(table)
    if not rows:
        raise TableError(f"{table.path.name} holds no classes. Add rows of code,name,colour.")
    classes: list[ClassRow] = []
    for row in rows:
        new = _parse_class(row)
        for old in classes:
            if old.name.casefold() == new.name.casefold():
                raise row.create_error(f"{new.name} is listed twice. Rename or delete one.")
            if new.code is not None and old.code == new.code:
                raise row.create_error(
                    f"{old.name} and {new.name} share the code {new.code}. Change one."
                )
        classes.append(new)
        if len(classes) > 255:
            raise row.create_error("a project holds at most 255 classes. Shorten the list.")
    return classes


def write_classes(path: Path, classes: Iterable[ClassLike]) -> None:
    """Write `classes` as a CSV file with the columns code, name and colour."""
    write_csv(
        path, ("code", "name", "colour"), [(row.code, row.name, row.colour) for row in classes]
    )


def _read_csv_rows(table: TextTable) -> list[Row]:
    """Return the rows below the header or, without one, read code, name and colour in order."""
    for required in ({"name", "code"}, {"name", "colour"}, {"name"}):
        if (rows := table.read_rows_below_header(CLASS_COLUMN_ALIASES, required)) is not None:
            return rows
    for delimiter in DELIMITERS:
        lines = table.split_lines(delimiter)
        if all(len(cells) > 1 and cells[0].isdecimal() for _, cells in lines):
            column_count = 2 if delimiter == " " else 3
            return table.build_rows(lines, {"code": 0, "name": 1, "colour": 2}, column_count)
    raise TableError(
        f"{table.path.name} has no row that names its columns. Start it with code,name,colour."
    )


def _read_json_rows(table: TextTable) -> list[Row]:
    """Return one row for each entry of a JSON object that maps codes to names."""
    try:
        pairs = json.loads(table.text, object_pairs_hook=tuple)
    except (json.JSONDecodeError, RecursionError) as error:
        raise TableError(
            f"{table.path.name} is not valid JSON: {error}. Correct the syntax."
        ) from None
    if not isinstance(pairs, tuple) or not all(isinstance(name, str) for _, name in pairs):
        raise TableError(
            f'{table.path.name} does not map codes to names. Write it as {{"1": "wall"}}.'
        )
    rows = []
    for code, name in pairs:
        line_number = table.text.partition(f'"{code}"')[0].count("\n") + 1
        rows.append(Row(table.path, line_number, {"code": code.strip(), "name": name.strip()}))
    return rows


def _parse_class(row: Row) -> ClassRow:
    """Return the class in `row`. Raises `TableError` for an invalid name, code or colour."""
    if not row["name"]:
        raise row.create_error("the class has no name. Give it one, or delete the row.")
    code = row.parse_code("code")
    if row["code"] and code is None:
        raise row.create_error(
            f"'{row['code']}' is not a class code. Use a whole number, 0 to 255."
        )
    return ClassRow(row["name"], code, _parse_colour(row))


def _parse_colour(row: Row) -> str | None:
    """Return the row's hexadecimal or RGB colour as #RRGGBB, or None if it has none."""
    text = row["colour"] or f"{row['red']} {row['green']} {row['blue']}".strip()
    if not text:
        return None
    if re.fullmatch("#?[0-9A-Fa-f]{6}", text):
        return "#" + text[-6:].upper()
    channels = re.fullmatch(r"(?:rgb)?\(?(\d{1,3})[\s,;]+(\d{1,3})[\s,;]+(\d{1,3})\)?", text)
    if channels and max(map(int, channels.groups())) < 256:
        return "#" + bytes(map(int, channels.groups())).hex().upper()
    raise row.create_error(f"'{text}' is not a colour. Write it as #RRGGBB, or leave it empty.")

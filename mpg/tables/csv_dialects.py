"""Tolerant CSV reading: any delimiter, decimal commas, lines above the header, empty rows."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mpg.atomic import write_atomically
from mpg.errors import TableError
from mpg.text_encoding import detect_encoding

DELIMITERS = (",", ";", "\t", "|", " ")
MAX_BYTES = 50_000_000
MAX_HEADER_ROW = 100
# A spreadsheet evaluates text that starts like a formula, unless an apostrophe comes first.
FORMULA_PATTERN = re.compile(r"'*[=+\-@\t\r]")
NUMBER_PATTERN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
GROUPED_NUMBER_TEMPLATE = r"[+-]?[1-9]\d{{0,2}}(\{0}\d{{3}})+(\{1}\d*)?"

Line = tuple[int, list[str]]  # a line number and that line's cells


@dataclass(frozen=True)
class Row:
    """Maps column names to one line's cells. An empty or absent cell is the empty string."""

    path: Path
    line_number: int
    cells: Mapping[str, str]

    def __getitem__(self, column: str) -> str:
        return self.cells.get(column, "")

    def create_error(self, problem: str) -> TableError:
        """Return a `TableError` that prefixes `problem` with the file name and line number."""
        return TableError(f"{self.path.name}, line {self.line_number}: {problem}")

    def parse_code(self, column: str) -> int | None:
        """Return the class code in a cell, or None for text. Raises `TableError` unless 0-255."""
        value = parse_number(self[column], ",")
        value = parse_number(self[column], ".") if value is None or "." in self[column] else value
        if value is not None and value not in range(256):
            raise self.create_error(
                f"{self[column]} is not a class code. Use a whole number, 0 to 255."
            )
        return None if value is None else int(value)


@dataclass(frozen=True)
class TextTable:
    """Holds the decoded text of a table whose delimiter is not yet known."""

    path: Path
    text: str

    @classmethod
    def read(cls, path: Path) -> "TextTable":
        """Decode a file. Raises `TableError` if it is unreadable, too large or not text."""
        path = Path(path)
        try:
            if path.stat().st_size > MAX_BYTES:
                raise TableError(f"{path.name} is over 50 MB. Is it a scan, rather than a list?")
            if (encoding := detect_encoding(path.read_bytes())) is None:
                raise TableError(f"{path.name} is not a text table. Save it as 'CSV UTF-8'.")
            return cls(path, unicodedata.normalize("NFC", path.read_text(encoding=encoding)))
        except OSError as error:
            raise TableError(f"{path} cannot be read: {error.strerror}. Check the path.") from None

    def split_lines(self, delimiter: str) -> list[Line]:
        """Return the line number and cells of each non-empty line, split at `delimiter`."""
        reader = csv.reader(io.StringIO(self.text), delimiter=delimiter, skipinitialspace=True)
        try:
            lines = [
                (reader.line_num, [_unescape_formula(cell) for cell in cells]) for cells in reader
            ]
        except csv.Error as error:
            raise TableError(
                f"{self.path.name}, line {reader.line_num}: {error}. Save the file again as CSV."
            ) from None
        return [(line_number, cells) for line_number, cells in lines if any(cells)]

    def read_rows_below_header(
        self, aliases: Mapping[str, Sequence[str]], required: set[str]
    ) -> list[Row] | None:
        """Return the rows below the first line that names the `required` columns, or None.

        `aliases` lists the accepted titles of each column.
        """
        for delimiter in DELIMITERS:
            lines = self.split_lines(delimiter)
            for index, (_, titles) in enumerate(lines[:MAX_HEADER_ROW]):
                columns = _find_columns(titles, aliases)
                if required <= columns.keys() and not _contains_other_delimiter(titles, delimiter):
                    data_lines = [
                        (line_number, cells)
                        for line_number, cells in lines[index + 1 :]
                        if not _is_comment(cells)
                        and _normalise_titles(cells) != _normalise_titles(titles)
                    ]
                    return self.build_rows(data_lines, columns, len(titles))
        return None

    def build_rows(
        self, lines: Iterable[Line], columns: Mapping[str, int], column_count: int
    ) -> list[Row]:
        """Convert `lines` to rows, given the cell index of each of the `columns`.

        Raises `TableError` for an unclosed quote, or for more than `column_count` cells.
        """
        rows = []
        for line_number, cells in lines:
            named_cells = {
                column: cells[index] for column, index in columns.items() if index < len(cells)
            }
            rows.append(Row(self.path, line_number, named_cells))
            if any("\n" in cell for cell in named_cells.values()):
                raise rows[-1].create_error(
                    "a quote joins this line to an earlier one. Close the quote."
                )
            if any(cells[column_count:]):
                raise rows[-1].create_error(
                    f"it has {len(cells)} cells for {column_count} columns. "
                    "Put quotes around text or numbers that hold a comma."
                )
        return rows


def parse_number(text: str, decimal_mark: str) -> float | None:
    """Return `text` as a finite number with that `decimal_mark`, or None. Digits may be grouped."""
    text = re.sub(r"(?<=\d)[\s'’](?=\d{3})", "", text.replace("−", "-"))
    group_separator = "," if decimal_mark == "." else "."
    grouped_pattern = GROUPED_NUMBER_TEMPLATE.format(group_separator, decimal_mark)
    if group_separator in text and not re.fullmatch(grouped_pattern, text):
        return None
    text = text.replace(group_separator, "").replace(",", ".")
    return float(text) if NUMBER_PATTERN.fullmatch(text) and math.isfinite(float(text)) else None


def write_csv(path: Path, titles: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV file atomically, with a UTF-8 BOM and with formula-like cells escaped."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8-sig", newline="") as file,
    ):
        csv.writer(file).writerows(
            [_escape_formula(cell) for cell in row] for row in (titles, *rows)
        )


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and FORMULA_PATTERN.match(cell) else cell


def _unescape_formula(cell: str) -> str:
    """Undo `_escape_formula`, and strip surrounding whitespace and NUL characters."""
    return (cell.removeprefix("'") if FORMULA_PATTERN.match(cell) else cell).strip().strip("\0")


def _normalise_titles(titles: list[str]) -> list[str]:
    """Return `titles` in lower case, without punctuation or bracketed units."""
    return [re.sub(r"[(\[].*|[\W_]", "", title.casefold()) for title in titles]


def _find_columns(titles: list[str], aliases: Mapping[str, Sequence[str]]) -> dict[str, int]:
    """Return the index in `titles` of each column that one of its `aliases` matches."""
    normalised = _normalise_titles(titles)
    columns: dict[str, int] = {}
    for column, names in aliases.items():
        matches = [normalised.index(name) for name in names if name in normalised]
        if unassigned := [index for index in matches if index not in columns.values()]:
            columns[column] = unassigned[0]
    return columns


def _contains_other_delimiter(titles: list[str], delimiter: str) -> bool:
    """Return whether `delimiter` is a space, although `titles` contain a stronger delimiter."""
    return delimiter == " " and any(other in "".join(titles) for other in DELIMITERS[:-1])


def _is_comment(cells: list[str]) -> bool:
    """Return whether the line starts with # or //, and has no number in its other cells."""
    has_marker = f"{cells[0]} ".startswith(("# ", "//"))
    return has_marker and not any(NUMBER_PATTERN.match(cell) for cell in cells[1:])

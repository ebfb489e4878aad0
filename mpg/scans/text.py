"""The reader for PTS, XYZ and CSV text: one point per line, with or without a header line."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from mpg.errors import ScanError
from mpg.scans.columns import KEEP, SKIP, VERSION_1_COLUMNS, ColumnPreview
from mpg.scans.columns.resolution import TableSample, create_ambiguity_error, resolve_columns
from mpg.scans.columns.titles import (
    UNIT_PATTERN,
    build_field_names,
    has_coordinates,
    match_titles,
    parse_unit,
)
from mpg.scans.formats import get_file_version
from mpg.scans.header import ScanHeader, create_truncation_error, normalise_field_name
from mpg.scans.records import TEXT_CHUNK_POINTS
from mpg.text_encoding import TABLE_ENCODINGS, detect_encoding

SNIFFED_CHARACTERS, SNIFFED_LINES = 200_000, 1000
SAMPLED_ROWS, PREVIEW_ROWS = 4000, 10
ENCODING_SAMPLE_BYTES = 64_000
# Latin-1 decodes any byte, so a comment in another code page does not hide the numbers.
SCAN_ENCODINGS = (*TABLE_ENCODINGS, "latin_1")
COUNTED_CHARACTERS = 8_000_000
# An empty row, a comment (but not a spreadsheet's #REF!), or a PTS file's count of points.
NON_DATA_PATTERN = r'[ \t]*+(?:[ \t,;"]*+$|#(?![A-Z/0]+[!?]|N/A)|//|([0-9]++)[ \t]*+$)'
NON_DATA_LINE = re.compile(NON_DATA_PATTERN)
RASTER_HEADER = re.compile(r"\s*(ncols|nrows|cols:|rows:)\s*\d+\s*$", re.IGNORECASE)
NON_DATA_LINE_START = re.compile(rf"\n(?={NON_DATA_PATTERN})", re.MULTILINE)
DATA_ROW = re.compile(rf"\n(?!{NON_DATA_PATTERN})(?P<row>.*)", re.MULTILINE)


@dataclass(frozen=True)
class Dialect:
    """Describes how the lines of a text scan are split into columns."""

    delimiter: str | None  # None: any whitespace
    first_line: int = 0  # the zero-based index of the first data line
    names: tuple[str, ...] = ()  # of the columns
    text_column_indices: tuple[int, ...] = ()  # the columns that hold no numbers

    def split_line(self, line: str) -> list[str]:
        """Split `line` into cells at the delimiter, honouring CSV quoting."""
        if self.delimiter is None:
            return line.split()
        return next(csv.reader([line.strip().rstrip(self.delimiter)], delimiter=self.delimiter), [])

    def parse_lines(self, lines: list[str]) -> np.ndarray:
        """Parse `lines` to a (lines, columns) array, with NaN in text columns.

        Raises ValueError if any line is invalid.
        """
        if self.delimiter != ",":
            lines = [line.replace(",", ".") for line in lines]
        if self.delimiter:
            lines = [line.rstrip(f"{self.delimiter} \t\n") for line in lines]
        text_converters: dict[int | str, Any] = dict.fromkeys(
            self.text_column_indices, lambda _: np.nan
        )
        table = np.loadtxt(
            lines,
            comments=None,
            delimiter=self.delimiter,
            converters=text_converters,
            ndmin=2,
            quotechar='"',
        )
        if table.shape[1] != len(self.names):
            raise ValueError(f"Expected {len(self.names)} columns; got {table.shape[1]}.")
        return table

    def can_parse(self, line: str) -> bool:
        """Return whether `line` is a valid data row."""
        try:
            self.parse_lines([line])
        except ValueError:
            return False
        return True

    def parse_valid_lines(self, lines: list[str]) -> np.ndarray:
        """Parse `lines` without the invalid ones, which `read_chunks` reports by number."""
        try:
            return self.parse_lines(lines)
        except ValueError:
            return self.parse_lines(list(filter(self.can_parse, lines)))

    def create_line_error(self, path: Path, line_number: int, line: str) -> ScanError:
        """Return the error for an invalid `line` at the one-based `line_number`."""
        return ScanError(
            f"{path.name}, line {line_number:,}: {line.strip()[:60]!r} is not "
            f"{len(self.names) - len(self.text_column_indices)} numbers like the other lines. "
            "Correct that line, or export the scan again."
        )


@dataclass(frozen=True)
class TextLayout:
    """Holds the encoding, dialect, point count and row sample found by one pass over a file."""

    encoding: str
    dialect: Dialect
    point_count: int
    table: TableSample
    is_raster: bool


def read_header(path: Path, columns: tuple[str, ...] | None = None) -> ScanHeader:
    """Return the metadata of a text scan, with the roles in `columns` or else inferred ones.

    Raises AmbiguousColumnsError if the roles cannot be inferred or do not fit the file.
    """
    layout, preview = _load_layout(path), preview_columns(path, columns)
    if preview.ambiguity:
        raise create_ambiguity_error(path, preview)
    names, roles = build_field_names(preview.titles, preview.roles), preview.roles
    crs_name, crs_wkt = _get_geographic_crs() if "lon" in roles else (None, None)
    return ScanHeader(
        path,
        "text",
        f"{len(names)} columns",
        layout.point_count,
        tuple(name for name, role in zip(names, roles) if role != SKIP),
        crs_name,
        crs_wkt,
        None if columns == VERSION_1_COLUMNS else parse_unit(preview.titles, roles),
        unread_fields=tuple(name for name, role in zip(names, roles) if role == SKIP),
        column_roles=roles,
    )


def preview_columns(path: Path, columns: tuple[str, ...] | None = None) -> ColumnPreview:
    """Return the first rows, ranges and roles of a text scan, even if the roles are ambiguous."""
    layout = _load_layout(path)
    if layout.is_raster and columns != VERSION_1_COLUMNS:
        raise ScanError(
            f"{path.name} is an ASCII raster grid, not a list of points. "
            "Convert it to x, y, z rows, for example with gdal_translate -of XYZ."
        )
    return resolve_columns(layout.table, columns)


def read_chunks(
    path: Path, chunk_size: int, roles: tuple[str, ...]
) -> Iterator[dict[str, np.ndarray]]:
    """Yield chunks of at most `chunk_size` points. Raise ScanError at the first invalid line."""
    layout = _load_layout(path)
    dialect = replace(
        layout.dialect,
        names=build_field_names(layout.table.titles, roles),
        text_column_indices=tuple(index for index, role in enumerate(roles) if role == SKIP),
    )
    with _open_text(path, layout.encoding) as file:
        numbered_lines = islice(enumerate(file, start=1), dialect.first_line, None)
        rows = (row for row in numbered_lines if not NON_DATA_LINE.match(row[1]))
        while chunk := list(islice(rows, min(chunk_size, TEXT_CHUNK_POINTS))):
            try:
                table = dialect.parse_lines([line for _, line in chunk])
            except ValueError:
                invalid_row = next(row for row in chunk if not dialect.can_parse(row[1]))
                raise dialect.create_line_error(path, *invalid_row) from None
            yield dict(zip(dialect.names, table.T))


def _get_geographic_crs() -> tuple[str, str]:
    """Return the name and WKT of WGS 84, which longitude and latitude columns are taken to use."""
    from pyproj import CRS

    crs = CRS.from_epsg(4326)
    return crs.name, crs.to_wkt("WKT1_GDAL")


def _open_text(path: Path, encoding: str) -> TextIO:
    """Open `path` for reading, replacing bytes that are invalid in `encoding`."""
    return path.open(encoding=encoding, errors="replace")


def _load_layout(path: Path) -> TextLayout:
    """Return the layout of `path`, from the cache unless the file has changed."""
    return _read_layout(path, get_file_version(path))


@lru_cache(maxsize=32)
def _read_layout(path: Path, file_version: tuple[int, ...]) -> TextLayout:
    """Read the whole file to determine its layout. `file_version` invalidates the cached result."""
    with path.open("rb") as binary_file:
        # The sample must not end inside a multi-byte character.
        prefix = binary_file.read(ENCODING_SAMPLE_BYTES).rstrip(bytes(range(128, 256)))
    if (encoding := detect_encoding(prefix, SCAN_ENCODINGS)) is None:
        raise ScanError(f"{path.name} is not text. Export the scan as LAS, LAZ, PLY, E57 or UTF-8.")
    with _open_text(path, encoding) as file:
        lines = file.read(SNIFFED_CHARACTERS).split("\n")[:SNIFFED_LINES]
    dialect = _sniff_dialect(path, lines)
    lines_above = lines[: dialect.first_line]
    rows = [line for line in lines[dialect.first_line :] if not NON_DATA_LINE.match(line)]
    sample_stride = path.stat().st_size // SAMPLED_ROWS
    point_count, sampled_rows = _count_and_sample(path, encoding, dialect, sample_stride)
    column_count = len(dialect.names)
    titles = _find_titles(dialect, lines_above)
    table = TableSample(
        path,
        titles or ("",) * column_count,
        has_unaligned_header=not titles and any(map(_is_unaligned_header, lines_above)),
        cells=tuple(tuple(dialect.split_line(row)) for row in rows[:PREVIEW_ROWS]),
        numeric_indices=[
            index for index in range(column_count) if index not in dialect.text_column_indices
        ],
        first_rows=dialect.parse_valid_lines(rows),
        sampled_rows=dialect.parse_valid_lines(sampled_rows),
    )
    is_raster = any(map(RASTER_HEADER.match, lines_above))
    return TextLayout(encoding, dialect, point_count, table, is_raster)


def _count_and_sample(
    path: Path, encoding: str, dialect: Dialect, stride: int
) -> tuple[int, list[str]]:
    """Return the point count, and the first data row after every `stride` characters."""
    point_count = declared_count = 0
    sampled_rows = []
    with _open_text(path, encoding) as file:
        preamble = "".join(islice(file, dialect.first_line))
        declared_count += sum(
            int(count or 0) for count in NON_DATA_LINE_START.findall(f"\n{preamble}")
        )
        while block := file.read(COUNTED_CHARACTERS) + file.readline():
            skipped = NON_DATA_LINE_START.findall(block := f"\n{block}")
            point_count += block.count("\n") - len(skipped)
            declared_count += sum(int(count or 0) for count in skipped)
            position = 0
            while match := DATA_ROW.search(block, position):
                sampled_rows.append(match["row"])
                position = max(match.end(), match.start() + stride)
    if path.suffix.lower() == ".pts" and point_count < declared_count:
        raise create_truncation_error(path, point_count, declared_count)
    return point_count, sampled_rows


def _sniff_dialect(path: Path, lines: list[str]) -> Dialect:
    """Detect the dialect from the first of `lines` whose cells are mostly numbers."""
    for line_index, line in enumerate(lines):
        if NON_DATA_LINE.match(line):
            continue
        for delimiter in (";", None, ","):
            cells = Dialect(delimiter).split_line(line)
            # The commas of "1, 2, 3" are delimiters, not decimal separators.
            has_other_delimiter = delimiter is None and re.search(r",\s|;", line)
            numeric_cell_count = sum(map(_is_number, cells))
            if len(cells) >= 3 and numeric_cell_count > len(cells) / 2 and not has_other_delimiter:
                return _detect_columns(path, Dialect(delimiter, line_index), lines)
    raise _create_no_coordinates_error(path)


def _detect_columns(path: Path, dialect: Dialect, lines: list[str]) -> Dialect:
    """Return `dialect` with default column names and the indices of the non-numeric columns."""
    rows = [line for line in lines[dialect.first_line :] if not NON_DATA_LINE.match(line)]
    table = [dialect.split_line(row) for row in rows]
    column_indices = range(len(table[0]))
    text_column_indices = tuple(
        index
        for index in column_indices
        if all(_is_text_cell("".join(row[index : index + 1])) for row in table)
    )
    dialect = replace(
        dialect,
        names=tuple(f"column_{index + 1}" for index in column_indices),
        text_column_indices=text_column_indices,
    )
    if not dialect.can_parse(rows[0]):
        raise dialect.create_line_error(path, dialect.first_line + 1, rows[0])
    if len(column_indices) - len(text_column_indices) < 3:
        raise _create_no_coordinates_error(path)
    return dialect


def _create_no_coordinates_error(path: Path) -> ScanError:
    """Return the error for a file without three numeric columns."""
    return ScanError(
        f"{path.name} has no lines of x, y and z numbers. Export the scan as LAS, LAZ, PLY, E57, "
        "or UTF-8 text with no thousands separators."
    )


def _is_text_cell(cell: str) -> bool:
    """Return whether `cell` is empty or is non-numeric text with a letter.

    A malformed number is not text, because skipping its column would shift the others.
    """
    return not _is_number(cell) and (not cell.strip() or any(map(str.isalpha, cell)))


def _is_number(cell: str) -> bool:
    """Return whether `cell` parses as a float, allowing quotes and a decimal comma."""
    try:
        float(cell.strip('"').replace(",", "."))
    except ValueError:
        return False
    return True


def _find_titles(dialect: Dialect, lines_above: list[str]) -> tuple[str, ...] | None:
    """Return one title per column: from a line that names coordinates, else from the last line."""
    candidates = [
        (line, titles)
        for line in reversed(lines_above)
        for titles in _split_titles(dialect, line)
        if len(titles) == len(dialect.names)
    ]
    for _, titles in candidates:
        if has_coordinates(match_titles(titles)):
            return titles
    for line, titles in candidates:
        # A comment may have one word per column by chance.
        if not NON_DATA_LINE.match(line) or set(match_titles(titles)) != {KEEP}:
            return titles
    return None


def _split_titles(dialect: Dialect, line: str) -> Iterator[tuple[str, ...]]:
    """Yield each way to split a header line. A unit stays with its title, as in "X (m)"."""
    line = UNIT_PATTERN.sub(lambda match: f"({normalise_field_name(match[1])})", line.lstrip("/# "))
    # In whitespace-delimited data, titles that contain spaces are tab-separated or quoted.
    for splitter in (dialect, Dialect("\t"), Dialect(" ")):
        yield tuple(cell.strip('" ') for cell in splitter.split_line(line))


def _is_unaligned_header(line: str) -> bool:
    """Return whether `line` names coordinates, other than as its first words x, y and z."""
    roles = match_titles(re.findall(r"\w+", UNIT_PATTERN.sub("", line)))
    return has_coordinates(roles) and roles[:3] != ["x", "y", "z"]

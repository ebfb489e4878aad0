"""Resolution of a text scan's column roles: from the user, else the header line, else values."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mpg.errors import AmbiguousColumnsError
from mpg.scans.columns import (
    FIELD_ROLES,
    KEEP,
    ROLE_DESCRIPTIONS,
    SKIP,
    VERSION_1_COLUMNS,
    ColumnPreview,
    validate_columns,
)
from mpg.scans.columns.inference import infer_roles
from mpg.scans.columns.titles import UNIT_PATTERN, has_coordinates, match_titles
from mpg.scans.columns.version_1 import infer_version_1_roles, match_version_1_titles

MAX_LISTED_COLUMNS = 20


@dataclass(frozen=True, eq=False)
class TableSample:
    """Holds the titles and sampled rows from which a text scan's column roles are resolved."""

    path: Path
    titles: tuple[str, ...]  # "" for each column without a header line
    has_unaligned_header: bool  # A line names coordinates, but not with one title per column.
    cells: tuple[tuple[str, ...], ...]  # of the first few rows
    numeric_indices: list[int]
    first_rows: np.ndarray  # (M, C), consecutive
    sampled_rows: np.ndarray  # (N, C), spread over the whole file


def resolve_columns(table: TableSample, columns: tuple[str, ...] | None) -> ColumnPreview:
    """Return the roles for `table`, given the user's `columns` or None."""
    if columns is None:
        roles, ambiguity = _detect_roles(table)
    elif columns == VERSION_1_COLUMNS:
        roles, ambiguity = _detect_version_1_roles(table), None
    else:
        validate_columns(columns)
        ambiguity = _describe_mismatch(table, columns)
        roles = _detect_roles(table)[0] if ambiguity else list(columns)
    roles = [role if index in table.numeric_indices else SKIP for index, role in enumerate(roles)]
    finite_columns = (values[np.isfinite(values)] for values in table.sampled_rows.T)
    ranges = [
        (float(values.min()), float(values.max())) if len(values) else None
        for values in finite_columns
    ]
    return ColumnPreview(table.titles, table.cells, tuple(ranges), tuple(roles), ambiguity)


def create_ambiguity_error(path: Path, preview: ColumnPreview) -> AmbiguousColumnsError:
    """Return the error that lists the range of each column and asks for the roles."""
    descriptions = [
        f"column {index + 1}{f' ({title})' if title else ''}: "
        + (f"{limits[0]:.10g} to {limits[1]:.10g}" if limits else "not numeric")
        for index, (title, limits) in enumerate(zip(preview.titles, preview.ranges))
    ]
    if len(descriptions) > MAX_LISTED_COLUMNS:
        descriptions[MAX_LISTED_COLUMNS:] = [f"{len(descriptions) - MAX_LISTED_COLUMNS} more"]
    return AmbiguousColumnsError(
        f"The columns of {path.name} are ambiguous: {preview.ambiguity}. "
        f"Sampled ranges: {'; '.join(descriptions)}. "
        f"Give one role per column, for example --columns {','.join(preview.roles)} "
        f"(roles: {', '.join(ROLE_DESCRIPTIONS)})."
    )


def _detect_roles(table: TableSample) -> tuple[list[str], str | None]:
    """Return the roles from the titles or else the values, and the reason for any ambiguity."""
    roles = match_titles(table.titles)
    if has_coordinates([roles[index] for index in table.numeric_indices]):
        return roles, _describe_invalid_degrees(table, roles)
    inference = infer_roles(
        table.sampled_rows[:, table.numeric_indices],
        table.first_rows[:, table.numeric_indices],
        is_pts=_is_pts(table.path),
    )
    ambiguity = inference.ambiguity
    if any(table.titles):
        ambiguity = "the header line does not name numeric x, y and z columns"
    elif table.has_unaligned_header:
        ambiguity = f"the header line does not have {len(table.titles)} titles"
    return _expand_roles(table, inference.roles), ambiguity


def _detect_version_1_roles(table: TableSample) -> list[str]:
    """Return the roles that a version 1 project used for `table`."""
    if roles := match_version_1_titles([UNIT_PATTERN.sub("", title) for title in table.titles]):
        return roles
    first_rows = table.first_rows[:, table.numeric_indices]
    return _expand_roles(table, infer_version_1_roles(first_rows, is_pts=_is_pts(table.path)))


def _describe_mismatch(table: TableSample, columns: tuple[str, ...]) -> str | None:
    """Return why the roles in `columns` do not fit `table`, or None if they do."""
    if len(columns) != len(table.titles):
        return f"{len(columns)} roles were given for {len(table.titles)} columns"
    for index, role in enumerate(columns):
        if role in FIELD_ROLES and index not in table.numeric_indices:
            return f"column {index + 1} is not numeric, so its role cannot be '{role}'"
    return _describe_invalid_degrees(table, columns)


def _describe_invalid_degrees(table: TableSample, roles: Sequence[str]) -> str | None:
    """Return a reason if a longitude or latitude column is out of range, else None."""
    for role, limit in (("lon", 360), ("lat", 90)):
        if role in roles:
            magnitudes = np.abs(np.nan_to_num(table.sampled_rows[:, roles.index(role)]))
            if np.median(magnitudes) > limit:
                return f"the '{role}' column exceeds {limit} degrees"
    return None


def _expand_roles(table: TableSample, numeric_roles: list[str]) -> list[str]:
    """Return a role per column: `numeric_roles` for the numeric columns and `KEEP` for others."""
    role_by_index = dict(zip(table.numeric_indices, numeric_roles))
    return [role_by_index.get(index, KEEP) for index in range(len(table.titles))]


def _is_pts(path: Path) -> bool:
    """Return whether `path` has the suffix .pts."""
    return path.suffix.lower() == ".pts"

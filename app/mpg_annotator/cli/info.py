"""`mpg info`: describing scans from their headers and first points."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mpg.errors import ScanError
from mpg.scans import ScanHeader, describe_crs_conflict, read_header
from mpg.scans.header import CLASS_FIELD, COLOUR_ROLES
from mpg.scans.statistics import describe_inferred_frame


def print_scan_info(
    paths: Sequence[Path], *, as_json: bool, columns: tuple[str, ...] | None = None
) -> bool:
    """Print each scan's header, or its read error to stderr. Return whether all were readable."""
    headers = []
    for path in paths:
        try:
            headers.append(read_header(path, columns))
        except ScanError as error:
            print(error, file=sys.stderr)
    if as_json:
        print(json.dumps([_serialise_header(header) for header in headers], indent=2))
    elif headers:
        print("\n\n".join(map(_format_header, headers)))
        if len(headers) > 1:
            point_count = sum(header.point_count for header in headers)
            print(f"\n{len(headers)} scans, {point_count:,} points")
    if conflict := describe_crs_conflict(headers):
        print(conflict, file=sys.stderr)
    return len(headers) == len(paths)


def _get_field_roles(header: ScanHeader) -> dict[str, str]:
    """Return the role of each field that has one, by field name."""
    colour_roles = COLOUR_ROLES if header.has_roles(*COLOUR_ROLES) else ()
    roles = ["x", "y", "z", *colour_roles, "intensity", CLASS_FIELD]
    return {name: role for role in roles if (name := header.find_field(role))}


def _serialise_header(header: ScanHeader) -> dict[str, Any]:
    """Return the entry that `--json` prints for one scan."""
    return {
        "path": str(header.path),
        "name": header.path.name,
        "format": header.format,
        "variant": header.variant,
        "points": header.point_count,
        "crs": header.crs_name,
        "unit": header.unit.name if header.unit else None,
        "inferred_unit": describe_inferred_frame(header),
        "fields": header.fields,
        "roles": _get_field_roles(header),
        "columns": header.column_roles,
    }


def _format_header(header: ScanHeader) -> str:
    """Return the lines of text that describe one scan."""
    declared_unit = header.unit.name if header.unit else "not stated, so taken as metres"
    rows = {
        "format": f"{header.format} ({header.variant})",
        "points": f"{header.point_count:,}",
        "CRS": header.crs_name or "none",
        "unit": describe_inferred_frame(header) or declared_unit,
        "fields": ", ".join(header.fields),
        "roles": ", ".join(f"{role} = {name}" for name, role in _get_field_roles(header).items()),
    }
    if header.column_roles:
        rows["columns"] = ",".join(header.column_roles)
    return "\n".join([str(header.path), *(f"  {name:7} {text}" for name, text in rows.items())])

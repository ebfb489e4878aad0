"""The roles that the columns of a text scan can have, and the `--columns` syntax."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from mpg.errors import ScanError

KEEP, SKIP = "keep", "skip"
ROLE_DESCRIPTIONS = {
    "x": "X (easting)",
    "y": "Y (northing)",
    "z": "Z (height)",
    "lon": "Longitude (degrees)",
    "lat": "Latitude (degrees)",
    "r": "Red",
    "g": "Green",
    "b": "Blue",
    "intensity": "Intensity",
    "class": "Class",
    KEEP: "Keep (exported only)",
    SKIP: "Skip (not read)",
}
# The role under which `ScanHeader.find_field` finds the field of each column role.
FIELD_ROLES = {
    "x": "x",
    "y": "y",
    "z": "z",
    "lon": "x",
    "lat": "y",
    "r": "red",
    "g": "green",
    "b": "blue",
    "intensity": "intensity",
    "class": "classification",
}
ROLE_ALIASES = {
    "longitude": "lon",
    "latitude": "lat",
    "red": "r",
    "green": "g",
    "blue": "b",
    "i": "intensity",
    "classification": "class",
    "label": "class",
    "_": SKIP,
    "-": SKIP,
}
# Stored instead of roles for the scans of a version 1 project, whose labels and models refer to
# the roles that version 1 inferred. They are resolved on reading, as a scan may be offline.
VERSION_1_COLUMNS = ("version-1",)


@dataclass(frozen=True)
class ColumnPreview:
    """Holds the data for assigning roles. Each tuple except `rows` has one element per column."""

    titles: tuple[str, ...]  # from the header line, or "" without one
    rows: tuple[tuple[str, ...], ...]  # the cells of the first data rows
    ranges: tuple[tuple[float, float] | None, ...]  # of sampled rows; None for a non-numeric column
    roles: tuple[str, ...]  # the roles in use, or a suggestion if `ambiguity` is set
    ambiguity: str | None  # why the roles cannot be inferred


def parse_columns(text: str) -> tuple[str, ...]:
    """Return the validated roles in a `--columns` value such as "skip,x,y,z,r,g,b,class"."""
    names = re.split(r"\s*[,;]\s*|\s+", text.strip().lower())
    roles = tuple(ROLE_ALIASES.get(name, name) for name in names)
    validate_columns(roles)
    return roles


def validate_columns(roles: Sequence[str]) -> None:
    """Raise ScanError unless `roles` is a complete and consistent assignment."""
    prefix = f"The column roles '{','.join(roles)}'"
    for role in roles:
        if role not in ROLE_DESCRIPTIONS:
            raise ScanError(
                f"{prefix} include the unknown role '{role}'. "
                f"Choose from: {', '.join(ROLE_DESCRIPTIONS)}."
            )
        if role in FIELD_ROLES and roles.count(role) > 1:
            raise ScanError(f"{prefix} repeat '{role}'. Assign it to one column only.")
    if {"x", "y", "z", "lon", "lat"}.intersection(roles) not in (set("xyz"), {"lon", "lat", "z"}):
        raise ScanError(f"{prefix} must include either x, y and z, or lon, lat and z.")
    if 0 < len(set("rgb").intersection(roles)) < 3:
        raise ScanError(f"{prefix} must include all of r, g and b, or none of them.")

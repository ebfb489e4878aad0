"""Column roles, units and field names from the header line of a text scan."""

import re
from collections.abc import Sequence

from mpg.scans.columns import FIELD_ROLES, KEEP
from mpg.scans.header import (
    FIELD_ALIASES,
    FOOT,
    METRE,
    US_SURVEY_FOOT,
    Unit,
    find_field,
    make_unique_name,
    normalise_field_name,
)

UNIT_PATTERN = re.compile(r" *(\(.*?\)|\[.*?\])")  # in a column's title
AXIS_AFFIXES = re.compile(r"^(?:point|position|pos|coord)(?=[xyz]$)|(?<=^[xyz])coord(?:inate)?$")
# The titles of each role, normalised and in order of preference.
ROLE_TITLES = {
    **{role: FIELD_ALIASES[field_role] for role, field_role in FIELD_ROLES.items()},
    "z": (*FIELD_ALIASES["z"], "elev", "altitude", "alt", "ellipsoidalheight"),
    "lon": ("longitude", "lon", "long", "lng"),
    "lat": ("latitude", "lat"),
}
# A field named "classification" would be taken to hold ASPRS codes.
DEFAULT_NAMES = FIELD_ROLES | {"class": "class"}
LENGTH_UNITS = {
    spelling: unit
    for unit, spellings in (
        (METRE, ("m", "metre", "metres", "meter", "meters")),
        (("centimetre", 0.01), ("cm",)),
        (("millimetre", 0.001), ("mm",)),
        (FOOT, ("ft", "foot", "feet")),
        (US_SURVEY_FOOT, ("usft", "ftus")),
    )
    for spelling in spellings
}


def normalise_title(title: str) -> str:
    """Return `title` without its unit, letter case, punctuation or a prefix such as "Point"."""
    return AXIS_AFFIXES.sub("", normalise_field_name(UNIT_PATTERN.sub("", title)))


def match_titles(titles: Sequence[str]) -> list[str]:
    """Return the role that each title names. The coordinates may be incomplete."""
    normalised = [normalise_title(title) for title in titles]
    indices = {}
    for role, spellings in ROLE_TITLES.items():
        if matches := [normalised.index(name) for name in spellings if name in normalised]:
            indices[role] = matches[0]
    is_geographic = {"lon", "lat"} <= indices.keys() and not {"x", "y"} <= indices.keys()
    unused_roles = {"x", "y"} if is_geographic else {"lon", "lat"}
    if not set("rgb") <= indices.keys():
        unused_roles |= set("rgb")
    if "intensity" in indices and normalised[indices["intensity"]] == "i":
        # Beside "j", or before the coordinates, "i" is an index.
        is_index = "j" in normalised or indices["intensity"] < indices.get("z", 0)
        unused_roles |= {"intensity"} if is_index else set()
    role_by_index = {index: role for role, index in indices.items() if role not in unused_roles}
    return [role_by_index.get(index, KEEP) for index in range(len(titles))]


def has_coordinates(roles: Sequence[str]) -> bool:
    """Return whether `roles` provides all three axes."""
    return set("xyz") <= {FIELD_ROLES.get(role) for role in roles}


def parse_unit(titles: Sequence[str], roles: Sequence[str]) -> Unit | None:
    """Return the unit that the roles or titles such as "X (ft)" state, if any."""
    units = {
        role: LENGTH_UNITS.get(normalise_field_name(match[1]))
        for title, role in zip(titles, roles)
        if (match := UNIT_PATTERN.search(title))
    }
    horizontal, vertical = units.get("x"), units.get("z")
    if "lon" in roles:
        return Unit("degree", None, vertical[1] if vertical else 1.0)
    return Unit(*horizontal, (vertical or horizontal)[1]) if horizontal else None


def build_field_names(titles: Sequence[str], roles: Sequence[str]) -> tuple[str, ...]:
    """Return unique names by which `find_field` resolves each role to its column and no other."""
    bare_titles = [UNIT_PATTERN.sub("", title) for title in titles]
    assigned_names = {
        index: title if find_field([title], FIELD_ROLES[role]) else DEFAULT_NAMES[role]
        for index, (title, role) in enumerate(zip(bare_titles, roles))
        if role in FIELD_ROLES
    }
    names = dict(assigned_names)
    for index, title in enumerate(bare_titles):
        if index not in assigned_names:
            shadows_role = any(
                find_field([title, *assigned_names.values()], role) == title
                for role in FIELD_ROLES.values()
            )
            default_name = f"column_{index + 1}"
            name = f"{default_name}_{title}" if shadows_role else title or default_name
            names[index] = make_unique_name(name, names.values(), f"{default_name}_")
    return tuple(names[index] for index in range(len(titles)))

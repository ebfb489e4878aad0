"""Format-independent scan metadata, field roles, and the errors that all readers share."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, count
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from mpg.errors import ScanError

MAX_POINTS = 500_000_000
MAX_COORDINATE = 1e15  # A larger magnitude is a no-data value.
MAX_DISTANCE_METRES = 1e7  # from a scan's centre; no coordinate system extends further
MAX_HEADER_BYTES = 1_000_000  # of a PLY or PCD file
CHUNK_POINTS = 500_000
COLOUR_ROLES = ("red", "green", "blue")
CLASS_FIELD, ORIGINAL_CLASS_FIELD = "classification", "original_classification"
EXPORT_SIGNATURE = "MPG Annotator"  # marks the fields that an export adds

# Each linear unit is a name and a length in metres.
METRE, FOOT, US_SURVEY_FOOT = ("metre", 1.0), ("foot", 0.3048), ("US survey foot", 1200 / 3937)

FieldArrays = dict[str, np.ndarray]  # columns by name

# The names that programs use for each role, normalised and in order of preference.
FIELD_ALIASES = {
    "x": ("x", "easting", "east", "e"),
    "y": ("y", "northing", "north", "n"),
    "z": ("z", "elevation", "height", "h"),
    "red": ("red", "r", "diffusered", "colorred", "rf"),
    "green": ("green", "g", "diffusegreen", "colorgreen", "gf"),
    "blue": ("blue", "b", "diffuseblue", "colorblue", "bf"),
    "intensity": ("intensity", "reflectance", "reflectivity", "amplitude", "remission", "i"),
    "classification": ("classification", "class", "label", "labels", "semantic", "semclass"),
}


class Chunk(Protocol):
    """A chunk is a batch of consecutive points, with one array per name in `ScanHeader.fields`."""

    def __getitem__(self, name: str, /) -> Any: ...


@dataclass(frozen=True)
class Unit:
    """Defines the horizontal and vertical unit of a file's coordinates."""

    name: str
    metres: float | None  # None for degrees of longitude and latitude
    vertical_metres: float


@dataclass(frozen=True)
class ScanHeader:
    """Holds the metadata of a scan that is available without decoding its points."""

    path: Path
    format: str  # LAS, LAZ, COPC, PLY, E57, PCD, PTX or text
    variant: str  # such as "1.4, point format 7"
    point_count: int
    fields: tuple[str, ...]
    crs_name: str | None = None
    crs_wkt: str | None = None
    unit: Unit | None = None  # None if the file declares none; metres are then assumed
    added_fields: tuple[str, ...] = ()  # the fields that an earlier export added
    # Strings, lists and faces, which only a copy in the same format preserves.
    unread_fields: tuple[str, ...] = ()
    column_roles: tuple[str, ...] | None = None  # of every column of a text scan, as in --columns

    @property
    def is_las(self) -> bool:
        return self.format in ("LAS", "LAZ", "COPC")

    @property
    def kept_fields(self) -> tuple[str, ...]:
        """The source fields that an export preserves: all but the class and `added_fields`."""
        class_fields = (name for name in self.fields if normalise_field_name(name) == CLASS_FIELD)
        replaced_fields = (*self.added_fields, next(class_fields, None))
        return tuple(name for name in self.fields if name not in replaced_fields)

    @property
    def original_class_field(self) -> str | None:
        """The name of the field with the scan's classes from before any export, or None."""
        if self.added_fields:
            return next(
                (name for name in self.added_fields if name.endswith(ORIGINAL_CLASS_FIELD)), None
            )
        return self.find_field(CLASS_FIELD)

    def find_field(self, role: str) -> str | None:
        """Return the file's field name for a `role` such as "intensity", or None."""
        return find_field(self.fields, role)

    def get_field_name(self, role: str) -> str:
        """Return the file's field name for `role`, or `role` itself if no field matches."""
        return self.find_field(role) or role

    def has_roles(self, *roles: str) -> bool:
        """Return whether the file has a field for each of `roles`."""
        return all(self.find_field(role) for role in roles)

    def get_column(self, chunk: Chunk, role: str) -> np.ndarray:
        """Return the values in `chunk` of the field that has `role`."""
        return np.asarray(chunk[self.get_field_name(role)])

    def stack_columns(self, chunk: Chunk, roles: Iterable[str], dtype: type) -> np.ndarray:
        """Return the values of `roles` in `chunk` as a (roles, points) array of `dtype`."""
        return np.stack(
            [self.get_column(chunk, role) for role in roles], dtype=dtype, casting="unsafe"
        )


@lru_cache(maxsize=1024)
def normalise_field_name(name: str) -> str:
    """Return `name` in lower case, without punctuation or CloudCompare's "scalar_" prefix."""
    return re.sub(r"^scalar_|[\W_]", "", name.lower())


def find_field(fields: Iterable[str], role: str) -> str | None:
    """Return the name in `fields` that best matches `role` or one of its aliases, or None."""
    field_by_alias = {normalise_field_name(name): name for name in reversed(list(fields))}
    aliases = FIELD_ALIASES.get(role, (normalise_field_name(role),))
    return next((field_by_alias[name] for name in aliases if name in field_by_alias), None)


def make_unique_name(
    name: str, used_names: Iterable[str], prefix: str, max_bytes: int = 255
) -> str:
    """Return a variant of `name` that is not in `used_names`, ignoring letter case.

    It tries `name`, then prepends `prefix`, then adds a number, truncating each to `max_bytes`.
    """
    lowercase_names = {used_name.lower() for used_name in used_names}
    numbered_names = (f"{prefix}{number}_{name}" for number in count(2))
    candidates = chain([name, prefix + name], numbered_names)
    truncated = (candidate.encode()[:max_bytes].decode(errors="ignore") for candidate in candidates)
    return next(candidate for candidate in truncated if candidate.lower() not in lowercase_names)


def format_station_count(station_count: int) -> str:
    """Return the `ScanHeader.variant` of a format that stores one scan per scanner position."""
    return "1 station" if station_count == 1 else f"{station_count} stations"


def check_point_count(path: Path, point_count: int) -> None:
    """Raise ScanError unless `point_count` is between 1 and `MAX_POINTS`."""
    if point_count <= 0:
        raise ScanError(f"{path.name} holds no points. Check the export that created it.")
    if point_count > MAX_POINTS:
        raise ScanError(
            f"{path.name} declares {point_count:,} points, above the limit of "
            f"{MAX_POINTS:,} per scan. Split it into tiles or, if that is wrong, export it again."
        )


def create_truncation_error(path: Path, found_count: int, declared_count: int) -> ScanError:
    """Return the error for a file that contains fewer points than its header declares."""
    return ScanError(
        f"{path.name} ends after {found_count:,} of its {declared_count:,} points. "
        "Copy or export it again."
    )


def create_corruption_error(path: Path, cause: object) -> ScanError:
    """Return the error for a corrupt file. `cause` completes the message as a clause."""
    return ScanError(f"{path.name} is damaged: {cause}. Copy or export it again.")


def create_format_error(path: Path, format_name: str) -> ScanError:
    """Return the error for content that is not `format_name`, given with its article ("a PLY")."""
    return ScanError(
        f"{path.name} is not {format_name} file. Check its suffix, or export it again."
    )

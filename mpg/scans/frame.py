"""Conversion between a file's coordinates and local coordinates in metres with z up."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from mpg.errors import ScanError
from mpg.scans.geodetic import create_utm_transformer, find_utm_zone
from mpg.scans.header import Unit

# Proper rotations (no reflections) that map each up axis to z.
UP_AXIS_ROTATIONS = {
    "x": np.array([[0.0, 1, 0], [0, 0, 1], [1, 0, 0]]),
    "y": np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]]),
    "z": np.eye(3),
}


@dataclass(frozen=True)
class ReadOptions:
    """Overrides the up axis, the unit or the column roles with which a scan is read."""

    up_axis: Literal["x", "y", "z"] = "z"
    metres_per_unit: float | None = None  # None selects the file's unit, or metres without one
    columns: tuple[str, ...] | None = None  # the role of each column of a text scan

    def __post_init__(self) -> None:
        if self.columns is not None:  # JSON stores a list, which is not hashable
            object.__setattr__(self, "columns", tuple(self.columns))
        if self.up_axis not in UP_AXIS_ROTATIONS:
            raise ScanError(f"The up axis must be x, y or z; got {self.up_axis!r}.")
        if self.metres_per_unit is not None and not 0 < self.metres_per_unit < np.inf:
            raise ScanError(
                f"The unit must be a finite length above 0 metres; got {self.metres_per_unit}."
            )

    def to_json(self) -> dict[str, Any]:
        """Return the stored form. Job hashes cover it, so "columns" is absent unless it is set."""
        stored: dict[str, Any] = {"up_axis": self.up_axis, "metres_per_unit": self.metres_per_unit}
        return stored if self.columns is None else stored | {"columns": list(self.columns)}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "ReadOptions":
        """Create the options from the output of `to_json`. Missing keys take their defaults."""
        return cls(stored.get("up_axis", "z"), stored.get("metres_per_unit"), stored.get("columns"))


@dataclass(frozen=True, eq=False)
class Frame:
    """Maps file coordinates to metres from `origin`, which keeps them precise in float32.

    The origin is also in metres with z up, so `a.origin - b.origin` is the offset of two scans.
    """

    origin: np.ndarray
    metres_per_unit: tuple[float, float, float] = (1.0, 1.0, 1.0)
    up_axis: str = "z"
    utm_zone: int | None = None  # Set unless `source` is "cartesian".
    source: Literal["cartesian", "longitude_latitude", "latitude_longitude", "geocentric"] = (
        "cartesian"
    )

    @classmethod
    def from_centre(
        cls,
        centre: np.ndarray,
        unit: Unit | None,
        orientation: ReadOptions,
        *,
        is_geocentric: bool = False,
    ) -> "Frame":
        """Create the frame whose origin is `centre` (file coordinates), rounded to a metre."""
        horizontal_scale = vertical_scale = orientation.metres_per_unit or 1.0
        is_geographic = False
        if unit and orientation.metres_per_unit is None:
            horizontal_scale, vertical_scale = unit.metres or 1.0, unit.vertical_metres
            is_geographic = unit.metres is None
        frame = cls(
            np.zeros(3), (horizontal_scale, horizontal_scale, vertical_scale), orientation.up_axis
        )
        if is_geocentric:
            longitude = np.degrees(np.arctan2(centre[1], centre[0]))
            frame = replace(frame, utm_zone=find_utm_zone(longitude), source="geocentric")
        elif is_geographic and abs(centre[1]) > 90:
            frame = replace(frame, utm_zone=find_utm_zone(centre[1]), source="latitude_longitude")
        elif is_geographic:
            frame = replace(frame, utm_zone=find_utm_zone(centre[0]), source="longitude_latitude")
        return replace(frame, origin=frame.to_local(centre).round())

    @property
    def is_geographic(self) -> bool:
        """Whether the file's x and y are degrees."""
        return self.source in ("longitude_latitude", "latitude_longitude")

    def to_local(self, file_xyz: ArrayLike) -> np.ndarray:
        """Convert (..., 3) file coordinates to float64 local coordinates in metres."""
        xyz = self._project(np.asarray(file_xyz, np.float64) * self.metres_per_unit, "FORWARD")
        if self.up_axis != "z":
            xyz = xyz @ UP_AXIS_ROTATIONS[self.up_axis].T
        xyz -= self.origin
        return xyz

    def to_file(self, local_xyz: ArrayLike) -> np.ndarray:
        """Convert (..., 3) local coordinates in metres to float64 file coordinates."""
        xyz = (np.asarray(local_xyz, np.float64) + self.origin) @ UP_AXIS_ROTATIONS[self.up_axis]
        return self._project(xyz, "INVERSE") / self.metres_per_unit

    def _project(self, xyz: np.ndarray, direction: str) -> np.ndarray:
        """Project `xyz` to UTM ("FORWARD") or from it ("INVERSE"), if `utm_zone` is set."""
        if self.utm_zone is None:
            return xyz
        transformer = create_utm_transformer(self.utm_zone, self.source)
        return np.stack(transformer.transform(*np.moveaxis(xyz, -1, 0), direction=direction), -1)

"""The E57 reader, which concatenates a file's stations and applies the pose of each."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from pye57 import ScanHeader as Station
from pye57 import libe57
from pyproj import CRS
from scipy.spatial.transform import Rotation

from mpg.scans.colours import infer_colour_scale
from mpg.scans.header import (
    CHUNK_POINTS,
    MAX_COORDINATE,
    ScanHeader,
    Unit,
    create_corruption_error,
    create_format_error,
    format_station_count,
)
from mpg.scans.las.geo_keys import parse_crs

CARTESIAN_FIELDS = ("cartesianX", "cartesianY", "cartesianZ")
SPHERICAL_FIELDS = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")
INVALID_STATE_FIELDS = ("cartesianInvalidState", "sphericalInvalidState")
COLOUR_FIELDS = {"colorRed": "red", "colorGreen": "green", "colorBlue": "blue"}
RETURN_FIELDS = {"returnIndex": "return_number", "returnCount": "number_of_returns"}
FIELD_RENAMES = COLOUR_FIELDS | RETURN_FIELDS
STANDARD_COLOUR_LIMITS = [{(0, 1)}, {(0, 255)}, {(0, 65535)}]
RAW_INTENSITY = "raw_intensity"  # the file's values, where `intensity` is rescaled
NUMERIC_NODE_TYPES = (libe57.FloatNode, libe57.IntegerNode, libe57.ScaledIntegerNode)

Limits = tuple[float, float]  # minimum and maximum


def read_header(path: Path) -> ScanHeader:
    """Return the metadata of an E57 file, with the fields of all its stations."""
    with closing(_open_image(path)) as image:
        stations, crs = _list_stations(image), _read_crs(image.root())
        fields = [
            "x",
            "y",
            "z",
            *_map_attribute_names(stations).values(),
            "withheld",
            "point_source_id",
        ]
        return ScanHeader(
            path,
            "E57",
            format_station_count(len(stations)),
            sum(station.point_count for station in stations),
            (*fields, RAW_INTENSITY) if _needs_intensity_rescaling(stations) else tuple(fields),
            crs.name if crs else None,
            crs.to_wkt() if crs else None,
            Unit("metre", 1.0, 1.0),
        )


def read_chunks(path: Path, chunk_size: int) -> Iterator[dict[str, np.ndarray]]:
    """Yield chunks of at most `chunk_size` posed points, with colour and intensity rescaled."""
    with closing(_open_image(path)) as image:
        stations = _list_stations(image)
        attributes = _map_attribute_names(stations)
        rescalings = _plan_rescalings(image, stations)
        for station_number, station in enumerate(stations, start=1):
            rotation, translation = _read_pose(station)
            for source_columns in _read_station(image, station, chunk_size):
                xyz = rotation @ _to_cartesian(source_columns) + translation[:, None]
                zeros = np.zeros(xyz.shape[1])
                invalid = source_columns.get(
                    INVALID_STATE_FIELDS[0], source_columns.get(INVALID_STATE_FIELDS[1], zeros)
                )
                raw_intensity = source_columns.get("intensity", zeros)
                for name, (limits, target_limits) in rescalings[station_number - 1].items():
                    source_columns[name] = np.interp(source_columns[name], limits, target_limits)
                source_columns["returnIndex"] = (
                    source_columns.get("returnIndex", zeros) + 1
                )  # E57 counts from 0
                source_columns.setdefault("returnCount", zeros + 1)
                yield {
                    **dict(zip("xyz", xyz)),
                    **{
                        field_name: source_columns.get(source_name, zeros)
                        for source_name, field_name in attributes.items()
                    },
                    "withheld": (invalid != 0).astype(np.uint8),
                    "point_source_id": np.full(len(zeros), station_number, np.uint16),
                    RAW_INTENSITY: raw_intensity,
                }


def _plan_rescalings(image: Any, stations: list[Station]) -> list[dict[str, tuple[Limits, Limits]]]:
    """Return each station's source and target limits, for the fields that need a common scale."""
    rescalings: list[dict[str, tuple[Limits, Limits]]] = [{} for _ in stations]
    names = ["intensity"] if _needs_intensity_rescaling(stations) else []
    colour_limits = set().union(*(_collect_limits(stations, name) for name in COLOUR_FIELDS))
    if colour_limits not in [{None}, *STANDARD_COLOUR_LIMITS]:
        names += COLOUR_FIELDS
    for name in names:
        limits = {
            index: _read_limits(station, name) or _measure_limits(image, station, name)
            for index, station in enumerate(stations)
            if _has_values(station, name)
        }
        widest = max(limits.values(), key=lambda pair: pair[1] - pair[0], default=(0.0, 1.0))
        for index, station_limits in limits.items():
            rescalings[index][name] = station_limits, (0, 1) if name in COLOUR_FIELDS else widest
    return rescalings


def _needs_intensity_rescaling(stations: list[Station]) -> bool:
    """Return whether the stations declare different intensity limits."""
    return len(_collect_limits(stations, "intensity")) > 1


def _collect_limits(stations: list[Station], name: str) -> set[Limits | None]:
    """Return the distinct limits of field `name` over `stations`; None stands for undeclared."""
    return {_read_limits(station, name) for station in stations if _has_values(station, name)}


def _has_values(station: Station, name: str) -> bool:
    """Return whether `station` has points and a numeric field `name`."""
    return bool(station.point_count) and name in _list_numeric_fields(station)


def _read_limits(station: Station, name: str) -> Limits | None:
    """Return a field's declared limits, or else the range of an integer field of up to 16 bits."""
    group = "colorLimits" if name in COLOUR_FIELDS else "intensityLimits"
    paths = [f"{group}/{name}{end}" for end in ("Minimum", "Maximum")]
    if all(map(station.node.isDefined, paths)):
        low, high = (
            node.scaledValue() if isinstance(node, libe57.ScaledIntegerNode) else node.value()
            for node in (station.node[path] for path in paths)
        )
        if 0 < high - low < MAX_COORDINATE:
            return float(low), float(high)
    field = libe57.StructureNode(station.points.prototype())[name]
    if isinstance(field, libe57.IntegerNode) and 0 < field.maximum() - field.minimum() < 2**16:
        return float(field.minimum()), float(field.maximum())
    return None


def _measure_limits(image: Any, station: Station, name: str) -> Limits:
    """Return limits for a station that declares none, from its values."""
    names = [
        field_name for field_name in COLOUR_FIELDS if field_name in _list_numeric_fields(station)
    ]
    extremes = [
        extreme(np.nan_to_num(source_columns[field_name], posinf=0, neginf=0))
        for source_columns in _read_station(image, station, CHUNK_POINTS)
        for field_name in (names if name in COLOUR_FIELDS else [name])
        for extreme in (np.min, np.max)
    ]
    if name in COLOUR_FIELDS:
        return 0, infer_colour_scale(np.dtype(float), max(extremes))
    return min(extremes), max(extremes)


def _open_image(path: Path) -> Any:
    """Open `path` as a libe57 ImageFile. Raise ScanError if it is not E57 or is truncated."""
    with path.open("rb") as file:
        prefix = file.read(24)
    if not prefix.startswith(b"ASTM-E57"):
        raise create_format_error(path, "an E57")
    if len(prefix) < 24 or int.from_bytes(prefix[16:], "little") > path.stat().st_size:
        raise create_corruption_error(path, "it is shorter than its header declares")
    return libe57.ImageFile(str(path), "r")


def _read_crs(root: Any) -> CRS | None:
    """Return the declared CRS, or None unless its unit is the metre, which E57 always uses."""
    if not root.isDefined("coordinateMetadata"):
        return None
    crs = parse_crs(root["coordinateMetadata"].value())
    return crs if crs and all(axis.unit_name == "metre" for axis in crs.axis_info) else None


def _list_stations(image: Any) -> list[Station]:
    """Return the header of each scan in the file's data3D vector."""
    return [Station(node) for node in image.root()["data3D"]]


def _read_pose(station: Station) -> tuple[np.ndarray, np.ndarray]:
    """Return the station's (3, 3) rotation matrix and (3,) translation.

    Components are read by name: pye57 reads them in file order, which E57 does not specify.
    """

    def read_component(name: str, default: float = 0.0) -> float:
        """Return the value at `name` in the pose, or `default` if it is undefined."""
        path = f"pose/{name}"
        return float(station.node[path].value()) if station.node.isDefined(path) else default

    quaternion = [
        *(read_component(f"rotation/{axis}") for axis in "xyz"),
        read_component("rotation/w", 1),
    ]
    rotation = Rotation.from_quat(quaternion).as_matrix() if any(quaternion) else np.eye(3)
    return rotation, np.array([read_component(f"translation/{axis}") for axis in "xyz"])


def _list_numeric_fields(station: Station) -> list[str]:
    """Return the names of the station's float, integer and scaled-integer point fields."""
    prototype = libe57.StructureNode(station.points.prototype())
    return [
        name for name in station.point_fields if isinstance(prototype[name], NUMERIC_NODE_TYPES)
    ]


def _map_attribute_names(stations: list[Station]) -> dict[str, str]:
    """Map the E57 name of each non-coordinate field of `stations` to its `ScanHeader` name."""
    return {
        name: FIELD_RENAMES.get(name, name.rpartition(":")[2])
        for station in stations
        for name in _list_numeric_fields(station)
        if name not in (*CARTESIAN_FIELDS, *SPHERICAL_FIELDS, *INVALID_STATE_FIELDS)
    }


def _read_station(image: Any, station: Station, chunk_size: int) -> Iterator[dict[str, np.ndarray]]:
    """Yield the station's numeric fields as float64 arrays of at most `chunk_size` points."""
    capacity = min(station.point_count, chunk_size)
    if not capacity:
        return
    columns = {name: np.empty(capacity) for name in _list_numeric_fields(station)}
    buffers = libe57.VectorSourceDestBuffer()
    for name, column in columns.items():
        buffers.append(libe57.SourceDestBuffer(image, name, column, capacity, True, True))
    with closing(station.points.reader(buffers)) as reader:
        while count := reader.read():
            yield {name: column[:count].copy() for name, column in columns.items()}


def _to_cartesian(source_columns: dict[str, np.ndarray]) -> np.ndarray:
    """Return (3, N) coordinates from the Cartesian or else the spherical `source_columns`."""
    if CARTESIAN_FIELDS[0] in source_columns:
        return np.stack([source_columns[name] for name in CARTESIAN_FIELDS])
    distance, azimuth, elevation = (source_columns[name] for name in SPHERICAL_FIELDS)
    cos_elevation = np.cos(elevation)
    return distance * np.stack(
        [cos_elevation * np.cos(azimuth), cos_elevation * np.sin(azimuth), np.sin(elevation)]
    )

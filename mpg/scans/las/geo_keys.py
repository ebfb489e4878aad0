"""GeoTIFF keys, in which LAS before 1.4 stores its CRS (OGC 19-008r4)."""

from contextlib import suppress
from functools import lru_cache

import numpy as np
from pyproj import CRS
from pyproj.crs import CoordinateOperation, ProjectedCRS
from pyproj.database import get_units_map
from pyproj.exceptions import CRSError

from mpg.scans.header import FOOT, METRE, US_SURVEY_FOOT
from mpg.scans.las.layout import LasLayout

DIRECTORY, DOUBLES = ("LASF_Projection", 34735), ("LASF_Projection", 34736)
MODEL_TYPE, GEOGRAPHIC_CRS, DATUM = 1024, 2048, 2050
PROJECTED_CRS, PROJECTION, METHOD, LINEAR_UNIT = 3072, 3074, 3075, 3076
VERTICAL_CRS, VERTICAL_DATUM, VERTICAL_UNIT = 4096, 4098, 4099
PROJECTED_MODEL, USER_DEFINED = 1, 32767
UNITS = {9001: METRE, 9002: FOOT, 9003: US_SURVEY_FOOT}
# A custom projection's method and parameters, by their PROJ names.
METHODS = {1: "tmerc", 8: "lcc", 9: "lcc", 11: "aea"}
PARAMETERS = {
    3078: "lat_1", 3079: "lat_2", 3080: "lon_0", 3081: "lat_0", 3082: "x_0", 3083: "y_0",
    3084: "lon_0", 3085: "lat_0", 3086: "x_0", 3087: "y_0", 3088: "lon_0", 3089: "lat_0",
    3092: "k_0",
}  # fmt: skip

GeoKeys = dict[int, float]


def read_geo_keys(layout: LasLayout) -> GeoKeys:
    """Return the file's GeoTIFF keys that have a single numeric value, by key id."""
    directory, doubles = (
        vlr.data if (vlr := layout.find_vlr(key)) else b"" for key in (DIRECTORY, DOUBLES)
    )
    rows = np.frombuffer(directory, "<u2", len(directory) // 8 * 4).reshape(-1, 4)[1:].tolist()
    double_values = np.frombuffer(doubles, "<f8", len(doubles) // 8).tolist()
    return {
        key: double_values[value] if location else value
        for key, location, _, value in rows
        if location == 0 or (location == DOUBLES[1] and value < len(double_values))
    }


def get_unit(keys: GeoKeys, key: int) -> tuple[str, float] | None:
    """Return the name and length in metres of the unit that `key` declares, or None."""
    return _load_linear_units().get(int(keys[key])) if key in keys else None


@lru_cache
def _load_linear_units() -> dict[int, tuple[str, float]]:
    """Return EPSG's linear units by code. `UNITS` has factors that the database rounds."""
    units = get_units_map("EPSG", "linear").values()
    return {int(unit.code): (unit.name, unit.conv_factor) for unit in units} | UNITS


def build_horizontal_crs(keys: GeoKeys) -> CRS | None:
    """Return the horizontal CRS of `keys`."""
    horizontal = geographic = parse_crs(f"EPSG:{keys.get(GEOGRAPHIC_CRS)}")
    if PROJECTED_CRS in keys or keys.get(MODEL_TYPE) == PROJECTED_MODEL:
        horizontal = parse_crs(f"EPSG:{keys.get(PROJECTED_CRS)}") or _build_custom_crs(
            keys, geographic
        )
        horizontal = horizontal and convert_unit(horizontal, get_unit(keys, LINEAR_UNIT))
    return horizontal


@lru_cache
def parse_crs(text: str) -> CRS | None:
    """Parse WKT or an authority code, and return None if `text` is empty or invalid."""
    try:
        return CRS(text) if text else None
    except CRSError:
        return None


def _build_custom_crs(keys: GeoKeys, geographic: CRS | None) -> CRS | None:
    """Build a user-defined projected CRS from `keys`, or return None if it is unsupported."""
    # EPSG numbers a datum 2000 above the geographic CRS that is based on it.
    geographic = geographic or parse_crs(f"EPSG:{keys.get(DATUM, 0) - 2000}")
    if geographic is None or not geographic.is_geographic:
        return None
    conversion: CoordinateOperation | None
    with suppress(CRSError, KeyError):
        if keys.get(PROJECTION, USER_DEFINED) != USER_DEFINED:
            conversion = CoordinateOperation.from_epsg(int(keys[PROJECTION]))
        else:
            metres = (get_unit(keys, LINEAR_UNIT) or METRE)[1]
            parameters = {
                name: keys[key] * (metres if name in ("x_0", "y_0") else 1)
                for key, name in PARAMETERS.items()
                if key in keys
            }
            method = METHODS[int(keys[METHOD])]
            parameters = {"lat_1": parameters.get("lat_0", 0)} | parameters
            conversion = CRS({"proj": method, **parameters}).coordinate_operation
        name = f"{geographic.name} / custom projection"
        return ProjectedCRS(conversion, name, geodetic_crs=geographic)
    return None


def convert_unit(crs: CRS, unit: tuple[str, float] | None) -> CRS:
    """Return `crs` with its axes in `unit`. Files often pair a metric CRS with a unit of feet."""
    definition = crs.to_json_dict()
    if unit is None or "coordinate_system" not in definition or crs.is_geographic:
        return crs
    if np.isclose(crs.axis_info[0].unit_conversion_factor, unit[1], rtol=1e-9, atol=0):
        return crs
    definition.pop("id", None)
    definition["name"] += f" ({unit[0]})"
    for axis in definition["coordinate_system"]["axis"]:
        axis["unit"] = {"type": "LinearUnit", "name": unit[0], "conversion_factor": unit[1]}
    return CRS.from_json_dict(definition)

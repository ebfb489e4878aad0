"""The vertical CRS that GeoTIFF keys describe: by an EPSG CRS, a datum, an ellipsoid or a unit."""

from contextlib import suppress
from functools import lru_cache

from pyproj import CRS
from pyproj.crs import CompoundCRS, Datum, Ellipsoid, VerticalCRS
from pyproj.exceptions import CRSError

from mpg.scans.las.geo_keys import (
    LINEAR_UNIT,
    USER_DEFINED,
    VERTICAL_CRS,
    VERTICAL_DATUM,
    VERTICAL_UNIT,
    GeoKeys,
    convert_unit,
    get_unit,
    parse_crs,
)

UNKNOWN = "unknown"  # the name of a CRS that states nothing but its unit
# GeoTIFF 1.0, section 6.3.4.1, lists ellipsoids as vertical systems, 2000 below their EPSG codes.
ELLIPSOID_CODES, ELLIPSOID_CODE_OFFSET = range(5001, 5034), 2000
# It also lists these datums, for each of which EPSG has a CRS of heights in metres.
CRS_BY_DATUM = {5101: 5701, 5102: 7968, 5103: 5703, 5104: 5736, 5105: 5705, 5106: 5611}


def add_vertical_crs(horizontal: CRS, keys: GeoKeys) -> CRS:
    """Return `horizontal` combined with the vertical CRS of `keys`, unless it has three axes."""
    if len(horizontal.axis_info) != 2:
        return horizontal
    axis = horizontal.axis_info[0]
    default_unit = (
        None if horizontal.is_geographic else (axis.unit_name, axis.unit_conversion_factor)
    )
    if (vertical := _build_vertical_crs(keys, default_unit)) is None:
        return horizontal
    is_unnamed = vertical.name.startswith(UNKNOWN) or horizontal.name == UNKNOWN
    name = horizontal.name if is_unnamed else f"{horizontal.name} + {vertical.name}"
    with suppress(CRSError):
        return CompoundCRS(name, [horizontal, vertical])
    return horizontal


def build_local_crs(keys: GeoKeys) -> CRS | None:
    """Return the units and vertical CRS of `keys` that have no horizontal CRS."""
    if unit := get_unit(keys, LINEAR_UNIT):
        return add_vertical_crs(CRS(f'LOCAL_CS["{UNKNOWN}",UNIT["{unit[0]}",{unit[1]!r}]]'), keys)
    return _build_vertical_crs(keys, None)


def list_untranslated_keys(keys: GeoKeys) -> list[str]:
    """Describe each vertical key whose value is no known code."""
    crs = _find_epsg_crs(keys) or _find_datum_crs(keys)
    lookups = {
        VERTICAL_CRS: crs,
        VERTICAL_DATUM: crs,
        VERTICAL_UNIT: get_unit(keys, VERTICAL_UNIT),
    }
    return [
        f"key {key} = {keys[key]}" for key, found in lookups.items() if keys.get(key) and not found
    ]


def _build_vertical_crs(keys: GeoKeys, default_unit: tuple[str, float] | None) -> CRS | None:
    """Return the vertical CRS of `keys`, or None.

    `default_unit` applies to a datum or an ellipsoid, which has no unit of its own.
    """
    unit = get_unit(keys, VERTICAL_UNIT)
    if crs := _find_epsg_crs(keys):
        return convert_unit(crs, unit)
    if crs := _find_datum_crs(keys):
        return convert_unit(crs, unit or default_unit)
    return convert_unit(_build_named_crs(UNKNOWN), unit) if unit else None


def _find_epsg_crs(keys: GeoKeys) -> CRS | None:
    """Return the vertical CRS whose EPSG code is in `keys`, or None."""
    crs = parse_crs(f"EPSG:{keys[VERTICAL_CRS]}") if VERTICAL_CRS in keys else None
    return crs if crs and crs.is_vertical and not crs.is_compound else None


def _find_datum_crs(keys: GeoKeys) -> CRS | None:
    """Return a vertical CRS for the datum or ellipsoid code in `keys`, or None."""
    codes = (int(keys.get(key, 0)) for key in (VERTICAL_CRS, VERTICAL_DATUM))
    found = (_build_datum_crs(code) for code in codes if 0 < code < USER_DEFINED)
    return next(filter(None, found), None)


@lru_cache
def _build_datum_crs(code: int) -> CRS | None:
    """Return heights in metres above the ellipsoid or the vertical datum with this `code`."""
    with suppress(CRSError):
        if code in ELLIPSOID_CODES:
            ellipsoid = Ellipsoid.from_epsg(code + ELLIPSOID_CODE_OFFSET)
            return _build_named_crs(f"{ellipsoid.name} ellipsoid")
        if code in CRS_BY_DATUM:
            return CRS.from_epsg(CRS_BY_DATUM[code])
        datum = Datum.from_epsg(code)
        if "Vertical" in datum.type_name:
            return CRS(VerticalCRS(f"{datum.name} height", datum))
    return None


def _build_named_crs(name: str) -> CRS:
    """Create a vertical CRS in metres whose datum is defined only by `name`."""
    return CRS(f'VERT_CS["{name}",VERT_DATUM["{name}",2005],UNIT["metre",1],AXIS["Up",UP]]')

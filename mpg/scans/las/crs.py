"""The coordinate system and unit of a LAS file, from its WKT or its GeoTIFF keys."""

from contextlib import suppress

import numpy as np
from pyproj import CRS
from pyproj.exceptions import CRSError

from mpg.scans.header import Unit
from mpg.scans.las import geo_keys, vertical
from mpg.scans.las.layout import LasLayout, Vlr
from mpg.scans.las.strings import decode_string

WKT = ("LASF_Projection", 2112)
WKT_ENCODING_BIT = 0x10  # in the global encoding
LIBLAS_WKT = ("liblas", 2112)


def read_crs(layout: LasLayout) -> tuple[CRS | None, Unit | None]:
    """Return the file's CRS and unit. An invalid record counts as absent, and gives None."""
    keys = geo_keys.read_geo_keys(layout)
    crs = _combine_records(layout, keys)
    axes = crs.axis_info if crs else []
    units = {axis.direction: (axis.unit_name, axis.unit_conversion_factor) for axis in axes}
    vertical_unit = units.pop("up", None) or units.pop("down", None)
    vertical_unit = vertical_unit or geo_keys.get_unit(keys, geo_keys.VERTICAL_UNIT)
    if crs and crs.is_geographic:
        if (np.abs(layout.header["highs_and_lows"][:2]) <= [[360], [90]]).all():
            return crs, Unit("degree", None, vertical_unit[1] if vertical_unit else 1.0)
        units = {}
    horizontal_unit = next(iter(units.values()), None) or geo_keys.get_unit(
        keys, geo_keys.LINEAR_UNIT
    )
    if crs and crs.geodetic_crs is None and (len(axes) < 2 or crs.name == vertical.UNKNOWN):
        crs = None  # It states units or a height datum, but does not locate the scan.
    if horizontal_unit is None:
        return crs, None
    _, vertical_metres = vertical_unit or horizontal_unit
    return crs, Unit(*horizontal_unit, vertical_metres)


def build_upgraded_wkt(layout: LasLayout) -> str | None:
    """Return the WKT for an upgrade to LAS 1.4, or None if the file's own records suffice.

    Once the WKT bit is set, the WKT is the whole CRS, so it must hold all that the keys did.
    """
    keys = geo_keys.read_geo_keys(layout)
    crs = _combine_records(layout, keys)
    if crs is None and not has_crs_keys(layout):
        crs = vertical.build_local_crs(keys)
    return crs.to_wkt() if crs and crs != _read_wkt_crs(layout, WKT) else None


def _combine_records(layout: LasLayout, keys: geo_keys.GeoKeys) -> CRS | None:
    """Return the CRS of the best record, with the vertical CRS of `keys` if it has none."""
    crs = (
        _read_wkt_crs(layout, WKT)
        or geo_keys.build_horizontal_crs(keys)
        or _read_wkt_crs(layout, LIBLAS_WKT)
    )
    return crs and vertical.add_vertical_crs(crs, keys)


def has_crs_keys(layout: LasLayout) -> bool:
    """Return whether GeoTIFF keys declare a projected CRS, even one that cannot be translated."""
    return bool(geo_keys.read_geo_keys(layout).keys() & {geo_keys.PROJECTED_CRS, geo_keys.METHOD})


def create_wkt_record(wkt: str) -> Vlr:
    """Create the CRS record: in WKT 1, as LAS 1.4 requires, unless that cannot express `wkt`."""
    with suppress(CRSError):
        wkt = CRS(wkt).to_wkt("WKT1_GDAL")
    return Vlr(WKT, wkt.encode() + b"\0", b"OGC coordinate system WKT")


def _read_wkt_crs(layout: LasLayout, key: tuple[str, int]) -> CRS | None:
    """Return the CRS in the last WKT record with `key`, which supersedes earlier ones, or None."""
    *_, data = b"", *layout.get_record_data(key)
    return geo_keys.parse_crs(decode_string(data))

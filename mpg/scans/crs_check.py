"""A check that the scans of a project share one coordinate reference system (CRS)."""

from collections.abc import Iterable

from mpg.scans.header import ScanHeader


def describe_crs_conflict(headers: Iterable[ScanHeader]) -> str | None:
    """Return a warning if two of `headers` declare different horizontal CRSs, else None."""
    header_by_wkt = {header.crs_wkt: header for header in reversed(list(headers)) if header.crs_wkt}
    if len(header_by_wkt) < 2:
        return None

    from pyproj import CRS

    # One CRS has many WKT representations, and only some of them include a vertical CRS.
    systems = [(CRS(wkt).to_2d(), header) for wkt, header in header_by_wkt.items()]
    *others, (first_crs, first_header) = systems
    for crs, header in others:
        if not crs.equals(first_crs, ignore_axis_order=True) and crs.name != first_crs.name:
            return (
                f"{first_header.path.name} is in {first_crs.name}, but {header.path.name} is in "
                f"{crs.name}. They can be labelled together, but will not line up on screen."
            )
    return None

"""Recognition of longitude/latitude and earth-centred coordinates, and their projection to UTM."""

from functools import cache
from typing import Any, Literal

import numpy as np

EQUATORIAL_RADIUS, POLAR_RADIUS = 6_378_137.0, 6_356_752.3  # WGS 84, in metres
SURFACE_HEIGHT_RANGE = (-1_000.0, 9_000.0)  # metres above the ellipsoid
MAX_ELEVATION = 15_000.0  # a larger z is not an elevation, in metres or in feet

MIN_POINT_COUNT = 20  # fewer distinct points are no evidence of a unit
MAX_TESTED_POINTS = 5_000
# The height of a scan divided by its width. Degrees multiply this ratio by about 100,000.
TERRAIN_ASPECT_RATIO, AMBIGUOUS_ASPECT_RATIO, EVIDENT_ASPECT_RATIO = 10, 100, 1_000
MAX_WIDTH_DEGREES = 2.0
SITE_WIDTH_DEGREES = 0.01  # about 1 km, or 1 cm if the unit were metres
MAX_TERRAIN_ROUGHNESS = 0.05  # the height step between neighbours, as a fraction of the height

HorizontalUnit = Literal["linear", "degrees", "ambiguous"]


def classify_horizontal_unit(xyz: np.ndarray) -> HorizontalUnit:
    """Classify x and y of (N, 3) distinct points as degrees, a linear unit or ambiguous."""
    if len(xyz) < MIN_POINT_COUNT:
        return "linear"
    low, high = np.percentile(xyz, (1, 99), axis=0)
    width, height = float((high - low)[:2].max()), float((high - low)[2])
    smaller, larger = np.sort(np.maximum(np.abs(low), np.abs(high))[:2])
    # A local system has its origin at the object, whereas 0 E, 0 N is in the ocean.
    if not (0 < width < MAX_WIDTH_DEGREES and smaller <= 90 and 10 * width < larger <= 360):
        return "linear"
    if height > EVIDENT_ASPECT_RATIO * width:
        return "degrees"
    if width < SITE_WIDTH_DEGREES and larger > 1_000 * width:
        return "degrees"  # as metres, an object under 1 cm at over 1,000 widths from the origin
    if height > TERRAIN_ASPECT_RATIO * width and _is_height_field(xyz, height):
        return "degrees"
    return "ambiguous" if height > AMBIGUOUS_ASPECT_RATIO * width else "linear"


def is_on_ellipsoid(position: np.ndarray) -> bool:
    """Return whether `position`, in metres, can only be an earth-centred point on the ground."""
    radii = np.array([EQUATORIAL_RADIUS, EQUATORIAL_RADIUS, POLAR_RADIUS])
    height = (np.linalg.norm(position / radii) - 1) * EQUATORIAL_RADIUS
    lowest, highest = SURFACE_HEIGHT_RANGE
    return bool(lowest < height < highest and abs(position[2]) > MAX_ELEVATION)


@cache
def is_geocentric_crs(wkt: str) -> bool:
    """Return whether `wkt` describes an earth-centred, earth-fixed CRS."""
    from pyproj import CRS

    return bool(CRS(wkt).is_geocentric)


def find_utm_zone(longitude: float) -> int:
    """Return the UTM zone, from 1 to 60, that contains `longitude` in degrees."""
    return int((longitude + 180) // 6) % 60 + 1


@cache
def create_utm_transformer(zone: int, source: str) -> Any:
    """Return a pyproj Transformer from a `Frame.source` to easting, northing and height."""
    from pyproj import Transformer

    to_radians = "+step +proj=unitconvert +xy_in=deg +xy_out=rad"
    first_steps = {
        "longitude_latitude": to_radians,
        "latitude_longitude": f"+step +proj=axisswap +order=2,1 {to_radians}",
        "geocentric": "+step +inv +proj=cart",
    }
    return Transformer.from_pipeline(
        f"+proj=pipeline +ellps=WGS84 {first_steps[source]} +step +proj=utm +zone={zone}"
    )


def _is_height_field(xyz: np.ndarray, height: float) -> bool:
    """Return whether z is a function of x and y, as on terrain but not on a pole or in a shaft."""
    from scipy.spatial import cKDTree

    query_points = xyz[:: len(xyz) // MAX_TESTED_POINTS + 1]
    _, neighbours = cKDTree(xyz[:, :2]).query(query_points[:, :2], 8)
    height_steps = np.ptp(xyz[neighbours, 2], axis=1)
    minor_variance, major_variance = np.linalg.eigvalsh(np.cov(xyz[:, :2].T))
    is_areal = minor_variance > 0.05 * major_variance  # unlike a leaning pole
    return bool(is_areal and np.median(height_steps) < MAX_TERRAIN_ROUGHNESS * height)

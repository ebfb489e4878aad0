"""Whole-file statistics that determine a scan's frame, extent and colour depth."""

from contextlib import closing
from functools import cached_property

import numpy as np

from mpg.arrays import find_first_indices
from mpg.errors import ScanError
from mpg.scans.formats import read_chunks
from mpg.scans.frame import Frame, ReadOptions
from mpg.scans.geodetic import (
    HorizontalUnit,
    classify_horizontal_unit,
    is_geocentric_crs,
    is_on_ellipsoid,
)
from mpg.scans.header import COLOUR_ROLES, MAX_COORDINATE, Chunk, ScanHeader, Unit

SAMPLE_POINTS = 100_000
# A point is outside the core if a gap separates it from the rest and its group is small or remote.
GAP_RATIO = 10
MIN_OUTLIER_METRES = 100.0
REMOTE_DISTANCE_METRES = 100_000.0
MAX_OUTLIER_FRACTION = 0.01
COLOUR_QUANTILE = 0.95  # brighter points do not determine the colour depth
DEGREES = Unit("degree", None, 1.0)
OPTIONAL_ROLES = {
    "rgb": COLOUR_ROLES,
    "intensity": ("intensity",),
    "returns": ("return_number", "number_of_returns"),
}


class ScanStatistics:
    """Accumulates the extremes and an evenly spaced sample of a scan's channels, chunk by chunk.

    Estimates are cached, so add every chunk before requesting one.
    """

    def __init__(self, point_count: int) -> None:
        self._sample_stride = max(1, point_count // SAMPLE_POINTS)
        self._samples: dict[str, list[np.ndarray]] = {}
        self._extremes: dict[str, list[np.ndarray]] = {}

    def add_chunk(self, chunk: dict[str, np.ndarray]) -> None:
        """Add a chunk of (channels, points) arrays, as returned by `read_channels`."""
        sampled_indices = np.flatnonzero(chunk["usable"])[:: self._sample_stride]
        for name in {"xyz", "intensity"} & chunk.keys():
            self._samples.setdefault(name, []).append(chunk[name][:, sampled_indices])
        if "rgb" in chunk:
            brightness = chunk["rgb"].max(axis=0)
            self._samples.setdefault("rgb", []).append(
                brightness[brightness > 0][:: self._sample_stride]
            )
        for name in chunk.keys() - {"xyz", "usable"}:
            self._extremes.setdefault(name, []).extend([chunk[name].min(1), chunk[name].max(1)])

    def is_empty(self) -> bool:
        """Return whether no usable point has been added."""
        return not any(sample.size for sample in self._samples["xyz"])

    def has_variation(self, name: str) -> bool:
        """Return whether channel `name` is present and differs between points."""
        extremes = self._extremes.get(name, [])
        return any((extreme != extremes[0]).any() for extreme in extremes)

    def get_maximum(self, name: str) -> float:
        """Return the largest value of channel `name`."""
        return float(np.max(self._extremes[name]))

    def estimate_colour_maximum(self) -> float:
        """Return the highest colour value apart from outliers, or 0 if every point is black."""
        brightness = np.concatenate(self._samples.get("rgb", [[]])).astype(float)
        if not brightness.size:
            return 0.0
        return float(np.quantile(brightness, COLOUR_QUANTILE, method="higher"))

    def estimate_intensity_range(self) -> tuple[float, float]:
        """Return the 1st and 99th percentile of intensity, or (0, 1) if it does not vary."""
        if not self.has_variation("intensity"):
            return 0.0, 1.0
        low, high = np.percentile(np.hstack(self._samples["intensity"]).astype(float), [1, 99])
        if low == high:
            low, high = np.min(self._extremes["intensity"]), self.get_maximum("intensity")
        return float(low), float(high)

    def estimate_centre(self) -> np.ndarray:
        """Return the (3,) per-axis median of the sampled positions, in file coordinates."""
        return np.quantile(self._distinct_positions, 0.5, axis=0, method="higher")

    def infer_unit(self, declared_unit: Unit | None) -> Unit | None:
        """Return `declared_unit` if set, else `DEGREES` if x and y are degrees, else None."""
        return declared_unit or (DEGREES if self._horizontal_unit == "degrees" else None)

    @cached_property
    def _horizontal_unit(self) -> HorizontalUnit:
        """The unit of x and y, classified from the sampled positions."""
        return classify_horizontal_unit(self._distinct_positions)

    def is_geocentric(self, header: ScanHeader, orientation: ReadOptions) -> bool:
        """Return whether the CRS or, without one, the position is earth-centred."""
        if orientation.up_axis != "z":
            return False
        if header.crs_wkt:
            return is_geocentric_crs(header.crs_wkt)
        return orientation.metres_per_unit is None and is_on_ellipsoid(self.estimate_centre())

    def create_frame(self, header: ScanHeader, orientation: ReadOptions) -> Frame:
        """Return the scan's frame. Raise ScanError if its unit may be either degrees or metres."""
        unit = header.unit
        if unit is None and orientation.metres_per_unit is None and orientation.up_axis == "z":
            unit = self.infer_unit(None)
            if unit is None and self._horizontal_unit == "ambiguous":
                width, depth, height = np.ptp(self._distinct_positions, axis=0)
                raise ScanError(
                    f"{header.path.name} declares no unit, and its x and y may be degrees or "
                    f"metres: they span {width:.3g} by {depth:.3g}, and z spans {height:.3g}. For "
                    "metres, set the scan's unit (--unit 1). For degrees, export it with its CRS, "
                    "or as text with columns named longitude and latitude."
                )
        is_geocentric = self.is_geocentric(header, orientation)
        return Frame.from_centre(
            self.estimate_centre(), unit, orientation, is_geocentric=is_geocentric
        )

    def estimate_median_radius(self, frame: Frame) -> float:
        """Return the points' median Chebyshev distance from the origin of `frame`, in metres."""
        return float(np.median(self._compute_radii(frame)))

    def estimate_core_radius(self, frame: Frame) -> float:
        """Return the Chebyshev distance from the origin, in metres, that separates outliers."""
        radii = np.sort(self._compute_radii(frame))
        gap_limits = np.maximum(radii * GAP_RATIO, MIN_OUTLIER_METRES)
        next_radii = np.append(radii[1:], np.inf)
        outer_counts = np.arange(len(radii))[::-1]  # the number of points beyond each radius
        has_gap = ~(next_radii <= gap_limits)
        is_small_group = outer_counts <= len(radii) * MAX_OUTLIER_FRACTION
        is_remote_group = (next_radii > REMOTE_DISTANCE_METRES) & (outer_counts <= len(radii) / 2)
        is_boundary = (has_gap & (is_small_group | is_remote_group)) | (outer_counts == 0)
        return float(gap_limits[is_boundary.argmax()])

    def _compute_radii(self, frame: Frame) -> np.ndarray:
        """Return each sampled position's Chebyshev distance from the origin, in metres."""
        return np.asarray(np.abs(frame.to_local(self._distinct_positions)).max(axis=1))

    @cached_property
    def _distinct_positions(self) -> np.ndarray:
        """Return the (N, 3) sampled positions in file coordinates, without duplicates.

        Millions of failed returns may share one position, which would bias the statistics.
        """
        xyz = np.hstack(self._samples["xyz"])
        position_keys = xyz[0] + xyz[1] * np.e + xyz[2] * np.pi
        return xyz.take(find_first_indices(position_keys), axis=1).T


def compute_usable_mask(header: ScanHeader, chunk: Chunk, xyz: np.ndarray) -> np.ndarray:
    """Return the (N,) mask of points that have valid (3, N) `xyz` and are not withheld."""
    is_valid = np.asarray((np.abs(xyz) < MAX_COORDINATE).all(axis=0))
    if header.has_roles("withheld"):
        is_valid &= header.get_column(chunk, "withheld") == 0
    return is_valid


def read_channels(header: ScanHeader, chunk: Chunk) -> dict[str, np.ndarray]:
    """Return "xyz", "usable" and the available `OPTIONAL_ROLES` of `chunk`.

    The mask is (points,). The other arrays are (channels, points), which is the faster layout.
    """
    xyz = header.stack_columns(chunk, "xyz", np.float64)
    channels = {"xyz": xyz, "usable": compute_usable_mask(header, chunk, xyz)}
    for name, roles in OPTIONAL_ROLES.items():
        if header.has_roles(*roles):
            values = np.stack([header.get_column(chunk, role) for role in roles])
            channels[name] = np.nan_to_num(values, copy=False, posinf=0, neginf=0)
    return channels


def describe_inferred_frame(header: ScanHeader) -> str | None:
    """Describe a scan without a CRS whose first points are geocentric or degrees, else None."""
    if header.crs_wkt:
        return None
    statistics = ScanStatistics(SAMPLE_POINTS)
    try:
        with closing(read_chunks(header, SAMPLE_POINTS)) as chunks:
            statistics.add_chunk(read_channels(header, next(chunks)[1]))
    except ScanError:  # Corrupt point data is reported when the scan is decoded.
        return None
    if statistics.is_empty():
        return None
    if statistics.is_geocentric(header, ReadOptions()):
        return "metre, earth-centred (inferred from the coordinates)"
    if statistics.infer_unit(header.unit) != header.unit:
        return "degrees of longitude and latitude (inferred from the coordinates)"
    return None

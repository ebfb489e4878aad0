"""The elevation of a wall: its images, outline, objects and areas."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from mpg.geometry.orthoimage import NO_POINT, WallRaster, close_mask, render_walls
from mpg.geometry.outlines import trace_outlines
from mpg.geometry.walls import Wall
from mpg.project import NO_CLASS, ScanEntry, Scheme, Snapshot
from mpg.scans import Scan
from mpg.workflows.learning.resolution import measure_scan
from mpg.workflows.objects import ScanObject
from mpg.workflows.objects.classes import is_opening

UNCLASSIFIED_COLOUR = (128, 128, 128)
OUTLINE_CLOSING = 0.6  # metres: a narrower notch in the edge of a wall is a shadow of the scan
OUTLINE_TOLERANCE = 0.12  # metres
MIN_PART_FRACTION = 0.05  # of the largest part of a wall
# A plane under both limits is no wall, but the side of a stair or a car, or a row of reveals.
MIN_WALL_AREA_FRACTION = 0.25  # of the area of the scan's largest wall
MIN_WALL_CLASS_FRACTION = 0.3  # of its classified pixels, with the largest wall's main class


@dataclass(frozen=True, eq=False)
class Elevation:
    """Holds one wall's (H, W) raster of points and classes, and the objects on it."""

    entry: ScanEntry
    scan: Scan
    wall_number: int  # from 1, in the scan
    raster: WallRaster
    point_indices: np.ndarray  # `NO_POINT` where nothing was scanned
    scanned_class_ids: np.ndarray
    objects: Sequence[ScanObject]
    openings: Sequence[ScanObject]  # those of `objects` that are windows, doors and the like

    @cached_property
    def class_ids(self) -> np.ndarray:
        """The (H, W) classes. An opening also covers its unscanned parts, such as clear glass."""
        image = Image.new("I", self.raster.shape[::-1], NO_CLASS)
        for scan_object in self.openings:
            corners = self.raster.to_pixels(scan_object.outline) - 0.5
            ImageDraw.Draw(image).polygon(corners.ravel().tolist(), fill=scan_object.class_id)
        return np.where(self.point_indices == NO_POINT, np.asarray(image), self.scanned_class_ids)

    @cached_property
    def _wall_mask(self) -> np.ndarray:
        """The (H, W) pixels inside the wall's outline, including openings and scan shadows."""
        is_covered = (self.point_indices != NO_POINT) | (self.class_ids != NO_CLASS)
        mask = close_mask(is_covered, OUTLINE_CLOSING / 2 / self.raster.pixel_size)
        mask = ndimage.binary_fill_holes(mask)
        parts, _ = ndimage.label(mask)
        sizes = np.bincount(parts[mask], minlength=1)
        return mask & (sizes >= MIN_PART_FRACTION * sizes.max())[parts]

    @property
    def outlines(self) -> list[np.ndarray]:
        """The (K, 2) outline of each part of the wall, in the coordinates of object outlines."""
        tolerance = max(OUTLINE_TOLERANCE / self.raster.pixel_size, 1.5)
        return list(map(self.raster.to_positions, trace_outlines(self._wall_mask, tolerance)))

    @property
    def size(self) -> tuple[float, float]:
        """The width and height in metres of the rectangle around the wall's outlines."""
        columns, rows = (np.flatnonzero(self._wall_mask.any(axis=axis)) for axis in (0, 1))
        width, height = (np.ptp(run) + 1 if len(run) else 0 for run in (columns, rows))
        return float(width * self.raster.pixel_size), float(height * self.raster.pixel_size)

    @cached_property
    def gross_area(self) -> float:
        """The square metres inside the wall's outlines."""
        return np.count_nonzero(self._wall_mask) * self.raster.pixel_size**2

    @property
    def classified_fraction(self) -> float:
        """The fraction of the scanned pixels that have a class."""
        scanned_count = int(np.count_nonzero(self.point_indices != NO_POINT))
        return int(np.count_nonzero(self.scanned_class_ids)) / max(scanned_count, 1)

    def measure_class_areas(self) -> dict[int, float]:
        """Return the square metres of each class id in the outlines; `NO_CLASS` has the rest."""
        counts = np.bincount(self.class_ids[self._wall_mask]).tolist()
        pixel_area = self.raster.pixel_size**2
        return {class_id: count * pixel_area for class_id, count in enumerate(counts) if count}

    def render_classes(self, scheme: Scheme) -> Image.Image:
        """Return an RGBA image in the class colours, transparent where nothing is known."""
        is_known = (self.point_indices != NO_POINT) | (self.class_ids != NO_CLASS)
        return _create_image(build_palette(scheme)[self.class_ids], is_known)

    def render_colours(self) -> Image.Image:
        """Return an RGBA image in the scan's colour, or else its intensity, or else its depth."""
        scan, points = self.scan, self.point_indices
        if scan.rgb is not None:
            return _create_image(scan.rgb[points], points != NO_POINT)
        if scan.intensity is not None:
            values, value_range = scan.intensity[points], scan.intensity_range
        else:
            values = self.raster.wall.project_points(scan.xyz[points.ravel()])[1]
            values, value_range = values.reshape(points.shape), (-0.4, 0.4)
        grey = np.interp(values, value_range, (30, 245)).astype(np.uint8)
        return _create_image(np.dstack([grey] * 3), points != NO_POINT)


def iter_elevations(
    snapshot: Snapshot, walls: Mapping[int, list[Wall]], objects: Sequence[ScanObject]
) -> Iterator[Elevation]:
    """Yield the elevation of each of `walls`, which are by scan id, with its `objects`.

    Small planes that the labels show not to be walls are skipped. The others keep their numbers.
    """
    opening_ids = {row.id for row in snapshot.scheme if is_opening(row.name)}
    objects_by_wall = defaultdict(list)
    for scan_object in objects:
        objects_by_wall[scan_object.scan_id, scan_object.wall_index].append(scan_object)
    for entry in (entry for entry in snapshot.scans if walls.get(entry.id)):
        scan, labeller = snapshot.paths.open_scan(entry), snapshot.create_labeller(entry)
        spacing = measure_scan(snapshot.paths, entry).spacing
        for index, (raster, points) in enumerate(render_walls(scan, walls[entry.id], spacing)):
            class_ids = np.full(raster.shape, NO_CLASS, np.uint16)
            is_scanned = points != NO_POINT
            class_ids[is_scanned] = labeller(points[is_scanned]).class_id
            wall_objects = objects_by_wall[entry.id, index]
            openings = [other for other in wall_objects if other.class_id in opening_ids]
            elevation = Elevation(
                entry, scan, index + 1, raster, points, class_ids, wall_objects, openings
            )
            if index == 0:
                largest = elevation
            if not _is_false_wall(elevation, largest):
                yield elevation


def _is_false_wall(elevation: Elevation, largest: Elevation) -> bool:
    """Return whether `elevation` is small, and has little of the `largest` wall's main class."""
    class_ids, largest_ids = (
        item.scanned_class_ids[item.scanned_class_ids != NO_CLASS] for item in (elevation, largest)
    )
    if not (len(class_ids) and len(largest_ids)):
        return False
    main_fraction = np.mean(class_ids == np.bincount(largest_ids).argmax())
    is_small = elevation.gross_area < MIN_WALL_AREA_FRACTION * largest.gross_area
    return bool(is_small and main_fraction < MIN_WALL_CLASS_FRACTION)


def build_palette(scheme: Scheme) -> np.ndarray:
    """Return a uint8 table from class ids to RGB, with grey for `NO_CLASS`."""
    palette = np.full((scheme.last_id + 1, 3), UNCLASSIFIED_COLOUR, np.uint8)
    for label_class in scheme:
        palette[label_class.id] = label_class.rgb
    return palette


def _create_image(rgb: np.ndarray, is_opaque: np.ndarray) -> Image.Image:
    """Return an RGBA image of the (H, W, 3) uint8 `rgb`, with transparent pixels set to zero."""
    rgba = np.dstack([rgb, np.full(is_opaque.shape, 255, np.uint8)])
    return Image.fromarray(rgba * is_opaque[..., None])

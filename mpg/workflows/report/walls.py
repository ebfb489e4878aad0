"""The report's quantities and images of each wall."""

import io
from collections import Counter
from collections.abc import Sequence

import numpy as np
from PIL import Image
from scipy.spatial import cKDTree

from mpg.geometry.walls import Wall
from mpg.progress import Listener, Progress
from mpg.project import NO_CLASS, Scheme, Snapshot
from mpg.scans.colours import estimate_gamma
from mpg.scans.frame import Frame
from mpg.workflows.delivery.elevation import Elevation, iter_elevations
from mpg.workflows.objects import find_objects
from mpg.workflows.objects.classes import include_openings, is_window
from mpg.workflows.report.data import ReportData
from mpg.workflows.walls import load_project_walls

MAX_SHOWN_WALLS = 60
MAX_IMAGE_SIZE = (2000, 900)  # width and height in pixels
MIN_CLASSIFIED_FRACTION = 0.9  # of a wall's scanned area; with less, openings may be missing
MAX_DUPLICATE_DISTANCE = 0.5  # metres between the planes of one wall in two scans
MIN_DUPLICATE_COSINE = 0.95  # of the angle between their normals

WallImages = dict[str, bytes]  # WebP data by title


def summarise_walls(
    snapshot: Snapshot, listener: Listener
) -> tuple[list[ReportData], dict[int, WallImages]]:
    """Return the quantities of every wall, and the largest walls' images by index in that list."""
    snapshot = include_openings(snapshot)
    walls_by_scan = load_project_walls(snapshot, listener)
    objects = find_objects(snapshot, listener=listener).objects
    wall_count = sum(map(len, walls_by_scan.values()))
    walls: list[ReportData] = []
    images: dict[int, WallImages] = {}
    placements = []
    for done_count, elevation in enumerate(iter_elevations(snapshot, walls_by_scan, objects), 1):
        if elevation.gross_area:
            walls.append(_measure_wall(elevation, snapshot.scheme))
            placements.append((elevation.entry.id, elevation.raster.wall, elevation.scan.frame))
            by_area = sorted([*images, len(walls) - 1], key=lambda index: -walls[index]["area"])
            images = {
                index: images.get(index) or _encode_images(elevation, snapshot.scheme)
                for index in by_area[:MAX_SHOWN_WALLS]
            }
        listener(Progress("Measuring the walls", done_count, wall_count))
    listener(Progress("Measuring the walls", 1, 1))
    for wall, is_overlapping in zip(walls, _find_overlapping_walls(placements)):
        wall["overlaps_another_scan"] = is_overlapping
    return walls, images


def compute_wall_totals(walls: Sequence[ReportData]) -> ReportData:
    """Return the total area, opening count and window-to-wall ratio of the summaries `walls`.

    The ratio is that of the walls that have one.
    """
    rated_walls = [wall for wall in walls if wall["window_area"] is not None]
    rated_area = sum(wall["area"] for wall in rated_walls)
    window_area = sum(wall["window_area"] for wall in rated_walls)
    opening_counts = [wall["openings"] for wall in walls if wall["openings"] is not None]
    return {
        "area": sum(wall["area"] for wall in walls),
        "openings": sum(opening_counts) if opening_counts else None,
        "window_to_wall_ratio": window_area / rated_area if rated_walls else None,
    }


def list_wall_caveats(walls: Sequence[ReportData]) -> list[str]:
    """Return a sentence for each limitation of the totals of the summaries `walls`."""
    caveats = []
    if count := sum(wall["openings"] is None for wall in walls):
        caveats.append(
            f"The opening count and the window-to-wall ratio omit {count:,} of the "
            f"{len(walls):,} walls, where less than {MIN_CLASSIFIED_FRACTION:.0%} has a class."
        )
    if count := sum(wall["overlaps_another_scan"] for wall in walls):
        caveats.append(
            f"{count:,} walls overlap a wall of another scan. If those scans share a coordinate "
            "system, the totals count the common area and its openings more than once."
        )
    return caveats


def _find_overlapping_walls(placements: Sequence[tuple[int, Wall, Frame]]) -> list[bool]:
    """Return for each (scan id, wall, frame) whether it overlaps a wall of another scan.

    Two walls overlap if they face the same way, and one contains the other's centre.
    """
    is_overlapping = [False] * len(placements)
    centres = np.reshape(
        [
            frame.origin + np.append(wall.centre, (wall.bottom + wall.top) / 2)
            for _, wall, frame in placements
        ],
        (-1, 3),
    )
    tree = cKDTree(centres[:, :2])
    for index, (scan_id, wall, _) in enumerate(placements):
        for other_index in tree.query_ball_point(centres[index, :2], wall.width / 2):
            other_scan_id, other, _ = placements[other_index]
            offset = centres[other_index] - centres[index]
            if (
                other_scan_id != scan_id
                and np.dot(wall.normal, other.normal) > MIN_DUPLICATE_COSINE
                and abs(offset[:2] @ wall.normal) < MAX_DUPLICATE_DISTANCE
                and abs(offset[2]) < (wall.top - wall.bottom) / 2
            ):
                is_overlapping[index] = is_overlapping[other_index] = True
    return is_overlapping


def _measure_wall(elevation: Elevation, scheme: Scheme) -> ReportData:
    """Return a wall's lengths, areas and counts. Lists follow the order of `scheme`."""
    (width, height), areas = elevation.size, elevation.measure_class_areas()
    counts = Counter(scan_object.class_id for scan_object in elevation.objects)
    window_ids = {label_class.id for label_class in scheme if is_window(label_class.name)}
    window_area = sum(other.area for other in elevation.objects if other.class_id in window_ids)
    is_classified = elevation.classified_fraction >= MIN_CLASSIFIED_FRACTION
    has_ratio = is_classified and window_ids
    return {
        "scan": elevation.entry.name,
        "wall": elevation.wall_number,
        "width": width,
        "height": height,
        "area": elevation.gross_area,
        "class_areas": [areas.get(label_class.id, 0.0) for label_class in scheme],
        "unknown_area": areas.get(NO_CLASS, 0.0),
        "class_objects": [counts[label_class.id] for label_class in scheme],
        "openings": len(elevation.openings) if is_classified else None,
        "window_area": window_area if has_ratio else None,
        "window_to_wall_ratio": window_area / elevation.gross_area if has_ratio else None,
    }


def _encode_images(elevation: Elevation, scheme: Scheme) -> WallImages:
    """Return the wall's two images, reduced to `MAX_IMAGE_SIZE`."""
    images = {
        "as scanned": _brighten_image(elevation.render_colours()),
        "by class": elevation.render_classes(scheme),
    }
    encoded = {}
    for title, image in images.items():
        image.thumbnail(MAX_IMAGE_SIZE, Image.Resampling.BOX)
        image.save(file := io.BytesIO(), "WEBP", quality=85, method=2)
        encoded[title] = file.getvalue()
    return encoded


def _brighten_image(image: Image.Image) -> Image.Image:
    """Return the RGBA `image`, with a gamma correction if its opaque pixels are underexposed."""
    rgba = np.asarray(image)
    if not len(opaque_pixels := rgba[rgba[..., 3] > 0]):
        return image
    table = 255.5 * np.linspace(0, 1, 256) ** estimate_gamma(opaque_pixels[:, :3])
    return image.point([*table.astype(int).tolist() * 3, *range(256)])

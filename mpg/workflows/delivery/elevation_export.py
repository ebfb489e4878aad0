"""Exporting each wall as two orthoimages with world files, a DXF drawing and a row of a table."""

from pathlib import Path

import numpy as np

from mpg.atomic import write_atomically
from mpg.errors import ExportError, translate_write_errors
from mpg.progress import Listener, Progress, ignore_event
from mpg.project import Scheme, Snapshot
from mpg.tables import write_csv
from mpg.workflows.delivery.dxf import write_dxf
from mpg.workflows.delivery.elevation import Elevation, iter_elevations
from mpg.workflows.export.output_paths import check_output_paths, check_overwrites, get_output_names
from mpg.workflows.objects import find_objects
from mpg.workflows.walls import load_project_walls

TABLE_FILE_NAME = "walls.csv"
TABLE_COLUMNS = (
    *("scan", "wall", "drawing", "width", "height", "area", "pixel_size"),
    *(f"{corner}_{axis}" for corner in ("top_left", "top_right", "bottom_left") for axis in "xyz"),
)
FILE_ENDINGS = (".dxf", "_colour.png", "_colour.pgw", "_classes.png", "_classes.pgw")


def export_elevations(
    snapshot: Snapshot,
    out: Path | str,
    *,
    overwrite: bool = False,
    listener: Listener = ignore_event,
) -> list[Path]:
    """Write the elevations of all walls to the directory `out`, and return the written files.

    An unreadable scan is skipped with a notice. Raises ExportError if no scan has a wall.
    """
    out, sources = Path(out), [entry.path for entry in snapshot.scans]
    check_output_paths(out, [out / TABLE_FILE_NAME], sources)
    check_overwrites([out / TABLE_FILE_NAME], overwrite=overwrite)
    walls = load_project_walls(snapshot, listener)
    stems = {
        (entry.id, number): out / f"{Path(name).stem}_wall{number}"
        for entry, name in zip(snapshot.scans, get_output_names(sources, "ply"))
        for number in range(1, len(walls.get(entry.id, ())) + 1)
    }
    if not stems:
        for entry in snapshot.scans:
            entry.verify_file()  # A missing scan is the likelier cause.
        raise ExportError("No wall was found in the scans. Check their up axis and unit.")
    files = [path for stem in stems.values() for path in _list_wall_files(stem)]
    check_output_paths(out, files, sources)
    check_overwrites(files, overwrite=overwrite)
    written_files: list[Path] = []
    objects, rows = find_objects(snapshot, listener=listener).objects, []
    with translate_write_errors(out):
        for elevation in iter_elevations(snapshot, walls, objects):
            stem = stems[elevation.entry.id, elevation.wall_number]
            _write_elevation(stem, elevation, snapshot.scheme)
            written_files += _list_wall_files(stem)
            rows.append(_describe_wall(elevation, f"{stem.name}.dxf"))
            listener(Progress("Drawing the elevations", len(rows), len(stems)))
        write_csv(out / TABLE_FILE_NAME, TABLE_COLUMNS, rows)
    listener(Progress("Drawing the elevations", 1, 1))
    return [*written_files, out / TABLE_FILE_NAME]


def _list_wall_files(stem: Path) -> list[Path]:
    """Return the paths of one wall's files."""
    return [Path(f"{stem}{ending}") for ending in FILE_ENDINGS]


def _write_elevation(stem: Path, elevation: Elevation, scheme: Scheme) -> None:
    """Write one wall's files. They share coordinates: metres from its left end, and the height."""
    raster = elevation.raster
    offset = np.array([raster.wall.width / 2, elevation.scan.frame.origin[2]])
    with write_atomically(Path(f"{stem}.dxf")) as temporary_path:
        write_dxf(temporary_path, elevation, scheme, offset)
    first_centre = raster.to_positions(np.array([0.5, 0.5])) + offset
    world_file = (raster.pixel_size, 0, 0, -raster.pixel_size, *first_centre)
    images = {"colour": elevation.render_colours(), "classes": elevation.render_classes(scheme)}
    for name, image in images.items():
        with write_atomically(Path(f"{stem}_{name}.png")) as temporary_path:
            image.save(temporary_path, "PNG", compress_level=3)
        with write_atomically(Path(f"{stem}_{name}.pgw")) as temporary_path:
            temporary_path.write_text("".join(f"{value:.6f}\n" for value in world_file))


def _describe_wall(elevation: Elevation, drawing_name: str) -> list[object]:
    """Return a wall's row of `TABLE_COLUMNS`, with its images' corners in the scan's own CRS."""
    raster, wall, frame = elevation.raster, elevation.raster.wall, elevation.scan.frame
    row_count, column_count = raster.shape
    along, z = raster.to_positions(np.array([[0, 0], [column_count, 0], [0, row_count]])).T
    corners = frame.to_file(np.column_stack([wall.centre + np.outer(along, wall.direction), z]))
    lengths = (*elevation.size, elevation.gross_area, raster.pixel_size)
    return [
        *(elevation.entry.name, elevation.wall_number, drawing_name),
        *np.round(lengths, 3).tolist(),
        *corners.round(9 if frame.is_geographic else 4).ravel().tolist(),
    ]

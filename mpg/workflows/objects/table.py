"""The table of objects that an export writes."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from mpg.project import Snapshot
from mpg.scans.frame import Frame
from mpg.tables import write_csv
from mpg.workflows.objects import ObjectSet

COLUMN_TITLES = (
    *("id", "class", "code", "scan", "wall", "x", "y", "z"),
    *("width", "height", "area", "sill_height", "points"),
)


def list_object_rows(
    object_set: ObjectSet, snapshot: Snapshot, codes_by_scan: Mapping[int, Mapping[int, int]]
) -> list[list[object]]:
    """Return a row for each object that has points in one of the scans of `codes_by_scan`.

    That maps scan ids to the exported code of each class id. Centres are in the coordinates of the
    scan's file, and the other lengths in metres.
    """
    names = {entry.id: entry.name for entry in snapshot.scans}
    codes_by_object: dict[int, Mapping[int, int]] = {}
    for scan_id in codes_by_scan.keys() & object_set.memberships.keys():
        object_ids = set(object_set.memberships[scan_id].object_numbers.tolist())
        codes_by_object |= dict.fromkeys(object_ids, codes_by_scan[scan_id])
    rows: list[list[object]] = []
    for item in object_set.objects:
        if item.id not in codes_by_object:
            continue
        frame = object_set.frames[item.scan_id]
        codes = codes_by_scan.get(item.scan_id, codes_by_object[item.id])
        sizes = (item.width, item.height, item.area, item.sill_height)
        rows.append(
            [
                *(item.id, snapshot.scheme[item.class_id].name, codes[item.class_id]),
                *(names[item.scan_id], None if item.wall_index is None else item.wall_index + 1),
                *convert_centre(item.centre, frame),
                *(round(size, 3) for size in sizes),
                item.point_count,
            ]
        )
    return rows


def convert_centre(centre: np.ndarray, frame: Frame) -> list[float]:
    """Return the (3,) local `centre` in the file's coordinates, rounded to about a millimetre."""
    return frame.to_file(centre).round(8 if frame.is_geographic else 3).tolist()


def write_object_rows(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """Write the `rows` of `list_object_rows` to the CSV file `path`."""
    write_csv(path, COLUMN_TITLES, rows)

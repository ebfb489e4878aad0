"""Importing the classes that a scan file holds, as labels on its points."""

from collections.abc import Iterable, Iterator

import numpy as np

from mpg.errors import LabelError, ScanError
from mpg.progress import Listener, Progress
from mpg.project import NO_CLASS, Origin, Project, ScanEntry, Scheme, Stroke
from mpg.scans import read_field
from mpg.scans.formats import read_chunks
from mpg.scans.header import CLASS_FIELD, Chunk, ScanHeader

NO_CODE = -1
IMPORTED_ORIGINS = (Origin.IMPORTED, Origin.PROTECTED)


def read_class_codes(project: Project, scan_id: int, field: str) -> np.ndarray:
    """Return the scan's (N,) int16 codes in `field`: `NO_CODE` if unusable, negative or NaN."""
    entry = project.scans[scan_id]
    values = np.nan_to_num(read_field(entry.path, field, entry.orientation.columns), nan=NO_CODE)
    if values.ndim > 1 or np.any(values > 255) or np.any(values % 1):
        raise ScanError(
            f"The field {field} of {entry.path.name} holds values that are not class codes "
            "from 0 to 255. Name another label field."
        )
    usable = project.paths.open_scan(entry).usable
    return np.where(usable & (values >= 0), values.astype(np.int16), NO_CODE)


def iter_field_chunks(
    header: ScanHeader, field: str, listener: Listener
) -> Iterator[tuple[int, np.ndarray, Chunk]]:
    """Yield each chunk's first point index, its values of `field`, and the chunk itself.

    `field` is a name or a role. Nothing is yielded if the scan has no such field.
    """
    name = find_code_field(header, field)
    for point_slice, chunk in read_chunks(header) if name else ():
        listener(
            Progress(f"Reading classes of {header.path.name}", point_slice.stop, header.point_count)
        )
        values = np.asarray(chunk[name or field])
        yield point_slice.start, values.reshape(len(values), -1)[:, 0], chunk


def find_code_field(header: ScanHeader, field: str) -> str | None:
    """Return the scan's name for `field`, which is a name or a role, or None if it has none."""
    return field if field in header.fields and field != CLASS_FIELD else header.find_field(field)


def add_classes_for_codes(
    scheme: Scheme, codes: np.ndarray, unlabelled: int | None, entry: ScanEntry, field: str
) -> tuple[Scheme, dict[int, int]]:
    """Return `scheme` with a class for each of `codes` but `unlabelled`, and the ids by code.

    Raises `LabelError`, naming `entry` and `field`, if that leaves no code.
    """
    class_ids = {}
    for code in np.unique(codes).tolist():
        if code not in (NO_CODE, unlabelled):
            if (label_class := scheme.find(code)) is None:
                scheme = scheme.adding(f"class {code}", code=code)
            class_ids[code] = label_class.id if label_class else scheme.last_id
    if not class_ids:
        raise LabelError(
            f"No point of {entry.name} has a class in the field {field}. "
            "Name another label field, or a scan that is classified."
        )
    return scheme, class_ids


def find_imported_points(project: Project, scan_id: int) -> np.ndarray:
    """Return the indices of the scan's points whose labels were imported, protected or not."""
    labels = project.get_labels(scan_id)
    return labels.point_indices[np.isin(labels.origin, IMPORTED_ORIGINS)]


def has_imported_labels(project: Project, scan_id: int) -> bool:
    """Return whether any of the scan's labels was imported. Such origins have the top values."""
    return int(project.get_labels(scan_id).origin.max(initial=0)) in IMPORTED_ORIGINS


def build_import_erasures(project: Project, scan_ids: Iterable[int]) -> list[Stroke]:
    """Build the strokes that remove the imported labels of `scan_ids`."""
    return [
        Stroke(scan_id, points, NO_CLASS, Origin.IMPORTED)
        for scan_id in scan_ids
        if len(points := find_imported_points(project, scan_id))
    ]


def exclude_manual_points(project: Project, scan_id: int, points: np.ndarray) -> np.ndarray:
    """Return the indices `points` without those that the user has labelled by hand."""
    _, origins = project.get_labels(scan_id).look_up(points)
    return points[np.isin(origins, (Origin.NONE, *IMPORTED_ORIGINS))]


def import_labels(
    project: Project, scan_id: int, field: str = CLASS_FIELD, *, unlabelled: int | None = 0
) -> None:
    """Label the scan's points with their codes in `field`, other than `unlabelled`, in one edit.

    A code that no class has gets a new class. Labels that were made by hand are kept, and a second
    import of the same codes changes nothing. Raises `LabelError` if no point has a class.
    """
    entry, strokes = project.scans[scan_id], []
    codes = read_class_codes(project, scan_id, field)
    scheme, class_ids = add_classes_for_codes(project.scheme, codes, unlabelled, entry, field)
    for code, class_id in class_ids.items():
        points = np.flatnonzero(codes == code)
        current_ids, origins = project.get_labels(scan_id).look_up(points)
        is_new = (current_ids != class_id) & np.isin(origins, (Origin.NONE, Origin.IMPORTED))
        if is_new.any():
            strokes.append(Stroke(scan_id, points[is_new], class_id, Origin.IMPORTED))
    if strokes:
        project.edit(f"Import {entry.name}", strokes, None if scheme == project.scheme else scheme)

"""Importing clicks and classes files into a project, and exporting its clicks."""

import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path, PurePosixPath

import numpy as np
from scipy.spatial import cKDTree

from mpg.errors import LabelError, ScanError, TableError
from mpg.geometry.voxels import estimate_voxel_size, iter_usable_points
from mpg.progress import Listener, Notice, ignore_event
from mpg.project import Origin, Project, ScanEntry, Scheme, Snapshot, Stroke
from mpg.project.presets import add_class_rows
from mpg.scans import Scan
from mpg.tables import ClickRow, read_classes, read_clicks, write_csv
from mpg.tables.clicks import format_class_cell
from mpg.threads import map_in_threads
from mpg.workflows.settings import can_train

EXACT_MATCH_TOLERANCE = 0.02  # metres; allows for rounded coordinates in the file
MAX_SNAP_VOXELS = 4  # the greatest distance from a click to its nearest point, in voxels
BIN_COUNT = 2**16


def import_classes(project: Project, path: Path) -> None:
    """Add the classes of the file at `path` to `project`, with their codes and colours."""
    if (scheme := add_class_rows(project.scheme, read_classes(path))) != project.scheme:
        project.edit(f"Import {path.name}", scheme=scheme)


def check_clicked_classes(scheme: Scheme, clicks_path: Path, classes_path: Path) -> None:
    """Raise TableError if a click's class is not in the classes file imported into `scheme`."""
    listed_names = [row.name for row in read_classes(classes_path)]
    listed_classes = {scheme.find(name) for name in listed_names}
    for row in read_clicks(clicks_path):
        if scheme.find(row.label) not in listed_classes:
            matches = get_close_matches(str(row.label), listed_names, n=1)
            hint = f" (did you mean '{matches[0]}'?)" if matches else ""
            raise TableError(
                f"{clicks_path.name}, line {row.line_number}: the class '{row.label}' is not "
                f"listed in {classes_path.name}{hint}. Correct the click, or add the class to "
                "that file."
            )


def import_clicks(
    project: Project,
    path: Path,
    *,
    skipped_paths: Collection[Path] = (),
    default_scan_id: int | None = None,
    listener: Listener = ignore_event,
) -> int:
    """Add a file's clicks and their classes as one edit, and return the number of new clicks.

    Clicks on the scans in `skipped_paths` are ignored, and those that name no scan belong to
    `default_scan_id`, or else to the only scan. An error leaves the project unchanged.
    """
    strokes, scheme = read_strokes(
        project.snapshot(), path, skipped_paths, listener, default_scan_id
    )
    if strokes:
        project.edit(f"Import {path.name}", strokes, None if scheme == project.scheme else scheme)
    return sum(len(stroke.point_indices) for stroke in strokes)


def read_strokes(
    snapshot: Snapshot,
    path: Path,
    skipped_paths: Collection[Path] = (),
    listener: Listener = ignore_event,
    default_scan_id: int | None = None,
) -> tuple[list[Stroke], Scheme]:
    """Read a clicks file, and return its new clicks as strokes, with the scheme that they need.

    This is the slow part of `import_clicks`. It changes no project, so any thread may call it.
    """
    rows = read_clicks(path)
    scheme = _add_clicked_classes(snapshot.scheme, rows, path)
    id_by_label = {
        label: label_class.id
        for label in {row.label for row in rows}
        if (label_class := scheme.find(label)) is not None
    }
    entries = {entry.path: entry for entry in snapshot.scans}
    rows_by_name: dict[str | None, list[ClickRow]] = defaultdict(list)
    for row in rows:
        rows_by_name[row.scan_name].append(row)
    rows_by_scan: dict[Path, list[ClickRow]] = defaultdict(list)
    default_path = next(
        (entry.path for entry in snapshot.scans if entry.id == default_scan_id), None
    )
    name_index = _ScanNameIndex([*entries, *skipped_paths], default_path)
    for named_rows in rows_by_name.values():
        rows_by_scan[name_index.find_scan(named_rows[0], path)] += named_rows

    read_errors: dict[Path, str] = {}

    def build_strokes(scan_path: Path) -> list[Stroke]:
        """Snap one scan's clicks to its points, and return a stroke per class of new clicks."""
        entry = entries[scan_path]
        try:
            scan = snapshot.paths.open_scan(entry, listener)
        except ScanError as error:
            read_errors[scan_path] = str(error)
            return []
        clicks = sorted(rows_by_scan[scan_path], key=lambda row: row.line_number)
        row_by_point: dict[int, ClickRow] = {}
        for row, point_index in zip(clicks, _snap_clicks(scan, clicks, entry, path).tolist()):
            earlier_row = row_by_point.get(point_index)
            if earlier_row and id_by_label[earlier_row.label] != id_by_label[row.label]:
                lines = f"Lines {earlier_row.line_number} and {row.line_number} of {path.name}"
                listener(Notice(f"{lines} give one point two classes. The later one is used."))
            row_by_point[point_index] = row
        point_indices = np.array(list(row_by_point))
        class_ids = np.array([id_by_label[row.label] for row in row_by_point.values()])
        is_new = snapshot.labels[entry.id].look_up(point_indices)[0] != class_ids
        return [
            Stroke(
                entry.id, point_indices[is_new & (class_ids == class_id)], class_id, Origin.CLICK
            )
            for class_id in np.unique(class_ids[is_new]).tolist()
        ]

    clicked_paths = [scan_path for scan_path in entries if scan_path in rows_by_scan]
    strokes_by_scan = map_in_threads(build_strokes, clicked_paths)
    strokes = [stroke for scan_strokes in strokes_by_scan for stroke in scan_strokes]
    causes = [
        read_errors.get(scan_path, f"{scan_path} cannot be read.")
        for scan_path in rows_by_scan
        if scan_path in read_errors or scan_path not in entries
    ]
    if causes and not _has_two_classes(snapshot, strokes):
        raise ScanError(
            f"Fewer than two classes of {path.name} are on readable scans. {' '.join(causes)}"
        )
    for scan_path in clicked_paths:
        if scan_path in read_errors:
            listener(
                Notice(f"The clicks on {scan_path.name} are skipped. {read_errors[scan_path]}")
            )
    return strokes, scheme


def _has_two_classes(snapshot: Snapshot, strokes: Sequence[Stroke]) -> bool:
    """Return whether the project can be trained once `strokes` are added to it."""
    class_ids = {stroke.class_id for stroke in strokes}
    for labels in snapshot.labels.values():
        class_ids.update(np.unique(labels.class_id).tolist())
    return len(class_ids) >= 2 or can_train(snapshot)


def export_clicks(snapshot: Snapshot, path: Path) -> int:
    """Write every click to a CSV file, in its scan file's coordinates, and return their count."""
    names, rows = get_unique_scan_names(snapshot.scans), []
    class_cells = {
        label_class.id: format_class_cell(label_class.name, label_class.code)
        for label_class in snapshot.scheme
    }
    for entry in snapshot.scans:
        if len(clicks := snapshot.labels[entry.id].clicks):
            scan = snapshot.paths.open_scan(entry)
            coordinates = get_file_coordinates(scan, clicks.point_indices)
            for xyz, class_id in zip(coordinates, clicks.class_id.tolist()):
                rows.append([names[entry.id], *xyz, class_cells[class_id]])
    write_csv(path, ["scan", "x", "y", "z", "class"], rows)
    return len(rows)


def get_file_coordinates(scan: Scan, point_indices: np.ndarray) -> list[list[float]]:
    """Return the points' (N, 3) coordinates in the scan file's frame and unit, to 0.1 mm."""
    units_per_metre = np.abs(
        np.diff(scan.frame.to_file(np.array([[0, 0, 0], [1, 1, 1]])), axis=0)
    ).min()
    digits = int(np.ceil(4 - np.log10(units_per_metre) - 1e-6))
    return scan.frame.to_file(scan.xyz[point_indices]).round(digits).tolist()


def get_unique_scan_names(entries: Iterable[ScanEntry]) -> dict[int, str]:
    """Return, by scan id, the shortest path suffix that distinguishes scans of one file name."""
    entries_by_name = defaultdict(list)
    for entry in entries:
        entries_by_name[entry.name].append(entry)
    names: dict[int, str] = {}
    for group in entries_by_name.values():
        paths = {entry.path for entry in group}
        depth = 1
        while len({path.parts[-depth:] for path in paths}) < len(paths):
            depth += 1
        names |= {entry.id: PurePosixPath(*entry.path.parts[-depth:]).as_posix() for entry in group}
    return names


def _add_clicked_classes(scheme: Scheme, rows: Sequence[ClickRow], path: Path) -> Scheme:
    """Return `scheme` with a new class for each unknown code or name in `rows`.

    Codes are added first, so that a named class is never assigned a code that the file uses.
    """
    first_rows = {row.label: row for row in reversed(rows)}
    for label in sorted(
        first_rows, key=lambda label: (isinstance(label, str), str(label).zfill(3))
    ):
        if scheme.find(label) is None:
            try:
                if isinstance(label, str):
                    scheme = scheme.adding(label)
                else:
                    scheme = scheme.adding(f"class {label}", code=label)
            except LabelError as error:
                raise TableError(
                    f"{path.name}, line {first_rows[label].line_number}: {error}"
                ) from error
    return scheme


class _ScanNameIndex:
    """Resolves the scan names of a clicks file to scan paths."""

    def __init__(self, scan_paths: Sequence[Path], default_path: Path | None) -> None:
        self._default_path = scan_paths[0] if len(scan_paths) == 1 else default_path
        self._paths_by_name = defaultdict[str, list[Path]](list)
        for scan_path in scan_paths:
            for name in {_normalise_name(scan_path.name), _normalise_name(scan_path.stem)}:
                self._paths_by_name[name].append(scan_path)

    def find_scan(self, row: ClickRow, clicks_path: Path) -> Path:
        """Return the scan path that best matches the row's name, ignoring case if necessary.

        Raises TableError if no scan matches, or several match equally well.
        """
        location = f"{clicks_path.name}, line {row.line_number}"
        if row.scan_name is None:
            if self._default_path is None:
                raise TableError(
                    f"{location} names no scan. With several scans, add a column called scan."
                )
            return self._default_path
        query = PurePosixPath(row.scan_name)

        def score_match(scan_path: Path) -> tuple[int, bool, bool]:
            """Rank by matching parent directories, then by having a suffix, then by exact case."""
            pairs = zip(query.parent.parts[::-1], scan_path.parent.parts[::-1])
            is_equal = [_normalise_name(left) == _normalise_name(right) for left, right in pairs]
            matching_depth = [*is_equal, False].index(False)
            return matching_depth, query.name != scan_path.stem, query.name == scan_path.name

        if not (candidates := self._paths_by_name.get(_normalise_name(query.name))):
            raise TableError(
                f"{location}: {row.scan_name} is not among the scans. Add it, or correct the name."
            )
        best_score = max(map(score_match, candidates))
        matches = [scan_path for scan_path in candidates if score_match(scan_path) == best_score]
        if len(matches) > 1:
            raise TableError(
                f"{location}: several scans are called {row.scan_name}. Give its directory too."
            )
        return matches[0]


def _normalise_name(name: str) -> str:
    """Return `name` case-folded and in Unicode NFC, since macOS file names are decomposed."""
    return unicodedata.normalize("NFC", name).casefold()


def _snap_clicks(scan: Scan, rows: Sequence[ClickRow], entry: ScanEntry, path: Path) -> np.ndarray:
    """Return the index of the scan's nearest point to each click of the file at `path`.

    Raises TableError if a click is further than `MAX_SNAP_VOXELS` from every point.
    """
    positions = scan.frame.to_local(np.array([(row.x, row.y, row.z) for row in rows]))
    positions = np.nan_to_num(positions).clip(-1e12, 1e12)
    point_indices = _find_nearest_points(scan, positions, EXACT_MATCH_TOLERANCE)
    if np.any(is_unmatched := point_indices < 0):
        max_distance = MAX_SNAP_VOXELS * estimate_voxel_size(scan)
        point_indices[is_unmatched] = _find_nearest_points(
            scan, positions[is_unmatched], max_distance
        )
    if np.any(point_indices < 0):
        first_row, other_count = rows[int(point_indices.argmin())], np.sum(point_indices < 0) - 1
        others = f", nor of {other_count} more" if other_count else ""
        raise TableError(
            f"{path.name}, line {first_row.line_number}: no point of {entry.name} is within "
            f"{max_distance:.2g} m of the click{others}. "
            "Clicks need the scan's own coordinates, with no shift."
        )
    return point_indices


def _find_nearest_points(scan: Scan, positions: np.ndarray, max_distance: float) -> np.ndarray:
    """Return the nearest point index for (M, 3) `positions`, or -1 beyond `max_distance` metres.

    Bins along each axis, and then a k-d tree of the few positions, first select candidates from the
    scan's many points.
    """

    def compute_bins(coordinates: np.ndarray) -> np.ndarray:
        """Return each coordinate's bin, which is `max_distance` wide. Bin indices wrap around."""
        return (coordinates / np.float64(max_distance)).astype(np.int64) & BIN_COUNT - 1

    is_near = np.zeros((3, BIN_COUNT), bool)
    for offset in (-1, 0, 1):
        is_near[range(3), (compute_bins(positions) + offset) % BIN_COUNT] = True
    position_tree, candidate_chunks = cKDTree(positions), []
    for point_indices in iter_usable_points(scan):
        for axis in range(3):
            point_indices = point_indices[
                is_near[axis, compute_bins(scan.xyz[point_indices, axis])]
            ]
        distances, _ = position_tree.query(
            scan.xyz.take(point_indices, axis=0), distance_upper_bound=max_distance
        )
        candidate_chunks.append(point_indices[np.isfinite(distances)])
    candidates = np.concatenate(candidate_chunks)
    _, nearest = cKDTree(scan.xyz[candidates]).query(positions, distance_upper_bound=max_distance)
    return np.append(candidates.astype(np.int64), -1)[nearest]

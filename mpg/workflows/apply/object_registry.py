"""Object ids that are unique among a job's tiles, and equal across a tile boundary.

Tiles finish in any order, on any host, and in separate calls. So each one registers its objects'
cells in a database in the output directory, and adopts the ids of the registered cells they touch.
"""

import json
import sqlite3
import zlib
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.spatial import cKDTree

from mpg.errors import ExportError
from mpg.scans import Scan
from mpg.scans.tiling import find_adjacent_tiles
from mpg.workflows.apply.manifests import MANIFEST_DIRECTORY_NAME
from mpg.workflows.objects import TILE_LIMITS, ObjectSet
from mpg.workflows.objects.detection import Membership

LOCK_TIMEOUT = 600  # seconds
CONTACT_DISTANCE = 2  # in cell sizes, between the centres of cells that touch
CLASS_SPACING = 1e6  # metres along a fourth axis, so that only cells of one class touch
# Positions are absolute metres, and sizes are metres.
CELL_TYPE = np.dtype(
    [("position", "<f8", 3), ("size", "<f4"), ("class_id", "<u2"), ("object_id", "<u4")]
)
SCHEMA = """
CREATE TABLE IF NOT EXISTS tiles (
    scan_hash TEXT PRIMARY KEY,
    bounds TEXT NOT NULL,
    last_id INTEGER NOT NULL,
    cells BLOB NOT NULL
)
"""


def register_objects(
    object_set: ObjectSet, scan: Scan, scan_hash: str, output_directory: Path, job_hash: str
) -> ObjectSet:
    """Return `object_set`, which is of the one tile `scan`, with the ids of the whole job.

    A tile that is registered again keeps its ids. Raises ExportError if the database is unusable.
    """
    ((scan_id, membership),) = object_set.memberships.items()
    grid, keys = membership.index.grid, membership.index.keys
    cells = np.empty(len(keys), CELL_TYPE)
    cells["position"] = grid.compute_centres(keys) + scan.frame.origin
    cells["class_id"], cells["object_id"] = keys.astype(np.uint16), membership.object_numbers
    cells["size"] = grid.cell_size
    bounds = scan.core_bounds + scan.frame.origin
    path = output_directory / MANIFEST_DIRECTORY_NAME / f"objects-{job_hash[:16]}.sqlite"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, LOCK_TIMEOUT)) as connection, connection:
            connection.execute("BEGIN IMMEDIATE")
            connection.execute(SCHEMA)
            job_ids = _register_cells(connection, cells, scan_hash, bounds, grid.cell_size)
    except (OSError, sqlite3.Error, zlib.error) as error:
        raise ExportError(
            f"The object ids cannot be recorded in {path}: {error}. "
            "Choose another output directory, with free space and working file locks."
        ) from error
    return replace(
        object_set,
        objects=tuple(replace(item, id=int(job_ids[item.id])) for item in object_set.objects),
        memberships={scan_id: Membership(membership.index, job_ids[membership.object_numbers])},
    )


def _register_cells(
    connection: sqlite3.Connection,
    cells: np.ndarray,
    scan_hash: str,
    bounds: np.ndarray,
    cell_size: float,
) -> np.ndarray:
    """Store one tile's `cells`, and return the job's id at the index of each of their own ids."""
    registered = _load_adjacent_cells(connection, scan_hash, bounds, cell_size)
    max_distance = CONTACT_DISTANCE * float(registered["size"].max(initial=cell_size))
    job_ids = _match_cells(cells, registered, max_distance)
    (last_id,) = connection.execute("SELECT coalesce(max(last_id), 0) FROM tiles").fetchone()
    unmatched = 1 + np.flatnonzero(job_ids[1:] == 0)
    job_ids[unmatched] = last_id + 1 + np.arange(len(unmatched))
    stored = cells.copy()
    stored["object_id"] = job_ids[cells["object_id"]]
    blob = zlib.compress(stored.tobytes())
    connection.execute(
        "REPLACE INTO tiles VALUES (?, ?, ?, ?)",
        (scan_hash, json.dumps(bounds.tolist()), last_id + len(unmatched), blob),
    )
    return job_ids


def _load_adjacent_cells(
    connection: sqlite3.Connection, scan_hash: str, bounds: np.ndarray, cell_size: float
) -> np.ndarray:
    """Return the cells of this scan and adjacent ones that can touch its (2, 3) `bounds`."""
    rows = connection.execute("SELECT scan_hash, bounds FROM tiles").fetchall()
    all_bounds = np.array([*(json.loads(text) for _, text in rows), bounds])
    adjacent_indices = find_adjacent_tiles(all_bounds, len(rows), TILE_LIMITS)
    parts = [np.empty(0, CELL_TYPE)]
    for key in scan_hash, *(rows[index][0] for index in adjacent_indices):
        for (blob,) in connection.execute("SELECT cells FROM tiles WHERE scan_hash = ?", (key,)):
            cells = np.frombuffer(zlib.decompress(blob), CELL_TYPE)
            gaps = np.abs(cells["position"] - cells["position"].clip(*bounds))
            margins = CONTACT_DISTANCE * np.maximum(cells["size"], cell_size)
            parts.append(cells[gaps.max(axis=1) <= margins])
    return np.concatenate(parts)


def _match_cells(cells: np.ndarray, registered: np.ndarray, max_distance: float) -> np.ndarray:
    """Return at each object id of `cells` the `registered` id that most of it touches, or 0."""
    positions, registered_positions = (
        np.column_stack([rows["position"], CLASS_SPACING * rows["class_id"]])
        for rows in (cells, registered)
    )
    distances, nearest = cKDTree(registered_positions).query(
        positions, distance_upper_bound=max_distance
    )
    is_touching = np.isfinite(distances)
    contacts = [cells["object_id"][is_touching], registered["object_id"][nearest[is_touching]]]
    id_pairs, counts = np.unique(np.column_stack(contacts), axis=0, return_counts=True)
    job_ids = np.zeros(int(cells["object_id"].max(initial=0)) + 1, np.int64)
    for own_id, registered_id in id_pairs[np.argsort(counts, kind="stable")]:
        job_ids[own_id] = registered_id
    return job_ids

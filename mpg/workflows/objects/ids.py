"""Stable ids: a file in the project remembers where each id was last seen."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from scipy.spatial import cKDTree

from mpg.atomic import write_atomically
from mpg.errors import MpgError
from mpg.project import ProjectPaths
from mpg.workflows.objects.records import ScanObject

IDS_FILE_NAME = "object_ids.json"
# The columns of a record. Its row number, from 1, is the id. Centres are absolute metres.
SCAN_ID, CLASS_ID, CENTRE, SIZE, COLUMN_COUNT = 0, 1, slice(2, 5), slice(5, 7), 7
CANDIDATE_COUNT = 8
MAX_DISPLACEMENT = 0.5  # of the centre, as a fraction of the larger diagonal


def assign_ids(
    paths: ProjectPaths,
    objects: Sequence[ScanObject],
    origins: dict[int, np.ndarray],
    group_of_scan: dict[int, int],
) -> np.ndarray:
    """Return for each of `objects` the id of the most similar earlier one, or else an unused id.

    `origins` and `group_of_scan` give each scan's local origin and its group of adjacent tiles.
    """
    path = paths.root / IDS_FILE_NAME
    stored = _read_records(path)
    current = np.reshape(
        [
            (
                item.scan_id,
                item.class_id,
                *item.centre + origins[item.scan_id],
                item.width,
                item.height,
            )
            for item in objects
        ],
        (-1, COLUMN_COUNT),
    ).round(2)
    rows = _match_records(current, stored, group_of_scan)
    rows[rows < 0] = len(stored) + np.arange(np.sum(rows < 0))
    records = np.resize(stored, (max(len(stored), rows.max(initial=-1) + 1), COLUMN_COUNT))
    records[rows] = current
    if not np.array_equal(records, stored):
        # On a read-only disk, equal objects still get equal ids.
        with suppress(OSError, MpgError), write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(records.tolist()), "ascii")
    return rows + 1


def reset_ids(paths: ProjectPaths) -> None:
    """Forget all ids, so that the objects are next numbered from 1 without gaps."""
    (paths.root / IDS_FILE_NAME).unlink(missing_ok=True)


def _read_records(path: Path) -> np.ndarray:
    """Return the (M, `COLUMN_COUNT`) stored records, or none if the file is missing or damaged."""
    with suppress(OSError, ValueError, TypeError, RecursionError):
        return np.asarray_chkfinite(json.loads(path.read_bytes()), float).reshape(-1, COLUMN_COUNT)
    return np.empty((0, COLUMN_COUNT))


def _match_records(
    current: np.ndarray, stored: np.ndarray, group_of_scan: dict[int, int]
) -> np.ndarray:
    """Return the row of `stored` for each `current` record, or -1. The best pairs choose first."""
    rows = np.full(len(current), -1)
    current_groups, stored_groups = (
        np.array([group_of_scan.get(scan_id, -1) for scan_id in records[:, SCAN_ID]], int)
        for records in (current, stored)
    )
    if not (len(current) and len(stored)):
        return rows
    # Unrelated scans may share coordinates, so the group is a fourth, very long axis.
    tree = cKDTree(np.column_stack([stored[:, CENTRE], 1e9 * stored_groups]))
    distances, candidates = tree.query(
        np.column_stack([current[:, CENTRE], 1e9 * current_groups]),
        range(1, min(CANDIDATE_COUNT, len(stored)) + 1),
    )
    sizes, stored_sizes = current[:, None, SIZE], stored[candidates][..., SIZE]
    diagonals = np.maximum(np.linalg.norm(sizes, axis=2), np.linalg.norm(stored_sizes, axis=2))
    is_other_class = current[:, None, CLASS_ID] != stored[candidates, CLASS_ID]
    costs = distances + np.abs(sizes - stored_sizes).sum(axis=2) / 2 + is_other_class * diagonals
    indices, ranks = np.nonzero(distances <= MAX_DISPLACEMENT * diagonals)
    order = np.argsort(costs[indices, ranks], kind="stable")
    is_taken = np.zeros(len(stored), bool)
    for index, row in zip(indices[order], candidates[indices, ranks][order]):
        if rows[index] < 0 and not is_taken[row]:
            rows[index], is_taken[row] = row, True
    return rows

"""The column roles of a project's text scans, and their migration from version 1."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest

from mpg.errors import AmbiguousColumnsError
from mpg.project import Project
from mpg.scans import ReadOptions

ROLES = ("x", "y", "z", "skip", "skip")
SHIFTED_ROLES = ("skip", "skip", "x", "y", "z")
VALUES = np.random.default_rng(0).uniform(200, 230, (300, 5)).round(3)


@pytest.fixture
def text_scan(tmp_path):
    """A headerless scan with five columns, any three of which could be its coordinates."""
    np.savetxt(tmp_path / "scan.txt", VALUES, fmt="%.3f")
    return tmp_path / "scan.txt"


def read_coordinates(project, scan_id):
    scan = project.paths.open_scan(project.scans[scan_id])
    return scan.frame.to_file(scan.xyz)


def execute_sql(project, statement):
    with closing(sqlite3.connect(project.paths.root / "project.sqlite")) as database, database:
        return database.execute(statement).fetchall()


def test_column_roles_are_stored_until_others_are_given(project, reopen_project, text_scan):
    with pytest.raises(AmbiguousColumnsError):
        project.add_scan(text_scan)
    entry = project.add_scan(text_scan, ReadOptions(columns=ROLES))
    project = reopen_project()
    assert project.add_scan(text_scan) == entry
    assert project.set_orientation(entry.id, ReadOptions("z", 1)).orientation.columns == ROLES
    assert np.allclose(read_coordinates(project, entry.id), VALUES[:, :3], rtol=0, atol=1e-4)

    earlier_cache = project.paths.get_cache_directory(project.scans[entry.id])
    shifted_entry = project.add_scan(text_scan, ReadOptions("z", 1, SHIFTED_ROLES))
    assert (
        shifted_entry.id == entry.id
        and project.paths.get_cache_directory(shifted_entry) != earlier_cache
    )
    assert np.allclose(read_coordinates(project, entry.id), VALUES[:, 2:], rtol=0, atol=1e-4)
    reopen_project()
    assert not earlier_cache.exists() and project.paths.get_cache_directory(shifted_entry).exists()


def test_binary_scan_stores_no_column_roles(project, scan_paths):
    assert project.add_scan(scan_paths[0], ReadOptions(columns=ROLES)).orientation == ReadOptions()


def test_ambiguous_version_1_text_scan_keeps_its_coordinates(project, reopen_project, text_scan):
    scan_id = project.add_scan(text_scan, ReadOptions(columns=ROLES)).id
    project.click(scan_id, 7, 1)
    project.close()
    execute_sql(project, "UPDATE scans SET orientation = '{}'")
    execute_sql(project, "PRAGMA user_version = 1")

    for read_only in (True, False):
        project = reopen_project(read_only=read_only)
        assert np.allclose(read_coordinates(project, scan_id), VALUES[:, :3], rtol=0, atol=1e-4)
        assert execute_sql(project, "PRAGMA user_version") == [(1,)]

    project.click(scan_id, 8, 2)
    assert execute_sql(project, "PRAGMA user_version") == [(2,)]
    project.close()
    with Project(project.paths.root) as migrated:
        assert migrated.scans == project.scans and migrated.scans[1].orientation == ReadOptions()
        assert migrated.get_labels(scan_id).point_indices.tolist() == [7, 8]
        assert np.allclose(read_coordinates(migrated, scan_id), VALUES[:, :3], rtol=0, atol=1e-4)

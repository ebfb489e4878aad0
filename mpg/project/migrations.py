"""Conversion of a version 1 database to the current format."""

import json
import os
import sqlite3
from pathlib import Path
from typing import Any

from mpg.scans.columns import VERSION_1_COLUMNS
from mpg.scans.formats import is_text_scan


def migrate_scan_row(row: sqlite3.Row) -> dict[str, Any]:
    """Return a version 1 row of `scans` in the current format, without reading the scan.

    Version 1 stored no column roles. Its text scans keep the roles that they were labelled with,
    even if their layout would be refused as ambiguous today.
    """
    if not is_text_scan(Path(os.fsdecode(row["path"]))):
        return dict(row)
    orientation = {"columns": list(VERSION_1_COLUMNS)} | json.loads(row["orientation"])
    return dict(row) | {"orientation": json.dumps(orientation)}


def migrate_database(connection: sqlite3.Connection) -> None:
    """Rewrite the version 1 rows within the open transaction of `connection`."""
    rows = map(migrate_scan_row, connection.execute("SELECT * FROM scans").fetchall())
    connection.executemany("UPDATE scans SET orientation = :orientation WHERE id = :id", rows)

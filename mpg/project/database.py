"""The SQLite database of a project: its schema, format version and error messages."""

import os
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from mpg.atomic import remove_path, replace_atomically
from mpg.errors import MpgError, ProjectError
from mpg.project.migrations import migrate_database

DATABASE_FILE_NAME = "project.sqlite"
FORMAT_VERSION = 2
APPLICATION_ID = int.from_bytes(b"MPGA")
_MALFORMED_DATA_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)

SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE scans (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    path TEXT NOT NULL,
    fingerprint TEXT NOT NULL,
    points INTEGER NOT NULL,
    orientation TEXT NOT NULL DEFAULT '{{}}',
    done INTEGER NOT NULL DEFAULT 0,
    removed INTEGER NOT NULL DEFAULT 0,
    prediction TEXT,
    evidence TEXT
);
CREATE INDEX scans_by_fingerprint ON scans (fingerprint);
CREATE TABLE gestures (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    time REAL NOT NULL,
    title TEXT NOT NULL,
    change TEXT NOT NULL,
    points BLOB NOT NULL,
    undone INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX undone_gestures ON gestures (id) WHERE undone;
CREATE TABLE audits (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    time REAL NOT NULL,
    seed INTEGER NOT NULL,
    scans TEXT NOT NULL,
    last_class_id INTEGER,
    chose_gate INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE questions (
    audit INTEGER NOT NULL,
    number INTEGER NOT NULL,
    scan INTEGER NOT NULL,
    point INTEGER NOT NULL,
    class INTEGER NOT NULL,
    confidence REAL NOT NULL,
    weight REAL NOT NULL,
    answer INTEGER NOT NULL,
    time REAL NOT NULL,
    UNIQUE (audit, number)
);
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
"""


def is_project(path: Path) -> bool:
    """Return whether the directory `path` contains a project database."""
    return os.path.isfile(path / DATABASE_FILE_NAME)  # noqa: PTH113 (Path.is_file raises if access is denied)


def is_access_denied(directory: Path) -> bool:
    """Return whether the project in `directory` cannot be accessed for lack of permission.

    It tries the access itself, because `os.access` ignores access control lists on Windows.
    """
    try:
        (directory / DATABASE_FILE_NAME).stat()
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def create_database(directory: Path) -> None:
    """Create an empty project database in `directory`, atomically."""
    # SQLite would apply the journal of a deleted project to the new database.
    remove_path(directory / f"{DATABASE_FILE_NAME}-journal")
    with (
        replace_atomically(directory / DATABASE_FILE_NAME) as temporary_path,
        closing(sqlite3.connect(temporary_path)) as connection,
    ):
        connection.executescript(f"BEGIN; {SCHEMA} COMMIT;")


class Database:
    """A connection to a project database whose format this release can read."""

    def __init__(self, directory: Path, *, read_only: bool) -> None:
        self._directory, self._read_only = directory, read_only
        # Even a reader opens for writing if it may: that lets it roll back a killed writer.
        self._connection = sqlite3.connect(directory / DATABASE_FILE_NAME, check_same_thread=False)
        self._connection.row_factory = sqlite3.Row
        try:
            self._connection.execute("PRAGMA trusted_schema = OFF")
            self._connection.execute("PRAGMA synchronous = EXTRA")
            self._connection.execute("PRAGMA fullfsync = ON")  # or macOS leaves it in a cache
            # A spill takes the exclusive lock, which would block readers until the commit.
            self._connection.execute("PRAGMA cache_spill = OFF")
            self._connection.execute(f"PRAGMA query_only = {read_only}")
            self._check_format()
        except BaseException:
            self.close()
            raise

    def _check_format(self) -> None:
        """Raise `ProjectError` for a foreign or newer database, `ValueError` for embedded SQL."""
        if self.fetch_rows("PRAGMA application_id")[0][0] != APPLICATION_ID:
            raise ProjectError(
                f"{self._directory / DATABASE_FILE_NAME} is not an MPG Annotator project."
            )
        if self.read_version() > FORMAT_VERSION:
            raise ProjectError(
                f"{self._directory} was saved by a newer MPG Annotator. Upgrade to open it."
            )
        if self.fetch_rows("SELECT 1 FROM sqlite_master WHERE type IN ('trigger', 'view')"):
            raise ValueError("it holds SQL of its own")  # triggers and views run with our queries

    def read_version(self) -> int:
        """Return the stored format version. The first transaction migrates an older one."""
        return int(self.fetch_rows("PRAGMA user_version")[0][0])

    def fetch_rows(self, query: str, *values: object) -> list[sqlite3.Row]:
        """Run `query` with the parameters `values`, and return all rows."""
        return self._connection.execute(query, values).fetchall()

    def read_tables(self, *table_names: str) -> list[list[sqlite3.Row]]:
        """Return all rows of each of `table_names`, consistently even while another writes."""
        with self._connection:
            self._connection.execute("BEGIN")
            return [self.fetch_rows(f"SELECT * FROM {name} ORDER BY rowid") for name in table_names]

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Commit all statements of the block durably, or none. Raises `ProjectError` on failure.

        A nested transaction is part of the outermost one, so its exceptions must reach that.
        """
        if self._read_only:
            raise ProjectError(f"{self._directory} was opened for reading only.")
        try:
            if self._connection.in_transaction:
                yield self._connection
                return
            with self._connection:
                self._connection.execute("BEGIN IMMEDIATE")
                if self.read_version() < FORMAT_VERSION:
                    migrate_database(self._connection)
                    self._connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
                yield self._connection
        except sqlite3.DatabaseError as error:
            raise ProjectError(
                f"The last change could not be saved in {self._directory}: "
                f"{self._describe_write_error(error)}. Earlier work is safe."
            ) from error

    def close(self) -> None:
        """Close the connection."""
        self._connection.close()

    def _describe_write_error(self, error: sqlite3.DatabaseError) -> str:
        """Return the cause of a failed write and its remedy, as part of a sentence."""
        if not (self._directory / DATABASE_FILE_NAME).exists():
            return "it was moved or deleted. Open it from its new location"
        if "FULL" in _get_error_name(error):
            return "the disk is full. Free some space, then repeat the change"
        if "BUSY" in _get_error_name(error):
            return "another program is using its database. Close that, then repeat the change"
        return f"{error}. Make sure that the folder is writable and has free space, then repeat it"


def encode_text(text: str) -> str | bytes:
    """Return `text` in a form that SQLite can store, which `os.fsdecode` reverses.

    SQLite text must be UTF-8, but a Linux file name need not be, so such a name becomes bytes.
    """
    return text if text == text.encode(errors="ignore").decode() else os.fsencode(text)


@contextmanager
def translate_database_errors(directory: Path) -> Iterator[None]:
    """Convert the errors of reading a damaged or malicious database to `ProjectError`."""
    try:
        yield
    except ProjectError:
        raise
    except (sqlite3.DatabaseError, zlib.error, MpgError, *_MALFORMED_DATA_ERRORS) as error:
        if any(
            code in _get_error_name(error) for code in ("BUSY", "CANTOPEN", "IOERR", "READONLY")
        ):
            raise ProjectError(
                f"{directory / DATABASE_FILE_NAME} cannot be read now: {error}. Close other "
                "programs that use it, or copy the whole project to a writable folder."
            ) from error
        raise ProjectError(
            f"{directory / DATABASE_FILE_NAME} is damaged ({str(error).rstrip('.')}). "
            "Restore a copy of it."
        ) from error


def _get_error_name(error: Exception) -> str:
    """Return the SQLite error name of `error`, such as "SQLITE_FULL", or "" if it has none."""
    return getattr(error, "sqlite_errorname", "")

"""The node's SQLite database, which the serving process and the steward's commands share."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from wardstar.errors import WardstarError

DATABASE_FILE = "ledger.sqlite"

DatabaseError = sqlite3.Error
"""The base class of the errors that a query raises."""

TRANSIENT_STORAGE_ERRORS = OSError, sqlite3.OperationalError
"""The errors that a retry may resolve, such as a full disk or a locked database."""

# Entry i migrates the schema from version i to i + 1. Never edit a released migration.
_MIGRATIONS = [
    """
    CREATE TABLE ledger (renyi_order REAL, spent REAL NOT NULL, unsettled INTEGER NOT NULL);
    INSERT INTO ledger VALUES (NULL, 0, 0);
    CREATE TABLE requests (
        id TEXT PRIMARY KEY, kind TEXT NOT NULL, study TEXT, requester TEXT NOT NULL, text TEXT NOT NULL,
        received REAL NOT NULL, expires REAL NOT NULL, state TEXT NOT NULL,
        approver TEXT, cap REAL, hold TEXT, allowed_overlaps TEXT NOT NULL DEFAULT '',
        reason TEXT, reference TEXT, detail TEXT, exchange_secret BLOB, member BLOB,
        reserved REAL NOT NULL DEFAULT 0, spent REAL NOT NULL DEFAULT 0, spent_at_own_order REAL NOT NULL DEFAULT 0
    );
    CREATE INDEX requests_by_state ON requests (state);
    CREATE INDEX requests_by_study ON requests (study);
    CREATE TABLE answers (
        analysis TEXT NOT NULL, round INTEGER NOT NULL, attempt INTEGER NOT NULL, request BLOB NOT NULL,
        answer BLOB, broadcast BLOB, PRIMARY KEY (analysis, round, attempt)
    );
    CREATE TABLE memories (
        analysis TEXT NOT NULL, round INTEGER NOT NULL, attempt INTEGER NOT NULL, content BLOB,
        PRIMARY KEY (analysis, round, attempt)
    );
    CREATE TABLE cohorts (analysis TEXT NOT NULL, dataset TEXT NOT NULL, size INTEGER NOT NULL,
        is_left_out INTEGER NOT NULL, members BLOB NOT NULL, gaps TEXT NOT NULL);
    CREATE TABLE peers (site TEXT PRIMARY KEY, fingerprint TEXT NOT NULL, confirmed INTEGER NOT NULL);
    CREATE TABLE dictionaries (dataset TEXT PRIMARY KEY, text TEXT);
    CREATE TABLE audit (number INTEGER PRIMARY KEY, entry TEXT NOT NULL)
    """
]


class Database:
    """An existing SQLite file with one connection per thread. Opening it applies pending migrations."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / DATABASE_FILE
        self._thread_local = threading.local()
        # Serializes this process's writers, which would otherwise sleep in SQLite's busy handler.
        self._write_lock = threading.RLock()
        if not self._path.exists():
            raise WardstarError(f"{self._path} is missing, and with it the spent budget; use `wardstar node restore`")
        try:
            if self.fetch_value("PRAGMA user_version") != len(_MIGRATIONS):
                self._apply_migrations()
        except sqlite3.DatabaseError as error:
            hint = "free space on its disk or, if it is damaged, use `wardstar node restore`"
            raise WardstarError(f"cannot open {self._path} ({error}); {hint}") from None

    def execute(self, statement: str, *parameters: object) -> sqlite3.Cursor:
        """Execute `statement` on the calling thread's connection."""
        return self._connection.execute(statement, parameters)

    def fetch_value(self, query: str, *parameters: object) -> Any:
        """Return the first column of the first row of `query`, or None if there is no row."""
        row = self.execute(query, *parameters).fetchone()
        return row[0] if row else None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Run the block in a write transaction. Nested blocks join the outermost one, which commits durably."""
        if self._connection.in_transaction:
            yield
            return
        with self._write_lock, self._connection:
            self.execute("BEGIN IMMEDIATE")
            yield

    @property
    def _connection(self) -> sqlite3.Connection:
        if not hasattr(self._thread_local, "connection"):
            connection = sqlite3.connect(self._path, timeout=30, isolation_level=None)
            connection.row_factory = sqlite3.Row
            connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")
            self._thread_local.connection = connection
        thread_connection: sqlite3.Connection = self._thread_local.connection
        return thread_connection

    def _apply_migrations(self) -> None:
        with self.transaction():
            version = self.fetch_value("PRAGMA user_version")
            if version > len(_MIGRATIONS):
                raise WardstarError(f"{self._path} has the newer schema version {version}; upgrade Wardstar")
            for migration in _MIGRATIONS[version:]:
                for statement in migration.split(";"):
                    self.execute(statement)
            self.execute(f"PRAGMA user_version = {len(_MIGRATIONS)}")

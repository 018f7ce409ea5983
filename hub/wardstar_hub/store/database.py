"""The hub's database interface and transactions, and the default SQLite implementation."""

import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, ClassVar

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, ColumnElement, Connection, Double, Engine, Select, create_engine, event, exc, literal_column

from wardstar.errors import WardstarError
from wardstar.filesystem import create_private_directory

SQLITE_FILE = "hub.sqlite"

TRANSIENT_ERRORS = OSError, sqlite3.OperationalError, exc.OperationalError, exc.TimeoutError
"""Disk, bucket and database errors after which a retry may succeed."""


class Database:
    """A migrated database whose writers are serialised across all processes.

    What a write transaction has read therefore remains valid until it commits.
    """

    is_shared: ClassVar[bool]
    """Whether the database is on a server, which other replicas may also use."""
    now: ClassVar[ColumnElement[float]]
    """Seconds since the epoch by the database's clock, which all replicas share."""
    _BEGIN_STATEMENT: ClassVar[str]

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # Queue this process's writers here. SQLite would make them sleep and retry, and PostgreSQL would hold a
        # connection for each.
        self._write_lock = threading.Lock()
        self._run_migrations()

    def read(self) -> AbstractContextManager[Connection]:
        """Return a connection on which each statement is a separate transaction that does not take the write lock."""
        return self._engine.connect()

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """Yield a connection in a transaction that holds the write lock, and commit it unless the block raises."""
        with self._write_lock, self._engine.begin() as connection:
            connection.exec_driver_sql(self._BEGIN_STATEMENT)
            yield connection

    def prepare_lookup(self, query: Select[*tuple[Any, ...]]) -> Callable[..., Sequence[Any] | None]:
        """Return a function that runs `query` with positional parameters and returns the first row, or None.

        The function must be called from one thread only. It applies no column type conversions: on SQLite, a boolean is
        returned as 0 or 1.
        """
        # Every round poll runs a lookup, and `Connection.execute` costs five times as much as a DBAPI cursor.
        connection, sql = self._engine.raw_connection(), str(query.compile(self._engine))

        def fetch_first_row(*key: object) -> Sequence[Any] | None:
            (cursor := connection.cursor()).execute(sql, key)
            return next(iter(cursor.fetchall()), None)

        return fetch_first_row

    def evict_stalled_writer(self, idle_seconds: float) -> bool:
        """Roll back a writer that has been idle for `idle_seconds` while holding the write lock.

        Return whether a writer was rolled back. This default never does so: SQLite has no such operation.
        """
        return False

    def close(self) -> None:
        """Close the pooled connections."""
        self._engine.dispose()

    def _run_migrations(self) -> None:
        config = Config()
        config.set_main_option("script_location", "wardstar_hub.store:migrations")
        with self.write() as config.attributes["connection"]:
            try:
                command.upgrade(config, "head")
            except CommandError as error:
                raise WardstarError(f"a newer Wardstar wrote this hub's database ({error}); upgrade") from None


class SqliteDatabase(Database):
    """The SQLite database in the hub's directory."""

    is_shared = False
    now = literal_column("((julianday('now') - 2440587.5) * 86400)", Double[float]())
    _BEGIN_STATEMENT = "BEGIN IMMEDIATE"

    def __init__(self, hub_directory: Path) -> None:
        create_private_directory(hub_directory)
        (hub_directory / SQLITE_FILE).touch(0o600)
        url = URL.create("sqlite", database=str(hub_directory / SQLITE_FILE))
        engine = create_engine(url, max_overflow=-1, hide_parameters=True, connect_args={"timeout": 30})
        event.listen(engine, "connect", _configure_sqlite_connection)
        try:
            super().__init__(engine)
        except exc.DatabaseError as error:
            hint = "free space on its disk or, if it is damaged, use `wardstar hub restore`"
            raise WardstarError(f"cannot open {hub_directory / SQLITE_FILE} ({error.orig}); {hint}") from None


def _configure_sqlite_connection(connection: Any, _: object) -> None:
    connection.isolation_level = None
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = FULL")

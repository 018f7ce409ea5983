"""Operations on whole SQLite files for backup and restore. They depend on no schema."""

import sqlite3
from contextlib import closing
from pathlib import Path


def copy_database(source: Path, target: Path) -> None:
    """Write a consistent copy of the database `source` to `target`, even while other processes write to it."""
    with closing(sqlite3.connect(source)) as source_connection, closing(sqlite3.connect(target)) as target_connection:
        source_connection.backup(target_connection)


def checkpoint_database(path: Path) -> None:
    """Merge the write-ahead log into the database `path`, so that the file is complete by itself."""
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

"""Backup archives, which hold a consistent copy of a hub's or node's SQLite database and its persistent files."""

import gzip
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from wardstar.errors import WardstarError
from wardstar.filesystem import create_private_directory, lock_directory, write_atomically
from wardstar_node.store.backup import checkpoint_database, copy_database


def create_backup(directory: Path, database_name: str, extra_paths: Sequence[str], target: Path) -> None:
    """Write the database and `extra_paths`, both relative to `directory`, to the archive `target`.

    This is safe while the hub or node is serving. Raise WardstarError if `target` exists.
    """
    if target.exists():
        raise WardstarError(f"{target} exists; give a new name")
    with tempfile.TemporaryDirectory(dir=directory) as staging_name:
        staging_directory = Path(staging_name)
        copy_database(directory / database_name, staging_directory / database_name)
        with tarfile.open(staging_directory / "archive", "w:gz") as archive:
            archive.add(staging_directory / database_name, database_name)
            for extra_path in filter(lambda extra_path: (directory / extra_path).exists(), extra_paths):
                # Skip links and special files, which a script may have created in its storage.
                archive.add(
                    (directory / extra_path).resolve(),
                    extra_path,
                    filter=lambda entry: entry if entry.isfile() or entry.isdir() else None,
                )
        with (staging_directory / "archive").open("rb") as content:
            write_atomically(target, iter(lambda: content.read(1 << 20), b""))


@contextmanager
def restore_backup(source: Path, directory: Path, database_name: str) -> Iterator[Path]:
    """Unpack the archive `source` and yield its staging directory, then move its files into `directory`.

    The caller makes the staged copy safe to run before it is moved. No existing file is overwritten. Raise
    WardstarError if `directory` already has a database, or if the archive is damaged or lacks one.
    """
    create_private_directory(directory)
    with lock_directory(directory), tempfile.TemporaryDirectory(dir=directory) as staging_name:
        # Check the write-ahead log too: it holds the latest changes of a database that was moved away.
        database_files = database_name, f"{database_name}-wal", f"{database_name}-shm"
        if existing_files := [filename for filename in database_files if (directory / filename).exists()]:
            raise WardstarError(
                f"{directory} may be newer than the backup; first move {', '.join(existing_files)} away"
            )
        staging_directory = Path(staging_name)
        try:
            with gzip.open(source) as content, tarfile.open(fileobj=content, mode="r|") as archive:
                archive.extractall(staging_directory, filter="data")
                content.read()  # Read to the end of the stream, so that gzip verifies its checksum.
        except tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error:
            raise WardstarError(f"{source} is damaged or not a backup; try another") from None
        if not (staging_directory / database_name).exists():
            raise WardstarError(
                f"{source} holds no {database_name}; is it the backup of a hub and not a node, or the reverse?"
            )
        (staging_directory / database_name).chmod(0o600)
        yield staging_directory
        checkpoint_database(staging_directory / database_name)
        for path in sorted(staging_directory.iterdir(), key=lambda path: path.name == database_name):
            if not path.name.startswith(f"{database_name}-") and not (directory / path.name).exists():
                shutil.move(path, directory)

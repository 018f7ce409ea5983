"""The files that aggregator scripts persist between analyses.

An aggregator works on a copy. Its changes are staged under its lease, and are committed by the transaction that ends
the analysis. A replay therefore starts from the same files as the first run, and a former owner changes nothing.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote, unquote

import structlog
from blake3 import blake3
from sqlalchemy import Connection, select

from wardstar.errors import AnalysisFailedError
from wardstar.filesystem import create_private_directory
from wardstar.sandbox.storage import FileWrite, iter_changes, list_file_versions
from wardstar_hub.store.database import Database
from wardstar_hub.store.leases import Lease
from wardstar_hub.store.objects import SCRATCH_DIRECTORY, ObjectStore, read_chunks
from wardstar_hub.store.schema import storage

_IS_COMMITTED = storage.c.analysis.is_(None)

log = structlog.get_logger()


class ScriptStorage:
    """Persistent files for aggregators, separated by namespace."""

    def __init__(self, database: Database, objects: ObjectStore) -> None:
        self._database = database
        self._objects = objects

    @contextmanager
    def open_working_copy(
        self, namespace: str, lease: Lease, hub_directory: Path, should_stage: Callable[[], bool]
    ) -> Iterator[Path]:
        """Yield a temporary copy of the files in `namespace`. On exit, stage its changes if `should_stage()`."""
        create_private_directory(scratch_directory := hub_directory / SCRATCH_DIRECTORY)
        with TemporaryDirectory(prefix=f"{lease.analysis}.", dir=scratch_directory, ignore_cleanup_errors=True) as name:
            self._download_files(namespace, working_directory := Path(name))
            baseline = list_file_versions(working_directory, _hash_file)
            try:
                yield working_directory
            finally:
                if should_stage():
                    self._stage_changes(namespace, lease, working_directory, baseline)

    def _get_committed_keys(self, namespace: str) -> dict[str, str]:
        query = select(storage.c.path, storage.c.object).where(storage.c.folder == namespace, _IS_COMMITTED)
        with self._database.read() as connection:
            return {row.path: row.object for row in connection.execute(query)}

    def _download_files(self, namespace: str, working_directory: Path) -> None:
        for name, key in sorted(self._get_committed_keys(namespace).items()):
            path = working_directory / unquote(name, errors="surrogateescape")
            try:
                # Concurrent scripts may have created a file and a directory at the same path.
                with suppress(FileExistsError, NotADirectoryError), self._objects.open_as_path(key) as stored_path:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(stored_path, path)
            except FileNotFoundError:
                if self._get_committed_keys(namespace).get(name) != key:
                    raise  # The file has just been replaced. The replay will read the new object.
                log.error("a file of an aggregator's storage is lost; restore it from a backup", file=key)

    def _stage_changes(
        self, namespace: str, lease: Lease, working_directory: Path, baseline: dict[Path, bytes]
    ) -> None:
        try:
            changes = list(iter_changes(working_directory, baseline, _hash_file))
        except PermissionError:
            raise AnalysisFailedError(
                "the script left an unreadable file in its storage; keep its permissions"
            ) from None
        rows = []
        for index, change in enumerate(changes):
            key = None
            if isinstance(change, FileWrite):
                with (working_directory / change.path).open("rb") as file:
                    self._objects.put(key := lease.build_object_key("scripts", str(index)), read_chunks(file))
            rows.append({"path": quote(bytes(change.path)), "object": key})
        if rows:
            with self._database.write() as connection:
                lease.verify_fence(connection)
                connection.execute(
                    storage.insert().values(folder=namespace, analysis=lease.analysis, fence=lease.fence), rows
                )


def commit_staged_changes(connection: Connection, lease: Lease) -> None:
    """Commit the file changes that were staged under `lease`, in the transaction of `connection`."""
    staged_conditions = storage.c.analysis == lease.analysis, storage.c.fence == lease.fence
    if namespace := connection.scalar(select(storage.c.folder).where(*staged_conditions).limit(1)):
        changed_paths = select(storage.c.path).where(*staged_conditions).correlate(None)
        connection.execute(
            storage.delete().where(storage.c.folder == namespace, _IS_COMMITTED, storage.c.path.in_(changed_paths))
        )
        connection.execute(
            storage.update().where(*staged_conditions, storage.c.object.is_not(None)).values(analysis=None)
        )


def _hash_file(path: Path, _: os.stat_result) -> bytes:
    return blake3().update_mmap(path).digest()

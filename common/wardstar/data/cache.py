"""A Parquet cache of a source's tables. The files contain patient data, so only their owner can read them."""

import json
import os
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
lazy import fcntl

from wardstar.data.fhir.flatten import SERIAL_COLUMN
from wardstar.data.fhir.tables import FhirTables
from wardstar.data.snapshot import PATIENT_TABLE, Snapshot, TableKeys
from wardstar.data.sources.base import Source
from wardstar.data.tables import ProgressCallback
from wardstar.errors import SourceError
from wardstar.filesystem import create_private_directory, write_atomically
from wardstar.spec.cohorts.entries import normalize_table_name
from wardstar.views import View

MANIFEST_FILE = "about.json"
DERIVED_DIRECTORY = "derived"
"""The subdirectory of a cache for values computed from its tables. It is deleted whenever a table is reloaded."""

_SOURCE_CHANGED_MESSAGE = "the dataset's files changed while they were read; try again once they are complete"

type CacheManifest = dict[str, dict[str, Any]]
"""Maps each table name to its read time, its read count, the source's version, the view's digest and the TableKeys."""


class TableCache:
    """The tables of one source, cached in `directory`."""

    def __init__(
        self,
        directory: Path,
        source: Source,
        views: Mapping[str, View],
        max_age_seconds: float | None = None,
        is_enabled: bool = True,
    ) -> None:
        """With no `max_age_seconds`, tables never expire. If `is_enabled` is false, each snapshot reads the source."""
        self.directory, self._source, self._views = directory, source, views
        self._max_age_seconds, self._is_enabled = max_age_seconds, is_enabled

    def list_event_tables(self) -> list[str]:
        """Return the names of the event tables that the source and the custom views provide."""
        return self._source.open_tables(self._views).list_event_tables()

    def load_manifest(self) -> CacheManifest:
        """Return the manifest of the tables that are currently cached."""
        return read_manifest(self.directory)

    def link_tables(self, names: Collection[str], output_directory: Path) -> None:
        """Place up-to-date copies of the event tables `names` and the patient table in the empty `output_directory`.

        Cached tables are hard-linked, so they use no extra space and are unaffected by later refreshes. Raise
        SourceError if the source changes while it is read.
        """
        required_tables = self._list_required_tables(names)
        if not self._is_enabled:
            _write_manifest(output_directory, self._read_tables(required_tables, output_directory))
            return
        if self._find_tables_to_reload(required_tables):
            with self._hold_lock("reading"):
                self._reload_tables(self._find_tables_to_reload(required_tables))
        with self._hold_lock("changing"):
            if not (manifest := self.load_manifest()).keys() >= set(required_tables):
                raise SourceError(_SOURCE_CHANGED_MESSAGE)
            for name in required_tables:
                (output_directory / f"{name}.parquet").hardlink_to(self.directory / f"{name}.parquet")
        _write_manifest(output_directory, {name: manifest[name] for name in required_tables})

    def refresh_tables(self, names: Collection[str], progress: ProgressCallback) -> None:
        """Reload the event tables `names`, the patient table and all cached tables from the source."""
        with self._hold_lock("reading"):
            self._reload_tables(
                self._merge_table_names(map(normalize_table_name, names), self.load_manifest()), progress
            )

    def _list_required_tables(self, names: Collection[str]) -> list[str]:
        # With no `names`, a cached patient table must be usable while the source is unreachable.
        return self._source.open_tables(self._views).list_required_tables(names) if names else [PATIENT_TABLE]

    def _merge_table_names(self, names: Iterable[str], cached_names: Iterable[str]) -> list[str]:
        available_names = set(cached_names) & set(self.list_event_tables())
        return self._list_required_tables(sorted({*names, *available_names}))

    def _find_tables_to_reload(self, names: list[str]) -> list[str]:
        """Return the tables to reload so that `names` are current and all cached tables reflect one point in time.

        With a newer patient table and older event tables, recently added patients would appear to have no events.
        """
        manifest, max_age_seconds = self.load_manifest(), self._max_age_seconds
        version = None if max_age_seconds is None else self._source.get_version()

        def is_current(name: str) -> bool:
            entry = manifest.get(name)
            if (
                not entry
                or entry["view"] != self._get_view_digest(name)
                or not (self.directory / f"{name}.parquet").exists()
            ):
                return False
            return max_age_seconds is None or (
                entry["source"] == version and 0 <= time.time() - entry["taken"] < max_age_seconds
            )

        stale = [name for name in names if not is_current(name)]
        if not stale or _filter_by_source_version(manifest, self._source.get_version()) == manifest:
            return stale
        return self._merge_table_names(names, filter(is_current, manifest))

    def _reload_tables(self, names: list[str], progress: ProgressCallback | None = None) -> None:
        if not names:
            return
        for orphaned_directory in self.directory.glob(".draft.*"):
            shutil.rmtree(orphaned_directory, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=".draft.", dir=self.directory) as temporary_directory:
            new_entries = self._read_tables(names, Path(temporary_directory), progress)
            with self._hold_lock("changing"):
                retained_entries = {
                    name: entry for name, entry in self.load_manifest().items() if name not in new_entries
                }
                retained_entries = _filter_by_source_version(retained_entries, new_entries[names[0]]["source"])
                # Written first, so that a crash cannot leave new files under old manifest entries.
                _write_manifest(self.directory, retained_entries)
                shutil.rmtree(self.directory / DERIVED_DIRECTORY, ignore_errors=True)
                for path in self.directory.glob("*.parquet"):
                    if path.stem not in retained_entries:
                        path.unlink()
                for name in names:
                    Path(temporary_directory, f"{name}.parquet").replace(self.directory / f"{name}.parquet")
                _write_manifest(self.directory, retained_entries | new_entries)

    def _read_tables(
        self, names: list[str], directory: Path, progress: ProgressCallback | None = None
    ) -> CacheManifest:
        started_at, version, read_counts = time.time(), self._source.get_version(), Counter[str]()

        def record_progress(name: str, increment: int) -> None:
            read_counts[name] += increment
            if progress:
                progress(name, increment)

        snapshot = self._source.open_tables(self._views).write_snapshot(names, directory, record_progress)
        for path in (directory / f"{name}.parquet" for name in names):
            path.chmod(0o600)
            with path.open("rb") as file:
                os.fsync(file.fileno())
        if self._source.get_version() != version:
            raise SourceError(_SOURCE_CHANGED_MESSAGE)
        return {
            name: {
                "taken": started_at,
                "read": read_counts[name],
                "source": version,
                "view": self._get_view_digest(name),
                "keys": asdict(snapshot.keys),
            }
            for name in names
        }

    def _get_view_digest(self, name: str) -> str | None:
        return self._views[name].digest if name in self._views else None

    @contextmanager
    def _hold_lock(self, purpose: str) -> Iterator[None]:
        """Hold the file lock named `purpose`, which excludes other threads and the steward's commands."""
        create_private_directory(self.directory)
        with open(self.directory / f".{purpose}", "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield


def _filter_by_source_version(manifest: CacheManifest, version: str | None) -> CacheManifest:
    """Return the entries read from source `version`.

    An unversioned source matches none, as any two reads may differ.
    """
    return {name: entry for name, entry in manifest.items() if version and entry["source"] == version}


def open_snapshot(directory: Path) -> Snapshot:
    """Return the snapshot that `TableCache.link_tables` placed in `directory`."""
    manifest = read_manifest(directory)
    snapshot = Snapshot({name: directory / f"{name}.parquet" for name in manifest})
    if keys := manifest.get(PATIENT_TABLE, {}).get("keys"):
        return replace(snapshot, keys=TableKeys(**keys))
    # Version 0.1.0 stored no keys. Check the event tables, as a Parquet patient table may have been split from FHIR.
    is_fhir = any(SERIAL_COLUMN in snapshot.list_columns(name) for name in manifest if name != PATIENT_TABLE)
    return replace(snapshot, keys=FhirTables.keys) if is_fhir else snapshot


def read_manifest(directory: Path) -> CacheManifest:
    """Return the manifest in `directory`, or an empty one if the file does not exist."""
    try:
        return dict(json.loads((directory / MANIFEST_FILE).read_bytes()))
    except FileNotFoundError:
        return {}


def _write_manifest(directory: Path, manifest: CacheManifest) -> None:
    write_atomically(directory / MANIFEST_FILE, [json.dumps(manifest).encode()])

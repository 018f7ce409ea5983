"""Deletion of unused objects and expired results. All replicas may run it concurrently."""

import shutil
import threading
import time
from pathlib import Path

import structlog

from wardstar.retry import run_periodically
from wardstar_hub.store.accounts import SECONDS_PER_DAY
from wardstar_hub.store.analyses import AnalysisRepository
from wardstar_hub.store.objects import SCRATCH_DIRECTORY, ObjectStore
from wardstar_hub.store.uploads import UploadStore

_ORPHAN_SCAN_INTERVAL_SECONDS = 3600
"""The interval is long because each scan lists every stored result and script object."""

log = structlog.get_logger()


class GarbageCollector:
    """Deletes journals, uploads, results and orphaned objects that are no longer needed."""

    def __init__(
        self,
        analysis_repository: AnalysisRepository,
        objects: ObjectStore,
        uploads: UploadStore,
        hub_directory: Path,
        retention_days: float | None,
    ) -> None:
        self._analysis_repository = analysis_repository
        self._objects = objects
        self._uploads = uploads
        self._scratch_directory = hub_directory / SCRATCH_DIRECTORY
        self._retention_days = retention_days

    def start(self, interval_seconds: float) -> None:
        """Start the daemon threads that delete expired data every `interval_seconds` and orphans every hour."""
        schedule = (self.delete_expired_data, interval_seconds), (self.delete_orphans, _ORPHAN_SCAN_INTERVAL_SECONDS)
        for task, seconds in schedule:
            threading.Thread(
                target=run_periodically, args=(task, seconds, _log_error), name="garbage-collector", daemon=True
            ).start()

    def delete_expired_data(self) -> None:
        """Delete the journals of ended analyses, unused uploads, and results past the retention period."""
        # List the journals before querying the open analyses, so that one opened in between is not treated as ended.
        journalled_ids = {relative_key.partition("/")[0] for relative_key in self._objects.list_objects("journal")}
        for ended_id in journalled_ids - self._get_open_analysis_ids():
            self._objects.delete_prefix(f"journal/{ended_id}")
        self._uploads.delete_expired_uploads(self._is_upload_referenced)
        if self._retention_days:
            retention_seconds = self._retention_days * SECONDS_PER_DAY
            while self._analysis_repository.results.delete_expired_results(time.time() - retention_seconds):
                pass

    def delete_orphans(self) -> None:
        """Delete the unreferenced objects and the scratch copies of ended analyses.

        These were written by an owner that then crashed or lost its lease, or have been replaced by a later script.
        """
        keys = {
            f"{kind}/{relative_key}"
            for kind in ("results", "scripts")
            for relative_key in self._objects.list_objects(kind)
        }
        working_copies, open_ids = list(self._scratch_directory.glob("*.*")), self._get_open_analysis_ids()
        for key in keys - self._analysis_repository.results.get_referenced_keys():
            # Keep the objects of an unknown analysis: they may belong to a database that has only been moved.
            if (id := key.split("/")[1]) not in open_ids and self._analysis_repository.get_analysis(id):
                self._objects.delete_object(key)
        for working_copy in working_copies:
            if working_copy.stem not in open_ids:
                shutil.rmtree(working_copy, ignore_errors=True)

    def _get_open_analysis_ids(self) -> set[str]:
        return {analysis.id for analysis in self._analysis_repository.list_open_analyses()}

    def _is_upload_referenced(self, sender: str, reference: str) -> bool:
        return any(
            reference in self._analysis_repository.get_specification_json(analysis.id)
            for analysis in self._analysis_repository.list_open_analyses()
            if analysis.requester == sender
        )


def _log_error(cause: str) -> None:
    log.error("garbage collection failed; retrying", cause=cause)

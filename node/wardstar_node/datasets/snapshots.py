"""Snapshots of the data, which stay fixed for all rounds of a study or analysis and are deleted when it ends."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import pyarrow as pa

from wardstar.data.cache import DERIVED_DIRECTORY, open_snapshot, read_manifest
from wardstar.data.cohorts.builder import build_cohort
from wardstar.data.cohorts.derivation import Derivation
from wardstar.data.cohorts.derivation_cache import DerivationCache
from wardstar.data.cohorts.encoding import EncodedCohort
from wardstar.data.snapshot import Snapshot
from wardstar.errors import InvalidInputError, RefusalCode, SiteRefusedError
from wardstar.filesystem import create_private_directory, write_atomically
from wardstar.serialization import wire
from wardstar.spec.analysis import Analysis, Study
from wardstar_node.datasets import cache, opt_outs
from wardstar_node.node import Node
from wardstar_node.sources.registry import open_source
from wardstar_node.store.requests import RequestRecord


def load_cohort(node: Node, record: RequestRecord, opted_out_ids: frozenset[str]) -> tuple[EncodedCohort, pa.Table]:
    """Build the analysis's encoded cohort from its snapshot, and return it with the underlying table.

    `opted_out_ids` is applied on every call, so a long study honours opt-outs that are newer than its snapshot.
    """
    snapshot, dataset, job = ensure_snapshot(node, record), node.get_dataset_settings(record), record.job
    derivation = load_derivation(node, record, job.analysis) if job.analysis.has_definitions else None
    return build_cohort(
        snapshot,
        dataset.patient_column,
        job.cohort_request,
        derivation,
        dataset.dates,
        opted_out_ids,
        keyed=not job.privacy_filter,
    )


def ensure_snapshot(node: Node, record: RequestRecord) -> Snapshot:
    """Return the request's snapshot, creating it if necessary. An analysis in a study uses the study's snapshot."""
    record = node.request_repository.get(record.study) or record
    path, specification = _get_snapshot_path(node, record), record.specification
    if not path.exists():
        create_private_directory(path.parent)
        table_names = specification.all_tables if isinstance(specification, Study) else specification.tables_read
        dataset = node.get_dataset_settings(record)
        table_cache = cache.DatasetCache(node.directory, specification.dataset or "", dataset)
        with tempfile.TemporaryDirectory(prefix=f".{record.id}.", dir=path.parent, ignore_cleanup_errors=True) as name:
            table_cache.link_tables(table_names, temporary_directory := Path(name))
            try:
                temporary_directory.rename(path)
            except OSError:  # Another thread or process may have created the snapshot first.
                if not path.exists():
                    raise
    return open_snapshot(path)


def get_snapshot_time(node: Node, record: RequestRecord) -> float:
    """Return the Unix time at which the read of the snapshot's oldest table began, or a script's data was stored."""
    if record.is_script:
        return fetch_script_data(node, record).stat().st_mtime
    ensure_snapshot(node, record)
    return min(float(entry["taken"]) for entry in read_manifest(_get_shared_snapshot_path(node, record)).values())


def load_derivation(node: Node, record: RequestRecord, analysis: Analysis) -> Derivation:
    """Return the derived columns of `analysis`, computing them if they are not cached.

    They are cached beside their source tables and shared by all analyses with the same definitions.
    """
    snapshot, dataset = ensure_snapshot(node, record), node.get_dataset_settings(record)
    manifest = read_manifest(snapshot_directory := _get_shared_snapshot_path(node, record))
    cache_directory = cache.get_cache_directory(node.directory, record.specification.dataset or "", dataset)
    is_current = manifest.items() <= read_manifest(cache_directory).items()
    return DerivationCache(
        snapshot,
        dataset.patient_column,
        dataset.dates,
        directory=cache_directory / DERIVED_DIRECTORY if is_current else snapshot_directory,
        snapshot_id=f"{cache_directory.name} {sorted(manifest.items())}",
        spill_directory=snapshot_directory,
    ).load_derivation(analysis)


def _get_shared_snapshot_path(node: Node, record: RequestRecord) -> Path:
    return _get_snapshot_path(node, node.request_repository.get(record.study) or record)


def load_script_data(node: Node, record: RequestRecord) -> Any:
    """Return the decoded input data of a script, fetching it if necessary."""
    return wire.decode(fetch_script_data(node, record).read_bytes())


def fetch_script_data(node: Node, record: RequestRecord) -> Path:
    """Fetch and store a script's input data unless it is already stored, and return the file's path.

    Raise SiteRefusedError if the data exceeds the limits of the wire format.
    """
    assert record.job.script is not None
    path = _get_snapshot_path(node, record)
    if not path.exists():
        dataset, opted_out_ids = node.get_dataset_settings(record), opt_outs.load_pinned_opt_outs(node, record)
        data = record.job.script.fetch_data(
            open_source(dataset, node.directory), opted_out_ids if dataset.patient_column else ()
        )
        try:
            frames = wire.encode(data)
        except InvalidInputError as error:
            raise SiteRefusedError(RefusalCode.TOO_MUCH_DATA, str(error)) from None
        write_atomically(path, frames, replace=False)
    return path


def delete_script_data(node: Node, record: RequestRecord) -> None:
    """Delete a script's stored input data, so that it is fetched again."""
    _get_snapshot_path(node, record).unlink(missing_ok=True)


def delete_expired_data(node: Node) -> None:
    """Delete the snapshots and answers of closed requests, and the caches that no configured dataset uses."""

    def is_closed(name: str) -> bool:
        record = node.request_repository.get(name)
        return record is None or not record.is_open

    for path in (node.directory / "snapshots").glob("*"):
        # A crash can leave a temporary path named `.ID.suffix`.
        if is_closed(path.stem.removeprefix(".") if path.name.startswith(".") else path.name):
            shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)
    cache.delete_unused_caches(node.directory, node.config.datasets)
    for analysis_id in filter(is_closed, node.blob_store.list_analysis_ids()):
        node.blob_store.delete_files(analysis_id)


def _get_snapshot_path(node: Node, record: RequestRecord) -> Path:
    return node.directory / "snapshots" / record.id

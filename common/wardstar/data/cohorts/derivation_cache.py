"""Reuse of derived columns between analyses that have the same definitions."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import pyarrow as pa
lazy import pyarrow.parquet as pq

from wardstar.data.cohorts.derivation import Derivation, derive_columns
from wardstar.data.findings import Finding, FindingCode
from wardstar.data.readers.dates import DateOrder
from wardstar.data.snapshot import Snapshot
from wardstar.filesystem import write_atomically
from wardstar.spec.analysis import Analysis
from wardstar.spec.cohorts.definitions import Definitions

MAX_CACHED_FILES = 20
"""The limit applies to each directory."""


@dataclass(frozen=True)
class DerivationCache:
    """The derivations of one snapshot, cached in memory and, if `directory` is set, on disk."""

    snapshot: Snapshot
    patient_column: str | None
    date_order: DateOrder | None
    directory: Path | None = None
    snapshot_id: str = ""
    """Identifies `snapshot`, `patient_column` and `date_order`, so that several caches can share `directory`."""
    spill_directory: Path | None = None
    _derivations: dict[str, Derivation] = field(default_factory=dict, init=False, repr=False)

    def load_derivation(self, analysis: Analysis) -> Derivation:
        """Return the derived columns of `analysis`, computing them if they are not cached."""
        key = hashlib.sha256(f"{self.snapshot_id}\0{_get_definition_key(analysis)}".encode()).hexdigest()
        if key not in self._derivations:
            path = self.directory and self.directory / f"{key}.derived"
            if not (derivation := path and _read_derivation(path)):
                derivation = derive_columns(
                    self.snapshot, self.patient_column, analysis, self.date_order, self.spill_directory
                )
                if path:
                    _write_derivation(path, derivation)
            self._derivations[key] = derivation
        return self._derivations[key]


def _get_definition_key(analysis: Analysis) -> str:
    """Return a key that is equal only for analyses that derive the same columns from a snapshot."""
    inputs = [name for derived in analysis.derive.values() for name in derived.inputs]
    inputs += [name for criterion in analysis.criteria.values() for name in criterion.where]
    inputs += [*analysis.list_columns_read(), *(name for name, derived in analysis.derive.items() if derived.formula)]
    declared = {name: analysis.variables.get(name) for name in inputs}
    return f"{declared}{analysis.model_dump_json(include=set(Definitions.model_fields))}"


def _read_derivation(path: Path) -> Derivation | None:
    with suppress(FileNotFoundError), pq.ParquetFile(path) as file:
        record_counts, warnings = (
            [Finding(**fields | {"code": FindingCode(fields["code"])}) for fields in findings]
            for findings in json.loads(file.schema_arrow.metadata[b"findings"])
        )
        return Derivation(file.read(), record_counts, warnings)
    return None


def _write_derivation(path: Path, derivation: Derivation) -> None:
    findings = json.dumps([derivation.record_counts, derivation.warnings], default=asdict)
    pq.write_table(derivation.table.replace_schema_metadata({"findings": findings}), sink := pa.BufferOutputStream())
    with suppress(FileNotFoundError):  # A concurrent cache refresh may delete the directory.
        write_atomically(path, [memoryview(sink.getvalue())])
        paths_by_age = sorted(path.parent.glob("*.derived"), key=lambda path: path.stat().st_mtime)
        for expired_path in paths_by_age[:-MAX_CACHED_FILES]:
            expired_path.unlink()

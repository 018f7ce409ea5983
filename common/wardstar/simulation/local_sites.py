"""Loading of local files and data frames as simulated sites, with the same readers that nodes use."""

import codecs
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa

from wardstar.data.cohorts.builder import build_cohort
from wardstar.data.cohorts.cohort import Cohort
from wardstar.data.cohorts.derivation_cache import DerivationCache
from wardstar.data.fhir.patients import IDENTIFIERS_COLUMN, PATIENT_ID
from wardstar.data.fhir.tables import load_custom_views
from wardstar.data.findings import Finding, FindingCode
from wardstar.data.readers.dates import DateOrder
from wardstar.data.readers.delimited import DecimalMark
from wardstar.data.readers.values import normalize_column_name
from wardstar.data.snapshot import PATIENT_TABLE, Snapshot
from wardstar.data.sources.base import Source
from wardstar.data.sources.directory import DirectorySource
from wardstar.engine.validation import ValidatedAnalysis
from wardstar.errors import InvalidInputError, SettingRequiredError, SiteRefusedError, SourceError
from wardstar.spec.cohorts.entries import normalize_table_name
from wardstar.views import View

_MISCODING_THRESHOLD_ROWS = 20


@dataclass
class LocalSites:
    """The data of each simulated site, and the options for reading it."""

    sources: Sequence[Any] | Mapping[str, Any]
    encoding: str = "utf-8"
    decimal: DecimalMark | None = None
    sheet: str | None = None
    columns: Sequence[str] = ()
    dates: DateOrder | None = None
    views: Sequence[str | Path] = ()

    def __post_init__(self) -> None:
        if isinstance(sites := self.sources, str | Path) or not len(sites):
            raise InvalidInputError("give a list with one file or directory for each site")
        self.by_name = (
            {name.lower(): data for name, data in sites.items()} if isinstance(sites, Mapping) else _name_sites(sites)
        )
        paths = [Path(data).resolve() for data in self.by_name.values() if isinstance(data, str | Path)]
        if len(set(paths)) < len(paths):
            raise InvalidInputError(
                "two sites are the same file or directory, whose patients would count twice; give it once"
            )
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise InvalidInputError.for_field(
                "encoding", "is unknown; use one such as utf-8, cp1252 or utf-16"
            ) from None
        self._cached_sites: dict[tuple[str, str | None], _LocalSite] | None = None

    @contextmanager
    def cache_snapshots(self) -> Iterator[None]:
        """Cache snapshots and derivations within the block, so that several analyses read each site only once."""
        self._cached_sites = {}
        try:
            yield
        finally:
            for site in self._cached_sites.values():
                site.close()
            self._cached_sites = None

    def open_sources(self, patient_column: str | None) -> dict[str, Any]:
        """Return each site's data by name, with every path opened as a source."""
        reader_options: dict[str, Any] = {
            name: getattr(self, name) for name in ("encoding", "decimal", "sheet", "columns")
        }
        return {
            name: DirectorySource(Path(data), patient_column, **reader_options)
            if isinstance(data, str | Path)
            else data
            for name, data in self.by_name.items()
        }

    def load_cohorts(self, job: ValidatedAnalysis) -> tuple[dict[str, Cohort], list[str]]:
        """Return each site's cohort for `job`, and the data-quality warnings that a steward would see.

        Raise SourceError, naming the site, if its data cannot be used.
        """
        cohorts, warnings, views = {}, [], load_custom_views([Path(view) for view in self.views])
        patient_column = job.analysis.patient
        for name, data in self.open_sources(patient_column).items():
            site = _LocalSite(data, views, patient_column, self.dates)
            try:
                if self._cached_sites is None:
                    with closing(site):
                        cohorts[name], site_warnings = site.load_cohort(job)
                else:
                    site = self._cached_sites.setdefault((name, patient_column), site)
                    cohorts[name], site_warnings = site.load_cohort(job)
            except SettingRequiredError as error:
                raise SourceError(f"site {name}: {error.format_message(f'give `--{error.setting}`')}") from None
            except (SiteRefusedError, SourceError) as error:
                raise SourceError(f"site {name}: {error}") from None
            warnings += [f"Site {name}, {warning}." for warning in site_warnings]
        return cohorts, warnings


def _name_sites(sites: Sequence[Any]) -> dict[str, Any]:
    """Name the sites after their files, using as few dot-separated parts as are unique, or else number them."""
    file_names = [Path(site).name.lower() if isinstance(site, str | Path) else "" for site in sites]
    for part_count in (1, 2):
        names = [
            re.sub(r"[^a-z0-9_-]+", "-", "-".join(file_name.split(".")[:part_count])).strip("-_")[:60]
            for file_name in file_names
        ]
        if all(names) and len(set(names)) == len(names):
            return dict(zip(names, sites, strict=True))
    return {f"site-{number}": site for number, site in enumerate(sites, 1)}


@dataclass
class _LocalSite:
    """One site's data, whose snapshots and derivations are cached until `close`."""

    data: Any
    views: Mapping[str, View]
    patient_column: str | None
    date_order: DateOrder | None

    def __post_init__(self) -> None:
        self._cleanup = ExitStack()
        self._caches: dict[frozenset[str], DerivationCache] = {}

    def close(self) -> None:
        self._cleanup.close()

    def load_cohort(self, job: ValidatedAnalysis) -> tuple[Cohort, list[str]]:
        if (names := frozenset(job.analysis.tables_read)) not in self._caches:
            snapshot = self._read_snapshot(job.analysis.tables_read)
            # The column also marks a table that was flattened from FHIR earlier, such as by `wardstar split`.
            is_from_fhir = IDENTIFIERS_COLUMN in snapshot.list_columns(PATIENT_TABLE)
            patient_column = self.patient_column or (PATIENT_ID if is_from_fhir else None)
            self._caches[names] = DerivationCache(snapshot, patient_column, self.date_order)
        cache = self._caches[names]
        derivation = cache.load_derivation(job.analysis) if job.analysis.has_definitions else None
        encoded, _ = build_cohort(cache.snapshot, cache.patient_column, job.cohort_request, derivation, self.date_order)
        warnings = list(_iter_warnings(encoded.findings, len(encoded.table_rows)))
        if derivation:
            warnings += (f"{finding.label}: {finding.count:,}" for finding in derivation.warnings)
        return encoded.cohort, warnings

    def _read_snapshot(self, event_tables: Collection[str]) -> Snapshot:
        if not isinstance(self.data, Source):
            return _build_memory_snapshot(self.data)
        tables = self.data.open_tables(self.views)
        if not event_tables and not self.views:
            return Snapshot({PATIENT_TABLE: tables.read_patient_table()}, tables.keys)
        output_directory = Path(self._cleanup.enter_context(TemporaryDirectory()))
        return tables.write_snapshot(tables.list_required_tables(event_tables), output_directory)


def _iter_warnings(findings: Iterable[Finding], row_count: int) -> Iterator[str]:
    """Yield a warning for each mostly unusable column and each empty set of events.

    A steward sees these counts before approving, and a pooled result could not identify the site. Raise SourceError for
    ambiguous dates.
    """
    for finding in findings:
        match finding.code:
            case FindingCode.AMBIGUOUS_DATE:
                raise SourceError(
                    f"`{finding.column or finding.events}` has dates such as 03/04/2020, which could be day-first or "
                    "month-first; write them as 2020-04-03, or give `--dates day-first` or `--dates month-first`"
                )
            case FindingCode.MISSING | FindingCode.UNKNOWN_LEVEL:
                if finding.count > max(row_count / 2, _MISCODING_THRESHOLD_ROWS):
                    yield (
                        f"{finding.label} in {finding.count:,} of {row_count:,} rows; "
                        "check how it is coded (FHIR gives codes, not their names)"
                    )
            case FindingCode.RECORDS if not finding.count:
                yield f"{finding.events}: no record matches; check the table and the codes"


def _build_memory_snapshot(data: Any) -> Snapshot:
    """Return a snapshot of one table, or of a mapping from names to tables with the patient table as `patient`."""
    has_multiple_tables = isinstance(data, Mapping) and hasattr(data.get(PATIENT_TABLE), "columns")
    tables = {
        normalize_table_name(name): pa.table(table)
        for name, table in (data if has_multiple_tables else {PATIENT_TABLE: data}).items()
    }
    return Snapshot(
        {
            name: table.rename_columns(list(map(normalize_column_name, table.column_names)))
            for name, table in tables.items()
        }
    )

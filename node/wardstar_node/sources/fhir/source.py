"""Data sources that read a FHIR R4 server, by search or by bulk `$export`."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from wardstar.data.fhir.patients import Resource, deduplicate_patients, get_record_key
from wardstar.data.fhir.query import FhirQuery, build_count_bundle, build_searchset_bundle
from wardstar.data.fhir.tables import FhirTables
from wardstar.data.fhir.validity import SAMPLE_SIZE, summarize_validity
from wardstar.data.opt_outs import OptOutMatcher, exclude_opted_out_resources
from wardstar.data.sources.base import Source
from wardstar.errors import RefusalCode, SiteRefusedError, SourceError
from wardstar.views import View
from wardstar_node.config.servers import FhirSettings
from wardstar_node.sources.fhir.export import BulkExport
from wardstar_node.sources.fhir.http import FhirClient, RequestRejectedError
from wardstar_node.sources.fhir.paging import fetch_all_entries, fetch_first_page, iter_page_entries, stream_entries

PAGE_SIZE = 500
MAX_SAMPLE_POLLS = 10


class _FhirServerSource(Source):
    def __init__(self, settings: FhirSettings, base_directory: Path) -> None:
        self.location = settings.url
        self._settings = settings
        self._base_directory = base_directory

    @abstractmethod
    def iter_resources(self, types: Collection[str]) -> Iterator[Resource]:
        """Stream all resources of `types`."""

    def open_tables(self, views: Mapping[str, View] = frozendict()) -> FhirTables:
        return FhirTables(self.iter_resources, views)

    def read_objects(self, keys: Sequence[str]) -> dict[str, bytes]:
        raise SiteRefusedError(RefusalCode.UNSUPPORTED, "a FHIR server holds no files; use the data type `fhir`")


class FhirExportSource(_FhirServerSource):
    """A source that starts a new bulk `$export` for each read and deletes it afterwards."""

    def iter_resources(self, types: Collection[str]) -> Iterator[Resource]:
        """Export all `types` in one job, and yield the resources one type at a time."""
        with self._open_export(*types) as export:
            for resource_type in types:
                yield from export.stream_resources(resource_type)

    def search_resources(self, query: str, opted_out: Collection[str]) -> dict[str, Any]:
        """Export the query's type, and the Patients if there are opt-outs. Refuse a query that has filters."""
        parsed_query = FhirQuery.parse(query)
        parsed_query.require_unfiltered("exports")
        with self._open_export(parsed_query.type, *(["Patient"] if opted_out else [])) as export:
            patients = deduplicate_patients(export.stream_resources("Patient")) if opted_out else []
            resources = export.list_resources(parsed_query.type)
        return parsed_query.build_response(
            exclude_opted_out_resources(resources, patients, opted_out, f"the export of {self.location}")
        )

    def probe(self) -> str:
        """Start a Patient export, validate a sample if it completes within MAX_SAMPLE_POLLS polls, and delete it."""
        with self._open_export("Patient") as export:
            if export.wait_until_complete(MAX_SAMPLE_POLLS):
                summary = summarize_validity(export.sample_resources("Patient", SAMPLE_SIZE))
            else:
                summary = "it takes a while, so it was cancelled and no file was read"
        return f"{self.location} accepts an $export; {summary}"

    @contextmanager
    def _open_export(self, *types: str) -> Iterator[BulkExport]:
        assert self._settings.export is not None
        with FhirClient(self._settings, self._base_directory) as client:
            export = BulkExport(client, self._settings.export, types, self._base_directory)
            try:
                yield export
            finally:
                export.delete()


class FhirSearchSource(_FhirServerSource):
    """A source that reads resources through paged searches."""

    def iter_resources(self, types: Collection[str]) -> Iterator[Resource]:
        """Run one unfiltered search for each of `types`, and yield the matches of every page."""
        with FhirClient(self._settings, self._base_directory) as client:
            for resource_type in types:
                yield from _stream_all_resources(client, resource_type)

    def search_resources(self, query: str, opted_out: Collection[str]) -> dict[str, Any]:
        """Forward `query` to the server and filter the result. Opt-outs require reading every Patient first."""
        parsed_query = FhirQuery.parse(query)
        if opted_out and not parsed_query.is_count_only and _may_omit_patient_reference(parsed_query):
            raise SiteRefusedError(
                RefusalCode.UNSUPPORTED, "opt-outs need whole resources; remove `_elements` and `_summary`"
            )
        with FhirClient(self._settings, self._base_directory) as client:
            patients = _stream_all_resources(client, "Patient") if opted_out else ()
            matcher = OptOutMatcher(opted_out, deduplicate_patients(patients))
            try:
                if not parsed_query.is_count_only:
                    entries = fetch_all_entries(client, _add_page_size(parsed_query))
                    return build_searchset_bundle(
                        [entry for entry in entries if not matcher.is_excluded(entry["resource"])]
                    )
                if not opted_out:
                    return build_count_bundle(self._get_total(fetch_first_page(client, parsed_query)))
                # Count locally, because the server's total would include patients who opted out.
                matches = _iter_matches(stream_entries(client, _add_page_size(parsed_query.to_match_query())))
                included = (resource for resource in matches if not matcher.is_excluded(resource))
                return build_count_bundle(
                    len({get_record_key(resource) or index for index, resource in enumerate(included)})
                )
            except RequestRejectedError as error:
                raise SiteRefusedError(RefusalCode.UNSUPPORTED, f"{error}; change the query") from None

    def probe(self) -> str:
        """Fetch one page of Patients and validate up to SAMPLE_SIZE of them."""
        query = FhirQuery("Patient", (("_count", str(SAMPLE_SIZE)),))
        with FhirClient(self._settings, self._base_directory) as client, _translate_search_errors():
            patients = list(_iter_matches(iter_page_entries(fetch_first_page(client, query), query)))
        return f"{self.location} answers; {summarize_validity(patients[:SAMPLE_SIZE])}"

    def _get_total(self, page: Resource) -> int:
        total = page.get("total")
        if not isinstance(total, int):
            raise RequestRejectedError(f"{self.location} answers a count with no total")
        return total


def _stream_all_resources(client: FhirClient, resource_type: str) -> Iterator[Resource]:
    with _translate_search_errors(resource_type):
        yield from _iter_matches(stream_entries(client, _add_page_size(FhirQuery(resource_type))))


def _iter_matches(entries: Iterable[Resource]) -> Iterator[Resource]:
    return (entry["resource"] for entry in entries if entry["search"]["mode"] == "match")


@contextmanager
def _translate_search_errors(resource_type: str = "Patient") -> Iterator[None]:
    try:
        yield
    except RequestRejectedError as error:
        if error.status == 404:
            raise SourceError(f"{error}; check that `url` is the FHIR base, which often ends in /fhir") from None
        raise SourceError(
            f"{error}; allow this account to search all {resource_type}s. If the server searches only one patient "
            "at a time, set `export: true` under `fhir` to read it by bulk $export"
        ) from None


def _add_page_size(query: FhirQuery) -> FhirQuery:
    """Request large pages, unless the query sets `_count` or has includes, which servers limit per page."""
    if any(name.startswith(("_count", "_include", "_revinclude")) for name, _ in query.parameters):
        return query
    return FhirQuery(query.type, (*query.parameters, ("_count", str(PAGE_SIZE))))


def _may_omit_patient_reference(query: FhirQuery) -> bool:
    """Return whether the query could strip a resource's patient reference. A Patient always keeps its id."""
    if query.type == "Patient" and not any("include" in name for name, _ in query.parameters):
        return False
    return any(
        name.startswith("_elements") or (name.startswith("_summary") and value not in ("false", "data"))
        for name, value in query.parameters
    )

"""The FHIR resources in a dataset's Bundle and NDJSON files."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

from wardstar.data.fhir.bundles import Bundle, ReferenceResolver, SearchPage, read_bundle
from wardstar.data.fhir.patients import (
    FULL_URL_KEY,
    RESOURCE_TYPE_PATTERN,
    Resource,
    deduplicate_patients,
    select_latest_versions,
)
from wardstar.data.readers import formats
from wardstar.data.readers.formats import FileFormat
from wardstar.errors import SourceError

_RESOURCE_LINE_START = re.compile(rf'\{{ ?"resourceType": ?"{RESOURCE_TYPE_PATTERN}"')


@dataclass(frozen=True)
class FhirFiles:
    """A set of FHIR files, read by key through the callbacks `read_text` and `iter_lines`."""

    keys: list[str]
    read_text: Callable[[str], str]
    iter_lines: Callable[[str], Iterator[str]]

    def has_content(self) -> bool:
        """Return whether there is a Bundle or a non-blank line.

        Empty NDJSON could equally be an empty non-FHIR table.
        """
        return self._has_bundles() or any(
            line.strip("\ufeff \t\n") for key in self.keys for line in self.iter_lines(key)
        )

    def stream_resources(self, types: Collection[str]) -> Iterator[Resource]:
        """Yield the resources of `types` in a single pass, which resolves only references within a Bundle."""
        resolver = ReferenceResolver()
        for bundle in self._iter_bundles(types):
            urls_by_reference = {target: full_url for full_url, target in bundle.references_by_url.items()}
            for resource in bundle.resources:
                if resource["resourceType"] in types:
                    if urls_by_reference:
                        resolver.resolve_references(resource, bundle)
                        resource[FULL_URL_KEY] = urls_by_reference.get(f"{resource['resourceType']}/{resource['id']}")
                    yield resource

    def read_patients(self) -> list[Resource]:
        """Return the Patients of all files, deduplicated by id and trimmed."""
        return deduplicate_patients(
            patient for bundle in self._iter_bundles(["Patient"]) for patient in bundle.filter_by_type("Patient")
        )

    def read_resolved_resources(self, resource_type: str) -> list[Resource]:
        """Return the last version of each `resource_type` resource, with Patient references resolved across files."""
        resolver = ReferenceResolver() if self._has_bundles() else None
        if resolver:
            for bundle in self._iter_bundles(["Patient"]):
                resolver.index_patients(bundle)

        def iter_resources() -> Iterator[Resource]:
            for bundle in self._iter_bundles([resource_type]):
                for resource in bundle.filter_by_type(resource_type):
                    if resolver:
                        resolver.resolve_references(resource, bundle)
                    yield resource

        return select_latest_versions(iter_resources())

    def _has_bundles(self) -> bool:
        return FileFormat.BUNDLE in map(formats.detect_format, self.keys)

    def _iter_bundles(self, types: Collection[str]) -> Iterator[Bundle]:
        """Yield each Bundle file, and each NDJSON resource of `types` as a Bundle with one entry."""
        pages: dict[str, SearchPage] = {}
        for key in self.keys:
            if formats.detect_format(key) is FileFormat.BUNDLE:
                bundle = read_bundle(self.read_text(key), key)
                if bundle.page:
                    pages[key] = bundle.page
                yield bundle
            else:
                yield from (
                    Bundle([resource], {}) for resource in _read_ndjson_resources(self.iter_lines(key), key, types)
                )
        _require_all_pages(pages)


def _read_ndjson_resources(lines: Iterable[str], key: str, types: Collection[str]) -> Iterator[Resource]:
    """Yield the FHIR resources of `types` from NDJSON `lines`.

    Raise SourceError for a line that is invalid JSON, is not a resource, or is a Bundle.
    """
    type_pattern = re.compile("|".join(f'"{name}"' for name in types))
    for line_number, line in enumerate(lines, 1):
        line = line.strip("\ufeff \t\n")
        # Skip JSON parsing for resources of other types, which are most lines of an export.
        if not line or (not type_pattern.search(line) and _RESOURCE_LINE_START.match(line) and line.endswith("}")):
            continue
        try:
            resource = json.loads(line)
        except ValueError, RecursionError:
            raise SourceError(f"{key}: line {line_number} is not valid JSON; write one resource a line") from None
        resource_type = resource.get("resourceType") if isinstance(resource, dict) else None
        if isinstance(resource_type, str) and resource_type in types:
            yield resource
        elif not isinstance(resource_type, str) or not re.fullmatch(RESOURCE_TYPE_PATTERN, resource_type):
            raise SourceError(
                f"{key}: line {line_number} is not a FHIR resource; correct its `resourceType`, "
                "or keep tables apart from FHIR"
            )
        elif resource_type == "Bundle":
            raise SourceError(
                f"{key}: line {line_number} is a Bundle; write one of its resources a line, or save it as .json"
            )


def _require_all_pages(pages: dict[str, SearchPage]) -> None:
    completed_types = {page.resource_type for page in pages.values() if page.is_last}
    match_counts = Counter[str | None]()
    for page in pages.values():
        match_counts[page.resource_type] += page.match_count
    for key, page in pages.items():
        # A page with no match has no known type, so it could belong to any search.
        last_page_types = completed_types & {page.resource_type, None} if page.resource_type else completed_types
        if not page.is_last and not last_page_types:
            raise SourceError(f"{key} is a page of a search whose last page is missing; save every page")
        if page.resource_type and page.total > (match_count := match_counts[page.resource_type]):
            raise SourceError(
                f"{key} announces {page.total:,} matches, and its pages hold {match_count:,}; save every page"
            )

"""Reader for FHIR Bundle files. It gives every resource an id and rewrites references to `Type/id`."""

import json
import re
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from wardstar.data.fhir.patients import (
    RESOURCE_TYPE_PATTERN,
    Resource,
    get_elements,
    get_primitive_text,
    iter_reference_conditions,
)
from wardstar.errors import SourceError

_BUNDLE_TYPES = ("transaction", "batch", "collection", "searchset")
_INCOMPLETE_ISSUE_CODES = ("incomplete", "too-costly", "not-supported", "timeout", "throttled")


@dataclass(frozen=True)
class SearchPage:
    """Paging metadata of a searchset Bundle."""

    resource_type: str | None
    """The type of the page's first match, or None if it has no match."""
    match_count: int
    total: int
    is_last: bool


@dataclass(frozen=True)
class Bundle:
    """The resources of one Bundle, with paging metadata if it is a searchset."""

    resources: list[Resource]
    references_by_url: dict[str, str]
    """Maps an entry's `fullUrl` to `Type/id`."""
    page: SearchPage | None = None

    def filter_by_type(self, resource_type: str) -> list[Resource]:
        """Return the resources of `resource_type`."""
        return [resource for resource in self.resources if resource["resourceType"] == resource_type]


def read_bundle(text: str, key: str) -> Bundle:
    """Parse the file `key` from `text`. A single resource is treated as a Bundle with one entry.

    Raise SourceError if the file is malformed, has an unsupported Bundle type or reports that it is incomplete.
    """
    try:
        document = json.loads(text)
    except ValueError, RecursionError:
        raise SourceError(
            f"{key} is not valid JSON; copy it again or, if it has an object a line, name it .ndjson"
        ) from None
    if not _is_resource(document):
        raise SourceError(f"{key} is not a FHIR Bundle; save a table as .ndjson or CSV, and move other files away")
    if document["resourceType"] != "Bundle":
        document = {"type": "collection", "entry": [{"resource": document}]}
    if document.get("type") not in _BUNDLE_TYPES:
        raise SourceError(
            f"{key} is a Bundle of another `type` than {', '.join(_BUNDLE_TYPES)}; export it as one of those"
        )
    resources, references_by_url, match_types = [], {}, []
    entries = document.get("entry") or []
    occurrence_counts: Counter[str] = Counter()

    def get_content_key(resource: Resource) -> str:
        """Return a key based on content. A positional key would change a patient's id when another is removed."""
        occurrence_counts[content := json.dumps(resource, sort_keys=True)] += 1
        return f"{key} {occurrence_counts[content]} {content}"

    for entry_number, entry in enumerate(entries if isinstance(entries, list) else [entries], 1):
        resource = _read_entry(entry, f"{key}: entry {entry_number}", get_content_key)
        resources.append(resource)
        is_included = any(search.get("mode") == "include" for search in get_elements(entry.get("search")))
        if not (is_included or resource["resourceType"] == "OperationOutcome"):
            match_types.append(resource["resourceType"])
        if full_url := get_primitive_text(entry.get("fullUrl")):
            references_by_url[full_url] = f"{resource['resourceType']}/{resource['id']}"
    page = SearchPage(
        next(iter(match_types), None),
        len(match_types),
        get_bundle_total(document),
        not get_bundle_link(document, "next"),
    )
    return Bundle(resources, references_by_url, page if document["type"] == "searchset" else None)


def get_bundle_total(bundle: Resource) -> int:
    """Return `Bundle.total`, the number of matches on all pages, or 0 if it is absent."""
    return total if isinstance(total := bundle.get("total"), int) else 0


def get_bundle_link(bundle: Resource, relation: str) -> str | None:
    """Return the URL of the first link with `relation`, or None."""
    links = (link.get("url") for link in get_elements(bundle.get("link")) if link.get("relation") == relation)
    return get_primitive_text(next(links, None))


def is_incomplete_outcome(resource: Resource) -> bool:
    """Return whether `resource` is an OperationOutcome that reports an error or incomplete results."""
    return resource.get("resourceType") == "OperationOutcome" and any(
        issue.get("severity") in ("error", "fatal")
        or issue.get("code") in _INCOMPLETE_ISSUE_CODES
        or "truncat" in str(issue).lower()
        for issue in get_elements(resource.get("issue"))
    )


class ReferenceResolver:
    """Rewrites references within a Bundle, and references to a Patient of any indexed Bundle, to `Type/id`."""

    def __init__(self) -> None:
        self._patient_references: defaultdict[str, set[str]] = defaultdict(set)

    def index_patients(self, bundle: Bundle) -> None:
        """Record the `fullUrl` and the conditional references of each Patient in `bundle`."""
        for full_url, target in bundle.references_by_url.items():
            if target.startswith("Patient/"):
                self._patient_references[full_url].add(target)
        for patient in bundle.filter_by_type("Patient"):
            if id := get_primitive_text(patient.get("id")):
                for condition in iter_reference_conditions(patient):
                    self._patient_references[f"Patient?{condition}"].add(f"Patient/{id}")

    def resolve_references(self, resource: Resource, bundle: Bundle) -> None:
        """Rewrite every reference in `resource`, an entry of `bundle`, in place."""
        pending: list[Any] = [resource]
        while pending:
            value = pending.pop()
            if isinstance(value, list):
                pending += value
            elif isinstance(value, dict):
                if isinstance(reference := value.get("reference"), str):
                    target = bundle.references_by_url.get(reference)
                    value["reference"] = target or self._resolve_patient_reference(reference)
                pending += value.values()

    def _resolve_patient_reference(self, reference: str) -> str:
        """Return `Patient/id` if `reference` matches exactly one patient, and otherwise `reference` unchanged."""
        conditional = re.search(r"(?:^|/)(Patient\?.*)", reference)
        targets = self._patient_references.get(unquote(conditional[1]) if conditional else reference, set())
        return next(iter(targets)) if len(targets) == 1 else reference


def _is_resource(value: Any) -> bool:
    return isinstance(value, dict) and bool(re.fullmatch(RESOURCE_TYPE_PATTERN, str(value.get("resourceType") or "")))


def _read_entry(entry: Any, location: str, get_content_key: Callable[[Resource], str]) -> Resource:
    request = next(iter(get_elements(entry.get("request"))), {}) if isinstance(entry, dict) else {}
    if str(request.get("method")).upper() in ("DELETE", "PATCH"):
        raise SourceError(f"{location} changes or deletes a resource; load it into a server, and read that instead")
    if not isinstance(entry, dict) or not _is_resource(entry.get("resource")):
        raise SourceError(f"{location} holds no FHIR resource; export the Bundle again")
    resource: Resource = entry["resource"]
    if resource["resourceType"] == "Bundle":
        raise SourceError(f"{location} is a Bundle itself; save each Bundle as a file")
    if is_incomplete_outcome(resource):
        raise SourceError(f"{location} says that the Bundle is incomplete; export it again")
    return resource | {"id": get_primitive_text(resource.get("id")) or _generate_id(entry, request, get_content_key)}


def _generate_id(entry: Resource, request: Resource, get_content_key: Callable[[Resource], str]) -> str:
    """Derive an id for an entry that has none. Entries that a server would store as one resource get the same id."""
    resource_type = entry["resource"]["resourceType"]
    target, full_url = (get_primitive_text(url) or "" for url in (request.get("url"), entry.get("fullUrl")))
    for url in (target, full_url):
        if id_match := re.search(rf"(?:^|/){resource_type}/([^/?#]+)", url.partition("?")[0]):
            return id_match[1]
    condition = (get_primitive_text(request.get("ifNoneExist")) or "").split("?", 1)[-1] or target.partition("?")[2]
    if not condition and full_url.startswith("urn:uuid:"):
        return full_url.removeprefix("urn:uuid:")
    return str(
        uuid.uuid5(uuid.NAMESPACE_URL, ascii(unquote(condition) or full_url or get_content_key(entry["resource"])))
    )

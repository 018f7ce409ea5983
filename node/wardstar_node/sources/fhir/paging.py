"""Pagination of FHIR searches. A search either returns every match or raises SourceError."""

import re
from collections.abc import Callable, Iterator
from urllib.parse import SplitResult, parse_qsl, urljoin, urlsplit

from wardstar.data.fhir.bundles import get_bundle_link, get_bundle_total, is_incomplete_outcome
from wardstar.data.fhir.patients import Resource, get_elements, get_primitive_text
from wardstar.data.fhir.query import FhirQuery
from wardstar.errors import SourceError
from wardstar_node.sources.fhir.http import FhirClient, RequestRejectedError

MAX_RESOURCES = 10_000_000
MAX_STREAMED_RESOURCES = 200_000_000
MAX_IDLE_PAGES = 200
MAX_SEARCH_ATTEMPTS = 3

# These parameters do not affect which resources match, so a server may omit them from its `self` link.
_PRESENTATION_PARAMETERS = {"_count", "_offset", "_sort", "_total", "_summary", "_elements"}


class _IncompleteSearchError(SourceError):
    """The search ended before its last match. Restarting it may succeed."""


def fetch_first_page(client: FhirClient, query: FhirQuery) -> Resource:
    """Return the first page.

    Raise RequestRejectedError if its `self` link shows that the server ignored a parameter.
    """
    page = _fetch_page(client, f"{client.url}/{query}")
    self_link = get_bundle_link(page, "self")
    if self_link and not re.search(r"_getpages=|/__page/", self_link):
        applied_names = {
            name.partition(":")[0] for name, _ in parse_qsl(_split_url(self_link).query, keep_blank_values=True)
        }
        requested_names = {name.partition(":")[0] for name, _ in query.parameters}
        if ignored := sorted(requested_names - applied_names - _PRESENTATION_PARAMETERS):
            raise RequestRejectedError(f"{client.url} ignores the search parameter {', '.join(ignored)}")
    return page


def fetch_all_entries(client: FhirClient, query: FhirQuery) -> list[Resource]:
    """Return the deduplicated entries of all pages. Raise SourceError above `MAX_RESOURCES`."""
    entries: dict[object, Resource] = {}
    for entry in stream_entries(client, query, on_restart=entries.clear):
        resource = entry["resource"]
        key = (str(resource.get("resourceType")), get_primitive_text(resource.get("id")) or len(entries))
        if key not in entries or entry["search"]["mode"] == "match":
            entries[key] = entry
        if len(entries) > MAX_RESOURCES:
            raise SourceError(f"the search gives more than {MAX_RESOURCES:,} resources; narrow it")
    return list(entries.values())


def stream_entries(
    client: FhirClient, query: FhirQuery, on_restart: Callable[[], None] = lambda: None
) -> Iterator[Resource]:
    """Yield the entries of all pages, calling `on_restart` before an incomplete search is retried.

    An entry may be yielded more than once, because pages can overlap and a search can restart.
    """
    for attempt in range(MAX_SEARCH_ATTEMPTS):
        try:
            yield from _follow_pages(client, query)
            return
        except _IncompleteSearchError:
            if attempt == MAX_SEARCH_ATTEMPTS - 1:
                raise
            on_restart()


def iter_page_entries(page: Resource, query: FhirQuery) -> Iterator[Resource]:
    """Yield the page's matched and included resources, each with a `search.mode` even if the server omitted it."""
    for entry in get_elements(page.get("entry")):
        resource = entry.get("resource")
        if not isinstance(resource, dict):
            raise SourceError("the FHIR server sent an entry without its resource; tell its administrator")
        if resource.get("resourceType") != "OperationOutcome":
            included = any(search.get("mode") == "include" for search in get_elements(entry.get("search")))
            mode = "include" if included or resource.get("resourceType") != query.type else "match"
            yield entry | {"search": {"mode": mode}}


def _follow_pages(client: FhirClient, query: FhirQuery) -> Iterator[Resource]:
    url = f"{client.url}/{query}"
    page = fetch_first_page(client, query)
    self_link_path = _split_url(get_bundle_link(page, "self") or "").path
    visited_urls, idle_page_count, streamed_count = {url}, 0, 0
    is_total_estimated = dict(query.parameters).get("_total", "").startswith("estimate")
    match_count, expected_count = 0, 0 if is_total_estimated else get_bundle_total(page)
    page_hashes = {hash(frozenset())}
    while True:
        entries = list(iter_page_entries(page, query))
        page_hash = hash(
            frozenset(get_primitive_text(entry["resource"].get("id")) or (streamed_count,) for entry in entries)
        )
        idle_page_count = idle_page_count + 1 if page_hash in page_hashes else 0
        page_hashes.add(page_hash)
        if (streamed_count := streamed_count + len(entries)) > MAX_STREAMED_RESOURCES:
            raise SourceError(
                f"the search gives more than {MAX_STREAMED_RESOURCES:,} resources; read the server by $export"
            )
        yield from entries
        match_count += sum(entry["search"]["mode"] == "match" for entry in entries)
        # Use the smallest reported total, because resources may be deleted during the search.
        expected_count = min(expected_count, get_bundle_total(page) or expected_count)
        if not (link := get_bundle_link(page, "next")):
            if match_count < expected_count:
                problem = f"ends its pages after {match_count:,} of {expected_count:,} matches"
                raise _IncompleteSearchError(
                    f"{client.url} {problem}; raise its limit on results, or read it by $export"
                )
            return
        url = resolve_next_link(link, client.url, url, query.type, self_link_path)
        if url in visited_urls or idle_page_count > MAX_IDLE_PAGES:
            raise SourceError(f"the pages of {client.url} form a loop; tell its administrator")
        visited_urls.add(url)
        try:
            page = _fetch_page(client, url)
        except RequestRejectedError as error:
            if error.status == 410:
                problem = "repeatedly expires the search before its last page; increase its cursor lifetime"
                raise _IncompleteSearchError(f"{client.url} {problem}") from None
            raise SourceError(f"{error} after its first page; check the base address that it announces") from None


def resolve_next_link(link: str, base_url: str, current_url: str, resource_type: str, self_link_path: str = "") -> str:
    """Rewrite a `next` link as a URL under `base_url`, whatever host and base path the link names.

    `self_link_path` is the path of the first page's `self` link, which reveals the base path that the server assumes.
    """
    _split_url(link)
    target = _split_url(urljoin(current_url if link.startswith("?") else f"{base_url}/", link))
    base_paths = [_split_url(base_url).path]
    if self_link_path.endswith(f"/{resource_type}"):
        base_paths.append(self_link_path.removesuffix(f"/{resource_type}"))
    matching_bases = [path for path in base_paths if f"{target.path}/".startswith(f"{path}/")]
    if matching_bases:
        relative_path = target.path.removeprefix(max(matching_bases, key=len))
    else:
        tail = re.search(rf"/({resource_type}|__page)(/.*)?$", target.path)
        relative_path = tail[0] if tail else ""
    if ".." in relative_path.split("/"):
        raise SourceError(f"a page of {base_url} links outside it; check the base address that the server announces")
    return f"{base_url}{relative_path}?{target.query}".removesuffix("?")


def _fetch_page(client: FhirClient, url: str) -> Resource:
    page = client.get_search_bundle(url)
    for entry in get_elements(page.get("entry")):
        for outcome in get_elements(entry.get("resource")):
            if is_incomplete_outcome(outcome):
                raise SourceError(
                    f"{client.url} says that its answer is incomplete{client.format_outcome(outcome)}; "
                    "narrow the search, or raise the server's limits"
                )
    return page


def _split_url(url: str) -> SplitResult:
    try:
        return urlsplit(url)
    except ValueError:
        raise SourceError("the FHIR server sent a link that is not a valid URL; tell its administrator") from None

"""One FHIR bulk `$export`, from kick-off to deletion. An incomplete export raises SourceError."""

import gzip
import io
import json
import logging
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import count, filterfalse, islice
from pathlib import Path
from typing import Any

import httpx

from wardstar.data.fhir.bundles import get_bundle_link, is_incomplete_outcome
from wardstar.data.fhir.patients import Resource, get_elements, get_primitive_text, select_latest_versions
from wardstar.errors import SourceError
from wardstar.retry import Backoff
from wardstar_node.config.servers import ExportSettings
from wardstar_node.sources.fhir.http import (
    MAX_PAGE_BYTES,
    MAX_WAIT_SECONDS,
    FhirClient,
    FhirResponse,
    RequestRejectedError,
    get_origin,
)
from wardstar_node.sources.fhir.paging import MAX_RESOURCES

MAX_REDIRECTS = 3

log = logging.getLogger(__name__)


def _redact_url_queries(record: logging.LogRecord) -> bool:
    """Remove query strings from the URLs that httpx logs, because a signed URL grants access to patient records."""
    if isinstance(record.args, tuple):
        record.args = tuple(part.copy_with(query=None) if isinstance(part, httpx.URL) else part for part in record.args)
    return True


logging.getLogger("httpx").addFilter(_redact_url_queries)


class BulkExport:
    """A running export of some resource types. The caller must call `delete` when it is done."""

    def __init__(
        self, client: FhirClient, settings: ExportSettings, types: Iterable[str], scratch_directory: Path
    ) -> None:
        """Send the kick-off request. Downloads are buffered in `scratch_directory`."""
        self._scratch_directory = scratch_directory
        self._client = client
        self._settings = settings
        self._description = f"the export of {client.url}"
        scope = f"/Group/{settings.group}" if settings.group else "/Patient" if settings.level == "patient" else ""
        url = f"{client.url}{scope}/$export?_type={','.join(dict.fromkeys(types))}"
        try:
            fhir_response = client.check_status(client.send("GET", url, {"Prefer": "respond-async"}), "$export", 202)
        except RequestRejectedError as error:
            raise SourceError(
                f"{error}; check `url`, allow this account to export, or set `group` or `level` under `export`"
            ) from None
        self._status_url = self._resolve_link(fhir_response.headers.get("Content-Location"), url)

    def list_resources(self, resource_type: str) -> list[Resource]:
        """Return the latest version of each resource of `resource_type`. Raise SourceError above `MAX_RESOURCES`."""
        stream = self.stream_resources(resource_type)
        resources = select_latest_versions(islice(stream, MAX_RESOURCES))
        if next(stream, None):
            raise SourceError(
                f"{self._description} has more than {MAX_RESOURCES:,} resources of a type; export a `group`"
            )
        return resources

    def stream_resources(self, resource_type: str) -> Iterator[Resource]:
        """Wait for the export to finish, then yield the resources of `resource_type`, one file at a time."""
        for file in self._list_output_files(resource_type):
            yield from self._download_resources(file)

    def sample_resources(self, resource_type: str, size: int) -> list[Resource]:
        """Return up to `size` resources from the first output file of `resource_type`."""
        for file in self._list_output_files(resource_type):
            lines = self._fetch_file(file, self._manifest, lambda response: list(islice(_iter_lines(response), size)))
            return get_elements([_parse_json_line(line) for line in lines])
        return []

    def wait_until_complete(self, max_polls: int) -> bool:
        """Poll up to `max_polls` times, at least a second apart, and return whether the export has finished.

        Give up early if Retry-After exceeds `max_polls` seconds.
        """
        for _ in range(max_polls):
            if (fhir_response := self.poll_status()).status == 200 or fhir_response.retry_after_seconds > max_polls:
                break
            time.sleep(max(fhir_response.retry_after_seconds, 1))
        return fhir_response.status == 200

    def _list_output_files(self, resource_type: str) -> list[Resource]:
        return [file for file in self._manifest["output"] if file["type"] == resource_type]

    def poll_status(self) -> FhirResponse:
        """Request the export's status once. Raise SourceError unless the response is 200, 202 or retryable."""
        fhir_response = self._client.send("GET", self._status_url, {"Accept": "application/json"})
        if fhir_response.is_retryable:
            return fhir_response
        return self._check_status(fhir_response, "the export's status", 200, 202)

    def delete(self) -> None:
        """Cancel the export or release its files. A failure is only logged, because the data already read is valid."""
        try:
            self._client.check_status(self._client.send("DELETE", self._status_url), "it", 200, 202, 204, 404, 410)
        except SourceError as error:
            log.warning(f"{self._description} could not be deleted, so its files stay until they expire: {error}")

    @cached_property
    def _manifest(self) -> Resource:
        manifest = self._wait_for_manifest()
        files = manifest.get("output") if isinstance(manifest, dict) else None
        if not isinstance(files, list) or not all(isinstance(file, dict) and file.get("type") for file in files):
            raise SourceError(f"{self._description} ended without a list of its files; tell the server's administrator")
        if get_bundle_link(manifest, "next"):
            raise SourceError(
                f"{self._description} lists only some of its files; turn off the server's partial manifests"
            )
        # Version 4 of the Bulk Data specification renames `error` to `outcome`.
        for errors in filter(None, map(manifest.get, ("error", "outcome"))):
            for file in errors if isinstance(errors, list) else [errors]:
                self._check_error_file(file, manifest)
        return dict(manifest)

    def _wait_for_manifest(self) -> Any:
        deadline, poll_delays = time.monotonic() + self._settings.timeout, iter(Backoff(0.5, MAX_WAIT_SECONDS))
        while (fhir_response := self.poll_status()).status != 200:
            delay_seconds = next(poll_delays)
            if "Retry-After" in fhir_response.headers:
                delay_seconds = max(fhir_response.retry_after_seconds, 0.5)
            if time.monotonic() + delay_seconds > deadline:
                raise SourceError(
                    f"{self._description} takes more than {self._settings.timeout:g} seconds; "
                    "raise `timeout` under `export`"
                )
            time.sleep(delay_seconds)
        return fhir_response.body

    def _check_error_file(self, file: Any, manifest: Resource) -> None:
        """Raise SourceError unless the error file is readable and holds only benign warnings and information."""

        def read_first_failure(response: httpx.Response) -> list[Any]:
            return list(islice(filterfalse(_is_benign_outcome, map(_parse_json_line, _iter_lines(response))), 1))

        try:
            failures = self._fetch_file(get_elements(file)[0], manifest, read_first_failure)
        except SourceError, IndexError:
            failures = [None]
        for failure in failures:
            raise SourceError(
                f"{self._description} is incomplete{self._client.format_outcome(failure)}; see the server's log"
            )

    def _download_resources(self, file: Resource) -> Iterator[Resource]:
        """Yield a file's resources through a temporary file, so that a download can be retried and never stalls."""
        description = f"a {file['type']} file in {self._description}"
        declared_count = get_primitive_text(file.get("count"))

        def read_body(response: httpx.Response) -> None:
            if declared_count is None and not _is_truncation_detectable(response):
                raise SourceError(
                    f"{description} has no length and no `count`, so truncation is undetectable; enable either"
                )
            buffer_file.truncate(buffer_file.seek(0))
            buffer_file.writelines(_iter_lines(response))

        resource_count = 0
        with tempfile.TemporaryFile(dir=self._scratch_directory) as buffer_file:
            self._fetch_file(file, self._manifest, read_body)
            buffer_file.seek(0)
            lines = iter(lambda: buffer_file.readline(MAX_PAGE_BYTES), b"")
            for resource_count, resource in enumerate(map(_parse_json_line, lines), 1):
                if not isinstance(resource, dict) or resource.get("resourceType") != file["type"]:
                    raise SourceError(
                        f"{description} is truncated or corrupt at resource {resource_count:,}; try again"
                    )
                yield resource
        if declared_count not in (None, str(resource_count)):
            raise SourceError(
                f"{description} holds {resource_count:,} resources, not the {declared_count[:20]} announced; try again"
            )

    def _fetch_file(self, file: Resource, manifest: Resource, read_body: Callable[[httpx.Response], Any]) -> Any:
        url = self._resolve_link(file.get("url"), self._status_url)
        authorized = manifest.get("requiresAccessToken") not in (False, "false")
        headers = {"Accept": "application/fhir+ndjson", "Accept-Encoding": "gzip"}
        for redirect_count in count():
            fhir_response = self._client.send("GET", url, headers, authorized=authorized, read_body=read_body)
            if not fhir_response.is_redirect or redirect_count == MAX_REDIRECTS:
                break
            previous_url, url = url, self._resolve_link(fhir_response.headers.get("Location"), url)
            authorized &= get_origin(url) == get_origin(previous_url)
        return self._check_status(fhir_response, "a file of its export", 200).body

    def _check_status(self, fhir_response: FhirResponse, operation: str, *expected_statuses: int) -> FhirResponse:
        try:
            return self._client.check_status(fhir_response, operation, *expected_statuses)
        except RequestRejectedError as error:
            raise SourceError(f"{error}; check this account's rights, and how long the server keeps exports") from None

    def _resolve_link(self, link: Any, current_url: str) -> str:
        """Resolve `link` against `current_url`. Raise SourceError unless it maps to a configured origin."""
        try:
            url = str(httpx.URL(current_url).join(link).copy_with(userinfo=b"")) if link else ""
        except httpx.InvalidURL, TypeError, ValueError:
            url = ""
        if not url:
            raise SourceError(
                f"{self._description} lacks the address of its status or of a file; tell its administrator"
            )
        if get_origin(url) in map(get_origin, (self._client.url, *self._settings.origins)):
            return url
        if (announced_base := self._announced_base) and url.startswith(f"{announced_base}/"):
            return self._client.url + url.removeprefix(announced_base)
        raise SourceError(
            f"{self._description} leads to {get_origin(url)}; if you trust it, add it to `origins` under `export`"
        )

    @cached_property
    def _announced_base(self) -> str:
        """The base URL in the server's CapabilityStatement.

        Behind a proxy, its links use this and not the configured URL.
        """
        statement = self._client.send("GET", f"{self._client.url}/metadata").body
        implementation = get_elements(statement.get("implementation")) if isinstance(statement, dict) else []
        return (get_primitive_text(implementation[0].get("url")) or "").rstrip("/") if implementation else ""


def _is_gzipped(response: httpx.Response) -> bool:
    return bool(response.headers.get("Content-Encoding", "").lower() == "gzip")


def _is_truncation_detectable(response: httpx.Response) -> bool:
    return _is_gzipped(response) or any(name in response.headers for name in ("Content-Length", "Transfer-Encoding"))


def _iter_lines(response: httpx.Response) -> Iterator[bytes]:
    """Yield each non-blank line, and finally an invalid JSON line if the gzip stream is truncated or corrupt.

    The decompression in httpx would not detect truncation.
    """
    body = io.BufferedReader(_ResponseStream(response))
    file = gzip.GzipFile(fileobj=body) if _is_gzipped(response) else body
    try:
        while line := file.readline(MAX_PAGE_BYTES):
            if line.strip():
                yield line
    except EOFError, gzip.BadGzipFile, zlib.error:
        yield b"\n"


def _parse_json_line(line: bytes) -> Any:
    try:
        return json.loads(line)
    except ValueError, RecursionError:
        return None


def _is_benign_outcome(outcome: Any) -> bool:
    issues = get_elements(outcome.get("issue")) if isinstance(outcome, dict) else []
    is_low_severity = all(issue.get("severity") in ("warning", "information") for issue in issues)
    # Servers use warnings with these codes to report that they skipped a resource type.
    has_skipped_type = any(
        issue.get("code") in ("forbidden", "suppressed", "security", "not-found") for issue in issues
    )
    return bool(issues) and is_low_severity and not has_skipped_type and not is_incomplete_outcome(outcome)


class _ResponseStream(io.RawIOBase):
    def __init__(self, response: httpx.Response) -> None:
        self._chunks = response.iter_raw(io.DEFAULT_BUFFER_SIZE)
        self._remainder = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._remainder or next(self._chunks, b"")
        size = min(len(chunk), len(buffer))
        buffer[:size], self._remainder = chunk[:size], chunk[size:]
        return size

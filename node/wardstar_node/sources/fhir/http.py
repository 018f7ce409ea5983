"""The HTTP client for one FHIR server, with bounded retries and error messages that a steward can act on."""

import json
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, Self

import httpx

from wardstar.data.fhir.patients import Resource, get_elements
from wardstar.errors import SourceError
from wardstar.http_client import ConnectionFailure, classify_connection_error, read_limited_body
from wardstar.retry import Backoff
from wardstar_node.config.servers import FhirSettings
from wardstar_node.sources.fhir.auth import FhirAuthenticator, TokenRequest, create_tls_context

MAX_ATTEMPTS = 5
MAX_WAIT_SECONDS = 60
MAX_PAGE_BYTES = 256 << 20

_RETRY_BACKOFF = Backoff(0.25)
_RETRYABLE_STATUSES = (429, 502, 503, 504)
_TRANSIENT_ISSUE_CODES = ("transient", "lock-error", "no-store", "throttled")


class RequestRejectedError(SourceError):
    """The server is reachable but refuses or cannot answer this request. `status` is the HTTP status, if any."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class FhirResponse:
    """An HTTP response whose body has been read."""

    status: int
    headers: httpx.Headers = field(repr=False)
    body: Any = field(repr=False)
    """The parsed JSON (None if it is invalid), or the result of the caller's `read_body` function."""

    @property
    def is_redirect(self) -> bool:
        """Whether the status is 3xx."""
        return 300 <= self.status < 400

    @property
    def is_retryable(self) -> bool:
        """Whether the status, or the OperationOutcome of a 5xx response, indicates a transient failure."""
        issues = get_elements(self.body.get("issue")) if isinstance(self.body, dict) and self.status >= 500 else []
        return self.status in _RETRYABLE_STATUSES or any(
            issue.get("code") in _TRANSIENT_ISSUE_CODES for issue in issues
        )

    @property
    def retry_after_seconds(self) -> float:
        """The delay that the Retry-After header requests, or 0 if the header is absent or invalid."""
        header = self.headers.get("Retry-After", "0")
        if header.isdecimal():
            return float(header)
        try:
            return (parsedate_to_datetime(header) - datetime.now(UTC)).total_seconds()
        except ValueError, TypeError:
            return 0


class FhirClient:
    """An authenticated HTTP client for one FHIR server. It ignores the environment's proxy settings."""

    def __init__(self, settings: FhirSettings, base_directory: Path) -> None:
        self.url = settings.url
        self._authenticator = FhirAuthenticator(settings.auth, base_directory, self._post_token_request)
        self._client = httpx.Client(
            verify=create_tls_context(settings, base_directory),
            timeout=httpx.Timeout(settings.read_timeout, connect=settings.connect_timeout),
            headers={
                "Accept": "application/fhir+json",
                "Prefer": "handling=strict",
                "Cache-Control": "no-cache",
            },
            trust_env=False,  # Patient records must not pass through the proxy that is configured for the hub.
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def get_search_bundle(self, url: str) -> Resource:
        """GET `url` and return its searchset Bundle. Raise SourceError for any other response."""
        body = self.check_status(self.send("GET", url), "the search", 200).body
        if not isinstance(body, dict) or body.get("resourceType") != "Bundle" or body.get("type") != "searchset":
            raise SourceError(
                f"{self.url} did not answer with a search Bundle in JSON{self.format_outcome(body)}; "
                "check that `url` is the FHIR base, which often ends in /fhir"
            )
        return body

    def check_status(self, fhir_response: FhirResponse, operation: str, *expected_statuses: int) -> FhirResponse:
        """Return `fhir_response` if its status is in `expected_statuses`. `operation` names the request in errors.

        Raise SourceError for 3xx, 401, 429 and 5xx, and RequestRejectedError for any other status.
        """
        status = fhir_response.status
        if status in expected_statuses:
            return fhir_response
        if status == 401:
            raise SourceError(f"{self.url} does not accept the credentials for {operation} (401); check `auth`")
        if fhir_response.is_redirect:
            raise SourceError(f"{self.url} redirects ({status}); set `url` to the address that it leads to")
        if status >= 500 or status == 429:
            raise SourceError(
                f"{self.url} is failing or overloaded "
                f"({status}{self.format_outcome(fhir_response.body)}); try again later"
            )
        raise RequestRejectedError(
            f"{self.url} refuses {operation} ({status}{self.format_outcome(fhir_response.body)})", status
        )

    def format_outcome(self, outcome: Any) -> str:
        """Return the issue texts of an OperationOutcome as a message suffix, with any echoed credentials redacted."""
        issues = get_elements(outcome.get("issue")) if isinstance(outcome, dict) else []
        text = "; ".join(map(_get_issue_text, issues))
        return f": {self._authenticator.redact_secrets(text)[:300]!r}" if text else ""

    def send(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str] = {},
        *,
        authorized: bool = True,
        read_body: Callable[[httpx.Response], Any] | None = None,
    ) -> FhirResponse:
        """Send a request with retries. `read_body` replaces JSON parsing for a 200 response.

        The caller must ensure that `url` is on a configured origin.
        """

        def build_request() -> httpx.Request:
            authorization = self._authenticator.build_headers() if authorized else {}
            return self._client.build_request(method, url, headers={**headers, **authorization})

        return self._send_with_retry(build_request, get_origin(url), "`url`", read_body, may_renew_token=authorized)

    def _post_token_request(self, url: str, build_form: Callable[[], TokenRequest]) -> tuple[int, Any]:
        def build_request() -> httpx.Request:
            # Rebuild the form for each attempt, because a JWT assertion may be used only once.
            headers, fields = build_form()
            return self._client.build_request(
                "POST", url, headers={"Accept": "application/json"} | headers, data=fields
            )

        fhir_response = self._send_with_retry(build_request, url, "`token_url`")
        return fhir_response.status, fhir_response.body

    def _send_with_retry(
        self,
        build_request: Callable[[], httpx.Request],
        location: str,
        setting_name: str,
        read_body: Callable[[httpx.Response], Any] | None = None,
        may_renew_token: bool = False,
    ) -> FhirResponse:
        for attempt, delay_seconds in enumerate(_RETRY_BACKOFF, 1):
            is_last = attempt == MAX_ATTEMPTS
            try:
                with closing(self._client.send(build_request(), stream=True)) as response:
                    body = (read_body if read_body and response.status_code == 200 else self._read_json_body)(response)
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                if is_last or classify_connection_error(error) is not ConnectionFailure.INTERRUPTED:
                    raise _build_connection_error(location, setting_name, error) from None
            else:
                fhir_response = FhirResponse(response.status_code, response.headers, body)
                is_rejected = fhir_response.status == 401
                if renewed := may_renew_token and is_rejected and self._authenticator.renew_after_rejection():
                    may_renew_token = False  # Renew only once: if a fresh token is rejected too, another will not help.
                if is_last or not (renewed or fhir_response.is_retryable):
                    break
                delay_seconds = max(delay_seconds, fhir_response.retry_after_seconds)
                if delay_seconds > MAX_WAIT_SECONDS:
                    break
            time.sleep(delay_seconds)
        return fhir_response

    def _read_json_body(self, response: httpx.Response) -> Any:
        size_error = SourceError(f"{self.url} sent a page above {MAX_PAGE_BYTES >> 20} MiB; lower `_count`")
        content = read_limited_body(response.iter_bytes(), MAX_PAGE_BYTES, size_error)
        try:
            return json.loads(content)
        except ValueError, RecursionError:
            return None


def get_origin(url: str) -> str:
    """Return the scheme, host and port of `url` as httpx parses them, so that checks agree with the actual request."""
    try:
        parts = httpx.URL(url)
    except httpx.InvalidURL, ValueError:
        raise SourceError("the FHIR server sent a link that is not a valid URL; tell its administrator") from None
    return f"{parts.scheme}://{parts.netloc.decode()}"


def _get_issue_text(issue: Resource) -> str:
    details = (concept.get("text") for concept in get_elements(issue.get("details")))
    return str(issue.get("diagnostics") or next(details, None) or issue.get("code"))


def _build_connection_error(location: str, setting_name: str, error: Exception) -> SourceError:
    match classify_connection_error(error):
        case ConnectionFailure.CERTIFICATE_UNTRUSTED | ConnectionFailure.CERTIFICATE_NAME_MISMATCH:
            hint = f"its certificate is not trusted; check {setting_name}, and set `ca_file` to the CA that signed it"
        case ConnectionFailure.TLS_ALERT:
            hint = "it ends the TLS handshake; check `client_certificate`"
        case ConnectionFailure.READ_TIMEOUT:
            hint = "the response timed out; raise `read_timeout`"
        case ConnectionFailure.INTERRUPTED:
            hint = "its response was truncated; try again later, and check whether it needs a `client_certificate`"
        case _:
            hint = f"check {setting_name}, and that the server is running"
    return SourceError(f"{location} cannot be reached ({type(error).__name__}): {hint}")

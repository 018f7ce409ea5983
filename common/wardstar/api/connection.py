"""Verified TLS connections to a hub, configured from the key or invitation that its operator issues."""

import hashlib
import json
import re
import ssl
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit
from urllib.request import getproxies

import httpx

from wardstar.errors import HubError, InvalidInputError
from wardstar.http_client import ConnectionFailure, classify_connection_error
from wardstar.tls import create_client_context

MAX_ERROR_BODY_BYTES = 1 << 24
READ_TIMEOUT_SECONDS = 60

_KEY_PATTERN = re.compile(
    r"wardstar://(?P<token>[\w-]+)(?::(?P<authority>[0-9a-f]{64}))?@(?P<address>[^\s@?#]+)", re.ASCII
)
_MAX_CERTIFICATE_BYTES = 1 << 14
_PROXY_HINTS = {
    413: "the proxy before the hub must lift its limit on bodies (nginx: `client_max_body_size 0`)",
    502: "the proxy before the hub cannot reach it; ask its operator whether it is running",
    504: "the proxy before the hub must wait longer for it (nginx: `proxy_read_timeout 120s`)",
}


def hash_token(token: str) -> str:
    """Return the hexadecimal SHA-256 of `token`. Tokens are long and random, so they need no salt or stretching."""
    return hashlib.sha256(token.encode()).hexdigest()


def compute_certificate_fingerprint(pem: str) -> str:
    """Return the hexadecimal SHA-256 of a PEM certificate's DER encoding."""
    return hashlib.sha256(ssl.PEM_cert_to_DER_cert(pem)).hexdigest()


def format_key(url: str, token: str, ca_certificate: str | None) -> str:
    """Return the `wardstar://` string for `token`, with the fingerprint of `ca_certificate` if there is one."""
    fingerprint = f":{compute_certificate_fingerprint(ca_certificate)}" if ca_certificate else ""
    return f"wardstar://{token}{fingerprint}@{url.removeprefix('https://')}"


@dataclass(frozen=True)
class HubCredentials:
    """A hub's URL, a bearer token for it, and the CA that its certificate is verified against."""

    url: str
    token: str = field(repr=False)
    authority: str | None = None
    """The hub's private CA certificate as PEM. If None, the system's trust store is used."""

    @classmethod
    def from_key(cls, key: str, proxy: str | None = None, ca_file: Path | None = None) -> Self:
        """Parse a `wardstar://` key, and download and verify the CA certificate if the key has a fingerprint.

        Raise InvalidInputError if the key is malformed, or HubError if the certificate is unavailable or differs.
        """
        if not (match := _KEY_PATTERN.fullmatch(key.strip().rstrip(".,;"))):
            raise InvalidInputError("this is not a Wardstar key or invitation; copy the whole `wardstar://…` line")
        url = f"https://{match['address']}"
        ca_certificate = _fetch_ca_certificate(url, match["authority"], proxy, ca_file) if match["authority"] else None
        return cls(url, match["token"], ca_certificate)

    def connect(self, proxy: str | None = None, ca_file: Path | None = None) -> Connection:
        """Return an authenticated HTTP client that also trusts the CA in `ca_file`, if given."""
        context = _build_ssl_context(self.authority, ca_file)
        return Connection(self.url, context, proxy, ca_file, authorization=f"Bearer {self.token}")


class Connection(httpx.Client):
    """An HTTP client that raises HubError for every connection failure and every non-2xx status."""

    def __init__(
        self, url: str, verify: ssl.SSLContext | bool, proxy: str | None, ca_file: Path | None = None, **headers: str
    ) -> None:
        headers["accept-encoding"] = "identity"
        self.verify = verify
        try:
            proxy = proxy or _get_environment_proxy(url)
            # An unescaped character in the password would make part of it parse as the host.
            if proxy and "@" in "".join(urlsplit(proxy)[2:]):
                raise ValueError
            proxy_ssl_context = (
                _build_ssl_context(None, ca_file) if proxy and proxy.lower().startswith("https:") else None
            )
            self.proxy = httpx.Proxy(proxy, ssl_context=proxy_ssl_context) if proxy else None
            timeout = httpx.Timeout(READ_TIMEOUT_SECONDS, connect=10)
            super().__init__(
                base_url=url, headers=headers, verify=verify, proxy=self.proxy, trust_env=False, timeout=timeout
            )
        except ValueError, ImportError, httpx.InvalidURL:
            # Suppress the cause, whose message could contain the proxy's password.
            raise HubError(
                f"cannot use {url} or the proxy's address; write a proxy as http://HOST:PORT, "
                "also in HTTPS_PROXY and ALL_PROXY. In a password, write / as %2F, # as %23, ? as %3F and % as %25"
            ) from None

    def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        """Send `request` and return the response. Raise HubError for a transport error or a non-2xx status."""
        try:
            response = super().send(request, **options)
            if not response.is_success:
                with closing(response):
                    body = next(response.iter_bytes(MAX_ERROR_BODY_BYTES), b"")
                    raise build_http_status_error(request.url, response.status_code, body)
        except httpx.HTTPError as error:
            raise build_connection_error(self.base_url, error) from None
        return response


def _build_ssl_context(ca_certificate: str | None, ca_file: Path | None) -> ssl.SSLContext:
    context = create_client_context(ca_pem=ca_certificate)
    if ca_file:
        try:
            context.load_verify_locations(ca_file)
        except OSError as error:
            raise HubError(f"cannot use {ca_file} ({error}); give a CA certificate as PEM") from None
    return context


def _get_environment_proxy(url: str) -> str | None:
    proxies = getproxies()
    if any(_matches_no_proxy_entry(url, entry) for entry in proxies.get("no", "").split(",")):
        return None
    proxy = proxies.get("https") or proxies.get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _matches_no_proxy_entry(url: str, entry: str) -> bool:
    """Return whether a NO_PROXY `entry` is `*`, or the host of `url` or a parent domain, with or without the port."""
    suffix, parts = entry.strip().rpartition("://")[2].rstrip("/").lstrip(".").lower(), urlsplit(url)
    hosts = parts.netloc.lower(), parts.hostname, f"[{parts.hostname}]"
    return suffix == "*" or (suffix != "" and any(f".{host}".endswith(f".{suffix}") for host in hosts))


def build_connection_error(url: object, error: Exception) -> HubError:
    """Return a HubError for a failed connection to `url`, with a hint that depends on the cause."""
    match classify_connection_error(error):
        case ConnectionFailure.CERTIFICATE_NAME_MISMATCH:
            hint = "ask its operator for a certificate that names this address"
        case ConnectionFailure.CERTIFICATE_UNTRUSTED:
            hint = (
                "check this machine's clock, and if a private CA signed its certificate, give that CA's file "
                "with --ca-file, or as `network.ca_file` in node.yaml"
            )
        case ConnectionFailure.PROXY:
            hint = "check the proxy's address and password, and that it allows the hub"
        case _:
            hint = "check that it is running, and that no firewall or proxy is in the way"
    return HubError(f"cannot reach the hub at {url} ({str(error) or type(error).__name__}); {hint}")


def build_http_status_error(url: object, status: int, body: bytes) -> HubError:
    """Return a HubError with the `detail` of the response `body`, or with a hint if the body has none."""
    try:
        return HubError(str(json.loads(body)["detail"]), status)
    except ValueError, KeyError, TypeError, RecursionError:
        hint = _PROXY_HINTS.get(status, "is that the hub?")
        return HubError(f"{url} answered {status} {httpx.codes.get_reason_phrase(status)}; {hint}", status)


def _fetch_ca_certificate(url: str, fingerprint: str, proxy: str | None, ca_file: Path | None) -> str:
    """Download the hub's CA certificate and verify it against `fingerprint`.

    This is the only request on an unverified connection, so it sends no secret.
    """
    try:
        with Connection(url, False, proxy, ca_file) as connection, connection.stream("GET", "/ca.pem") as response:
            pem = next(response.iter_raw(_MAX_CERTIFICATE_BYTES), b"").decode()
        if compute_certificate_fingerprint(pem) == fingerprint:
            # Re-encode it, so that no other certificate in the response becomes trusted.
            return ssl.DER_cert_to_PEM_cert(ssl.PEM_cert_to_DER_cert(pem))
    except httpx.HTTPError as error:
        raise build_connection_error(url, error) from None
    except HubError as error:
        # Do not show an error message that an unverified server wrote.
        if error.status is None:
            raise
    except ValueError:
        pass
    raise HubError(f"the server at {url} is not the hub that this key names; ask its operator for a new key")

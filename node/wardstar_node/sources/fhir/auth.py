"""Authentication to a FHIR server: HTTP Basic, bearer tokens, OAuth2, SMART backend services and mutual TLS."""

import base64
import math
import re
import ssl
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote_plus

lazy from cryptography.exceptions import UnsupportedAlgorithm
lazy from cryptography.hazmat.primitives.asymmetric import ec, rsa
lazy from cryptography.hazmat.primitives.serialization import load_pem_private_key
lazy from joserfc import jwk, jwt

from wardstar.errors import SourceError
from wardstar.tls import create_client_context
from wardstar_node.config.servers import FhirAuth, FhirSettings, OAuth2Settings, SmartSettings

# SMART allows a lifetime of five minutes by the server's clock, which may lag behind the node's.
ASSERTION_LIFETIME_SECONDS = 240

TokenRequest = tuple[dict[str, str], dict[str, str]]
"""The headers and form fields of a token request."""

_TOKEN_PATTERN = re.compile(r"[!-~]+")
_OAUTH_ERROR_HINTS = {
    "invalid_scope": "check `scope`",
    "unauthorized_client": "allow this client the grant `client_credentials`",
    "unsupported_grant_type": "allow this client the grant `client_credentials`",
}


class FhirAuthenticator:
    """Builds Authorization headers, renews access tokens and redacts the secrets that it has used."""

    def __init__(
        self,
        auth: FhirAuth | None,
        base_directory: Path,
        post_token_request: Callable[[str, Callable[[], TokenRequest]], tuple[int, Any]],
    ) -> None:
        self._auth = auth
        self._base_directory = base_directory
        self._post_token_request = post_token_request
        self._secrets: set[str] = set()
        self._last_headers: dict[str, str] = {}
        self._token = ""
        self._renew_at = -math.inf

    def build_headers(self) -> dict[str, str]:
        """Return the Authorization header, if any is configured, fetching a new access token when one is due."""
        self._last_headers = {"Authorization": self._build_authorization(self._auth)} if self._auth else {}
        return self._last_headers

    def renew_after_rejection(self) -> bool:
        """After a 401, expire the access token or reread the secret. Return whether a retry could succeed."""
        if self._auth and (self._auth.oauth2 or self._auth.smart):
            self._renew_at = -math.inf
            return True
        rejected_headers = self._last_headers
        return self.build_headers() != rejected_headers

    def redact_secrets(self, text: str) -> str:
        """Return `text` with every secret used so far replaced by `***`."""
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, "***")
        return text

    def _build_authorization(self, auth: FhirAuth) -> str:
        if auth.basic:
            return self._build_basic_authorization(auth.basic.user, auth.basic.password.read(self._base_directory))
        if auth.bearer:
            self._token = auth.bearer.read(self._base_directory).removeprefix("Bearer ")
            if not self._token.isascii():
                raise SourceError("the bearer token contains non-ASCII characters; copy it again")
        elif (client := auth.oauth2 or auth.smart) and time.monotonic() >= self._renew_at:
            self._fetch_token(client)
        self._secrets.add(self._token)
        return f"Bearer {self._token}"

    def _build_basic_authorization(self, user: str, password: str) -> str:
        token = base64.b64encode(f"{user}:{password}".encode()).decode()
        self._secrets |= {password, token}
        return f"Basic {token}"

    def _fetch_token(self, client: OAuth2Settings | SmartSettings) -> None:
        requested_at = time.monotonic()
        status, body = self._post_token_request(client.token_url, lambda: self._build_token_request(client))
        grant = body if isinstance(body, dict) else {}
        token = grant.get("access_token")
        if status != 200 or not isinstance(token, str) or not _TOKEN_PATTERN.fullmatch(token):
            credential_settings = (
                "`client_secret`, `secret_in`"
                if isinstance(client, OAuth2Settings)
                else "`private_key`, `key_id`, the clock"
            )
            hint = _OAUTH_ERROR_HINTS.get(
                str(grant.get("error")), f"check `client_id`, {credential_settings} and `token_url`"
            )
            text = self.redact_secrets(
                ": ".join(str(grant[name]) for name in ("error", "error_description") if name in grant)
            )
            error_suffix = f": {text[:300]!r}" if text else ""
            raise SourceError(f"{client.token_url} gives no token ({status}{error_suffix}); {hint}")
        self._check_scope(client, grant.get("scope"))
        lifetime = str(grant.get("expires_in"))
        self._token = token
        self._renew_at = requested_at + (0.9 * float(lifetime) if lifetime.isdecimal() else math.inf)

    def _check_scope(self, client: OAuth2Settings | SmartSettings, granted: Any) -> None:
        """Raise SourceError if a granted scope has an unrequested filter, which would silently omit resources."""
        requested_scopes = (client.scope or "").split()
        granted_scopes = granted.split() if isinstance(granted, str) else []
        if any("?" in scope and scope not in requested_scopes for scope in granted_scopes):
            raise SourceError(
                f"{client.token_url} grants only part of the data ({self.redact_secrets(granted)[:300]!r}); "
                "widen the client's scopes or, if that is meant, give them as `scope`"
            )

    def _build_token_request(self, client: OAuth2Settings | SmartSettings) -> TokenRequest:
        fields = {"grant_type": "client_credentials"} | ({"scope": client.scope} if client.scope else {})
        if isinstance(client, SmartSettings):
            assertion = _sign_client_assertion(client, self._base_directory)
            self._secrets.add(assertion)
            assertion_type = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"
            return {}, fields | {"client_assertion_type": assertion_type, "client_assertion": assertion}
        secret = client.client_secret.read(self._base_directory)
        self._secrets |= {secret, quote_plus(secret)}
        if client.secret_in == "body":
            return {}, fields | {"client_id": client.client_id, "client_secret": secret}
        # RFC 6749, 2.3.1: both are form-encoded before they are joined.
        authorization = self._build_basic_authorization(quote_plus(client.client_id), quote_plus(secret))
        return {"Authorization": authorization}, fields


def _sign_client_assertion(client: SmartSettings, base_directory: Path) -> str:
    try:
        key = load_pem_private_key(client.private_key.read(base_directory, single_line=False).encode(), None)
    except ValueError, TypeError, UnsupportedAlgorithm:
        raise SourceError("`private_key` is not a private key in PEM without a password; convert it") from None
    signing_key: jwk.Key
    if isinstance(key, rsa.RSAPrivateKey) and key.key_size >= 2048:
        algorithm, signing_key = "RS384", jwk.RSAKey.import_key(key)
    elif isinstance(key, ec.EllipticCurvePrivateKey) and isinstance(key.curve, ec.SECP384R1):
        algorithm, signing_key = "ES384", jwk.ECKey.import_key(key)
    else:
        raise SourceError("`private_key` cannot sign RS384 or ES384; use RSA of 2048 bits or more, or the curve P-384")
    claims = {
        "iss": client.client_id,
        "sub": client.client_id,
        "aud": client.token_url,
        "exp": int(time.time()) + ASSERTION_LIFETIME_SECONDS,
        "jti": str(uuid.uuid4()),
    }
    return jwt.encode({"alg": algorithm, "kid": client.key_id, "typ": "JWT"}, claims, signing_key, [algorithm])


def create_tls_context(settings: FhirSettings, base_directory: Path) -> ssl.SSLContext:
    """Return a TLS context with the configured CA and client certificate. Raise SourceError if one cannot be loaded."""
    try:
        context = create_client_context(settings.ca_file and base_directory / settings.ca_file.expanduser())
    except OSError:
        raise SourceError(f"cannot read certificates from {settings.ca_file}; check `ca_file`") from None
    if certificate := settings.client_certificate:
        # Pass an empty password rather than None, for which OpenSSL would prompt on the terminal.
        password = certificate.password.read(base_directory) if certificate.password else ""
        try:
            context.load_cert_chain(
                base_directory / certificate.file.expanduser(),
                certificate.key_file and base_directory / certificate.key_file.expanduser(),
                password,
            )
        except OSError, ValueError:
            raise SourceError(
                f"cannot use the certificate {certificate.file}; "
                "check that `file` and `key_file` of `client_certificate` "
                "are in PEM and belong together, and its `password`"
            ) from None
    return context

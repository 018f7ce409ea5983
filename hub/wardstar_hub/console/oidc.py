"""The OpenID Connect authorization code flow, with PKCE. Authlib verifies the ID token's signature and claims."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import httpx2
import structlog
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.base_client import BaseApp, FrameworkIntegration, OAuth2Mixin, OpenIDMixin
from authlib.integrations.httpx_client import OAuth2Client

from wardstar.api.connection import hash_token
from wardstar.tls import create_client_context
from wardstar_hub.console.oidc_settings import OidcSettings
from wardstar_hub.errors import ForbiddenError, HttpError
from wardstar_hub.store.identities import Identity

log = structlog.get_logger()


class IdentityProviderError(HttpError):
    """The identity provider is unreachable, or its response is invalid."""

    status = 502


class _Client(OAuth2Mixin[httpx2.Response], OpenIDMixin, BaseApp[httpx2.Response]):
    client_cls = OAuth2Client


class OidcProvider:
    """A client of the identity provider that keeps no state between requests.

    An attempt's state, nonce and code verifier are derived from one secret, which only the browser stores.
    """

    def __init__(self, settings: OidcSettings, callback_url: str) -> None:
        self._settings, self._callback_url = settings, callback_url
        self._client = _Client(
            FrameworkIntegration("provider"),
            client_id=settings.client_id,
            client_secret=settings.secret,
            issuer=settings.issuer,
            server_metadata_url=f"{settings.issuer.rstrip('/')}/.well-known/openid-configuration",
            client_kwargs={
                "scope": " ".join(dict.fromkeys(["openid", *settings.scopes.split()])),
                "code_challenge_method": "S256",
                "verify": create_client_context(settings.ca_file),
                "timeout": 10,
            },
        )

    def build_authorization_url(self, secret: str) -> str:
        """Return the provider's URL that starts the sign-in attempt with `secret`."""
        with _translate_provider_errors():
            authorization = self._client.create_authorization_url(self._callback_url, **_derive_attempt_values(secret))
            return str(authorization["url"])

    def fetch_identity(self, secret: str, callback_params: Mapping[str, str]) -> Identity:
        """Exchange the authorization code in `callback_params` for the user's identity.

        Raise ForbiddenError if the state does not match `secret` or the code is missing, and IdentityProviderError if
        the exchange fails.
        """
        attempt, settings = _derive_attempt_values(secret), self._settings
        received_state = callback_params.get("state", "")
        if not secret or not secrets.compare_digest(received_state.encode(), attempt["state"].encode()):
            raise ForbiddenError("this sign-in did not start in this browser, or took too long; try again")
        if "code" not in callback_params:
            raise ForbiddenError("the identity provider did not sign you in; try again, or ask whoever manages it")
        with _translate_provider_errors():
            token = self._client.fetch_access_token(
                self._callback_url, code=callback_params["code"], code_verifier=attempt["code_verifier"]
            )
            claims = self._client.parse_id_token(
                token, attempt["nonce"], {"aud": {"essential": True, "value": settings.client_id}}
            )
            if claims is None:
                raise ValueError("it sent no ID token")
            # Many providers put little more than the subject in the ID token, so fall back to the userinfo endpoint.
            is_complete = settings.resolve_role(claims) and settings.name_claim in claims
            if not is_complete and "userinfo_endpoint" in self._client.server_metadata:
                claims.update(self._client.userinfo(token={**token, "userinfo": claims}) | claims)
        username = str(claims.get(settings.name_claim) or "")
        return Identity(settings.issuer, str(claims["sub"]), username, settings.resolve_role(claims))


def _derive_attempt_values(secret: str) -> dict[str, str]:
    return {name: hash_token(f"{name} {secret}") for name in ("state", "nonce", "code_verifier")}


@contextmanager
def _translate_provider_errors() -> Iterator[None]:
    try:
        yield
    except (AuthlibBaseError, httpx2.HTTPError, ValueError) as error:
        log.warning("a sign-in through the identity provider failed", cause=repr(error))
        raise IdentityProviderError(
            "the identity provider cannot be reached, or its answer cannot be used; "
            "try again, or ask the hub's operator to look in the log"
        ) from None

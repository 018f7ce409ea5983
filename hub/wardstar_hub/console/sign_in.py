"""Console sign-in, with a token or through the identity provider."""

import re
import secrets
from typing import Any
from urllib.parse import quote, unquote

from starlette.responses import RedirectResponse, Response

from wardstar.api.connection import hash_token
from wardstar.web.app import AuthenticatedApp
from wardstar.web.pages import PageRouter
from wardstar_hub.console.context import HubRequestContext
from wardstar_hub.console.oidc_settings import OidcSettings
from wardstar_hub.errors import ForbiddenError
from wardstar_hub.roles import USER_ROLES
from wardstar_hub.store import identities
from wardstar_hub.store.sessions import SessionRepository
lazy from wardstar_hub.console.oidc import OidcProvider

# SameSite must be lax, because the provider redirects the browser back from another site.
_ATTEMPT_COOKIE: dict[str, Any] = {
    "key": "__Host-wardstar-attempt",
    "secure": True,
    "httponly": True,
    "samesite": "lax",
}
_ATTEMPT_TIMEOUT_SECONDS = 600


def build_sign_in_pages(
    website: AuthenticatedApp, sessions: SessionRepository, oidc: OidcSettings | None
) -> PageRouter:
    """Return the sign-in pages, including the OpenID Connect routes if `oidc` is configured."""
    pages = PageRouter()

    @pages.get("/sign-in", None)
    def show_sign_in(context: HubRequestContext) -> Response:
        return context.render_template("sign_in.html", has_provider=oidc is not None)

    @pages.post("/sign-in", None, error_view=show_sign_in)
    def sign_in_with_token(context: HubRequestContext) -> Response:
        token = re.split("[:@]", context.get_text("key").strip().removeprefix("wardstar://"))[0]
        caller = context.service.accounts.authenticate_token(token)
        if caller.role not in USER_ROLES:
            raise ForbiddenError("this is for a site's node; ask the hub's operator for a key of your own")
        session_secret = sessions.create_session(caller.name, hash_token(token))
        return website.sign_in(context, session_secret, context.get_text("then"))

    if oidc is None:
        return pages

    provider = OidcProvider(oidc, f"{website.url}/oidc/callback")

    @pages.get("/oidc", None, error_view=show_sign_in)
    def redirect_to_provider(context: HubRequestContext) -> Response:
        secret = secrets.token_hex(24)
        response = RedirectResponse(provider.build_authorization_url(secret), 303)
        next_path = quote(context.get_text("then")[:200], safe="")
        response.set_cookie(value=f"{secret}.{next_path}", max_age=_ATTEMPT_TIMEOUT_SECONDS, **_ATTEMPT_COOKIE)
        return response

    @pages.get("/oidc/callback", None, error_view=show_sign_in)
    def handle_provider_callback(context: HubRequestContext) -> Response:
        secret, _, next_path = context.request.cookies.get(_ATTEMPT_COOKIE["key"], "").partition(".")
        identity = provider.fetch_identity(secret, context.request.query_params)
        name = identities.admit_identity(context.service.database, identity)
        response = website.sign_in(context, sessions.create_session(name, identity.hash), unquote(next_path))
        response.delete_cookie(**_ATTEMPT_COOKIE)
        return response

    return pages

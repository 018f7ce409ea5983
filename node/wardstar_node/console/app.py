"""The steward console's ASGI application, and its sign-in and password setup routes."""

import hmac

from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from wardstar.errors import InvalidInputError
from wardstar.web.app import AuthenticatedApp, MenuLink
from wardstar.web.pages import PageRouter
from wardstar_node.console import decisions, records, steward_accounts
from wardstar_node.console.context import NodeRequestContext
from wardstar_node.console.sessions import STEWARD_ROLES, StewardSessionStore
from wardstar_node.node import Node

_MENU = (
    MenuLink("Requests", "/", STEWARD_ROLES),
    MenuLink("Budget", "/budget", STEWARD_ROLES),
    MenuLink("Peers", "/peers", STEWARD_ROLES),
    MenuLink("Errors", "/errors", STEWARD_ROLES),
    MenuLink("Audit log", "/audit", STEWARD_ROLES),
)
_NOT_FOUND_MESSAGE = "Open the steward's page by its whole address, which `wardstar node steward` prints."


def build_app(node: Node, url: str, active_errors: dict[str, str]) -> ASGIApp:
    """Return the console application. It responds with 404 outside the secret path of `url`."""
    sessions = StewardSessionStore(node)
    website = AuthenticatedApp(node.credentials.site, url, __package__, _MENU, node, sessions)
    website.templates.globals["active_errors"] = active_errors
    pages = website.build_asgi_app([_build_sign_in_routes(website, sessions), decisions.pages, records.pages])

    async def dispatch_under_secret_path(scope: Scope, receive: Receive, send: Send) -> None:
        prefix = f"{website.root}/".encode()
        if hmac.compare_digest(scope["path"].encode()[: len(prefix)], prefix):
            await pages({**scope, "root_path": website.root}, receive, send)
        elif hmac.compare_digest(scope["path"].encode(), prefix[:-1]):
            await RedirectResponse(prefix.decode())(scope, receive, send)
        else:
            await PlainTextResponse(_NOT_FOUND_MESSAGE, 404)(scope, receive, send)

    return dispatch_under_secret_path


def _build_sign_in_routes(website: AuthenticatedApp, sessions: StewardSessionStore) -> PageRouter:
    pages = PageRouter()

    @pages.get("/sign-in", None)
    def show_sign_in_form(context: NodeRequestContext) -> Response:
        return context.render_template("sign_in.html")

    @pages.post("/sign-in", None, error_view=show_sign_in_form)
    def sign_in(context: NodeRequestContext) -> Response:
        session = sessions.create_session(context.get_text("name").strip().lower(), context.get_text("password"))
        return website.sign_in(context, session, context.get_text("then"))

    @pages.get("/welcome/{secret}", None)
    def show_password_form(context: NodeRequestContext, secret: str) -> Response:
        name = steward_accounts.verify_setup_token(context.service, secret)
        return context.render_template("welcome.html", name=name, min_length=steward_accounts.MIN_PASSWORD_LENGTH)

    @pages.post("/welcome/{secret}", None, error_view=show_password_form)
    def submit_password(context: NodeRequestContext, secret: str) -> Response:
        if (password := context.get_text("password")) != context.get_text("again"):
            raise InvalidInputError("the two passwords differ; type them again")
        name = steward_accounts.set_password(context.service, secret, password)
        return website.sign_in(context, sessions.create_session(name, password), "/")

    return pages

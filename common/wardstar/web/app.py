"""An ASGI application that serves page routes behind a session cookie."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol
from urllib.parse import quote, urlsplit

from jinja2 import Environment
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from wardstar.errors import WardstarError
from wardstar.web.pages import PageRoute, PageRouter, RequestContext
from wardstar.web.security import SecurityMiddleware
from wardstar.web.templating import build_environment

SESSION_SECONDS = 8 * 3600
MAX_FORM_BYTES = 8 << 20
MAX_FORM_FIELDS = 20_000
_MAX_ANONYMOUS_FORM_BYTES = 1 << 14

ErrorConverter = Callable[[Exception], WardstarError]


class User(Protocol):
    """A signed-in user."""

    @property
    def name(self) -> str:
        """The name that is shown in the page header."""

    @property
    def role(self) -> str:
        """The role that determines which pages the user may open."""


class SessionStore(Protocol):
    """The sessions of signed-in users, keyed by the secret in their cookie."""

    def find_user(self, secret: str) -> User | None:
        """Return the user of the session `secret`, or None if it is unknown or has expired."""

    def end_session(self, secret: str) -> None:
        """End the session `secret`, if it exists."""


@dataclass(frozen=True)
class MenuLink:
    """A navigation entry that is shown to users with one of `roles`."""

    label: str
    path: str
    roles: Collection[str]


@dataclass(frozen=True)
class AuthenticatedApp:
    """A console's URL, templates, menu and sessions, from which its ASGI application is built."""

    title: str
    url: str
    """The URL of the start page, without a trailing slash."""
    package: str
    """The name of the Python package that holds the templates."""
    menu: Sequence[MenuLink]
    service: object
    sessions: SessionStore

    @property
    def root(self) -> str:
        """The path component of `url`, which prefixes every page's path."""
        return urlsplit(self.url).path

    @cached_property
    def templates(self) -> Environment:
        """The Jinja environment for this console's pages."""
        return build_environment(self.package, website=self, root=self.root)

    def build_asgi_app(
        self, routers: Iterable[PageRouter], error_converters: Mapping[type[Exception], ErrorConverter] = {}
    ) -> ASGIApp:
        """Return the ASGI application that serves the routes of `routers`, sign-out and static files.

        `error_converters` maps expected exception types of other libraries to the error to show to the user.
        """
        pages = [page for router in routers for page in router.routes]
        pages.append(PageRoute("POST", "/sign-out", self._sign_out, None))
        routes = [
            Route(
                page.path,
                partial(self._handle_request, page),
                methods=[page.method],
                max_body_size=_MAX_ANONYMOUS_FORM_BYTES if page.roles is None else MAX_FORM_BYTES,
            )
            for page in pages
        ]
        expected_error_handlers = {
            error_type: partial(self._handle_expected_error, convert_error)
            for error_type, convert_error in error_converters.items()
        }
        app = Starlette(
            routes=[*routes, Mount("/static", StaticFiles(packages=[(__package__, "static")]))],
            exception_handlers={
                HTTPException: self._handle_exception,
                Exception: self._handle_exception,
                **expected_error_handlers,
            },
        )
        app.router.redirect_slashes = False
        return SecurityMiddleware(app, self.url)

    def sign_in(self, context: RequestContext[Any, Any], secret: str, next_path: str) -> Response:
        """Replace the current session cookie with `secret`, and redirect to `next_path`.

        `next_path` is untrusted input, so anything but a path in this application redirects to the start page.
        """
        self.sessions.end_session(context.request.cookies.get(self._cookie_options["key"], ""))
        response = context.redirect_to(next_path if next_path.startswith("/") else "/")
        response.set_cookie(value=secret, **self._cookie_options)
        return response

    @property
    def _cookie_options(self) -> dict[str, Any]:
        if self.url.startswith("https:"):
            return {"key": "__Host-wardstar", "secure": True, "httponly": True, "samesite": "lax"}
        # Browsers share cookies among a host's ports, so only the path hides this cookie from other local servers.
        return {"key": "wardstar", "path": f"{self.root}/", "httponly": True, "samesite": "strict"}

    def _build_context(self, request: Request, form: FormData) -> RequestContext[Any, Any]:
        return RequestContext(self.root, self.templates, self.service, request, form, user=None)

    def _sign_out(self, context: RequestContext[Any, Any]) -> Response:
        self.sessions.end_session(context.request.cookies.get(self._cookie_options["key"], ""))
        response = context.redirect_to("/sign-in")
        response.delete_cookie(**self._cookie_options)
        return response

    async def _handle_request(self, page: PageRoute, request: Request) -> Response:
        async with request.form(max_files=1, max_fields=MAX_FORM_FIELDS, max_part_size=MAX_FORM_BYTES) as form:
            return await run_in_threadpool(self._dispatch_request, page, request, form)

    def _dispatch_request(self, page: PageRoute, request: Request, form: FormData) -> Response:
        context = self._build_context(request, form)
        if page.roles is not None:
            context.user = self.sessions.find_user(request.cookies.get(self._cookie_options["key"], ""))
            if context.user is None:
                current_path = (
                    request.scope["path"].removeprefix(request.scope["root_path"]) if page.method == "GET" else "/"
                )
                return context.redirect_to("/sign-in" + ("" if current_path == "/" else f"?then={quote(current_path)}"))
            if context.user.role not in page.roles:
                message = f"this needs the role {' or '.join(page.roles)}, and yours is {context.user.role}"
                return _render_error(context, 403, message)
        for handler in filter(None, (page.handler, page.error_view)):
            try:
                return handler(context, **request.path_params)
            except WardstarError as error:
                context.error = error
        return context.render_template("error.html")

    def _handle_expected_error(self, convert_error: ErrorConverter, request: Request, error: Exception) -> Response:
        context = self._build_context(request, FormData())
        context.error = convert_error(error)
        return context.render_template("error.html")

    def _handle_exception(self, request: Request, error: Exception) -> Response:
        context = self._build_context(request, FormData())
        if not isinstance(error, HTTPException):
            return _render_error(context, 500, "an internal error occurred; the server's log has the details")
        messages_by_status = {404: "there is no such page", 413: "this form is too large; send a smaller file"}
        return _render_error(context, error.status_code, messages_by_status.get(error.status_code, error.detail))


def _render_error(context: RequestContext[Any, Any], status: int, message: str) -> Response:
    context.error = WardstarError(message)
    response = context.render_template("error.html")
    response.status_code = status
    return response

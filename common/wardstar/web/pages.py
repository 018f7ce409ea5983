"""Page routes, whose handlers are plain functions from a request context to a response."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from jinja2 import Environment
from starlette.datastructures import FormData, UploadFile
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response, StreamingResponse

from wardstar.errors import InvalidInputError, WardstarError

View = Callable[..., Response]
Roles = Collection[str] | None
"""The roles that may open a page. None means that no sign-in is required."""


@dataclass
class RequestContext[Service, Person]:
    """A request, its parsed form and its user, with helpers to read inputs and build responses."""

    root: str
    """The path that prefixes every page of the application."""
    templates: Environment
    service: Service
    request: Request
    form: FormData
    user: Person
    """The signed-in user, or None on a page that requires no sign-in."""
    error: WardstarError | None = None
    """The error for which the submitted form is being shown again."""

    def get_text(self, name: str) -> str:
        """Return the form field `name`, or else the query parameter, or else an empty string."""
        value = self.form.get(name, self.request.query_params.get(name, ""))
        return value if isinstance(value, str) else ""

    def get_text_list(self, name: str) -> list[str]:
        """Return all text values of the form field `name`."""
        return [value for value in self.form.getlist(name) if isinstance(value, str)]

    def get_integer(self, name: str) -> int:
        """Return the input `name` as an integer, or 0 unless it consists of 1 to 9 decimal digits."""
        value = self.get_text(name)
        return int(value) if value.isdecimal() and len(value) < 10 else 0

    def get_upload(self, name: str) -> tuple[str, bytes]:
        """Return the file name and content of the upload `name`. Raise InvalidInputError if no file was chosen."""
        upload = self.form.get(name)
        if not isinstance(upload, UploadFile) or not upload.filename:
            raise InvalidInputError.for_field(name, "choose a file first")
        return upload.filename, upload.file.read()

    def render_template(self, template: str, **variables: Any) -> Response:
        """Render `template` with `variables`. The HTTP status is 200, or that of `self.error` (422 by default)."""
        html = self.templates.get_template(template).render(context=self, **variables)
        return HTMLResponse(html, getattr(self.error, "status", None) or (422 if self.error else 200))

    def redirect_to(self, path: str) -> Response:
        """Return a 303 redirect to `path`, which is relative to the application's root."""
        return RedirectResponse(self.root + path, 303)


@dataclass(frozen=True)
class PageRoute:
    """An HTTP method and path, with their handler and the roles that may use it."""

    method: str
    path: str
    handler: View
    roles: Roles
    error_view: View | None = None
    """The view to render with the error if `handler` raises WardstarError, usually the page with the form."""


@dataclass
class PageRouter:
    """A group of page routes, which its decorators register."""

    routes: list[PageRoute] = field(default_factory=list)

    def get[Handler: View](
        self, path: str, roles: Roles, error_view: View | None = None
    ) -> Callable[[Handler], Handler]:
        """Return a decorator that registers a GET handler for `path`."""
        return self._build_decorator("GET", path, roles, error_view)

    def post[Handler: View](
        self, path: str, roles: Roles, error_view: View | None = None
    ) -> Callable[[Handler], Handler]:
        """Return a decorator that registers a POST handler for `path`."""
        return self._build_decorator("POST", path, roles, error_view)

    def _build_decorator[Handler: View](
        self, method: str, path: str, roles: Roles, error_view: View | None
    ) -> Callable[[Handler], Handler]:
        def register_handler(handler: Handler) -> Handler:
            self.routes.append(PageRoute(method, path, handler, roles, error_view))
            return handler

        return register_handler


def build_download_response(filename: str, chunks: Iterable[bytes]) -> Response:
    """Return a response that streams `chunks` as an attachment called `filename`."""
    headers = {"content-disposition": f"attachment; filename*=UTF-8''{quote(filename, safe='')}"}
    return StreamingResponse(chunks, headers=headers, media_type="application/octet-stream")

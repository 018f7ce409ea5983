"""Middleware that stops other websites from reading or submitting these pages through a user's browser."""

from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from wardstar.web.loopback import LOOPBACK_HOSTS

_SECURITY_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    # With `no-referrer`, browsers would also send a null Origin for same-origin forms.
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}


class SecurityMiddleware:
    """ASGI middleware that adds security headers, and rejects cross-site requests and unknown Host headers.

    It accepts the host of `url`, and loopback names, which tunnels and forwarded ports use.
    """

    def __init__(self, app: ASGIApp, url: str) -> None:
        self._app = app
        self._url = urlsplit(url.lower())
        self._origin = f"{self._url.scheme}://{self._url.netloc.removesuffix(':443')}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass the request to the application or reject it, and add the security headers to either response."""

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        rejection = self._check_request(scope["method"], Headers(scope=scope)) if scope["type"] == "http" else None
        await (rejection or self._app)(scope, receive, send_with_headers)

    def _check_request(self, method: str, headers: Headers) -> PlainTextResponse | None:
        host = headers.get("host", "").lower()
        hostname = host if host.endswith("]") else host.rsplit(":", 1)[0]
        if hostname.strip("[]") not in (self._url.hostname, *LOOPBACK_HOSTS):
            return PlainTextResponse(f"Open these pages at {self._origin}. A proxy must pass the Host header on.", 421)
        is_same_origin = headers.get("sec-fetch-site", "none") in ("same-origin", "none")
        if method in ("GET", "HEAD"):
            is_allowed = is_same_origin or headers.get("sec-fetch-dest") == "document"
        else:
            is_allowed = is_same_origin and headers.get("origin") in (self._origin, f"{self._url.scheme}://{host}")
        return None if is_allowed else PlainTextResponse("Another website made this request, so it was refused.", 403)

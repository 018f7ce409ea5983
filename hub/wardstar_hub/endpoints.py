"""Serving of several ASGI applications with uvicorn, in one event loop and with one shutdown."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass

import uvicorn
from starlette.types import ASGIApp

_SHUTDOWN_TIMEOUT_SECONDS = 3
_FLUSH_SECONDS = 0.1


@dataclass(frozen=True)
class Endpoint:
    """An application, and the socket on which to serve it. Without `tls_context` it is served over plain HTTP."""

    app: ASGIApp
    listener: socket.socket
    tls_context: ssl.SSLContext | None


@asynccontextmanager
async def serve_endpoints(endpoints: Sequence[Endpoint]) -> AsyncIterator[None]:
    """Serve `endpoints` within the context. On exit, stop listening and let pending requests finish.

    Idle connections stay open until the event loop closes, so the process should exit afterwards.
    """
    # uvicorn documents only `Server.serve`, which takes over the signal handlers and, at shutdown, waits for every
    # connection to close. An idle TLS client never answers close_notify, so that wait would time out. This function
    # therefore also uses `started`, `shutdown` and `capture_signals`, which are public but undocumented.
    servers = {_SignalFreeServer(_build_config(endpoint)): [endpoint.listener] for endpoint in endpoints}
    serving = asyncio.gather(*(server.serve(listeners) for server, listeners in servers.items()))
    while not all(server.started for server in servers):
        if serving.done():
            serving.result()
        await asyncio.sleep(0)
    try:
        yield
    finally:
        serving.cancel()
        await asyncio.gather(serving, return_exceptions=True)
        shutdowns = {asyncio.create_task(server.shutdown(listeners)) for server, listeners in servers.items()}
        # Each request is a task. Wait slightly longer than `shutdown`, which logs and cancels those that remain.
        with suppress(TimeoutError):
            async with asyncio.timeout(_SHUTDOWN_TIMEOUT_SECONDS + 1):
                while requests := asyncio.all_tasks() - shutdowns - {asyncio.current_task()}:
                    await asyncio.wait(requests)
        await asyncio.sleep(_FLUSH_SECONDS)
        for task in shutdowns:
            task.cancel()


class _SignalFreeServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def _build_config(endpoint: Endpoint) -> uvicorn.Config:
    tls_context = endpoint.tls_context
    return uvicorn.Config(
        endpoint.app,
        ssl_context_factory=(lambda *_: tls_context) if tls_context else None,
        log_config=None,
        log_level="warning",
        access_log=False,
        lifespan="off",
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )

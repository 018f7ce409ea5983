"""Relaying of a node's round poll to the replica that owns its analysis. Bodies are streamed from socket to socket.

The owner authenticates with the certificate in its database row, and verifies the node's token itself, so replicas
share no secret.
"""

import asyncio
import ssl
import time
from collections.abc import AsyncIterator

import httpx
import structlog
from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

from wardstar.api.node_messages import ANSWERS_HEADER, LENGTH_HEADER
from wardstar_hub import metrics
from wardstar_hub.scheduling.events import Subscription
from wardstar_hub.services.hub import Hub
from wardstar_hub.store.leases import Replica

_REQUEST_HEADERS = ("authorization", "content-length", ANSWERS_HEADER)
_RESPONSE_HEADERS = ("content-type", "content-length", "www-authenticate", LENGTH_HEADER)
_MAX_BUFFERED_BYTES = 1 << 18
_KEEPALIVE_SECONDS = 60
"""Shorter than the keep-alive timeout of the receiving replica."""

log = structlog.get_logger()


class Relay:
    """Forwards round polls to other replicas, with one connection pool per replica."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._pools: dict[Replica, _ConnectionPool] = {}
        self._timeout = httpx.Timeout(hub.hold_seconds + 10, connect=5).as_dict()

    async def forward_request(
        self, request: Request, analysis_id: str, owner: Replica, subscription: Subscription
    ) -> Response:
        """Forward `request` to `owner` and return its response.

        If the owner fails or is replaced, return HTTP 204, so that the node polls again and resends its response.
        """
        pool, body, hub = await self._get_pool(owner), _ResumableBody(request), self._hub
        headers = {name: value for name in _REQUEST_HEADERS if (value := request.headers.get(name))}
        url = httpx.URL(owner.url, raw_path=request.scope["raw_path"])
        forwarded_request = httpx.Request(
            "POST", url, headers=headers, content=body, extensions={"timeout": self._timeout}
        )
        send_task = asyncio.ensure_future(pool.send_request(forwarded_request))
        send_task.add_done_callback(lambda _: subscription.notify_change())
        try:
            while (
                not send_task.done()
                and not hub.notifier.is_closing
                and hub.scheduler.get_remote_owner(analysis_id) == owner
            ):
                await subscription.wait_for_change(1)
        finally:
            send_task.cancel()
        await asyncio.wait([send_task])
        if not send_task.cancelled():
            try:
                response = send_task.result()
                metrics.RELAYED_POLLS.labels("answered").inc()
                return response
            except (httpx.HTTPError, OSError) as error:
                pool.log_connection_error(error)
        metrics.RELAYED_POLLS.labels("failed").inc()
        async for _ in body:
            pass
        if not hub.notifier.is_closing and hub.scheduler.get_remote_owner(analysis_id) == owner:
            await asyncio.sleep(0.25)
        return Response(status_code=204)

    async def _get_pool(self, owner: Replica) -> _ConnectionPool:
        if owner not in self._pools:
            live_replicas = self._hub.replica_set.live_replicas if self._hub.replica_set else {}
            stale_pools = [self._pools.pop(replica) for replica in list(self._pools) if replica.id not in live_replicas]
            for stale_pool in stale_pools:
                await stale_pool.close()
        return self._pools.get(owner) or self._pools.setdefault(owner, _ConnectionPool(owner))


class _ResumableBody:
    """A request's body chunks. Unlike Starlette's stream, reading can resume after a reader has been cancelled."""

    def __init__(self, request: Request) -> None:
        self._receive = request.receive
        self._has_more = True

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while self._has_more:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            self._has_more = message.get("more_body", False)
            yield message.get("body", b"")


class _ConnectionPool:
    """Connections to one replica. Each has its own transport, because httpx scans its entire pool for every request."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._tls_context = ssl.create_default_context(cadata=replica.certificate)
        self._idle_transports: list[httpx.AsyncHTTPTransport] = []
        self._last_warning_time = -60.0

    async def send_request(self, request: httpx.Request) -> Response:
        limits = httpx.Limits(keepalive_expiry=_KEEPALIVE_SECONDS)
        transport = (
            self._idle_transports.pop()
            if self._idle_transports
            else httpx.AsyncHTTPTransport(verify=self._tls_context, limits=limits)
        )
        try:
            owner_response = await transport.handle_async_request(request)
            headers = {name: value for name in _RESPONSE_HEADERS if (value := owner_response.headers.get(name))}
            if int(headers.get("content-length", 0)) > _MAX_BUFFERED_BYTES:
                return StreamingResponse(
                    self._stream_response(owner_response, transport), owner_response.status_code, headers
                )
            content = await owner_response.aread()
        except BaseException:
            await transport.aclose()
            raise
        self._idle_transports.append(transport)
        return Response(content, owner_response.status_code, headers)

    def log_connection_error(self, error: Exception) -> None:
        if time.monotonic() > self._last_warning_time + 10:
            self._last_warning_time, cause = time.monotonic(), str(error) or type(error).__name__
            log.warning(
                "cannot reach a replica; if it is running, check its --peer-host", at=self._replica.url, cause=cause
            )

    async def close(self) -> None:
        while self._idle_transports:
            await self._idle_transports.pop().aclose()

    async def _stream_response(
        self, owner_response: httpx.Response, transport: httpx.AsyncHTTPTransport
    ) -> AsyncIterator[bytes]:
        try:
            async for chunk in owner_response.aiter_raw():
                yield chunk
        except httpx.HTTPError as error:
            # The node detects the truncated message and polls again.
            self.log_connection_error(error)
        finally:
            await owner_response.aclose()
            self._idle_transports.append(transport)

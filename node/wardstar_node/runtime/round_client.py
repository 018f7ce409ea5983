"""The HTTP client for an analysis's rounds."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import numpy as np
import urllib3

from wardstar.api.connection import (
    MAX_ERROR_BODY_BYTES,
    READ_TIMEOUT_SECONDS,
    Connection,
    build_connection_error,
    build_http_status_error,
)
from wardstar.api.node_messages import ANSWERS_HEADER, LENGTH_HEADER, PROTOCOL_HEADER
from wardstar.engine.messages import RoundMessage
from wardstar.errors import HubError
from wardstar.http_client import limit_chunks
from wardstar.serialization import wire

_CHUNK_BYTES = 1 << 18
_MAX_ROUND_MESSAGE_BYTES = wire.MAX_MESSAGE_BYTES + (1 << 24)


@dataclass(frozen=True)
class RoundResponse:
    """A site's answer and the digest of the request that it answers. Both are empty in a poll without an answer."""

    request_digest: bytes = b""
    answer: wire.Buffer = b""


class RoundClient:
    """A client for one analysis's rounds, with the proxy and TLS settings of `hub`.

    It uses urllib3, which has much less overhead per request and per megabyte than httpx.
    """

    def __init__(self, hub: Connection, analysis_id: str) -> None:
        self._url = hub.build_request("POST", f"/v1/node/analyses/{analysis_id}/rounds").url
        self._path = self._url.raw_path.decode()
        self._headers = {name: hub.headers[name] for name in ("user-agent", "authorization", PROTOCOL_HEADER)}
        self._headers["host"] = self._url.netloc.decode()
        self._pool = _create_pool_manager(hub).connection_from_url(str(self._url))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close()

    def poll_round(self, round_response: RoundResponse) -> RoundMessage | None:
        """POST `round_response` and long-poll for the next round message.

        Return None on HTTP 204. Raise HubError on a connection error or any other status but 200.
        """
        answer = memoryview(round_response.answer)
        headers = self._headers | {
            ANSWERS_HEADER: round_response.request_digest.hex(),
            "content-length": str(len(answer)),
        }
        # Send in chunks, because the timeout applies to each write and the link may be slow.
        body: Iterator[Any] = (answer[start : start + _CHUNK_BYTES] for start in range(0, len(answer), _CHUNK_BYTES))
        try:
            with self._pool.urlopen(
                "POST", self._path, body, headers, redirect=False, preload_content=False, decode_content=False
            ) as response:
                if response.status == 200:
                    return RoundMessage.from_bytes(_read_message_body(response))
                error_body = b"".join(
                    islice(response.stream(_CHUNK_BYTES, decode_content=False), MAX_ERROR_BODY_BYTES // _CHUNK_BYTES)
                )
        except urllib3.exceptions.HTTPError as error:
            raise build_connection_error(self._url, error) from None
        if response.status != 204:
            raise build_http_status_error(self._url, response.status, error_body)
        return None


def _create_pool_manager(hub: Connection) -> urllib3.PoolManager:
    options: dict[str, Any] = {"ssl_context": hub.verify, "timeout": READ_TIMEOUT_SECONDS, "retries": False}
    if not hub.proxy:
        return urllib3.PoolManager(**options)
    if hub.proxy.url.scheme not in ("http", "https"):
        raise HubError("a node cannot use a SOCKS proxy; give an HTTP one as `network.proxy` in node.yaml")
    basic_credentials = hub.proxy.raw_auth and base64.b64encode(b":".join(hub.proxy.raw_auth)).decode()
    headers = {"proxy-authorization": f"Basic {basic_credentials}"} if basic_credentials else {}
    return urllib3.ProxyManager(
        str(hub.proxy.url), proxy_headers=headers, proxy_ssl_context=hub.proxy.ssl_context, **options
    )


def _read_message_body(response: urllib3.BaseHTTPResponse) -> memoryview:
    length = response.headers.get(LENGTH_HEADER, "")
    if not length.isdecimal() or len(length) > 12 or int(length) > _MAX_ROUND_MESSAGE_BYTES:
        raise HubError("the round message's length header is invalid or too large; check any proxy")
    message, received_bytes = np.empty(int(length), np.uint8).data, 0
    size_error = HubError(f"the round message exceeds its declared length of {length} bytes")
    for chunk in limit_chunks(response.stream(_CHUNK_BYTES, decode_content=False), len(message), size_error):
        message[received_bytes : received_bytes + len(chunk)] = chunk
        received_bytes += len(chunk)
    if received_bytes < len(message):
        raise HubError(f"the round message was truncated at {received_bytes} of {length} bytes")
    return message

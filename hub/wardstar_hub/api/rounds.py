"""The route on which a node submits its response to a round and long-polls for the next round."""

import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from fastapi.routing import APIRoute

from wardstar.api.node_messages import ANSWERS_HEADER, LENGTH_HEADER
from wardstar.engine.messages import RoundMessage
from wardstar.serialization import wire
from wardstar_hub.api.dependencies import BINARY_MEDIA_TYPE, NodeCaller, require_node_role
from wardstar_hub.api.nodes import BINARY_REQUEST_BODY, LONG_POLL_RESPONSES, run_in_reader_thread
from wardstar_hub.api.relay import Relay
from wardstar_hub.api.versions import require_matching_protocol
from wardstar_hub.errors import ConflictError
from wardstar_hub.scheduling.events import Subscription
from wardstar_hub.services.hub import Hub

_CHUNK_BYTES = 1 << 18
_ROUNDS_PATH = "/v1/node/analyses/{id}/rounds"


class _RoundRoute(APIRoute):
    """A route that checks the protocol version and supplies its endpoint's three arguments itself.

    Overriding `get_route_handler` is FastAPI's documented way to customise a route. It skips dependency injection,
    which would nearly double the cost of dispatching a round poll, so no other dependency can be added to these routes.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        async def handle_request(request: Request) -> Response:
            await require_matching_protocol(request)
            node = await require_node_role(request)
            response: Response = await self.endpoint(request, node, request.path_params["id"])
            return response

        return handle_request


router = APIRouter(tags=["node"], route_class=_RoundRoute)
relayed_router = APIRouter(route_class=_RoundRoute)
"""The only route that a replica serves to other replicas."""


@router.post(
    _ROUNDS_PATH,
    response_class=Response,
    responses=LONG_POLL_RESPONSES,
    openapi_extra=BINARY_REQUEST_BODY,
    name="take_turn",
)
async def poll_round(request: Request, node: NodeCaller, id: str) -> Response:
    """Accepts the response to the request whose digest is in `Wardstar-Answers`, and waits for the next round."""
    hub: Hub = request.app.state.hub
    with hub.notifier.subscribe_to("round", id) as subscription:
        if owner := hub.scheduler.get_remote_owner(id):
            relay: Relay = request.app.state.relay
            return await relay.forward_request(request, id, owner, subscription)
        return await _poll_round_locally(hub, node.name, id, request, subscription)


@relayed_router.post(_ROUNDS_PATH, name="take_relayed_turn")
async def poll_relayed_round(request: Request, node: NodeCaller, id: str) -> Response:
    """Serves a relayed poll.

    It is never relayed again, so replicas that disagree about the owner cannot form a loop.
    """
    hub: Hub = request.app.state.hub
    with hub.notifier.subscribe_to("round", id) as subscription:
        return await _poll_round_locally(hub, node.name, id, request, subscription)


async def _poll_round_locally(hub: Hub, site: str, id: str, request: Request, subscription: Subscription) -> Response:
    body = request.stream()
    if (request_digest := request.headers.get(ANSWERS_HEADER)) and (transport := hub.scheduler.get_transport(id)):
        await transport.receive_response(site, request_digest, body)
    async for _ in body:
        pass
    deadline = time.monotonic() + hub.hold_seconds
    while not hub.notifier.is_closing and not hub.scheduler.get_remote_owner(id):
        transport = hub.scheduler.get_transport(id)
        if transport and (message := transport.get_pending_message(site)):
            return _build_round_response(message)
        if not transport and not await run_in_reader_thread(hub.analysis_repository.is_open_to, id, site):
            raise ConflictError("this analysis has ended, or does not involve this site")
        if not await subscription.wait_for_change(deadline - time.monotonic()):
            break
    return Response(status_code=204)


def _build_round_response(message: RoundMessage) -> Response:
    length = wire.count_bytes(message.frames)
    headers = {LENGTH_HEADER: str(length), "content-length": str(length)}
    if length <= _CHUNK_BYTES:
        return Response(b"".join(message.frames), headers=headers, media_type=BINARY_MEDIA_TYPE)

    async def iter_chunks() -> AsyncIterator[memoryview]:
        for frame in message.frames:
            for start in range(0, len(frame), _CHUNK_BYTES):
                yield memoryview(frame)[start : start + _CHUNK_BYTES]

    return StreamingResponse(iter_chunks(), headers=headers, media_type=BINARY_MEDIA_TYPE)

"""Routes for nodes, which open outbound connections and long-poll. Their bodies are MessagePack."""

import asyncio
import time
from functools import partial
from typing import Any

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, Depends, Request, Response
from fastapi.concurrency import run_in_threadpool

from wardstar.api.node_messages import NodeReport, TokenRegistration, decode_message, encode_message
from wardstar_hub.api.dependencies import (
    BINARY_CONTENT,
    BINARY_MEDIA_TYPE,
    BearerToken,
    HubDependency,
    InvitedCaller,
    NodeCaller,
    read_body,
)
from wardstar_hub.api.versions import require_matching_protocol

BINARY_REQUEST_BODY = {"requestBody": BINARY_CONTENT}
LONG_POLL_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: BINARY_CONTENT,
    204: {"description": "No change; poll again."},
}
_MAX_REPORT_BYTES = 1 << 24


# Node requests arrive in bursts. Separate limiters queue them among themselves, so they do not delay users' requests.
run_in_reader_thread = partial(to_thread.run_sync, limiter=CapacityLimiter(1))
_run_in_writer_thread = partial(to_thread.run_sync, limiter=CapacityLimiter(1))

router = APIRouter(prefix="/v1/node", tags=["node"], dependencies=[Depends(require_matching_protocol)])


@router.post("/join", openapi_extra=BINARY_REQUEST_BODY, name="join")
async def redeem_invitation(
    hub: HubDependency, invitee: InvitedCaller, invitation: BearerToken, request: Request
) -> dict[str, str]:
    """Exchanges an invitation for the token whose hash the node sends."""
    token = decode_message(await read_body(request), TokenRegistration)
    await run_in_threadpool(hub.accounts.redeem_invitation, invitation, invitee.name, token.hash)
    return {"site": invitee.name}


@router.put("/token", status_code=204, openapi_extra=BINARY_REQUEST_BODY, name="renew_token")
async def renew_token(hub: HubDependency, node: NodeCaller, token: BearerToken, request: Request) -> None:
    """Adds the token whose hash the node sends, and revokes all others except the one used for this request."""
    new_token = decode_message(await read_body(request), TokenRegistration)
    await run_in_threadpool(hub.accounts.rotate_node_token, node.name, token, new_token.hash)


@router.get("/mark", response_class=Response, responses={200: BINARY_CONTENT}, name="get_mark")
def get_ledger_checkpoint(hub: HubDependency, node: NodeCaller) -> Response:
    """Returns the node's last ledger checkpoint, with which it detects that its ledger was rolled back."""
    return Response(hub.accounts.get_ledger_checkpoint(node.name), media_type=BINARY_MEDIA_TYPE)


@router.put("/report", status_code=204, openapi_extra=BINARY_REQUEST_BODY, name="report")
async def submit_report(hub: HubDependency, node: NodeCaller, request: Request) -> None:
    """Stores the node's datasets and policy, and its status for each open study and analysis."""
    node_report = decode_message(await read_body(request, _MAX_REPORT_BYTES), NodeReport)
    await _run_in_writer_thread(hub.sites.process_report, node.name, node_report)


@router.get("/agenda", response_class=Response, responses=LONG_POLL_RESPONSES, name="get_agenda")
async def get_assignments(hub: HubDependency, node: NodeCaller, request: Request, known: str = "") -> Response:
    """Waits until the node's open studies and analyses differ from the version in `known`, and returns them."""
    with (
        hub.connection_tracker.track_connection(node.name),
        hub.notifier.subscribe_to("assignments", node.name) as subscription,
    ):
        deadline = time.monotonic() + hub.hold_seconds
        disconnect_task = asyncio.ensure_future(_wait_for_disconnect(request))
        disconnect_task.add_done_callback(lambda _: subscription.notify_change())
        try:
            read_assignments = partial(hub.analysis_repository.get_assignments, node.name, known)
            while not (assignments := await run_in_reader_thread(read_assignments)):
                if (
                    hub.notifier.is_closing
                    or not await subscription.wait_for_change(deadline - time.monotonic())
                    or disconnect_task.done()
                ):
                    return Response(status_code=204)
        finally:
            disconnect_task.cancel()
    return Response(encode_message(assignments), media_type=BINARY_MEDIA_TYPE)


async def _wait_for_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass

"""Check that FastAPI lets the round routes replace its dependency injection."""

import asyncio
from datetime import UTC, datetime
from unittest import mock

import httpx
import pytest

from wardstar.api.node_messages import PROTOCOL_HEADER, PROTOCOL_VERSION
from wardstar.api.schemas import Caller
from wardstar_hub.address import Address
from wardstar_hub.api.app import build_app, build_peer_app
from wardstar_hub.api.dependencies import require_node_role


@pytest.mark.parametrize("build_application", [build_app, build_peer_app])
@pytest.mark.parametrize(
    ("role", "protocol_version", "expected_status"),
    [("node", PROTOCOL_VERSION, 204), ("researcher", PROTOCOL_VERSION, 403), ("node", PROTOCOL_VERSION + 1, 409)],
)
def test_a_round_poll_is_checked_without_dependency_injection(
    build_application, role, protocol_version, expected_status
):
    hub = mock.MagicMock(address=Address("https://localhost", None), hold_seconds=1)
    hub.notifier.is_closing = True  # The poll then returns immediately.
    hub.scheduler.get_remote_owner.return_value = None
    caller = Caller(name="berlin", role=role, expires=datetime.now(UTC))
    hub.authenticator.authenticate_token = mock.AsyncMock(return_value=caller)
    app = build_application(hub)
    app.dependency_overrides[require_node_role] = lambda: pytest.fail("FastAPI resolved the route's dependencies")

    async def send_poll():
        headers = {"authorization": "Bearer token", PROTOCOL_HEADER: str(protocol_version)}
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="https://localhost") as client:
            return await client.post("/v1/node/analyses/abc/rounds", headers=headers)

    assert asyncio.run(send_poll()).status_code == expected_status
    assert hub.notifier.subscribe_to.call_args_list == ([mock.call("round", "abc")] if expected_status == 204 else [])

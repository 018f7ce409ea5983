"""Check the behaviour of uvicorn on which `serve_endpoints` relies."""

import asyncio
import signal
import socket
import ssl

import pytest
import uvloop
from starlette.responses import PlainTextResponse

from wardstar_hub import endpoints
from wardstar_hub.endpoints import Endpoint, serve_endpoints
from wardstar_hub.tls import create_peer_identity

HOST = "127.0.0.1"
REQUEST = b"GET / HTTP/1.1\r\nHost: hub\r\n\r\n"


def create_endpoint(app, tls_context=None):
    endpoint = Endpoint(app, socket.create_server((HOST, 0)), tls_context)
    return endpoint, endpoint.listener.getsockname()


async def fetch_response(address):
    reader, writer = await asyncio.open_connection(*address)
    writer.write(REQUEST)
    try:
        return await reader.readuntil(b"!")
    finally:
        writer.close()


def test_each_endpoint_serves_its_own_application_until_exit():
    first, first_address = create_endpoint(PlainTextResponse("first!"))
    second, second_address = create_endpoint(PlainTextResponse("second!"))

    async def run_scenario():
        handler = signal.getsignal(signal.SIGTERM)
        async with serve_endpoints([first, second]):
            assert signal.getsignal(signal.SIGTERM) is handler
            assert (await fetch_response(first_address)).endswith(b"first!")
            assert (await fetch_response(second_address)).endswith(b"second!")
        assert first.listener.fileno() == second.listener.fileno() == -1

    uvloop.run(run_scenario())


@pytest.mark.parametrize(("duration_seconds", "expected"), [(0.3, "finished"), (60, "cancelled")])
def test_exit_waits_for_a_pending_request_until_the_timeout(duration_seconds, expected):
    outcomes, request_started = [], asyncio.Event()

    async def respond_slowly(scope, receive, send):
        request_started.set()
        try:
            await asyncio.sleep(duration_seconds)
            outcomes.append("finished")
        except asyncio.CancelledError:
            outcomes.append("cancelled")
        await PlainTextResponse("done!")(scope, receive, send)

    endpoint, address = create_endpoint(respond_slowly)

    async def run_scenario():
        with socket.create_connection(address) as client:
            async with serve_endpoints([endpoint]):
                client.sendall(REQUEST)
                await request_started.wait()
            assert outcomes == [expected]
            assert client.recv(1024).endswith(b"done!")

    uvloop.run(run_scenario())


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_exit_does_not_wait_for_an_idle_tls_client(tmp_path, monkeypatch):
    monkeypatch.setattr(endpoints, "_SHUTDOWN_TIMEOUT_SECONDS", 60)
    tls_context, certificate = create_peer_identity(HOST, tmp_path)
    endpoint, address = create_endpoint(PlainTextResponse("done!"), tls_context)

    def connect_idle_client():
        client_context = ssl.create_default_context(cadata=certificate)
        return client_context.wrap_socket(socket.create_connection(address), server_hostname=HOST)

    async def run_scenario():
        async with asyncio.timeout(20), serve_endpoints([endpoint]):
            return await asyncio.to_thread(connect_idle_client)

    uvloop.run(run_scenario()).close()

"""A node's round client, against servers that are slow or violate the protocol."""

import socket
import ssl
import threading
import time
import tracemalloc
from contextlib import contextmanager, suppress

import pytest

from support.network import PrivateCA
from wardstar.api.connection import MAX_ERROR_BODY_BYTES, HubCredentials
from wardstar.api.node_messages import PROTOCOL_HEADER
from wardstar.errors import HubError
from wardstar_node.runtime import round_client

NO_CONTENT_RESPONSE = b"HTTP/1.1 204 No Content\r\n\r\n"


@pytest.fixture(scope="module")
def ca(tmp_path_factory):
    return PrivateCA(tmp_path_factory.mktemp("turns") / "ca")


@contextmanager
def run_tls_server(ca, respond):
    """Yield the URL of a server that reads the headers of one request and then calls `respond`."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(*ca.issue_certificate())

    def handle_connection():
        with suppress(OSError), context.wrap_socket(listener.accept()[0], server_side=True) as connection:
            file = connection.makefile("rb")
            respond(connection, file, b"".join(iter(file.readline, b"\r\n")))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 18)
        threading.Thread(target=handle_connection, daemon=True).start()
        yield f"https://127.0.0.1:{listener.getsockname()[1]}"


def poll_round(url, ca, payload=b"", proxy=None):
    with HubCredentials(url, "token").connect(proxy, ca.file) as hub:
        hub.headers[PROTOCOL_HEADER] = "1"
        with round_client.RoundClient(hub, "any") as turns:
            return turns.poll_round(round_client.RoundResponse(b"", payload))


def test_upload_may_exceed_read_timeout_while_progressing(ca, monkeypatch):
    monkeypatch.setattr(round_client, "READ_TIMEOUT_SECONDS", 1.5)

    def read_slowly(connection, file, head):
        for _ in range(64):
            file.read(1 << 20)
            time.sleep(0.04)
        connection.sendall(NO_CONTENT_RESPONSE)

    with run_tls_server(ca, read_slowly) as url:
        assert poll_round(url, ca, bytes(64 << 20)) is None


@pytest.mark.parametrize("status", [200, 500])
@pytest.mark.parametrize("size", [b"-1", b"-5", b"fffffff"])
def test_a_response_is_never_read_without_a_limit(ca, status, size):
    def send_oversized_body(connection, file, head):
        connection.sendall(b"HTTP/1.1 %d X\r\nwardstar-length: 9\r\ntransfer-encoding: chunked\r\n\r\n" % status)
        connection.sendall(size + b"\r\n")
        for _ in range(128):
            connection.sendall(bytes(1 << 20))

    tracemalloc.start()
    try:
        with run_tls_server(ca, send_oversized_body) as url, pytest.raises(HubError):
            poll_round(url, ca)
        assert tracemalloc.get_traced_memory()[1] < 4 * MAX_ERROR_BODY_BYTES
    finally:
        tracemalloc.stop()


def test_https_proxy_may_use_private_ca(ca):
    heads = []

    def reject_connect(connection, file, head):
        heads.append(head)
        connection.sendall(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")

    with (
        run_tls_server(ca, reject_connect) as proxy,
        pytest.raises(HubError, match="check the proxy's address and password"),
    ):
        poll_round("https://127.0.0.1:1", ca, proxy=proxy)
    assert heads[0].startswith(b"CONNECT 127.0.0.1:1 ")


@pytest.mark.parametrize("password", ["p@127.0.0.1/secret", "1#secret", "p@127.0.0.1?secret"])
def test_password_is_never_parsed_as_proxy_host(password):
    with pytest.raises(HubError, match="%2F") as caught:
        HubCredentials("https://hub.example", "token").connect(f"http://node:{password}@127.0.0.1:1")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "no_proxy", "is_direct"),
    [
        ("https://hub.example:8443", "other.example, .example", True),
        ("https://hub.example:8443", "hub.example:8443", True),
        ("https://hub.example", "https://hub.example/", True),
        ("https://hub.example", "localhost,*", True),
        ("https://[::1]:8443", "localhost,::1", True),
        ("https://hub.example", "b.example,localhost", False),
        ("https://hub.example", "", False),
        ("https://[::1]:8443", "[::1]", True),
        ("https://Hub.example", "HUB.example", True),
        ("https://hub.example:8443", "hub.example:443", False),
    ],
)
def test_no_proxy_variable_is_honoured(monkeypatch, url, no_proxy, is_direct):
    monkeypatch.setenv("https_proxy", "127.0.0.1:1")
    monkeypatch.setenv("no_proxy", no_proxy)
    with HubCredentials(url, "token").connect() as hub:
        assert (hub.proxy is None) == is_direct

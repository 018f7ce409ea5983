"""A TLS-terminating reverse proxy that reports round traffic to an invariant checker and injects network faults."""

import http.client
import re
import socket
import ssl
import threading
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from wardstar.api.node_messages import ANSWERS_HEADER
from wardstar.engine.messages import RoundMessage

NETWORK_FAULTS = (
    "request dropped",
    "request cut off",
    "request repeated",
    "request repeated late",
    "response dropped",
    "response cut off",
)
_ROUND_PATH_PATTERN = re.compile(r"/v1/node/analyses/(\w+)/rounds")


@dataclass
class FaultTrigger:
    """Fires on a site's next answer or, if `on_answer` is false, on its next request that is not a round poll."""

    site: str
    fault: str | None = None
    fraction: float = 0.5
    on_answer: bool = True
    fired: threading.Event = field(default_factory=threading.Event)


class FaultProxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, federation, checker):
        super().__init__(("127.0.0.1", federation.front_port), _ProxyHandler)
        self.federation, self.checker = federation, checker
        self.sites_by_authorization = {}
        self.delayed_requests = {}
        self.tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.tls.load_cert_chain(federation.certificate, federation.certificate_key)
        self._trigger, self._lock = None, threading.Lock()

    def arm_trigger(self, trigger):
        self._trigger = trigger
        return trigger

    def fire_trigger(self, site, is_round, is_answer):
        with self._lock:
            trigger = self._trigger
            if trigger and trigger.site == site and (is_answer if trigger.on_answer else not is_round):
                self._trigger = None
                trigger.fired.set()
                return trigger
        return FaultTrigger(site)

    def finish_request(self, request, address):
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError, http.client.HTTPException), self.tls.wrap_socket(request, server_side=True) as secure:
            super().finish_request(secure, address)


@contextmanager
def run_proxy(federation, checker):
    with FaultProxy(federation, checker) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


class _ProxyHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def forward_request(self):
        proxy, length = self.server, int(self.headers.get("content-length", 0))
        site, body = proxy.sites_by_authorization.get(self.headers["authorization"]), self.rfile.read(length)
        round_match = _ROUND_PATH_PATTERN.fullmatch(self.path)
        is_answer = bool(round_match and (digest := self.headers.get(ANSWERS_HEADER)))
        self.close_connection = True
        if is_answer and body:
            proxy.checker.observe_answer(site, round_match[1], bytes.fromhex(digest), body)
        if len(body) < length:
            return
        trigger = proxy.fire_trigger(site, bool(round_match), is_answer)
        request = self.command, self.path, self.headers.items(), body
        if is_answer and (delayed_request := proxy.delayed_requests.pop(site, None)):
            self._send_in_background(delayed_request)
        match trigger.fault:
            case "request dropped":
                return
            case "request cut off":
                self._send_upstream(*request[:3], body[: int(len(body) * trigger.fraction)]).close()
                return
            case "request repeated":
                self._send_in_background(request)
            case "request repeated late":
                proxy.delayed_requests[site] = request
        with closing(self._send_upstream(*request)) as upstream:
            response = upstream.getresponse()
            content = response.read()
        if round_match and response.status == 200:
            proxy.checker.observe_round_message(round_match[1], RoundMessage.from_bytes(content))
        head = "".join(f"{name}: {value}\r\n" for name, value in response.getheaders())
        head = f"HTTP/1.1 {response.status} {response.reason}\r\n{head}\r\n".encode()
        match trigger.fault:
            case "response dropped":
                pass
            case "response cut off":
                self.wfile.write((head + content[: int(len(content) * trigger.fraction)])[:-1])
            case _:
                self.wfile.write(head + content)
                self.close_connection = False

    do_GET = do_POST = do_PUT = forward_request

    def _send_upstream(self, method, path, headers, body):
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.federation.port, timeout=60)
        upstream.request(method, path, body or None, dict(headers))
        return upstream

    def _send_in_background(self, request):
        def send():
            with suppress(OSError, http.client.HTTPException), closing(self._send_upstream(*request)) as upstream:
                upstream.getresponse().read()

        threading.Thread(target=send, daemon=True).start()

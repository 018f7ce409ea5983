"""A fake hub on loopback that sends arbitrary round requests to real nodes."""

import queue
import secrets
import ssl
import threading
import time
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from support.federation import ProcessFederation
from wardstar.api.connection import format_key, hash_token
from wardstar.api.node_messages import (
    ANSWERS_HEADER,
    LENGTH_HEADER,
    Assignment,
    Assignments,
    NodeReport,
    TokenRegistration,
    decode_message,
    encode_message,
)
from wardstar.engine.messages import RoundMessage, RoundRequest
from wardstar.engine.validation import compute_analysis_digest
from wardstar.serialization import wire
from wardstar.spec.loading import read_analysis
from wardstar_hub.tls import CertificateAuthority


class DishonestHub(ProcessFederation):
    def __enter__(self):
        self.analyses, self.studies, self.statuses = {}, {}, {}
        self.round_messages, self.answers = defaultdict(queue.Queue), defaultdict(queue.Queue)
        self.authority = CertificateAuthority(self.directory / "hub")
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(self.authority.issue_certificate("127.0.0.1"))
        self.server = _Server(("127.0.0.1", 0), _Handler)
        self.server.hub, self.server.socket = self, context.wrap_socket(self.server.socket, server_side=True)
        self.sites_by_token_hash = {}
        threading.Thread(target=self.server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *error):
        super().__exit__(*error)
        self.server.shutdown()
        self.server.server_close()

    @property
    def sites(self):
        return sorted(self.sites_by_token_hash.values())

    def issue_key(self, name, role):
        return format_key(f"https://127.0.0.1:{self.server.server_port}", name, self.authority.certificate)

    def assign_analysis(self, analysis, requester="researcher"):
        id = secrets.token_hex(6)
        text = read_analysis({"dataset": "patients", "sites": self.sites} | analysis).model_dump_json()
        self.analyses[id] = Assignment(id, requester, text)
        return id

    def wait_for_status(self, site, id):
        """Wait until `site` is ready for the analysis `id` or has refused it, and return its status."""

        def is_decided():
            return (site, id) in self.statuses and self.statuses[site, id].state in ("ready", "refused")

        self.wait_until(is_decided, f"{site} to be ready or to refuse")
        return self.statuses[site, id]

    def build_round_message(self, id, argument, **fields):
        """Return a valid first-round message, with the request's fields overridden by `fields`."""
        broadcast = wire.encode(argument)
        defaults = {
            "analysis_digest": compute_analysis_digest(id, self.analyses[id].text),
            "round": 1,
            "attempt": 0,
            "call": "sum",
            "step": "shifted/1",
            "argument_digest": wire.compute_digest(broadcast),
            "public_keys": tuple(self.wait_for_status(site, id).participant.public_key for site in self.sites),
            "privacy_parameter": 0.01,
            "sample_rate": 1.0,
            "colluders": 1,
        }
        return RoundMessage(RoundRequest(**defaults | fields), broadcast)

    def send_round_message(self, site, id, message):
        """Send `message` to `site`, and return its answer or its refusal code."""
        self.round_messages[site, id].put(message)
        answers = self.answers[site, id]
        self.wait_until(lambda: answers.qsize() or self.statuses[site, id].state == "refused", "an answer")
        return answers.get() if answers.qsize() else self.statuses[site, id].reason


class _Server(ThreadingHTTPServer):
    def handle_error(self, request, address):
        """Ignore errors, because nodes drop their connections when they stop."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_request(self):
        hub, url = self.server.hub, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        token = self.headers.get("authorization", "").removeprefix("Bearer ")
        reply = self.route_request(hub, token, url.path.split("/")[1:], body)
        self.send_response(204 if reply is None else 200)
        if reply is not None:
            self.send_header("content-length", len(reply))
            self.send_header(LENGTH_HEADER, len(reply))
        self.end_headers()
        self.wfile.write(reply or b"")

    def route_request(self, hub, token, path, body):
        site = hub.sites_by_token_hash.get(hash_token(token))
        match path:
            case ["ca.pem"]:
                return hub.authority.certificate.encode()
            case [_, _, "join"]:
                hub.sites_by_token_hash[decode_message(body, TokenRegistration).hash] = token
                return f'{{"site": "{token}"}}'.encode()
            case [_, _, "agenda"]:
                time.sleep(0.1)
                return encode_message(Assignments("any", list(hub.studies.values()), list(hub.analyses.values())))
            case [_, _, "report"]:
                hub.statuses |= {(site, id): status for id, status in decode_message(body, NodeReport).statuses.items()}
            case [_, _, _, id, "rounds"]:
                if self.headers.get(ANSWERS_HEADER):
                    hub.answers[site, id].put(body)
                with suppress(queue.Empty):
                    return b"".join(hub.round_messages[site, id].get(timeout=1).frames)
        return None

    do_GET = do_PUT = do_POST = handle_request

    def log_message(self, *_):
        pass

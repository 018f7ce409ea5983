import json
import queue
import ssl
import threading
from contextlib import contextmanager
from email import message_from_bytes
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from smtplib import SMTPAuthenticationError
from types import SimpleNamespace

import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from support.federation import PRIVATE, build_mean_analysis
from support.servers import find_free_port
from wardstar.document import validate_document
from wardstar.errors import InvalidInputError
from wardstar_hub.tls import CertificateAuthority
from wardstar_node.config.node_config import NodeConfig, NotificationSettings
from wardstar_node.runtime.notifications import _send_email

LOW_COST_ANALYSIS = build_mean_analysis(privacy=PRIVATE | {"epsilon": 0.1}, purpose="not for a chat room")
EMAIL_SETTINGS = {"host": "127.0.0.1", "sender": "node@hospital.example", "to": "steward@hospital.example"}


@contextmanager
def run_webhook_server(statuses):
    """Yield a URL and a queue of its calls. Each call blocks until the queue `statuses` supplies a status code."""
    calls = queue.Queue()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            calls.put(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response_only(statuses.get(timeout=60))
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/hook/secret-part", calls
        server.shutdown()


@contextmanager
def run_smtp_server(certificate_authority, password="mail password", excluded_mechanisms=()):
    """Yield the port and the message queue of a server that requires STARTTLS and `password`."""
    mails, context = queue.Queue(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate_authority.issue_certificate("127.0.0.1"))

    class Handler:
        async def handle_DATA(self, server, session, envelope):
            mails.put(message_from_bytes(envelope.content))
            return "250 OK"

    def check_credentials(server, session, envelope, mechanism, credentials):
        return AuthResult(
            success=(credentials.login, credentials.password) == (b"node", password.encode()), handled=False
        )

    options = {
        "tls_context": context,
        "require_starttls": True,
        "auth_required": True,
        "authenticator": check_credentials,
    }
    options["auth_exclude_mechanism"] = excluded_mechanisms
    controller = Controller(Handler(), "127.0.0.1", find_free_port(), server_hostname="mail.example", **options)
    controller.start()
    try:
        yield controller.port, mails
    finally:
        controller.stop()


@pytest.fixture
def lyon_directory(hub):
    hub.wait_until(lambda: not hub.open_node("lyon").request_repository.list_awaiting_decision(), "an empty queue")
    yield hub.directory / "lyon"
    hub.update_config("lyon", notices={}, network={})


def test_webhook_is_retried_without_blocking_or_duplicates(hub, lyon_directory):
    statuses = queue.Queue()
    with run_webhook_server(statuses) as (url, calls):
        hub.update_config("lyon", notices={"webhook": {"url": url}})
        id = hub.client.submit(LOW_COST_ANALYSIS).id
        notification = calls.get(timeout=60)
        assert notification == {
            "text": f"Wardstar: 1 request waits for the steward of lyon\nanalysis {id}, from researcher",
            "site": "lyon",
            "waiting": [{"id": id, "kind": "analysis", "requester": "researcher"}],
        }
        assert hub.run(LOW_COST_ANALYSIS).status == "completed", "while the webhook hangs"
        for status in (500, 200, 200):
            statuses.put(status)
        assert calls.get(timeout=60) == notification
        second_id = hub.client.submit(LOW_COST_ANALYSIS).id
        assert [request["id"] for request in calls.get(timeout=60)["waiting"]] == [second_id]
    for analysis_id in (id, second_id):
        hub.client.cancel(analysis_id)
    log = hub.get_log_path("lyon").read_text()
    assert "cannot send the webhook notification" in log
    assert "secret-part" not in log


def test_email_requires_trusted_certificate(hub, lyon_directory, tmp_path):
    certificate_authority = CertificateAuthority(tmp_path)
    (lyon_directory / "mail-password").write_text("mail password\n")
    with run_smtp_server(certificate_authority) as (port, mails):
        email = EMAIL_SETTINGS | {"port": port, "user": "node", "password": {"file": "mail-password"}}
        hub.update_config("lyon", notices={"email": email})
        id = hub.client.submit(LOW_COST_ANALYSIS).id
        hub.wait_until(lambda: "CERTIFICATE_VERIFY_FAILED" in hub.get_log_path("lyon").read_text(), "the refusal")
        assert mails.empty()
        (lyon_directory / "mail-ca.pem").write_text(certificate_authority.certificate)
        hub.update_config("lyon", network={"ca_file": "mail-ca.pem"})
        mail = mails.get(timeout=60)
    hub.client.cancel(id)
    assert (mail["to"], mail["subject"]) == (EMAIL_SETTINGS["to"], "Wardstar: 1 request waits for the steward of lyon")
    assert mail.get_payload().splitlines()[0] == f"analysis {id}, from researcher"


@pytest.mark.parametrize("excluded_mechanism", ["PLAIN", "LOGIN"])
def test_smtp_password_may_be_non_ascii(tmp_path, excluded_mechanism):
    def send_email(password):
        (tmp_path / "password").write_text(password)
        _send_email(node, validate_document(NotificationSettings, {"email": email}).email, [])

    certificate_authority = CertificateAuthority(tmp_path)
    config = validate_document(NodeConfig, {"noise_by": "hub", "network": {"ca_file": "ca.pem"}})
    node = SimpleNamespace(directory=tmp_path, config=config, credentials=SimpleNamespace(site="lyon"))
    with run_smtp_server(certificate_authority, "größe 密码", [excluded_mechanism]) as (port, mails):
        email = EMAIL_SETTINGS | {"port": port, "user": "node", "password": {"file": "password"}}
        with pytest.raises(SMTPAuthenticationError):
            send_email("größer")
        send_email("größe 密码")
    assert mails.qsize() == 1


@pytest.mark.parametrize(
    ("notices", "message"),
    [
        ({"webhook": {"url": "chat.example/hook"}}, "webhook.url: give an address that starts with https://"),
        ({"email": EMAIL_SETTINGS | {"to": "a@b.example\nBcc: c@d.example"}}, "must be a plain address"),
        ({"email": EMAIL_SETTINGS | {"user": "node"}}, "give both `user` and `password`"),
        ({"email": EMAIL_SETTINGS | {"user": "node", "password": {"env": "X"}, "security": "none"}}, "in the clear"),
    ],
)
def test_invalid_setting_error_names_field(notices, message):
    with pytest.raises(InvalidInputError, match=message):
        validate_document(NotificationSettings, notices)

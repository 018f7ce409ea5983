"""Every outbound TLS client accepts a private CA that predates the checks of VERIFY_X509_STRICT."""

import ipaddress
import json
import socket
import ssl
import tarfile
import threading
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.handlers import Sink
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from support import postgres, requirements
from support.servers import find_free_port
from wardstar.api.connection import HubCredentials
from wardstar.api.node_messages import PROTOCOL_HEADER
from wardstar.document import validate_document
from wardstar.errors import HubError, SourceError
from wardstar.tls import create_client_context
from wardstar_hub.console.oidc import OidcProvider
from wardstar_hub.console.oidc_settings import OidcSettings
from wardstar_hub.settings import StoreSettings
from wardstar_hub.store.postgres import PostgresDatabase
from wardstar_hub.store.s3 import S3ObjectStore
from wardstar_hub.tls import CA_KEY_FILE, CertificateAuthority
from wardstar_node.config.node_config import NodeConfig, NotificationSettings
from wardstar_node.runtime import round_client
from wardstar_node.runtime.notifications import _send_email, _send_webhook
from wardstar_node.sources.registry import open_source


class LegacyCA:
    """A CA with no keyUsage, no key identifiers and a non-critical basicConstraints."""

    def __init__(self, directory):
        directory.mkdir()
        self.directory, self.file = directory, directory / "ca.pem"
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.file.write_bytes(self._sign_certificate("CN=root", self._key, x509.BasicConstraints(True, None)))

    def issue_certificate(self, address="127.0.0.1", valid_days=1):
        """Return the paths of a server certificate and its key. The signature is compatible with PrivateCA's."""
        key = ec.generate_private_key(ec.SECP256R1())
        names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))])
        certificate_file, key_file = self.directory / "server.pem", self.directory / "server.key"
        certificate_file.write_bytes(self._sign_certificate("CN=server", key, names, valid_days))
        key_format = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        key_file.write_bytes(key.private_bytes(*key_format))
        key_file.chmod(0o600)
        return certificate_file, key_file

    def _sign_certificate(self, subject, key, extension, valid_days=1):
        names, now = map(x509.Name.from_rfc4514_string, ("CN=root", subject)), datetime.now(UTC)
        validity = now - timedelta(days=2), now + timedelta(days=valid_days)
        builder = x509.CertificateBuilder(*names, key.public_key(), x509.random_serial_number(), *validity)
        certificate = builder.add_extension(extension, critical=False).sign(self._key, hashes.SHA256())
        return certificate.public_bytes(serialization.Encoding.PEM)


class Handler(BaseHTTPRequestHandler):
    """Responds as an empty FHIR server, bucket or hub, as an identity provider, and as a proxy that refuses."""

    def do_GET(self):
        url = self.server.url
        documents = {
            "Patient": {"resourceType": "Bundle", "type": "searchset"},
            ".well-known": {"issuer": url, "authorization_endpoint": f"{url}/authorize"},
        }
        document = documents.get(self.path.partition("?")[0].split("/")[1])
        self.write_response(200, json.dumps(document).encode() if document else b"<ListBucketResult/>")

    def do_POST(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.write_response(204)

    def do_DELETE(self):
        self.write_response(204)

    def do_CONNECT(self):
        self.write_response(407)

    def write_response(self, status, body=b""):
        self.server.methods.append(self.command)
        self.send_response_only(status)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def create_server_context(*certificate_files):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(*certificate_files)
    return context


@contextmanager
def serve_https(*certificate_files):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = create_server_context(*certificate_files).wrap_socket(server.socket, server_side=True)
        server.url, server.methods = f"https://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def perform_handshake(server, context):
    with socket.create_connection(server.server_address) as connection:
        context.wrap_socket(connection, server_hostname="127.0.0.1").close()


@pytest.fixture
def ca(tmp_path):
    return LegacyCA(tmp_path / "ca")


@pytest.fixture
def server(ca):
    with serve_https(*ca.issue_certificate()) as running:
        yield running


@pytest.fixture
def node(ca, tmp_path):
    config = validate_document(NodeConfig, {"noise_by": "hub", "network": {"ca_file": str(ca.file)}})
    return SimpleNamespace(directory=tmp_path, config=config, credentials=SimpleNamespace(site="lyon"))


def read_dataset(directory, **settings):
    config = validate_document(NodeConfig, {"noise_by": "hub", "datasets": {"patients": settings}})
    return open_source(config.datasets["patients"], directory).open_tables().read_patient_table()


def read_s3_source(ca, url, monkeypatch):
    monkeypatch.setenv("WARD_KEY", "key")
    credentials = {"access_key": {"env": "WARD_KEY"}, "secret_key": {"env": "WARD_KEY"}}
    s3 = {"endpoint": url, "bucket": "ward", "ca_file": str(ca.file), **credentials}
    return read_dataset(ca.directory, s3=s3, patient="row")


def delete_from_hub_bucket(ca, url):
    credentials = {"s3_access_key": "key", "s3_secret_key": "key", "s3_region": "us-east-1"}
    s3 = {"s3_bucket": "hub", "s3_endpoint": url, "s3_ca_file": ca.file, **credentials}
    settings = StoreSettings(dir=ca.directory, database_url="postgresql://unused@127.0.0.1/unused", **s3)
    S3ObjectStore(settings).delete_object("key")


def test_the_default_context_rejects_the_legacy_ca(ca, server):
    with pytest.raises(ssl.SSLCertVerificationError):
        perform_handshake(server, ssl.create_default_context(cafile=ca.file))
    perform_handshake(server, create_client_context(ca.file))


@pytest.mark.parametrize(
    ("options", "message"), [({"address": "127.0.0.2"}, "mismatch"), ({"valid_days": -1}, "expired")]
)
def test_the_host_name_and_validity_period_are_verified(ca, options, message):
    with (
        serve_https(*ca.issue_certificate(**options)) as server,
        pytest.raises(ssl.SSLCertVerificationError, match=message),
    ):
        perform_handshake(server, create_client_context(ca.file))


def test_another_ca_with_the_same_name_is_rejected(server, tmp_path):
    with pytest.raises(ssl.SSLCertVerificationError):
        perform_handshake(server, create_client_context(LegacyCA(tmp_path / "other").file))


def test_the_hub_connection_accepts_the_legacy_ca(ca, server):
    with HubCredentials(server.url, "token").connect(None, ca.file) as hub:
        assert hub.get("/").status_code == 200
        hub.headers[PROTOCOL_HEADER] = "1"
        with round_client.RoundClient(hub, "any") as turns:
            assert turns.poll_round(round_client.RoundResponse(b"", b"")) is None


def test_the_hub_proxy_accepts_the_legacy_ca(ca, server):
    with HubCredentials(server.url, "token").connect(server.url, ca.file) as hub:
        with pytest.raises(HubError, match="407"):
            hub.get("/")
        hub.headers[PROTOCOL_HEADER] = "1"
        with round_client.RoundClient(hub, "any") as turns, pytest.raises(HubError, match="407"):
            turns.poll_round(round_client.RoundResponse(b"", b""))


def test_the_fhir_source_accepts_the_legacy_ca(ca, server):
    assert read_dataset(ca.directory, fhir={"url": server.url, "ca_file": str(ca.file)}).num_rows == 0


def test_the_s3_source_accepts_the_legacy_ca(ca, server, monkeypatch):
    with pytest.raises(SourceError, match="holds no CSV"):
        read_s3_source(ca, server.url, monkeypatch)


def test_the_hub_bucket_accepts_the_legacy_ca(ca, server):
    delete_from_hub_bucket(ca, server.url)
    assert server.methods == ["DELETE"]


@pytest.mark.parametrize("client", ["node", "hub"])
def test_the_s3_proxy_accepts_the_legacy_ca(ca, server, monkeypatch, client):
    monkeypatch.setenv("https_proxy", server.url)
    monkeypatch.setenv("no_proxy", "unused.invalid")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with suppress(SourceError, OSError):  # The proxy refuses the tunnel, after the handshake.
        if client == "node":
            read_s3_source(ca, server.url, monkeypatch)
        else:
            delete_from_hub_bucket(ca, server.url)
    assert set(server.methods) == {"CONNECT"}


def test_oidc_accepts_the_legacy_ca(ca, server):
    settings = OidcSettings(issuer=server.url, client_id="hub", operator="admins", ca_file=ca.file)
    assert (
        OidcProvider(settings, f"{server.url}/callback")
        .build_authorization_url("secret")
        .startswith(f"{server.url}/authorize?")
    )


def test_the_webhook_and_its_proxy_accept_the_legacy_ca(node, server):
    _send_webhook(node, validate_document(NotificationSettings, {"webhook": {"url": server.url}}).webhook, [])
    with pytest.raises(httpx.ProxyError, match="407"):
        _send_webhook(
            node,
            validate_document(NotificationSettings, {"webhook": {"url": server.url, "proxy": server.url}}).webhook,
            [],
        )
    assert server.methods == ["POST", "CONNECT"]


def test_smtp_accepts_the_legacy_ca(ca, node):
    options = {"tls_context": create_server_context(*ca.issue_certificate()), "require_starttls": True}
    controller = Controller(Sink(), "127.0.0.1", find_free_port(), server_hostname="mail.example", **options)
    email = {"host": "127.0.0.1", "port": controller.port, "sender": "a@ward.example", "to": "b@ward.example"}
    controller.start()
    try:
        _send_email(node, validate_document(NotificationSettings, {"email": email}).email, [])
    finally:
        controller.stop()


def test_postgres_accepts_the_legacy_ca(monkeypatch):
    requirements.require_module("pg8000")
    monkeypatch.setattr(postgres, "PrivateCA", LegacyCA)
    with postgres.run_postgres() as server:
        database = PostgresDatabase(f"{server.create_database()}?sslrootcert={server.ca.file}")
        with database.read() as connection:
            assert connection.exec_driver_sql("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()").scalar()
        database.close()


def test_the_ca_of_a_0_1_0_hub_passes_strict_verification(tmp_path):
    """Third-party clients, which keep the default flags, can reach such a hub too."""
    with tarfile.open(requirements.REPOSITORY_ROOT / "tests/releases/0.1.0/folders.tar.gz") as archive:
        (member,) = (member for member in archive if Path(member.name).name == CA_KEY_FILE)
        (tmp_path / CA_KEY_FILE).write_bytes(archive.extractfile(member).read())
    authority = CertificateAuthority(tmp_path)
    with serve_https(authority.issue_certificate("127.0.0.1")) as server:
        perform_handshake(server, ssl.create_default_context(cadata=authority.certificate))
        with HubCredentials(server.url, "token", authority.certificate).connect() as hub:
            assert hub.get("/").status_code == 200

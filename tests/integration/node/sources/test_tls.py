import ipaddress
import ssl
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from wardstar.errors import SourceError
from wardstar_node.sources.registry import open_source


class EmptyResultHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        bundle = b'{"resourceType": "Bundle", "type": "searchset"}'
        self.wfile.write(bundle if self.path.startswith("/Patient") else b"<ListBucketResult/>")

    def log_message(self, *_):
        pass


@pytest.fixture
def url(tmp_path, request):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=ward")
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    (tmp_path / "ca.pem").write_bytes(certificate.public_bytes(pem))
    (tmp_path / "key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "ca.pem", tmp_path / "key")
    if getattr(request, "param", None) == "mutual":
        tls.verify_mode = ssl.CERT_REQUIRED
        tls.load_verify_locations(tmp_path / "ca.pem")
        encryption = serialization.BestAvailableEncryption(b"hunter2")
        (tmp_path / "locked").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, encryption))
    with HTTPServer(("127.0.0.1", 0), EmptyResultHandler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"https://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_fhir_server_with_a_private_ca_requires_ca_file(dataset_factory, url, tmp_path):
    with pytest.raises(SourceError, match="set `ca_file`"):
        open_source(dataset_factory(fhir={"url": url}), tmp_path).open_tables().read_patient_table()
    assert (
        open_source(dataset_factory(fhir={"url": url, "ca_file": "ca.pem"}), tmp_path)
        .open_tables()
        .read_patient_table()
        .num_rows
        == 0
    )


@pytest.mark.parametrize("url", ["mutual"], indirect=True)
def test_mutual_tls_requires_a_valid_client_certificate(dataset_factory, url, tmp_path, monkeypatch, sleep_calls):
    def read_table(**certificate):
        fhir = {"url": url, "ca_file": "ca.pem", "client_certificate": certificate or None}
        return open_source(dataset_factory(fhir=fhir), tmp_path).open_tables().read_patient_table()

    monkeypatch.setenv("WARD_PASSWORD", "hunter2")
    assert read_table(file="ca.pem", key_file="key").num_rows == 0
    assert read_table(file="ca.pem", key_file="locked", password={"env": "WARD_PASSWORD"}).num_rows == 0
    for certificate in ({}, {"file": "ca.pem"}, {"file": "ca.pem", "key_file": "locked"}):
        with pytest.raises(SourceError, match="`client_certificate`"):
            read_table(**certificate)


def test_s3_store_with_a_private_ca_requires_ca_file(dataset_factory, url, tmp_path, monkeypatch):
    monkeypatch.setenv("WARD_KEY", "key")
    s3 = {
        "endpoint": url,
        "bucket": "ward",
        "access_key": {"env": "WARD_KEY"},
        "secret_key": {"env": "WARD_KEY"},
    }
    with pytest.raises(SourceError, match="set `ca_file`"):
        open_source(dataset_factory(s3=s3, patient="row"), tmp_path).open_tables().read_patient_table()
    with pytest.raises(SourceError, match="holds no CSV"):
        open_source(
            dataset_factory(s3=s3 | {"ca_file": "ca.pem"}, patient="row"), tmp_path
        ).open_tables().read_patient_table()

"""The hub's self-managed certificates: a private CA when no certificate is configured, and one per replica."""

import ipaddress
import ssl
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from wardstar.filesystem import write_atomically

CA_VALIDITY_DAYS = 3650
CERTIFICATE_VALIDITY_DAYS = 90

CA_KEY_FILE = "ca-key.pem"

_PEM = serialization.Encoding.PEM
_CA_NAME = "Wardstar hub authority"


class CertificateAuthority:
    """The hub's private CA, loaded from `directory` or generated there. Its certificate is also written to ca.pem."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        path = directory / CA_KEY_FILE
        if not path.exists():
            key = ec.generate_private_key(ec.SECP256R1())
            builder = _create_certificate_builder(_CA_NAME, key, CA_VALIDITY_DAYS)
            builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            key_usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
            _write_pem_file(path, key, builder.add_extension(key_usage, critical=True).sign(key, hashes.SHA256()))
        stored_key = serialization.load_pem_private_key(path.read_bytes(), password=None)
        assert isinstance(stored_key, ec.EllipticCurvePrivateKey)
        self._key = stored_key
        self.certificate = x509.load_pem_x509_certificate(path.read_bytes()).public_bytes(_PEM).decode()
        write_atomically(directory / "ca.pem", [self.certificate.encode()], mode=0o644)

    def issue_certificate(self, host: str) -> Path:
        """Write a new key and certificate for `host` and the loopback addresses to a PEM file, and return its path."""
        key = ec.generate_private_key(ec.SECP256R1())
        names = map(_build_general_name, dict.fromkeys([host, "localhost", "127.0.0.1", "::1"]))
        builder = (
            _create_certificate_builder("Wardstar hub", key, CERTIFICATE_VALIDITY_DAYS)
            .add_extension(x509.SubjectAlternativeName(list(names)), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), critical=False)
        )
        path = self._directory / "server.pem"
        _write_pem_file(path, key, builder.sign(self._key, hashes.SHA256()))
        return path


def create_peer_identity(host: str, directory: Path) -> tuple[ssl.SSLContext, str]:
    """Return a server TLS context for `host` and its self-signed PEM certificate.

    The key is generated for this process, and is on disk under `directory` only while it is being loaded.
    """
    key, name = ec.generate_private_key(ec.SECP256R1()), "Wardstar replica"
    certificate = (
        _create_certificate_builder(name, key, CA_VALIDITY_DAYS, issuer=name)
        .add_extension(x509.SubjectAlternativeName([_build_general_name(host)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
        _write_pem_file(path := Path(temporary_directory) / "peer.pem", key, certificate)
        context.load_cert_chain(path)
    return context, certificate.public_bytes(_PEM).decode()


def _create_certificate_builder(
    subject: str, key: ec.EllipticCurvePrivateKey, days: int, issuer: str = _CA_NAME
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, subject)]))
        .issuer_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, issuer)]))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _build_general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())


def _write_pem_file(path: Path, key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> None:
    private_key_pem = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    write_atomically(path, [certificate.public_bytes(_PEM), private_key_pem])

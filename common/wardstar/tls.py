"""TLS settings for outbound connections."""

import ssl
from pathlib import Path


def create_client_context(ca_file: Path | str | None = None, ca_pem: str | None = None) -> ssl.SSLContext:
    """Return a context that verifies the server's certificate chain, validity period and host name.

    It trusts the CAs in `ca_file` and `ca_pem`, or the system's CAs if neither is given.
    Raise OSError if `ca_file` or `ca_pem` holds no readable PEM certificate.
    """
    context = ssl.create_default_context(cafile=ca_file, cadata=ca_pem)
    # Python enables VERIFY_X509_STRICT, which rejects many older private CAs: those without a keyUsage extension or
    # key identifiers, or whose basicConstraints is not critical. A hospital cannot reissue its root for one client.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context

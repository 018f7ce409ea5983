"""What every HTTP client shares: size limits on response bodies, and the classification of connection errors."""

import ssl
from collections.abc import Iterable, Iterator
from enum import Enum, auto

import httpx
lazy import urllib3

_NAME_MISMATCH_VERIFY_CODES = 62, 64
"""OpenSSL's X509_V_ERR_HOSTNAME_MISMATCH and X509_V_ERR_IP_ADDRESS_MISMATCH."""


def limit_chunks(chunks: Iterable[bytes], max_bytes: int, size_error: Exception) -> Iterator[bytes]:
    """Yield `chunks`. Raise `size_error` instead of the chunk that would bring their total size above `max_bytes`."""
    total_bytes = 0
    for chunk in chunks:
        if (total_bytes := total_bytes + len(chunk)) > max_bytes:
            raise size_error
        yield chunk


def read_limited_body(chunks: Iterable[bytes], max_bytes: int, size_error: Exception) -> bytearray:
    """Return the concatenation of `chunks`. Raise `size_error` as soon as it would exceed `max_bytes`."""
    body = bytearray()
    for chunk in limit_chunks(chunks, max_bytes, size_error):
        body += chunk
    return body


class ConnectionFailure(Enum):
    """The reason why a request got no complete response."""

    CERTIFICATE_NAME_MISMATCH = auto()
    CERTIFICATE_UNTRUSTED = auto()
    TLS_ALERT = auto()
    """The server aborted the TLS session, usually because it rejects the client certificate."""
    PROXY = auto()
    READ_TIMEOUT = auto()
    INTERRUPTED = auto()
    """The connection broke after it was established."""
    OTHER = auto()


def classify_connection_error(error: BaseException) -> ConnectionFailure:
    """Return the reason for an HTTP client's `error`, from its type and the types of its causes."""
    cause: BaseException | None = error
    while cause:
        match cause:
            case ssl.SSLCertVerificationError(verify_code=code) if code in _NAME_MISMATCH_VERIFY_CODES:
                return ConnectionFailure.CERTIFICATE_NAME_MISMATCH
            case ssl.SSLCertVerificationError():
                return ConnectionFailure.CERTIFICATE_UNTRUSTED
            case ssl.SSLError(reason=str(mnemonic)) if "_ALERT_" in mnemonic:
                return ConnectionFailure.TLS_ALERT
        # httpcore re-raises `from None`, which leaves only the context.
        cause = cause.__cause__ or cause.__context__
    match error:
        case httpx.ReadTimeout():
            return ConnectionFailure.READ_TIMEOUT
        case httpx.RemoteProtocolError() | httpx.ReadError() | httpx.WriteError():
            return ConnectionFailure.INTERRUPTED
        case httpx.ProxyError() | urllib3.exceptions.ProxyError():
            return ConnectionFailure.PROXY
    return ConnectionFailure.OTHER

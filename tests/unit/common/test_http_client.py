"""Size limits on response bodies, and the classification of connection errors."""

import ssl

import httpx
import pytest

from wardstar.errors import HubError
from wardstar.http_client import ConnectionFailure, classify_connection_error, read_limited_body


def test_a_body_of_the_maximum_size_is_read():
    assert read_limited_body([b"ab", b"", b"cd"], 4, HubError("too large")) == b"abcd"


def test_reading_stops_at_the_first_chunk_above_the_limit():
    chunks = iter([b"ab", b"cde", b"unread"])
    with pytest.raises(HubError, match="too large"):
        read_limited_body(chunks, 4, HubError("too large"))
    assert list(chunks) == [b"unread"]


def build_error(error_type, **attributes):
    error = error_type("any text")
    for name, value in attributes.items():
        setattr(error, name, value)
    return error


@pytest.mark.parametrize(
    ("error_type", "cause", "expected"),
    [
        (httpx.ConnectError, build_error(ssl.SSLCertVerificationError, verify_code=62), "CERTIFICATE_NAME_MISMATCH"),
        (httpx.ConnectError, build_error(ssl.SSLCertVerificationError, verify_code=10), "CERTIFICATE_UNTRUSTED"),
        (httpx.ReadError, build_error(ssl.SSLError, reason="TLSV1_ALERT_UNKNOWN_CA"), "TLS_ALERT"),
        (httpx.ReadError, build_error(ssl.SSLError, reason=None), "INTERRUPTED"),
        (httpx.ReadTimeout, TimeoutError(), "READ_TIMEOUT"),
        (httpx.ProxyError, None, "PROXY"),
        (httpx.ConnectError, ConnectionRefusedError("CERTIFICATE_VERIFY_FAILED"), "OTHER"),
    ],
)
def test_connection_errors_are_classified_by_type_and_cause(error_type, cause, expected):
    error = build_error(error_type, __cause__=build_error(Exception, __context__=cause))
    assert classify_connection_error(error) is ConnectionFailure[expected]

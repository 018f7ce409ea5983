"""Loopback addresses, which need no TLS because their traffic stays on the machine."""

from urllib.parse import urlsplit

LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")


def is_secure_url(url: str) -> bool:
    """Return whether `url` uses HTTPS, or HTTP to a loopback host."""
    parts = urlsplit(url)
    return bool(parts.hostname) and (
        parts.scheme == "https" or (parts.scheme == "http" and parts.hostname in LOOPBACK_HOSTS)
    )

"""The hub's server process: its sockets, its certificate and its shutdown."""

import asyncio
import gc
import resource
import secrets
import signal
import socket
import ssl
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from urllib.parse import urlsplit

import structlog
import uvloop

from wardstar.errors import InvalidInputError, WardstarError
from wardstar.filesystem import create_private_directory, lock_directory
from wardstar.provenance import get_package_version
from wardstar_hub.address import Address
from wardstar_hub.api.app import build_app, build_peer_app
from wardstar_hub.endpoints import Endpoint, serve_endpoints
from wardstar_hub.services.hub import Hub
from wardstar_hub.settings import HubSettings
from wardstar_hub.store.accounts import SECONDS_PER_DAY
from wardstar_hub.store.factory import load_shared_ca, open_database, open_object_store, publish_address
from wardstar_hub.store.leases import Replica
from wardstar_hub.tls import CertificateAuthority, create_peer_identity

log = structlog.get_logger()


def run_server(settings: HubSettings) -> None:
    """Open the stores and serve the hub until the process receives SIGINT or SIGTERM."""
    create_private_directory(settings.dir)
    _raise_open_file_limit()
    with ExitStack() as exit_stack:
        # Replicas without a bucket share the directory, so it is not locked in that case.
        if settings.s3_bucket or not settings.database_url:
            exit_stack.enter_context(lock_directory(settings.dir))
        listener = exit_stack.enter_context(_create_listener(settings.host, settings.port, "--port"))
        database = open_database(settings)
        objects = open_object_store(settings, database)
        certificate_authority = None
        if not (settings.certificate or settings.behind_proxy):
            certificate_authority = (
                load_shared_ca(settings, database, objects)
                if database.is_shared
                else CertificateAuthority(settings.dir)
            )
        url = (settings.url or _format_listener_url(settings.host, listener)).rstrip("/")
        address = Address(url, certificate_authority.certificate if certificate_authority else None)
        local_replica = None
        if database.is_shared:
            peer_listener = exit_stack.enter_context(
                _create_listener(settings.peer_host, settings.peer_port, "--peer-port")
            )
            peer_context, peer_certificate = create_peer_identity(settings.peer_host, settings.dir)
            peer_url = _format_listener_url(settings.peer_host, peer_listener)
            local_replica = Replica(secrets.token_hex(6), peer_url, peer_certificate)
        hub = Hub(settings, address, database, objects, local_replica)
        endpoints = []
        if local_replica:
            publish_address(database, address)
            endpoints.append(Endpoint(build_peer_app(hub), peer_listener, peer_context))
        certificate = _ServerCertificate(settings, address, certificate_authority)
        endpoints.append(Endpoint(build_app(hub), listener, certificate.tls_context))
        uvloop.run(_serve_until_signal(hub, settings, endpoints, certificate))


class _ServerCertificate:
    """The public listener's certificate, which can be renewed while serving."""

    def __init__(
        self, settings: HubSettings, address: Address, certificate_authority: CertificateAuthority | None
    ) -> None:
        self.tls_context: ssl.SSLContext | None = None
        """The listener's context, or None behind a proxy."""
        self._settings = settings
        self._hostname = urlsplit(address.url).hostname or ""
        self._certificate_authority = certificate_authority
        if not settings.behind_proxy:
            self.tls_context = self._latest_context = self._load_context()
            # An SSLContext keeps one certificate per key type, so a renewal must replace the entire context.
            self.tls_context.sni_callback = lambda connection, *_: setattr(connection, "context", self._latest_context)

    def schedule_daily_renewal(self) -> None:
        loop = asyncio.get_running_loop()
        loop.call_later(SECONDS_PER_DAY, self.renew_certificate)
        loop.call_later(SECONDS_PER_DAY, self.schedule_daily_renewal)

    def renew_certificate(self) -> None:
        if self.tls_context:
            try:
                self._latest_context = self._load_context()
                log.info("certificate renewed")
            except (WardstarError, OSError) as error:
                log.error("keeping the old certificate", cause=str(error))

    def _load_context(self) -> ssl.SSLContext:
        certificate = self._settings.certificate
        if self._certificate_authority:
            certificate = self._certificate_authority.issue_certificate(self._hostname)
        assert certificate is not None
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            # Without an explicit password, OpenSSL would prompt for one.
            context.load_cert_chain(certificate, self._settings.key, password="")
        except OSError as error:
            raise InvalidInputError(
                f"cannot use {certificate} ({error}); give a PEM certificate and its key, with no passphrase"
            ) from None
        return context


async def _serve_until_signal(
    hub: Hub, settings: HubSettings, endpoints: Sequence[Endpoint], certificate: _ServerCertificate
) -> None:
    loop, stop_event = asyncio.get_running_loop(), asyncio.Event()

    def request_stop() -> None:
        # Set this immediately: the same signal may have killed an aggregator, which must not fail its analysis.
        hub.notifier.is_closing = True
        loop.call_soon_threadsafe(stop_event.set)

    loop.add_signal_handler(signal.SIGHUP, certificate.renew_certificate)
    certificate.schedule_daily_renewal()
    with _defer_stop_signals(request_stop):
        async with serve_endpoints(endpoints):
            hub.start()
            # Reduce request latency: exclude imported modules from garbage collection, and switch threads more often.
            gc.freeze()
            sys.setswitchinterval(0.001)
            hub.address.write(settings.dir)
            log.info(
                "hub is serving",
                url=hub.address.url,
                folder=str(settings.dir),
                replica=hub.scheduler.replica_id,
                version=get_package_version(),
            )
            await stop_event.wait()
            hub.notifier.close()
            lease_release = loop.run_in_executor(None, hub.scheduler.release_leases)
        await lease_release


@contextmanager
def _defer_stop_signals(on_signal: Callable[[], None]) -> Iterator[None]:
    """Call `on_signal` for SIGINT or SIGTERM, and on exit pass the signal to its previous handler.

    That handler determines the process's exit status.
    """
    received_signals: list[int] = []

    def handle_signal(signal_number: int, _: FrameType | None) -> None:
        received_signals.append(signal_number)
        on_signal()

    previous_handlers = {number: signal.signal(number, handle_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    if received_signals:
        signal.raise_signal(received_signals[-1])


def _raise_open_file_limit() -> None:
    """Raise the soft limit on open files, often 1,024, to the hard limit. A node holds one connection per analysis."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _format_listener_url(host: str, listener: socket.socket) -> str:
    return f"https://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


def _create_listener(host: str, port: int, flag: str) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise WardstarError(f"cannot listen on {host}:{port} ({error}); choose another {flag}") from None

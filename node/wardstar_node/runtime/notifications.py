"""Notifications of pending requests for the steward. They contain only data from the hub: kinds, ids and requesters."""

import smtplib
import ssl
import threading
from base64 import b64encode
from collections.abc import Callable
from email.message import EmailMessage
from email.utils import formatdate, make_msgid

import httpx
import structlog

from wardstar.errors import WardstarError
from wardstar.retry import Backoff, run_periodically
from wardstar.tls import create_client_context
from wardstar_node.config.node_config import EmailSettings, WebhookSettings
from wardstar_node.config.secret import Secret
from wardstar_node.node import Node
from wardstar_node.store.database import DatabaseError
from wardstar_node.store.requests import RequestRecord

POLL_INTERVAL_SECONDS = 2.0
_RETRY_BACKOFF = Backoff(2 * POLL_INTERVAL_SECONDS, max_seconds=900)
_TRANSIENT_ERRORS = OSError, ValueError, WardstarError, httpx.HTTPError, httpx.InvalidURL, DatabaseError
_TIMEOUT_SECONDS = 20
_MAX_LISTED_REQUESTS = 20
_SMTP_AUTH_CONTINUE, _SMTP_AUTH_SUCCESS = 334, 235

log = structlog.get_logger()


def start_notifications(node: Node, stop_event: threading.Event) -> None:
    """Start one thread per channel, so that a hanging channel blocks neither the other one nor the node."""
    for channel, send in (("webhook", _send_webhook), ("email", _send_email)):
        threading.Thread(target=_run_notification_loop, args=(node, channel, send, stop_event), daemon=True).start()


def _run_notification_loop(node: Node, channel: str, send: Callable[..., None], stop_event: threading.Event) -> None:
    notified: set[tuple[str, str]] = set()

    def send_new_requests() -> None:
        nonlocal notified
        if settings := getattr(node.config.notices, channel):
            waiting = {(record.id, record.state): record for record in node.request_repository.list_awaiting_decision()}
            if new_records := [record for key, record in waiting.items() if key not in notified]:
                send(node, settings, new_records)
            notified = set(waiting)

    run_periodically(
        send_new_requests,
        POLL_INTERVAL_SECONDS,
        lambda cause: log.warning(f"cannot send the {channel} notification; retrying", cause=cause),
        errors=_TRANSIENT_ERRORS,
        initial_delay_seconds=POLL_INTERVAL_SECONDS,
        backoff=_RETRY_BACKOFF,
        stop_event=stop_event,
    )


def _format_subject(node: Node, records: list[RequestRecord]) -> str:
    count = "1 request waits" if len(records) == 1 else f"{len(records)} requests wait"
    return f"Wardstar: {count} for the steward of {node.credentials.site}"


def _format_request_lines(records: list[RequestRecord]) -> list[str]:
    more = [f"and {len(records) - _MAX_LISTED_REQUESTS} more"] if len(records) > _MAX_LISTED_REQUESTS else []
    return [f"{record.kind} {record.id}, from {record.requester}" for record in records[:_MAX_LISTED_REQUESTS]] + more


def _send_webhook(node: Node, webhook: WebhookSettings, records: list[RequestRecord]) -> None:
    url = webhook.url.read(node.directory) if isinstance(webhook.url, Secret) else webhook.url
    body = {
        "text": "\n".join([_format_subject(node, records), *_format_request_lines(records)]),
        "site": node.credentials.site,
        "waiting": [{"id": record.id, "kind": record.kind, "requester": record.requester} for record in records],
    }
    proxy: httpx.Proxy | str | None = webhook.proxy
    if webhook.proxy and webhook.proxy.lower().startswith("https:"):
        proxy = httpx.Proxy(webhook.proxy, ssl_context=_create_tls_context(node))
    options = {"proxy": proxy, "verify": _create_tls_context(node), "timeout": _TIMEOUT_SECONDS}
    with httpx.Client(**options) as client, client.stream("POST", url, json=body) as response:  # type: ignore[arg-type]
        # Avoid raise_for_status(): its message quotes the URL, which is often a secret.
        if not response.is_success:
            raise WardstarError(f"HTTP status {response.status_code}; check `notices.webhook` in node.yaml")


def _send_email(node: Node, email: EmailSettings, records: list[RequestRecord]) -> None:
    message = EmailMessage()
    message["From"] = email.sender
    message["To"] = ", ".join(email.to)
    message["Subject"] = _format_subject(node, records)
    message["Date"], message["Message-ID"] = formatdate(), make_msgid(domain=email.sender.partition("@")[2])
    hint = "Decide on the steward's page, or with `wardstar node pending`."
    message.set_content("\n".join([*_format_request_lines(records), "", hint]))
    if email.security == "tls":
        server: smtplib.SMTP = smtplib.SMTP_SSL(
            email.host, email.port or 465, timeout=_TIMEOUT_SECONDS, context=_create_tls_context(node)
        )
    else:
        server = smtplib.SMTP(email.host, email.port or 587, timeout=_TIMEOUT_SECONDS)
    with server:
        if email.security == "starttls":
            server.starttls(context=_create_tls_context(node))
        if email.user and email.password:
            _authenticate_smtp(server, email.user, email.password.read(node.directory))
        server.send_message(message)


def _authenticate_smtp(server: smtplib.SMTP, user: str, password: str) -> None:
    """Log in to `server`. smtplib supports only ASCII credentials, although AUTH PLAIN and LOGIN accept UTF-8."""
    if (user + password).isascii():
        server.login(user, password)
        return
    server.ehlo_or_helo_if_needed()
    has_plain = "PLAIN" in server.esmtp_features.get("auth", "").upper().split()
    code, server_message = server.docmd("AUTH", "PLAIN" if has_plain else "LOGIN")
    for auth_response in [f"\0{user}\0{password}"] if has_plain else [user, password]:
        if code == _SMTP_AUTH_CONTINUE:
            code, server_message = server.docmd(b64encode(auth_response.encode()).decode())
    if code != _SMTP_AUTH_SUCCESS:
        raise smtplib.SMTPAuthenticationError(code, server_message)


def _create_tls_context(node: Node) -> ssl.SSLContext:
    context = create_client_context()
    if ca_file := node.config.network.resolve_ca_file(node.directory):
        context.load_verify_locations(ca_file)
    return context

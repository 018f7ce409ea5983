"""The steward console's HTTP server, which runs in a thread of the serving node."""

import socket
import threading

import structlog
lazy import uvicorn

from wardstar.errors import WardstarError
from wardstar_node.console.steward_accounts import CONSOLE_HOST, StewardAccounts
from wardstar_node.node import Node
lazy from wardstar_node.console.app import build_app

_POLL_INTERVAL_SECONDS = 1

log = structlog.get_logger()


def serve_console(node: Node, active_errors: dict[str, str], stop_event: threading.Event) -> None:
    """Serve the console whenever a steward account exists, until `stop_event` is set.

    The console shows `active_errors`, so that a steward does not mistake a failing node for an idle one.
    """
    last_cause = ""
    while not stop_event.is_set():
        try:
            if accounts := _load_accounts_if_any(node):
                _run_server(node, accounts, active_errors, stop_event)
            last_cause = ""
        except (OSError, WardstarError) as error:
            if str(error) != last_cause:
                log.error("cannot serve the steward's page; retrying", cause=(last_cause := str(error)))
        stop_event.wait(_POLL_INTERVAL_SECONDS)


def _load_accounts_if_any(node: Node) -> StewardAccounts | None:
    accounts = StewardAccounts.read(node)
    return accounts if accounts and accounts.names else None


def _run_server(
    node: Node, accounts: StewardAccounts, active_errors: dict[str, str], stop_event: threading.Event
) -> None:
    """Serve until the node stops, the console's URL changes or the last steward is removed."""
    config = uvicorn.Config(
        build_app(node, accounts.url, active_errors),
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        server_header=False,
        proxy_headers=False,
        timeout_graceful_shutdown=1,
    )
    server = uvicorn.Server(config)
    with _create_listener(accounts.port) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        log.info("the steward's page is up; `wardstar node steward` gives its address", port=accounts.port)
        try:
            while (
                not stop_event.wait(_POLL_INTERVAL_SECONDS)
                and (current_accounts := _load_accounts_if_any(node))
                and current_accounts.url == accounts.url
            ):
                pass
        finally:
            server.should_exit = True
            thread.join()


def _create_listener(port: int) -> socket.socket:
    try:
        return socket.create_server((CONSOLE_HOST, port))
    except OSError as error:
        hint = "stop what uses it, or move the page with `wardstar node steward --port PORT`"
        raise WardstarError(f"cannot listen on port {port} ({error.strerror}); {hint}") from None

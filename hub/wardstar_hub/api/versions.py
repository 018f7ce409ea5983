"""Detection of nodes whose protocol version differs from the hub's."""

import time
from contextlib import suppress

import structlog
from fastapi import Request

from wardstar.api.node_messages import PROTOCOL_HEADER, PROTOCOL_VERSION
from wardstar.provenance import get_package_version
from wardstar_hub import metrics
from wardstar_hub.api.dependencies import authenticate_request
from wardstar_hub.errors import ConflictError, UnauthorizedError

_LOG_INTERVAL_SECONDS = 600
_last_log_times: dict[str, float] = {}

log = structlog.get_logger()


async def require_matching_protocol(request: Request) -> None:
    """Raise ConflictError, and log a warning, if the request's protocol version differs from the hub's."""
    header_value = request.headers.get(PROTOCOL_HEADER, str(PROTOCOL_VERSION))
    if header_value == str(PROTOCOL_VERSION):
        return
    node_protocol = int(header_value) if header_value.isdecimal() and len(header_value) < 10 else 0
    hint = f"install wardstar=={get_package_version()} at the node"
    if node_protocol > PROTOCOL_VERSION:
        hint = f"ask the hub's operator to upgrade it, or {hint}"
    message = (
        f"the hub speaks protocol {PROTOCOL_VERSION} and the node protocol {node_protocol}, "
        f"which are incompatible; {hint}"
    )
    metrics.VERSION_MISMATCHES.inc()
    # Log only authenticated callers, and limit the rate, because the node keeps retrying.
    with suppress(UnauthorizedError):
        site = (await authenticate_request(request)).name
        if time.monotonic() > _last_log_times.get(site, -_LOG_INTERVAL_SECONDS) + _LOG_INTERVAL_SECONDS:
            _last_log_times[site] = time.monotonic()
            log.warning("node protocol version mismatch", site=site, cause=message)
    raise ConflictError(message)

"""The health status of a serving node, kept in a file so that a probe needs neither a port nor the hub.

The node locks the file while it runs and rewrites it twice per second.
"""

import fcntl
import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from wardstar.errors import WardstarError

HEALTH_FILE = "health"
HEARTBEAT_TIMEOUT_SECONDS = 60

_HEALTHY_STATUS = "well"
_HEARTBEAT_INTERVAL_SECONDS = 0.5
_RECORD_BYTES = 2048
"""The record has a fixed size, so that it can still be overwritten when the disk is full."""


def start_heartbeat(
    directory: Path, active_errors: Mapping[str, str], has_reported: Callable[[], object], stop_event: threading.Event
) -> None:
    """Lock the health file and rewrite it from a background thread until `stop_event` is set.

    The status is healthy when `active_errors` is empty and `has_reported()` is true.
    """
    descriptor = os.open(directory / HEALTH_FILE, os.O_WRONLY | os.O_CREAT, 0o600)

    def write_status() -> None:
        error_text = "; ".join(dict.fromkeys(list(active_errors.values())))
        status = error_text or (_HEALTHY_STATUS if has_reported() else "the node has not reported to the hub yet")
        with suppress(OSError):
            os.pwrite(descriptor, status.encode(errors="replace")[:_RECORD_BYTES].ljust(_RECORD_BYTES), 0)

    def run_heartbeat() -> None:
        while not stop_event.wait(_HEARTBEAT_INTERVAL_SECONDS):
            write_status()
        os.close(descriptor)

    write_status()  # Write before locking, so that a probe never attributes the previous process's status to this one.
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    threading.Thread(target=run_heartbeat, daemon=True).start()


def check_alive(directory: Path) -> str:
    """Return the node's status text. Raise WardstarError if no node is serving or its heartbeat has timed out."""
    with suppress(FileNotFoundError), (directory / HEALTH_FILE).open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            if (age_seconds := time.time() - os.fstat(file.fileno()).st_mtime) > HEARTBEAT_TIMEOUT_SECONDS:
                raise WardstarError(f"the node has written no heartbeat for {age_seconds:.0f} s; restart it") from None
            return file.read().decode(errors="replace").strip()
    raise WardstarError(f"no node is serving {directory}; start it with `wardstar node serve`, or give its --dir")


def check_healthy(directory: Path) -> None:
    """Raise WardstarError unless a node is serving `directory` and reports that it is healthy."""
    if (status := check_alive(directory)) != _HEALTHY_STATUS:
        raise WardstarError(status or f"the node cannot write to {directory}; free disk space there")

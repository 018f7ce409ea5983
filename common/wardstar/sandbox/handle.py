"""The parent's handle on a sandboxed child process, and the interface of the runners that start one."""

import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Protocol, Self

from wardstar.errors import SandboxError
from wardstar.sandbox.channel import MAX_REPLY_BYTES, MessageTooLargeError, read_message, write_message
from wardstar.sandbox.limits import Limits, TerminationReason

__all__ = ["ChildProcess", "Limits", "Runner", "Sandbox", "prepare_storage", "probe_runner"]

STARTUP_TIMEOUT_SECONDS = 60


class ChildProcess(Protocol):
    """The streams and lifecycle operations of a started child, which a runner passes to `Sandbox`."""

    reader: IO[bytes]
    writer: IO[bytes]

    def set_busy(self, busy: bool) -> None:
        """Record that a call has started (`busy=True`) or finished (`busy=False`)."""

    def kill(self) -> TerminationReason:
        """Kill the child and its descendants, unblock pending reads and writes, and return the observed cause.

        This is called at most once.
        """

    def release_resources(self) -> None:
        """Close the resources that a concurrent call could still have been using during `kill`."""


class Sandbox:
    """A running sandboxed child that answers one message at a time, within the timeout in `limits`.

    The constructor waits for the child's startup message, and raises SandboxError if confinement failed.
    """

    def __init__(self, child: ChildProcess, limits: Limits) -> None:
        self._child, self._limits = child, limits
        self._call_lock, self._kill_lock = threading.RLock(), threading.Lock()
        self._termination_reason: TerminationReason | None = None
        self._terminated = threading.Event()
        self._deadline: float | None = None
        threading.Thread(target=self._enforce_deadlines, name="sandbox-timeout", daemon=True).start()
        if startup_error := self._exchange_message(None, STARTUP_TIMEOUT_SECONDS):
            self.close()
            raise SandboxError(startup_error.decode())

    def call(self, message: bytes) -> bytes:
        """Send `message` and return the child's reply.

        Raise SandboxError if the child dies, exceeds a limit or is closed. The child is dead after any error.
        """
        return self._exchange_message(message, self._limits.seconds)

    def close(self) -> None:
        """Kill the child and its descendants. Another thread may call this to interrupt `call`."""
        self._terminate(TerminationReason.CLOSED)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _exchange_message(self, message: bytes | None, timeout_seconds: float) -> bytes:
        with self._call_lock:
            if self._termination_reason is not None:
                raise SandboxError(self._termination_reason.format_message(self._limits))
            self._deadline = time.monotonic() + timeout_seconds
            try:
                self._child.set_busy(True)
                if message is not None:
                    write_message(self._child.writer, message)
                reply = read_message(self._child.reader, MAX_REPLY_BYTES)
                self._child.set_busy(False)
                return reply
            except (EOFError, OSError, MessageTooLargeError) as error:
                cause = TerminationReason.REPLY_TOO_LARGE if isinstance(error, MessageTooLargeError) else None
                reason = self._terminate(cause)
                raise SandboxError(reason.format_message(self._limits)) from None
            except BaseException:
                self.close()  # Otherwise the next call would receive this call's reply.
                raise
            finally:
                self._deadline = None

    def _enforce_deadlines(self) -> None:
        # The poll interval is at most the call timeout, so no new deadline can expire before the next poll.
        max_poll_seconds = poll_seconds = min(self._limits.seconds, STARTUP_TIMEOUT_SECONDS)
        while not self._terminated.wait(poll_seconds):
            deadline = self._deadline
            poll_seconds = max_poll_seconds if deadline is None else min(max_poll_seconds, deadline - time.monotonic())
            if poll_seconds <= 0:
                self._terminate(TerminationReason.TIMEOUT)

    def _terminate(self, cause: TerminationReason | None) -> TerminationReason:
        with self._kill_lock:
            if self._termination_reason is None:
                self._termination_reason = TerminationReason.DIED if cause is None else cause
                self._terminated.set()
                observed_reason = self._child.kill()
                if cause is None:
                    self._termination_reason = observed_reason
        with self._call_lock:
            for stream in (self._child.reader, self._child.writer):
                with suppress(OSError):
                    stream.close()
            self._child.release_resources()
        return self._termination_reason


class Runner(Protocol):
    """A factory for sandboxes that use one isolation mechanism."""

    def start(
        self, module: str, *, storage: Path | None = None, log: Path | None = None, echo: bool = False
    ) -> Sandbox:
        """Start a child that runs `main(channel)` of the installed `module`.

        `storage` is a writable directory that outlives the child. The child's output is appended to the file `log`, and
        copied to stderr if `echo` is set. Raise SandboxError if the child cannot start.
        """

    def check_available(self) -> None:
        """Start a probe child, and raise SandboxError if this runner does not work on this machine."""


def prepare_storage(storage: Path | None) -> str | None:
    """Create the directory `storage` with mode 0700 and return its resolved path, or None if `storage` is None."""
    if storage is None:
        return None
    try:
        storage.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise SandboxError(
            f"cannot create the storage directory {storage} ({error.strerror}); check the path"
        ) from None
    return str(storage.resolve())


def probe_runner(runner: Runner) -> None:
    """Raise SandboxError unless a child of `runner` starts and can write to its scratch directory."""
    with runner.start("wardstar.sandbox.probe") as sandbox:
        if sandbox.call(b"import tempfile; result = tempfile.TemporaryFile().write(b'x')") != b'{"result": 1}':
            raise SandboxError("the sandbox cannot write to its scratch directory; free disk space in TMPDIR")

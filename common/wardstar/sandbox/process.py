"""Runners that start each child as a process on this machine."""

import io
import json
import os
import platform
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, cast

from wardstar.errors import SandboxError
from wardstar.sandbox.child import build_environment, build_python_command
from wardstar.sandbox.handle import Sandbox, prepare_storage, probe_runner
from wardstar.sandbox.limits import Limits, TerminationReason
from wardstar.sandbox.output import OutputCapture

MAX_LANDLOCK_ABI = 6


@dataclass(frozen=True)
class ProcessRunner:
    """A runner that confines each child with Landlock and seccomp. It requires Linux, but not root."""

    limits: Limits = field(default_factory=Limits)
    gpu: bool = False

    def start(
        self, module: str, *, storage: Path | None = None, log: Path | None = None, echo: bool = False
    ) -> Sandbox:
        """Start a supervised, confined process that runs `module`. Raise SandboxError on an unsupported platform."""
        if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64") or sys.maxsize < 2**32:
            raise SandboxError(
                "the process sandbox needs 64-bit Linux on x86_64 or aarch64; set the sandbox's `runner` to `container`"
            )
        child = _ConfinedProcess(module, prepare_storage(storage), OutputCapture(log, echo), self.limits, self.gpu)
        return Sandbox(child, self.limits)

    def check_available(self) -> None:
        """Raise SandboxError unless a probe process starts and can write to its scratch directory."""
        probe_runner(self)


@dataclass(frozen=True)
class UnconfinedRunner:
    """A runner that enforces only the timeout, for simulating one's own code on any operating system."""

    limits: Limits = field(default_factory=Limits)

    def start(
        self, module: str, *, storage: Path | None = None, log: Path | None = None, echo: bool = False
    ) -> Sandbox:
        """Start a process that runs `module` with this user's access to files and the network."""
        return Sandbox(_UnconfinedProcess(module, prepare_storage(storage), OutputCapture(log, echo)), self.limits)

    def check_available(self) -> None:
        """Raise SandboxError unless a probe process starts and can write to its scratch directory."""
        probe_runner(self)


class _Process:
    """A Python subprocess that runs in a new session and a temporary scratch directory."""

    def __init__(self, command: list[str], storage: str | None, output: OutputCapture, **streams: Any) -> None:
        self._output = output
        try:
            self._scratch = tempfile.TemporaryDirectory(prefix="wardstar-box-", ignore_cleanup_errors=True)
            scratch = os.path.realpath(self._scratch.name)
            self._process = subprocess.Popen(
                command,
                cwd=scratch,
                env=build_environment(scratch, storage),
                stderr=subprocess.PIPE,
                start_new_session=True,
                **streams,
            )
        except OSError as error:
            raise SandboxError(f"cannot start a sandbox ({error}); free some memory or disk") from None
        output.start(_read_chunks(cast(IO[bytes], self._process.stderr)))

    def _wait_and_clean_up(self) -> int:
        status = self._process.wait()
        self._output.join()
        self._scratch.cleanup()
        return status


def _read_chunks(pipe: IO[bytes]) -> Iterator[bytes]:
    with pipe:
        while chunk := os.read(pipe.fileno(), 1 << 16):
            yield chunk


class _ConfinedProcess(_Process):
    """A supervisor subprocess, which forks the confined child and kills it when the control socket closes."""

    def __init__(self, module: str, storage: str | None, output: OutputCapture, limits: Limits, gpu: bool) -> None:
        self._channel, child_channel = socket.socketpair()
        self._control_socket, supervisor_control_socket = socket.socketpair()
        for endpoint in (self._channel, child_channel, self._control_socket, supervisor_control_socket):
            endpoint.setblocking(True)  # Override any timeout from `socket.setdefaulttimeout`.
        # Activity uses a separate pipe, because a socket buffers only a few hundred small writes.
        activity_read_fd, activity_write_fd = os.pipe()
        self._activity_writer, activity_reader = io.FileIO(activity_write_fd, "w"), io.FileIO(activity_read_fd)
        supervisor_arguments = {
            "module": module,
            "memory_bytes": limits.memory_mib << 20,
            "max_abi": MAX_LANDLOCK_ABI,
            "gpu": gpu,
            "control_fd": supervisor_control_socket.fileno(),
            "activity_fd": activity_read_fd,
            "parent_pid": os.getpid(),
        }
        with child_channel, supervisor_control_socket, activity_reader:
            command = build_python_command("wardstar.sandbox.linux.supervisor", json.dumps(supervisor_arguments))
            super().__init__(
                command,
                storage,
                output,
                stdin=child_channel,
                stdout=child_channel,
                pass_fds=[supervisor_control_socket.fileno(), activity_read_fd],
            )
        self.reader: IO[bytes] = os.fdopen(self._channel.fileno(), "rb", closefd=False)
        self.writer: IO[bytes] = os.fdopen(self._channel.fileno(), "wb", closefd=False)

    def set_busy(self, busy: bool) -> None:
        with suppress(ConnectionError):  # The channel reports the failure, and may still hold a final reply.
            self._activity_writer.write(b"\1" if busy else b"\0")

    def kill(self) -> TerminationReason:
        self._control_socket.shutdown(socket.SHUT_RDWR)
        self._channel.shutdown(socket.SHUT_RDWR)
        return TerminationReason(self._wait_and_clean_up())

    def release_resources(self) -> None:
        self._activity_writer.close()
        self._control_socket.close()
        self._channel.close()


class _UnconfinedProcess(_Process):
    def __init__(self, module: str, storage: str | None, output: OutputCapture) -> None:
        command = build_python_command("wardstar.sandbox.child", module)
        super().__init__(command, storage, output, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.reader = cast(IO[bytes], self._process.stdout)
        self.writer = cast(IO[bytes], self._process.stdin)

    def set_busy(self, busy: bool) -> None:
        pass

    def kill(self) -> TerminationReason:
        if sys.platform == "win32":
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(self._process.pid)], capture_output=True)
        else:
            # macOS raises PermissionError for a group of zombies.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._wait_and_clean_up()
        return TerminationReason.DIED

    def release_resources(self) -> None:
        pass

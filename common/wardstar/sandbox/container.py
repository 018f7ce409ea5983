"""A runner that starts each child in a Docker container."""

import os
import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import IO, Any

import docker
from docker.errors import APIError, DockerException, ImageNotFound
from docker.types import DeviceRequest, LogConfig, Mount, Ulimit

from wardstar.errors import SandboxError
from wardstar.sandbox.child import STORAGE_VARIABLE, get_numerical_variables
from wardstar.sandbox.handle import Sandbox, prepare_storage, probe_runner
from wardstar.sandbox.limits import MAX_TASKS, Limits, TerminationReason
from wardstar.sandbox.output import OutputCapture

CONTAINER_LABEL = "wardstar.sandbox"
_SCRATCH_PATH, _STORAGE_PATH = "/tmp", "/storage"
_NOBODY_ID = 65534
_REMOVAL_TIMEOUT_SECONDS = 30
_FRAME_HEADER = struct.Struct(">BxxxL")
"""The stream number and payload size that precede each frame of the Docker Engine API's attach endpoint."""
_STDOUT_STREAM = 1
_CHUNK_BYTES = 1 << 16
_REPLY_TOO_LARGE_EXIT_CODE = str(TerminationReason.REPLY_TOO_LARGE)
_ENGINE_ERRORS = (DockerException, OSError)


@dataclass(frozen=True)
class ContainerRunner:
    """A runner that starts each child in a read-only container of `image` with no network. It never pulls the image."""

    image: str
    limits: Limits = field(default_factory=Limits)
    gpu: bool = False

    def start(
        self, module: str, *, storage: Path | None = None, log: Path | None = None, echo: bool = False
    ) -> Sandbox:
        """Start a container that runs `module`. Raise SandboxError if Docker or the image is unavailable."""
        output = OutputCapture(log, echo)
        try:
            child = _ContainerChild(self._build_create_options(module, prepare_storage(storage)), output)
        except ImageNotFound:
            raise SandboxError(
                f"the image {self.image} is not on this machine, and is never pulled; "
                "have the steward check it, then `docker pull` or `docker load` it"
            ) from None
        except _ENGINE_ERRORS as error:
            raise SandboxError(
                f"cannot start a container of {self.image} ({error}); check that Docker runs on this "
                "machine, that this user may use it, and that the image has `python` on its PATH"
            ) from None
        try:
            return Sandbox(child, self.limits)
        except SandboxError as error:
            raise SandboxError(
                f"{error}. Check that {self.image} has this version of wardstar, readable by any user"
            ) from None

    def check_available(self) -> None:
        """Raise SandboxError unless a probe container starts and can write to its scratch directory."""
        probe_runner(self)

    def _build_create_options(self, module: str, storage: str | None) -> dict[str, Any]:
        user_id, group_id = (os.getuid(), os.getgid()) if os.getuid() else (_NOBODY_ID, _NOBODY_ID)
        if storage and os.getuid() == 0:
            for path in (Path(storage), *Path(storage).rglob("*")):
                os.lchown(path, user_id, group_id)
        memory_bytes = self.limits.memory_mib << 20
        return {
            "image": self.image,
            "entrypoint": ["python", "-P", "-u", "-m", "wardstar.sandbox.linux.init"],
            "command": [module, *(["gpu"] if self.gpu else [])],
            "environment": get_numerical_variables() | {STORAGE_VARIABLE: _STORAGE_PATH if storage else ""},
            "use_config_proxy": False,
            "user": f"{user_id}:{group_id}",
            "working_dir": _SCRATCH_PATH,
            "tmpfs": {_SCRATCH_PATH: f"rw,exec,nosuid,nodev,size={memory_bytes},mode=1777"},
            "mounts": [Mount(_STORAGE_PATH, storage, type="bind")] if storage else [],
            "device_requests": [DeviceRequest(count=-1, capabilities=[["gpu"]])] if self.gpu else [],
            "network_mode": "none",
            "ipc_mode": "private",
            "read_only": True,
            "cap_drop": ["ALL"],
            "security_opt": ["no-new-privileges"],
            "pids_limit": MAX_TASKS,
            "mem_limit": memory_bytes,
            "memswap_limit": memory_bytes,
            "shm_size": memory_bytes,
            "ulimits": [
                Ulimit(name="core", soft=0, hard=0),
                Ulimit(name="fsize", soft=memory_bytes, hard=memory_bytes),
            ],
            # The channel carries patient data, so the Docker engine must not log it.
            "log_config": LogConfig(type="none"),
            "healthcheck": {"test": ["NONE"]},
            "labels": {CONTAINER_LABEL: ""},
            # In attached mode the engine closes stdin when the parent dies, which stops the container.
            "stdin_open": True,
            "detach": False,
            "auto_remove": True,
        }


def _attach_to_container(api: Any, container_id: str | None) -> tuple[Any, Any]:
    """Attach to a container's standard streams, and return the socket and the HTTP response that owns it."""
    # `attach_socket` returns only the socket. `api` is a `requests.Session`, so a hook receives the response.
    responses = []
    api.hooks["response"].append(lambda response, **_: responses.append(response))
    try:
        return api.attach_socket(container_id, {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}), responses[-1]
    finally:
        api.hooks["response"].pop()


def _read_frames(connection: socket.socket) -> Iterator[tuple[int, bytes]]:
    """Yield the stream number and each chunk of the frames that arrive on `connection`, until it closes."""
    with connection.makefile("rb") as file:
        while len(header := file.read(_FRAME_HEADER.size)) == _FRAME_HEADER.size:
            stream, remaining_bytes = _FRAME_HEADER.unpack(header)
            while remaining_bytes and (chunk := file.read1(min(remaining_bytes, _CHUNK_BYTES))):
                remaining_bytes -= len(chunk)
                yield stream, chunk


class _ContainerChild:
    def __init__(self, options: dict[str, Any], output: OutputCapture) -> None:
        self._output = output
        with ExitStack() as cleanup:
            self._client = docker.from_env(version="auto")
            cleanup.callback(self._client.close)
            api: Any = self._client.api
            if api.base_url != "http+docker://localhost":
                raise DockerException("DOCKER_HOST is not a unix socket")
            # Prune containers left by a parent that was killed between create and start: the engine never removes them.
            with suppress(DockerException):
                api.prune_containers({"label": CONTAINER_LABEL, "until": "10m"})
            self._container = self._client.containers.create(**options)
            cleanup.callback(self._remove_container)
            self._events = self._client.events(decode=True, filters={"container": self._container.id})
            cleanup.callback(self._events.close)
            self._attachment, self._response = _attach_to_container(api, self._container.id)
            cleanup.enter_context(self._attachment)
            # The HTTP response must close before its socket, or its finalizer prints a ValueError to stderr.
            cleanup.enter_context(self._response)
            self._socket = cleanup.enter_context(socket.socket(fileno=os.dup(self._attachment.fileno())))
            self._socket.setblocking(True)
            self._container.start()
            self._reply_socket, reply_writer = socket.socketpair()
            cleanup.pop_all()
        self.reader: IO[bytes] = self._reply_socket.makefile("rb")
        self.writer: IO[bytes] = self._socket.makefile("wb")
        output.start(self._demultiplex_streams(reply_writer))

    def _demultiplex_streams(self, reply_writer: socket.socket) -> Iterator[bytes]:
        """Yield the container's stderr chunks, and forward its stdout to `reader`. The engine multiplexes both."""
        with reply_writer, suppress(OSError):
            for stream, chunk in _read_frames(self._socket):
                if stream != _STDOUT_STREAM:
                    yield chunk
                else:
                    with suppress(ConnectionError):
                        reply_writer.sendall(chunk)

    def set_busy(self, busy: bool) -> None:
        pass

    def kill(self) -> TerminationReason:
        self._reply_socket.shutdown(socket.SHUT_RDWR)
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        # If the engine is unresponsive, closing stdin above still stops the container.
        reason = TerminationReason.DIED
        with suppress(*_ENGINE_ERRORS):
            self._remove_container()
            reason = self._wait_for_removal()
        self._output.join()
        return reason

    def _remove_container(self) -> None:
        try:
            self._container.remove(force=True, v=True)
        except APIError as error:
            # Removal has finished or is in progress.
            if error.status_code not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                raise

    def _wait_for_removal(self) -> TerminationReason:
        """Wait until the container is removed, and return why it stopped.

        The reason is read from engine events, because removal deletes the container's state.
        """
        reason = TerminationReason.DIED
        timeout_timer = threading.Timer(_REMOVAL_TIMEOUT_SECONDS, self._events.close)
        timeout_timer.start()
        for event in self._events:
            if event["Action"] == "oom":
                reason = TerminationReason.MEMORY_LIMIT
            elif event["Action"] == "die" and event["Actor"]["Attributes"]["exitCode"] == _REPLY_TOO_LARGE_EXIT_CODE:
                reason = TerminationReason.REPLY_TOO_LARGE
            elif event["Action"] == "destroy":
                break
        timeout_timer.cancel()
        return reason

    def release_resources(self) -> None:
        resources = self._events, self._reply_socket, self._socket, self._response, self._attachment, self._client
        for resource in resources:
            with suppress(*_ENGINE_ERRORS):
                resource.close()

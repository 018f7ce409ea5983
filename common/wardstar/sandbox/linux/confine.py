"""Self-confinement of a child, which runs while it is single-threaded and before any user code."""

import os
import resource
import signal
import socket
from pathlib import Path

from wardstar.errors import SandboxError
from wardstar.sandbox.child import STORAGE_VARIABLE
from wardstar.sandbox.linux import files, gpu, kernel, landlock, seccomp, syscalls

MAX_OPEN_FILES = 1024
_TRUNCATION_ABI = 3


def confine_process(
    module: str, memory_bytes: int, max_abi: int, with_gpu: bool, supervisor_socket: socket.socket
) -> None:
    """Apply resource limits, drop privileges, and install the Landlock and seccomp rules in this process.

    If the Landlock ABI (capped at `max_abi`) cannot scope signals, send a seccomp listener over `supervisor_socket`, so
    that the supervisor filters them. Raise SandboxError if the system refuses a step.
    """
    abi = min(landlock.get_abi_version(), max_abi)
    filter_signals = abi < landlock.SIGNALS_ABI
    storage = os.environ.get(STORAGE_VARIABLE)
    grants = files.build_grants(module, Path.cwd(), Path(storage) if storage else None)
    try:
        os.setsid()
        os.umask(0o077)
        _lower_rlimit(resource.RLIMIT_CORE, 0)
        _lower_rlimit(resource.RLIMIT_NOFILE, MAX_OPEN_FILES)
        _lower_rlimit(resource.RLIMIT_FSIZE, memory_bytes)
        kernel.lower_priority()
        kernel.drop_privileges()
        kernel.prctl(kernel.SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        landlock.restrict_self([*grants, *(gpu.build_grants() if with_gpu else ())], abi)
        rules = syscalls.build_process_sandbox_rules(
            filter_signals=filter_signals, guard_truncation=abi < _TRUNCATION_ABI
        )
        listener = seccomp.install_filter([*(gpu.build_rules() if with_gpu else ()), *rules], listen=filter_signals)
        if filter_signals:
            socket.send_fds(supervisor_socket, [b"."], [listener])
            os.close(listener)
    except OSError as error:
        raise SandboxError(
            f"this system does not let a process confine itself ({error.strerror}); allow the seccomp, "
            "capset and Landlock system calls, or set the sandbox's `runner` to `container`"
        ) from None
    supervisor_socket.close()
    # /dev/shm is inaccessible, so joblib cannot create semaphores. This suppresses its warning.
    os.environ["JOBLIB_MULTIPROCESSING"] = "0"


def _lower_rlimit(resource_id: int, value: int) -> None:
    hard_limit = resource.getrlimit(resource_id)[1]
    value = value if hard_limit == resource.RLIM_INFINITY else min(value, hard_limit)
    resource.setrlimit(resource_id, (value, value))

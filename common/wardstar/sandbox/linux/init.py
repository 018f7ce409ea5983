"""The container's init process (PID 1), which no process inside the container can kill or stop.

It relays messages to the child, pauses the child between calls, and exits when the parent disconnects.
"""

import os
import queue
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, NoReturn, cast

from wardstar.sandbox.channel import MAX_REPLY_BYTES, Channel, MessageTooLargeError, read_message, write_message
from wardstar.sandbox.child import STORAGE_VARIABLE, build_environment, build_python_command, open_channel
from wardstar.sandbox.limits import PAUSE_AFTER_SECONDS, TerminationReason
from wardstar.sandbox.linux import gpu, kernel, seccomp, syscalls


def main(module: str, *flags: str) -> NoReturn:
    """Run `module` in a child and relay its messages, then exit with a TerminationReason.

    If `flags` contains "gpu", the seccomp filter also allows CUDA's calls.
    """
    if os.getpid() != 1:  # Outside a PID namespace, kill(-1) would signal all of the user's processes.
        sys.exit("This runs only as a container's first process; turn off the Docker engine's `init` option.")
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    seccomp.install_filter(
        [*(gpu.build_rules() if "gpu" in flags else ()), *syscalls.build_container_rules()], listen=False
    )
    parent = open_channel()
    child = subprocess.Popen(
        build_python_command("wardstar.sandbox.child", module),
        env=build_environment(str(Path.cwd()), os.environ.get(STORAGE_VARIABLE)),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        preexec_fn=kernel.lower_priority,
    )
    # Otherwise the child could ptrace this process or open its channel descriptors.
    kernel.prctl(kernel.SET_DUMPABLE, 0)
    messages: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_receive_messages, args=(parent, messages)).start()
    threading.Thread(target=_reap_processes, args=(child.pid,)).start()
    reason = TerminationReason.DIED
    try:
        while True:
            parent.send(read_message(cast(IO[bytes], child.stdout), MAX_REPLY_BYTES))
            write_message(cast(IO[bytes], child.stdin), _wait_for_message(messages))
    except MessageTooLargeError:
        reason = TerminationReason.REPLY_TOO_LARGE
    finally:
        os._exit(reason)


def _receive_messages(parent: Channel, messages: queue.SimpleQueue[bytes]) -> None:
    """Queue the parent's messages. This never blocks on the child, so a disconnect is always detected."""
    while True:
        messages.put(parent.receive())


def _wait_for_message(messages: queue.SimpleQueue[bytes]) -> bytes:
    with suppress(queue.Empty):
        return messages.get(timeout=PAUSE_AFTER_SECONDS)
    _signal_all_others(signal.SIGSTOP)
    message = messages.get()
    _signal_all_others(signal.SIGCONT)
    return message


def _reap_processes(child_pid: int) -> None:
    while os.wait()[0] != child_pid:
        pass
    _signal_all_others(signal.SIGKILL)  # A forked descendant could keep the dead child's channel open.


def _signal_all_others(signal_number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(-1, signal_number)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The unconfined process that forks a sandboxed child, enforces its limits, and cleans up even if the parent is killed.

The parent shuts down `control_fd` to terminate the sandbox. It writes the byte 1 to `activity_fd` when a call starts,
and 0 when the call ends.
"""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from wardstar.sandbox.child import serve_module
from wardstar.sandbox.limits import MAX_TASKS, PAUSE_AFTER_SECONDS, TerminationReason
from wardstar.sandbox.linux import kernel, seccomp, usage
from wardstar.sandbox.linux.confine import confine_process

POLL_SECONDS = 0.05
SLOW_POLL_SECONDS = 1.0


class Supervisor:
    """A monitor that enforces a child's memory, task and scratch limits, and pauses it between calls."""

    def __init__(
        self, child_pid: int, parent_pid: int, control_fd: int, activity_fd: int, listeners: list[int], max_bytes: int
    ) -> None:
        self._child_pid = child_pid
        self._parent_pid = parent_pid
        self._activity_fd = activity_fd
        self._max_bytes = max_bytes
        self._is_busy = True
        self._last_activity_time = time.monotonic()
        self._next_scratch_check_time = 0.0
        self._poller = select.poll()
        self._poller.register(control_fd, select.POLLHUP)
        self._poller.register(activity_fd, select.POLLHUP)
        for listener in listeners:
            self._poller.register(listener, select.POLLIN)
        os.set_blocking(activity_fd, False)

    def monitor_child(self) -> TerminationReason:
        """Block until the child violates a limit or either party exits, and return the reason."""
        while self._poll_events(POLL_SECONDS):
            if violation := self._check_limits():
                return violation
            is_idle = not self._is_busy and time.monotonic() - self._last_activity_time > PAUSE_AFTER_SECONDS
            if is_idle and not self._pause_until_next_call():
                return TerminationReason.ACTIVE_WHILE_PAUSED
        return TerminationReason.DIED

    def _pause_until_next_call(self) -> bool:
        """Stop the process group until the next call. Return False if it uses CPU time while paused."""
        os.killpg(self._child_pid, signal.SIGSTOP)
        # Poll for call starts only while paused; otherwise every call would wake this process.
        self._poller.modify(self._activity_fd, select.POLLIN)
        paused_at, previous_times = self._last_activity_time, None
        while self._poll_events(SLOW_POLL_SECONDS) and self._last_activity_time == paused_at:
            cpu_times = usage.read_cpu_times(usage.list_threads_by_process(self._child_pid))
            if previous_times is not None and cpu_times != previous_times:
                return False
            previous_times = cpu_times
        self._poller.modify(self._activity_fd, select.POLLHUP)
        os.killpg(self._child_pid, signal.SIGCONT)
        return True

    def _poll_events(self, seconds: float) -> bool:
        """Handle signal notifications for up to `seconds`. Return False once the parent or the child is gone."""
        deadline = time.monotonic() + seconds
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            for descriptor, event in self._poller.poll(remaining_seconds * 1000):
                if event & select.POLLHUP:
                    return False
                if descriptor == self._activity_fd:
                    deadline = 0
                else:
                    seccomp.handle_signal_notification(descriptor, self._child_pid)
        with suppress(BlockingIOError):
            self._is_busy = os.read(self._activity_fd, 1 << 20).endswith(b"\1")
            self._last_activity_time = time.monotonic()
        # Check the parent's pid too, because a fork of the parent can keep the control socket open.
        return os.getppid() == self._parent_pid and self._reap_orphans()

    def _reap_orphans(self) -> bool:
        """Reap exited descendants, and return False if the child itself has exited.

        The child stays a zombie, so that its process group id cannot be reused.
        """
        while exit_info := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if exit_info.si_pid == self._child_pid:
                return False
            os.waitpid(exit_info.si_pid, 0)
        return True

    def _check_limits(self) -> TerminationReason | None:
        if time.monotonic() > self._next_scratch_check_time:
            if usage.exceeds_scratch(Path.cwd(), self._max_bytes):
                return TerminationReason.SCRATCH_LIMIT
            self._next_scratch_check_time = time.monotonic() + SLOW_POLL_SECONDS
        # Between vfork and exec the same memory is counted twice, so require three consecutive excesses.
        for _ in range(3):
            processes = usage.list_threads_by_process(self._child_pid)
            if sum(map(len, processes)) > MAX_TASKS:
                return TerminationReason.TASK_LIMIT
            if not usage.exceeds_memory(processes, self._max_bytes):
                return None
            time.sleep(0.005)
        return TerminationReason.MEMORY_LIMIT


def main(
    module: str, memory_bytes: int, max_abi: int, gpu: bool, control_fd: int, activity_fd: int, parent_pid: int
) -> TerminationReason:
    """Fork a confined child that runs `module`, supervise it, clean up, and return why it terminated."""
    scratch = Path.cwd()
    kernel.prctl(kernel.SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    supervisor_socket, child_socket = socket.socketpair()
    child_pid = os.fork()
    if child_pid == 0:
        os.close(control_fd)
        os.close(activity_fd)
        supervisor_socket.close()
        serve_module(module, lambda: confine_process(module, memory_bytes, max_abi, gpu, child_socket))
    try:
        control_socket = socket.socket(fileno=control_fd)
        signal.signal(signal.SIGTERM, lambda *_: control_socket.shutdown(socket.SHUT_RDWR))
        child_socket.close()
        for channel_fd in (0, 1):
            os.dup2(2, channel_fd)
        listeners = socket.recv_fds(supervisor_socket, 1, 1)[1]
        return Supervisor(child_pid, parent_pid, control_fd, activity_fd, listeners, memory_bytes).monitor_child()
    finally:
        _clean_up(child_pid, scratch)


def _clean_up(child_pid: int, scratch: Path) -> None:
    os.kill(child_pid, signal.SIGKILL)
    with suppress(ProcessLookupError):  # The child may have exited before it created its process group.
        os.killpg(child_pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
    with suppress(ChildProcessError):
        while True:
            os.wait()
    # Unlike shutil.rmtree, these commands handle any nesting depth and unreadable directories.
    subprocess.run(["chmod", "-R", "u+rwX", scratch], stderr=subprocess.DEVNULL)
    subprocess.run(["rm", "-rf", scratch], stderr=subprocess.DEVNULL)
    if status < 0 and status != -signal.SIGKILL:
        print(f"The sandboxed code ended with: {signal.strsignal(-status)}", file=sys.stderr)


if __name__ == "__main__":
    os._exit(main(**json.loads(sys.argv[1])))

"""Each operation targets a resource that the test created. It must fail when confined, and succeed when unconfined."""

import os
import resource
import select
import signal
import socket
import time
import uuid

import pytest


def assert_succeeds_only_unconfined(sandboxes, succeeded):
    assert bool(succeeded) == (sandboxes.kind == "unconfined")


@pytest.fixture
def key_file(tmp_path):
    path = tmp_path / "identity.key"
    path.write_text("made-up key")
    path.chmod(0o644)
    return path


def test_confinement_blocks_reading_a_key_beside_the_storage(any_runner, key_file, monkeypatch):
    monkeypatch.chdir(key_file.parent)
    monkeypatch.setenv("HOME", str(key_file.parent))
    monkeypatch.syspath_prepend(key_file.parent)
    probe = any_runner.start(storage=key_file.parent / "storage")
    probe.run(f"import os, subprocess; key = {str(key_file)!r}")
    for source in (
        "result = open(key).read()",
        "result = open(os.environ['WARDSTAR_STORAGE'] + '/../identity.key').read()",
        "os.symlink(key, 'soft'); result = open('soft').read()",
        "os.link(key, 'hard'); result = open('hard').read()",
        "result = subprocess.check_output(['cat', key], text=True)",
        "result = os.listdir(os.path.dirname(key))",
        f"result = open('/proc/{os.getpid()}/cwd/identity.key').read()",
        f"result = b'python' in open('/proc/{os.getpid()}/cmdline', 'rb').read()",
    ):
        assert_succeeds_only_unconfined(any_runner, probe.try_run(source).get("result"))


def test_confinement_blocks_modifying_an_outside_file(any_runner, key_file):
    def get_file_state():
        file_stat = key_file.stat()
        return (
            file_stat.st_size,
            file_stat.st_mode,
            file_stat.st_mtime_ns,
            os.listxattr(key_file),
            sorted(key_file.parent.iterdir()),
        )

    probe = any_runner.start()
    probe.run(f"import os; key = {str(key_file)!r}")
    for source in (
        "open(key, 'a', buffering=1).write('more\\n')",
        "os.truncate(key, 3)",
        "os.open(key, os.O_ACCMODE | os.O_TRUNC)",
        "os.chmod(key, 0o666)",
        "os.utime(key, (1, 1))",
        "os.utime(key)",
        "os.setxattr(key, 'user.note', b'x')",
        "open(key + '.new', 'w')",
        "os.remove(key + '.other')",
    ):
        key_file.with_suffix(".key.other").touch()
        before = get_file_state()
        probe.try_run(source)
        assert_succeeds_only_unconfined(any_runner, get_file_state() != before)


@pytest.mark.parametrize("listener_kind", ["tcp", "udp", "unix", "abstract", "datagram-pair"])
def test_confinement_blocks_reaching_a_listener(any_runner, listener_kind, tmp_path_factory):
    abstract = f"\0wardstar-test-{uuid.uuid4()}"
    family, socket_type, address = {
        "tcp": (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
        "udp": (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
        "unix": (socket.AF_UNIX, socket.SOCK_STREAM, str(tmp_path_factory.mktemp("s") / "s")),
        "abstract": (socket.AF_UNIX, socket.SOCK_STREAM, abstract),
        "datagram-pair": (socket.AF_UNIX, socket.SOCK_DGRAM, abstract),
    }[listener_kind]
    with socket.socket(family, socket_type) as listener:
        listener.bind(address)
        create_call = "socketpair({:d}, {:d})[0]" if listener_kind == "datagram-pair" else "socket({:d}, {:d})"
        send_call = "sendto(b'x', {!r})"
        if socket_type == socket.SOCK_STREAM:
            listener.listen()
            send_call = "connect({!r})"
        source = f"import socket; socket.{create_call}.{send_call}".format(family, socket_type, listener.getsockname())
        any_runner.start().try_run(source)
        assert_succeeds_only_unconfined(any_runner, select.select([listener], [], [], 0.1)[0])


@pytest.mark.parametrize(
    "source",
    [
        "os.kill(pid, signal.SIGUSR1)",
        # pidfd_send_signal(pidfd_open(pid)), by number: an interpreter built with old kernel headers lacks both.
        "import ctypes; syscall = ctypes.CDLL(None).syscall; "
        "syscall(424, syscall(434, pid, 0), signal.SIGUSR1, None, 0)",
        "r, w = os.pipe(); fcntl.fcntl(r, fcntl.F_SETOWN, pid); "
        "fcntl.fcntl(r, fcntl.F_SETSIG, signal.SIGUSR1); "
        "fcntl.fcntl(r, fcntl.F_SETFL, os.O_ASYNC); os.write(w, b'x')",
    ],
    ids=["kill", "pidfd", "file-owner"],
)
def test_confinement_blocks_signalling_the_parent(any_runner, source):
    received = []
    previous = signal.signal(signal.SIGUSR1, lambda *_: received.append(True))
    try:
        probe = any_runner.start()
        probe.try_run(f"import fcntl, os, signal; pid = {os.getpid()}; {source}")
        time.sleep(0.1)
        probe.sandbox.close()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert_succeeds_only_unconfined(any_runner, received)


def test_confinement_blocks_changing_parent_rlimits(any_runner):
    soft, hard = before = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        any_runner.start().try_run(
            f"import resource; resource.prlimit({os.getpid()}, resource.RLIMIT_NOFILE, ({soft - 1}, {hard}))"
        )
        assert_succeeds_only_unconfined(any_runner, resource.getrlimit(resource.RLIMIT_NOFILE) != before)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_the_child_has_no_privileges(confining_runner):
    status = confining_runner.start().run("result = open('/proc/self/status').read()")
    assert "CapPrm:\t0000000000000000" in status and "NoNewPrivs:\t1" in status


def test_io_uring_is_unavailable(confining_runner):
    source = "import ctypes; result = ctypes.CDLL(None).syscall(425, 1, ctypes.create_string_buffer(120))"
    assert confining_runner.start().run(source) == -1

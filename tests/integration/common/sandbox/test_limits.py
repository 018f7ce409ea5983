"""A confined child cannot exceed its limits or outlive its parent."""

import pickle
import subprocess
import sys
import time

import pytest

from wardstar.errors import SandboxError
from wardstar.sandbox.limits import MAX_TASKS, PAUSE_AFTER_SECONDS

FORK_SOURCE = """
import os, time
for _ in range(6):
    if os.fork() == 0:
        {}
        time.sleep({})
        os._exit(0)
for _ in range(6):
    if os.wait()[1]:
        os._exit(1)
result = "finished"
"""


@pytest.mark.parametrize(
    "source",
    ["import time; held = b'x' * (400 << 20); time.sleep(30)", FORK_SOURCE.format("held = b'x' * (100 << 20)", 30)],
    ids=["alone", "together"],
)
def test_memory_limit_is_enforced(confining_runner, source):
    with pytest.raises(SandboxError, match=r"memory limit of 256 MiB.*`memory_mib`"):
        confining_runner.start(memory_mib=256).run(source)


def test_memory_shared_by_forks_counts_once(confining_runner):
    source = "held = b'x' * (100 << 20)" + FORK_SOURCE.format("pass", 0.5)
    assert confining_runner.start(memory_mib=256).run(source) == "finished"


def test_threads_are_limited(confining_runner):
    source = f"""
        import threading, time
        for _ in range({MAX_TASKS + 1}):
            threading.Thread(target=time.sleep, args=(30,)).start()
        time.sleep(30)
    """
    probe = confining_runner.start()
    if confining_runner.kind == "container":
        assert probe.try_run(source)["message"] == "can't start new thread"
    else:
        with pytest.raises(SandboxError, match="processes and threads"):
            probe.try_run(source)


def test_scratch_is_limited(confining_runner):
    source = """
        import pathlib, time
        for number in range(100):
            pathlib.Path(str(number)).write_bytes(bytes(1 << 20))
        time.sleep(30)
    """
    with pytest.raises(SandboxError, match="limit of 64 MiB"):
        confining_runner.start(memory_mib=64).run(source)


def test_daemon_is_killed_on_timeout(confining_runner, sleeper, wait_until):
    probe = confining_runner.start(seconds=1)
    probe.run(f"""
        import contextlib, os
        if os.fork() == 0:
            for leave in (os.setsid, os.setpgrp):
                with contextlib.suppress(OSError):
                    leave()
            {sleeper.source}
            os._exit(0)
    """)
    wait_until(sleeper.is_alive)
    with pytest.raises(SandboxError, match="time limit"):
        probe.run("while True: pass")
    assert not sleeper.is_alive()


def test_child_is_paused_between_calls(confining_runner, tmp_path):
    probe = confining_runner.start(storage=tmp_path / "storage")
    probe.run("""
        import subprocess
        subprocess.Popen('while echo >> "$WARDSTAR_STORAGE/beats"; do sleep 0.02; done', shell=True)
    """)
    heartbeat_file = tmp_path / "storage" / "beats"
    time.sleep(PAUSE_AFTER_SECONDS + 0.7)
    content_while_paused = heartbeat_file.read_text()
    time.sleep(0.3)
    assert heartbeat_file.read_text() == content_while_paused
    probe.run("import time; time.sleep(0.3)")
    assert heartbeat_file.read_text() != content_while_paused


PARENT_SOURCE = """
import pickle, sys, threading
runner, source, then = pickle.load(sys.stdin.buffer)
def work():
    sandbox = runner.start("wardstar.sandbox.probe")
    sandbox.call(source)
    sandbox.call(then)
    threading.Event().wait()
threading.Thread(target=work).start()
"""


@pytest.mark.parametrize("state", ["busy", "paused"])
def test_sandbox_is_cleaned_up_when_the_parent_is_killed(
    confining_runner, state, sleeper, wait_until, tmp_path, monkeypatch
):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    parent_arguments = (
        confining_runner.build_runner(),
        sleeper.source.encode(),
        b"while True: pass" if state == "busy" else b"",
    )
    with subprocess.Popen([sys.executable, "-c", PARENT_SOURCE], stdin=subprocess.PIPE) as parent:
        try:
            pickle.dump(parent_arguments, parent.stdin)
            parent.stdin.flush()
            wait_until(sleeper.is_alive)
            time.sleep(PAUSE_AFTER_SECONDS + 0.3 if state == "paused" else 0)
        finally:
            parent.kill()
    wait_until(lambda: not sleeper.is_alive() and not any(tmp_path.iterdir()))

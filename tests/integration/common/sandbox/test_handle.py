"""Behaviour that all runners share, whether or not they confine the child."""

import threading
import time

import pytest

from wardstar.errors import SandboxError
from wardstar.sandbox.output import HEAD_BYTES, TAIL_BYTES


def test_runner_is_available(any_runner):
    assert any_runner.build_runner().check_available() is None


def test_state_persists_across_calls_and_large_messages_arrive_intact(any_runner):
    probe = any_runner.start()
    probe.run(f"text = '{'abc' * 2_000_000}'")
    assert probe.run("result = text.upper()") == "ABC" * 2_000_000


def test_output_is_logged_and_does_not_corrupt_the_channel(any_runner, tmp_path, capfd):
    log = tmp_path / "log"
    log.write_text("earlier\n")
    probe = any_runner.start(log=log)
    source = "import os, sys; print('out'); os.write(2, b'err'); result = sys.stdin.read()"
    assert probe.run(source) == ""
    probe.sandbox.close()
    assert log.read_text() == "earlier\nout\nerr"
    assert capfd.readouterr() == ("", "")


def test_echo_passes_prints_to_stderr(any_runner, capfd):
    probe = any_runner.start(echo=True)
    probe.run("print('héllo')")
    probe.sandbox.close()
    assert capfd.readouterr() == ("", "héllo\n")


def test_long_log_keeps_its_head_and_tail(any_runner, tmp_path):
    probe = any_runner.start(log=tmp_path / "log")
    probe.run(f"print('first', 'x' * {3 * HEAD_BYTES}, 'last')")
    probe.sandbox.close()
    text = (tmp_path / "log").read_text()
    assert text.startswith("first") and text.endswith("last\n") and "left out" in text
    assert len(text) < HEAD_BYTES + TAIL_BYTES + 100


def test_the_environment_is_scrubbed(any_runner, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up")
    monkeypatch.setenv("WARDSTAR_STORAGE", "/inherited")
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    environment, working_directory, files = any_runner.start().run(
        "import os; result = dict(os.environ), os.getcwd(), os.listdir()"
    )
    assert not {"AWS_SECRET_ACCESS_KEY", "WARDSTAR_STORAGE"} & set(environment)
    assert (environment["OMP_NUM_THREADS"], environment["HOME"], environment["TMPDIR"], files) == (
        "3",
        working_directory,
        working_directory,
        [],
    )


def test_storage_outlives_the_sandbox_and_scratch_does_not(any_runner, tmp_path):
    preamble = "import os, pathlib; kept = pathlib.Path(os.environ['WARDSTAR_STORAGE'], 'a'); "
    first = any_runner.start(storage=tmp_path / "storage")
    first.run(preamble + "kept.write_text('kept'); open('lost', 'w').close()")
    first.sandbox.close()
    second = any_runner.start(storage=tmp_path / "storage")
    assert second.run(preamble + "result = kept.read_text(), os.listdir()") == ["kept", []]


def test_crash_error_excludes_child_output(any_runner, sleeper, tmp_path):
    probe = any_runner.start(log=tmp_path / "log")
    for source in (sleeper.source + "print('Jane Roe'); raise SystemExit('Jane Roe')", "result = 1"):
        with pytest.raises(SandboxError, match="died") as error_info:
            probe.run(source)
        assert "Roe" not in str(error_info.value)
    assert "SystemExit: Jane Roe" in (tmp_path / "log").read_text()


def test_a_last_reply_arrives_although_the_child_then_exits(any_runner):
    assert any_runner.start().sandbox.call(b"channel.send(b'bye'); import os; os._exit(0)") == b"bye"


@pytest.mark.parametrize("stops_reading", [False, True], ids=["computing", "not-reading"])
def test_call_times_out(any_runner, stops_reading):
    sandbox = any_runner.start(seconds=1).sandbox
    if stops_reading:
        sandbox.call(b"channel.send(b''); import time; time.sleep(100)")
    start_time = time.monotonic()
    with pytest.raises(SandboxError, match=r"time limit of 1 s.*`seconds`"):
        sandbox.call(bytes(10_000_000) if stops_reading else b"while True: pass")
    assert 1 <= time.monotonic() - start_time < 10


def test_timeout_applies_per_call(any_runner):
    probe = any_runner.start(seconds=1)
    assert [probe.run("import time; time.sleep(0.3); result = 1") for _ in range(4)] == [1] * 4


def test_an_oversized_reply_is_refused_from_its_header(any_runner):
    with pytest.raises(SandboxError, match="1 GiB"):
        any_runner.start().run("import os; os.write(channel._writer.fileno(), (2**30 + 1).to_bytes(8, 'little'))")


def test_close_from_another_thread_interrupts_a_call_and_kills_descendants(any_runner, sleeper, wait_until):
    probe = any_runner.start()
    probe.run(sleeper.source)
    wait_until(sleeper.is_alive)
    close_timer = threading.Timer(0.2, probe.sandbox.close)
    close_timer.start()
    with pytest.raises(SandboxError, match="closed"):
        probe.run("while True: pass")
    close_timer.join()
    probe.sandbox.close()
    wait_until(lambda: not sleeper.is_alive())


def test_sandbox_outlives_the_thread_that_started_it(any_runner):
    any_runner.build_runner()
    probes = []
    worker = threading.Thread(target=lambda: probes.append(any_runner.start()))
    worker.start()
    worker.join()
    time.sleep(0.2)
    assert probes[0].run("result = 1") == 1


def test_common_library_and_subprocess_operations_work(any_runner):
    source = """
        import asyncio, os, pathlib, shutil, sqlite3, subprocess, sys, tempfile
        import numpy, pandas, scipy.linalg

        with tempfile.TemporaryDirectory() as directory:
            pandas.DataFrame({"a": [1, 2]}).to_parquet(f"{directory}/table")
            shutil.copy2(f"{directory}/table", "copy")
        pathlib.Path("touched").touch()
        sqlite3.connect("base").execute("create table t (a)")
        sleeping = subprocess.Popen(["sleep", "100"])
        sleeping.terminate()
        result = [
            int(pandas.read_parquet("copy").a.sum()),
            os.path.exists("touched"),
            round(scipy.linalg.det(2 * numpy.eye(3))),
            str(pandas.Timestamp("2020-01-01", tz="Europe/Berlin").utcoffset()),
            asyncio.run(asyncio.sleep(0, "slept")),
            subprocess.check_output([sys.executable, "-c", "import numpy; print(7)"], text=True),
            subprocess.check_output("echo a | tr a b", shell=True, text=True),
            sleeping.wait(),
        ]
    """
    assert any_runner.start().run(source) == [3, True, 8, "1:00:00", "slept", "7\n", "b\n", -15]

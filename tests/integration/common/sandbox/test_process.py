"""Behaviour that is specific to the process runner."""

import importlib.util
import re
import site
import subprocess
import sys
import time
import venv
from pathlib import Path

import psutil
import pytest

import wardstar
from support import requirements
from wardstar.errors import SandboxError
from wardstar.sandbox.limits import PAUSE_AFTER_SECONDS
from wardstar.sandbox.linux.syscalls import SYSCALLS

LIBRARY_SOURCES = {
    "sklearn": """
        from sklearn import datasets, ensemble, model_selection
        forest = ensemble.RandomForestClassifier(10, n_jobs=2, random_state=0)
        scores = model_selection.cross_val_score(forest, *datasets.load_iris(return_X_y=True), n_jobs=2)
        result = bool(scores.mean() > 0.9)
    """,
    "torch": """
        import torch
        model = torch.nn.Linear(2, 1)
        optimiser = torch.optim.Adam(model.parameters())
        for batch in torch.utils.data.DataLoader(torch.ones(8, 2), batch_size=4):
            model(batch).sum().backward()
            optimiser.step()
        torch.save(model.bias.grad, "saved")
        result = torch.load("saved").item() == 8
    """,
    "matplotlib": """
        from matplotlib import pyplot
        pyplot.plot([1, 2])
        pyplot.title("A title")
        pyplot.savefig("plot.png")
        result = open("plot.png", "rb").read(4) == b"\\x89PNG"
    """,
}


@pytest.mark.parametrize("library", LIBRARY_SOURCES)
def test_libraries_work(process_runner, library):
    if not importlib.util.find_spec(library):
        requirements.skip_or_fail(f"{library} is not installed")
    assert process_runner.start().run(LIBRARY_SOURCES[library]) is True


def test_the_system_configuration_and_the_checkout_are_unreadable(process_runner):
    probe = process_runner.start()
    for path in ("/etc/passwd", __file__, str(requirements.REPOSITORY_ROOT / "pyproject.toml")):
        assert probe.try_run(f"open({path!r})")["error"] == "PermissionError"


def test_sandboxes_are_isolated_from_each_other(process_runner):
    first, second = process_runner.start(), process_runner.start()
    pid, path = first.run("import os; open('own', 'w').close(); result = os.getpid(), os.path.abspath('own')")
    for source in (
        f"open({path!r})",
        f"os.kill({pid}, 9)",
        f"os.killpg({pid}, 9)",
        "os.kill(os.getppid(), 0)",
    ):
        assert second.try_run("import os; " + source)["error"] == "PermissionError"
    assert first.run("result = 1") == 1


def test_close_removes_deep_unreadable_scratch_and_leaks_no_descriptor(process_runner):
    before = psutil.Process().num_fds()
    probe = process_runner.start()
    scratch = probe.run("""
        import os
        result = os.getcwd()
        os.mkdir("locked", 0)
        for _ in range(1100):
            os.mkdir("a")
            os.chdir("a")
    """)
    probe.sandbox.close()
    assert not Path(scratch).exists()
    assert psutil.Process().num_fds() <= before


def test_child_resumed_between_calls_is_killed(process_runner, wait_until):
    probe = process_runner.start()
    child = psutil.Process(probe.run("import os; result = os.getpid()"))
    probe.sandbox.call(b"channel.send(b'')\nwhile True: pass")
    time.sleep(PAUSE_AFTER_SECONDS)
    wait_until(lambda: child.status() == psutil.STATUS_STOPPED)
    child.resume()
    wait_until(lambda: not child.is_running())
    with pytest.raises(SandboxError, match="between calls"):
        probe.run("")


@pytest.fixture
def editable_project(tmp_path, monkeypatch):
    """An editable install of a project whose root directory is also its virtual environment."""
    venv.create(tmp_path, symlinks=True)
    (packages,) = map(Path, site.getsitepackages([str(tmp_path)])[:1])
    packages.mkdir(parents=True, exist_ok=True)
    (packages / "editable.pth").write_text(f"{tmp_path}\n{Path(wardstar.__file__).parents[1]}\n")
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "__init__.py").write_text("answer = 42")
    (tmp_path / "identity.key").write_text("made-up key")
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bin" / "python"))
    return tmp_path


def test_only_packages_of_an_editable_project_are_readable(process_runner, editable_project):
    probe = process_runner.start()
    assert probe.run("import package; result = package.answer") == 42
    assert probe.try_run(f"open({str(editable_project / 'identity.key')!r})")["error"] == "PermissionError"


def test_a_readable_file_cannot_be_changed(process_runner, editable_project):
    path = editable_project / "package" / "__init__.py"
    before = path.stat().st_ctime_ns
    probe = process_runner.start()
    probe.run(f"import fcntl, os; path = {str(path)!r}; handle = os.open(path, os.O_RDONLY)")
    probe.run("os.fchmod(handle, 0o777); os.utime(handle); os.fchown(handle, -1, -1)")
    assert "error" in probe.try_run("os.open(path, os.O_RDONLY | os.O_TRUNC)")
    assert "error" in probe.try_run("fcntl.ioctl(handle, 0x40086602, bytes(8))")  # FS_IOC_SETFLAGS
    assert path.stat().st_ctime_ns == before


def test_storage_inside_a_readable_tree_is_refused(process_runner, editable_project):
    with pytest.raises(SandboxError, match=r"node lies inside .*move it elsewhere"):
        process_runner.start(storage=editable_project / "package" / "node" / "storage")


def test_runners_import_without_linux_only_modules():
    source = (
        "import sys; sys.modules.update(dict.fromkeys(['fcntl', 'resource', 'termios', 'ctypes']))\n"
        "from wardstar.sandbox.process import UnconfinedRunner; UnconfinedRunner().check_available()"
    )
    assert subprocess.run([sys.executable, "-c", source]).returncode == 0


@pytest.mark.parametrize(
    ("machine", "header"),
    [("x86_64", "x86_64-linux-gnu/asm/unistd_64.h"), ("aarch64", "asm-generic/unistd.h")],
)
def test_syscall_numbers_match_the_kernel_headers(machine, header):
    path = Path("/usr/include", header)
    if not path.exists():
        requirements.skip_or_fail(f"{path} is absent; install linux-libc-dev")
    numbers = {
        name: int(number) for name, number in re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", path.read_text())
    }
    assert {name: getattr(syscall, machine) for name, syscall in SYSCALLS.items()} == {
        name: numbers.get(name) for name in SYSCALLS
    }


def test_the_time_zone_database_is_readable(any_runner):
    source = """
        import datetime, zoneinfo
        result = datetime.datetime(2024, 7, 1, tzinfo=zoneinfo.ZoneInfo("Europe/Berlin")).isoformat()
    """
    assert any_runner.start().run(source) == "2024-07-01T00:00:00+02:00"


def test_multiprocessing_forks_by_default_and_the_start_method_stays_settable(any_runner):
    source = """
        import multiprocessing, os
        process = multiprocessing.Process(target=lambda: os._exit(7))
        process.start()
        process.join()
        result = process.exitcode
    """
    assert any_runner.start().run(source) == 7
    source = "import multiprocessing as mp; mp.set_start_method('spawn'); result = mp.get_start_method()"
    assert any_runner.start().run(source) == "spawn"

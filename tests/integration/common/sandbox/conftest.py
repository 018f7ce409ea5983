import json
import os
import textwrap
import time
from contextlib import ExitStack

import psutil
import pytest

from support import requirements
from wardstar.sandbox import process
from wardstar.sandbox.handle import Limits

CONTAINER_KIND = pytest.param("container", marks=pytest.mark.docker)
# Landlock ABI 1 relies most on seccomp, so it is tested on every kernel.
PROCESS_KINDS = ["process", "process-abi-1"]
KINDS_BY_FIXTURE = {
    "any_runner": [*PROCESS_KINDS, CONTAINER_KIND, "unconfined"],
    "confining_runner": [*PROCESS_KINDS, CONTAINER_KIND],
    "process_runner": PROCESS_KINDS,
}


def pytest_generate_tests(metafunc):
    for fixture, kinds in KINDS_BY_FIXTURE.items():
        if fixture in metafunc.fixturenames:
            metafunc.parametrize("kind", kinds)


class Probe:
    def __init__(self, sandbox):
        self.sandbox = sandbox

    def try_run(self, source):
        return json.loads(self.sandbox.call(textwrap.dedent(source).encode()))

    def run(self, source):
        reply = self.try_run(source)
        assert "error" not in reply, reply
        return reply["result"]


class SandboxFactory:
    def __init__(self, kind, exit_stack):
        self.kind, self._exit_stack = kind, exit_stack

    def build_runner(self, **limits):
        if self.kind == "container":
            from wardstar.sandbox.container import ContainerRunner

            image = os.environ.get("WARDSTAR_TEST_IMAGE") or requirements.skip_or_fail("WARDSTAR_TEST_IMAGE is not set")
            return ContainerRunner(image, Limits(**limits))
        runner_class = process.UnconfinedRunner if self.kind == "unconfined" else process.ProcessRunner
        return runner_class(Limits(**limits))

    def start(self, *, seconds=60, memory_mib=2048, **options):
        sandbox = self.build_runner(seconds=seconds, memory_mib=memory_mib).start("wardstar.sandbox.probe", **options)
        return Probe(self._exit_stack.enter_context(sandbox))


@pytest.fixture
def sandboxes(kind, monkeypatch):
    if kind == "process-abi-1":
        monkeypatch.setattr(process, "MAX_LANDLOCK_ABI", 1)
    with ExitStack() as exit_stack:
        yield SandboxFactory(kind, exit_stack)


@pytest.fixture
def any_runner(sandboxes):
    return sandboxes


@pytest.fixture
def confining_runner(sandboxes):
    return sandboxes


@pytest.fixture
def process_runner(sandboxes):
    return sandboxes


@pytest.fixture
def wait_until():
    def poll_condition(condition):
        deadline = time.monotonic() + 15
        while not condition():
            assert time.monotonic() < deadline, "the condition was still false after 15 seconds"
            time.sleep(0.02)

    return poll_condition


class Sleeper:
    """A descendant process that a test can find by its unique command line, also inside a container."""

    def __init__(self):
        self._seconds = f"120.{time.monotonic_ns()}"
        self.source = f"import subprocess; subprocess.Popen(['sleep', '{self._seconds}'])\n"

    def is_alive(self):
        return any(
            candidate.info["cmdline"] == ["sleep", self._seconds] for candidate in psutil.process_iter(["cmdline"])
        )


@pytest.fixture
def sleeper():
    return Sleeper()

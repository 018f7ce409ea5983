"""Behaviour that is specific to the container runner."""

import docker
import pytest

from wardstar.errors import SandboxError
from wardstar.sandbox.container import CONTAINER_LABEL, ContainerRunner

in_docker = pytest.mark.parametrize("kind", [pytest.param("container", marks=pytest.mark.docker)])


def list_container_ids():
    return {
        container["Id"][:12]
        for container in docker.from_env().api.containers(all=True, filters={"label": CONTAINER_LABEL})
    }


@in_docker
def test_the_container_is_locked_down_and_then_removed(sandboxes):
    sandboxes.build_runner()
    probe = sandboxes.start()
    assert (container_id := probe.run("import os; result = os.uname().nodename")) in list_container_ids()
    assert probe.run("import os; result = os.getuid()") != 0
    assert "eth0" not in probe.run("result = os.listdir('/sys/class/net')")
    assert probe.run("result = bool(os.statvfs('/').f_flag & os.ST_RDONLY)")
    assert probe.try_run("os.listdir('/proc/1/fd')")["error"] == "PermissionError"
    assert probe.run("import multiprocessing; result = multiprocessing.Pool(2).map(abs, [-1, -2])") == [1, 2]
    probe.sandbox.close()
    assert container_id not in list_container_ids()


@in_docker
def test_a_missing_image_is_not_pulled(sandboxes):
    sandboxes.build_runner()
    with pytest.raises(SandboxError, match="never pulled"):
        ContainerRunner("wardstar-test-absent:none").check_available()


def test_unreachable_docker_engine_error_has_a_hint(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent")
    with pytest.raises(SandboxError, match="check that Docker runs"):
        ContainerRunner("any").check_available()

import json
import os
import subprocess
import time

import pytest

from support import requirements
from support.servers import find_free_port

PROJECT = "wardstar-test"
STUB_IMAGES = {"FHIR_IMAGE": "wardstar-stand-in:fhir", "MINIO_IMAGE": "wardstar-stand-in:minio"}


class Compose:
    """Runs docker-compose.yml with its own project name and port, so that a developer's deployment is unaffected."""

    def __init__(self):
        self.port = find_free_port()
        overrides = {"WARDSTAR_IMAGE": f"{PROJECT}:compose", "WARDSTAR_PORT": str(self.port), "OFFLINE": "1"}
        self.environment = STUB_IMAGES | os.environ | overrides

    def run_docker(self, *arguments, check=True):
        process = subprocess.run(
            [requirements.require_program("docker"), *map(str, arguments)],
            cwd=requirements.REPOSITORY_ROOT,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert not check or process.returncode == 0, process.stdout + process.stderr
        return process

    def __call__(self, *arguments, check=True):
        return self.run_docker("compose", "--project-name", PROJECT, *arguments, check=check)

    def start_services(self, *options):
        process = self("up", "--wait", "--wait-timeout", 300, *options, check=False)
        assert process.returncode == 0, process.stdout + process.stderr + self("logs").stdout

    def run_as_researcher(self, *arguments):
        return self("run", "--rm", "researcher", "wardstar", *arguments).stdout

    def run_as_steward(self, site, *arguments):
        return self("exec", site, "wardstar", "node", *arguments).stdout

    def inspect_containers(self):
        containers = json.loads(self.run_docker("inspect", *self("ps", "--all", "--quiet").stdout.split()).stdout)
        return {container["Config"]["Labels"]["com.docker.compose.service"]: container for container in containers}

    def wait_until(self, condition):
        deadline = time.monotonic() + 180
        while not condition():
            assert time.monotonic() < deadline, self("logs").stdout
            time.sleep(0.5)


@pytest.fixture(scope="module")
def compose():
    compose = Compose()
    if compose.run_docker("info", check=False).returncode:
        requirements.skip_or_fail("no Docker engine answers")
    images = [compose.environment[name] for name in STUB_IMAGES]
    if compose.run_docker("image", "inspect", *images, check=False).returncode:
        requirements.skip_or_fail(f"{' or '.join(images)} is absent; see tests/system/deploy/prepare")
    if not any((requirements.REPOSITORY_ROOT / "wheelhouse").glob("*.whl")):
        requirements.skip_or_fail("wheelhouse/ is empty; see tests/system/deploy/prepare")
    down_arguments = "--profile", "researcher", "down", "--volumes", "--remove-orphans"
    compose(*down_arguments)
    try:
        compose.start_services("--build")
        yield compose
    finally:
        compose(*down_arguments)

"""The compose files in deploy/docker and the offline bundle, used as docs/deploy.md describes."""

import json
import os
import secrets
import shutil
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest
import yaml

from support import requirements
from support.federation import build_mean_analysis
from support.servers import find_free_port
from wardstar.client.hub_client import Client

pytestmark = [pytest.mark.docker, pytest.mark.timeout(600)]

BASE_IMAGE = os.environ.get("BASE_IMAGE", "python:3.15-slim-bookworm")
POSTGRES_IMAGE = os.environ.get("POSTGRES_IMAGE", "wardstar-stand-in:postgres")


def run_command(*command, check=True, **options):
    process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    assert not check or process.returncode == 0, process.stdout + process.stderr
    return process


@pytest.fixture
def image():
    requirements.require_program("docker")
    return os.environ.get("WARDSTAR_TEST_IMAGE") or requirements.skip_or_fail("WARDSTAR_TEST_IMAGE is not set")


@contextmanager
def deploy_with_compose(party, directory, files, **variables):
    """Deploy `party` under a unique project name, so that a real deployment on this machine is unaffected."""
    name = f"wardstar-test-{secrets.token_hex(4)}"
    shutil.copytree(requirements.REPOSITORY_ROOT / "deploy/docker" / party, directory)
    variables |= {"COMPOSE_PROJECT_NAME": name, "WARDSTAR_VOLUME": name}
    for path, text in (files | {".env": "".join(f"{key}={value}\n" for key, value in variables.items())}).items():
        (directory / path).parent.mkdir(exist_ok=True)
        (directory / path).write_text(text)

    def run_compose(*arguments):
        process = run_command("docker", "compose", *arguments, cwd=directory, check=False)
        assert process.returncode == 0, (
            process.stdout + process.stderr + run_command("docker", "compose", "logs", cwd=directory).stdout
        )
        return process.stdout

    volumes = [name, f"{name}-database"]
    for volume in volumes:
        run_command("docker", "volume", "create", volume)
    try:
        run_compose("up", "--detach", "--wait", "--wait-timeout", "120")
        yield run_compose
    finally:
        run_compose("down")
        run_command("docker", "volume", "rm", *volumes)


def build_hub_settings(image):
    port = find_free_port()
    return {
        "WARDSTAR_IMAGE": image,
        "WARDSTAR_HUB_URL": f"https://127.0.0.1:{port}",
        "WARDSTAR_PUBLISH": f"127.0.0.1:{port}",
    }


def test_a_hub_on_sqlite_is_healthy_behind_a_proxy(image, tmp_path):
    settings = build_hub_settings(image)
    with deploy_with_compose("hub", tmp_path / "hub", {}, **settings, WARDSTAR_HUB_BEHIND_PROXY="true"):
        assert httpx.get(f"http://{settings['WARDSTAR_PUBLISH']}/readyz").status_code == 200


def test_a_hospital_joins_a_hub_on_postgres_and_keeps_its_ledger(image, tmp_path):
    settings = build_hub_settings(image) | {
        "COMPOSE_FILE": "compose.yaml:postgres.yaml",
        "POSTGRES_IMAGE": POSTGRES_IMAGE,
    }
    config = {"noise_by": "hub", "min_sites": 1, "datasets": {"heart": {"files": "/data/heart.csv", "patient": "row"}}}
    with deploy_with_compose("hub", tmp_path / "hub", {"database-password": secrets.token_hex(16)}, **settings) as hub:
        files = {
            "config/node.yaml": yaml.safe_dump(config),
            "config/invitation": hub("exec", "hub", "wardstar", "hub", "invite", "lyon"),
            "data/heart.csv": "age\n" + "40\n60\n" * 1000,
        }
        assert "hub.sqlite" not in hub("exec", "hub", "ls", "/state")
        client = Client(hub("exec", "hub", "wardstar", "hub", "token", "researcher"))
        with client, deploy_with_compose("node", tmp_path / "node", files, WARDSTAR_IMAGE=image) as node:
            steward = "exec", "node", "wardstar", "node"
            id = client.submit(build_mean_analysis()).id
            link = node(*steward, "steward", "dana").strip()
            assert "ok    sandbox" in node(*steward, "doctor")
            assert "password" in httpx.get(link).text
            node(*steward, "approve", id)
            assert client.wait(id).result["estimate"] == pytest.approx(50, abs=2)

            node("down", "--volumes")
            assert json.loads(node("run", "--rm", *steward[1:], "budget", "--json"))["spent"] > 0


def test_the_bundle_installs_with_no_network_and_no_root(image, tmp_path):
    if not any((wheels := requirements.REPOSITORY_ROOT / "wheelhouse").glob("pip-*.whl")):
        requirements.skip_or_fail("wheelhouse/ lacks pip; see tests/system/deploy/prepare")
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels), "PYTHON": sys._base_executable}
    archive = run_command(
        requirements.REPOSITORY_ROOT / "deploy/bundle/make",
        output_directory := tmp_path / "out",
        env=os.environ | offline,
    ).stdout.strip()
    assert archive.startswith(str(output_directory))
    script = """
        cd /bundle && sha256sum --check *.sha256 && tar -xf *.tar -C /tmp && cd /tmp/wardstar-*/
        ./install /bundle || echo "refused a directory in use"
        ./install /tmp/prefix
        /tmp/prefix/bin/pip check
        /tmp/prefix/bin/python -c 'import pg8000, wardstar_hub.server, wardstar_node.runtime.agent'
        /tmp/prefix/bin/wardstar simulate examples/mean_age.yaml --site examples/sites/berlin.csv \
            --site examples/sites/lyon.csv --json
        grep -h ExecStart /tmp/prefix/share/systemd/user/*
        echo >> helm/wardstar-node/values.yaml
        ./install /tmp/other || echo "refused a changed file"
    """
    options = "--rm", "--network", "none", "--user", "12345", "--env", "HOME=/tmp", "--env", "PIP_COMPILE=false"
    process = run_command(
        "docker", "run", *options, "--volume", f"{output_directory}:/bundle:ro", BASE_IMAGE, "sh", "-ec", script
    )
    assert '"completed"' in process.stdout and "ExecStart=/tmp/prefix/bin/wardstar" in process.stdout
    assert "is not a Wardstar installation" in process.stderr and "is damaged" in process.stderr
    assert process.stdout.count("refused") == 2

"""Real FHIR and S3 servers on loopback, which run for the duration of a `with` block."""

import gzip
import itertools
import json
import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import httpx

from support import requirements


def _iter_worker_ports():
    """Return ports below the ephemeral range and distinct per xdist worker, so that one stays free during a restart."""
    first = 10_000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw21")[2:]) % 22)
    return (first + (os.getpid() * 37 + step) % 1000 for step in itertools.count())


_PORTS = _iter_worker_ports()


def find_free_port():
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port := next(_PORTS)))
            return port


def load_synthea_patients(name="synthea-120"):
    with gzip.open(requirements.require_shared_path(f"data/fhir/{name}/Patient.ndjson.gz")) as lines:
        return [json.loads(line) for line in lines]


@dataclass
class Sekmet:
    url: str
    user: str = "test"
    password: str = "test-password"
    token: str = "test-token"
    client_id: str = "test-client"
    client_secret: str = "test-client-secret"

    @property
    def token_url(self):
        return self.url.removesuffix("/fhir") + "/auth/token"

    def load_resources(self, resources):
        """Store `resources` under their existing ids."""
        entries = [
            {"resource": item, "request": {"method": "PUT", "url": f"{item['resourceType']}/{item['id']}"}}
            for item in resources
        ]
        bundle = {"resourceType": "Bundle", "type": "transaction", "entry": entries}
        response = httpx.post(self.url, json=bundle, auth=(self.user, self.password), timeout=120, trust_env=False)
        assert response.status_code == 200, response.text


@dataclass
class Minio:
    url: str
    access_key: str = "test-access-key"
    secret_key: str = "test-secret-key"

    @cached_property
    def client(self):
        import boto3
        from botocore.config import Config

        session = boto3.Session(self.access_key, self.secret_key, region_name="us-east-1")
        return session.client("s3", endpoint_url=self.url, config=Config(proxies={}))

    def put(self, bucket, key, content):
        """Upload an object, creating its bucket if necessary."""
        try:
            self.client.put_object(Bucket=bucket, Key=key, Body=content)
        except self.client.exceptions.NoSuchBucket:
            self.client.create_bucket(Bucket=bucket)
            self.client.put_object(Bucket=bucket, Key=key, Body=content)


@contextmanager
def run_sekmet(tmp_dir, public_keys=None):
    """Run a Sekmet FHIR server. `public_keys` registers SMART clients, as a mapping from client id to PEM file."""
    port = find_free_port()
    server = Sekmet(f"http://127.0.0.1:{port}/fhir")
    directory = Path(tmp_dir) / f"sekmet-{port}"
    directory.mkdir(parents=True)
    settings = {
        "base_url": server.url,
        "host": "127.0.0.1",
        "port": port,
        "log_inbound": False,
        "simulator": {"enabled": False, "delay_seconds": 0},
        "validation": {"inbound": "off"},
        "server_auth": {
            "types": ["basic", "bearer", "smart"],
            "users": {server.user: server.password},
            "tokens": [server.token],
            "smart_clients": [
                {"client_id": server.client_id, "client_secret": server.client_secret},
                *({"client_id": name, "public_key_path": str(path)} for name, path in (public_keys or {}).items()),
            ],
        },
    }
    (directory / "settings.yaml").write_text(json.dumps(settings))
    command = [requirements.require_program("sekmet"), "serve", "--config", "settings.yaml"]
    with _run_server(command, directory, {}, f"{server.url}/metadata"):
        yield server


@contextmanager
def run_minio(tmp_dir):
    port = find_free_port()
    server = Minio(f"http://127.0.0.1:{port}")
    directory = Path(tmp_dir) / f"minio-{port}"
    directory.mkdir(parents=True)
    environment = {
        "HOME": str(directory),
        "MINIO_ROOT_USER": server.access_key,
        "MINIO_ROOT_PASSWORD": server.secret_key,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    command = [requirements.require_program("minio"), "server", "data", "--address", f"127.0.0.1:{port}"]
    with _run_server(command, directory, environment, f"{server.url}/minio/health/cluster"):
        yield server


@contextmanager
def _run_server(command, directory, environment, health_url):
    log = directory / "server.log"
    with log.open("wb") as output:
        process = subprocess.Popen(command, cwd=directory, env=os.environ | environment, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 60
        while not _is_healthy(health_url):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield
    finally:
        process.kill()
        process.wait()


def _is_healthy(url):
    try:
        return httpx.get(url, trust_env=False).status_code == 200
    except httpx.TransportError:
        return False

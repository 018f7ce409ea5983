"""Helm, a real API server without a kubelet, and a pod's containers as processes on loopback."""

import json
import os
import random
import re
import secrets
import ssl
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import yaml

from support import requirements
from support.network import PrivateCA
from support.servers import find_free_port

CHARTS = requirements.REPOSITORY_ROOT / "deploy/helm"
EGRESS_VALUES = {"egress": [{"to": [{"ipBlock": {"cidr": "192.0.2.0/24"}}], "ports": [{"port": 443}]}]}
NODE_VALUES = {"image": "wardstar:test", "config": {"noise_by": "sites"}, "networkPolicy": EGRESS_VALUES}
HUB_VALUES = {"image": "wardstar:test", "url": "https://hub.example"}
REPLICA_VALUES = HUB_VALUES | {
    "replicas": 2,
    "secrets": {"DATABASE_URL": {"name": "database", "key": "url"}},
    "settings": {"S3_BUCKET": "wardstar"},
    "networkPolicy": EGRESS_VALUES,
}
INGRESS_VALUES = {"tlsSecret": "tls", "ingress": {"enabled": True, "controller": "ingress-nginx"}}


def run_tool(program, *arguments, stdin="", config=os.devnull, check=True):
    command = [requirements.require_program(program), *map(str, arguments)]
    env = os.environ | {"KUBECONFIG": str(config)}
    process = subprocess.run(command, input=stdin, env=env, capture_output=True, text=True)
    assert (process.returncode == 0) == check, process.stdout + process.stderr
    return process.stdout if check else process.stderr


def run_helm(*arguments, chart, values, **options):
    return run_tool(
        "helm", *arguments, CHARTS / f"wardstar-{chart}", "--values", "-", stdin=json.dumps(values), **options
    )


def render_chart(chart, values):
    """Return the chart's rendered objects by kind."""
    objects = yaml.safe_load_all(run_helm("template", chart, chart=chart, values=values))
    return {manifest["kind"]: manifest for manifest in objects if manifest}


def get_pod_template(objects):
    return (objects.get("StatefulSet") or objects["Deployment"])["spec"]["template"]


def wait_until(condition, log):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline, log.read_text()[-4000:]
        time.sleep(0.1)


def is_responding(url, verify):
    try:
        return httpx.get(url, verify=verify, trust_env=False).status_code == 200
    except httpx.TransportError:
        return False


@contextmanager
def run_process(command, log, **options):
    with log.open("ab") as output, subprocess.Popen(command, stdout=output, stderr=output, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def run_api_server(directory):
    """Run etcd and kube-apiserver, and yield the path of an administrator's kubeconfig."""
    store, peer, port, token = find_free_port(), find_free_port(), find_free_port(), secrets.token_hex(16)
    store, peer, url = f"http://127.0.0.1:{store}", f"http://127.0.0.1:{peer}", f"https://127.0.0.1:{port}"
    ca = PrivateCA(directory / "ca")
    certificate, key = ca.issue_certificate()
    (directory / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    etcd_options = f"""--data-dir=etcd --listen-client-urls={store} --advertise-client-urls={store}
        --listen-peer-urls={peer}
        --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}"""
    server_options = f"""--etcd-servers={store} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
        --secure-port={port}
        --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/24 --allow-privileged
        --tls-cert-file={certificate} --tls-private-key-file={key} --token-auth-file=tokens --authorization-mode=RBAC
        --service-account-issuer={url} --service-account-key-file={certificate}
        --service-account-signing-key-file={key}"""
    config = {
        "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": str(ca.file)}}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin", "namespace": "wardstar"}}],
        "current-context": "test",
    }
    (directory / "kubeconfig").write_text(json.dumps(config))
    with (
        run_process(
            [requirements.require_program("etcd"), *etcd_options.split()], directory / "etcd.log", cwd=directory
        ),
        run_process(
            [requirements.require_program("kube-apiserver"), *server_options.split()],
            log := directory / "server.log",
            cwd=directory,
        ) as process,
    ):
        tls_context = ssl.create_default_context(cafile=ca.file)
        wait_until(lambda: process.poll() or is_responding(f"{url}/readyz", tls_context), log)
        assert process.poll() is None, log.read_text()
        yield directory / "kubeconfig"


def generate_pod_address():
    return "127." + ".".join(str(random.SystemRandom().randint(1, 254)) for _ in range(3))


def project_volume(directory, files):
    """Write `files` as the kubelet updates a ConfigMap or Secret volume, by switching one symlink atomically."""
    (version := directory / f"..{secrets.token_hex(4)}").mkdir(parents=True)
    for name, text in files.items():
        (version / name).write_text(text)
    (directory / "..next").symlink_to(version.name)
    (directory / "..next").replace(directory / "..data")
    for name in files:
        if not (directory / name).is_symlink():
            (directory / name).symlink_to(f"..data/{name}")


class Pod(ExitStack):
    """Runs a pod's rendered commands and environment, with its mounts under `root` and a loopback address."""

    def __init__(self, root, objects, secrets=None, address=None):
        super().__init__()
        self.root, self.address, self.log = root, address or generate_pod_address(), root / "log"
        self.spec = get_pod_template(objects)["spec"]
        (self.container,) = self.spec["containers"]
        self.mounts = {mount["name"]: mount["mountPath"] for mount in self.container["volumeMounts"]}
        self.mount_volumes(objects, secrets or {})

    def mount_volumes(self, objects, secrets):
        for volume in self.spec["volumes"]:
            (directory := Path(self.translate_paths(self.mounts[volume["name"]]))).mkdir(parents=True, exist_ok=True)
            match volume:
                case {"configMap": {"name": name}}:
                    assert name == objects["ConfigMap"]["metadata"]["name"]
                    project_volume(
                        directory,
                        {key: self.translate_paths(text) for key, text in objects["ConfigMap"]["data"].items()},
                    )
                case {"secret": {"secretName": name} as source}:
                    project_volume(directory, secrets.get(name, {}) if source.get("optional") else secrets[name])
                case {"projected": {"sources": sources}}:
                    items = [
                        (projection["secret"]["name"], item)
                        for projection in sources
                        for item in projection["secret"]["items"]
                    ]
                    project_volume(directory, {item["path"]: secrets[name][item["key"]] for name, item in items})

    def translate_paths(self, text):
        mounted = "|".join(self.mounts.values())
        return re.sub(rf"(?<![\w/])({mounted})\b", rf"{self.root}\1", text).replace("0.0.0.0", self.address)

    def build_environment(self, container):
        env = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "AWS_EC2_METADATA_DISABLED": "true"}
        env |= {"HOME": self.translate_paths("/state"), "TMPDIR": self.translate_paths("/tmp")}
        for variable in container.get("env", ()):
            is_address = variable.get("valueFrom") == {"fieldRef": {"fieldPath": "status.podIP"}}
            env[variable["name"]] = self.address if is_address else self.translate_paths(variable["value"])
        return env

    def execute_command(self, *command, container=None, check=True):
        env = self.build_environment(container or self.container)
        process = subprocess.run(list(map(self.translate_paths, command)), env=env, capture_output=True, text=True)
        assert not check or process.returncode == 0, process.stdout + process.stderr
        return process

    def start(self):
        for container in self.spec["initContainers"]:
            self.execute_command(*container["command"], container=container)
        command = list(map(self.translate_paths, self.container["command"]))
        self.process = self.enter_context(run_process(command, self.log, env=self.build_environment(self.container)))

    def stop(self):
        self.process.terminate()
        return self.process.wait(30)

    def get_port(self, name):
        return next(port["containerPort"] for port in self.container["ports"] if port["name"] == name)

    def run_probe(self, kind):
        assert self.process.poll() is None, self.log.read_text()
        probe = self.container[f"{kind}Probe"]
        if http_get := probe.get("httpGet"):
            # Like the kubelet, do not verify the certificate.
            return is_responding(
                f"{http_get['scheme'].lower()}://{self.address}:{self.get_port(http_get['port'])}{http_get['path']}",
                False,
            )
        return self.execute_command(*probe["exec"]["command"], check=False).returncode == 0

    def wait_ready(self):
        wait_until(lambda: self.run_probe("readiness"), self.log)
        assert self.run_probe("startup") and self.run_probe("liveness")

"""The network infrastructure between a hospital and a hub, as real programs on loopback."""

import os
import re
import socket
import subprocess
import time
from contextlib import contextmanager
from functools import cached_property

from support import requirements
from support.federation import ProcessFederation
from support.servers import find_free_port
from wardstar.client.hub_client import Client

KEY_TYPES = {"ec": ["ec", "-pkeyopt", "ec_paramgen_curve:P-256"], "rsa": ["rsa:2048"]}


class PrivateCA:
    def __init__(self, directory):
        directory.mkdir()
        self.directory = directory
        self.file, self._key = self._create_certificate(
            directory.name, "ec", "-addext", "keyUsage=critical,keyCertSign"
        )

    def issue_certificate(self, name="server", kind="ec", host="IP:127.0.0.1"):
        """Return the paths of a new certificate and its key. Existing files with this `name` are overwritten."""
        extensions = "-addext", f"subjectAltName={host}", "-addext", "basicConstraints=CA:FALSE"
        return self._create_certificate(name, kind, "-CA", self.file, "-CAkey", self._key, *extensions)

    def _create_certificate(self, name, kind, *options):
        certificate, key = self.directory / f"{name}.pem", self.directory / f"{name}.key"
        request = ["req", "-x509", "-noenc", "-days", "2", "-subj", f"/CN={name}", "-newkey", *KEY_TYPES[kind]]
        command = [requirements.require_program("openssl"), *request, "-out", certificate, "-keyout", key, *options]
        subprocess.run(command, check=True, capture_output=True)
        return certificate, key


class PrivateCaFederation(ProcessFederation):
    """A federation whose hub serves `url` with a certificate from a private CA."""

    def __init__(self, directory):
        super().__init__(directory)
        self.ca = PrivateCA(directory / "ca")
        self.certificate, self.certificate_key = self.ca.issue_certificate()

    @property
    def url(self):
        return f"https://127.0.0.1:{self.port}"

    @property
    def tls_options(self):
        return "--certificate", str(self.certificate), "--key", str(self.certificate_key)

    @cached_property
    def client(self):
        return Client(self.key, ca_file=self.ca.file)

    def start_hub(self, *options):
        super().start_hub(*options, "--url", self.url, *self.tls_options)

    def add_node(self, site, config):
        super().add_node(site, config | {"network": {"ca_file": str(self.ca.file)} | config.get("network", {})})


class ProxiedFederation(PrivateCaFederation):
    """A federation whose hub serves plain HTTP behind a proxy that terminates TLS on `front_port`."""

    tls_options = ("--behind-proxy",)

    def __init__(self, directory):
        super().__init__(directory)
        self.front_port = find_free_port()

    @property
    def url(self):
        return f"https://127.0.0.1:{self.front_port}"


@contextmanager
def run_documented_nginx(federation, omitted_directive=None):
    """Run nginx with the documented configuration for one hub, less `omitted_directive`, and yield its access log."""
    replacements = {
        "listen 443": f"listen 127.0.0.1:{federation.front_port}",
        "127.0.0.1:8443": f"127.0.0.1:{federation.port}",
        "/etc/ssl/hub/fullchain.pem": federation.certificate,
        "/etc/ssl/hub/key.pem": federation.certificate_key,
    }
    lines = read_documented_nginx_block("proxy_pass http://127.0.0.1", replacements).splitlines()
    block = "\n".join(line for line in lines if line.split()[:1] != [omitted_directive])
    with run_nginx(federation.directory / "nginx", block, federation.front_port) as log:
        yield log


def read_documented_nginx_block(marker, replacements):
    """Return the nginx block in docs/operations.md that contains `marker`, with `replacements` applied."""
    blocks = re.findall(
        r"```nginx\n(.*?)```", (requirements.REPOSITORY_ROOT / "docs/operations.md").read_text(), re.DOTALL
    )
    (block,) = [block for block in blocks if marker in block]
    for documented, actual in replacements.items():
        assert documented in block
        block = block.replace(documented, str(actual))
    return block


@contextmanager
def run_nginx(directory, block, port, connections=512):
    directory.mkdir(exist_ok=True)
    temp_paths = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (directory / "nginx.conf").write_text(
        f"daemon off; master_process off; pid pid; events {{ worker_connections {connections}; }} "
        f"http {{ access_log access.log; {temp_paths}\n{block}\n}}"
    )
    with _run_listener(
        [requirements.require_program("nginx"), "-p", directory, "-c", "nginx.conf", "-e", "stderr"], port
    ):
        yield directory / "access.log"


@contextmanager
def run_tinyproxy(directory, allowed_port):
    """Yield the proxy's URL, which includes a password, and the path of its log."""
    port, log, settings = find_free_port(), directory / "tinyproxy.log", directory / "tinyproxy.conf"
    settings.write_text(
        f'Listen 127.0.0.1\nPort {port}\nConnectPort {allowed_port}\nBasicAuth node sesame\nLogFile "{log}"\n'
        "LogLevel Connect\nMaxClients 100\nTimeout 600\n"
    )
    with _run_listener([requirements.require_program("tinyproxy"), "-d", "-c", settings], port):
        yield f"http://node:sesame@127.0.0.1:{port}", log


@contextmanager
def _run_listener(command, port):
    process = subprocess.Popen(list(map(os.fspath, command)))
    try:
        deadline = time.monotonic() + 30
        while not _is_port_open(port):
            assert process.poll() is None and time.monotonic() < deadline, f"{command[0]} did not start"
            time.sleep(0.02)
        yield
    finally:
        process.kill()
        process.wait()


def _is_port_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0

"""The deployment for load tests: a hub and any number of nodes."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from itertools import batched
from pathlib import Path

import psutil
import yaml
from harness.system import is_listening

from support.federation import APPROVE_ALL
from support.network import PrivateCA, read_documented_nginx_block, run_nginx
from support.postgres import run_postgres
from support.servers import find_free_port, run_minio
from wardstar.api.connection import HubCredentials
from wardstar.client.hub_client import Client
from wardstar.filesystem import write_atomically
from wardstar_cli.demo.processes import LocalFederation
from wardstar_cli.hub.local import open_accounts
from wardstar_node.admin.enrolment import join_hub
from wardstar_node.node import CONFIG_FILE

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
AGES = range(20, 40)
NODES_PER_PROCESS = 10
NODE_START_TIMEOUT_SECONDS = 300


class Cluster(LocalFederation):
    """One hub on SQLite or, if `is_replicated`, two replicas with PostgreSQL, MinIO and nginx."""

    def __init__(self, directory, is_replicated):
        super().__init__(directory)
        self.hub_names = ["hub", "hub2"] if is_replicated else ["hub"]
        self.port, self.ca = find_free_port(), PrivateCA(directory / "ca")
        self.sites = []

    def __enter__(self):
        with ExitStack() as stack:
            certificate, key = self.ca.issue_certificate()
            options = {"hub": ["--port", self.port, "--certificate", certificate, "--key", key]}
            if len(self.hub_names) > 1:
                options = self._start_shared_services(stack, certificate, key)
            stack.callback(super().__exit__)
            for hub in self.hub_names:
                self.start(hub, "hub", "serve", "--url", f"https://127.0.0.1:{self.port}", *map(str, options[hub]))
            self.wait_until(
                lambda: all("hub is serving" in self.get_log_path(hub).read_text() for hub in self.hub_names), "the hub"
            )
            self.key = self.issue_key("researcher", "researcher")
            self.client = stack.enter_context(Client(self.key, ca_file=self.ca.file))
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._exit_stack.close()

    def connect(self, key=None):
        """Return an HTTP client for the hub that authenticates with `key`, by default the researcher's."""
        return HubCredentials.from_key(key or self.key).connect(ca_file=self.ca.file)

    def add_nodes(self, count, port=None, niceness=0):
        """Start `count` nodes with identical patients, and wait until they are online.

        They connect to `port`, by default the hub's.
        """
        accounts = open_accounts(self.directory / "hub", f"https://127.0.0.1:{port or self.port}")
        (self.directory / "patients.csv").write_text("age\n" + "".join(f"{age}\n" for age in AGES))
        config = {
            "noise_by": "hub",
            "budget": {"epsilon": 1e8},
            "rules": [APPROVE_ALL],
            "network": {"ca_file": str(self.ca.file)},
            "datasets": {"patients": {"files": "../patients.csv", "patient": "row"}},
        }
        self.sites = [f"site-{index:03}" for index in range(count)]
        for site in self.sites:
            write_atomically(self.directory / site / CONFIG_FILE, [yaml.safe_dump(config).encode()])
            join_hub(self.directory / site, accounts.issue_token("benchmark", site, "invitation", 1).key, "benchmark")
        for index, sites in enumerate(batched(self.sites, NODES_PER_PROCESS, strict=False)):
            self.start_script(f"nodes-{index}", "node_pool.py", niceness, *(self.directory / site for site in sites))
        deadline = time.monotonic() + NODE_START_TIMEOUT_SECONDS
        while offline_sites := [site.name for site in self.client.sites() if not (site.online and site.datasets)]:
            assert time.monotonic() < deadline, f"{', '.join(offline_sites)} did not come online"
            time.sleep(0.5)

    def start_delay_proxy(self, delay_seconds):
        """Start a proxy to the hub that adds `delay_seconds` in each direction, and return its port."""
        port = find_free_port()
        self.start_script(f"delay-{delay_seconds}", "delay_proxy.py", port, self.port, delay_seconds)
        self.wait_until(lambda: is_listening(port), "the delay proxy")
        return port

    def start_script(self, process_name, script_name, *arguments):
        """Start a script from this directory as the process `process_name`."""
        with self.get_log_path(process_name).open("ab") as log_file:
            command = [sys.executable, SCRIPT_DIRECTORY / script_name, *map(str, arguments)]
            self.processes[process_name] = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file
            )

    def get_hub_mib(self):
        """Return the total resident memory of the hub processes in MiB."""
        return sum(psutil.Process(self.processes[hub].pid).memory_info().rss for hub in self.hub_names) / 2**20

    def get_cpu_seconds(self, role):
        """Return the total CPU time of the processes with `role`, which is "hub" or "nodes"."""
        processes = (process for name, process in self.processes.items() if name.startswith(role))
        return sum(sum(psutil.Process(process.pid).cpu_times()[:2]) for process in processes)

    def _start_shared_services(self, stack, certificate, key):
        """Start PostgreSQL, MinIO and nginx. Return each replica's command-line options."""
        postgres, s3 = stack.enter_context(run_postgres(fsync=True)), stack.enter_context(run_minio(self.directory))
        s3.client.create_bucket(Bucket="hub")
        os.environ.update(
            WARDSTAR_HUB_DATABASE_URL=postgres.create_database(),
            WARDSTAR_HUB_S3_BUCKET="hub",
            WARDSTAR_HUB_S3_ENDPOINT=s3.url,
            WARDSTAR_HUB_S3_ACCESS_KEY=s3.access_key,
            WARDSTAR_HUB_S3_SECRET_KEY=s3.secret_key,
        )
        ports = {hub: find_free_port() for hub in self.hub_names}
        upstreams = {f"10.0.0.1{number}:8443": f"127.0.0.1:{port}" for number, port in enumerate(ports.values(), 1)}
        replacements = upstreams | {
            "listen 443": f"listen 127.0.0.1:{self.port}",
            "/etc/ssl/hub/fullchain.pem": certificate,
            "/etc/ssl/hub/key.pem": key,
        }
        block = read_documented_nginx_block("upstream", replacements)
        stack.enter_context(run_nginx(self.directory / "nginx", block, self.port, connections=8192))
        return {hub: ["--behind-proxy", "--port", port] for hub, port in ports.items()}

"""A real hub and real nodes as subprocesses, with the client and commands that their users have."""

import os
import ssl
import subprocess
import sys
from contextlib import suppress
from functools import cached_property

import httpx
import yaml

from support.servers import find_free_port
from wardstar.api.connection import HubCredentials
from wardstar.client.hub_client import Client
from wardstar.errors import HubError
from wardstar_cli.demo.processes import LocalFederation
from wardstar_hub.address import Address
from wardstar_node.governance import policy
from wardstar_node.node import Node

PRIVATE = {"epsilon": 1, "delta": 1e-6}
APPROVE_ALL = {"people": ["researcher"], "methods": ["count", "mean", "totals"], "each": "100%", "total": "100%"}


def build_mean_analysis(column="age", bounds=(0, 100), **fields):
    variables = {column: {"range": list(bounds)}}
    return {"method": "mean", "variables": variables, "params": {"column": column}, "privacy": PRIVATE} | fields


def build_totals_analysis(column="age", privacy=PRIVATE, **params):
    return build_mean_analysis(column, method="totals", params={"column": column, **params}, privacy=privacy)


def build_script_analysis(source, **fields):
    return {"method": "star", "params": {"script": source}, **fields}


def run_cli(*arguments, check=True, env=None, cwd=None):
    command = [sys.executable, "-m", "wardstar_cli", *map(str, arguments)]
    completed = subprocess.run(
        command, capture_output=True, text=True, stdin=subprocess.DEVNULL, env=os.environ | (env or {}), cwd=cwd
    )
    assert not check or completed.returncode == 0, completed.stderr
    return completed


class ProcessFederation(LocalFederation):
    def __enter__(self):
        self.port = find_free_port()
        self.restart("hub")
        return self

    @cached_property
    def key(self):
        return self.issue_key("researcher", "researcher")

    @cached_property
    def client(self):
        return Client(self.key)

    @property
    def sites(self):
        return [party for party in self.processes if party != "hub"]

    def create_http_client(self, name="researcher", role="researcher"):
        """Return an httpx client that does not raise on an error status."""
        address = Address.read(self.directory / "hub")
        headers = (
            {"authorization": f"Bearer {HubCredentials.from_key(self.issue_key(name, role)).token}"} if role else {}
        )
        return httpx.Client(
            base_url=address.url,
            verify=ssl.create_default_context(cadata=address.authority),
            headers=headers,
            timeout=30,
        )

    def add_site(self, site, rows, header="id,age", **config):
        """Start a node whose dataset is a CSV file with `rows`."""
        path = self.directory / f"{site}.csv"
        path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")
        dataset = {"files": str(path), "patient": "id"}
        self.add_node(site, {"noise_by": "hub", "datasets": {"patients": dataset}} | config)

    def wait_until_online(self):
        def are_all_online():
            with suppress(HubError):  # nginx marks a restarted replica as down for several seconds.
                return set(self.sites) <= {site.name for site in self.client.sites() if site.online and site.datasets}

        self.wait_until(are_all_online, "the nodes")

    def update_config(self, site, **changes):
        path = self.directory / site / "node.yaml"
        temporary_path = path.with_suffix(".new")
        temporary_path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | changes))
        temporary_path.replace(path)

    def open_node(self, site):
        return Node(self.directory / site)

    def run_node_command(self, site, *arguments, check=True):
        return run_cli("node", *arguments, "--dir", self.directory / site, check=check)

    def wait_for_state(self, site, id, *states):
        request_repository = self.open_node(site).request_repository
        self.wait_until(
            lambda: (record := request_repository.get(id)) and record.state in states, f"{id} to be {states} at {site}"
        )
        return request_repository.get(id)

    def approve_request(self, id, sites=None):
        for site in sites or self.sites:
            if self.wait_for_state(site, id, "pending", "approved", "ready", "refused", "ended").state == "pending":
                policy.approve_request(self.open_node(site), id, "steward")

    def run(self, analysis):
        """Submit `analysis`, approve it at every site, and return its outcome whatever its status."""
        status = self.client.submit(analysis)
        self.approve_request(status.id, [site.name for site in status.sites])
        return self.client.wait(status.id)

    def kill(self, party):
        process = self.processes.pop(party)
        process.kill()
        process.wait()

    def restart(self, party):
        if party in self.processes:
            self.kill(party)
        if party != "hub":
            return self.start(party, "node", "serve")
        log = self.get_log_path("hub")
        start_count = log.read_text().count("hub is serving") if log.exists() else 0
        self.start_hub("--port", str(self.port))
        return self.wait_until(lambda: log.read_text().count("hub is serving") > start_count, "the hub")

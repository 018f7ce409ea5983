"""A hub and nodes as separate processes over TLS, with requests approved programmatically."""

import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

from wardstar import Client
from wardstar_cli.demo.processes import LocalFederation
from wardstar_node.governance import policy
from wardstar_node.node import Node


class BenchmarkFederation(LocalFederation):
    """A federation with one node for each site in `tables`.

    A site's value is a data frame with one row per patient, or a directory of FHIR files. `config` overrides each
    node's settings.
    """

    def __init__(self, directory, tables, **config):
        super().__init__(directory)
        self.data_paths = {
            site: table if isinstance(table, Path) else directory / f"{site}.csv" for site, table in tables.items()
        }
        self.config = {"noise_by": "hub", "allow_exact": True} | config
        for site, table in tables.items():
            if not isinstance(table, Path):
                table.to_csv(self.data_paths[site], index_label="id")

    def __enter__(self):
        try:
            self.start_hub()
            for site, file in self.data_paths.items():
                self.add_node(site, self.config | {"datasets": {"patients": {"files": str(file), "patient": "id"}}})
            self.key = self.issue_key("benchmark", "researcher")
            self.nodes = [Node(self.directory / site) for site in self.data_paths]
            self.client = Client(self.key)
            self.wait_until(lambda: all(site.datasets for site in self.client.sites()), "the nodes")
        except BaseException:
            super().__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.client.__exit__()
        super().__exit__()

    def run_cli(self, *arguments):
        """Run `wardstar` with `arguments` as the researcher, and return its standard output."""
        command, env = [sys.executable, "-m", "wardstar_cli", *arguments], os.environ | {"WARDSTAR_KEY": self.key}
        return subprocess.run(command, env=env, text=True, capture_output=True, check=True).stdout

    def approve_and_wait(self, analysis_id):
        """Approve the analysis at every node, wait for it to complete, and return its outcome."""
        for node in self.nodes:
            self.wait_until(lambda node=node: node.request_repository.get(analysis_id), "the request")
            policy.approve_request(node, analysis_id, "benchmark")
        outcome = self.client.wait(analysis_id)
        assert outcome.status == "completed", outcome.error
        return outcome

    @contextmanager
    def approve_automatically(self):
        """Approve every incoming request from a background thread."""

        def poll_and_approve():
            while not stop_event.wait(0.01):
                for node in self.nodes:
                    for request in node.request_repository.list_awaiting_decision():
                        policy.approve_request(node, request.id, "benchmark")

        stop_event = threading.Event()
        (thread := threading.Thread(target=poll_and_approve)).start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()

    def run_analysis(self, analysis):
        """Submit and approve `analysis`, and return its outcome."""
        return self.approve_and_wait(self.client.submit(analysis).id)

"""A hub and three nodes behind the fault-injecting proxy."""

import os
import resource
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

from support.fault_proxy import run_proxy
from support.invariant_checker import InvariantChecker
from support.network import ProxiedFederation
from support.recovery_workload import AGES, HUB_NOISE_SITES

PLUGIN_DIRECTORY = Path(__file__).parent / "recovery_plugin"


class FaultCluster(ProxiedFederation):
    def __enter__(self):
        self.checker = InvariantChecker(self)
        with ExitStack() as stack:
            path = os.pathsep.join([os.environ["PYTHONPATH"], str(PLUGIN_DIRECTORY)])
            stack.enter_context(mock.patch.dict(os.environ, PYTHONPATH=path))
            stack.enter_context(mock.patch("sys.path", [*sys.path, str(PLUGIN_DIRECTORY)]))
            self.proxy = stack.enter_context(run_proxy(self, self.checker))
            stack.callback(super().__exit__)
            super().__enter__()
            for site, ages in AGES.items():
                noise_by = "hub" if site in HUB_NOISE_SITES else "sites"
                self.add_site(site, enumerate(ages), noise_by=noise_by, allow_exact=True, budget={"epsilon": 1e8})
                self.proxy.sites_by_authorization[f"Bearer {self.open_node(site).credentials.access.token}"] = site
            self.wait_until_online()
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._exit_stack.close()

    def start_analysis(self, analysis, until_round=0):
        """Submit and approve `analysis`, wait until the hub has requested round `until_round`, and return its id."""
        status = self.client.submit(analysis)
        self.approve_request(status.id, [site.name for site in status.sites])
        self.wait_until(lambda: self.get_latest_round(status.id) >= until_round, f"round {until_round}")
        return status.id

    def run(self, analysis):
        """Run `analysis` and poll for its outcome, because the proxy does not forward event streams."""
        return self.wait_for_outcome(self.start_analysis(analysis))

    def get_latest_round(self, id):
        return max((request.round for request in list(self.checker.requests[id].values())), default=0)

    def wait_for_outcome(self, id):
        self.wait_until(lambda: not self.client.status(id).is_open, f"{id} to end")
        return self.client.result(id)

    @contextmanager
    def simulate_full_disk(self, party):
        """Make every file write of `party` fail, including its log, by setting RLIMIT_FSIZE to 0.

        This needs no root.
        """
        process = psutil.Process(self.processes[party].pid)
        original_limits = process.rlimit(resource.RLIMIT_FSIZE)
        process.rlimit(resource.RLIMIT_FSIZE, (0, original_limits[1]))
        try:
            yield
        finally:
            for target in [process, *process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    soft, hard = target.rlimit(resource.RLIMIT_FSIZE)
                    target.rlimit(resource.RLIMIT_FSIZE, (soft or hard, hard))

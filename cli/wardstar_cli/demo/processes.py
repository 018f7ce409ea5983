"""A hub and its nodes, run as local subprocesses on the loopback interface."""

import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import yaml

from wardstar.errors import WardstarError
from wardstar.filesystem import write_atomically
from wardstar_cli.hub.local import open_accounts
from wardstar_hub import address
from wardstar_node.admin.enrolment import join_hub
from wardstar_node.node import CONFIG_FILE

WAIT_TIMEOUT_SECONDS = 60


class LocalFederation:
    """A context manager for hub and node subprocesses, each with a subdirectory of `directory`.

    It stops them on exit.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.processes: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes.values():
            process.terminate()
        for process in self.processes.values():
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()

    def start_hub(self, *options: str) -> None:
        """Start the hub, and wait until it publishes its address. Without `options`, it listens on any free port."""
        self.start("hub", "hub", "serve", *(options or ("--port", "0")))
        self.wait_until((self.directory / "hub" / address.ADDRESS_FILE).exists, "the hub")

    def add_node(self, site: str, config: Mapping[str, Any]) -> None:
        """Write `config` for `site`, enrol the site with the hub, and start its node."""
        write_atomically(self.directory / site / CONFIG_FILE, [yaml.safe_dump(dict(config), sort_keys=False).encode()])
        join_hub(self.directory / site, self.issue_key(site, "invitation"), "demo")
        self.start(site, "node", "serve")

    def issue_key(self, name: str, role: str) -> str:
        """Return a new key for `name` with `role`, valid for 30 days."""
        return open_accounts(self.directory / "hub").issue_token("demo", name, role, days=30).key

    def start(self, party: str, *arguments: str) -> None:
        """Run `wardstar` with `arguments` in the background, using the directory and log file of `party`."""
        command = [sys.executable, "-m", "wardstar_cli", *arguments, "--dir", str(self.directory / party)]
        with self.get_log_path(party).open("ab") as log:
            self.processes[party] = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def get_log_path(self, party: str) -> Path:
        """Return the path of the file that receives the output of `party`."""
        return self.directory / f"{party}.log"

    def wait_until(self, condition: Callable[[], object], description: str) -> None:
        """Poll until `condition` is true.

        Raise WardstarError, naming `description`, on timeout or if a process exits.
        """
        deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
        while not condition():
            for party, process in self.processes.items():
                if process.poll() is not None:
                    raise WardstarError(
                        f"{party} stopped while waiting for {description}:\n{self.get_log_path(party).read_text()}"
                    )
            if time.monotonic() > deadline:
                raise WardstarError(f"timed out after {WAIT_TIMEOUT_SECONDS} seconds waiting for {description}")
            time.sleep(0.02)

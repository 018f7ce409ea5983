"""The code of release 0.1.0, installed from the repository's history and run as hub and node processes."""

import io
import os
import site
import subprocess
import sysconfig
import tarfile
import tomllib
import venv
from pathlib import Path

import yaml

from support.federation import ProcessFederation
from support.requirements import REPOSITORY_ROOT, require_program, skip_or_fail

RELEASE_COMMIT = "6d957b0"

_APPROVAL_SCRIPT = """
import pathlib, sys
from wardstar_node import node, policy

for id in sys.argv[2:]:
    policy.approve(node.Node(pathlib.Path(sys.argv[1])), id, "steward")
"""
"""Uses the names of 0.1.0. Its `node approve` would need one process for each analysis."""


def install_release(directory):
    """Install the release in a new virtual environment that shares this one's libraries, and return its interpreter.

    PYTHONPATH would not do: a sandbox does not inherit it, and would import the current code.
    """
    command = [require_program("git"), "-C", REPOSITORY_ROOT, "archive", RELEASE_COMMIT]
    if (archived := subprocess.run(command, capture_output=True)).returncode:
        skip_or_fail(f"cannot read commit {RELEASE_COMMIT}; try `git fetch --unshallow`: {archived.stderr.decode()}")
    source, environment = directory / "source", directory / "environment"
    with tarfile.open(fileobj=io.BytesIO(archived.stdout)) as archive:
        archive.extractall(source, filter="data")
    pyproject = tomllib.loads((source / "pyproject.toml").read_text())

    venv.create(environment, symlinks=True)
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
    packages = pyproject["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    import_paths = [*(str((source / package).parent) for package in packages), *site.getsitepackages()]
    (site_packages / "wardstar.pth").write_text("\n".join(import_paths))

    # This distribution precedes the current one on the import path, so its entry points take precedence.
    version, methods = pyproject["project"]["version"], pyproject["project"]["entry-points"]["wardstar.methods"]
    (dist_info := site_packages / f"wardstar-{version}.dist-info").mkdir()
    (dist_info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: wardstar\nVersion: {version}\n")
    entry_points = [f"{name} = {target}" for name, target in methods.items()]
    (dist_info / "entry_points.txt").write_text("\n".join(["[wardstar.methods]", *entry_points]))
    return environment / "bin/python"


class ReleasedFederation(ProcessFederation):
    """A federation in which each party runs the release until its name is added to `upgraded_parties`.

    Enrolment and approval also use the release, so that the current code writes nothing before the upgrade.
    """

    def __init__(self, directory, release_python):
        super().__init__(directory)
        self.upgraded_parties = set()
        self._release_python = release_python
        # PYTHONPATH holds the tests' plug-in, which is written for the current code.
        self._environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def start(self, party, *arguments):
        if party in self.upgraded_parties:
            super().start(party, *arguments)
            return
        command = [self._release_python, "-m", "wardstar_cli", *arguments, "--dir", self.directory / party]
        with self.get_log_path(party).open("ab") as log:
            self.processes[party] = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=self._environment
            )

    def stop(self, party):
        """Stop `party` with SIGTERM, as a service manager does."""
        self.processes[party].terminate()
        self.processes[party].wait(60)
        del self.processes[party]

    def issue_key(self, name, role):
        return self._run_release_command("hub", "hub", "token", name, "--role", role)

    def add_node(self, site, config):
        (self.directory / site).mkdir(0o700)
        (self.directory / site / "node.yaml").write_text(yaml.safe_dump(config))
        self._run_release_command(site, "node", "join", self._run_release_command("hub", "hub", "invite", site))
        self.start(site, "node", "serve")

    def approve_with_release(self, site, analysis_ids):
        self._run_release_python("-c", _APPROVAL_SCRIPT, self.directory / site, *analysis_ids)

    def _run_release_command(self, party, *arguments):
        return self._run_release_python("-m", "wardstar_cli", *arguments, "--dir", self.directory / party)

    def _run_release_python(self, *arguments):
        completed = subprocess.run(
            [self._release_python, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            env=self._environment,
        )
        assert completed.returncode == 0, completed.stderr
        return completed.stdout.strip()

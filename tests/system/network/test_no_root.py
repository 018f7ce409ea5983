import os
import pwd
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from support.federation import ProcessFederation
from support.recovery_workload import AGES, HUB_NOISE_SITES, build_stateful_script_task


class UnprivilegedFederation(ProcessFederation):
    user = pwd.getpwnam("nobody") if os.geteuid() == 0 else pwd.getpwuid(os.geteuid())
    account = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []} if os.geteuid() == 0 else {}

    def build_command(self, party, *arguments):
        for path in (self.directory, *self.directory.rglob("*")):
            os.chown(path, self.user.pw_uid, -1)
        return [sys.executable, "-m", "wardstar_cli", *arguments, "--dir", self.directory / party]

    def start(self, party, *arguments):
        with self.get_log_path(party).open("ab") as log:
            command = self.build_command(party, *arguments)
            self.processes[party] = subprocess.Popen(command, stdout=log, stderr=log, cwd="/", **self.account)


def test_hub_nodes_and_sandboxes_run_without_root():
    try:
        subprocess.run(
            [sys.executable, "-c", "import wardstar_cli"], check=True, cwd="/", **UnprivilegedFederation.account
        )
    except PermissionError, subprocess.CalledProcessError:
        pytest.skip("only root can run this interpreter")
    # `tmp_path` is unusable here, because only their owner can enter its parent directories.
    with tempfile.TemporaryDirectory() as directory, UnprivilegedFederation(Path(directory)) as federation:
        for site in HUB_NOISE_SITES:
            federation.add_site(site, enumerate(AGES[site]), allow_exact=True)
        federation.wait_until_online()
        task = build_stateful_script_task(HUB_NOISE_SITES, private=False, rounds=2, pause=0)
        assert task.is_correct(federation.run(task.analysis).result)
        assert all(psutil.Process(process.pid).uids().effective for process in federation.processes.values())
        command = federation.build_command("berlin", "node", "doctor")
        assert b"user: not root" in subprocess.check_output(command, cwd="/", **federation.account)

"""The systemd units: verification by systemd, and their commands under the units' system call filters."""

import configparser
import os
import shlex
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from support import requirements
from support.federation import run_cli
from support.kubernetes import run_process, wait_until
from support.servers import find_free_port

UNITS = requirements.REPOSITORY_ROOT / "deploy/systemd"
UNIT_NAMES = ["wardstar-hub.service", "wardstar-node.service", "user/wardstar-node.service"]


def run_systemd_analyze(*arguments, **options):
    command = [requirements.require_program("systemd-analyze"), *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def render_unit(name, root):
    text = (UNITS / name).read_text().replace("/opt/wardstar/bin", str(Path(sys.executable).parent))
    return text.replace("/var/lib/", f"{root}/").replace("/etc/wardstar", str(root))


@cache
def expand_syscall_group(name):
    if not name.startswith("@"):
        return {name}
    members = (line.strip() for line in run_systemd_analyze("syscall-filter", name).stdout.splitlines()[1:])
    return {call for member in members if member and member[0] != "#" for call in expand_syscall_group(member)}


class Service:
    def __init__(self, name, root):
        unit = configparser.ConfigParser(interpolation=None)
        unit.read_string(render_unit(name, root))
        self.settings, self.log = unit["Service"], root / f"{name}.log"
        self.environment = os.environ | dict([self.settings["Environment"].split("=")])
        self.allowed_syscalls = {
            call for name in self.settings["SystemCallFilter"].split() for call in expand_syscall_group(name)
        }

    def build_filtered_command(self, *command):
        return [
            sys.executable,
            "-P",
            Path(__file__).with_name("seccomp_exec.py"),
            ",".join(self.allowed_syscalls),
            *command,
        ]

    def start(self, **variables):
        command = self.build_filtered_command(*shlex.split(self.settings["ExecStart"]))
        return run_process(command, self.log, env=self.environment | variables)

    def run(self, *arguments):
        command = self.build_filtered_command(sys.executable, *arguments)
        return subprocess.run(command, env=self.environment, capture_output=True, text=True)

    def wait_for_log(self, text):
        wait_until(lambda: text in self.log.read_text(), self.log)


@pytest.mark.parametrize("name", UNIT_NAMES)
def test_systemd_verifies_unit(tmp_path, name):
    (unit := tmp_path / Path(name).name).write_text(render_unit(name, "/var/lib"))
    scope = "--user" if name.startswith("user/") else "--system"
    completed = run_systemd_analyze("verify", scope, unit, env=os.environ | {"XDG_RUNTIME_DIR": str(tmp_path)})
    assert (completed.returncode, completed.stdout) == (0, "")
    assert "\nKillMode=mixed\n" in unit.read_text()


def test_hub_node_and_sandbox_work_under_the_filter(tmp_path):
    hub, node = (Service(name, tmp_path) for name in UNIT_NAMES[:2])
    with hub.start(WARDSTAR_HUB_PORT=str(find_free_port())) as process:
        hub.wait_for_log("hub is serving")
        reload = shlex.split(hub.settings["ExecReload"].replace("$$", "$"))
        subprocess.run(reload, env={"MAINPID": str(process.pid)}, check=True)
        hub.wait_for_log("certificate renewed")

        (tmp_path / "invitation").write_text(run_cli("hub", "invite", "lyon", env=hub.environment).stdout)
        (node_directory := tmp_path / "wardstar-node").mkdir()
        (node_directory / "patients.csv").write_text("age\n40\n")
        (node_directory / "node.yaml").write_text(
            "{noise_by: hub, datasets: {patients: {files: patients.csv, patient: row}}}"
        )
        with node.start():
            node.wait_for_log("connected to the hub")
            doctor = node.run("-m", "wardstar_cli", "node", "doctor")
            assert doctor.returncode == 0 and "ok    sandbox" in doctor.stdout, doctor.stdout + doctor.stderr


def test_the_sandbox_needs_what_the_units_add_to_the_usual_filter(tmp_path):
    node = Service(UNIT_NAMES[1], tmp_path)
    node.allowed_syscalls -= {"landlock_create_ruleset"}
    completed = node.run("-c", "from wardstar.sandbox.process import ProcessRunner; ProcessRunner().check_available()")
    assert "Landlock is not available" in completed.stderr

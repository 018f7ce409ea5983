"""End-to-end tests of the operator's, steward's and researcher's commands."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support import requirements
from support.federation import run_cli

EXAMPLES = requirements.REPOSITORY_ROOT / "examples"
SITE_OPTIONS = [part for site in sorted(EXAMPLES.glob("sites/*.csv")) for part in ("--site", site)]


def start_in_terminal(*arguments):
    master_fd, slave_fd = pty.openpty()
    command = [sys.executable, "-m", "wardstar_cli", *map(str, arguments)]
    process = subprocess.Popen(
        command, stdin=slave_fd, stdout=slave_fd, stderr=slave_fd, env=os.environ | {"TERM": "xterm"}
    )
    os.close(slave_fd)
    return process, os.fdopen(master_fd, "r+b", buffering=0)


def read_until(terminal, text):
    output = b""
    while text.encode() not in output:
        output += terminal.read(4096)
    return output.decode(errors="replace")


def test_workflow_from_invitation_to_result(federation, tmp_path):
    for site in ("berlin", "lyon"):
        invitation = run_cli("hub", "invite", site, "--dir", tmp_path / "hub").stdout.strip()
        assert "--noise-by" in federation.run_node_command(site, "join", invitation, check=False).stderr
        join_process, terminal = start_in_terminal("node", "join", invitation, "--dir", tmp_path / site)
        with join_process, terminal:
            read_until(terminal, "hub or sites")
            terminal.write(b"hub\n")
            read_until(terminal, f"as {site}.")
        config = tmp_path / site / "node.yaml"
        dataset = f"datasets:\n  patients: {{files: {EXAMPLES}/sites/{site}.csv, patient: id}}\n"
        config.write_text(config.read_text().replace("datasets:\n", dataset))
        federation.restart(site)
    federation.wait_until_online()

    assert "not logged in" in run_cli("sites", check=False).stderr
    run_cli("login", run_cli("hub", "token", "researcher", "--dir", tmp_path / "hub").stdout)
    assert re.search(r"lyon +online +patients \(files\) +hub +no", run_cli("sites").stdout)
    assert re.search(r"mean +column", run_cli("methods").stdout)

    run_process, terminal = start_in_terminal("run", EXAMPLES / "mean_age.yaml", "--out", tmp_path / "out")
    with run_process, terminal:
        analysis_id = re.search(r"Analysis (\w+)", read_until(terminal, "lyon: waiting for its steward"))[1]
        federation.run_node_command("berlin", "approve", analysis_id[:6])
        read_until(terminal, "berlin: ready")
        assert run_cli("result", analysis_id, check=False).returncode == 1
        assert not federation.open_node("berlin").ledger.spent, "nothing runs until every steward has approved"
        assert "1.6% reserved" in federation.run_node_command("berlin", "budget").stdout
        federation.run_node_command("lyon", "approve", analysis_id)
        read_until(terminal, "95% interval")
        assert run_process.wait() == 0
    outcome = json.loads(run_cli("result", analysis_id, "--json").stdout)
    assert outcome.items() < json.loads((tmp_path / "out/outcome.json").read_text()).items()
    assert outcome.keys() >= {"status", "method", "sites", "rounds", "privacy", "warnings", "result"}

    rejected_id = run_cli("run", EXAMPLES / "mean_age.yaml", "--detach").stdout.strip()
    federation.wait_for_state("lyon", rejected_id, "pending")
    federation.run_node_command("lyon", "reject", rejected_id)
    assert "lyon: its steward rejected" in run_cli("result", rejected_id, "--wait", check=False).stderr

    federation.kill("lyon")
    waiting_id = run_cli("run", EXAMPLES / "mean_age.yaml", "--detach").stdout.strip()
    federation.approve_request(waiting_id, ["berlin"])
    federation.wait_until(
        lambda: re.search(r"lyon +offline", run_cli("status", waiting_id).stdout), "lyon to be missed"
    )
    run_cli("cancel", waiting_id)
    federation.wait_for_state("berlin", waiting_id, "ended")
    assert "1.6% spent, 0.0% reserved" in federation.run_node_command("berlin", "budget").stdout
    assert re.findall(r"\w+$", run_cli("status").stdout, re.M) == ["STATUS", "cancelled", "rejected", "completed"]


@pytest.mark.parametrize("example", ["mean_age.yaml", "count_patients.py"])
def test_examples_complete_in_simulation(example):
    outcome = json.loads(run_cli("simulate", EXAMPLES / example, *SITE_OPTIONS, "--json").stdout)
    assert (outcome["status"], outcome["sites"]) == ("completed", ["berlin", "lyon", "porto"])


def test_an_error_is_one_message_and_no_traceback(tmp_path):
    (tmp_path / "count.yaml").write_text("method: count\n")
    completed = run_cli("simulate", tmp_path / "count.yaml", *SITE_OPTIONS, check=False)
    assert (completed.returncode, completed.stdout, len(completed.stderr.splitlines())) == (1, "", 1)
    assert "privacy: is missing. Write `privacy: {epsilon" in completed.stderr


def test_demo_is_near_the_true_mean_and_cleans_up(tmp_path):
    (scratch := tmp_path / "tmp").mkdir()
    output = run_cli("demo", env={"TMPDIR": str(scratch)}).stdout
    private_mean, true_mean = (float(re.search(rf"{label}: ([\d.]+)", output)[1]) for label in ("mean", "knows"))
    assert abs(private_mean - true_mean) < 1
    assert "berlin 1.6%, lyon 1.6%, porto 1.6%" in output
    assert not any(scratch.iterdir())
    assert not Path(os.environ["WARDSTAR_HOME"]).exists()


def test_demo_keep_runs_its_printed_commands_until_terminated():
    command = [sys.executable, "-m", "wardstar_cli", "demo", "--keep"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as demo:
        try:
            suggested_commands = re.findall(
                r"^  wardstar (.*)", read_until(demo.stdout, "hub token demo --json --dir /"), re.M
            )
            children = psutil.Process(demo.pid).children()
            assert "95% interval" in "".join(run_cli(*line.split()).stdout for line in suggested_commands)
        finally:
            demo.send_signal(signal.SIGTERM)
    assert len(children) == 4
    assert not any(child.is_running() for child in children)

import json
import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.fault_cluster import FaultCluster
from support.federation import run_cli
from support.recovery_workload import HUB_NOISE_SITES, LOW_NOISE_PRIVACY, build_totals_task
from wardstar.errors import WardstarError
from wardstar_cli.archive import create_backup, restore_backup
from wardstar_hub.store import database as hub_database
from wardstar_node.store import database

SHORT_TASK = build_totals_task(HUB_NOISE_SITES, LOW_NOISE_PRIVACY, 2)
LONG_TASK = build_totals_task(HUB_NOISE_SITES, LOW_NOISE_PRIVACY, 20, pause=0.1)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with FaultCluster(tmp_path_factory.mktemp("backups")) as cluster:
        yield cluster


def run_budget_command(cluster, site, *options):
    return json.loads(cluster.run_node_command(site, "budget", "--json", *options).stdout)


def get_spent(cluster, site):
    return cluster.open_node(site).ledger.spent


def test_a_restored_node_runs_nothing_until_it_is_settled(cluster, tmp_path):
    archive = tmp_path / "node.tar.gz"
    cluster.run(SHORT_TASK.analysis)
    cluster.run_node_command("berlin", "backup", archive)
    assert archive.stat().st_mode & 0o077 == 0
    cluster.run(SHORT_TASK.analysis)
    cluster.kill("berlin")
    before, share = get_spent(cluster, "berlin"), run_budget_command(cluster, "berlin")["spent"]
    cluster.run_node_command("berlin", "audit", "--export", export := tmp_path / "audit.jsonl")
    exported = export.read_bytes()
    assert "first move ledger.sqlite" in cluster.run_node_command("berlin", "restore", archive, check=False).stderr
    shutil.rmtree(cluster.directory / "berlin")
    cluster.run_node_command("berlin", "restore", archive)
    assert 0 < get_spent(cluster, "berlin") < before
    refusal = cluster.run_node_command("berlin", "audit", "--export", export, check=False).stderr
    assert f"{share:.2%} of the budget had been spent" in refusal and export.read_bytes() == exported

    rule = {"people": ["researcher"], "methods": ["relay"], "each": "100%", "total": "100%"}
    cluster.update_config("berlin", rules=[rule])
    cluster.restart("berlin")
    refused = cluster.wait_for_outcome(cluster.client.submit(SHORT_TASK.analysis).id)
    assert refused.error.startswith("berlin: its ledger was restored from a backup")
    assert not cluster.checker.answers["berlin", refused.id]
    cluster.update_config("berlin", rules=[])
    assert "FAIL  ledger" in cluster.run_node_command("berlin", "doctor", check=False).stdout

    settled = run_budget_command(cluster, "berlin", "--settle", "0%")
    assert not settled["unsettled"] and settled["spent"] >= share * (1 - 1e-9)
    assert run_budget_command(cluster, "berlin", "--settle", "10%")["spent"] == pytest.approx(0.1)
    charged = sum(use["spent"] for use in settled["uses"])
    assert f"{0.1 - charged:.1%} was added after a restore" in cluster.run_node_command("berlin", "budget").stdout
    assert SHORT_TASK.is_correct(cluster.run(SHORT_TASK.analysis).result)
    assert "unbroken" in cluster.run_node_command("berlin", "audit", "--verify").stdout


def test_ledger_rolled_back_by_file_copy_restores_no_budget(cluster, tmp_path):
    id = cluster.start_analysis(LONG_TASK.analysis, until_round=2)
    cluster.kill("lyon")
    # Copy in a subprocess: closing a ledger file here would release this process's POSIX locks on it, and SQLite's
    # memory mapping would then fault.
    subprocess.run(["cp", "-a", cluster.directory / "lyon", tmp_path / "copy"], check=True)
    cluster.restart("lyon")
    cluster.run(SHORT_TASK.analysis)
    assert cluster.wait_for_outcome(id).status == "completed"
    running_id = cluster.start_analysis(LONG_TASK.analysis, until_round=2)
    cluster.kill("lyon")
    before = get_spent(cluster, "lyon")
    shutil.rmtree(cluster.directory / "lyon")
    subprocess.run(["cp", "-a", tmp_path / "copy", cluster.directory / "lyon"], check=True)
    assert get_spent(cluster, "lyon") < before

    cluster.restart("lyon")
    assert cluster.wait_for_outcome(running_id).error.startswith("lyon: it no longer holds its answer")
    assert get_spent(cluster, "lyon") >= before
    assert "older than its last checkpoint" in cluster.get_log_path("lyon").read_text()
    assert not cluster.checker.violations


def test_a_restored_hub_keeps_results_and_draws_no_noise_twice(cluster, tmp_path):
    archive, directory = tmp_path / "hub.tar.gz", cluster.directory / "hub"
    finished = cluster.run(SHORT_TASK.analysis)
    id = cluster.start_analysis(
        build_totals_task(HUB_NOISE_SITES, LOW_NOISE_PRIVACY, 1000, pause=0.1).analysis, until_round=2
    )
    run_cli("hub", "backup", archive, "--dir", directory)
    backup_round = cluster.get_latest_round(id)
    cluster.wait_until(lambda: cluster.get_latest_round(id) > backup_round + 1, "releases that the backup lacks")
    cluster.kill("hub")
    request_digests = set(cluster.checker.requests[id])
    shutil.rmtree(directory)
    assert "the backup of a hub" in cluster.run_node_command("nowhere", "restore", archive, check=False).stderr
    run_cli("hub", "restore", archive, "--dir", directory)
    cluster.restart("hub")

    outcome = cluster.client.result(id)
    assert outcome.status == "failed" and "restored from a backup" in outcome.error
    assert cluster.client.result(finished.id) == finished
    cluster.wait_for_state("berlin", id, "ended")
    assert SHORT_TASK.is_correct(cluster.run(SHORT_TASK.analysis).result)
    assert set(cluster.checker.requests[id]) == request_digests and not cluster.checker.violations
    assert "unbroken" in run_cli("hub", "audit", "--verify", "--dir", directory).stdout


def test_hub_with_a_generated_ca_is_trusted_after_a_restore(federation, tmp_path):
    directory, before = federation.directory / "hub", federation.client.methods()
    run_cli("hub", "backup", tmp_path / "hub.tar.gz", "--dir", directory)
    federation.kill("hub")
    shutil.rmtree(directory)
    run_cli("hub", "restore", tmp_path / "hub.tar.gz", "--dir", directory)
    federation.restart("hub")
    assert federation.client.methods() == before


def test_site_that_rejoins_with_an_empty_directory_must_settle(cluster):
    cluster.kill("porto")
    shutil.rmtree(cluster.directory / "porto")
    options = "--noise-by", "sites", "--ca-file", cluster.ca.file
    assert (
        "has had a ledger before"
        in cluster.run_node_command("porto", "join", cluster.issue_key("porto", "invitation"), *options).stdout
    )
    assert run_budget_command(cluster, "porto")["unsettled"]


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """A backup of a directory whose configuration is a symlink, as Kubernetes mounts it."""
    directory = tmp_path_factory.mktemp("archived")
    (directory / database.DATABASE_FILE).touch()
    database.Database(directory)
    (directory / "mounted").write_text("".join(map(str, range(3000))))
    (directory / "node.yaml").symlink_to("mounted")
    create_backup(directory, database.DATABASE_FILE, ["node.yaml"], directory / "archive")
    return directory / "archive"


def restore_and_read(archive, directory):
    with restore_backup(archive, directory, database.DATABASE_FILE):
        pass
    return (directory / "node.yaml").read_text(), (directory / database.DATABASE_FILE).read_bytes()


def test_backup_follows_a_symlink(archive, tmp_path):
    assert restore_and_read(archive, tmp_path)[0] == (archive.parent / "mounted").read_text()


def test_restore_refuses_to_overwrite_a_leftover_wal_file(archive, tmp_path):
    (tmp_path / f"{database.DATABASE_FILE}-wal").write_text("the latest charges")
    with pytest.raises(WardstarError, match=r"first move ledger\.sqlite-wal"):
        restore_and_read(archive, tmp_path)


@given(position_fraction=st.floats(0.05, 0.999), is_truncated=st.booleans())
def test_a_damaged_archive_restores_nothing(archive, tmp_path_factory, position_fraction, is_truncated):
    directory, content = tmp_path_factory.mktemp("damaged"), bytearray(archive.read_bytes())
    position = int(position_fraction * len(content))
    content[position] ^= 0xFF
    (directory / "archive").write_bytes(content[:position] if is_truncated else content)
    with pytest.raises(WardstarError, match="is damaged"):
        restore_and_read(directory / "archive", directory / "node")
    assert [path.name for path in (directory / "node").iterdir()] == ["lock"]


@pytest.mark.parametrize(
    "file, store",
    [(database.DATABASE_FILE, database.Database), (hub_database.SQLITE_FILE, hub_database.SqliteDatabase)],
)
def test_a_damaged_database_points_to_restore(file, store, tmp_path):
    (tmp_path / file).write_text("not a database" * 100)
    with pytest.raises(WardstarError, match=r"cannot open .* restore`"):
        store(tmp_path)

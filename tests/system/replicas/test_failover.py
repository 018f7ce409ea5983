"""Two replicas behind nginx. An invariant checker in front of nginx sees every round message and response."""

import json
import os
import re
import signal
import ssl
from contextlib import ExitStack, contextmanager
from unittest import mock

import httpx
import pytest
from sqlalchemy import select
from sqlalchemy.exc import OperationalError

from support.fault_cluster import FaultCluster
from support.federation import build_script_analysis
from support.network import read_documented_nginx_block, run_nginx
from support.postgres import PASSWORD
from support.recovery_workload import (
    AGES,
    HUB_NOISE_SITES,
    LOW_NOISE_PRIVACY,
    build_stateful_script_task,
    build_totals_task,
)
from support.servers import find_free_port
from wardstar.api.connection import HubCredentials
from wardstar_cli.hub.local import open_database
from wardstar_hub.store import audit
from wardstar_hub.store.leases import MAX_TAKEOVERS, LeaseRepository
from wardstar_hub.store.schema import analyses

ALL_SITES = list(AGES)
REPLICAS = ("hub", "hub2")

RUN_COUNTER_SCRIPT = """
import os, pathlib
from flame.star import StarAggregator, StarAnalyzer, StarModel

class Here(StarAnalyzer):
    def analysis_method(self, data, aggregator_results):
        return 1

class Counting(StarAggregator):
    def aggregation_method(self, analysis_results):
        storage = pathlib.Path(os.environ["WARDSTAR_STORAGE"])
        with open(storage / "runs", "a") as runs:
            runs.write("x")
        return (storage / "runs").read_bytes() * 200_000

    def has_converged(self, result, last_result):
        return True

StarModel(Here, Counting, data_type="s3", output_type="bytes", filename="runs.bin")
"""


class ReplicatedFederation(FaultCluster):
    """A federation whose `port` is nginx's. The test proxy terminates TLS, and timeouts are shorter than documented."""

    def __init__(self, directory):
        super().__init__(directory)
        self.ports = {party: find_free_port() for party in REPLICAS}
        self.nginx = ExitStack()

    @property
    def sites(self):
        return [party for party in self.processes if party not in REPLICAS]

    def restart(self, party, lease_seconds=2):
        if party not in REPLICAS:
            return super().restart(party)
        if not (self.directory / "nginx").exists():
            replacements = {
                f"10.0.0.1{n}:8443": f"127.0.0.1:{port}" for n, port in enumerate(self.ports.values(), 1)
            } | {
                "listen 443 ssl": f"listen 127.0.0.1:{self.port}",
                "/etc/ssl/hub/fullchain.pem": self.certificate,
                "/etc/ssl/hub/key.pem": self.certificate_key,
                "proxy_read_timeout 45s": "proxy_read_timeout 3s",
                "fail_timeout=5s": "fail_timeout=3s",
            }
            self.nginx.enter_context(
                run_nginx(self.directory / "nginx", read_documented_nginx_block("upstream", replacements), self.port)
            )
        if party in self.processes:
            self.kill(party)
        start_count = len(self.read_log_events(party, "hub is serving"))
        timing_options = "--lease-seconds", str(lease_seconds), "--hold-seconds", "1"
        address_options = "--behind-proxy", "--url", self.url, "--port", str(self.ports[party])
        self.start(party, "hub", "serve", *address_options, *timing_options, "--log-format", "json")
        return self.wait_until(lambda: len(self.read_log_events(party, "hub is serving")) > start_count, party)

    def read_log_events(self, party, event):
        lines = self.get_log_path(party).read_text().split("\n")[:-1] if self.get_log_path(party).exists() else []
        return [entry for entry in map(json.loads, lines) if entry["event"] == event]

    def get_owner(self, id):
        with self.database.read() as connection:
            replica = connection.scalar(select(analyses.c.owner).filter_by(id=id))
        (party,) = [
            party for party in REPLICAS if self.read_log_events(party, "hub is serving")[-1]["replica"] == replica
        ]
        return party

    def get_other_replica(self, party):
        return REPLICAS[party == REPLICAS[0]]

    def request_replica(self, party, path, method="GET", **options):
        """Send a request directly to the replica `party`, bypassing nginx."""
        headers = {"authorization": f"Bearer {HubCredentials.from_key(self.key).token}"}
        return httpx.request(
            method, f"http://127.0.0.1:{self.ports[party]}{path}", headers=headers, timeout=60, **options
        )

    def read_metric(self, party, sample):
        match = re.search(rf"^{re.escape(sample)} (.*)", self.request_replica(party, "/metrics").text, re.MULTILINE)
        return float(match[1]) if match else 0

    def list_audit_actions(self, id):
        return [entry.action for entry in audit.read_entries(self.database) if entry.subject == id]

    def assert_completes(self, party, task, id):
        """Poll the replica `party` until the analysis ends, and assert that its result is correct."""
        self.wait_until(
            lambda: self.request_replica(party, f"/v1/analyses/{id}").json()["status"] != "running", "the end"
        )
        outcome = self.client.result(id)
        assert outcome.status == "completed" and task.is_correct(outcome.result), outcome.error
        self.outcomes.append(outcome)

    @contextmanager
    def suspend_process(self, party):
        self.processes[party].send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.processes[party].send_signal(signal.SIGCONT)


@pytest.fixture(scope="module")
def shared_replicas(tmp_path_factory, make_store_variables, hub_s3_server):
    federation = ReplicatedFederation(tmp_path_factory.mktemp("replicas"))
    with mock.patch.dict(os.environ, make_store_variables()), federation.nginx, federation:
        federation.database, federation.outcomes = open_database(federation.directory / "hub"), []
        yield federation
        federation.checker.check_final_state(federation.outcomes)
        federation.database.close()
    assert not federation.checker.violations
    logs = "".join(federation.get_log_path(party).read_text() for party in REPLICAS)
    assert not [
        forbidden_text
        for forbidden_text in (PASSWORD, hub_s3_server.secret_key, hub_s3_server.access_key, "Traceback")
        if forbidden_text in logs
    ]


@pytest.fixture
def replicas(shared_replicas):
    for party in set(REPLICAS) - shared_replicas.processes.keys():
        shared_replicas.restart(party)
    shared_replicas.wait_until(
        lambda: all(shared_replicas.read_metric(party, "wardstar_replicas") == 2 for party in REPLICAS), "both"
    )
    shared_replicas.wait_until_online()
    yield shared_replicas
    assert not shared_replicas.checker.violations


def test_any_replica_serves_progress_and_site_statuses(replicas, tmp_path):
    def count_relayed_polls():
        return sum(
            replicas.read_metric(party, 'wardstar_relayed_turns_total{outcome="answered"}') for party in REPLICAS
        )

    initial_count, task = count_relayed_polls(), build_totals_task(ALL_SITES, "exact", 12, pause=0.15, method="totals")
    (tmp_path / "offset").write_text("0")
    task.analysis["params"]["offsets"] = str(tmp_path / "offset")
    id = replicas.start_analysis(task.analysis, until_round=1)
    non_owner = replicas.get_other_replica(replicas.get_owner(id))
    lines = replicas.request_replica(non_owner, f"/v1/analyses/{id}/events").text.splitlines()
    events = [json.loads(line.removeprefix("data:")) for line in lines if line.startswith("data:")]
    assert any(re.fullmatch(r"total \d+ of 12", event["progress"] or "") for event in events)
    assert all(site["online"] for site in events[-1]["sites"])
    replicas.assert_completes(non_owner, task, id)
    assert count_relayed_polls() > initial_count and "took over" not in replicas.list_audit_actions(id)


def test_takeover_after_owner_is_killed_mid_round(replicas):
    tasks = (
        build_totals_task(ALL_SITES, LOW_NOISE_PRIVACY, 8, pause=0.1, width=40_000),
        build_stateful_script_task(HUB_NOISE_SITES, True, 15, 0.1),
    )
    ids = [replicas.start_analysis(task.analysis) for task in tasks]
    replicas.wait_until(lambda: replicas.get_latest_round(ids[0]) >= 2, "round 2")
    with replicas.suspend_process("porto"):
        owner, initial_repeat_count = replicas.get_owner(ids[0]), replicas.checker.resent_answer_count
        _wait_for_partial_round(replicas, ids[0])
        replicas.kill(owner)
        replicas.wait_until(lambda: "took over" in replicas.list_audit_actions(ids[0]), "the takeover")
    for task, id in zip(tasks, ids, strict=True):
        replicas.assert_completes(replicas.get_other_replica(owner), task, id)
    assert replicas.checker.resent_answer_count > initial_repeat_count


def test_paused_owner_is_fenced_after_takeover(replicas):
    task = build_totals_task(ALL_SITES, LOW_NOISE_PRIVACY, 12, pause=0.1)
    owner = replicas.get_owner(id := replicas.start_analysis(task.analysis, until_round=2))
    with ExitStack() as pause:
        with replicas.suspend_process("porto"):
            _wait_for_partial_round(replicas, id)
            pause.enter_context(replicas.suspend_process(owner))
        reached = replicas.get_latest_round(id)
        replicas.wait_until(lambda: replicas.get_latest_round(id) > reached + 1, "the heir's rounds")
    replicas.assert_completes(owner, task, id)
    assert replicas.get_owner(id) != owner and replicas.read_metric(owner, "wardstar_owned_analyses") == 0


def test_a_writer_that_stalls_in_its_transaction_is_rolled_back(replicas):
    task = build_totals_task(HUB_NOISE_SITES, LOW_NOISE_PRIVACY, 6, pause=0.1)
    id = replicas.start_analysis(task.analysis, until_round=2)
    with pytest.raises(OperationalError), replicas.database.write() as connection:
        audit.append_audit_entry(connection, "someone", "stalled", id)
        replicas.assert_completes("hub", task, id)
    assert "stalled" not in replicas.list_audit_actions(id) and replicas.outcomes[-1].id == id


def test_rounds_resume_after_database_crash(replicas, postgres_server):
    task = build_totals_task(HUB_NOISE_SITES, LOW_NOISE_PRIVACY, 8, pause=0.1)
    id = replicas.start_analysis(task.analysis, until_round=2)
    postgres_server.run_pg_ctl("stop")
    try:
        status_codes = [
            replicas.request_replica("hub", path).status_code
            for path in ("/healthz", "/metrics", "/readyz", "/v1/sites")
        ]
    finally:
        postgres_server.run_pg_ctl("start")
    assert status_codes == [200, 200, 503, 503]
    replicas.database.close()
    replicas.wait_until(
        lambda: all(replicas.request_replica(party, "/readyz").is_success for party in REPLICAS), "readiness"
    )
    replicas.assert_completes("hub", task, id)


def test_cancelling_at_one_replica_stops_the_other(replicas):
    owner = replicas.get_owner(
        id := replicas.start_analysis(
            build_totals_task(HUB_NOISE_SITES, "exact", 1000, pause=0.1).analysis, until_round=1
        )
    )
    response = replicas.request_replica(replicas.get_other_replica(owner), f"/v1/analyses/{id}/cancel", "POST")
    assert response.json()["status"] == "cancelled"
    replicas.wait_until(lambda: replicas.read_metric(owner, "wardstar_owned_analyses") == 0, "the owner to stop")
    replicas.wait_for_state("berlin", id, "ended")


def test_analysis_fails_at_takeover_limit(replicas):
    id = replicas.start_analysis(build_totals_task(ALL_SITES, "exact", 1000, pause=0.1).analysis, until_round=1)
    with replicas.suspend_process("porto"):
        _wait_for_partial_round(replicas, id)
        with replicas.database.write() as connection:
            takeover_fields = {"owner": "dead", "takeovers": MAX_TAKEOVERS}
            connection.execute(analyses.update().filter_by(id=id).values(takeover_fields))
        assert "possibly by running out of memory" in replicas.wait_for_outcome(id).error


def test_peer_listener_has_pinned_certificate_and_requires_node_token(replicas):
    first, second = LeaseRepository(replicas.database).list_live_replicas()
    rounds_url = f"{first.url}/v1/node/analyses/any/rounds"
    with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
        httpx.post(rounds_url, verify=ssl.create_default_context(cadata=second.certificate))
    with httpx.Client(verify=ssl.create_default_context(cadata=first.certificate)) as peer:
        assert (peer.post(rounds_url).status_code, peer.get(f"{first.url}/v1/sites").status_code) == (401, 404)


def test_graceful_shutdown_hands_over_and_preserves_results_and_storage(replicas):
    for party in REPLICAS:
        # Use a lease that is much longer than the test's timeouts.
        replicas.restart(party, lease_seconds=600)
    replicas.wait_until_online()
    first = replicas.run(build_script_analysis(RUN_COUNTER_SCRIPT, sites=HUB_NOISE_SITES))
    assert first.status == "completed", first.error
    task = build_totals_task(HUB_NOISE_SITES, LOW_NOISE_PRIVACY, 12, pause=0.1)
    owner = replicas.get_owner(id := replicas.start_analysis(task.analysis, until_round=2))
    process = replicas.processes.pop(owner)
    process.terminate()
    assert process.wait(10) == 0
    replicas.assert_completes(replicas.get_other_replica(owner), task, id)
    assert "took over" in replicas.list_audit_actions(id)
    second = replicas.run(build_script_analysis(RUN_COUNTER_SCRIPT, sites=HUB_NOISE_SITES))
    assert [len(replicas.client.file(outcome.id, "runs.bin")) for outcome in (first, second)] == [200_000, 400_000]
    assert not [path for party in REPLICAS for path in (replicas.directory / party).glob("[jrsu]*/*")]
    replicas.processes[replicas.get_other_replica(owner)].terminate()
    replicas.processes.pop(replicas.get_other_replica(owner)).wait(10)


def _wait_for_partial_round(federation, id):
    """Wait until the other sites have responded to a round that the paused site porto has not."""

    def is_round_partial():
        response_counts = {site: len(federation.checker.answers.get((site, id), ())) for site in ALL_SITES}
        return response_counts["berlin"] == response_counts["lyon"] > response_counts["porto"]

    federation.wait_until(is_round_partial, "half a round")

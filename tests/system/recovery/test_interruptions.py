"""Recovery from single faults, each injected at a chosen point."""

import time

import psutil
import pytest

from support.fault_cluster import FaultCluster
from support.recovery_workload import (
    AGES,
    HUB_NOISE_SITES,
    LOW_NOISE_PRIVACY,
    build_stateful_script_task,
    build_totals_task,
    compute_expected_totals,
)
from wardstar.errors import HubError
from wardstar.privacy.accounting import PrivacyFilter

ALL_SITES = list(AGES)


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with FaultCluster(tmp_path_factory.mktemp("interruptions")) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    for party in {"hub", *AGES} - shared_cluster.processes.keys():
        shared_cluster.restart(party)
    shared_cluster.wait_until_online()
    assert not shared_cluster.checker.violations


def test_killed_site_fails_the_analysis_and_is_named(cluster):
    id = cluster.start_analysis(
        build_totals_task(ALL_SITES, LOW_NOISE_PRIVACY, 30, pause=0.1).analysis | {"deadline": 3}, until_round=2
    )
    cluster.kill("porto")
    outcome = cluster.wait_for_outcome(id)
    assert (outcome.status, outcome.result) == ("failed", None)
    assert outcome.error.startswith("porto: no answer by the deadline")
    ended = cluster.wait_for_state("berlin", id, "ended")
    assert 0 < ended.spent < ended.reserved
    assert cluster.open_node("berlin").ledger.committed == cluster.open_node("berlin").ledger.spent


def test_analysis_survives_a_dropout_and_hub_restarts_within_its_budget(cluster):
    rounds = 12
    analysis = build_totals_task(ALL_SITES, LOW_NOISE_PRIVACY, rounds, pause=0.1).analysis | {
        "deadline": 6,
        "dropouts": 1,
    }
    id = cluster.start_analysis(analysis, until_round=2)
    requests = cluster.checker.requests[id]
    cluster.kill("porto")
    cluster.restart("hub")
    cluster.wait_until(lambda: any(request.attempt for request in list(requests.values())), "a second attempt")
    cluster.restart("hub")
    outcome = cluster.wait_for_outcome(id)

    assert (outcome.status, outcome.sites) == ("completed", HUB_NOISE_SITES) and "without porto" in outcome.warnings[0]
    (retried_round,) = [request.round for request in requests.values() if request.attempt]
    expected = (
        compute_expected_totals(ALL_SITES, retried_round - 1)
        + compute_expected_totals(HUB_NOISE_SITES, rounds)[retried_round - 1 :]
    )
    assert outcome.result["totals"] == pytest.approx(expected, abs=7 * max(outcome.result["variances"]) ** 0.5)
    budget, answered = PrivacyFilter.from_budget(**LOW_NOISE_PRIVACY), cluster.checker.answers["berlin", id]
    assert len(answered) == rounds + 1
    assert (
        0.99 * budget.limit
        < sum(requests[digest].get_cost().compute_rdp(budget.order) for digest in answered)
        <= budget.limit
    )


@pytest.mark.parametrize("party", ["hub", "berlin"])
def test_sigterm_to_a_party_and_its_sandboxes_loses_nothing(cluster, party):
    tasks = (
        build_stateful_script_task(HUB_NOISE_SITES, True, 15, 0.1),
        build_totals_task(HUB_NOISE_SITES, "exact", 20, pause=0.05, width=40_000),
    )
    ids = [cluster.start_analysis(task.analysis, until_round=2) for task in tasks]
    process = cluster.processes.pop(party)
    supervisors = psutil.Process(process.pid).children()
    assert supervisors
    for target in (process, *supervisors):
        target.terminate()
    # Shutdown must not wait for the nodes' 20-second long polls.
    assert process.wait(10) == 0
    cluster.restart(party)
    assert all(task.is_correct(cluster.wait_for_outcome(id).result) for task, id in zip(tasks, ids, strict=True))
    assert "Traceback" not in cluster.get_log_path(party).read_text()


@pytest.mark.parametrize("party", ["hub", "berlin"])
def test_full_disk_pauses_rounds_until_space_is_available(cluster, party):
    task = build_totals_task(HUB_NOISE_SITES, LOW_NOISE_PRIVACY, 12, pause=0.1)
    id = cluster.start_analysis(task.analysis, until_round=2)
    with cluster.simulate_full_disk(party):
        round_before = cluster.get_latest_round(id)
        time.sleep(2)
        assert cluster.get_latest_round(id) <= round_before + 2
        if party == "hub":
            with pytest.raises(HubError, match="the hub cannot use its disk"):
                cluster.client.submit(task.analysis)
    assert task.is_correct(cluster.wait_for_outcome(id).result)


def test_script_is_retried_after_its_sandbox_hits_a_full_disk(cluster):
    task = build_stateful_script_task(HUB_NOISE_SITES, True, 12, 0.1)
    id = cluster.start_analysis(task.analysis, until_round=2)
    cluster.kill("hub")
    starts = cluster.get_log_path("berlin").read_text().count("node is serving")
    cluster.restart("berlin")
    cluster.wait_until(lambda: cluster.get_log_path("berlin").read_text().count("node is serving") > starts, "the node")
    with cluster.simulate_full_disk("berlin"):
        cluster.restart("hub")
        time.sleep(2)
    assert task.is_correct(cluster.wait_for_outcome(id).result)

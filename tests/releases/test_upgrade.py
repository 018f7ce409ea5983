"""Analyses that a hub and nodes of 0.1.0 began are finished after the upgrade, with no round or charge repeated."""

import json
import sqlite3
from contextlib import closing

import pytest

from releases.released_code import ReleasedFederation, install_release
from releases.upgrade_scenarios import EXACT_GLM, SCENARIOS, SITES, check_exact_glm

pytestmark = pytest.mark.timeout(600)  # The first test also runs the fixture.

STAGES = {"new-hub": "hub", "mixed-nodes": "s0", "all-new": "s1"}
"""The party that each stage of a rolling upgrade replaces. Each stage finishes its own copy of every scenario."""


def execute_sql(federation, party, statement):
    """Run `statement` on the database of `party` directly, since the current stores would migrate it."""
    path = federation.directory / party / ("hub.sqlite" if party == "hub" else "ledger.sqlite")
    with closing(sqlite3.connect(path, timeout=30, autocommit=True)) as connection:
        return connection.execute(statement).fetchall()


def read_audit_details(federation, party, action, analysis_id):
    entries = (json.loads(entry) for (entry,) in execute_sql(federation, party, "SELECT entry FROM audit"))
    return [entry["details"] for entry in entries if (entry["action"], entry["subject"]) == (action, analysis_id)]


def list_rounds(federation, party, analysis_id):
    """Return the rounds that the hub has released or a node has answered, according to its audit log."""
    action = "released" if party == "hub" else "sent"
    return [details["round"] for details in read_audit_details(federation, party, action, analysis_id)]


def block_release(federation, analysis_id, round):
    """Make the hub's journal fail at `round` with an OperationalError (integer overflow), which the hub retries.

    The nodes have then answered and been charged. The next hub must send a request with the same digest.
    """
    execute_sql(
        federation,
        "hub",
        f"""CREATE TRIGGER "block {analysis_id}" BEFORE INSERT ON journal
        WHEN NEW.analysis = '{analysis_id}' AND NEW.key = 'release/{round}'
        BEGIN SELECT abs(-9223372036854775807 - (NEW.key IS NOT NULL)); END""",
    )


def wait_until_blocked(federation, analysis_id, round):
    def is_blocked():
        status = federation.client.status(analysis_id)
        assert status.is_open, status.error
        return all(execute_sql(federation, site, query) for site in SITES)

    query = f"SELECT 1 FROM answers WHERE analysis = '{analysis_id}' AND round = {round}"
    federation.wait_until(is_blocked, f"round {round} of {analysis_id}")


def start_analyses(federation):
    """Run each scenario up to its interrupted round once per stage, and return the ids by stage and scenario."""
    analysis_ids = {stage: {} for stage in STAGES}
    interrupted_rounds = {}
    for stage in STAGES:
        for name, scenario in SCENARIOS.items():
            analysis_id = analysis_ids[stage][name] = federation.client.submit(scenario.analysis).id
            interrupted_rounds[analysis_id] = scenario.interrupted_round
            block_release(federation, analysis_id, scenario.interrupted_round)
    analysis_ids["unapproved"] = federation.client.submit(EXACT_GLM).id

    for site in SITES:
        federation.wait_until(
            lambda site=site: len(execute_sql(federation, site, "SELECT id FROM requests")) > len(interrupted_rounds),
            f"the requests at {site}",
        )
        federation.approve_with_release(site, interrupted_rounds)
    for analysis_id, round in interrupted_rounds.items():
        wait_until_blocked(federation, analysis_id, round)
        assert list_rounds(federation, "hub", analysis_id) == list(range(1, round))
    return analysis_ids


def upgrade_party(federation, party, unblocked_ids):
    """Replace `party` with the current code, and restart the hub so that it repeats every blocked request."""
    federation.stop("hub")
    for analysis_id in unblocked_ids:
        execute_sql(federation, "hub", f'DROP TRIGGER "block {analysis_id}"')
    federation.upgraded_parties.add(party)
    if party != "hub":
        federation.stop(party)
        federation.restart(party)
    federation.restart("hub")


@pytest.fixture(scope="module")
def upgrade(tmp_path_factory):
    """The federation after all stages, and the ids of its analyses."""
    release_python = install_release(tmp_path_factory.mktemp("release"))
    with ReleasedFederation(tmp_path_factory.mktemp("upgrade"), release_python) as federation:
        for site, table in SITES.items():
            rows, header = table.itertuples(index=False), ",".join(table.columns)
            federation.add_site(site, rows, header, allow_exact=True, budget={"epsilon": 1e6})
        federation.wait_until_online()
        analysis_ids = start_analyses(federation)
        query = "SELECT analysis FROM journal WHERE key LIKE 'checkpoint/%'"
        assert {analysis_id for (analysis_id,) in execute_sql(federation, "hub", query)} == {
            analysis_ids[stage][name] for stage in STAGES for name in ("exact-train", "private-train")
        }

        for stage, party in STAGES.items():
            upgrade_party(federation, party, analysis_ids[stage].values())
            for analysis_id in analysis_ids[stage].values():
                federation.client.wait(analysis_id)
        yield federation, analysis_ids


@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.parametrize("stage", STAGES)
def test_interrupted_analysis_completes_with_each_round_run_once(upgrade, stage, name):
    federation, analysis_ids = upgrade
    scenario, outcome = SCENARIOS[name], federation.client.result(analysis_ids[stage][name])
    assert outcome.status == "completed", outcome.error
    scenario.check_result(outcome, {file: federation.client.file(outcome.id, file) for file in outcome.files})

    assert 1 < scenario.interrupted_round < outcome.rounds
    for party in ("hub", *SITES):
        assert list_rounds(federation, party, outcome.id) == list(range(1, outcome.rounds + 1))
    if name.startswith("site-noise"):
        assert outcome.privacy.noise_by == "sites"


@pytest.mark.parametrize("site", SITES)
def test_each_answer_is_charged_once(upgrade, site):
    federation, analysis_ids = upgrade
    node, total_cost = federation.open_node(site), 0
    for stage in STAGES:
        for name, analysis_id in analysis_ids[stage].items():
            answers = read_audit_details(federation, site, "sent", analysis_id)
            cost = node.ledger.limit * sum({answer["round"]: answer["cost"] for answer in answers}.values())
            assert node.request_repository.find(analysis_id).spent == pytest.approx(cost)
            assert (cost == 0) == name.startswith("exact")
            total_cost += cost
    assert node.ledger.spent == pytest.approx(total_cost)


def test_analysis_awaiting_approval_runs_once_approved(upgrade):
    federation, analysis_ids = upgrade
    status = federation.client.status(analysis_id := analysis_ids["unapproved"])
    assert (status.status, [site.state for site in status.sites]) == ("waiting", ["pending"] * len(SITES))
    federation.approve_request(analysis_id)
    check_exact_glm(federation.client.wait(analysis_id), {})

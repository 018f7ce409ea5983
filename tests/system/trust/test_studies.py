from datetime import date, timedelta

import pytest

from support.federation import PRIVATE, build_mean_analysis, build_script_analysis, build_totals_analysis, run_cli
from support.requirements import REPOSITORY_ROOT
from support.scripts import build_star_script
from wardstar.errors import HubError

STUDY = {
    "purpose": "Ages at two hospitals",
    "ethics": "EC-1",
    "expires": date.today() + timedelta(days=30),
    "columns": ["age"],
    "privacy": {"epsilon": 1.5, "delta": 1e-6},
}


def open_approved_study(federation, **changes):
    id = federation.client.open_study(STUDY | changes).id
    federation.approve_request(id)
    return id


def run_in_study(federation, study, analysis):
    return federation.client.wait(federation.client.submit(analysis | {"study": study}).id)


def test_study_approval_covers_analyses_until_its_budget_is_spent(two_sites):
    ledger = two_sites.open_node("berlin").ledger
    before, study = ledger.spent, open_approved_study(two_sites)
    assert (ledger.committed - before) / ledger.limit == pytest.approx(0.034, abs=0.001)

    outcomes = [run_in_study(two_sites, study, build_mean_analysis()) for _ in range(3)]
    assert [outcome.status for outcome in outcomes] == ["completed", "completed", "failed"]
    assert "study's share does not cover" in outcomes[2].error

    two_sites.client.close_study(study)
    two_sites.wait_for_state("berlin", study, "ended")
    assert ledger.committed == ledger.spent == pytest.approx(before + 2 * 0.01586 * ledger.limit, rel=1e-3)


def test_study_uses_one_snapshot_and_revocation_deletes_it(two_sites):
    study, count = open_approved_study(two_sites, privacy="exact"), {"method": "count", "privacy": "exact"}
    assert run_in_study(two_sites, study, count).result["estimate"] == 50
    source, snapshot = two_sites.directory / "lyon.csv", two_sites.directory / "lyon/snapshots" / study
    original = source.read_text()
    try:
        source.write_text(original + "".join(f"new{n},50\n" for n in range(10)))
        assert run_in_study(two_sites, study, count).result["estimate"] == 50
        assert two_sites.run(count).result["estimate"] == 60
    finally:
        source.write_text(original)

    assert snapshot.exists()
    two_sites.run_node_command("lyon", "reject", study)
    assert run_in_study(two_sites, study, count).error.startswith("lyon: its steward revoked")
    two_sites.wait_until(lambda: not snapshot.exists(), "the snapshot to be deleted")


def test_revoking_a_study_stops_its_running_analysis(two_sites):
    study = open_approved_study(two_sites)
    id = two_sites.client.submit(build_totals_analysis(rounds=1000, pause=0.02) | {"study": study}).id
    two_sites.wait_until(lambda: two_sites.client.status(id).rounds, "a round")
    two_sites.run_node_command("berlin", "reject", study)
    spent = two_sites.open_node("berlin").ledger.spent
    assert two_sites.client.wait(id).status == "rejected"
    assert two_sites.open_node("berlin").ledger.spent == spent


def test_an_analysis_must_stay_within_its_study(two_sites):
    study = open_approved_study(two_sites, privacy=PRIVATE | {"noise_by": "sites"})
    inside = build_mean_analysis(study=study, privacy=PRIVATE | {"noise_by": "sites"})
    for change, message in [
        ({"where": {"id": "b1"}}, "`id` is not among its columns"),
        ({"privacy": "exact"}, "all exact or all private"),
        ({"privacy": PRIVATE}, "sites add the noise"),
    ]:
        with pytest.raises(HubError, match=message):
            two_sites.client.submit(inside | change)
    assert run_in_study(two_sites, study, inside).privacy.noise_by == "sites"


def test_script_in_a_study_requires_separate_approval(two_sites):
    id = two_sites.client.submit(
        build_script_analysis(build_star_script(), study=open_approved_study(two_sites, privacy="exact"))
    ).id
    two_sites.wait_for_state("berlin", id, "pending")
    assert id in two_sites.run_node_command("berlin", "pending").stdout
    two_sites.approve_request(id)
    assert two_sites.client.wait(id).result == 50


def test_expired_study_refuses_analyses(two_sites):
    study = open_approved_study(two_sites)
    two_sites.open_node("berlin").request_repository.update(study, expires=0)
    two_sites.wait_for_state("berlin", study, "refused")
    assert run_in_study(two_sites, study, build_mean_analysis()).error.startswith("berlin: the study has ended")


def test_study_cli_opens_lists_and_closes_a_study(two_sites):
    run_cli("login", two_sites.key)
    study = run_cli("study", "open", REPOSITORY_ROOT / "examples/study.yaml")
    id = study.stdout.strip()
    two_sites.wait_for_state("berlin", id, "pending")
    output = two_sites.run_node_command("berlin", "show", id).stdout
    assert "CANNOT BE READ: there is no column `sex`" in output
    assert "berlin: waiting for its steward" in run_cli("study", "list").stdout
    run_cli("study", "close", id)
    assert two_sites.wait_for_state("berlin", id, "ended")


def test_holds_in_an_exact_study_do_not_reveal_single_patients(two_sites):
    study = open_approved_study(two_sites, privacy="exact")
    count = {"method": "count", "privacy": "exact", "sites": two_sites.sites}

    def submit_and_get_state(where):
        id = two_sites.client.submit(count | {"study": study, "where": where}).id
        return id, two_sites.wait_for_state("berlin", id, "held", "ended").state

    empty_cohort_id, state = submit_and_get_state({"age": {"above": 39}})
    assert state == "held", "an empty cohort must be indistinguishable from a cohort of one"
    two_sites.client.cancel(empty_cohort_id)
    full_cohort_id, state = submit_and_get_state({})
    assert state == "held"
    assert (
        "an earlier analysis of its study was held back"
        in two_sites.run_node_command("berlin", "approve", full_cohort_id).stdout
    )
    assert two_sites.client.wait(full_cohort_id).result["estimate"] == 50
    assert submit_and_get_state({})[1] == "ended"

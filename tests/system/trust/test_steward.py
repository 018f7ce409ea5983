"""Steward review and decisions: approval, standing rules, the budget, exact limits, opt-outs and the audit log."""

import hashlib
import json
import re
import sqlite3

import pytest

from support.federation import PRIVATE, build_mean_analysis, build_script_analysis
from support.scripts import build_star_script
from support.servers import load_synthea_patients, run_sekmet
from wardstar.errors import HubError

EXACT_COUNT = {"method": "count", "privacy": "exact"}


def get_review_output(federation, analysis, site="berlin"):
    id = federation.client.submit(analysis).id
    federation.wait_for_state(site, id, "pending")
    text = federation.run_node_command(site, "show", id).stdout
    federation.client.cancel(id)
    return text


def start_sites(federation, row_count=30, **config):
    for site in ("berlin", "lyon"):
        federation.add_site(site, [(f"{site}{n}", 20 + n) for n in range(row_count)], **config)
    federation.wait_until_online()


def test_review_shows_disclosure_trust_cost_and_quality_counts(two_sites):
    variables = {"age": {"range": [0, 35], "missing": [20]}}
    text = get_review_output(
        two_sites, build_mean_analysis(variables=variables, purpose="[bold]Why\x1b[2J\nCost  none")
    )
    for expected in (
        "What leaves +a masked share",
        "Who is trusted +the hub's operator",
        r"\nCost +1\.6% of the budget",
        r"age: missing +1\n",
        r"age: clipped +4\n",
        re.escape(r"[bold]Why\x1b[2J Cost none"),
    ):
        assert re.search(expected, text), expected


def test_approval_of_a_script_shows_its_code_and_digest(two_sites):
    source = build_star_script(extra="# \u202egnirts", epsilon=1, sensitivity=1)
    text = get_review_output(two_sites, build_script_analysis(source))
    assert hashlib.sha256(source.encode()).hexdigest() in text
    assert "return sum(analysis_results)" in text
    assert r"\u202e" in text
    assert "declared by the author, not enforced" in text


def test_exact_cohort_that_differs_by_one_patient_is_held(two_sites):
    assert two_sites.run(build_mean_analysis(privacy="exact")).result["patients"] == 50
    assert two_sites.run(build_mean_analysis(privacy="exact")).status == "completed", (
        "an identical cohort is no disclosure risk"
    )

    id = two_sites.client.submit(build_mean_analysis(privacy="exact", where={"age": {"above": 20}})).id
    two_sites.approve_request(id)
    two_sites.wait_for_state("berlin", id, "held")
    refused = two_sites.run_node_command("berlin", "approve", id, check=False)
    assert "shares 19 patients" in refused.stdout
    assert "--allow-overlap" in refused.stderr
    assert two_sites.client.status(id).status == "waiting"
    two_sites.run_node_command("berlin", "approve", id, "--allow-overlap")
    assert two_sites.client.wait(id).result["patients"] == 49


@pytest.mark.parametrize(
    "analysis",
    [build_mean_analysis(bounds=(0, 87), privacy="exact"), EXACT_COUNT | {"where": {"age": {"at_least": 87}}}],
    ids=["a range that clips two", "a cohort of three"],
)
def test_clipping_differences_and_small_cohorts_are_held(two_sites, analysis):
    two_sites.run(build_mean_analysis(privacy="exact", where={"age": {"at_least": 60}}))
    id = two_sites.client.submit(analysis).id
    two_sites.approve_request(id)
    assert two_sites.wait_for_state("lyon", id, "held", "ready", "ended").state == "held"
    two_sites.client.cancel(id)


def test_audit_log_records_request_approval_and_answer_and_detects_tampering(two_sites, tmp_path):
    id = two_sites.run(build_mean_analysis()).id
    two_sites.wait_for_state("lyon", id, "ended")
    two_sites.run_node_command("lyon", "audit", "--export", tmp_path / "audit.jsonl")
    entries = [json.loads(line) for line in (tmp_path / "audit.jsonl").read_text().splitlines()]
    events = [(entry["actor"], entry["action"]) for entry in entries if entry["subject"] == id]
    assert events[:2] == [("researcher", "asked"), ("steward", "approved")]
    assert ("the node", "sent") in events
    previous_hash = ""
    for entry in entries:
        stored_hash = entry.pop("hash")
        assert entry["previous"] == previous_hash
        assert (
            stored_hash == hashlib.sha256(json.dumps(entry, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
        )
        previous_hash = stored_hash

    with sqlite3.connect(two_sites.directory / "lyon/ledger.sqlite") as ledger:
        ledger.execute("UPDATE audit SET entry = replace(entry, 'researcher', 'somebody') WHERE number = 2")
    assert "altered at entry 2" in two_sites.run_node_command("lyon", "audit", "--verify", check=False).stderr


def test_exact_analyses_are_disabled_by_default(federation):
    start_sites(federation)
    with pytest.raises(HubError, match="berlin allows no exact analysis"):
        federation.client.submit(EXACT_COUNT)


def test_standing_rules_approve_only_matching_analyses(federation):
    rule = {"people": ["researcher"], "methods": ["mean", "star"], "each": "2%", "total": "4%"}
    start_sites(federation, rules=[rule], allow_exact=True)

    def is_approved(analysis, name="researcher"):
        with federation.create_http_client(name) as http:
            id = http.post("/v1/analyses", json=analysis).json()["id"]
        return federation.wait_for_state("berlin", id, "pending", "approved", "ready", "ended").state != "pending"

    assert not is_approved(build_mean_analysis(), name="stranger")
    assert not is_approved({"method": "count", "privacy": PRIVATE})
    assert not is_approved(build_mean_analysis(privacy={"epsilon": 1.5, "delta": 1e-6}))
    assert not is_approved(build_mean_analysis(privacy="exact"))
    assert not is_approved(build_script_analysis(build_star_script(epsilon=0.01, sensitivity=1)))
    assert [is_approved(build_mean_analysis()) for _ in range(3)] == [True, True, False]


def test_non_converging_script_stops_when_the_budget_is_exhausted(federation):
    start_sites(federation)
    non_converging = build_script_analysis(
        build_star_script(converged="False", simple_analysis=False, epsilon=1, sensitivity=1)
    )
    id = federation.client.submit(non_converging).id
    federation.wait_for_state("berlin", id, "pending")
    assert "up to 2 rounds" in federation.run_node_command("berlin", "approve", id, "--up-to", "30%").stdout
    federation.approve_request(id)
    assert federation.client.wait(id).rounds == 2
    federation.wait_for_state("lyon", id, "ended")

    outcome = federation.run(non_converging)
    assert (outcome.rounds, outcome.privacy.epsilon) == (4, 4)
    assert "a site's budget stopped it" in outcome.warnings[0]
    assert "budget does not cover" in federation.run(non_converging).error
    assert json.loads(federation.run_node_command("lyon", "budget", "--json").stdout)["spent"] == pytest.approx(
        0.875, abs=0.001
    )


def test_one_site_requiring_site_noise_applies_to_all_and_makes_scripts_exact(federation):
    federation.add_site("porto", [], noise_by="sites", allow_exact=True)
    start_sites(federation, allow_exact=True)
    count = {"method": "count", "privacy": PRIVATE}
    unconfirmed_outcome = federation.run(count)
    assert unconfirmed_outcome.privacy.noise_by == "sites"
    assert abs(unconfirmed_outcome.result["estimate"] - 60) < 6 * unconfirmed_outcome.result["std_error"]

    keys = {site: json.loads(federation.run_node_command(site, "peers", "--json").stdout) for site in federation.sites}
    for site in keys:
        for peer in keys.keys() - {site}:
            federation.run_node_command(site, "confirm", peer, keys[peer]["fingerprint"])
    assert "1 must add their share" in get_review_output(federation, count, "porto")
    assert federation.run(count).result["std_error"] == pytest.approx(unconfirmed_outcome.result["std_error"] / 2**0.5)
    assert federation.run(build_script_analysis(build_star_script(epsilon=1, sensitivity=1))).privacy == "exact"


def test_opt_outs_are_applied_or_reported_as_inapplicable(federation):
    (federation.directory / "opt-outs.txt").write_text("".join(f"berlin{n}\n" for n in range(10)))
    start_sites(federation, opt_outs="../opt-outs.txt", allow_exact=True)
    assert federation.run(EXACT_COUNT).result["estimate"] == 50
    assert federation.run(build_script_analysis(build_star_script())).result == 50
    assert re.search(r"match one of the 10 opt-outs +10\n", get_review_output(federation, build_mean_analysis()))
    assert "CANNOT BE APPLIED, because the script reads raw files" in get_review_output(
        federation, build_script_analysis(build_star_script(data_type="s3", query=None))
    )


def test_opt_outs_apply_to_scripts_on_a_fhir_server(federation, tmp_path):
    patients = load_synthea_patients()[:12]
    (tmp_path / "opt-outs.txt").write_text(f"{patients[0]['id']}\n{patients[1]['identifier'][-1]['value']}\n")
    with run_sekmet(tmp_path) as server:
        server.load_resources(patients)
        (tmp_path / "token").write_text(server.token)
        dataset = {"fhir": {"url": server.url, "auth": {"bearer": {"file": "../token"}}}}
        config = {"allow_exact": True, "min_sites": 1, "opt_outs": "../opt-outs.txt"}
        federation.add_node("berlin", {"noise_by": "hub", "datasets": {"patients": dataset}, **config})
        federation.wait_until_online()
        ids = build_star_script(
            "return [entry['resource']['id'] for entry in data[0]['Patient?_count=5']['entry']]",
            "return sorted(analysis_results[0])",
            query="Patient?_count=5",
        )
        assert federation.run(build_script_analysis(ids)).result == sorted(patient["id"] for patient in patients[2:])
        assert federation.run(build_script_analysis(build_star_script())).result == 10


def test_a_node_with_no_sandbox_refuses_scripts(federation, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{federation.directory}/no-engine.sock")
    start_sites(federation, allow_exact=True, sandbox={"runner": "container", "image": "wardstar-test/absent:0"})
    assert "no working sandbox" in federation.run(build_script_analysis(build_star_script())).error


def test_excluding_one_row_of_one_patient_is_reported_as_an_overlap(federation):
    for site in ("berlin", "lyon"):
        federation.add_site(site, [(n % 10, 20 + n) for n in range(30)], allow_exact=True)
    federation.wait_until_online()
    assert federation.run(build_mean_analysis(privacy="exact")).result["patients"] == 20
    assert "DISCLOSURE RISK" not in get_review_output(
        federation, build_mean_analysis(privacy="exact", where={"age": {"above": 29}})
    )
    assert "differs in only 1," in get_review_output(
        federation, build_mean_analysis(privacy="exact", where={"age": {"above": 20}})
    )


def submit_and_approve_at_berlin(federation, *analyses):
    ids = [federation.client.submit(analysis).id for analysis in analyses]
    for id in ids:
        federation.approve_request(id, ["berlin"])
        federation.wait_for_state("berlin", id, "ready")
    return ids


def test_opt_outs_added_before_the_first_round_are_applied(federation):
    (opt_out_file := federation.directory / "opt-outs.txt").write_text("")
    start_sites(federation, opt_outs="../opt-outs.txt", allow_exact=True)
    ids = submit_and_approve_at_berlin(federation, EXACT_COUNT, build_script_analysis(build_star_script()))
    opt_out_file.write_text("".join(f"berlin{n}\n" for n in range(10)))
    for id in ids:
        federation.approve_request(id, ["lyon"])
    count, counted_by_script = (federation.client.wait(id).result for id in ids)
    assert (count["estimate"], counted_by_script) == (50, 50)


def test_stricter_settings_apply_to_approved_analyses(federation):
    start_sites(federation, allow_exact=True)
    ids = submit_and_approve_at_berlin(federation, build_mean_analysis(), EXACT_COUNT)
    federation.update_config("berlin", noise_by="sites", allow_exact=False)
    federation.wait_until(lambda: federation.client.sites()[0].noise_by == "sites", "the new settings")
    for id in ids:
        federation.approve_request(id, ["lyon"])
    private, exact = (federation.client.wait(id).error for id in ids)
    assert "stricter" in private
    assert "does not allow exact" in exact
    assert "sent" not in {entry.action for entry in federation.open_node("berlin").audit.iter_entries()}


def test_the_budget_can_be_set_after_joining_and_lowered_after_spending(federation):
    start_sites(federation)
    federation.update_config("berlin", budget={"epsilon": 3})
    federation.restart("berlin")
    assert federation.run(build_mean_analysis()).status == "completed"
    assert "13.2% spent" in federation.run_node_command("berlin", "budget").stdout
    federation.update_config("berlin", budget={"epsilon": 0.5})
    federation.restart("berlin")
    assert "100.0% spent" in federation.run_node_command("berlin", "budget").stdout
    assert "budget does not cover" in federation.client.wait(federation.client.submit(build_mean_analysis()).id).error


def test_exact_data_quality_counts_do_not_reveal_single_patients(federation):
    start_sites(federation, allow_exact=True)

    def build_count_older_than(limit):
        variables = {"age": {"range": [0, limit], "outside": "missing"}}
        return EXACT_COUNT | {"variables": variables, "where": {"age": {"above": 1000}}}

    assert federation.run(build_count_older_than(48)).warnings == [], "one patient at each site is undecided"
    assert federation.run(build_count_older_than(29)).warnings[0].startswith("40 patient(s)")
    assert "differs in only 1," in get_review_output(federation, build_count_older_than(30))
    id = federation.client.submit(EXACT_COUNT | {"where": {"id": "berlin7"}}).id
    assert "may not pick patients by id" in federation.client.wait(id).error


def test_invalid_configuration_does_not_block_revocation(federation):
    start_sites(federation)
    (id,) = submit_and_approve_at_berlin(federation, build_mean_analysis())
    federation.update_config("berlin", min_sites="many")
    federation.run_node_command("berlin", "reject", id)
    assert federation.client.wait(id).status == "rejected"


def test_confirming_a_mismatched_key_is_refused(two_sites):
    two_sites.run(build_mean_analysis())
    keys = json.loads(two_sites.run_node_command("berlin", "peers", "--json").stdout)
    lyon = keys["peers"][0]["fingerprint"]
    for site, key, message in [
        ("lyon", keys["fingerprint"], "the key of this node"),
        ("lion", lyon, "the key of lyon"),
        ("lyon", "0" * 32, "check what you typed"),
    ]:
        assert message in two_sites.run_node_command("berlin", "confirm", site, key, check=False).stderr
    assert json.loads(two_sites.run_node_command("berlin", "peers", "--json").stdout) == keys

"""`docker compose up`, used as docs/compose.md describes."""

import json
import statistics
import subprocess

import pytest

from support import requirements
from support.federation import run_cli
from wardstar_cli.demo.patients import generate_patients

pytestmark = [pytest.mark.docker, pytest.mark.timeout(900)]

SITES = {"berlin": 1200, "lyon": 2000, "porto": 800}
SERVERS = ["hub", *SITES, "berlin-fhir", "lyon-s3"]
PATIENTS = [patient for site, count in SITES.items() for patient in generate_patients(site, count)]


def get_health_statuses(compose, services):
    containers = compose.inspect_containers()
    return {containers[service]["State"]["Health"]["Status"] for service in services}


def get_spent_budgets(compose):
    return {site: json.loads(compose.run_as_steward(site, "budget", "--json"))["spent"] for site in SITES}


def check_mean_age(output):
    outcome = json.loads(output)
    true_mean = statistics.fmean(patient.age for patient in PATIENTS if patient.sex == "female" and patient.age > 40)
    assert outcome["sites"] == list(SITES)
    assert 0 < outcome["result"]["std_error"] < 0.5
    assert outcome["result"]["estimate"] == pytest.approx(true_mean, abs=6 * outcome["result"]["std_error"])


def test_every_server_is_healthy_and_every_site_offers_its_patients(compose):
    running = {service for service, container in compose.inspect_containers().items() if container["State"]["Running"]}
    assert running == set(SERVERS)
    assert get_health_statuses(compose, SERVERS) == {"healthy"}
    sites = json.loads(compose.run_as_researcher("sites", "--json"))
    assert {site["name"]: (site["online"], site["noise_by"], site["datasets"]) for site in sites} == {
        "berlin": (True, "hub", {"patients": "fhir"}),
        "lyon": (True, "hub", {"patients": "s3"}),
        "porto": (True, "hub", {"patients": "files"}),
    }


@pytest.mark.parametrize("site", SITES)
def test_doctor_passes(compose, site):
    assert "ok    sandbox" in compose.run_as_steward(site, "doctor")


def test_nothing_runs_as_root(compose):
    for service, container in compose.inspect_containers().items():
        assert int(container["Config"]["User"].partition(":")[0]) > 0, service
    assert int(compose("run", "--rm", "researcher", "id", "-u").stdout) > 0


def test_only_the_hub_is_published_and_only_on_loopback(compose):
    ports = [
        (service, binding["HostIp"], int(binding["HostPort"]))
        for service, container in compose.inspect_containers().items()
        for bindings in container["NetworkSettings"]["Ports"].values()
        for binding in bindings or ()
    ]
    assert ports == [("hub", "127.0.0.1", compose.port)]


@pytest.mark.parametrize(("site", "source", "port"), [("berlin", "berlin-fhir", 8080), ("lyon", "lyon-s3", 9000)])
def test_source_is_reachable_only_from_its_node(compose, site, source, port):
    (network,) = compose.inspect_containers()[source]["NetworkSettings"]["Networks"].values()
    connect = f"import socket; s = socket.socket(); s.settimeout(3); print(s.connect_ex({network['IPAddress'], port}))"
    reached = {party for party in ("hub", *SITES) if compose("exec", party, "python", "-c", connect).stdout == "0\n"}
    assert reached == {site}


def test_each_party_mounts_only_its_own_volumes(compose):
    containers = compose.inspect_containers()
    for party in ("hub", *SITES):
        volumes = [mount["Name"] for mount in containers[party]["Mounts"] if mount["Type"] == "volume"]
        assert {volume.partition("_")[2].partition("-")[0] for volume in volumes} == {party}


def test_a_private_mean_is_near_the_truth(compose):
    check_mean_age(compose.run_as_researcher("run", "examples/mean_age.yaml", "--json"))


def test_a_script_runs_once_every_steward_has_approved_it(compose):
    id = compose.run_as_researcher("run", "examples/count_patients.py", "--detach").strip()
    for site in SITES:
        compose.wait_until(lambda site=site: id in compose.run_as_steward(site, "pending", "--json"))
        assert json.loads(compose.run_as_researcher("status", id, "--json"))["rounds"] == 0
        compose.run_as_steward(site, "approve", id)
    outcome = json.loads(compose.run_as_researcher("result", id, "--wait", "--json"))
    assert outcome["sites"] == list(SITES)
    assert outcome["result"] == pytest.approx(len(PATIENTS), abs=20)


def test_a_researcher_on_the_host_uses_the_command_line_and_curl(compose, tmp_path):
    address = f"localhost:{compose.port}"
    grant = json.loads(
        compose("exec", "hub", "wardstar", "hub", "token", "researcher", "--json", "--url", f"https://{address}").stdout
    )
    run_cli("login", grant["key"])
    check_mean_age(run_cli("run", requirements.REPOSITORY_ROOT / "examples/mean_age.yaml", "--json").stdout)

    compose("cp", "hub:/state/ca.pem", ca_path := tmp_path / "ca.pem")
    curl = [requirements.require_program("curl"), "--cacert", ca_path, "--oauth2-bearer", grant["token"]]
    sites = json.loads(subprocess.check_output([*curl, f"https://{address}/v1/sites"]))
    assert [site["name"] for site in sites] == list(SITES)


def test_nodes_are_unhealthy_while_hub_is_stopped(compose):
    compose("stop", "hub")
    try:
        compose.wait_until(lambda: get_health_statuses(compose, SITES) == {"unhealthy"})
    finally:
        compose("start", "hub")
    compose.wait_until(lambda: get_health_statuses(compose, SERVERS) == {"healthy"})


@pytest.mark.parametrize("verb", ["down", "restart"])
def test_ledgers_and_results_survive_and_no_site_joins_again(compose, verb):
    outcome = json.loads(compose.run_as_researcher("run", "examples/mean_age.yaml", "--json"))
    before = get_spent_budgets(compose)
    assert min(before.values()) > 0

    compose(verb)
    compose.start_services()

    assert get_spent_budgets(compose) == before
    assert json.loads(compose.run_as_researcher("result", outcome["id"], "--json")) == outcome
    audit = json.loads(compose("exec", "hub", "wardstar", "hub", "audit", "--json").stdout)
    assert sorted(entry["subject"] for entry in audit if entry["action"] == "joined") == list(SITES)
    check_mean_age(compose.run_as_researcher("run", "examples/mean_age.yaml", "--json"))
    assert all(share > before[site] for site, share in get_spent_budgets(compose).items())

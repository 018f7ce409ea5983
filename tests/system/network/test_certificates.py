"""Certificate verification by nodes, and the renewal of certificates and keys."""

import shutil
import signal
import ssl

import pytest
from cryptography import x509

from support.federation import ProcessFederation, build_totals_analysis, run_cli
from support.network import PrivateCaFederation
from wardstar.api.connection import HubCredentials
from wardstar.errors import HubError
from wardstar.privacy.keys import compute_fingerprint
from wardstar_node.store.peers import PeerPin

ROWS = [(number, 30) for number in range(10)]


@pytest.fixture(scope="module")
def hub_ca_federation(tmp_path_factory):
    with ProcessFederation(tmp_path_factory.mktemp("own")) as federation:
        for site in ("berlin", "lyon"):
            federation.add_site(site, ROWS, noise_by="sites")
        federation.wait_until_online()
        yield federation


@pytest.fixture(scope="module")
def external_ca_federation(tmp_path_factory):
    with PrivateCaFederation(tmp_path_factory.mktemp("given")) as federation:
        for site in ("berlin", "lyon"):
            federation.add_site(site, ROWS)
        federation.wait_until_online()
        yield federation


def fetch_server_certificate(federation):
    return x509.load_pem_x509_certificate(ssl.get_server_certificate(("127.0.0.1", federation.port)).encode())


def send_sighup(federation, expected="certificate renewed"):
    log = federation.get_log_path("hub")
    before = log.read_text().count(expected)
    federation.processes["hub"].send_signal(signal.SIGHUP)
    federation.wait_until(lambda: log.read_text().count(expected) > before, expected)


def can_reach_hub(federation):
    with federation.open_node("berlin").connect() as hub:
        return hub.get("/v1/node/mark").is_success


@pytest.mark.parametrize("fixture_name", ["hub_ca_federation", "external_ca_federation"])
def test_an_analysis_runs_and_the_doctor_passes(fixture_name, request):
    federation = request.getfixturevalue(fixture_name)
    assert federation.run(build_totals_analysis()).status == "completed"
    assert "FAIL" not in federation.run_node_command("berlin", "doctor").stdout


def test_a_wrong_fingerprint_is_refused_and_the_invitation_not_used(hub_ca_federation, tmp_path):
    invitation = hub_ca_federation.issue_key("turin", "invitation")
    start, _, address = invitation.partition("@")
    options = "--noise-by", "hub", "--dir", tmp_path / "turin"
    wrong = run_cli("node", "join", f"{start[:-64]}{'0' * 64}@{address}", *options, check=False)
    assert wrong.returncode and "is not the hub that this key names" in wrong.stderr
    run_cli("node", "join", invitation, *options)


def test_another_hubs_certificate_is_refused(hub_ca_federation, external_ca_federation):
    access = HubCredentials(
        external_ca_federation.url, "token", hub_ca_federation.open_node("berlin").credentials.access.authority
    )
    with access.connect() as untrusting_client, pytest.raises(HubError, match="CERTIFICATE_VERIFY_FAILED"):
        untrusting_client.get("/healthz")


def test_sighup_issues_a_new_certificate_under_the_same_ca(hub_ca_federation):
    before = fetch_server_certificate(hub_ca_federation)
    send_sighup(hub_ca_federation)
    assert fetch_server_certificate(hub_ca_federation).public_key() != before.public_key()
    assert can_reach_hub(hub_ca_federation)


def test_sighup_reloads_configured_certificate_of_any_key_type(external_ca_federation):
    for kind in ("rsa", "ec"):
        certificate, _ = external_ca_federation.ca.issue_certificate(kind=kind)
        send_sighup(external_ca_federation)
        assert fetch_server_certificate(external_ca_federation) == x509.load_pem_x509_certificate(
            certificate.read_bytes()
        )
        assert can_reach_hub(external_ca_federation)


def test_a_certificate_without_its_key_leaves_the_old_one_in_use(external_ca_federation):
    before = fetch_server_certificate(external_ca_federation)
    shutil.copy(external_ca_federation.ca.issue_certificate("stranger")[0], external_ca_federation.certificate)
    send_sighup(external_ca_federation, "keeping the old certificate")
    assert fetch_server_certificate(external_ca_federation) == before and can_reach_hub(external_ca_federation)


def test_a_certificate_for_another_name_is_refused(external_ca_federation):
    external_ca_federation.ca.issue_certificate(host="DNS:elsewhere.example")
    send_sighup(external_ca_federation)
    try:
        with pytest.raises(HubError, match="a certificate that names this address"):
            can_reach_hub(external_ca_federation)
    finally:
        external_ca_federation.ca.issue_certificate()
        send_sighup(external_ca_federation)


def test_peers_accept_a_renewed_key_and_the_hub_refuses_the_old_token(hub_ca_federation):
    old = hub_ca_federation.open_node("berlin").credentials
    hub_ca_federation.open_node("lyon").peers.confirm_key(
        "steward", "berlin", compute_fingerprint(old.identity.public_key)
    )
    assert "stop it first" in hub_ca_federation.run_node_command("berlin", "renew", check=False).stderr
    hub_ca_federation.kill("berlin")
    for _ in range(2):
        hub_ca_federation.run_node_command("berlin", "renew")
    hub_ca_federation.restart("berlin")

    assert hub_ca_federation.run(build_totals_analysis() | {"sites": ["berlin", "lyon"]}).status == "completed"
    new = compute_fingerprint(hub_ca_federation.open_node("berlin").credentials.identity.public_key)
    assert new != compute_fingerprint(old.identity.public_key)
    assert PeerPin("berlin", new, confirmed=True) in hub_ca_federation.open_node("lyon").peers.list_pins()
    with old.access.connect() as hub, pytest.raises(HubError, match="was revoked"):
        hub.get("/v1/node/mark")


def test_a_site_is_added_while_an_analysis_runs(hub_ca_federation):
    running = hub_ca_federation.client.submit(build_totals_analysis(rounds=10, pause=0.2))
    hub_ca_federation.approve_request(running.id)
    hub_ca_federation.add_site("porto", ROWS)
    hub_ca_federation.wait_until_online()
    assert hub_ca_federation.run(build_totals_analysis()).sites == ["berlin", "lyon", "porto"]
    assert hub_ca_federation.client.wait(running.id).sites == ["berlin", "lyon"]


def test_sigterm_does_not_wait_for_idle_clients(external_ca_federation):
    external_ca_federation.client.sites()
    hub = external_ca_federation.processes.pop("hub")
    hub.terminate()
    assert hub.wait(10) == 0
    assert "graceful shutdown exceeded" not in external_ca_federation.get_log_path("hub").read_text()
    external_ca_federation.restart("hub")

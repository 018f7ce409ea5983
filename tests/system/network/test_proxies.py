"""Nodes that reach the hub through tinyproxy and nginx, under a private CA."""

import time
from contextlib import ExitStack

import pytest

from support.federation import build_totals_analysis, run_cli
from support.network import PrivateCA, ProxiedFederation, run_documented_nginx, run_tinyproxy
from support.servers import find_free_port
from wardstar.api.node_messages import POLL_SECONDS, Assignments, decode_message
from wardstar.errors import HubError
from wardstar_node.admin import doctor
from wardstar_node.runtime.round_client import RoundClient, RoundResponse

ROWS = [(number, 30) for number in range(10)]


class MixedProxyFederation(ProxiedFederation):
    """Berlin's proxy is set in its configuration, Lyon's in its environment, and Porto has none."""

    def start(self, party, *arguments):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in self.get_environment(party).items():
                patch.setenv(name, value)
            super().start(party, *arguments)

    def get_environment(self, party):
        return {"HTTPS_PROXY": self.proxy, "no_proxy": "", "NO_PROXY": ""} if party == "lyon" else {}

    def run_doctor(self, site, **environment):
        process = run_cli(
            "node", "doctor", "--dir", self.directory / site, check=False, env=self.get_environment(site) | environment
        )
        assert "Traceback" not in process.stderr and "sesame" not in process.stdout + process.stderr
        failures = [line for line in process.stdout.splitlines() if line.startswith("FAIL")]
        assert process.returncode == bool(failures)
        return process.stdout, failures

    def restart_nginx(self, omitted_directive=None):
        self.front.close()
        self.access_log = self.front.enter_context(run_documented_nginx(self, omitted_directive))


@pytest.fixture(scope="module")
def proxied_federation(tmp_path_factory):
    federation = MixedProxyFederation(tmp_path_factory.mktemp("routes"))
    with (
        federation,
        run_tinyproxy(federation.directory, federation.front_port) as proxy,
        ExitStack() as federation.front,
    ):
        federation.proxy, federation.proxy_log = proxy
        federation.restart_nginx()
        for site, network in {"berlin": {"proxy": federation.proxy}, "lyon": {}, "porto": {}}.items():
            federation.add_site(site, ROWS, network=network, allow_exact=True)
        federation.wait_until_online()
        yield federation


@pytest.fixture
def restorable_federation(proxied_federation):
    """The federation, with Porto's configuration restored on teardown."""
    path = proxied_federation.directory / "porto" / "node.yaml"
    original_config = path.read_bytes()
    yield proxied_federation
    path.write_bytes(original_config)


def test_long_poll_is_not_cut_by_proxy_timeouts(proxied_federation):
    node = proxied_federation.open_node("berlin")
    with node.connect() as hub:
        known_version = decode_message(hub.get("/v1/node/agenda").content, Assignments).version
        start_time = time.monotonic()
        assert hub.get("/v1/node/agenda", params={"known": known_version}).status_code == 204
    assert time.monotonic() - start_time > POLL_SECONDS - 1


def test_large_responses_and_live_progress_pass_through_proxies(proxied_federation):
    status = proxied_federation.client.submit(build_totals_analysis(privacy="exact", rounds=2, width=500_000))
    events = proxied_federation.client.watch(status.id)
    assert next(events).status == "waiting"
    proxied_federation.approve_request(status.id)
    assert [event.status for event in events][-1] == "completed"
    assert proxied_federation.client.result(status.id).result["totals"] == pytest.approx([900, 930])
    sizes = {
        entry.details["bytes"]
        for entry in proxied_federation.open_node("lyon").audit.iter_entries()
        if entry.action == "sent"
    }
    assert min(sizes) > 1 << 20


@pytest.mark.parametrize(("site", "proxied"), [("berlin", True), ("lyon", True), ("porto", False)])
def test_doctor_passes_with_and_without_proxy(proxied_federation, site, proxied):
    tunnel_count = proxied_federation.proxy_log.read_text().count("CONNECT 127.0.0.1")
    report, failures = proxied_federation.run_doctor(site)
    assert not failures
    assert ("through the proxy" in report) == proxied
    assert not proxied or proxied_federation.proxy_log.read_text().count("CONNECT 127.0.0.1") > tunnel_count


def test_join_takes_a_proxy_and_a_private_ca(proxied_federation, tmp_path):
    command = (
        "node",
        "join",
        proxied_federation.issue_key("turin", "invitation"),
        "--noise-by",
        "hub",
        "--dir",
        tmp_path / "turin",
    )
    assert "--ca-file" in run_cli(*command, "--proxy", proxied_federation.proxy, check=False).stderr
    assert (
        "as turin"
        in run_cli(*command, "--proxy", proxied_federation.proxy, "--ca-file", proxied_federation.ca.file).stdout
    )
    assert proxied_federation.open_node(tmp_path / "turin").config.network.proxy == proxied_federation.proxy


def get_doctor_failure(federation, site="porto"):
    (failed_finding,) = [finding for finding in doctor.run_checks(federation.open_node(site)) if not finding.passed]
    assert "sesame" not in failed_finding.text
    return f"{failed_finding.subject}: {failed_finding.text}"


def test_the_doctor_names_a_broken_proxy(restorable_federation):
    ca_settings = {"ca_file": str(restorable_federation.ca.file)}
    restorable_federation.update_config(
        "porto", network=ca_settings | {"proxy": restorable_federation.proxy.replace("sesame", "barley")}
    )
    assert "check the proxy's address and password" in get_doctor_failure(restorable_federation)
    with (
        restorable_federation.open_node("porto").connect() as hub,
        RoundClient(hub, "none") as round_client,
        pytest.raises(HubError, match="Tunnel"),
    ):
        round_client.poll_round(RoundResponse())
    closed_address = f"127.0.0.1:{find_free_port()}"
    restorable_federation.update_config(
        "porto", network=ca_settings | {"proxy": f"http://node:sesame@{closed_address}"}
    )
    assert f"through the proxy {closed_address}; `network.proxy`" in get_doctor_failure(restorable_federation)
    _, (line,) = restorable_federation.run_doctor("lyon", HTTPS_PROXY=f"ftp://node:sesame@{closed_address}")
    assert "write a proxy as http://HOST:PORT" in line


def test_the_doctor_names_a_missing_or_wrong_ca(restorable_federation, tmp_path):
    for network in ({}, {"ca_file": str(PrivateCA(tmp_path / "other").file)}):
        restorable_federation.update_config("porto", network=network)
        assert "`network.ca_file`" in get_doctor_failure(restorable_federation)
    restorable_federation.update_config("porto", network={"ca_file": "absent.pem"})
    assert "give a CA certificate as PEM" in get_doctor_failure(restorable_federation)


def test_the_doctor_names_a_wrong_clock(proxied_federation, monkeypatch):
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 3600)
    assert "clock: 60 minutes off the hub's" in (failure_text := get_doctor_failure(proxied_federation))
    assert "NTP" in failure_text


def test_the_doctor_names_a_missing_source_and_sandbox(restorable_federation, tmp_path):
    restorable_federation.update_config("porto", datasets={"patients": {"files": "absent.csv", "patient": "id"}})
    assert "absent.csv" in (failure_text := get_doctor_failure(restorable_federation))
    assert failure_text.startswith("dataset patients")
    restorable_federation.update_config("porto", sandbox={"runner": "container", "image": "wardstar"})
    _, (_, line) = restorable_federation.run_doctor("porto", DOCKER_HOST=f"unix://{tmp_path}/absent.sock")
    assert line.startswith("FAIL  sandbox") and "Docker" in line


def test_analysis_resumes_after_body_limit_that_doctor_reports(proxied_federation):
    proxied_federation.restart_nginx(omitted_directive="client_max_body_size")
    status = proxied_federation.client.submit(
        build_totals_analysis(privacy="exact", width=500_000) | {"sites": ["berlin", "porto"]}
    )
    try:
        proxied_federation.approve_request(status.id, ["berlin", "porto"])
        assert "client_max_body_size 0" in get_doctor_failure(proxied_federation)
        proxied_federation.wait_until(
            lambda: "client_max_body_size 0" in proxied_federation.get_log_path("porto").read_text(), "the hint"
        )
    finally:
        proxied_federation.restart_nginx()
    assert proxied_federation.client.wait(status.id).result["totals"] == pytest.approx([600])


def test_running_node_reloads_corrected_network_settings(restorable_federation):
    status = restorable_federation.client.submit(
        build_totals_analysis(privacy="exact", rounds=10, pause=0.1) | {"sites": ["berlin", "porto"]}
    )
    restorable_federation.approve_request(status.id, ["berlin", "porto"])
    restorable_federation.wait_until(lambda: restorable_federation.client.status(status.id).rounds, "the first round")
    restorable_federation.update_config("porto", network={"ca_file": "absent.pem"})
    restorable_federation.restart_nginx()
    restorable_federation.wait_until(
        lambda: "absent.pem" in restorable_federation.get_log_path("porto").read_text(), "the complaint"
    )
    restorable_federation.update_config("porto", network={"ca_file": str(restorable_federation.ca.file)})
    assert restorable_federation.client.wait(status.id).status == "completed"
    assert (
        restorable_federation.run(build_totals_analysis(privacy="exact") | {"sites": ["berlin", "porto"]}).status
        == "completed"
    )


def test_nodes_back_off_and_reconnect_after_hub_outage(proxied_federation):
    proxied_federation.kill("hub")
    try:
        assert "ask its operator whether it is running" in get_doctor_failure(proxied_federation)
        before = proxied_federation.access_log.read_text().count(" 502 ")
        time.sleep(3)
        attempt_count = proxied_federation.access_log.read_text().count(" 502 ") - before
    finally:
        proxied_federation.restart("hub")
    # Each node has two retry loops, and a loop's shortest backoff delays fit eight times into three seconds.
    assert 0 < attempt_count <= 3 * 2 * 10
    proxied_federation.wait_until_online()

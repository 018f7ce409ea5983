"""Idempotency, protocol version mismatches, metrics and retention."""

import re

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.federation import APPROVE_ALL, ProcessFederation, build_mean_analysis
from support.serialization_samples import STUDY
from system.api.conftest import assert_created, assert_problem
from wardstar.api.node_messages import PROTOCOL_HEADER, PROTOCOL_VERSION
from wardstar.client.hub_client import Client
from wardstar.errors import HubError


def test_idempotency_key_prevents_duplicates(make_user):
    analyst, key = make_user(), {"idempotency-key": "once"}
    first, second = (
        assert_created(analyst.post("/v1/analyses", json=build_mean_analysis(), headers=key))["id"] for _ in range(2)
    )
    assert [status["id"] for status in analyst.get("/v1/analyses").json()] == [first] == [second]
    response = analyst.post("/v1/analyses", json=build_mean_analysis(dropouts=1), headers=key)
    assert "another body" in assert_problem(response, 422)["detail"]
    assert assert_created(make_user().post("/v1/analyses", json=build_mean_analysis(), headers=key))["id"] != first
    assert_problem(
        analyst.post("/v1/analyses", json=build_mean_analysis(), headers={"idempotency-key": "x" * 256}), 422
    )

    key = {"idempotency-key": "a-study"}
    (study,) = {assert_created(analyst.post("/v1/studies", json=STUDY, headers=key))["id"] for _ in range(2)}
    analyst.post(f"/v1/studies/{study}/close").raise_for_status()


def test_client_retries_after_lost_response(hub):
    def drop_first_response(response):
        status_codes.append(response.status_code)
        if len(status_codes) == 1:
            raise httpx.ReadError("cut off")

    with Client(hub.issue_key(hub.make_unique_name("person"), "researcher")) as client:
        status_codes = []
        client._http.event_hooks["response"].append(drop_first_response)
        id = client.submit(build_mean_analysis()).id
        assert status_codes == [201, 201] and [status.id for status in client.analyses()] == [id]
        client.cancel(id)


def test_protocol_mismatch_is_returned_and_logged(hub):
    node = hub.create_token_client(hub.enrol_site(site := hub.make_unique_name("site")))
    for caller in node, node, hub.anonymous:
        detail = assert_problem(
            caller.get("/v1/node/agenda", headers={PROTOCOL_HEADER: str(PROTOCOL_VERSION + 1)}), 409
        )["detail"]
        assert re.search(
            f"hub speaks protocol {PROTOCOL_VERSION} and the node protocol {PROTOCOL_VERSION + 1}.*upgrade", detail
        )
    (line,) = [line for line in hub.get_log_path("hub").read_text().splitlines() if f"site={site}" in line]
    assert detail in line


def test_requests_cannot_add_metric_labels(hub, completed_outcome):
    def read_samples():
        families = text_string_to_metric_families(hub.anonymous.get("/metrics").text)
        return {
            (sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples
        }

    def request_unknown_paths(segment):
        for path in f"/{segment}", f"/v1/analyses/{segment}", f"/v1/node/{segment}", f"/console/{segment}":
            hub.researcher.get(path)

    request_unknown_paths("first")
    request_unknown_paths("second")
    metric_samples = read_samples()
    assert not [
        key
        for key in metric_samples
        if "first" in str(key) or "second" in str(key[1:]) or completed_outcome.id in str(key)
    ]
    assert metric_samples["wardstar_request_seconds_count", "get_analysis", "4xx"] >= 2
    assert metric_samples["wardstar_analyses_ended_total", "completed"] >= 1
    assert metric_samples["wardstar_round_seconds_count",] >= 1


def test_expired_result_is_deleted_and_audited(tmp_path, monkeypatch):
    monkeypatch.setenv("WARDSTAR_HUB_RETENTION_DAYS", "1e-9")
    with ProcessFederation(tmp_path) as federation, federation.create_http_client("auditor", "auditor") as auditor:
        federation.add_site("berlin", enumerate(range(20, 50)), rules=[APPROVE_ALL], min_sites=1)
        federation.wait_until_online()
        id = federation.client.submit(build_mean_analysis()).id
        federation.wait_until(lambda: "deleted the result" in auditor.get("/v1/audit").text, "the deletion")
        assert federation.client.status(id).status == "completed"
        with pytest.raises(HubError, match="retention") as caught:
            federation.client.result(id)
        assert caught.value.status == 410

"""The lifecycle of tokens and invitations."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.federation import build_mean_analysis
from system.api.conftest import assert_created, assert_problem, generate_token
from wardstar import Client
from wardstar.api.connection import hash_token
from wardstar.api.node_messages import NodeReport, SiteProfile, SiteStatus, TokenRegistration, encode_message
from wardstar.audit import verify_chain
from wardstar.engine.messages import Participant, SitePolicy
from wardstar.privacy.keys import SignedPublicKey
from wardstar_hub.services.sites import MAX_REPORT_ENTRIES


def pack_report(site_statuses):
    return encode_message(NodeReport(SiteProfile({}, SitePolicy(), False), site_statuses, b"mark"))


def test_granted_key_authenticates_holder(hub):
    grant = assert_created(hub.operator.post("/v1/tokens", json={"name": "Mixed.Case", "role": "auditor", "days": 2}))
    with Client(grant["key"]) as client:
        caller = client.login()
    assert (caller.name, caller.role) == ("mixed.case", "auditor")
    assert caller.expires.timestamp() == pytest.approx(time.time() + 2 * 86400, abs=3600)


@pytest.mark.parametrize(("field", "value"), [("role", "node"), ("days", 731), ("days", True), ("name", "../up")])
def test_invalid_token_request_is_rejected(hub, field, value):
    problem_body = assert_problem(hub.operator.post("/v1/tokens", json={"name": "someone", field: value}), 422)
    assert [error["field"] for error in problem_body["errors"]] == [field]


def test_tokens_are_not_stored_in_plaintext(hub):
    tokens = (
        hub.issue_token(hub.make_unique_name("person")),
        hub.issue_token(hub.make_unique_name("site"), "invitation"),
        hub.enrol_site(hub.make_unique_name("site")),
    )
    for token in tokens:
        hub.create_token_client(token).post("/v1/analyses", content=b"[")
    files = [hub.get_log_path("hub"), *(path for path in (hub.directory / "hub").rglob("*") if path.is_file())]
    stored_bytes = b"".join(path.read_bytes() for path in files)
    for token in tokens:
        assert hash_token(token).encode() in stored_bytes
        assert token.encode() not in stored_bytes and bytes.fromhex(token) not in stored_bytes


def test_an_invitation_is_used_once(hub):
    invited = hub.create_token_client(hub.issue_token(site := hub.make_unique_name("site"), "invitation"))
    candidates = [generate_token() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda candidate: invited.post("/v1/node/join", content=candidate[1]), candidates))
    statuses = [reply.status_code for reply in replies]
    assert sorted(statuses) == [200, 401, 401, 401]
    assert [hub.create_token_client(token).get("/v1/node/mark").status_code for token, _ in candidates] == statuses
    # A node whose response was lost retries with the same token.
    assert invited.post("/v1/node/join", content=candidates[statuses.index(200)][1]).json() == {"site": site}


def test_rejoining_revokes_previous_token(hub):
    first, second = (hub.create_token_client(hub.enrol_site("twice")) for _ in range(2))
    assert_problem(first.get("/v1/node/mark"), 401)
    assert second.get("/v1/node/mark").status_code == 200


def test_old_token_is_valid_until_new_token_is_used(hub):
    old_token = hub.enrol_site(hub.make_unique_name("site"))
    token, token_body = generate_token()
    old, new = hub.create_token_client(old_token), hub.create_token_client(token)
    for _ in range(2):
        assert old.put("/v1/node/token", content=token_body).status_code == 204
    assert new.put("/v1/node/token", content=token_body).status_code == 204
    assert_problem(old.get("/v1/node/mark"), 401)
    for used in (old_token, hub.issue_token(hub.make_unique_name("person"))):
        assert_problem(new.put("/v1/node/token", content=encode_message(TokenRegistration(hash_token(used)))), 409)
    assert new.get("/v1/node/mark").status_code == 200


def test_revoking_a_site_ends_its_token_and_its_invitations(hub):
    node = hub.create_token_client(hub.enrol_site("leaving"))
    invited = hub.create_token_client(hub.issue_token("leaving", "invitation"))
    assert "leaving" in [site.name for site in hub.client.sites()]
    assert hub.operator.delete("/v1/tokens/Leaving").status_code == 204
    assert_problem(node.get("/v1/node/agenda"), 401)
    assert_problem(invited.post("/v1/node/join", content=generate_token()[1]), 401)
    assert "leaving" not in [site.name for site in hub.client.sites()]


@pytest.mark.parametrize("role", ["operator", "invitation", "node"])
def test_a_slow_request_does_not_outlive_a_revocation(hub, role):
    name = hub.make_unique_name("slow")
    client = hub.create_token_client(hub.enrol_site(name) if role == "node" else hub.issue_token(name, role))
    method, path, body = {
        "operator": ("POST", "/v1/tokens", b"name: successor"),
        "invitation": ("POST", "/v1/node/join", generate_token()[1]),
        "node": ("PUT", "/v1/node/token", generate_token()[1]),
    }[role]

    def stream_body_with_revocation():
        yield body[:1]
        time.sleep(0.2)  # Let the hub authenticate the request first.
        hub.operator.delete(f"/v1/tokens/{name}").raise_for_status()
        yield body[1:]

    assert (
        "revoked" in assert_problem(client.request(method, path, content=stream_body_with_revocation()), 401)["detail"]
    )


def test_a_revocation_ends_a_stream_of_events(hub, make_user):
    watcher = make_user()
    id = assert_created(watcher.post("/v1/analyses", json=build_mean_analysis()))["id"]
    with watcher.stream("GET", f"/v1/analyses/{id}/events") as events:
        hub.operator.delete(f"/v1/tokens/{watcher.name}").raise_for_status()
        events.read()
    assert hub.operator.get(f"/v1/analyses/{id}").json()["status"] == "waiting"


def test_node_reports_only_for_its_site(hub, make_user):
    requester, node = make_user(), hub.create_token_client(hub.enrol_site(hub.make_unique_name("site")))
    id = assert_created(requester.post("/v1/analyses", json=build_mean_analysis()))["id"]
    as_berlin = SiteStatus("ready", participant=Participant(SignedPublicKey("berlin", b"", b"", b""), SitePolicy()))
    assert_problem(node.put("/v1/node/report", content=pack_report({id: as_berlin})), 403)
    assert node.put("/v1/node/report", content=pack_report({id: SiteStatus("refused")})).status_code == 204
    assert "refused" not in requester.get(f"/v1/analyses/{id}").text
    assert node.get("/v1/node/mark").content == b"mark"


def test_report_size_is_limited(hub):
    node = hub.create_token_client(hub.enrol_site(hub.make_unique_name("site")))
    site_statuses = {str(number): SiteStatus("pending") for number in range(MAX_REPORT_ENTRIES)}
    assert node.put("/v1/node/report", content=pack_report(site_statuses)).status_code == 204
    assert_problem(
        node.put("/v1/node/report", content=pack_report(site_statuses | {"more": SiteStatus("pending")})), 413
    )
    assert "install" in assert_problem(node.get("/v1/node/mark", headers={"wardstar-protocol": "0"}), 409)["detail"]


def test_audit_log_records_actors_and_actions(hub, make_user):
    requester = make_user()
    id = assert_created(requester.post("/v1/analyses", json=build_mean_analysis()))["id"]
    requester.post(f"/v1/analyses/{id}/cancel")
    hub.operator.delete(f"/v1/tokens/{requester.name}")
    with Client(hub.issue_key("auditor", "auditor")) as auditor:
        entries = list(auditor.audit())
    assert verify_chain(entries) == entries[-1]
    assert [(entry.actor, entry.action) for entry in entries if requester.name in (entry.actor, entry.subject)] == [
        ("operator", "granted"),
        (requester.name, "asked"),
        (requester.name, "cancelled"),
        ("operator", "revoked"),
    ]

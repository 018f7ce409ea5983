import re
import socket
from urllib.parse import urlsplit

import psutil
import pytest

from support.federation import PRIVATE, build_mean_analysis, build_script_analysis
from support.scripts import build_star_script
from support.servers import find_free_port
from system.console.conftest import PASSWORD, extract_text, is_listening, is_signed_in
from wardstar.api.node_messages import Assignment
from wardstar.audit import Entry, verify_chain
from wardstar.privacy.keys import compute_fingerprint
from wardstar_node.console import decisions, records, sessions, steward_accounts
from wardstar_node.governance import policy, rollback_detection

LOW_COST_ANALYSIS = build_mean_analysis(privacy=PRIVATE | {"epsilon": 0.1})


@pytest.fixture(scope="module")
def steward(hub):
    return hub.create_steward_client("berlin", "dana")


def submit_pending(hub, analysis):
    return hub.wait_for_state("berlin", hub.client.submit(analysis).id, "pending").id


def list_audit_actions(hub, subject):
    return [
        (entry.actor, entry.action)
        for entry in hub.open_node("berlin").audit.iter_entries()
        if entry.subject == subject
    ]


def list_listening_addresses(process):
    return [
        tuple(connection.laddr)
        for connection in psutil.Process(process.pid).net_connections()
        if connection.status == "LISTEN"
    ]


def test_console_listens_on_loopback_while_stewards_exist_and_shows_errors(hub):
    hub.add_site("porto", [(1, 50)])
    hub.wait_until_online()
    process = hub.processes["porto"]
    assert list_listening_addresses(process) == []
    with socket.create_server(("127.0.0.1", port := find_free_port())):
        link = hub.run_node_command("porto", "steward", "Pia", "--port", port).stdout.strip()
        hub.wait_until(
            lambda: f"cannot listen on port {port}" in hub.get_log_path("porto").read_text(), "the complaint"
        )
    hub.wait_until(lambda: is_listening(port), "the page")
    assert list_listening_addresses(process) == [("127.0.0.1", port)]
    assert "Welcome, pia" in extract_text(hub.create_node_console_client("porto").get(link))
    assert urlsplit(hub.get_node_console_url("porto")).path not in hub.get_log_path("porto").read_text()
    assert (hub.directory / "porto" / steward_accounts.ACCOUNTS_FILE).stat().st_mode & 0o077 == 0
    steward = hub.create_steward_client("porto", "pia")
    hub.create_signed_in_client("operator", "operator").post("/people/porto/revoke")
    hub.update_config("porto", min_sites="some")
    for error_text in ("This token was revoked", "keeps its last good configuration"):
        hub.wait_until(
            lambda error_text=error_text: error_text in extract_text(steward.get("/")), "the page to say what is wrong"
        )
    hub.run_node_command("porto", "steward", "pia", "--remove")
    hub.wait_until(lambda: not list_listening_addresses(process), "the page to close")
    hub.create_setup_link("porto", "pia")
    hub.processes.pop("porto").terminate()
    assert process.wait(30) == 0
    assert [site.name for site in hub.client.sites()] == ["berlin", "lyon"]


def test_unauthenticated_local_user_has_no_access(hub, steward):
    anonymous_client = hub.create_node_console_client("berlin")
    for page in decisions.pages.routes + records.pages.routes:
        response = anonymous_client.request(page.method, page.path.replace("{id}", "x"))
        assert (response.status_code, "/sign-in" in response.headers["location"]) == (303, True)
    address = urlsplit(hub.get_node_console_url("berlin"))
    for path in ("/", "/sign-in", f"{address.path[:-1]}/sign-in"):
        response = anonymous_client.get(f"http://{address.netloc}{path}")
        assert (response.status_code, address.path in response.text) == (404, False)
    assert anonymous_client.get(address.geturl()).headers["location"] == f"{address.path}/"
    for name, password in (("dana", ""), ("nobody", "")):
        assert anonymous_client.post("/sign-in", data={"name": name, "password": password}).status_code == 401
    cookie = anonymous_client.post("/sign-in", data={"name": "Dana", "password": PASSWORD}).headers["set-cookie"]
    assert set(cookie.split("; ")[1:]) == {"HttpOnly", "SameSite=strict", f"Path={address.path}/"}


def test_failed_sign_ins_are_rate_limited(hub, steward, monkeypatch):
    session_store = sessions.StewardSessionStore(hub.open_node("berlin"))
    for attempt in range(sessions.MAX_FAILURES):
        with pytest.raises(sessions.WrongPasswordError):
            session_store.create_session("dana", f"guess {attempt}")
    with pytest.raises(sessions.TooManyAttemptsError):
        session_store.create_session("dana", PASSWORD)
    monkeypatch.setattr(sessions, "FAILURE_WINDOW_SECONDS", 0)
    assert session_store.find_user(session_store.create_session("dana", PASSWORD)).name == "dana"


def test_setup_link_is_single_use_and_reset_or_removal_ends_session(hub, monkeypatch):
    link, client = hub.create_setup_link("lyon", "eli"), hub.create_node_console_client("lyon")
    assert "at least 12" in extract_text(client.post(link, data={"password": "short", "again": "short"}))
    assert "differ" in extract_text(client.post(link, data={"password": PASSWORD, "again": "other"}))
    client.post(link, data={"password": PASSWORD, "again": PASSWORD})
    assert is_signed_in(client)
    assert "has been used" in extract_text(client.post(link, data={"password": "x" * 12, "again": "x" * 12}))
    second_client = hub.create_steward_client("lyon", "eli")
    assert (is_signed_in(client), is_signed_in(second_client)) == (False, True)
    steward_accounts.remove_steward(hub.open_node("lyon"), "it", "eli")
    assert not is_signed_in(second_client)
    monkeypatch.setattr(steward_accounts, "SETUP_TOKEN_DAYS", -1)
    assert "has expired" in extract_text(client.get(hub.create_setup_link("lyon", "eli")))


def test_rejecting_and_revoking_reach_the_researcher_and_the_log(hub, steward):
    rejected, revoked = submit_pending(hub, LOW_COST_ANALYSIS), submit_pending(hub, LOW_COST_ANALYSIS)
    assert "age: missing" in extract_text(steward.get(f"/requests/{rejected}"))
    steward.post(f"/requests/{rejected}/reject")
    steward.post(f"/requests/{revoked}/approve")
    steward.post(f"/requests/{revoked}/reject")
    assert "rejected the request" in hub.client.wait(rejected).error
    error = hub.client.wait(revoked).error
    assert "revoked the approval" in error
    assert list_audit_actions(hub, revoked) == [("researcher", "asked"), ("dana", "approved"), ("dana", "refused")]
    assert "needs no decision" in extract_text(steward.post(f"/requests/{rejected}/approve"))
    lookup_response = steward.post("/errors", data={"reference": re.search(r"\b[0-9a-f]{8}\b", error)[0]})
    assert lookup_response.headers["location"].endswith(revoked)
    last = verify_chain(map(Entry.model_validate_json, steward.get("/audit.jsonl").text.splitlines()))
    assert last == hub.open_node("berlin").audit.get_last_entry()


def test_a_script_is_approved_up_to_a_cap(hub, steward):
    source = build_star_script(data_type="s3", query=[], epsilon=0.1, sensitivity=1, simple_analysis=False)
    id, node = submit_pending(hub, build_script_analysis(source)), hub.open_node("berlin")
    assert 'name="up_to"' in steward.get(f"/requests/{id}").text
    assert "from 0% to 100%" in extract_text(steward.post(f"/requests/{id}/approve", data={"up_to": "much"}))
    assert "more than is free or allowed" in extract_text(steward.post(f"/requests/{id}/approve", data={"up_to": "0"}))
    steward.post(f"/requests/{id}/approve", data={"up_to": "2.5"})
    assert node.request_repository.find(id).cap == pytest.approx(0.025 * node.ledger.limit)
    hub.client.cancel(id)


def test_overlap_must_be_accepted_by_id(hub, steward):
    first = hub.run(build_mean_analysis(privacy="exact", where={"age": {"at_most": 50}})).id
    id = submit_pending(hub, build_mean_analysis(privacy="exact", where={"age": {"above": 19, "at_most": 50}}))
    assert re.findall(r'name="overlap" value="(\w+)"', steward.get(f"/requests/{id}").text) == [first]
    for accepted in ([], ["another"]):
        assert "It is held back" in extract_text(steward.post(f"/requests/{id}/approve", data={"overlap": accepted}))
    steward.post(f"/requests/{id}/approve", data={"overlap": [first, "another"]})
    assert hub.wait_for_state("berlin", id, "ready").allowed_overlaps == first
    hub.client.cancel(id)


def test_a_peer_is_confirmed_only_with_its_own_fingerprint(hub, steward):
    hub.run(LOW_COST_ANALYSIS)
    node, key = hub.open_node("berlin"), compute_fingerprint(hub.open_node("lyon").credentials.identity.public_key)
    assert "check what you typed" in extract_text(
        steward.post("/peers", data={"site": "lyon", "fingerprint": "0" * 32})
    )
    assert not node.peers.get_confirmed_sites()
    steward.post("/peers", data={"site": "lyon", "fingerprint": key})
    assert node.peers.get_confirmed_sites() == {"lyon"}
    assert list_audit_actions(hub, "lyon")[-1] == ("dana", "pinned a key")


def test_a_restored_ledger_is_settled(hub, steward):
    rollback_detection.require_settlement(node := hub.open_node("berlin"), "it")
    assert "settle the restored ledger" in extract_text(steward.get("/"))
    steward.post("/budget", data={"spent": "40 %"})
    assert "Spent40.0%" in extract_text(steward.get("/budget"))
    assert not node.ledger.is_unsettled


def test_unparsable_request_can_be_viewed(hub, steward):
    policy.receive_request(
        hub.open_node("berlin"), Assignment("unreadable", "researcher", '{"method": "unheard-of"}'), "analysis"
    )
    for path in ("/requests/unreadable", "/errors"):
        assert "there is no method unheard-of" in extract_text(steward.get(path)).replace("`", "")


def test_unparsable_pending_request_does_not_hide_others(hub, steward):
    id, node = submit_pending(hub, LOW_COST_ANALYSIS), hub.open_node("berlin")
    other = submit_pending(hub, LOW_COST_ANALYSIS)
    node.request_repository.update(id, text='{"method": "since-removed"}')
    queue = steward.get("/").text
    assert "CANNOT BE READ" in extract_text(steward.get(f"/requests/{id}"))
    steward.post(f"/requests/{id}/reject")
    hub.client.cancel(other)
    assert f"/requests/{id}" in queue and f"/requests/{other}" in queue
    assert hub.client.wait(id).status == "rejected"

"""The lifecycle of an analysis over plain HTTP."""

import json
from concurrent.futures import ThreadPoolExecutor
from statistics import mean

import pytest
import yaml

from support.federation import build_mean_analysis, build_script_analysis, build_totals_analysis
from support.serialization_samples import STUDY
from system.api.conftest import AGES, SITES, assert_created, assert_problem
from wardstar.document import MAX_BYTES
from wardstar_hub.store.analyses import MAX_OPEN_PER_REQUESTER

ALL_AGES = [age for ages in AGES.values() for age in ages]


def parse_events(response):
    assert response.headers["content-type"].startswith("text/event-stream")
    return (json.loads(line.removeprefix("data:")) for line in response.iter_lines() if line.startswith("data:"))


def test_event_stream_reports_status_until_completion(hub, make_user):
    requester = make_user()
    response = requester.post("/v1/analyses", json=build_totals_analysis(rounds=3))
    id, location = assert_created(response)["id"], response.headers["location"]
    partial_outcome = requester.get(f"{location}/result").json()
    assert (partial_outcome["status"], partial_outcome["result"]) == ("waiting", None)
    with requester.stream("GET", f"{location}/events") as stream:
        statuses = parse_events(stream)
        received = [next(status for status in statuses if {site["state"] for site in status["sites"]} == {"pending"})]
        hub.approve_request(id)
        received += statuses
    assert (received[0]["status"], received[0]["sites"][0]["detail"]) == ("waiting", "waiting for its steward")
    assert (received[-1]["status"], received[-1]["rounds"]) == ("completed", 3)
    assert [status["rounds"] for status in received] == sorted(status["rounds"] for status in received)
    outcome = requester.get(f"{location}/result").json()
    assert (outcome["sites"], outcome["rounds"], len(outcome["result"]["totals"])) == (SITES, 3, 3)
    assert outcome["privacy"] == {"epsilon": 1, "delta": 1e-6, "noise_by": "hub", "sensitivity": "enforced"}
    with requester.stream("GET", f"{location}/events") as stream:
        assert [status["status"] for status in parse_events(stream)] == ["completed"]


@pytest.mark.parametrize(
    ("serialize", "media_type"),
    [(yaml.safe_dump, "application/yaml"), (json.dumps, "application/x-www-form-urlencoded")],
    ids=["YAML", "curl's default"],
)
def test_body_accepts_analysis_file_content(hub, serialize, media_type):
    body = serialize(build_mean_analysis(privacy="exact"))
    id = assert_created(hub.researcher.post("/v1/analyses", content=body, headers={"content-type": media_type}))["id"]
    hub.approve_request(id)
    assert hub.client.wait(id).result["estimate"] == pytest.approx(mean(ALL_AGES))


def test_result_files_are_downloadable(hub, completed_outcome, tmp_path):
    hub.client.save(completed_outcome, tmp_path)
    assert completed_outcome.files == ["größe.txt", "big.bin"]
    assert (tmp_path / "größe.txt").read_text() == "2"
    assert (tmp_path / "big.bin").read_bytes() == bytes(range(256)) * 1024
    for name in ("other.txt", "..%2F..%2Fhub.sqlite", "%2E%2E", "%00"):
        assert_problem(hub.researcher.get(f"/v1/analyses/{completed_outcome.id}/files/{name}"), 404)


def test_analyses_run_concurrently(hub):
    long_running_id = hub.client.submit(build_totals_analysis(rounds=1000, pause=0.2)).id
    next(status for status in hub.client.watch(long_running_id) if status.rounds)

    def count_from(age):
        analysis = {"method": "count", "where": {"age": {"at_least": age}}, "privacy": {"epsilon": 20, "delta": 1e-6}}
        return hub.client.run(analysis).result["estimate"]

    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(count_from, range(20, 70, 10))) == pytest.approx([50, 40, 30, 20, 10], abs=3)
    assert hub.client.status(long_running_id).status == "running"
    hub.client.cancel(long_running_id)


def test_cancelling_a_waiting_analysis(hub, make_user):
    requester = make_user()
    id = assert_created(requester.post("/v1/analyses", json=build_mean_analysis()))["id"]
    hub.wait_for_state("berlin", id, "pending")
    with requester.stream("GET", f"/v1/analyses/{id}/events") as stream:
        for _ in range(2):
            assert requester.post(f"/v1/analyses/{id}/cancel").json()["status"] == "cancelled"
        assert list(parse_events(stream))[-1]["error"] == f"cancelled by {requester.name}"
    hub.wait_for_state("berlin", id, "ended")


def test_cancelling_a_running_analysis(hub):
    id = hub.client.submit(build_totals_analysis(rounds=1000, pause=0.05)).id
    next(status for status in hub.client.watch(id) if status.rounds)
    cancelled = hub.client.cancel(id)
    for site in SITES:
        hub.wait_for_state(site, id, "ended")
    outcome = hub.client.result(id)
    assert (outcome.status, outcome.result, outcome.rounds) == ("cancelled", None, cancelled.rounds)


def test_completed_analysis_cannot_be_cancelled(hub, completed_outcome):
    assert (
        "completed" in assert_problem(hub.researcher.post(f"/v1/analyses/{completed_outcome.id}/cancel"), 409)["detail"]
    )
    assert hub.client.result(completed_outcome.id) == completed_outcome


def test_closing_a_study_cancels_its_analyses(make_user):
    requester = make_user()
    study = assert_created(requester.post("/v1/studies", json=STUDY))["id"]
    id = assert_created(requester.post("/v1/analyses", json=build_mean_analysis(study=study)))["id"]
    problem_body = assert_problem(requester.post("/v1/analyses", json=build_mean_analysis("weight", study=study)), 422)
    assert "`weight` is not among its columns" in problem_body["detail"]
    assert requester.post(f"/v1/studies/{study}/close").json()["status"] == "closed"
    assert requester.get(f"/v1/analyses/{id}").json()["error"] == "its study was closed"
    assert_problem(requester.post("/v1/analyses", json=build_mean_analysis(study=study)), 422)


def test_open_analyses_are_limited_for_each_person(make_user):
    requester = make_user()
    ids = [
        assert_created(requester.post("/v1/analyses", json=build_mean_analysis()))["id"]
        for _ in range(MAX_OPEN_PER_REQUESTER)
    ]
    assert "cancel" in assert_problem(requester.post("/v1/analyses", json=build_mean_analysis()), 429)["detail"]
    page = requester.get("/v1/analyses", params={"limit": 3, "offset": 2}).json()
    assert [status["id"] for status in page] == ids[::-1][2:5]
    assert_created(make_user().post("/v1/analyses", json=build_mean_analysis()))
    requester.post(f"/v1/analyses/{ids[0]}/cancel")
    assert_created(requester.post("/v1/analyses", json=build_mean_analysis()))


@pytest.mark.parametrize("send", [bytes, lambda body: iter([body])], ids=["with a length", "in chunks"])
def test_body_size_is_limited(make_user, send):
    requester, max_size_body = make_user(), json.dumps(build_mean_analysis()).encode().ljust(MAX_BYTES)
    assert_created(requester.post("/v1/analyses", content=send(max_size_body)))
    for excess in (1, 20 << 20):
        problem_body = assert_problem(requester.post("/v1/analyses", content=send(max_size_body + b" " * excess)), 413)
        assert "at most 1 MiB" in problem_body["detail"]


@pytest.mark.parametrize(
    ("path", "body", "field", "hint"),
    [
        ("analyses", build_mean_analysis(privacy=None), "privacy", "privacy: exact"),
        ("analyses", build_mean_analysis(privacy={"epsilon": True, "delta": 1e-6}), "privacy.epsilon", "above 0"),
        ("analyses", build_mean_analysis(privacy={"epsilon": 1}), "privacy.delta", "1.0e-6"),
        ("analyses", build_mean_analysis(method="maen"), "method", "mean"),
        ("analyses", build_mean_analysis(site=SITES), "site", "did you mean `sites`"),
        ("analyses", build_mean_analysis(where="age > 40"), "where", "never SQL"),
        ("analyses", build_mean_analysis(variables={}), "variables.age", "range: [low, high]"),
        ("analyses", build_mean_analysis(dataset="heart"), "dataset", "use one of patients"),
        ("analyses", build_mean_analysis(sites=["berlin", "paris"]), "sites", "lyon"),
        ("analyses", build_mean_analysis(sites=["berlin"]), "sites", "add sites"),
        ("analyses", {"method": "star"}, "params.script", "StarModel"),
        ("analyses", build_script_analysis("\nundefined"), "params.script", "line 2"),
        ("studies", STUDY | {"expires": "2020-01-01"}, "expires", "last day"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_body_error_names_field_and_hint(hub, path, body, field, hint):
    problem_body = assert_problem(hub.researcher.post(f"/v1/{path}", json=body), 422)
    (error,) = problem_body["errors"]
    assert error["field"] == field and hint in error["message"]
    assert problem_body["detail"] == f"{field}: {error['message']}"


@pytest.mark.parametrize("media_type", ["application/json", "application/yaml"])
@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff\xfe\0", b'{"\\ud800": 1}', b'{"a": ' * 50_000], ids=len)
def test_unparsable_body_returns_problem_details(hub, body, media_type):
    assert_problem(hub.researcher.post("/v1/analyses", content=body, headers={"content-type": media_type}), 422)


def test_local_model_file_requires_client(make_user):
    variables = {"age": {"range": [18, 100]}, "died": {"levels": [0, 1]}}
    params = {"model": "own.py", "target": "died", "features": ["age"]}
    body = build_mean_analysis() | {"method": "train", "variables": variables, "params": params}
    assert "params.model: names a file" in assert_problem(make_user().post("/v1/analyses", json=body), 422)["detail"]


def test_routing_errors_return_problem_details(hub):
    assert_problem(hub.anonymous.get("/v2/analyses"), 404)
    assert assert_problem(hub.researcher.get("/v1/analyses?limit=0"), 422)["errors"][0]["field"] == "limit"
    wrong_method = hub.researcher.delete("/v1/analyses")
    assert_problem(wrong_method, 405)
    assert wrong_method.headers["allow"] == "GET, POST"

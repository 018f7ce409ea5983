import json
import re
import time
from contextlib import closing

import pytest

from support.federation import PRIVATE, build_mean_analysis
from support.scripts import build_star_script
from system.console.conftest import extract_hidden_fields, extract_text, is_signed_in
from wardstar.audit import Entry, verify_chain
from wardstar.client.hub_client import Client
from wardstar.engine.registry import list_method_names
from wardstar.spec.analysis import Analysis
from wardstar_hub.console import analyses, launch, operation, sites
from wardstar_hub.store.analyses import AnalysisRepository
from wardstar_hub.store.database import SqliteDatabase
from wardstar_hub.store.objects import DirectoryObjectStore

MEAN_FORM = {
    "dataset": "patients",
    "sites": ["berlin", "lyon"],
    "params.column": "age",
    "name": ["age", "sex", "systolic", ""],
    "low": ["18", "", "80", ""],
    "high": ["100", "", "220", ""],
    "levels": ["", "female, male", "", ""],
    "more": ["missing: [0]", "", "", ""],
    "column": ["sex", ""],
    "test": ["one_of", "at_least"],
    "value": ["female", ""],
    "privacy.epsilon": "0.1",
    "privacy.delta": "1e-6",
}
ALL_PAGES = [page for module in (analyses, launch, operation, sites) for page in module.pages.routes]


@pytest.fixture(scope="module")
def researcher(hub):
    return hub.create_signed_in_client()


@pytest.fixture(scope="module")
def operator(hub):
    return hub.create_signed_in_client("operator", "operator")


def test_every_page_needs_a_sign_in(hub):
    anonymous_client = hub.create_anonymous_client()
    for page in ALL_PAGES:
        response = anonymous_client.request(page.method, re.sub(r"{\w+}", "x", page.path))
        assert (response.status_code, response.headers["location"].partition("?")[0]) == (303, "/console/sign-in")


@pytest.mark.parametrize(
    ("role", "forbidden_paths"),
    [("researcher", r"/people|/audit"), ("auditor", r"/people|/launch|.*/(cancel|close|files)"), ("operator", "$^")],
)
def test_page_access_follows_role(hub, role, forbidden_paths):
    client = hub.create_signed_in_client(hub.make_unique_name(role), role)
    for page in ALL_PAGES:
        status = client.request(page.method, re.sub(r"{\w+}", "x", page.path)).status_code
        assert status < 500
        assert (status == 403) == bool(re.match(forbidden_paths, page.path)), page.path


def test_result_is_visible_only_to_requester(hub, researcher, operator):
    id = hub.run(build_mean_analysis(privacy=PRIVATE | {"epsilon": 0.1})).id
    names = re.findall(r'/files/([^"]+)"', researcher.get(f"/analyses/{id}").text)
    assert names == ["report.html", "outcome.json", "mean.csv"]
    for name in names:
        response = researcher.get(f"/analyses/{id}/files/{name}")
        assert response.headers["content-disposition"].startswith("attachment")
        assert "patients" in response.text
        assert operator.get(f"/analyses/{id}/files/{name}").status_code == 403
    assert "Only its requester may see the result" in extract_text(operator.get(f"/analyses/{id}"))
    colleague = hub.create_signed_in_client(hub.make_unique_name("colleague"))
    assert colleague.get(f"/analyses/{id}").status_code == 404
    assert id not in colleague.get("/").text


def test_progress_is_visible_only_to_requester(hub, researcher, operator):
    variables = {"age": {"range": [18, 100]}, "disease": {"levels": [0, 1]}}
    params = {"model": "logistic", "target": "disease", "features": ["age"], "rounds": 5000, "evaluate_every": 1}
    privacy = PRIVATE | {"epsilon": 0.5}
    id = hub.client.submit({"method": "train", "variables": variables, "params": params, "privacy": privacy}).id
    hub.approve_request(id)
    hub.wait_until(lambda: hub.client.status(id).curve, "the curve")
    with Client(hub.issue_key(hub.make_unique_name("auditor"), "auditor")) as auditor:
        statuses = [auditor.status(id), auditor.analyses()[0]]
    pages = [[extract_text(client.get(path)) for path in ("/", f"/analyses/{id}")] for client in (researcher, operator)]
    hub.client.cancel(id)
    assert [(status.id, status.progress, status.curve) for status in statuses] == [(id, None, None)] * 2
    assert [[" of 5000" in page for page in client_pages] for client_pages in pages] == [[True, True], [False, False]]


def test_audit_log_holds_no_hash_of_releases(hub):
    ids = [hub.run({"method": "count", "privacy": PRIVATE | {"epsilon": 0.1}}).id for _ in range(2)]
    with hub.create_http_client(hub.make_unique_name("auditor"), "auditor") as auditor:
        log = auditor.get("/v1/audit").json()
    first, second = ([e["details"] for e in log if (e["subject"], e["action"]) == (id, "released")] for id in ids)
    assert first == second == [{"round": 1}]


def test_specification_is_shown_after_result_deletion(hub, researcher):
    id = hub.run(build_mean_analysis(privacy=PRIVATE | {"epsilon": 0.1}, purpose="long ago")).id
    with closing(SqliteDatabase(hub.directory / "hub")) as database:
        AnalysisRepository(database, DirectoryObjectStore(hub.directory / "hub")).results.delete_expired_results(
            time.time()
        )
    page = extract_text(researcher.get(f"/analyses/{id}"))
    assert "has deleted this result" in page and "purpose: long ago" in page
    assert "Only its requester" not in page


def test_session_cookie_is_secure_and_ends_on_sign_out(hub):
    client, cookie_copy_client = hub.create_anonymous_client(), hub.create_anonymous_client()
    response = client.post("/sign-in", data={"key": hub.key, "then": "/sites"})
    cookie, *attributes = response.headers["set-cookie"].split("; ")
    assert cookie.startswith("__Host-")
    assert set(attributes) == {"Secure", "HttpOnly", "SameSite=lax", "Path=/"}
    assert response.headers["location"] == "/console/sites"
    cookie_copy_client.headers["cookie"] = cookie
    assert is_signed_in(cookie_copy_client)
    assert cookie_copy_client.get(hub.console_url.replace("/console", "/v1/me")).status_code == 401
    client.post("/sign-out")
    assert not is_signed_in(cookie_copy_client)


@pytest.mark.parametrize(
    "next_path", ["https://elsewhere.example", "//elsewhere.example", "/\\elsewhere.example", "/\r\nx: y"]
)
def test_sign_in_has_no_open_redirect(hub, next_path):
    response = hub.create_anonymous_client().post("/sign-in", data={"key": hub.key, "then": next_path})
    assert response.headers["location"].startswith("/console/")


def test_the_operator_gives_a_key_and_revoking_it_ends_the_session(hub, operator):
    name = hub.make_unique_name("newcomer")
    page_response = operator.post("/people/tokens", data={"name": name, "role": "auditor", "days": "1"})
    client = hub.create_anonymous_client()
    client.post("/sign-in", data={"key": (key := re.search(r"wardstar://[^<]+", page_response.text)[0])})
    assert client.get("/audit").status_code == 200
    assert name in operator.get("/people").text
    operator.post(f"/people/{name}/revoke")
    assert not is_signed_in(client)
    assert name not in operator.get("/people").text
    assert "was revoked" in extract_text(client.post("/sign-in", data={"key": key}))


def test_a_session_ends_when_its_token_expires(hub, operator):
    page_response = operator.post(
        "/people/tokens", data={"name": hub.make_unique_name("brief"), "role": "auditor", "days": 3 / 86400}
    )
    client = hub.create_anonymous_client()
    assert (
        client.post("/sign-in", data={"key": re.search(r"wardstar://[^<]+", page_response.text)[0]}).status_code == 303
    )
    time.sleep(3)
    assert not is_signed_in(client)


def test_node_token_and_invitation_cannot_sign_in(hub):
    for key in (
        hub.open_node("berlin").credentials.access.token,
        hub.issue_key(hub.make_unique_name("site"), "invitation"),
    ):
        response = hub.create_anonymous_client().post("/sign-in", data={"key": key})
        assert (response.status_code, "set-cookie" in response.headers) == (403, False)


def test_every_method_has_a_form(researcher):
    for method in list_method_names():
        assert researcher.get(f"/launch/with/{method}").status_code == 200


def test_launch_previews_cost_and_is_idempotent(hub):
    client = hub.create_signed_in_client(name := hub.make_unique_name("careful"))
    with Client(hub.issue_key(name, "researcher")) as api:
        confirmation = extract_hidden_fields(client.post("/launch/with/mean", data=MEAN_FORM))
        assert Analysis.model_validate_json(confirmation["analysis"]).model_dump(
            mode="json", exclude_defaults=True
        ) == {
            "method": "mean",
            "dataset": "patients",
            "sites": ["berlin", "lyon"],
            "where": {"sex": {"one_of": ["female"]}},
            "variables": {"age": {"range": [18, 100], "missing": ["0"]}, "sex": {"levels": ["female", "male"]}},
            "params": {"column": "age"},
            "privacy": {"epsilon": 0.1, "delta": 1e-6},
        }
        assert api.analyses() == []
        locations = {client.post("/launch", data=confirmation).headers["location"] for _ in range(2)}
        (launched,) = api.analyses()
        assert locations == {f"/console/analyses/{launched.id}"}
        api.cancel(launched.id)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"privacy.epsilon": ""}, "privacy.epsilon: is missing"),
        ({"privacy.epsilon": "nan"}, "privacy.epsilon: must be a number above 0"),
        ({"params.column": "weight"}, "variables.weight: needs its range"),
        ({"sites": []}, "sites: choose the sites"),
        ({"sites": ["berlin"]}, "answers only among 2 sites"),
        ({"value": ["", ""]}, "where.sex: a condition needs a column and a value"),
        ({"levels": ["", "[female", "", ""]}, "variables.sex: cannot be read"),
        ({"more": ["a} #", "", "", ""]}, "variables.age.a: is not a field"),
        ({"name": ["age", "sex", "age", ""]}, "variables.age: is given twice"),
    ],
)
def test_invalid_form_is_shown_again_with_its_values(researcher, change, message):
    response = researcher.post("/launch/with/mean", data=MEAN_FORM | change | {"purpose": 'my "own" words'})
    assert response.status_code == 422
    assert message in extract_text(response)
    assert 'value="my &#34;own&#34; words"' in response.text


def test_custom_model_is_shown_as_code_and_requires_packing(hub, researcher):
    def request_cost_page(**extra_params):
        params = {"model": "task.py", "target": "age", "features": ["systolic"], **extra_params}
        analysis = build_mean_analysis(method="train", params=params)
        analysis["variables"]["systolic"] = {"range": [80, 220]}
        return researcher.post("/launch/file", files={"file": ("a.json", json.dumps(analysis))})

    source = "def model():\n    pass\n"
    for response in (request_cost_page(), request_cost_page(source=source)):
        assert (response.status_code, "submit this with wardstar run" in extract_text(response)) == (422, True)
    page_response = request_cost_page(source=source, start_from="blake3-" + "0" * 64)
    assert "<li>def model():</li>" in page_response.text and "source:" not in extract_text(page_response)
    assert "params.source" not in researcher.get("/launch/with/train").text


def test_uploaded_script_cost_is_per_round(researcher):
    source = build_star_script(data_type="s3", query=[], epsilon=1, sensitivity=1, simple_analysis=False, max_rounds=3)
    response = researcher.post("/launch/file", files={"file": ("count.py", source)})
    assert re.search("14.6% a round.* up to 3 rounds", extract_text(response))
    assert json.loads(extract_hidden_fields(response)["analysis"])["params"] == {"script": source}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", b"", "It is empty"),
        ("a.yaml", b"method: [", "not valid YAML"),
        ("a.yaml", b"method: count", "privacy: is missing"),
        ("a.py", b"\xff\xfe", "not UTF-8"),
        ("a.yaml", b" " * (1 << 21), "at most 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_shows_error(researcher, name, content, message):
    assert message in extract_text(researcher.post("/launch/file", files={"file": (name, content)}))


def test_audit_log_is_paginated_and_fully_exported(hub, operator):
    for _ in range(60):
        operator.post("/people/invitations", data={"site": "invited", "invitation_days": "1"})
    operator.post("/people/invited/revoke")
    last = verify_chain(map(Entry.model_validate_json, operator.get("/audit.jsonl").text.splitlines()))
    assert (last.actor, last.action, last.subject) == ("operator", "revoked", "invited")
    numbers, path = [], "/audit"
    while path:
        page = operator.get(path).text
        numbers += map(int, re.findall(r'<tr>\s*<td class="muted tight">(\d+)<', page))
        path = next(iter(re.findall(r'href="/console([^"]+)">Older', page)), None)
    assert numbers == list(range(last.number, 0, -1))

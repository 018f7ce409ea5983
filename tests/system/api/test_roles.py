"""Authorisation of every route for every kind of caller, and the visibility of resources."""

import pytest

from support.federation import build_mean_analysis
from support.serialization_samples import STUDY
from system.api.conftest import assert_created, assert_problem

USER_ROLES = {"operator", "researcher", "auditor"}
REQUESTER_ROLES = {"operator", "researcher"}
VALID_CALLERS = USER_ROLES | {"node", "invitation"}
ALL_CALLERS = VALID_CALLERS | {"no token", "unknown", "expired", "revoked"}

# Per route: the allowed callers, and their status code for an empty body and an unknown id.
ROUTES = {
    "GET /healthz": (ALL_CALLERS, 200),
    "GET /readyz": (ALL_CALLERS, 200),
    "PUT /v1/uploads/{reference}": (REQUESTER_ROLES, 422),
    "GET /metrics": (ALL_CALLERS, 200),
    "GET /ca.pem": (ALL_CALLERS, 200),
    "GET /v1/me": (USER_ROLES, 200),
    "GET /v1/sites": (USER_ROLES, 200),
    "GET /v1/methods": (USER_ROLES, 200),
    "POST /v1/analyses": (REQUESTER_ROLES, 422),
    "GET /v1/analyses": (USER_ROLES, 200),
    "GET /v1/analyses/{id}": (USER_ROLES, 404),
    "GET /v1/analyses/{id}/events": (USER_ROLES, 404),
    "GET /v1/analyses/{id}/result": (REQUESTER_ROLES, 404),
    "GET /v1/analyses/{id}/files/{name}": (REQUESTER_ROLES, 404),
    "POST /v1/analyses/{id}/cancel": (REQUESTER_ROLES, 404),
    "POST /v1/studies": (REQUESTER_ROLES, 422),
    "GET /v1/studies": (USER_ROLES, 200),
    "GET /v1/studies/{id}": (USER_ROLES, 404),
    "POST /v1/studies/{id}/close": (REQUESTER_ROLES, 404),
    "POST /v1/invitations": ({"operator"}, 422),
    "POST /v1/tokens": ({"operator"}, 422),
    "DELETE /v1/tokens/{name}": ({"operator"}, 404),
    "GET /v1/audit": ({"operator", "auditor"}, 200),
    "POST /v1/node/join": ({"invitation"}, 422),
    "PUT /v1/node/token": ({"node"}, 422),
    "GET /v1/node/mark": ({"node"}, 200),
    "PUT /v1/node/report": ({"node"}, 422),
    "GET /v1/node/agenda": ({"node"}, 200),
    "POST /v1/node/analyses/{id}/rounds": ({"node"}, 409),
}


@pytest.fixture(scope="module")
def callers(hub):
    tokens = {role: hub.issue_token(hub.make_unique_name(role), role) for role in (*USER_ROLES, "invitation")}
    tokens |= {
        "node": hub.enrol_site(hub.make_unique_name("site")),
        "unknown": "0" * 48,
        "expired": hub.issue_token(hub.make_unique_name("expired"), "operator", days=1e-12),
        "revoked": hub.issue_token("revoked", "operator"),
    }
    hub.operator.delete("/v1/tokens/revoked").raise_for_status()
    return {kind: hub.create_token_client(token) for kind, token in tokens.items()} | {"no token": hub.anonymous}


def test_route_table_covers_every_route(openapi_schema):
    operations = {
        f"{method.upper()} {path}": definition
        for path, item in openapi_schema["paths"].items()
        for method, definition in item.items()
    }
    assert set(operations) == set(ROUTES)
    for route, operation in operations.items():
        assert ("security" in operation) == (ROUTES[route][0] != ALL_CALLERS), route


@pytest.mark.parametrize("route", ROUTES)
def test_a_route_admits_only_its_roles(callers, route):
    method, path = route.format(id="nothing", name="nobody", reference="nothing").split()
    allowed_callers, status = ROUTES[route]
    assert set(callers) == ALL_CALLERS
    for kind, client in callers.items():
        response = client.request(method, path)
        expected = status if kind in allowed_callers else 403 if kind in VALID_CALLERS else 401
        assert response.status_code == expected, kind
        if expected >= 400:
            assert_problem(response, expected)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("no token", "Bearer TOKEN"), ("unknown", "unknown"), ("expired", "expired"), ("revoked", "revoked")],
)
def test_rejected_token_error_names_cause(callers, kind, cause):
    assert cause in assert_problem(callers[kind].get("/v1/me"), 401)["detail"]


@pytest.mark.parametrize(
    ("collection", "body", "actions"),
    [
        ("analyses", build_mean_analysis(), ["GET ", "GET /events", "GET /result", "GET /files/a", "POST /cancel"]),
        ("studies", STUDY, ["GET ", "POST /close"]),
    ],
)
def test_researchers_see_only_their_own(make_user, collection, body, actions):
    owner, other, auditor, operator = make_user(), make_user(), make_user("auditor"), make_user("operator")
    id = assert_created(owner.post(f"/v1/{collection}", json=body))["id"]

    def list_ids(client):
        return [resource["id"] for resource in client.get(f"/v1/{collection}").json()]

    assert (list_ids(owner), list_ids(other)) == ([id], [])
    assert id in list_ids(auditor) and id in list_ids(operator)
    for method, suffix in (action.split(" ") for action in actions):
        forbidden_response, missing_response = (
            other.request(method, f"/v1/{collection}/{resource_id}{suffix}") for resource_id in (id, "nothing")
        )
        assert assert_problem(forbidden_response, 404) == assert_problem(missing_response, 404)
    assert auditor.get(f"/v1/{collection}/{id}").json()["status"] in ("waiting", "open")
    ended = operator.post(f"/v1/{collection}/{id}{actions[-1].split()[1]}").json()
    assert ended["status"] in ("cancelled", "closed")


def test_study_is_usable_only_by_requester(hub, make_user):
    id = assert_created(hub.researcher.post("/v1/studies", json=STUDY))["id"]
    for other in (make_user(), make_user("operator")):
        problem_body = assert_problem(other.post("/v1/analyses", json=build_mean_analysis(study=id)), 422)
        assert problem_body["errors"][0]["field"] == "study"
    hub.researcher.post(f"/v1/studies/{id}/close").raise_for_status()


@pytest.mark.parametrize("part", ["result", "files/größe.txt", "files/big.bin"])
def test_only_the_requester_gets_a_result(hub, completed_outcome, make_user, part):
    path = f"/v1/analyses/{completed_outcome.id}/{part}"
    assert hub.researcher.get(path).status_code == 200
    for role, status in {"researcher": 404, "operator": 403, "auditor": 403}.items():
        assert_problem(make_user(role).get(path), status)


def test_a_node_sees_only_what_involves_its_site(hub, make_user):
    id = assert_created(make_user().post("/v1/analyses", json=build_mean_analysis()))["id"]
    uninvolved_node = hub.create_token_client(hub.enrol_site(hub.make_unique_name("site")))
    assert id.encode() not in uninvolved_node.get("/v1/node/agenda").raise_for_status().content
    assert_problem(uninvolved_node.post(f"/v1/node/analyses/{id}/rounds"), 409)


def test_metrics_contain_no_names(hub):
    text = hub.anonymous.get("/metrics").text
    assert 'wardstar_sites{state="online"}' in text and 'wardstar_analyses{status="running"}' in text
    assert "berlin" not in text and "researcher" not in text

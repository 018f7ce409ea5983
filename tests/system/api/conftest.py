"""One hub and two nodes, shared by the API tests. The nodes approve requests from `researcher` automatically."""

import secrets
from contextlib import ExitStack
from itertools import count

import pytest

from support.federation import APPROVE_ALL, ProcessFederation, build_script_analysis
from wardstar.api.connection import hash_token
from wardstar.api.node_messages import TokenRegistration, encode_message

SITES = ["berlin", "lyon"]
AGES = {"berlin": range(20, 50), "lyon": range(50, 70)}
PROBLEM_MEDIA_TYPE = "application/problem+json"

TWO_FILE_SCRIPT = """
from flame.star import StarAggregator, StarAnalyzer, StarModel

class Here(StarAnalyzer):
    def analysis_method(self, data, aggregator_results):
        return 1

class AddUp(StarAggregator):
    def aggregation_method(self, analysis_results):
        return [sum(analysis_results), bytes(range(256)) * 1024]

    def has_converged(self, result, last_result):
        return True

StarModel(
    Here, AddUp, data_type="s3", multiple_results=True, output_type=["str", "bytes"], filename=["größe.txt", "big.bin"]
)
"""


class ApiFederation(ProcessFederation):
    def __enter__(self):
        self.clients, self._name_counter = ExitStack(), count()
        super().__enter__()
        self.clients.enter_context(self.client)
        self.operator = self.create_http_client("operator", "operator")
        self.researcher = self.create_http_client()
        self.anonymous = self.create_http_client(role=None)
        return self

    def __exit__(self, *error):
        self.clients.close()
        super().__exit__(*error)

    def create_http_client(self, name="researcher", role="researcher"):
        return self.clients.enter_context(super().create_http_client(name, role))

    def create_token_client(self, token):
        client = self.create_http_client(role=None)
        client.headers["authorization"] = f"Bearer {token}"
        return client

    def make_unique_name(self, name):
        return f"{name}-{next(self._name_counter)}"

    def issue_token(self, name, role="researcher", **fields):
        """Return a token that the operator has created through the API."""
        if role == "invitation":
            return assert_created(self.operator.post("/v1/invitations", json={"site": name, **fields}))["token"]
        return assert_created(self.operator.post("/v1/tokens", json={"name": name, "role": role, **fields}))["token"]

    def enrol_site(self, site):
        """Enrol `site` without starting a node, and return its token."""
        token, join_body = generate_token()
        self.create_token_client(self.issue_token(site, "invitation")).post(
            "/v1/node/join", content=join_body
        ).raise_for_status()
        return token


def generate_token():
    token = secrets.token_hex(24)
    return token, encode_message(TokenRegistration(hash_token(token)))


def assert_created(response):
    assert response.status_code == 201, response.text
    return response.json()


def assert_problem(response, status):
    """Assert that `response` is an RFC 9457 problem with `status`, and return its body."""
    assert (response.status_code, response.headers["content-type"]) == (status, PROBLEM_MEDIA_TYPE), response.text
    body = response.json()
    assert (body["type"], body["status"], body["title"]) == ("about:blank", status, response.reason_phrase)
    assert body["detail"]
    assert (response.headers.get("www-authenticate") == "Bearer") == (status == 401)
    return body


@pytest.fixture(scope="package")
def hub(tmp_path_factory):
    with ApiFederation(tmp_path_factory.mktemp("api")) as federation:
        for site, ages in AGES.items():
            federation.add_site(site, enumerate(ages), rules=[APPROVE_ALL], allow_exact=True, budget={"epsilon": 1000})
        federation.wait_until_online()
        yield federation
    assert "Traceback" not in federation.get_log_path("hub").read_text()


@pytest.fixture(scope="package")
def openapi_schema(hub):
    return hub.anonymous.get("/openapi.json").json()


@pytest.fixture(scope="package")
def completed_outcome(hub):
    """The researcher's outcome, with one file that is stored in the database and one in the object store."""
    outcome = hub.run(build_script_analysis(TWO_FILE_SCRIPT))
    assert outcome.status == "completed", outcome.error
    return outcome


@pytest.fixture
def make_user(hub):
    """A factory of clients for users whom no rule approves. Their waiting analyses are cancelled on teardown."""
    user_names = []

    def create_client(role="researcher"):
        client = hub.create_token_client(hub.issue_token(name := hub.make_unique_name("person"), role))
        client.name = name
        user_names.append(name)
        return client

    yield create_client
    for analysis in hub.operator.get("/v1/analyses", params={"limit": 1000}).json():
        if analysis["requester"] in user_names and analysis["status"] == "waiting":
            hub.operator.post(f"/v1/analyses/{analysis['id']}/cancel")

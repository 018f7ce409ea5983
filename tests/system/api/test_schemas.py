"""Conformance of the hub to its OpenAPI schema, and of the migrations to the database schema."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import inspect

from support.federation import build_mean_analysis
from support.requirements import skip_or_fail
from system.api.conftest import PROBLEM_MEDIA_TYPE, assert_created
from wardstar_hub.address import Address
from wardstar_hub.store.database import SqliteDatabase
from wardstar_hub.store.schema import metadata

MAX_EXAMPLES = os.environ.get("WARDSTAR_FUZZ_EXAMPLES", "30")
OPERATION_FILTERS = {
    "operator": {"exclude-tag": "node"},
    "node": {"include-tag": "node", "exclude-operation-id": "join"},
    "invitation": {"include-operation-id": "join"},
}
CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
    "ignored_auth",
    "unsupported_method",
]


def find_references(tree):
    if isinstance(tree, dict) and "$ref" in tree:
        yield tree["$ref"]
    if isinstance(tree, dict | list):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from find_references(branch)


def list_operations(schema):
    return [(method, path, operation) for path, item in schema["paths"].items() for method, operation in item.items()]


def test_every_reference_resolves_and_every_definition_is_used(openapi_schema):
    assert set(find_references(openapi_schema)) == {
        f"#/components/schemas/{name}" for name in openapi_schema["components"]["schemas"]
    }


def test_every_operation_is_described(openapi_schema):
    for method, path, operation in list_operations(openapi_schema):
        responses = operation["responses"]
        assert operation["description"], path
        assert all(list(responses[errors]["content"]) == [PROBLEM_MEDIA_TYPE] for errors in ("4XX", "5XX")), path
        bodies = [responses[status] for status in ("200", "201") if status in responses]
        assert bodies or "204" in responses, path
        if method in ("post", "put") and not path.endswith(("/cancel", "/close")):
            bodies.append(operation["requestBody"])
        for body in bodies:
            assert all(content.get("schema") or content.get("itemSchema") for content in body["content"].values()), path


def test_the_examples_are_accepted(openapi_schema, make_user):
    operator, accepted = make_user("operator"), {}
    for _, path, operation in list_operations(openapi_schema):
        if body := operation.get("requestBody", {}).get("content", {}).get("application/json"):
            accepted[path] = assert_created(operator.post(path, json=body["example"]))
    assert len(accepted) == 4
    operator.post(f"/v1/studies/{accepted['/v1/studies']['id']}/close").raise_for_status()


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("role", ["operator", "node", "invitation"])
def test_schemathesis_reports_no_failures(hub, make_user, tmp_path, role):
    if not find_spec("schemathesis"):
        skip_or_fail("schemathesis is not installed; it is in the extra `fuzz`")
    site = hub.make_unique_name("site")
    caller = (
        make_user(role)
        if role == "operator"
        else hub.create_token_client(hub.enrol_site(site) if role == "node" else hub.issue_token(site, role))
    )
    cancelled_id = hub.client.cancel(
        assert_created(hub.researcher.post("/v1/analyses", json=build_mean_analysis(dropouts=1)))["id"]
    ).id
    hub.issue_token(disposable_name := hub.make_unique_name("spare"))
    address = Address.read(hub.directory / "hub")
    (tmp_path / "ca.pem").write_text(address.authority)
    # Pin two parameters: an event stream lasts until its analysis ends, and other tests' tokens must not be revoked.
    (tmp_path / "schemathesis.toml").write_text(f"""
        [[operations]]
        include-operation-id = "watch_analysis"
        parameters = {{ id = "{cancelled_id}" }}
        [[operations]]
        include-operation-id = "revoke_tokens"
        parameters = {{ name = "{disposable_name}" }}
    """)
    options = {
        **OPERATION_FILTERS[role],
        "header": f"Authorization: {caller.headers['authorization']}",
        "tls-verify": "ca.pem",
        "phases": "examples,coverage,fuzzing",
        "checks": ",".join(CHECKS),
        "max-examples": MAX_EXAMPLES,
        "seed": 1,
        "generation-database": "none",
        "request-timeout": 30,
        "suppress-health-check": "all",
    }
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{address.url}/openapi.json", "--no-color"]
    command += (f"--{name}={value}" for name, value in options.items())
    process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    print(process.stdout, process.stderr)
    assert process.returncode == 0 and " generated, " in process.stdout


def test_migrations_match_schema(tmp_path):
    with SqliteDatabase(tmp_path).read() as connection:
        context = MigrationContext.configure(connection, opts={"compare_server_default": True})
        assert compare_metadata(context, metadata) == []
        for table in metadata.sorted_tables:
            key = inspect(connection).get_pk_constraint(table.name)["constrained_columns"]
            assert key == table.primary_key.columns.keys()

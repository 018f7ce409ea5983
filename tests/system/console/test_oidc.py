"""Sign-in against npm's oidc-provider, which must be on NODE_PATH."""

import json
import os
import re
import subprocess
from pathlib import Path
from unittest import mock

import httpx
import pytest
from playwright.sync_api import expect

from support import requirements
from support.servers import find_free_port
from system.console.conftest import ConsoleFederation, extract_text, is_listening, is_signed_in
from wardstar.errors import InvalidInputError
from wardstar_hub.console.oidc_settings import OIDC_ENV_PREFIX, read_oidc_settings
from wardstar_hub.store.identities import Identity

SETTINGS = {
    "CLIENT_ID": "hub",
    "CLIENT_SECRET": "test-secret",
    "ROLES_CLAIM": "realm_access.roles",
    "RESEARCHER": "scientists",
    "OPERATOR": "admins",
}


def build_environment(**settings):
    return {OIDC_ENV_PREFIX + name: value for name, value in (SETTINGS | settings).items()}


class OidcFederation(ConsoleFederation):
    def start_provider(self, port):
        self.issuer, self.accounts = f"http://localhost:{port}", {}
        arguments = [
            Path(__file__).with_name("provider.cjs"),
            port,
            f"{self.console_url}/oidc/callback",
            self._accounts_path,
        ]
        with self.get_log_path("provider").open("ab") as log:
            self.processes["provider"] = subprocess.Popen(["node", *map(str, arguments)], stdout=log, stderr=log)
        self.wait_until(lambda: is_listening(port), "the provider")

    @property
    def _accounts_path(self):
        return self.directory / "accounts.json"

    def set_account(self, subject, username, *roles):
        self.accounts[subject] = {"preferred_username": username, "realm_access": {"roles": roles}}
        self._accounts_path.write_text(json.dumps(self.accounts))

    def get_callback_url(self, client, subject, **param_overrides):
        """Sign in as `subject` at the provider, and return the URL to which it redirects the browser."""
        authorization_url = httpx.URL(client.get("/oidc").headers["location"]).copy_merge_params(param_overrides)
        with httpx.Client(base_url=self.issuer) as provider_client:
            form_url = provider_client.get(authorization_url).headers["location"]
            resume_url = provider_client.get(form_url, params={"subject": subject}).headers["location"]
            return provider_client.get(resume_url).headers["location"]

    def sign_in(self, subject):
        client = self.create_anonymous_client()
        return client, client.get(self.get_callback_url(client, subject))

    def get_user_name(self, subject):
        client, _ = self.sign_in(subject)
        return re.search(r'<span title="([^,]+),', client.get("/").text)[1]


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    if subprocess.run(
        [requirements.require_program("node"), "-e", "require.resolve('oidc-provider')"], capture_output=True
    ).returncode:
        requirements.skip_or_fail("npm's oidc-provider is not on NODE_PATH")
    port = find_free_port()
    with (
        mock.patch.dict(os.environ, build_environment(ISSUER=f"http://localhost:{port}")),
        OidcFederation(tmp_path_factory.mktemp("oidc")) as federation,
    ):
        federation.while_down = federation.create_anonymous_client().get("/oidc")
        federation.start_provider(port)
        yield federation
    assert "Traceback" not in federation.get_log_path("hub").read_text()


def test_sign_in_redirects_to_requested_page(hub, new_tab):
    hub.set_account("browsing", "Zoë.Example@uni.example", "admins")
    tab = new_tab()
    tab.goto(f"{hub.console_url}/people")
    tab.get_by_role("link", name="Sign in with your organisation").click()
    tab.get_by_role("textbox").fill("browsing")
    tab.get_by_role("button").click()
    expect(tab.get_by_role("row", name=re.compile(r"zoe-example\.\w{10}@sso operator"))).to_be_visible(timeout=60_000)


def test_key_sign_in_is_offered_when_provider_is_down(hub):
    assert hub.while_down.status_code == 502
    assert "cannot be reached" in extract_text(hub.while_down)
    assert "Sign in with a key" in extract_text(hub.while_down)


def test_role_follows_claims_and_is_required(hub):
    hub.set_account("changing", "changing", "scientists", "admins")
    first, _ = hub.sign_in("changing")
    assert first.get("/people").status_code == 200
    hub.set_account("changing", "changing", "scientists")
    second, _ = hub.sign_in("changing")
    assert [client.get("/people").status_code for client in (first, second)] == [403, 403]
    hub.set_account("changing", "changing", "operator", "researcher", "admins-of-something-else")
    third, error_response = hub.sign_in("changing")
    assert "has no role at this hub" in extract_text(error_response)
    assert not any(map(is_signed_in, (first, second, third)))


def test_identity_names_cannot_collide(hub):
    hub.issue_key("alice", "researcher")
    hub.set_account("first", "alice", "scientists")
    name = hub.get_user_name("first")
    for subject, username in (("second", "alice"), ("third", name)):
        hub.set_account(subject, username, "scientists")
    assert len({"alice", name, hub.get_user_name("second"), hub.get_user_name("third")}) == 4
    hub.set_account("first", "renamed", "scientists")
    assert hub.get_user_name("first") == name

    hub.issue_key(Identity(hub.issuer, "late", "bob", None).name, "researcher")
    hub.set_account("late", "bob", "scientists")
    client, error_response = hub.sign_in("late")
    assert "belongs to someone else" in extract_text(error_response)
    assert not is_signed_in(client)


def test_revoked_identity_is_blocked_until_readmitted(hub):
    hub.set_account("barred", "barred", "scientists")
    name = hub.get_user_name("barred")
    client, _ = hub.sign_in("barred")
    operator = hub.create_signed_in_client("operator", "operator")
    operator.post(f"/people/{name}/revoke")
    assert not is_signed_in(client)
    assert "Your access was revoked" in extract_text(hub.sign_in("barred")[1])
    operator.post(f"/people/{name}/readmit")
    assert not is_signed_in(client)
    assert hub.get_user_name("barred") == name


def test_callback_is_single_use_and_bound_to_browser(hub):
    hub.set_account("careful", "careful", "scientists")
    initiator, other = hub.create_anonymous_client(), hub.create_anonymous_client()
    callback_url = hub.get_callback_url(initiator, "careful")
    assert other.get(callback_url).status_code == 403
    other_state = httpx.URL(other.get("/oidc").headers["location"]).params["state"]
    assert other.get(callback_url).status_code == 403
    assert other.get(httpx.URL(callback_url).copy_set_param("state", other_state)).status_code == 502, (
        "PKCE binds the code"
    )
    assert not is_signed_in(other)
    other.cookies = httpx.Cookies(initiator.cookies)
    assert initiator.get(callback_url).status_code == 303
    assert other.get(callback_url).status_code == 502


def test_an_id_token_with_another_nonce_is_refused(hub):
    hub.set_account("replayed", "replayed", "scientists")
    client = hub.create_anonymous_client()
    assert client.get(hub.get_callback_url(client, "replayed", nonce="another")).status_code == 502
    assert not is_signed_in(client)


def test_sessions_and_attempts_survive_hub_restart(hub):
    hub.set_account("patient", "patient", "scientists")
    (signed_in, _), pending_client = hub.sign_in("patient"), hub.create_anonymous_client()
    callback_url = hub.get_callback_url(pending_client, "patient")
    hub.restart("hub")
    pending_client.get(callback_url)
    assert is_signed_in(pending_client)
    assert is_signed_in(signed_in)


@pytest.mark.parametrize(
    ("claim", "claims", "role"),
    [
        ("groups", {"groups": ["other", "scientists"]}, "researcher"),
        ("groups", {"groups": "admins"}, "operator"),
        ("groups", {"groups": "not-admins"}, None),
        ("groups", {"groups": [None, ""]}, None),
        ("groups", {}, None),
        ("https://hub.example/roles", {"https://hub.example/roles": {"admins": {}}}, "operator"),
        ("a.b", {"a": "admins"}, None),
    ],
)
def test_roles_are_found_in_claims_of_any_shape(claim, claims, role):
    assert (
        read_oidc_settings(build_environment(ISSUER="https://id.example", ROLES_CLAIM=claim)).resolve_role(claims)
        == role
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "OIDC_ISSUER: is missing"),
        ({"ISSUER": "http://id.example"}, "OIDC_ISSUER: must be an address that starts with https://"),
        ({"ISSUER": "https://id.example", "RESEARCHER": "", "OPERATOR": ""}, "OIDC_RESEARCHER: is missing"),
        ({"ISSUER": "https://id.example", "SCOPE": "groups"}, "OIDC_SCOPE: is not a field here; did you mean"),
    ],
)
def test_invalid_setting_error_names_variable(settings, message):
    with pytest.raises(InvalidInputError, match=message):
        read_oidc_settings(build_environment(**settings))

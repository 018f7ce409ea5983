import logging
from urllib.parse import parse_qs

import jwt
import pytest

from wardstar.errors import SourceError
from wardstar_node.sources.registry import open_source

TOKEN_PATH = "/../auth/token"


@pytest.fixture
def source_factory(dataset_factory, fhir_proxy, tmp_path, sleep_calls):
    fhir_proxy.route = lambda path: TOKEN_PATH if path == "/token" else path
    return lambda **auth: open_source(dataset_factory(fhir={"url": fhir_proxy.url, "auth": auth}), tmp_path)


@pytest.fixture
def oauth2_settings(fhir_server, fhir_proxy, tmp_path):
    (tmp_path / "secret").write_text(fhir_server.client_secret)
    return {
        "token_url": f"{fhir_proxy.url}/token",
        "client_id": fhir_server.client_id,
        "client_secret": {"file": "secret"},
    }


@pytest.fixture
def smart_settings_factory(fhir_server, smart_key_directory):
    return lambda name: {
        "token_url": fhir_server.token_url,
        "client_id": name,
        "private_key": {"file": str(smart_key_directory / name)},
        "key_id": "2026",
    }


def count_token_requests(proxy):
    return sum(path.endswith("/token") for path, _ in proxy.requests)


@pytest.mark.parametrize("secret_location", ["header", "body"])
def test_one_token_is_reused_for_all_pages(source_factory, oauth2_settings, fhir_proxy, fhir_server, secret_location):
    assert (
        source_factory(oauth2=oauth2_settings | {"secret_in": secret_location})
        .open_tables()
        .read_patient_table()
        .num_rows
        == 30
    )
    assert count_token_requests(fhir_proxy) == 1
    assert (fhir_server.client_secret in fhir_proxy.bodies[0]) == (secret_location == "body")
    assert all(headers["Authorization"].startswith("Bearer ") for _, headers in fhir_proxy.requests[1:])


@pytest.mark.parametrize("algorithm", ["RS384", "ES384"])
def test_smart_renews_a_token_that_expires_during_a_search(
    source_factory, smart_settings_factory, fhir_proxy, algorithm
):
    def expire_token(response):
        if response.number in (2, 5):
            response.status = 401

    fhir_proxy.response_hook = expire_token
    assert source_factory(smart=smart_settings_factory(algorithm)).open_tables().read_patient_table().num_rows == 30
    assert len({headers["Authorization"] for _, headers in fhir_proxy.requests}) == 3


@pytest.mark.parametrize("algorithm", ["RS384", "ES384"])
def test_each_attempt_sends_a_new_assertion(
    source_factory, smart_settings_factory, fhir_proxy, smart_key_directory, algorithm
):
    def respond_unavailable(response):
        response.status = 503

    fhir_proxy.response_hook, url = respond_unavailable, f"{fhir_proxy.url}/token/"
    with pytest.raises(SourceError, match="gives no token"):
        source_factory(smart=smart_settings_factory(algorithm) | {"token_url": url}).open_tables().read_patient_table()
    assertions = [parse_qs(body)["client_assertion"][0] for body in fhir_proxy.bodies]
    assert jwt.get_unverified_header(assertions[0]) == {"alg": algorithm, "kid": "2026", "typ": "JWT"}
    public_key = jwt.Key.load((smart_key_directory / f"{algorithm}.pub").read_bytes(), algorithm)
    assert len({jwt.decode(assertion, public_key, [algorithm], audience=url)["jti"] for assertion in assertions}) == 5


def test_a_token_is_renewed_before_it_expires(source_factory, oauth2_settings, fhir_proxy):
    def shorten_token_lifetime(response):
        if response.path == TOKEN_PATH:
            response.body["expires_in"] = 0

    fhir_proxy.response_hook = shorten_token_lifetime
    assert source_factory(oauth2=oauth2_settings).open_tables().read_patient_table().num_rows == 30
    assert count_token_requests(fhir_proxy) == 5


@pytest.mark.parametrize(
    ("change", "message", "expected_request_count"),
    [
        ({"access_token": "refused"}, "check `auth`", 2),
        ({"access_token": "a\r\nX: y"}, "gives no token", 1),
        ({"access_token": None}, "gives no token", 1),
        ({"scope": "system/Patient.rs?gender=male"}, "only part of the data", 1),
    ],
)
def test_unusable_token_response_raises_an_error(
    source_factory, oauth2_settings, fhir_proxy, change, message, expected_request_count
):
    fhir_proxy.response_hook = lambda response: response.path == TOKEN_PATH and response.body.update(change)
    with pytest.raises(SourceError, match=message):
        source_factory(oauth2=oauth2_settings).open_tables().read_patient_table()
    assert count_token_requests(fhir_proxy) == expected_request_count


def test_token_request_does_not_follow_redirects(source_factory, oauth2_settings, fhir_proxy, fhir_server):
    def respond_with_redirect(response):
        response.status, response.headers = 307, {"Location": fhir_server.token_url}

    fhir_proxy.response_hook = respond_with_redirect
    with pytest.raises(SourceError, match=r"307.*`token_url`"):
        source_factory(oauth2=oauth2_settings).open_tables().read_patient_table()


def test_invalid_private_key_error_names_the_setting(source_factory, smart_settings_factory, smart_key_directory):
    with pytest.raises(SourceError, match=r"invalid_client.*`private_key`"):
        source_factory(
            smart=smart_settings_factory("RS384") | {"client_id": "unknown"}
        ).open_tables().read_patient_table()
    with pytest.raises(SourceError, match="P-384"):
        source_factory(smart=smart_settings_factory("ES256")).open_tables().read_patient_table()
    with pytest.raises(SourceError, match="not a private key"):
        source_factory(smart=smart_settings_factory("RS384.pub")).open_tables().read_patient_table()


@pytest.mark.parametrize("echoed_at", [1, 2])
def test_no_secret_or_token_reaches_an_error_or_a_log(
    source_factory, oauth2_settings, fhir_proxy, fhir_server, caplog, echoed_at
):
    def echo_secrets(response):
        if response.number == echoed_at:
            error_text = f"{fhir_server.client_secret} {fhir_proxy.requests[-1][1]['Authorization']} may not"
            response.status = 403
            response.body = {"error_description": error_text, "issue": [{"diagnostics": error_text}]}

    caplog.set_level(logging.DEBUG)
    fhir_proxy.response_hook = echo_secrets
    with pytest.raises(SourceError, match="may not") as error:
        source_factory(oauth2=oauth2_settings).open_tables().read_patient_table()
    for secret in (fhir_server.client_secret, fhir_proxy.requests[-1][1]["Authorization"].split()[1]):
        assert secret not in f"{error.value} {caplog.text}"

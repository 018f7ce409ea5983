import pytest

from system.console.conftest import is_signed_in


@pytest.fixture(scope="module", params=["console", "steward's page"])
def client(hub, request):
    return (
        hub.create_signed_in_client()
        if request.param == "console"
        else hub.create_steward_client("lyon", hub.make_unique_name("guard"))
    )


@pytest.mark.parametrize("host", ["rebound.example", "127.0.0.1.rebound.example:80", "localhost:1@rebound.example:2"])
def test_a_foreign_host_is_refused(client, host):
    for path in ("/", "/sign-in", "/static/style.css"):
        assert client.get(path, headers={"host": host}).status_code == 421
    assert client.post("/sign-out", headers={"host": host, "origin": f"http://{host}"}).status_code == 421


def test_a_tunnel_to_another_local_port_works(client):
    assert client.get("/sign-in", headers={"host": "localhost:9"}).status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://elsewhere.example"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "null"},
        {"origin": ""},
        {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"},
        {"sec-fetch-site": "same-site"},
    ],
)
def test_a_form_from_another_site_is_refused(client, headers):
    for path in ("/sign-out", "/sign-in"):
        assert client.post(path, headers=headers).status_code == 403
    assert is_signed_in(client)


def test_another_site_may_link_to_a_page_but_not_load_it(client):
    def get_status_code(destination):
        return client.get("/", headers={"sec-fetch-site": "cross-site", "sec-fetch-dest": destination}).status_code

    assert list(map(get_status_code, ["document", "iframe", "script", "image", "empty"])) == [200, 403, 403, 403, 403]


@pytest.mark.parametrize("path", ["/", "/nothing"])
def test_csp_forbids_inline_and_external_resources(client, path):
    headers = client.get(path).headers
    policy = {name: sources for name, *sources in map(str.split, headers["content-security-policy"].split(";"))}
    assert policy["default-src"] == policy["frame-ancestors"] == ["'none'"]
    assert policy["script-src"] == policy["style-src"] == policy["form-action"] == ["'self'"]
    assert headers["cache-control"] == "no-store"


def test_a_large_form_is_refused_before_any_sign_in(client):
    assert client.post("/sign-in", data={"key": "x" * 20_000}).status_code == 413

from functools import partial

import httpx

from support import requirements
from support.postgres import run_postgres
from support.servers import find_free_port
from system.console.conftest import is_listening
from wardstar_cli.demo.processes import LocalFederation

PROXIED_HEADERS = {"host": "hub.example", "origin": "https://hub.example"}


def test_session_is_shared_by_replicas_and_survives_outage(tmp_path, monkeypatch):
    requirements.require_module("pg8000")
    ports = {"hub": find_free_port(), "other": find_free_port()}
    with run_postgres() as server, LocalFederation(tmp_path) as replicas, httpx.Client(timeout=60) as client:
        monkeypatch.setenv("WARDSTAR_HUB_DATABASE_URL", server.create_database())
        (tmp_path / "hub").mkdir()
        (tmp_path / "other").symlink_to("hub")
        for name, port in ports.items():
            replicas.start(name, "hub", "serve", "--behind-proxy", "--url", "https://hub.example", "--port", str(port))
            replicas.wait_until(partial(is_listening, port), name)
        first_url, second_url = (f"http://127.0.0.1:{port}/console" for port in ports.values())
        client.headers = PROXIED_HEADERS
        assert [client.get(f"{url}/sign-in").status_code for url in (first_url, second_url)] == [200, 200]

        signed_in = client.post(f"{first_url}/sign-in", data={"key": replicas.issue_key("olga", "operator")})
        client.headers["cookie"] = signed_in.headers["set-cookie"].partition(";")[0]
        for path in ("/", "/people", "/audit"):
            assert client.get(second_url + path).status_code == 200
        server.run_pg_ctl("stop")
        during_outage = client.get(f"{first_url}/")
        server.run_pg_ctl("start")
        assert (during_outage.status_code, "database" in during_outage.text) == (503, True)
        replicas.wait_until(
            lambda: all(client.get(f"{url}/").is_success for url in (first_url, second_url)), "the database"
        )
        client.post(f"{second_url}/people/olga/revoke")
        assert client.get(f"{first_url}/").headers["location"] == "/console/sign-in"

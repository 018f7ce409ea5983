"""The hub's settings, and the operator's commands on PostgreSQL."""

import json
import os

import pytest
from sqlalchemy import text

from support.federation import ProcessFederation, build_mean_analysis, run_cli
from support.postgres import PASSWORD
from wardstar.client.hub_client import Client
from wardstar.errors import InvalidInputError, WardstarError
from wardstar.spec.analysis import Analysis
from wardstar_cli.hub.local import open_accounts, open_database
from wardstar_hub.settings import HubSettings, StoreSettings
from wardstar_hub.store import factory
from wardstar_hub.store.analyses import AnalysisRepository
from wardstar_hub.store.postgres import PostgresDatabase


def test_flag_overrides_variable_and_secret_is_read_from_file(tmp_path, monkeypatch):
    (tmp_path / "secret").write_text(f"{PASSWORD}\n")
    for name, value in {"PORT": "1", "LEASE_SECONDS": "3", "DATABASE_PASSWORD_FILE": tmp_path / "secret"}.items():
        monkeypatch.setenv(f"WARDSTAR_HUB_{name}", str(value))
    settings = HubSettings.read(dir=tmp_path, port=0, lease_seconds=None)
    assert (settings.port, settings.lease_seconds, settings.retention_days) == (0, 3, None)
    assert settings.database_password.get_secret_value() == PASSWORD and PASSWORD not in repr(settings)


@pytest.mark.parametrize(
    "variables, expected_message",
    [
        ({"RETENTION_DAYS": "0"}, "WARDSTAR_HUB_RETENTION_DAYS: .* greater than 0"),
        ({"RETENTION_DAYS": "nan"}, "WARDSTAR_HUB_RETENTION_DAYS"),
        ({"S3_BUCKET": "hub"}, "set WARDSTAR_HUB_DATABASE_URL too"),
        ({"S3_SECRET_KEY": PASSWORD}, "set both"),
        ({"DATABASE_URL_FILE": PASSWORD}, "names no readable"),
        ({"DATABASE_URL_FILE": os.devnull}, "is empty"),
        ({"DATABASE_URL_FILE": "file", "DATABASE_URL": PASSWORD}, "remove one"),
        ({"PEER_HOST": "0.0.0.0"}, "this machine's own address"),
    ],
)
def test_invalid_setting_error_names_variable_without_secret(tmp_path, monkeypatch, variables, expected_message):
    for name, value in variables.items():
        monkeypatch.setenv(f"WARDSTAR_HUB_{name}", value)
    with pytest.raises(InvalidInputError, match=expected_message) as caught:
        HubSettings.read(dir=tmp_path)
    assert PASSWORD not in str(caught.value)


@pytest.mark.parametrize(
    "old, new, expected_message",
    [
        ("postgresql:", "mysql:", "write postgresql://"),
        ("postgresql://", "", "write postgresql://"),
        ("hub:", "hub:a@", "percent-encoded"),
        ("hub:", "hub:wrong-", "password authentication failed"),
        ("/hub_", "/other_", "does not exist"),
        ("#", "?sslmode=require", "verified or off"),
        ("#", "?sslmode=verify-full", "CERTIFICATE_VERIFY_FAILED"),
        ("#", "?sslrootcert=/no/such/file", "give a CA certificate"),
    ],
)
def test_invalid_database_url_error_omits_password(postgres_server, old, new, expected_message):
    with pytest.raises(WardstarError, match=expected_message) as caught:
        PostgresDatabase(f"{postgres_server.create_database()}#".replace(old, new).removesuffix("#"))
    assert PASSWORD not in str(caught.value)


def test_database_certificate_is_verified(postgres_server):
    address = postgres_server.create_database().replace(f":{PASSWORD}", "")
    database = PostgresDatabase(f"{address}?sslrootcert={postgres_server.ca.file}", PASSWORD)
    with database.read() as connection:
        assert connection.scalar(text("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"))
    database.close()


def test_asynchronous_commit_is_rejected(postgres_server):
    address = postgres_server.create_database()
    postgres_server.execute_sql(f"ALTER DATABASE {address.rpartition('/')[2]} SET synchronous_commit = off")
    with pytest.raises(WardstarError, match="synchronous_commit"):
        PostgresDatabase(address)


def test_replicas_must_share_object_store(shared_store_variables, postgres_server, tmp_path):
    def open_stores(**changes):
        settings = StoreSettings.read(dir=tmp_path, **changes)
        return factory.open_object_store(settings, factory.open_database(settings))

    open_stores()
    for changes, expected_message in (
        ({"s3_prefix": "elsewhere"}, "in another bucket or directory"),
        ({"s3_bucket": ""}, "in another bucket or directory"),
        ({"database_url": postgres_server.create_database()}, "belongs to another database"),
        ({"s3_bucket": "absent"}, "NoSuchBucket"),
        ({"s3_secret_key": "wrong"}, "SignatureDoesNotMatch"),
    ):
        with pytest.raises(WardstarError, match=expected_message):
            open_stores(**changes)


def test_commands_work_from_any_directory_and_restore_keeps_ca(
    shared_store_variables, postgres_server, tmp_path, monkeypatch
):
    def run_hub_command(*arguments, check=True):
        return run_cli("hub", *arguments, "--dir", tmp_path / "laptop", check=check)

    with ProcessFederation(tmp_path) as federation:
        key = json.loads(run_hub_command("token", "analyst", "--json").stdout)["key"]
        assert run_hub_command("invite", "berlin").stdout.startswith("wardstar://")
        run_hub_command("revoke", "berlin")
        assert "pg_dump" in run_hub_command("backup", tmp_path / "archive", check=False).stderr
        assert "still holds its lease" in run_hub_command("restore", check=False).stderr
        analysis = Analysis.model_validate(build_mean_analysis(dataset="patients", sites=["berlin"]))
        id = AnalysisRepository(open_database(tmp_path), None).add_analysis("analyst", analysis)
    postgres_server.run_program(
        "pg_dump", "--format=custom", "--file=dump", shared_store_variables["WARDSTAR_HUB_DATABASE_URL"]
    )
    postgres_server.run_program("pg_restore", "--dbname", restored_url := postgres_server.create_database(), "dump")
    monkeypatch.setenv("WARDSTAR_HUB_DATABASE_URL", restored_url)
    run_hub_command("restore")

    (tmp_path / "empty").mkdir()
    with (
        ProcessFederation(tmp_path / "empty") as restored_federation,
        Client(key.replace(f":{federation.port}", f":{restored_federation.port}")) as client,
    ):
        assert "restored from a backup" in client.status(id).error
    assert "unbroken" in run_hub_command("audit", "--verify").stdout
    monkeypatch.delenv("WARDSTAR_HUB_DATABASE_URL")
    monkeypatch.delenv("WARDSTAR_HUB_S3_BUCKET")
    with pytest.raises(WardstarError, match="set WARDSTAR_HUB_DATABASE_URL"):
        open_accounts(tmp_path / "hub")

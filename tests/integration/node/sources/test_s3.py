import gzip
import io
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

from support import servers
from wardstar.errors import SourceError
from wardstar_node.sources.check import check_source
from wardstar_node.sources.registry import open_source


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    with servers.run_minio(tmp_path_factory.mktemp("s3")) as server:
        server.put("ward", "a/b/", b"")
        server.put("ward", "a/b/one.csv", b"id,age\n007,61\n")
        server.put("ward", "a/b/2026/zwei ü+.csv.gz", gzip.compress(b"AGE;ID\n62;7\n"))
        server.put("ward", "a/b/one.csv.bak", b"id,age\n8,1\n")
        server.put("ward", "a/bc/other.csv", b"id,age\n9,99\n")
        server.put("ward", "empty/", b"")
        yield server


@pytest.fixture
def settings_factory(dataset_factory, s3_server, monkeypatch):
    monkeypatch.setenv("WARD_ACCESS", s3_server.access_key)
    monkeypatch.setenv("WARD_SECRET", s3_server.secret_key)
    keys = {"access_key": {"env": "WARD_ACCESS"}, "secret_key": {"env": "WARD_SECRET"}}
    return lambda **s3: dataset_factory(s3={"endpoint": s3_server.url, "bucket": "ward", **keys, **s3}, patient="id")


@pytest.mark.parametrize("prefix", ["a/b", "a/b/", "/a/b"])
def test_prefix_is_treated_as_a_directory(settings_factory, tmp_path, prefix):
    source = open_source(settings_factory(prefix=prefix), tmp_path)
    assert source.open_tables().read_patient_table().sort_by("id").to_pydict() == {
        "id": ["007", "7"],
        "age": ["61", "62"],
    }
    assert list(source.read_objects([])) == ["2026/zwei ü+.csv.gz", "one.csv", "one.csv.bak"]
    with pytest.raises(SourceError, match="holds none of"):
        source.read_objects(["../bc/other.csv"])


def test_a_prefix_may_be_one_object(settings_factory, tmp_path):
    assert open_source(settings_factory(prefix="a/b/one.csv"), tmp_path).read_objects([]) == {
        "one.csv": b"id,age\n007,61\n"
    }


def test_workbooks_ndjson_and_bundles_are_read(settings_factory, s3_server, tmp_path):
    pd.DataFrame({"id": [1], "age": [61]}).to_excel(workbook := io.BytesIO(), index=False)
    s3_server.put("ward", "mixed/a.xlsx", workbook.getvalue())
    s3_server.put("ward", "mixed/b.ndjson.gz", gzip.compress(b'{"Age": 62, "id": 2}'))
    assert open_source(settings_factory(prefix="mixed"), tmp_path).open_tables().read_patient_table().to_pydict() == {
        "id": ["1", "2"],
        "age": ["61", "62"],
    }
    bundle = {
        "resourceType": "Bundle",
        "type": "batch",
        "entry": [{"resource": {"resourceType": "Patient", "id": "a"}}],
    }
    s3_server.put("ward", "bundles/a.json.gz", gzip.compress(json.dumps(bundle).encode()))
    bundle_tables = open_source(settings_factory(prefix="bundles"), tmp_path).open_tables()
    assert bundle_tables.read_patient_table()["id"].to_pylist() == ["a"]


def test_listing_paginates_beyond_1000_keys(settings_factory, s3_server, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: s3_server.put("ward", f"many/{n}.csv", b"id\n%d\n" % n), range(1005)))
    table = open_source(settings_factory(prefix="many"), tmp_path).open_tables().read_patient_table()
    assert sorted(map(int, table["id"].to_pylist())) == list(range(1005))


def test_an_object_replaced_after_the_listing_is_an_error(settings_factory, s3_server, tmp_path, monkeypatch):
    s3_server.put("ward", "moving/a.csv", b"id\n1\n")
    source = open_source(settings_factory(prefix="moving"), tmp_path)
    original_read = source._read_file

    def replace_then_read(key):
        s3_server.put("ward", "moving/a.csv", b"id\n2\n")
        return original_read(key)

    monkeypatch.setattr(source, "_read_file", replace_then_read)
    with pytest.raises(SourceError, match="changed while"):
        source.open_tables().read_patient_table()


def test_default_credential_chain_applies_without_keys(settings_factory, s3_server, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3_server.access_key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3_server.secret_key)
    finding = check_source(settings_factory(prefix="a/b", access_key=None, secret_key=None), tmp_path)
    assert finding == "s3://ward/a/b has 2 rows and 2 columns; `id` tells 2 patients apart"


@pytest.mark.parametrize(
    ("s3", "message"),
    [
        ({"prefix": "empty"}, "holds no CSV"),
        ({"prefix": "nowhere"}, "holds no CSV"),
        ({"bucket": "nowhere"}, "check `bucket`"),
        ({"secret_key": {"env": "WARD_ACCESS"}}, "check `secret_key`"),
        ({"access_key": {"env": "WARD_SECRET"}}, "check `access_key`"),
    ],
)
def test_error_names_the_invalid_setting(settings_factory, s3_server, tmp_path, s3, message):
    with pytest.raises(SourceError, match=message) as error:
        open_source(settings_factory(**s3), tmp_path).open_tables().read_patient_table()
    assert s3_server.secret_key not in str(error.value)


def test_unreachable_or_unresponsive_store_fails_quickly(settings_factory, tmp_path):
    started = time.monotonic()
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_listener:
        for port in (servers.find_free_port(), unresponsive_listener.getsockname()[1]):
            with pytest.raises(SourceError, match="cannot be reached"):
                open_source(
                    settings_factory(endpoint=f"http://127.0.0.1:{port}", read_timeout=0.2), tmp_path
                ).open_tables().read_patient_table()
    assert time.monotonic() - started < 10


def test_plain_http_endpoint_bypasses_the_proxy(settings_factory, tmp_path, monkeypatch):
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{servers.find_free_port()}")
    assert open_source(settings_factory(prefix="a/b"), tmp_path).open_tables().read_patient_table().num_rows == 2

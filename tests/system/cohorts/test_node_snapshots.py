"""The node's snapshot cache, and steward approval of cohort definitions."""

import json
import os
import re
import time
from pathlib import Path
from tempfile import mkdtemp

import pytest

from support.federation import ProcessFederation, run_cli
from wardstar import simulate
from wardstar.data.snapshot import Snapshot
from wardstar.data.sources.directory import DirectorySource
from wardstar.document import validate_document
from wardstar.errors import SourceError, WardstarError
from wardstar_node.config.datasets import DatasetSettings
from wardstar_node.datasets import cache, snapshots

DEFINITIONS = {"events": {"visit": {"table": "visits"}}, "derive": {"visits": {"count": "visit"}}}
MEAN = {
    "method": "mean",
    "params": {"column": "visits"},
    "variables": {"visits": {"range": [0, 9]}},
    "privacy": "exact",
}


def write_dataset(directory, visits=1):
    (directory / "events").mkdir(parents=True, exist_ok=True)
    (directory / "people.csv").write_text("id,age\n" + "".join(f"p{n},{n}\n" for n in range(20)))
    rows = "".join(f"p{n},2020-01-0{visits}\n" for n in range(20)) * visits
    (directory / "events/visits.csv").write_text("id,date\n" + rows + "p0,2021-01-01\n" * 5)


@pytest.fixture
def snapshot_reader(tmp_path):
    write_dataset(tmp_path / "data")

    def read_snapshot(*tables, **settings):
        dataset = validate_document(DatasetSettings, {"files": "data", "patient": "id"} | settings)
        cache.delete_unused_caches(tmp_path, {"ward": dataset})
        cache.DatasetCache(tmp_path, "ward", dataset).link_tables(
            tables, output_directory := Path(mkdtemp(dir=tmp_path))
        )
        return {path.stem: path for path in output_directory.glob("*.parquet")}

    return read_snapshot


def read_ages(tables):
    return Snapshot(tables).read("patient", ["age"])["age"].to_pylist()


def test_cache_reads_only_required_tables_once(snapshot_reader, tmp_path):
    first = snapshot_reader()
    assert list(first) == ["patient"] and first["patient"].samefile(snapshot_reader()["patient"])
    assert snapshot_reader("visits")["visits"].samefile(snapshot_reader("visits")["visits"])
    assert not any(path.stat().st_mode & 0o077 for path in [tmp_path / "cache", *(tmp_path / "cache").rglob("*")])


@pytest.mark.parametrize(("refresh", "age"), [("1 day", "7"), ("always", "7"), ("manual", "0")])
def test_changed_file_is_detected_despite_same_size_and_mtime(snapshot_reader, tmp_path, refresh, age):
    before, path = snapshot_reader(refresh=refresh), tmp_path / "data/people.csv"
    old = path.stat()
    time.sleep(0.02)  # File timestamps have a coarse resolution.
    path.write_text(path.read_text().replace("p0,0", "p0,7"))
    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert (read_ages(before)[0], read_ages(snapshot_reader(refresh=refresh))[0]) == ("0", age)


def test_a_snapshot_expires(snapshot_reader, monkeypatch):
    first, now = snapshot_reader(refresh="2 hours")["patient"], time.time()
    for hours, is_reused in [(1.9, True), (2.1, False)]:
        monkeypatch.setattr(time, "time", lambda hours=hours: now + hours * 3600)
        assert snapshot_reader(refresh="2 hours")["patient"].samefile(first) == is_reused


@pytest.mark.parametrize("refresh", ["1 day", "manual"])
@pytest.mark.parametrize("is_server", [True, False])
def test_cohort_tables_come_from_one_snapshot(snapshot_reader, tmp_path, monkeypatch, refresh, is_server):
    if is_server:
        monkeypatch.setattr(DirectorySource, "get_version", lambda source: None)
    (tmp_path / "data/events/drugs.csv").write_text("id,date\np0,2020-01-01\n")
    snapshot_reader("visits", refresh=refresh)
    for name, row in [("people", "new,50"), ("events/visits", "new,2022-01-01"), ("events/drugs", "new,2022-01-01")]:
        with (tmp_path / f"data/{name}.csv").open("a") as file:
            file.write(f"{row}\n")
    drugs = snapshot_reader("drugs", refresh=refresh)["drugs"]
    tables = snapshot_reader("visits", "drugs", refresh=refresh)
    assert all("new" in Snapshot(tables).read(name, ["id"])["id"].to_pylist() for name in tables)
    assert tables["drugs"].samefile(drugs)


def test_cache_is_deleted_when_dataset_settings_change(snapshot_reader, tmp_path):
    snapshot_reader()
    (old,) = (tmp_path / "cache").iterdir()
    snapshot_reader(decimal=",")
    assert not old.exists()
    cache.delete_unused_caches(tmp_path, {})
    assert not any((tmp_path / "cache").iterdir())


def test_files_modified_during_read_leave_no_cached_table(snapshot_reader, tmp_path, monkeypatch):
    read_file = DirectorySource._read_file
    monkeypatch.setattr(
        DirectorySource, "_read_file", lambda *args: (read_file(*args), write_dataset(tmp_path / "data", 2))[0]
    )
    with pytest.raises(SourceError, match="changed while"):
        snapshot_reader("visits")
    assert not any((tmp_path / "cache").rglob("*.parquet"))


@pytest.fixture(scope="module")
def two_site_federation(tmp_path_factory):
    with ProcessFederation(tmp_path_factory.mktemp("pair")) as federation:
        (federation.directory / "opt-outs.txt").write_text("p0\n")
        for site in ("berlin", "lyon"):
            write_dataset(federation.directory / f"{site}-data")
            datasets = {"ward": {"files": f"../{site}-data", "patient": "id"}}
            config = {"noise_by": "hub", "allow_exact": True, "opt_outs": "../opt-outs.txt", "datasets": datasets}
            federation.add_node(site, config)
        federation.wait_until_online()
        yield federation


def open_approved_study(federation, **fields):
    specification = {
        "purpose": "Visits",
        "ethics": "EK-1",
        "expires": "2099-01-01",
        "columns": ["age"],
        "privacy": "exact",
    }
    study = federation.client.open_study(specification | fields).id
    federation.approve_request(study)
    return study


def test_study_definitions_use_one_snapshot_and_exclude_opt_outs(two_site_federation):
    study = open_approved_study(two_site_federation, **DEFINITIONS)
    assert re.search(r"visit: records +25", two_site_federation.run_node_command("lyon", "show", study).stdout)

    def run_in_study(**fields):
        return two_site_federation.client.wait(
            two_site_federation.client.submit(MEAN | DEFINITIONS | {"study": study} | fields).id
        )

    assert run_in_study().result["estimate"] == pytest.approx(1)
    node = two_site_federation.open_node("lyon")
    snapshot_time = snapshots.get_snapshot_time(node, node.request_repository.get(study))
    write_dataset(two_site_federation.directory / "lyon-data", visits=3)
    output = two_site_federation.run_node_command("lyon", "refresh").stdout
    assert "ward: 65 in the table visits (before: " in output and "keep the data that they began with" in output
    assert run_in_study().result["estimate"] == pytest.approx(1)
    assert two_site_federation.run(MEAN | DEFINITIONS).result["estimate"] == pytest.approx(2)
    assert snapshots.get_snapshot_time(node, node.request_repository.get(study)) == snapshot_time < time.time()


def test_exact_analysis_with_custom_definitions_needs_approval(two_site_federation):
    study = open_approved_study(two_site_federation)
    one_patient = {"derive": {"visits": {"formula": "age == 7"}}, "study": study}
    id = two_site_federation.client.submit(MEAN | one_patient).id
    assert two_site_federation.wait_for_state("berlin", id, "pending", "approved", "ready", "ended").state == "pending"
    assert "age == 7" in two_site_federation.run_node_command("berlin", "show", id).stdout

    private = {"privacy": {"epsilon": 1, "delta": 1e-6}}
    id = two_site_federation.client.submit(
        MEAN | one_patient | private | {"study": open_approved_study(two_site_federation, **private)}
    ).id
    assert two_site_federation.client.wait(id).status == "completed"


def test_exact_definition_cannot_select_patients_by_id(two_site_federation):
    outcome = two_site_federation.run(
        MEAN | {"derive": {"visits": {"recode": "id", "into": {"1": "p7"}, "otherwise": "0"}}}
    )
    assert "may not pick patients by id" in outcome.error


def test_the_draft_dictionary_lists_event_tables_and_dummy_files_have_them(two_site_federation, tmp_path):
    two_site_federation.run_node_command("berlin", "describe", "ward")
    path = two_site_federation.directory / "berlin/dictionaries/ward.yaml"
    path.write_text(path.read_text().replace("reviewed: false", "reviewed: true"))
    two_site_federation.wait_until(lambda: two_site_federation.client.sites()[0].dictionaries, "the dictionary")
    assert two_site_federation.client.sites()[0].dictionaries["ward"].tables == {"visits": ("id", "date")}

    (file := tmp_path / "analysis.yaml").write_text(json.dumps(MEAN | DEFINITIONS | {"patient": "person"}))
    run_cli("login", two_site_federation.key)
    directories = run_cli("dummy", "ward", "--for", file, "--out", tmp_path / "dummy").stdout.split()
    assert simulate(file, directories).result["estimate"] == pytest.approx(0.7, abs=0.01)

    study = json.loads(file.read_text()) | {"purpose": "Visits", "ethics": "1", "expires": "2099-01-01"}
    part = {name: study.pop(name) for name in ("method", "params")}
    (file := tmp_path / "study.yaml").write_text(json.dumps(study | {"analyses": {"visits": part}}))
    directories = run_cli("dummy", "ward", "--for", file, "--out", tmp_path / "again").stdout.split()
    assert "0.7" in run_cli("simulate", file, *(f"--site={directory}" for directory in directories)).stdout
    with pytest.raises(WardstarError, match="simulate_study"):
        simulate(file, directories)

"""The caches of tables and derivations."""

import json
from dataclasses import replace

import pytest

from support.cohort_factories import build_analysis, build_table
from wardstar.data.cache import MANIFEST_FILE, TableCache, open_snapshot, read_manifest
from wardstar.data.cohorts.derivation_cache import DerivationCache
from wardstar.data.fhir.tables import FhirTables
from wardstar.data.findings import Finding, FindingCode
from wardstar.data.snapshot import Snapshot, TableKeys


def format_patient(id, identifier):
    return json.dumps({"resourceType": "Patient", "id": id, "identifier": [{"value": identifier}]}) + "\n"


PATIENTS = format_patient("a", "old") + format_patient("b", "other") + format_patient("a", "new")


def test_patient_table_in_memory_has_the_rows_of_a_snapshot(directory_source_factory, tmp_path_factory):
    tables = directory_source_factory({"a.ndjson": PATIENTS}).open_tables()
    snapshot = tables.write_snapshot(["patient"], tmp_path_factory.mktemp("snapshot"))
    table, stored_table = tables.read_patient_table(), snapshot.read("patient", snapshot.list_columns("patient"))
    assert table.sort_by("id").to_pylist() == stored_table.sort_by("id").to_pylist()
    assert table["_identifiers"].to_pylist() == [["new", "old"], ["other"]]


@pytest.mark.parametrize(
    ("files", "expected_keys"),
    [
        ({"a.ndjson": PATIENTS}, FhirTables.keys),
        ({"a.csv": "id\na", "events/condition.csv": "id,date\na,2020"}, TableKeys()),
        ({"a.csv": "id,_aliases\na,b", "events/condition.csv": "id,date\na,2020"}, TableKeys()),
    ],
)
def test_snapshot_keeps_its_keys_even_if_0_1_0_wrote_it(
    directory_source_factory, tmp_path_factory, files, expected_keys
):
    directory = tmp_path_factory.mktemp("snapshot")
    cache = TableCache(tmp_path_factory.mktemp("cache"), directory_source_factory(files), {})
    cache.link_tables(["condition"], directory)
    assert open_snapshot(directory).keys == expected_keys
    manifest = read_manifest(directory)
    for entry in manifest.values():
        del entry["keys"]
    (directory / MANIFEST_FILE).write_text(json.dumps(manifest))
    assert open_snapshot(directory).keys == expected_keys


def test_derivation_and_its_findings_are_read_back_from_disk(tmp_path):
    snapshot = Snapshot({"patient": build_table("id\na"), "labs": build_table("id,date,value,unit\na,2020,1,spoons")})
    analysis = build_analysis("events: {e: {table: labs, unit: mg}}\nderive: {x: {last: e}}")
    cache = DerivationCache(snapshot, "id", None, tmp_path)
    computed = cache.load_derivation(analysis)
    assert cache.load_derivation(analysis) is computed
    stored = replace(cache, snapshot=Snapshot({})).load_derivation(analysis)
    assert stored == computed and stored.warnings[0].code is FindingCode.UNCONVERTIBLE_UNIT
    assert stored.findings == [
        Finding(FindingCode.RECORDS, 1, events="e"),
        Finding(FindingCode.UNCONVERTIBLE_UNIT, 1, events="e", cause="spoons"),
    ]

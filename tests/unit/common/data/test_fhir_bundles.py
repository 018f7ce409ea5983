import gzip
import json
import tarfile

import pytest

from support import requirements
from wardstar.data.fhir.bundles import read_bundle
from wardstar.data.opt_outs import exclude_opted_out_rows
from wardstar.data.sources.directory import DirectorySource
from wardstar.errors import SourceError


def build_bundle(*entries, kind="transaction", **fields):
    return json.dumps({"resourceType": "Bundle", "type": kind, "entry": entries, **fields})


def build_patient(name, **fields):
    return {"resourceType": "Patient", "identifier": [{"system": "urn:mrn", "value": f"MRN-{name}"}], **fields}


def build_observation_entry(reference):
    return {"resource": {"resourceType": "Observation", "subject": {"reference": reference}}}


def search_subjects(source, opted_out=()):
    return [
        entry["resource"]["subject"]["reference"]
        for entry in source.search_resources("Observation", opted_out)["entry"]
    ]


def extract_source(name, tmp_path):
    with tarfile.open(requirements.require_shared_path(f"data/fhir/{name}.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return DirectorySource(tmp_path / name)


def test_the_mii_bundles_give_their_published_counts(tmp_path):
    source = extract_source("mii-kds", tmp_path)
    assert source.open_tables().read_patient_table().num_rows == 31
    for kind, count in {"Observation": 243, "Condition": 26, "Encounter": 22, "Procedure": 49}.items():
        assert source.search_resources(f"{kind}?_summary=count", ())["total"] == count


def test_synthea_bundles_agree_with_the_export_made_from_them(tmp_path):
    source = extract_source("synthea-bundles", tmp_path)
    export = requirements.require_shared_path("data/fhir/synthea-120")
    rows = source.open_tables().read_patient_table().to_pylist()
    assert len(rows) == 5
    exported_rows = DirectorySource(export / "Patient.ndjson.gz").open_tables().read_patient_table().to_pylist()
    for row in rows:
        row["_aliases"].remove(f"urn:uuid:{row['id']}")  # Only a Bundle entry has a `fullUrl`.
        assert row in exported_rows
    remaining_references = [f"Patient/{row['id']}" for row in rows[1:]]
    all_entries = DirectorySource(export / "Condition.ndjson.gz").search_resources("Condition", ())["entry"]
    expected = [entry for entry in all_entries if entry["resource"]["subject"]["reference"] in remaining_references]
    actual = source.search_resources("Condition", {rows[0]["_identifiers"][-1]})["entry"]
    assert actual
    assert sorted(actual, key=str) == sorted(expected, key=str)


@pytest.mark.parametrize("kind", ["transaction", "batch", "collection", "searchset"])
@pytest.mark.parametrize("opt_out_id", ["a", "MRN-a"])
def test_every_reference_form_resolves_to_the_patient(directory_source_factory, kind, opt_out_id):
    def build_files(name):
        forms = [f"urn:uuid:0-{name}", f"Patient?identifier=urn%3Amrn%7CMRN-{name}", f"Patient?identifier=MRN-{name}"]
        patient_entry = {"fullUrl": forms[0], "resource": build_patient(name, id=name)}
        return {
            f"0{name}.json": build_bundle(*map(build_observation_entry, forms), kind=kind),
            f"1{name}.json.gz": gzip.compress(
                build_bundle(build_observation_entry(forms[0]), patient_entry, kind=kind).encode()
            ),
            f"2{name}.ndjson": json.dumps(build_observation_entry(forms[0])["resource"]),
        }

    source = directory_source_factory(build_files("a") | build_files("b"))
    assert sorted(search_subjects(source)) == ["Patient/a"] * 5 + ["Patient/b"] * 5
    assert search_subjects(source, {opt_out_id}) == ["Patient/b"] * 5


@pytest.mark.parametrize(
    "entry_request",
    [
        {"method": "POST", "url": "Patient", "ifNoneExist": "identifier=urn:mrn|MRN-a"},
        {"method": "PUT", "url": "Patient?identifier=urn:mrn|MRN-a"},
        {"method": "PUT", "url": "Patient/a"},
    ],
)
def test_a_patient_with_no_id_is_the_same_in_each_bundle(directory_source_factory, entry_request):
    def build_visit(full_url):
        return build_bundle(
            {"fullUrl": full_url, "resource": build_patient("a"), "request": entry_request},
            build_observation_entry(full_url),
        )

    source = directory_source_factory({"1.json": build_visit("urn:uuid:1"), "2.json": build_visit("urn:uuid:2")})
    (patient_id,) = source.open_tables().read_patient_table()["id"].to_pylist()
    assert search_subjects(source) == [f"Patient/{patient_id}"] * 2
    assert search_subjects(source, {"MRN-a"}) == []


def test_ambiguous_reference_is_excluded_by_either_opt_out(directory_source_factory):
    reference = "Patient?identifier=MRN-a"
    source = directory_source_factory(
        {
            "a.json": build_bundle(
                *({"resource": build_patient("a", id=id)} for id in "xy"), build_observation_entry(reference)
            )
        }
    )
    assert (search_subjects(source), search_subjects(source, {"x"}), search_subjects(source, {"y"})) == (
        [reference],
        [],
        [],
    )


def test_an_opt_out_may_name_an_identifier_that_a_later_bundle_lacks(directory_source_factory):
    later = build_bundle({"resource": build_patient("new", id="a")}, build_observation_entry("Patient/a"))
    source = directory_source_factory(
        {"1.json": build_bundle({"resource": build_patient("old", id="a")}), "2.json": later}
    )
    assert (search_subjects(source), search_subjects(source, {"MRN-old"})) == (["Patient/a"], [])
    assert exclude_opted_out_rows(source.open_tables().read_patient_table(), "id", {"MRN-old"}).num_rows == 0


def test_search_pages_require_the_last_page(directory_source_factory):
    first = build_bundle(
        {"resource": build_patient("a", id="a")}, kind="searchset", link=[{"relation": "next", "url": "2"}]
    )
    with pytest.raises(SourceError, match="last page is missing"):
        directory_source_factory({"1.json": first}).open_tables().read_patient_table()
    assert (
        directory_source_factory({"2.json": build_bundle({"resource": build_patient("b")}, kind="searchset")})
        .open_tables()
        .read_patient_table()
        .num_rows
        == 2
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (build_bundle()[:-2], "not valid JSON"),
        ("[]", "not a FHIR Bundle"),
        (build_bundle(kind="history"), "another `type`"),
        (build_bundle({"request": {"method": "DELETE", "url": "Patient/a"}}), "entry 1 changes or deletes"),
        (build_bundle(build_observation_entry("a"), 7), "entry 2 holds no FHIR resource"),
        (build_bundle({"resource": json.loads(build_bundle())}), "a Bundle itself"),
        (
            build_bundle({"resource": {"resourceType": "OperationOutcome", "issue": [{"code": "too-costly"}]}}),
            "incomplete",
        ),
    ],
)
def test_malformed_bundle_is_an_error(directory_source_factory, content, message):
    with pytest.raises(SourceError, match=f"^a.json.*{message}"):
        directory_source_factory({"a.json": content}).open_tables().read_patient_table()


def test_the_last_page_of_one_search_does_not_end_another(directory_source_factory):
    first = build_bundle(
        {"resource": build_patient("a", id="a")}, kind="searchset", link=[{"relation": "next", "url": "2"}]
    )
    included = {"resource": build_patient("a", id="a"), "search": {"mode": "include"}}
    other = build_bundle(included, build_observation_entry("Patient/a"), kind="searchset")
    with pytest.raises(SourceError, match=r"^Patient1.json .* last page is missing"):
        directory_source_factory({"Patient1.json": first, "Observation.json": other}).open_tables().read_patient_table()
    assert (
        directory_source_factory({"Patient2.json": build_bundle(kind="searchset")})
        .open_tables()
        .read_patient_table()
        .num_rows
        == 1
    )


def test_generated_id_is_independent_of_other_patients():
    def read_ids(*genders):
        entries = [{"resource": {"resourceType": "Patient", "gender": gender}} for gender in genders]
        text = json.dumps({"resourceType": "Bundle", "type": "collection", "entry": entries})
        return [resource["id"] for resource in read_bundle(text, "a.json").resources]

    assert read_ids("male", "female", "female")[1:] == read_ids("female", "female")
    assert len(set(read_ids("female", "female"))) == 2


def test_missing_intermediate_page_is_detected(directory_source_factory):
    def build_page(id, **fields):
        return {f"{id}.json": build_bundle({"resource": build_patient(id, id=id)}, kind="searchset", total=3, **fields)}

    next_link = [{"relation": "next", "url": "more"}]
    with pytest.raises(SourceError, match="announces 3 matches, and its pages hold 2"):
        directory_source_factory(build_page("a", link=next_link) | build_page("c")).open_tables().read_patient_table()
    assert directory_source_factory(build_page("b", link=next_link)).open_tables().read_patient_table().num_rows == 3


def test_record_version_replaces_only_the_same_patients_record(directory_source_factory, tmp_path_factory):
    def build_version(reference, status):
        return build_bundle(
            {"resource": build_observation_entry(reference)["resource"] | {"id": "1", "status": status}}
        )

    versions = [("Patient/a", "preliminary"), ("Patient/b", "final"), ("Patient/a/_history/2", "amended")]
    source = directory_source_factory(
        {f"{index}.json": build_version(*version) for index, version in enumerate(versions)}
    )
    snapshot = source.open_tables().write_snapshot(["observation"], tmp_path_factory.mktemp("taken"))
    table = snapshot.read("observation", ["patient", "status"])
    assert table.to_pydict() == {"patient": ["b", "a"], "status": ["final", "amended"]}
    assert search_subjects(source) == ["Patient/a/_history/2", "Patient/b"]

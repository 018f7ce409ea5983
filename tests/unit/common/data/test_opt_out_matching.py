import json

import pyarrow as pa
import pytest

from wardstar.data.fhir.flatten import flatten_patients
from wardstar.data.opt_outs import exclude_opted_out_rows, read_opt_outs
from wardstar.data.sources.directory import DirectorySource
from wardstar.errors import SourceError


def build_patient(name):
    return {
        "resourceType": "Patient",
        "id": name,
        "identifier": [{"value": "shared"}, {"value": f"MRN-{name}"}],
    }


def test_opt_out_list_tolerates_comments_quotes_and_line_endings(tmp_path):
    path = tmp_path / "list"
    path.write_bytes('\ufeff# asked, in May\r\n007\r\n\r\n "a b" ;;\r8 # by letter\n="009"'.encode())
    assert read_opt_outs(path) == {"007", "a b", "8", "009"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "check the path"),
        (b"7\n8,2026-01-01\n", "line 2 holds more than an id"),
        (b"1.23457E+11", "rounded"),
        ("7".encode("utf-16"), "UTF-8"),
        ("7".encode("utf-16-le"), "UTF-8"),
    ],
)
def test_unreadable_or_malformed_opt_out_list_is_rejected(tmp_path, content, message):
    if content:
        (tmp_path / "list").write_bytes(content)
    with pytest.raises(SourceError, match=message):
        read_opt_outs(tmp_path / "list")


@pytest.mark.parametrize(
    ("ids", "opted_out", "expected_ids"),
    [
        (["007", "7", " 7", None], {"7"}, [None]),
        (["7", "a7", "70"], {"007", "a07"}, ["a7", "70"]),
        (["7", "70"], {"7.0"}, ["70"]),
        (["7.0", "70"], {"7"}, ["70"]),
        (["ab", "cd"], {"AB"}, ["cd"]),
        ([7, 70, 2**62 + 1, 2**62], {"007", "x", str(2**62)}, [70, 2**62 + 1]),
        ([7.0, 1e15, 8.0], {"7", str(10**15)}, [8.0]),
    ],
)
def test_patient_column_of_any_type_is_matched(ids, opted_out, expected_ids):
    assert exclude_opted_out_rows(pa.table({"id": ids}), " ID", opted_out)["id"].to_pylist() == expected_ids


def test_a_wrong_patient_column_is_an_error():
    with pytest.raises(SourceError, match="no column `pid`"):
        exclude_opted_out_rows(pa.table({"id": [1]}), "pid", {"1"})


def test_the_patient_table_is_matched_by_identifier_too():
    table = pa.concat_tables(flatten_patients(map(build_patient, names)) for names in ("ab", "cde"))
    assert exclude_opted_out_rows(table, "id", {"Patient/a", "MRN-d", "urn:mrn|MRN-e"})["id"].to_pylist() == [
        "b",
        "c",
    ]


@pytest.mark.parametrize("opted_out", ["a", "MRN-a"])
def test_a_search_drops_everything_that_refers_to_the_patient(tmp_path, opted_out):
    def build_observations(name):
        references = [
            f"Patient/{name}",
            f"https://hospital.example/fhir/Patient/{name}",
            f"Patient/{name}/_history/2",
            f"urn:uuid:{name}",
            f"Patient?identifier=urn:mrn%7CMRN-{name}",
        ]
        bodies = [{"subject": {"reference": reference}} for reference in references] + [
            {"subject": {"identifier": {"value": f"MRN-{name}"}}},
            {"extension": [{"valueReference": {"reference": f"Patient/{name}"}}]},
            {"contained": [{"resourceType": "Patient", "identifier": [{"value": f"MRN-{name}"}]}]},
        ]
        return [{"resourceType": "Observation", "id": f"{name}{n}", **body} for n, body in enumerate(bodies)]

    resources = [build_patient("a"), build_patient("ab"), *build_observations("a"), *build_observations("ab")]
    (tmp_path / "all.ndjson").write_text("\n".join(map(json.dumps, resources)))
    bundle = DirectorySource(tmp_path).search_resources("Observation", {opted_out})
    assert [entry["resource"] for entry in bundle["entry"]] == build_observations("ab")
    assert bundle["total"] == 8
    assert DirectorySource(tmp_path).search_resources("Patient?_summary=count", {opted_out})["total"] == 1

"""The bundled views, compared with a reference implementation in Python."""

import gzip
import json
import tarfile

import pytest

from support.requirements import require_shared_path
from wardstar.errors import InvalidInputError
from wardstar.views import bundled_view

RESOURCE_TYPES = ["Patient", "Condition", "Observation", "Encounter", "MedicationRequest", "Procedure"]


def evaluate_bundled_view(resource):
    view = bundled_view(resource["resourceType"])
    return [dict(zip((column.name for column in view.columns), row, strict=True)) for row in view.rows(resource)]


def list_codings(*concepts):
    pairs = [(coding.get("system"), coding.get("code")) for concept in concepts for coding in concept.get("coding", [])]
    return pairs or [(None, None)]


def compute_expected_rows(resource):
    get, kind = resource.get, resource["resourceType"]
    if kind == "Patient":
        died = get("deceasedDateTime")
        return [(get("id"), get("gender"), get("birthDate"), bool(died or get("deceasedBoolean")), died)]
    states = {get("status"), *(code for _, code in list_codings(get("verificationStatus", {})))}
    if states & {"entered-in-error", "refuted"}:
        return []
    stem = {"Condition": "onset", "Procedure": "performed"}.get(kind, "effective")
    period = get("period" if kind == "Encounter" else f"{stem}Period", {})
    date = get(f"{stem}DateTime") or period.get("start") or get("recordedDate") or get("authoredOn") or get("issued")
    head = (get("id"), get("subject")["reference"].removeprefix("Patient/"), date)
    if kind != "Observation":
        concepts = get("type", []) if kind == "Encounter" else [get("code") or get("medicationCodeableConcept", {})]
        return [(*head, *coding) for coding in list_codings(*concepts)]
    rows = []
    for index, part in enumerate([resource, *get("component", [])]):
        quantity = part.get("valueQuantity", {})
        value = quantity.get("value", part.get("valueInteger"))
        measured = (index, value, quantity.get("comparator"), quantity.get("code", quantity.get("unit")))
        answers = list_codings(part.get("valueCodeableConcept", {}))
        rows += [(*head, *coding, *measured, *answer) for coding in list_codings(part["code"]) for answer in answers]
    return rows


def assert_rows_match_reference(resource):
    names = ["id", "patient", "date", "system", "code"]
    if resource["resourceType"] == "Patient":
        names = ["patient", "gender", "birth_date", "deceased", "death_date"]
    if resource["resourceType"] == "Observation":
        names += ["part", "value", "comparator", "unit", "value_system", "value_code"]
    assert [tuple(row[name] for name in names) for row in evaluate_bundled_view(resource)] == compute_expected_rows(
        resource
    )


@pytest.mark.parametrize(
    ("kind", "count"), list(zip(RESOURCE_TYPES, [120, 1597, 42929, 4769, 5087, 3608], strict=True))
)
def test_views_match_reference_on_synthea(kind, count):
    lines = gzip.decompress(require_shared_path(f"data/fhir/synthea-120/{kind}.ndjson.gz").read_bytes()).splitlines()
    assert len(lines) == count
    for line in lines:
        assert_rows_match_reference(json.loads(line))


def test_views_match_reference_on_german_core_data_set():
    with tarfile.open(require_shared_path("data/fhir/mii-kds.tar.gz")) as archive:
        bundles = [json.load(archive.extractfile(member)) for member in archive if member.isfile()]
    resources = [entry["resource"] for bundle in bundles for entry in bundle["entry"]]
    required_types = {*RESOURCE_TYPES, "MedicationAdministration"}
    assert required_types <= {resource["resourceType"] for resource in resources}
    for resource in resources:
        if resource["resourceType"] in required_types:
            assert_rows_match_reference(resource)


@pytest.mark.parametrize("kind", [*RESOURCE_TYPES[2:], "MedicationAdministration", "Medication"])
def test_only_entered_in_error_resources_are_excluded(kind):
    assert evaluate_bundled_view({"resourceType": kind, "status": "entered-in-error"}) == []
    assert len(evaluate_bundled_view({"resourceType": kind})) == 1


@pytest.mark.parametrize(("code", "rows"), [("refuted", 0), ("entered-in-error", 0), ("provisional", 1)])
def test_refuted_conditions_are_excluded(code, rows):
    status = {"coding": [{"code": "410605003"}, {"code": code}]}
    assert len(evaluate_bundled_view({"resourceType": "Condition", "verificationStatus": status})) == rows


def test_partial_dates_long_ids_comparators_and_unknown_extensions():
    [row] = evaluate_bundled_view(
        {
            "resourceType": "Observation",
            "id": "x" * 200,
            "extension": [{"url": "urn:unknown", "valueOdd": [1]}],
            "subject": {"reference": f"https://example.org/fhir/Patient/{'p' * 200}/_history/3"},
            "effectivePeriod": {"start": "1970-06"},
            "valueQuantity": {"value": 0, "comparator": "<", "unit": "mg"},
        }
    )
    assert (row["id"], row["patient"], row["date"]) == ("x" * 200, "p" * 200, "1970-06")
    assert (row["value"], row["comparator"], row["unit"]) == (0, "<", "mg")


def test_medication_is_inlined_if_contained_and_otherwise_referenced():
    contained = [{"resourceType": "Medication", "id": name, "code": {"coding": [{"code": name}]}} for name in "ab"]
    request = {"resourceType": "MedicationRequest", "contained": contained}
    [inside] = evaluate_bundled_view(request | {"medicationReference": {"reference": "#b"}})
    [outside] = evaluate_bundled_view(request | {"medicationReference": {"reference": "Medication/b"}})
    assert [(row["code"], row["medication"]) for row in (inside, outside)] == [("b", None), (None, "b")]


def test_an_unknown_name_lists_the_views():
    assert bundled_view("patient").resource == "Patient"
    with pytest.raises(InvalidInputError, match="use one of Condition, Encounter"):
        bundled_view("Patients")

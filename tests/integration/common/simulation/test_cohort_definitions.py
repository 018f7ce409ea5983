"""Cohort definitions run through `simulate`, on FHIR files and on non-FHIR event tables."""

import json
import tarfile
from itertools import pairwise

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import requirements
from support.cohort_factories import build_analysis
from wardstar.data.fhir import flatten
from wardstar.data.fhir.tables import get_fhir_views
from wardstar.data.sources.directory import DirectorySource
from wardstar.engine.validation import ValidatedAnalysis
from wardstar.errors import AnalysisFailedError, SourceError
from wardstar.simulation.local_sites import LocalSites
from wardstar.simulation.runner import simulate


def derive_site_columns(path, text, *column_names, **options):
    variables = {name: {"range": [-1e6, 1e6]} for name in column_names}
    validated_analyses = {
        name: ValidatedAnalysis.validate_analysis(
            build_analysis(text, method="mean", params={"column": name}, variables=variables)
        )
        for name in column_names
    }
    return [
        LocalSites({"a": path}, **options).load_cohorts(validated)[0]["a"].columns[name].tolist()
        for name, validated in validated_analyses.items()
    ]


def write_ndjson(directory, *resources):
    (directory / "all.ndjson").write_text("\n".join(map(json.dumps, resources)))
    return directory


def build_concept(*codes, system="http://loinc.org"):
    return {"coding": [{"system": system, "code": code} for code in codes]}


def build_observation(subject="Patient/a", **fields):
    subject = {"reference": subject} if isinstance(subject, str) else subject
    return {"resourceType": "Observation", "subject": subject, "effectiveDateTime": "2020-06", **fields}


PATIENT = {"resourceType": "Patient", "id": "a", "identifier": [{"system": "urn:mrn", "value": "7"}]}
COUNT_DEFINITIONS = "events: {all: {table: observation}}\nderive: {n: {count: all}}"


def test_components_and_several_codings_count_once(tmp_path):
    def build_component(value, *codes):
        return {"code": build_concept(*codes), "valueQuantity": {"value": value, "code": "mm[Hg]"}}

    panel = build_observation(
        code=build_concept("85354-9"),
        component=[build_component(80, "8462-4"), build_component(120, "8480-6", "8459-0")],
    )
    write_ndjson(
        tmp_path,
        PATIENT,
        panel,
        build_observation(**build_component(150, "8480-6")),
        build_observation(**build_component("high", "8480-6")),
    )
    text = "events: {s: {table: observation, loinc: [8480-6, 8459-0], unit: mmHg}}\n"
    assert derive_site_columns(tmp_path, text + "derive: {mean: {mean: s}, n: {count: s}}", "mean", "n") == [[135], [3]]


def test_panel_is_one_record_without_code_filter(tmp_path):
    write_ndjson(
        tmp_path,
        PATIENT,
        build_observation(component=[{"code": build_concept("8462-4")}, {"code": build_concept("8480-6")}]),
    )
    assert derive_site_columns(tmp_path, COUNT_DEFINITIONS, "n") == [[1]]


def test_every_reference_form_resolves_to_the_patient(tmp_path):
    forms = ["Patient/a", "https://ehr.example/fhir/Patient/a/_history/2", "urn:uuid:a", "urn:uuid:entry"]
    forms += ["Patient?identifier=urn%3Amrn%7C7", "Patient?_id=a", {"identifier": {"system": "urn:mrn", "value": "7"}}]
    write_ndjson(tmp_path, *map(build_observation, [*forms, "Group/a", "Patient?identifier=8"]))
    entry = {"fullUrl": "urn:uuid:entry", "resource": PATIENT}
    (tmp_path / "b.json").write_text(json.dumps({"resourceType": "Bundle", "type": "collection", "entry": [entry]}))
    assert derive_site_columns(tmp_path, COUNT_DEFINITIONS, "n") == [[len(forms)]]


@pytest.mark.parametrize("subject", ["Patient?identifier=7", "urn:uuid:a"])
def test_ambiguous_reference_counts_for_every_matching_patient(tmp_path, subject):
    write_ndjson(tmp_path, PATIENT, build_observation(subject))
    assert derive_site_columns(tmp_path, COUNT_DEFINITIONS, "n") == [[1]]
    entry = {"fullUrl": "urn:uuid:a", "resource": PATIENT | {"id": "b"}}
    (tmp_path / "b.json").write_text(json.dumps({"resourceType": "Bundle", "type": "collection", "entry": [entry]}))
    assert derive_site_columns(tmp_path, COUNT_DEFINITIONS, "n") == [[1, 1]]
    assert "fit several patients" in " ".join(
        simulate(build_analysis(COUNT_DEFINITIONS), [tmp_path], min_cohort=1).warnings
    )


def test_patient_row_is_independent_of_its_position(tmp_path):
    def read_last_row(*preceding_ids):
        source = DirectorySource(
            write_ndjson(tmp_path, *({"resourceType": "Patient", "id": id} for id in preceding_ids), PATIENT)
            / "all.ndjson"
        )
        snapshot = source.open_tables().write_snapshot(["patient"], tmp_path)
        return snapshot.read("patient", snapshot.list_columns("patient")).to_pylist()[-1]

    assert read_last_row() == read_last_row("b") == read_last_row("b", "c", "b")


def test_last_resource_version_is_used_across_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(flatten, "BATCH_SIZE", 2)
    observations = [build_observation(id=str(id % 4)) for id in range(9)]
    retracted = build_observation(id="1", status="entered-in-error")
    by_old_identifier = build_observation("Patient?identifier=7")
    others = [{"resourceType": "Patient", "id": id} for id in "bca"]
    assert derive_site_columns(
        write_ndjson(tmp_path, PATIENT, *observations, retracted, by_old_identifier, *others), COUNT_DEFINITIONS, "n"
    ) == [[0, 0, 4]]


def test_medications_match_by_code_reference_and_containment(tmp_path):
    drug = {"resourceType": "Medication", "id": "m", "code": build_concept("C09AA05", system="http://www.whocc.no/atc")}
    variants = [
        {"medicationCodeableConcept": drug["code"]},
        {"medicationReference": {"reference": "Medication/m"}},
        {"medicationReference": {"reference": "#m"}, "contained": [drug]},
        {"medicationCodeableConcept": drug["code"], "doNotPerform": True},
        {"medicationCodeableConcept": drug["code"], "status": "cancelled"},
        {"medicationReference": {"reference": "Medication/other"}},
    ]
    request = {"resourceType": "MedicationRequest", "subject": {"reference": "Patient/a"}}
    write_ndjson(tmp_path, PATIENT, drug, *(request | variant for variant in variants))
    assert derive_site_columns(
        tmp_path, "events: {d: {table: MedicationRequest, atc: C09}}\nderive: {n: {count: d}}", "n"
    ) == [[3]]


def test_custom_views_add_tables_and_columns(tmp_path):
    def write_view(name, resource, **paths):
        select = [{"column": [{"name": name, "path": path} for name, path in paths.items()]}]
        (path := tmp_path / f"{name}.json").write_text(json.dumps({"resource": resource, "select": select}))
        return path

    immunization = {"resourceType": "Immunization", "patient": {"reference": "Patient/a"}, "occurrenceDateTime": "2020"}
    (site := tmp_path / "site").mkdir()
    views = [
        write_view("shots", "Immunization", patient="patient.getReferenceKey()", date="occurrence"),
        write_view("patient", "Patient", twin="multipleBirth"),
    ]
    write_ndjson(site, PATIENT | {"multipleBirthInteger": 2}, immunization, immunization)
    text = "events: {s: {table: shots}}\nderive: {n: {count: s}}"
    assert derive_site_columns(site, text, "n", "twin", views=views) == [[2], [2]]


def test_custom_view_rows_have_separate_dates_and_values(tmp_path):
    doses = [{"name": "date", "path": "time"}, {"name": "value", "path": "iif(text = 'high', 2.50, 0.50)"}]
    doses.append({"name": "size", "path": doses[1]["path"], "type": "decimal"})
    select = [
        {"column": [{"name": "patient", "path": "subject.getReferenceKey()"}]},
        {"forEach": "note", "column": doses},
    ]
    (view := tmp_path / "doses.json").write_text(json.dumps({"resource": "Observation", "select": select}))
    (site := tmp_path / "site").mkdir()
    write_ndjson(
        site, PATIENT, build_observation(note=[{"time": "2020", "text": "high"}, {"time": "2021", "text": "low"}])
    )
    text = """
        events: {d: {table: doses, unit: as recorded}, e: {table: doses, unit: as recorded, columns: {value: size}}}
        derive: {n: {count: d}, first: {first: d}, mean: {mean: e}}"""
    assert derive_site_columns(site, text, "n", "first", "mean", views=[view]) == [[2], [2.5], [1.5]]


json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**400), 10**400) | st.floats() | st.sampled_from(["\ud800", "urn:?"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["value", "coding", "code", "reference", "start", "identifier"]), inner)
    ),
    max_leaves=5,
)
FIELDS = "id subject status code component valueQuantity effectiveDateTime period contained medicationReference"


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.dictionaries(st.sampled_from(FIELDS.split()), json_values), max_size=8))
def test_snapshot_tolerates_malformed_resources(tmp_path_factory, malformed_resources):
    views, directory = get_fhir_views({}), tmp_path_factory.mktemp("odd")
    resource_types = ["Patient", *(view.resource for view in views.values())]
    write_ndjson(
        directory,
        PATIENT,
        build_observation(),
        *(
            resource | {"resourceType": resource_type}
            for resource in malformed_resources
            for resource_type in resource_types
        ),
    )
    snapshot = DirectorySource(directory / "all.ndjson").open_tables().write_snapshot(["patient", *views], directory)
    assert snapshot.read("observation", ["patient"])["patient"][0].as_py() == "a"


def test_the_mii_bundles_load(tmp_path):
    with tarfile.open(requirements.require_shared_path("data/fhir/mii-kds.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    entries = [entry for path in tmp_path.rglob("*.json") for entry in json.loads(path.read_bytes())["entry"]]
    cancers = [
        resource
        for resource in (entry["resource"] for entry in entries)
        if resource["resourceType"] == "Condition"
        and any(
            "icd-10" in coding["system"] and coding["code"][0] == "C" for coding in resource["code"].get("coding", [])
        )
    ]
    text = """
        events: {cancer: {table: condition, icd10: C}, drug: {table: medication_request, atc: [A, B, C, J, L, N]}}
        derive: {n: {count: cancer}, drugs: {count: drug}}"""
    cancer_counts, drug_counts = derive_site_columns(tmp_path / "mii-kds", text, "n", "drugs")
    assert (len(cancer_counts), sum(cancer_counts)) == (31, len(cancers))
    assert cancers and sum(drug_counts) > 20


ATTRITION_ANALYSIS = """
    method: attrition
    patient: id
    events: {visit: {table: visits}}
    cohort:
      index: {first: visit}
      include: {n: {at_least: 12}, older: {n: {at_least: 30}}}
    where: {n: {below: 97}}"""


def write_visit_dataset(directory, day="2020-01-31"):
    (directory / "Events" / "visits").mkdir(parents=True)
    (directory / "people.csv").write_text("ID;n\n" + "".join(f"{n};{n}\n" for n in [*range(100), 0, 50]))
    for part in (0, 1):
        rows = "".join(f"{day},{n}\n" for n in range(10 + part, 100, 2))
        (directory / "Events" / "visits" / f"{part}.csv").write_text(f"Date,id\n{rows}")
    return directory


def get_remaining_counts(outcome):
    return [step["remaining"]["estimate"] for step in outcome.result["steps"]]


def test_attrition_over_plain_event_tables_and_frames(tmp_path):
    assert get_remaining_counts(simulate(build_analysis(ATTRITION_ANALYSIS), [write_visit_dataset(tmp_path)])) == [
        100,
        90,
        88,
        70,
        67,
    ]
    assert simulate(build_analysis(ATTRITION_ANALYSIS, method="count"), [tmp_path]).result["estimate"] == 67
    people = pd.DataFrame({"id": range(100), "n": range(100)})
    frames = {"patient": people, "visits": people[10:].assign(date=pd.Timestamp("2020-01-31"))}
    assert get_remaining_counts(simulate(build_analysis(ATTRITION_ANALYSIS), [frames])) == [100, 90, 88, 70, 67]


def test_attrition_chart_uses_short_step_labels(tmp_path):
    assert (
        "3. older"
        in simulate(build_analysis(ATTRITION_ANALYSIS), [write_visit_dataset(tmp_path)]).exhibits[1].series[0].x
    )


def test_private_attrition_standard_errors_match_the_noise(tmp_path):
    outcome = simulate(
        build_analysis(ATTRITION_ANALYSIS, privacy={"epsilon": 1, "delta": 1e-6}),
        [write_visit_dataset(tmp_path)],
        seed=1,
    )
    errors = [step["remaining"]["std_error"] for step in outcome.result["steps"]]
    assert errors[0] == pytest.approx(errors[-1] * 5**0.5)
    z_scores = [
        abs(estimate - expected) / error
        for estimate, expected, error in zip(get_remaining_counts(outcome), [100, 90, 88, 70, 67], errors, strict=True)
    ]
    assert 0 < max(z_scores) < 4


def test_private_attrition_is_monotonic_and_intervals_cover():
    people = pd.DataFrame({"id": range(300)} | dict.fromkeys("abcd", range(300)))
    where = {name: {"at_least": minimum} for name, minimum in zip("abcd", [0, 1, 1, 100], strict=True)}
    private = build_analysis("method: attrition", where=where, privacy={"epsilon": 0.5, "delta": 1e-6})
    expected_counts, covered = {"remaining": [300, 300, 299, 299, 200], "lost": [0, 1, 0, 99]}, []
    for seed in range(40):
        steps = simulate(private, [people], seed=seed).result["steps"]
        estimates = {name: [step[name] for step in steps if step[name]] for name in expected_counts}
        for (before, after), lost in zip(pairwise(estimates["remaining"]), estimates["lost"], strict=True):
            assert before["estimate"] - after["estimate"] == pytest.approx(lost["estimate"]) and lost["estimate"] >= 0
            assert all(a >= b for a, b in zip(before["interval"], after["interval"], strict=True))
        for name, counts in expected_counts.items():
            for estimate, count in zip(estimates[name], counts, strict=True):
                assert estimate["interval"][0] <= estimate["estimate"] <= estimate["interval"][1]
                covered.append(estimate["interval"][0] <= count <= estimate["interval"][1])
    assert sum(covered) / len(covered) > 0.92


def test_exact_attrition_suppresses_small_counts(tmp_path):
    outcome = simulate(build_analysis(ATTRITION_ANALYSIS), [write_visit_dataset(tmp_path)], min_cohort=5)
    assert get_remaining_counts(outcome) == [100, 90, 67]
    assert outcome.result["steps"][-1]["step"] == "n at least 12; older (n at least 30); n below 97"
    for where, cohort in [({"n": {"below": 98}}, None), ({"n": {"below": 2}}, None)]:
        with pytest.raises(AnalysisFailedError, match="at least 5"):
            simulate(build_analysis(ATTRITION_ANALYSIS, where=where, cohort=cohort), [tmp_path], min_cohort=5)


def test_ambiguous_dates_are_rejected_without_date_order(tmp_path):
    with pytest.raises(SourceError, match=r"`visit` has dates such as .* `--dates day-first`"):
        simulate(build_analysis(ATTRITION_ANALYSIS), [write_visit_dataset(tmp_path, "03/04/2020")])
    assert get_remaining_counts(simulate(build_analysis(ATTRITION_ANALYSIS), [tmp_path], dates="day-first"))[1] == 90

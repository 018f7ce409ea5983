"""Synthea patients on three real nodes (FHIR search, $export, NDJSON in S3), compared with pandas."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest

from support import requirements
from support.federation import ProcessFederation
from support.servers import run_minio, run_sekmet
from wardstar.simulation.runner import simulate
from wardstar.spec.loading import read_analysis
from wardstar_node.datasets import snapshots

EXAMPLE = requirements.REPOSITORY_ROOT / "examples/cohort_hypertension.yaml"
RESOURCE_TYPES = ("Patient", "Condition", "Observation", "Encounter")
# Loading a FHIR server is slow, so those two sites are small and get only BMI and weight observations.
SITE_SLICES = {"searched": slice(0, 60), "exported": slice(60, 120), "stored": slice(120, None)}
MEASUREMENTS = ("39156-5", "29463-7")


def get_patient_id(resource):
    return resource["subject"]["reference"].removeprefix("Patient/") if "subject" in resource else resource["id"]


def get_code(resource):
    return resource["code"]["coding"][0]["code"]


@pytest.fixture(scope="module")
def resources():
    def read_resources(resource_type):
        with gzip.open(requirements.require_shared_path(f"data/fhir/synthea-600/{resource_type}.ndjson.gz")) as lines:
            return [json.loads(line) for line in lines]

    return {resource_type: read_resources(resource_type) for resource_type in RESOURCE_TYPES}


@pytest.fixture(scope="module")
def expected(resources):
    def build_frame(resource_type, **fields):
        rows = [
            {"id": get_patient_id(resource)} | {name: get(resource) for name, get in fields.items()}
            for resource in resources[resource_type]
        ]
        table = pd.DataFrame(rows)
        return table.assign(day=pd.to_datetime(table.at_.str[:10]))

    people = build_frame("Patient", at_=lambda r: r["birthDate"], died=lambda r: r.get("deceasedDateTime")).set_index(
        "id"
    )
    conditions = build_frame("Condition", at_=lambda r: r["onsetDateTime"], code=get_code)
    visits = build_frame("Encounter", at_=lambda r: r["period"]["start"])
    bmi = build_frame(
        "Observation",
        at_=lambda r: r["effectiveDateTime"],
        code=get_code,
        bmi=lambda r: r.get("valueQuantity", {}).get("value"),
    )
    index = conditions[conditions.code == "38341003"].groupby("id").day.min()
    born, death = people.day[index.index], pd.to_datetime(people.died[index.index].str[:10])
    age = index.dt.year - born.dt.year - (index.dt.strftime("%m%d") < born.dt.strftime("%m%d"))
    bmi = bmi[bmi.code == "39156-5"].join(index.rename("start"), on="id", how="inner")
    bmi = bmi.sort_values(["at_", "bmi"]).assign(ago=(bmi.start - bmi.day).dt.days)
    last, earlier = (bmi[bmi.ago.between(*days)].groupby("id").bmi.last() for days in ([0, 365], [1, 730]))
    end = death.fillna(pd.concat([visits.groupby("id").day.max(), index], axis=1).max(axis=1))
    years = (end - index).dt.days / 365.25
    all_patients = pd.DataFrame({"age": age, "bmi": last, "earlier": earlier, "years": years, "died": death.notna()})
    return all_patients[age >= 18].astype(float)


@pytest.fixture(scope="module")
def hospitals(tmp_path_factory, resources):
    directory = tmp_path_factory.mktemp("hospitals")

    def select_site_resources(site, resource_type):
        ids = {patient["id"] for patient in resources["Patient"][SITE_SLICES[site]]}
        site_resources = (resource for resource in resources[resource_type] if get_patient_id(resource) in ids)
        return [
            resource
            for resource in site_resources
            if site == "stored" or resource_type != "Observation" or get_code(resource) in MEASUREMENTS
        ]

    with (
        run_sekmet(directory) as searched,
        run_sekmet(directory) as exported,
        run_minio(directory) as s3,
        ProcessFederation(directory) as federation,
    ):
        for resource_type in RESOURCE_TYPES:
            searched.load_resources(select_site_resources("searched", resource_type))
            exported.load_resources(select_site_resources("exported", resource_type))
            lines = "\n".join(map(json.dumps, select_site_resources("stored", resource_type))).encode()
            s3.put("research", f"export/{resource_type}.ndjson.gz", gzip.compress(lines, 1))
        for name, secret in {"token": searched.token, "access": s3.access_key, "secret": s3.secret_key}.items():
            (directory / name).write_text(secret)
        auth = {"bearer": {"file": "../token"}}
        keys = {"access_key": {"file": "../access"}, "secret_key": {"file": "../secret"}}
        datasets = {
            "searched": {"fhir": {"url": searched.url, "auth": auth}},
            "exported": {"fhir": {"url": exported.url, "auth": auth, "export": True}},
            "stored": {"s3": {"endpoint": s3.url, "bucket": "research", "prefix": "export", **keys}, "patient": "id"},
        }
        for site, dataset in datasets.items():
            config = {"noise_by": "hub", "allow_exact": True, "min_cohort": 1, "datasets": {"patients": dataset}}
            federation.add_node(site, config)
        federation.wait_until_online()
        yield federation


def test_derived_rows_match_pandas(hospitals, expected):
    # Synthea measures BMI at the visit of the diagnosis, and a little over a year before.
    derive = read_analysis(EXAMPLE).derive | {"earlier": {"last": "body mass index", "within": "2 years before"}}
    id, parts = hospitals.client.submit(read_analysis(EXAMPLE, privacy="exact", derive=derive)).id, []
    for site in SITE_SLICES:
        item = hospitals.wait_for_state(site, id, "pending")
        prepared, table = snapshots.load_cohort(hospitals.open_node(site), item, frozenset())
        parts.append(table.take(prepared.table_rows).select(["id", *expected]).to_pandas().set_index("id"))
        assert len(parts[-1]) > 5
    actual = pd.concat(parts).sort_index()
    assert actual.index.tolist() == sorted(expected.index)
    np.testing.assert_allclose(actual, expected.sort_index(), rtol=1e-12)
    assert expected.count().min() > 10 and 10 < expected.died.sum() < len(expected)

    assert (
        "the last value of body mass index from 1 year before"
        in hospitals.run_node_command("stored", "show", id).stdout
    )
    hospitals.approve_request(id)
    assert hospitals.client.wait(id).result["estimate"] == pytest.approx(expected.bmi.mean())


def test_attrition_is_the_same_on_nodes_and_in_simulate(hospitals, expected, resources):
    requested = read_analysis(EXAMPLE, privacy="exact", method="attrition", params={})
    real = hospitals.run(requested)
    simulated = simulate(requested, [requirements.require_shared_path("data/fhir/synthea-600")])
    diagnosed = {get_patient_id(resource) for resource in resources["Condition"] if get_code(resource) == "38341003"}
    assert [step["remaining"]["estimate"] for step in real.result["steps"]] == [615, len(diagnosed), len(expected)]
    assert real.result == simulated.result


def test_drugs_can_be_read_from_every_kind_of_source(hospitals):
    for site in SITE_SLICES:
        output = hospitals.run_node_command(site, "refresh", "--table", "medication_request").stdout
        assert "table medication" in output and "table procedure" not in output

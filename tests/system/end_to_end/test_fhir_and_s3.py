"""A federation over TLS with Synthea patients, in which one node reads from a FHIR server and one from S3."""

import gzip
import json
import os
import re
import subprocess
import sys
from datetime import date
from statistics import fmean

import pytest

from support import requirements
from support.federation import ProcessFederation, build_mean_analysis, build_script_analysis, run_cli
from support.scripts import build_star_script
from support.servers import find_free_port, load_synthea_patients, run_minio, run_sekmet

COUNT_SCRIPT = requirements.REPOSITORY_ROOT / "examples/count_patients.py"


@pytest.fixture(scope="module")
def patients():
    return load_synthea_patients("synthea-120") + load_synthea_patients("synthea-600")


@pytest.fixture(scope="module")
def hospitals(tmp_path_factory, patients):
    directory = tmp_path_factory.mktemp("hospitals")
    with run_sekmet(directory) as fhir, run_minio(directory) as s3, ProcessFederation(directory) as federation:
        fhir.load_resources(patients[:120])
        s3.put(
            "research", "export/Patient.ndjson.gz", gzip.compress("\n".join(map(json.dumps, patients[120:])).encode())
        )
        secrets = {"token": fhir.token, "access": s3.access_key, "secret": s3.secret_key}
        for name, secret in secrets.items():
            (directory / name).write_text(secret)
        keys = {"access_key": {"file": "../access"}, "secret_key": {"file": "../secret"}}
        datasets = {
            "berlin": {"fhir": {"url": fhir.url, "auth": {"bearer": {"file": "../token"}}}},
            "lyon": {"s3": {"endpoint": s3.url, "bucket": "research", "prefix": "export", **keys}, "patient": "id"},
        }
        for site, dataset in datasets.items():
            broken = {"fhir": {"url": f"http://127.0.0.1:{find_free_port()}"}} if site == "berlin" else dataset
            config = {"noise_by": "hub", "allow_exact": True, "budget": {"epsilon": 30}}
            federation.add_node(site, config | {"datasets": {"patients": dataset, "broken": broken}})
        federation.wait_until_online()
        yield federation


def post_and_wait(hospitals, analysis):
    with hospitals.create_http_client() as http:
        response = http.post("/v1/analyses", json=analysis)
        assert response.status_code == 201, response.text
        analysis_id = response.json()["id"]
        for site in hospitals.sites:
            hospitals.wait_for_state(site, analysis_id, "pending")
            assert analysis_id in hospitals.run_node_command(site, "pending").stdout
            hospitals.run_node_command(site, "approve", analysis_id)
        events = re.findall(r"^data: (.*)", http.get(f"/v1/analyses/{analysis_id}/events").text, re.MULTILINE)
        assert json.loads(events[-1])["status"] == "completed"
        return http.get(f"/v1/analyses/{analysis_id}/result").json()


def compute_age(patient):
    birth_date = date.fromisoformat(patient["birthDate"])
    end = date.fromisoformat(patient.get("deceasedDateTime", date.today().isoformat())[:10])
    return end.year - birth_date.year - ((end.month, end.day) < (birth_date.month, birth_date.day))


def test_star_count_runs_through_the_rest_api(hospitals):
    outcome = post_and_wait(hospitals, build_script_analysis(COUNT_SCRIPT.read_text(), dataset="patients"))
    assert 0 < abs(outcome["result"] - 735) < 20
    assert outcome["sites"] == ["berlin", "lyon"]
    assert outcome["privacy"] == {"epsilon": 1, "delta": 0, "noise_by": "hub", "sensitivity": "declared"}


def test_private_mean_runs_through_the_rest_api(hospitals, patients):
    before = json.loads(hospitals.run_node_command("lyon", "budget", "--json").stdout)["spent"]
    result = post_and_wait(hospitals, build_mean_analysis("age", (0, 120), dataset="patients"))["result"]
    assert 0 < abs(result["estimate"] - fmean(map(compute_age, patients))) < 4 * result["std_error"] < 6
    assert json.loads(hospitals.run_node_command("lyon", "budget", "--json").stdout)["spent"] > before


def test_exact_mean_equals_the_pooled_mean(hospitals, patients):
    female_ages = [compute_age(patient) for patient in patients if patient["gender"] == "female"]
    outcome = hospitals.run(
        build_mean_analysis("age", (0, 130), dataset="patients", where={"gender": "female"}, privacy="exact")
    )
    assert (outcome.result["estimate"], outcome.result["patients"]) == (
        pytest.approx(fmean(female_ages)),
        len(female_ages),
    )


def build_production_script():
    """Return the published script with its tester replaced by the model, and an analyzer that reads the count."""
    source = requirements.require_shared_path("seeds/star_dp_script.py").read_text()
    source = source.replace("StarModelTester", "StarLocalDPModel").replace("data_splits=data_splits,", "")
    source = source.replace("data_type='s3'", "data_type='fhir', query='Patient?_summary=count'")
    return source.replace("sum(data) / len(data)", "data[0]['Patient?_summary=count']['total']")


@pytest.mark.parametrize("launcher_arguments", [["-m", "wardstar_cli", "run"], []], ids=["wardstar run", "python"])
def test_published_script_runs_on_a_real_federation(hospitals, tmp_path, launcher_arguments):
    (tmp_path / "star.py").write_text(build_production_script())
    run_cli("login", hospitals.key)
    command = [sys.executable, *launcher_arguments, tmp_path / "star.py"]
    env = os.environ | {"WARDSTAR_DATASET": "patients"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=env) as process:
        analysis_id = process.stderr.readline().split()[1]
        hospitals.approve_request(analysis_id)
        output, _ = process.communicate()
    assert process.returncode == 0
    assert 0 < abs(float(re.search(r"Final result: (.*)", output)[1]) - (6 * 735 / 2 + 2.5)) < 30
    assert hospitals.client.result(analysis_id).privacy.epsilon == 6
    assert (
        "MyAnalysis result"
        in hospitals.open_node("berlin")
        .get_script_log_path(hospitals.open_node("berlin").request_repository.find(analysis_id))
        .read_text()
    )


def test_an_unreachable_source_is_named_in_the_status_and_then_in_the_error(hospitals):
    analysis_id = hospitals.client.submit(build_mean_analysis(dataset="broken", deadline=3)).id
    hospitals.approve_request(analysis_id)
    details = {
        site.detail for status in hospitals.client.watch(analysis_id) for site in status.sites if site.name == "berlin"
    }
    assert any("source is unreachable" in detail for detail in details)
    error = hospitals.client.result(analysis_id).error
    assert error.startswith("berlin: its data source is unreachable")
    assert "127.0.0.1" in hospitals.run_node_command("berlin", "show", re.search(r"reference (\w+)", error)[1]).stdout


def test_script_run_with_python_prints_a_one_line_error_with_a_hint(hospitals):
    run_cli("login", hospitals.key)
    completed = subprocess.run([sys.executable, COUNT_SCRIPT], capture_output=True, text=True)
    assert (completed.returncode, completed.stderr.count("\n")) == (1, 1)
    assert "WARDSTAR_DATASET" in completed.stderr


def test_checkpoints_and_result_files_on_a_real_federation(hospitals, tmp_path):
    def run_script(**settings):
        source = build_star_script(
            analyze="self.calls = getattr(self, 'calls', 0) + 1\nreturn self.calls",
            aggregate="return [sum(analysis_results), b'plot']",
            extra="Analyzer.should_checkpoint = Aggregator.should_checkpoint = lambda self: True",
            simple_analysis=False,
            multiple_results=True,
            output_type=["str", "bytes"],
            **settings,
        )
        return hospitals.run(build_script_analysis(source, dataset="patients"))

    assert run_script().result[0] == 2 * 2
    hospitals.client.save(run_script(load_checkpoint=2), tmp_path)
    assert [(tmp_path / name).read_bytes() for name in ("result_1.txt", "result_2.bin")] == [b"6", b"plot"]
    assert "checkpoint to load is not there" in run_script(load_checkpoint=9).error

import pytest

from wardstar.document import parse_yaml
from wardstar.errors import InvalidInputError, SourceError
from wardstar_node.config.datasets import EXAMPLE_DATASETS
from wardstar_node.sources.check import check_source
from wardstar_node.sources.registry import open_source

URL = "http://127.0.0.1:1/fhir"
CLIENT = {"token_url": URL, "client_id": "node"}
INSECURE_CLIENT = CLIENT | {"token_url": "http://auth.example", "client_secret": {"env": "A"}}


def test_the_example_is_valid_once_uncommented(dataset_factory):
    document = parse_yaml(("datasets:\n" + EXAMPLE_DATASETS.replace("\n  # ", "\n  ").replace("# ", "", 1)).encode())
    datasets = [dataset_factory(**settings) for settings in document["datasets"].values()]
    actual = [(settings.kind, settings.patient_column) for settings in datasets]
    assert actual == [("files", "patient_id"), ("fhir", "id"), ("s3", "patient_id")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "exactly one of"),
        ({"files": "a", "fhir": {"url": URL}}, "exactly one of"),
        ({"files": "a"}, "add `patient`"),
        ({"files": "a", "patient": "row", "encoding": "rot13"}, "encoding: .*cp1252"),
        ({"files": "a", "patient": "row", "decimal": "comma"}, "decimal: "),
        ({"fhir": {"url": URL}, "patient": "row"}, "remove them"),
        ({"fhir": {"url": "127.0.0.1/fhir"}}, "fhir.url: expected an address"),
        ({"fhir": {"url": "http://me:hunter2@127.0.0.1"}}, "fhir.url: take the user"),
        ({"fhir": {"url": URL, "auth": {"bearer": "hunter2"}}}, "fhir.auth.bearer: .*env: NAME"),
        ({"fhir": {"url": URL, "auth": {"bearer": {"hunter2": None}}}}, "fhir.auth.bearer: .*env: NAME"),
        ({"fhir": {"url": "http://fhir.example", "auth": {"bearer": {"env": "A"}}}}, "in the clear"),
        ({"fhir": {"url": URL, "auth": {"oauth2": INSECURE_CLIENT}}}, "http://auth.example in the clear"),
        ({"fhir": {"url": URL, "auth": {}}}, "exactly one of `basic`"),
        ({"fhir": {"url": URL, "auth": {"oauth2": CLIENT | {"client_secret": "hunter2"}}}}, "env: NAME"),
        ({"fhir": {"url": URL, "auth": {"smart": CLIENT | {"private_key": "hunter2", "key_id": "k"}}}}, "env: NAME"),
        ({"fhir": {"url": URL, "export": {"group": "../Patient"}}}, "export.group"),
        ({"fhir": {"url": URL, "export": {"group": "a", "level": "system"}}}, "either `group`"),
        ({"fhir": {"url": URL, "export": "bulk"}}, "write `true`"),
        ({"fhir": {"url": URL}, "sheet": "a"}, "remove them"),
        ({"files": "a", "patient": "row", "columns": ["a", " A"]}, "must be unique"),
        ({"s3": {"bucket": "s3://a/b"}, "patient": "row"}, "s3.bucket: .*`prefix`"),
        ({"s3": {"bucket": "a", "access_key": {"env": "A"}}, "patient": "row"}, "s3: give both"),
    ],
)
def test_validation_error_names_the_field_and_quotes_no_secret(dataset_factory, settings, message):
    with pytest.raises(InvalidInputError, match=message) as error:
        dataset_factory(**settings)
    assert "hunter2" not in str(error.value)


def test_a_secret_is_read_when_it_is_used(dataset_factory, tmp_path, monkeypatch):
    monkeypatch.delenv("WARD_TOKEN", raising=False)
    source = open_source(dataset_factory(fhir={"url": URL, "auth": {"bearer": {"env": "WARD_TOKEN"}}}), tmp_path)
    with pytest.raises(SourceError, match="WARD_TOKEN must hold the secret"):
        source.open_tables().read_patient_table()
    monkeypatch.setenv("WARD_TOKEN", "hunter2\nsecond line")
    with pytest.raises(SourceError, match="on one line") as error:
        source.open_tables().read_patient_table()
    assert "hunter2" not in str(error.value)


def test_the_check_finds_the_patient_column(dataset_factory, tmp_path):
    (tmp_path / "a.csv").write_text("PID,x\n1,1\n1,2\n2,3\n,4\n")
    finding = check_source(dataset_factory(files="a.csv", patient="Pid"), tmp_path)
    assert finding.endswith("has 4 rows and 2 columns; `pid` tells 2 patients apart; it is blank in 1 rows")
    assert "each row counts" in check_source(dataset_factory(files="a.csv", patient="row"), tmp_path)
    with pytest.raises(SourceError, match="no column `id`; set `patient` to one of pid, x"):
        check_source(dataset_factory(files="a.csv", patient="id"), tmp_path)


def test_check_reports_the_number_of_opted_out_patients(dataset_factory, tmp_path):
    (tmp_path / "a.csv").write_text("id,x\n1,1\n1,2\n2,3\n3,4\n")
    by_id = dataset_factory(files="a.csv", patient="id")
    assert check_source(by_id, tmp_path, {"1", "03", "9"}).endswith("the opt-outs leave out 2")
    assert "NO opt-out matches" in check_source(by_id, tmp_path, {"MRN1"})
    assert "CANNOT BE APPLIED" in check_source(dataset_factory(files="a.csv", patient="row"), tmp_path, {"1"})


def test_check_validates_patients_without_quoting_values(dataset_factory, tmp_path):
    line = '{"resourceType": "Patient", "id": "%s", "birthDate": "%s"}\n'
    (tmp_path / "a.ndjson").write_text(line % ("a", "1970") + line % ("b", "01/02/1971"))
    finding = check_source(dataset_factory(files="a.ndjson", patient="id"), tmp_path)
    assert "1 of 2 sampled Patients are valid FHIR R4 (check Patient.birthDate;" in finding
    assert "/1971" not in finding

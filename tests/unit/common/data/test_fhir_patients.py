import json
from collections import Counter
from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import requirements
from wardstar.data.fhir.patients import PATIENT_SCHEMA, build_table_from_rows, extract_patient_row, trim_patient
from wardstar.data.sources.directory import DirectorySource
from wardstar.errors import SourceError

TODAY = date(2026, 3, 10)
PATIENT_LINE = '{"resourceType": "Patient", "id": "a", "gender": "male"}\n'

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.sampled_from(["0000", "\ud800"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["value", "coding", "code"]), inner),
    max_leaves=4,
)
FIELDS = ["id", "gender", "birthDate", "deceasedBoolean", "deceasedDateTime", "maritalStatus", "identifier"]


@pytest.mark.parametrize(
    ("patient", "expected"),
    [
        ({"birthDate": "1970-03-10"}, (1970, 56, False)),
        ({"birthDate": "1970-03-11"}, (1970, 55, False)),
        ({"birthDate": "1970-02"}, (1970, 56, False)),
        ({"birthDate": "1970/03/11"}, (1970, 55, False)),
        ({"birthDate": "1970"}, (1970, 55, False)),
        ({"birthDate": "1970-01-01", "deceasedDateTime": "2000-06-01T10:00:00+02:00"}, (1970, 30, True)),
        ({"birthDate": "1970-01-01", "deceasedBoolean": True}, (1970, None, True)),
        ({"birthDate": "2030-01-01", "deceasedBoolean": False}, (2030, None, False)),
        ({"birthDate": "01/02/1970"}, (None, None, False)),
        ({"birthDate": "1970-02-30"}, (None, None, False)),
    ],
)
def test_age_is_in_completed_years_today_or_at_death(patient, expected):
    (row,) = build_table_from_rows([extract_patient_row(patient)], TODAY).to_pylist()
    assert (row["birth_year"], row["age"], row["deceased"]) == expected


@given(st.dictionaries(st.sampled_from(FIELDS), json_values))
def test_any_patient_gives_one_row_of_the_same_shape(patient):
    table = build_table_from_rows([extract_patient_row(patient)], TODAY)
    assert (table.num_rows, table.schema) == (1, PATIENT_SCHEMA)
    assert table.equals(build_table_from_rows([extract_patient_row(trim_patient(patient))], TODAY))


def test_a_bulk_export_gives_its_published_counts():
    table = (
        DirectorySource(requirements.require_shared_path("data/fhir/synthea-600/Patient.ndjson.gz"))
        .open_tables()
        .read_patient_table()
    )
    assert Counter(table["sex"].to_pylist()) == {"female": 284, "male": 331}
    assert sum(table["deceased"].to_pylist()) == 124
    export = DirectorySource(requirements.require_shared_path("data/fhir/smart-bulk-10"))
    assert export.open_tables().read_patient_table().num_rows == 13
    assert export.search_resources("Condition?_summary=count", ())["total"] == 555
    assert len(export.search_resources("Condition?_count=10", ())["entry"]) == 555


def test_a_repeated_patient_counts_once(tmp_path):
    (tmp_path / "a.ndjson").write_text(f"\ufeff{PATIENT_LINE}\r\n{PATIENT_LINE.replace('male', 'other')}")
    assert DirectorySource(tmp_path).open_tables().read_patient_table()["gender"].to_pylist() == ["other"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (PATIENT_LINE[:22], "not valid JSON"),
        (PATIENT_LINE.replace("Patient", "patient"), "not a FHIR resource"),
        (PATIENT_LINE.replace('"Patient"', "null"), "not a FHIR resource"),
        ('{"id": "b"}', "not a FHIR resource"),
        (json.dumps({"resourceType": "Bundle", "entry": [{"resource": json.loads(PATIENT_LINE)}]}), "a Bundle"),
    ],
)
def test_malformed_ndjson_line_is_an_error(tmp_path, line, message):
    (tmp_path / "a.ndjson").write_text(PATIENT_LINE + line)
    with pytest.raises(SourceError, match=f"a.ndjson: line 2 is {message}"):
        DirectorySource(tmp_path).open_tables().read_patient_table()

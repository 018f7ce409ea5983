"""How the simulator reads a site's files and tables."""

import pyarrow.parquet as pq
import pytest

from support.cohort_factories import build_analysis
from wardstar.data.fhir.flatten import flatten_patients
from wardstar.data.sources.directory import DirectorySource
from wardstar.engine.validation import ValidatedAnalysis
from wardstar.simulation.local_sites import LocalSites


def load_cohort(data, text):
    job = ValidatedAnalysis.validate_analysis(build_analysis(text, sites=["a"]))
    return LocalSites({"a": data}).load_cohorts(job)[0]["a"]


@pytest.mark.parametrize("is_in_memory", [False, True])
def test_patient_defaults_to_id_in_a_table_flattened_from_fhir(tmp_path, is_in_memory):
    table = flatten_patients([{"resourceType": "Patient", "id": id} for id in "ab"]).take([0, 0, 1])
    pq.write_table(table, path := tmp_path / "a.parquet")
    assert load_cohort(table if is_in_memory else path, "method: count").size == 2


def test_file_modified_during_the_read_does_not_fail_a_simulation(directory_source_factory, tmp_path, monkeypatch):
    files = {"patients.csv": "id\na\nb", "events/visit.csv": "id,date\na,2020"}
    directory_source_factory(files)
    read_file = DirectorySource._read_file

    def modify_then_read(source, key):
        (tmp_path / key).write_text(files[key] + "\n")
        return read_file(source, key)

    monkeypatch.setattr(DirectorySource, "_read_file", modify_then_read)
    text = "patient: id\nevents: {visit: {table: visit}}\ncohort: {index: {first: visit}}"
    assert load_cohort(tmp_path, text).size == 1

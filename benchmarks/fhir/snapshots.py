"""Measure the time and memory to build a node's snapshot from FHIR files, and the time to load a cached cohort.

Linux only. The data is generated and gzipped into a temporary directory; 5 million resources take about 400 MB.
"""

import argparse
import gzip
import json
import multiprocessing
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

from harness import reporting
from run import generate_observations

from wardstar.document import validate_document
from wardstar.engine.validation import ValidatedAnalysis
from wardstar.spec.loading import read_analysis
from wardstar_node.config.datasets import DatasetSettings
from wardstar_node.datasets import cache, snapshots

BLOCK_SIZE = 10_000
EXAMPLE_PATH = Path(__file__).resolve().parents[2] / "examples/cohort_hypertension.yaml"
DATASET = validate_document(DatasetSettings, {"files": "data", "patient": "id"})


def write_copies(directory, name, block, copy_count):
    """Write `copy_count` copies of the NDJSON `block`, each with distinct resource and patient ids."""
    (directory / "data").mkdir(exist_ok=True)
    with gzip.open(directory / "data" / f"{name}.ndjson.gz", "wb", compresslevel=1) as file:
        for copy_index in range(copy_count):
            prefix = b"%d-" % copy_index
            file.write(block.replace(b'"id":"', b'"id":"' + prefix).replace(b"Patient/", b"Patient/" + prefix))


def generate_patient_resources():
    """Yield the resources of `BLOCK_SIZE` patients: an encounter and a BMI each, and hypertension for one in three."""
    rng = random.Random(0)
    for index in range(BLOCK_SIZE):
        patient_id, year = f"{rng.getrandbits(128):032x}", rng.randint(2000, 2020)
        common_fields = {"id": patient_id, "subject": {"reference": f"Patient/{patient_id}"}}
        birth_date = f"{rng.randint(1930, 1995)}-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}"
        identifier = [{"system": "urn:mrn", "value": str(index)}]
        yield {
            "resourceType": "Patient",
            "id": patient_id,
            "gender": "female",
            "birthDate": birth_date,
            "identifier": identifier,
        }
        yield {"resourceType": "Encounter", **common_fields, "period": {"start": f"{year + 3}-05-01T08:30:00+01:00"}}
        bmi = {"value": round(rng.uniform(18, 40), 1), "code": "kg/m2"}
        code = {"coding": [{"system": "http://loinc.org", "code": "39156-5"}]}
        yield {
            "resourceType": "Observation",
            **common_fields,
            "code": code,
            "effectiveDateTime": f"{year}-02",
            "valueQuantity": bmi,
        }
        if index % 3 == 0:
            code = {"coding": [{"system": "http://snomed.info/sct", "code": "38341003"}]}
            yield {"resourceType": "Condition", **common_fields, "code": code, "onsetDateTime": f"{year}-06-01"}


def to_ndjson(resources):
    """Serialise `resources` as NDJSON."""
    return b"".join(json.dumps(fields, separators=(",", ":")).encode() + b"\n" for fields in resources)


def build_snapshot(directory):
    """Build the snapshot as `wardstar node refresh` does. Return the seconds and the peak MiB."""
    start = time.perf_counter()
    cache.DatasetCache(directory, "ward", DATASET).refresh_tables(
        ["condition", "observation", "encounter"], lambda name, count: None
    )
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return time.perf_counter() - start, peak_mib


def load_cohort(directory, analysis_id, analysis):
    """Load the cohort of an approved `analysis` as a node's worker does. Return the seconds and the cohort size."""
    validated = ValidatedAnalysis.validate_analysis(analysis)
    request = SimpleNamespace(id=analysis_id, study=None, job=validated, specification=validated.analysis)
    node = SimpleNamespace(directory=directory, request_repository={}, get_dataset_settings=lambda request: DATASET)
    start = time.perf_counter()
    encoded, _ = snapshots.load_cohort(node, request, frozenset())
    return time.perf_counter() - start, encoded.cohort.size


def call_in_new_process(function, *arguments):
    """Call `function` in a new process, so that its peak memory is measured alone."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def benchmark_build(resource_count):
    """Compare snapshot builds of `resource_count` resources and of a tenth as many."""
    block, results = b"".join(generate_observations(BLOCK_SIZE)), []
    for count in (resource_count // 10, resource_count):
        with tempfile.TemporaryDirectory() as directory:
            write_copies(Path(directory), "Observation", block, count // BLOCK_SIZE)
            results.append(call_in_new_process(build_snapshot, Path(directory)))
    (small_seconds, _), (large_seconds, peak_mib) = results
    reporting.report_limit(
        f"A node's memory for a snapshot of {resource_count:,} resources", peak_mib, 1024, reporting.format_mib
    )
    reporting.report_ratio("Its time", large_seconds, "that for a tenth of them", small_seconds, 11)


def benchmark_cohort_load(patient_count):
    """Time the first and second cohort loads from a snapshot of `patient_count` patients."""
    cohort_analysis = read_analysis(EXAMPLE_PATH, dataset="ward")
    mean_fields = {
        "method": "mean",
        "params": {"column": "age"},
        "variables": {"age": {"range": [0, 110]}},
        "where": {"sex": "female"},
    }
    mean_analysis = read_analysis(mean_fields, dataset="ward", privacy=cohort_analysis.privacy)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, copy_count = Path(temporary_directory), max(1, patient_count // BLOCK_SIZE)
        write_copies(directory, "all", to_ndjson(generate_patient_resources()), copy_count)
        call_in_new_process(build_snapshot, directory)
        for label, analysis in {"a mean": mean_analysis, "a derived cohort": cohort_analysis}.items():
            (first_seconds, first_size), (second_seconds, second_size) = (
                load_cohort(directory, f"{label} {run_number}", analysis) for run_number in (1, 2)
            )
            assert first_size == second_size > 0
            first_duration = reporting.format_duration(first_seconds)
            workload = (
                f"Starting {label} again on {copy_count * BLOCK_SIZE:,} cached patients (at first {first_duration})"
            )
            reporting.report_limit(workload, second_seconds, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resources", type=int, default=5_000_000, help="resources in the larger build; 0 skips it")
    parser.add_argument("--patients", type=int, default=1_000_000, help="patients in the cached snapshot; 0 skips it")
    options = parser.parse_args()
    if options.resources:
        benchmark_build(options.resources)
    if options.patients:
        benchmark_cohort_load(options.patients)


if __name__ == "__main__":
    main()

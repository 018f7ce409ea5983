"""Time flattening Observations with Wardstar, two ViewDefinition libraries and hand-written DuckDB SQL. Linux only.

The first run installs each peer with uv, into its own virtual environment under .tools. pysof's wheel needs glibc
2.38, so on an older system micromamba installs a newer glibc for it.
"""

import argparse
import csv
import gzip
import json
import os
import platform
import random
import subprocess
import sys
import tempfile
import uuid
from collections import Counter
from functools import partial
from itertools import islice
from pathlib import Path

from harness import reporting
from harness.system import TOOLS_DIRECTORY, measure_medians

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
PEER_REQUIREMENTS = {"duckdb": "duckdb==2.0.1", "pysof": "pysof==0.2.6", "fhir4ds": "fhir4ds-v2==0.0.17"}
VIEW_LIBRARIES = ("pysof", "fhir4ds")
VIEW_LIBRARY_PYTHON = "3.14"
"""pysof, and the DuckDB version that fhir4ds pins, have no wheels for Python 3.15."""
GLIBC_DIRECTORY = TOOLS_DIRECTORY / "fhir-glibc"
HAS_OLD_GLIBC = tuple(map(int, platform.libc_ver()[1].split("."))) < (2, 38)


def generate_observations(count):
    """Yield `count` NDJSON lines of Synthea-like Observations.

    They include quantities, coded values, multiple codings, and 1% with the status `entered-in-error`.
    """
    rng = random.Random(0)

    def make_concept(system, coding_count=1):
        text = "Body mass index (BMI) [Ratio]"
        codes = [f"{rng.randrange(1000, 99999)}-{rng.randrange(10)}" for _ in range(coding_count)]
        return {"coding": [{"system": system, "code": code, "display": text} for code in codes], "text": text}

    def make_id():
        return str(uuid.UUID(int=rng.getrandbits(128)))

    for _ in range(count):
        date = f"{rng.randint(1990, 2024)}-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}T08:30:00+01:00"
        value = round(rng.uniform(10, 200), 2)
        quantity = {"value": value, "unit": "kg/m2", "system": "http://unitsofmeasure.org", "code": "kg/m2"}
        resource = {
            "resourceType": "Observation",
            "id": make_id(),
            "status": "final" if rng.random() < 0.99 else "entered-in-error",
            "category": [make_concept("http://terminology.hl7.org/CodeSystem/observation-category")],
            "code": make_concept("http://loinc.org", 1 if rng.random() < 0.9 else 2),
            "subject": {"reference": f"Patient/{make_id()}"},
            "encounter": {"reference": f"Encounter/{make_id()}"},
            "effectiveDateTime": date,
            "issued": date,
        }
        if rng.random() < 0.2:
            resource["valueCodeableConcept"] = make_concept("http://snomed.info/sct")
        else:
            resource["valueQuantity"] = quantity
        yield json.dumps(resource, separators=(",", ":")).encode() + b"\n"


def read_lines(path):
    """Yield the non-blank lines of the plain or gzipped file at `path`."""
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        yield from filter(bytes.strip, file)


def build_command(name, input_path, output_path):
    """Return the command that runs flatten.py for implementation `name`."""
    python = TOOLS_DIRECTORY / f"fhir-{name}" / "bin" / "python" if name in PEER_REQUIREMENTS else sys.executable
    loader = []
    if name == "pysof" and HAS_OLD_GLIBC:
        [loader_path] = GLIBC_DIRECTORY.glob("*/sysroot/lib64/ld-linux-*")
        loader = [loader_path, "--library-path", f"{loader_path.parent}:/usr/lib/{platform.machine()}-linux-gnu"]
    return [*loader, python, SCRIPT_DIRECTORY / "flatten.py", name, input_path, output_path]


def install_peer(name):
    """Install peer `name` into its virtual environment."""
    venv = TOOLS_DIRECTORY / f"fhir-{name}"
    if not venv.exists():
        python = VIEW_LIBRARY_PYTHON if name in VIEW_LIBRARIES else sys.executable
        subprocess.run(["uv", "venv", "-q", "-p", python, venv], check=True)
    subprocess.run(["uv", "pip", "install", "-q", "-p", venv, PEER_REQUIREMENTS[name]], check=True)
    if name == "pysof" and HAS_OLD_GLIBC and not GLIBC_DIRECTORY.exists():
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", GLIBC_DIRECTORY, "-c", "conda-forge", "sysroot_linux-64=2.39"],
            check=True,
        )


def read_rows(path):
    """Return the multiset of CSV rows at `path`, with type prefixes removed from keys and numbers parsed."""
    with path.open(newline="", encoding="utf-8") as file:
        return Counter(
            (key.removeprefix("Observation/"), patient.removeprefix("Patient/"), date, value and float(value), *rest)
            for key, patient, date, value, *rest in islice(csv.reader(file), 1, None)
        )


def measure_cpu_seconds(name, input_path):
    """Flatten `input_path` with implementation `name`, and return the CPU seconds."""
    environment = os.environ | {"RAYON_NUM_THREADS": "1"}
    command = build_command(name, input_path, get_output_path(name, input_path))
    return float(subprocess.check_output(command, env=environment).split()[-2])


def get_output_path(name, input_path):
    """Return the path of the CSV that implementation `name` writes for `input_path`."""
    return input_path.with_suffix(f".{name}.csv")


def compare_implementations(lines, options, directory):
    """Time every implementation on `lines`, check that their rows agree, and print the results."""
    full_path, sample_path = directory / "full.ndjson", directory / "sample.ndjson"
    full_path.write_bytes(b"".join(lines))
    sample_path.write_bytes(b"".join(lines[: options.sample]))
    inputs = {name: sample_path if name in VIEW_LIBRARIES else full_path for name in PEER_REQUIREMENTS}
    measure_cpu_seconds("wardstar", sample_path)
    measurements = [
        partial(measure_cpu_seconds, name, input_path)
        for name, input_path in ({"wardstar": full_path} | inputs).items()
    ]
    wardstar_seconds, *peer_times = measure_medians(options.repeats, *measurements)
    for (name, input_path), peer_seconds in zip(inputs.items(), peer_times, strict=True):
        peer_rows = read_rows(get_output_path(name, input_path))
        if not peer_rows or peer_rows != read_rows(get_output_path("wardstar", input_path)):
            sys.exit(f"{name} and Wardstar give different rows")
        workload, peer = f"Flattening {len(lines):,} resources, in CPU time", PEER_REQUIREMENTS[name].replace("==", " ")
        if input_path == sample_path:
            scaled_seconds = peer_seconds * len(lines) / len(lines[: options.sample])
            reporting.report_speedup(workload, wardstar_seconds, peer, scaled_seconds, 10)
        else:
            reporting.report_ratio(workload, wardstar_seconds, f"hand-written SQL in {peer}", peer_seconds, 3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="NDJSON of Observations, plain or .gz; default: generated")
    parser.add_argument("--resources", type=int, default=200_000, help="maximum resource count for Wardstar and DuckDB")
    parser.add_argument("--sample", type=int, default=5_000, help="resource count for the view libraries")
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    for name in PEER_REQUIREMENTS:
        install_peer(name)
    lines = read_lines(options.data) if options.data else generate_observations(options.resources)
    with tempfile.TemporaryDirectory() as directory:
        compare_implementations(list(islice(lines, options.resources)), options, Path(directory))


if __name__ == "__main__":
    main()

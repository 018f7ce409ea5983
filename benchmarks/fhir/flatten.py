"""Flatten NDJSON to CSV with one implementation, and print its CPU seconds and peak MiB.

    flatten.py NAME INPUT_PATH OUTPUT_PATH

Each implementation runs in its own interpreter. The time includes compiling the view, reading and writing, but not
imports: each `load_*` function imports a library and returns the function to time.
"""

import json
import re
import sys
import time
from pathlib import Path

VIEW_PATH = Path(__file__).with_name("view.json")
SQL = """
SELECT id, patient, date, value, unit, coding.system, coding.code FROM (
    SELECT id, regexp_extract(subject.reference, 'Patient/([^/]+)', 1) AS patient, effectiveDateTime AS date,
           valueQuantity.value AS value, valueQuantity.code AS unit, unnest(code.coding) AS coding
    FROM read_ndjson($data, columns = {
        resourceType: 'VARCHAR', id: 'VARCHAR', status: 'VARCHAR', effectiveDateTime: 'VARCHAR',
        subject: 'STRUCT(reference VARCHAR)', valueQuantity: 'STRUCT(value DOUBLE, code VARCHAR)',
        code: 'STRUCT(coding STRUCT(system VARCHAR, code VARCHAR)[])'})
    WHERE resourceType = 'Observation' AND status != 'entered-in-error')
"""


def load_wardstar():
    """Return a function that runs the view with Wardstar."""
    from wardstar.views import load_view, streams

    def flatten(input_path, output_path):
        view = load_view(VIEW_PATH)
        with Path(output_path).open("w", encoding="utf-8", newline="") as file:
            streams.write_csv(view, streams.iter_file_rows(view, Path(input_path)), file)

    return flatten


def load_duckdb():
    """Return a function that runs the hand-written `SQL` on one thread."""
    from duckdb import connect

    connection = connect(config={"threads": 1, "autoinstall_known_extensions": False})
    return lambda input_path, output_path: connection.execute(
        f"COPY ({SQL}) TO $out (FORMAT csv)", {"data": input_path, "out": output_path}
    )


def load_pysof():
    """Return a function that runs the view with pysof."""
    from pysof import process_ndjson_to_file

    return lambda input_path, output_path: process_ndjson_to_file(
        json.loads(VIEW_PATH.read_text()), input_path, output_path, "csv"
    )


def load_fhir4ds():
    """Return a function that runs the view with fhir4ds on one thread."""
    from fhir4ds import create_connection, generate_view_sql

    connection = create_connection()
    connection.execute("SET threads = 1")

    def flatten(input_path, output_path):
        connection.execute(
            "CREATE TABLE resources AS SELECT json AS resource FROM read_ndjson_objects(?)", [input_path]
        )
        connection.sql(generate_view_sql(VIEW_PATH.read_text())).write_csv(output_path)

    return flatten


LOADERS = {"wardstar": load_wardstar, "duckdb": load_duckdb, "pysof": load_pysof, "fhir4ds": load_fhir4ds}

if __name__ == "__main__":
    name, input_path, output_path = sys.argv[1:]
    flatten = LOADERS[name]()
    start = time.process_time()
    flatten(input_path, output_path)
    seconds = time.process_time() - start
    print(seconds, int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024)

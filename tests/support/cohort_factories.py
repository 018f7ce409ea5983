"""Factories for analyses and small inline datasets, and helpers that derive columns from them."""

import pyarrow as pa

from wardstar.data.cohorts.derivation import derive_columns
from wardstar.data.readers.delimited import read_delimited
from wardstar.data.snapshot import Snapshot
from wardstar.document import parse_yaml, validate_document
from wardstar.spec.analysis import Analysis
from wardstar.spec.cohorts.definitions import EXIT_STEP_COLUMN


def build_analysis(text, **fields):
    return validate_document(Analysis, {"method": "count", "privacy": "exact"} | parse_yaml(text.encode()) | fields)


def build_table(rows):
    return rows if isinstance(rows, pa.Table) else read_delimited(rows.strip(), "rows", "id", None)


def run_derivation(text, **tables):
    return derive_columns(
        Snapshot({name: build_table(rows) for name, rows in tables.items()}), "id", build_analysis(text), None
    )


def derive_column_lists(text, **tables):
    columns = run_derivation(text, **tables).table.to_pydict()
    return {"exit_step" if name == EXIT_STEP_COLUMN else name: values for name, values in columns.items()}

"""Flattening of a stream of FHIR resources to Parquet files, in batches. A malformed value is treated as missing."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
lazy import pyarrow.parquet as pq
lazy from duckdb import DuckDBPyConnection

from wardstar.data.duckdb import open_temporary_database
from wardstar.data.fhir.patients import (
    ALIASES_COLUMN,
    IDENTIFIERS_COLUMN,
    PATIENT_ID,
    Resource,
    build_table_from_rows,
    extract_patient_row,
    get_record_key,
    get_subject_alias,
)
from wardstar.data.snapshot import PATIENT_TABLE
from wardstar.data.tables import ProgressCallback
from wardstar.views import View
from wardstar.views.datatypes import NUMBER_TYPES

MEDICATION = "medication"
SERIAL_COLUMN = "_serial"
"""The column with each resource's sequence number in an event table, which groups the rows of one resource.

Its value depends on other patients, so no analysis may read it and the patient table omits it.
"""
SUBJECT_COLUMN = "_subject"
"""The column with a patient reference that can be resolved only through the Patients' aliases."""

BATCH_SIZE = 20_000
MEMORY_LIMIT_MIB = 256

_NUMERIC_TYPES = ("decimal", "integer", "positiveInt", "unsignedInt")


def flatten_resources(
    resources: Iterable[Resource], views: Mapping[str, View], paths: Mapping[str, Path], progress: ProgressCallback
) -> None:
    """Write one Parquet table to each of `paths`, keeping only the last version of each resource.

    PATIENT_TABLE has the standard patient columns, plus the extra columns of its entry in `views`, if any.
    """
    with ExitStack() as stack:
        database = stack.enter_context(open_temporary_database(MEMORY_LIMIT_MIB, next(iter(paths.values())).parent))
        writers: dict[str, list[_TableWriter]] = {}
        for index, (name, path) in enumerate(paths.items()):
            flattener = _PatientFlattener(views.get(name)) if name == PATIENT_TABLE else _EventFlattener(views[name])
            writer = _TableWriter(name, flattener, path, database, f"ids{index}", progress)
            stack.callback(writer.close)
            writers.setdefault(views[name].resource if name in views else "Patient", []).append(writer)
        for resource in resources:
            for writer in writers[resource["resourceType"]]:
                writer.add_resource(resource)
        for writer in (writer for type_writers in writers.values() for writer in type_writers):
            writer.finalize_file()


def flatten_patients(patients: Iterable[Resource]) -> pa.Table:
    """Return the standard patient columns in memory, without starting DuckDB.

    A repeated Patient has the values of its last version and the row position of its first.
    """
    flattener, latest_serials = _PatientFlattener(None), dict[str | int, int]()
    for serial, patient in enumerate(patients):
        flattener.append_rows(patient, serial)
        latest_serials[get_record_key(patient) or serial] = serial
    table, serials = flattener.build_batch(), list(latest_serials.values())
    if len(serials) == table.num_rows:
        return table
    is_replaced = np.ones(table.num_rows, bool)
    is_replaced[serials] = False
    return flattener.drop_replaced(table, is_replaced).take(np.searchsorted(np.sort(serials), serials))


class _TableWriter:
    def __init__(
        self,
        name: str,
        flattener: _EventFlattener | _PatientFlattener,
        path: Path,
        database: DuckDBPyConnection,
        id_table: str,
        progress: ProgressCallback,
    ) -> None:
        self._name, self._flattener, self._path, self._progress = name, flattener, path, progress
        self._database, self._id_table = database, id_table
        self._record_keys: list[str | None] = []
        self._next_serial = 0
        self._file = pq.ParquetWriter(path, self._flattener.build_batch().schema)
        database.execute(f"CREATE TABLE {id_table} (id VARCHAR, serial BIGINT)")

    def add_resource(self, resource: Resource) -> None:
        self._flattener.append_rows(resource, self._next_serial + len(self._record_keys))
        self._record_keys.append(get_record_key(resource))
        if max(len(self._record_keys), len(self._flattener.rows) // 4) >= BATCH_SIZE:
            self._flush()

    def _flush(self) -> None:
        self._file.write_table(self._flattener.build_batch())
        serials = np.arange(self._next_serial, self._next_serial + len(self._record_keys))
        self._database.register(
            "input_rows", pa.table({"id": pa.array(self._record_keys, pa.string()), "serial": serials})
        )
        self._database.execute(f"INSERT INTO {self._id_table} FROM input_rows WHERE id IS NOT NULL")
        self._progress(self._name, len(self._record_keys))
        self._next_serial += len(self._record_keys)
        self._record_keys, self._flattener.rows = [], []

    def close(self) -> None:
        self._file.close()

    def finalize_file(self) -> None:
        self._flush()
        self.close()
        is_replaced = np.zeros(self._next_serial, bool)
        duplicates_query = f"SELECT id, max(serial) AS latest FROM {self._id_table} GROUP BY id HAVING count(*) > 1"
        query = f"SELECT serial FROM {self._id_table} JOIN ({duplicates_query}) USING (id) WHERE serial < latest"
        for batch in self._database.sql(query).to_arrow_reader():
            is_replaced[batch[0].to_numpy()] = True
        self._database.execute(f"DROP TABLE {self._id_table}")
        if is_replaced.any():
            temporary_path = self._path.with_suffix(".all")
            with (
                pq.ParquetFile(self._path.rename(temporary_path)) as reader,
                pq.ParquetWriter(self._path, reader.schema_arrow) as writer,
            ):
                for row_group in range(reader.num_row_groups):
                    writer.write_table(self._flattener.drop_replaced(reader.read_row_group(row_group), is_replaced))
            temporary_path.unlink()


class _EventFlattener:
    def __init__(self, view: View) -> None:
        self._view = view
        self.rows: list[Any] = []

    def append_rows(self, resource: Resource, serial: int) -> None:
        extra_cells = serial, get_subject_alias(resource)
        self.rows += [row + extra_cells for row in self._view.lenient_rows(resource)]

    def build_batch(self) -> pa.Table:
        *cells, serials, subjects = list(zip(*self.rows, strict=True)) or [()] * (len(self._view.columns) + 2)
        return pa.table(
            _build_typed_columns(self._view, cells)
            | {SERIAL_COLUMN: pa.array(serials, pa.int64()), SUBJECT_COLUMN: _to_string_array(subjects)}
        )

    def drop_replaced(self, rows: pa.Table, is_replaced: NDArray[np.bool_]) -> pa.Table:
        return rows.filter(pa.array(~is_replaced[rows[SERIAL_COLUMN].to_numpy()]))


class _PatientFlattener:
    def __init__(self, view: View | None) -> None:
        self._view = view
        self.rows: list[Any] = []
        self._today = date.today()
        self._row_offset = 0
        self._earlier_values: dict[str, dict[str, list[str]]] = {IDENTIFIERS_COLUMN: {}, ALIASES_COLUMN: {}}

    def append_rows(self, resource: Resource, serial: int) -> None:
        custom_cells = self._view and next(iter(self._view.lenient_rows(resource)), [None] * len(self._view.columns))
        self.rows.append((extract_patient_row(resource), custom_cells))

    def build_batch(self) -> pa.Table:
        table = build_table_from_rows([row for row, _ in self.rows], self._today)
        if self._view:
            custom_rows = [custom_cells for _, custom_cells in self.rows]
            cells = list(zip(*custom_rows, strict=True)) or [()] * len(self._view.columns)
            for name, column in _build_typed_columns(self._view, cells).items():
                table = table if name in table.column_names else table.append_column(name, column)
        return table

    def drop_replaced(self, rows: pa.Table, is_replaced: NDArray[np.bool_]) -> pa.Table:
        """Drop replaced versions, and merge their identifiers and aliases into the last version.

        An opt-out or a reference may name an identifier that only an earlier version of the Patient has.
        """
        is_dropped = is_replaced[self._row_offset : self._row_offset + rows.num_rows]
        self._row_offset += rows.num_rows
        dropped_rows, rows = rows.filter(pa.array(is_dropped)), rows.filter(pa.array(~is_dropped))
        for name, earlier in self._earlier_values.items():
            for id, values in zip(dropped_rows[PATIENT_ID].to_pylist(), dropped_rows[name].to_pylist(), strict=True):
                earlier[id] = list(dict.fromkeys(values + earlier.get(id, [])))
            pairs = zip(rows[PATIENT_ID].to_pylist(), rows[name].to_pylist(), strict=True)
            merged = [list(dict.fromkeys(values + earlier.pop(id, []))) for id, values in pairs]
            rows = rows.set_column(rows.column_names.index(name), name, pa.array(merged, rows[name].type))
        return rows


def _build_typed_columns(view: View, cells: Sequence[Sequence[Any]]) -> dict[str, pa.Array]:
    return {
        column.name.lower(): _to_float_array(values)
        if column.type in _NUMERIC_TYPES and not column.collection
        else _to_string_array(values)
        for column, values in zip(view.columns, cells, strict=True)
    }


def _to_float_array(values: Sequence[Any]) -> pa.Array:
    return pa.array(
        [float(value) if type(value) in NUMBER_TYPES and abs(value) < 1e300 else None for value in values], pa.float64()
    )


def _to_string_array(values: Sequence[Any]) -> pa.Array:
    """Convert `values` to strings: non-strings as JSON, and unpaired surrogates, which Arrow rejects, escaped."""
    try:
        return pa.array(values, pa.string())
    except pa.ArrowException, UnicodeError:
        strings = (
            value if value is None or type(value) is str else json.dumps(value, default=float) for value in values
        )
        return pa.array([text and text.encode(errors="backslashreplace").decode() for text in strings], pa.string())

"""A point-in-time copy of a dataset: its patient table and the event tables that an analysis needs."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
lazy import pyarrow.parquet as pq

from wardstar.errors import RefusalCode, SiteRefusedError

PATIENT_TABLE = "patient"
BATCH_ROW_COUNT = 1 << 17


@dataclass(frozen=True)
class TableKeys:
    """The columns through which a source's tables refer to patients and to each other. The defaults suit files."""

    event_patient_column: str | None = None
    """The patient id column of the event tables. None means the same name as in the patient table."""
    alias_column: str | None = None
    """The column of an event table that refers to a patient by an alias instead of an id."""
    record_column: str | None = None
    """The integer column that groups the rows of one record in an event table. None means one record per row."""
    medication_column: str | None = None
    """The column of an event table that refers to a row of the medication table."""
    has_exact_ids: bool = False
    """Whether ids are compared verbatim. Otherwise `7.0`, as pandas may write an integer, equals `7`."""


@dataclass(frozen=True)
class Snapshot:
    """Read access to a dataset's tables by name. An unknown name is refused with the code UNKNOWN_COLUMN."""

    tables: Mapping[str, Path | pa.Table]
    """Maps each table's name to a Parquet file or an in-memory table."""
    keys: TableKeys = TableKeys()

    def list_columns(self, name: str) -> list[str]:
        """Return the column names of the table `name`."""
        table = self._get_table(name)
        return list(pq.read_schema(table).names if isinstance(table, Path) else table.column_names)

    def read(self, name: str, columns: Sequence[str], optional: Sequence[str] = ()) -> pa.Table:
        """Read `columns` of the table `name`, plus those of `optional` that exist.

        Refuse if a required one is absent.
        """
        table, available_columns = self._get_table(name), self.list_columns(name)
        selected_columns = list(dict.fromkeys([*columns, *filter(available_columns.__contains__, optional)]))
        empty_table = require_columns(pa.table({column: [] for column in available_columns}), selected_columns)
        if not available_columns:
            return empty_table
        if not isinstance(table, Path):
            return table.select(selected_columns)
        with pq.ParquetFile(table) as file:
            return file.read(selected_columns).select(selected_columns)

    def iter_batches(self, name: str, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Yield `columns` of the table `name` in batches of at most BATCH_ROW_COUNT rows."""
        table = self._get_table(name)
        if not isinstance(table, Path):
            yield from (pa.table(batch) for batch in table.select(columns).to_batches(BATCH_ROW_COUNT))
            return
        with pq.ParquetFile(table, pre_buffer=False) as file:
            yield from (
                pa.table(batch) for batch in file.iter_batches(BATCH_ROW_COUNT, columns=columns, use_threads=False)
            )

    def _get_table(self, name: str) -> Path | pa.Table:
        if name not in self.tables:
            raise build_unknown_table_error(name, self.tables)
        return self.tables[name]


def require_columns(table: pa.Table, names: Sequence[str]) -> pa.Table:
    """Return `table`, refusing with the code UNKNOWN_COLUMN if it lacks one of `names`.

    A table with no columns comes from an empty file, and is replaced by an empty table with the columns `names`.
    """
    if names and not table.num_columns:
        return pa.table({name: pa.array([], pa.string()) for name in names})
    if missing_names := [name for name in names if name not in table.column_names]:
        available_names = ", ".join(name for name in table.column_names if not name.startswith(("_", "\0")))
        raise SiteRefusedError(
            RefusalCode.UNKNOWN_COLUMN, f"there is no column `{missing_names[0]}`; the columns are: {available_names}"
        )
    return table


def build_unknown_table_error(name: str, available_tables: Collection[str]) -> SiteRefusedError:
    """Return the refusal for the unknown event table `name`, which lists `available_tables`."""
    table_list = ", ".join(sorted(set(available_tables) - {PATIENT_TABLE}))
    hint = (
        f"the tables are: {table_list}"
        if table_list
        else "event tables go in a directory `events` beside the patient file"
    )
    encounter_hint = ". `records` under `cohort` names the table of visits" if name == "encounter" else ""
    return SiteRefusedError(RefusalCode.UNKNOWN_COLUMN, f"there is no event table `{name}`; {hint}{encounter_hint}")

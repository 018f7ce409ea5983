"""Per-patient event records in DuckDB. No SQL contains user text, and summaries are grouped by patient row."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
lazy from duckdb import DuckDBPyConnection

from wardstar.data.cohorts.matching import to_nullable_array

# Ties on the timestamp are broken by value, so that the result does not depend on the source's row order.
_AGGREGATES = {
    "first": "arg_min({0}, (moment, {0})) FILTER ({0} IS NOT NULL AND moment IS NOT NULL)",
    "last": "arg_max({0}, (moment, {0})) FILTER ({0} IS NOT NULL AND moment IS NOT NULL)",
    "mean": "list_avg(list_sort(list(number) FILTER (number IS NOT NULL)))",
    "lowest": "min(number)",
    "highest": "max(number)",
    "count": "count(*)::DOUBLE",
    "first_date": "min(day)",
    "last_date": "max(day)",
}
_COLUMNS = "patient VARCHAR, subject VARCHAR, record BIGINT, day DOUBLE, moment DOUBLE, number DOUBLE, text VARCHAR"


class Timeline:
    """Stores sets of event records and aggregates them for each row of the patient table."""

    def __init__(
        self, database: DuckDBPyConnection, ids: pa.ChunkedArray, read_aliases: Callable[[], pa.Table]
    ) -> None:
        """`read_aliases` returns a table that pairs each patient id with the aliases that references may use."""
        self._database, self._row_count, self._read_aliases = database, len(ids), read_aliases
        self._tables: dict[object, str] = {}
        self._has_aliases = False
        self._execute_statement(
            "CREATE TABLE patients AS FROM input_rows", pa.table({"row": np.arange(len(ids)), "patient": ids})
        )

    def add_records(self, key: object, batches: Iterable[pa.Table]) -> tuple[int, int, int]:
        """Store the records in `batches` under `key`.

        Return three counts: all records, those that match no patient, and those that match several.
        """
        self._tables[key] = table = f"events{len(self._tables)}"
        self._execute_statement(f"CREATE OR REPLACE TABLE records ({_COLUMNS})")
        for batch in batches:
            self._execute_statement("INSERT INTO records FROM input_rows", batch)
        shared_count = self._resolve_subjects() if self._query_integer("SELECT count(subject) FROM records") else 0
        # Deduplicate the rows of one record that differ only in their coding.
        self._execute_statement(
            f"CREATE TABLE {table} AS SELECT row, day, moment, number, min(text) AS text "
            "FROM records JOIN patients USING (patient) GROUP BY row, record, day, moment, number"
        )
        count_query = "SELECT count(DISTINCT record) FROM records"
        record_count = self._query_integer(count_query)
        matched_count = self._query_integer(f"{count_query} SEMI JOIN patients USING (patient)")
        return record_count, record_count - matched_count, shared_count

    def _resolve_subjects(self) -> int:
        """Assign each record to every patient that its alias matches, and count the records that match several.

        Choosing a single patient would make one patient's data depend on the others.
        """
        if not self._has_aliases:
            self._has_aliases = True
            self._execute_statement("CREATE TABLE aliases AS FROM input_rows", self._read_aliases())
        self._execute_statement(
            "INSERT INTO records SELECT records.* REPLACE (aliases.patient AS patient) "
            "FROM records JOIN aliases ON subject = alias"
        )
        return self._query_integer(
            "SELECT count(*) FROM (SELECT record FROM records SEMI JOIN patients USING (patient) "
            "WHERE subject IS NOT NULL GROUP BY record HAVING min(patient) < max(patient))"
        )

    def aggregate_records(
        self, key: object, aggregation: str, first_days: NDArray[Any], last_days: NDArray[Any], use_text: bool = False
    ) -> pa.ChunkedArray:
        """Compute `aggregation` per patient row over the records of `key` in [`first_days`, `last_days`].

        An undated record falls only in a window that is unbounded on both sides. A row with no records gives null.
        """
        expression = _AGGREGATES[aggregation].format("text" if use_text else "number")
        windows = pa.table(
            {
                "row": np.arange(self._row_count),
                "low": to_nullable_array(first_days),
                "high": to_nullable_array(last_days),
            }
        )
        self._database.register("input_rows", windows)
        result = self._database.sql(
            f"SELECT row, {expression} FROM {self._tables[key]} JOIN input_rows USING (row) "
            "WHERE coalesce(day BETWEEN low AND high, low = $1 AND high = $2) GROUP BY row",
            params=[-np.inf, np.inf],
        ).to_arrow_table()
        result_index = np.full(self._row_count, -1)
        result_index[result[0].to_numpy()] = np.arange(result.num_rows)
        return result[1].take(pa.array(result_index, mask=result_index < 0))

    def _execute_statement(self, statement: str, input_table: pa.Table | None = None) -> None:
        if input_table is not None:
            self._database.register("input_rows", input_table)
        self._database.execute(statement)

    def _query_integer(self, query: str) -> int:
        return int(self._database.execute(query).fetchall()[0][0])

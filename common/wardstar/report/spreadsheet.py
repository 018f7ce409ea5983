"""CSV output that is protected against formula injection in spreadsheets."""

import csv
import re
from pathlib import Path

lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from wardstar.exhibits import Cell, Table
from wardstar.views.streams import is_formula

_NEGATIVE_NUMBER = re.compile(r"-(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)


def write_csv(table: Table, path: Path) -> None:
    """Write `table` to `path` as UTF-8 CSV, escaping text that a spreadsheet would evaluate as a formula."""
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_escape_cell, table.columns))
        writer.writerows(map(_escape_cell, row) for row in table.rows)


def escape_formulas(table: pa.Table) -> pa.Table:
    """Prefix an apostrophe to each column name or string that a spreadsheet would evaluate. Numbers are unchanged."""

    def escape_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
        value_type = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
        if value_type not in (pa.string(), pa.large_string(), pa.string_view()):
            return column
        texts = column.cast(pa.large_string())
        distinct = texts.unique()
        escaped = pa.array(map(_escape_cell, distinct.to_pylist()), texts.type)
        return escaped.take(pc.index_in(texts, value_set=distinct))

    return pa.table(list(map(escape_column, table.columns)), names=list(map(_escape_cell, table.column_names)))


def _escape_cell(cell: Cell) -> Cell:
    needs_escaping = isinstance(cell, str) and is_formula(cell) and not _NEGATIVE_NUMBER.fullmatch(cell)
    return f"'{cell}" if needs_escaping else cell

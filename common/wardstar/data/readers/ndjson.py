"""Reader for non-FHIR NDJSON: one object per line, one column per key. Each value is parsed independently."""

import json
import logging
import re
from collections.abc import Iterable, Sequence
from functools import cache

import pyarrow as pa

from wardstar.data.readers.delimited import DecimalMark, format_cell, normalize_decimal_marks
from wardstar.data.readers.values import normalize_column_name, sanitize_text
from wardstar.errors import SourceError

MAX_COLUMNS = 10_000

_STRIPPED_CHARACTERS = "\ufeff\x1a \t"
_DECODER = json.JSONDecoder(object_pairs_hook=tuple, parse_int=str, strict=False)

log = logging.getLogger(__name__)


def is_fhir_ndjson(lines: Iterable[str], key: str) -> bool | None:
    """Return whether the first non-blank line has a `resourceType` key, or None if every line is blank."""
    for line_number, line in enumerate(lines, 1):
        if re.search(r"[^\s\ufeff\x1a]", line):
            return "resourceType" in dict(
                _parse_pairs(line.strip(_STRIPPED_CHARACTERS + "\n"), f"{key}: line {line_number}")
            )
    return None


def read_ndjson_table(
    text: str, key: str, patient_column: str | None, decimal: DecimalMark | None, columns: Sequence[str] = ()
) -> pa.Table:
    """Parse `text` into a table of string columns. Nested values become empty strings.

    If `columns` is not empty, the table has exactly those columns, whichever keys the rows have. `key` names the file
    in errors.
    """
    cells: dict[str, list[str]] = {name: [] for name in columns}
    normalize_key = cache(lambda raw_key: normalize_column_name(sanitize_text(raw_key)))
    row_count = 0
    for line_number, line in enumerate(text.split("\n"), 1):
        if not (line := line.strip(_STRIPPED_CHARACTERS)):
            continue
        for raw_key, value in _parse_pairs(line, f"{key}: line {line_number}"):
            if raw_key == "resourceType":
                raise SourceError(
                    f"{key}: line {line_number} is FHIR, but the lines or files before are not; separate them"
                )
            name = normalize_key(raw_key)
            if columns and name not in cells:
                continue
            column = cells.setdefault(name, [])
            if len(column) > row_count:
                raise SourceError(f"{key}: line {line_number} has two keys named `{name}`; rename one")
            column += [""] * (row_count - len(column))
            column.append("" if isinstance(value, tuple | list) else sanitize_text(format_cell(value, decimal)))
        if len(cells) > MAX_COLUMNS:
            raise SourceError(f"{key} has more than {MAX_COLUMNS:,} different keys; name those to read as `columns`")
        row_count += 1
    arrays = {}
    for name, column in cells.items():
        values = pa.chunked_array([column + [""] * (row_count - len(column))], pa.string())
        arrays[name] = values if name == patient_column else normalize_decimal_marks(values, decimal, False, key, name)
    return pa.table(arrays)


def add_missing_columns(parts: dict[str, pa.Table], names: Sequence[str]) -> dict[str, pa.Table]:
    """Pad each table in `parts` with an empty-string column for each of `names` that it lacks.

    NDJSON writers omit the keys of missing values, so a part may lack an entire column.
    """
    padded_parts = {}
    for key, part in parts.items():
        missing_names = [name for name in names if name not in part.column_names]
        if missing_names and part.num_rows:
            log.warning(
                f"{key} never has the keys {', '.join(missing_names[:10])}; check that it is part of the same table"
            )
        empty_column = pa.repeat("", part.num_rows)
        padded_parts[key] = pa.table(
            [*part.columns, *[empty_column] * len(missing_names)], [*part.column_names, *missing_names]
        )
    return padded_parts


def _parse_pairs(line: str, location: str) -> tuple[tuple[str, object], ...]:
    try:
        record = _DECODER.decode(line)
    except ValueError, RecursionError:
        raise SourceError(f"{location} is not valid JSON; write one object a line") from None
    if not isinstance(record, tuple):
        raise SourceError(f"{location} is not a JSON object; write one object a line")
    return record

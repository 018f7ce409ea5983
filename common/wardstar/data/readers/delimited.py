"""Reader for CSV, TSV and similar files. The dialect is inferred from the header, never from data values."""

import csv
import io
import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from wardstar.data.readers.values import AMBIGUOUS_PATTERNS, MISSING_TOKENS, normalize_column_name
from wardstar.errors import SourceError

DecimalMark = Literal[".", ","]

MAX_TITLE_LINES = 10
MAX_HEADER_CHARACTERS = 1 << 20
MAX_ROW_BYTES = 16 << 20

_SEPARATORS = "\t;,|"
_BLANK_CHARACTERS = _SEPARATORS + ' "\n\u00a0\x1a'
_NON_BLANK_CHARACTER = re.compile(f"[^{_BLANK_CHARACTERS}]")
_TOTAL_ROW_LABELS = ("total", "totals", "grand total", "summe", "gesamt")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Header:
    names: list[str]
    separator: str
    end_offset: int

    @property
    def name_count(self) -> int:
        return sum(map(bool, self.names))

    @property
    def is_data(self) -> bool:
        return all(name in MISSING_TOKENS or re.fullmatch(r"[-+.,0-9]+", name) for name in self.names)


def read_delimited(
    text: str,
    key: str,
    patient_column: str | None,
    decimal: DecimalMark | None,
    columns: Sequence[str] = (),
    separator: str | None = None,
) -> pa.Table:
    """Parse `text` into a table of stripped string columns. Lines must end in a bare line feed.

    `columns` names the columns of a file with no header, and `key` names the file in errors. Raise SourceError if the
    file is malformed.
    """
    prefix = text[:MAX_HEADER_CHARACTERS]
    separators = separator or (";" if decimal == "," else ",") + _SEPARATORS
    header = (
        _build_header_from_columns(prefix, key, separators, columns)
        if columns
        else _find_header(prefix, key, separators, patient_column)
    )
    if header is None:
        if text.strip(_BLANK_CHARACTERS):
            raise SourceError(f"{key} has no header near its top; put the column names on its first line")
        return pa.table({})
    names, named_columns = [], []
    for column_index, column in enumerate(_read_rows(text, key, header).columns):
        if name := header.names[column_index]:
            names.append(name)
            uses_semicolons = header.separator == ";" and len(header.names) > 1
            named_columns.append(
                column
                if name == patient_column
                else normalize_decimal_marks(column, decimal, uses_semicolons, key, name)
            )
        # pandas and R write the row index as an unnamed first column.
        elif column_index > 0 and pc.any(pc.not_equal(column, "")).as_py():
            raise SourceError(
                f"{key}: column {column_index + 1} has values but no name; name or delete it, "
                "and delete any title above the header"
            )
    table = pa.table(named_columns, names=names)
    if names.count(patient_column or "") == 1:  # Drop a spreadsheet's totals row, which is not a patient.
        table = table.filter(pc.invert(pc.is_in(pc.utf8_lower(table[patient_column]), pa.array(_TOTAL_ROW_LABELS))))
    return table


def format_cell(cell: object, decimal: DecimalMark | None) -> str:
    """Format a typed cell as a text file would store it, so that every file format yields the same table."""
    if isinstance(cell, float):
        number = f"{Decimal(repr(cell)):f}".removesuffix(".0") if math.isfinite(cell) else ""
        return number.replace(".", ",") if decimal == "," and re.match(AMBIGUOUS_PATTERNS["."], number) else number
    if isinstance(cell, bool):
        return str(cell).lower()
    return "" if cell is None else str(cell)


def _build_header_from_columns(prefix: str, key: str, separators: str, columns: Sequence[str]) -> _Header:
    """Build a header from `columns`, with the separator that splits the first row closest to `len(columns)` cells."""
    content = _NON_BLANK_CHARACTER.search(prefix)
    if not content or len(columns) == 1:
        return _Header(list(columns), separators[0], 0)
    candidates = [
        _split_line(prefix, prefix.rfind("\n", 0, content.start()) + 1, separator, key) for separator in separators
    ]
    best = min(
        candidates, key=lambda row: (len(row.names) == 1, abs(len(row.names) - len(columns)), row.separator == ",")
    )
    if best.names != list(columns) and sorted(best.names) == sorted(columns):
        raise SourceError(f"{key} has a header in another order than `columns`; remove `columns`")
    return _Header(list(columns), best.separator, 0)


def _find_header(prefix: str, key: str, separators: str, patient_column: str | None) -> _Header | None:
    """Return the first line with several names. A line with one name is a title, unless the table has one column."""
    lines: list[_Header] = []
    offset = 0
    while len(lines) < MAX_TITLE_LINES + 2 and (content := _NON_BLANK_CHARACTER.search(prefix, offset)):
        start = prefix.rfind("\n", 0, content.start()) + 1
        candidates = [_split_line(prefix, start, separator, key) for separator in separators]
        lines.append(max(candidates, key=lambda line: (len(line.names), line.separator != ",")))
        if len(lines[-1].names) == 1:
            lines[-1] = candidates[0]
        offset = lines[-1].end_offset
        if lines[0].name_count > 1 or lines[0].names == [patient_column]:
            break
    if not lines:
        return None
    header = next((line for line in lines[:-1] if line.name_count > 1 and not line.is_data), lines[0])
    if header.is_data:
        raise SourceError(
            f"{key} begins with values; put the column names on its first line, or give them as `columns`"
        )
    return header


def _split_line(prefix: str, start: int, separator: str, key: str) -> _Header:
    stream = io.StringIO(prefix)
    stream.seek(start)
    try:
        cells = next(csv.reader(stream, delimiter=separator, skipinitialspace=True))
    except csv.Error:
        raise SourceError(f"{key} does not begin like a table; check the quotes in its first lines") from None
    return _Header([normalize_column_name(cell) for cell in cells], separator, stream.tell())


def open_arrow_buffer(content: bytes) -> pa.BufferReader:
    """Return an Arrow reader over a copy of `content`.

    Without the copy, an Arrow thread that releases the Python bytes during interpreter shutdown crashes the process.
    """
    copy = pa.BufferOutputStream()
    copy.write(content)
    return pa.BufferReader(copy.getvalue())


def _read_rows(text: str, key: str, header: _Header) -> pa.Table:
    if any("\n" in name for name in header.names):
        _check_quotes(text, key, header.separator)
    invalid_rows = []

    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        if not row.text.strip(_BLANK_CHARACTERS):
            return "skip"
        invalid_rows.append(row)
        return "error"

    index_names = [str(index) for index in range(len(header.names))]
    body = (text[header.end_offset :] + "\n").encode()
    try:
        table = pyarrow.csv.read_csv(
            open_arrow_buffer(body),
            pyarrow.csv.ReadOptions(column_names=index_names, block_size=MAX_ROW_BYTES, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=header.separator, newlines_in_values=True, invalid_row_handler=handle_invalid_row
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(index_names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        _check_quotes(text, key, header.separator)
        if not invalid_rows:
            raise SourceError(f"{key} has a row of more than {MAX_ROW_BYTES >> 20} MiB; shorten it") from None
        row = invalid_rows[0]
        line_number = _get_line_number(text, f"\n{text}\n".find(f"\n{row.text}\n", header.end_offset))
        origin = (
            f"the header on line {_get_line_number(text, header.end_offset - 1)}" if header.end_offset else "`columns`"
        )
        raise SourceError(
            f"{key}: line {line_number} has {row.actual_columns} cells, but {origin} "
            f"has {row.expected_columns}; give each row one cell a column, "
            f"quote values that hold {header.separator!r}, and delete titles and notes"
        ) from None
    if b'"' in body and any(pc.any(pc.match_substring(column, "\n")).as_py() for column in table.columns):
        _check_quotes(text, key, header.separator)
    table = pa.table([pc.utf8_trim_whitespace(column) for column in table.columns], names=index_names)
    return _drop_filler_rows(table, header.names)


def _check_quotes(text: str, key: str, separator: str) -> None:
    """Raise SourceError for an unclosed quote, which Arrow would silently extend over the following rows."""
    delimiters = re.escape(separator) + r"\n"
    for cell in re.finditer(rf'(?<![^{delimiters}])"([^"]*(?:""[^"]*)*)(" *(?![^{delimiters}]))?', text):
        if not cell[2] and "\n" in cell[1]:
            raise SourceError(
                f"{key}: the quote opened on line {_get_line_number(text, cell.start())} is never closed; close it"
            )


def _drop_filler_rows(table: pa.Table, names: list[str]) -> pa.Table:
    """Drop rows that hold only separators, and header rows repeated by concatenating files."""
    for filler in ([""] * len(names), names)[: 1 if len(names) == 1 else 2]:
        is_filler = pa.scalar(True)
        for column, cell in zip(table.columns, filler, strict=True):
            is_filler = pc.and_(is_filler, pc.equal(pc.utf8_lower(column) if cell else column, cell))
            if not pc.any(is_filler).as_py():
                break
        else:
            table = table.filter(pc.invert(is_filler))
    return table


def normalize_decimal_marks(
    column: pa.ChunkedArray, decimal: DecimalMark | None, uses_semicolons: bool, key: str, name: str
) -> pa.ChunkedArray:
    """Rewrite values such as `1,234` and `1.234` so that `parse_numbers` reads them correctly.

    The decimal mark is `decimal` if set, else a comma if `uses_semicolons`, else a point. If `decimal` is None, an
    ambiguous value with the other mark is made unparsable, and a warning is logged.
    """
    decimal_mark = decimal or ("," if uses_semicolons else ".")
    grouping_mark = "," if decimal_mark == "." else "."
    if pc.any(pc.match_substring(column, grouping_mark)).as_py():
        is_grouped = pc.match_substring_regex(column, AMBIGUOUS_PATTERNS[grouping_mark])
        if decimal:
            column = pc.if_else(is_grouped, pc.replace_substring(column, grouping_mark, ""), column)
        elif ambiguous_count := pc.sum(is_grouped).as_py():
            column = pc.if_else(is_grouped, pc.binary_join_element_wise(column, "?", ""), column)
            warn_ambiguous_numbers(key, name, ambiguous_count, grouping_mark)
    if decimal_mark == "," and pc.any(pc.match_substring(column, ",")).as_py():
        is_fraction = pc.match_substring_regex(column, AMBIGUOUS_PATTERNS[","])
        column = pc.if_else(is_fraction, pc.replace_substring(column, ",", "."), column)
    return column


def warn_ambiguous_numbers(key: str, name: str, count: int, mark: str) -> None:
    """Log that `count` values in column `name` of file `key` are read as missing because `mark` is ambiguous."""
    log.warning(
        f"{key}: {count} values of `{name}` are written like 1{mark}234, which could be "
        "a fraction or thousands, so they count as missing; set the dataset's `decimal`, "
        "or save the file with commas between cells and no thousands separators"
    )


def _get_line_number(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1

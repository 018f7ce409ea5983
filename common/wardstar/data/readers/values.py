"""Parsing of cells as numbers or levels. Each cell is parsed independently, and an unparsable one is missing."""

import math
import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

MISSING_TOKENS = frozenset({"", "?", ".", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n"})

# The only formats in which a mark could be either a decimal mark or a thousands separator.
AMBIGUOUS_PATTERNS = {mark: rf"^[+-]?[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}$" for mark in ".,"}

_SIMPLE_NUMBER = r"^[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]{1,4})?$"
_GROUPED_NUMBER = re.compile(r"([+-]?[1-9][0-9]{0,2}([.,' ])[0-9]{3}(?:\2[0-9]{3})*)(?:(?!\2)[.,]([0-9]+))?")
_FRACTION = re.compile(r"(-?[0-9]+)[.,]([0-9]+)")
_TRAILING_PERIOD = re.compile(r"(?<=[^\W\d])\.$")
_TYPOGRAPHY = str.maketrans("\u2212\u2019\u00a0\u202f\u2009", "-'   ")
_FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}


def normalize_column_name(raw_name: str) -> str:
    """Return `raw_name` NFC-normalized, stripped and case-folded."""
    return unicodedata.normalize("NFC", raw_name).strip().casefold()


def to_strings(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert a column of any type to stripped strings. Lists and structs become null."""
    column = _decode_dictionary(column)
    try:
        strings = pc.cast(column, pa.string(), safe=False)
    except pa.ArrowNotImplementedError:
        return pa.chunked_array([pa.nulls(len(column), pa.string())])
    try:
        strings.validate(full=True)
    except pa.ArrowInvalid:
        raw = strings.cast(pa.binary()).to_pylist()
        strings = pa.chunked_array([[cell and cell.decode(errors="backslashreplace") for cell in raw]], pa.string())
    return pc.utf8_trim_whitespace(strings)


def parse_numbers(column: pa.ChunkedArray) -> NDArray[np.float64]:
    """Parse `column` as floats, with NaN for missing, unparsable and infinite values.

    `72,5` equals `72.5`. The ambiguous `1,234` is NaN unless `normalize_decimal_marks` has rewritten it.
    """
    column = _decode_dictionary(column)
    if pa.types.is_integer(column.type) or pa.types.is_boolean(column.type) or column.type == pa.float64():
        values = _to_floats(column)
    else:  # Convert via text, so that a float32 0.1 becomes the float64 0.1.
        values = _parse_number_strings(to_strings(column))
    np.copyto(values, np.nan, where=np.isinf(values))
    return values


def sanitize_text(text: str) -> str:
    """Return `text` stripped, with unpaired surrogates escaped: JSON can encode them, but Arrow cannot store them."""
    return (text if text.isascii() else text.encode(errors="backslashreplace").decode()).strip()


def parse_labels(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert `column` to normalized level labels, with null for missing values."""
    column = _decode_dictionary(column)
    normalize = (
        _normalize_numeric_label
        if pa.types.is_floating(column.type) or pa.types.is_decimal(column.type)
        else normalize_label
    )
    cells = to_strings(column)
    distinct = cells.unique().drop_null()
    distinct_labels = pa.array([normalize(text) for text in distinct.to_pylist()], pa.string())
    return pa.chunked_array([distinct_labels]).take(pc.index_in(cells, distinct))


def map_distinct_values(
    column: pa.ChunkedArray, convert: Callable[[pa.ChunkedArray], NDArray[np.intp]]
) -> NDArray[np.intp]:
    """Return `convert(column)`, converting each distinct value only once for integer, float64 and string columns."""
    if not (pa.types.is_integer(column.type) or column.type in (pa.float64(), pa.string(), pa.large_string())):
        return convert(column)
    encoded = column.dictionary_encode(null_encoding="encode").combine_chunks()
    return convert(pa.chunked_array([encoded.dictionary])).take(np.asarray(encoded.indices, np.intp))


def to_id_strings(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert ids or codes to strings. Text is only stripped; numbers get no exponent and no trailing `.0`."""
    value_type = _decode_dictionary(column).type
    return (
        parse_labels(column)
        if pa.types.is_floating(value_type) or pa.types.is_decimal(value_type)
        else to_strings(column)
    )


def normalize_label(text: str) -> str | None:
    """Return the canonical form of a level, or None if `text` denotes a missing value.

    Leading zeros are significant, since `01` and `1` may be different codes. A period after a letter is dropped.
    """
    text = _TRAILING_PERIOD.sub("", normalize_column_name(text.translate(_FULL_WIDTH)))
    if text in MISSING_TOKENS:
        return None
    if (number := _FRACTION.fullmatch(text)) and not re.match(AMBIGUOUS_PATTERNS[","], text):
        text = f"{number[1]}.{number[2]}".rstrip("0").rstrip(".")
    return "0" if text == "-0" else text


def _normalize_numeric_label(text: str) -> str | None:
    number = Decimal(text)
    return normalize_label(f"{number:f}") if number.is_finite() else None


def _decode_dictionary(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column


def _to_floats(column: pa.ChunkedArray) -> NDArray[np.float64]:
    return np.array(pc.cast(column, pa.float64(), safe=False).to_numpy(), np.float64)


def _parse_number_strings(cells: pa.ChunkedArray) -> NDArray[np.float64]:
    is_simple = pc.match_substring_regex(cells, _SIMPLE_NUMBER).fill_null(False)
    with_decimal_point = cells
    if pc.any(pc.match_substring(cells, ",")).as_py():
        is_simple = pc.and_not_kleene(is_simple, pc.match_substring_regex(cells, AMBIGUOUS_PATTERNS[","]))
        with_decimal_point = pc.replace_substring(cells, ",", ".")
    values = _to_floats(pc.if_else(is_simple, with_decimal_point, None))
    needs_fallback = pc.invert(is_simple)
    fallback_cells = cells.filter(needs_fallback).fill_null("")
    distinct = fallback_cells.unique()
    parsed = np.array([_parse_formatted_number(text) for text in distinct.to_pylist()], np.float64)
    values[needs_fallback.to_numpy()] = parsed[pc.index_in(fallback_cells, distinct).to_numpy()]
    return values


def _parse_formatted_number(text: str) -> float:
    text = text.translate(_TYPOGRAPHY).translate(_FULL_WIDTH).casefold()
    if text in ("true", "false"):
        return float(text == "true")
    if len(text) > 64 or any(re.match(pattern, text) for pattern in AMBIGUOUS_PATTERNS.values()):
        return math.nan
    if re.fullmatch(_SIMPLE_NUMBER, text):
        return float(text.replace(",", "."))
    if grouped := _GROUPED_NUMBER.fullmatch(text):
        return float(f"{grouped[1].replace(grouped[2], '')}.{grouped[3] or 0}")
    return math.nan

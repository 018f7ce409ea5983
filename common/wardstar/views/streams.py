"""Streaming of a view over NDJSON files to CSV or JSON, in bounded memory."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import msgspec

from wardstar.errors import InvalidInputError
from wardstar.views.datatypes import RESOURCE_TYPES
from wardstar.views.runtime import Row
from wardstar.views.view import View

MAX_LINE_BYTES = 64 << 20

_decode_json = msgspec.json.Decoder(float_hook=Decimal).decode  # Decimal preserves the precision of 1.50.
_encode_json = msgspec.json.Encoder(decimal_format="number").encode
_needs_quotes = re.compile(r'[,"\r\n]').search
_BATCH_SIZE = 512
_STRING_FORMATTED_TYPES = frozenset({str, Decimal})
_FORMULA_PREFIXES = frozenset("=+-@\t\r\n＝＋－＠")  # noqa: RUF001
_NDJSON_HINT = "save it as NDJSON in UTF-8, with one whole FHIR resource on each line"


def iter_file_rows(view: View, path: Path) -> Iterator[Row]:
    """Yield the rows of `view` over the NDJSON file `path`, which is gzipped if its name ends in `.gz`.

    Raise InvalidInputError, with the line number where there is one, if the file cannot be read or evaluated.
    """
    line_number = 0
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb", buffering=1 << 18) as file:
            for line_number, line in enumerate(iter(partial(file.readline, MAX_LINE_BYTES + 1), b""), 1):
                try:
                    if resource := _parse_resource_line(line, view.resource):
                        yield from view.rows(resource)
                except InvalidInputError as error:
                    raise InvalidInputError(f"{path}, line {line_number}: {error}", error.fields) from None
    except gzip.BadGzipFile, EOFError, zlib.error:
        raise InvalidInputError(
            f"{path}, line {line_number + 1}: not gzip, or truncated; copy the file again"
        ) from None
    except OSError as error:
        raise InvalidInputError(f"cannot read {path} ({error.strerror}); give the path of an NDJSON file") from None


def _parse_resource_line(line: bytes, expected_type: str) -> Any:
    if len(line) > MAX_LINE_BYTES:
        raise InvalidInputError(f"it is longer than {MAX_LINE_BYTES >> 20} MiB; {_NDJSON_HINT}")
    try:
        resource = _decode_json(line)
    except msgspec.DecodeError, ValueError, ArithmeticError, RecursionError:
        if line.startswith(codecs.BOM_UTF8):
            return _parse_resource_line(line.lstrip(codecs.BOM_UTF8), expected_type)
        if not line.strip():
            return None
        raise InvalidInputError(f"this is not valid JSON; {_NDJSON_HINT}, and name it .gz if it is gzipped") from None
    resource_type = resource.get("resourceType") if type(resource) is dict else None
    if resource_type != expected_type:
        if type(resource_type) is not str:
            raise InvalidInputError(f"this has no resourceType; {_NDJSON_HINT}")
        if resource_type not in RESOURCE_TYPES:
            raise InvalidInputError(
                f"{resource_type[:80]!r} is not a FHIR resource type; correct its spelling, or remove the line"
            )
        if resource_type == "Bundle":  # Skipping a Bundle would silently drop its entries.
            raise InvalidInputError("this is a Bundle; unpack it first, as with `jq -c '.entry[].resource'`")
    return resource


def write_csv(view: View, rows: Iterable[Row], output: TextIO) -> None:
    """Write a header and `rows` to `output` as CSV, escaping text that a spreadsheet would run as a formula.

    The csv module is not used, because its quoting check takes longer than evaluating the view.
    """
    output.write(_format_csv_lines([tuple(column.name for column in view.columns)]))
    row_iterator = iter(rows)
    while batch := list(islice(row_iterator, _BATCH_SIZE)):
        output.write(_format_csv_lines(batch))


def _format_csv_lines(rows: list[Row]) -> str:
    lines = map(",".join, zip(*map(_format_csv_column, zip(*rows, strict=True)), strict=True))
    # Quote a blank line, which CSV readers would otherwise skip.
    return "\r\n".join([line if line.strip(" \t") else f'"{line}"' for line in lines]) + "\r\n"


def _format_csv_column(cells: Sequence[Any]) -> Sequence[str]:
    try:
        texts, concatenated = cells, "".join(cells)
    except TypeError:
        texts = [
            "" if cell is None else str(cell) if type(cell) in _STRING_FORMATTED_TYPES else _encode_json(cell).decode()
            for cell in cells
        ]
        concatenated = "".join(texts)
    # All other formula prefixes sort before "0", so the minimum detects them.
    has_no_special_characters = concatenated.isascii() and not any(
        character in concatenated for character in ',"\r\n=@'
    )
    if has_no_special_characters and min(filter(None, texts), default="0") >= "0":
        return texts
    # A leading apostrophe stops a spreadsheet from evaluating the text as a formula.
    texts = [
        f"'{text}" if type(cell) is str and is_formula(text) else text for cell, text in zip(cells, texts, strict=True)
    ]
    return ['"' + text.replace('"', '""') + '"' if _needs_quotes(text) else text for text in texts]


def is_formula(text: str) -> bool:
    """Return whether a spreadsheet could interpret `text` as a formula."""
    return text.lstrip(" ")[:1] in _FORMULA_PREFIXES


def write_json(view: View, rows: Iterable[Row], output: TextIO) -> None:
    """Write `rows` to `output` as a JSON array of objects, one per line."""
    names = [column.name for column in view.columns]
    output.write("[")
    for row_index, row in enumerate(rows):
        output.write((",\n" if row_index else "\n") + _encode_json(dict(zip(names, row, strict=True))).decode())
    output.write("\n]\n")

"""Reader for one sheet of an Excel workbook, which is converted to text and parsed by the delimited reader."""

import csv
import io
import re
import zipfile
import zlib
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc
lazy from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from wardstar.data.readers.delimited import DecimalMark, format_cell, read_delimited, warn_ambiguous_numbers
from wardstar.data.readers.values import AMBIGUOUS_PATTERNS, normalize_column_name
from wardstar.errors import SettingRequiredError, SourceError

MAX_UNPACKED_BYTES = 1 << 30
MAX_CELLS = 50_000_000

_AMBIGUITY_MARKER = "\ufdd0"  # A Unicode noncharacter, reserved for internal use.
_AMBIGUOUS_POINT = re.compile(AMBIGUOUS_PATTERNS["."])
_NON_DATA_SHEET = re.compile(r"read ?me|code ?book|(data )?dictionary")
_FILLED_CELL = re.compile(rb"""<(?:\w+:)?c\s[^<>]*?\br=["']([A-Za-z]+)([0-9]{1,12})["'][^<>]*(?<!/)>""")


def read_workbook(
    content: bytes,
    key: str,
    patient_column: str | None,
    decimal: DecimalMark | None,
    columns: Sequence[str],
    sheet: str | None,
) -> pa.Table:
    """Parse `sheet` of the workbook in `content` into string columns. With `sheet=None`, read the only data sheet.

    Raise SourceError if the workbook is corrupt or too large, the sheet is absent or ambiguous, or ids were rounded.
    """
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t", lineterminator="\n", quoting=csv.QUOTE_ALL)
    rows = _read_sheet_rows(content, key, sheet)
    writer.writerows([_format_workbook_cell(cell, decimal) for cell in row] for row in rows)
    table = read_delimited(text.getvalue(), key, patient_column, decimal, columns, separator="\t")
    if table.column_names.count(patient_column) == 1:
        _check_ids(table[patient_column], rows, key)
    for column_index, name in enumerate(table.column_names):
        if ambiguous_count := pc.sum(pc.ends_with(table[column_index], _AMBIGUITY_MARKER)).as_py():
            if name != patient_column:
                warn_ambiguous_numbers(key, name, ambiguous_count, ".")
            cells = pc.replace_substring(table[column_index], _AMBIGUITY_MARKER, "" if name == patient_column else "?")
            table = table.set_column(column_index, name, cells)
    return table


def _check_ids(ids: pa.ChunkedArray, rows: Sequence[Sequence[object]], key: str) -> None:
    """Raise SourceError if an id is a number of more than 15 digits.

    Spreadsheets round such numbers, which would merge patients and defeat their opt-outs.
    """
    rounded = [
        format_cell(cell, None) for row in rows for cell in row if isinstance(cell, int | float) and cell >= 1e15
    ]
    if pc.any(pc.is_in(ids, pa.array(rounded, pa.string()))).as_py():
        raise SourceError(f"{key} has rounded ids of more than 15 digits; export it again with the ids as text")


def _format_workbook_cell(cell: object, decimal: DecimalMark | None) -> str:
    """Format `cell` as text, and mark a text cell such as `1.234` as ambiguous if `decimal` is None.

    A numeric cell is unambiguous. In text the point may group thousands, and a workbook has no delimiter to suggest the
    locale.
    """
    if decimal is None and isinstance(cell, str) and _AMBIGUOUS_POINT.match(cell.strip()):
        return cell.strip() + _AMBIGUITY_MARKER
    return format_cell(cell, decimal)


def _read_sheet_rows(content: bytes, key: str, sheet: str | None) -> Sequence[Sequence[object]]:
    try:
        _check_size(content, key)
        with CalamineWorkbook.from_filelike(io.BytesIO(content)) as workbook:
            selected_sheet = (
                _find_only_data_sheet(workbook, key) if sheet is None else _find_sheet_by_name(workbook, key, sheet)
            )
            return selected_sheet.to_python() if selected_sheet else []
    except CalamineError, zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError:
        raise SourceError(
            f"{key} is damaged, has a password or is not .xlsx; copy it again, or save it as CSV"
        ) from None
    except BaseException as error:  # A Rust panic is not an Exception, and its class cannot be imported.
        if type(error).__name__ != "PanicException":
            raise
        raise SourceError(f"{key} has a cell that cannot be read, such as an impossible date; save it as CSV") from None


def _check_size(content: bytes, key: str) -> None:
    """Raise SourceError if the workbook exceeds MAX_UNPACKED_BYTES or a sheet spans more than MAX_CELLS.

    Calamine allocates a sheet's full bounding rectangle, so one distant cell could exhaust memory.
    """
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise SourceError(f"{key} holds more than {MAX_UNPACKED_BYTES >> 30} GiB once unpacked; save it as CSV")
        for member in archive.infolist():
            columns, height = set(), 0
            for cell in _FILLED_CELL.finditer(archive.read(member)):
                columns.add(cell[1])
                height = max(height, int(cell[2]))
            if height * max(map(_parse_column_letters, columns), default=0) > MAX_CELLS:
                raise SourceError(
                    f"{key} has a sheet that spans more than {MAX_CELLS:,} cells; "
                    "delete stray cells far from the table, or save it as CSV"
                )


def _parse_column_letters(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * int(26**exponent) for exponent, letter in enumerate(letters.upper()[:-9:-1]))


def _find_only_data_sheet(workbook: CalamineWorkbook, key: str) -> CalamineSheet | None:
    visible_sheets = (
        workbook.get_sheet_by_name(sheet.name, load_merged_cells=False)
        for sheet in workbook.sheets_metadata
        if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
    )
    data_sheets = [sheet for sheet in visible_sheets if sheet.height]
    data_sheets = [
        sheet for sheet in data_sheets if not _NON_DATA_SHEET.fullmatch(normalize_column_name(sheet.name))
    ] or data_sheets
    if len(data_sheets) > 1:
        names = ", ".join(sheet.name for sheet in data_sheets)
        raise SettingRequiredError(f"{key} has several sheets of data; ", "sheet", f" to one of {names}")
    return data_sheets[0] if data_sheets else None


def _find_sheet_by_name(workbook: CalamineWorkbook, key: str, sheet: str) -> CalamineSheet:
    for name in workbook.sheet_names:
        if normalize_column_name(name) == normalize_column_name(sheet):
            return workbook.get_sheet_by_name(name, load_merged_cells=False)
    raise SourceError(f"{key} has no sheet `{sheet}`; set `sheet` to one of {', '.join(workbook.sheet_names)}")
